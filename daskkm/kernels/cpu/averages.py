"""One step of the start's moving averages, on the host, for a range of clusters."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from daskkm.kernels.cpu.compiler import aligned_zeros, inlined, kernel, read_only, round_up
from daskkm.kernels.cpu.exact import STRIP, strip_zeros
from daskkm.kernels.cpu.vectors import element, lane_sum, load, load_first, multiply_add, prefetch, store
from daskkm.protocols import Array
from daskkm.protocols.rows import is_sparse

_CENTER, _AXIS, _OFFSET, _SUM, _PULL = range(5)  # the rows of the scratch table


@inlined
def _part(table: Any, row: int, at: int) -> Any:
    left, start = table.shape[1] - at, row * table.shape[1] + at
    return (
        load(strip_zeros(), table, start) if left >= STRIP else load_first(strip_zeros(), table, start, left)
    )


@inlined
def _norm(scratch: Any, row: int) -> float:
    squares = strip_zeros()
    for at in range(0, scratch.shape[1], STRIP):
        squares = multiply_add(_part(scratch, row, at), _part(scratch, row, at), squares)
    return math.sqrt(lane_sum(squares))


@kernel
def _follow(batch: Any, edges: Any, old: Any, new: Any, rate: float, unit_norm: bool, scratch: Any) -> None:
    (rows, order, weights, starts, columns, values), (centers, axes) = batch, old
    (new_centers, new_axes, masses, spreads, pulls), is_dense = new, len(starts) == 0
    zeros, padded, n_features = strip_zeros(), scratch.shape[1], rows.shape[1]
    for cluster in range(len(centers)):
        kept_pull = (1 - rate) * pulls[cluster]
        for at in range(0, padded, STRIP):
            axis = _part(axes, cluster, at)
            store(scratch, _CENTER * padded + at, _part(centers, cluster, at))
            store(scratch, _AXIS * padded + at, axis)
            store(scratch, _SUM * padded + at, zeros)
            store(scratch, _PULL * padded + at, axis * kept_pull)
        mass, spread, has_axis = (1 - rate) * masses[cluster], (1 - rate) * spreads[cluster], kept_pull > 0
        for place in range(edges[cluster], edges[cluster + 1]):
            row, ahead = element(order, place), element(order, min(place + 1, len(order) - 1)) * n_features
            along = zeros
            for at in range(0, padded, STRIP):
                prefetch(rows, ahead * is_dense + at)
                offset = _part(rows, row * is_dense, at) - _part(scratch, _CENTER, at)
                store(scratch, _OFFSET * padded + at, offset)
                along = multiply_add(offset, _part(scratch, _AXIS, at), along)
            weight, length = rate * element(weights, row), lane_sum(along)
            if not is_dense:
                for entry in range(starts[row], starts[row + 1]):
                    scratch[_OFFSET, columns[entry]] += values[entry]
                    length += values[entry] * scratch[_AXIS, columns[entry]]
            mass, spread = mass + weight, spread + weight * length * length * has_axis
            if not has_axis:  # the first row that is off the centre gives one, and is no sign of a spread
                length = _norm(scratch, _OFFSET)
                has_axis = length > 0
                for at in range(0, padded if has_axis else 0, STRIP):
                    store(scratch, _AXIS * padded + at, _part(scratch, _OFFSET, at) * (1 / length))
            for at in range(0, padded, STRIP):
                offset = _part(scratch, _OFFSET, at)
                store(scratch, _SUM * padded + at, multiply_add(offset, weight, _part(scratch, _SUM, at)))
                store(
                    scratch,
                    _PULL * padded + at,
                    multiply_add(offset, weight * length, _part(scratch, _PULL, at)),
                )

        share, pull = 1 / mass if mass > 1e-300 else 0.0, _norm(scratch, _PULL)
        for at in range(0, padded, STRIP):
            center = multiply_add(_part(scratch, _SUM, at), share, _part(scratch, _CENTER, at))
            store(scratch, _CENTER * padded + at, center)
        length = _norm(scratch, _CENTER) if unit_norm else 1.0
        pull = pull if 1e-300 < pull < np.inf else 0.0
        scale, turn = 1 / length if length > 0 else 1.0, 1 / pull if pull else 0.0
        for feature in range(n_features):
            new_centers[cluster, feature] = scratch[_CENTER, feature] * scale
        for feature in range(n_features):
            new_axes[cluster, feature] = scratch[_PULL, feature] * turn if pull else 0.0
        masses[cluster], spreads[cluster], pulls[cluster] = mass, spread, pull


def follow(
    rows: Array,
    order: np.ndarray,
    weights: np.ndarray,
    edges: np.ndarray,
    old: tuple[np.ndarray, np.ndarray],
    new: tuple[np.ndarray, ...],
    rate: float,
    unit_norm: bool,
) -> None:
    """Cluster i has the rows ``order[edges[i] : edges[i + 1]]``, and adds them in that order.

    ``old`` is the centres and their unit axes. ``new`` is those two to fill, and three averages to update: of
    the weight, of weight × the squared offset along the axis, and the length of the power step's vector.
    """
    scratch = aligned_zeros((5, round_up(rows.shape[1], STRIP)), np.float64)
    starts, columns, values = np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, rows.dtype)
    if is_sparse(rows):  # a row of zeros, to which the kernel adds each row's values
        starts, columns, values = rows.indptr.astype(np.int64), rows.indices.astype(np.int64), rows.data
        rows = np.zeros((1, rows.shape[1]), rows.dtype)
    batch = tuple(map(read_only, (rows, order, weights, starts, columns, values)))
    _follow(batch, read_only(edges), tuple(map(read_only, old)), new, rate, unit_norm, scratch)
