"""Parquet files as a table."""

from __future__ import annotations

import re
import warnings
from bisect import bisect_left, bisect_right
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import groupby

import numpy as np
import pyarrow as pa

from daskkm.errors import InputError
from daskkm.files.damage import blaming, decoding, one_line
from daskkm.files.digests import digest
from daskkm.files.shards import FileSet, ShardSource
from daskkm.inputs.columns import (
    Column,
    Path,
    arrow_rows,
    cells_at,
    common_dtype,
    fill_rows,
    kept_type,
    refusal,
)
from daskkm.inputs.opened import OpenedInput, Selection, listed
from daskkm.inputs.parquet.cursor import Cursor, CursorPool, open_cursor, open_parquet_file
from daskkm.inputs.parquet.footers import Footer, read_footer
from daskkm.inputs.tables import open_table

_BATCH_VALUES = 2**18
_BYTES_PER_BATCH_VALUE = 48  # the value, its two levels and their growth, the last batch and a conversion
_FOOTER_GROWTH = 12
_LIBRARY_BYTES = 64 * 2**20  # Arrow's code, and what its allocator keeps
_OPEN_FILES_BYTES = 96 * 2**20
_SCAN_ROWS = 1024
_POLARS_PART = re.compile(r"(^|/)0[0-9a-f]{7}\.parquet$")

_Shards = dict[int, Column]
"""A column as each shard with rows has it."""


def open_parquet(files: FileSet, selection: Selection) -> OpenedInput:
    table = _ParquetTable(files)
    opened = open_table(table, selection)
    if opened.is_sliced:
        table.warn_of_further_columns()
    if opened.ids is None and not (selection.ids or selection.per_row):
        table.warn_of_lost_index()
    _warn_of_hexadecimal(files)
    table.warn_of_stale_files()
    return replace(opened, locations=files.locations)


def _warn_of_hexadecimal(files: FileSet) -> None:
    """Polars counts its parts so, and natural order puts 0000000a before 00000001."""
    folders = groupby(files.keys, lambda key: key.rpartition("/")[0])
    if all(map(_POLARS_PART.search, files.keys)) and any(
        keys != sorted(keys) for keys in (list(each) for _, each in folders)
    ):
        warnings.warn(
            f"the parts of {files} are numbered in hexadecimal, and are read in another order than Polars "
            "reads them; take ids and weights from their columns, and match nothing to them by position",
            stacklevel=1,
        )


class _ParquetTable:
    is_stored = True

    def __init__(self, files: FileSet) -> None:
        self._files = files
        self._footers: list[Footer] = files.inspect(partial(read_footer, known={}))
        # An empty shard often has no columns, or columns of no type.
        self._filled = [index for index, footer in enumerate(self._footers) if footer.n_rows]
        if not self._filled:
            raise InputError(f"{files} has no rows")
        columns = dict(self._footers[self._filled[0]].columns)
        for path in [path for path, column in columns.items() if column.is_blank]:
            others = (self._footers[index].columns.get(path) for index in self._filled)
            columns[path] = next((other for other in others if other and not other.is_blank), columns[path])
        self.columns = list(columns.values())

    def __str__(self) -> str:
        return str(self._files)

    def warn_of_further_columns(self) -> None:
        known = {column.path for column in self.columns}
        for index in self._filled:
            columns = self._footers[index].columns.values()
            if further := [each.name for each in columns if each.path not in known and not each.is_index]:
                warnings.warn(
                    f"the slice counts the columns of {self._files[self._filled[0]]}, so it leaves out "
                    f"{listed(further)} of {self._files[index]}; name the columns to choose them",
                    stacklevel=1,
                )
                return

    def warn_of_lost_index(self) -> None:
        if name := self._footers[self._filled[0]].lost_index:
            warnings.warn(
                f"the files of {self} hold the index {name!r} only as the range of a whole table, so it "
                "cannot be their ids; write them with index=True, or preserve_index=True",
                stacklevel=1,
            )

    def warn_of_stale_files(self) -> None:
        """Dask and fastparquet read only what ``_metadata`` lists, and leave earlier parts in the folder."""
        if (summary := self._files.summary) is None:
            return
        n_rows = sum(footer.n_rows for footer in self._footers)
        with (
            suppress(pa.ArrowException),
            open_parquet_file(self._files.root / summary.key, summary.size) as reader,
        ):
            if 0 < reader.metadata.num_rows != n_rows:
                warnings.warn(
                    f"the files of {self} hold {n_rows} rows, which are all read, but its _metadata lists "
                    f"{reader.metadata.num_rows}; if an earlier write left some of them, delete those",
                    stacklevel=1,
                )

    def _in_shards(self, column: Column) -> _Shards:
        found = {}
        for index in self._filled:
            columns = self._footers[index].columns
            if column.path not in columns:
                has = listed(other.name for other in columns.values())
                raise InputError(f"{self._files[index]} has no column {column.name!r}; it has {has}")
            found[index] = columns[column.path]
        return found

    def _scan(self, index: int, column: Column, role: str) -> Iterator[np.ndarray]:
        """Where the footer only shows that there is a gap or a fault, the rows tell the rest."""
        file = self._files[index]
        with (
            blaming(file),
            decoding(),
            open_parquet_file(file, int(self._files.sizes[index]), 2**20) as reader,
        ):
            for row, batch in Cursor(reader, [column.name], _SCAN_ROWS).batches(
                0, self._footers[index].n_rows
            ):
                yield arrow_rows(cells_at(batch, column.path), None, role, refusal(column, file, row))

    def _width(self, shards: _Shards, role: str) -> int:
        shards = {index: column for index, column in shards.items() if not column.is_blank}
        declared = (column.width for column in shards.values())
        scanned = (
            rows.shape[1] for index, column in shards.items() for rows in self._scan(index, column, role)
        )
        return next(filter(None, declared), 0) or next(filter(None, scanned), 0 if shards else 1)

    def values(self, columns: Sequence[Column], role: str) -> ParquetSource:
        by_column = [self._in_shards(column) for column in columns]
        for shards in by_column:
            for index, column in shards.items():
                column.check(role, self._files[index])
                if role == "ids" and (column.has_nulls or column.is_blank):
                    for _ in self._scan(index, column, role):  # it ends in the error that names the row
                        pass
        columns = [
            replace(column, width=self._width(shards, role))
            for column, shards in zip(columns, by_column, strict=True)
        ]
        shapes, dtypes, held_bytes = [], [], 0
        for index, footer in enumerate(self._footers):
            own = [shards.get(index, column) for column, shards in zip(columns, by_column, strict=True)]
            widths = (
                (None if each.is_blank else each.width) or column.width or 0
                for each, column in zip(own, columns, strict=True)
            )
            shapes.append((footer.n_rows, sum(widths)))
            dtypes.append(common_dtype(own, role))
            held_bytes = max(
                held_bytes, _FOOTER_GROWTH * footer.nbytes + sum(each.page_bytes for each in own)
            )
        return ParquetSource(self._files, columns, by_column, role, shapes, dtypes, held_bytes)

    def readers(self, columns: Sequence[Column]) -> list[ParquetColumns]:
        fields = {}
        for column in columns:
            kinds = {
                kept_type(each.type): None for each in self._in_shards(column).values() if not each.is_blank
            }
            schemas = [pa.schema([(column.name, kind)]) for kind in kinds or [kept_type(column.type)]]
            try:
                fields[column.path] = pa.unify_schemas(schemas, promote_options="permissive").field(0)
            except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
                raise InputError(f"the shards of {self} differ in a kept column: {one_line(error)}") from None
        batches = _Batches(self._files, [self._in_shards(column) for column in columns], _SCAN_ROWS)
        return [ParquetColumns(self._files, [footer.n_rows for footer in self._footers], fields, batches)]


class _Batches:
    """Some columns of the files, read forwards by cursors that outlast a read."""

    def __init__(
        self, files: FileSet, shards: Sequence[_Shards], batch_rows: int, whole: bool = False
    ) -> None:
        names = [next(iter(each.values())).name for each in shards]
        self._files, self._names, self._batch_rows, self._whole = files, names, batch_rows, whole
        self._counted = {index: column for each in shards for index, column in each.items() if column.counted}
        self._cursors = CursorPool()
        all_buffers = 2**20 if files.root.is_local else 16 * 2**20
        self.buffer_bytes = max(all_buffers // len(names), all_buffers // 64)

    def read(self, index: int, start: int, stop: int) -> Generator[tuple[int, pa.RecordBatch], None, None]:
        def create() -> Cursor:
            file, size = self._files[index], int(self._files.sizes[index])
            return open_cursor(file, size, self._names, self._batch_rows, self.buffer_bytes, self._whole)

        with decoding(), self._cursors.borrow(index, start, stop, create) as cursor:
            for row, batch in cursor.batches(start, stop):
                if (column := self._counted.get(index)) and column.counted:
                    numbers = pa.array(column.counted[row : row + len(batch)], pa.int64())
                    batch = pa.record_batch([*batch.columns, numbers], [*batch.schema.names, column.name])
                yield row, batch

    def close(self) -> None:
        self._cursors.close()


class ParquetSource(ShardSource):
    """A ``Source`` over chosen columns of one or more Parquet files."""

    def __init__(
        self,
        files: FileSet,
        columns: Sequence[Column],
        shards: Sequence[_Shards],
        role: str,
        shapes: Sequence[tuple[int, int]],
        dtypes: Sequence[np.dtype],
        held_bytes: int,
    ) -> None:
        super().__init__(files, shapes, dtypes, exact=role == "ids")
        self._columns, self._role, width = columns, role, max(1, self.shape[1])
        found = (column.dtype for each in shards for column in each.values() if not column.is_blank)
        self.stored_dtypes = {dtype for dtype in found if dtype is not None}
        self._names = tuple(column.name for column in columns)
        self._batches = _Batches(files, shards, max(1, _BATCH_VALUES // width), role == "features")
        batch_values = min(max(_BATCH_VALUES, width), width * max(n_rows for n_rows, _ in shapes))
        buffers = min(self._batches.buffer_bytes * len(columns), int(files.sizes.max()))
        self._file_bytes = held_bytes + batch_values * _BYTES_PER_BATCH_VALUE + 2 * buffers
        self.files_at_once = max(1, min(self.files_at_once, _OPEN_FILES_BYTES // self._file_bytes))

    def _read_shard(self, index: int, start: int, out: np.ndarray) -> None:
        file = self._files[index]
        with closing(self._batches.read(index, start, start + len(out))) as batches:
            for row, batch in batches:
                parts = (
                    arrow_rows(cells_at(batch, each.path), each.width, self._role, refusal(each, file, row))
                    for each in self._columns
                )
                fill_rows(out[row - start : row - start + len(batch)], self._columns, parts, file)

    def read_overhead_bytes(self, rows: int) -> int:
        return _LIBRARY_BYTES + self.most_files_open(rows) * self._file_bytes

    def fingerprint(self) -> str:
        return digest(self._files.fingerprint(), self._names, self.shape)

    def close(self) -> None:
        self._batches.close()


class ParquetColumns:
    """A ``ColumnReader`` over one or more Parquet files."""

    def __init__(
        self, files: FileSet, lengths: Sequence[int], fields: dict[Path, pa.Field], batches: _Batches
    ) -> None:
        self._files, self._paths, self._offsets = files, list(fields), np.cumsum([0, *lengths]).tolist()
        self.schema = pa.schema(fields.values())
        self._batches = batches

    def read_table(self, start: int, stop: int) -> pa.Table:
        pieces = []
        for index in range(bisect_right(self._offsets, start) - 1, bisect_left(self._offsets, stop)):
            first, end = self._offsets[index : index + 2]
            if first < end:
                with blaming(self._files[index]):
                    batches = self._batches.read(index, max(start, first) - first, min(stop, end) - first)
                    pieces += [self._conformed(batch) for _, batch in list(batches)]
        return pa.Table.from_batches(pieces, self.schema)

    def _conformed(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        columns = [
            pa.nulls(len(cells), kind) if cells.null_count == len(cells) else cells.cast(kind)
            for cells, kind in zip(map(partial(cells_at, batch), self._paths), self.schema.types, strict=True)
        ]
        return pa.record_batch(columns, schema=self.schema)

    def fingerprint(self) -> str:
        return digest(self._files.fingerprint(), self.schema.names)

    def close(self) -> None:
        self._batches.close()
