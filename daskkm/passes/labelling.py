"""Per-row output: as row maps for arrays, and as a pass that writes labels while it scores them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from daskkm.passes.base import HostPass, host_weights, rows_of
from daskkm.passes.checks import Check, refuse_overflow
from daskkm.protocols import OMITTED, Array, Assignment, Backend, Block, Preparation, Rows

Writer: TypeAlias = Callable[[int, np.ndarray, np.ndarray], object]
"""Takes a block's first position, its labels, and its distances (not squared)."""

Observer: TypeAlias = Callable[[Backend, Rows, int, np.ndarray], list[Any]]
"""Takes a block, its first position and its labels, and returns whatever it wants kept."""


@dataclass(frozen=True, eq=False)
class _AgainstCenters:
    check: Check
    centers: np.ndarray

    def begin(self, backend: Backend, dtype: np.dtype) -> Any:
        return backend.load_centers(self.centers, dtype)

    def _count_finite(self, backend: Backend, block: Block, distances: np.ndarray) -> int:
        """Check the block. Finite distances prove nearly every block sound without another look."""
        if np.isfinite(distances.max()) and not self.check.hides_overflow(block):
            return len(distances)
        n_finite = self.check.apply(backend, None, block).n_finite
        refuse_overflow(np.nanmax(distances, initial=0.0))
        return n_finite


@dataclass(frozen=True, eq=False)
class Labels(_AgainstCenters):
    """Row map: the exact labels."""

    checked: bool = False  # a fit has been over these very rows

    def apply(self, backend: Backend, context: Any, block: Block) -> tuple[Array]:
        assignment: Assignment = backend.assign(rows_of(block, self.check.preparation), context)
        if self.checked:
            pass
        elif backend.on_device:  # cheaper than bringing a distance for each row to the host
            self.check.apply(backend, None, block)
        else:
            self._count_finite(backend, block, assignment.distances)
        return (assignment.labels,)


@dataclass(frozen=True, eq=False)
class Distances(_AgainstCenters):
    """Row map: the distance to every centre."""

    def apply(self, backend: Backend, context: Any, block: Block) -> tuple[Array]:
        self.check.apply(backend, None, block)
        return (backend.pairwise(rows_of(block, self.check.preparation), context),)


@dataclass(frozen=True, eq=False)
class PreparedRows:
    """Row map: the rows as they are clustered."""

    preparation: Preparation

    def begin(self, backend: Backend, dtype: np.dtype) -> None:
        return None

    def apply(self, backend: Backend, context: None, block: Block) -> tuple[Array]:
        offsets = np.arange(block.values.shape[0], dtype=np.int64)
        return (backend.upload(backend.gather(rows_of(block, self.preparation), offsets)),)


@dataclass(frozen=True, eq=False)
class Labelling:
    """What labelling a run of rows found."""

    inertia: float
    sizes: np.ndarray  # (n_clusters,) int64
    n_omitted: int
    n_zero_rows: int  # the omitted rows that are finite, but have no direction
    observed: list[Any]  # in row order

    def __add__(self, other: Labelling) -> Labelling:
        return Labelling(
            self.inertia + other.inertia,
            self.sizes + other.sizes,
            self.n_omitted + other.n_omitted,
            self.n_zero_rows + other.n_zero_rows,
            self.observed + other.observed,
        )


@dataclass(frozen=True, eq=False)
class LabelRows(_AgainstCenters, HostPass):
    """Pass: check, label, write and score in one read."""

    write: Writer | None = None
    observer: Observer | None = None

    def apply(self, backend: Backend, context: Any, block: Block) -> Labelling:
        rows = rows_of(block, self.check.preparation)
        assignment = backend.assign(rows, context, block.memo)
        labels, distances = backend.download(assignment.labels), backend.download(assignment.distances)
        n_finite = self._count_finite(backend, block, distances)
        if self.write is not None:
            self.write(block.start, labels, np.sqrt(distances))
        observed = [] if self.observer is None else self.observer(backend, rows, block.start, labels)

        counts = np.bincount(labels - OMITTED, minlength=len(self.centers) + 1)
        n_omitted = int(counts[0])
        weights = host_weights(backend, block)
        with np.errstate(over="ignore"):
            costs = distances if weights is None else distances * weights
            inertia = float(np.nansum(costs) if n_omitted else costs.sum())
        return Labelling(inertia, counts[1:], n_omitted, n_omitted - (len(labels) - n_finite), observed)

    def finish(self, backend: Backend, context: Any, value: Labelling) -> Labelling:
        refuse_overflow(value.inertia)
        return value


def keep_labels(backend: Backend, rows: Rows, start: int, labels: np.ndarray) -> list[np.ndarray]:
    """The observer that brings labels back from workers, for input that lies in the client's memory."""
    return [labels]


def fill_labels(
    output: np.ndarray, backend: Backend, rows: Rows, start: int, labels: np.ndarray
) -> list[Any]:
    """With ``output`` bound, its twin for a pass in this process, which needs no second copy."""
    output[start : start + len(labels)] = labels
    return []
