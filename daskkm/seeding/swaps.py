"""Swaps out of local optima: take away centres that are little missed, and split clusters that cost much.

This follows Fritzke's breathing k-means, with removal and splitting in one move.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from daskkm.passes.prepared import PreparedData
from daskkm.protocols import OMITTED, Backend, Rows
from daskkm.seeding.pool import OnPool, lloyd_on_pool, picked_row_bytes, pool_rows
from daskkm.seeding.streams import Streams

SPLIT_GAP = 0.1  # between the halves of a split centre, as a share of the cluster's radius
MOST_SPLIT_GAIN = 0.8  # the share of its inertia that a split is ever expected to save
FEWEST_POOL_ROWS = 3  # a pool says too little of a smaller cluster, which may be rare and far away
POOL_STEPS, MOST_TRIALS, LEAST_GAIN = 3, 12, 2e-3


@dataclass(frozen=True, eq=False)
class ClusterCosts:
    """For each cluster, sums over its rows."""

    counts: np.ndarray
    weights: np.ndarray
    inertias: np.ndarray
    utilities: np.ndarray  # by how much the inertia would rise without its centre


def measure_costs(backend: Backend, rows: Rows, loaded: object, n_clusters: int) -> ClusterCosts:
    ranked = backend.rank(rows, loaded, 2)
    labels, (first, second) = backend.download(ranked.labels)[:, 0], backend.download(ranked.distances).T
    weights = np.ones(len(labels)) if rows.weights is None else backend.download(rows.weights)
    with np.errstate(over="ignore", invalid="ignore"):  # the next Lloyd step refuses such values
        terms = None, weights, weights * first, weights * (second - first)
    return ClusterCosts(*(np.bincount(labels - OMITTED, each, n_clusters + 1)[1:] for each in terms))


def swapped(
    backend: Backend, centers: np.ndarray, costs: ClusterCosts, most: int, generator: np.random.Generator
) -> tuple[np.ndarray, int]:
    """The centres after the swaps that promise to lower the inertia, and how many those were."""
    spread = costs.inertias > 0
    if not spread.any():
        return centers, 0
    # Adding a centre gains less than removing one loses, and the typical loss shows how much that is.
    gain_share = min(MOST_SPLIT_GAIN, float(np.median(costs.utilities[spread] / costs.inertias[spread])) / 2)
    to_split = iter(np.argsort(-costs.inertias, kind="stable").tolist())
    spare = np.argsort(costs.utilities, kind="stable")[: 2 * most]
    spare = spare[costs.utilities[spare] < gain_share * costs.inertias.max()]
    if not len(spare):
        return centers, 0
    nearest = backend.rank(
        Rows(backend.upload(centers[spare])), backend.load_centers(centers, centers.dtype), 2
    )

    pairs, busy = [], np.zeros(len(centers), bool)
    for removed, neighbours in zip(spare.tolist(), backend.download(nearest.labels), strict=True):
        if busy[removed]:
            continue
        # Its neighbour takes its rows, and is then no longer spare.
        busy[removed] = busy[neighbours] = True
        split = next((each for each in to_split if not busy[each]), None)
        if split is None or not costs.utilities[removed] < gain_share * costs.inertias[split]:
            break
        busy[split] = True
        pairs.append((removed, split))
    if not pairs:
        return centers, 0
    removed, split = np.array(pairs[:most]).T
    radii = np.sqrt(costs.inertias[split] / costs.weights[split] / centers.shape[1])
    offsets = generator.standard_normal((len(split), centers.shape[1])) * (SPLIT_GAP / 2 * radii[:, None])
    centers = centers.copy()
    centers[removed], centers[split] = centers[split] - offsets, centers[split] + offsets
    return centers, len(split)


@dataclass(frozen=True, eq=False, kw_only=True)
class _SwapsOnPool(OnPool):
    """Keeps a batch of swaps only if it lowers the pool's inertia."""

    start: np.ndarray
    streams: Streams

    def work(self, backend: Backend, pool: Rows) -> np.ndarray:
        unit_norm, generator = self.preparation.unit_norm, self.streams.generator("swaps")
        centers, inertia = lloyd_on_pool(backend, pool, self.start, POOL_STEPS, unit_norm)
        most = max(1, len(centers) // 8)
        for _ in range(MOST_TRIALS):
            costs = measure_costs(backend, pool, backend.load_centers(centers, centers.dtype), len(centers))
            if pool.values.shape[0] + 1 == self.count:  # some rows are not in the pool
                costs.utilities[costs.counts < FEWEST_POOL_ROWS] = np.inf
            trial, n_swaps = swapped(backend, centers, costs, most, generator)
            if not n_swaps:
                break
            trial, trial_inertia = lloyd_on_pool(backend, pool, trial, POOL_STEPS, unit_norm)
            if trial_inertia < inertia * (1 - min(LEAST_GAIN, 0.02 / len(centers))):
                centers, inertia = trial, trial_inertia
            elif not (most := n_swaps // 2):
                break
        return centers


def improve_by_swaps(data: PreparedData, centers: np.ndarray, streams: Streams) -> np.ndarray:
    """One pass, to draw the pool. With fewer than three centres there is nothing to swap."""
    if len(centers) < 3:
        return centers
    count, seed = pool_rows(len(centers), picked_row_bytes(data)) + 1, streams.draw_seed("swaps")
    return data.reduce(_SwapsOnPool(data.preparation, count, seed, start=centers, streams=streams))
