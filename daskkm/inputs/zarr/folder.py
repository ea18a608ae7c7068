"""The files of a Zarr array, wherever its store keeps them."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from daskkm.errors import InputError
from daskkm.files.locations import Allocate, Entry, Location


def location_of(store: Any) -> Location | None:
    """The folder of a store on a file system."""
    from zarr.storage import FsspecStore, LocalStore

    if type(store) is LocalStore:
        return Location(store.root)
    if type(store) is FsspecStore:
        fs = getattr(store.fs, "sync_fs", store.fs)
        options = {key: value for key, value in fs.storage_options.items() if key != "asynchronous"}
        return Location(fs.unstrip_protocol(store.path), options)
    return None


class StoreFolder:
    """An array's files in any other zarr-python store, with ``Location``'s ways to read them."""

    is_local = True
    is_http = False

    def __init__(self, store: Any, path: str) -> None:
        from zarr.storage import ZipStore

        # A worker would open it in that mode too, and so empty it.
        if isinstance(store, ZipStore) and store._zmode != "r":
            raise InputError(f"{store} is open for writing; close it and pass its path")
        self._store = store
        self._prefix = f"{path}/" if path else ""

    def __str__(self) -> str:
        return f"{getattr(self._store, 'path', type(self._store).__name__)}/{self._prefix}".rstrip("/")

    def fetch(
        self, key: str = "", start: int = 0, length: int | None = None, allocate: Allocate | None = None
    ) -> np.ndarray:
        from zarr.abc.store import RangeByteRequest, SuffixByteRequest
        from zarr.buffer import cpu
        from zarr.core.sync import sync

        wanted = None if length is None else RangeByteRequest(start, start + length)
        request = SuffixByteRequest(-start) if start < 0 else wanted
        found = sync(self._store.get(self._prefix + key, cpu.buffer_prototype, request))
        if found is None:
            raise FileNotFoundError(key)
        return found.as_numpy_array().view(np.uint8)

    def listing(self) -> Iterator[Entry]:
        from zarr.core.sync import sync
        from zarr.storage import ZipStore

        if isinstance(self._store, ZipStore):
            import zipfile

            with zipfile.ZipFile(self._store.path) as archive:
                found = {item.filename: (item.file_size, item.CRC) for item in archive.infolist()}
        else:
            found = sync(self._list_store())
        for key, (size, stamp) in found.items():
            if key.startswith(self._prefix):
                yield Entry(key.removeprefix(self._prefix), size, str(stamp))

    async def _list_store(self) -> dict[str, tuple[int, int]]:
        """Sizes, and in memory checksums too: these stores keep no times."""
        from zarr.buffer import cpu
        from zarr.storage import MemoryStore

        found = {}
        async for key in self._store.list_prefix(self._prefix):
            stamp = 0
            if isinstance(self._store, MemoryStore):
                content: Any = await self._store.get(key, cpu.buffer_prototype)
                stamp = zlib.crc32(content.as_numpy_array())
            found[key] = (await self._store.getsize(key), stamp)
        return found
