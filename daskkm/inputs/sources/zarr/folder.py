"""The files of a Zarr array, wherever its store keeps them."""

from __future__ import annotations

import inspect
import zipfile
import zlib
from collections.abc import Callable, Coroutine, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from daskkm.errors import InputError
from daskkm.files.connections import REMOTE_REQUESTS, Connections
from daskkm.files.failures import for_each
from daskkm.files.locations import Entry, Location
from daskkm.inputs.values import is_instance

Result = TypeVar("Result")
_Listing = dict[str, tuple[int, object]]  # each key's size and stamp
_SAMPLED_BYTES = 4096


def location_of(store: Any) -> Location | None:
    """The folder of a store on a file system."""
    from fsspec.implementations.cached import CachingFileSystem
    from zarr.storage import FsspecStore, LocalStore

    from daskkm.files.zarr_store import LocationStore

    if type(store) is LocationStore:
        return store.location
    if type(store) is LocalStore:
        return Location(store.root)
    if type(store) is not FsspecStore:
        return None
    fs = getattr(store.fs, "sync_fs", store.fs)
    fs = fs.fs if isinstance(fs, CachingFileSystem) else fs  # its cache lies on this machine only
    by_position = dict(zip(inspect.signature(fs.__init__).parameters, fs.storage_args, strict=False))
    return Location(fs.unstrip_protocol(store.path), _synchronous(by_position | fs.storage_options))


def _synchronous(options: Mapping[str, Any]) -> dict[str, Any]:
    """A file system's options, and those of the ones below it, apart from zarr-python's event loop."""
    return {
        name: _synchronous(value) if name.endswith("_options") and isinstance(value, Mapping) else value
        for name, value in options.items()
        if name not in ("asynchronous", "loop")
    }


class StoreFolder:
    """An array's files in any other zarr-python store, with ``Location``'s ways to read them."""

    is_http = is_plain_file = False

    def __init__(self, store: Any, path: str) -> None:
        # A worker would open it in that mode too, and so empty it.
        if is_instance(store, "zarr.storage", "ZipStore") and not store.read_only:
            raise InputError(f"{store} is open for writing; close it and pass its path")
        self._store = store
        self._prefix = f"{path}/" if path else ""
        self.is_local = is_instance(store, "zarr.storage", "MemoryStore", "ZipStore")
        self._connections = Connections({})

    def __str__(self) -> str:
        return f"{getattr(self._store, 'path', type(self._store).__name__)}/{self._prefix}".rstrip("/")

    def _run(self, request: Callable[..., Coroutine[None, None, Result]], *arguments: Any) -> Result:
        from zarr.core.sync import sync  # a store's connections belong to zarr-python's event loop

        if self.is_local:
            return sync(request(*arguments))
        return self._connections.call(str(self), lambda: sync(request(*arguments)))

    async def _get(self, key: str, start: int, length: int | None) -> np.ndarray:
        from zarr.abc.store import RangeByteRequest
        from zarr.buffer import cpu

        part = None if length is None else RangeByteRequest(start, start + length)
        if (found := await self._store.get(key, cpu.buffer_prototype, part)) is None:
            raise FileNotFoundError(key)
        return found.as_numpy_array().view(np.uint8)

    def fetch(self, key: str, start: int = 0, length: int | None = None, allocate: Any = None) -> np.ndarray:
        return self._run(self._get, self._prefix + key, start, length)

    def listing(self) -> Iterator[Entry]:
        found: _Listing
        if is_instance(self._store, "zarr.storage", "ZipStore"):
            with zipfile.ZipFile(self._store.path) as archive:
                found = {item.filename: (item.file_size, item.CRC) for item in archive.infolist()}
        elif is_instance(self._store, "zarr.storage", "ObjectStore"):
            found = self._run(self._list_objects)
        else:
            keys, requests = self._run(self._list_keys), 1 if self.is_local else REMOTE_REQUESTS
            found = dict(for_each(lambda key: (key, self._run(self._describe, key)), keys, requests))
        for key, (size, stamp) in found.items():
            if key.startswith(self._prefix):
                yield Entry(key.removeprefix(self._prefix), size, str(stamp))

    async def _list_objects(self) -> _Listing:
        objects = await self._store.store.list(self._prefix or None).collect_async()
        return {each["path"]: (each["size"], each["e_tag"] or each["last_modified"]) for each in objects}

    async def _list_keys(self) -> list[str]:
        return [key async for key in self._store.list_prefix(self._prefix)]

    async def _describe(self, key: str) -> tuple[int, object]:
        """These stores keep no times. A snapshot's name stands in for them, or else a checksum."""
        size, start, length = await self._store.getsize(key), 0, None
        if is_instance(self._store, "icechunk", "IcechunkStore"):
            if not self._store.session.has_uncommitted_changes:
                return size, self._store.session.snapshot_id
        elif not self.is_local and size > _SAMPLED_BYTES:  # to read it all would double every pass
            start, length = size // 2, min(size - size // 2, _SAMPLED_BYTES)
        return size, zlib.crc32((await self._get(key, start, length)).data)
