"""One step of the hierarchical start: label a batch, and let each cluster's moving averages follow its rows.

A worker's total is its labelled rows, which are fewer than sums over all clusters would be. The root of a
range of clusters adds its rows in the order of the data, so the result does not depend on the workers.
"""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from daskkm.engine.held import Resident, hold, placed, stacked
from daskkm.passes.batches import Batches
from daskkm.passes.prepared import PreparedData
from daskkm.passes.sampling import on_host, pick
from daskkm.protocols import OMITTED, Array, Backend, Block, DeviceBackend, Pass, Router, Rows
from daskkm.protocols.backend import is_on_device
from daskkm.protocols.rows import is_sparse, stack_rows

SPLIT_SHARE = 2 / np.pi  # of the variance along an axis, that halving a normal cluster across it saves
LIGHT_SHARE = 0.1  # of the mean mass


class Averages(NamedTuple):
    """For each cluster. Sums are over its rows in one batch, weighted, and averaged over the steps."""

    centers: Any  # this and the next are arrays, or stay on the workers or the device
    axes: Any  # its long axis, as a unit vector; zero until it is known
    masses: np.ndarray
    spreads: np.ndarray  # of the squared offset along the axis
    pulls: np.ndarray  # the length of the power step's vector
    costs: np.ndarray  # by how much the inertia would rise without its centre
    heirs: np.ndarray  # a centre that would take some of its rows, or OMITTED
    groups: np.ndarray

    @property
    def is_light(self) -> np.ndarray:
        return self.masses < LIGHT_SHARE * self.masses.mean()


class _Labelled(NamedTuple):
    rows: Array
    places: np.ndarray  # in the order of the data
    weights: np.ndarray
    labels: np.ndarray
    seconds: np.ndarray
    gaps: np.ndarray  # to the second centre's squared distance

    @property
    def lacks_labels(self) -> bool:
        return len(self.labels) < len(self.weights)

    def where(self, mask: np.ndarray, device: Backend | None = None) -> _Labelled:
        if mask.all():
            return self
        rows = pick(device, Rows(self.rows), np.flatnonzero(mask)) if device else self.rows[mask]
        return _Labelled(rows, *(column[mask] for column in self[1:]))


def _with_labels(backend: Backend, router: Router, piece: _Labelled) -> _Labelled:
    """Without the rows that are omitted."""
    labels, squares = router.nearest_two(piece.rows) if len(piece.weights) else np.empty((2, 0, 2), np.int32)
    with np.errstate(invalid="ignore"):
        gaps = np.subtract(squares[:, 1], squares[:, 0], dtype=np.float64)
    found = piece._replace(labels=labels[:, 0], seconds=labels[:, 1], gaps=gaps)
    return found.where(found.labels != OMITTED, backend if backend.on_device else None)


def _joined(backend: Backend, pieces: list[_Labelled], map_: Callable = map) -> _Labelled:
    """``map_`` may copy the rows on several threads."""
    rows, *others = zip(*pieces, strict=True)
    if is_on_device(backend):
        return _Labelled(backend.stack(rows), *map(np.concatenate, others))
    if len(pieces) == 1:
        return pieces[0]
    if is_sparse(rows[0]):
        return _Labelled(stack_rows(rows), *map(np.concatenate, others))
    edges = np.cumsum([len(each) for each in rows])
    joined = np.empty((edges[-1], rows[0].shape[1]), rows[0].dtype)
    list(map_(np.copyto, np.split(joined, edges[:-1]), rows))
    return _Labelled(joined, *map(np.concatenate, others))


def _by_label(labels: np.ndarray, places: np.ndarray) -> np.ndarray:
    """The order by label and then place. Places come in sorted runs, and keys sort faster than indices."""
    by_place = np.argsort(places, kind="stable")
    return by_place[np.sort(labels[by_place].astype(np.int64) << 32 | np.arange(len(places))) & 0xFFFFFFFF]


class _Total(NamedTuple):
    pieces: list[_Labelled]
    clusters: slice
    router: Any = None  # for the pieces that lack labels


@dataclass(frozen=True, eq=False)
class Step(Pass[tuple[Averages, Any]]):
    """Its result is the new averages, and the far halves of the centres that it has split."""

    batches: Batches
    number: int  # of the batch
    batch_bytes: int
    averages: Averages
    rate: float
    discounts: np.ndarray
    split: np.ndarray  # sorted clusters
    regroups: bool
    is_kept: bool  # by an earlier step, where blocks do not stay

    reads_all_rows = False

    @property
    def may_need_rows(self) -> bool:
        return not self.is_kept

    def needs_rows(self, index: int) -> bool:
        return not self.batches.is_kept(index, self.number)

    def begin(self, backend: Backend, dtype: np.dtype) -> Router:
        return backend.load_routes(
            placed(backend, self.averages.centers), self.averages.groups, self.discounts
        )

    def apply(self, backend: Backend, context: Router, block: Block) -> _Total:
        rows, weights = self.batches.rows(backend, block, self.number)
        none = np.empty(0, np.int32)
        piece = _Labelled(rows, block.start + np.arange(len(weights)), weights, none, none, np.empty(0))
        # A block's part would not fill a device, so there all parts are labelled at once, at the end.
        pieces = [piece if backend.on_device else _with_labels(backend, context, piece)]
        return _Total(pieces, slice(0, len(self.averages.masses)), context)

    def _label_rest(self, backend: Backend, total: _Total) -> None:
        if rest := [piece for piece in total.pieces if piece.lacks_labels]:
            labelled = _with_labels(backend, total.router, _joined(backend, rest))
            total.pieces[:] = [labelled, *(piece for piece in total.pieces if not piece.lacks_labels)]

    def merge(self, total: _Total, other: _Total) -> _Total:
        total.pieces.extend(other.pieces)
        return total

    def export(self, backend: Backend, total: _Total) -> _Total:
        self._label_rest(backend, total)
        whole = _joined(backend, total.pieces)
        total.pieces[:] = [whole._replace(rows=on_host(backend, whole.rows))]
        return total._replace(router=None)

    def divisible(self, dtype: np.dtype) -> tuple[int, int]:
        return len(self.averages.masses), self.batch_bytes

    def part(self, total: _Total, number: int, count: int) -> _Total:
        start, stop = (total.clusters.stop * each // count for each in (number, number + 1))
        (whole,) = total.pieces
        return _Total([whole.where((whole.labels >= start) & (whole.labels < stop))], slice(start, stop))

    def finish(self, backend: Backend, context: Router, total: _Total) -> tuple[Averages, Any]:
        self._label_rest(backend, total)
        with ThreadPoolExecutor(backend.threads) as pool:
            new = self._followed(
                backend, context, total.clusters, _joined(backend, total.pieces, pool.map), pool.map
            )
        split = (
            self.split[slice(*np.searchsorted(self.split, [total.clusters.start, total.clusters.stop]))]
            - total.clusters.start
        )
        with np.errstate(invalid="ignore"):
            lengths = np.nan_to_num(np.sqrt(SPLIT_SHARE * new.spreads[split] / new.masses[split]))
        centers, axes, middles = new.centers, new.axes, on_host(backend, new.centers, split)
        offsets = (lengths[:, None] * on_host(backend, axes, split)).astype(centers.dtype)
        if is_on_device(backend):
            centers = placed(backend, Resident(backend, centers, (split, middles - offsets)))
            centers, axes = Resident(backend, centers), Resident(backend, axes)
        else:
            centers[split] -= offsets
        return new._replace(centers=hold(centers), axes=hold(axes)), hold(middles + offsets)

    def _follow_on_device(self, backend: DeviceBackend, own: slice, new: Averages, *batch: Any) -> Averages:
        """No group is needed there."""
        centers, axes = self.averages[:2]
        if len(new.masses) < len(centers):
            centers, axes = np.asarray(centers)[own], axes[own]
        old = placed(backend, centers), placed(backend, axes), np.stack(new[2:5])
        (rows, order, weights, edges), unit_norm = batch, self.batches.preparation.unit_norm
        centers, axes, (masses, spreads, pulls) = backend.follow(
            rows, order, weights, edges, old, self.rate, unit_norm
        )
        return new._replace(centers=centers, axes=axes, masses=masses, spreads=spreads, pulls=pulls)

    def _followed(
        self, backend: Backend, router: Router, own: slice, batch: _Labelled, map_: Callable
    ) -> Averages:
        from daskkm.kernels.cpu.averages import follow

        new, n_clusters = (
            Averages(None, None, *(each[own].copy() for each in self.averages[2:])),
            own.stop - own.start,
        )
        labels = batch.labels - own.start
        order = _by_label(labels, batch.places)
        edges = np.append(0, np.cumsum(np.bincount(labels, minlength=n_clusters)))

        def follow_slab(slab: slice) -> None:
            own_edges, unit_norm = edges[slab.start : slab.stop + 1], self.batches.preparation.unit_norm
            old, outputs = (centers[slab], axes[slab]), tuple(each[slab] for each in new[:5])
            follow(batch.rows, order, batch.weights, own_edges, old, outputs, self.rate, unit_norm)
            if self.regroups:
                new.groups[slab] = router.groups_of(new.centers[slab])

        if is_on_device(backend):
            new = self._follow_on_device(backend, own, new, batch.rows, order, batch.weights, edges)
        else:
            centers, axes = np.asarray(self.averages.centers)[own], self.averages.axes[own]
            new = new._replace(centers=np.empty_like(centers), axes=np.empty_like(axes))
            cuts = np.unique(np.linspace(0, n_clusters, backend.threads + 1).astype(np.int64)).tolist()
            list(map_(follow_slab, [slice(*pair) for pair in pairwise(cuts)]))

        with np.errstate(over="ignore", invalid="ignore"):  # a row that met one centre alone would cost much
            losses = np.minimum(batch.weights * np.maximum(batch.gaps, 0), 1e290)[order]
        has_rows, rates = np.flatnonzero(np.diff(edges)), np.full(n_clusters, self.rate)
        # A centre that has one far row meets it once in a round of the batches, so its cost spans a round.
        rates[self.averages.is_light[own]] = min(self.rate, 1 / self.batches.count)
        new.costs[:] = (1 - rates) * new.costs + rates * np.bincount(labels[order], losses, n_clusters)
        new.heirs[has_rows] = batch.seconds[order[edges[has_rows]]]
        return new

    def join(self, results: list[tuple[Averages, Any]]) -> tuple[Averages, Any]:
        if len(results) == 1:
            return results[0]
        parts, far_halves = zip(*results, strict=True)
        centers, axes, *others = zip(*parts, strict=True)
        return Averages(stacked(centers), stacked(axes), *map(np.concatenate, others)), stacked(far_halves)


class Steering:
    """Through this a fit with bounds on the sizes takes part in the steps. A free fit does nothing."""

    pace = 1.0  # a factor on the steps' rates

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}  # its state, which checkpoints keep

    def rents(self, averages: Averages) -> np.ndarray | float:
        """What each centre is worth beside the inertia that it saves."""
        return 0.0

    def take(self, data: PreparedData, step: Step, moved: np.ndarray) -> tuple[Averages, Any]:
        return data.reduce(step)
