"""The nearest few centres of each row, in exactly the order that the definition gives.

Distances in the working precision order nearly all candidates. The definition decides only between those
that rounding could have swapped.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from daskkm.kernels.cpu.compiler import CACHE_LINE, inlined, kernel, routine
from daskkm.kernels.cpu.exact import defining_distance, is_finite
from daskkm.kernels.cpu.scan import Targets, add_square, register_lanes
from daskkm.kernels.cpu.vectors import element, lane_sum, load, load_first, prefetch, register_zeros, width
from daskkm.protocols import OMITTED


class ExactOrder(NamedTuple):
    """The centres, and by how much two rough distances must differ for their order to be certain."""

    points: np.ndarray  # a row for each centre, padded with zeros to whole registers
    stretch: float
    underflow: float
    largest: float


class Shortlists(NamedTuple):
    """For each row, the nearest centres offered so far."""

    labels: np.ndarray  # (rows, n), OMITTED where there is none yet
    distances: np.ndarray  # (rows, n), rough
    runners_up: np.ndarray  # the least rough distance of a centre that was offered and is not listed
    rechecked: np.ndarray  # whether the definition was needed


def exact_order(differences: Targets, n_clusters: int, n_features: int) -> ExactOrder:
    dtype = differences.points.dtype
    rough_error = (n_features / register_lanes(dtype) + 16) * float(np.finfo(dtype).eps) / 2
    stretch = 1 + 2.25 * rough_error + (n_features + 16) * 2.0**-51
    return ExactOrder(differences.points[:n_clusters], stretch, differences.underflow, differences.largest)


def empty_shortlists(n_rows: int, n: int) -> Shortlists:
    labels, distances = np.full((n_rows, n), OMITTED, np.int32), np.full((n_rows, n), np.inf)
    return Shortlists(labels, distances, np.full(n_rows, np.inf), np.zeros(n_rows, np.bool_))


@inlined
def _rough_distance(rows: Any, row: int, points: Any, center: int, following: int) -> float:
    """Meanwhile it fetches the centre that follows."""
    n_features, zeros = rows.shape[1], register_zeros(rows)
    lanes, start, at = width(zeros), row * n_features, center * points.shape[1]
    ahead, whole, line = following * points.shape[1], n_features & -2 * lanes, CACHE_LINE // rows.itemsize
    even = odd = zeros
    for feature in range(0, whole, 2 * lanes):
        prefetch(points, ahead + feature)
        if 2 * lanes > line:
            prefetch(points, ahead + feature + line)
        even = add_square(load(zeros, rows, start + feature), load(zeros, points, at + feature), even)
        second = feature + lanes
        odd = add_square(load(zeros, rows, start + second), load(zeros, points, at + second), odd)
    for feature in range(whole, n_features, lanes):
        part = load_first(zeros, rows, start + feature, n_features - feature)
        even = add_square(part, load(zeros, points, at + feature), even)
    return np.float64(lane_sum(even + odd))


@inlined
def _clearly_less(near: float, far: float, order: ExactOrder) -> bool:
    return near * order.stretch + order.underflow < min(far, order.largest)


@routine
def _wins_by_definition(rows: Any, row: int, points: Any, center: int, rival: int) -> bool:
    n_different = 0
    for feature in range(points.shape[1]):
        n_different += points[np.uintp(center), feature] != points[np.uintp(rival), feature]
    if n_different:  # copies of a centre are common where rows repeat, and need no sum
        own, other = defining_distance(rows, row, points, center), defining_distance(rows, row, points, rival)
        if own != other:
            return own < other
    return center < rival


@routine
def _insert(
    rows: Any, row: int, center: int, distance: float, order: ExactOrder, kept: Shortlists, place: int
) -> None:
    labels, distances, n = kept.labels, kept.distances, kept.labels.shape[1]
    for at in range(n):
        if labels[place, at] == center:
            return
    at = n
    while at:
        rival, rival_distance = np.intp(labels[place, at - 1]), distances[place, at - 1]
        if rival != OMITTED and not _clearly_less(distance, rival_distance, order):
            if _clearly_less(rival_distance, distance, order):
                break
            kept.rechecked[place] = True
            if not _wins_by_definition(rows, row, order.points, center, rival):
                break
        at -= 1
    kept.runners_up[place] = min(kept.runners_up[place], distance if at == n else distances[place, n - 1])
    for later in range(n - 1, at, -1):
        labels[place, later], distances[place, later] = labels[place, later - 1], distances[place, later - 1]
    if at < n:
        labels[place, at], distances[place, at] = center, distance


@inlined
def last_distance(kept: Shortlists, place: int) -> float:
    return element(kept.distances, (place + 1) * kept.distances.shape[1] - 1)


@inlined
def offer(
    rows: Any, row: int, center: int, following: int, order: ExactOrder, kept: Shortlists, place: int
) -> None:
    """Put the centre on the shortlist at ``place`` if it belongs there. The row must be finite."""
    distance = _rough_distance(rows, row, order.points, center, following)
    if _clearly_less(last_distance(kept, place), distance, order):
        kept.runners_up[np.uintp(place)] = min(element(kept.runners_up, place), distance)
    else:
        _insert(rows, row, center, distance, order, kept, place)


@inlined
def bound_on_others(order: ExactOrder, kept: Shortlists, place: int) -> float:
    """A lower bound on the true squared distance to every centre that was offered and is not listed."""
    return max(min(element(kept.runners_up, place), order.largest) / order.stretch - order.underflow, 0.0)


@routine
def offer_all(rows: Any, row: int, order: ExactOrder, kept: Shortlists, place: int) -> None:
    """Fill a shortlist from nothing. That of a row which is not finite stays empty."""
    kept.runners_up[place], kept.rechecked[place] = np.inf, False
    for at in range(kept.labels.shape[1]):
        kept.labels[place, at], kept.distances[place, at] = OMITTED, np.inf
    if is_finite(rows, row):
        for center in range(len(order.points)):
            offer(rows, row, center, center + 2, order, kept, place)


@kernel
def fill_shortlists(rows: Any, order: ExactOrder, kept: Shortlists) -> None:
    """Row by row, which suits few rows or few centres."""
    for row in range(len(rows)):
        offer_all(rows, row, order, kept, row)
