"""Measures how the tensor cores round, against what the bound allows them."""

import numpy as np

from daskkm.kernels.cuda import bounds
from daskkm.kernels.cuda.launcher import DeviceCenters, Launcher
from daskkm.kernels.cuda.operands import TILE_ROWS
from daskkm.kernels.cuda.products import ProductLabeller

PATTERNS = ("mixed signs", "one sign", "one large term")


def operands(pattern, n_features, rng):
    """Float16 rows and centres. Truncation adds up where signs agree and small terms follow a large one."""
    values = rng.uniform(0.5, 1, (TILE_ROWS + 7, n_features))
    if pattern == "mixed signs":
        values *= rng.choice([-1, 1], values.shape)
        values[TILE_ROWS:] /= 256  # or the zero centre would always win
    if pattern == "one large term":
        values[:, 1:] *= 2.0 ** rng.integers(-14, -9, (len(values), 1))
    rows, centers = np.split(values.astype(np.float16), [TILE_ROWS])
    # Mirrored about a zero centre, so that the scaling shifts nothing and the operands are exact.
    return rows, np.concatenate([centers, -centers, 0 * centers[:1]]).astype(np.float32)


def share_of_bound(device, pattern, n_features):
    """The largest error of a best score, as a share of what the margin allows for it."""
    rows, centers = operands(pattern, n_features, np.random.default_rng(n_features))
    loaded = DeviceCenters(centers, device.to_device(centers))
    labeller = ProductLabeller(Launcher(device), device.to_device(rows), loaded, fused=True)
    scratch = labeller.allocate()
    labeller.rank(scratch, 0, TILE_ROWS)
    found = device.to_host(scratch.scores)[:, 0].reshape(-1, TILE_ROWS).min(axis=0)

    scale = float(device.to_host(loaded.operands.scaling)[0])
    rows, centers = rows.astype(np.float64) * scale, centers.astype(np.float64) * scale
    center_norms = np.linalg.norm(centers, axis=1)
    exact = center_norms**2 / 2 - rows @ centers.T
    radius = center_norms.max()
    allowed = (
        bounds.product_errors(n_features, False)[0] * radius * (np.linalg.norm(rows, axis=1) + radius / 2)
    )
    return float((np.abs(found - exact.min(axis=1)) / allowed).max())


def main():
    from daskkm.kernels.cuda.device import Device

    widths = (16, 128, 1024, 16_384)
    devices = {"native": Device()}
    if devices["native"].architecture == 90:
        devices["warp-level mma"] = Device(80)
    print("| Kernel | Operands | " + " | ".join(f"d = {width:,}" for width in widths) + " |")
    print("|---" * (2 + len(widths)) + "|")
    worst = 0.0
    for name, device in devices.items():
        for pattern in PATTERNS:
            shares = [share_of_bound(device, pattern, width) for width in widths]
            print(f"| {name} | {pattern} | " + " | ".join(f"{share:.1%}" for share in shares) + " |")
            worst = max(worst, *shares)
    raise SystemExit(0 if worst < 1 else "the tensor cores round worse than the bound assumes")


if __name__ == "__main__":
    main()
