"""Labels by the least distance² + price. A price is one more feature: its root on a centre, and 0 on rows."""

from __future__ import annotations

import uuid
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from daskkm.protocols import Array, Assignment, Backend, Block, Rows, center_dtype
from daskkm.protocols.passes import Footprint

_MEMO_KEY = "priced labels"


def priced_width(n_features: int) -> int:
    """Kernels read long rows eight values at a time."""
    return n_features + 1 if n_features < 32 else (n_features + 8) // 8 * 8


def priced_centers(centers: np.ndarray, prices: np.ndarray) -> np.ndarray:
    """``prices`` are at least 0."""
    n_clusters, n_features = centers.shape
    priced = np.zeros((n_clusters, priced_width(n_features)), centers.dtype)
    priced[:, :n_features], priced[:, n_features] = centers, np.sqrt(prices)
    return priced


def priced_rows(backend: Backend, rows: Rows) -> Rows:
    return backend.widen(rows, priced_width(rows.values.shape[1]))


def pricing_footprint(n_clusters: int, n_features: int, dtype: np.dtype, row_bytes: int) -> Footprint:
    """A second set of centres, and the widened copy of a block, which each thread holds while it labels."""
    wide, width = center_dtype(dtype), priced_width(n_features)
    row_bytes = row_bytes * width * wide.itemsize // (n_features * dtype.itemsize)
    return Footprint(
        lambda backend, _: (
            n_clusters * width * wide.itemsize + backend.centers_bytes(width, n_clusters, wide)
        ),
        host_per_thread=lambda backend, rows: rows * (64 + row_bytes * (not backend.on_device)),
        device_per_thread=lambda _, rows: rows * (64 + row_bytes),
        per_row=12,
    )


class BothCenters(NamedTuple):
    plain: Any
    priced: Any


@dataclass(frozen=True, eq=False)
class Pricing:
    """The prices, and the fitted rows that the bounds keep from the label that prices give them.

    A move names its row by position and by least distance² + price, so it passes other data by.
    """

    prices: np.ndarray
    moved_rows: np.ndarray | None = None  # sorted
    moved_labels: np.ndarray | None = None
    moved_costs: np.ndarray | None = None
    name: str = field(default_factory=lambda: uuid.uuid4().hex)  # of the labels that workers remember

    def load(self, backend: Backend, centers: np.ndarray, dtype: np.dtype) -> BothCenters:
        plain = backend.load_centers(centers, dtype)
        return BothCenters(
            plain, backend.load_centers(priced_centers(centers, self.prices), center_dtype(dtype))
        )

    def remember(self, block: Block, labels: np.ndarray, costs: np.ndarray) -> None:
        block.memo.keep(_MEMO_KEY, (self.name, labels, costs), labels.nbytes + costs.nbytes)

    def recall(self, block: Block) -> Assignment | None:
        name, *found = block.memo.get(_MEMO_KEY) or [""]
        return Assignment(*found) if name == self.name else None

    def labels(self, backend: Backend, rows: Rows, centers: BothCenters, block: Block) -> Array:
        found = self.recall(block) or backend.assign(priced_rows(backend, rows), centers.priced)
        labels, costs = found.labels, found.distances
        if self.moved_rows is not None and self.moved_labels is not None and self.moved_costs is not None:
            own = slice(*np.searchsorted(self.moved_rows, [block.start, block.start + len(labels)]))
            if len(offsets := self.moved_rows[own] - block.start):
                labels = backend.download(labels).copy()
                is_same = np.isclose(backend.download(costs)[offsets], self.moved_costs[own], 1e-9, 0)
                labels[offsets[is_same]] = self.moved_labels[own][is_same]
        return backend.upload(labels)

    def assign(self, backend: Backend, rows: Rows, centers: BothCenters, block: Block) -> Assignment:
        """The distances are plain ones."""
        labels = self.labels(backend, rows, centers, block)
        return Assignment(labels, backend.measure(rows, centers.plain, labels))
