"""The parameters that shape a fit's result, validated."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, fields
from itertools import pairwise
from numbers import Integral, Real
from typing import Any

import numpy as np

from daskkm.errors import InputError
from daskkm.lloyd import Tolerance
from daskkm.outputs.model import METRICS, NAN_POLICIES
from daskkm.protocols import center_dtype
from daskkm.protocols.rows import dense_rows
from daskkm.seeding import METHODS, chosen_method

MAX_CLUSTERS = 2**31 - 2  # labels are int32
USUAL_SHIFT = 1e-4  # scikit-learn's tol
NEGLIGIBLE_GAIN, SMALL_GAIN = 1e-4, 3e-3


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def _is_number(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def _whole(name: str, value: Any, least: int) -> int:
    if not _is_number(value, Integral) or value < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def as_centers(values: Any) -> np.ndarray:
    """Initial centres as a float32 or float64 host array of their own."""
    if hasattr(values, "compute"):
        values = values.compute()
    if hasattr(values, "__cuda_array_interface__") and hasattr(values, "get"):
        values = values.get()
    try:
        centers = np.asarray(dense_rows(values))
        if centers.dtype.kind not in "biufO":
            raise TypeError(f"their type is {centers.dtype}")
        centers = centers.astype(center_dtype(centers.dtype), order="C")
    except (TypeError, ValueError) as error:
        raise InputError(f"init must be a method's name or an array of real numbers: {error}") from None
    if centers.ndim != 2:
        raise InputError(f"init must have the shape (n_clusters, n_features), not {centers.shape}")
    if not np.isfinite(centers).all():
        raise InputError(f"init contains NaN or infinity in row {np.isfinite(centers).all(axis=1).argmin()}")
    return centers


@dataclass(frozen=True, eq=False)
class Parameters:
    n_clusters: int
    init: Any = "auto"  # a method's name, centres, or callable(rows, n_clusters, random_state=...)
    n_init: int = 1
    max_iter: int = 300
    tol: float | str = "auto"
    seed: int | None = None
    metric: str = "euclidean"
    nan_policy: str = "raise"
    standardize: bool = False
    sample_size: int | float | None = None  # rows, or a share of them
    balance: float | None = None
    levels: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        plain: dict[str, Any] = {
            name: _whole(name, getattr(self, name), least)
            for name, least in (("n_clusters", 1), ("n_init", 1), ("max_iter", 0))
        }
        if self.n_clusters > MAX_CLUSTERS:
            raise InputError(
                f"n_clusters={self.n_clusters} is more than the {MAX_CLUSTERS} that int32 labels allow"
            )
        if isinstance(self.init, str):
            require_choice("init", self.init, METHODS)
        elif not callable(self.init):
            plain["init"] = as_centers(self.init)
        if not (isinstance(self.tol, str) and self.tol == "auto"):
            if not _is_number(self.tol, Real) or not 0 <= float(self.tol) < math.inf:
                raise InputError(f'tol must be "auto" or a finite number of at least 0, not {self.tol!r}')
            plain["tol"] = float(self.tol)
        if self.seed is not None:
            plain["seed"] = _whole("the seed (random_state)", self.seed, 0)
        require_choice("metric", self.metric, METRICS)
        require_choice("nan_policy", self.nan_policy, NAN_POLICIES)
        if not isinstance(self.standardize, bool | np.bool_):
            raise InputError(f"standardize must be True or False, not {self.standardize!r}")
        plain["standardize"] = bool(self.standardize)
        if self.sample_size is not None:
            plain["sample_size"] = _sample_size(self.sample_size)
        if self.balance is not None:
            if not _is_number(self.balance, Real) or not 1 <= self.balance < math.inf:
                raise InputError(f"balance must be a finite number of at least 1, not {self.balance!r}")
            plain["balance"] = float(str(self.balance))  # a float32's 1.1 stays 1.1
        if self.levels is not None:
            plain["levels"] = _levels(self.levels, plain["n_clusters"]) or None
        for name, value in plain.items():
            object.__setattr__(self, name, value)

    @property
    def n_restarts(self) -> int:
        """Given centres lead to the same result every time."""
        return 1 if isinstance(self.init, np.ndarray) else self.n_init

    def init_method(self, n_features: int, sparse: bool) -> str:
        """As ``to_json`` names the start, but with "auto" replaced by what it stands for."""
        return chosen_method(self.to_json()["init"], self.n_clusters, n_features, sparse, bool(self.balance))

    def tolerance(self, n_features: int, sparse: bool) -> Tolerance:
        """scikit-learn's rule alone lets a far row end a fit at once, and hardly ever holds at large k."""
        if self.tol != "auto":
            return Tolerance(shift=float(self.tol))
        is_many = self.init_method(n_features, sparse) == "hierarchical"
        return Tolerance(gain=SMALL_GAIN) if is_many else Tolerance(USUAL_SHIFT, NEGLIGIBLE_GAIN)

    def sample_rows(self, n_rows: int) -> int | None:
        """How many rows to draw; None if the fit takes them all."""
        if self.sample_size is None:
            return None
        count = self.sample_size if isinstance(self.sample_size, int) else round(self.sample_size * n_rows)
        return count if count < n_rows else None

    def to_json(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        values["levels"] = self.levels and list(self.levels)
        if isinstance(self.init, np.ndarray):
            values["init"] = "array"
        elif callable(self.init):
            values["init"] = f"callable {getattr(self.init, '__qualname__', type(self.init).__qualname__)}"
        return values


def _levels(value: Any, n_clusters: int) -> tuple[int, ...]:
    levels = tuple(_whole("each of levels", each, 1) for each in (value if np.ndim(value) else [value]))
    if any(above >= below for below, above in pairwise((n_clusters, *levels))):
        raise InputError(f"levels must fall, and begin below n_clusters={n_clusters}; these are {levels}")
    return levels


def _sample_size(value: Any) -> int | float:
    if _is_number(value, Integral):
        return _whole("sample_size", value, 1)
    if _is_number(value, Real) and value > 1 and float(value).is_integer():  # typed as 1e6
        return int(value)
    if not _is_number(value, Real) or not 0 < value <= 1:
        raise InputError(f"sample_size must be a whole number of rows or a share from 0 to 1, not {value!r}")
    return float(value)
