"""The checks on the data's values, and the statistics that come with them."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from daskkm.errors import InputError
from daskkm.passes.base import rows_of
from daskkm.protocols import Backend, Block, Moments, Pass, Preparation
from daskkm.protocols.rows import dense_rows


class BadRowError(InputError):
    """A row is not finite, and ``nan_policy`` is "raise"."""

    def __init__(self, position: int, cause: str, place: str | None = None) -> None:
        super().__init__(position, cause, place)
        self.position, self.cause, self.place = position, cause, place

    @classmethod
    def of(cls, position: int, row: np.ndarray, nodata: float | None) -> BadRowError:
        if np.isnan(row).any():
            return cls(position, "NaN")
        if np.isinf(row).any():
            return cls(position, "infinity")
        if nodata is not None:
            return cls(position, f"the no-data value {nodata:g}")
        return cls(position, "a value that overflows when standardised")

    def __str__(self) -> str:
        place = f" ({self.place})" if self.place else ""
        remedy = 'nan_policy="omit" (--nan-policy omit) gives such rows the label -1'
        return f"row {self.position} contains {self.cause}{place}; {remedy}"


def refuse_overflow(*magnitudes: float) -> None:
    if not all(map(math.isfinite, magnitudes)):
        raise InputError(
            "the values or weights are too large: squared distances overflow float64; "
            "scale the data to well below 1e150"
        )


def mean_error(n_rows: np.ndarray | int) -> np.ndarray:
    """A bound on the relative rounding error of the mean of equal values.

    Rows are added one by one within a block only; above that, sums lose no more than float64 would.
    """
    return (np.minimum(n_rows, 2**20) + 2) * np.finfo(np.float64).eps


@dataclass(frozen=True, eq=False)
class Statistics:
    """Weighted moments of the rows that are not omitted."""

    n_finite: int  # also counts rows that are omitted only for want of a direction
    n_valid: int
    weight: float
    mean: np.ndarray
    squared_deviations: np.ndarray

    def __add__(self, other: Statistics) -> Statistics:
        # Chan, Golub and LeVeque's update, which does not cancel on data far from the origin.
        weight = self.weight + other.weight
        share = other.weight / weight if weight else 0.0
        with np.errstate(over="ignore", invalid="ignore"):
            gap = other.mean - self.mean
            squares = self.squared_deviations + other.squared_deviations + gap**2 * (self.weight * share)
            mean = self.mean + gap * share
        return Statistics(self.n_finite + other.n_finite, self.n_valid + other.n_valid, weight, mean, squares)

    @property
    def variances(self) -> np.ndarray:
        return self.squared_deviations / self.weight

    @property
    def scales(self) -> np.ndarray:
        """Standard deviations, but 1 for a feature that varies by no more than rounding."""
        deviations = np.sqrt(self.variances)
        return np.where(deviations > mean_error(self.n_valid) * np.abs(self.mean), deviations, 1.0)


Subtrees = dict[tuple[int, int], Statistics]  # by height, and by index at that height


def _refuse_large(moments: Moments | Statistics) -> None:
    with np.errstate(over="ignore"):
        # Two rows are at most twice as far from each other as the farther is from the mean.
        refuse_overflow(moments.weight, 4 * moments.squared_deviations.sum(), np.square(moments.mean).sum())


@dataclass(frozen=True, eq=False)
class Check(Pass[Statistics]):
    """Refuse bad values as soon as they are read, and take the statistics of the prepared rows.

    The engine raises the error of the lowest block, so the row that is named is the first.
    """

    preparation: Preparation
    omit: bool

    def apply(self, backend: Backend, context: None, block: Block) -> Statistics:
        prepared = stored = backend.moments(rows_of(block, self.preparation))
        if self.hides_overflow(block) or (self.preparation.unit_norm and prepared.first_omitted is not None):
            stored = backend.moments(rows_of(block, Preparation(self.preparation.nodata)))
        if stored.first_omitted is not None and not self.omit:
            raise self._bad_row(backend, block, stored.first_omitted)
        _refuse_large(stored)
        return Statistics(
            stored.n_valid, prepared.n_valid, prepared.weight, prepared.mean, prepared.squared_deviations
        )

    def add(self, backend: Backend, total: Subtrees | None, index: int, value: Statistics) -> Subtrees:
        return self.merge(total or {}, {(0, index): value})

    def merge(self, total: Subtrees, other: Subtrees) -> Subtrees:
        """Moments are no plain sums, so only siblings in a binary tree over the blocks are ever joined."""
        for (height, index), value in other.items():
            while (sibling := total.pop((height, index ^ 1), None)) is not None:
                value = sibling + value if index & 1 else value + sibling
                height, index = height + 1, index >> 1
            total[height, index] = value
        return total

    def finish(self, backend: Backend, context: None, total: Subtrees) -> Statistics:
        first, *others = (total[node] for node in sorted(total))
        statistics = sum(others, first)
        _refuse_large(statistics)
        return statistics

    def hides_overflow(self, block: Block) -> bool:
        """Whether a norm can overflow, which would turn its row into zeros without a trace."""
        return self.preparation.unit_norm and block.values.dtype == np.float64

    def _bad_row(self, backend: Backend, block: Block, offset: int) -> BadRowError:
        row = dense_rows(backend.gather(rows_of(block, Preparation()), np.array([offset], np.int64)))
        return BadRowError.of(block.start + offset, row, self.preparation.nodata)
