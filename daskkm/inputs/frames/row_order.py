"""The order of a Dask frame's rows, which is that of its own partitions, whichever columns are read.

Dask reads fewer columns in fewer partitions. A merge or a groupby then gives the rows another order.
"""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING

import dask.config
import pandas as pd
from dask.utils import key_split

from daskkm.errors import InputError

if TYPE_CHECKING:
    import dask.dataframe as dd

# The kinds of step whose rows do not depend on where partitions begin.
_ROW_BY_ROW = {"IO", "Elemwise", "Filter", "DropnaFrame", "Repartition"}
# The tasks of Dask's shuffle on disk. Unlike the others, it takes rows in the order in which they arrive.
_UNORDERED = ("shuffle-partition",)
# Those of its shuffle between workers, which cannot be run for a few rows at a time.
_ON_WORKERS = ("shuffle-transfer", "hash-join-transfer")
_BY_SIZE = ("repartitionsize",)


def with_fixed_order(frame: dd.DataFrame) -> dd.DataFrame:
    """Dask cannot move a choice of columns ahead of a function, so all of the frame is then computed."""
    from dask.dataframe.utils import make_meta

    if _is_row_by_row(frame):
        return frame
    return frame.map_partitions(_unchanged, meta=make_meta(frame), enforce_metadata=False)


def check_matchable(frame: dd.DataFrame, role: str) -> None:
    """Weights, ids and kept columns are computed apart from the features, and matched by position."""
    if role == "features":
        if not _is_row_by_row(frame) and _has_tasks(frame, _UNORDERED):
            warnings.warn(
                "the Dask frame is shuffled, sorted or merged, and its rows may come in another order each "
                "time; to match labels to them, persist() it first",
                stacklevel=1,
            )
    elif _has_tasks(frame, _UNORDERED if role == "weights" else _UNORDERED + _ON_WORKERS):
        raise InputError(
            f"the Dask frame is shuffled, sorted or merged, so its {role} cannot be matched to its rows; "
            "persist() it first"
        )


def has_own_order(columns: dd.DataFrame) -> bool:
    """Whether these were cut from a frame before its order could be fixed, and may have another."""
    if _keeps_order(columns):
        return False
    tuned = columns.optimize().__dask_keys__()
    with dask.config.set({"optimization.tune.active": False}):
        has_own_partitions = columns.optimize().__dask_keys__() != tuned
    return has_own_partitions or _has_tasks(columns, _BY_SIZE + _ON_WORKERS)


def _is_row_by_row(frame: dd.DataFrame) -> bool:
    return all(_kinds(step) & _ROW_BY_ROW for step in frame.expr.walk())


def _keeps_order(frame: dd.DataFrame) -> bool:
    """Row by row, apart from what every row takes alike: a mean, or the values of ``isin``."""
    steps, seen = [frame.expr], set()
    while steps:
        if not _kinds(step := steps.pop()) & _ROW_BY_ROW:
            return False
        for source in step.dependencies():
            is_shared = "_DelayedExpr" in _kinds(source) or (
                source.npartitions == 1 and source.ndim < step.ndim
            )
            if id(source) not in seen and not (is_shared and step.npartitions > 1):
                seen.add(id(source))
                steps.append(source)
    return True


def _kinds(step: object) -> set[str]:
    return {kind.__name__ for kind in type(step).__mro__}


def _has_tasks(frame: dd.DataFrame, names: tuple[str, ...]) -> bool:
    return any(key_split(key).startswith(names) for key in frame.optimize().__dask_graph__())


def _unchanged(frame: pd.DataFrame) -> pd.DataFrame:
    return frame
