"""Chooses a regime by shape, and takes a block through the tiers that make its labels exact."""

from __future__ import annotations

import numpy as np

from daskkm.kernels.cuda import bounds, few_centers
from daskkm.kernels.cuda.launcher import N_BLOCK_COUNTERS, THREADS, DeviceCenters, Launcher, ceil_div
from daskkm.kernels.cuda.one_read import OneRead
from daskkm.kernels.cuda.products import ProductLabeller
from daskkm.protocols import Array

MAX_LOW_DIM_FEATURES = 12
TILE_SIDE = 64


def plan_one_read(launcher: Launcher, rows: Array, centers: DeviceCenters, fused: bool) -> OneRead | None:
    return OneRead.plan(launcher, rows, centers.values) if fused else None


def label_rows(launcher: Launcher, rows: Array, centers: DeviceCenters, fused: bool) -> tuple[Array, Array]:
    """The exact labels, and the block's counters."""
    device, values = launcher.device, centers.values
    n_rows, n_features = rows.shape
    labels = device.empty(n_rows, np.int32)
    if one_read := plan_one_read(launcher, rows, centers, fused):
        counters = device.zeros(N_BLOCK_COUNTERS, np.int32)
        one_read.launch(launcher, rows, values, counters, labels=labels)
        return labels, counters

    for_scan = device.empty(n_rows, np.int32)
    errors = bounds.direct_errors(n_features, n_features, values.dtype)
    if fused and n_features <= MAX_LOW_DIM_FEATURES:
        counters = device.zeros(N_BLOCK_COUNTERS, np.int32)
        launcher.kernel("low_dim.cu", "label_low_dim", rows.dtype, values.dtype, FEATURES=n_features)(
            ceil_div(n_rows, 256), 128, rows, n_rows, values, len(values), *errors, labels, for_scan, counters
        )
    else:
        if fused and few_centers.fits(launcher, values):
            for_tiles = device.empty(n_rows, np.int32)
            counters = few_centers.label(launcher, rows, centers, labels, for_tiles)
        elif n_features <= bounds.MAX_PRODUCT_FEATURES:
            labeller = ProductLabeller(launcher, rows, centers, fused)
            for_tiles, counters = device.empty(n_rows, np.int32), device.zeros(labeller.n_counters, np.int32)
            labeller.label(labels, for_tiles, counters)
        else:
            for_tiles, counters = None, device.zeros(N_BLOCK_COUNTERS, np.int32)
        launcher.kernel("tiles.cu", "label_by_tiles", rows.dtype, values.dtype)(
            launcher.strided_grid(ceil_div(n_rows, TILE_SIDE)), THREADS, rows, n_rows, n_features, values,
            len(values), for_tiles, *errors, labels, for_scan, counters,
        )  # fmt: skip
    launcher.kernel("recheck.cu", "scan_centers", rows.dtype, values.dtype)(
        launcher.strided_grid(n_rows),
        THREADS,
        rows,
        n_features,
        values,
        len(values),
        for_scan,
        counters,
        labels,
    )
    return labels, counters
