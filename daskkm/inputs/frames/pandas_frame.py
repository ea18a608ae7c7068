"""pandas frames, whose object columns show their type only in their cells."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from decimal import Decimal
from numbers import Real

import numpy as np
import pandas as pd
import pyarrow as pa

from daskkm.inputs.arrays import check_distinct_as_text, first_cell, holds_vectors
from daskkm.inputs.columns import Column, describe_type
from daskkm.inputs.frames.source import Cells, FrameSource
from daskkm.inputs.opened import ColumnReader, Values, is_numeric, row_dtype
from daskkm.inputs.row_columns import FrameColumns, to_arrow


class PandasFrame:
    is_stored = False

    def __init__(self, frame: pd.DataFrame) -> None:
        levels = [
            (name, frame.index.get_level_values(at)) for at, name in enumerate(frame.index.names) if name
        ]
        self.columns: list[Column] = []
        self._content: dict[int, tuple[Hashable, pd.Series]] = {}  # by identity, since names may repeat
        for label, series in frame.items():
            self._add(label, series)
        for label, level in levels:
            self._add(label, pd.Series(level, copy=False), is_index=True)

    def _add(self, label: Hashable, series: pd.Series, is_index: bool = False) -> None:
        column = describe_series(str(label), series)
        self.columns.append(replace(column, is_index=True) if is_index else column)
        self._content[id(self.columns[-1])] = label, series

    def __str__(self) -> str:
        return "the data frame"

    def values(self, columns: Sequence[Column], role: str) -> Values:
        chosen = [self._content[id(column)][1] for column in columns]
        # Tuples, such as a MultiIndex gives, and periods.
        if role == "ids" and (columns[0].is_list or isinstance(chosen[0].dtype, pd.PeriodDtype)):
            chosen = [chosen[0].map(str, na_action="ignore")]
            columns = [describe_series(columns[0].name, chosen[0])]
        if role == "ids" and chosen[0].dtype == object:
            check_distinct_as_text(chosen[0].to_numpy())
        source = FrameSource(columns, [cells_of(series, role) for series in chosen], role, str(self))
        source.pandas_columns = chosen if role == "features" else ()
        is_boxed = any(each.dtype == object for each in chosen) and not any(each.is_list for each in columns)
        if is_boxed and role != "ids":
            source.dtype = np.dtype(np.float64)  # as checkpoints have it, whatever the objects' own types
        return source

    def readers(self, columns: Sequence[Column]) -> list[ColumnReader]:
        cells = {column.name: self._content[id(column)][1] for column in columns}
        return [FrameColumns(cells, list(cells))]


def _holds_numbers(series: pd.Series) -> bool:
    dtype = (
        getattr(series.dtype, "subtype", None) if isinstance(series.dtype, pd.SparseDtype) else series.dtype
    )
    return isinstance(dtype, np.dtype) and is_numeric(dtype)


def describe_series(name: str, series: pd.Series) -> Column:
    """By its type or its first cell, since most columns of a wide table are never read."""
    if _holds_numbers(series):
        dtype = getattr(series.dtype, "subtype", series.dtype)
        return Column((name,), dtype, row_dtype(dtype, name))
    if isinstance(series.dtype, np.dtype) and series.dtype.kind in "cfV":
        return Column((name,), series.dtype, None)
    if series.dtype != object:
        return describe_type((name,), to_arrow(series.iloc[:0]).type)
    first = first_cell(series.to_numpy())
    if holds_vectors(first):
        return Column((name,), series.dtype, np.dtype(np.float64), is_list=True, width=len(first[0]))
    column = describe_type((name,), to_arrow(first).type)
    if column.type == pa.string() and _are_numbers(pd.Series(first, dtype=object)):
        return Column((name,), series.dtype, np.dtype(np.float64))
    return replace(column, type=series.dtype) if column.type == pa.string() else column


def cells_of(series: pd.Series, role: str) -> Cells:
    if _holds_numbers(series):
        return series.array if isinstance(series.dtype, pd.SparseDtype) else series.to_numpy()
    if series.dtype == object and holds_vectors(series.to_numpy()):
        return series.to_numpy()
    cells = to_arrow(series)
    # Arrow has no one type for booleans beside floats, nor for integers of over 64 bits.
    if role != "ids" and series.dtype == object and cells.type == pa.string() and _are_numbers(series):
        return series.to_numpy(np.float64, na_value=np.nan)
    return cells


def _are_numbers(series: pd.Series) -> bool:
    return all(isinstance(cell, Real | Decimal | np.bool_) for cell in series.dropna())
