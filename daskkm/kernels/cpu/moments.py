"""The weighted mean and squared deviations of a block: two passes over each tile, merged as by Chan et al."""

from __future__ import annotations

from typing import Any

import numpy as np

from daskkm.kernels.cpu.compiler import kernel, round_up, routine
from daskkm.kernels.cpu.exact import STRIP, is_finite, strip_zeros
from daskkm.kernels.cpu.pieces import pieces
from daskkm.kernels.cpu.vectors import element, lane_sum, load, load_first, multiply_add, prefetch, store
from daskkm.protocols import Moments, Rows, center_dtype


@routine
def _sum_tile(rows: Any, weights: Any, members: Any, count: int, sums: Any) -> bool:
    """Returns whether the sums are finite, which they cannot be unless every row is."""
    n_features = rows.shape[1]
    probe = zeros = strip_zeros()
    for feature in range(0, n_features, STRIP):
        total = zeros
        for place in range(count):
            row = element(members, place)
            part = load_first(zeros, rows, row * n_features + feature, n_features - feature)
            total = multiply_add(part, element(weights, row), total)
        store(sums, feature, total)
        probe = probe + total * 0
    return lane_sum(probe) == 0


@kernel
def _fold(rows: Any, weights: Any, weight: float, members: Any, sums: Any, mean: Any, deviations: Any) -> Any:
    """Merge the rows into moments of the given weight. Returns the new weight, n_valid and first_omitted."""
    (n_rows, n_features), zeros = rows.shape, strip_zeros()
    n_valid, first_omitted = 0, -1
    for start in range(0, n_rows, len(members)):
        count = min(len(members), n_rows - start)
        ahead = (start + count) * n_features
        for place in range(count):
            members[place] = start + place
        if not _sum_tile(rows, weights, members, count, sums):
            stop, count = start + count, 0
            for row in range(start, stop):
                if is_finite(rows, row):
                    members[count] = row
                    count += 1
                elif first_omitted < 0:
                    first_omitted = row
            _sum_tile(rows, weights, members, count, sums)
        n_valid += count
        tile_weight = 0.0
        for place in range(count):
            tile_weight += element(weights, element(members, place))
        if tile_weight == 0:
            continue

        share = tile_weight / (weight + tile_weight)
        for feature in range(n_features):
            sums[feature] /= tile_weight
        for feature in range(0, n_features, STRIP):
            tile_mean, total = load(zeros, sums, feature), zeros
            for place in range(count):
                prefetch(rows, ahead)
                ahead += min(STRIP, n_features - feature)
                row = element(members, place)
                part = load_first(zeros, rows, row * n_features + feature, n_features - feature) - tile_mean
                total = multiply_add(part * element(weights, row), part, total)
            gap = tile_mean - load(zeros, mean, feature)
            store(mean, feature, load(zeros, mean, feature) + gap * share)
            store(
                deviations, feature, load(zeros, deviations, feature) + total + gap * (weight * share) * gap
            )
        weight += tile_weight
    return weight, n_valid, first_omitted


def block_moments(rows: Rows) -> Moments:
    n_features = rows.values.shape[1]
    members = np.empty(min(max(16, 4096 // n_features), 256), np.int64)
    sums, mean, deviations = np.zeros((3, round_up(n_features, STRIP)))
    weight, n_valid, first_omitted = 0.0, 0, None
    for span, values, weights in pieces(rows, center_dtype(rows.values.dtype)):
        weight, n_finite, omitted = _fold(values, weights, weight, members, sums, mean, deviations)
        n_valid += n_finite
        if first_omitted is None and omitted >= 0:
            first_omitted = span.start + omitted
    return Moments(n_valid, first_omitted, weight, mean[:n_features].copy(), deviations[:n_features].copy())
