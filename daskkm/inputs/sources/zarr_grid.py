"""A Zarr array as a ``Grid``. It fetches the chunks itself, so that damage never passes for absence."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from math import prod
from operator import floordiv
from typing import Any

import numpy as np

from daskkm.errors import InputError
from daskkm.files.connections import REMOTE_REQUESTS
from daskkm.files.damage import blaming, changed, decoding
from daskkm.files.digests import digest, digest_unordered
from daskkm.files.failures import ForbiddenError, for_each
from daskkm.files.locations import Allocate, Entry, Location
from daskkm.inputs.boxes import Box, Shape, cover, shape_of
from daskkm.inputs.sources.grid import ChunkCache, ChunkPart, Grid, chunk_parts
from daskkm.inputs.sources.zarr_codecs import ChunkCodec, stored_metadata

_IN_FLIGHT_BYTES = 32 * 2**20  # of the chunks that one read requests at once from a remote store
_KEPT_BYTES = 96 * 2**20  # of partly read chunks, for one read; always at least one chunk
_KEPT_INDEX_BYTES = 4 * 2**20  # if a remote array's shard indexes are no larger, each is fetched once


class ZarrGrid(Grid):
    """What zarr-python found in the metadata, and which of the array's files there were at that time."""

    def __init__(self, array: Any, folder: Location) -> None:
        name, self._folder, self.is_remote = str(folder), folder, not folder.is_local
        self._metadata_key = ".zarray" if array.metadata.zarr_format == 2 else "zarr.json"
        metadata = stored_metadata(array)
        if metadata.get("chunk_grid", {"name": "regular"})["name"] != "regular":
            raise InputError(f"{name} has chunks of varying size; pass dask.array.from_zarr of it")
        self._codec = ChunkCodec(metadata, np.dtype(array.dtype), name)
        super().__init__(name, tuple(array.shape), np.dtype(array.dtype), self._codec.shape)
        self.fill = np.zeros((), self.dtype)[()] if array.fill_value is None else array.fill_value
        self._per_file = self._codec.sharding.counts if self._codec.sharding else (1,) * len(self.shape)
        self._chunk_counts = cover(self.shape, self.chunks)
        self._file_counts = cover(self._chunk_counts, self._per_file)
        key = array.metadata.encode_chunk_key((0, 0))  # such as c/0/0 or 0.0
        self._prefix, self._separator = key[:-3], key[-2]
        self._largest_file = 0
        sharding = self._codec.sharding
        self._shard_sizes = np.zeros(self._file_counts if sharding else 0, np.int64)
        self._indexes: dict[Shape, np.ndarray] = {}
        all_indexes = self._shard_sizes.size * sharding.index_bytes if sharding else 0
        self._keeps_indexes = self.is_remote and all_indexes <= _KEPT_INDEX_BYTES
        present = np.zeros(self._file_counts, bool)
        self._opened = self._digest(self._take_stock(present))
        written = self._written_in_shards(present) if sharding else present
        self.missing = None if written.all() else np.packbits(~written, axis=0)
        in_flight = min(REMOTE_REQUESTS, _IN_FLIGHT_BYTES // self._codec.nbytes) if self.is_remote else 1
        self._requests, self._kept_chunks = max(1, in_flight), max(1, _KEPT_BYTES // self._codec.nbytes)
        self.close()

    def _key(self, file: Shape) -> str:
        return self._prefix + self._separator.join(map(str, file))

    def _entries(self) -> Iterator[Entry]:
        """The files that hold chunks. Where they cannot be listed, each is asked for by name."""
        folder = self._folder
        numbers = re.escape(self._separator).join(["[0-9]+"] * len(self.shape))
        is_chunk = re.compile(re.escape(self._prefix) + numbers).fullmatch
        if not folder.is_http:
            with suppress(ForbiddenError):
                yield from (entry for entry in folder.listing() if is_chunk(entry.key))
                return
        keys = [self._key(file) for file in np.ndindex(self._file_counts)]
        found = for_each(lambda key: (folder / key).if_present(Location.stat), keys, REMOTE_REQUESTS)
        yield from (entry._replace(key=key) for key, entry in zip(keys, found, strict=True) if entry)

    def _take_stock(self, present: np.ndarray) -> Iterator[Entry]:
        """Mark the files that exist, and refuse those whose size alone shows damage."""
        exact, nbytes = self._codec.is_raw and self._codec.sharding is None, self._codec.nbytes
        for entry in self._entries():
            file = tuple(map(int, entry.key.removeprefix(self._prefix).split(self._separator)))
            if all(index < count for index, count in zip(file, self._file_counts, strict=True)):
                with self._checking(entry.key):
                    if entry.size == 0:
                        raise ValueError("it is empty")
                    # A reference file lists a chunk that it holds itself by the length of its base64 text.
                    if exact and nbytes != entry.size and nbytes != len(self._folder.fetch(entry.key)):
                        raise ValueError(f"it holds {entry.size} bytes instead of {nbytes}")
                present[file] = True
                if self._codec.sharding:
                    self._shard_sizes[file] = entry.size
                self._largest_file = max(self._largest_file, entry.size)
            yield entry

    def _digest(self, entries: Iterator[Entry]) -> str:
        try:
            # The metadata comes last: if access ends meanwhile, that is an error and not absent chunks.
            files = digest_unordered(entries)
            return digest(self._folder.fetch(self._metadata_key).tobytes(), files)
        except (FileNotFoundError, NotADirectoryError):
            raise changed(self.name, "has vanished") from None

    def fingerprint(self) -> str:
        if self._digest(self._entries()) != self._opened:
            raise changed(self.name)
        return self._opened

    def _written_in_shards(self, present: np.ndarray) -> np.ndarray:
        files, written = list(map(tuple, np.argwhere(present).tolist())), np.zeros(self._chunk_counts, bool)

        def note(file: Shape) -> None:
            corner = np.multiply(file, self._per_file)
            inside = written[tuple(map(slice, corner, corner + self._per_file))]
            inside[...] = self._index(file)[..., 0][tuple(map(slice, inside.shape))] >= 0

        for_each(note, files, REMOTE_REQUESTS if self.is_remote else 1)
        return written

    def chunk_name(self, chunk: Shape) -> str:
        return f"{self.name}/{self._key(tuple(map(floordiv, chunk, self._per_file)))}"

    def overhead_bytes(self, box: Shape) -> int:
        codec, kept, axes = self._codec, 0, list(zip(box, self.chunks, self.shape, strict=True))
        if codec.is_raw:  # only the range from a piece's first value to its last is read
            span = codec.offset_of([min(n, chunk) - 1 for n, chunk, _ in axes]) + codec.dtype.itemsize
            has_whole_rows = len(box) <= 2 and self.chunks[1:] == self.shape[1:]
            each = 0 if has_whole_rows and codec.dtype.isnative and self._folder.is_plain_file else span
        else:
            touched = prod(cover(box, self.chunks))
            if any(length != total and length % chunk for length, chunk, total in axes):
                kept = min(touched, self._kept_chunks)
            encoded = min(self._largest_file, 2 * codec.nbytes) if codec.sharding else self._largest_file
            each = encoded + codec.workspace_bytes + codec.nbytes * (kept != touched)
        index = 3 * codec.sharding.index_bytes if codec.sharding else 0
        copies = 1 if self._folder.is_local else 2  # a response is gathered, then joined
        return self._requests * (each + each // 64) * copies + kept * codec.nbytes + index

    def read(self, box: Box, out: np.ndarray) -> None:
        pieces, indexes = [], dict[Shape, np.ndarray]()
        for piece in chunk_parts(self.shape, self.chunks, box, out):
            if self.lacks(piece.chunk):
                piece.out[...] = self.fill
            else:
                pieces.append(piece)
        if self._codec.sharding is not None:
            shards = sorted({tuple(map(floordiv, piece.chunk, self._per_file)) for piece in pieces})
            indexes = dict(zip(shards, for_each(self._index, shards, self._requests), strict=True))
        capacity = min(prod(cover(shape_of(box), self.chunks)), self._kept_chunks)
        with self._cache.reading(pieces, capacity):
            for_each(lambda piece: self._read_piece(piece, indexes), pieces, self._requests)

    def _read_piece(self, piece: ChunkPart, indexes: dict[Shape, np.ndarray]) -> None:
        file, place = zip(*map(divmod, piece.chunk, self._per_file), strict=True)
        key, (offset, length) = self._key(file), indexes[file][place].tolist() if indexes else (0, None)
        if offset < 0:
            raise changed(f"chunk {key} of {self.name}")
        with self._checking(key):
            if not self._codec.is_raw:
                self._read_encoded(piece, key, offset, length)
            elif length in (None, self._codec.nbytes):
                self._read_raw(piece, key, offset)
            else:
                raise ValueError(f"it holds {length} bytes instead of {self._codec.nbytes}")

    def _read_raw(self, piece: ChunkPart, key: str, offset: int) -> None:
        codec, out = self._codec, piece.out
        first = codec.offset_of([part.start for part in piece.box])
        length = codec.offset_of([part.stop - 1 for part in piece.box]) - first + codec.dtype.itemsize
        in_place = out.flags.c_contiguous and out.dtype == codec.dtype and length == out.nbytes
        with self._pools[0].borrow() as scratch:
            allocate: Allocate = (lambda count: _bytes_of(out)[:count]) if in_place else scratch
            data = self._fetch(key, offset + first, length, allocate)
            if not np.may_share_memory(data, out):
                out[...] = np.ndarray(out.shape, codec.dtype, data, strides=codec.strides)

    def _read_encoded(self, piece: ChunkPart, key: str, offset: int, length: int | None) -> None:
        codec, out = self._codec, piece.out

        def decode(target: np.ndarray | None = None) -> np.ndarray:
            with self._pools[0].borrow() as scratch:
                encoded = self._fetch(key, offset, length, scratch)
                with decoding():
                    return codec.decode(encoded, target)

        if out.size < piece.chunk_size or not codec.is_direct:
            self._cache.copy(piece, decode)
        elif out.shape == self.chunks and out.flags.c_contiguous and out.dtype == codec.dtype:
            decode(_bytes_of(out))
        else:
            with self._pools[1].borrow() as scratch:
                out[...] = decode(scratch(codec.nbytes))[piece.box]

    def _index(self, file: Shape) -> np.ndarray:
        sharding, key = self._codec.sharding, self._key(file)
        assert sharding is not None
        if file in self._indexes:
            return self._indexes[file]
        # Not every store takes an offset from the end.
        start = 0 if sharding.index_is_first else max(0, int(self._shard_sizes[file]) - sharding.index_bytes)
        with self._checking(key):
            index = sharding.decode_index(self._folder.fetch(key, start, sharding.index_bytes))
        if self._keeps_indexes:
            self._indexes[file] = index
        return index

    def _fetch(self, key: str, start: int, length: int | None, allocate: Allocate) -> np.ndarray:
        data = self._folder.fetch(key, start, length, allocate)
        if length is not None and len(data) != length:
            raise ValueError(f"it ends before byte {start + length}")
        return data

    def _checking(self, key: str) -> AbstractContextManager[None]:
        return blaming(f"chunk {key} of {self.name}")

    def close(self) -> None:
        self._cache: ChunkCache = ChunkCache()
        self._pools: tuple[_ScratchPool, ...] = _ScratchPool(), _ScratchPool()  # of encoded and decoded bytes


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


class _ScratchPool:
    """Lends byte buffers that only grow, since fresh pages cost as much as reading into them."""

    def __init__(self) -> None:
        self._idle: list[list[np.ndarray]] = []

    def __reduce__(self) -> tuple[object, ...]:
        return _ScratchPool, ()

    @contextmanager
    def borrow(self) -> Iterator[Callable[[int], np.ndarray]]:
        held = []
        with suppress(IndexError):
            held = self._idle.pop()

        def allocate(nbytes: int) -> np.ndarray:
            if not held or nbytes > len(held[0]):
                held.clear()  # free the old one first
                held.append(np.empty(nbytes + nbytes // 64, np.uint8))  # the next may be a little longer
            return held[0][:nbytes]

        yield allocate
        self._idle.append(held)
