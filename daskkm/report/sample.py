"""The bounded sample behind the report, picked up while the rows are labelled so that it costs no read."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from daskkm.protocols import Backend, Rows

MAX_ROWS = 4000
MAX_VALUES = 2**21  # wide rows are sampled more thinly
MAP_SIDE = 720  # pixels


@dataclass(frozen=True)
class MapGrid:
    """Every ``step``-th pixel along a cube's two longest dimensions, at the first index of the others."""

    dims: tuple[str, ...]
    shape: tuple[int, ...]

    @property
    def axes(self) -> tuple[int, int]:
        down, across = sorted(np.argsort(self.shape, kind="stable")[-2:].tolist())
        return down, across

    @property
    def step(self) -> int:
        return math.ceil(max(self.shape) / MAP_SIDE)

    def offsets(self, axis: int) -> np.ndarray:
        return np.arange(0, self.shape[axis], self.step, dtype=np.int64) * math.prod(self.shape[axis + 1 :])

    def positions(self, start: int, stop: int) -> np.ndarray:
        """The grid's rows from ``start`` up to ``stop``, in order."""
        lines, columns = map(self.offsets, self.axes)
        lines = lines[(lines < stop) & (lines + columns[-1] >= start)]
        positions = (lines[:, None] + columns).ravel()
        return positions[(positions >= start) & (positions < stop)]


@dataclass(frozen=True, eq=False)
class ReportSample:
    rows: np.ndarray  # prepared as the centres are; none is omitted
    labels: np.ndarray
    map_labels: np.ndarray  # flat, in the grid's order


@dataclass(frozen=True, eq=False)
class Sampler:
    """Watches each block as it is labelled, on the workers."""

    positions: np.ndarray
    grid: MapGrid | None

    @classmethod
    def for_table(cls, shape: tuple[int, int], grid: MapGrid | None) -> Sampler:
        n_rows, n_features = shape
        count = min(n_rows, MAX_ROWS, max(MAX_VALUES // n_features, 16))
        return cls(np.sort(np.random.default_rng(0).choice(n_rows, count, replace=False)), grid)

    def __call__(self, backend: Backend, rows: Rows, start: int, labels: np.ndarray) -> list[ReportSample]:
        stop = start + len(labels)
        offsets = self.positions[slice(*np.searchsorted(self.positions, [start, stop]))] - start
        offsets = offsets[labels[offsets] >= 0]
        on_map = self.grid.positions(start, stop) - start if self.grid else offsets[:0]
        if not len(offsets) and not len(on_map):
            return []
        picked = backend.gather(rows, offsets) if len(offsets) else np.empty((0, rows.values.shape[1]))
        return [ReportSample(picked, labels[offsets], labels[on_map])]


def join_samples(parts: list[ReportSample], n_features: int) -> ReportSample:
    no_labels = np.empty(0, np.int32)
    return ReportSample(
        np.concatenate([np.empty((0, n_features)), *(part.rows for part in parts)]),
        np.concatenate([no_labels, *(part.labels for part in parts)]),
        np.concatenate([no_labels, *(part.map_labels for part in parts)]),
    )
