"""The uniform sample that a fit with ``sample_size`` trains on."""

from __future__ import annotations

import math

from daskkm.errors import InputError
from daskkm.passes.prepared import PreparedData
from daskkm.passes.sampling import DrawUniformly, Sample
from daskkm.seeding import Streams


def _ceiling(count: int, n_rows: float) -> float:
    """A key that ``count`` of so many rows fall below, but for a chance of under 1e-15."""
    share = (count + 9 * math.sqrt(count) + 40) / n_rows
    return -math.log1p(-share) if share < 1 else math.inf


def draw_sample(table: PreparedData, count: int, seed: int) -> Sample:
    """``count`` of the rows that are not omitted, or all of them if there are fewer.

    Knowing the largest key beforehand keeps what all workers hold together near the sample's size.
    """

    def draw(n_rows: float) -> Sample:
        draw_seed = Streams(seed).draw_seed("sample")
        return table.reduce(
            DrawUniformly(table.preparation, count, draw_seed, ceiling=_ceiling(count, n_rows))
        )

    # Room for half the rows to be omitted. If more are, their number is known by then.
    sample = draw(table.engine.shape[0] / (2 if table.check.omit else 1))
    n_valid = table.measure().n_valid
    if len(sample) < min(count, n_valid):
        sample = draw(n_valid)
    if not sample.weights.any():
        raise InputError(f"the weights are zero for all {len(sample)} sampled rows; raise sample_size")
    return sample
