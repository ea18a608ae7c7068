"""Fit from a Zarr store on one Dask worker per GPU, or on two CPU workers where there is no GPU."""

import argparse
import importlib.util
import logging
import tempfile
from pathlib import Path

import dask.array as da
from distributed import Client, LocalCluster

from daskkm import KMeans


def make_cluster():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": logging.ERROR}
    if importlib.util.find_spec("dask_cuda"):
        import cupy

        if cupy.cuda.is_available():
            from dask_cuda import LocalCUDACluster

            return LocalCUDACluster(**options)
    return LocalCluster(n_workers=2, threads_per_worker=1, **options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("-k", type=int, default=256)
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder, make_cluster() as cluster, Client(cluster):
        store = Path(folder) / "rows.zarr"
        rng = da.random.default_rng(0)
        rng.standard_normal((arguments.rows, 64), dtype="float32", chunks=(65_536, 64)).to_zarr(str(store))

        # The current client is used, and each worker reads its share of the store itself.
        model = KMeans(arguments.k, max_iter=20, random_state=0).fit(store)

        # labels_ is a lazy Dask array, so only the counts reach this process.
        counts = da.bincount(model.labels_, minlength=arguments.k).compute()
        print(f"{type(cluster).__name__}: inertia {model.inertia_:.6g} after {model.n_iter_} iterations")
        print(f"{counts.sum()} rows in clusters of {counts.min()} to {counts.max()}")


if __name__ == "__main__":  # workers import this file
    main()
