"""Pruning in few dimensions: a row meets only the centres around its last one.

A row at distance u from centre a is at least r − u from every centre that lies r or more from a. That holds
for any centre a, so a stale label only costs work.
"""

from __future__ import annotations

import math
import threading
from typing import Any, NamedTuple

import numpy as np

from daskkm.kernels.cpu.compiler import aligned_zeros, inlined, kernel, round_up
from daskkm.kernels.cpu.scan import Targets, add_square, register_lanes
from daskkm.kernels.cpu.tiles import TileLabels, TileLayout
from daskkm.kernels.cpu.vectors import (
    element,
    fill,
    lane_bits,
    lane_minimum,
    load,
    lowest_bit,
    maximum,
    minimum,
    prefetch,
    register_zeros,
    reinterpret,
    store,
    where,
    width,
)
from daskkm.protocols import Memo

MEMO_KEY = "cpu-labels"
MOST_FEATURES = 8
FEWEST_CLUSTERS = 192  # a scan of fewer costs about as much as one search
MOST_BYTES = 2**23
ROWS_PER_CENTER = 32  # listing the neighbours costs about as much as scanning so many rows a centre
N_SHARES = 8
PLACE_MASK = 255
SAMPLE_ROWS = 128


class Neighbours(NamedTuple):
    """For each centre, the nearest ones, itself included, in registers from near to far."""

    points: np.ndarray  # (centre, register, feature, lane)
    numbers: np.ndarray  # (centre, place in its list)
    radii: np.ndarray  # (centre, register): every centre not in these first registers is at least so far
    places: np.ndarray  # 0 to the list's length, as integers as wide as the points
    axes: tuple[int, ...]  # a tuple's length is known when compiling, so loops over features unroll


def list_length(n_clusters: int, n_features: int, dtype: np.dtype) -> int:
    """Zero for shapes that do not suit. About 2ᵈ centres lie within twice a row's distance."""
    if n_features > MOST_FEATURES:
        return 0
    length = min(round_up(3 << n_features, 16), PLACE_MASK + 1)
    fits = n_clusters * length * (n_features * dtype.itemsize + 8) <= MOST_BYTES
    return length if fits and n_clusters >= max(FEWEST_CLUSTERS, 2 * length) else 0


@kernel
def _list_neighbours(
    start: int, stop: int, columns: Any, targets: Targets, scratch: Any, out: Neighbours
) -> None:
    squares, near, edges, order = scratch
    (n_clusters, length), padded, zeros = out.numbers.shape, columns.shape[1], register_zeros(columns)
    lanes, n_buckets = out.points.shape[3], len(edges) - 2
    for center in range(start, stop):
        # Each of `length` interleaved sets has a centre within the ceiling, so enough lie under it.
        ceiling = 0.0
        for first in range(0, length, lanes):
            least = fill(zeros, np.inf)
            for at in range(first, padded, length):
                total = zeros
                for feature in range(len(out.axes)):
                    own = element(columns, feature * padded + center)
                    total = add_square(load(zeros, columns, feature * padded + at), own, total)
                store(squares, at, total)
                least = minimum(total, least)
            ceiling = max(ceiling, -lane_minimum(zeros - least))
        n_near = 0
        for at in range(0, n_clusters, lanes):
            hits = lane_bits(load(zeros, squares, at) <= ceiling)
            while hits:
                near[n_near] = at + lowest_bit(hits)
                n_near, hits = n_near + 1, hits & (hits - 1)
        if not 0 < ceiling < targets.largest:  # its list stays empty, with radii of zero
            continue

        # The radii are taken from the order as it falls, so a rough one is enough.
        to_bucket = (n_buckets - 1) / max(ceiling, 1e-300)
        for bucket in range(len(edges)):
            edges[bucket] = 0
        for place in range(n_near):
            edges[np.uintp(element(squares, element(near, place)) * to_bucket + 1)] += 1
        for bucket in range(n_buckets):
            edges[bucket + 1] += edges[bucket]
        for place in range(n_near):
            slot = np.uintp(element(squares, element(near, place)) * to_bucket + 1) - np.uintp(1)
            order[np.uintp(edges[slot])] = element(near, place)
            edges[slot] += 1

        beyond = ceiling
        for place in range(length, n_near):
            beyond = min(beyond, element(squares, element(order, place)))
        for register in range(length // lanes - 1, -1, -1):
            out.radii[center, register] = math.sqrt(max(beyond * targets.keep - targets.underflow, 0.0))
            for lane in range(lanes):
                other = element(order, register * lanes + lane)
                beyond = min(beyond, element(squares, other))
                out.numbers[center, register * lanes + lane] = other
                for feature in range(len(out.axes)):
                    out.points[center, register, feature, lane] = element(columns, feature * padded + other)


class Lists:
    """Neighbours that are listed when first needed, by all the threads that need them."""

    def __init__(self, centers: np.ndarray, differences: Targets) -> None:
        (n_clusters, n_features), dtype = centers.shape, centers.dtype
        length, lanes = list_length(n_clusters, n_features, dtype), register_lanes(dtype)
        self._columns = np.full((n_features, round_up(n_clusters, length)), np.inf, dtype)
        self._columns[:, :n_clusters] = centers.T
        self._differences = differences
        self._neighbours = Neighbours(
            aligned_zeros((n_clusters, length * n_features), dtype).reshape(
                n_clusters, -1, n_features, lanes
            ),
            np.zeros((n_clusters, length), np.int32),
            np.zeros((n_clusters, length // lanes)),
            np.arange(length, dtype=f"i{dtype.itemsize}"),
            tuple(range(n_features)),
        )
        self._locks = [threading.Lock() for _ in range(N_SHARES)]
        self._undone = set(range(N_SHARES))

    def finished(self) -> Neighbours:
        for waits in (False, True):
            for share, lock in enumerate(self._locks):
                if share in self._undone and lock.acquire(blocking=waits):
                    try:
                        if share in self._undone:
                            self._list(share)
                            self._undone.remove(share)
                    finally:
                        lock.release()
        return self._neighbours

    def _list(self, share: int) -> None:
        (n_clusters, length), padded = self._neighbours.numbers.shape, self._columns.shape[1]
        near, order = np.empty((2, padded), np.int64)
        scratch = np.empty(padded, self._columns.dtype), near, np.empty(length + 2, np.int64), order
        start, stop = (n_clusters * edge // N_SHARES for edge in (share, share + 1))
        _list_neighbours(start, stop, self._columns, self._differences, scratch, self._neighbours)


@inlined
def _distance_above(rows: Any, row: int, points: Any, center: int, axes: Any) -> float:
    n_features = len(axes)
    total = 1e-290
    for feature in range(n_features):
        coordinate = np.float64(element(points, center * points.shape[1] + feature))
        difference = element(rows, row * n_features + feature) - coordinate
        total += difference * difference
    return math.sqrt(total) * (1 + 2.0**-40)


@kernel
def _search(
    rows: Any,
    last_labels: Any,
    neighbours: Neighbours,
    points: Any,
    targets: Targets,
    scratch: Any,
    out: TileLabels,
) -> int:
    edges, order, distances = scratch
    n_features, zeros, radii = len(neighbours.axes), register_zeros(rows), neighbours.radii
    n_registers, lanes, n_measured = radii.shape[1], width(zeros), 0
    nothing = reinterpret(fill(zeros, np.inf))
    # In order of label, so that a list comes into the cache once.
    for row in range(len(rows)):
        center = min(max(element(last_labels, row), 0), len(radii) - 1)
        out.labels[row], distances[row] = center, _distance_above(rows, row, points, center, neighbours.axes)
        edges[np.uintp(center + 1)] += 1
    for center in range(len(radii)):
        edges[center + 1] += edges[center]
    for row in range(len(rows)):
        slot = np.uintp(element(out.labels, row))
        order[np.uintp(edges[slot])] = row
        edges[slot] += 1

    for position in range(len(rows)):
        row, coming = element(order, position), element(order, min(position + 8, len(rows) - 1))
        prefetch(rows, coming * n_features)  # this order is one that the processor cannot foresee
        prefetch(distances, coming)
        prefetch(out.labels, coming)
        prefetch(out.lower_bounds, coming)
        center, distance = element(out.labels, row), element(distances, row)
        best = second = nothing
        for register in range(n_registers):
            total, at = zeros, (center * n_registers + register) * n_features * lanes
            for feature in range(n_features):
                coordinates = load(zeros, neighbours.points, at + feature * lanes)
                total = add_square(coordinates, element(rows, row * n_features + feature), total)
            key = (reinterpret(total) & ~PLACE_MASK) | load(nothing, neighbours.places, register * lanes)
            best, second = minimum(best, key), minimum(second, maximum(best, key))
            radius = element(radii, center * n_registers + register)
            if radius > 2 * distance:
                break
        n_measured += (register + 1) * lanes

        winner = lane_minimum(best)
        runner_up = lane_minimum(reinterpret(where(best <= winner, second, best) & ~PLACE_MASK))
        lower_bound = min(runner_up, targets.largest) * targets.keep - targets.underflow
        reach = (radius - distance) * (1 - 2.0**-40)
        place = min(winner & PLACE_MASK, n_registers * lanes - 1)
        out.labels[np.uintp(row)] = element(neighbours.numbers, center * n_registers * lanes + place)
        out.lower_bounds[np.uintp(row)] = min(lower_bound, reach * reach) if reach > 1e-140 else 0.0
    return n_measured


def search_neighbours(
    rows: np.ndarray, last_labels: np.ndarray, neighbours: Neighbours, layout: TileLayout, out: TileLabels
) -> int:
    """Write a label and a lower bound for each row as hints. Returns how many distances it measured."""
    scratch = (
        np.zeros(len(layout.order.points) + 1, np.int32),
        np.empty(len(rows), np.int32),
        np.empty(len(rows)),
    )
    return _search(rows, last_labels, neighbours, layout.order.points, layout.differences, scratch, out)


def remember(memo: Memo, found: TileLabels) -> None:
    sample = slice(None, None, max(1, len(found.labels) // SAMPLE_ROWS))
    entry = found.labels, found.labels[sample], np.sqrt(found.distances[sample])
    memo.keep(MEMO_KEY, entry, found.labels.nbytes + entry[2].nbytes)


def recall(memo: Memo, n_rows: int, neighbours: Neighbours) -> np.ndarray | None:
    """The block's last labels, unless most of its rows would outrun their lists."""
    entry = memo.get(MEMO_KEY)
    if entry is None or len(entry[0]) != n_rows:
        return None
    labels, sampled_labels, distances = entry
    outrun = 2 * distances >= neighbours.radii[:, -1].take(sampled_labels, mode="clip")
    return None if 2 * np.count_nonzero(outrun) > len(outrun) else labels
