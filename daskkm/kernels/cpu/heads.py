"""The head-and-tail bound: how many principal axes are worth scanning, and the centres turned onto them.

With a head h of a few features and a tail t of the rest, ‖x − c‖² ≥ ‖h_x − h_c‖² + (‖t_x‖ − ‖t_c‖)².
docs/exactness.md derives the margins.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from daskkm.kernels.cpu.codes import empty_codes, round_points
from daskkm.kernels.cpu.compiler import HAS_PAIR_PRODUCTS, HAS_VNNI, aligned_zeros, read_only, round_up, slabs
from daskkm.kernels.cpu.scan import Targets, central_point, padded_targets, register_lanes
from daskkm.kernels.cpu.search import ROUNDING_SHARE, Filter

FEATURES = range(48, 4097)
FEWEST_CLUSTERS = 256
SAMPLE_CENTERS, SAMPLE_VALUES, SAMPLE_ROWS = 2048, 2**21, 48
LISTED_CENTERS = 8192
HEAD_SHARES = np.arange(1, 13) / 16
FLOAT_AXES = (0, 12, 48)  # axes that dwarf the rest would drown them in 8 bits
HEAD_STEP = 12  # whole groups of axes, and whole words

# Work in features of a plain scan, for one centre.
BYTE_WORK = 0.25 if HAS_VNNI else 0.32 if HAS_PAIR_PRODUCTS else 1.5
LISTING_WORK = 8
# Work in centres of a plain scan.
CANDIDATE_COST = 10  # a candidate's features come from memory, for one row alone
# A head must take less than these. The integer grid finds only the one nearest centre.
PLAIN_WORK, GRID_WORK = 0.8, (0.35 if HAS_VNNI else 0.45)


class Head(NamedTuple):
    axes: np.ndarray
    n_floats: int  # the first axes; the others are multiplied in 8 bits
    work: float  # that is expected, as a share of a plain scan


def may_suit(n_clusters: int, n_features: int) -> bool:
    return n_clusters >= FEWEST_CLUSTERS and n_features in FEATURES


def repays_axes(n_rows: int, n_clusters: int, n_features: int) -> bool:
    """Whether a scan of so many rows costs as much as finding the axes."""
    return n_rows * n_clusters >= 40 * n_features**2


def _sample_rows(n_clusters: int, n_features: int) -> int:
    return min(n_clusters, SAMPLE_CENTERS, SAMPLE_VALUES // n_features)


def choice_bytes(n_clusters: int, n_features: int) -> int:
    """The memory that ``choose_head`` takes."""
    count = _sample_rows(n_clusters, n_features)
    return (28 * count * n_features + 24 * min(count, n_features) ** 2) * may_suit(n_clusters, n_features)


def _principal_axes(points: np.ndarray) -> np.ndarray:
    """From the smaller of the two Gram matrices."""
    if len(points) >= points.shape[1]:
        return np.linalg.eigh(points.T @ points)[1].T[::-1]
    return np.linalg.qr(points.T @ np.linalg.eigh(points @ points.T)[1][:, ::-1])[0].T


def choose_head(centers: np.ndarray, rows: np.ndarray, n: int) -> Head | None:
    """The head with the least expected work for rows like these, or None if the spectrum is too flat.

    The choice changes the speed and never a result.
    """
    (n_clusters, n_features), shift = centers.shape, central_point(centers)
    spacing = -(-n_clusters // _sample_rows(n_clusters, n_features))
    with np.errstate(all="ignore"):
        scale = 1 / np.median(np.abs(centers[:: 16 * spacing] - shift).max(axis=1))

        def near(points: np.ndarray) -> np.ndarray:
            points = ((points - shift) * scale).astype(np.float32)
            return points[np.abs(points).max(axis=1) < 1e3]

        # Axes suit the centres that they came from better than others, so others test them.
        rows, fitted = near(rows[:: -(-len(rows) // SAMPLE_ROWS)]), near(centers[::spacing])
        points = near(centers[spacing // 2 :: spacing])
    if not len(rows) or min(len(fitted), len(points)) < 2 * HEAD_STEP:
        return None
    nth = np.full((len(rows), n), np.inf, np.float32)
    # Among very many centres, the list of candidates is full long before a row has met its nearest.
    met = centers[: max(LISTED_CENTERS, 4 * n, n_clusters // 2)]
    for slab in slabs(met):
        with np.errstate(all="ignore"):
            part = near(met[slab])
        nth = np.partition(np.hstack([nth, _squares(part) - 2 * rows @ part.T]), n - 1, axis=1)[:, :n]

    axes, row_norms, norms = _principal_axes(fitted), _squares(rows), _squares(points)
    lengths = {round_up(int(share * n_features), HEAD_STEP) for share in HEAD_SHARES}
    counts = sorted(count for count in lengths if count <= len(axes))
    row_heads, heads = (each @ axes[: max(counts, default=0)].T for each in (rows, points))
    row_sums, sums = (np.cumsum(np.pad(each, ((0, 0), (1, 0))) ** 2, axis=1) for each in (row_heads, heads))
    works, scores, summed = {}, norms - nth[:, -1:], 0
    for count in counts:
        scores, summed = scores - 2 * row_heads[:, summed:count] @ heads[:, summed:count].T, count
        roundings, slack = _margins(count, n_features, centers.dtype, 0.0)
        margin = 1.125 * roundings * float(np.finfo(centers.dtype).eps) / 2 * (row_norms[:, None] + norms)
        for n_floats in {min(count, each) for each in (*FLOAT_AXES, count)}:
            row_tails, tails = (
                np.sqrt(
                    np.abs(
                        whole * (1 + slack)
                        - head[:, count]
                        + 2 * ROUNDING_SHARE * (head[:, count] - head[:, n_floats])
                    )
                )
                for whole, head in ((row_norms, row_sums), (norms, sums))
            )
            survivors = np.mean(scores - 2 * row_tails[:, None] * tails <= margin)
            scan = (n_floats + BYTE_WORK * (count - n_floats) + LISTING_WORK) / n_features
            works[count, n_floats] = scan + count / n_clusters + CANDIDATE_COST * float(survivors)
    count, n_floats = min(works, key=works.__getitem__, default=(0, 0))
    if works.get((count, n_floats), np.inf) >= (GRID_WORK if n == 1 else PLAIN_WORK):
        return None
    # A fixed rotation gives the rounded features equal variance, which makes the most of 8 bits.
    axes = np.linalg.qr(axes[:count].T.astype(np.float64))[0].T
    turn = np.linalg.qr(np.random.default_rng(0).standard_normal((count - n_floats,) * 2))[0]
    return Head(np.vstack([axes[:n_floats], turn @ axes[n_floats:]]), n_floats, works[count, n_floats])


def _squares(points: np.ndarray) -> np.ndarray:
    return np.einsum("kd,kd->k", points, points)


def _margins(n_head: int, n_features: int, dtype: np.dtype, skew: float) -> tuple[float, float]:
    """The roundings to allow for in a score, and the tail's slack. ``skew`` is ‖AAᵀ − I‖ of the axes A."""
    roundoff = float(np.finfo(dtype).eps) / 2
    head_error = skew / roundoff + np.sqrt(n_head) * (n_features + 2)
    slack = 1.125 * (2 * head_error + n_features + n_head + 8) * roundoff
    return float(2 * head_error + 3 * n_features + 64), float(slack)


def head_filter(centers: np.ndarray, head: Head, differences: Targets) -> Filter | None:
    """None if scores could overflow."""
    (n_clusters, n_features), n_head, dtype = centers.shape, len(head.axes), centers.dtype
    padded = aligned_zeros((n_head, round_up(n_features, register_lanes(dtype))), dtype)
    padded[:, :n_features] = head.axes
    axes = padded[:, :n_features].astype(np.float64)  # as the kernel has them
    skew = np.linalg.norm(axes @ axes.T - np.eye(n_head)) + np.sqrt(n_head) * n_head * n_features * 2.0**-53
    roundings, slack = _margins(n_head, n_features, dtype, float(skew))

    shift, n_floats, underflow = central_point(centers), head.n_floats, differences.underflow
    points, (norms, tails) = np.empty((n_clusters, n_floats + 1), dtype), np.empty((2, n_clusters))
    codes, origin = empty_codes(n_clusters, n_head - n_floats, dtype), np.zeros(n_head, dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        for slab in slabs(centers, 4):
            shifted = centers[slab] - shift
            heads = shifted @ padded[:, :n_features].T
            norms[slab] = np.einsum("kd,kd->k", shifted, shifted, dtype=np.float64)
            if not 64 * norms[slab].max() < differences.largest:
                return None
            tails[slab] = norms[slab] * (1 + slack) - np.einsum("km,km->k", heads, heads, dtype=np.float64)
            points[slab, :n_floats] = -2 * heads[:, :n_floats]
            round_points(read_only(heads[:, n_floats:]), origin, float(np.sqrt(underflow)), codes, slab.start)
    rounded, errors = (each[:n_clusters].astype(np.float64) for each in (codes.norms, codes.errors))
    rounding = errors / ROUNDING_SHARE + ROUNDING_SHARE * (np.sqrt(rounded) + np.sqrt(errors)) ** 2
    points[:, n_floats] = -2 * np.sqrt(np.maximum(tails, 0) + 1.01 * rounding + underflow)
    targets = padded_targets(points, roundings, norms, shift)
    return Filter(targets._replace(largest=targets.largest / 64), n_floats + 1, padded, codes, slack)
