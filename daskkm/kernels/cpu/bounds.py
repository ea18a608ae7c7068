"""Pruning across iterations: each row's lower bound is carried over, lowered by how far the centres moved.

This is Hamerly's bound, except that the centres that moved most are measured afresh, so that a few
restless centres do not use up every row's bound.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskkm.kernels.cpu.centers import Centers
from daskkm.kernels.cpu.compiler import kernel
from daskkm.kernels.cpu.quantized import IntegerGrid, part_of, scan_grid
from daskkm.kernels.cpu.scan import GROUP, Proposals, Targets, difference_targets, scan_panels
from daskkm.kernels.cpu.tiles import TileLabels
from daskkm.protocols import Memo, Preparation, Rows

MEMO_KEY = "cpu-bounds"
BYTES_PER_ROW = 12
SAMPLE_ROWS = 256
FEWEST_COORDINATES = 512  # of all centres; a smaller scan costs little more than the bookkeeping
COARSEST_GRID = 1e-3  # its error as a share of a typical distance; a coarser one would spoil the bounds

# Work for one row, in centres of a scan.
PACK_COST = 8
GRID_COST = 0.65
MOVER_COST = 1.3
WASTED_DISTANCE_COST = 4
ROW_OPERATIONS = 160  # scalar work on a hint, in lane operations, of which a centre takes d + 3


@dataclass(frozen=True, eq=False)
class Carried:
    """What a step leaves in a block's memo. It is replaced and never changed, so a step may run twice."""

    stamp: object
    preparation: tuple[Any, ...]
    labels: np.ndarray
    lower_bounds: np.ndarray
    sampled_distances: np.ndarray  # squared, of evenly spaced rows


@dataclass(frozen=True, eq=False)
class Pruning:
    """How to turn carried lower bounds into bounds for the present centres."""

    carried: Carried
    drift: float  # the most that a centre moved, the movers aside
    movers: np.ndarray
    targets: Targets | IntegerGrid | None  # of the movers


def _identity(preparation: Preparation) -> tuple[Any, ...]:
    arrays = (preparation.offset, preparation.scale)
    return preparation.nodata, preparation.unit_norm, *(None if a is None else a.tobytes() for a in arrays)


def memo_bytes(n_rows: int) -> int:
    return BYTES_PER_ROW * n_rows + 8 * min(n_rows, 2 * SAMPLE_ROWS)


def carry(memo: Memo, rows: Rows, centers: Centers, found: TileLabels) -> None:
    # A search by cells leaves no true lower bounds, and needs none.
    suited = centers.values.size >= FEWEST_COORDINATES and centers.cells is None
    if not suited or not memo.fits(MEMO_KEY, memo_bytes(len(found.labels))):
        memo.drop(MEMO_KEY)
        return
    sampled = found.distances[:: _spacing(len(found.labels))].copy()
    carried = Carried(centers.stamp, _identity(rows.preparation), found.labels, found.lower_bounds, sampled)
    memo.keep(MEMO_KEY, carried, memo_bytes(len(found.labels)))


def _spacing(n_rows: int) -> int:
    return max(1, n_rows // SAMPLE_ROWS)


@kernel
def _choose_movers(
    sample: tuple[Any, Any, int], drifts: Any, costs: tuple[float, float, float], n_open: Any
) -> tuple[int, bool]:
    """The number of movers with the least expected work, or −1, and whether to scan them on the grid.

    ``n_open`` is zeroed scratch with an entry for each number of groups that is allowed, and one more.
    """
    (distances, lower_bounds, spacing), (row_cost, head_cost, grid_error) = sample, costs
    n_choices, n_rows, n_coarse = len(n_open) - 1, 0, 0
    for place in range(len(distances)):
        distance = math.sqrt(distances[place])
        if distance == distance:
            headroom, low, high = math.sqrt(lower_bounds[place * spacing]) - distance, 0, n_choices
            while low < high:  # the fewest groups of movers with which this row is settled
                middle = (low + high) // 2
                low, high = (low, middle) if drifts[middle * GROUP] < headroom else (middle + 1, high)
            n_open[low] += 1
            n_rows, n_coarse = n_rows + 1, n_coarse + (grid_error > COARSEST_GRID * distance)
    on_grid = 2 * n_coarse < n_rows
    scan_cost = len(drifts) * (head_cost or (GRID_COST if on_grid else 1.0)) + PACK_COST
    best, least, left = -1, 0.9 * scan_cost, n_rows
    for groups in range(n_choices if n_rows else 0):
        left -= n_open[groups]
        work = row_cost + (GRID_COST if on_grid else MOVER_COST) * groups * GROUP + PACK_COST * (groups > 0)
        work += left / n_rows * (scan_cost + WASTED_DISTANCE_COST + row_cost)
        if work < least:
            best, least = groups * GROUP, work
    return best, on_grid


def plan_hints(memo: Memo, rows: Rows, centers: Centers, head_cost: float | None) -> Pruning | None:
    """None if it is as cheap to scan every row.

    ``head_cost`` is the work for a centre where rows are searched by their heads.
    """
    carried = memo.get(MEMO_KEY)
    if carried is None or carried.stamp not in centers.drifts:
        return None
    if carried.preparation != _identity(rows.preparation) or len(carried.labels) != len(rows.values):
        return None
    order, drifts = centers.drifts[carried.stamp]
    grid = centers.grid if head_cost is None else None
    count, on_grid = _choose_movers(
        (carried.sampled_distances, carried.lower_bounds, _spacing(len(carried.labels))),
        drifts,
        (
            ROW_OPERATIONS / (centers.values.shape[1] + 3),
            head_cost or 0.0,
            math.inf if grid is None else grid.error / grid.scale,
        ),
        np.zeros(2 if centers.by_rows else (len(order) - 1) // GROUP + 2, np.int64),
    )
    if count < 0:
        return None
    movers = order[:count]
    if not count:
        return Pruning(carried, float(drifts[0]), movers, None)
    targets = part_of(grid, movers) if grid and on_grid else difference_targets(centers.points[movers])
    return Pruning(carried, float(drifts[count]), movers, targets)


@kernel
def _lower_by_drift(
    labels: Any, lower_bounds: Any, drift: float, movers: Any, found: Proposals, out: TileLabels
) -> None:
    for row in range(len(labels)):
        # Each factor outweighs the roundings before it, so that the bound errs downward.
        reach = max(math.sqrt(lower_bounds[row]) * (1 - 2.0**-50) - drift, 0.0)
        lower_bound = reach * reach * (1 - 2.0**-50) if reach > 1e-140 else 0.0
        if len(movers):
            is_own = movers[min(found.labels[row], len(movers) - 1)] == labels[row]
            lower_bound = min(lower_bound, found.lower_bounds[row] if is_own else found.lowest[row])
        out.labels[row], out.lower_bounds[row] = labels[row], lower_bound


def write_hints(plan: Pruning, rows: np.ndarray, span: slice, found: Proposals, out: TileLabels) -> int:
    """``rows`` are the block's in ``span``, and ``found`` has room for all. Returns the pairs scanned."""
    if plan.targets is not None:
        scan = scan_grid if isinstance(plan.targets, IntegerGrid) else scan_panels
        scan(rows, np.arange(len(rows), dtype=np.int64), len(rows), plan.targets, found)
    _lower_by_drift(
        plan.carried.labels[span], plan.carried.lower_bounds[span], plan.drift, plan.movers, found, out
    )
    return len(rows) * len(plan.movers)
