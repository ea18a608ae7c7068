"""Similar pairs among unit rows, on either back end.

Fast arithmetic only rules pairs out, with a margin for its rounding: float32 matrix products on the host, and
direct differences on a device. Every pair that is left is decided in float64 on the host, so both back ends
give the same bits.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from daskkm.kernels.cuda import pairs as device_pairs
from daskkm.protocols import Array, Backend, DeviceBackend
from daskkm.protocols.backend import is_on_device

_TABLE_BYTES = 2**25  # the most that the distances between all centres may take
_EXACT_PAIRS = 512  # differences in float64 at one time
_CROWDED = 8  # candidates for each row, above which a float64 product is cheaper than their differences
_SETTLED_AT_ONCE = 512


def product_margin(n_features: int, on_device: bool) -> float:
    """A bound on the gap between a float32 product of two unit rows and their similarity.

    Summing in any order errs by about d × 2**-24, and the rows' lengths and their rounding to float32 by a
    few units more. This is twice that. CuPy can be told to round the operands to TF32, which has 11 bits.
    """
    return (n_features + 8) * 2.0**-23 + (2.0**-9 if on_device else 0.0)


def tile_size(backend: Backend, buffer_bytes: int) -> int:
    """How many products to hold at one time: what a CPU's cache holds, or enough to keep a device busy."""
    return max(1, min(buffer_bytes // 16, 2**24 if backend.on_device else 2**20))


def _true_cells(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows and columns. A flat search is many times faster than ``nonzero`` in 2-D."""
    return np.divmod(np.flatnonzero(mask), mask.shape[1])


class Route(NamedTuple):
    """For each row, what lets its visits to any few clusters be found again without the other centres."""

    home: np.ndarray
    score: np.ndarray  # with its home's centre
    cutoff: np.ndarray  # the least score of a visit, if probes cap them


class Borders:
    """Finds the clusters in which a row may have a neighbour with a similarity of at least ``threshold``.

    Take rows x and y within ε of each other, whose homes are i and j. Then x·(c_i − c_j) + y·(c_j − c_i)
    = (x − y)·(c_i − c_j) ≤ ε‖c_i − c_j‖, so one of the two terms is at most half of that. A row visits every
    cluster for which its term is so small. The argument holds for any homes, so they need not be exact.
    """

    def __init__(self, backend: Backend, centers: np.ndarray, threshold: float) -> None:
        """``centers`` are float32, and each is zero or has unit length."""
        self._centers = backend.upload(centers)
        self._margin = product_margin(centers.shape[1], backend.on_device)
        self._half_radius = math.sqrt(2 - 2 * threshold + 1e-12) / 2

    @cached_property
    def _table(self) -> Array | None:
        return self._reach(self._centers, self._centers) if self.table_bytes(self._centers.shape[0]) else None

    @staticmethod
    def table_bytes(n_clusters: int) -> int:
        return 4 * n_clusters**2 if 4 * n_clusters**2 <= _TABLE_BYTES else 0

    def _reach(self, homes: Array, centers: Array) -> Array:
        """ε‖c_i − c_j‖ / 2, rounded up."""
        reach = homes @ centers.T
        reach *= -2
        reach += 2 + 4 * self._margin
        reach **= 0.5
        reach *= self._half_radius
        return reach

    def _listed(self, backend: DeviceBackend, rounded: Array, span: slice, known: Any = None) -> Any:
        return backend.search(
            device_pairs.list_visits, rounded, self._centers, span, known, self._margin, self._half_radius
        )

    def route(
        self, backend: Backend, unit: np.ndarray, probes: int | None
    ) -> tuple[Route, np.ndarray, np.ndarray]:
        """The rows' routes, and the (row, cluster) of every visit away from home, in order of row.

        With ``probes``, a row visits only so many clusters: its home, and those with the nearest centres.
        """
        rounded = backend.upload(unit.astype(np.float32, copy=False))
        if is_on_device(backend):
            found = self._listed(backend, rounded, slice(None))
            homes, best = backend.download(found.homes), backend.download(found.scores)
            rows, clusters, nearness = device_pairs.read_visits(backend.download, found, len(self._centers))
        else:
            scores = rounded @ self._centers.T
            homes = scores.argmax(axis=1)
            best = scores[np.arange(len(homes)), homes]
            reach = (
                self._reach(self._centers[homes], self._centers)
                if self._table is None
                else self._table[homes]
            )
            reach += scores
            # Two margins cover the two scores. With five, rows of similarity 1 visit each other's homes.
            rows, clusters = _true_cells(reach >= (best - 5 * self._margin)[:, None])
            nearness = best if probes is None else scores[rows, clusters]
        route = Route(homes, best, np.full(len(unit), -np.inf, np.float32))
        if probes is not None:
            order = np.lexsort((-nearness, rows))
            clusters, nearness = clusters[order], nearness[order]
            place = np.arange(len(rows)) - np.searchsorted(rows, rows)
            refused = np.flatnonzero(place == probes)
            route.cutoff[rows[refused]] = (nearness[refused - 1] + nearness[refused]) / 2
            rows, clusters = rows[place < probes], clusters[place < probes]
        is_away = clusters != route.home[rows]
        return route, rows[is_away], clusters[is_away]

    def visitors(self, backend: Backend, rounded: Array, route: Route, low: int, high: int) -> np.ndarray:
        """For each cluster from ``low`` to ``high``, which of these rows visit it away from home."""
        if is_on_device(backend):
            known = device_pairs.Visits(
                backend.upload(route.home.astype(np.int64)), backend.upload(route.score)
            )
            found = self._listed(backend, rounded, slice(low, high), known)
            rows, clusters, scores = device_pairs.read_visits(backend.download, found, high - low)
            visits = np.zeros((high - low, len(route.home)), bool)
            visits[clusters, rows] = (scores >= route.cutoff[rows]) & (route.home[rows] != low + clusters)
            return visits
        centers = self._centers[low:high]
        scores = rounded @ centers.T
        homes, inverse = np.unique(route.home, return_inverse=True)
        reach = self._reach(self._centers[homes], centers)[inverse]
        reach += scores
        visits = reach >= (route.score - 5 * self._margin)[:, None]
        visits &= scores >= route.cutoff[:, None]
        visits &= route.home[:, None] != np.arange(low, high)
        return np.ascontiguousarray(visits.T)


def similarities(left: np.ndarray, rows: np.ndarray, right: np.ndarray, partners: np.ndarray) -> np.ndarray:
    """Of these pairs, in float64. This is the definition: equal rows have exactly 1."""
    similarity = np.empty(len(rows))
    for start in range(0, len(rows), _EXACT_PAIRS):
        span = slice(start, start + _EXACT_PAIRS)
        gaps = np.subtract(left[rows[span]], right[partners[span]], dtype=np.float64)
        similarity[span] = 1 - np.square(gaps, out=gaps).sum(axis=1) / 2
    return similarity


class UnitRows:
    """Prepared rows with their ranks, and the best match of an earlier rank that each has met.

    Ranks are distinct integers or byte strings. Only the rows that are ``asking`` look for a match.
    """

    def __init__(
        self, backend: Backend, values: np.ndarray, ranks: np.ndarray, threshold: float, asking: np.ndarray
    ) -> None:
        self.values, self.ranks, self.asking = values, ranks, asking.copy()
        self._backend = backend
        self.similarity = np.full(len(values), float(threshold))
        self.matched = np.zeros(len(values), bool)
        self.earlier = np.zeros_like(ranks)  # the match's rank
        self.partner = np.full(len(values), -1)  # its index in the rows that were compared with these

    @cached_property
    def placed(self) -> Array:
        """The values, where the back end computes."""
        return self._backend.upload(self.values)

    @cached_property
    def rounded(self) -> Array:
        """The same in float32."""
        return (
            self.placed
            if self.values.dtype == np.float32
            else self._backend.upload(self.values.astype(np.float32))
        )

    def offer(self, rows: np.ndarray, other: UnitRows, partners: np.ndarray) -> None:
        """Decide these pairs in float64. A row keeps its most similar partner, and the first in a tie."""
        similarity, earlier = similarities(self.values, rows, other.values, partners), other.ranks[partners]
        best = best_of_each(rows, similarity, earlier)
        held = self.similarity[rows[best]]
        is_first = ~self.matched[rows[best]] | (earlier[best] < self.earlier[rows[best]])
        best = best[(similarity[best] > held) | ((similarity[best] == held) & is_first)]
        rows = rows[best]
        self.similarity[rows], self.earlier[rows] = similarity[best], earlier[best]
        self.matched[rows], self.partner[rows] = True, partners[best]


def best_of_each(rows: np.ndarray, similarity: np.ndarray, earlier: np.ndarray) -> np.ndarray:
    """For each distinct row in order, the index of its most similar match, and the first one in a tie."""
    order = np.lexsort((earlier, -similarity, rows))
    return order[np.flatnonzero(np.diff(rows[order], prepend=-1))]


class Comparer(NamedTuple):
    """Finds matches between selections of rows. A selection is an array of indices in order of rank."""

    backend: Backend
    tile: int  # the most products held at one time
    exact: bool = (
        True  # if not, a row stops asking at the first product that may be a match, and has no partner
    )

    def meet(self, guests: UnitRows, hosts: UnitRows, meetings: Iterable[tuple[np.ndarray, ...]]) -> None:
        """A meeting is the guests that are at home, those that visit, and the hosts that both of them meet.

        The hosts need not be offered the first: a resident that asks also streams past the others.
        """
        if is_on_device(self.backend):
            joined = [(np.append(at_home, visiting), columns) for at_home, visiting, columns in meetings]
            return self._on_device(self.backend, guests, hosts, hosts.asking, joined)
        for at_home, visiting, columns in meetings:
            if not hosts.asking[columns].any():  # one product of all guests is faster than two thin ones
                at_home, visiting = np.union1d(at_home, visiting), visiting[:0]
            self.one_way(guests, at_home, hosts, columns)
            self._both_ways(guests, visiting, hosts, columns)
        return None

    def _on_device(
        self,
        backend: DeviceBackend,
        left: UnitRows,
        right: UnitRows,
        right_asking: np.ndarray,
        meetings: list,
    ) -> None:
        """All tiles in one launch, which keeps each row's nearest there. Only those come back."""
        meetings = [each for each in meetings if all(map(len, each))]
        if not meetings:
            return
        limits = 2 - 2 * np.append(left.similarity, right.similarity)
        limits[~np.append(left.asking, right_asking)] = -1
        ranks, n_left = np.append(left.ranks, right.ranks), len(left.ranks)
        tiles, least = device_pairs.plan_tiles(
            backend.upload, left.placed, right.placed, ranks, limits, meetings
        )
        backend.search(device_pairs.compare_tiles, tiles)
        if not self.exact:
            is_lowered = backend.download(tiles.least).view(np.float32) < least
            for unit, found in zip((left, right), np.split(is_lowered, [n_left]), strict=True):
                unit.matched[found], unit.asking[found] = True, False
            return
        for pairs in device_pairs.near_pairs(backend.search, backend.download, tiles, range(len(tiles.hits))):
            rows, partners = pairs[pairs[:, 0] < n_left].T
            left.offer(rows, right, partners - n_left)
            rows, partners = pairs[pairs[:, 0] >= n_left].T
            right.offer(rows - n_left, left, partners)

    def one_way(self, later: UnitRows, rows: np.ndarray, other: UnitRows, columns: np.ndarray) -> None:
        """Offer the asking ``rows`` the earlier ``columns``."""
        if is_on_device(self.backend):
            self._on_device(self.backend, later, other, np.zeros_like(other.asking), [(rows, columns)])
            return
        width, height = self._shape(len(columns))
        for left in range(0, len(columns), width):
            some, rows = columns[left : left + width], rows[later.asking[rows]]
            rows = rows[np.searchsorted(later.ranks[rows], other.ranks[some[0]], side="right") :]
            if not len(rows):
                return
            right = self._gathered(other, some)
            for top in range(0, len(rows), height):
                down = rows[top : top + height]
                count = int(np.searchsorted(other.ranks[some], later.ranks[down[-1]]))
                self._screen(self._gathered(later, down) @ right[:count].T, later, down, other, some[:count])

    def _both_ways(self, guests: UnitRows, rows: np.ndarray, hosts: UnitRows, columns: np.ndarray) -> None:
        """The same in both directions. While most rows ask, one product serves both."""
        width, height = self._shape(len(columns))
        for left in range(0, len(columns), width):
            across = columns[left : left + width]
            for top in range(0, len(rows), height):
                if guests.asking[rows[top:]].mean() + hosts.asking[across].mean() <= 1:
                    self.one_way(guests, rows[top:], hosts, across)
                    self.one_way(hosts, across, guests, rows[top:])
                    break
                down = rows[top : top + height]
                scores = self._gathered(guests, down) @ self._gathered(hosts, across).T
                if self._screen(scores, guests, down, hosts, across):
                    self._screen(scores.T, hosts, across, guests, down)

    def _shape(self, n_columns: int) -> tuple[int, int]:
        width = max(1, min(n_columns, math.isqrt(self.tile)))
        return width, max(1, min(self.tile // width, 4 * math.isqrt(self.tile)))

    def _gathered(self, unit: UnitRows, rows: np.ndarray) -> Array:
        if rows[-1] - rows[0] == len(rows) - 1 and (np.diff(rows) == 1).all():
            return unit.rounded[int(rows[0]) : int(rows[-1]) + 1]
        return unit.rounded[rows]

    def _screen(
        self, scores: Array, later: UnitRows, rows: np.ndarray, other: UnitRows, columns: np.ndarray
    ) -> bool:
        """Offer each row the earlier columns that may be its best match. False if no pair can be a match."""
        margin, peaks = product_margin(later.values.shape[1], False), scores.max(axis=1)
        floors = later.similarity[rows] - margin
        active = np.flatnonzero((peaks >= floors) & later.asking[rows])
        if len(active):
            rows, scores, floors = rows[active], scores[active], floors[active]
            n_earlier = np.searchsorted(other.ranks[columns], later.ranks[rows]).astype(np.int32)
            is_earlier = np.arange(len(columns), dtype=np.int32) < n_earlier[:, None]
            scores *= is_earlier  # a zero can only lower the floor, since thresholds are positive
            best = scores.max(axis=1)
            if self.exact:
                floors = np.maximum(floors, best - 2 * margin)
                is_earlier &= scores >= floors.astype(np.float32)[:, None]
                down, across = _true_cells(is_earlier)
                if len(down) > _CROWDED * len(rows):
                    kept = _near_best(later.values[rows], other.values[columns], down, across)
                    down, across = down[kept], across[kept]
                later.offer(rows[down], other, columns[across])
            else:
                found = rows[(best >= floors) & (n_earlier > 0)]
                later.matched[found], later.asking[found] = True, False
        return bool(peaks.max() >= other.similarity[columns].min() - margin)


def keep_in_order(backend: Backend, unit: np.ndarray, threshold: float, tile: int) -> np.ndarray:
    """The indices of the rows that no kept row before them matches. Only kept rows are compared with."""
    rows = UnitRows(backend, unit, np.arange(len(unit)), threshold, np.ones(len(unit), bool))
    comparer, kept = Comparer(backend, tile), np.empty(0, np.int64)
    floor = threshold - product_margin(unit.shape[1], False)
    for start in range(0, len(unit), _SETTLED_AT_ONCE):
        some = np.arange(start, min(start + _SETTLED_AT_ONCE, len(unit)))
        comparer.one_way(rows, some, rows, kept)
        some = some[~rows.matched[some]]
        wide, keep = unit[some].astype(np.float64), np.ones(len(some), bool)
        near = np.triu(wide @ wide.T >= floor, 1)
        for row in np.flatnonzero(near.any(axis=1)):
            if keep[row]:
                later = np.flatnonzero(near[row] & keep)
                keep[later] = similarities(wide, later, wide, np.full(len(later), row)) < threshold
        kept = np.concatenate([kept, some[keep]])
    return kept


def _near_best(left: np.ndarray, right: np.ndarray, down: np.ndarray, across: np.ndarray) -> np.ndarray:
    """Which of many near ties a float64 product cannot rule out. ``down`` is sorted.

    Measuring from one of the rows keeps the error relative to their distances, which may be tiny.
    """
    origin = right[across[0]].astype(np.float64)
    left, right = left - origin, right - origin
    lengths = np.einsum("nd,nd->n", left, left)[down] + np.einsum("nd,nd->n", right, right)[across]
    squared = lengths - 2 * (left @ right.T)[down, across]
    # The last term keeps distances that round to the same similarity.
    error = (left.shape[1] + 8) * 2.0**-50 * lengths + 2.0**-52
    starts = np.flatnonzero(np.diff(down, prepend=-1))
    least = np.minimum.reduceat(squared + error, starts)
    return squared - error <= np.repeat(least, np.diff(starts, append=len(down)))
