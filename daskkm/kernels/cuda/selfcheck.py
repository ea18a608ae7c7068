"""Checks a device's fused kernels against the portable ones, and its other kernels against the host."""

from __future__ import annotations

import numpy as np

from daskkm.kernels.cuda import averages, pairs, partials, ranking, sums
from daskkm.kernels.cuda.launcher import N_BLOCK_COUNTERS, DeviceCenters, Launcher
from daskkm.kernels.cuda.tiers import label_rows

OLDEST_ARCHITECTURE = 75
# Whole tiles of centres: a kernel that mixes up their order must not send a later one out of bounds.
SHAPES = {"low-dimension": (3, 41), "one-read": (109, 7), "few-centres": (40, 128), "tensor-core": (72, 512)}
N_HARD_ROWS, N_CLEAR_ROWS = 203, 100


def hard_block(n_rows: int, n_features: int, n_centers: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Float32 rows far from the origin, from clearly nearer to one of two centres to exactly between them."""
    rng = np.random.default_rng(seed)
    centers = 100 + rng.standard_normal((n_centers, n_features))
    centers[-1] = centers[0]
    first, second = centers[rng.integers(0, n_centers, (2, n_rows))]
    share = 0.5 + rng.choice([-1, 1], (n_rows, 1)) * 10 ** rng.uniform(-8, -0.5, (n_rows, 1))
    return (first + share * (second - first)).astype(np.float32), centers.astype(np.float32)


def why_not_fused(launcher: Launcher) -> str | None:
    device = launcher.device
    if device.architecture < OLDEST_ARCHITECTURE:
        return (
            f"its compute capability is {device.architecture / 10}, and they need {OLDEST_ARCHITECTURE / 10}"
        )
    for regime, shape in SHAPES.items():
        host_rows, host_centers = hard_block(N_HARD_ROWS, *shape)
        host_rows = np.concatenate([host_rows, np.resize(host_centers[1:-1], (N_CLEAR_ROWS, shape[0]))])
        rows, centers = (
            device.to_device(host_rows),
            DeviceCenters(host_centers, device.to_device(host_centers)),
        )
        labels, counters = label_rows(launcher, rows, centers, fused=False)
        expected = partials.on_host(
            launcher, sums.sum_by_label(launcher, rows, None, centers.values, labels, counters)
        )
        try:
            fused_labels = device.to_host(label_rows(launcher, rows, centers, fused=True)[0])
            found = partials.on_host(launcher, sums.step(launcher, rows, None, centers, fused=True))
        except RuntimeError as error:  # NVRTC's refusal, or the driver's
            return f"the {regime} kernel failed: {error}"
        if n_wrong := np.count_nonzero(fused_labels != device.to_host(labels)):
            return f"the {regime} kernel got {n_wrong} of {len(host_rows)} labels wrong in the self-check"
        if not np.allclose(found.sums, expected.sums, rtol=1e-12, atol=0):
            return f"the {regime} kernel got the sums wrong in the self-check"
        # Rechecks put garbage scores right, and so would only make a broken kernel slow.
        if found.n_rechecked > N_HARD_ROWS:
            return f"the {regime} kernel left clear rows in doubt in the self-check"
    return None


def _squares(rows: np.ndarray, centers: np.ndarray) -> np.ndarray:
    return np.square(rows[:, None].astype(np.float64) - centers).cumsum(axis=2)[:, :, -1]


def why_not_ranking(launcher: Launcher, fused: bool) -> str | None:
    device, (rows, centers), count = launcher.device, hard_block(40, 21, 300), 3
    squares = _squares(rows, centers)
    expected = squares.argsort(axis=1, kind="stable")[:, :count]
    on_device, loaded = device.to_device(rows), DeviceCenters(centers, device.to_device(centers))
    found = ranking.rank(launcher, on_device, loaded, count, fused)
    if n_wrong := np.count_nonzero(device.to_host(found.labels) != expected):
        return f"it got {n_wrong} of {expected.size} labels wrong"
    estimates = device.to_host(ranking.estimate_two(launcher, on_device, loaded, fused).distances)
    if not np.allclose(estimates, np.sort(squares)[:, :2], rtol=0.05, atol=0.05):
        return "its estimates of distances were wrong"
    return None


def why_not_compacting(launcher: Launcher, fused: bool) -> str | None:
    device, (rows, centers) = launcher.device, hard_block(40, 3, 70)
    labels, expected = (np.arange(40, dtype=np.int32) ** 2) % 70 - 1, np.zeros((71, 3))
    np.add.at(expected, labels, rows)
    rows, centers, labels = map(device.to_device, (rows, centers, labels))
    partial = sums.sum_by_label(
        launcher, rows, None, centers, labels, device.zeros(N_BLOCK_COUNTERS, np.int32)
    )
    is_right = np.allclose(partials.on_host(launcher, partial).sums, expected[:-1], rtol=1e-12, atol=0)
    return None if is_right else "its sums were wrong"


def why_not_following(launcher: Launcher, fused: bool) -> str | None:
    """Each cluster has two rows, an axis, and averages of 1. The rate is a half."""
    device, (rows, centers) = launcher.device, hard_block(20, 45, 10)
    axes, offsets = np.eye(10, 45, dtype=np.float32), rows.reshape(10, 2, 45) - centers[:, None].astype(float)
    lengths = np.einsum("krd,kd->kr", offsets, axes)
    pulls = (axes + np.einsum("kr,krd->kd", lengths, offsets)) / 2
    norms = np.linalg.norm(pulls, axis=1)
    spreads = (1 + np.square(lengths).sum(axis=1)) / 2
    expected = centers + offsets.sum(axis=1) / 3, pulls / norms[:, None], [np.full(10, 1.5), spreads, norms]
    old = device.to_device(centers), device.to_device(axes), np.ones((3, 10))
    batch = device.to_device(rows), np.arange(20), np.ones(20), np.arange(0, 21, 2)
    *arrays, new = averages.follow(launcher, *batch, old, 0.5, False)
    found = *device.all_to_host(*arrays), new
    is_right = all(np.allclose(*pair, rtol=1e-6, atol=1e-6) for pair in zip(found, expected, strict=True))
    return None if is_right else "its averages were wrong"


def why_not_searching(launcher: Launcher, fused: bool) -> str | None:
    device, rng = launcher.device, np.random.default_rng(0)
    rows = rng.standard_normal((140, 21))
    rows = (rows / np.linalg.norm(rows, axis=1, keepdims=True)).astype(np.float32)
    left, right, squares = device.to_device(rows[:70]), device.to_device(rows[70:]), _squares(rows, rows)

    homes = squares[:70, 70:].argmin(axis=1)
    room = (
        np.sqrt(squares[70 + homes, 70:]) / 4
        - (squares[:70, 70:] - squares[:70, 70:].min(axis=1)[:, None]) / 2
    )
    found = pairs.list_visits(launcher, left, right, slice(None), None, 2.0**-9, 0.25)
    is_listed = np.zeros((70, 70), bool)
    is_listed[pairs.read_visits(device.to_host, found, 70)[:2]] = True
    if not is_listed[room > 0.01].all() or is_listed[room < -0.05].any():
        return "it listed the wrong visits"

    ranks, sides = rng.permutation(140), np.arange(140) // 70
    squares[(ranks[:, None] < ranks) | (sides[:, None] == sides)] = np.inf
    expected = [[row, squares[row].argmin()] for row in np.flatnonzero(squares.min(axis=1) < 1.2)]
    meeting = np.arange(70), np.arange(70)
    tiles, _ = pairs.plan_tiles(device.to_device, left, right, ranks, np.full(140, 1.2), [meeting])
    pairs.compare_tiles(launcher, tiles)
    listed, count = pairs.compare_tiles(launcher, tiles, range(len(tiles.hits)))
    is_right = sorted(device.to_host(listed[: int(device.to_host(count)[0])]).tolist()) == expected
    return None if is_right else "it found the wrong pairs"
