"""k-means|| (Bahmani et al., 2012): draw candidates in a few rounds, weigh them, and seed from those."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

from daskkm.kernels.accumulators import BinnedSums
from daskkm.passes.base import host_weights, rows_of
from daskkm.passes.prepared import PreparedData
from daskkm.passes.sampling import NEAREST, DrawRows, row_content
from daskkm.protocols import OMITTED, Backend, Block, Pass, Preparation, Rows
from daskkm.protocols.rows import is_sparse, stack_rows
from daskkm.seeding.pool import greedy_uniforms
from daskkm.seeding.random_rows import draw_by_weight
from daskkm.seeding.start import Start, Steps
from daskkm.seeding.streams import Streams

ROUNDS = 5
DRAWS_PER_CLUSTER = 2


@dataclass(frozen=True, eq=False)
class _ClusterCandidates(Pass[np.ndarray]):
    """Weigh each candidate by the rows nearest to it, then reduce them to centres on the worker."""

    preparation: Preparation
    candidates: np.ndarray
    first_uniform: float
    uniforms: np.ndarray

    def begin(self, backend: Backend, dtype: np.dtype) -> object:
        return backend.load_centers(self.candidates, dtype)

    def apply(self, backend: Backend, context: object, block: Block) -> BinnedSums:
        block.memo.drop(NEAREST)
        # Not a Lloyd step, whose sums for so many candidates would be ten times the planned partial.
        labels = backend.download(backend.assign(rows_of(block, self.preparation), context).labels)
        totals = np.bincount(labels - OMITTED, host_weights(backend, block), len(self.candidates) + 1)
        return BinnedSums.of(totals[None, 1:])

    def finish(self, backend: Backend, context: object, total: BinnedSums) -> np.ndarray:
        candidates, dtype, (value,) = self.candidates, self.candidates.dtype, total.rounded()
        rows = Rows(backend.upload(candidates), backend.upload(value))
        running = np.cumsum(value)
        first = np.searchsorted(running[:-1], self.first_uniform * running[-1], side="right")
        nearest = backend.nearest(rows, backend.load_centers(candidates[[first]], dtype), None)
        others = backend.greedy(candidates, value, backend.download(nearest), self.uniforms, 0.0)
        # No Lloyd steps on the candidates: in many dimensions a centre that kept a single candidate
        # loses every other row to those that became means, and never recovers.
        return candidates[np.append(first, others)]


def _distinct(rows: np.ndarray) -> np.ndarray:
    if not is_sparse(rows):
        return np.unique(rows, axis=0)
    return rows[list({row_content(rows[[number]]): number for number in range(len(rows))}.values())]


def kmeans_parallel(data: PreparedData, streams: Streams, start: Start | None) -> Steps:
    n_clusters = data.n_clusters
    candidates = start.rows if start else draw_by_weight(data, streams, 1)
    for round_ in itertools.count(start.step if start else 0):
        yield Start(candidates, round_, 1)
        # Repeated rows can leave too few distinct candidates; then the rounds go on.
        if n_clusters == 1 or (round_ >= ROUNDS and len(candidates) >= n_clusters):
            break
        seed = streams.draw_seed("candidates", round_)
        drawn = data.reduce(DrawRows(data.preparation, DRAWS_PER_CLUSTER * n_clusters, seed, candidates))
        if len(drawn) == 0:
            break
        candidates = stack_rows([candidates, _distinct(drawn.rows)])
    if len(candidates) <= n_clusters:
        return candidates
    generator = streams.generator("steps")
    first_uniform, uniforms = generator.random(), greedy_uniforms(generator, n_clusters - 1, n_clusters)
    return data.reduce(_ClusterCandidates(data.preparation, candidates, first_uniform, uniforms))
