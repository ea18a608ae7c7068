"""The order in which a sample takes each cluster's rows, and how far down that order its share reaches."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from daskkm.curation.selection import Selection
from daskkm.errors import InputError
from daskkm.passes.base import host_values
from daskkm.protocols import Backend, Block, Engine, Pass
from daskkm.protocols.passes import Footprint

Pick = Literal["random", "nearest", "farthest"]

MOST_KEYS = 2**18  # that the search for the limits holds, beside one for each cluster
_KEY_BYTES = 96  # with the copies that sorting makes


def ranking_footprint(size: int, n_clusters: int) -> Footprint:
    held = _KEY_BYTES * (min(size, MOST_KEYS) + n_clusters)
    return Footprint(
        host_per_thread=lambda _, rows: _KEY_BYTES * rows, on_host=held, purpose="ranking the rows"
    )


@dataclass(frozen=True, eq=False)
class Ranking:
    n_clusters: int
    selection: Selection
    pick: Pick
    seed: int

    def keys(self, start: int, values: np.ndarray, check: bool = False) -> np.ndarray:
        """Label, preference and position of the eligible rows, from a block of labels and distances."""
        labels, distances = values.astype(np.float64).T
        if labels.max() >= self.n_clusters:
            raise InputError(f"there is a label {labels.max():.0f}, but only {self.n_clusters} clusters")
        rows = np.flatnonzero((labels >= 0) & self.selection.read(start, start + len(values), check))
        keys = np.empty((len(rows), 3), np.uint64)
        keys[:, 0], keys[:, 1], keys[:, 2] = (
            labels[rows],
            self._preference(start, distances)[rows],
            start + rows,
        )
        return keys

    def _preference(self, start: int, distances: np.ndarray) -> np.ndarray:
        """Lower is taken first. A random one depends only on the seed and the row's position."""
        if self.pick == "random":
            return np.random.PCG64(self.seed).advance(start).random_raw(len(distances))
        bits = np.abs(distances).view(np.uint64)  # these sort as the numbers do
        return bits if self.pick == "nearest" else ~bits


def rank_in_cluster(labels: np.ndarray) -> np.ndarray:
    """For sorted labels."""
    return np.arange(len(labels)) - np.searchsorted(labels, labels)


@dataclass(frozen=True, eq=False)
class _Count(Pass[np.ndarray]):
    ranking: Ranking

    def apply(self, backend: Backend, context: None, block: Block) -> np.ndarray:
        keys = self.ranking.keys(block.start, host_values(backend, block), check=True)
        return np.bincount(keys[:, 0].astype(np.int64), minlength=self.ranking.n_clusters)


def count_eligible(engine: Engine, ranking: Ranking) -> np.ndarray:
    return engine.reduce(_Count(ranking))


@dataclass(frozen=True, eq=False)
class _LeastKeys(Pass[np.ndarray]):
    """Of every ``stride``-th key of each cluster in each block, the ``counts`` least, in order."""

    ranking: Ranking
    counts: np.ndarray
    stride: int

    def apply(self, backend: Backend, context: None, block: Block) -> np.ndarray:
        keys = self.ranking.keys(block.start, host_values(backend, block))
        keys = keys[np.lexsort(keys.T[1::-1])]  # they come in order of position
        return self._least(keys[(rank_in_cluster(keys[:, 0]) + 1) % self.stride == 0])

    def merge(self, total: np.ndarray, other: np.ndarray) -> np.ndarray:
        keys = np.concatenate([total, other])
        return self._least(keys[np.lexsort(keys.T[::-1])])

    def _least(self, keys: np.ndarray) -> np.ndarray:
        return keys[rank_in_cluster(keys[:, 0]) < self.counts[keys[:, 0]]]


def find_limits(engine: Engine, ranking: Ranking, shares: np.ndarray) -> np.ndarray:
    """For each cluster, a preference and position up to which it has at least its share.

    Each key that is found stands for ``stride`` rows at or before it. So a small sample's limits are exact,
    and a large one's admit less than ``stride`` further rows from each cluster of each block.
    """
    stride = -(-int(shares.sum()) // MOST_KEYS)
    counts = -(-shares // stride)
    keys = engine.reduce(_LeastKeys(ranking, counts, stride))
    last = keys[rank_in_cluster(keys[:, 0]) + 1 == counts[keys[:, 0]]]
    limits = np.full((len(shares), 2), ~np.uint64(0))
    limits[last[:, 0]] = last[:, 1:]
    return limits
