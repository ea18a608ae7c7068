"""Per-row results as pandas and Dask frames."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import pyarrow as pa

from daskkm.inputs.row_columns import RowColumns
from daskkm.inputs.values import is_dask, is_on_device
from daskkm.protocols import Array

if TYPE_CHECKING:
    import dask.array as da
    import dask.dataframe as dd


def to_pandas(table: pa.Table, start: int = 0) -> pd.DataFrame:
    """The table as a frame whose index counts rows from ``start``."""
    frame = table.to_pandas(ignore_metadata=True)
    for name, column in zip(table.column_names, table.columns, strict=True):
        if pa.types.is_integer(column.type) and column.null_count:  # floats would round large ids
            frame[name] = pd.arrays.IntegerArray(
                column.fill_null(0).to_numpy(), column.is_null().to_numpy(), copy=True
            )
    frame.index = pd.RangeIndex(start, start + len(table))
    return frame


def with_index(frame: pd.DataFrame, index: pd.Index | None) -> pd.DataFrame:
    """With the input's index, less those of its names that would make a column's name ambiguous."""
    if index is None:
        return frame
    return frame.set_axis(index.set_names([None if name in frame else name for name in index.names]))


def lazy_frame(
    read: Callable[..., pa.Table], edges: Sequence[int], schema: pa.Schema, *arrays: da.Array
) -> dd.DataFrame:
    """A Dask frame with one partition ``read(start, stop, *chunks)`` between each two edges.

    The chunks are those of the ``arrays``, which are cut at the same edges.
    """
    import dask
    import dask.dataframe as dd
    from dask.highlevelgraph import HighLevelGraph

    name = f"daskkm-frame-{uuid.uuid4().hex}"
    shared = dask.delayed(read, name=f"{name}-reader", traverse=False)  # sent once, not with each task
    chunks = [array.to_delayed(optimize_graph=False).ravel() for array in arrays]
    parts = [
        dask.delayed(_partition)(shared, start, stop, *own, dask_key_name=(name, index))
        for index, ((start, stop), *own) in enumerate(zip(pairwise(map(int, edges)), *chunks, strict=True))
    ]
    meta = dd.utils.clear_known_categories(to_pandas(schema.empty_table()))
    # Not from_delayed, whose tasks Dask loses when it fuses a filter of the frame by its own column.
    graph = HighLevelGraph.merge(*(part.dask for part in parts))
    return dd.from_graph(dict(graph), meta, (None,) * (len(parts) + 1), [part.key for part in parts], name)


def label_frame(columns: RowColumns, distances: Array, labels: Array) -> pd.DataFrame | dd.DataFrame:
    """``id``, ``label``, ``distance`` and the kept columns. The two arrays have one column each."""
    if is_dask(labels):
        empty = _label_table(columns, 0, 0, np.empty(0, distances.dtype), np.empty(0, labels.dtype))
        edges = np.cumsum([0, *labels.chunks[0]]).tolist()
        return lazy_frame(partial(_label_table, columns), edges, empty.schema, distances, labels)
    if is_on_device(labels):
        distances, labels = distances.get(), labels.get()
    with closing(columns):
        return to_pandas(_label_table(columns, 0, len(labels), distances, labels))


def _label_table(columns: RowColumns, start: int, stop: int, distances: Array, labels: Array) -> pa.Table:
    table = columns.read(start, stop)
    return table.add_column(1, "label", [labels.ravel()]).add_column(2, "distance", [distances.ravel()])


def _partition(read: Callable[..., pa.Table], start: int, stop: int, *chunks: np.ndarray) -> pd.DataFrame:
    return to_pandas(read(start, stop, *chunks), start)
