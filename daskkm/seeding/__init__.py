"""The ways to choose initial centres.

A method is a generator of ``(data, streams, start)``, which goes on from ``start`` if that is not None.
To add one, write a module and name it in ``METHODS``.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from daskkm.passes.prepared import PreparedData
from daskkm.passes.sampling import sample_peak_bytes
from daskkm.protocols.rows import dense_rows
from daskkm.seeding.hierarchical import hierarchical, hierarchical_bytes
from daskkm.seeding.parallel import DRAWS_PER_CLUSTER, ROUNDS, kmeans_parallel
from daskkm.seeding.plusplus import kmeans_plusplus
from daskkm.seeding.pool import pool_rows
from daskkm.seeding.random_rows import random_rows
from daskkm.seeding.start import Start, Steps
from daskkm.seeding.steps import Steering
from daskkm.seeding.streams import Streams
from daskkm.seeding.swaps import improve_by_swaps


def chosen_method(
    init: str, n_clusters: int, n_features: int, sparse: bool = False, steered: bool = False
) -> str:
    """The method that "auto" begins with: k-means++, whose cost grows as k², while that is cheap.

    A step of the other costs k × d also where rows are sparse. Only the other can be steered to even sizes.
    """
    if init != "auto":
        return init
    is_cheap = n_clusters <= (256 if sparse else 127) or n_clusters**2 * (n_features + 4) <= 2**22
    return "k-means++" if is_cheap and (sparse or not steered or n_clusters < 32) else "hierarchical"


def _swapped_plusplus(data: PreparedData, streams: Streams, start: Start | None) -> Steps:
    centers = yield from kmeans_plusplus(data, streams, start)
    return (
        improve_by_swaps(data, dense_rows(centers), streams) if len(centers) == data.n_clusters else centers
    )


METHODS: dict[str, Callable[[PreparedData, Streams, Start | None], Steps]] = {
    "auto": _swapped_plusplus,  # unless it stands for the next
    "hierarchical": hierarchical,
    "k-means++": kmeans_plusplus,
    "k-means||": kmeans_parallel,
    "random": random_rows,
}


def seed_centers(
    data: PreparedData,
    method: str,
    streams: Streams,
    start: Start | None,
    on_step: Callable[[Start], object],
    steering: Steering | None = None,
) -> np.ndarray:
    """``data.n_clusters`` centres."""
    sparse, steered = data.engine.layout.sparse, bool(steering and steering.arrays)
    if chosen_method(method, data.n_clusters, data.n_features, sparse, steered) == "hierarchical":
        steps = hierarchical(data, streams, start, steering)
    else:
        steps = METHODS[method](data, streams, start)
    try:
        while True:
            on_step(next(steps))
    except StopIteration as end:
        centers = end.value
    if len(centers) == data.n_clusters:
        return np.ascontiguousarray(dense_rows(centers))
    # With too few distinct rows some repeat. The copies lose every tie, so their clusters stay empty.
    return np.resize(dense_rows(centers), (data.n_clusters, data.n_features))


def seeding_bytes(method: str, n_clusters: int, n_rows: int, n_features: int, row_bytes: int) -> int:
    """The memory that a method, as ``chosen_method`` names it, takes on a worker for the rows it draws."""
    if method == "hierarchical":
        return hierarchical_bytes(n_clusters, n_rows, n_features, row_bytes)
    n_drawn = {
        "k-means++": pool_rows(n_clusters, row_bytes),
        "k-means||": ROUNDS * DRAWS_PER_CLUSTER * n_clusters,
    }.get(method, n_clusters)
    return sample_peak_bytes(min(n_drawn, n_rows), row_bytes)
