"""What the labellers that use matrix products share: the centres as operands, and the float64 recheck."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from daskkm.kernels.cuda import bounds
from daskkm.kernels.cuda.launcher import THREADS, DeviceCenters, Launcher, ceil_div, round_up, row_lanes
from daskkm.protocols import Array

# As in layout.cuh.
SLAB_FEATURES = 64
TILE_ROWS = 128
TILE_CENTERS = 256
MAX_CANDIDATES = 16
FIRST_SHIFT = 8


@dataclass(frozen=True, eq=False)
class CenterOperands:
    halves: bool
    scaling: Array
    extremes: Array
    operands: Array
    biases: Array


def empty_operands(launcher: Launcher, n_rows: int, n_features: int, halves: bool) -> Array:
    if halves:
        return launcher.device.empty((n_rows, round_up(n_features, SLAB_FEATURES)), np.float16)
    return launcher.device.empty((n_rows, n_features), np.float32)


def center_operands(launcher: Launcher, centers: DeviceCenters, halves: bool) -> CenterOperands:
    if centers.operands is not None and centers.operands.halves == halves:
        return centers.operands
    empty, values = launcher.device.empty, centers.values
    (n_centers, n_features), real = values.shape, values.dtype
    height = TILE_CENTERS if halves else 4
    padded = round_up(n_centers, height)
    scaling, extremes = empty(FIRST_SHIFT + round_up(n_features, 8), real), empty(2, np.int32)
    launcher.kernel("scaling.cu", "find_scaling", real=real)(
        1, THREADS, values, *values.shape, scaling, extremes
    )
    operands, biases = empty_operands(launcher, padded, n_features, halves), empty(padded, np.float32)
    launcher.kernel("operands.cu", "make_operands", real, real, HALVES=int(halves))(
        ceil_div(8 * padded, THREADS), THREADS, values, *values.shape, None, None, scaling, height, operands,
        None, biases, extremes,
    )  # fmt: skip
    centers.operands = CenterOperands(halves, scaling, extremes, operands, biases)
    return centers.operands


def settle_candidates(
    launcher: Launcher,
    rows: Array,
    centers: Array,
    doubtful: Array,
    n_doubtful: Array,
    candidates: Array,
    labels: Array,
    for_tiles: Array,
    counters: Array,
) -> None:
    n_features, capacity = rows.shape[1], len(doubtful)
    lanes = row_lanes(n_features)
    errors = bounds.direct_errors(n_features, n_features + 5, np.dtype(np.float64))
    launcher.kernel("recheck.cu", "settle_candidates", rows.dtype, centers.dtype)(
        launcher.strided_grid(ceil_div(lanes * capacity, THREADS)), THREADS, rows, n_features, centers, lanes,
        *errors, doubtful, n_doubtful, capacity, candidates, labels, for_tiles, counters,
    )  # fmt: skip
