"""Passes, sources and a pretended device for the engine's tests. Workers import this module too."""

import os
import signal
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import zarr

from daskkm.engine.cache import claimed_bytes
from daskkm.errors import DeviceMemoryError, InputError
from daskkm.kernels.accumulators import BinnedSums
from daskkm.kernels.cpu import CpuBackend
from daskkm.passes.base import centers_footprint
from daskkm.passes.steps import totals_footprint
from daskkm.protocols import Pass


def pause(seconds):
    if seconds:
        time.sleep(seconds)


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)


def noise(n_rows, n_features=3, seed=0):
    """Float64 of many magnitudes, so that any other order of additions gives other bits."""
    rng = np.random.default_rng(seed)
    return rng.standard_normal((n_rows, n_features)) * 10.0 ** rng.integers(-3, 4, (n_rows, 1))


def lloyd(n_clusters, n_features, dtype=np.float64):
    rows = np.empty((0, n_features), dtype)
    return centers_footprint(n_clusters, n_features, rows.dtype) + totals_footprint(n_clusters, rows)


def write_zarr(path, rows, chunk_rows):
    zarr.create_array(str(path), data=rows, chunks=(chunk_rows, rows.shape[1]), overwrite=True)
    return str(path)


def leftovers(dask_worker=None):
    from daskkm.engine.cluster.state import worker_jobs

    threads = [thread.name for thread in threading.enumerate() if thread.name.startswith("daskkm")]
    return claimed_bytes(), len(worker_jobs), len(threads), len(dask_worker.data) if dask_worker else 0


def count_held_arrays():
    from daskkm.engine.cluster.state import worker_jobs

    return sum(len(each.arrays) for each in worker_jobs.values())


def scheduler_leftovers(dask_scheduler):
    from daskkm.engine.cluster.scheduler import jobs

    return len(dask_scheduler.tasks) + sum(job.scheduler is dask_scheduler for job in jobs.values())


def is_clean(client):
    clean_workers = all(not any(counts) for counts in client.run(leftovers).values())
    return clean_workers and not client.run_on_scheduler(scheduler_leftovers)


class Stored:
    """A source with blocks of a chosen size, whose row ``i`` is computed from ``i``."""

    in_memory = False
    dtype = np.dtype(np.float64)

    def __init__(self, n_rows, block_rows, n_features=3, delay=0.0, failures=0, overhead=0):
        self.shape = (n_rows, n_features)
        self.block_rows, self.delay, self.failures, self.overhead = block_rows, delay, failures, overhead
        self.reads = []

    def rows(self, start=0, stop=None):
        positions = np.arange(start, self.shape[0] if stop is None else stop)[:, None]
        return np.sin(positions * 7.0 + np.arange(self.shape[1])) * 10.0 ** (positions % 7 - 3)

    def block_edges(self, target_rows):
        return np.append(np.arange(0, self.shape[0], self.block_rows), self.shape[0])

    def read(self, start, stop, out=None):
        self.reads.append(start)
        if self.failures and self.reads.count(start) <= self.failures:
            raise ConnectionResetError("the network blinked")
        pause(self.delay)
        if out is None:
            return self.rows(start, stop)
        out[:] = self.rows(start, stop)
        return out

    def read_overhead_bytes(self, rows):
        return self.overhead

    def fingerprint(self):
        return "constant"

    def close(self):
        pass


@dataclass
class Sum(Pass):
    """Weighted column sums."""

    padding: bytes = b""
    delay: float = 0.0

    def apply(self, backend, context, block):
        pause(self.delay)
        values = backend.download(block.values).astype(np.float64)
        if block.weights is not None:
            values *= backend.download(block.weights)[:, None]
        return BinnedSums.of(values.sum(axis=0, keepdims=True))

    def finish(self, backend, context, total):
        return total.rounded()[0]


@dataclass
class Visits(Pass):
    """For each time that a block was added: its first row, the worker, and how often its memo has seen it."""

    delay: float = 0.0

    def apply(self, backend, context, block):
        pause(self.delay)
        count = (block.memo.get("count") or 0) + 1
        block.memo.keep("count", count, 8 * len(block.values))
        return [(block.start, os.getpid(), count)]

    def finish(self, backend, context, total):
        return sorted(total)


class BadBlock(InputError):
    pass


@dataclass
class Refuse(Sum):
    """Later blocks fail sooner."""

    bad: tuple = ()

    def apply(self, backend, context, block):
        if block.index in self.bad:
            time.sleep(0.2 if block.index == min(self.bad) else 0)
            raise BadBlock(f"block {block.index}")
        return super().apply(backend, context, block)


class Doubled:
    """A row map: each row's weighted sum, and twice its first two values."""

    outputs = ((np.float64, ()), (np.float64, (2,)))

    def begin(self, backend, dtype):
        return 2.0

    def apply(self, backend, context, block):
        values = backend.download(block.values).astype(np.float64)
        weights = 1.0 if block.weights is None else backend.download(block.weights)
        return backend.upload(values.sum(axis=1) * weights), backend.upload(values[:, :2] * context)


def strike_once(marker, signal_number):
    """Signal this very process, unless another already did. The marker keeps its id."""
    try:
        with Path(marker).open("x") as file:
            file.write(str(os.getpid()))
    except FileExistsError:
        return
    os.kill(os.getpid(), signal_number)


class Doomed(CpuBackend):
    """Signals its process in the n-th call of one method, once in a cluster."""

    def __init__(self, method, n_calls, marker, signal_number=signal.SIGKILL):
        super().__init__()
        original, calls = getattr(self, method), []

        def counted(*arguments, **options):
            calls.append(None)
            if len(calls) == n_calls:
                strike_once(marker, signal_number)
            return original(*arguments, **options)

        setattr(self, method, counted)


class OnDevice:
    """What NumPy cannot read, and what gives its bytes back when it is dropped."""

    def __init__(self, device, values):
        self.device, self.hidden, self.shape = device, values.copy(), values.shape
        device.allocate(values.nbytes)
        self.n_bytes = values.nbytes

    def __len__(self):
        return len(self.hidden)

    def __del__(self):
        self.device.allocate(-getattr(self, "n_bytes", 0))


class FakeDevice:
    """A device back end with counted memory. ``hidden_bytes`` are taken by somebody else after the plan."""

    name, on_device = "cuda", True

    def __init__(self, total_bytes=2**30, hidden_bytes=0, fallback=None):
        self.total_bytes, self.hidden_bytes, self.fallback = total_bytes, hidden_bytes, fallback
        self.used = self.uploaded = self.n_pinned = self.n_borrowed = self.most_borrowed = 0
        self.uploaders, self.computers = set(), set()
        self.closed = False
        self._lock = threading.RLock()

    def allocate(self, n_bytes):
        with self._lock:
            if n_bytes > 0 and self.used + n_bytes + self.hidden_bytes > self.total_bytes:
                raise DeviceMemoryError("the pretended device is full")
            self.used += n_bytes

    def describe(self):
        return {"device": "pretended", "kernels": "portable", "fallback": self.fallback}

    def free_device_bytes(self):
        return self.total_bytes - self.used

    def workspace_bytes(self, block_rows, n_features, n_clusters, dtype):
        return 0

    def centers_bytes(self, n_features, n_clusters, dtype):
        return 0

    def host_empty(self, shape, dtype):
        with self._lock:
            self.n_pinned += 1
        return np.empty(shape, dtype)

    def upload(self, values, keep=True):
        array = OnDevice(self, values)
        with self._lock:
            self.uploaders.add(threading.get_ident())
            self.uploaded += values.nbytes
            self.n_borrowed += not keep
            self.most_borrowed = max(self.most_borrowed, self.n_borrowed)
        return array

    def release(self, values):
        values.hidden = None
        with self._lock:
            self.n_borrowed -= 1

    def download(self, values):
        self.computers.add(threading.get_ident())
        return values.hidden.copy()

    def close(self):
        self.closed = True
