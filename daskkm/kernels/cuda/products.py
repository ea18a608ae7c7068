"""Labels from a matrix product: fused on tensor cores, or portably through a stored tile of CuPy's."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from daskkm.kernels.cuda import bounds
from daskkm.kernels.cuda.launcher import (
    N_BLOCK_COUNTERS,
    THREADS,
    DeviceCenters,
    Launcher,
    ceil_div,
    round_up,
)
from daskkm.kernels.cuda.operands import (
    MAX_CANDIDATES,
    SLAB_FEATURES,
    TILE_CENTERS,
    TILE_ROWS,
    center_operands,
    empty_operands,
    settle_candidates,
)
from daskkm.protocols import Array, Assignment

STAGE_BYTES = (TILE_ROWS + TILE_CENTERS) * SLAB_FEATURES * 2
WARPGROUP_SHARED_BYTES = 4 * (STAGE_BYTES + 4 * TILE_CENTERS + 16)

WORKSPACE_BYTES = 180_000_000
RANK, COLLECT, STORE = range(3)  # MODE in scores.cuh
MAX_SPLITS = 4
LIST_BYTES_PER_ROW = 8 + 4 + 4 + 4 * (1 + MAX_CANDIDATES)  # terms, doubtful, threshold, candidates
PART_BYTES_PER_ROW = 12


def buffer_bytes(n_rows: int, n_features: int, n_centers: int, fused: bool) -> int:
    """About the most that a block's ``ProductBuffers`` take."""
    row_bytes = _row_bytes(n_features, n_centers, fused, 2 * MAX_SPLITS)
    return min(WORKSPACE_BYTES, round_up(n_rows, TILE_ROWS) * row_bytes)


def _row_bytes(n_features: int, n_centers: int, fused: bool, n_parts: int) -> int:
    if fused:
        return 2 * round_up(n_features, SLAB_FEATURES) + LIST_BYTES_PER_ROW + PART_BYTES_PER_ROW * n_parts
    return 4 * (n_features + n_centers + 2) + PART_BYTES_PER_ROW


@dataclass(eq=False)
class ProductBuffers:
    """The arrays that one chunk of rows goes through; judge.cu and scores.cuh describe them."""

    operands: Array
    terms: Array
    scores: Array
    indices: Array
    products: Array = None
    doubtful: Array = None
    thresholds: Array = None
    candidates: Array = None


class ProductLabeller:
    """Scores one block a chunk at a time. It leaves the rows that it cannot label in ``for_tiles``."""

    def __init__(
        self, launcher: Launcher, rows: Array, centers: DeviceCenters, fused: bool, splits: int = 0
    ) -> None:
        """The ``splits`` of the centres decide ties between scores. By default they suit the card."""
        self._launcher, self._device = launcher, launcher.device
        self._rows, self._centers, self._fused = rows, centers.values, fused
        self._n_rows, self._n_features = rows.shape
        self._n_centers = len(centers.host)
        self._n_slabs = ceil_div(self._n_features, SLAB_FEATURES)
        self._center_tiles = ceil_div(self._n_centers, TILE_CENTERS)
        self._by_warpgroup = self._device.architecture == 90
        self._prepared = center_operands(launcher, centers, fused)
        self._errors = bounds.product_errors(self._n_features, not fused and self._device.matmul_may_use_tf32)

        if fused:
            self._split_tiles = ceil_div(self._center_tiles, splits or self._choose_splits())
            splits = ceil_div(self._center_tiles, self._split_tiles)
            self._n_parts = splits if self._by_warpgroup else 2 * splits
        else:
            self._n_parts = 1
        row_bytes = _row_bytes(self._n_features, self._n_centers, fused, self._n_parts)
        n_chunks = ceil_div(self._n_rows * row_bytes, WORKSPACE_BYTES)
        self._chunk_rows = round_up(ceil_div(self._n_rows, n_chunks), TILE_ROWS if fused else 4)
        self.n_counters = N_BLOCK_COUNTERS + ceil_div(self._n_rows, self._chunk_rows)

    def label(self, labels: Array, for_tiles: Array, counters: Array) -> None:
        scratch = self.allocate()
        for chunk, first in enumerate(range(0, self._n_rows, self._chunk_rows)):
            count = min(self._chunk_rows, self._n_rows - first)
            n_doubtful = counters[N_BLOCK_COUNTERS + chunk :]
            self.rank(scratch, first, count)
            self._launcher.kernel("judge.cu", "judge")(
                ceil_div(count, THREADS), THREADS, scratch.scores, scratch.indices, self._n_parts,
                scratch.terms, count, first, self._prepared.extremes, *self._errors, labels,
                scratch.doubtful, n_doubtful, scratch.thresholds, scratch.candidates, for_tiles, counters,
            )  # fmt: skip
            if self._fused:
                self._settle(scratch, count, n_doubtful, labels, for_tiles, counters)

    def estimate_two(self) -> Assignment:
        """A near centre of each row, and in the second column an estimate of the runner-up's distance."""
        scratch, empty = self.allocate(), self._device.empty
        labels, squares = empty((self._n_rows, 2), np.int32), empty((self._n_rows, 2), np.float64)
        for first in range(0, self._n_rows, self._chunk_rows):
            count = min(self._chunk_rows, self._n_rows - first)
            self.rank(scratch, first, count)
            self._launcher.kernel("select.cu", "estimate_two", self._rows.dtype, self._centers.dtype)(
                ceil_div(32 * count, THREADS), THREADS, self._rows[first:], count, self._n_features,
                self._centers, self._n_centers, self._prepared.scaling, scratch.scores, scratch.indices,
                self._n_parts, scratch.terms, labels[first:], squares[first:],
            )  # fmt: skip
        return Assignment(labels, squares)

    def stored_scores(self, other_row_bytes: int) -> Iterator[tuple[slice, tuple]]:
        """Each chunk's rows, and all their scores with what bounds them, as select.cu takes those."""
        empty, prepared, fused = self._device.empty, self._prepared, self._fused
        stride = self._center_tiles * TILE_CENTERS if fused else self._n_centers
        row_bytes = 4 * (stride + round_up(self._n_features, SLAB_FEATURES) + 2) + other_row_bytes
        height = TILE_ROWS if fused else 4
        size = min(round_up(self._n_rows, height), max(1, WORKSPACE_BYTES // (height * row_bytes)) * height)
        operands = empty_operands(self._launcher, size, self._n_features, fused)
        terms, scores = empty((size, 2), np.float32), empty((size, stride), np.float32)
        for first in range(0, self._n_rows, size):
            count = min(size, self._n_rows - first)
            self._convert_rows(self._rows[first:], count, None, None, operands, terms)
            if fused:  # a chunk has few rows, so the centres are split finely to keep the GPU full
                splits = ceil_div(4 * self._device.n_multiprocessors, ceil_div(count, TILE_ROWS))
                self._score(STORE, operands, count, None, ceil_div(self._center_tiles, splits), scores, None)
            else:
                self._device.matmul_transposed(operands[:count], prepared.operands[:stride], scores[:count])
            biases = None if fused else prepared.biases
            yield (
                slice(first, first + count),
                (scores, stride, biases, terms, prepared.extremes, *self._errors),
            )

    def allocate(self) -> ProductBuffers:
        empty, size = self._device.empty, self._chunk_rows
        scratch = ProductBuffers(
            operands=empty_operands(self._launcher, size, self._n_features, self._fused),
            terms=empty((size, 2), np.float32),
            scores=empty((self._n_parts * size, 2), np.float32),
            indices=empty(self._n_parts * size, np.int32),
        )
        if self._fused:
            scratch.doubtful, scratch.thresholds = empty(size, np.int32), empty(size, np.float32)
            scratch.candidates = empty((size, 1 + MAX_CANDIDATES), np.int32)
        else:
            scratch.products = empty((size, self._n_centers), np.float32)
        return scratch

    def rank(self, scratch: ProductBuffers, first: int, count: int) -> None:
        """The best two scores of a chunk's rows."""
        self._convert_rows(self._rows[first:], count, None, None, scratch.operands, scratch.terms)
        if self._fused:
            self._score(
                RANK, scratch.operands, count, None, self._split_tiles, scratch.scores, scratch.indices
            )
            return
        centers, products = self._prepared.operands[: self._n_centers], scratch.products[:count]
        self._device.matmul_transposed(scratch.operands[:count], centers, products)
        self._launcher.kernel("judge.cu", "rank_products")(
            ceil_div(32 * count, THREADS), THREADS, products, count, self._prepared.biases, self._n_centers,
            scratch.scores, scratch.indices,
        )  # fmt: skip

    def _settle(
        self,
        scratch: ProductBuffers,
        most: int,
        n_doubtful: Array,
        labels: Array,
        for_tiles: Array,
        counters: Array,
    ) -> None:
        """Score the doubtful rows again to list their candidates, and decide among those in float64."""
        self._convert_rows(self._rows, most, scratch.doubtful, n_doubtful, scratch.operands, None)
        # Few rows are in doubt, so the centres are split finely to keep the GPU full.
        split_tiles = min(ceil_div(self._center_tiles, 4), ceil_div(16, self._n_slabs))
        self._score(
            COLLECT, scratch.operands, most, n_doubtful, split_tiles, scratch.thresholds, scratch.candidates
        )
        doubts = (scratch.doubtful, n_doubtful, scratch.candidates)
        settle_candidates(self._launcher, self._rows, self._centers, *doubts, labels, for_tiles, counters)

    def _choose_splits(self) -> int:
        """Splitting the centres fills the GPU with few rows, and keeps long rows in the cache."""
        to_fill = ceil_div(2 * self._device.n_multiprocessors, ceil_div(self._n_rows, TILE_ROWS))
        return min(MAX_SPLITS, self._center_tiles, max(to_fill, self._n_slabs // 3))

    def _convert_rows(
        self, rows: Array, count: int, listed: Array, n_listed: Array, operands: Array, terms: Array
    ) -> None:
        height = TILE_ROWS if self._fused else 4
        grid = ceil_div(8 * round_up(count, height), THREADS)
        real = self._centers.dtype
        self._launcher.kernel("operands.cu", "make_operands", rows.dtype, real, HALVES=int(self._fused))(
            grid if listed is None else self._launcher.strided_grid(grid), THREADS, rows, count,
            self._n_features, listed, n_listed, self._prepared.scaling, height, operands, terms, None, None,
        )  # fmt: skip

    def _score(
        self,
        mode: int,
        operands: Array,
        count: int,
        n_listed: Array,
        split_tiles: int,
        scores: Array,
        indices: Array,
    ) -> None:
        if self._by_warpgroup:
            kernel = self._launcher.kernel("score_warpgroup.cu", "score", MODE=mode)
            threads, shared_bytes = 384, WARPGROUP_SHARED_BYTES
        else:
            stages = min(4, self._device.max_shared_bytes // STAGE_BYTES)
            kernel = self._launcher.kernel("score_warp.cu", "score", MODE=mode, STAGES=stages)
            threads, shared_bytes = THREADS, stages * STAGE_BYTES
        n_items = ceil_div(count, TILE_ROWS) * ceil_div(self._center_tiles, split_tiles)
        kernel(
            min(n_items, self._device.n_multiprocessors), threads, operands.view(np.uint8), count, n_listed,
            self._prepared.operands.view(np.uint8), self._prepared.biases, self._n_slabs, self._center_tiles,
            split_tiles, scores, indices, shared_bytes=shared_bytes,
        )  # fmt: skip
