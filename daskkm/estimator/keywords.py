"""From the estimator's keywords, and those of scikit-learn, dask-ml and cuML, to a fit's parameters."""

from __future__ import annotations

import difflib
import inspect
import os
import warnings
from collections.abc import Callable, Collection, Mapping
from functools import wraps
from numbers import Integral, Real
from typing import Any, ParamSpec

import numpy as np

from daskkm.engine import current_client
from daskkm.errors import InputError
from daskkm.fitting import Parameters, Progress
from daskkm.fitting.parameters import require_choice

Arguments = ParamSpec("Arguments")

# They tune the memory, the threads or the start of another library, which daskkm plans for itself.
_WITHOUT_EFFECT = (
    *("init_max_iter", "precompute_distances", "n_jobs"),
    *("max_samples_per_batch", "device_buffer_samples", "handle"),
)
# In method calls. Types are always converted, output is lazy if the input is, and weights change no label.
_CALL_KEYWORDS = ("convert_dtype", "delayed", "sample_weight", "normalize_weights")
# The values that ask for what daskkm does anyway.
_HARMLESS_VALUES = {"output_type": (None, "input"), "init_size": (None, 0), "compute_labels": (True,)}
_MINI_BATCHES = "every iteration takes all rows; use sample_size to fit on fewer, or partial_fit for a stream"
_ADVICE = {
    "client": "work runs on the current Dask client; use `with client.as_current():`",
    "output_type": "output follows the input, so pass NumPy for NumPy and CuPy for CuPy",
    "init_size": "the start draws its own sample; use sample_size to fit on fewer rows",
    "compute_labels": "a fit always labels the rows, lazily if they are not in memory",
    "batch_size": _MINI_BATCHES,
    "max_no_improvement": "use tol and max_iter to end a fit",
    "reassignment_ratio": "remove it, since empty clusters are always given a new centre",
}


def accepts_foreign_keywords(constructor: Callable[Arguments, None]) -> Callable[Arguments, None]:
    """Check and drop unknown keywords. scikit-learn allows no ``**kwargs`` in an estimator's signature."""
    own = list(inspect.signature(constructor).parameters)[1:]

    @wraps(constructor)
    def construct(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> None:
        check_foreign_keywords({name: keywords.pop(name) for name in sorted(keywords.keys() - own)}, own)
        constructor(*arguments, **keywords)

    return construct


def check_foreign_keywords(keywords: Mapping[str, object], own: Collection[str]) -> None:
    """Let pass those that change nothing here. For the others, say what to use."""
    for name, value in keywords.items():
        if name in _WITHOUT_EFFECT or value in _HARMLESS_VALUES.get(name, ()):
            continue
        if name == "client" and (value is None or value is current_client()):
            continue
        if name in _ADVICE:
            raise TypeError(f"KMeans does not take {name}={value!r}: {_ADVICE[name]}")
        similar = difflib.get_close_matches(name, own, 1)
        hint = f"did you mean {similar[0]!r}?" if similar else f"it takes {', '.join(own)}"
        raise TypeError(f"KMeans got an unexpected keyword argument {name!r}; {hint}")


def check_call_keywords(keywords: Mapping[str, object]) -> None:
    for name in keywords:
        if name not in _CALL_KEYWORDS:
            raise TypeError(f"this method of KMeans got an unexpected keyword argument {name!r}")


def is_foreign(name: str) -> bool:
    return name in _WITHOUT_EFFECT or name in _ADVICE


def parameters_of(keywords: Mapping[str, Any]) -> Parameters:
    if not isinstance(keywords["checkpoint"], str | os.PathLike | None):
        raise InputError(f"checkpoint must be a path or URL, not {keywords['checkpoint']!r}")
    require_choice("algorithm", keywords["algorithm"], ("lloyd", "elkan", "auto", "full"))
    factor = keywords["oversampling_factor"]
    if not isinstance(factor, Real) or not float(factor) >= 0:
        raise InputError(f"oversampling_factor must be a number of at least 0, not {factor!r}")
    init, n_init = keywords["init"], keywords["n_init"]
    method = init if isinstance(init, str) else None
    if isinstance(n_init, str) and n_init == "auto":
        n_init = 10 if callable(init) or method == "random" else 1
    parameters = Parameters(
        keywords["n_clusters"],
        init="k-means||" if method == "scalable-k-means++" else init,
        n_init=n_init,
        max_iter=keywords["max_iter"],
        tol=keywords["tol"],
        seed=_seed(keywords["random_state"]),
        metric=keywords["metric"],
        nan_policy=keywords["nan_policy"],
        standardize=keywords["standardize"],
        sample_size=keywords["sample_size"],
        balance=keywords["balance"],
        levels=keywords["levels"],
    )
    if parameters.n_restarts != n_init:
        message = f"Explicit initial center position passed: performing only one init, not n_init={n_init}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return parameters


def _seed(random_state: object) -> int | None:
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(2**31))
    if isinstance(random_state, np.random.Generator):
        return int(random_state.integers(2**31))
    if not isinstance(random_state, Integral | None):
        raise InputError(
            f"random_state must be a whole number, a NumPy generator or None, not {random_state!r}"
        )
    return random_state  # type: ignore[return-value]  # Parameters makes an int of it


def print_progress(progress: Progress) -> None:
    if progress.inertia is not None:
        print(f"Iteration {progress.iteration}, inertia {progress.inertia:.9g}, shift {progress.shift:.3g}.")
    elif progress.phase == "seeding":
        print(f"Seeding: {progress.iteration} of {progress.total} centres.")
    elif progress.phase == "iterating":
        print("Initialization complete.")
