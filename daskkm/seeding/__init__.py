"""The ways to choose initial centres.

A method is a generator of ``(table, streams)`` that yields the centres chosen so far after each pass.
To add one, write a module and name it in ``METHODS``.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from daskkm.passes.prepared import PreparedData
from daskkm.passes.sampling import sample_peak_bytes
from daskkm.protocols.rows import dense_rows
from daskkm.seeding.hierarchical import coarse_pool_rows, hierarchical
from daskkm.seeding.parallel import DRAWS_PER_CLUSTER, ROUNDS, kmeans_parallel
from daskkm.seeding.plusplus import kmeans_plusplus
from daskkm.seeding.pool import pool_rows
from daskkm.seeding.random_rows import random_rows
from daskkm.seeding.streams import Streams
from daskkm.seeding.swaps import improve_by_swaps


def chosen_method(init: str, n_clusters: int, n_features: int) -> str:
    """The method that "auto" begins with: k-means++, whose cost grows as k², while that is cheap."""
    if init != "auto":
        return init
    return "k-means++" if n_clusters <= 256 or n_clusters**2 * (n_features + 4) <= 2**26 else "hierarchical"


def _automatic(table: PreparedData, streams: Streams) -> Iterator[np.ndarray]:
    if chosen_method("auto", table.n_clusters, table.n_features) == "hierarchical":
        yield from hierarchical(table, streams)  # its rounds include swaps
        return
    for centers in kmeans_plusplus(table, streams):
        yield centers
    if len(centers) == table.n_clusters:
        yield improve_by_swaps(table, dense_rows(centers), streams)


METHODS: dict[str, Callable[[PreparedData, Streams], Iterator[np.ndarray]]] = {
    "auto": _automatic,
    "hierarchical": hierarchical,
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
    if len(centers) == table.n_clusters:
        return np.ascontiguousarray(dense_rows(centers))
    # With too few distinct rows some repeat. The copies lose every tie, so their clusters stay empty.
    return np.resize(dense_rows(centers), (table.n_clusters, table.n_features))


def seeding_bytes(method: str, n_clusters: int, n_rows: int, row_bytes: int) -> int:
    """The memory that a method, as ``chosen_method`` names it, takes on a worker for the rows it draws."""
    n_drawn = {
        "hierarchical": max(coarse_pool_rows(n_clusters, row_bytes), n_clusters),
        "k-means++": pool_rows(n_clusters, row_bytes),
        "k-means||": ROUNDS * DRAWS_PER_CLUSTER * n_clusters,
    }.get(method, n_clusters)
    return sample_peak_bytes(min(n_drawn, n_rows), row_bytes)
