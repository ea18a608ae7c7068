"""Distances from float64 differences: those that are reported, and those that define a label."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from daskkm.kernels.cpu.compiler import aligned_zeros, inlined, kernel, round_up, routine
from daskkm.kernels.cpu.vectors import (
    element,
    fill,
    float64_zeros,
    lane_minimum,
    lane_sum,
    load,
    load_first,
    minimum,
    multiply_add,
    prefetch,
    store,
    where,
)

# Both widths are the same on every processor, so that unlike workers give the same bits.
OCTET, STRIP = 8, 16
octet_zeros, strip_zeros = float64_zeros(OCTET), float64_zeros(STRIP)


def widened(centers: np.ndarray) -> np.ndarray:
    """Float64 centres, padded with zeros to whole octets."""
    wide = aligned_zeros((len(centers), round_up(centers.shape[1], OCTET)), np.float64)
    wide[:, : centers.shape[1]] = centers
    return wide


def as_strips(centers: np.ndarray) -> np.ndarray:
    """(strip, feature, centre in the strip), filled up with centres at infinity."""
    padded = np.full((round_up(len(centers), STRIP), centers.shape[1]), np.inf, centers.dtype)
    padded[: len(centers)] = centers
    strips = aligned_zeros(padded.shape, padded.dtype).reshape(-1, centers.shape[1], STRIP)
    strips[:] = padded.reshape(-1, STRIP, centers.shape[1]).transpose(0, 2, 1)
    return strips


@inlined
def is_finite(rows: Any, row: int) -> bool:
    n_features = rows.shape[1]
    total = zeros = strip_zeros()
    for feature in range(0, n_features, STRIP):
        total = total + load_first(zeros, rows, row * n_features + feature, n_features - feature) * 0
    return lane_sum(total) == 0


@inlined
def squared_distance(rows: Any, row: int, wide: Any, label: int, ahead: int) -> float:
    """The one source of reported distances. Meanwhile it fetches half a row from position ``ahead``."""
    n_features = rows.shape[1]
    start, center, whole = row * n_features, label * wide.shape[1], n_features & -STRIP
    even = odd = zeros = octet_zeros()
    for feature in range(0, whole, STRIP):
        prefetch(rows, ahead + (feature >> 1))
        low = load(zeros, rows, start + feature) - load(zeros, wide, center + feature)
        high = load(zeros, rows, start + feature + OCTET) - load(zeros, wide, center + feature + OCTET)
        even, odd = multiply_add(low, low, even), multiply_add(high, high, odd)
    for feature in range(whole, n_features, OCTET):
        low = load_first(zeros, rows, start + feature, n_features - feature) - load(
            zeros, wide, center + feature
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
def exact_label(rows: Any, row: int, strips: Any, lane_numbers: Any) -> int:
    """The definition itself, for a finite row."""
    best_first = strip_zeros()
    best = infinity = fill(best_first, np.inf)
    for strip in range(len(strips)):
        distances = _defining_distances(rows, row, strips, strip)
        best_first = where(distances < best, strip * STRIP, best_first)
        best = minimum(distances, best)
    labels = best_first + load(best, lane_numbers, 0)
    return int(lane_minimum(where(best <= lane_minimum(best), labels, infinity)))


@kernel
def fill_pairwise(rows: Any, strips: Any, squares: Any, out: Any) -> None:
    for row in range(len(rows)):
        for strip in range(len(strips)):
            store(squares, strip * STRIP, _defining_distances(rows, row, strips, strip))
        finite = is_finite(rows, row)
        for center in range(out.shape[1]):
            out[row, center] = math.sqrt(squares[center]) if finite else np.nan
