"""The ways to choose initial centres.

A method is a generator of ``(table, streams)`` that yields the centres chosen so far after each pass.
To add one, write a module and name it in ``METHODS``.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from daskkm.passes.prepared import PreparedData
from daskkm.passes.sampling import sample_peak_bytes
from daskkm.seeding.parallel import DRAWS_PER_CLUSTER, ROUNDS, kmeans_parallel
from daskkm.seeding.plusplus import kmeans_plusplus, pool_rows
from daskkm.seeding.random_rows import random_rows
from daskkm.seeding.streams import Streams

METHODS: dict[str, Callable[[PreparedData, Streams], Iterator[np.ndarray]]] = {
    "k-means++": kmeans_plusplus,
    "k-means||": kmeans_parallel,
    "random": random_rows,
}


def seed_centers(
    table: PreparedData, method: str, streams: Streams, on_pass: Callable[[int], object]
) -> np.ndarray:
    """``table.n_clusters`` centres. ``on_pass`` hears how many have been chosen."""
    for centers in METHODS[method](table, streams):
        on_pass(len(centers))
    # With too few distinct rows some repeat. The copies lose every tie, so their clusters stay empty.
    return np.resize(centers, (table.n_clusters, table.n_features))


def seeding_bytes(method: str, n_clusters: int, n_rows: int, row_bytes: int) -> int:
    """The memory that a method takes on a worker for the rows it draws."""
    n_drawn = {
        "k-means++": pool_rows(n_clusters, row_bytes),
        "k-means||": ROUNDS * DRAWS_PER_CLUSTER * n_clusters,
    }.get(method, n_clusters)
    return sample_peak_bytes(min(n_drawn, n_rows), row_bytes)
