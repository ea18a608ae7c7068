"""What blocks, iterations and workers cost: planning, scheduler tasks and parallel speed-up.

python -m benchmarks.scaling [--scale 1] [--cases planning tasks speedup]
"""

import argparse
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import zarr

from benchmarks.workloads import ITERATIONS, WORKLOADS
from daskkm import fitting, open_data, start_cluster
from daskkm.inputs.arrays import ArraySource
from daskkm.inputs.opened import Dataset

BLOCK_SHAPE = (2**16, 128)  # of float32: the largest block that the CPU back end takes
REPEATS = 3


def cluster(n_workers):
    return start_cluster({"kind": "local", "workers": n_workers, "threads": 1, "memory_limit": "2GB"})


def print_table(header, rows):
    print(f"\n| {' | '.join(header)} |\n" + "|---" * len(header) + "|")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def observe_fit(dataset, start, n_iterations, observe, **options):
    """What ``observe(engine)`` gives after each iteration of a fit from the given centres."""
    parameters, seen = fitting.Parameters(len(start), init=start, max_iter=n_iterations, tol=0), []
    with fitting.open_engine_for(dataset, parameters, backend="cpu", **options) as engine:

        def listen(progress):
            if progress.phase == "iterating" and progress.iteration:
                seen.append(observe(engine))

        fitting.fit(engine, dataset, parameters, on_progress=listen)
    return seen


def write_sparse_store(path, n_blocks):
    """A Zarr store whose chunk files have their full length and take no room on the disk."""
    shape = (n_blocks * BLOCK_SHAPE[0], BLOCK_SHAPE[1])
    zarr.create_array(path, shape=shape, chunks=BLOCK_SHAPE, dtype="f4", compressors=None, zarr_format=2)
    for index in range(n_blocks):
        with open(path / f"{index}.0", "wb") as file:
            file.truncate(4 * BLOCK_SHAPE[0] * BLOCK_SHAPE[1])


def planning(scale):
    def rows():
        for n_blocks in (int(1000 * scale), int(100_000 * scale)):
            with tempfile.TemporaryDirectory() as folder:
                write_sparse_store(Path(folder), n_blocks)
                began = time.perf_counter()
                dataset = open_data(folder)
                with fitting.open_engine_for(dataset, fitting.Parameters(256), backend="cpu") as engine:
                    plan, seconds = engine.plan, time.perf_counter() - began
            yield f"{plan.n_blocks:,}", f"{plan.data_bytes / 1e9:,.0f}", f"{seconds:.2f}"

    with cluster(2):
        with fitting.open_engine_for(open_data(np.zeros((2, 2))), fitting.Parameters(1), backend="cpu"):
            pass  # the workers load their libraries
        print_table(["Blocks of a Zarr store", "GB", "Seconds to open, list and plan"], rows())


class TinyBlocks(ArraySource):
    """Read by the workers like a store, two rows to a block, so that a pass over many blocks is short."""

    in_memory = False

    def block_edges(self, target_rows):
        return np.arange(0, self.shape[0] + 1, 2)


def tasks(scale):
    def rows(scheduler):
        for n_blocks, n_iterations in [(1000, 3), (1000, 30), (100_000, 3)]:
            values = np.random.default_rng(0).random((2 * int(n_blocks * scale), 2), np.float32)
            dataset = Dataset(TinyBlocks(values), "tiny blocks")
            seen = observe_fit(
                dataset, values[:16], n_iterations, lambda _: (scheduler.n_tasks, len(scheduler.tasks))
            )
            made, held = np.transpose(seen)
            yield f"{len(values) // 2:,}", len(seen), np.diff(made).max(), held.max()

    with cluster(2) as client:
        header = ["Blocks, on 2 workers", "Iterations", "Most tasks made in one", "Most tasks held after one"]
        print_table(header, rows(client.cluster.scheduler))


def saved(folder, workload):
    """The workload as a .npy file, and its given start."""
    rows = workload.rows()
    np.save(Path(folder) / "rows.npy", rows)
    return open_data(Path(folder) / "rows.npy"), rows[workload.start_positions()]


def speedup(scale):
    workload = WORKLOADS["k1024-d128"]
    workload = replace(workload, n_rows=int(workload.n_rows * scale))

    def best_seconds(**options):
        """The first iteration reads the data, so the clock starts after it."""
        seconds = []
        for _ in range(REPEATS):
            seen = observe_fit(dataset, start, ITERATIONS + 1, lambda _: time.perf_counter(), **options)
            seconds.append(seen[-1] - seen[0])
        return min(seconds)

    seconds = {}
    with tempfile.TemporaryDirectory() as folder:
        dataset, start = saved(folder, workload)
        seconds["Two threads in this process"] = best_seconds(client=None, _threads=2)
        for name, n_workers in [("One one-thread worker", 1), ("Two one-thread workers", 2)]:
            with cluster(n_workers):
                seconds[name] = best_seconds()
    print_table(
        [f"{ITERATIONS} iterations of resident {workload.name}", "Seconds", "Relative to two workers"],
        [
            (name, f"{value:.2f}", f"{value / seconds['Two one-thread workers']:.2f}")
            for name, value in seconds.items()
        ],
    )


CASES = {case.__name__: case for case in (planning, tasks, speedup)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the numbers of blocks and rows")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()
    for case in options.cases:
        CASES[case](options.scale)


if __name__ == "__main__":
    main()
