"""Parquet files: described by their footers, and read forwards, each block from where the last one ended."""

from __future__ import annotations

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from daskkm.errors import InputError
from daskkm.files.damage import blaming, decoding
from daskkm.files.locations import Location
from daskkm.files.shards import FileSet
from daskkm.inputs.catalog import Catalog, Hints
from daskkm.inputs.columns import Column, describe_schema, describe_type
from daskkm.inputs.tables import BATCH_VALUES, Pieces, Shard, Table, TableCatalog, with_hive_keys

_BYTES_PER_BATCH_VALUE = 48  # the value, its two levels and their growth, the last batch and a conversion
_FOOTER_GROWTH = 12
_PAGE_BYTES = 4 * 2**20  # a page and a dictionary of the writers' usual 1 MB, each packed and unpacked
_WRITTEN_ROWS = 1024
_WHOLE_FILE_BYTES = 8 * 2**20  # about what an object store sends in the time of two more requests
_FOOTER_BYTES = 2**16  # what Arrow reads to find the footer


def _open_file(
    file: Location, size: int, buffer_bytes: int = 0, whole: bool = False, **options: object
) -> pq.ParquetFile:
    """With a buffer, Arrow holds one page of a column at a time and not its whole row group."""
    if whole:
        source = pa.BufferReader(file.fetch("", 0, size))
    else:
        source = pa.OSFile(os.fsencode(file.path)) if file.is_plain_file else file.open(size)
    options |= {"buffer_size": 0 if whole else buffer_bytes, "pre_buffer": False}
    open_file = partial(pq.ParquetFile, source, page_checksum_verification=True, **options)
    # In nanoseconds, Spark's INT96 times wrap round after 2262. Only pandas says that it needs them.
    reader = open_file(coerce_int96_timestamp_unit="us")
    has_nanoseconds = b"64[ns" in (reader.metadata.metadata or {}).get(b"pandas", b"")
    return open_file(metadata=reader.metadata) if has_nanoseconds else reader


def describe(files: FileSet, hints: Hints) -> Catalog:
    files.refuse_tables()
    catalog = TableCatalog(str(files), ParquetTable(files))
    # Dask and fastparquet read only what _metadata lists, and leave earlier parts in the folder.
    if summary := files.summary:
        with suppress(pa.ArrowException), _open_file(files.root / summary.key, summary.size) as reader:
            if 0 < reader.metadata.num_rows != catalog.count_rows():
                raise InputError(
                    f"the files of {files} hold {catalog.count_rows()} rows, but its _metadata lists "
                    f"{reader.metadata.num_rows}; delete the files that an earlier write left, or _metadata"
                )
    return catalog


class ParquetTable(Table):
    _cursors: _CursorPool
    _buffer_bytes: int  # of one column

    def __init__(self, files: FileSet) -> None:
        footers = files.inspect(partial(_read_footer, known={}))
        shards = [Shard(str(files[at]), n_rows, own, at) for at, (n_rows, own, _) in enumerate(footers)]
        super().__init__(with_hive_keys(shards))
        self._files, self.is_remote = files, not files.root.is_local
        self._footer_bytes = max(nbytes for _, _, nbytes in footers)

    def select(self, names: Sequence[str], use: str) -> Self:
        chosen, all_buffers = super().select(names, use), 16 * 2**20 if self.is_remote else 2**20
        chosen._cursors, chosen._buffer_bytes = _CursorPool(), all_buffers // min(len(names), 64)
        return chosen

    def read(self, shard: Shard, names: Sequence[str], start: int, stop: int) -> Pieces:
        def create() -> _Cursor:
            # A small remote file takes one request, and not one for its footer and each column.
            size = int(self._files.sizes[shard.number])
            small = _WHOLE_FILE_BYTES if self.use == "features" else _FOOTER_BYTES
            whole = self.is_remote and size <= small
            reader = _open_file(self._files[shard.number], size, self._buffer_bytes, whole)
            return _Cursor(reader, list(names), self.batch_rows, whole)

        with self._cursors.borrow(shard.number, start, stop, create) as cursor:
            for batch in cursor.batches(start, stop):
                yield batch.select(names).columns

    def shard_bytes(self) -> int:
        longest = max(shard.n_rows for shard in self.shards) * max(1, BATCH_VALUES // self.batch_rows)
        buffers = min(self._buffer_bytes * len(self.names), int(self._files.sizes.max()))
        batch = min(BATCH_VALUES, longest) * _BYTES_PER_BATCH_VALUE
        return _FOOTER_GROWTH * self._footer_bytes + self.page_bytes() + batch + 2 * buffers

    def row_bytes(self) -> int:
        return sum(map(self._cell_bytes, self.names))

    def _cell_bytes(self, name: str) -> int:
        """A footer counts each text of a dictionary only once, so the largest dictionary is read."""
        shard = max(self.shards, key=lambda shard: shard.columns[name].row_bytes)
        column, file = shard.columns[name], self._files[shard.number]
        if column.dtype != object or column.is_list or column.implied is not None:
            return column.row_bytes
        size = int(self._files.sizes[shard.number])
        opened = partial(_open_file, file, size, _FOOTER_BYTES, read_dictionary=[name])
        with blaming(file), decoding(), opened() as reader:
            leaf = reader.reader.column_paths.index([name])
            chunks = [reader.metadata.row_group(at).column(leaf) for at in range(reader.num_row_groups)]
            sizes = [each.total_uncompressed_size * bool(each.num_values) for each in chunks]
            cells = next(reader.iter_batches(1, [sizes.index(max(sizes))], [name]))[name]
        texts = getattr(cells, "dictionary", cells)
        return max(column.row_bytes, texts.nbytes // max(1, len(texts)))

    def fingerprint(self) -> str:
        return self._files.fingerprint()

    def close(self) -> None:
        self._cursors.close()


def _read_footer(
    file: Location, size: int, known: dict[Column, Column]
) -> tuple[int, dict[str, Column], int]:
    """Its rows, columns and size. ``known`` lets thousands of files share their few descriptions."""
    with _open_file(file, size) as reader:
        metadata, schema, leaves = reader.metadata, reader.schema_arrow, defaultdict(list)
        for number, path in enumerate(reader.reader.column_paths):
            leaves[path[0]].append(number)
    if any(b"pandas.period" in (field.metadata or {}).values() for field in schema):
        # Until pandas has registered its types with Arrow, a period is read as a bare integer.
        pa.array(import_module("pandas").array([], "period[D]"))
        schema = pa.ipc.read_schema(schema.serialize())
    groups = [group for group in map(metadata.row_group, range(metadata.num_row_groups)) if group.num_rows]
    columns = {}
    for name, column in describe_schema(schema).items() if groups else ():
        column = _with_statistics(column, groups, leaves[name])
        columns[name] = known.setdefault(column, column)
    for index in (schema.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(index, dict) and index["name"] is not None:  # a RangeIndex is stored as its bounds
            column = describe_type(str(index["name"]), pa.int64(), is_index=True)
            counted = range(index["start"], index["stop"], index["step"])
            cut = "is only stored as the range of a whole table; write it with preserve_index=True"
            fault = None if len(counted) == metadata.num_rows else cut
            columns.setdefault(column.name, replace(column, has_nulls=False, implied=counted, fault=fault))
    return metadata.num_rows, columns, metadata.serialized_size


def _with_statistics(column: Column, groups: list[pq.RowGroupMetaData], leaves: list[int]) -> Column:
    chunks = [group.column(leaf) for group in groups for leaf in leaves]
    lengths = [group.num_rows for group in groups]
    counts = [chunk.statistics.null_count if chunk.statistics else None for chunk in chunks]
    n_nulls = sum(count or 0 for count in counts)  # a null or empty list counts as one null value
    has_nulls = True if n_nulls else None if None in counts else False
    width, rest = divmod(sum(chunk.num_values for chunk in chunks), sum(lengths))
    if column.width is None and has_nulls is False and not rest and len(leaves) == 1:
        column = replace(column, width=width)
    if n_nulls == sum(lengths) and not column.is_list and column.dtype is not None:
        column = replace(column, is_blank=True)
    sizes = np.reshape([chunk.total_uncompressed_size for chunk in chunks], (len(groups), -1)).sum(axis=1)
    row_bytes = int(max(sizes // lengths)) + 8
    step = 1 << max(0, row_bytes.bit_length() - 3)  # rounded, so that shards share their descriptions
    row_bytes = -(-row_bytes // step) * step
    largest = max(chunk.total_uncompressed_size + chunk.total_compressed_size for chunk in chunks)
    page_bytes = len(leaves) * min(_PAGE_BYTES, 1 << largest.bit_length())
    if column.dtype == object:  # a page ends only after a whole batch of its writer, however long the texts
        page_bytes = max(page_bytes, 3 * min(_WRITTEN_ROWS, max(lengths)) * row_bytes)
    return replace(column, row_bytes=row_bytes, has_nulls=has_nulls, page_bytes=page_bytes)


class _Cursor:
    """A place in one file. A row group can only be decoded from its start."""

    def __init__(self, reader: pq.ParquetFile, columns: list[str], batch_rows: int, holds_file: bool) -> None:
        self._reader, self._columns, self._batch_rows = reader, columns, batch_rows
        self.holds_file = holds_file
        lengths = [reader.metadata.row_group(group).num_rows for group in range(reader.num_row_groups)]
        self._group_edges = np.cumsum([0, *lengths])
        self._group = -1
        self._batches: Iterator[pa.RecordBatch] = iter(())
        self._batch: pa.RecordBatch = ()
        self._batch_start = 0

    def _group_of(self, row: int) -> int:
        return int(np.searchsorted(self._group_edges, row, side="right")) - 1

    def group_start(self, row: int) -> int:
        return int(self._group_edges[self._group_of(row)])

    def batches(self, start: int, stop: int) -> Iterator[pa.RecordBatch]:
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
        self.cursor: _Cursor | None = None
        self.row = 0  # where the cursor stands, or will once the read that holds it is done
        self.busy = False

    def reaches(self, start: int, stop: int) -> bool:
        """Whether waiting for this cursor beats decoding the row group again as far as ``start``."""
        if self.cursor is None or self.cursor.holds_file:
            return True  # a second cursor would fetch the same bytes
        return self.row - self.cursor.group_start(start) > max(stop - start, start - self.row)


class _CursorPool:
    """Keeps a cursor for each of the reads that have run at once. It pickles empty."""

    def __init__(self) -> None:
        self._turn = threading.Condition()
        self._slots: list[_Slot] = []
        self._reads = self._most_reads = 0

    def __reduce__(self) -> tuple[object, ...]:
        return _CursorPool, ()

    @contextmanager
    def borrow(self, shard: int, start: int, stop: int, create: Callable[[], _Cursor]) -> Iterator[_Cursor]:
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
