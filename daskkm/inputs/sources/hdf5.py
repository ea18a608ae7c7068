"""An HDF5 dataset as a ``Grid``."""

from __future__ import annotations

import threading
import weakref
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from functools import partial
from math import prod
from operator import floordiv
from typing import IO

import h5py
import numpy as np

from daskkm.errors import InputError
from daskkm.files.damage import blaming, decoding
from daskkm.files.digests import digest
from daskkm.files.failures import for_each
from daskkm.files.ranges import RangeReader
from daskkm.files.shards import FileSet
from daskkm.inputs.boxes import Box, Shape, box_of, cover, shape_of
from daskkm.inputs.sources.grid import Grid
from daskkm.inputs.sources.reuse import ChunkCache, ChunkPart, chunk_parts, chunks_in_flight

with suppress(ImportError):
    import hdf5plugin  # noqa: F401 (this registers its filters)

_CACHE_BYTES = 96 * 2**20
_READ_AHEAD_BYTES = 2**16  # HDF5 reads its metadata in many small pieces


class Handle:
    """An HDF5 file that opens when first used. It pickles closed."""

    def __init__(self, files: FileSet, cache_bytes: int = 0) -> None:
        self._files, self._cache_bytes = files, cache_bytes
        self._lock = threading.Lock()
        self._open = ExitStack()
        self._nodes: dict[str, h5py.HLObject] = {}
        self._stream: IO[bytes] | RangeReader | None = None
        # This also runs at exit: HDF5 would crash closing a Python file after the interpreter has gone.
        weakref.finalize(self, self._open.close)

    def __reduce__(self) -> tuple[object, ...]:
        return Handle, (self._files, self._cache_bytes)

    def node(self, path: str) -> h5py.HLObject:
        with self._lock:
            if not self._nodes:
                # Through a Python file HDF5 takes no lock, which another reader's settings could clash with.
                self._stream = self._files[0].open(int(self._files.sizes[0]), _READ_AHEAD_BYTES)
                self._open.callback(self._stream.close)
                cache = {"rdcc_nbytes": self._cache_bytes, "rdcc_nslots": 10007, "rdcc_w0": 1}
                self._nodes["/"] = self._open.enter_context(h5py.File(self._stream, "r", **cache))
            if path not in self._nodes:  # a dataset's chunk cache lives as long as its object
                self._nodes[path] = self._nodes["/"][path]
            return self._nodes[path]

    def prefetched(self, start: int, length: int) -> AbstractContextManager[None]:
        """h5py reads under one lock for the whole process, so remote bytes are fetched before it is taken."""
        if isinstance(self._stream, RangeReader) and length:
            return self._stream.prefetched(start, length)
        return nullcontext()

    def close(self) -> None:
        with self._lock:
            self._nodes.clear()
            self._open.close()


class Hdf5Grid(Grid):
    """A ``Grid`` over one dataset."""

    def __init__(self, files: FileSet, dataset: h5py.Dataset) -> None:
        super().__init__(
            f"{dataset.name} in {files}", dataset.shape, np.dtype(dataset.dtype.str), dataset.chunks
        )
        _check_readable(dataset, self.name, int(files.sizes[0]))
        self._files, self._path, self.fill = files, dataset.name, dataset.fillvalue
        self._chunk_bytes = prod(dataset.chunks or (0,)) * self.dtype.itemsize
        strip = self._chunk_bytes * prod(cover(self.shape, self.chunks)[1:])
        self._cache_bytes = min(strip, max(self._chunk_bytes, _CACHE_BYTES))
        self.is_remote = not files.root.is_local
        self._by_chunk = self.is_remote and dataset.chunks is not None
        self._handle = Handle(files, 0 if self._by_chunk else self._cache_bytes)
        self._cache = ChunkCache()
        self._offset = dataset.id.get_offset()  # None unless it is stored in one piece
        self._places = np.zeros((*cover(self.shape, self.chunks), 2) if self._by_chunk else 0, np.int64)
        self._absent = self._survey(dataset)

    def _survey(self, dataset: h5py.Dataset) -> np.ndarray | None:
        """Find the absent chunks, and in a remote file the offset and length of the others."""
        if dataset.chunks is None:
            return None
        present = np.zeros(cover(self.shape, self.chunks), bool)
        if not self._by_chunk and dataset.id.get_num_chunks() == present.size:
            return None

        def note(chunk: h5py.h5d.StoreInfo) -> None:
            at = tuple(map(floordiv, chunk.chunk_offset, self.chunks))
            present[at] = True
            if self._by_chunk:
                self._places[at] = chunk.byte_offset, chunk.size

        dataset.id.chunk_iter(note)
        return None if present.all() else ~present

    def read(self, box: Box, out: np.ndarray) -> None:
        ranges = ", ".join(f"{part.start}:{part.stop}" for part in box)
        with blaming(f"[{ranges}] of {self.name}"), decoding():
            dataset = self._handle.node(self._path)
            if self._by_chunk:
                parts = chunk_parts(self.shape, self.chunks, box, out)
                with self._cache.reading(parts, self._cache_bytes // self._chunk_bytes):
                    for_each(partial(self._read_part, dataset), parts, chunks_in_flight(self._chunk_bytes))
                return
            with self._handle.prefetched(*self._span(box)):
                if out.flags.c_contiguous and out.dtype == self.dtype != object:
                    dataset.read_direct(out, box)
                else:
                    out[...] = self._values(dataset, box, out)

    def _span(self, box: Box) -> tuple[int, int]:
        """The offset and length of a box that is one run of bytes in a remote file."""
        if not self.is_remote or self._offset is None or self.dtype.hasobject:
            return 0, 0
        first = int(np.ravel_multi_index([part.start for part in box], self.shape))
        count = int(np.ravel_multi_index([part.stop - 1 for part in box], self.shape)) - first + 1
        is_run = count == prod(shape_of(box))
        return self._offset + first * self.dtype.itemsize, count * self.dtype.itemsize if is_run else 0

    def _read_part(self, dataset: h5py.Dataset, part: ChunkPart) -> None:
        def decode() -> np.ndarray:
            with self._handle.prefetched(*self._places[part.chunk].tolist()):
                return self._values(dataset, box_of(part.chunk, self.chunks), part.out)

        self._cache.copy(part, decode)

    def _values(self, dataset: h5py.Dataset, box: Box, out: np.ndarray) -> np.ndarray:
        # Latin-1 names and binary keys are no damage, and with escapes they stay distinct.
        return dataset.asstr("utf-8", "backslashreplace")[box] if out.dtype == object else dataset[box]

    def overhead_bytes(self, box: Shape) -> int:
        chunks = 3 * self._chunk_bytes
        if self._by_chunk:
            return self._cache_bytes + chunks * (1 + chunks_in_flight(self._chunk_bytes))
        copies = 3 if self.is_remote else 1  # a response is gathered, then joined
        return copies * prod(box) * self.dtype.itemsize + self._cache_bytes + chunks

    def fingerprint(self) -> str:
        return digest(self._files.fingerprint(), self._path)

    def absent_chunks(self) -> np.ndarray | None:
        return self._absent

    def close(self) -> None:
        self._handle.close()
        self._cache = ChunkCache()


def _check_readable(dataset: h5py.Dataset, name: str, file_bytes: int) -> None:
    if dataset.is_virtual or dataset.external:
        raise InputError(f"{name} lies in other files, whose loss would read as fill; copy it into one")
    # A header can claim any shape, and the file need not hold it.
    if dataset.chunks is None and not prod(dataset.shape) <= dataset.id.get_storage_size() <= file_bytes:
        raise InputError(f"{name} has shape {dataset.shape}, but its values were never written")
    settings = dataset.id.get_create_plist()  # HDF5 would report a missing decompressor as it does damage
    for number, *_, label in map(settings.get_filter, range(settings.get_nfilters())):
        if not h5py.h5z.filter_avail(number):
            codec = label.decode(errors="replace").partition(";")[0] or number
            raise InputError(f"{name} is compressed with HDF5 filter {codec}: pip install hdf5plugin")
