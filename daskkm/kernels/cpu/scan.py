"""Fast scans that propose a centre for each row, with a lower bound on its distance to all the others.

The bounds are on true squared distances. docs/exactness.md derives their margins.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from daskkm.kernels.cpu.compiler import (
    PANEL_REGISTERS,
    REGISTER_BYTES,
    aligned_zeros,
    inlined,
    kernel,
    round_up,
    routine,
)
from daskkm.kernels.cpu.exact import OCTET
from daskkm.kernels.cpu.vectors import (
    element,
    fill,
    lane_sum,
    load,
    load_first,
    maximum,
    minimum,
    multiply_add,
    panel_zeros,
    prefetch,
    register_zeros,
    reinterpret,
    store,
    transpose_square,
    where,
    width,
)

GROUP = 6  # centres whose sums are in registers at once
RUN = 60  # centres told apart by the lowest bits of their scores
INDEX_MASK = 63
TALLEST_PANEL = 64


class Targets(NamedTuple):
    """Centres as one kind of scan reads them, in the working precision, padded to whole groups."""

    expanded: bool  # scores are ‖x‖² − 2x·c + ‖c‖² about the shift, and not sums of squared differences
    points: np.ndarray  # −2(c − shift) if expanded, otherwise c
    norms: np.ndarray  # ‖c − shift‖², less its share of the margin; only if expanded
    shift: np.ndarray
    keep: float  # one less the relative margin
    underflow: float  # the absolute margin
    largest: float  # a norm or a lower bound beyond this may have overflowed


class Proposals(NamedTuple):
    """What a scan finds for the rows that it is given, by their place in the list."""

    labels: np.ndarray
    lower_bounds: np.ndarray  # for every centre but the proposed one
    lowest: np.ndarray  # a lower bound for the proposed one too; panel scans only
    panel: np.ndarray  # scratch: some rows, feature by feature
    starts: np.ndarray  # scratch: where those rows begin


def register_lanes(dtype: np.dtype) -> int:
    return REGISTER_BYTES // dtype.itemsize


def empty_proposals(n_rows: int, n_features: int, dtype: np.dtype) -> Proposals:
    """``n_features`` is zero where no panel is needed."""
    n_rows, lanes = round_up(n_rows, TALLEST_PANEL), register_lanes(dtype)
    panel = aligned_zeros((round_up(n_features, lanes), PANEL_REGISTERS * lanes), dtype)
    starts = np.empty(TALLEST_PANEL, np.int64)
    return Proposals(np.empty(n_rows, np.int32), np.empty(n_rows), np.empty(n_rows), panel, starts)


def _blank_targets(shape: tuple[int, int], roundings: float, norms: np.ndarray | None, shift: Any) -> Targets:
    """With all points zero. ``shift`` has the rows' features and the working precision."""
    (n_points, n_columns), dtype, limits = shape, shift.dtype, np.finfo(shift.dtype)
    lanes = max(register_lanes(dtype), OCTET)
    keep = 1 - 1.125 * roundings * float(limits.eps) / 2
    points = aligned_zeros((round_up(n_points, GROUP), round_up(n_columns, lanes)), dtype)
    padded_norms, padded_shift = (
        np.full(len(points), np.inf, dtype),
        np.zeros(round_up(len(shift), lanes), dtype),
    )
    padded_shift[: len(shift)] = shift
    if norms is None:
        points[n_points:] = np.inf
    else:
        padded_norms[:n_points] = norms * keep
    underflow, largest = 8 * (len(shift) + 2) * float(limits.tiny), float(limits.max) / 16
    return Targets(norms is not None, points, padded_norms, padded_shift, keep, underflow, largest)


def padded_targets(points: np.ndarray, roundings: float, norms: np.ndarray | None, shift: Any) -> Targets:
    targets = _blank_targets(points.shape, roundings, norms, shift)
    targets.points[: len(points), : points.shape[1]] = points
    return targets


def difference_targets(centers: np.ndarray, by_rows: bool = False) -> Targets:
    """For ``scan_panels``, or for ``scan_rows``, whose lanes each sum only a share of the features."""
    n_features = centers.shape[1]
    roundings = (n_features / register_lanes(centers.dtype) if by_rows else n_features) + 12
    return padded_targets(centers, roundings, None, np.zeros(n_features, centers.dtype))


def central_point(centers: np.ndarray) -> np.ndarray:
    """A median, which one far centre cannot drag away from the data."""
    sample = np.sort(centers[:: max(1, len(centers) // 32)], axis=0)
    return sample[len(sample) // 2]


def expansion_targets(centers: np.ndarray) -> Targets | None:
    """None if scores could overflow."""
    (n_clusters, n_features), shift = centers.shape, central_point(centers)
    # Float64 norms are no more precise than float64 scores, so their rounding counts too.
    roundings = (2 if centers.dtype == np.float32 else 3) * n_features + 16
    targets = _blank_targets(centers.shape, roundings, np.zeros(n_clusters), shift)
    shifted = targets.points[:n_clusters, :n_features]
    with np.errstate(over="ignore", invalid="ignore"):
        np.subtract(centers, shift, out=shifted)
        norms = np.einsum("kd,kd->k", shifted, shifted, dtype=np.float64)
    if not norms.max() < targets.largest:
        return None
    shifted *= -2
    targets.norms[:n_clusters] = norms * targets.keep
    return targets


@routine
def pack_panel(rows: Any, starts: Any, height: int, shift: Any, panel: Any, at: int) -> None:
    """Lay ``height`` rows out feature by feature, so that each row has a lane to itself."""
    n_features, like = rows.shape[1], register_zeros(rows)
    for first in range(0, height, width(like)):
        for feature in range(0, n_features, width(like)):
            origin, target = load(like, shift, feature), at + feature * height + first
            transpose_square(
                rows, starts, first, feature, n_features - feature, origin, panel, target, height
            )


@inlined
def rank(score: Any, index: int, best: Any, second: Any) -> Any:
    """Scores that are not negative order as their bits do, so one integer holds both score and index."""
    key = (score & ~INDEX_MASK) | index
    return minimum(best, key), minimum(second, maximum(best, key))


@inlined
def add_square(column: Any, coordinate: Any, total: Any) -> Any:
    difference = column - coordinate
    return multiply_add(difference, difference, total)


@inlined
def squared_norms(panel: Any, at: int, n_features: int) -> Any:
    """The number of features is even, or the panel is padded with zeros."""
    even = odd = zeros = panel_zeros(panel)  # two sums, so that neither waits for itself
    for position in range(at, at + n_features * width(zeros), 2 * width(zeros)):
        first, second = load(zeros, panel, position), load(zeros, panel, position + width(zeros))
        even, odd = multiply_add(first, first, even), multiply_add(second, second, odd)
    return even + odd


@inlined
def six_products(panel: Any, at: int, n_features: int, points: Any, group: int, sums: Any) -> Any:
    """Add the products of a panel's rows with the six points from ``group`` on."""
    s0, s1, s2, s3, s4, s5 = sums
    stride, height = points.shape[1], width(s0)
    first = group * stride
    for feature in range(n_features):
        column = load(s0, panel, at + feature * height)
        s0 = multiply_add(column, element(points, first + feature), s0)
        s1 = multiply_add(column, element(points, first + feature + stride), s1)
        s2 = multiply_add(column, element(points, first + feature + 2 * stride), s2)
        s3 = multiply_add(column, element(points, first + feature + 3 * stride), s3)
        s4 = multiply_add(column, element(points, first + feature + 4 * stride), s4)
        s5 = multiply_add(column, element(points, first + feature + 5 * stride), s5)
    return s0, s1, s2, s3, s4, s5


@kernel
def scan_panels(rows: Any, members: Any, count: int, targets: Targets, found: Proposals) -> None:
    """Score the first ``count`` members against all targets, a panel of rows and six centres at a time."""
    n_features, points, norms, panel = rows.shape[1], targets.points, targets.norms, found.panel
    stride, zeros = points.shape[1], panel_zeros(rows)
    height = width(zeros)
    for first in range(0, count, height):
        for lane in range(height):
            found.starts[lane] = element(members, min(first + lane, count - 1)) * n_features
        pack_panel(rows, found.starts, height, targets.shift, panel, np.intp(0))
        row_norms = squared_norms(panel, 0, n_features) * targets.keep if targets.expanded else zeros

        best = second = reinterpret(fill(zeros, np.inf))
        best_run = reinterpret(zeros)
        for run in range(0, len(points), RUN):
            before = best
            for group in range(run, min(run + RUN, len(points)), GROUP):
                at = group * stride
                if targets.expanded:
                    s0, s1 = fill(zeros, element(norms, group)), fill(zeros, element(norms, group + 1))
                    s2, s3 = fill(zeros, element(norms, group + 2)), fill(zeros, element(norms, group + 3))
                    s4, s5 = fill(zeros, element(norms, group + 4)), fill(zeros, element(norms, group + 5))
                    own = s0, s1, s2, s3, s4, s5
                    s0, s1, s2, s3, s4, s5 = six_products(panel, 0, n_features, points, group, own)
                    s0, s1, s2 = s0 + row_norms, s1 + row_norms, s2 + row_norms
                    s3, s4, s5 = s3 + row_norms, s4 + row_norms, s5 + row_norms
                else:
                    s0 = s1 = s2 = s3 = s4 = s5 = zeros
                    for feature in range(n_features):
                        column = load(zeros, panel, feature * height)
                        s0 = add_square(column, element(points, at + feature), s0)
                        s1 = add_square(column, element(points, at + feature + stride), s1)
                        s2 = add_square(column, element(points, at + feature + 2 * stride), s2)
                        s3 = add_square(column, element(points, at + feature + 3 * stride), s3)
                        s4 = add_square(column, element(points, at + feature + 4 * stride), s4)
                        s5 = add_square(column, element(points, at + feature + 5 * stride), s5)
                index = group - run
                best, second = rank(reinterpret(s0), index, best, second)
                best, second = rank(reinterpret(s1), index + 1, best, second)
                best, second = rank(reinterpret(s2), index + 2, best, second)
                best, second = rank(reinterpret(s3), index + 3, best, second)
                best, second = rank(reinterpret(s4), index + 4, best, second)
                best, second = rank(reinterpret(s5), index + 5, best, second)
            best_run = where(best < before, run, best_run)

        store(found.labels, first, best_run + (best & INDEX_MASK))
        store(found.lower_bounds, first, _lower_bound(second, row_norms, targets))
        store(found.lowest, first, _lower_bound(best, row_norms, targets))


@inlined
def _lower_bound(key: Any, row_norms: Any, targets: Targets) -> Any:
    score = minimum(maximum(reinterpret(key & ~INDEX_MASK), 0), targets.largest)
    if not targets.expanded:  # an expanded score has had its relative margin taken off already
        score = score * targets.keep
    return where(row_norms < targets.largest, maximum(score - targets.underflow, 0), fill(score, 0))


@routine
def scan_rows(
    rows: Any, members: Any, count: int, n_clusters: int, targets: Targets, found: Proposals
) -> None:
    """Sum squared differences along each row as it lies. For few centres, a transpose would cost more."""
    n_features, points, zeros = rows.shape[1], targets.points, register_zeros(rows)
    stride, lanes = points.shape[1], width(zeros)
    whole = n_features & -2 * lanes
    for place in range(count):
        start = element(members, place) * n_features
        label, best, second = 0, np.inf, np.inf
        # The second half of the next tile, so that memory is not idle during the scan.
        ahead = (element(members, 0) + count) * n_features + ((count + place) * n_features >> 1)
        for group in range(0, n_clusters, 3):
            s0 = s1 = s2 = t0 = t1 = t2 = zeros
            for feature in range(0, whole, 2 * lanes):
                at = group * stride + feature
                prefetch(rows, ahead + (feature >> 1))
                part, following = (
                    load(zeros, rows, start + feature),
                    load(zeros, rows, start + feature + lanes),
                )
                s0 = add_square(part, load(zeros, points, at), s0)
                s1 = add_square(part, load(zeros, points, at + stride), s1)
                s2 = add_square(part, load(zeros, points, at + 2 * stride), s2)
                t0 = add_square(following, load(zeros, points, at + lanes), t0)
                t1 = add_square(following, load(zeros, points, at + lanes + stride), t1)
                t2 = add_square(following, load(zeros, points, at + lanes + 2 * stride), t2)
            s0, s1, s2 = s0 + t0, s1 + t1, s2 + t2
            for feature in range(whole, n_features, lanes):
                at, part = (
                    group * stride + feature,
                    load_first(zeros, rows, start + feature, n_features - feature),
                )
                s0 = add_square(part, load(zeros, points, at), s0)
                s1 = add_square(part, load(zeros, points, at + stride), s1)
                s2 = add_square(part, load(zeros, points, at + 2 * stride), s2)
            for index, score in enumerate((lane_sum(s0), lane_sum(s1), lane_sum(s2))):
                label = group + index if score < best else label
                second = min(second, max(best, score))
                best = min(best, score)
        found.labels[place] = label
        found.lower_bounds[place] = max(min(second, targets.largest) * targets.keep - targets.underflow, 0.0)
