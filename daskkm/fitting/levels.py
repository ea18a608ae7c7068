"""Coarser levels above the clusters, by the method of Vo et al. (arXiv 2405.15613).

Each level clusters the centres below it, all with the same weight. Fitting again on the few members nearest
each centre spreads the centres over where the data lies, and not by how dense it is there.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from daskkm.fitting.parameters import Parameters
from daskkm.fitting.planning import open_engine_for
from daskkm.fitting.progress import ignore
from daskkm.fitting.state import Checkpointer, State
from daskkm.fitting.training import prepared_data, train
from daskkm.inputs.dataset import open_data
from daskkm.kernels import create_backend
from daskkm.protocols import Assignment, Preparation, Rows
from daskkm.seeding import Streams

REFITS = 5


def find_ancestors(centers: np.ndarray, levels: Sequence[int], metric: str, seed: int) -> np.ndarray:
    """A row for each cluster, and a column for each level."""
    backend, streams, ancestors = create_backend("cpu"), Streams(seed), [np.arange(len(centers))]

    def fitted(members: np.ndarray, n_clusters: int, round_: int) -> tuple[np.ndarray, Assignment]:
        dataset, parameters = open_data(members), Parameters(n_clusters, metric=metric)
        state = State(streams.draw_seed(f"level of {n_clusters}", round_))
        with open_engine_for(dataset, parameters, backend="cpu", client=None) as engine:
            data = prepared_data(engine, Preparation(unit_norm=metric == "cosine"), parameters)
            checkpointer = Checkpointer(state, None, {}, (n_clusters, data.n_features))
            above = train(data, parameters, checkpointer, ignore, dataset.values).centers
        return above, backend.assign(Rows(centers), backend.load_centers(above, centers.dtype))

    for n_clusters in levels:
        above, found = fitted(centers, n_clusters, 0)
        n_nearest = len(centers) // (2 * n_clusters)
        for round_ in range(1, 1 + REFITS * (n_nearest > 1)):
            order = np.lexsort((found.distances, found.labels))
            ranks = np.arange(len(order)) - np.searchsorted(found.labels[order], found.labels[order])
            if len(nearest := np.sort(order[ranks < n_nearest])) > n_clusters:
                above, found = fitted(centers[nearest], n_clusters, round_)
        centers = above
        ancestors.append(found.labels[ancestors[-1]])
    return np.column_stack(ancestors[1:])
