"""Similar pairs among unit rows, on either back end.

Float32 matrix products only rule pairs out, with a margin for their rounding. Every pair that is left is
decided in float64 on the host, so both back ends give the same bits. The device arrays need only what NumPy
and CuPy have in common.
"""

from __future__ import annotations

import math

import numpy as np

from daskkm.protocols import Array, Backend

_TABLE_BYTES = 2**25  # the most that the distances between all centres may take
_EXACT_PAIRS = 512  # differences in float64 at one time
_CROWDED = 8  # candidates for each row, above which a float64 product is cheaper than their differences
_NOBODY = np.iinfo(np.int64).max


def product_margin(n_features: int, on_device: bool) -> float:
    """A bound on the gap between a float32 product of two unit rows and their similarity.

    Summing in any order errs by about d × 2**-24, and the rows' lengths and their rounding to float32 by a
    few units more. This is twice that. CuPy can be told to round the operands to TF32, which has 11 bits.
    """
    return (n_features + 8) * 2.0**-23 + (2.0**-9 if on_device else 0.0)


def tile_size(backend: Backend, buffer_bytes: int) -> int:
    """How many products to hold at one time: what a CPU's cache holds, or enough to keep a device busy."""
    return max(1, min(buffer_bytes // 16, 2**24 if backend.on_device else 2**20))


def _true_cells(backend: Backend, mask: Array) -> tuple[np.ndarray, np.ndarray]:
    """The rows and columns, on the host. A flat search is many times faster than ``nonzero`` in 2-D."""
    return np.divmod(backend.download(mask.ravel().nonzero()[0]), mask.shape[1])


class Borders:
    """Finds the clusters in which a row may have a neighbour with a similarity of at least ``threshold``.

    Take rows x and y within ε of each other, whose homes are i and j. Then x·(c_i − c_j) + y·(c_j − c_i)
    = (x − y)·(c_i − c_j) ≤ ε‖c_i − c_j‖, so one of the two terms is at most half of that. A row visits every
    cluster for which its term is so small. The argument holds for any homes, so they need not be exact.
    """

    def __init__(self, backend: Backend, centers: np.ndarray, threshold: float) -> None:
        """``centers`` are float32, and each is zero or has unit length."""
        self._backend = backend
        self._centers = backend.upload(centers)
        self._margin = product_margin(centers.shape[1], backend.on_device)
        self._half_radius = math.sqrt(2 - 2 * threshold + 1e-12) / 2
        self._table = self._reach(self._centers) if self.table_bytes(len(centers)) else None

    @staticmethod
    def table_bytes(n_clusters: int) -> int:
        return 4 * n_clusters**2 if 4 * n_clusters**2 <= _TABLE_BYTES else 0

    def _reach(self, homes: Array) -> Array:
        """ε‖c_i − c_j‖ / 2, rounded up."""
        reach = homes @ self._centers.T
        reach *= -2
        reach += 2 + 4 * self._margin
        reach **= 0.5
        reach *= self._half_radius
        return reach

    def visits(self, unit: np.ndarray, probes: int | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each row's home, and the (row, cluster) of every visit, homes included, in order of row.

        With ``probes``, a row makes only so many of its visits, to the nearest centres.
        """
        backend = self._backend
        scores = backend.upload(unit.astype(np.float32, copy=False)) @ self._centers.T
        homes, best = scores.argmax(axis=1), scores.max(axis=1)
        reach = self._reach(self._centers[homes]) if self._table is None else self._table[homes]
        reach += scores
        # Two margins cover the two scores. With five, rows of similarity 1 always visit each other's homes.
        rows, clusters = _true_cells(backend, reach >= (best - 5 * self._margin)[:, None])
        if probes is not None:
            nearness = backend.download(scores[backend.upload(rows), backend.upload(clusters)])
            clusters = clusters[np.lexsort((-nearness, rows))]
            allowed = np.arange(len(rows)) - np.searchsorted(rows, rows) < probes
            rows, clusters = rows[allowed], clusters[allowed]
        return backend.download(homes), rows, clusters


class UnitRows:
    """Prepared rows with their positions in the input, and the best earlier match that each has met."""

    def __init__(self, backend: Backend, values: np.ndarray, positions: np.ndarray, threshold: float) -> None:
        self.values, self.positions = values, positions
        self.rounded = backend.upload(values.astype(np.float32, copy=False))
        self.similarity = np.full(len(values), float(threshold))
        self.earlier = np.full(len(values), _NOBODY)  # the match's position
        self.partner = np.full(len(values), -1)  # its index in the rows that were compared with these

    def offer(self, rows: np.ndarray, other: UnitRows, partners: np.ndarray) -> None:
        """Decide these pairs in float64. A row keeps its most similar partner, and the first in a tie."""
        similarity = np.empty(len(rows))
        for start in range(0, len(rows), _EXACT_PAIRS):
            span = slice(start, start + _EXACT_PAIRS)
            gaps = np.subtract(self.values[rows[span]], other.values[partners[span]], dtype=np.float64)
            similarity[span] = 1 - np.square(gaps, out=gaps).sum(axis=1) / 2
        earlier = other.positions[partners]
        best = best_of_each(rows, similarity, earlier)
        held = self.similarity[rows[best]]
        is_first = earlier[best] < self.earlier[rows[best]]
        best = best[(similarity[best] > held) | ((similarity[best] == held) & is_first)]
        rows = rows[best]
        self.similarity[rows], self.earlier[rows] = similarity[best], earlier[best]
        self.partner[rows] = partners[best]


def best_of_each(rows: np.ndarray, similarity: np.ndarray, earlier: np.ndarray) -> np.ndarray:
    """For each distinct row in order, the index of its most similar match, and the first one in a tie."""
    order = np.lexsort((earlier, -similarity, rows))
    return order[np.flatnonzero(np.diff(rows[order], prepend=-1))]


def compare(
    backend: Backend,
    guests: UnitRows,
    rows: np.ndarray,
    hosts: UnitRows,
    span: range,
    mutual: bool,
    tile: int,
) -> None:
    """Offer the ``rows`` of ``guests`` the earlier hosts in ``span``, and if ``mutual`` also the reverse.

    Both selections are in order of position. At most ``tile`` products are held at one time.
    """
    width = max(1, min(len(span), 2 * math.isqrt(tile)))
    height = max(1, min(tile // width, 4 * math.isqrt(tile)))
    for top in range(0, len(rows), height):
        some = rows[top : top + height]
        gathered = guests.rounded[backend.upload(some)]
        stop = span.stop
        if not mutual:
            positions = hosts.positions[span.start : span.stop]
            stop = span.start + int(np.searchsorted(positions, guests.positions[some[-1]]))
        for left in range(span.start, stop, width):
            columns = np.arange(left, min(left + width, stop))
            scores = gathered @ hosts.rounded[left : left + len(columns)].T
            if _screen(backend, scores, guests, some, hosts, columns) and mutual:
                _screen(backend, scores.T, hosts, columns, guests, some)


def _screen(
    backend: Backend, scores: Array, later: UnitRows, rows: np.ndarray, other: UnitRows, columns: np.ndarray
) -> bool:
    """Offer each row the earlier columns that may be its best match. False if no pair can be a match."""
    margin = product_margin(later.values.shape[1], backend.on_device)
    peaks = backend.download(scores.max(axis=1))
    floors = later.similarity[rows] - margin
    active = np.flatnonzero((peaks >= floors) & (later.positions[rows] > other.positions[columns[0]]))
    if len(active):
        rows, scores = rows[active], scores[backend.upload(active)]
        is_earlier = backend.upload(other.positions[columns]) < backend.upload(later.positions[rows])[:, None]
        scores *= is_earlier  # a zero can only lower the floor, since thresholds are positive
        floor = np.maximum(floors[active], backend.download(scores.max(axis=1)) - 2 * margin)
        is_earlier &= scores >= backend.upload(floor.astype(np.float32))[:, None]
        down, across = _true_cells(backend, is_earlier)
        if len(down) > _CROWDED * len(rows):
            kept = _near_best(later.values[rows], other.values[columns], down, across)
            down, across = down[kept], across[kept]
        later.offer(rows[down], other, columns[across])
    return bool(peaks.max() >= other.similarity[columns].min() - margin)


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
