"""Greedy k-means++ in a few passes: many steps on each pool of rows drawn by weight × D²."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

from daskkm.passes.checks import refuse_overflow
from daskkm.passes.prepared import PreparedData
from daskkm.passes.sampling import DrawRows, Sample, on_host, smallest
from daskkm.protocols import Backend
from daskkm.protocols.rows import stack_rows
from daskkm.seeding.pool import greedy_uniforms, picked_row_bytes, pool_rows, weighted_pool
from daskkm.seeding.random_rows import draw_by_weight
from daskkm.seeding.start import Start, Steps
from daskkm.seeding.streams import Streams

# A pool whose potential has fallen to this share of what it was drawn with no longer stands for the data.
STALE_SHARE = 0.2
# A pass takes a sixteenth of the steps, or as many as cost a few seconds, so that its progress shows.
MOST_PASSES, PASS_OPERATIONS = 16, 2**36


@dataclass(frozen=True, eq=False, kw_only=True)
class _StepsOnPool(DrawRows):
    """Draw a pool and choose centres from it where it ends up, so that it never travels to the client."""

    uniforms: np.ndarray

    def finish(self, backend: Backend, context: object, value: list[Sample]) -> np.ndarray:
        drawn = smallest(backend, value, self.count)
        if len(drawn) == 0:
            return on_host(backend, drawn.rows)
        refuse_overflow(drawn.distances.max())
        pool, weights = weighted_pool(drawn, self.count)
        stale_share = STALE_SHARE if len(drawn) == self.count else 0.0  # all the rows never go stale
        least_potential = stale_share * float((weights * pool.distances).sum())
        chosen = backend.greedy(pool.rows, weights, pool.distances, self.uniforms, least_potential)
        return on_host(backend, pool.rows, chosen)


def kmeans_plusplus(data: PreparedData, streams: Streams, start: Start | None) -> Steps:
    n_clusters = data.n_clusters
    row_bytes = picked_row_bytes(data)
    count = pool_rows(n_clusters, row_bytes) + 1
    most_steps = max(-(-n_clusters // MOST_PASSES), PASS_OPERATIONS // (2 * count * row_bytes))
    centers = start.rows if start else draw_by_weight(data, streams, 1)
    for refresh in itertools.count(start.step if start else 0):
        yield Start(centers, refresh, len(centers))
        if len(centers) == n_clusters:
            break
        n_steps = min(n_clusters - len(centers), most_steps)
        uniforms = greedy_uniforms(streams.generator("steps", refresh), n_steps, n_clusters)
        seed = streams.draw_seed("pool", refresh)
        chosen = data.reduce(_StepsOnPool(data.preparation, count, seed, centers, uniforms=uniforms))
        if len(chosen) == 0:  # every row with weight is a centre already
            break
        centers = stack_rows([centers, chosen])
    return centers
