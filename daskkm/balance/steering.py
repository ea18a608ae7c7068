"""Prices that are learnt in the steps of the hierarchical start, so that it ends near the bounds."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from daskkm.engine.held import placed
from daskkm.passes.prepared import PreparedData
from daskkm.passes.prices import priced_centers, priced_rows, priced_width
from daskkm.protocols import Array, Backend, Pass, Router, Rows
from daskkm.protocols.rows import is_sparse
from daskkm.seeding.steps import Averages, Steering, Step


class _PricedRouter(NamedTuple):
    router: Router
    backend: Backend

    def nearest_two(self, rows: Array) -> tuple[np.ndarray, np.ndarray]:
        n_rows, n_features = rows.shape
        if self.backend.on_device:
            return self.router.nearest_two(priced_rows(self.backend, Rows(rows)).values)
        if is_sparse(rows):
            rows = rows.copy()
            rows.resize((n_rows, priced_width(n_features)))
            return self.router.nearest_two(rows)
        return self.router.nearest_two(priced_centers(rows, np.zeros(n_rows)))

    def groups_of(self, centers: np.ndarray) -> np.ndarray:
        return self.router.groups_of(priced_centers(centers, np.zeros(len(centers))))


@dataclass(frozen=True, eq=False)
class _PricedStep(Step):
    """Its result also counts each cluster's rows in the batch."""

    prices: np.ndarray

    def begin(self, backend: Backend, dtype: np.dtype) -> Router:
        plain, prices = placed(backend, self.averages.centers), self.prices - self.prices.min()
        if backend.on_device:
            centers = priced_rows(backend, Rows(plain)).values
            centers[:, plain.shape[1]] = backend.upload(np.sqrt(prices).astype(plain.dtype))
        else:
            centers = priced_centers(plain, prices)
        return _PricedRouter(backend.load_routes(centers, self.averages.groups, self.discounts), backend)

    def finish(self, backend: Backend, context: Router, total: Any) -> Any:
        result = super().finish(backend, context, total)  # on a device, only this labels the rows
        labels = np.concatenate([piece.labels for piece in total.pieces])
        counts = np.bincount(labels, minlength=len(self.prices))[total.clusters]
        return result, counts

    def join(self, results: list[Any]) -> Any:
        steps, counts = zip(*results, strict=True)
        return super().join(list(steps)), np.concatenate(counts)


class PriceSteering(Steering):
    """A price adds up its cluster's surplus over the steps, and also answers to the recent surplus.

    Centres follow their prices with a lag, so by the sum alone the sizes would swing for ever.
    """

    pace = 0.75  # longer steps swing more

    def __init__(self, n_clusters: int, balance: float) -> None:
        prices, summed = np.zeros((2, n_clusters))
        self.arrays = {"prices": prices, "summed": summed, "recent_sizes": np.ones(n_clusters)}
        self._balance = balance

    def rents(self, averages: Averages) -> np.ndarray:
        """A centre is worth the price of each place that it adds. Half of that measured best."""
        return self.arrays["prices"] * averages.masses.mean() / 2

    def take(self, data: PreparedData, step: Step, moved: np.ndarray) -> tuple[Averages, Any]:
        job: Pass[Any] = _PricedStep(**vars(step), prices=self.arrays["prices"])
        (averages, far_halves), counts = data.reduce(job)
        if counts.any():
            # Rows lie about this much farther from their second centre, so such a price would send most away.
            has_rows = averages.masses > 0
            slack = np.median(averages.costs[has_rows] / averages.masses[has_rows])
            sizes = np.minimum(counts / counts.mean(), self._balance + 3)
            summed = self._changed(self.arrays["summed"], step.rate * slack, sizes)
            recent = (1 - step.rate) * self.arrays["recent_sizes"] + step.rate * sizes
            summed[moved] = summed[step.split]
            recent[moved] = recent[step.split] = recent[step.split] / 2
            prices = self._changed(summed, slack, recent)
            self.arrays = {"prices": prices, "summed": summed, "recent_sizes": recent}
        return averages, far_halves

    def _changed(self, prices: np.ndarray, unit: float, sizes: np.ndarray) -> np.ndarray:
        """By ``unit`` for each mean size beyond the bounds, or else towards 0."""
        return np.clip(
            0.0, *(prices + unit * (sizes - bound) for bound in (self._balance, 1 / self._balance))
        )
