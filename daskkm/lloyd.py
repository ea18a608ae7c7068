"""Lloyd's algorithm."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from daskkm.passes.prepared import PreparedData
from daskkm.passes.steps import Score, lloyd_step, relocate_empty_clusters


class Tolerance(NamedTuple):
    """A run ends with the first iteration that is within both limits."""

    shift: float = math.inf  # on the centres' squared movements, as a share of the features' mean variance
    gain: float = math.inf  # on the share of the inertia that those movements save


@dataclass(frozen=True, eq=False)
class Run:
    """One run from one start, between two iterations. It holds all that the next one depends on."""

    centers: np.ndarray
    history: tuple[dict[str, Any], ...] = ()
    converged: bool = False
    score: Score | None = None  # of these very centres, once a pass has measured it
    prices: np.ndarray | None = None  # of the clusters, if their sizes are bounded


def iterate(
    data: PreparedData, run: Run, max_iter: int, tolerance: Tolerance, step: Callable = lloyd_step
) -> Iterator[Run]:
    """Continue ``run`` until the centres settle, and yield it after each iteration."""
    while not run.converged and len(run.history) < max_iter:
        began = time.perf_counter()
        update = step(data, run.centers)
        update = relocate_empty_clusters(data, run.centers, update)
        record = {
            "iteration": len(run.history) + 1,
            "inertia": float(update.inertia),
            "shift": float(update.shift),
            "seconds": time.perf_counter() - began,
            "rechecked_share": float(update.n_rechecked / data.engine.shape[0]),
        }
        is_still = tolerance.shift == math.inf or update.shift <= tolerance.shift * data.variance
        converged = bool(is_still and update.gain <= tolerance.gain)
        # Centres that did not move were scored by the step itself.
        score = Score(update.inertia, update.counts) if update.shift == 0 else None
        run = Run(update.centers, (*run.history, record), converged, score)
        yield run
