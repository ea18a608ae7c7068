"""Launches one step of the start's moving averages."""

from __future__ import annotations

import numpy as np

from daskkm.kernels.cuda.launcher import THREADS, Launcher, ceil_div
from daskkm.kernels.cuda.products import WORKSPACE_BYTES
from daskkm.protocols import Array

WARPS = THREADS // 32


def follow(
    launcher: Launcher,
    rows: Array,
    order: np.ndarray,
    weights: np.ndarray,
    edges: np.ndarray,
    old: tuple[Array, Array, np.ndarray],
    rate: float,
    unit_norm: bool,
) -> tuple[Array, Array, np.ndarray]:
    device, (centers, axes, averages) = launcher.device, old
    n_centers, n_features = centers.shape
    affordable = max(1, WORKSPACE_BYTES // (WARPS * 24 * n_features))
    n_blocks = min(affordable, launcher.strided_grid(ceil_div(n_centers, WARPS)))
    new = [device.empty(each.shape, each.dtype) for each in old]
    order, weights, edges, averages = map(device.to_device, (order, weights, edges, averages))
    launcher.kernel("follow.cu", "follow", real=centers.dtype)(
        n_blocks, THREADS, rows, n_features, order, weights, edges, n_centers, centers, axes, averages,
        float(rate), int(unit_norm), device.empty((n_blocks * WARPS, 3, n_features), np.float64), *new,
    )  # fmt: skip
    return new[0], new[1], device.to_host(new[2])
