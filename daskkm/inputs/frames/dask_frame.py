"""Dask frames of pandas partitions, which stay lazy."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import pyarrow as pa

from daskkm.errors import InputError
from daskkm.inputs.columns import Column, common_dtype, fill_rows, kept_type, refusal
from daskkm.inputs.frames.pandas_frame import PandasFrame, cells_of, describe_series
from daskkm.inputs.frames.row_order import check_matchable, with_fixed_order
from daskkm.inputs.frames.source import cell_rows, described
from daskkm.inputs.opened import ColumnReader, Selection, check_known
from daskkm.inputs.row_columns import ArrayColumn, to_arrow

if TYPE_CHECKING:
    import dask.array as da
    import dask.dataframe as dd


class DaskFrame(PandasFrame):
    """Described by its metadata, and by its first cells where only those show what a column holds."""

    def __init__(self, frame: dd.DataFrame, selection: Selection) -> None:
        from dask.dataframe.utils import make_meta

        self._frame, meta = with_fixed_order(frame), make_meta(frame)
        named = (
            *(selection.columns or map(str, meta.columns)),
            selection.weights,
            selection.ids,
            *selection.keep,
        )
        unclear = [label for label, series in meta.items() if str(label) in named and _needs_cells(series)]
        samples: dict[Hashable, pd.Series] = {}
        for number in range(frame.npartitions if unclear else 0):
            partition = frame[unclear].partitions[number].compute()
            samples |= {label: series for label, series in partition.items() if series.notna().any()}
            unclear = [label for label in unclear if label not in samples]
            has_vectors = any(describe_series("", series).is_vector for series in samples.values())
            if not unclear or (has_vectors and selection.columns is None):
                break
        super().__init__(meta)
        for position, label in enumerate(meta.columns):
            if label in samples:
                self._add(label, samples[label])
                self.columns[position] = self.columns.pop()

    def __str__(self) -> str:
        return "the Dask frame"

    def _select(self, columns: Sequence[Column]) -> dd.DataFrame:
        frame = self._frame.reset_index() if any(column.is_index for column in columns) else self._frame
        return frame[[self._content[id(column)][0] for column in columns]]

    def values(self, columns: Sequence[Column], role: str) -> da.Array:
        text = [column.name for column in columns if column.dtype == object]
        if text and role == "features":
            raise InputError(
                f"column {text[0]!r} holds text, which cannot be features; choose others with 'columns', "
                "or turn off Dask's dataframe.convert-string if it held vectors or decimals"
            )
        check_matchable(self._frame, role)
        # Any partition may have nulls, and pandas then hands over floats where integers were declared.
        found = [
            replace(
                described(column, cells_of(self._content[id(column)][1], role), role, str(self)),
                has_nulls=None,
            )
            for column in columns
        ]
        meta = np.empty((0, sum(column.width or 0 for column in found)), common_dtype(found, role))
        rows = self._select(columns).map_partitions(partial(_partition_rows, found, role, meta), meta=meta)
        return rows if role == "features" else rows[:, 0]

    def readers(self, columns: Sequence[Column]) -> list[ColumnReader]:
        check_matchable(self._frame, "kept columns")
        return [
            ArrayColumn(
                column.name,
                self._select([column]).map_partitions(_partition_objects, meta=np.empty(0, object)),
                _kept_type(self._content[id(column)][1]),
            )
            for column in columns
        ]


def _kept_type(series: pd.Series) -> pa.DataType:
    """Cells arrive as objects, from which Arrow makes no periods or intervals."""
    is_span = isinstance(series.dtype, pd.PeriodDtype | pd.IntervalDtype)
    kind = kept_type(to_arrow(series).type)
    if pa.types.is_decimal128(kind) and series.dtype == object:  # later partitions may have more digits
        return pa.decimal128(38, kind.scale)
    return pa.string() if is_span else kind


def _partition_rows(
    columns: Sequence[Column], role: str, meta: np.ndarray, frame: pd.DataFrame
) -> np.ndarray:
    subject = "a partition of the Dask frame"
    wanted, found = [column.name for column in columns], list(map(str, frame.columns))
    if len(frame) and found != wanted:  # Dask does not hold a partition to its metadata
        check_known(wanted, found, "column", subject)
        frame = frame.iloc[:, list(map(found.index, wanted))]
    out = np.empty((len(frame), meta.shape[1]), meta.dtype)
    parts = (
        cell_rows(cells_of(series, role), column.width, role, refusal(column, subject, 0))
        for column, (_, series) in zip(columns, frame.items(), strict=True)
    )
    if len(frame):  # an empty partition's types mean nothing
        fill_rows(out, columns, parts, subject)
    return out


def _partition_objects(frame: pd.DataFrame) -> np.ndarray:
    return frame.iloc[:, 0].astype(object).to_numpy()


def _needs_cells(series: pd.Series) -> bool:
    is_open = series.dtype == object or isinstance(series.dtype, pd.CategoricalDtype)
    return is_open or describe_series("", series).width is None
