"""Exact labels, distances and sums for some rows, a cache-sized tile at a time.

Each tier proposes a label and a lower bound for each open row. A row is settled once its distance
to the proposed centre is safely under the lower bound, and the last few get a shortlist.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from daskkm.kernels.cpu.compiler import inlined, kernel, routine
from daskkm.kernels.cpu.exact import is_finite, squared_distance
from daskkm.kernels.cpu.quantized import IntegerGrid, scan_grid
from daskkm.kernels.cpu.scan import Proposals, Targets, scan_panels, scan_rows
from daskkm.kernels.cpu.shortlist import ExactOrder, Shortlists, bound_on_others, offer_all
from daskkm.kernels.cpu.tally import Tally, add_up
from daskkm.kernels.cpu.vectors import element
from daskkm.protocols import OMITTED

HINTS, GRID, EXPANSION, DIFFERENCES, BY_ROWS = range(5)
TRIAL_ROWS = 128  # the first tile is short, to learn cheaply which tiers suit the data
FLOAT64_TINY = float(np.finfo(np.float64).tiny)


class TileLayout(NamedTuple):
    """The centres in the forms that the scan of a tile reads."""

    order: ExactOrder
    expansion: Targets  # the same as differences where the expansion is of no use
    differences: Targets
    tiers: np.ndarray  # from HINTS to the most precise
    fewest_rows: int  # a panel with fewer costs more than a shortlist for each
    tile_rows: int


class TileLabels(NamedTuple):
    """For each row. Labels and lower bounds may come in as hints, and are replaced."""

    labels: np.ndarray
    lower_bounds: np.ndarray
    distances: np.ndarray


@routine
def _settle(
    rows: Any, pending: Any, count: int, found: Proposals, points: Any, out: TileLabels, ahead: int
) -> int:
    """Record the proposals, and keep in ``pending`` the rows for which they are not certain."""
    n_features, n_open = rows.shape[1], 0
    stretch, underflow = 1 + (n_features + 16) * 2.0**-51, 8 * (n_features + 2) * FLOAT64_TINY
    for place in range(count):
        row, lower_bound = np.uintp(element(pending, place)), element(found.lower_bounds, place)
        label = min(max(element(found.labels, place), 0), len(points) - 1)
        distance = squared_distance(rows, np.intp(row), points, label, ahead + (place * n_features >> 1))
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


@inlined
def _copy_hints(out: TileLabels, start: int, count: int, found: Proposals) -> None:
    for place in range(count):
        found.labels[place] = element(out.labels, start + place)
        found.lower_bounds[place] = element(out.lower_bounds, start + place)


@kernel
def settle_hints(rows: Any, points: Any, pending: Any, found: Proposals, out: TileLabels) -> int:
    """The first tier alone. ``pending`` lists all rows, and is left with those still open."""
    _copy_hints(out, 0, len(rows), found)
    return _settle(rows, pending, len(rows), found, points, out, rows.shape[1])


@routine
def _scan(
    tier: int,
    rows: Any,
    pending: Any,
    count: int,
    layout: TileLayout,
    grid: IntegerGrid | None,
    found: Proposals,
) -> None:
    if tier == GRID:
        if grid is not None:  # in this form, Numba compiles no call where there is no grid
            scan_grid(rows, pending, count, grid, found)
    elif tier == BY_ROWS:
        scan_rows(rows, pending, count, len(layout.order.points), layout.differences, found)
    else:
        scan_panels(
            rows, pending, count, layout.expansion if tier == EXPANSION else layout.differences, found
        )


@kernel
def label_tiles(
    rows: Any,
    weights: Any,
    layout: TileLayout,
    grid: IntegerGrid | None,
    hinted: bool,
    scratch: tuple[Any, Proposals, Shortlists, Any],
    out: TileLabels,
    tally: Tally,
) -> tuple[int, int]:
    """Returns how many rows were scanned against all centres, and how many needed the definition."""
    pending, found, shortlist, (n_tried, n_left) = scratch
    n_tried[:], n_left[:] = 0, 0
    points, n_scanned, n_rechecked, only = layout.order.points, 0, 0, np.intp(0)
    start, stop = 0, min(TRIAL_ROWS, layout.tile_rows, len(rows))
    while start < stop:
        count, ahead = stop - start, stop * rows.shape[1]
        for place in range(count):
            pending[place] = start + place
        for tier in layout.tiers[0 if hinted else 1 :]:
            if tier == HINTS:
                _copy_hints(out, start, count, found)
            elif count < layout.fewest_rows:
                break
            elif tier != layout.tiers[-1] and 4 * n_left[tier] > n_tried[tier] + 16:
                continue  # it is too coarse for this data, as the expansion is for distant groups
            else:
                _scan(tier, rows, pending, count, layout, grid, found)
                n_scanned += count
            n_tried[tier] += count
            count = _settle(rows, pending, count, found, points, out, ahead)
            n_left[tier] += count

        for place in range(count):
            row = element(pending, place)
            offer_all(rows, row, layout.order, shortlist, only)
            label = out.labels[row] = shortlist.labels[0, 0]
            out.lower_bounds[row] = 0.0 if label < 0 else bound_on_others(layout.order, shortlist, only)
            out.distances[row] = np.nan if label < 0 else squared_distance(rows, row, points, label, ahead)
            n_rechecked += shortlist.rechecked[0]
        if len(tally.slots):
            add_up(rows, start, stop, weights, out.labels, out.distances, tally)
        start, stop = stop, min(stop + layout.tile_rows, len(rows))
    return n_scanned, n_rechecked
