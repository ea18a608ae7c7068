"""The passes that find where rows could go, and at what cost."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from daskkm.kernels.accumulators import BinnedSums
from daskkm.passes.base import rows_of
from daskkm.passes.checks import refuse_overflow
from daskkm.passes.prices import Pricing, priced_centers, priced_rows
from daskkm.protocols import OMITTED, Backend, Block, Pass, Preparation, Rows, center_dtype
from daskkm.protocols.passes import PerBlock

MEASURED_VALUES = 2**20  # of the rows that are gathered at one time


class Candidates(NamedTuple):
    """Rows, each with its best few clusters."""

    positions: np.ndarray
    keys: np.ndarray  # the slack to the second best, times a uniform number
    labels: np.ndarray
    costs: np.ndarray  # distance² + price

    def take(self, rows: np.ndarray) -> Candidates:
        return Candidates(*(column[rows] for column in self))


@dataclass(eq=False)
class Ranking:
    sizes: np.ndarray  # if every row takes its best cluster
    cost: BinnedSums  # of that
    pieces: list[Candidates]


@dataclass(frozen=True, eq=False)
class RankRows(Pass[Ranking]):
    """Of each cluster it keeps the rows with the least keys.

    Those are all its rows that could leave at little cost, and ever fewer of the dearer ones.
    """

    preparation: Preparation
    centers: Any
    pricing: Pricing
    depth: int
    quotas: np.ndarray
    seed: int

    works_on_host = True

    def begin(self, backend: Backend, dtype: np.dtype) -> Any:
        centers = priced_centers(np.asarray(self.centers), self.pricing.prices)
        return backend.load_centers(centers, center_dtype(dtype))

    def apply(self, backend: Backend, context: Any, block: Block) -> Candidates:
        rows, n_rows, known = rows_of(block, self.preparation), len(block.values), self.pricing.recall(block)
        offsets = np.arange(n_rows)
        if known:  # a second pass is after a few clusters, and may skip the rows of the others
            offsets = offsets[(self.quotas[known.labels] > 0) | (offsets == 0)]  # a kernel needs a row
            rows = Rows(backend.upload(backend.gather(rows, offsets)))
        found = backend.rank(priced_rows(backend, rows), context, self.depth)
        labels, costs = backend.download(found.labels), backend.download(found.distances)
        if not known:
            self.pricing.remember(block, labels[:, 0].copy(), costs[:, 0].copy())
        uniforms = np.random.Generator(np.random.PCG64(self.seed).advance(block.start)).random(n_rows)
        with np.errstate(invalid="ignore"):  # what overflows is refused when the pass ends
            keys = uniforms[offsets] * (costs[:, min(1, self.depth - 1)] - costs[:, 0])
        return Candidates(block.start + offsets, keys, labels, costs).take(labels[:, 0] != OMITTED)

    def add(self, backend: Backend, total: Ranking | None, index: int, value: Candidates) -> Ranking:
        sizes = np.bincount(value.labels[:, 0], minlength=len(self.quotas))
        with np.errstate(over="ignore"):
            own = Ranking(sizes, BinnedSums.of(value.costs[:, :1].sum(axis=0, keepdims=True)), [value])
        return own if total is None else self.merge(total, own)

    def merge(self, total: Ranking, other: Ranking) -> Ranking:
        total.sizes += other.sizes
        total.cost += other.cost
        total.pieces += other.pieces
        if sum(len(piece.keys) for piece in total.pieces) > 1.5 * np.minimum(self.quotas, total.sizes).sum():
            total.pieces = [self._least(total.pieces)]
        return total

    def finish(self, backend: Backend, context: Any, total: Ranking) -> Ranking:
        kept = self._least(total.pieces)
        refuse_overflow(kept.costs.max(initial=0), total.cost.rounded().item())
        return Ranking(total.sizes, total.cost, [kept])

    def _least(self, pieces: list[Candidates]) -> Candidates:
        """In the order of the data."""
        positions, keys, labels = (
            np.concatenate(column)
            for column in zip(*((*each[:2], each.labels[:, 0]) for each in pieces), strict=True)
        )
        order = np.argsort(positions, kind="stable")
        counts = np.bincount(labels, minlength=len(self.quotas))
        if (counts > self.quotas).any():
            ranked = np.lexsort((keys[order], labels[order]))
            is_kept = np.arange(len(order)) < np.repeat(np.cumsum(counts) - counts + self.quotas, counts)
            order = order[np.sort(ranked[is_kept])]
        return Candidates(*(np.concatenate(column)[order] for column in zip(*pieces, strict=True)))


@dataclass(frozen=True, eq=False)
class MeasurePairs(PerBlock):
    """The squared distances from rows, at sorted positions that may repeat, to given centres."""

    preparation: Preparation
    centers: Any
    positions: np.ndarray
    labels: np.ndarray

    def begin(self, backend: Backend, dtype: np.dtype) -> Any:
        return backend.load_centers(np.asarray(self.centers), center_dtype(dtype))

    def apply(self, backend: Backend, context: Any, block: Block) -> np.ndarray:
        n_rows, n_features = block.values.shape
        own = slice(*np.searchsorted(self.positions, [block.start, block.start + n_rows]))
        offsets, labels = self.positions[own] - block.start, self.labels[own]
        squares, step = np.empty(len(offsets)), max(1, MEASURED_VALUES // n_features)
        for part in (slice(start, start + step) for start in range(0, len(offsets), step)):
            rows = Rows(backend.upload(backend.gather(rows_of(block, self.preparation), offsets[part])))
            squares[part] = backend.download(backend.measure(rows, context, backend.upload(labels[part])))
        return squares
