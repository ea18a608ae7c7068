"""Reading Parquet forwards in small batches, and carrying on in the next block where the last one ended."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import pyarrow as pa
from pyarrow import RecordBatch
from pyarrow.parquet import ParquetFile

from daskkm.files.locations import Location


def open_parquet_file(
    file: Location, size: int, buffer_bytes: int = 0, whole: bool = False, **options: object
) -> ParquetFile:
    """With a buffer, Arrow holds one page of a column at a time and not its whole row group."""
    if whole:
        source = pa.BufferReader(file.fetch("", 0, size))
    else:
        source = pa.OSFile(os.fsencode(file.path)) if file.is_plain_file else file.open(size)
    options |= {"buffer_size": 0 if whole else buffer_bytes, "pre_buffer": False}
    open_file = partial(ParquetFile, source, page_checksum_verification=True, **options)
    # In nanoseconds, Spark's INT96 times wrap round after 2262. Only pandas says that it needs them.
    reader = open_file(coerce_int96_timestamp_unit="us")
    has_nanoseconds = b"64[ns" in (reader.metadata.metadata or {}).get(b"pandas", b"")
    return open_file(metadata=reader.metadata) if has_nanoseconds else reader


class Cursor:
    """A place in one file. A row group can only be decoded from its start."""

    def __init__(self, reader: ParquetFile, columns: list[str], batch_rows: int, holds_file: bool) -> None:
        self._reader, self._columns, self._batch_rows = reader, columns, batch_rows
        self.holds_file = holds_file
        lengths = [reader.metadata.row_group(group).num_rows for group in range(reader.num_row_groups)]
        self._group_edges = np.cumsum([0, *lengths])
        self._group = -1
        self._batches: Iterator[RecordBatch] = iter(())
        self._batch: RecordBatch = ()
        self._batch_start = 0

    def _group_of(self, row: int) -> int:
        return int(np.searchsorted(self._group_edges, row, side="right")) - 1

    def group_start(self, row: int) -> int:
        return int(self._group_edges[self._group_of(row)])

    def batches(self, start: int, stop: int) -> Iterator[RecordBatch]:
        while start < stop:
            group = self._group_of(start)
            if group != self._group or start < self._batch_start:
                self._group, self._batch, self._batch_start = group, (), int(self._group_edges[group])
                self._batches = self._reader.iter_batches(
                    self._batch_rows, row_groups=[group], columns=self._columns, use_threads=False
                )
            while start >= self._batch_start + len(self._batch):
                self._batch_start += len(self._batch)
                self._batch = next(self._batches, None)
                if self._batch is None:
                    raise ValueError(f"row group {group} has fewer rows than the footer says")
            piece = self._batch.slice(start - self._batch_start, stop - start)
            yield piece
            start += len(piece)

    def close(self) -> None:
        self._batches, self._batch = iter(()), ()
        self._reader.close(force=True)


class _Slot:
    def __init__(self, shard: int) -> None:
        self.shard = shard
        self.cursor: Cursor | None = None
        self.row = 0  # where the cursor stands, or will once the read that holds it is done
        self.busy = False

    def reaches(self, start: int, stop: int) -> bool:
        """Whether waiting for this cursor beats decoding the row group again as far as ``start``."""
        if self.cursor is None or self.cursor.holds_file:
            return True  # a second cursor would fetch the same bytes
        return self.row - self.cursor.group_start(start) > max(stop - start, start - self.row)


class CursorPool:
    """Keeps a cursor for each of the reads that have run at once. It pickles empty."""

    def __init__(self) -> None:
        self._turn = threading.Condition()
        self._slots: list[_Slot] = []
        self._reads = self._most_reads = 0

    def __reduce__(self) -> tuple[object, ...]:
        return CursorPool, ()

    @contextmanager
    def borrow(self, shard: int, start: int, stop: int, create: Callable[[], Cursor]) -> Iterator[Cursor]:
        """The cursor that is nearest before ``start``, or a new one."""
        slot = self._claim(shard, start, stop)
        sound = False
        try:
            if slot.cursor is None:
                cursor = create()
                with self._turn:
                    slot.cursor = cursor
                    self._turn.notify_all()
            yield slot.cursor
            sound = True
        finally:
            with self._turn:
                self._reads -= 1
                slot.busy = False
                if not sound:
                    self._drop(slot)
                self._turn.notify_all()

    def _claim(self, shard: int, start: int, stop: int) -> _Slot:
        with self._turn:
            self._reads += 1
            self._most_reads = max(self._most_reads, self._reads)
            while True:
                before = [slot for slot in self._slots if slot.shard == shard and slot.row <= start]
                nearest = max(before, key=lambda slot: (slot.row, not slot.busy), default=None)
                if nearest is None or not nearest.busy or not nearest.reaches(start, stop):
                    break
                self._turn.wait()
            if idle := [slot for slot in before if not slot.busy]:
                slot = max(idle, key=lambda slot: slot.row)
                self._slots.remove(slot)
            else:
                slot = _Slot(shard)
                if len(self._slots) >= self._most_reads:
                    self._drop(next(slot for slot in self._slots if not slot.busy))
            self._slots.append(slot)
            slot.busy, slot.row = True, stop
            return slot

    def _drop(self, slot: _Slot) -> None:
        self._slots.remove(slot)
        if slot.cursor is not None:
            slot.cursor.close()

    def close(self) -> None:
        with self._turn:
            for slot in [slot for slot in self._slots if not slot.busy]:
                self._drop(slot)
            self._most_reads = self._reads
