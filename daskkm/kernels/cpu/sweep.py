"""Exact labels, distances and sums for some rows, a cache-sized tile at a time.

Each tier proposes a label and a lower bound for each open row. A row is settled once its distance
to the proposed centre is safely under the lower bound, and the last few are decided by the definition.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from daskkm.kernels.cpu.compiler import aligned_zeros, kernel, round_up, routine
from daskkm.kernels.cpu.exact import OCTET, STRIP, exact_label, is_finite, octet_zeros, squared_distance
from daskkm.kernels.cpu.quantized import IntegerGrid, scan_grid
from daskkm.kernels.cpu.scan import Proposals, Targets, scan_panels, scan_rows
from daskkm.kernels.cpu.vectors import element, load, load_first, multiply_add, prefetch, store
from daskkm.protocols import OMITTED

HINTS, GRID, EXPANSION, DIFFERENCES = range(4)
TRIAL_ROWS = 128  # the first tile is short, to learn cheaply whether the expansion suits the data
FLOAT64_TINY = float(np.finfo(np.float64).tiny)


class TileLayout(NamedTuple):
    """The centres in the forms that a sweep reads."""

    wide: np.ndarray
    strips: np.ndarray
    lane_numbers: np.ndarray  # 0 to STRIP − 1
    expansion: Targets  # the same as differences where the expansion is of no use
    differences: Targets
    by_rows: bool
    tile_rows: int


class TileLabels(NamedTuple):
    """For each row. Labels and lower_bounds may come in as hints, and are replaced."""

    labels: np.ndarray
    lower_bounds: np.ndarray
    distances: np.ndarray


class Tally(NamedTuple):
    """Running totals, added to in row order whichever tier settled a row."""

    sums: np.ndarray
    weights: np.ndarray
    counts: np.ndarray
    inertia_and_peak: np.ndarray


def empty_tally(n_clusters: int, n_features: int) -> Tally:
    """With no clusters, a sweep adds nothing up."""
    sums = aligned_zeros((n_clusters, round_up(n_features, OCTET)), np.float64)
    return Tally(sums, np.zeros(n_clusters), np.zeros(n_clusters, np.int64), np.zeros(2))


@routine
def _settle(
    rows: Any, pending: Any, count: int, found: Proposals, wide: Any, out: TileLabels, ahead: int
) -> int:
    """Record the proposals, and keep in ``pending`` the rows for which they are not certain."""
    n_features, n_open = rows.shape[1], 0
    stretch, underflow = 1 + (n_features + 16) * 2.0**-51, 8 * (n_features + 2) * FLOAT64_TINY
    for place in range(count):
        row, lower_bound = np.uintp(element(pending, place)), element(found.lower_bounds, place)
        label = min(max(element(found.labels, place), 0), len(wide) - 1)
        distance = squared_distance(rows, np.intp(row), wide, label, ahead + (place * n_features >> 1))
        out.labels[row], out.lower_bounds[row], out.distances[row] = label, lower_bound, distance
    # In a loop of its own, so that no distance waits to learn where the row before it went.
    for place in range(count):
        row = np.uintp(element(pending, place))
        distance = out.distances[row]
        if not distance < np.inf and not is_finite(rows, np.intp(row)):
            out.labels[row], out.lower_bounds[row], out.distances[row] = OMITTED, 0.0, np.nan
        else:
            pending[np.uintp(n_open)] = row
            n_open += not distance * stretch + underflow < out.lower_bounds[row]
    return n_open


@routine
def _add_up(rows: Any, start: int, stop: int, weights: Any, out: TileLabels, tally: Tally) -> None:
    n_features, sums, zeros = rows.shape[1], tally.sums, octet_zeros()
    whole = n_features & -STRIP
    inertia, peak = tally.inertia_and_peak[0], tally.inertia_and_peak[1]
    for row in range(start, stop):
        label, weight, distance = element(out.labels, row), element(weights, row), element(out.distances, row)
        if label < 0:
            continue
        tally.counts[np.uintp(label)] += 1
        if weight == 0:
            continue
        tally.weights[np.uintp(label)] += weight
        inertia += weight * distance
        peak = distance if distance > peak else peak
        source, target = row * n_features, label * sums.shape[1]
        ahead = stop * n_features + (
            (stop + row - 2 * start) * n_features >> 1
        )  # the next tile's second half
        for feature in range(0, whole, STRIP):
            prefetch(rows, ahead + (feature >> 1))
            for at in (feature, feature + OCTET):
                total = multiply_add(load(zeros, rows, source + at), weight, load(zeros, sums, target + at))
                store(sums, target + at, total)
        for at in range(whole, n_features, OCTET):
            part = load_first(zeros, rows, source + at, n_features - at)
            store(sums, target + at, multiply_add(part, weight, load(zeros, sums, target + at)))
    tally.inertia_and_peak[0], tally.inertia_and_peak[1] = inertia, peak


@kernel
def sweep(
    rows: Any,
    weights: Any,
    layout: TileLayout,
    grid: IntegerGrid | None,
    hinted: bool,
    pending: Any,
    found: Proposals,
    out: TileLabels,
    tally: Tally,
) -> tuple[int, int]:
    """Returns how many rows were scanned against all centres, and how many needed the definition."""
    n_scanned = n_rechecked = n_expanded = n_unsettled = n_rounded = n_too_coarse = 0
    start, stop = 0, min(TRIAL_ROWS, layout.tile_rows, len(rows))
    while start < stop:
        count, ahead = stop - start, stop * rows.shape[1]
        for place in range(count):
            pending[place] = start + place
        # The expansion cancels badly far from its shift, as in distant groups. It is then given up.
        expand = layout.expansion.expanded and 4 * n_unsettled <= n_expanded + 16
        for tier in range(HINTS if hinted else GRID, DIFFERENCES + 1):
            if tier == HINTS:
                for place in range(count):
                    found.labels[place], found.lower_bounds[place] = (
                        out.labels[start + place],
                        out.lower_bounds[start + place],
                    )
            elif tier == GRID:
                if grid is None or 4 * n_too_coarse > n_rounded + 16:
                    continue
                if grid is not None:  # in this form, Numba compiles no call where there is no grid
                    scan_grid(rows, pending, count, grid, found)
            elif tier == EXPANSION and not expand:
                continue
            elif tier == DIFFERENCES and expand and 4 * count < found.panel.shape[1]:
                break  # a nearly empty panel costs more than the definition
            elif layout.by_rows:
                scan_rows(rows, pending, count, len(layout.wide), layout.differences, found)
            else:
                scan_panels(
                    rows, pending, count, layout.expansion if tier == EXPANSION else layout.differences, found
                )
            n_open = _settle(rows, pending, count, found, layout.wide, out, ahead)
            if tier != HINTS:
                n_scanned += count
            if tier == GRID:
                n_rounded, n_too_coarse = n_rounded + count, n_too_coarse + n_open
            if tier == EXPANSION:
                n_expanded, n_unsettled = n_expanded + count, n_unsettled + n_open
            count = n_open

        n_rechecked += count
        for place in range(count):
            row = element(pending, place)
            label = exact_label(rows, row, layout.strips, layout.lane_numbers)
            if label != out.labels[row]:
                out.labels[row], out.lower_bounds[row] = label, 0.0
                out.distances[row] = squared_distance(rows, row, layout.wide, label, ahead)
        if len(tally.counts):
            _add_up(rows, start, stop, weights, out, tally)
        start, stop = stop, min(stop + layout.tile_rows, len(rows))
    return n_scanned, n_rechecked
