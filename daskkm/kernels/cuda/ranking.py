"""The nearest few centres of each row."""

from __future__ import annotations

import numpy as np

from daskkm.kernels.cuda import bounds, products
from daskkm.kernels.cuda.launcher import THREADS, DeviceCenters, Launcher, ceil_div
from daskkm.kernels.cuda.rows import pairwise
from daskkm.kernels.cuda.tiers import MAX_LOW_DIM_FEATURES
from daskkm.protocols import Array, Assignment

ROOT_ROUNDINGS = 4  # the distances are stored as roots, and squared again


def estimate_two(launcher: Launcher, rows: Array, centers: DeviceCenters, fused: bool) -> Assignment:
    """For a start, at the cost of one matrix product. In few dimensions float16 is too coarse for that."""
    if MAX_LOW_DIM_FEATURES < rows.shape[1] <= bounds.MAX_PRODUCT_FEATURES:
        return products.ProductLabeller(launcher, rows, centers, fused).estimate_two()
    return rank(launcher, rows, centers.values, 2)


def rank(launcher: Launcher, rows: Array, centers: Array, count: int) -> Assignment:
    """Stores float64 distances for as many rows as fit the workspace, and selects from them."""
    empty, (n_rows, n_features), n_centers = launcher.device.empty, rows.shape, len(centers)
    labels, squares = empty((n_rows, count), np.int32), empty((n_rows, count), np.float64)
    tile_rows = min(n_rows, max(1, products.WORKSPACE_BYTES // (8 * n_centers)))
    tile = empty((tile_rows, n_centers), np.float64)
    errors = bounds.direct_errors(n_features, n_features + ROOT_ROUNDINGS, tile.dtype)
    for first in range(0, n_rows, tile_rows):
        part = rows[first : first + tile_rows]
        pairwise(launcher, part, centers, tile)
        launcher.kernel("select.cu", "select_nearest", rows.dtype, centers.dtype)(
            ceil_div(32 * len(part), THREADS), THREADS, part, *part.shape, centers, n_centers, tile, *errors,
            count, labels[first:], squares[first:],
        )  # fmt: skip
    return Assignment(labels, squares)
