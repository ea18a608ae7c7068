"""Per-row results as pandas and Dask frames."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

import pandas as pd
import pyarrow as pa

if TYPE_CHECKING:
    import dask.dataframe as dd


def to_pandas(table: pa.Table, start: int = 0) -> pd.DataFrame:
    """The table as a frame whose index counts rows from ``start``."""
    frame = table.to_pandas(ignore_metadata=True)
    frame.index = pd.RangeIndex(start, start + len(table))
    return frame


def lazy_frame(read: Callable[[int, int], pa.Table], edges: Sequence[int], schema: pa.Schema) -> dd.DataFrame:
    """A Dask frame with one partition ``read(start, stop)`` between each two edges."""
    import dask
    import dask.dataframe as dd

    token = uuid.uuid4().hex
    parts = [
        dask.delayed(_partition)(read, start, stop, dask_key_name=(f"daskkm-frame-{token}", start))
        for start, stop in pairwise(map(int, edges))
    ]
    return dd.from_delayed(parts, meta=to_pandas(schema.empty_table()), verify_meta=False)


def _partition(read: Callable[[int, int], pa.Table], start: int, stop: int) -> pd.DataFrame:
    return to_pandas(read(start, stop), start)
