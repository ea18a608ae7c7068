"""One Lloyd step, with the relocation of empty clusters, and the score of given centres."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from daskkm.engine.held import hold, patched, stacked
from daskkm.kernels.accumulators import LIMB_BITS, Accumulator, accumulator_bytes, limbs_for
from daskkm.passes.base import SummingPass
from daskkm.passes.checks import mean_error, refuse_overflow
from daskkm.passes.prepared import PreparedData
from daskkm.passes.sampling import NEAREST, FarthestRows, Sample
from daskkm.protocols import Backend, Block, Totals, Update
from daskkm.protocols.passes import Footprint
from daskkm.protocols.rows import Array, dense_rows, is_sparse


def totals_footprint(n_clusters: int, values: Array) -> Footprint:
    """What a Lloyd step takes beyond labelling: the totals, and for each row a label and two bounds."""
    per_row = cluster_bytes = (values.shape[1] + 3) * 8
    if is_sparse(values):  # a block's sums stay sparse, in float64
        cluster_bytes = 3 * cluster_bytes // 2
        per_row = min(cluster_bytes, 3 * values.row_bytes // 2 + 24)
    total = accumulator_bytes(n_clusters, values.shape[1], values.dtype)
    return Footprint(per_row=24, total=total, partial=n_clusters * cluster_bytes, partial_per_row=per_row)


class LloydStep(SummingPass[Update]):
    """Label every row, and move the centres. The workers hold on to large centres and sums."""

    def apply(self, backend: Backend, context: object, block: Block) -> object:
        block.memo.drop(NEAREST)  # seeding is over, and pruning can use the room
        return super().apply(backend, context, block)

    def divisible(self, dtype: np.dtype) -> tuple[int, int]:
        n_clusters, n_features = self.centers.shape
        return n_clusters, accumulator_bytes(n_clusters, n_features, dtype)

    def part(self, total: Accumulator, number: int, count: int) -> Accumulator:
        return total.part(number, count)

    def finish(self, backend: Backend, context: object, total: object) -> Update:
        partial = self.rounded(backend, total)
        first_cluster = total.first_cluster if isinstance(total, Accumulator) else 0
        with np.errstate(over="ignore", invalid="ignore"):  # the step is refused when it ends
            update = backend.update(partial, context, self.preparation.unit_norm, first_cluster)
        # Another range's empty cluster may take a row from this one.
        totals = update.totals if len(update.centers) == len(self.centers) else backend.totals(partial)
        return replace(
            update, centers=hold(update.centers), totals=totals and replace(totals, sums=hold(totals.sums))
        )

    def join(self, results: list[Update]) -> Update:
        if len(results) == 1:
            return results[0]
        shifts, weights, counts = (
            np.concatenate([getattr(each, name) for each in results])
            for name in ("shifts", "weights", "counts")
        )
        parts: list[Any] = [each.totals for each in results]
        totals = replace(
            parts[0], sums=stacked([each.sums for each in parts]), weights=weights, counts=counts
        )
        centers = stacked([each.centers for each in results])  # type: ignore[misc]
        kept = None if weights.all() else totals
        return Update(
            centers, shifts, weights, counts, totals.inertia, results[0].peak, totals.n_rechecked, kept
        )


@dataclass(frozen=True, eq=False)
class Score:
    """How well given centres fit."""

    inertia: float
    sizes: np.ndarray  # (n_clusters,) int64: rows, not weight


def lloyd_step(data: PreparedData, centers: np.ndarray) -> Update:
    job = LloydStep(data.preparation, centers)
    if data.counts_suffice:
        update = data.engine.reduce(job)
        data.accept_counts(int(update.counts.sum()), bool(update.weights.any()))
    else:
        update = data.reduce(job)
    refuse_overflow(update.inertia, update.shift)
    return update


def score(data: PreparedData, centers: np.ndarray, step: Callable = lloyd_step) -> Score:
    update = step(data, centers)
    return Score(update.inertia, update.counts)


@dataclass(frozen=True, eq=False)
class _Relocate(FarthestRows):
    """Its result is the clusters that give or take a row, their new centres, and how far those have moved."""

    totals: Totals

    def finish(
        self, backend: Backend, context: Any, total: list[Sample]
    ) -> tuple[np.ndarray, Any, np.ndarray]:
        farthest, totals, unit_norm = (
            super().finish(backend, context, total),
            self.totals,
            self.preparation.unit_norm,
        )
        centers, labels = np.asarray(self.centers), farthest.labels

        def error_of(clusters: np.ndarray) -> np.ndarray:
            """Each block's sum may also have lost the bits below the accumulator's last limb."""
            counts, lost = totals.counts[clusters], 2.0 ** (LIMB_BITS * (1 - limbs_for(centers.dtype)))
            return mean_error(counts) + np.minimum(counts, len(totals.peaks)) * lost

        # A row that equals its centre but for rounding would move among empty clusters for ever.
        rows = dense_rows(farthest.rows).astype(np.float64)
        rounding = error_of(labels) + unit_norm * np.finfo(centers.dtype).eps
        apart = farthest.distances > np.square(rounding[:, None] * rows).sum(axis=1)
        if not apart.any():
            return labels[:0], centers[:0], np.empty(0)
        moved = farthest.weights[apart]
        moved_sums, empty = rows[apart] * moved[:, None], np.flatnonzero(totals.weights == 0)

        # Only the clusters that give or take a row are worked out again.
        changed, places = np.unique(np.append(labels[apart], empty[: len(moved)]), return_inverse=True)
        donors, takers = np.split(places, 2)
        sums, weights, error = totals.sums[changed], totals.weights[changed], error_of(changed)
        np.subtract.at(sums, donors, moved_sums)
        np.subtract.at(weights, donors, moved)
        drained = weights <= error * totals.weights[changed]
        # A huge row rounds the others out of its cluster's sum. What remains is no better than the centre.
        noise = error * np.bincount(donors, np.abs(moved_sums).max(axis=1), len(changed))
        drained |= np.abs(sums - weights[:, None] * centers[changed]).max(axis=1) < noise
        sums[drained], weights[drained] = 0, 0
        sums[takers], weights[takers] = moved_sums, moved
        means = replace(totals, sums=sums, weights=weights).means(centers[changed], unit_norm)
        return changed, hold(means), np.square(means.astype(np.float64) - centers[changed]).sum(axis=1)


def relocate_empty_clusters(data: PreparedData, centers: np.ndarray, update: Update) -> Update:
    """Give each cluster without weight one of the rows that lie farthest from ``centers``."""
    totals = update.totals
    if totals is None:
        return update
    n_empty = int(np.count_nonzero(totals.weights == 0))
    # The m farthest rows lie in the m blocks with the highest peaks, so no other block is read.
    blocks = np.argsort(-totals.peaks, kind="stable")[:n_empty]
    blocks = np.sort(blocks[totals.peaks[blocks] > 0])
    if len(blocks) == 0:
        return update
    changed, means, shifts = data.engine.reduce(_Relocate(data.preparation, n_empty, centers, totals), blocks)
    return replace(
        update,
        centers=patched(update.centers, changed, means),
        shifts=patched(update.shifts, changed, shifts),
    )
