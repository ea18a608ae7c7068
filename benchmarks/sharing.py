"""Many workers on few cores: their blocks sleep, so only the sharing out and the merge take any processor.

python -m benchmarks.sharing [--workers 8 16 32 64] [--cases slow late traffic]
"""

import argparse
import threading
import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass

import dask
import numpy as np
from distributed import Client, Worker, get_worker, wait

from benchmarks.scaling import print_table
from daskkm.engine import open_engine
from daskkm.engine.cluster import peers
from daskkm.engine.cluster.merging import count_parts
from daskkm.kernels.accumulators import accumulator_bytes
from daskkm.passes.steps import LloydStep
from daskkm.protocols import Pass, Preparation, Totals

BLOCKS_A_WORKER, BLOCK_SECONDS, SLOWNESS = 50, 0.3, 5
JOIN_SECONDS = 1.0
SHAPE = (8192, 384)
# Each worker would watch the whole process, which takes most of the one interpreter that they share.
NO_MONITORS = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "10s",
}


class Blank:
    """A store with one row in each block."""

    in_memory, dtype = False, np.dtype(np.float32)

    def __init__(self, n_blocks, n_features=1):
        self.shape = (n_blocks, n_features)

    def block_edges(self, target_rows):
        return np.arange(self.shape[0] + 1)

    def read(self, start, stop, out=None):
        return np.zeros((stop - start, self.shape[1]), self.dtype) if out is None else out

    def read_overhead_bytes(self, rows):
        return 0

    def fingerprint(self):
        return ""

    def close(self):
        pass


def sleep(n_blocks, slowness):
    time.sleep(n_blocks * BLOCK_SECONDS * (slowness if get_worker().name == 0 else 1))


@dataclass
class Sleep(Pass):
    slowness: float = 1

    def apply(self, backend, context, block):
        sleep(1, self.slowness)
        return 1


@contextmanager
def workers_as_threads(n_workers):
    options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None, "memory_limit": None}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        dask.config.set(NO_MONITORS),
        Client(n_workers=n_workers, threads_per_worker=1, processes=False, **options) as client,
    ):
        yield client


def timed(function, *arguments):
    began = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - began


def slow(counts):
    def rows():
        for n_workers in counts:
            n_blocks = BLOCKS_A_WORKER * n_workers
            ideal = n_blocks * BLOCK_SECONDS / (n_workers - 1 + 1 / SLOWNESS)
            with workers_as_threads(n_workers) as client:
                with open_engine(Blank(n_blocks), backend="cpu") as engine:
                    seconds = [timed(engine.reduce, Sleep(SLOWNESS)) for _ in range(2)]
                tasks = [BLOCKS_A_WORKER / 4] * (4 * n_workers)
                seconds.append(timed(lambda: wait(client.map(sleep, tasks, slowness=SLOWNESS, pure=False))))  # noqa: B023
            yield n_workers, *(f"{ideal / each:.0%}" for each in seconds)

    header = [
        "Workers, one at a fifth of the speed",
        "Share of the ideal rate: first pass",
        "Second, resident",
    ]
    print_table([*header, "Dask alone, four tasks a worker"], rows())


def late(counts):
    """The ideal counts each worker from when the scheduler first lists it as running."""

    def measure(n_workers):
        n_blocks, joined = BLOCKS_A_WORKER * n_workers, []
        with (
            workers_as_threads(n_workers // 8) as client,
            open_engine(Blank(n_blocks), backend="cpu") as engine,
        ):

            def add_workers():
                time.sleep(JOIN_SECONDS)
                client.cluster.scale(n_workers)

            def watch():
                while len(joined) < n_workers:
                    joined.extend(
                        [time.perf_counter()] * (len(client.cluster.scheduler.running) - len(joined))
                    )
                    time.sleep(0.02)

            for each in (add_workers, watch):
                threading.Thread(target=each, daemon=True).start()
            began = time.perf_counter()
            seconds = timed(engine.reduce, Sleep())
        ideal = (n_blocks * BLOCK_SECONDS + sum(max(0, each - began) for each in joined)) / n_workers
        return n_workers, f"{ideal / seconds:.0%}", len(engine.stats.rows)

    header = ["Workers, seven of eight late", "Share of the ideal rate", "Workers that got rows"]
    print_table(header, map(measure, counts))


class TouchEveryCluster(LloydStep):
    """A real merge and update, of the densest totals that there can be."""

    def apply(self, backend, context, block):
        get_worker().all_have_one.wait(60)  # or a quick worker would take another's block
        n_clusters = len(self.centers)
        ones = np.ones(n_clusters)
        return Totals(np.ones(self.centers.shape), ones, ones.astype(np.int64), 1.0, 0, np.ones(1))


def modelled_traffic(n_workers, n_clusters, n_features):
    """The bytes into each worker if all are roots, and the calls among all workers, in one iteration."""
    total = accumulator_bytes(n_clusters, n_features, np.float32)
    n_parts = count_parts(n_clusters, total, n_workers)
    return (total + 4 * n_clusters * n_features) * (1 - 1 / n_workers), 2 * n_parts * (n_workers - 1)


def traffic(counts):
    calls, ask = Counter(), peers.ask

    def counted_ask(send, function, *arguments):
        calls[function.__name__] += 1
        return ask(send, function, *arguments)

    def measure(n_workers):
        with workers_as_threads(n_workers), open_engine(Blank(n_workers, SHAPE[1]), backend="cpu") as engine:
            centers = np.random.default_rng(0).random(SHAPE, np.float32)
            Worker.all_have_one = threading.Barrier(n_workers)
            for _ in range(2):
                before, sent = Counter(engine.stats.received), engine.stats.bytes_broadcast
                rows_before = Counter(engine.stats.rows)
                calls.clear()
                centers = engine.reduce(TouchEveryCluster(Preparation(), centers)).centers
            busiest = max((Counter(engine.stats.received) - before).values())
            from_client = (engine.stats.bytes_broadcast - sent) / n_workers
            n_holders = len(Counter(engine.stats.rows) - rows_before)
        n_bytes, n_calls = modelled_traffic(n_holders, *SHAPE)
        measured = calls["merged"] + calls["shelved"]
        return (
            n_workers,
            n_holders,
            f"{busiest / 1e6:.1f}",
            f"{n_bytes / 1e6:.1f}",
            measured,
            n_calls,
            f"{from_client / 1e3:.1f}",
        )

    def overhead(n_workers):
        """All processes share this one's interpreter, so this is the sum of what each spends."""
        with workers_as_threads(n_workers), open_engine(Blank(n_workers), backend="cpu") as engine:
            seconds = min(timed(engine.reduce, Count()) for _ in range(8))
        return n_workers, f"{1000 * seconds:.0f}", f"{1000 * seconds / n_workers:.1f}"

    peers.ask = counted_ask
    try:
        header = [
            f"Workers, at {SHAPE[0]:,} x {SHAPE[1]}",
            "With rows",
            "MB into the busiest",
            "By the model",
        ]
        header += ["Calls among workers", "By the model", "kB from the client to each"]
        print_table(header, map(measure, counts))
    finally:
        peers.ask = ask
    print_table(["Workers", "Milliseconds of a pass with no work", "For each worker"], map(overhead, counts))


class Count(Pass):
    def apply(self, backend, context, block):
        return 1


CASES = {case.__name__: case for case in (slow, late, traffic)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[8, 16, 32, 64])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()
    for case in options.cases:
        CASES[case](options.workers)


if __name__ == "__main__":
    main()
