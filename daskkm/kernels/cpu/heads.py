"""The head-and-tail bound: how many principal axes are worth scanning, and the centres turned onto them.

With a head h of a few features and a tail t of the rest, ‖x − c‖² ≥ ‖h_x − h_c‖² + (‖t_x‖ − ‖t_c‖)².
docs/exactness.md derives the margins.
"""

from __future__ import annotations

import numpy as np

from daskkm.kernels.cpu.compiler import HAS_VNNI, aligned_zeros, round_up, slabs
from daskkm.kernels.cpu.scan import GROUP, Targets, central_point, padded_targets, register_lanes
from daskkm.kernels.cpu.search import Filter

FEATURES = range(48, 4097)
FEWEST_CLUSTERS = 256
SAMPLE_CENTERS, SAMPLE_ROWS = 2048, 48
HEAD_SHARES = (1 / 16, 1 / 8, 3 / 16, 1 / 4, 5 / 16, 3 / 8, 7 / 16, 1 / 2)
# Axes suit the sample that they came from better than other centres, and too short a head costs dearly.
TRUSTED_SHARE = 5 / 6

# Work in centres of a plain scan.
CANDIDATE_COST = 8  # a candidate's features come from memory, for one row alone
# A head must take less than these. The integer grid finds only the one nearest centre.
PLAIN_WORK, GRID_WORK = 0.8, (0.55 if HAS_VNNI else 0.75)


def may_suit(n_clusters: int, n_features: int) -> bool:
    return n_clusters >= FEWEST_CLUSTERS and n_features in FEATURES


def repays_axes(n_rows: int, n_clusters: int, n_features: int) -> bool:
    """Whether a scan of so many rows costs as much as finding the axes."""
    return n_rows * n_clusters >= 40 * n_features**2


def choice_bytes(n_clusters: int, n_features: int) -> int:
    """The memory that ``choose_axes`` takes."""
    values = (3 * min(n_clusters, SAMPLE_CENTERS) + 5 * n_features) * n_features
    return 8 * values * may_suit(n_clusters, n_features)


def _sample(points: np.ndarray, count: int, shift: np.ndarray) -> np.ndarray:
    return np.subtract(points[:: -(-len(points) // count)], shift, dtype=np.float64)


def choose_axes(centers: np.ndarray, rows: np.ndarray, n: int) -> tuple[np.ndarray, float] | None:
    """The axes with the least expected work for rows like these, and that work as a share of a plain scan.

    None if the spectrum is too flat. The choice changes the speed and never a result.
    """
    (n_clusters, n_features), shift = centers.shape, central_point(centers)
    points, rows = _sample(centers, SAMPLE_CENTERS, shift), _sample(rows, SAMPLE_ROWS, shift)
    scale = np.abs(points).max()
    with np.errstate(all="ignore"):
        points, rows = points / scale, rows[np.abs(rows).max(axis=1) < 1e6 * scale] / scale
    if not len(rows) or not np.isfinite(points).all():
        return None
    nth = np.full((len(rows), n), np.inf)
    for slab in slabs(centers):
        part = np.subtract(centers[slab], shift, dtype=np.float64) / scale
        with np.errstate(all="ignore"):
            scores = np.einsum("kd,kd->k", part, part) - 2 * rows @ part.T
        nth = np.partition(np.hstack([nth, scores]), n - 1, axis=1)[:, :n]

    axes = np.linalg.eigh(points.T @ points)[1].T[::-1]
    row_norms, norms = (np.einsum("kd,kd->k", each, each) for each in (rows, points))
    row_heads, heads = (each @ axes[: n_features // 2 + GROUP].T for each in (rows, points))
    works = {}
    for count in {round_up(int(share * n_features), GROUP) for share in HEAD_SHARES}:
        roundings, slack = _margins(count, n_features, centers.dtype, 0.0)
        margin = 1.125 * roundings * np.finfo(centers.dtype).eps / 2 * (row_norms[:, None] + norms)
        trusted = slice(round(TRUSTED_SHARE * count))
        left = _with_tails(row_heads[:, trusted], row_norms, slack)
        right = _with_tails(heads[:, trusted], norms, slack)
        survivors = np.mean(norms - 2 * left @ right.T - margin <= nth[:, -1:])
        works[count] = count / n_features + count / n_clusters + CANDIDATE_COST * survivors
    count = min(works, key=works.__getitem__)
    rival = GRID_WORK if n == 1 else PLAIN_WORK
    return (axes[:count].copy(), float(works[count])) if works[count] < rival else None


def _margins(n_head: int, n_features: int, dtype: np.dtype, skew: float) -> tuple[float, float]:
    """The roundings to allow for in a score, and the tail's slack. ``skew`` is ‖AAᵀ − I‖ of the axes A."""
    roundoff = float(np.finfo(dtype).eps) / 2
    head_error = skew / roundoff + np.sqrt(n_head) * (n_features + 2)
    slack = 1.125 * (2 * head_error + n_features + n_head + 8) * roundoff
    return float(2 * head_error + 3 * n_features + 32), float(slack)


def _with_tails(heads: np.ndarray, norms: np.ndarray, slack: float, underflow: float = 0.0) -> np.ndarray:
    tails = norms * (1 + slack) - np.einsum("km,km->k", heads, heads)
    return np.column_stack([heads, np.sqrt(np.maximum(tails, 0) + underflow)])


def head_filter(centers: np.ndarray, axes: np.ndarray, differences: Targets) -> Filter | None:
    """None if scores could overflow."""
    (n_clusters, n_features), n_head, dtype = centers.shape, len(axes), centers.dtype
    padded = aligned_zeros((n_head, round_up(n_features, register_lanes(dtype))), dtype)
    padded[:, :n_features] = axes
    axes = padded[:, :n_features].astype(np.float64)  # as the kernel has them
    skew = np.linalg.norm(axes @ axes.T - np.eye(n_head)) + np.sqrt(n_head) * n_head * n_features * 2.0**-53
    roundings, slack = _margins(n_head, n_features, dtype, float(skew))

    shift, norms = central_point(centers), np.empty(n_clusters)
    points = np.empty((n_clusters, n_head + 1), dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        for slab in slabs(centers):
            shifted = (centers[slab] - shift).astype(np.float64)
            norms[slab] = np.einsum("kd,kd->k", shifted, shifted)
            points[slab] = -2 * _with_tails(shifted @ axes.T, norms[slab], slack, differences.underflow)
    if not norms.max() < differences.largest:
        return None
    return Filter(padded_targets(points, roundings, norms, shift), padded, slack)
