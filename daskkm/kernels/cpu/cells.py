"""Pruning in few dimensions: rows are grouped by cell, and meet only the centres near their cell."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from daskkm.kernels.cpu.compiler import kernel, routine
from daskkm.kernels.cpu.exact import STRIP, strip_zeros
from daskkm.kernels.cpu.tiles import TileLabels
from daskkm.kernels.cpu.vectors import (
    element,
    fill,
    lane_bits,
    load,
    lowest_bit,
    maximum,
    minimum,
    store,
    where,
)

MOST_FEATURES = 4
MOST_LEVELS = 7
FEWEST_RESIDENTS = 16
PAIR_COST = 3  # of a float64 distance here, in pairs of a scan


class Cells(NamedTuple):
    """A balanced k-d tree over the centres. Node i has children 2i and 2i + 1, and the root is 1."""

    features: np.ndarray
    thresholds: np.ndarray
    residents: np.ndarray  # (n_cells, centres a cell); a few centres may be in none
    levels: int
    axes: tuple[int, ...]  # a tuple's length is known when compiling, so loops over features unroll


def build_cells(centers: np.ndarray) -> Cells | None:
    """None where a cell and its surroundings would hold too many of the centres."""
    n_clusters, n_features = centers.shape
    if n_features > MOST_FEATURES or n_clusters < 128 * 2**n_features:
        return None
    levels = min(MOST_LEVELS, (n_clusters // FEWEST_RESIDENTS).bit_length() - 1)
    features, thresholds = np.zeros(2**levels, np.int64), np.zeros(2**levels)
    columns = np.array(centers.T, np.float64, order="C")
    residents = np.arange(n_clusters >> levels << levels)[None]
    for level in range(levels):
        nodes, half = np.arange(2**level), residents.shape[1] // 2
        coordinates = columns.take(residents, axis=1)
        widest = (coordinates.max(axis=2) / 2 - coordinates.min(axis=2) / 2).argmax(axis=0)
        order = coordinates[widest, nodes].argpartition(half, axis=1)
        residents = residents[nodes[:, None], order]
        features[nodes + 2**level], thresholds[nodes + 2**level] = widest, columns[widest, residents[:, half]]
        residents = residents.reshape(-1, half)
    return Cells(features, thresholds, residents, levels, tuple(range(n_features)))


@routine
def _sort_by_cell(rows: Any, cells: Cells, nodes: Any, edges: Any, order: Any, columns: Any) -> None:
    n_rows, n_features, n_cells = len(rows), len(cells.axes), len(cells.residents)
    for row in range(n_rows):
        nodes[row] = 1
    for _ in range(cells.levels):  # a level at a time, so that no row waits for its own last load
        for row in range(n_rows):
            node = element(nodes, row)
            value = element(rows, row * n_features + element(cells.features, node))
            nodes[row] = 2 * node + (value >= element(cells.thresholds, node))
    for row in range(n_rows):
        edges[nodes[row] - n_cells + 2] += 1
    for cell in range(n_cells):
        edges[cell + 2] += edges[cell + 1]
    for row in range(n_rows):
        slot = nodes[row] - n_cells + 1
        place = edges[slot]
        edges[slot], order[place] = place + 1, row
        for feature in range(n_features):
            columns[feature, place] = rows[row, feature]


@routine
def _nearest_among(
    axes: Any, columns: Any, start: int, stop: int, points: Any, among: Any, at: int, count: int, out: Any
) -> None:
    """By the definition, among ``count`` centres listed from position ``at``. The first wins a tie."""
    zeros = strip_zeros()
    for first in range(start, stop, STRIP):
        best, labels = fill(zeros, np.inf), zeros
        for place in range(at, at + count):
            center, total = element(among, place), zeros
            for feature in range(len(axes)):
                coordinate = element(points, center * points.shape[1] + feature)
                difference = load(zeros, columns, feature * columns.shape[1] + first) - coordinate
                total = total + difference * difference
            labels = where(total < best, center, labels)
            best = minimum(total, best)
        store(out, first, best)
        store(out, out.shape[1] + first, labels)


@routine
def _within_reach(axes: Any, box: Any, reach: float, strips: Any, candidates: Any) -> int:
    """List, in order, the centres that some point of the box could have within ``reach``."""
    n_features, zeros, count = len(axes), strip_zeros(), 0
    for strip in range(len(strips)):
        total = zeros
        for feature in range(n_features):
            coordinates = load(zeros, strips, (strip * n_features + feature) * STRIP)
            gap = coordinates - minimum(maximum(coordinates, box[feature, 0]), box[feature, 1])
            total = total + gap * gap
        lanes = lane_bits(total <= reach)
        while lanes:
            candidates[0, count] = strip * STRIP + lowest_bit(lanes)
            count, lanes = count + 1, lanes & (lanes - 1)
    return count


@kernel
def _search(rows: Any, cells: Cells, points: Any, strips: Any, scratch: Any, out: TileLabels) -> None:
    nodes, edges, order, columns, nearest, box, candidates = scratch
    (n_cells, n_residents), axes = cells.residents.shape, cells.axes
    _sort_by_cell(rows, cells, nodes, edges, order, columns)
    for cell in range(n_cells):
        start, stop = edges[cell], edges[cell + 1]
        if stop - start < 2 * PAIR_COST:  # too few rows to repay a look at every centre
            continue
        _nearest_among(
            axes, columns, start, stop, points, cells.residents, cell * n_residents, n_residents, nearest
        )
        reach = 0.0
        for place in range(start, stop):
            if columns[0, place] == columns[0, place]:  # rows without data must not widen the search
                reach = max(reach, nearest[0, place])
        if reach == np.inf:
            continue
        for feature in range(len(columns)):
            low, high = np.inf, -np.inf
            for place in range(start, stop):
                value = columns[feature, place]
                low, high = value if value < low else low, value if value > high else high
            box[feature, 0], box[feature, 1] = low, high
        count = _within_reach(axes, box, reach, strips, candidates)
        if PAIR_COST * count > len(points):
            continue
        _nearest_among(axes, columns, start, stop, points, candidates, np.intp(0), count, nearest)
        for place in range(start, stop):
            out.labels[order[place]], out.lower_bounds[order[place]] = nearest[1, place], np.inf


def search_cells(
    rows: np.ndarray, cells: Cells, points: np.ndarray, strips: np.ndarray, out: TileLabels
) -> int:
    """Write hints: an exact label with an infinite lower bound, or a bound of 0 if a scan is cheaper."""
    n_rows, n_features = rows.shape
    out.labels[:], out.lower_bounds[:] = 0, 0
    scratch = (
        np.empty(n_rows, np.int64),
        np.zeros(len(cells.residents) + 2, np.int64),
        np.empty(n_rows, np.int64),
        np.zeros((n_features, n_rows + STRIP)),
        np.empty((2, n_rows + STRIP)),
        np.empty((n_features, 2)),
        np.empty((1, len(strips) * STRIP), np.int64),
    )
    _search(rows, cells, points, strips, scratch, out)
    return 0  # no scan was made
