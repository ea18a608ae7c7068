"""Sums whose bits depend on neither the order nor the grouping of their terms.

As in Demmel and Nguyen's reproducible sums, float64's exponents are cut into fixed bins. A sum keeps one
integer, a limb, for each of the few highest bins that any of its terms has reached, and adds to it the term's
bits in that bin. Each sum has its own top bin, so an outlier or a large feature costs no other sum precision.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import DTypeLike

from daskkm.kernels.limbs import LIMB_BITS, NOT_FINITE
from daskkm.protocols import Totals, center_dtype

MAX_TERMS = 2 ** (63 - LIMB_BITS)
FLOAT64_LIMBS = 3
_UNIT_ROOTS = np.where(np.arange(64) == NOT_FINITE, np.nan, 2.0 ** (20.0 * np.arange(64) - 530))


def limbs_for(stored: DTypeLike) -> int:
    """Two keep at least 40 bits below the largest term, and three at least 80."""
    return 2 if center_dtype(stored) == np.float32 else FLOAT64_LIMBS


def accumulator_bytes(n_clusters: int, n_features: int, stored: DTypeLike) -> int:
    return n_clusters * (n_features * (8 * limbs_for(stored) + 1) + 8 * FLOAT64_LIMBS + 9)


def _bits(values: np.ndarray) -> np.ndarray:
    return np.require(values, np.float64, ["C", "A", "W"]).reshape(-1).view(np.int64)


@dataclass(frozen=True, eq=False)
class BinnedSums:
    """A table of sums."""

    limbs: np.ndarray  # (n_rows, n_columns, n_limbs) int64, from the highest bin down
    tops: np.ndarray  # (n_rows, n_columns) int8

    @classmethod
    def zeros(cls, n_rows: int, n_columns: int, n_limbs: int = FLOAT64_LIMBS) -> Self:
        return cls(np.zeros((n_rows, n_columns, n_limbs), np.int64), np.zeros((n_rows, n_columns), np.int8))

    @classmethod
    def of(cls, values: np.ndarray) -> Self:
        """With one term each."""
        sums = cls.zeros(*values.shape)
        sums.add(values)
        return sums

    def _flat(self) -> tuple[np.ndarray, np.ndarray]:
        return np.require(self.limbs, requirements=["A", "W"]).reshape(-1), self.tops.reshape(-1)

    @property
    def _places(self) -> tuple[int, ...]:
        return tuple(range(self.limbs.shape[2]))

    def add(self, values: np.ndarray, rows: np.ndarray | None = None) -> None:
        """Add a term to every sum, or to those of the given rows."""
        from daskkm.kernels.cpu.bins import add_runs

        n_rows, n_columns = self.tops.shape
        if values.size != (n_rows if rows is None else len(rows)) * n_columns:  # the loop checks nothing
            raise ValueError(f"{values.shape} values met {self.tops.shape} sums")
        runs = (
            (np.zeros(1, np.int64), values.size) if rows is None else (rows * np.int64(n_columns), n_columns)
        )
        add_runs(_bits(values), *runs, *self._flat(), self._places)

    def add_scattered(self, values: np.ndarray, positions: np.ndarray) -> None:
        """``positions`` count along the table's rows."""
        from daskkm.kernels.cpu.bins import add_scattered

        add_scattered(_bits(values), positions, *self._flat(), self._places)

    def __iadd__(self, other: BinnedSums) -> Self:
        from daskkm.kernels.cpu.bins import add_limbs

        if other.limbs.shape != self.limbs.shape:
            raise ValueError(f"{other.limbs.shape} limbs met {self.limbs.shape}")
        add_limbs(*other._flat(), *self._flat(), self._places)
        return self

    def __getitem__(self, rows: slice) -> BinnedSums:
        return BinnedSums(self.limbs[rows], self.tops[rows])

    def rounded(self) -> np.ndarray:
        from daskkm.kernels.cpu.bins import round_limbs

        out = np.empty(self.tops.shape)
        round_limbs(*self._flat(), _UNIT_ROOTS, out.reshape(-1), self._places)
        return out


@dataclass(eq=False)
class Accumulator:
    """The ``Totals`` of any set of blocks, for all clusters or a range of them."""

    sums: BinnedSums
    weights: BinnedSums
    counts: np.ndarray
    inertia: BinnedSums
    n_rechecked: int = 0
    peaks: dict[int, float] = field(default_factory=dict)  # by block
    first_cluster: int = 0

    @classmethod
    def zeros(cls, n_clusters: int, n_features: int, n_limbs: int) -> Self:
        sums, weights = BinnedSums.zeros(n_clusters, n_features, n_limbs), BinnedSums.zeros(n_clusters, 1)
        return cls(sums, weights, np.zeros(n_clusters, np.int64), BinnedSums.zeros(1, 1))

    def add(self, block: int, totals: Totals) -> None:
        """Totals without features leave the sums to the caller."""
        if totals.sums.size:
            self.sums.add(totals.sums, totals.clusters)
        self.weights.add(totals.weights, totals.clusters)
        self.counts[slice(None) if totals.clusters is None else totals.clusters] += totals.counts
        self.inertia.add(np.array([totals.inertia]))
        self.n_rechecked += totals.n_rechecked
        self.peaks[block] = float(totals.peaks[0])

    def __iadd__(self, other: Accumulator) -> Self:
        self.sums += other.sums
        self.weights += other.weights
        self.counts += other.counts
        self.inertia += other.inertia
        self.n_rechecked += other.n_rechecked
        self.peaks |= other.peaks
        return self

    def part(self, number: int, count: int) -> Accumulator:
        """A view of one of ``count`` ranges of clusters. The first has all that belongs to no cluster."""
        clusters = slice(*(len(self.counts) * each // count for each in (number, number + 1)))
        own = self.sums[clusters], self.weights[clusters], self.counts[clusters]
        if number:
            return Accumulator(*own, BinnedSums.zeros(1, 1), first_cluster=clusters.start)
        return Accumulator(*own, self.inertia, self.n_rechecked, self.peaks)

    def rounded(self) -> Totals:
        peaks = np.array([peak for _, peak in sorted(self.peaks.items())])
        weights, inertia = self.weights.rounded()[:, 0], self.inertia.rounded().item()
        return Totals(self.sums.rounded(), weights, self.counts, inertia, self.n_rechecked, peaks)
