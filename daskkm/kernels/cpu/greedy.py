"""Steps of greedy k-means++ on a pool of rows, from float64 differences."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from daskkm.kernels.cpu.compiler import aligned_zeros, inlined, kernel, read_only, round_up, routine
from daskkm.kernels.cpu.scan import pack_panel, register_lanes
from daskkm.kernels.cpu.vectors import (
    element,
    float64_zeros,
    lane_bits,
    lane_sum,
    load,
    maximum,
    minimum,
    multiply_add,
    store,
)

BAND = 32  # rows taken together; the same on every processor, because it fixes the order of sums
band_zeros = float64_zeros(BAND)
MOST_PACKED_BYTES = 2**25  # a larger pool is transposed a band at a time in each step, and not kept


class Pool(NamedTuple):
    """All arrays for rows are padded to whole bands, with no weight."""

    rows: np.ndarray
    weights: np.ndarray
    nearest: np.ndarray
    potentials: np.ndarray  # of each band
    panels: np.ndarray  # of every band, or scratch for one
    starts: np.ndarray
    no_shift: np.ndarray


class Candidates(NamedTuple):
    """Padded to whole pairs."""

    rows: np.ndarray
    points: np.ndarray  # float64
    gains: np.ndarray  # by how much each would lower the potential
    bands: np.ndarray  # the bands in which it would
    n_bands: np.ndarray


@routine
def _pack_band(pool: Pool, band: int, at: int) -> None:
    n_rows, n_features = pool.rows.shape
    for lane in range(BAND):
        pool.starts[lane] = min(band * BAND + lane, n_rows - 1) * n_features
    pack_panel(pool.rows, pool.starts, len(pool.starts), pool.no_shift, pool.panels, at)


@inlined
def _band_distances(pool: Pool, band: int, points: Any, first: int, second: int) -> Any:
    n_features, at = points.shape[1], band * pool.panels.shape[1] if len(pool.panels) > 1 else 0
    to_first = to_second = zeros = band_zeros()
    for feature in range(n_features):
        column = load(zeros, pool.panels, at + feature * BAND)
        left = column - element(points, first * n_features + feature)
        right = column - element(points, second * n_features + feature)
        to_first, to_second = multiply_add(left, left, to_first), multiply_add(right, right, to_second)
    return to_first, to_second


@routine
def _find_row(pool: Pool, running: Any, target: float) -> int:
    """The first row whose running sum exceeds the target or, after rounding, the last with any mass."""
    band, last = 0, len(running) - 1
    while band < last:
        middle = (band + last) // 2
        if running[middle] > target or running[middle] == running[-1]:
            last = middle
        else:
            band = middle + 1
    total, found = running[band - 1] if band else 0.0, band * BAND
    for row in range(band * BAND, (band + 1) * BAND):
        mass = pool.weights[row] * pool.nearest[row]
        if mass > 0:
            total, found = total + mass, row
            if total > target:
                break
    return found


@routine
def _measure_gains(pool: Pool, candidates: Candidates) -> None:
    zeros = band_zeros()
    for band in range(len(pool.potentials)):
        if len(pool.panels) == 1:
            _pack_band(pool, band, np.intp(0))
        nearest = load(zeros, pool.nearest, band * BAND)
        for first in range(0, len(candidates.rows), 2):
            for side, distances in enumerate(
                _band_distances(pool, band, candidates.points, first, first + 1)
            ):
                if lane_bits(distances < nearest):
                    gains = maximum(nearest - distances, 0) * load(zeros, pool.weights, band * BAND)
                    candidate = first + side
                    candidates.gains[candidate] += lane_sum(gains)
                    candidates.bands[candidate, candidates.n_bands[candidate]] = band
                    candidates.n_bands[candidate] += 1


@kernel
def _steps(pool: Pool, candidates: Candidates, uniforms: Any, floor: float, running: Any, chosen: Any) -> int:
    zeros, n_candidates = band_zeros(), uniforms.shape[1]
    for band in range(len(running)):
        masses = load(zeros, pool.weights, band * BAND) * load(zeros, pool.nearest, band * BAND)
        pool.potentials[band] = lane_sum(masses)
        if len(pool.panels) > 1:
            _pack_band(pool, band, band * pool.panels.shape[1])

    for step in range(len(uniforms)):
        potential = 0.0
        for band in range(len(running)):
            potential += pool.potentials[band]
            running[band] = potential
        if potential <= floor:
            return step
        for candidate in range(len(candidates.rows)):
            row = _find_row(pool, running, uniforms[step, min(candidate, n_candidates - 1)] * potential)
            candidates.rows[candidate], candidates.gains[candidate], candidates.n_bands[candidate] = row, 0, 0
            for feature in range(pool.rows.shape[1]):
                candidates.points[candidate, feature] = pool.rows[row, feature]
        _measure_gains(pool, candidates)
        best: Any = np.intp(0)  # not a literal, for which Numba would compile callees again
        for candidate in range(1, n_candidates):
            if candidates.gains[candidate] > candidates.gains[best]:
                best = candidate
        chosen[step] = candidates.rows[best]

        for place in range(candidates.n_bands[best]):
            band = candidates.bands[best, place]
            if len(pool.panels) == 1:
                _pack_band(pool, band, np.intp(0))
            distances = _band_distances(pool, band, candidates.points, best, best)[0]
            nearest = minimum(distances, load(zeros, pool.nearest, band * BAND))
            store(pool.nearest, band * BAND, nearest)
            pool.potentials[band] = lane_sum(load(zeros, pool.weights, band * BAND) * nearest)
    return len(uniforms)


def greedy_steps(
    rows: np.ndarray, weights: np.ndarray, nearest: np.ndarray, uniforms: np.ndarray, floor: float
) -> np.ndarray:
    (n_rows, n_features), dtype = rows.shape, rows.dtype
    chosen = np.empty(len(uniforms) if n_rows else 0, np.int64)
    if not len(chosen):
        return chosen
    n_bands, padded_features = -(-n_rows // BAND), round_up(n_features, register_lanes(dtype))
    padded_weights, padded_nearest = aligned_zeros((2, n_bands * BAND), np.float64)
    padded_weights[:n_rows], padded_nearest[:n_rows] = weights, nearest

    # Panels overlap: each band's padding is overwritten by the next band, and the last has room to spare.
    n_panels = n_bands if rows.nbytes <= MOST_PACKED_BYTES else 1
    panels = aligned_zeros((n_panels + padded_features // n_features, n_features * BAND), dtype)[:n_panels]
    starts, no_shift = np.empty(BAND, np.int64), np.zeros(padded_features, dtype)
    pool = Pool(read_only(rows), padded_weights, padded_nearest, np.empty(n_bands), panels, starts, no_shift)
    count = round_up(uniforms.shape[1], 2)
    candidates = Candidates(
        np.empty(count, np.int64),
        np.empty((count, n_features)),
        np.empty(count),
        np.empty((count, n_bands), np.int64),
        np.empty(count, np.int64),
    )
    return chosen[
        : _steps(pool, candidates, read_only(uniforms, np.float64), float(floor), np.empty(n_bands), chosen)
    ]
