"""Launches the tensor-core kernel for centres that all fit in shared memory."""

from __future__ import annotations

import numpy as np

from daskkm.kernels.cuda import bounds
from daskkm.kernels.cuda.launcher import N_BLOCK_COUNTERS, DeviceCenters, Launcher, ceil_div, round_up
from daskkm.kernels.cuda.operands import MAX_CANDIDATES, center_operands, settle_candidates
from daskkm.protocols import Array

MAX_CENTERS = 256
MAX_SHARED_BYTES = 100_000
STATIC_SHARED_BYTES = 1024
MAX_LISTED_ROWS = 1 << 20
THREADS = 128
BLOCK_ROWS = 64


def _padded_centers(n_centers: int) -> int:
    return round_up(n_centers, 32 if n_centers <= 128 else 64)


def _shared_bytes(n_centers: int, n_features: int) -> int:
    return 2 * _padded_centers(n_centers) * round_up(n_features, 32)


def fits(launcher: Launcher, centers: Array) -> bool:
    available = min(MAX_SHARED_BYTES, launcher.device.max_shared_bytes - STATIC_SHARED_BYTES)
    return len(centers) <= MAX_CENTERS and _shared_bytes(*centers.shape) <= available


def label(launcher: Launcher, rows: Array, centers: DeviceCenters, labels: Array, for_tiles: Array) -> Array:
    """Leaves the rows that it cannot decide in ``for_tiles``, and returns the block's counters."""
    device, values = launcher.device, centers.values
    prepared, capacity = center_operands(launcher, centers, halves=True), min(len(rows), MAX_LISTED_ROWS)
    counters = device.zeros(N_BLOCK_COUNTERS + 1, np.int32)
    doubtful = device.empty(capacity, np.int32)
    candidates = device.empty((capacity, 1 + MAX_CANDIDATES), np.int32)
    # Each thread block stages the centres once, so there are few: whole waves of two or three at a time.
    n_blocks = min(ceil_div(len(rows), BLOCK_ROWS), 12 * device.n_multiprocessors)
    padded = _padded_centers(len(values))
    launcher.kernel("score_few.cu", "score_few", rows.dtype, values.dtype, CENTERS=padded)(
        n_blocks, THREADS, rows, *rows.shape, prepared.scaling, prepared.operands.view(np.uint8), len(values),
        prepared.biases, prepared.extremes, *bounds.product_errors(rows.shape[1], False), labels, capacity,
        doubtful, candidates, for_tiles, counters, shared_bytes=_shared_bytes(*values.shape),
    )  # fmt: skip
    n_doubtful = counters[N_BLOCK_COUNTERS:]
    settle_candidates(launcher, rows, values, doubtful, n_doubtful, candidates, labels, for_tiles, counters)
    return counters
