"""Steps of greedy k-means++ on a pool of rows, from float64 differences."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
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
from daskkm.protocols.stopping import check_stop

BAND = 32  # rows taken together; the same on every processor, because it fixes the order of sums
band_zeros = float64_zeros(BAND)
MOST_PACKED_BYTES = 2**22  # a larger pool is transposed a band at a time in each step, and not kept
N_SHARES = 16  # of the pool, each with sums of its own, so that the number of threads changes no bit
THREADED_OPERATIONS = 2**22  # a smaller step takes less time than waking the threads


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
    gains: np.ndarray  # (share, candidate): by how much it would lower the potential
    lowers: np.ndarray  # (band, candidate): whether it would there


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


@kernel
def _measure_gains(pool: Pool, candidates: Candidates, first_share: int, stride: int) -> None:
    zeros, n_bands = band_zeros(), len(pool.potentials)
    for share in range(first_share, N_SHARES, stride):
        candidates.gains[share] = 0
        for band in range(share * n_bands // N_SHARES, (share + 1) * n_bands // N_SHARES):
            if len(pool.panels) == 1:
                _pack_band(pool, band, np.intp(0))
            nearest = load(zeros, pool.nearest, band * BAND)
            for first in range(0, len(candidates.rows), 2):
                pair = _band_distances(pool, band, candidates.points, first, first + 1)
                for side, distances in enumerate(pair):
                    lowers = candidates.lowers[band, first + side] = lane_bits(distances < nearest) != 0
                    if lowers:
                        gains = maximum(nearest - distances, 0) * load(zeros, pool.weights, band * BAND)
                        candidates.gains[share, first + side] += lane_sum(gains)


@kernel
def _begin(pool: Pool) -> None:
    zeros = band_zeros()
    for band in range(len(pool.potentials)):
        masses = load(zeros, pool.weights, band * BAND) * load(zeros, pool.nearest, band * BAND)
        pool.potentials[band] = lane_sum(masses)
        if len(pool.panels) > 1:
            _pack_band(pool, band, band * pool.panels.shape[1])


@kernel
def _draw_candidates(pool: Pool, candidates: Candidates, uniforms: Any, floor: float, running: Any) -> bool:
    """False if the potential has fallen to the floor."""
    potential = 0.0
    for band in range(len(running)):
        potential += pool.potentials[band]
        running[band] = potential
    if potential <= floor:
        return False
    for candidate in range(len(candidates.rows)):
        row = _find_row(pool, running, uniforms[min(candidate, len(uniforms) - 1)] * potential)
        candidates.rows[candidate] = row
        for feature in range(pool.rows.shape[1]):
            candidates.points[candidate, feature] = pool.rows[row, feature]
    return True


@kernel
def _take_best(pool: Pool, candidates: Candidates) -> int:
    """Lower the distances to the candidate that gains most, and return its row."""
    zeros, best, best_gain = band_zeros(), np.intp(0), -1.0
    for candidate in range(len(candidates.rows)):
        gain = 0.0
        for share in range(N_SHARES):
            gain += candidates.gains[share, candidate]
        if gain > best_gain:
            best, best_gain = np.intp(candidate), gain
    for band in range(len(pool.potentials)):
        if candidates.lowers[band, best]:
            if len(pool.panels) == 1:
                _pack_band(pool, band, np.intp(0))
            distances = _band_distances(pool, band, candidates.points, best, best)[0]
            nearest = minimum(distances, load(zeros, pool.nearest, band * BAND))
            store(pool.nearest, band * BAND, nearest)
            pool.potentials[band] = lane_sum(load(zeros, pool.weights, band * BAND) * nearest)
    return candidates.rows[best]


def _panels(n_panels: int, n_features: int, dtype: np.dtype) -> np.ndarray:
    """They overlap: each band's padding is overwritten by the next band, and the last has room to spare."""
    spare = round_up(n_features, register_lanes(dtype)) // n_features
    return aligned_zeros((n_panels + spare, n_features * BAND), dtype)[:n_panels]


def greedy_steps(
    rows: np.ndarray,
    weights: np.ndarray,
    nearest: np.ndarray,
    uniforms: np.ndarray,
    floor: float,
    threads: int,
) -> np.ndarray:
    (n_rows, n_features), dtype = rows.shape, rows.dtype
    chosen: list[int] = []
    if not n_rows or not len(uniforms):
        return np.array(chosen, np.int64)
    n_bands, count = -(-n_rows // BAND), round_up(uniforms.shape[1], 2)
    padded_weights, padded_nearest = aligned_zeros((2, n_bands * BAND), np.float64)
    padded_weights[:n_rows], padded_nearest[:n_rows] = weights, nearest
    panels = _panels(n_bands if rows.nbytes <= MOST_PACKED_BYTES else 1, n_features, dtype)
    starts, no_shift = np.empty(BAND, np.int64), np.zeros(round_up(n_features, register_lanes(dtype)), dtype)
    pool = Pool(read_only(rows), padded_weights, padded_nearest, np.empty(n_bands), panels, starts, no_shift)
    gains, lowers = (
        aligned_zeros((N_SHARES, round_up(count, 8)), np.float64),
        np.empty((n_bands, count), bool),
    )
    candidates = Candidates(np.empty(count, np.int64), np.empty((count, n_features)), gains, lowers)

    n_threads = min(threads, N_SHARES, 1 + rows.size * count // THREADED_OPERATIONS)
    others = [  # the pool as each further thread sees it, with scratch of its own
        pool if len(panels) > 1 else pool._replace(panels=_panels(1, n_features, dtype), starts=starts.copy())
        for _ in range(1, n_threads)
    ]
    _begin(pool)
    running = np.empty(n_bands)
    with ThreadPoolExecutor(max(1, len(others))) as executor:
        for step_uniforms in read_only(uniforms, np.float64):
            check_stop()
            if not _draw_candidates(pool, candidates, step_uniforms, float(floor), running):
                break
            parts = [
                executor.submit(_measure_gains, own, candidates, number, n_threads)
                for number, own in enumerate(others, 1)
            ]
            _measure_gains(pool, candidates, 0, n_threads)
            for part in parts:
                part.result()
            chosen.append(_take_best(pool, candidates))
    return np.array(chosen, np.int64)
