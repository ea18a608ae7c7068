"""Per-row output: as row maps for arrays, and as a pass that writes labels while it scores them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from daskkm.passes.base import HostPass, host_weights, rows_of
from daskkm.passes.checks import Check, refuse_overflow
from daskkm.passes.extremes import Extremes, extremes_bytes
from daskkm.protocols import OMITTED, Array, Assignment, Backend, Block, Preparation, Rows, Totals
from daskkm.protocols.passes import Footprint

Writer: TypeAlias = Callable[..., pa.Table | None]
"""Takes a block's first position, its labels, and its distances (not squared).

With ``top``, it also takes the keywords ``top_labels`` and ``top_distances``. It returns the block's ids and
kept columns if it has read them, so that the pass can name each cluster's extreme rows without another read.
"""

Observer: TypeAlias = Callable[[Backend, Rows, int, np.ndarray], list[Any]]
"""Takes a block, its first position and its labels, and returns whatever it wants kept."""


def ranking_footprint(n: int) -> Footprint:
    """What the ``n`` nearest centres of each row add to labelling: labels, distances and their roots."""
    return Footprint(per_thread=lambda backend, block_rows: 20 * n * block_rows)


def writing_footprint(n_clusters: int, top: int = 0) -> Footprint:
    """What ``LabelRows`` adds when it writes labels, beside the memory of the writer itself."""
    return ranking_footprint(top) + Footprint(on_host=extremes_bytes(n_clusters))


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
class NearestCenters(_AgainstCenters):
    """Row map: the distances (not squared) and labels of the ``n`` nearest centres, nearest first."""

    n: int = 1

    def apply(self, backend: Backend, context: Any, block: Block) -> tuple[Array, Array]:
        rows = rows_of(block, self.check.preparation)
        found = backend.assign(rows, context) if self.n == 1 else backend.rank(rows, context, self.n)
        distances = backend.download(found.distances).reshape(-1, self.n)
        self._count_finite(backend, block, distances[:, 0])
        return np.sqrt(distances), backend.download(found.labels).reshape(-1, self.n)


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
    """What labelling all rows found."""

    inertia: float
    sizes: np.ndarray  # (n_clusters,) int64
    n_omitted: int
    n_zero_rows: int  # the omitted rows that are finite, but have no direction
    observed: list[Any]  # in row order
    weights: np.ndarray  # (n_clusters,) float64
    inertias: np.ndarray  # (n_clusters,) float64
    nearest: Extremes | None = None  # only if the labels were written
    farthest: Extremes | None = None

    @property
    def lengths(self) -> np.ndarray:
        """For unit rows and centres, the length of each cluster's weighted sum along its centre."""
        return np.maximum(self.weights - self.inertias / 2, 0.0)  # x·c = 1 - |x - c|² / 2


@dataclass(frozen=True, eq=False)
class LabelTotals:
    """The same for a run of blocks. It lists only the clusters that have rows there, so it stays small."""

    clusters: np.ndarray  # sorted labels
    sums: np.ndarray  # (3, len(clusters)) float64: rows, weight and inertia
    inertia: float
    n_omitted: int
    n_zero_rows: int
    observed: list[Any]
    extremes: tuple[Extremes, ...]  # none, or the nearest and the farthest

    def __add__(self, later: LabelTotals) -> LabelTotals:
        clusters, places = np.unique(np.concatenate([self.clusters, later.clusters]), return_inverse=True)
        sums = np.zeros((3, len(clusters)))
        sums[:, places[: len(self.clusters)]] = self.sums
        with np.errstate(over="ignore"):  # refused when the pass ends
            sums[:, places[len(self.clusters) :]] += later.sums
        return LabelTotals(
            clusters,
            sums,
            self.inertia + later.inertia,
            self.n_omitted + later.n_omitted,
            self.n_zero_rows + later.n_zero_rows,
            self.observed + later.observed,
            tuple(left + right for left, right in zip(self.extremes, later.extremes, strict=True)),
        )


@dataclass(frozen=True, eq=False)
class LabelRows(_AgainstCenters, HostPass):
    """Pass: check, label, write and score in one read."""

    write: Writer | None = None
    observer: Observer | None = None
    top: int = 0  # how many nearest centres ``write`` gets for each row

    def apply(self, backend: Backend, context: Any, block: Block) -> LabelTotals:
        rows = rows_of(block, self.check.preparation)
        found = (
            backend.rank(rows, context, self.top) if self.top else backend.assign(rows, context, block.memo)
        )
        labels, distances = backend.download(found.labels), backend.download(found.distances)
        ranked = {}
        if self.top:
            ranked = {"top_labels": labels, "top_distances": np.sqrt(distances)}
            labels, distances = labels[:, 0].copy(), distances[:, 0].copy()
        n_finite = self._count_finite(backend, block, distances)
        extremes: tuple[Extremes, ...] = ()
        if self.write is not None:
            columns = self.write(block.start, labels, np.sqrt(distances), **ranked)
            if columns is None:
                columns = pa.table({"id": np.arange(block.start, block.start + len(labels))})
            extremes = tuple(
                Extremes.of_block(sign, labels, distances, columns, len(self.centers)) for sign in (1, -1)
            )
        observed = [] if self.observer is None else self.observer(backend, rows, block.start, labels)

        bins = np.subtract(labels, OMITTED, dtype=np.intp)  # bin 0 takes the omitted rows
        counts = np.bincount(bins)
        n_omitted, clusters = int(counts[0]), np.flatnonzero(counts[1:])
        weights = host_weights(backend, block)
        with np.errstate(over="ignore"):
            costs = distances if weights is None else distances * weights
            inertia = float(np.nansum(costs) if n_omitted else costs.sum())
        by_bin = counts, counts if weights is None else np.bincount(bins, weights), np.bincount(bins, costs)
        sums = np.stack([each[clusters - OMITTED] for each in by_bin])
        n_zero_rows = n_omitted - (len(labels) - n_finite)
        return LabelTotals(clusters, sums, inertia, n_omitted, n_zero_rows, observed, extremes)

    def finish(self, backend: Backend, context: Any, value: LabelTotals) -> Labelling:
        refuse_overflow(value.inertia)
        sums = np.zeros((3, len(self.centers)))
        sums[:, value.clusters] = value.sums
        sizes, weights, inertias = sums
        return Labelling(
            value.inertia,
            sizes.astype(np.int64),
            value.n_omitted,
            value.n_zero_rows,
            value.observed,
            weights,
            inertias,
            *value.extremes,
        )


@dataclass(frozen=True, eq=False)
class SumRows(_AgainstCenters):
    """Pass: each cluster's weighted sum of rows, in float64. It checks nothing."""

    def apply(self, backend: Backend, context: Any, block: Block) -> Any:
        return backend.step(rows_of(block, self.check.preparation), context, block.memo)

    def merge(self, backend: Backend, left: Any, right: Any) -> Any:
        with np.errstate(over="ignore", invalid="ignore"):  # the caller refuses such sums
            return backend.merge(left, right)

    def export(self, backend: Backend, value: Any) -> Totals:
        return value if isinstance(value, Totals) else backend.totals(value)

    def finish(self, backend: Backend, context: Any, value: Any) -> np.ndarray:
        return backend.totals(value).sums


def keep_labels(backend: Backend, rows: Rows, start: int, labels: np.ndarray) -> list[np.ndarray]:
    """The observer that brings labels back from workers, for input that lies in the client's memory."""
    return [labels]
