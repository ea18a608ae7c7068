"""Pruning across iterations: each row's floor is carried over, lowered by how far the centres moved.

This is Hamerly's bound, except that the centres that moved most are measured afresh, so that a few
restless centres do not use up every row's floor.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskkm.kernels.cpu.centers import Centers
from daskkm.kernels.cpu.compiler import kernel
from daskkm.kernels.cpu.quantized import Grid, part_of, scan_grid
from daskkm.kernels.cpu.scan import GROUP, Proposals, Targets, difference_targets, scan_panels
from daskkm.kernels.cpu.sweep import Labelling
from daskkm.protocols import Memo, Preparation, Rows

MEMO_KEY = "cpu-floors"
BYTES_PER_ROW = 12
SAMPLE_ROWS = 256
FEWEST_COORDINATES = 512  # of all centres; a smaller scan costs little more than the bookkeeping
COARSEST_GRID = 1e-3  # its error as a share of a typical distance; a coarser one would spoil the floors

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
    floors: np.ndarray
    headroom: np.ndarray  # sorted, of a sample of rows: how much drift each could stand
    typical_distance: float


@dataclass(frozen=True, eq=False)
class Plan:
    """How to turn carried floors into floors for the present centres."""

    carried: Carried
    drift: float  # the most that a centre moved, the movers aside
    movers: np.ndarray
    targets: Targets | Grid | None  # of the movers


def _identity(preparation: Preparation) -> tuple[Any, ...]:
    arrays = (preparation.offset, preparation.scale)
    return preparation.nodata, preparation.unit_norm, *(None if a is None else a.tobytes() for a in arrays)


def memo_bytes(n_rows: int) -> int:
    return BYTES_PER_ROW * n_rows + 8 * min(n_rows, 2 * SAMPLE_ROWS)


def carry(memo: Memo, rows: Rows, centers: Centers, found: Labelling) -> None:
    # A search by cells leaves no true floors, and needs none.
    suited = centers.values.size >= FEWEST_COORDINATES and centers.cells is None
    if not suited or not memo.fits(MEMO_KEY, memo_bytes(len(found.labels))):
        memo.drop(MEMO_KEY)
        return
    sample = slice(None, None, max(1, len(found.labels) // SAMPLE_ROWS))
    distances = np.sqrt(found.distances[sample])
    present = ~np.isnan(distances)
    headroom, distances = np.sort((np.sqrt(found.floors[sample]) - distances)[present]), distances[present]
    typical = float(np.sort(distances)[len(distances) // 2]) if len(distances) else 0.0
    carried = Carried(
        centers.stamp, _identity(rows.preparation), found.labels, found.floors, headroom, typical
    )
    memo.keep(MEMO_KEY, carried, memo_bytes(len(found.labels)))


def plan_hints(memo: Memo, rows: Rows, centers: Centers) -> Plan | None:
    """The number of movers with the least expected work, or None if a plain scan is as cheap."""
    carried = memo.get(MEMO_KEY)
    if carried is None or carried.stamp not in centers.drifts or not len(carried.headroom):
        return None
    if carried.preparation != _identity(rows.preparation) or len(carried.labels) != len(rows.values):
        return None
    order, drifts = centers.drifts[carried.stamp]
    n_movers = np.arange(0, 1 if centers.layout.by_rows else len(order), GROUP)
    unsettled = carried.headroom.searchsorted(drifts[n_movers], side="right") / len(carried.headroom)
    grid = centers.grid
    if grid is not None and grid.error > COARSEST_GRID * grid.scale * carried.typical_distance:
        grid = None
    scan_cost = len(order) * (1 if grid is None else GRID_COST) + PACK_COST
    row_cost = ROW_OPERATIONS / (centers.values.shape[1] + 3)
    work = row_cost + (MOVER_COST if grid is None else GRID_COST) * n_movers + PACK_COST * (n_movers > 0)
    work += unsettled * (scan_cost + WASTED_DISTANCE_COST + row_cost)
    if work.min() > 0.9 * scan_cost:
        return None
    count = n_movers[work.argmin()]
    movers = order[:count]
    if not count:
        return Plan(carried, float(drifts[0]), movers, None)
    targets = difference_targets(centers.points[movers]) if grid is None else part_of(grid, movers)
    return Plan(carried, float(drifts[count]), movers, targets)


@kernel
def _lower_floors(
    labels: Any, floors: Any, drift: float, movers: Any, found: Proposals, out: Labelling
) -> None:
    for row in range(len(labels)):
        # Each factor outweighs the roundings before it, so that the floor errs downward.
        reach = max(math.sqrt(floors[row]) * (1 - 2.0**-50) - drift, 0.0)
        floor = reach * reach * (1 - 2.0**-50) if reach > 1e-140 else 0.0
        if len(movers):
            is_own = movers[min(found.labels[row], len(movers) - 1)] == labels[row]
            floor = min(floor, found.floors[row] if is_own else found.lowest[row])
        out.labels[row], out.floors[row] = labels[row], floor


def write_hints(plan: Plan, rows: np.ndarray, span: slice, found: Proposals, out: Labelling) -> None:
    """``rows`` are the block's rows in ``span``; ``found`` has room for all of them."""
    if plan.targets is not None:
        scan = scan_grid if isinstance(plan.targets, Grid) else scan_panels
        scan(rows, np.arange(len(rows), dtype=np.int64), len(rows), plan.targets, found)
    _lower_floors(plan.carried.labels[span], plan.carried.floors[span], plan.drift, plan.movers, found, out)
