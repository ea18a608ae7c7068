"""The bounded sample behind the report, picked up while the rows are labelled so that it costs no read."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from daskkm.inputs.opened import Dataset
from daskkm.protocols import Array, Backend, Rows
from daskkm.protocols.rows import row_bytes_of, stack_rows
from daskkm.report.maps import MapGrid, grid_of

MAX_ROWS = 4000
MAX_VALUES = 2**21  # wide rows are sampled more thinly


@dataclass(frozen=True, eq=False)
class ReportSample:
    rows: Array  # dense or sparse, prepared as the centres are; none is omitted
    labels: np.ndarray
    map_labels: np.ndarray  # flat, in the grid's order


@dataclass(frozen=True, eq=False)
class Sampler:
    """Watches each block as it is labelled, on the workers."""

    positions: np.ndarray
    grid: MapGrid | None

    @classmethod
    def for_dataset(cls, dataset: Dataset, shape: tuple[int, int]) -> Sampler:
        """``shape`` is the engine's, since a Dask array may not know its own."""
        values_per_row = max(1, row_bytes_of(dataset.values) // dataset.values.dtype.itemsize)
        return cls.for_table((shape[0], values_per_row), grid_of(dataset.cube))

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
        stack_rows([np.empty((0, n_features)), *(part.rows for part in parts)]),
        np.concatenate([no_labels, *(part.labels for part in parts)]),
        np.concatenate([no_labels, *(part.map_labels for part in parts)]),
    )
