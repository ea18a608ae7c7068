"""A start for many clusters, in a fixed number of passes that each cost about √k distances a row.

About √k coarse centres share k out: rows are drawn by weight × squared distance to them, so each coarse
cluster gets seeds in proportion to its inertia. Rounds of Lloyd's algorithm and of swaps then improve the
seeds. In those a row meets only the centres of the few groups that lie nearest to it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from daskkm.kernels.accumulators import BinnedSums
from daskkm.passes.base import SummingPass, host_weights, rows_of
from daskkm.passes.checks import refuse_overflow
from daskkm.passes.prepared import PreparedData
from daskkm.passes.sampling import NEAREST, DrawRows
from daskkm.protocols import Backend, Block, Pass, Preparation, Rows, center_dtype
from daskkm.protocols.rows import dense_rows
from daskkm.seeding.pool import OnPool, greedy_uniforms, lloyd_on_pool, picked_row_bytes, pool_rows
from daskkm.seeding.start import Start, Steps
from daskkm.seeding.streams import Streams
from daskkm.seeding.swaps import ClusterCosts, measure_costs, swapped

COARSE_STEPS = 4
ROUNDS = ("move", "swap", "move", "move", "swap", "move", "move", "move")
ROWS_PER_CENTER = (28,) * 5 + (128,) * 3  # with twice as many, a round takes a sample of each block
MOST_SWAPPED_SHARE = 0.15
# Lloyd's steps are short and keep their direction, so going this much further saves about a third of them.
OVERSHOOT = 0.8


def coarse_pool_rows(n_clusters: int, row_bytes: int) -> int:
    return pool_rows(math.isqrt(n_clusters), row_bytes)


@dataclass(frozen=True, eq=False, kw_only=True)
class _CoarseCenters(OnPool):
    uniforms: np.ndarray

    def work(self, backend: Backend, pool: Rows) -> np.ndarray:
        rows, weights = backend.download(pool.values), backend.download(pool.weights)
        nearest = backend.download(backend.nearest(pool, backend.load_centers(rows[:1], rows.dtype), None))
        refuse_overflow(nearest.max())
        seeds = rows[np.append(0, backend.greedy(rows, weights, nearest, self.uniforms, 0.0))]
        return lloyd_on_pool(backend, pool, dense_rows(seeds), COARSE_STEPS, self.preparation.unit_norm)[0]


@dataclass(frozen=True, eq=False)
class _ApproximateRound:
    preparation: Preparation
    centers: np.ndarray
    share: float  # of each block's rows
    streams: Streams

    def begin(self, backend: Backend, dtype: np.dtype) -> object:
        return backend.load_centers(self.centers, dtype if self.share == 1 else center_dtype(dtype), True)

    def rows(self, backend: Backend, block: Block) -> Rows:
        block.memo.drop(NEAREST)
        rows, n_rows = rows_of(block, self.preparation), block.values.shape[0]
        if self.share == 1:
            return rows
        generator = self.streams.generator("rounds", block.start)
        offsets = np.sort(generator.choice(n_rows, math.ceil(self.share * n_rows), replace=False))
        weights = host_weights(backend, block)
        weights = None if weights is None else backend.upload(weights[offsets])
        return Rows(backend.upload(backend.gather(rows, offsets)), weights)


@dataclass(frozen=True, eq=False)
class _MoveCenters(_ApproximateRound, SummingPass[np.ndarray]):
    overshoot: float

    def apply(self, backend: Backend, context: object, block: Block) -> object:
        return backend.step(self.rows(backend, block), context)

    def finish(self, backend: Backend, context: object, value: object) -> np.ndarray:
        with np.errstate(over="ignore", invalid="ignore"):
            update = backend.update(self.rounded(backend, value), context, self.preparation.unit_norm)
        refuse_overflow(update.inertia, update.shift)
        centers = update.centers - self.centers
        centers *= self.overshoot
        centers += update.centers
        return centers


@dataclass(frozen=True, eq=False)
class _SwapCenters(_ApproximateRound, Pass[np.ndarray]):
    number: int

    def apply(self, backend: Backend, context: object, block: Block) -> BinnedSums:
        costs = measure_costs(backend, self.rows(backend, block), context, len(self.centers))
        return BinnedSums.of(np.stack(list(vars(costs).values())))

    def finish(self, backend: Backend, context: object, value: BinnedSums) -> np.ndarray:
        most, generator = (
            math.ceil(MOST_SWAPPED_SHARE * len(self.centers)),
            self.streams.generator("swaps", self.number),
        )
        return swapped(backend, self.centers, ClusterCosts(*value.rounded()), most, generator)[0]


def _seeds(table: PreparedData, streams: Streams) -> np.ndarray:
    n_clusters, preparation, n_groups = table.n_clusters, table.preparation, math.isqrt(table.n_clusters)
    uniforms = greedy_uniforms(streams.generator("steps"), n_groups - 1, n_groups)
    count = coarse_pool_rows(n_clusters, picked_row_bytes(table)) + 1
    coarse = table.reduce(_CoarseCenters(preparation, count, streams.draw_seed("pool"), uniforms=uniforms))
    centers = dense_rows(
        table.reduce(DrawRows(preparation, n_clusters, streams.draw_seed("rows"), coarse)).rows
    )
    if len(centers) < n_clusters:  # the other rows lie on coarse centres
        centers = np.concatenate([centers, coarse])[:n_clusters]
    return centers


def hierarchical(table: PreparedData, streams: Streams, start: Start | None) -> Steps:
    n_clusters, preparation = table.n_clusters, table.preparation
    centers = start.rows if start else _seeds(table, streams)
    for number, kind in list(enumerate(ROUNDS))[start.step if start else 0 :]:
        share = ROWS_PER_CENTER[number] * n_clusters / table.engine.shape[0]
        share = share if share <= 0.5 else 1
        yield Start(centers, number, len(centers) * (number + 1) // (len(ROUNDS) + 1))
        if kind == "move":
            overshoot = OVERSHOOT if 0 < number < len(ROUNDS) - 1 else 0.0
            centers = table.reduce(_MoveCenters(preparation, centers, share, streams, overshoot))
        elif len(centers) >= 3:
            centers = table.reduce(_SwapCenters(preparation, centers, share, streams, number))
    return centers
