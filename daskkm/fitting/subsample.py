"""The uniform sample that a fit with ``sample_size`` trains on. Its rows stay with the workers."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from daskkm.engine.blocks import VALUES, WEIGHTS
from daskkm.engine.spill import PickedRows, Spill, SpilledColumn, open_spill
from daskkm.errors import InputError
from daskkm.passes.base import host_weights
from daskkm.passes.prepared import PreparedData
from daskkm.passes.sampling import gather
from daskkm.protocols import Backend, Block, Preparation, Rows, center_dtype
from daskkm.protocols.passes import Footprint, PerBlock
from daskkm.seeding import Streams


def _margin(count: int) -> float:
    """A binomial count misses its mean by more than this with a chance of under 1e-15."""
    return 9 * math.sqrt(count) + 40


def _key_of(share: float) -> float:
    """The exponential key that this share of the rows falls below."""
    return -math.log1p(-max(share, 0.0)) if share < 1 else math.inf


def _sample_dtype(stored: np.dtype) -> np.dtype:
    return stored if stored.itemsize < center_dtype(stored).itemsize else center_dtype(stored)


def sampling_footprint(count: int, row_bytes: int, omit: bool) -> Footprint:
    """A block's rows are gathered, narrowed and pickled. Only the keys that are in doubt are merged."""
    n_in_doubt = int(3 * _margin(count)) + count * omit
    return Footprint(
        per_thread=lambda backend, rows: min(rows, count) * 5 * row_bytes,
        on_host=32 * n_in_doubt,
        purpose="drawing the sample",
        remedy="use a smaller sample",
    )


class _Candidates(NamedTuple):
    """What the client learns of the rows that were drawn from one block."""

    holder: str | None
    n_certain: int
    keys_in_doubt: np.ndarray  # in rising order
    first_with_weight: float  # its rank


@dataclass(frozen=True, eq=False)
class _SpillCandidates(PerBlock):
    """Spill the rows with keys up to ``ceiling``. Those below ``floor`` are sure to be in the sample."""

    preparation: Preparation  # it may omit rows, but not change them
    count: int
    seed: int
    floor: float
    ceiling: float
    spill: Spill

    def begin(self, backend: Backend, dtype: np.dtype) -> str | None:
        return self.spill.hold(backend)

    def apply(self, backend: Backend, context: str | None, block: Block) -> _Candidates:
        rows = Rows(block.values, None, self.preparation)
        draw = backend.draw(rows, None, self.seed, block.start, self.count, self.ceiling)
        ranks = np.argsort(draw.offsets)
        offsets = draw.offsets[ranks]
        values = gather(backend, rows, offsets).astype(_sample_dtype(block.values.dtype), copy=False)
        weights = host_weights(backend, block)
        weights = None if weights is None else weights[offsets]
        self.spill.put(block.index, PickedRows(values, weights, ranks))
        with_weight = ranks if weights is None else ranks[weights > 0]
        n_certain = int(np.searchsorted(draw.keys, self.floor))
        first = with_weight.min() if len(with_weight) else math.inf
        return _Candidates(context, n_certain, draw.keys[n_certain:].copy(), first)


def _counts(blocks: list[_Candidates], count: int) -> np.ndarray:
    """How many of the ``count`` smallest keys each block has."""
    counts = np.array([block.n_certain for block in blocks])
    keys = [block.keys_in_doubt for block in blocks]
    chosen = np.argsort(np.concatenate(keys), kind="stable")[: max(0, count - counts.sum())]
    owners = np.searchsorted(np.cumsum([len(each) for each in keys]), chosen, side="right")
    return counts + np.bincount(owners, minlength=len(blocks))


def draw_sample(data: PreparedData, count: int, seed: int) -> tuple[SpilledColumn, SpilledColumn | None]:
    """The values and weights of ``count`` of the rows that are not omitted, or of all if there are fewer."""
    engine, spill = data.engine, open_spill()

    def draw(fewest_valid: float, most_valid: int) -> list[_Candidates]:
        floor = _key_of((count - _margin(count)) / most_valid)
        ceiling = _key_of((count + _margin(count)) / fewest_valid)
        draw_seed = Streams(seed).draw_seed("sample")
        return data.reduce(_SpillCandidates(data.preparation, count, draw_seed, floor, ceiling, spill))

    # The first draw allows for half the rows to be omitted. If more are, their number is known by then.
    blocks = draw(engine.shape[0] / (2 if data.check.omit else 1), engine.shape[0])
    counts, n_valid = _counts(blocks, count), data.measure().n_valid
    if counts.sum() < min(count, n_valid):
        blocks = draw(n_valid, n_valid)
        counts = _counts(blocks, count)
    if not (counts > [block.first_with_weight for block in blocks]).any():
        raise InputError(f"the weights are zero for all {counts.sum()} sampled rows; raise sample_size")

    holders, layout = [block.holder for block in blocks], engine.layout
    row_shape = layout.n_features, _sample_dtype(layout.dtype), layout.value_bytes
    values = SpilledColumn(spill, VALUES, counts, holders, row_shape, layout.sparse)
    if not layout.weighted:
        return values, None
    return values, SpilledColumn(spill, WEIGHTS, counts, holders, (1, np.dtype(np.float64), 8))
