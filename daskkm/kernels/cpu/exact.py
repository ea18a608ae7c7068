"""Distances from float64 differences: those that are reported, and those that define a label."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from daskkm.kernels.cpu.compiler import aligned_zeros, inlined, kernel, round_up, routine
from daskkm.kernels.cpu.vectors import (
    element,
    float64_zeros,
    lane_sum,
    load,
    load_first,
    multiply_add,
    prefetch,
    store,
)

# Both widths are the same on every processor, so that unlike workers give the same bits.
OCTET, STRIP = 8, 16
octet_zeros, strip_zeros = float64_zeros(OCTET), float64_zeros(STRIP)


def as_strips(centers: np.ndarray) -> np.ndarray:
    """(strip, feature, centre in the strip), filled up with centres at infinity."""
    n_whole, n_left = divmod(len(centers), STRIP)
    shape = round_up(len(centers), STRIP), centers.shape[1]
    strips = aligned_zeros(shape, centers.dtype).reshape(-1, centers.shape[1], STRIP)
    strips[:n_whole] = centers[: n_whole * STRIP].reshape(n_whole, STRIP, shape[1]).transpose(0, 2, 1)
    strips[n_whole:] = np.inf
    strips[n_whole:, :, :n_left] = centers[n_whole * STRIP :].T
    return strips


@inlined
def is_finite(rows: Any, row: int) -> bool:
    n_features = rows.shape[1]
    total = zeros = strip_zeros()
    for feature in range(0, n_features, STRIP):
        total = total + load_first(zeros, rows, row * n_features + feature, n_features - feature) * 0
    return lane_sum(total) == 0


@inlined
def squared_distance(rows: Any, row: int, points: Any, label: int, ahead: int) -> float:
    """The one source of reported distances. Meanwhile it fetches half a row from position ``ahead``."""
    n_features = rows.shape[1]
    start, center, whole = row * n_features, label * points.shape[1], n_features & -STRIP
    even = odd = zeros = octet_zeros()
    for feature in range(0, whole, STRIP):
        prefetch(rows, ahead + (feature >> 1))
        low = load(zeros, rows, start + feature) - load(zeros, points, center + feature)
        high = load(zeros, rows, start + feature + OCTET) - load(zeros, points, center + feature + OCTET)
        even, odd = multiply_add(low, low, even), multiply_add(high, high, odd)
    for feature in range(whole, n_features, OCTET):
        low = load_first(zeros, rows, start + feature, n_features - feature) - load(
            zeros, points, center + feature
        )
        even = multiply_add(low, low, even)
    return lane_sum(even + odd)


@inlined
def _defining_distances(rows: Any, row: int, strips: Any, strip: int) -> Any:
    """To one strip of centres: in feature order, with each square rounded before it is added."""
    n_features, total = rows.shape[1], strip_zeros()
    for feature in range(n_features):
        coordinates = load(total, strips, (strip * n_features + feature) * STRIP)
        difference = coordinates - element(rows, row * n_features + feature)
        total = total + difference * difference
    return total


@routine
def defining_distance(rows: Any, row: int, points: Any, center: int) -> float:
    """The definition itself, for one pair."""
    n_features, total = rows.shape[1], 0.0
    for feature in range(n_features):
        coordinate = np.float64(element(points, center * points.shape[1] + feature))
        difference = coordinate - element(rows, row * n_features + feature)
        total += difference * difference
    return total


@kernel
def fill_distances(rows: Any, points: Any, labels: Any, out: Any) -> None:
    """To the centres of ``labels``, which has a row for each row. NaN where there is no label."""
    for row in range(len(labels)):
        for at in range(labels.shape[1]):
            label = labels[row, at]
            ahead = (row + 1) * rows.shape[1]
            out[row, at] = np.nan if label < 0 else squared_distance(rows, row, points, label, ahead)


@kernel
def fill_pairwise(rows: Any, strips: Any, squares: Any, out: Any) -> None:
    for row in range(len(rows)):
        for strip in range(len(strips)):
            store(squares, strip * STRIP, _defining_distances(rows, row, strips, strip))
        finite = is_finite(rows, row)
        for center in range(out.shape[1]):
            out[row, center] = math.sqrt(squares[center]) if finite else np.nan
