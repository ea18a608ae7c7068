"""An external sort of Arrow tables: sorted runs in a scratch folder, and a merged scan of a range of keys.

A key is a tuple of unsigned integers, stored big-endian in the first column so that bytes compare as tuples
do. A run holds pages of rows as Arrow streams, then an index of the pages, then a sparse index of that.
"""

from __future__ import annotations

import os
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa

from daskkm.errors import StoreError
from daskkm.files.locations import Location

PAGE_BYTES = 2**16
_INDEX_STRIDE = 256
_PAGES_AT_ONCE = 64  # that are put in order together; the whole buffer at once would double it

Key = tuple[int, ...]
"""A bound of a scan. A short one is padded with zeros, so ``(3,)`` precedes every key that begins with 3."""


class ScratchFile(NamedTuple):
    name: str
    size: int
    n_pages: int = 0  # the rest only for a run
    key_bytes: int = 0


def as_binary(rows: np.ndarray) -> pa.Array:
    """Each row of a 2-D array as one value, which Arrow moves as a whole."""
    kind = pa.binary(rows.shape[1] * rows.itemsize)
    return pa.Array.from_buffers(kind, len(rows), [None, pa.py_buffer(np.ascontiguousarray(rows))])


def from_binary(column: pa.Array, dtype: np.dtype | str) -> np.ndarray:
    """The inverse of ``as_binary``, without a copy."""
    width = column.type.byte_width
    raw = np.frombuffer(column.buffers()[1], np.uint8, len(column) * width, column.offset * width)
    return raw.reshape(-1, width).view(dtype)


def pack_keys(*fields: np.ndarray) -> pa.Array:
    return as_binary(np.stack([field.astype(np.uint64) for field in fields], axis=1).astype(">u8"))


def key_field(rows: pa.RecordBatch, field: int) -> np.ndarray:
    return from_binary(rows.column(0), ">u8")[:, field].astype(np.int64)


def _keys(rows: pa.RecordBatch) -> np.ndarray:
    return from_binary(rows.column(0), f"S{rows.schema.types[0].byte_width}")[:, 0]


def _index_dtype(key_bytes: int) -> np.dtype:
    return np.dtype(
        [("first", f"S{key_bytes}"), ("last", f"S{key_bytes}"), ("start", "<i8"), ("size", "<i8")]
    )


def sortable(table: pa.Table) -> pa.RecordBatch:
    """One batch without dictionaries, which each page would repeat, or views, which Arrow cannot reorder."""
    plain = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    types = [kind.value_type if pa.types.is_dictionary(kind) else kind for kind in table.schema.types]
    schema = pa.schema(zip(table.column_names, [plain.get(kind, kind) for kind in types], strict=True))
    return pa.RecordBatch.from_arrays(
        [column.combine_chunks() for column in table.cast(schema).columns], schema=schema
    )


@contextmanager
def new_file(folder: Location) -> Iterator[tuple[str, IO[bytes]]]:
    """A file with a name of its own, so that a task which is run twice cannot disturb its twin."""
    name = uuid.uuid4().hex
    if folder.is_local:
        with open((folder / name).path, "xb") as file:
            yield name, file
            file.flush()
            os.fsync(file.fileno())  # a receipt must not outlive its file in a power cut
    else:
        with (folder / name).filesystem() as (fs, path), fs.open(path, "wb", block_size=2**23) as file:
            yield name, file


def missing_from(folder: Location) -> StoreError:
    return StoreError(
        f"a scratch file is missing from {folder}, or cut short; do all workers see that place? "
        "If it was damaged, start anew"
    )


def read_exactly(folder: Location, name: str, start: int, length: int) -> np.ndarray:
    """Bytes of a scratch file."""
    try:
        content = folder.fetch(name, int(start), int(length)) if length else np.empty(0, np.uint8)
    except FileNotFoundError:
        raise missing_from(folder) from None
    if len(content) < length:
        raise missing_from(folder)
    return content


def write_run(folder: Location, batches: Iterable[pa.RecordBatch]) -> ScratchFile:
    """Store batches that are in order of key, and not all empty."""
    entries = []
    offset = key_bytes = 0
    with new_file(folder) as (name, file):
        for batch in batches:
            keys, step = _keys(batch), _page_rows(batch)
            key_bytes, pages = keys.itemsize, []
            for start in range(0, len(batch), step):
                page, sink = batch.slice(start, step), pa.BufferOutputStream()
                with pa.ipc.new_stream(sink, page.schema) as stream:
                    stream.write_batch(page)
                size = file.write(sink.getvalue())
                pages.append((keys[start], keys[start + len(page) - 1], offset, size))
                offset += size
            entries.append(np.array(pages, _index_dtype(key_bytes)))
        index = np.concatenate(entries)
        offset += file.write(index.tobytes() + index["first"][::_INDEX_STRIDE].tobytes())
    return ScratchFile(name, offset, len(index), key_bytes)


def _page_rows(batch: pa.RecordBatch) -> int:
    return max(1, PAGE_BYTES * len(batch) // max(1, batch.nbytes))


class RunWriter:
    """Takes rows in any order, and writes a run whenever its buffer is full."""

    def __init__(self, folder: Location, buffer_bytes: int) -> None:
        self._folder, self._buffer_bytes = folder, buffer_bytes
        self._batches: list[pa.RecordBatch] = []
        self._held = 0
        self._runs: list[ScratchFile] = []

    def add(self, batch: pa.RecordBatch) -> None:
        if len(batch):
            self._batches.append(batch)
            self._held += batch.nbytes
        if self._held >= self._buffer_bytes:
            self.finish()

    def finish(self) -> list[ScratchFile]:
        """Write what is left, and return all runs."""
        if self._batches:
            rows = _joined(self._batches)
            self._batches, self._held = [], 0
            order, step = np.argsort(_keys(rows), kind="stable"), _PAGES_AT_ONCE * _page_rows(rows)
            pieces = (rows.take(order[start : start + step]) for start in range(0, len(rows), step))
            self._runs.append(write_run(self._folder, pieces))
        return self._runs


def _joined(batches: list[pa.RecordBatch]) -> pa.RecordBatch:
    return batches[0] if len(batches) == 1 else pa.concat_batches(batches)


class Runs(NamedTuple):
    """Runs whose rows have the same columns."""

    folder: Location
    files: Sequence[ScratchFile]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def scan(self, low: Key, high: Key | None, window_bytes: int) -> Iterator[pa.RecordBatch]:
        """The rows with ``low <= key < high`` in order, in batches of about ``window_bytes``.

        Rows with equal keys come in one batch.
        """
        if not self.files:
            return
        key_bytes = self.files[0].key_bytes
        bounds = np.array(
            [np.array(low, ">u8").tobytes(), np.array(high or (2**64 - 1,), ">u8").tobytes()], f"S{key_bytes}"
        )
        indexes = [self._pages_within(file, *bounds) for file in self.files]
        pages = np.concatenate(indexes)
        pages = pages[np.argsort(pages["first"], kind="stable")]
        windows = (np.cumsum(pages["size"]) - pages["size"]) // max(1, window_bytes)
        cuts = pages["first"][1:][np.diff(windows) > 0]
        for start, stop in pairwise(np.unique(np.concatenate([bounds, cuts[cuts > bounds[0]]]))):
            if (rows := self._window(indexes, start, stop)) is not None:
                yield rows

    def _window(self, indexes: list[np.ndarray], start: bytes, stop: bytes) -> pa.RecordBatch | None:
        batches = []
        for file, index in zip(self.files, indexes, strict=True):
            pages = _overlapping(index, start, stop)
            if len(pages):
                content = pa.BufferReader(self._read(file, pages["start"][0], pages["size"].sum()))
                batches += [
                    pa.ipc.open_stream(content.read_buffer(size)).read_next_batch()
                    for size in pages["size"].tolist()
                ]
        if not batches:
            return None
        rows = _joined(batches)
        del batches, content  # the pages are freed before the rows are copied again
        keys = _keys(rows)
        order = np.argsort(keys, kind="stable")
        first, last = np.searchsorted(keys[order], np.array([start, stop], keys.dtype))
        return rows.take(order[first:last]) if last > first else None

    def _pages_within(self, file: ScratchFile, start: bytes, stop: bytes) -> np.ndarray:
        dtype = _index_dtype(file.key_bytes)
        sparse_bytes = -(-file.n_pages // _INDEX_STRIDE) * file.key_bytes
        sparse = np.frombuffer(self._read(file, file.size - sparse_bytes, sparse_bytes), dtype["first"])
        first = max(0, int(np.searchsorted(sparse, start)) - 1) * _INDEX_STRIDE
        last = min(file.n_pages, int(np.searchsorted(sparse, stop)) * _INDEX_STRIDE)
        if last <= first:
            return np.empty(0, dtype)
        offset = file.size - sparse_bytes - (file.n_pages - first) * dtype.itemsize
        index = np.frombuffer(self._read(file, offset, (last - first) * dtype.itemsize), dtype)
        return _overlapping(index, start, stop).copy()

    def _read(self, file: ScratchFile, start: int, length: int) -> pa.Buffer:
        return pa.py_buffer(read_exactly(self.folder, file.name, start, length))


def _overlapping(index: np.ndarray, start: bytes, stop: bytes) -> np.ndarray:
    return index[np.searchsorted(index["last"], start) : np.searchsorted(index["first"], stop)]
