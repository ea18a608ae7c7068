"""Greedy k-means++ in a few passes: many steps on each pool of rows drawn by weight × D²."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskkm.passes.checks import refuse_overflow
from daskkm.passes.prepared import PreparedData
from daskkm.passes.sampling import DrawRows, Sample, smallest
from daskkm.protocols import Backend
from daskkm.seeding.random_rows import draw_by_weight
from daskkm.seeding.streams import Streams

# A pool whose potential has fallen to this share of what it was drawn with no longer stands for the data.
STALE_SHARE = 0.2


def pool_rows(n_clusters: int, row_bytes: int) -> int:
    """64 rows a centre from 16,384 to 65,536 rows, then 16 a centre; fewer where rows are wide.

    With few rows for each true cluster, chance decides a candidate's score; the steps cost k × the size.
    The size shapes the result, so it must not depend on the memory that happens to be free.
    """
    for_few_centers = min(16_384, 2**23 // row_bytes)
    for_more_centers = min(64 * n_clusters, 65_536, 2**25 // row_bytes)
    for_many_centers = min(16 * n_clusters, 2**26 // row_bytes)
    return max(for_few_centers, for_more_centers, for_many_centers, 4 * n_clusters, 256)


def greedy_uniforms(generator: np.random.Generator, n_steps: int, n_clusters: int) -> np.ndarray:
    """One number for each candidate of each step: 2 + ln k a step, as in scikit-learn."""
    return generator.random((n_steps, 2 + int(math.log(n_clusters))))


def importance_weights(drawn: Sample) -> np.ndarray:
    """The weight that each row but the last stands for: its own, over its chance of being drawn.

    A row is drawn if its exponential key falls below the last one.
    """
    pool, threshold = drawn[:-1], drawn.keys[-1]
    return pool.weights / -np.expm1(-pool.weights * pool.distances * threshold)


@dataclass(frozen=True, eq=False, kw_only=True)
class _StepsOnPool(DrawRows):
    """Draw a pool and choose centres from it where it ends up, so that it never travels to the client."""

    uniforms: np.ndarray

    def finish(self, backend: Backend, context: Any, value: list[Sample]) -> np.ndarray:
        drawn = smallest(value, self.count)
        if len(drawn) == 0:
            return drawn.rows
        refuse_overflow(drawn.distances.max())
        if len(drawn) < self.count:  # all rows with mass are here, so the pool never goes stale
            pool, weights, stale_share = drawn, drawn.weights, 0.0
        else:
            pool, weights, stale_share = drawn[:-1], importance_weights(drawn), STALE_SHARE
        floor = stale_share * float((weights * pool.distances).sum())
        return pool.rows[backend.greedy(pool.rows, weights, pool.distances, self.uniforms, floor)]


def kmeans_plusplus(table: PreparedData, streams: Streams) -> Iterator[np.ndarray]:
    n_clusters = table.n_clusters
    count = pool_rows(n_clusters, table.n_features * table.center_dtype.itemsize) + 1
    centers = draw_by_weight(table, streams, 1)
    for refresh in itertools.count():
        yield centers
        if len(centers) == n_clusters:
            return
        uniforms = greedy_uniforms(streams.generator("steps", refresh), n_clusters - len(centers), n_clusters)
        seed = streams.draw_seed("pool", refresh)
        chosen = table.reduce(_StepsOnPool(table.preparation, count, seed, centers, uniforms=uniforms))
        if len(chosen) == 0:  # every row with weight is a centre already
            return
        centers = np.concatenate([centers, chosen])
