"""Weighted sampling without replacement, by random keys that depend on a row's position alone."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from daskkm.kernels.cpu.compiler import kernel, read_only
from daskkm.kernels.cpu.exact import is_finite
from daskkm.kernels.cpu.pieces import PIECE_BYTES, gather
from daskkm.protocols import Draw, Rows

GOLDEN_GAMMA = 0x9E3779B97F4A7C15


@kernel
def _keys(state: Any, weights: Any, distances: Any, ceiling: float, offsets: Any, keys: Any) -> int:
    """List the rows whose key is at most the ceiling. An empty array stands for ones."""
    count = 0
    for row in range(len(keys)):
        state += np.uint64(GOLDEN_GAMMA)
        z = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        uniform = (np.int64((z ^ (z >> np.uint64(31))) >> np.uint64(11)) + 0.5) * 2.0**-53
        mass = (weights[row] if len(weights) else 1.0) * (distances[row] if len(distances) else 1.0)
        # −log(u) ≥ 1 − u, so under a low ceiling few rows need the logarithm.
        if mass > 0 and 0.999 * (1 - uniform) / mass <= ceiling:
            offsets[count], keys[count] = row, -math.log(uniform) / mass
            count += keys[count] <= ceiling
    return count


def _smallest(keys: np.ndarray, count: int) -> np.ndarray:
    """The first ``count`` indices of a stable sort."""
    if 0 < count < len(keys):
        kept = np.flatnonzero(keys <= np.partition(keys, count - 1)[count - 1])
    else:
        kept = np.arange(len(keys))
    order = kept[keys[kept].argsort()]  # several times faster than the stable sort, and ties are rare
    ordered = keys[order]
    if (ordered[1:] == ordered[:-1]).any():
        order = kept[keys[kept].argsort(kind="stable")]
    return order[:count]


@kernel
def _mark_finite(rows: Any, offsets: Any, valid: Any) -> None:
    for place in range(len(offsets)):
        valid[place] = is_finite(rows, offsets[place])


def _are_valid(rows: Rows, offsets: np.ndarray) -> np.ndarray:
    valid, stored = np.ones(len(offsets), bool), rows.values
    if rows.preparation.is_identity and stored.dtype in (np.float32, np.float64):
        _mark_finite(read_only(stored), offsets, valid)
    elif not rows.preparation.is_identity or stored.dtype.kind == "f":
        step = max(1, PIECE_BYTES // (8 * stored.shape[1]))
        for start in range(0, len(offsets), step):
            prepared = read_only(gather(rows, offsets[start : start + step]))
            _mark_finite(prepared, np.arange(len(prepared)), valid[start : start + step])
    return valid


def draw_rows(
    rows: Rows, distances: np.ndarray | None, seed: int, first_row: int, count: int, ceiling: float
) -> Draw:
    state = np.uint64((int(seed) + int(first_row) * GOLDEN_GAMMA) % 2**64)
    factors = [
        read_only(np.empty(0) if each is None else each, np.float64) for each in (rows.weights, distances)
    ]
    offsets, keys = np.empty(len(rows.values), np.int64), np.empty(len(rows.values))
    n_listed = _keys(state, *factors, float(ceiling), offsets, keys)
    offsets, keys = offsets[:n_listed], keys[:n_listed]

    order = _smallest(keys, count)
    if not _are_valid(
        rows, offsets[order]
    ).all():  # most blocks omit nothing, and only the drawn rows are read
        valid = _are_valid(rows, offsets)
        offsets, keys = offsets[valid], keys[valid]
        order = _smallest(keys, count)
    offsets = offsets[order]
    weights, distances = (each[offsets] if len(each) else np.ones(len(offsets)) for each in factors)
    return Draw(offsets, keys[order], weights, distances)
