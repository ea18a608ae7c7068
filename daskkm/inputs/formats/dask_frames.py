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
from daskkm.inputs.catalog import Catalog, Hints, Use
from daskkm.inputs.choice import Choice
from daskkm.inputs.columns import Column, by_name, cell_rows, common_dtype, fill_rows, kept_type, refusal
from daskkm.inputs.formats import arrays, frames
from daskkm.inputs.messages import check_known
from daskkm.inputs.row_columns import ArrayColumn, to_arrow
from daskkm.inputs.sources.base import ColumnReader

_SUBJECT = "the Dask frame"
# The kinds of step whose rows do not depend on where partitions begin.
_ROW_BY_ROW = {"IO", "Elemwise", "Filter", "DropnaFrame", "Repartition"}
# The tasks of Dask's shuffle on disk. Unlike the others, it takes rows in the order in which they arrive.
_UNORDERED = ("shuffle-partition",)
# Those of its shuffle between workers, which cannot be run for a few rows at a time.
_ON_WORKERS = ("shuffle-transfer", "hash-join-transfer")


def describe_object(data: Any, hints: Hints) -> Catalog:
    if not isinstance(make_meta(data), pd.DataFrame | pd.Series):  # cuDF's partitions, say
        return arrays.describe_object(data.to_dask_array(), hints)
    catalog = _DaskCatalog(data.to_frame(frames.SERIES) if data.ndim == 1 else data, hints)
    if data.ndim == 1:
        frames.check_series(catalog, hints)
    return catalog


class _DaskCatalog(frames.FrameCatalog):
    """Described by its metadata, and by its first cells where only those show what a column holds."""

    def __init__(self, frame: dd.DataFrame, hints: Hints) -> None:
        meta = make_meta(frame)
        found = frames.pandas_series(meta)
        self._labels = {str(label): label for label, _, _ in reversed(found)}
        self._samples = {str(label): series for label, series, _ in reversed(found)} | _first_cells(
            frame, meta, hints
        )
        columns = by_name(
            frames.describe_series(str(label), series if is_index else self._samples[str(label)], is_index)
            for label, series, is_index in found
        )
        super().__init__(
            columns, 1, lambda column, use: frames.cells_of(self._samples[column.name], use), _SUBJECT
        )
        self.numbered, self.has_own_order = frames.numbered_columns(meta.columns), not _keeps_order(frame)
        self._frame = frame

    @property
    def n_rows(self) -> int:
        return len(self._frame)

    def _select(self, names: Sequence[str], use: Use, choice: Choice) -> dd.DataFrame:
        frame = self._frame
        if not all(_kinds(step) & _ROW_BY_ROW for step in frame.expr.walk()):
            tasks = {key_split(key) for key in frame.optimize().__dask_graph__()}
            refused = _UNORDERED if use in ("features", "weights") else _UNORDERED + _ON_WORKERS
            if any(task.startswith(refused) for task in tasks):
                raise InputError(
                    f"{_SUBJECT} is shuffled, sorted or merged, so its rows may come in another order each "
                    "time; persist() it first"
                )
            frame = frame.map_partitions(_unchanged, meta=make_meta(frame), enforce_metadata=False)
        frame = frame.reset_index() if any(self.columns[name].is_index for name in names) else frame
        return frame[[self._labels[name] for name in names]]

    def _open_rows(self, names: Sequence[str], use: Use, choice: Choice) -> da.Array:
        if use == "features" and (text := [name for name in names if self.columns[name].dtype == object]):
            raise InputError(
                f"column {text[0]!r} holds text, which cannot be features; choose others with 'columns', "
                "or turn off Dask's dataframe.convert-string if it held vectors or decimals"
            )
        # Any partition may have nulls, and pandas then hands over floats where integers were declared.
        columns = [replace(each, has_nulls=None) for each in self._checked(names, use)[0].columns.values()]
        columns = [replace(each, width=each.width or self._width(each.name)) for each in columns]
        meta = np.empty((0, sum(column.width or 0 for column in columns)), common_dtype(columns, use))
        rows = self._select(names, use, choice).map_partitions(
            partial(_partition_rows, columns, use, meta), meta=meta
        )
        return rows if use == "features" else rows[:, 0]

    def _width(self, name: str) -> int:
        return cell_rows(
            self._cells(name, "features"), None, "features", refusal(self.columns[name], _SUBJECT, 0)
        ).shape[1]

    def open_kept(self, names: Sequence[str], choice: Choice) -> list[ColumnReader]:
        return [
            ArrayColumn(
                name,
                self._select([name], "keep", choice).map_partitions(
                    _partition_objects, meta=np.empty(0, object)
                ),
                _kept_type(self._samples[name]),
            )
            for name in names
        ]


def _first_cells(frame: dd.DataFrame, meta: pd.DataFrame, hints: Hints) -> dict[str, pd.Series]:
    """Of each column of objects, lists or categories that may be chosen, the first partition with values."""
    named = {*hints.features, *hints.beside}
    unclear = [
        label
        for label, series in meta.items()
        if not hints.features or str(label) in named
        if series.dtype in (object, "category") or frames.describe_series("", series).width is None
    ]
    samples: dict[str, pd.Series] = {}
    for number in range(frame.npartitions if unclear else 0):
        partition = frame[unclear].partitions[number].compute()
        samples |= {str(label): series for label, series in partition.items() if series.notna().any()}
        unclear = [label for label in unclear if str(label) not in samples]
        has_vectors = any(frames.describe_series("", series).is_list for series in samples.values())
        if not unclear or (has_vectors and not named & set(map(str, unclear))):
            break
    return samples


def _kept_type(series: pd.Series) -> pa.DataType:
    """Cells arrive as objects, from which Arrow makes no periods or intervals."""
    kind = kept_type(to_arrow(series).type)
    if pa.types.is_decimal128(kind) and series.dtype == object:  # later partitions may have more digits
        return pa.decimal128(38, kind.scale)
    return pa.string() if isinstance(series.dtype, pd.PeriodDtype | pd.IntervalDtype) else kind


def _partition_rows(columns: Sequence[Column], use: Use, meta: np.ndarray, frame: pd.DataFrame) -> np.ndarray:
    subject = f"a partition of {_SUBJECT}"
    out = np.empty((len(frame), meta.shape[1]), meta.dtype)
    if len(frame):  # an empty partition's types mean nothing
        series = {str(label): each for label, each in frame.items()}
        check_known([column.name for column in columns], series, "column", subject)
        parts = (
            cell_rows(
                frames.dense(frames.cells_of(series[each.name], use)),
                each.width,
                use,
                refusal(each, subject, 0),
            )
            for each in columns
        )
        fill_rows(out, columns, parts, subject)
    return out


def _partition_objects(frame: pd.DataFrame) -> np.ndarray:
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
        for source in step.dependencies():
            is_shared = "_DelayedExpr" in _kinds(source) or (
                source.npartitions == 1 and source.ndim < step.ndim
            )
            if id(source) not in seen and not is_shared:
                seen.add(id(source))
                steps.append(source)
    return True


def _kinds(step: object) -> set[str]:
    return {kind.__name__ for kind in type(step).__mro__}
