"""What a back end finds in a block of rows."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from daskkm.protocols.rows import Array


@dataclass(frozen=True, eq=False)
class Moments:
    """What the first pass learns of the rows that are not omitted."""

    n_valid: int
    first_omitted: int | None  # offset in the block
    weight: float
    mean: np.ndarray  # (n_features,) float64, weighted; zero if the weight is
    squared_deviations: np.ndarray  # (n_features,) float64, weighted sum about the mean


@dataclass(frozen=True, eq=False)
class Totals:
    """The partial result of a Lloyd step, on the host."""

    sums: np.ndarray  # (n_clusters, n_features) float64, of weight × prepared row
    weights: np.ndarray  # (n_clusters,) float64
    counts: np.ndarray  # (n_clusters,) int64
    inertia: float
    n_rechecked: int
    peaks: np.ndarray  # (n_blocks,) float64: per block, the largest squared distance of a row with weight

    def __add__(self, other: Totals) -> Totals:
        return Totals(
            self.sums + other.sums,
            self.weights + other.weights,
            self.counts + other.counts,
            self.inertia + other.inertia,
            self.n_rechecked + other.n_rechecked,
            np.concatenate([self.peaks, other.peaks]),
        )

    def means(self, previous: np.ndarray, unit_norm: bool) -> np.ndarray:
        """The next centres. A cluster with no weight, or no direction, keeps its previous one."""
        divisor = np.sqrt(np.einsum("kd,kd->k", self.sums, self.sums)) if unit_norm else self.weights
        centers = previous.copy()
        np.divide(self.sums, divisor[:, None], out=centers, where=divisor[:, None] > 0, casting="same_kind")
        return centers


@dataclass(frozen=True, eq=False)
class Update:
    """The outcome of a Lloyd step over all blocks, on the host."""

    centers: np.ndarray  # as Totals.means gives them
    shift: float  # sum of the centres' squared movements
    counts: np.ndarray
    inertia: float  # to the centres that the step began with
    n_rechecked: int
    totals: Totals | None  # only if a cluster has no weight, for its relocation


@dataclass(frozen=True, eq=False)
class Assignment:
    """The exact labels of one block."""

    labels: Array  # (n_rows,) int32, OMITTED for an omitted row
    distances: Array  # (n_rows,) float64, squared, from float64 differences; NaN for an omitted row


@dataclass(frozen=True, eq=False)
class Draw:
    """The rows of a block with the smallest random keys, on the host, in order of (key, offset)."""

    offsets: np.ndarray  # int64, in the block
    keys: np.ndarray  # float64
    weights: np.ndarray  # float64; ones without weights
    distances: np.ndarray  # float64; ones without distances
