"""Passes over data that does not stay on the device, against the rate of a bare copy from pinned memory."""

import statistics
import tempfile
from pathlib import Path

import cupy
import numpy as np
import zarr

from benchmarks.gpu.speed import timed
from daskkm import fitting, open_data
from daskkm.kernels.cuda.device import Device

N_ROWS, N_FEATURES, N_CLUSTERS, CHUNK_ROWS = 2**23, 128, 256, 2**17


def pinned_copy_rate():
    device = Device()
    source, target = device.pinned_empty((1 << 28,), np.uint8), device.empty(1 << 28, np.uint8)
    source[:] = 1
    return source.nbytes / timed(target.set, source, repeats=9)[0]


def pass_seconds(data, start, **caches):
    dataset, parameters = open_data(data), fitting.Parameters(N_CLUSTERS, init=start, max_iter=6, tol=0)
    with fitting.open_engine_for(dataset, parameters, backend="cuda", **caches) as engine:
        history = fitting.fit(engine, dataset, parameters).model.history
    return statistics.median(entry["seconds"] for entry in history[1:])


def main():
    rows = cupy.random.default_rng(0).standard_normal((N_ROWS, N_FEATURES), "float32").get()
    ceiling = pinned_copy_rate()
    print(f"{rows.nbytes / 1e9:.1f} GB, k = {N_CLUSTERS}; a pinned copy moves {ceiling / 1e9:.1f} GB/s\n")
    print("| Where the blocks lie | Iteration, ms | GB/s | Share of the pinned copy |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "rows.zarr"
        zarr.create_array(path, data=rows, chunks=(CHUNK_ROWS, N_FEATURES), compressors=None)
        for place, data, caches in [
            ("Device cache", path, {}),
            ("Pinned host cache", path, {"_device_cache_bytes": 0}),
            ("A NumPy array", rows, {"_device_cache_bytes": 0}),
            (
                "Uncompressed Zarr, in the page cache",
                path,
                {"_device_cache_bytes": 0, "_host_cache_bytes": 0},
            ),
        ]:
            seconds = pass_seconds(data, rows[:N_CLUSTERS], **caches)
            rate = rows.nbytes / seconds
            print(f"| {place} | {1e3 * seconds:.1f} | {rate / 1e9:.1f} | {rate / ceiling:.0%} |", flush=True)


if __name__ == "__main__":
    main()
