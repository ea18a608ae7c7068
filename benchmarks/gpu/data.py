"""The GPU benchmark's data: the six workloads, and three the size and type of embedding collections."""

import cupy
import numpy as np

from benchmarks.workloads import WORKLOADS, Workload

HALF_WORKLOADS = {
    f"{workload.name}-f16": workload
    for workload in [
        Workload(8192, 128, 4_000_000, 108, 16_000),
        Workload(4096, 768, 2_000_000, 109, 8000),
        Workload(32_768, 768, 1_000_000, 110, 64_000),
    ]
}
GPU_WORKLOADS = WORKLOADS | HALF_WORKLOADS


def given_start(name, rows):
    return rows[GPU_WORKLOADS[name].start_positions()].get().astype(np.float32)


def drawn_on_device(name):
    """Rows of the workload's shape and distribution from CuPy's quick generator, and their start."""
    workload = GPU_WORKLOADS[name]
    rng = cupy.random.default_rng(workload.seed)
    rows = cupy.empty(
        (workload.n_rows, workload.n_features), "float16" if name in HALF_WORKLOADS else "float32"
    )
    means = rng.standard_normal((max(1, workload.n_means), workload.n_features), "float32") * workload.spread
    for part in cupy.array_split(rows, 16):
        values = rng.standard_normal(part.shape, "float32")
        if workload.n_means:
            values += means[rng.integers(0, workload.n_means, len(part))]
        part[:] = values if workload.grid is None else cupy.round(values / workload.grid) * workload.grid
    return rows, given_start(name, rows)
