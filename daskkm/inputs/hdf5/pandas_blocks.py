"""What pandas' ``to_hdf`` stores beside a block of values."""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from daskkm.inputs.cube.coordinates import as_labels
from daskkm.inputs.opened import OpenedInput, listed

if TYPE_CHECKING:
    import h5py

_PANDAS_TIME = re.compile(r"(datetime|timedelta)64(?:\[([mun]?s)\b.*\])?")
_TIME_UNITS = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}


def with_pandas_columns(table: OpenedInput, block: h5py.Dataset, is_chosen: bool) -> OpenedInput:
    """``to_hdf`` stores one block for the columns of each type, and pickles those of objects."""
    columns = _pandas_labels(block.parent, block.name.rpartition("/")[2].removesuffix("values") + "items")
    columns = columns if len(columns) == table.values.shape[1] else []
    if block.parent.attrs.get("nblocks", 1) > 1 and not is_chosen:
        warnings.warn(
            f"{table.description} is only the columns of one type ({listed(columns)}) of a pandas frame; "
            "to cluster others, pass pandas.read_hdf of the file",
            stacklevel=2,
        )
    return replace(table, feature_coords={"column": columns} if columns else None)


def _pandas_labels(frame: h5py.Group, name: str) -> list[str]:
    """A block's columns, as ``str`` gives them. A MultiIndex is stored as levels, with codes for each."""
    count = frame.attrs.get(f"{name}_nlevels", 0)
    levels = [frame.get(f"{name}_level{at}") for at in range(count)] or [frame.get(name)]
    if any(level is None or level.ndim != 1 or level.dtype.kind not in "Siuf" for level in levels):
        return []
    if not count:
        kind = np.bytes_(levels[0].attrs.get("kind", b"")).decode()
        is_time = kind.startswith("datetime64[") and levels[0].dtype == np.int64
        return as_labels(levels[0][()].view(kind) if is_time else levels[0][()])
    parts = (level[()][frame[f"{name}_label{at}"][()]] for at, level in enumerate(levels))
    values = (as_labels(part) if part.dtype.kind == "S" else part.tolist() for part in parts)
    return list(map(str, zip(*values, strict=True)))


def time_attrs(attrs: Mapping[str, object]) -> dict[str, str]:
    """The type of stored times or durations, in CF's words."""
    time = _PANDAS_TIME.fullmatch(str(attrs.get("value_type", attrs.get("kind"))))
    if time is None:
        return {}
    unit = time[2] or "ns"
    if time[1] == "datetime":
        return {"units": f"{_TIME_UNITS[unit]} since 1970-01-01"}
    return {"units": _TIME_UNITS[unit], "dtype": f"timedelta64[{unit}]"}
