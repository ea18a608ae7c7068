"""Tables in memory: pandas, Polars, Hugging Face, and whatever has Arrow's stream interface."""

from __future__ import annotations

from collections.abc import Callable, Generator, Hashable, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from functools import cache
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from daskkm.errors import InputError
from daskkm.files.digests import digest
from daskkm.inputs.arrays import check_distinct_as_text, first_cell, holds_vectors, unmasked
from daskkm.inputs.catalog import SERIES, Catalog, Hints, Use
from daskkm.inputs.columns import Cells, Column, by_name, cells_at, describe_schema, describe_type
from daskkm.inputs.coordinates import as_labels
from daskkm.inputs.messages import listed
from daskkm.inputs.row_columns import to_arrow
from daskkm.inputs.sources.table import Batches, Shard
from daskkm.inputs.table_catalog import TableCatalog
from daskkm.inputs.values import is_instance, is_numeric, row_dtype

_SAMPLED_ROWS = 64


def describe_object(data: Any, hints: Hints) -> Catalog:
    if is_instance(data, "datasets", "DatasetDict"):
        raise InputError(f"the DatasetDict has the splits {listed(data)}; pass one of them")
    if is_instance(data, "datasets", "Dataset"):
        catalog = _arrow_catalog(data.with_format("arrow")[:])
        catalog.kind, catalog.default_ids = "table", catalog.stored_ids  # as when it is read from its folder
        return catalog
    if isinstance(data, np.ndarray):
        data = pd.Series(data, dtype=object)
    if is_instance(data, "polars", "Series") and hasattr(data.dtype, "fields"):
        data = data.struct.unnest()
    is_series = isinstance(data, pd.Series | pa.Array | pa.ChunkedArray) or is_instance(
        data, "polars", "Series"
    )
    if is_series:
        data = (
            pa.table({SERIES: data})
            if isinstance(data, pa.Array | pa.ChunkedArray)
            else data.to_frame(SERIES)
        )
    if isinstance(data, pd.DataFrame):
        catalog = pandas_catalog(data)
    elif is_instance(data, "polars", "DataFrame"):
        catalog = _polars_catalog(data)
    else:
        catalog = _arrow_catalog(pa.table(data))
    if is_series:
        check_series(catalog, hints)
    return catalog


def check_series(catalog: Catalog, hints: Hints) -> None:
    if not (hints.per_row or catalog.fields[SERIES].is_list or catalog.fields[SERIES].dtype == object):
        raise InputError("the input must be 2-D (rows × features), but is one column. Reshape your data")


class FrameCatalog(TableCatalog):
    """Most columns of a wide table are never read, so ``cells`` converts one only once it is chosen."""

    def __init__(
        self,
        columns: Mapping[str, Column],
        n_rows: int,
        cells: Callable[[Column, Use], Cells],
        subject: str = "the data frame",
    ) -> None:
        super().__init__(subject, [Shard(subject, n_rows, columns)])
        self.kind, self.stored_ids, self.default_ids = "frame", self.default_ids, None
        self._cells = cache(lambda name, use: cells(columns[name], use))

    def _inspect(self, column: Column, use: Use) -> Column:
        if use != "ids":  # which may be text that is made of other things
            column.check(use, self.subject)
        return described(column, self._cells(column.name, use), self.subject)

    def _batches(self, shards: Sequence[Shard], names: Sequence[str], batch_rows: int, use: Use) -> Batches:
        return _HeldCells([self._cells(name, use) for name in names])


class _HeldCells(Batches):
    in_memory, shard_bytes = True, 0

    def __init__(self, columns: Sequence[Cells]) -> None:
        self._columns = columns

    def read(self, shard: int, start: int, stop: int) -> Generator[Sequence[Cells], None, None]:
        yield [dense(cells[start:stop]) for cells in self._columns]

    def fingerprint(self) -> str:
        step = max(1, len(self._columns[0]) // _SAMPLED_ROWS)
        return digest([to_arrow(dense(cells[::step])).to_pylist() for cells in self._columns])


def dense(cells: Cells) -> Cells:
    return np.asarray(cells) if isinstance(cells, pd.arrays.SparseArray) else cells


def described(column: Column, cells: Cells, subject: str) -> Column:
    """The column as all of its cells show it to be."""
    if isinstance(cells, pa.Array | pa.ChunkedArray):
        found = replace(describe_type(column.path, cells.type), fault=column.fault)
        is_blank = 0 < cells.null_count == len(cells) and not found.is_list
        has_nulls = any(map(_has_nulls, cells.chunks if isinstance(cells, pa.ChunkedArray) else [cells]))
        return replace(
            found,
            is_blank=is_blank,
            has_nulls=has_nulls,
            row_bytes=cells.get_total_buffer_size() // max(1, len(cells)),
        )
    if isinstance(cells, pd.arrays.SparseArray):
        return replace(column, has_nulls=bool(pd.isna(cells.fill_value)))
    if cells.dtype != object:
        return replace(column, dtype=row_dtype(cells.dtype, subject), has_nulls=False)
    present, dtypes = np.flatnonzero(~pd.isna(cells)), set()
    for row in present.tolist():
        vector = unmasked(cells[row])
        if vector.shape != (column.width,):
            raise InputError(
                f"row {row} of the input is not a vector of {column.width} values, as the first is"
            )
        dtypes.add(np.dtype(np.float64) if vector.dtype == object else vector.dtype)
    dtype = np.result_type(*(row_dtype(each, f"column {column.name!r}") for each in dtypes))
    return replace(column, dtype=dtype, has_nulls=len(present) < len(cells))


def _has_nulls(cells: pa.Array) -> bool:
    cells = cells.storage if isinstance(cells, pa.ExtensionArray) else cells
    if isinstance(cells, pa.DictionaryArray):
        return bool(cells.null_count or cells.dictionary.null_count)
    return bool(cells.null_count or (hasattr(cells, "value_lengths") and cells.flatten().null_count))


def _arrow_catalog(table: pa.Table) -> FrameCatalog:
    return FrameCatalog(
        describe_schema(table.schema), len(table), lambda column, _: cells_at(table, column.path)
    )


def _polars_catalog(frame: Any) -> FrameCatalog:
    def convert(cells: Any) -> pa.Array:
        """Polars would hand over the addresses of its objects, and Arrow has no integers of 128 bits."""
        is_foreign = cells.dtype.is_object() or str(cells.dtype).endswith("Int128")
        return to_arrow(cells.to_list()) if is_foreign else cells.to_arrow()

    firsts = pa.table({cells.name: convert(cells.head(_SAMPLED_ROWS)) for cells in frame})
    return FrameCatalog(
        describe_schema(firsts.schema),
        len(frame),
        lambda column, _: cells_at(pa.table({column.path[0]: convert(frame[column.path[0]])}), column.path),
    )


def pandas_series(frame: pd.DataFrame) -> list[tuple[Hashable, pd.Series, bool]]:
    """The label and cells of each column and named level of the index, and whether it is of the index."""
    levels = [(name, frame.index.get_level_values(at)) for at, name in enumerate(frame.index.names) if name]
    return [(*item, False) for item in frame.items()] + [
        (name, pd.Series(level, copy=False), True) for name, level in levels
    ]


def numbered_columns(labels: pd.Index) -> dict[str, str]:
    return {
        str(label): text
        for label, text in zip(labels, as_labels(labels.to_numpy()), strict=True)
        if not isinstance(label, str)
    }


def pandas_catalog(frame: pd.DataFrame, subject: str = "the data frame") -> FrameCatalog:
    found = pandas_series(frame)
    columns = by_name(describe_series(str(label), series, is_index) for label, series, is_index in found)
    series_of = {str(label): series for label, series, _ in reversed(found)}
    catalog = FrameCatalog(
        columns, len(frame), lambda column, use: cells_of(series_of[column.name], use), subject
    )
    catalog.index, catalog.numbered = frame.index, numbered_columns(frame.columns)
    return catalog


def describe_series(name: str, series: pd.Series, is_index: bool = False) -> Column:
    """By its type, or by its first cell if it holds objects."""
    dtype = series.dtype.subtype if isinstance(series.dtype, pd.SparseDtype) else series.dtype
    if isinstance(dtype, np.dtype) and dtype.kind not in "OMm":
        column = Column((name,), dtype, row_dtype(dtype, name) if is_numeric(dtype) else None)
    elif series.dtype != object:
        column = describe_type((name,), to_arrow(series.iloc[:0]).type)
    elif holds_vectors(first := first_cell(series.to_numpy())):
        own = unmasked(first[0]).dtype
        column = Column(
            (name,), dtype, row_dtype(own, name) if is_numeric(own) else np.dtype(float), True, len(first[0])
        )
    elif len(first) and _are_numbers(first):
        column = Column((name,), dtype, np.dtype(np.float64))
    else:
        column = describe_type((name,), to_arrow(first).type)
    return replace(column, is_index=True) if is_index else column


def cells_of(series: pd.Series, use: Use) -> Cells:
    dtype = series.dtype
    if use == "keep":
        return to_arrow(series)
    if isinstance(dtype, pd.SparseDtype) and is_numeric(dtype.subtype):
        return series.array
    if isinstance(dtype, np.dtype) and is_numeric(dtype):
        return series.to_numpy()
    if use == "ids" and (isinstance(dtype, pd.PeriodDtype) or holds_vectors(series.to_numpy())):
        series = series.map(str, na_action="ignore")  # periods, and tuples such as a MultiIndex gives
    elif series.dtype == object and holds_vectors(series.to_numpy()):
        return series.to_numpy()
    elif series.dtype == object and use == "ids":
        check_distinct_as_text(series.to_numpy())
    elif series.dtype == object and _are_numbers(series.dropna()):  # Arrow has no one type for all of them
        return series.to_numpy(np.float64, na_value=np.nan)
    return to_arrow(series)


def _are_numbers(cells: Any) -> bool:
    return all(isinstance(cell, Real | Decimal | np.bool_) for cell in cells)
