"""The host's side of streaming to a GPU: how fast the engine's readers fill their buffers. It needs no GPU.

The device here takes each block at no cost, so a card can stream no faster than this.
"""

import argparse
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import zarr

from daskkm import open_data
from daskkm.engine import open_engine
from daskkm.engine.runner import usable_cores
from daskkm.protocols import Pass

N_FEATURES, CHUNK_ROWS = 128, 2**16


class FreeDevice:
    """The part of a back end that streaming uses."""

    name, on_device = "cuda", True

    def __init__(self):
        self.n_buffers = 0

    def free_device_bytes(self):
        return 80 << 30

    def host_empty(self, shape, dtype):
        self.n_buffers += 1
        return np.empty(shape, dtype)

    def upload(self, values, keep=True):
        return values

    def release(self, values):
        pass

    def close(self):
        pass


class CountRows(Pass):
    def apply(self, backend, context, block):
        return len(block.values)


def median_seconds(function):
    seconds = []
    for _ in range(6):
        began = time.perf_counter()
        function()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds[1:])


def copy_seconds(rows):
    """One copy of all rows, by all cores, into buffers of a chunk each."""

    def copy(share):
        buffer = buffers[share]
        for first in range(share * CHUNK_ROWS, len(rows), len(buffers) * CHUNK_ROWS):
            chunk = rows[first : first + CHUNK_ROWS]
            buffer[: len(chunk)] = chunk

    buffers = np.empty((usable_cores(), CHUNK_ROWS, N_FEATURES), rows.dtype)
    with ThreadPoolExecutor(len(buffers)) as pool:
        return median_seconds(lambda: list(pool.map(copy, range(len(buffers)))))


def stream(path):
    """The seconds of a pass, the reader threads, and the buffers that they filled."""
    device, caches = FreeDevice(), {"_device_cache_bytes": 0, "_host_cache_bytes": 0}
    with open_engine(open_data(path).values, _backend_factory=lambda: device, **caches) as engine:
        seconds = median_seconds(lambda: engine.reduce(CountRows()))
        return seconds, engine.plan.workers[0].readers, device.n_buffers


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2**21)
    rows = np.random.default_rng(0).random((parser.parse_args().rows, N_FEATURES), np.float32)
    ceiling = rows.nbytes / copy_seconds(rows)
    print(f"{rows.nbytes / 1e9:.2f} GB, cached; {usable_cores()} cores copy {ceiling / 1e9:.1f} GB/s\n")
    print("| Store | Readers | Buffers | GB/s | Share of a copy |\n|---|--:|--:|--:|--:|")
    chunks = (CHUNK_ROWS, N_FEATURES)
    for store, name, write in [
        (
            "Uncompressed Zarr",
            "a.zarr",
            lambda path: zarr.create_array(path, data=rows, chunks=chunks, compressors=None),
        ),
        ("Zarr with Zstandard", "a.zarr", lambda path: zarr.create_array(path, data=rows, chunks=chunks)),
        (".npy", "a.npy", lambda path: np.save(path, rows)),
    ]:
        with tempfile.TemporaryDirectory() as folder:
            write(path := Path(folder) / name)
            seconds, n_readers, n_buffers = stream(path)
        rate = rows.nbytes / seconds
        print(
            f"| {store} | {n_readers} | {n_buffers} | {rate / 1e9:.1f} | {rate / ceiling:.0%} |", flush=True
        )


if __name__ == "__main__":
    main()
