"""Launches the kernels that work on single rows."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from daskkm.kernels.cuda import partials
from daskkm.kernels.cuda.launcher import THREADS, Launcher, ceil_div, row_lanes
from daskkm.kernels.cuda.tiers import TILE_SIDE
from daskkm.protocols import Array, Moments, Preparation, center_dtype

PREPARED_ROWS = 32
MOMENT_THREADS = 1 << 18


class Preparer:
    """Prepares blocks. The offset and scale stay on the device for as long as they do not change."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._host = np.empty(0)
        self._on_device: Array = None

    def __call__(self, rows: Array, preparation: Preparation, dtype: np.dtype | None = None) -> Array:
        """Rows that need no preparation keep their type, unless ``dtype`` asks for their ``center_dtype``."""
        if preparation.is_identity and (dtype is None or dtype == rows.dtype):
            return rows
        prepared = self._launcher.device.empty(rows.shape, center_dtype(rows.dtype))
        nodata = math.nan if preparation.nodata is None else float(preparation.nodata)
        self._launcher.kernel("rows.cu", "prepare_rows", rows.dtype, prepared.dtype)(
            ceil_div(len(rows), PREPARED_ROWS), THREADS, rows, *rows.shape, nodata,
            *self._offset_and_scale(preparation), int(preparation.unit_norm), prepared,
        )  # fmt: skip
        return prepared

    def _offset_and_scale(self, preparation: Preparation) -> tuple[Array, Array]:
        if preparation.offset is None:
            return None, None
        both = np.array([preparation.offset, preparation.scale], np.float64)
        if not np.array_equal(both, self._host):
            self._on_device, self._host = self._launcher.device.to_device(both), both
        return self._on_device[0], self._on_device[1]


def gather(launcher: Launcher, rows: Array, offsets: Array) -> Array:
    """The offsets are on the host, or int64 on the device."""
    if isinstance(offsets, np.ndarray):
        offsets = launcher.device.to_device(offsets.astype(np.int64, copy=False))
    gathered = launcher.device.empty((len(offsets), rows.shape[1]), rows.dtype)
    launcher.kernel("rows.cu", "gather_rows", rows.dtype, center_dtype(rows.dtype))(
        ceil_div(gathered.size, THREADS), THREADS, rows, rows.shape[1], offsets, len(offsets), gathered
    )
    return gathered


def stack(launcher: Launcher, pieces: Sequence[Array]) -> Array:
    device = launcher.device
    if len(pieces) == 1:
        return device.to_device(pieces[0])
    joined, start = device.empty((sum(map(len, pieces)), pieces[0].shape[1]), pieces[0].dtype), 0
    for piece in filter(len, pieces):
        joined[start : start + len(piece)] = device.to_device(piece)
        start += len(piece)
    return joined


def measure(launcher: Launcher, rows: Array, centers: Array, labels: Array, previous: Array) -> Array:
    distances, lanes = launcher.device.empty(len(rows), np.float64), row_lanes(rows.shape[1])
    launcher.kernel("rows.cu", "measure_rows", rows.dtype, centers.dtype)(
        ceil_div(lanes * len(rows), THREADS),
        THREADS,
        rows,
        *rows.shape,
        lanes,
        centers,
        labels,
        previous,
        distances,
    )
    return distances


def pairwise(launcher: Launcher, rows: Array, centers: Array) -> Array:
    distances = launcher.device.empty((len(rows), len(centers)), center_dtype(rows.dtype))
    outputs = (distances, None) if distances.dtype == np.float32 else (None, distances)
    launcher.kernel("tiles.cu", "pairwise", rows.dtype, centers.dtype)(
        ceil_div(len(rows), TILE_SIDE) * ceil_div(len(centers), TILE_SIDE), THREADS, rows, *rows.shape,
        centers, len(centers), *outputs,
    )  # fmt: skip
    return distances


def mark_finite(launcher: Launcher, rows: Array) -> tuple[Array, Array]:
    """One or NaN for each row, and how far from the block's end the first NaN is."""
    marks, last = launcher.device.empty(len(rows), np.float64), launcher.device.zeros(1, np.int32)
    lanes = row_lanes(rows.shape[1])
    launcher.kernel("rows.cu", "mark_finite_rows", rows.dtype, center_dtype(rows.dtype))(
        ceil_div(lanes * len(rows), THREADS), THREADS, rows, *rows.shape, lanes, marks, last
    )
    return marks, last


def moments(launcher: Launcher, rows: Array, weights: Array) -> Moments:
    device = launcher.device
    n_rows, n_features = rows.shape
    marks, last = mark_finite(launcher, rows)
    n_parts = min(ceil_div(n_rows, 64), ceil_div(MOMENT_THREADS, max(n_features, 16)))
    slots = device.empty((n_parts, n_features + 2), np.float64)

    def sum_columns(mean: Array) -> partials.Partial:
        launcher.kernel("rows.cu", "sum_columns", rows.dtype, center_dtype(rows.dtype))(
            ceil_div(n_parts * n_features, THREADS), THREADS, rows, weights, marks, n_rows, n_features, mean,
            n_parts, slots,
        )  # fmt: skip
        return partials.combine_slots(launcher, (1, n_features), slots, None, None, n_parts, last)

    # The rows are totalled as one cluster, so a Lloyd update from the origin gives their mean.
    outcome, mean = partials.next_centers(
        launcher, sum_columns(None), device.zeros((1, n_features), np.float64)
    )
    header, deviations, (from_end,) = device.all_to_host(outcome, sum_columns(mean).words, last)
    _, _, counts, total_weights, _ = partials.read_header(header, 1)
    return Moments(
        n_valid=int(counts[0]),
        first_omitted=n_rows - int(from_end) if from_end else None,
        weight=float(total_weights[0]),
        mean=header[-n_features - 1 : -1].copy(),
        squared_deviations=deviations[-n_features:].copy(),
    )
