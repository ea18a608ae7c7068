"""Per-row output: as row maps for arrays, and as a pass that writes labels while it scores them."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol, TypeAlias

import numpy as np
import pyarrow as pa

from daskkm.kernels.accumulators import BinnedSums
from daskkm.passes.base import SummingPass, host_weights, rows_of
from daskkm.passes.checks import Check, refuse_overflow
from daskkm.passes.extremes import Contenders, Extremes, extremes_bytes
from daskkm.passes.prices import Pricing
from daskkm.protocols import OMITTED, Array, Assignment, Backend, Block, Pass, Preparation, Rows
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
    return Footprint(result_per_row=20 * n)


def writing_footprint(n_clusters: int, top: int = 0) -> Footprint:
    """What ``LabelRows`` adds when it writes labels, beside the memory of the writer itself."""
    return ranking_footprint(top) + Footprint(result_per_row=48 + 8 * top, on_host=extremes_bytes(n_clusters))


@dataclass(frozen=True, eq=False)
class AgainstCenters:
    check: Check
    centers: np.ndarray
    pricing: Pricing | None = field(default=None, kw_only=True)

    def begin(self, backend: Backend, dtype: np.dtype) -> Any:
        if self.pricing:
            return self.pricing.load(backend, self.centers, dtype)
        return backend.load_centers(self.centers, dtype)

    def assign(self, backend: Backend, context: Any, block: Block) -> Assignment:
        rows = rows_of(block, self.check.preparation)
        if self.pricing:
            return self.pricing.assign(backend, rows, context, block)
        return backend.assign(rows, context, block.memo)

    def count_finite(self, backend: Backend, block: Block, distances: np.ndarray) -> int:
        """Check the block. Finite distances prove nearly every block sound without another look."""
        if np.isfinite(distances.max()) and not self.check.hides_overflow(block):
            return len(distances)
        n_finite = self.check.apply(backend, None, block).n_finite
        refuse_overflow(np.nanmax(distances, initial=0.0))
        return n_finite


@dataclass(frozen=True, eq=False)
class Labels(AgainstCenters):
    """Row map: the exact labels."""

    checked: bool = False  # a fit has been over these very rows

    def apply(self, backend: Backend, context: Any, block: Block) -> tuple[Array]:
        assignment = self.assign(backend, context, block)
        if self.checked:
            pass
        elif backend.on_device:  # cheaper than bringing a distance for each row to the host
            self.check.apply(backend, None, block)
        else:
            self.count_finite(backend, block, assignment.distances)
        return (assignment.labels,)


@dataclass(frozen=True, eq=False)
class NearestCenters(AgainstCenters):
    """Row map: the distances (not squared) and labels of the ``n`` nearest centres, nearest first."""

    n: int = 1

    def apply(self, backend: Backend, context: Any, block: Block) -> tuple[Array, Array]:
        rows = rows_of(block, self.check.preparation)
        found = self.assign(backend, context, block) if self.n == 1 else backend.rank(rows, context, self.n)
        distances = backend.download(found.distances).reshape(-1, self.n)
        self.count_finite(backend, block, distances[:, 0])
        return np.sqrt(distances), backend.download(found.labels).reshape(-1, self.n)


@dataclass(frozen=True, eq=False)
class Distances(AgainstCenters):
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
    _: KW_ONLY
    n_displaced: int = 0  # these two only for a fit with bounds: the rows that have a nearer centre
    unweighted_inertia: float = 0.0

    @property
    def lengths(self) -> np.ndarray:
        """For unit rows and centres, the length of each cluster's weighted sum along its centre."""
        return np.maximum(self.weights - self.inertias / 2, 0.0)  # x·c = 1 - |x - c|² / 2


@dataclass(frozen=True, eq=False)
class BlockLabelling:
    """The same for one block. It lists only the clusters that have rows there, so it stays small."""

    clusters: np.ndarray  # sorted labels
    sums: np.ndarray  # float64, by cluster: rows, weight, inertia, and with bounds the last two of Labelling
    inertia: float
    n_omitted: int
    n_zero_rows: int
    observed: list[Any]
    extremes: tuple[Extremes, ...]  # none, or the nearest and the farthest


class Receipts(Protocol):
    """Keeps what each block's labelling found, so that no block whose labels are written is read again."""

    def save(self, index: int, centers_digest: str, found: BlockLabelling) -> None: ...

    def load(self, index: int, centers_digest: str) -> BlockLabelling | None: ...


OpenWriter: TypeAlias = Callable[[], tuple[Writer | None, Receipts | None]]
"""Called once, just before the rows are labelled."""


@dataclass(eq=False)
class _LabelTotals:
    sums: BinnedSums  # a row for each cluster
    overall: BinnedSums  # one row: the inertia, the omitted rows and the zero rows
    observed: dict[int, list[Any]]  # by block
    extremes: list[Contenders]

    def __iadd__(self, other: _LabelTotals) -> _LabelTotals:
        self.sums += other.sums
        self.overall += other.overall
        self.observed |= other.observed
        for own, more in zip(self.extremes, other.extremes, strict=True):
            for piece in more.pieces:
                own.add(piece)
        return self


@dataclass(frozen=True, eq=False)
class LabelRows(AgainstCenters, Pass[Labelling]):
    """Check, label, write and score in one read."""

    write: Writer | None = None
    observer: Observer | None = None
    top: int = 0  # how many nearest centres ``write`` gets for each row
    receipts: Receipts | None = None

    works_on_host = True

    @cached_property
    def _digest(self) -> str:
        digest = hashlib.sha256(np.ascontiguousarray(self.centers).data)
        if self.pricing:
            digest.update(self.pricing.prices.data)
        return digest.hexdigest()

    @property
    def _is_bounded(self) -> bool:
        return self.pricing is not None and self.pricing.moved_rows is not None

    def recall(self, index: int) -> BlockLabelling | None:
        return self.receipts.load(index, self._digest) if self.receipts else None

    def apply(self, backend: Backend, context: Any, block: Block) -> BlockLabelling:
        rows = rows_of(block, self.check.preparation)
        plain, ranked = context.plain if self.pricing else context, {}
        if self.top:
            found = backend.rank(rows, plain, self.top)
            labels, distances = backend.download(found.labels), backend.download(found.distances)
            ranked = {"top_labels": labels, "top_distances": np.sqrt(distances)}
            labels, distances = labels[:, 0].copy(), distances[:, 0].copy()
        if self.pricing or not self.top:
            found = self.assign(backend, context, block)
            labels, distances = backend.download(found.labels), backend.download(found.distances)
        n_finite = self.count_finite(backend, block, distances)
        extremes: tuple[Extremes, ...] = ()
        if self.write is not None:
            columns = self.write(block.start, labels, np.sqrt(distances), **ranked)
            if columns is None:
                columns = pa.table({"id": np.arange(block.start, block.start + len(labels))})
            extremes = tuple(
                Extremes.of_block(sign, block.start, labels, distances, columns, len(self.centers))
                for sign in (1, -1)
            )
        observed = [] if self.observer is None else self.observer(backend, rows, block.start, labels)

        bins = np.subtract(labels, OMITTED, dtype=np.intp)  # bin 0 takes the omitted rows
        counts = np.bincount(bins)
        n_omitted, clusters = int(counts[0]), np.flatnonzero(counts[1:])
        weights = host_weights(backend, block)
        with np.errstate(over="ignore"):
            costs = distances if weights is None else distances * weights
            inertia = float(np.nansum(costs) if n_omitted else costs.sum())
        by_bin = [counts, counts if weights is None else np.bincount(bins, weights), np.bincount(bins, costs)]
        if self._is_bounded:
            is_displaced = distances > backend.download(backend.assign(rows, plain).distances) * (1 + 1e-12)
            by_bin += [np.bincount(bins, is_displaced), np.bincount(bins, distances)]
        sums = np.stack([each[clusters - OMITTED] for each in by_bin], axis=1)
        n_zero_rows = n_omitted - (len(labels) - n_finite)
        labelling = BlockLabelling(clusters, sums, inertia, n_omitted, n_zero_rows, observed, extremes)
        if self.receipts:
            self.receipts.save(block.index, self._digest, labelling)
        return labelling

    def add(self, backend: Backend, total: _LabelTotals | None, index: int, value: BlockLabelling) -> Any:
        shape = len(self.centers), value.sums.shape[1]
        if total is None:
            extremes = [Contenders(each, len(self.centers)) for each in value.extremes]
            total = _LabelTotals(BinnedSums.zeros(*shape), BinnedSums.zeros(1, 3), {}, extremes)
        else:
            for own, more in zip(total.extremes, value.extremes, strict=True):
                own.add(more)
        total.sums.add(value.sums, value.clusters)
        total.overall.add(np.array([value.inertia, value.n_omitted, value.n_zero_rows]))
        total.observed[index] = value.observed
        return total

    def finish(self, backend: Backend, context: Any, total: _LabelTotals) -> Labelling:
        inertia, n_omitted, n_zero_rows = total.overall.rounded()[0].tolist()
        refuse_overflow(inertia)
        sizes, weights, inertias, *bounded = total.sums.rounded().T.copy()
        observed = [each for index in sorted(total.observed) for each in total.observed[index]]
        counts = sizes.astype(np.int64), int(n_omitted), int(n_zero_rows)
        extremes = (each.merged() for each in total.extremes)
        labelling = Labelling(inertia, *counts, observed, weights, inertias, *extremes)
        if bounded:
            return replace(
                labelling, n_displaced=int(bounded[0].sum()), unweighted_inertia=float(bounded[1].sum())
            )
        return labelling


class SumRows(SummingPass[np.ndarray]):
    """Each cluster's weighted sum of rows, in float64. It checks nothing."""

    def finish(self, backend: Backend, context: Any, total: Any) -> np.ndarray:
        return backend.totals(self.rounded(backend, total)).sums


def keep_labels(backend: Backend, rows: Rows, start: int, labels: np.ndarray) -> list[np.ndarray]:
    """The observer that brings labels back from workers, for input that lies in the client's memory."""
    return [labels]
