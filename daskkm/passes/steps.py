"""One Lloyd step, with the relocation of empty clusters, and the score of given centres."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from daskkm.passes.base import rows_of
from daskkm.passes.checks import mean_error, refuse_overflow
from daskkm.passes.prepared import PreparedData
from daskkm.passes.sampling import NEAREST, FarthestRows
from daskkm.protocols import Backend, Block, Preparation, Totals, Update
from daskkm.protocols.passes import Footprint
from daskkm.protocols.rows import Array, dense_rows, is_sparse


def totals_footprint(n_clusters: int, values: Array) -> Footprint:
    """What a Lloyd step takes beyond labelling: the totals, and for each row a label and two bounds."""
    per_row = cluster_bytes = (values.shape[1] + 3) * 8
    if is_sparse(values):  # their sums stay sparse, in float64
        per_row = min(cluster_bytes, 3 * values.row_bytes // 2 + 24)
    return Footprint(per_row=24, partial=n_clusters * cluster_bytes, partial_per_row=per_row)


@dataclass(frozen=True, eq=False)
class LloydStep:
    """Label every row and total the clusters. Partials stay where the back end computes."""

    preparation: Preparation
    centers: np.ndarray

    def begin(self, backend: Backend, dtype: np.dtype) -> object:
        return backend.load_centers(self.centers, dtype)

    def apply(self, backend: Backend, context: object, block: Block) -> object:
        block.memo.drop(NEAREST)  # seeding is over, and pruning can use the room
        return backend.step(rows_of(block, self.preparation), context, block.memo)

    def merge(self, backend: Backend, left: object, right: object) -> object:
        with np.errstate(over="ignore", invalid="ignore"):  # the step is refused when it ends
            return backend.merge(left, right)

    def export(self, backend: Backend, value: object) -> Totals:
        return value if isinstance(value, Totals) else backend.totals(value)

    def finish(self, backend: Backend, context: object, value: object) -> Update:
        with np.errstate(over="ignore", invalid="ignore"):
            return backend.update(value, context, self.preparation.unit_norm)

    def kept(self, update: Update) -> np.ndarray:
        return update.centers


@dataclass(frozen=True, eq=False)
class Score:
    """How well given centres fit."""

    inertia: float
    sizes: np.ndarray  # (n_clusters,) int64: rows, not weight


def lloyd_step(table: PreparedData, centers: np.ndarray) -> Update:
    job = LloydStep(table.preparation, centers)
    if table.counts_suffice:
        update = table.engine.reduce(job)
        table.accept_counts(
            int(update.counts.sum()), update.totals is None or bool(update.totals.weights.any())
        )
    else:
        update = table.reduce(job)
    refuse_overflow(update.inertia, update.shift)
    return update


def score(table: PreparedData, centers: np.ndarray) -> Score:
    update = lloyd_step(table, centers)
    return Score(update.inertia, update.counts)


def relocate_empty_clusters(table: PreparedData, centers: np.ndarray, update: Update) -> Update:
    """Give each cluster without weight one of the rows that lie farthest from ``centers``."""
    totals = update.totals
    if totals is None:
        return update
    empty = np.flatnonzero(totals.weights == 0)
    # The m farthest rows lie in the m blocks with the highest peaks, so no other block is read.
    blocks = np.argsort(-totals.peaks, kind="stable")[: len(empty)]
    blocks = np.sort(blocks[totals.peaks[blocks] > 0])
    if len(blocks) == 0:
        return update
    farthest = table.engine.reduce(FarthestRows(table.preparation, len(empty), centers), blocks)
    labels = farthest.labels

    # A row that equals its centre but for rounding would move from one empty cluster to the next for ever.
    rows, unit_norm = dense_rows(farthest.rows).astype(np.float64), table.preparation.unit_norm
    rounding = mean_error(totals.counts[labels]) + unit_norm * np.finfo(centers.dtype).eps
    apart = farthest.distances > np.square(rounding[:, None] * rows).sum(axis=1)
    if not apart.any():
        return update
    moved = farthest.weights[apart]
    moved_sums = rows[apart] * moved[:, None]

    # Only the clusters that give or take a row are worked out again.
    changed, places = np.unique(np.append(labels[apart], empty[: len(moved)]), return_inverse=True)
    donors, takers = np.split(places, 2)
    sums, weights = totals.sums[changed], totals.weights[changed]
    np.subtract.at(sums, donors, moved_sums)
    np.subtract.at(weights, donors, moved)
    error = mean_error(totals.counts[changed])
    drained = weights <= error * totals.weights[changed]
    # A huge row rounds the others out of its cluster's sum. What remains is then no better than the centre.
    noise = error * np.bincount(donors, np.abs(moved_sums).max(axis=1), len(changed))
    drained |= np.abs(sums - weights[:, None] * centers[changed]).max(axis=1) < noise
    sums[drained], weights[drained] = 0, 0
    sums[takers], weights[takers] = moved_sums, moved
    means = update.centers.copy()
    means[changed] = replace(totals, sums=sums, weights=weights).means(centers[changed], unit_norm)
    before, after = (_shift(centers[changed], each[changed]) for each in (update.centers, means))
    return replace(update, centers=means, shift=max(update.shift - before, 0.0) + after)


def _shift(old: np.ndarray, new: np.ndarray) -> float:
    return float(np.square(new.astype(np.float64) - old).sum())
