"""The measurements of benchmarks.compare. Each runs in a process of its own and prints one line of JSON."""

import json
import os
import platform
import re
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from importlib import import_module, metadata
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_info, threadpool_limits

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
    for module in filter(find_spec, ["sklearn.cluster", "faiss"]):
        import_module(module)  # each brings its own BLAS
    return {
        "blas": sorted({pool["architecture"] for pool in threadpool_info() if pool.get("architecture")}),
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


def write(workload, path, codec):
    workload = Workload(**workload)
    if codec is None:
        np.save(path, workload.rows())
    else:
        write_zarr(workload, path, codec)
    os.sync()  # or the write-back would fall into the first trial
    return {}


def write_zarr(workload, path, codec):
    import zarr

    runs_a_chunk = min(CHUNK_BYTES // (4 * workload.n_features), workload.n_rows // 8) // RUN_ROWS or 1
    chunk_rows = runs_a_chunk * RUN_ROWS
    store = zarr.create_array(
        path,
        shape=(workload.n_rows, workload.n_features),
        chunks=(chunk_rows, workload.n_features),
        dtype="float32",
        compressors=zarr.codecs.ZstdCodec() if codec == "zstd" else None,
        overwrite=True,
    )
    runs = workload.runs()
    for start in range(0, workload.n_rows, chunk_rows):
        store[start : start + chunk_rows] = np.concatenate(list(islice(runs, runs_a_chunk)))


def read(path):
    """One bare read of a store with zarr-python, on two threads, after one that warms the page cache."""
    store = open_rows(path, None)

    def read_all():
        with ThreadPoolExecutor(2) as pool:
            return sum(pool.map(lambda chunk: len(store.blocks[chunk]), range(store.nchunks)))

    return {"seconds": min(timed(read_all)[0] for _ in range(2))}


def audit(rows, centers, labels, threads):
    """The inertia of the returned centres for each row, in float64, and the labels that are not exact."""
    shift = centers.mean(axis=0, dtype=np.float64)
    targets = centers - shift
    norms, doubled = np.einsum("kd,kd->k", targets, targets), np.ascontiguousarray(-2 * targets.T)
    step = max(64, 2**17 // max(centers.shape))
    run_rows = rows.chunks[0] if hasattr(rows, "chunks") else 16 * step

    def audit_part(part, given):
        """Float64 scores, and the definition itself wherever the best two are near."""
        shifted = part - shift
        scores = shifted @ doubled
        scores += norms
        exact, everyone = scores.argmin(axis=1), np.arange(len(part))
        best = scores[everyone, exact]
        scores[everyone, exact] = np.inf
        margin = 2.0**-49 * (part.shape[1] + 8) * (np.einsum("nd,nd->n", shifted, shifted) + norms.max())
        if len(near := np.flatnonzero(scores.min(axis=1) - best <= margin)):
            exact[near] = oracle.assign(part[near], centers)[0]
        shifted -= targets[exact]
        return np.vdot(shifted, shifted), np.count_nonzero(exact != given)

    def audit_run(first):
        run, given = rows[first : first + run_rows], labels[first : first + run_rows]
        parts = (slice(start, start + step) for start in range(0, len(run), step))
        return np.sum([audit_part(run[part], given[part]) for part in parts], axis=0)

    with threadpool_limits(1), ThreadPoolExecutor(threads) as pool:
        inertia, n_wrong = sum(pool.map(audit_run, range(0, rows.shape[0], run_rows)))
    return {"inertia": inertia / rows.shape[0], "wrong_labels": int(n_wrong)}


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


def warm_up(fit, rows, n_clusters, iterations, threads, seeded, stored):
    """A small fit of the same kind, which loads imports and compiled code for every library alike."""
    data = sample = np.array(rows[: max(32 * n_clusters, min(rows.shape[0] // 20, 3 * RUN_ROWS))])
    if seeded:
        fit(sample, 3, None, 1, threads)
    with tempfile.TemporaryDirectory() as folder:
        if stored and isinstance(rows, np.ndarray):
            np.save(data := f"{folder}/sample.npy", sample)
        elif stored:
            import zarr

            layout = {"chunks": (RUN_ROWS, sample.shape[1]), "compressors": rows.compressors}
            zarr.create_array(data := f"{folder}/sample.zarr", data=sample, **layout)
        fit(data, n_clusters, sample[:n_clusters].copy(), iterations, threads)


def trial(peer, workload, path, iterations, threads, repeats, seeded=False, move=None, cluster=None):
    workload, fit, rows = Workload(**workload), FITS[peer], open_rows(path, move)
    start = None if seeded else np.array(rows[workload.start_positions(), :])
    with workers_for(peer, **cluster) if cluster else nullcontext() as client:
        warm_up(fit, rows, workload.n_clusters, iterations, threads, seeded, stored=bool(cluster))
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
    return (
        {"seconds": seconds, "peak_bytes": peak} | details | audit(rows, np.asarray(centers), labels, threads)
    )


TASKS = {task.__name__: task for task in (machine, first_fit, floor, write, read, trial)}

if __name__ == "__main__":
    print(json.dumps(TASKS[sys.argv[1]](**json.loads(sys.argv[2]))))
