"""Peak memory when a command reads each of several formats on two one-thread workers of 1 GB.

python -m benchmarks.formats [--gigabytes 3] [--cases h5ad geotiff lance csv text] [--folder DIR]

It needs Linux, and disk for one input at a time.
"""

import argparse
import tempfile
from pathlib import Path

import anndata
import h5py
import lance
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import rasterio
import scipy.sparse as sp

from benchmarks.memory import measure

N_GENES, BATCH_CELLS, N_TYPES = 30_000, 2000, 20
EMBEDDING_WIDTH = 768
WIDTH, N_BANDS, TILE = 10_980, 12, 512  # a Sentinel-2 scene's width and bands


def write_h5ad(folder, n_bytes):
    """About 1,500 genes a cell. One batch is appended again and again, with other values."""
    rng, path = np.random.default_rng(0), folder / "cells.h5ad"
    rates = rng.gamma(0.2, 0.32, (N_TYPES, N_GENES)).astype(np.float32)
    kinds = rng.integers(N_TYPES, size=BATCH_CELLS)
    batch = sp.vstack([sp.csr_matrix(rng.random(N_GENES, np.float32) < rates[kind]) for kind in kinds], "csr")
    batch = batch.astype(np.float32)
    n_batches = max(1, round(n_bytes / (8 * batch.nnz)))
    obs = pd.DataFrame(index=[f"cell-{number}" for number in range(n_batches * BATCH_CELLS)])
    var = pd.DataFrame(index=[f"gene-{number}" for number in range(N_GENES)])
    anndata.AnnData(obs=obs, var=var).write_h5ad(path)
    with h5py.File(path, "r+") as file:
        anndata.io.write_elem(file, "X", batch, dataset_kwargs={"indptr_dtype": np.int64})
        for _ in range(n_batches - 1):
            batch.data[:] = 0.7 + rng.random(batch.nnz, np.float32)
            anndata.io.sparse_dataset(file["X"]).append(batch)
    return [path, "-k", N_TYPES, "--label-format", "parquet"]


def write_geotiff(folder, n_bytes):
    """Uncompressed tiles, with a margin of no-data. One row of tiles is written again and again, shifted."""
    rng, path = np.random.default_rng(0), folder / "scene.tif"
    n_strips = max(1, round(n_bytes / (2 * N_BANDS * WIDTH * TILE)))
    spectra = rng.integers(200, 5000, (N_BANDS, 1, 8), np.uint16).take(np.arange(WIDTH) // 100 % 8, axis=2)
    strip = spectra + rng.integers(0, 300, (N_BANDS, TILE, WIDTH), np.uint16)
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 400_000, 0, -10, 5_000_000)}
    layout = {"tiled": True, "blockxsize": TILE, "blockysize": TILE, "bigtiff": "yes", "nodata": 0}
    with rasterio.open(
        path, "w", "GTiff", WIDTH, n_strips * TILE, N_BANDS, dtype="uint16", **place, **layout
    ) as raster:
        for top in range(0, raster.height, TILE):
            strip += 1
            strip[:, :, :50] = 0
            raster.write(strip, window=((top, top + TILE), (0, WIDTH)))
    return [path, "-k", 8, "--nan-policy", "omit", "--label-format", "geotiff"]


def embeddings(rng, n_rows, width=EMBEDDING_WIDTH):
    rows = rng.standard_normal((n_rows, width), np.float32) + rng.integers(0, 4, (n_rows, 1), np.int8)
    return pa.FixedSizeListArray.from_arrays(rows.ravel(), width)


def write_lance(folder, n_bytes):
    """One batch again and again, with one row in a hundred deleted."""
    batch = pa.record_batch({"n": np.arange(10_000), "vector": embeddings(np.random.default_rng(0), 10_000)})
    batches = (batch for _ in range(max(1, round(n_bytes / batch.nbytes))))
    dataset = lance.write_dataset(
        pa.RecordBatchReader.from_batches(batch.schema, batches), folder / "x.lance"
    )
    dataset.delete("n % 100 = 0")
    return [folder / "x.lance", "-k", 16, "--label-format", "parquet"]


def write_csv(folder, n_bytes):
    """64 columns of numbers under a header."""
    frame = pd.DataFrame(np.random.default_rng(0).standard_normal((20_000, 64))).add_prefix("x")
    header, _, body = frame.to_csv(index=False).encode().partition(b"\n")
    with open(folder / "x.csv", "wb") as file:
        file.write(header + b"\n")
        for _ in range(max(1, round(n_bytes / len(body)))):
            file.write(body)
    return [folder / "x.csv", "-k", 16, "--label-format", "parquet"]


def write_text(folder, n_bytes):
    """12,000 kept texts of 100 kB after 1,000 short ones, whatever the size that is asked for."""
    rng, path = np.random.default_rng(0), folder / "x.parquet"
    schema = pa.schema({"vector": embeddings(rng, 1, 32).type, "text": pa.string()})
    with pq.ParquetWriter(path, schema) as writer:
        for n_rows, length in [(1000, 5), *[(3000, 50_000)] * 4]:
            texts = [rng.bytes(length).hex() for _ in range(n_rows)]
            writer.write_table(pa.table([embeddings(rng, n_rows, 32), texts], schema=schema))
    return [path, "-k", 16, "--keep", "text", "--label-format", "parquet"]


def size_of(path):
    return sum(each.stat().st_size for each in (path, *path.rglob("*")) if each.is_file())


CASES = {
    "h5ad": write_h5ad,
    "geotiff": write_geotiff,
    "lance": write_lance,
    "csv": write_csv,
    "text": write_text,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=3.0, help="the size of each input")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--folder", help="for the inputs; by default the system's temporary folder")
    options = parser.parse_args()
    print("| Input | GB | Client's peak, MB | Other peaks, MB | Passes | Workers lost | Seconds |")
    print("|---" * 7 + "|")
    for case in options.cases:
        with tempfile.TemporaryDirectory(dir=options.folder) as name:
            arguments = CASES[case](Path(name), options.gigabytes * 1e9)
            workers = ["--workers", 2, "--memory-limit", "1GB", "--backend", "cpu"]
            found = measure([*arguments, "--max-iter", 3, "--seed", 0, *workers], Path(name) / "out")
            print(
                f"| {case} | {size_of(arguments[0]) / 1e9:.2f} | {found.client_peak / 1e6:.0f} "
                f"| {', '.join(f'{peak / 1e6:.0f}' for peak in found.other_peaks)} "
                f"| {found.record['passes']} | {found.record['workers_lost']} | {found.fit_seconds:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
