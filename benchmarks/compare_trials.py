"""The measurements of benchmarks.compare. Each runs in a process of its own and prints one line of JSON."""

import json
import os
import platform
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from importlib import metadata
from pathlib import Path

import numpy as np

from benchmarks.compare_peers import FITS, workers_for
from benchmarks.workloads import ITERATIONS, RUN_ROWS, Workload
from tests import oracle

OFFSET, GAP = 1000, 10_000
CHUNK_BYTES = 2**26


def timed(function, *arguments):
    began = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - began, result


def resident_bytes(field="VmHWM"):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def machine():
    from daskkm.kernels import create_backend

    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    wanted = {"daskkm", "scikit-learn", "faiss-cpu", "dask-ml", "dask", "numba", "numpy"}
    return {
        "processor": model[1] if model else platform.machine(),
        "backend": create_backend("cpu").describe(),
        "versions": {each.name: each.version for each in metadata.distributions() if each.name in wanted},
    }


def first_fit():
    """A fit so small that its time is that of compiling the kernels, or of loading them."""
    from daskkm import KMeans

    rows = np.random.default_rng(0).standard_normal((5000, 32), np.float32)
    fit = KMeans(50, max_iter=ITERATIONS, random_state=0, backend="cpu").fit
    (first, _), (second, _) = timed(fit, rows), timed(fit, rows)
    return {"seconds": first, "second_fit_seconds": second}


def floor(workload, threads):
    """Lloyd's arithmetic at the best matrix-product rate, or its reads at the best rate, if that is more."""
    workload = Workload(**workload)
    square = np.ones((2048, 2048), np.float32)
    flops = 2 * 2048**3 / min(timed(np.matmul, square, square)[0] for _ in range(5))
    parts = np.ones((threads, 2**27 // threads), np.int32)
    with ThreadPoolExecutor(threads) as pool:
        bandwidth = parts.nbytes / min(timed(lambda: list(pool.map(np.max, parts)))[0] for _ in range(5))
    n_values = (ITERATIONS + 1) * workload.n_rows * workload.n_features
    seconds = max(2 * n_values * workload.n_clusters / flops, 4 * n_values / bandwidth)
    return {"seconds": seconds, "flops": flops, "bandwidth": bandwidth}


def write_npy(workload, path):
    workload = Workload(**workload)
    with open(path, "wb") as file:
        np.save(file, workload.rows())
        os.fsync(file.fileno())  # or the write-back would fall into the first trial
    return {}


def write_zarr(workload, path, codec):
    """Returns the time of one bare read, on two threads."""
    import zarr

    workload = Workload(**workload)
    chunk_rows = min(
        CHUNK_BYTES // (4 * workload.n_features), RUN_ROWS * -(-workload.n_rows // (8 * RUN_ROWS))
    )
    store = zarr.create_array(
        path,
        shape=(workload.n_rows, workload.n_features),
        chunks=(chunk_rows, workload.n_features),
        dtype="float32",
        compressors=zarr.codecs.ZstdCodec() if codec == "zstd" else None,
        overwrite=True,
    )
    runs, starts = workload.runs(), range(0, workload.n_rows, chunk_rows)
    for start in starts:
        chunk = [run for _, run in zip(range(chunk_rows // RUN_ROWS), runs, strict=False)]
        store[start : start + chunk_rows] = np.concatenate(chunk)
    os.sync()
    with ThreadPoolExecutor(2) as pool:
        seconds, _ = timed(
            lambda: sum(pool.map(lambda start: len(store[start : start + chunk_rows]), starts))
        )
    return {"seconds": seconds}


def exact_labels(rows, centers):
    """Float64 scores, and the definition itself wherever the best two are near."""
    shift = centers.mean(axis=0, dtype=np.float64)
    shifted, targets = rows - shift, centers - shift
    norms = np.einsum("kd,kd->k", targets, targets)
    scores = shifted @ (-2 * targets.T)
    scores += norms
    labels, everyone = scores.argmin(axis=1), np.arange(len(rows))
    best = scores[everyone, labels]
    scores[everyone, labels] = np.inf
    margin = 2.0**-49 * (rows.shape[1] + 8) * (np.einsum("nd,nd->n", shifted, shifted) + norms.max())
    near = np.flatnonzero(scores.min(axis=1) - best <= margin)
    if len(near):
        labels[near] = oracle.assign(rows[near], centers)[0]
    return labels


def audit(rows, centers, labels):
    """The inertia of the returned centres for each row, in float64, and the labels that are not exact."""
    inertia, n_wrong, step = 0.0, 0, max(1, 2**21 // max(centers.shape))
    read_rows = rows.chunks[0] if hasattr(rows, "chunks") else len(rows)
    for first in range(0, rows.shape[0], read_rows):
        chunk, given = rows[first : first + read_rows], labels[first : first + read_rows]
        for start in range(0, len(chunk), step):
            part = chunk[start : start + step]
            exact = exact_labels(part, centers)
            inertia += float(np.square(part.astype(np.float64) - centers[exact]).sum())
            n_wrong += int((exact != given[start : start + step]).sum())
    return {"inertia": inertia / rows.shape[0], "wrong_labels": n_wrong}


def open_rows(path, move):
    if path.endswith(".zarr"):
        import zarr

        return zarr.open_array(path, mode="r")
    rows = np.load(path)
    if move == "offset":
        rows += OFFSET
    elif move == "two-groups":
        rows[1::2] += GAP
    return rows


def trial(peer, workload, path, iterations, threads, repeats, seeded=False, move=None, cluster=None):
    workload, fit, rows = Workload(**workload), FITS[peer], open_rows(path, move)
    start = None if seeded else np.array(rows[workload.start_positions(), :])
    with workers_for(peer, **cluster) if cluster else nullcontext() as client:
        # Imports and compiled code are loaded by a small fit first, for every library alike.
        sample = np.array(rows[: max(4 * workload.n_clusters, min(workload.n_rows // 20, 3 * RUN_ROWS))])
        if seeded:
            fit(sample, 3, None, 1, threads)
        fit(sample, workload.n_clusters, sample[: workload.n_clusters].copy(), iterations, threads)

        Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
        before, results = resident_bytes("VmRSS"), []
        for _ in range(repeats):
            given = None if seeded else start.copy()
            results.append(
                timed(fit, path if cluster else rows, workload.n_clusters, given, iterations, threads)
            )
            if len(results) == 1:
                peak = max(client.run(resident_bytes).values()) if cluster else resident_bytes() - before
    seconds, (centers, labels, details) = min(results, key=lambda result: result[0])
    return {"seconds": seconds, "peak_bytes": peak, **details, **audit(rows, np.asarray(centers), labels)}


TASKS = {task.__name__: task for task in (machine, first_fit, floor, write_npy, write_zarr, trial)}

if __name__ == "__main__":
    print(json.dumps(TASKS[sys.argv[1]](**json.loads(sys.argv[2]))))
