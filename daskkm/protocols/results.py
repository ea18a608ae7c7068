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
    """What a Lloyd step adds up, over one block or all, on the host."""

    sums: np.ndarray  # (n_clusters, n_features) float64, of weight × prepared row
    weights: np.ndarray  # (n_clusters,) float64
    counts: np.ndarray  # (n_clusters,) int64
    inertia: float
    n_rechecked: int
    peaks: np.ndarray  # (n_blocks,) float64: per block, the largest squared distance of a row with weight
    # A block touches few of many clusters. The first three arrays then have entries for these alone.
    clusters: np.ndarray | None = None
    n_clusters: int = 0  # given together with clusters

    def dense(self) -> Totals:
        """With an entry for every cluster."""
        if self.clusters is None:
            return self
        arrays = []
        for compact in (self.sums, self.weights, self.counts):
            arrays.append(np.zeros((self.n_clusters, *compact.shape[1:]), compact.dtype))
            arrays[-1][self.clusters] = compact
        sums, weights, counts = arrays
        return Totals(sums, weights, counts, self.inertia, self.n_rechecked, self.peaks)

    def means(self, previous: np.ndarray, unit_norm: bool) -> np.ndarray:
        """The next centres, of dense totals. A cluster with no weight or direction keeps its centre."""
        divisor = np.sqrt(np.einsum("kd,kd->k", self.sums, self.sums)) if unit_norm else self.weights
        centers = previous.copy()
        np.divide(self.sums, divisor[:, None], out=centers, where=divisor[:, None] > 0, casting="same_kind")
        return centers


@dataclass(frozen=True, eq=False)
class Update:
    """The outcome of a Lloyd step over all blocks, on the host, for all clusters or a range of them."""

    centers: np.ndarray  # as Totals.means gives them
    shifts: np.ndarray  # each centre's squared movement
    weights: np.ndarray
    counts: np.ndarray
    inertia: float  # to the centres that the step began with
    peak: float  # the largest squared distance of a row with weight
    n_rechecked: int
    totals: Totals | None  # only if a cluster may have no weight, for its relocation

    @property
    def shift(self) -> float:
        with np.errstate(over="ignore"):
            return float(self.shifts.sum())

    @property
    def gain(self) -> float:
        """The share of the inertia that the movements save. It leaves out the farthest row's."""
        with np.errstate(over="ignore", invalid="ignore"):
            usual = float(self.weights.sum()) / int(self.counts.sum())
            # A cluster that had no weight has taken one row.
            saved = float((np.where(self.weights > 0, self.weights, usual) * self.shifts).sum())
        rest = self.inertia - usual * self.peak
        return saved / rest if rest > 0 else np.inf if saved else 0.0


@dataclass(frozen=True, eq=False)
class Assignment:
    """The exact labels of one block. ``rank`` gives each array a second axis, from near to far."""

    labels: Array  # (n_rows,) int32, OMITTED for an omitted row
    distances: Array  # (n_rows,) float64, squared, from float64 differences; NaN for an omitted row


@dataclass(frozen=True, eq=False)
class Draw:
    """The rows of a block with the smallest random keys, on the host, in order of (key, offset)."""

    offsets: np.ndarray  # int64, in the block
    keys: np.ndarray  # float64
    weights: np.ndarray  # float64; ones without weights
    distances: np.ndarray  # float64; ones without distances
