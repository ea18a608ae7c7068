"""Lloyd's algorithm with labels within bounds."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from daskkm import lloyd
from daskkm.balance.assignment import assign_within_bounds
from daskkm.balance.rounds import Placed
from daskkm.passes.base import rows_of
from daskkm.passes.checks import refuse_overflow
from daskkm.passes.prepared import PreparedData
from daskkm.passes.prices import BothCenters, Pricing
from daskkm.passes.steps import LloydStep
from daskkm.protocols import Backend, Block, Update

PATIENCE = 3  # iterations without a new least inertia. With weights, or nearly best labels, it may rise
# A centre that moves by δ comes δ² nearer to its rows on average, and more to those that it had to draw in.
# At its old price it would swallow its neighbours. The factor was chosen by measurement.
ENTRY_FEE = 3
LEAST_GAIN = 0.1  # of the inertia, by moving one centre


@dataclass(frozen=True, eq=False)
class _PricedStep(LloydStep):
    pricing: Pricing

    def begin(self, backend: Backend, dtype: np.dtype) -> BothCenters:
        return self.pricing.load(backend, np.asarray(self.centers), dtype)

    def apply(self, backend: Backend, context: Any, block: Block) -> object:
        rows = rows_of(block, self.preparation)
        return backend.total(rows, context.plain, self.pricing.labels(backend, rows, context, block))

    def finish(self, backend: Backend, context: Any, total: object) -> Update:
        return super().finish(backend, context.plain, total)


@dataclass(eq=False)
class BoundedStep:
    """It takes the place of ``lloyd_step``, and carries the prices from one iteration to the next."""

    balance: float
    prices: np.ndarray | None

    def __call__(self, data: PreparedData, centers: np.ndarray) -> Update:
        placed = assign_within_bounds(data, centers, self.prices, self.balance, final=False)
        while (moved := _relocated(np.asarray(centers), placed, data.engine.shape[0])) is not None:
            trial = assign_within_bounds(data, moved, None, self.balance, final=False)
            if not trial.cost < (1 - LEAST_GAIN) * placed.cost:
                break
            centers, placed = moved, trial
        update = data.engine.reduce(_PricedStep(data.preparation, centers, placed.pricing))
        refuse_overflow(update.inertia, update.shift)
        fees = np.minimum(ENTRY_FEE * update.shifts, placed.reach)
        self.prices = placed.prices + fees * (placed.prices != 0)
        return replace(update, totals=None)  # a cluster without weight keeps its centre


def _relocated(centers: np.ndarray, placed: Placed, n_rows: int) -> np.ndarray | None:
    """The cheapest centre, put beside the dearest, if their prices promise a gain.

    A far group with a centre too many draws rows from afar, and Lloyd's steps never take that centre away.
    """
    cheap, dear = placed.prices.argmin(), placed.prices.argmax()
    if not np.ptp(placed.prices) * n_rows / len(centers) > 3 * LEAST_GAIN * placed.cost > 0:
        return None
    moved = centers.copy()
    moved[cheap] = centers[dear] + (centers[cheap] - centers[dear]) / 1000
    return moved


def iterate(
    data: PreparedData, run: lloyd.Run, max_iter: int, tolerance: lloyd.Tolerance, balance: float
) -> Iterator[lloyd.Run]:
    step = BoundedStep(balance, run.prices)
    for each in lloyd.iterate(data, run, max_iter, tolerance, step):
        is_stale = len(each.history) - np.argmin([record["inertia"] for record in each.history]) > PATIENCE
        yield replace(each, prices=step.prices, converged=each.converged or bool(is_stale))
        if is_stale:
            return
