"""Passes that pick rows. Each keeps the rows with the smallest keys, which merges in any grouping."""

from __future__ import annotations

import hashlib
import threading
from dataclasses import dataclass, fields, replace
from functools import cache
from typing import Any, cast

import numpy as np

from daskkm.kernels.cuda import is_device_array
from daskkm.passes.base import host_weights, rows_of
from daskkm.protocols import Array, Backend, Block, DeviceBackend, Pass, Preparation, Rows, center_dtype
from daskkm.protocols.backend import is_on_device
from daskkm.protocols.rows import is_sparse, stack_rows

NEAREST = "nearest"
"""The memo entry that holds each row's squared distance to the nearest centre seeded so far."""


def sample_peak_bytes(n_rows: int, row_bytes: int) -> int:
    """A sample while it is merged: two pieces and their result, each with four numbers a row."""
    return 3 * n_rows * (row_bytes + 32)


@dataclass(frozen=True, eq=False)
class Sample:
    """Picked rows, in order of (key, position) while a pass runs."""

    keys: np.ndarray
    positions: np.ndarray
    rows: Array  # prepared. They alone may lie on a device, until the pass exports or returns them
    weights: np.ndarray
    distances: np.ndarray  # squared

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: np.ndarray | slice) -> Sample:
        return type(self)(*(getattr(self, column.name)[index] for column in fields(self)))


@dataclass(frozen=True, eq=False)
class LabelledSample(Sample):
    labels: np.ndarray


def row_content(rows: Array) -> bytes:
    """Equal for equal picked rows, dense or sparse."""
    parts = (rows.data, rows.indices.astype(np.int64), np.diff(rows.indptr)) if is_sparse(rows) else (rows,)
    return b"".join(part.tobytes() for part in parts)


def _rows_in_order(backend: Backend | None, pieces: list[Array], order: np.ndarray) -> Array:
    """``stack_rows(pieces)[order]``, with no second copy of dense rows on the host."""
    if any(map(is_device_array, pieces)):
        return cast(DeviceBackend, backend).stack(pieces, order)
    if any(map(is_sparse, pieces)):
        return stack_rows(pieces)[order]
    place = np.full(sum(map(len, pieces)), -1)
    place[order] = np.arange(len(order))
    rows = np.empty((len(order), pieces[0].shape[1]), pieces[0].dtype)
    for piece, places in zip(pieces, np.split(place, np.cumsum([len(p) for p in pieces])), strict=False):
        kept = places >= 0
        rows[places[kept]] = piece if kept.all() else piece[kept]
    return rows


def smallest(backend: Backend | None, pieces: list[Sample], count: int) -> Sample:
    """The rows with the smallest (key, position), in that order. Rows on a device need their back end."""
    if len(pieces) == 1:  # as for data on a device, which is one block
        return pieces[0][:count]
    keys = np.concatenate([piece.keys for piece in pieces])
    positions = np.concatenate([piece.positions for piece in pieces])
    order = np.lexsort((positions, keys))[:count]
    rows = _rows_in_order(backend, [piece.rows for piece in pieces], order)
    others = (
        np.concatenate([getattr(piece, column.name) for piece in pieces])[order]
        for column in fields(pieces[0])[3:]
    )
    return type(pieces[0])(keys[order], positions[order], rows, *others)


def largest_positive(values: np.ndarray, count: int) -> np.ndarray:
    """The offsets of up to ``count`` values above zero, from the largest down; the first wins a tie."""
    # Each run's maximum is one of the values, so ``count`` of them give a threshold after one quick scan.
    maxima = np.fmax.reduceat(values, np.arange(0, len(values), max(1, len(values) // (8 * count))))
    highest = np.sort(maxima[maxima > 0])[-count:]
    offsets = np.flatnonzero(values >= highest[0] if len(highest) == count else values > 0)
    return offsets[np.argsort(-values[offsets], kind="stable")[:count]]


def gather(backend: Backend, rows: Rows, offsets: np.ndarray) -> np.ndarray:
    if len(offsets) == 0 and not is_sparse(rows.values):
        return np.empty((0, rows.values.shape[1]), center_dtype(rows.values.dtype))
    return backend.gather(rows, offsets)


def pick(backend: Backend, rows: Rows, offsets: np.ndarray) -> Array:
    """As ``gather``, but the rows stay where the back end computes."""
    return backend.pick(rows, offsets) if is_on_device(backend) else gather(backend, rows, offsets)


def on_host(backend: Backend, picked: Array, offsets: np.ndarray | None = None) -> Array:
    """Picked rows from either side, or some of them."""
    if not is_device_array(picked):
        return picked if offsets is None else picked[offsets]
    return backend.download(picked) if offsets is None else gather(backend, Rows(picked), offsets)


@dataclass(frozen=True, eq=False)
class Pick(Pass[Any]):
    """The merging of a pass whose value is a list of samples, and whose result their ``count`` best rows."""

    preparation: Preparation
    count: int

    def add(
        self, backend: Backend, total: list[Sample] | None, index: int, value: list[Sample]
    ) -> list[Sample]:
        return value if total is None else self.merge(total, value, backend)

    def merge(self, total: list[Sample], other: list[Sample], backend: Backend | None = None) -> list[Sample]:
        total += other
        # Joining copies rows, so it waits until there are many to drop or many small pieces.
        due = len(total) > 256 or sum(map(len, total)) > 1.5 * self.count
        return [smallest(backend, total, self.count)] if due else total

    def export(self, backend: Backend, total: list[Sample]) -> list[Sample]:
        total[:] = [Pick.finish(self, backend, None, total)]
        return total

    def finish(self, backend: Backend, context: Any, total: list[Sample]) -> Any:
        best = smallest(backend, total, self.count)
        return replace(best, rows=on_host(backend, best.rows))


class _Ceiling:
    """The largest key that can still be picked, given the keys that this task has seen.

    It only saves gathering rows that a merge would drop, so the order of the blocks does not matter.
    """

    def __init__(self, count: int, value: float) -> None:
        self.value = value
        self._count = count
        self._keys: list[np.ndarray] = []
        self._keys_to_go = count  # until it is worth looking for a new value
        self._blocks: set[int] = set()
        self._lock = threading.Lock()

    def lower(self, block_index: int, keys: np.ndarray) -> None:
        with self._lock:
            if block_index in self._blocks:  # a retry: its keys must not count twice
                return
            self._blocks.add(block_index)
            self._keys.append(keys)
            self._keys_to_go -= len(keys)
            if self._keys_to_go <= 0:
                best = np.partition(np.concatenate(self._keys), self._count - 1)[: self._count]
                self._keys, self._keys_to_go, self.value = [best], self._count // 8 + 1, float(best[-1])


class _NearestDistances:
    """Brings a block's distances to the nearest centre up to date, from its memo if that is sound."""

    def __init__(self, backend: Backend, centers: np.ndarray, dtype: np.dtype) -> None:
        self._backend = backend
        self._n_centers = len(centers)
        self._stamp = cache(lambda count: hashlib.sha256(row_content(centers[:count])).digest())
        self._centers_from = cache(lambda count: backend.load_centers(centers[count:], dtype))

    def of(self, block: Block, rows: Rows) -> Array:
        covered, stamp, distances = block.memo.get(NEAREST) or (0, None, None)
        if covered > self._n_centers or stamp != self._stamp(covered):
            covered, distances = 0, None
        if covered < self._n_centers:
            # A minimum of exact distances: the same bits whether it is built at once or in steps.
            distances = self._backend.nearest(rows, self._centers_from(covered), distances)
            entry = (self._n_centers, self._stamp(self._n_centers), distances)
            block.memo.keep(NEAREST, entry, 8 * rows.values.shape[0])
        return distances


@dataclass(frozen=True, eq=False)
class DrawRows(Pick):
    """Draw rows without replacement, by weight × squared distance to ``centers``, or by weight alone."""

    seed: int
    centers: np.ndarray | None = None
    ceiling: float = np.inf  # rows with larger keys are known not to be wanted

    def begin(self, backend: Backend, dtype: np.dtype) -> tuple[_Ceiling, _NearestDistances | None]:
        nearest = None if self.centers is None else _NearestDistances(backend, self.centers, dtype)
        return _Ceiling(self.count, self.ceiling), nearest

    def apply(self, backend: Backend, context: Any, block: Block) -> list[Sample]:
        ceiling, nearest = context
        rows = rows_of(block, self.preparation)
        distances = None if nearest is None else nearest.of(block, rows)
        draw = backend.draw(rows, distances, self.seed, block.start, self.count, ceiling.value)
        ceiling.lower(block.index, draw.keys)
        picked = pick(backend, rows, draw.offsets)
        return [Sample(draw.keys, block.start + draw.offsets, picked, draw.weights, draw.distances)]


@dataclass(frozen=True, eq=False)
class FarthestRows(Pick):
    """The rows with weight that lie farthest from their centres, and their labels."""

    centers: Any  # an array, or one that the workers hold

    def begin(self, backend: Backend, dtype: np.dtype) -> Any:
        return backend.load_centers(np.asarray(self.centers), dtype)

    def apply(self, backend: Backend, context: Any, block: Block) -> list[Sample]:
        rows = rows_of(block, self.preparation)
        assignment = backend.assign(rows, context, block.memo)
        distances = backend.download(assignment.distances)
        weights = host_weights(backend, block)
        offsets = largest_positive(
            distances if weights is None else np.where(weights > 0, distances, 0), self.count
        )
        weights = np.ones(len(offsets)) if weights is None else weights[offsets]
        picked, distances = gather(backend, rows, offsets), distances[offsets]
        labels = backend.download(assignment.labels)[offsets]
        return [LabelledSample(-distances, block.start + offsets, picked, weights, distances, labels)]
