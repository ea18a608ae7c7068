"""A pool of drawn rows that stands for all the data, and work on it where it ends up."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from daskkm.passes.checks import refuse_overflow
from daskkm.passes.prepared import PreparedData
from daskkm.passes.sampling import DrawRows, Sample, on_host, smallest
from daskkm.protocols import Backend, Rows
from daskkm.protocols.rows import dense_rows


def pool_rows(n_clusters: int, row_bytes: int) -> int:
    """64 rows a centre from 16,384 to 65,536 rows, then 16 a centre; fewer where rows are wide.

    With few rows for each true cluster, chance decides a candidate's score; the steps cost k × the size.
    The size shapes the result, so it must not depend on the memory that happens to be free.
    """
    for_few_centers = min(16_384, 2**23 // row_bytes)
    for_more_centers = min(64 * n_clusters, 65_536, 2**25 // row_bytes)
    for_many_centers = min(16 * n_clusters, 2**26 // row_bytes)
    return max(for_few_centers, for_more_centers, for_many_centers, 4 * n_clusters, 256)


def picked_row_bytes(data: PreparedData) -> int:
    """Of a drawn row, which is held in the centres' type."""
    return max(1, data.engine.row_bytes * data.center_dtype.itemsize // data.engine.dtype.itemsize)


def greedy_uniforms(generator: np.random.Generator, n_steps: int, n_clusters: int) -> np.ndarray:
    """One number for each candidate of each step: 2 + ln k a step, as in scikit-learn."""
    return generator.random((n_steps, 2 + int(math.log(n_clusters))))


def importance_weights(drawn: Sample) -> np.ndarray:
    """The weight that each row but the last stands for: its own, over its chance of being drawn.

    A row is drawn if its exponential key falls below the last one.
    """
    pool, threshold = drawn[:-1], drawn.keys[-1]
    return pool.weights / -np.expm1(-pool.weights * pool.distances * threshold)


def weighted_pool(drawn: Sample, count: int) -> tuple[Sample, np.ndarray]:
    """With fewer than ``count`` rows drawn, all that have mass are here, and each stands for itself."""
    return (drawn, drawn.weights) if len(drawn) < count else (drawn[:-1], importance_weights(drawn))


@dataclass(frozen=True, eq=False)
class OnPool(DrawRows):
    """Draw a pool by weight, and make centres from it on the worker, so that it never travels further."""

    def work(self, backend: Backend, pool: Rows) -> np.ndarray:
        raise NotImplementedError

    def finish(self, backend: Backend, context: object, value: list[Sample]) -> np.ndarray:
        drawn = smallest(backend, value, self.count)
        if len(drawn) == 0:  # the checks of this same pass refuse such data
            return dense_rows(on_host(backend, drawn.rows))
        pool, weights = weighted_pool(drawn, self.count)
        return self.work(backend, Rows(backend.upload(pool.rows), backend.upload(weights)))


def lloyd_on_pool(
    backend: Backend, pool: Rows, centers: np.ndarray, n_steps: int, unit_norm: bool
) -> tuple[np.ndarray, float]:
    """The centres after some steps, and the inertia that the last step began with."""
    for _ in range(n_steps):
        loaded = backend.load_centers(centers, centers.dtype)
        with np.errstate(over="ignore", invalid="ignore"):
            update = backend.update(backend.step(pool, loaded), loaded, unit_norm)
        refuse_overflow(update.inertia, update.shift)
        centers = update.centers.copy()  # they may lie in a buffer that the back end uses again
        if update.shift == 0:
            break
    return centers, update.inertia
