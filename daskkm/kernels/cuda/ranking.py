"""The nearest few centres of each row."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from daskkm.kernels.cuda import bounds, products
from daskkm.kernels.cuda.launcher import THREADS, DeviceCenters, Launcher, ceil_div
from daskkm.kernels.cuda.tiers import MAX_LOW_DIM_FEATURES
from daskkm.protocols import Array, Assignment

LANES = 32
NO_SCORES = None, 0, None, None, None, 0.0, 0.0


def _multiplies(rows: Array) -> bool:
    """In few dimensions float16 is too coarse to tell centres apart."""
    return MAX_LOW_DIM_FEATURES < rows.shape[1] <= bounds.MAX_PRODUCT_FEATURES


def estimate_two(launcher: Launcher, rows: Array, centers: DeviceCenters, fused: bool) -> Assignment:
    """For a start, at the cost of one matrix product. No row's result depends on the other rows.

    The bits of CuPy's product do, so the portable path ranks exactly.
    """
    if fused and _multiplies(rows):
        return products.ProductLabeller(launcher, rows, centers, fused, products.MAX_SPLITS).estimate_two()
    return rank(launcher, rows, centers, 2, fused)


def rank(launcher: Launcher, rows: Array, centers: DeviceCenters, count: int, fused: bool) -> Assignment:
    """A matrix product shortlists the centres, unless there are few, and the defining sum decides."""
    empty, n_rows, n_centers = launcher.device.empty, len(rows), len(centers.values)
    labels, squares = empty((n_rows, count), np.int32), empty((n_rows, count), np.float64)
    capacity = min(count, ceil_div(n_centers, LANES))  # of the centres that each lane keeps
    row_bytes = 12 * LANES * capacity
    chunks: Iterable[tuple[slice, tuple]]
    if _multiplies(rows) and n_centers > LANES:
        chunks = products.ProductLabeller(launcher, rows, centers, fused).stored_scores(row_bytes)
    else:
        size = max(1, products.WORKSPACE_BYTES // row_bytes)
        chunks = ((slice(first, first + size), NO_SCORES) for first in range(0, n_rows, size))
    for span, scores in chunks:
        part = rows[span]
        shape = len(part), capacity, LANES
        launcher.kernel("select.cu", "select_nearest", rows.dtype, centers.values.dtype)(
            ceil_div(LANES * len(part), THREADS), THREADS, part, *part.shape, centers.values, n_centers,
            *scores, capacity, empty(shape, np.float64), empty(shape, np.int32), count, labels[span],
            squares[span],
        )  # fmt: skip
    return Assignment(labels, squares)
