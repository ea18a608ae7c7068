"""The Backend protocol on the CPU."""

from __future__ import annotations

import threading
from typing import Any

import numpy as np

from daskkm.kernels.accumulators import Accumulator
from daskkm.kernels.cpu import block_labels, bounds, heads, neighbours, routing
from daskkm.kernels.cpu.centers import Centers, squared_moves
from daskkm.kernels.cpu.compiler import CPU_NAME, VECTOR_UNIT
from daskkm.kernels.cpu.exact import STRIP, fill_pairwise
from daskkm.kernels.cpu.greedy import greedy_steps
from daskkm.kernels.cpu.moments import block_moments
from daskkm.kernels.cpu.pieces import MOST_PIECE_ROWS, PIECE_BYTES, gather, pieces
from daskkm.kernels.cpu.sampling import draw_rows
from daskkm.kernels.cpu.search import LIST_LENGTH, TILE_ROWS
from daskkm.kernels.cpu.tally import Tally, as_totals, empty_tally, measure_and_add
from daskkm.kernels.cpu.tiles import TileLabels
from daskkm.protocols import Assignment, Draw, Memo, Moments, Router, Rows, Totals, Update, center_dtype
from daskkm.protocols.rows import dense_rows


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
    threads = 1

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
        row_bytes = n_features * itemsize
        converted = 3 * min(block_rows * row_bytes, max(PIECE_BYTES, row_bytes))
        per_row = 48 * block_rows + 104 * min(block_rows, MOST_PIECE_ROWS)
        searching = (TILE_ROWS + 128) * row_bytes + 20 * LIST_LENGTH if n_clusters >= 32 else 0
        return 2**17 + converted + per_row + searching + 4 * n_clusters

    def centers_bytes(self, n_features: int, n_clusters: int, dtype: np.dtype) -> int:
        # The centres themselves, their expansion, and half as much for the integer grid or the heads.
        laid_out = (n_clusters + STRIP) * (5 * (n_features + STRIP) * center_dtype(dtype).itemsize // 2 + 80)
        if neighbours.list_length(n_clusters, n_features, np.dtype(np.float32)):
            return laid_out + 2 * neighbours.MOST_BYTES
        return laid_out + 2**21 + heads.choice_bytes(n_clusters, n_features)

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
        dtype = np.dtype(dtype)
        with self._lock:
            latest = self._latest
            if latest is not None and latest.equals(centers, dtype):
                return latest
            if latest is not None:
                with latest.lock:
                    latest.forms.clear()  # or two sets would be laid out at once
            self._latest = loaded = Centers(centers, dtype, self.prune, latest)
            return loaded

    def moments(self, rows: Rows) -> Moments:
        return block_moments(rows)

    def _label(self, rows: Rows, centers: Centers, tally: Tally, memo: Memo | None) -> tuple[TileLabels, int]:
        """Returns the labels, and the number of rows that needed the definition."""
        _check_width(rows, centers)
        found, n_pairs, n_rechecked = block_labels.label_block(rows, centers, tally, memo)
        with self._lock:
            self.pairs_scanned += n_pairs
        return found, n_rechecked

    def assign(self, rows: Rows, centers: Centers, memo: Memo | None = None) -> Assignment:
        """What steps left in ``memo`` may save work, and stays as it is."""
        found, _ = self._label(rows, centers, empty_tally(0, 0, 0), memo)
        return Assignment(found.labels, found.distances)

    def rank(self, rows: Rows, centers: Centers, n: int) -> Assignment:
        _check_width(rows, centers)
        if not 1 <= n <= len(centers.values):
            raise ValueError(f"{n} is not between 1 and the {len(centers.values)} centres")
        return Assignment(*block_labels.rank_block(rows, centers, n))

    def step(self, rows: Rows, centers: Centers, memo: Memo | None = None) -> Totals:
        n_clusters, n_features = centers.values.shape
        tally = empty_tally(n_clusters, n_features, len(rows.values))
        found, n_rechecked = self._label(rows, centers, tally, memo)
        if memo is not None and self.prune:
            self._remember(memo, rows, centers, found)
        return as_totals(tally, n_features, n_rechecked)

    def _by_labels(self, rows: Rows, centers: Centers, labels: np.ndarray, tally: Tally) -> np.ndarray:
        _check_width(rows, centers)
        labels, distances = labels.copy(), np.empty(len(labels))
        for span, values, weights in pieces(rows, centers.dtype, centers.piece_rows):
            measure_and_add(values, weights, centers.order.points, labels[span], distances[span], tally)
        return distances

    def measure(self, rows: Rows, centers: Centers, labels: np.ndarray) -> np.ndarray:
        return self._by_labels(rows, centers, labels, empty_tally(0, 0, 0))

    def total(self, rows: Rows, centers: Centers, labels: np.ndarray) -> Totals:
        n_clusters, n_features = centers.values.shape
        tally = empty_tally(n_clusters, n_features, len(labels))
        self._by_labels(rows, centers, labels, tally)
        return as_totals(tally, n_features, 0)

    def widen(self, rows: Rows, n_features: int) -> Rows:
        wide = np.empty((len(rows.values), n_features), center_dtype(rows.values.dtype))
        for span, values, _ in pieces(rows, wide.dtype):
            wide[span, : values.shape[1]], wide[span, values.shape[1] :] = values, 0
        return Rows(wide, rows.weights)

    def _remember(self, memo: Memo, rows: Rows, centers: Centers, found: TileLabels) -> None:
        with self._lock:
            centers.n_rows_stepped += len(rows.values)
        if centers.lists_neighbours:
            neighbours.remember(memo, found)
        lists = centers.neighbours
        if lists is None or neighbours.recall(memo, len(rows.values), lists.finished()) is None:
            bounds.carry(memo, rows, centers, found)
        else:
            memo.drop(bounds.MEMO_KEY)

    def accumulate(
        self, accumulator: Accumulator | None, block: int, partial: Totals, n_limbs: int
    ) -> Accumulator:
        n_clusters = partial.n_clusters or len(partial.counts)
        accumulator = accumulator or Accumulator.zeros(n_clusters, partial.sums.shape[1], n_limbs)
        accumulator.add(block, partial)
        return accumulator

    def export(self, accumulator: Accumulator) -> Accumulator:
        return accumulator

    def rounded(self, accumulator: Accumulator) -> Totals:
        return accumulator.rounded()

    def totals(self, partial: Totals) -> Totals:
        return partial.dense()

    def update(self, partial: Totals, centers: Centers, unit_norm: bool, first_cluster: int = 0) -> Update:
        totals = self.totals(partial)
        previous = dense_rows(centers.values)[first_cluster : first_cluster + len(totals.counts)]
        means = totals.means(previous, unit_norm)
        shifts, kept = squared_moves(means, previous), None if totals.weights.all() else totals
        overall = totals.inertia, float(totals.peaks.max(initial=0)), totals.n_rechecked
        return Update(means, shifts, totals.weights, totals.counts, *overall, kept)

    def pairwise(self, rows: Rows, centers: Centers) -> np.ndarray:
        _check_width(rows, centers)
        out = np.empty((len(rows.values), len(centers.values)), center_dtype(rows.values.dtype))
        strips = centers.strips
        for span, values, _ in pieces(rows, centers.dtype, centers.piece_rows):
            fill_pairwise(values, strips, np.empty(len(strips) * STRIP), out[span])
        return out

    def load_routes(self, centers: np.ndarray, groups: np.ndarray, discounts: np.ndarray) -> Router:
        self._latest = None  # its memory is of no more use
        return routing.Routes(centers, groups, discounts)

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
        return greedy_steps(pool, weights, nearest, uniforms, floor, self.threads)
