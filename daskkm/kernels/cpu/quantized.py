"""A scan in 16-bit integers, which x86 multiplies at up to twice the rate of float32.

Rows and centres are moved to a grid, where their distances are exact. The triangle inequality turns those
into lower bounds; docs/exactness.md has the derivation.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from daskkm.kernels.cpu.compiler import HAS_PAIR_PRODUCTS, aligned_zeros, inlined, kernel, round_up, slabs
from daskkm.kernels.cpu.scan import GROUP, INDEX_MASK, RUN, Proposals, Targets, pack_panel, rank
from daskkm.kernels.cpu.vectors import (
    add_pair_products,
    as_floats,
    element,
    fill,
    load,
    multiply_add,
    panel_zeros,
    reinterpret,
    square_root,
    store,
    where,
    width,
)

FEWEST_CLUSTERS = 48  # fewer would not repay the rounding of each row
FEATURES = range(12, 4097)
# Norms on the grid. Twice a centre fits 16 bits, as does a row, and their squared distance fits 31.
CENTER_NORM, MOST_ROW_NORM = 10_000, 32_000
PADDING_NORM = 2**31 - 1 - (MOST_ROW_NORM + 100) ** 2
ROUNDER = 1.5 * 2**23  # adding it rounds a float32 to an integer, which is then in its lowest bits
WIDENING, SLACK = 1.001, 0.05  # pay for the float32 arithmetic around the exact part


class IntegerGrid(NamedTuple):
    """Centres on the grid, padded to whole groups."""

    pairs: np.ndarray  # −2 × the centres, two int16 features to an int32
    norms: np.ndarray
    shift: np.ndarray
    scale: float
    error: float  # the farthest that a centre was moved


def build_grid(centers: np.ndarray, expansion: Targets | None) -> IntegerGrid | None:
    """None where it would be no faster, or where its lower bounds would leave the range of float32."""
    n_clusters, n_features = centers.shape
    suited = centers.dtype == np.float32 and n_clusters >= FEWEST_CLUSTERS and n_features in FEATURES
    if not (suited and HAS_PAIR_PRODUCTS) or expansion is None:
        return None
    radius = np.sqrt(float(expansion.norms[:n_clusters].max()) / expansion.keep)
    if not 1e-11 < radius < 1e16:
        return None
    scale, error = float(np.float32(CENTER_NORM / radius)), 0.0
    doubled = aligned_zeros((round_up(n_clusters, GROUP), round_up(n_features, 2)), np.int16)
    norms = np.full(len(doubled), PADDING_NORM, np.int32)
    for slab in slabs(centers):
        points = np.subtract(centers[slab], expansion.shift[:n_features], dtype=np.float64) * scale
        rounded = np.rint(points)
        points -= rounded
        doubled[:n_clusters][slab, :n_features] = -2 * rounded
        norms[:n_clusters][slab] = np.einsum("kd,kd->k", rounded, rounded)
        error = max(error, float(np.sqrt(np.einsum("kd,kd->k", points, points).max())))
    return IntegerGrid(doubled.view(np.int32), norms, expansion.shift, scale, error)


def part_of(grid: IntegerGrid, numbers: np.ndarray) -> IntegerGrid:
    """Some whole groups of the centres."""
    return grid._replace(pairs=grid.pairs[numbers], norms=grid.norms[numbers])


@inlined
def _round_panel(panel: Any, grid: IntegerGrid) -> Any:
    """Replace the features by pairs on the grid. Returns the squared norms, and how far rows moved."""
    zeros = panel_zeros(panel)
    height, norms = width(zeros), reinterpret(zeros)
    rough_norms = moves = zeros
    for pair in range(grid.pairs.shape[1]):
        low = load(zeros, panel, 2 * pair * height) * grid.scale
        high = load(zeros, panel, (2 * pair + 1) * height) * grid.scale
        rough_norms = rough_norms + multiply_add(low, low, high * high)
        low_bits, high_bits = low + ROUNDER, high + ROUNDER
        low, high = low - (low_bits - ROUNDER), high - (high_bits - ROUNDER)
        moves = moves + multiply_add(low, low, high * high)
        both = (reinterpret(low_bits) & 0xFFFF) | (reinterpret(high_bits) << 16)
        norms = add_pair_products(both, both, norms)
        store(panel, pair * height, reinterpret(both))
    return norms, where(rough_norms < MOST_ROW_NORM**2, square_root(moves), fill(zeros, np.inf))


@inlined
def _lower_bound(key: Any, error: Any, grid: IntegerGrid) -> Any:
    reach = square_root(as_floats(key & ~INDEX_MASK)) - error
    reach = where(fill(reach, 1) < reach, reach * (1 / grid.scale), fill(reach, 0))
    return reach * reach


@kernel
def scan_grid(rows: Any, members: Any, count: int, grid: IntegerGrid, found: Proposals) -> None:
    """As ``scan_panels``. A row beyond the grid gets any label, and a lower bound of zero."""
    n_features, pairs, norms, panel = rows.shape[1], grid.pairs, grid.norms, found.panel
    stride, zeros = pairs.shape[1], panel_zeros(rows)
    height = width(zeros)
    for first in range(0, count, height):
        for lane in range(height):
            found.starts[lane] = element(members, min(first + lane, count - 1)) * n_features
        pack_panel(rows, found.starts, height, grid.shift, panel, np.intp(0))
        row_norms, moved = _round_panel(panel, grid)

        best = second = fill(row_norms, 2**31 - 1)
        best_run = reinterpret(zeros)
        for run in range(0, len(pairs), RUN):
            before = best
            for group in range(run, min(run + RUN, len(pairs)), GROUP):
                at = group * stride
                s0, s1 = row_norms + element(norms, group), row_norms + element(norms, group + 1)
                s2, s3 = row_norms + element(norms, group + 2), row_norms + element(norms, group + 3)
                s4, s5 = row_norms + element(norms, group + 4), row_norms + element(norms, group + 5)
                for pair in range(stride):
                    column = reinterpret(load(zeros, panel, pair * height))
                    s0 = add_pair_products(column, element(pairs, at + pair), s0)
                    s1 = add_pair_products(column, element(pairs, at + pair + stride), s1)
                    s2 = add_pair_products(column, element(pairs, at + pair + 2 * stride), s2)
                    s3 = add_pair_products(column, element(pairs, at + pair + 3 * stride), s3)
                    s4 = add_pair_products(column, element(pairs, at + pair + 4 * stride), s4)
                    s5 = add_pair_products(column, element(pairs, at + pair + 5 * stride), s5)
                index = group - run
                best, second = rank(s0, index, best, second)
                best, second = rank(s1, index + 1, best, second)
                best, second = rank(s2, index + 2, best, second)
                best, second = rank(s3, index + 3, best, second)
                best, second = rank(s4, index + 4, best, second)
                best, second = rank(s5, index + 5, best, second)
            best_run = where(best < before, run, best_run)

        error = (moved + grid.error) * WIDENING + SLACK
        store(found.labels, first, best_run + (best & INDEX_MASK))
        store(found.lower_bounds, first, _lower_bound(second, error, grid))
        store(found.lowest, first, _lower_bound(best, error, grid))
