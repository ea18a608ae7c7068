"""Uniform batches of rows, for steps that should not read the data again and again."""

from __future__ import annotations

import pickle
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from daskkm.engine.spill import Spill
from daskkm.passes.base import rows_of
from daskkm.passes.sampling import on_host, pick
from daskkm.protocols import Array, Backend, Block, Preparation


class BatchRows(NamedTuple):
    rows: Array  # prepared, where the back end computes
    weights: np.ndarray


@lru_cache(128)  # every step asks again for each block
def _stretches(seed: int, first_row: int, n_rows: int, share: float) -> tuple[np.ndarray, ...]:
    """Their first offsets in a block, their lengths, and the place of batch 0 in each."""
    generator = np.random.default_rng([seed, first_row])
    starts = (np.arange(-1, n_rows * share + 1) + generator.random()) * (1 / share)
    edges = np.ceil(starts).astype(np.int64)
    lengths = np.diff(edges)
    return edges[:-1], lengths, (generator.random(len(lengths)) * lengths).astype(np.int64)


@dataclass(frozen=True, eq=False)
class Batches:
    """Disjoint batches, each with the same share of every block, so that sorted data does no harm.

    Of a block that does not stay in memory, a worker keeps the rows of all batches in its spill.
    """

    preparation: Preparation
    count: int
    share: float  # of the rows, in each batch
    seed: int
    spill: Spill

    def _offsets(self, block: Block, n_rows: int, number: int) -> np.ndarray:
        """One row from each stretch of 1 / share, at a place that is drawn for that stretch."""
        firsts, lengths, turns = _stretches(self.seed, block.start, n_rows, self.share)
        offsets = (firsts + (turns + number) % lengths)[number < lengths]
        return offsets[(offsets >= 0) & (offsets < n_rows)]

    def is_kept(self, index: int, number: int) -> bool:
        return (index, number) in self.spill

    def rows(self, backend: Backend, block: Block, number: int) -> BatchRows:
        """The block's part of one batch. A block without values must be one that ``is_kept``."""
        if block.values is None:
            kept = pickle.loads(self.spill.read((block.index, number)) or b"")
            return kept._replace(rows=backend.upload(kept.rows)) if backend.on_device else kept
        rows, weights = rows_of(block, self.preparation), block.weights

        def picked(number: int) -> BatchRows:
            offsets = self._offsets(block, block.values.shape[0], number)
            own = (
                np.ones(len(offsets))
                if weights is None
                else on_host(backend, weights[:, None], offsets)[:, 0]
            )
            return BatchRows(pick(backend, rows, offsets[own > 0]), own[own > 0])

        if not block.stays:
            self.spill.hold(backend)
            for each in range(self.count):
                batch = picked(each)
                batch = batch._replace(rows=on_host(backend, batch.rows))
                self.spill.write((block.index, each), pickle.dumps(batch, pickle.HIGHEST_PROTOCOL))
        return picked(number)
