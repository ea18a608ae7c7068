"""The compiled loops over sparse rows. They lie in one file, because Numba's cache watches only that."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from daskkm.kernels.cpu.compiler import inlined, kernel, routine
from daskkm.kernels.cpu.vectors import prefetch
from daskkm.protocols import OMITTED

ROUNDOFF = 2.0**-53
UNDERFLOW = 1e-300  # more than all of a row's products can lose below float64's range
VALUES_AHEAD = 8  # the centres' values for a feature are fetched this many of a row's values early
TILE_FEATURES = 256  # transposed together, so that the part being written stays in the cache


class Csr(NamedTuple):
    indptr: np.ndarray  # int64
    indices: np.ndarray  # int32
    data: np.ndarray


class CenterIndex(NamedTuple):
    """The centres' non-zero values, by centre and by feature.

    A feature that many centres use lists all of them, zeros included, and then needs no ``owners``.
    """

    by_center: Csr
    starts: np.ndarray  # of each feature in owners and values
    owners: np.ndarray  # increasing within a feature
    values: np.ndarray
    norms: np.ndarray  # squared, summed in feature order
    norm_errors: np.ndarray  # what rounding dropped from that sum


@kernel
def prepare_values(rows: Csr, nodata: float, unit_norm: bool, narrow: bool, valid: Any) -> None:
    """Apply a ``Preparation`` in place. Zeros change neither a row's norm nor its rounding."""
    for row in range(len(valid)):
        values = rows.data[rows.indptr[row] : rows.indptr[row + 1]]
        n_bad = 0
        for at in range(len(values)):
            n_bad += (values[at] == nodata) | (values[at] * 0 != 0)
        if unit_norm:
            total = 0.0
            for at in range(len(values)):
                total += values[at] * values[at]
            n_bad += total == 0
            for at in range(len(values)):
                scaled = values[at] / math.sqrt(total)
                values[at] = np.float32(scaled) if narrow else scaled
        valid[row] = n_bad == 0


@kernel
def list_nonzeros(dense: Any, out: Csr) -> None:
    """``out`` needs room for one value more than it gets."""
    count = np.uint64(0)
    for row in range(len(dense)):
        for feature in range(dense.shape[1]):
            out.indices[count], out.data[count] = feature, dense[row, feature]
            count += np.uint64(dense[row, feature] != 0)
        out.indptr[row + 1] = count


@inlined
def _two_sum(total: float, error: float, term: float) -> tuple[float, float]:
    """Knuth's sum that also collects what each addition rounds away."""
    result = total + term
    absorbed = result - total
    return result, error + ((total - (result - absorbed)) + (term - absorbed))


@kernel
def fill_index(index: CenterIndex, cursors: Any, n_filled: Any) -> None:
    """Fill in all that follows from ``by_center`` and ``starts``."""
    centers, n_clusters = index.by_center, len(index.norms)
    for first in range(0, len(n_filled), TILE_FEATURES):
        for center in range(n_clusters):
            at, stop = cursors[center], centers.indptr[center + 1]
            norm, error = index.norms[center], index.norm_errors[center]
            while at < stop and centers.indices[np.uint64(at)] < first + TILE_FEATURES:
                feature, value = np.uint32(centers.indices[np.uint64(at)]), centers.data[np.uint64(at)]
                start = index.starts[feature]
                if index.starts[feature + 1] - start == n_clusters:
                    index.values[np.uint64(start + center)] = value
                else:
                    place = np.uint64(start + n_filled[feature])
                    index.owners[place], index.values[place] = center, value
                    n_filled[feature] += 1
                norm, error = _two_sum(norm, error, np.float64(value) * np.float64(value))
                at += 1
            cursors[center], index.norms[center], index.norm_errors[center] = at, norm, error


@inlined
def _multiply(rows: Csr, row: int, index: CenterIndex, products: Any) -> float:
    """Fill in the row's product with every centre, and return its squared norm."""
    n_clusters, norm = len(products), 0.0
    for center in range(n_clusters):
        products[center] = 0
    for at in range(rows.indptr[row], rows.indptr[row + 1]):
        coming = np.uint32(rows.indices[min(at + VALUES_AHEAD, len(rows.indices) - 1)])
        first = index.starts[coming]
        for place in range(first, min(index.starts[coming + 1], first + 128), 64 // index.values.itemsize):
            prefetch(index.values, place)
        feature, value = np.uint32(rows.indices[at]), rows.data[at]
        norm += value * value
        start, stop = np.uint64(index.starts[feature]), np.uint64(index.starts[feature + 1])
        if stop - start == n_clusters:
            for center in range(n_clusters):
                products[center] += value * index.values[start + np.uint64(center)]
        else:
            for listed in range(start, stop):
                products[np.uint32(index.owners[listed])] += value * index.values[listed]
    return norm


@inlined
def _coordinate(index: CenterIndex, center: int, feature: int) -> float:
    low, stop = index.starts[feature], index.starts[feature + 1]
    if stop - low == len(index.norms):
        return np.float64(index.values[low + center])
    high = stop
    while low < high:
        middle = (low + high) >> 1
        if index.owners[middle] < center:
            low = middle + 1
        else:
            high = middle
    return np.float64(index.values[low]) if low < stop and index.owners[low] == center else 0.0


@inlined
def _n_terms(rows: Csr, row: int, index: CenterIndex, center: int) -> int:
    """More than the roundings in any one sum over this row and this centre."""
    counts = index.by_center.indptr
    return rows.indptr[row + 1] - rows.indptr[row] + counts[center + 1] - counts[center] + 8


@routine
def _defining_distance(rows: Csr, row: int, index: CenterIndex, center: int) -> float:
    """The squared differences in feature order. Features where both are zero would add nothing."""
    centers, total = index.by_center, 0.0
    at, stop = rows.indptr[row], rows.indptr[row + 1]
    if at == stop:
        return index.norms[center]
    for place in range(centers.indptr[center], centers.indptr[center + 1]):
        feature, difference = centers.indices[place], np.float64(centers.data[place])
        while at < stop and rows.indices[at] < feature:
            total += rows.data[at] * rows.data[at]
            at += 1
        if at < stop and rows.indices[at] == feature:
            difference -= rows.data[at]
            at += 1
        total += difference * difference
    for rest in range(at, stop):
        total += rows.data[rest] * rows.data[rest]
    return total


@routine
def _distance(rows: Csr, row: int, index: CenterIndex, center: int) -> float:
    """The squared distance from the row's features alone, within 4 × n_terms roundoffs of the definition.

    The other features add the centre's norm, less its squares at the row's. That subtraction is done in
    twice the precision, which serves until the distance is about as small as the norm's last digits.
    """
    inside = covered = error = 0.0
    for at in range(rows.indptr[row], rows.indptr[row + 1]):
        coordinate = _coordinate(index, center, np.uint32(rows.indices[at]))
        difference = rows.data[at] - coordinate
        inside += difference * difference
        covered, error = _two_sum(covered, error, coordinate * coordinate)
    norm = index.norms[center]
    total = inside + ((norm - covered) + (index.norm_errors[center] - error))
    if total > _n_terms(rows, row, index, center) * ROUNDOFF * norm + UNDERFLOW:
        return total
    return _defining_distance(rows, row, index, center)


@inlined
def _insert(keys: Any, labels: Any, n_kept: int, key: float, label: int) -> None:
    """Offer one more to the smallest keys so far. Equal keys stay in the order of their coming."""
    place = min(n_kept, len(keys) - 1)
    if n_kept < len(keys) or key < keys[place]:
        while place and key < keys[place - 1]:
            keys[place], labels[place] = keys[place - 1], labels[place - 1]
            place -= 1
        keys[place], labels[place] = key, label


@kernel
def rank_centers(
    rows: Csr, valid: Any, index: CenterIndex, decide: bool, work: Any, candidates: Any, labels: Any, out: Any
) -> int:
    """Fill in each row's nearest centres and squared distances. Returns how many rows had near ties.

    Without ``decide``, near ties are ordered by ``_distance``, whose minimum is then all that counts.
    """
    products, lows, distances = work[0], work[1], work[2]
    n_rechecked = 0
    for row in range(len(valid)):
        keys, nearest = out[row], labels[row]
        if not valid[row]:
            for place in range(len(keys)):
                keys[place], nearest[place] = np.nan, OMITTED
            continue

        # The product proposes. With u the roundoff, ‖c‖² − 2x·c + ‖x‖² is within
        # 3 × n_terms × u × (‖x‖² + ‖c‖²) of the defining sum, the rounding of that sum included.
        row_norm = _multiply(rows, row, index, products)
        for center in range(len(products)):
            score = index.norms[center] - 2 * products[center]
            scale = row_norm + index.norms[center]
            margin = 4 * ROUNDOFF * _n_terms(rows, row, index, center) * scale + UNDERFLOW
            lows[center] = score - margin
            _insert(keys, nearest, center, score + margin if margin < np.inf else np.inf, center)
        ceiling, count, most_terms = keys[-1], 0, 0
        for center in range(len(products)):
            if not lows[center] > ceiling:
                candidates[count], distances[count] = center, _distance(rows, row, index, center)
                most_terms = max(most_terms, _n_terms(rows, row, index, center))
                _insert(keys, nearest, count, distances[count], center)
                count += 1
        if count == 1 or not decide:
            continue

        # The definition decides between candidates whose distances are too close to tell apart.
        slack = 1 + 16 * ROUNDOFF * most_terms
        ceiling, n_kept, tied = keys[-1] * slack, 0, False
        for place in range(count):
            key = distances[place]
            if key > ceiling:
                continue
            for other in range(count):
                if other != place and distances[other] <= key * slack and key <= distances[other] * slack:
                    key, tied = _defining_distance(rows, row, index, candidates[place]), True
                    break
            _insert(keys, nearest, n_kept, key, candidates[place])
            n_kept += 1
        n_rechecked += tied
    return n_rechecked


@kernel
def fill_squares(rows: Csr, valid: Any, index: CenterIndex, out: Any) -> None:
    """Each row's squared distance to every centre: from the product, unless that cancels."""
    for row in range(len(valid)):
        squares = out[row]
        row_norm = _multiply(rows, row, index, squares)
        for center in range(len(squares)):
            scale = row_norm + index.norms[center]
            squares[center] = scale - 2 * squares[center] if valid[row] else np.nan
            if valid[row] and not 8 * squares[center] > scale + UNDERFLOW:
                squares[center] = _distance(rows, row, index, center)


@kernel
def fill_distances(rows: Csr, index: CenterIndex, labels: Any, out: Any) -> None:
    for row in range(len(labels)):
        out[row] = np.nan if labels[row] == OMITTED else _distance(rows, row, index, np.int64(labels[row]))


@kernel
def sum_groups(rows: Csr, weights: Any, members: Any, ends: Any, sums: Any, seen: Any, out: Csr) -> None:
    """Add up weighted rows by group, in the order of ``members``. The result's indices are unsorted.

    ``sums`` and ``seen`` are zeros, one for each feature. ``out`` needs room for one value more.
    """
    count, first = np.uint64(0), 0
    for group in range(len(ends)):
        began = count
        for member in range(first, ends[group]):
            row = members[member]
            for at in range(np.uint64(rows.indptr[row]), np.uint64(rows.indptr[row + 1])):
                feature = np.uint32(rows.indices[at])
                sums[feature] += weights[row] * rows.data[at]
                out.indices[count] = feature
                count += np.uint64(not seen[feature])
                seen[feature] = True
        for place in range(began, count):
            feature = np.uint32(out.indices[place])
            out.data[place], sums[feature], seen[feature] = sums[feature], 0, False
        out.indptr[group + 1], first = count, ends[group]
