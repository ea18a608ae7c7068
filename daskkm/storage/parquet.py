"""Parquet files: one list column or several numeric ones, with weights and ids."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from daskkm.errors import InputError
from daskkm.storage.damage import blaming, decoding
from daskkm.storage.files import FileSet, ShardSource
from daskkm.storage.location import Location
from daskkm.storage.nodata import as_stored
from daskkm.storage.parquet_cursor import Cursor, CursorPool, arrow, open_parquet_file
from daskkm.storage.table import (
    ID_NAMES,
    Selection,
    Table,
    check_known,
    check_table_shape,
    digest,
    listed,
)

_BATCH_VALUES = 2**18
_BYTES_PER_BATCH_VALUE = 48  # the value, its two levels and their growth, the last batch and a conversion
_PAGE_BYTES = 4 * 2**20  # a page and a dictionary of the writers' usual 1 MB, each packed and unpacked
_FOOTER_GROWTH = 12
_LIBRARY_BYTES = 64 * 2**20  # Arrow's code, and what its allocator keeps


@dataclass(frozen=True)
class _Column:
    """What a file's footer tells of a column."""

    type_name: str
    dtype: np.dtype | None  # None if it holds neither numbers nor text
    is_list: bool
    width: int | None  # None if the rows cannot all be of one length
    has_nulls: bool
    page_bytes: int

    @property
    def is_numeric(self) -> bool:
        return self.dtype is not None and self.dtype != object


class _Footer(NamedTuple):
    n_rows: int
    columns: dict[str, _Column]
    pandas_index: list[str]
    nbytes: int


class ParquetSource(ShardSource):
    """A ``Source`` over chosen columns of one or more Parquet files."""

    def __init__(self, files: FileSet, footers: Sequence[_Footer], names: Sequence[str], role: str) -> None:
        self._names, self._role = tuple(names), role
        self._cursors = CursorPool()
        shapes, dtypes, self._held_bytes = [], [], 0
        for index, footer in enumerate(footers):
            columns = [self._column(files, index, footer, name) for name in names] if footer.n_rows else []
            shapes.append((footer.n_rows, sum(column.width or 0 for column in columns)))
            dtypes.append(np.result_type(np.bool_, *(column.dtype for column in columns)))
            held = _FOOTER_GROWTH * footer.nbytes + sum(column.page_bytes for column in columns)
            self._held_bytes = max(self._held_bytes, held)
        super().__init__(files, shapes, dtypes)
        self._widths = [_first_filled(footers).columns[name].width or 0 for name in names]
        all_buffers = 2**20 if files.root.is_local else 16 * 2**20
        self._buffer_bytes = max(all_buffers // len(names), all_buffers // 64)

    def _column(self, files: FileSet, index: int, footer: _Footer, name: str) -> _Column:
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
                    width = self._to_numpy(batch.column(0), width, file, name, row).shape[1]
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
                for name, width in zip(self._names, self._widths, strict=True):
                    rows[:, at : at + width] = self._to_numpy(batch.column(name), width, file, name, row)
                    at += width

    def _to_numpy(self, array: Any, width: int | None, file: Location, name: str, row: int) -> np.ndarray:
        """One column of a batch, as a 2-D array. A null float is NaN, because pandas saves NaN so."""

        def refuse(at: Any, fault: str) -> InputError:
            return InputError(f"row {row + int(at)} of {file} {fault} in column {name!r}")

        array = getattr(array, "storage", array)
        if hasattr(array, "dictionary_decode"):
            array = array.dictionary_decode()
        if hasattr(array, "value_lengths"):
            if array.null_count:
                raise refuse(_first_null(array), "is null")
            lengths = _list_lengths(array)
            width = int(lengths[0]) if width is None else width
            if (odd := np.flatnonzero(lengths != width)).size:
                raise refuse(odd[0], f"has {lengths[odd[0]]} values instead of {width}")
            n_rows, array = len(array), array.flatten()
        else:
            n_rows, width = len(array), 1
        if array.null_count and (self._role != "features" or not arrow().types.is_floating(array.type)):
            raise refuse(_first_null(array) // width, "has a null")
        return _values(array).reshape(n_rows, width)

    def read_overhead_bytes(self, rows: int) -> int:
        batch = max(_BATCH_VALUES, self.shape[1]) * _BYTES_PER_BATCH_VALUE
        return _LIBRARY_BYTES + self._held_bytes + batch + 2 * self._buffer_bytes * len(self._names)

    def fingerprint(self) -> str:
        return digest(self._files.fingerprint(), self._names, self.shape)

    def close(self) -> None:
        self._cursors.close()


def _first_filled(footers: Sequence[_Footer]) -> _Footer:
    """An empty shard often has no columns, or columns of no type."""
    return next((footer for footer in footers if footer.n_rows), footers[0])


def _first_null(array: Any) -> int:
    return int(array.is_null().to_numpy(zero_copy_only=False).argmax())


def _list_lengths(array: Any) -> np.ndarray:
    if hasattr(array.type, "list_size"):
        return np.full(len(array), array.type.list_size)
    return np.diff(_values(array.offsets))


def _values(array: Any) -> np.ndarray:
    """Plain numbers are viewed in place: ``to_numpy`` would load pandas, at 50 MB a worker."""
    dtype = _numpy_type(array.type)
    if dtype is None or dtype.hasobject or array.null_count or arrow().types.is_boolean(array.type):
        return array.to_numpy(zero_copy_only=False)
    return np.frombuffer(array.buffers()[1] or b"", dtype, len(array), array.offset * dtype.itemsize)


def _numpy_type(kind: Any) -> np.dtype | None:
    types = arrow().types
    if types.is_boolean(kind):
        return np.dtype(np.uint8)
    if types.is_integer(kind) or types.is_floating(kind):
        letter = "f" if types.is_floating(kind) else "i" if types.is_signed_integer(kind) else "u"
        return np.dtype(f"{letter}{kind.byte_width}")
    is_text = str(kind).removeprefix("large_").startswith(("string", "binary", "fixed_size_binary"))
    return np.dtype(object) if is_text else None


def _read_footer(file: Location, size: int, known: dict[_Column, _Column]) -> _Footer:
    types = arrow().types
    with open_parquet_file(file, size) as reader:
        metadata, schema = reader.metadata, reader.schema_arrow
        leaves: dict[str, int] = {}
        for leaf, path in enumerate(reader.reader.column_paths):
            leaves.setdefault(path[0], leaf)
    groups = [metadata.row_group(group) for group in range(metadata.num_row_groups)]
    columns = {}
    for field in schema:
        kind = getattr(field.type, "storage_type", field.type)
        kind = kind.value_type if types.is_dictionary(kind) else kind
        is_list = hasattr(kind, "value_field")
        chunks = [group.column(leaves[field.name]) for group in groups]
        width, ragged = divmod(sum(chunk.num_values for chunk in chunks), max(1, metadata.num_rows))
        largest = max(
            (chunk.total_uncompressed_size + chunk.total_compressed_size for chunk in chunks), default=0
        )
        column = _Column(
            str(field.type),
            _numpy_type(kind.value_type if is_list else kind),
            is_list,
            getattr(kind, "list_size", None if ragged else width),
            any(chunk.is_stats_set and chunk.statistics.null_count for chunk in chunks),
            min(_PAGE_BYTES, 1 << largest.bit_length()),
        )
        columns[field.name] = known.setdefault(column, column)  # thousands of files repeat a few
    index = [
        name for name in (schema.pandas_metadata or {}).get("index_columns", ()) if isinstance(name, str)
    ]
    return _Footer(metadata.num_rows, columns, index, metadata.serialized_size)


def _choose_features(footer: _Footer, selection: Selection, ids: str | None, subject: str) -> list[str]:
    if selection.columns is not None:
        check_known(selection.columns, list(footer.columns), "column", subject)
        return list(selection.columns)
    usable = [
        name
        for name, column in footer.columns.items()
        if name not in (selection.weights, ids, *footer.pandas_index)
        and (column.is_numeric or selection.per_row)
    ]
    lists = [name for name in usable if footer.columns[name].is_list]
    if len(lists or usable) == 1:
        return lists or usable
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


def _default_ids(footer: _Footer, selection: Selection) -> str | None:
    """A column called id, or else a named pandas index."""
    named_index = [
        name for name in footer.pandas_index if len(footer.pandas_index) == 1 and not name.startswith("__")
    ]
    for name in (*ID_NAMES, *named_index):
        column = footer.columns.get(name)
        if column and column.dtype is not None and not column.is_list and not selection.per_row:
            return name
    return None


def open_parquet(files: FileSet, selection: Selection) -> Table:
    selection.allow("Parquet", "columns")
    footers: list[_Footer] = files.inspect(partial(_read_footer, known={}))
    first = _first_filled(footers)
    if not first.n_rows:
        raise InputError(f"{files} has no rows")
    ids = selection.ids or _default_ids(first, selection)
    names = _choose_features(first, selection, ids, str(files))
    values = ParquetSource(files, footers, names, "ids" if selection.per_row else "features")
    check_table_shape(values.shape, str(files))
    weights, id_source = (
        ParquetSource(files, footers, [name], role) if name and name in first.columns else None
        for name, role in ((selection.weights, "weights"), (ids, "ids"))
    )
    return Table(
        values,
        str(files),
        weights=weights,
        ids=id_source,
        feature_names=None if any(first.columns[name].is_list for name in names) else tuple(names),
        nodata=as_stored(selection.nodata, values.dtype),
        locations=files.locations,
        names=tuple(first.columns),
    )
