"""Opening a frame or a single column."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pyarrow as pa

from daskkm.errors import InputError
from daskkm.inputs.arrays import named_as, open_array
from daskkm.inputs.frames.arrow_frame import ArrowFrame
from daskkm.inputs.frames.dask_frame import DaskFrame
from daskkm.inputs.frames.pandas_frame import PandasFrame
from daskkm.inputs.frames.row_order import has_own_order
from daskkm.inputs.opened import OpenedInput, Selection, is_dask, is_instance, is_numeric, row_dtype
from daskkm.inputs.tables import TableInput, open_table

if TYPE_CHECKING:
    import dask.dataframe as dd


def open_frame(frame: Any, selection: Selection) -> OpenedInput:
    table: TableInput
    if isinstance(frame, pd.DataFrame):
        table = PandasFrame(frame)
    elif is_instance(frame, "dask.dataframe", "DataFrame"):
        table = DaskFrame(frame, selection)
    else:
        return open_table(ArrowFrame(frame), selection)
    opened = open_table(table, selection)
    if isinstance(frame, pd.DataFrame):
        opened = replace(opened, index=frame.index)
    else:
        opened = replace(opened, has_own_order=has_own_order(frame))
    names = opened.feature_names
    if is_dask(opened.values) and names == tuple(map(str, frame.columns)) and not selection.per_row:
        opened = _as_released(opened, frame, frame.dtypes)
    if names and not {label for label in frame.columns if isinstance(label, str)}.issuperset(names):
        # As in scikit-learn, only text is a name.
        return replace(opened, feature_names=None, feature_coords={"column": list(names)})
    return opened


def open_series(series: Any, selection: Selection) -> OpenedInput:
    """A column by itself: of vectors, or of the weights or ids that ``selection.per_row`` says."""
    name = selection.per_row or "vectors"
    if is_instance(getattr(series, "dtype", None), "polars", "Array", "Struct") and not (
        selection.per_row or series.has_nulls()
    ):
        opened = open_array(series, selection)  # it is a 2-D array, and checkpoints know it as one
        fields = [field.name for field in getattr(series.dtype, "fields", ())]
        return replace(opened, feature_coords={"column": fields} if fields else None)
    if isinstance(series, np.ndarray):
        series = pd.Series(series, dtype=object)
    frame = series.to_frame(name) if hasattr(series, "to_frame") else pa.table({name: series})
    opened = open_frame(frame, selection)
    if opened.feature_names and not selection.per_row:
        raise InputError("the input must be 2-D (rows × features), but is one column. Reshape your data")
    if is_dask(opened.values) and selection.per_row:
        return _as_released(opened, series, [series.dtype])
    return replace(opened, feature_coords=None)  # the column's name is ours


def _as_released(
    opened: OpenedInput, whole: dd.DataFrame | dd.Series, dtypes: Iterable[object]
) -> OpenedInput:
    """Version 0.1.0 read a Dask frame through ``to_dask_array``, and its checkpoints hold that name."""
    plain = whole.to_dask_array()
    if not all(isinstance(dtype, np.dtype) and is_numeric(dtype) for dtype in (*dtypes, plain.dtype)):
        return opened
    return replace(opened, values=named_as(plain.astype(row_dtype(plain.dtype, "")), opened.values))
