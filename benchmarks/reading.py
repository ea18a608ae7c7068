"""How fast each format is read, beside its own library, and what opening a store of many chunks costs.

python -m benchmarks.reading [--megabytes 1024] [--threads 2] [--chunks 100000]
"""

import argparse
import pickle
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zarr

from daskkm import open_data

WIDTH = 128
ROWS_PER_MB = 2**20 // (4 * WIDTH)
BLOCK_ROWS = 32 * ROWS_PER_MB


def best_seconds(function, repeats=3):
    seconds = []
    for _ in range(repeats):
        began = time.perf_counter()
        function()
        seconds.append(time.perf_counter() - began)
    return min(seconds)


def scan(read, edges, threads):
    with ThreadPoolExecutor(threads) as pool:
        for _ in pool.map(lambda span: read(*span) is None, pairwise(edges)):
            pass


def our_seconds(path, threads):
    source, buffers = open_data(path).values, threading.local()
    edges = source.block_edges(BLOCK_ROWS).tolist()

    def read(start, stop):
        if not hasattr(buffers, "block"):
            buffers.block = np.empty((edges[1], WIDTH), np.float32)
        source.read(start, stop, buffers.block[: stop - start])

    return best_seconds(partial(scan, read, edges, threads))


def sliced_seconds(array, step, threads):
    """The library reads blocks of whole chunks, which is its best case."""
    edges = [*range(0, array.shape[0], step), array.shape[0]]
    return best_seconds(partial(scan, lambda start, stop: array[start:stop], edges, threads))


def cases(folder, rows, threads):
    """For each format: its name, its path, and the seconds that its own library takes."""
    path = folder / "x.zarr"
    for codec, compressors in [
        ("none", None),
        ("zstd", "auto"),
        ("blosc", zarr.codecs.BloscCodec(cname="lz4")),
    ]:
        for megabytes, shards in [(1, None), (1, (64 * ROWS_PER_MB, WIDTH)), (64, None)]:
            chunks = (megabytes * ROWS_PER_MB, WIDTH)
            array = zarr.create_array(
                path, data=rows, chunks=chunks, shards=shards, compressors=compressors, overwrite=True
            )
            name = f"Zarr, {codec}, {megabytes} MB chunks{' in shards' if shards else ''}"
            yield name, path, sliced_seconds(array, max(BLOCK_ROWS, chunks[0]), threads)
    path = folder / "x.npy"
    np.save(path, rows)
    yield ".npy", path, best_seconds(partial(np.load, path))
    path = folder / "x.h5"
    with h5py.File(path, "w") as file:
        seconds = sliced_seconds(file.create_dataset("x", data=rows), BLOCK_ROWS, threads)
    yield "HDF5", path, seconds
    path = folder / "x.parquet"
    column = pa.FixedSizeListArray.from_arrays(pa.array(rows.ravel()), WIDTH)
    pq.write_table(pa.table({"vector": column}), path, row_group_size=len(rows))
    yield (
        "Parquet, one row group",
        path,
        best_seconds(lambda: sum(map(len, pq.ParquetFile(path).iter_batches()))),
    )


def report_many_chunks(path, n_chunks):
    zarr.create_array(
        path, shape=(n_chunks, 1), chunks=(1, 1), dtype="uint8", compressors=None, zarr_format=2
    )
    for index in range(n_chunks):
        (path / f"{index}.0").write_bytes(b"\1")
    source = open_data(path).values
    print(
        f"\n{n_chunks:,} chunk files: open {best_seconds(partial(open_data, path)):.2f} s, "
        f"fingerprint {best_seconds(source.fingerprint):.2f} s, pickle {len(pickle.dumps(source)):,} bytes"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1024)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--chunks", type=int, default=100_000)
    options = parser.parse_args()
    rows = np.random.default_rng(0).standard_normal((options.megabytes * ROWS_PER_MB, WIDTH), np.float32)
    print("| Format | Its library, GB/s | daskkm, GB/s | Ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name, path, theirs in cases(Path(folder), rows, options.threads):
            ours, gigabytes = our_seconds(path, options.threads), rows.nbytes / 1e9
            print(
                f"| {name} | {gigabytes / theirs:.2f} | {gigabytes / ours:.2f} | {theirs / ours:.1f} |",
                flush=True,
            )
        report_many_chunks(Path(folder) / "many.zarr", options.chunks)


if __name__ == "__main__":
    main()
