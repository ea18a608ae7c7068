"""A remote folder as a store for zarr-python, whose own would take failures for absence and drop a query."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import TYPE_CHECKING

from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store
from zarr.storage import LocalStore

from daskkm.files.failures import ForbiddenError
from daskkm.files.locations import Location, write_atomic

if TYPE_CHECKING:
    from zarr.abc.buffer import Buffer, BufferPrototype


def zarr_store(location: Location, read_only: bool = True) -> Store:
    """A folder as a store for zarr-python."""
    if not location.is_local:
        return LocationStore(location, read_only)
    return LocalStore(location.path, read_only=read_only)


class LocationStore(Store):
    """It serves metadata and small arrays, so a part of a file is cut from the whole."""

    supports_writes = supports_deletes = supports_listing = True

    def __init__(self, location: Location, read_only: bool = True) -> None:
        super().__init__(read_only=read_only)
        self.location = location

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LocationStore) and other.location.path == self.location.path

    def __repr__(self) -> str:
        return str(self.location)

    def with_read_only(self, read_only: bool = False) -> LocationStore:
        return LocationStore(self.location, read_only)

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        data = await asyncio.to_thread((self.location / key).if_present, Location.fetch)
        if data is None:
            return None
        if isinstance(byte_range, RangeByteRequest):
            data = data[byte_range.start : byte_range.end]
        elif isinstance(byte_range, OffsetByteRequest):
            data = data[byte_range.offset :]
        elif byte_range is not None:
            data = data[-byte_range.suffix :]
        return prototype.buffer.from_bytes(data.tobytes())

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Buffer | None]:
        return [await self.get(key, prototype, byte_range) for key, byte_range in key_ranges]

    async def exists(self, key: str) -> bool:
        return bool(await asyncio.to_thread((self.location / key).if_present, Location.exists))

    async def set(self, key: str, value: Buffer) -> None:
        self._check_writable()
        await asyncio.to_thread(write_atomic, self.location / key, value.to_bytes())

    async def delete(self, key: str) -> None:
        self._check_writable()
        await asyncio.to_thread((self.location / key.strip("/")).remove)

    async def delete_dir(self, prefix: str) -> None:
        await self.delete(prefix)

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        folder = prefix.strip("/")
        for entry in await asyncio.to_thread(tuple, (self.location / folder).listing()):
            yield f"{folder}/{entry.key}".lstrip("/")

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        """Nothing where listing is impossible or forbidden: the arrays are then looked up by name."""
        folder = self.location / prefix.strip("/")
        try:
            names = () if folder.is_http else await asyncio.to_thread(folder.names)
        except ForbiddenError:
            return
        for name in names:
            yield name
