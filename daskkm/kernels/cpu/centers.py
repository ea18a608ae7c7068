"""Centres laid out for the kernels, and the choice of kernel from their shape."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from daskkm.kernels.cpu.cells import Cells, build_cells
from daskkm.kernels.cpu.compiler import round_up
from daskkm.kernels.cpu.exact import STRIP, as_strips, widened
from daskkm.kernels.cpu.neighbours import ROWS_PER_CENTER, Lists, list_length
from daskkm.kernels.cpu.quantized import build_grid
from daskkm.kernels.cpu.scan import (
    GROUP,
    TALLEST_PANEL,
    difference_targets,
    expansion_targets,
    register_lanes,
)
from daskkm.kernels.cpu.sweep import TileLayout
from daskkm.protocols import center_dtype

MOST_FLOAT32_FEATURES = 2**16  # the margins assume that features × roundoff is small
FEWEST_EXPANDED_FEATURES = 4  # below this, ranking costs more than the subtractions that are saved
MOST_TILE_ROWS = 4096


def working_dtype(centers: np.ndarray, stored: np.dtype) -> np.dtype:
    """float32 where it holds rows and centres exactly, and their squared distances comfortably."""
    narrow = centers.dtype == center_dtype(stored) == np.float32 and centers.shape[1] <= MOST_FLOAT32_FEATURES
    size = np.median(np.abs(centers[:: max(1, len(centers) // 8)]).max(axis=1).astype(np.float64))
    return np.dtype(np.float32 if narrow and (size == 0 or 1e-12 < size < 1e15) else np.float64)


def _scans_by_rows(n_clusters: int, n_features: int, dtype: np.dtype) -> bool:
    """Compares the vector operations for one row: sums across lanes here, a transpose there."""
    registers = n_features / register_lanes(dtype)
    by_rows = round_up(n_clusters, 3) * (1.5 * np.ceil(registers) + 6)
    return bool(by_rows < (round_up(n_clusters, GROUP) + 7) * registers)


def _tile_rows(n_clusters: int, row_bytes: int, by_rows: bool) -> int:
    """Few centres want the tile to stay in cache. Many want full panels of the rows that hints leave open."""
    rows = min(max(2**17, 2**11 * n_clusters), 2**21) // row_bytes
    return min(max(rows, 1) if by_rows else max(rows // TALLEST_PANEL, 1) * TALLEST_PANEL, MOST_TILE_ROWS)


class Centers:
    """What ``load_centers`` returns. Only its count of rows changes afterwards."""

    def __init__(self, values: np.ndarray, stored: np.dtype, prune: bool, previous: Centers | None) -> None:
        self.values, self.stored = np.array(values, order="C"), stored
        self.dtype = working_dtype(self.values, stored)
        self.points = points = self.values.astype(self.dtype, copy=False)
        n_clusters, n_features = points.shape
        by_rows = _scans_by_rows(n_clusters, n_features, self.dtype)
        differences = difference_targets(points, by_rows)
        expansion = None if by_rows or n_features < FEWEST_EXPANDED_FEATURES else expansion_targets(points)
        self.layout = TileLayout(
            widened(points),
            as_strips(points),
            np.arange(STRIP, dtype=np.float64),
            expansion or differences,
            differences,
            by_rows,
            _tile_rows(n_clusters, points[0].nbytes, by_rows),
        )
        self.grid = build_grid(points, expansion)
        self._prune = prune
        self.lists_neighbours = prune and not by_rows and list_length(n_clusters, n_features, self.dtype) > 0
        self.n_rows_stepped = 0
        self.neighbours: Lists | None = None
        if self.lists_neighbours and previous and previous.n_rows_stepped >= ROWS_PER_CENTER * n_clusters:
            self.neighbours = Lists(points, differences)

        self.stamp = object()
        # By the stamp of other centres: the indices by falling drift from those, and the drifts, rounded up.
        self.drifts = {self.stamp: (np.arange(n_clusters), np.zeros(n_clusters))}
        if previous is not None and previous.values.shape == points.shape:
            with np.errstate(over="ignore"):
                moves = self.layout.wide - previous.layout.wide
                squares = np.einsum("kd,kd->k", moves, moves) * (1 + (n_features + 16) * 2.0**-51)
            order = np.argsort(-squares)
            self.drifts[previous.stamp] = order, np.sqrt(squares[order] + 1e-290)

    @cached_property
    def cells(self) -> Cells | None:
        return build_cells(self.points) if self._prune else None

    def equals(self, values: np.ndarray, stored: np.dtype) -> bool:
        same_types = stored == self.stored and values.dtype == self.values.dtype
        return same_types and values.shape == self.values.shape and values.tobytes() == self.values.tobytes()
