"""Launches the kernels that work on single rows."""

from __future__ import annotations

import math

import numpy as np

from daskkm.kernels.cuda import partials
from daskkm.kernels.cuda.labelling import TILE_SIDE
from daskkm.kernels.cuda.launcher import THREADS, Launcher, ceil_div, row_lanes
from daskkm.protocols import Array, Moments, Preparation, Totals, center_dtype

PREPARED_ROWS = 32
MOMENT_THREADS = 1 << 18


def prepare(launcher: Launcher, rows: Array, preparation: Preparation) -> Array:
    if preparation.is_identity:
        return rows
    device = launcher.device
    prepared = device.empty(rows.shape, center_dtype(rows.dtype))
    offset, scale = (
        None if values is None else device.to_device(np.asarray(values, np.float64))
        for values in (preparation.offset, preparation.scale)
    )
    nodata = math.nan if preparation.nodata is None else float(preparation.nodata)
    launcher.kernel("rows.cu", "prepare_rows", rows.dtype, prepared.dtype)(
        ceil_div(len(rows), PREPARED_ROWS), THREADS, rows, *rows.shape, nodata, offset, scale,
        int(preparation.unit_norm), prepared,
    )  # fmt: skip
    return prepared


def gather(launcher: Launcher, rows: Array, offsets: np.ndarray) -> Array:
    gathered = launcher.device.empty((len(offsets), rows.shape[1]), rows.dtype)
    launcher.kernel("rows.cu", "gather_rows", rows.dtype, center_dtype(rows.dtype))(
        ceil_div(gathered.size, THREADS), THREADS, rows, rows.shape[1],
        launcher.device.to_device(np.asarray(offsets, np.int64)), len(offsets), gathered,
    )  # fmt: skip
    return gathered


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

    def sum_columns(mean: Array) -> Totals:
        launcher.kernel("rows.cu", "sum_columns", rows.dtype, center_dtype(rows.dtype))(
            ceil_div(n_parts * n_features, THREADS), THREADS, rows, weights, marks, n_rows, n_features, mean,
            n_parts, slots,
        )  # fmt: skip
        partial = partials.combine_slots(launcher, (1, n_features), slots, None, None, n_parts, last)
        return partials.on_host(launcher, partial)

    totals = sum_columns(None)
    mean = totals.means(np.zeros((1, n_features)), unit_norm=False)[0]
    from_end = int(device.to_host(last)[0])
    return Moments(
        n_valid=int(totals.counts[0]),
        first_omitted=n_rows - from_end if from_end else None,
        weight=float(totals.weights[0]),
        mean=mean,
        squared_deviations=sum_columns(device.to_device(mean)).sums[0],
    )
