"""The sums of a Lloyd step over one block, added in row order whichever tier labelled a row."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from daskkm.kernels.cpu.compiler import aligned_zeros, kernel, round_up, routine
from daskkm.kernels.cpu.exact import OCTET, STRIP, is_finite, octet_zeros, squared_distance
from daskkm.kernels.cpu.vectors import element, load, load_first, multiply_add, prefetch, store
from daskkm.protocols import OMITTED, Totals

DENSE_VALUES = 2**16  # sums up to this size are too small to be worth compacting
CACHED_ROWS = 8  # measured and then added, while they are in the first-level cache


class Tally(NamedTuple):
    """Where clusters outnumber the rows, one gets its slot in the first three arrays with its first row."""

    sums: np.ndarray
    weights: np.ndarray
    counts: np.ndarray
    slots: np.ndarray  # of each cluster, or −1
    n_slots: np.ndarray  # one number: those in use
    inertia_and_peak: np.ndarray


def empty_tally(n_clusters: int, n_features: int, n_rows: int) -> Tally:
    """With no clusters, nothing is added up."""
    dense = n_clusters * n_features <= DENSE_VALUES or 2 * n_clusters <= n_rows
    room = n_clusters if dense else min(n_clusters, n_rows)
    return Tally(
        aligned_zeros((room, round_up(n_features, OCTET)), np.float64),
        np.zeros(room),
        np.zeros(room, np.int64),
        np.arange(n_clusters, dtype=np.int32) if dense else np.full(n_clusters, -1, np.int32),
        np.array([n_clusters if dense else 0]),
        np.zeros(2),
    )


def as_totals(tally: Tally, n_features: int, n_rechecked: int) -> Totals:
    used, n_clusters, (inertia, peak) = int(tally.n_slots[0]), len(tally.slots), tally.inertia_and_peak
    arrays = np.ascontiguousarray(tally.sums[:used, :n_features]), tally.weights[:used], tally.counts[:used]
    rest = float(inertia), n_rechecked, np.array([peak])
    if (tally.slots == np.arange(n_clusters, dtype=np.int32)).all():
        return Totals(*arrays, *rest)
    touched, clusters = np.flatnonzero(tally.slots >= 0), np.empty(used, np.int64)
    clusters[tally.slots[touched]] = touched
    return Totals(*arrays, *rest, clusters, n_clusters)


@routine
def add_up(rows: Any, start: int, stop: int, weights: Any, labels: Any, distances: Any, tally: Tally) -> None:
    n_features, sums, zeros = rows.shape[1], tally.sums, octet_zeros()
    whole = n_features & -STRIP
    inertia, peak = tally.inertia_and_peak[0], tally.inertia_and_peak[1]
    for row in range(start, stop):
        label, weight, distance = element(labels, row), element(weights, row), element(distances, row)
        if label < 0:
            continue
        slot = np.intp(element(tally.slots, label))
        if slot < 0:
            slot = tally.slots[label] = tally.n_slots[0]
            tally.n_slots[0] += 1
        tally.counts[np.uintp(slot)] += 1
        if weight == 0:
            continue
        tally.weights[np.uintp(slot)] += weight
        inertia += weight * distance
        peak = distance if distance > peak else peak
        source, target = row * n_features, slot * sums.shape[1]
        # The second half of the next tile. Measuring the distances fetched the first.
        ahead = stop * n_features + ((stop + row - 2 * start) * n_features >> 1)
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
def measure_and_add(rows: Any, weights: Any, points: Any, labels: Any, distances: Any, tally: Tally) -> None:
    """For rows that have their labels already. One that is not finite loses its label."""
    n_features = rows.shape[1]
    for start in range(0, len(rows), CACHED_ROWS):
        stop = min(start + CACHED_ROWS, len(rows))
        for row in range(start, stop):
            ahead = stop * n_features + ((row - start) * n_features >> 1)
            distances[row] = squared_distance(rows, row, points, max(labels[row], 0), ahead)
            if not distances[row] < np.inf and not is_finite(rows, row):
                labels[row], distances[row] = OMITTED, np.nan
        if len(tally.slots):
            add_up(rows, start, stop, weights, labels, distances, tally)
