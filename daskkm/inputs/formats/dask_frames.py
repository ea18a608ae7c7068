"""Dask frames of pandas partitions, which stay lazy.

Dask reads fewer columns in fewer partitions, and a merge, a groupby or a sort then gives the rows another
order. So only a frame that is made row by row is read. Any frame is, once it has been persisted.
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
from dask.dataframe.utils import make_meta

from daskkm.errors import InputError
from daskkm.inputs.catalog import SERIES, Catalog, Hints
from daskkm.inputs.columns import Column, common_dtype, fill_rows
from daskkm.inputs.formats import arrays
from daskkm.inputs.formats.frames import FrameCatalog, cells_of, pandas_frame
from daskkm.inputs.messages import check_known
from daskkm.inputs.tables import Table

_SUBJECT = "the Dask frame"
# The kinds of step whose order of rows does not depend on where partitions begin.
_ROW_BY_ROW = {"IO", "Elemwise", "Filter", "DropnaFrame", "Repartition", "MapPartitions", "ResetIndex"}


def describe_object(data: Any, hints: Hints) -> Catalog:
    data = data.to_series() if isinstance(data, dd.Index) else data
    if not isinstance(make_meta(data), pd.DataFrame | pd.Series):  # cuDF's partitions, say
        return arrays.describe_object(data.to_dask_array(), hints)
    if not _keeps_order(data):
        raise InputError(
            f"{_SUBJECT} is merged, grouped, sorted or sampled, so its rows may come in another order each "
            "time; persist() it first"
        )
    name = (hints.ids or "weights") if hints.per_row else SERIES
    return _DaskCatalog(data.to_frame(name) if data.ndim == 1 else data, hints)


class _DaskCatalog(FrameCatalog):
    """Described by its metadata, and by its first cells where only those show what a column holds."""

    open_kept = Catalog.open_kept  # each column is a Dask array

    def __init__(self, frame: dd.DataFrame, hints: Hints) -> None:
        meta = make_meta(frame)
        super().__init__(pandas_frame(meta, 1, _SUBJECT, _first_cells(frame, meta, hints)), meta.columns)
        self._frame = frame
        self._labels = {str(label): label for label in (*meta.index.names, *meta.columns)}

    def count_rows(self) -> int:
        return len(self._frame)

    def _rows(self, table: Table) -> da.Array:
        # Any partition may have nulls, and pandas then hands over floats where integers were declared.
        columns, use = [replace(each, has_nulls=None) for each in table.measured()], table.use
        meta = np.empty((0, sum(column.width or 0 for column in columns)), common_dtype(columns, use))
        convert = partial(_partition_rows, columns, use, meta)
        frame = self._frame
        frame = frame.reset_index() if any(self.columns[name].is_index for name in table.names) else frame
        rows = frame[[self._labels[name] for name in table.names]].map_partitions(convert, meta=meta)
        return rows if use == "features" else rows[:, 0]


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
        samples |= {str(label): each.dropna() for label, each in partition.items() if each.notna().any()}
        unclear = [label for label in unclear if str(label) not in samples]
        has_vectors = any(pd.api.types.is_list_like(series.iloc[0]) for series in samples.values())
        if not unclear or (has_vectors and not named & set(map(str, unclear))):
            break
    return samples


def _partition_rows(columns: Sequence[Column], use: str, meta: np.ndarray, frame: pd.DataFrame) -> np.ndarray:
    subject, out = f"a partition of {_SUBJECT}", np.empty((len(frame), meta.shape[1]), meta.dtype)
    if len(frame):  # an empty partition's types mean nothing
        series = {str(label): each for label, each in frame.items()}
        check_known([column.name for column in columns], series, "column", subject)
        fill_rows(out, columns, (cells_of(series[each.name], use) for each in columns), use, subject, 0)
    return out


def _keeps_order(frame: dd.DataFrame) -> bool:
    """Whether it is made row by row, apart from what every row takes alike: a mean, or the values of isin."""
    steps, seen = [frame.expr], set()
    while steps:
        step = steps.pop()
        is_appended = "Concat" in _kinds(step) and not (step.axis or step.interleave_partitions)
        if not (_kinds(step) & _ROW_BY_ROW or is_appended):
            return False
        for each in step.dependencies():
            is_shared = "_DelayedExpr" in _kinds(each) or (each.npartitions == 1 and each.ndim < step.ndim)
            if id(each) not in seen and not is_shared:
                seen.add(id(each))
                steps.append(each)
    return True


def _kinds(step: object) -> set[str]:
    return {kind.__name__ for kind in type(step).__mro__}
