"""Centres laid out for the kernels, and the choice of kernel from their shape."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple, TypeVar

import numpy as np

from daskkm.kernels.cpu import heads
from daskkm.kernels.cpu.cells import Cells, build_cells
from daskkm.kernels.cpu.codes import empty_codes
from daskkm.kernels.cpu.compiler import round_up, slabs
from daskkm.kernels.cpu.exact import as_strips
from daskkm.kernels.cpu.neighbours import ROWS_PER_CENTER, Lists, list_length
from daskkm.kernels.cpu.quantized import IntegerGrid, build_grid
from daskkm.kernels.cpu.scan import (
    GROUP,
    TALLEST_PANEL,
    Targets,
    difference_targets,
    expansion_targets,
    register_lanes,
)
from daskkm.kernels.cpu.search import TILE_ROWS, Filter
from daskkm.kernels.cpu.shortlist import exact_order
from daskkm.kernels.cpu.tiles import BY_ROWS, DIFFERENCES, EXPANSION, GRID, HINTS, TileLayout
from daskkm.protocols import center_dtype

Form = TypeVar("Form")

MOST_FLOAT32_FEATURES = 2**16  # the margins assume that features × roundoff is small
FEWEST_EXPANDED_FEATURES = 4  # below this, ranking costs more than the subtractions that are saved
MOST_TILE_ROWS = 4096
PIECE_OPERATIONS = 2**35  # about a second of scanning, after which a pass may be stopped
AXES_LIFETIME = 8  # sets of centres in a row that may share one choice of axes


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


def _built_once(build: Callable[[Any], Form]) -> Callable[[Any], Form]:
    """For a form of the centres that the first thread to need it builds."""

    @wraps(build)
    def get(centers: Any) -> Form:
        with centers.lock:
            if build not in centers.forms:
                centers.forms[build] = build(centers)
            return centers.forms[build]

    return get


class HeadSearch(NamedTuple):
    filter: Filter
    cost: float  # for each centre, in centres of a plain scan


class Centers:
    """What ``load_centers`` returns. Each form is built when first needed, since a job needs few of them."""

    def __init__(self, values: np.ndarray, stored: np.dtype, prune: bool, previous: Centers | None) -> None:
        self.stored, self.dtype, self._prune = stored, working_dtype(values, stored), prune
        n_clusters, n_features = values.shape
        self.by_rows = _scans_by_rows(n_clusters, n_features, self.dtype)
        self.differences = difference_targets(values.astype(self.dtype, copy=False), self.by_rows)
        self.order = exact_order(self.differences, n_clusters, n_features)
        self.points = self.order.points[:, :n_features]
        self.values = self.points if values.dtype == self.dtype else values.copy()
        self.lock, self.forms = threading.RLock(), dict[object, Any]()
        self.piece_rows = round_up(PIECE_OPERATIONS // values.size + 1, TILE_ROWS)

        self.lists_neighbours = (
            prune and not self.by_rows and list_length(n_clusters, n_features, self.dtype) > 0
        )
        self.n_rows_stepped = 0
        self.neighbours: Lists | None = None
        if self.lists_neighbours and previous and previous.n_rows_stepped >= ROWS_PER_CENTER * n_clusters:
            self.neighbours = Lists(self.points, self.differences)

        self.stamp = object()
        # By the stamp of other centres: the indices by falling drift from those, and the drifts, rounded up.
        self.drifts = {self.stamp: (np.arange(n_clusters), np.zeros(n_clusters))}
        # By the length of the shortlists: what ``choose_head`` gave.
        self._axes: dict[int, heads.Head | None] = {}
        self._n_rows_met = self._age_of_axes = 0
        if previous is not None and previous.values.shape == values.shape:
            squares = squared_moves(self.points, previous.points) * (1 + (n_features + 16) * 2.0**-51)
            order = np.argsort(-squares)
            self.drifts[previous.stamp] = order, np.sqrt(squares[order] + 1e-290)
            self._n_rows_met = previous._n_rows_met
            if previous._axes and previous._age_of_axes < AXES_LIFETIME:
                self._axes, self._age_of_axes = dict(previous._axes), previous._age_of_axes + 1

    @property
    @_built_once
    def expansion(self) -> Targets | None:
        return expansion_targets(self.points)

    @property
    @_built_once
    def plain_filter(self) -> Filter | None:
        """For a search over all features."""
        no_head = np.empty((0, 0), self.dtype), empty_codes(0, 0, self.dtype), 0.0
        return self.expansion and Filter(self.expansion, self.points.shape[1], *no_head)

    @property
    def _scanned_expansion(self) -> Targets | None:
        return None if self.by_rows or self.points.shape[1] < FEWEST_EXPANDED_FEATURES else self.expansion

    @property
    @_built_once
    def grid(self) -> IntegerGrid | None:
        return build_grid(self.points, self._scanned_expansion)

    @property
    @_built_once
    def layout(self) -> TileLayout:
        (n_clusters, n_features), expansion = self.points.shape, self._scanned_expansion
        tiers = [HINTS, *[GRID] * (self.grid is not None), *[EXPANSION] * (expansion is not None)]
        return TileLayout(
            self.order,
            expansion or self.differences,
            self.differences,
            np.array([*tiers, BY_ROWS if self.by_rows else DIFFERENCES]),
            1 if self.by_rows else self.fewest_panel_rows,
            _tile_rows(n_clusters, n_features * self.dtype.itemsize, self.by_rows),
        )

    @property
    def fewest_panel_rows(self) -> int:
        """The rows whose shortlists, filled one by one, cost as much as the scan of a whole panel."""
        n_features = self.points.shape[1]
        return max(1, 12 * (n_features + 3) // (n_features + 60))

    @property
    @_built_once
    def strips(self) -> np.ndarray:
        return as_strips(self.points)

    @property
    @_built_once
    def cells(self) -> Cells | None:
        return build_cells(self.points) if self._prune else None

    def head_search(self, rows: np.ndarray, n_rows: int, n: int) -> HeadSearch | None:
        """For so many rows like these, if the head-and-tail bound is the quickest way to ``n`` centres."""
        if not self._prune or not heads.may_suit(*self.points.shape):
            return None
        with self.lock:
            self._n_rows_met += n_rows
            if n not in self._axes:
                if not heads.repays_axes(self._n_rows_met, *self.points.shape) or len(rows) < TALLEST_PANEL:
                    return None
                self._axes[n] = heads.choose_head(self.points, rows, n)
            if n not in self.forms and (chosen := self._axes[n]) is not None:
                # The forms for a plain scan would only take memory now.
                self.forms = {key: form for key, form in self.forms.items() if isinstance(key, int)}
                filter_ = heads.head_filter(self.points, chosen, self.differences)
                self.forms[n] = filter_ and HeadSearch(filter_, chosen.work)
            return self.forms.get(n)

    def equals(self, values: np.ndarray, stored: np.dtype) -> bool:
        if stored != self.stored or values.dtype != self.values.dtype or values.shape != self.values.shape:
            return False
        return all(np.array_equal(values[slab], self.values[slab]) for slab in slabs(values))


def squared_moves(new: np.ndarray, old: np.ndarray) -> np.ndarray:
    squares = np.empty(len(new))
    with np.errstate(over="ignore"):
        for slab in slabs(new):
            moves = np.subtract(new[slab], old[slab], dtype=np.float64)
            squares[slab] = np.einsum("kd,kd->k", moves, moves)
    return squares
