"""Checks a device's fused kernels against the portable ones, and its ranking against the host."""

from __future__ import annotations

import numpy as np

from daskkm.kernels.cuda import partials, ranking, sums
from daskkm.kernels.cuda.launcher import DeviceCenters, Launcher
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


def why_not_ranking(launcher: Launcher) -> str | None:
    device, (rows, centers), count = launcher.device, hard_block(40, 21, 70), 3
    squares = np.square(rows[:, None].astype(np.float64) - centers).cumsum(axis=2)[:, :, -1]
    expected = squares.argsort(axis=1, kind="stable")[:, :count]
    on_device, loaded = device.to_device(rows), DeviceCenters(centers, device.to_device(centers))
    found = ranking.rank(launcher, on_device, loaded.values, count)
    if n_wrong := np.count_nonzero(device.to_host(found.labels) != expected):
        return f"it got {n_wrong} of {expected.size} labels wrong in the self-check"
    estimates = device.to_host(ranking.estimate_two(launcher, on_device, loaded, fused=False).distances)
    if not np.allclose(estimates, np.sort(squares)[:, :2], rtol=0.05, atol=0.05):
        return "its estimates of distances were wrong in the self-check"
    return None
