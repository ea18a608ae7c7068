"""Approximate labels for a start: each row meets only the centres in the few groups that lie nearest to it.

The groups follow from the centres alone, and every lane sums one row in feature order, so the labels are
the same on every worker.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import pairwise

import numpy as np

from daskkm.kernels.cpu.scan import difference_targets, empty_proposals, expansion_targets, scan_panels

N_PROBES = 4
FEWEST_CLUSTERS = 512  # a scan of fewer costs little more than routing
FEWEST_FEATURES = 16  # with fewer, pruning makes exact labels as cheap
PIECE_BYTES = 2**24  # so that each group gets enough of a piece's rows to fill its panels
SAMPLE_PER_GROUP, GROUPING_ROUNDS = 32, 5


def suits_routing(n_clusters: int, n_features: int) -> bool:
    return n_clusters >= FEWEST_CLUSTERS and n_features >= FEWEST_FEATURES


class Routes:
    """The centres in about √k groups."""

    def __init__(self, centers: np.ndarray, label: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> None:
        """``label(rows, centers)`` gives exact labels."""
        n_groups = math.isqrt(len(centers))
        shuffled = np.random.default_rng(0).permutation(len(centers))
        sample = centers[shuffled[: SAMPLE_PER_GROUP * n_groups]]
        means = sample[:n_groups]
        for _ in range(GROUPING_ROUNDS):
            order, edges = _by_group(label(sample, means))
            means = np.array([sample[order[a:b]].mean(axis=0, dtype=np.float64) for a, b in pairwise(edges)])
            means = means.astype(centers.dtype)
        groups = label(centers, means)
        self._numbers, self._firsts = _by_group(groups)
        self.means = means[groups[self._numbers[self._firsts[:-1]]]]
        # Each group is scanned about a point of its own, so that distant groups lose no precision.
        members = (centers[self._numbers[a:b]] for a, b in pairwise(self._firsts))
        self._targets = [expansion_targets(each) or difference_targets(each) for each in members]

    def nearest(self, rows: np.ndarray, probes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's best centre in the groups that it probes, and a rough distance to the second best."""
        (n_rows, n_probes), groups = probes.shape, np.maximum(probes.ravel(), 0)
        order, edges = _by_group(groups)
        members, groups = order // n_probes, groups[order]
        found = empty_proposals(len(order) + 64, rows.shape[1], rows.dtype)
        for start, stop in pairwise(edges.tolist()):
            # A scan writes whole panels, and the next group overwrites what lies past its own rows.
            part = found._replace(
                labels=found.labels[start:],
                lower_bounds=found.lower_bounds[start:],
                lowest=found.lowest[start:],
            )
            scan_panels(rows, members[start:stop], stop - start, self._targets[groups[start]], part)

        pairs, everyone = np.empty(probes.shape, np.int64), np.arange(n_rows)
        pairs.ravel()[order] = np.arange(len(order))
        distances = found.lowest[pairs]
        column = distances.argmin(axis=1)
        best = pairs[everyone, column]
        distances[everyone, column] = found.lower_bounds[best]
        first, stop = self._firsts[groups[best]], self._firsts[groups[best] + 1]
        return self._numbers[np.minimum(first + found.labels[best], stop - 1)], distances.min(axis=1)


def _by_group(groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An order that puts equal groups together, and the offsets at which those that occur begin and end."""
    order = np.argsort(groups.astype(np.uint16), kind="stable")  # 16 bits sort in linear time
    counts = np.bincount(groups)
    return order, np.concatenate([[0], np.cumsum(counts[counts > 0])])
