"""The Backend protocol on the CPU."""

from __future__ import annotations

import threading
from typing import Any

import numpy as np

from daskkm.kernels.cpu import bounds, neighbours
from daskkm.kernels.cpu.cells import search_cells
from daskkm.kernels.cpu.centers import Centers
from daskkm.kernels.cpu.compiler import CPU_NAME, VECTOR_UNIT
from daskkm.kernels.cpu.exact import STRIP, fill_pairwise
from daskkm.kernels.cpu.greedy import greedy_steps
from daskkm.kernels.cpu.moments import block_moments
from daskkm.kernels.cpu.pieces import MOST_PIECE_ROWS, PIECE_BYTES, gather, pieces
from daskkm.kernels.cpu.sampling import draw_rows
from daskkm.kernels.cpu.scan import empty_proposals
from daskkm.kernels.cpu.sweep import Tally, TileLabels, empty_tally, sweep
from daskkm.protocols import Assignment, Draw, Memo, Moments, Rows, Totals, Update, center_dtype


def _check_width(rows: Rows, centers: Centers) -> None:
    """Kernels do not check their indices."""
    if rows.values.shape[1] != centers.values.shape[1] or rows.values.dtype != centers.stored:
        raise ValueError(
            f"centres loaded for {centers.values.shape[1]} features of {centers.stored} "
            f"met {rows.values.shape[1]} features of {rows.values.dtype}"
        )


class CpuBackend:
    """One thread a call, without the GIL and without BLAS. ``prune`` changes the work, never the result."""

    name = "cpu"
    on_device = False

    def __init__(self, prune: bool = True) -> None:
        self.prune = prune
        self.pairs_scanned = 0  # of a row and a centre, in scans: the work that pruning left
        self._latest: Centers | None = None
        self._lock = threading.Lock()

    def describe(self) -> dict[str, Any]:
        return {"device": f"CPU ({CPU_NAME})", "kernels": VECTOR_UNIT, "fallback": None}

    def free_device_bytes(self) -> int:
        return 0

    def workspace_bytes(self, block_rows: int, n_features: int, n_clusters: int, dtype: np.dtype) -> int:
        itemsize = center_dtype(dtype).itemsize
        converted = 3 * min(block_rows * n_features * itemsize, max(PIECE_BYTES, n_features * itemsize))
        per_row = 48 * block_rows + 104 * min(block_rows, MOST_PIECE_ROWS)
        centers = (n_clusters + STRIP) * (n_features + STRIP) * (8 * itemsize + 28)
        if neighbours.list_length(n_clusters, n_features, np.dtype(np.float32)):
            centers += 2 * neighbours.MOST_BYTES
        return 2**17 + converted + per_row + centers

    def host_empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        return np.empty(shape, dtype)

    def upload(self, values: Any, keep: bool = True) -> np.ndarray:
        return values.get() if hasattr(values, "__cuda_array_interface__") else values

    def release(self, values: np.ndarray) -> None:
        pass

    def download(self, values: np.ndarray) -> np.ndarray:
        return values

    def close(self) -> None:
        self._latest = None

    def load_centers(self, centers: np.ndarray, dtype: np.dtype) -> Centers:
        """The tasks of one pass share one layout, and the next pass learns from it how far centres moved."""
        with self._lock:
            latest = self._latest
            if latest is None or not latest.equals(centers, np.dtype(dtype)):
                latest = self._latest = Centers(centers, np.dtype(dtype), self.prune, latest)
            return latest

    def moments(self, rows: Rows) -> Moments:
        return block_moments(rows)

    def _label(self, rows: Rows, centers: Centers, tally: Tally, memo: Memo | None) -> tuple[TileLabels, int]:
        """Returns the labelling, and the number of rows that needed the definition."""
        _check_width(rows, centers)
        (n_rows, n_features), layout = rows.values.shape, centers.layout
        plan = last_labels = None
        if memo is not None and centers.neighbours is not None:
            lists = centers.neighbours.finished()
            last_labels = neighbours.recall(memo, n_rows, lists)
        if memo is not None and last_labels is None:
            plan = bounds.plan_hints(memo, rows, centers)
        labelling = TileLabels(np.empty(n_rows, np.int32), np.empty(n_rows), np.empty(n_rows))
        room = min(n_rows, layout.tile_rows if plan is None else MOST_PIECE_ROWS)
        found = empty_proposals(room, 0 if layout.by_rows else n_features, centers.dtype)
        pending = np.empty(min(n_rows, layout.tile_rows), np.int64)
        n_scanned = n_rechecked = 0
        n_pairs = n_rows * len(plan.movers) if plan else 0
        for span, values, weights in pieces(rows, centers.dtype):
            out = TileLabels(*(array[span] for array in labelling))
            if last_labels is not None:
                n_pairs += neighbours.search_neighbours(values, last_labels[span], lists, layout, out)
            elif plan is not None:
                bounds.write_hints(plan, values, span, found, out)
            elif centers.cells is not None:
                search_cells(values, centers.cells, layout, out)
            hinted = last_labels is not None or plan is not None or centers.cells is not None
            scanned, rechecked = sweep(
                values, weights, layout, centers.grid, hinted, pending, found, out, tally
            )
            n_scanned, n_rechecked = n_scanned + scanned, n_rechecked + rechecked
        with self._lock:
            self.pairs_scanned += n_scanned * len(centers.values) + n_pairs
        return labelling, n_rechecked

    def assign(self, rows: Rows, centers: Centers, memo: Memo | None = None) -> Assignment:
        """What steps left in ``memo`` may save work, and stays as it is."""
        labelling, _ = self._label(rows, centers, empty_tally(0, 0), memo)
        return Assignment(labelling.labels, labelling.distances)

    def step(self, rows: Rows, centers: Centers, memo: Memo | None = None) -> Totals:
        n_clusters, n_features = centers.values.shape
        tally = empty_tally(n_clusters, n_features)
        labelling, n_rechecked = self._label(rows, centers, tally, memo)
        if memo is not None and self.prune:
            self._remember(memo, rows, centers, labelling)
        sums, (inertia, peak) = np.ascontiguousarray(tally.sums[:, :n_features]), tally.inertia_and_peak
        return Totals(sums, tally.weights, tally.counts, float(inertia), n_rechecked, np.array([peak]))

    def _remember(self, memo: Memo, rows: Rows, centers: Centers, labelling: TileLabels) -> None:
        with self._lock:
            centers.n_rows_stepped += len(rows.values)
        if centers.lists_neighbours:
            neighbours.remember(memo, labelling)
        lists = centers.neighbours
        if lists is None or neighbours.recall(memo, len(rows.values), lists.finished()) is None:
            bounds.carry(memo, rows, centers, labelling)
        else:
            memo.drop(bounds.MEMO_KEY)

    def merge(self, left: Totals, right: Totals) -> Totals:
        return left + right

    def totals(self, partial: Totals) -> Totals:
        return partial

    def update(self, partial: Totals, centers: Centers, unit_norm: bool) -> Update:
        means = partial.means(centers.values, unit_norm)
        shift = float(np.square(means.astype(np.float64) - centers.values).sum())
        kept = None if partial.weights.all() else partial
        return Update(means, shift, partial.counts, partial.inertia, partial.n_rechecked, kept)

    def pairwise(self, rows: Rows, centers: Centers) -> np.ndarray:
        _check_width(rows, centers)
        out = np.empty((len(rows.values), len(centers.values)), center_dtype(rows.values.dtype))
        strips = centers.layout.strips
        for span, values, _ in pieces(rows, centers.dtype):
            fill_pairwise(values, strips, np.empty(len(strips) * STRIP), out[span])
        return out

    def nearest(self, rows: Rows, centers: Centers, previous: np.ndarray | None) -> np.ndarray:
        distances = self.assign(rows, centers).distances
        return distances if previous is None else np.minimum(distances, previous, out=distances)

    def draw(
        self, rows: Rows, distances: np.ndarray | None, seed: int, first_row: int, count: int, ceiling: float
    ) -> Draw:
        return draw_rows(rows, distances, seed, first_row, count, ceiling)

    def gather(self, rows: Rows, offsets: np.ndarray) -> np.ndarray:
        return gather(rows, offsets)

    def greedy(
        self, pool: np.ndarray, weights: np.ndarray, nearest: np.ndarray, uniforms: np.ndarray, floor: float
    ) -> np.ndarray:
        return greedy_steps(pool, weights, nearest, uniforms, floor)
