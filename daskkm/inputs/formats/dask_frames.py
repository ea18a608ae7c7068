"""Dask frames of pandas partitions, which stay lazy.

Dask reads fewer columns in fewer partitions, and a merge or a groupby then gives the rows another order.
So such a frame's columns are computed together, behind a function that no choice of columns can move past.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
from dask.dataframe.utils import make_meta
from dask.utils import key_split

from daskkm.errors import InputError
from daskkm.inputs.catalog import SERIES, Catalog, Hints
from daskkm.inputs.choice import Choice
from daskkm.inputs.columns import Column, common_dtype, fill_rows, kept_type, to_arrow
from daskkm.inputs.formats import arrays
from daskkm.inputs.formats.frames import FrameCatalog, cells_of, pandas_frame
from daskkm.inputs.messages import check_known
from daskkm.inputs.row_columns import ArrayColumn
from daskkm.inputs.sources.base import ColumnReader
from daskkm.inputs.sources.table import Table

_SUBJECT = "the Dask frame"
# The kinds of step whose rows do not depend on where partitions begin.
_ROW_BY_ROW = {"IO", "Elemwise", "Filter", "DropnaFrame", "Repartition"}
# The tasks of Dask's shuffle on disk. Unlike the others, it takes rows in the order in which they arrive.
_UNORDERED = ("shuffle-partition",)
# Those of its shuffle between workers, which cannot be run for a few rows at a time.
_ON_WORKERS = ("shuffle-transfer", "hash-join-transfer")


def describe_object(data: Any, hints: Hints) -> Catalog:
    data = data.to_series() if isinstance(data, dd.Index) else data
    if hints.per_row and data.ndim > 1:
        raise InputError("weights and ids must be 1-D, with one value for each row, but are a table")
    if not isinstance(make_meta(data), pd.DataFrame | pd.Series):  # cuDF's partitions, say
        return arrays.describe_object(data.to_dask_array(), hints)
    name = (hints.ids or "weights") if hints.per_row else SERIES
    return _DaskCatalog(data.to_frame(name) if data.ndim == 1 else data, hints)


class _DaskCatalog(FrameCatalog):
    """Described by its metadata, and by its first cells where only those show what a column holds."""

    def __init__(self, frame: dd.DataFrame, hints: Hints) -> None:
        meta = make_meta(frame)
        self._samples = pandas_frame(meta, 1, _SUBJECT, _first_cells(frame, meta, hints))
        super().__init__(self._samples, meta.columns)
        self._frame, self.has_own_order = frame, not _keeps_order(frame)
        self._labels = {str(label): label for label in (*meta.index.names, *meta.columns)}

    def count_rows(self) -> int:
        return len(self._frame)

    def _select(self, names: Sequence[str], use: str) -> dd.DataFrame:
        frame = self._frame
        if not all(_kinds(step) & _ROW_BY_ROW for step in frame.expr.walk()):
            refused = _UNORDERED if use in ("features", "weights") else _UNORDERED + _ON_WORKERS
            if any(key_split(key).startswith(refused) for key in frame.optimize().__dask_graph__()):
                raise InputError(
                    f"{_SUBJECT} is shuffled, sorted or merged, so its rows may come in another order each "
                    "time; persist() it first"
                )
            frame = frame.map_partitions(_unchanged, meta=make_meta(frame), enforce_metadata=False)
        frame = frame.reset_index() if any(self.columns[name].is_index for name in names) else frame
        return frame[[self._labels[name] for name in names]]

    def open_features(self, choice: Choice) -> Any:
        if text := [name for name in choice.features if self.columns[name].dtype == object]:
            raise InputError(
                f"column {text[0]!r} holds text, which cannot be features; choose others with 'columns', "
                "or turn off Dask's dataframe.convert-string if it held vectors or decimals"
            )
        return super().open_features(choice)

    def _rows(self, table: Table) -> da.Array:
        # Any partition may have nulls, and pandas then hands over floats where integers were declared.
        columns, use = [replace(each, has_nulls=None) for each in table.measured()], table.use
        meta = np.empty((0, sum(column.width or 0 for column in columns)), common_dtype(columns, use))
        convert = partial(_partition_rows, columns, use, meta)
        rows = self._select(table.names, use).map_partitions(convert, meta=meta)
        return rows if use == "features" else rows[:, 0]

    def open_kept(self, names: Sequence[str], choice: Choice) -> list[ColumnReader]:
        cells = (
            self._select([name], "keep").map_partitions(_objects, meta=np.empty(0, object)) for name in names
        )
        kinds = (_kept_type(self._samples.load((name,))) for name in names)
        return list(map(ArrayColumn, names, cells, kinds))


def _first_cells(frame: dd.DataFrame, meta: pd.DataFrame, hints: Hints) -> dict[str, pd.Series]:
    """Of each column of objects, lists or categories that may be chosen, the first partition's values."""
    named, samples = {*hints.features, *hints.beside}, dict[str, pd.Series]()
    unclear = [
        label
        for label, dtype in meta.dtypes.items()
        if not hints.features or str(label) in named
        if dtype in (object, "category") or (isinstance(dtype, pd.ArrowDtype) and dtype.type is list)
    ]
    for number in range(frame.npartitions if unclear else 0):
        partition = frame[unclear].partitions[number].compute()
        samples |= {
            str(label): series.dropna() for label, series in partition.items() if series.notna().any()
        }
        unclear = [label for label in unclear if str(label) not in samples]
        has_vectors = any(pd.api.types.is_list_like(series.iloc[0]) for series in samples.values())
        if not unclear or (has_vectors and not named & set(map(str, unclear))):
            break
    return samples


def _kept_type(series: pd.Series) -> pa.DataType:
    """Cells arrive as objects, from which Arrow makes no periods or intervals."""
    kind = kept_type(to_arrow(series).type)
    if pa.types.is_decimal128(kind) and series.dtype == object:  # later partitions may have more digits
        return pa.decimal128(38, kind.scale)
    return pa.string() if isinstance(series.dtype, pd.PeriodDtype | pd.IntervalDtype) else kind


def _partition_rows(columns: Sequence[Column], use: str, meta: np.ndarray, frame: pd.DataFrame) -> np.ndarray:
    subject, out = f"a partition of {_SUBJECT}", np.empty((len(frame), meta.shape[1]), meta.dtype)
    if len(frame):  # an empty partition's types mean nothing
        series = {str(label): each for label, each in frame.items()}
        check_known([column.name for column in columns], series, "column", subject)
        fill_rows(out, columns, (cells_of(series[each.name], use) for each in columns), use, subject, 0)
    return out


def _objects(frame: pd.DataFrame) -> np.ndarray:
    return frame.iloc[:, 0].astype(object).to_numpy()


def _unchanged(frame: pd.DataFrame) -> pd.DataFrame:
    return frame


def _keeps_order(frame: dd.DataFrame) -> bool:
    """Whether it is made row by row, apart from what every row takes alike: a mean, or the values of isin."""
    steps, seen = [frame.expr], set()
    while steps:
        step = steps.pop()
        if not _kinds(step) & (_ROW_BY_ROW | {"MapPartitions", "ResetIndex"}):
            return False
        for each in step.dependencies():
            is_shared = "_DelayedExpr" in _kinds(each) or (each.npartitions == 1 and each.ndim < step.ndim)
            if id(each) not in seen and not is_shared:
                seen.add(id(each))
                steps.append(each)
    return True


def _kinds(step: object) -> set[str]:
    return {kind.__name__ for kind in type(step).__mro__}
