"""Parquet files: one list column or several numeric ones, with weights and ids."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from daskkm.errors import InputError, StoreError
from daskkm.files.damage import blaming, decoding
from daskkm.files.digests import digest
from daskkm.files.locations import Location
from daskkm.files.shards import FileSet, ShardSource
from daskkm.inputs.nodata import as_stored
from daskkm.inputs.opened import ID_NAMES, OpenedInput, Selection, check_known, check_table_shape, listed
from daskkm.inputs.parquet.columns import Column, Footer, read_footer, to_numpy
from daskkm.inputs.parquet.cursor import Cursor, CursorPool, arrow, open_parquet_file

_BATCH_VALUES = 2**18
_BYTES_PER_BATCH_VALUE = 48  # the value, its two levels and their growth, the last batch and a conversion
_FOOTER_GROWTH = 12
_LIBRARY_BYTES = 64 * 2**20  # Arrow's code, and what its allocator keeps


class ParquetSource(ShardSource):
    """A ``Source`` over chosen columns of one or more Parquet files."""

    def __init__(self, files: FileSet, footers: Sequence[Footer], names: Sequence[str], role: str) -> None:
        self._names, self._role = tuple(names), role
        self._cursors = CursorPool()
        shapes, dtypes, self._held_bytes = [], [], 0
        for index, footer in enumerate(footers):
            columns = [self._column(files, index, footer, name) for name in names] if footer.n_rows else []
            shapes.append((footer.n_rows, sum(column.width or 0 for column in columns)))
            # A decimal key may have more digits than float64.
            kinds = [object if role == "ids" and column.is_decimal else column.dtype for column in columns]
            dtypes.append(np.result_type(np.bool_, *kinds))
            held = _FOOTER_GROWTH * footer.nbytes + sum(column.page_bytes for column in columns)
            self._held_bytes = max(self._held_bytes, held)
        super().__init__(files, shapes, dtypes)
        self._columns = [_first_filled(footers).columns[name] for name in names]
        all_buffers = 2**20 if files.root.is_local else 16 * 2**20
        self._buffer_bytes = max(all_buffers // len(names), all_buffers // 64)

    def _column(self, files: FileSet, index: int, footer: Footer, name: str) -> Column:
        file = files[index]
        check_known([name], list(footer.columns), "column", str(file))
        column = footer.columns[name]
        usable = column.is_numeric or (self._role == "ids" and column.dtype is not None)
        if not usable or (column.is_list and self._role != "features"):
            raise InputError(
                f"column {name!r} of {file} holds {column.type_name}, which cannot be {self._role}"
            )
        if column.width is None or (column.has_nulls and self._role == "ids"):
            # The footer shows a fault, and only the rows can tell where.
            with blaming(file), decoding(), open_parquet_file(file, int(files.sizes[index]), 2**20) as reader:
                width = None
                for row, batch in Cursor(reader, [name], 1024).batches(0, footer.n_rows):
                    width = self._to_numpy(batch, column, width, file, row).shape[1]
            raise InputError(f"column {name!r} of {file} has null or ragged rows")
        return column

    def _read_shard(self, index: int, start: int, out: np.ndarray) -> None:
        file, stop = self._files[index], start + len(out)

        def create() -> Cursor:
            reader = open_parquet_file(file, int(self._files.sizes[index]), self._buffer_bytes)
            return Cursor(reader, self._names, max(1, _BATCH_VALUES // self.shape[1]))

        with decoding(), self._cursors.borrow(index, start, stop, create) as cursor:
            for row, batch in cursor.batches(start, stop):
                rows, at = out[row - start : row - start + len(batch)], 0
                for column in self._columns:
                    width = column.width or 0
                    rows[:, at : at + width] = self._to_numpy(batch, column, width, file, row)
                    at += width

    def _to_numpy(
        self, batch: Any, column: Column, width: int | None, file: Location, row: int
    ) -> np.ndarray:
        def refuse(at: Any, fault: str) -> InputError:
            return InputError(f"row {row + int(at)} of {file} {fault} in column {'.'.join(column.path)!r}")

        return to_numpy(batch, column.path, width, self._role, refuse)

    def read_overhead_bytes(self, rows: int) -> int:
        batch = max(_BATCH_VALUES, self.shape[1]) * _BYTES_PER_BATCH_VALUE
        return _LIBRARY_BYTES + self._held_bytes + batch + 2 * self._buffer_bytes * len(self._names)

    def fingerprint(self) -> str:
        return digest(self._files.fingerprint(), self._names, self.shape)

    def close(self) -> None:
        self._cursors.close()


class ParquetColumns:
    """A ``ColumnReader`` over one or more Parquet files."""

    def __init__(self, files: FileSet, footers: Sequence[Footer], names: Sequence[str]) -> None:
        self._files, self._names, self._cursors = files, list(names), CursorPool()
        self._offsets = np.cumsum([0, *(footer.n_rows for footer in footers)])
        first = _first_filled(footers)
        check_known(names, list(first.columns), "column", str(files))
        self.schema = arrow().schema([(name, first.columns[name].type) for name in names])

    def read_table(self, start: int, stop: int) -> Any:
        pieces = []
        while start < stop:
            index = int(np.searchsorted(self._offsets, start, side="right")) - 1
            file, first, end = (
                self._files[index],
                int(self._offsets[index]),
                min(stop, int(self._offsets[index + 1])),
            )

            def create(file: Location = file, size: int = int(self._files.sizes[index])) -> Cursor:
                return Cursor(open_parquet_file(file, size, 2**20), self._names, 1024)

            with (
                blaming(file),
                decoding(),
                self._cursors.borrow(index, start - first, end - first, create) as cursor,
            ):
                for _, batch in cursor.batches(start - first, end - first):
                    pieces.append(arrow().table(batch).flatten().select(self._names).cast(self.schema))
            start = end
        return arrow().concat_tables(pieces)

    def fingerprint(self) -> str:
        return digest(self._files.fingerprint(), self._names)

    def close(self) -> None:
        self._cursors.close()


def _first_filled(footers: Sequence[Footer]) -> Footer:
    """An empty shard often has no columns, or columns of no type."""
    return next((footer for footer in footers if footer.n_rows), footers[0])


def _choose_features(footer: Footer, selection: Selection, ids: str | None, subject: str) -> list[str]:
    if selection.columns is not None:
        check_known(selection.columns, list(footer.columns), "column", subject)
        return list(selection.columns)
    others = {
        name: column
        for name, column in footer.columns.items()
        if name not in (selection.weights, ids, *footer.pandas_index, *selection.keep)
    }
    usable = [name for name, column in others.items() if column.is_numeric or selection.per_row]
    lists = [name for name in usable if others[name].is_list]
    lists = [name for name in lists if len(others[name].path) == 1] or lists
    if len(lists) == 1:
        return lists
    if len(usable) == 1:
        # Beside vectors in a form that cannot be read, a lone number is more likely their label.
        if doubtful := [name for name in others if name not in usable and others[name].may_hide_vectors]:
            raise InputError(
                f"{subject} has no list of numbers, and {listed(doubtful)} cannot be features; "
                f"to cluster {usable[0]!r} alone, choose it with 'columns'"
            )
        return usable
    if not usable:
        raise InputError(
            f"{subject} has no column of numbers or lists of numbers; it has {listed(footer.columns)}"
        )
    if selection.per_row:
        raise InputError(
            f"{subject} must have one column, to give a value for each row; it has {listed(usable)}"
        )
    kind = "list" if lists else "numeric"
    raise InputError(
        f"{subject} has several {kind} columns: {listed(lists or usable)}; choose with 'columns'"
    )


def _default_ids(footer: Footer, selection: Selection) -> str | None:
    """A column called id, or else a named pandas index."""
    named_index = [
        name for name in footer.pandas_index if len(footer.pandas_index) == 1 and not name.startswith("__")
    ]
    for name in (*ID_NAMES, *named_index):
        column = footer.columns.get(name)
        if column and column.dtype is not None and not column.is_list and not selection.per_row:
            return name
    return None


def open_parquet(files: FileSet, selection: Selection) -> OpenedInput:
    selection.allow("Parquet", "columns")
    footers: list[Footer] = files.inspect(partial(read_footer, known={}))
    first = _first_filled(footers)
    if not first.n_rows:
        raise InputError(f"{files} has no rows")
    ids = selection.ids or _default_ids(first, selection)
    names = _choose_features(first, selection, ids, str(files))
    values = ParquetSource(files, footers, names, selection.per_row or "features")
    check_table_shape(values.shape, str(files))
    weights, id_source = None, None
    if selection.weights and selection.weights in first.columns:
        weights = ParquetSource(files, footers, [selection.weights], "weights")
    if ids and ids in first.columns:
        try:
            id_source = ParquetSource(files, footers, [ids], "ids")
        except InputError as error:
            if selection.ids or isinstance(error, StoreError):
                raise
            warnings.warn(f"the labels get no ids: {error}", UserWarning, stacklevel=1)
    return OpenedInput(
        values,
        str(files),
        weights=weights,
        ids=id_source,
        kept=(ParquetColumns(files, footers, selection.keep),) if selection.keep else (),
        feature_names=None if any(first.columns[name].is_list for name in names) else tuple(names),
        nodata=as_stored(selection.nodata, values.dtype),
        locations=files.locations,
        names=tuple(first.columns),
    )
