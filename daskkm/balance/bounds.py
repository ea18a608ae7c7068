"""The sizes that clusters may have."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np


class Bounds(NamedTuple):
    lower: int
    upper: int

    @classmethod
    def of(cls, n_rows: int, n_clusters: int, balance: float) -> Bounds:
        # As it was typed: in floats, 100 × 1.1 would round up to 111.
        mean, ratio = Fraction(n_rows, n_clusters), Fraction(str(balance))
        return cls(math.floor(mean / ratio), min(math.ceil(mean * ratio), n_rows))

    def loosened(self, ratio: float) -> Bounds:
        return Bounds(math.floor(self.lower / ratio), math.ceil(self.upper * ratio))

    def wanted(self, sizes: np.ndarray, prices: np.ndarray) -> np.ndarray:
        """The nearest sizes at which these prices would be the right ones."""
        return np.select([prices > 0, prices < 0], [self.upper, self.lower], sizes.clip(*self))

    def n_outside(self, sizes: np.ndarray) -> int:
        return int(np.abs(sizes - sizes.clip(*self)).sum())
