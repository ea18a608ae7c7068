"""Refusals that many readers share, and the wording of lists and options in them."""

from __future__ import annotations

import importlib
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from daskkm.errors import InputError

MAX_ROWS, MAX_FEATURES = 10**12, 2**31 - 1
_MOST_NAMES_LISTED = 30


def require(module: str, extra: str, purpose: str) -> Any:
    """Import an optional library, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        library = module.partition(".")[0]
        raise InputError(f'{purpose} needs {library}: pip install "daskkm[{extra}]"') from None


def option(name: str, value: object = None) -> str:
    """An option as it is typed in Python and on the command line."""
    flag = name.replace("_", "-")
    if value is None:
        return f"{name!r} (--{flag})"
    if isinstance(value, bool):
        return f"{name}={value} (--{'' if value else 'no-'}{flag})"
    return f"{name}={value!r} (--{flag} {value})"


def listed(names: Iterable[object]) -> str:
    quoted = [repr(str(name)) for name in names]
    more = len(quoted) - _MOST_NAMES_LISTED
    return (", ".join(quoted[:_MOST_NAMES_LISTED]) or "none") + (f" and {more} more" if more > 0 else "")


def check_known(wanted: Sequence[str], known: Collection[str], kind: str, subject: str) -> None:
    seen = set()
    for name in wanted:
        if name not in known:
            raise InputError(f"{subject} has no {kind} {name!r}; it has {listed(filter(None, known))}")
        if name in seen:
            raise InputError(f"the {kind} {name!r} is chosen twice")
        seen.add(name)


def check_count(what: str, count: float, n_rows: float) -> None:
    """Dask may not know either yet."""
    if count != n_rows and not np.isnan(count + n_rows):
        raise InputError(f"there are {count} {what} for {n_rows} rows")


def check_rows_shape(shape: tuple[int, ...], subject: str) -> None:
    # The wording is scikit-learn's where its estimator checks look for it.
    if len(shape) != 2:
        hint = ". Reshape your data: x.reshape(-1, 1) is one feature" if len(shape) == 1 else ""
        raise InputError(f"{subject} must be 2-D (rows × features), but has shape {shape}{hint}")
    if shape[0] > MAX_ROWS or shape[1] > MAX_FEATURES:
        limit = f"{MAX_ROWS:,} rows of {MAX_FEATURES:,} features"
        raise InputError(f"{subject} has shape {shape}, which is past the limit of {limit}")
    if np.isnan(shape[1]):
        raise InputError(f"{subject} has an unknown number of features; call its compute_chunk_sizes()")
    for length, unit in zip(shape, ("sample", "feature"), strict=True):
        if length == 0:
            raise InputError(f"{subject} has 0 {unit}(s) (shape={shape}) while a minimum of 1 is required.")
