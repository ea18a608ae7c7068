"""How well given centres separate the rows: the simplified silhouette, and the Davies-Bouldin index."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskkm.kernels.accumulators import BinnedSums
from daskkm.passes.base import host_weights, rows_of
from daskkm.protocols import OMITTED, Backend, Block, Pass, Preparation

_PAIRS_AT_ONCE = 2**21


@dataclass(frozen=True, eq=False)
class Separation:
    """Weighted sums over the rows that are not omitted. Distances are not squared."""

    weights: np.ndarray  # (n_clusters,)
    distances: np.ndarray  # (n_clusters,): from each cluster's rows to its centre
    silhouettes: float  # of 1 - nearest distance / second nearest

    @property
    def silhouette(self) -> float:
        return self.silhouettes / float(self.weights.sum())

    def davies_bouldin(self, centers: np.ndarray) -> float:
        """Over the clusters that have weight; NaN for fewer than two."""
        from scipy.spatial.distance import cdist

        used = np.flatnonzero(self.weights)
        if len(used) < 2:
            return math.nan
        centers, spreads = centers[used].astype(np.float64), self.distances[used] / self.weights[used]
        total = 0.0
        for part in np.array_split(np.arange(len(used)), 1 + len(used) ** 2 // _PAIRS_AT_ONCE):
            gaps = cdist(centers[part], centers)
            gaps[np.arange(len(part)), part] = np.inf
            total += float(((spreads[part, None] + spreads) / gaps).max(axis=1).sum())
        return total / len(used)


@dataclass(frozen=True, eq=False)
class MeasureSeparation(Pass[Separation]):
    """Pass over checked rows, against at least two centres."""

    preparation: Preparation
    centers: np.ndarray

    works_on_host = True

    def begin(self, backend: Backend, dtype: np.dtype) -> Any:
        return backend.load_centers(self.centers, dtype)

    def apply(self, backend: Backend, context: Any, block: Block) -> BinnedSums:
        found = backend.rank(rows_of(block, self.preparation), context, 2)
        labels = backend.download(found.labels)[:, 0]
        used = labels != OMITTED
        nearest, second = np.sqrt(backend.download(found.distances)[used]).T
        weights = host_weights(backend, block)
        weights = np.ones(len(nearest)) if weights is None else weights[used]
        ratios = np.divide(nearest, second, out=np.ones(len(nearest)), where=second > 0)
        terms = weights, weights * nearest, weights * (1 - ratios)
        return BinnedSums.of(np.stack([np.bincount(labels[used], each, len(self.centers)) for each in terms]))

    def finish(self, backend: Backend, context: Any, total: BinnedSums) -> Separation:
        weights, distances, silhouettes = total.rounded()
        return Separation(weights, distances, float(silhouettes.sum()))
