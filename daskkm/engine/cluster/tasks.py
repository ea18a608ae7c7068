"""The tasks that run on workers.

A job's state on a worker hangs on a lease: a Dask future that the client holds. When the fit ends, fails or
its client dies, Dask forgets the lease and the worker gives the state up. Partials travel on the host, and
a merge works on copies, so that it can be run again after a fault.
"""

from __future__ import annotations

import asyncio
import ctypes
import os
import threading
import uuid
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
from cloudpickle import loads
from distributed import Status, Worker, get_worker

from daskkm.engine.base import Options
from daskkm.engine.blocks import Column
from daskkm.engine.cluster.parcels import LARGE_BYTES, Parcel
from daskkm.engine.memory import Needs
from daskkm.engine.runner import Runner
from daskkm.engine.spill import SpillLost
from daskkm.engine.stats import Stats
from daskkm.engine.tree import Node, Span, push
from daskkm.errors import InputError, KernelFallbackWarning
from daskkm.kernels import resolve_backend
from daskkm.protocols import Array, Pass
from daskkm.protocols.stopping import Abandoned, check_stop, stopping_when

METRIC = "daskkm"
"""In a worker's heartbeat: the rows done by each task of its latest passes, or ``FAILED``."""
FAILED = -1

_LEASE_CHECK_SECONDS = 0.5
_EXPECTED = (InputError, OSError, MemoryError, SpillLost)  # returned, since Dask logs what a task raises


@dataclass(frozen=True)
class Setup:
    """What a worker needs to serve a job."""

    options: Options
    needs: Needs
    stored: tuple[Column | None, ...]
    client_pid: int


@dataclass(frozen=True)
class Lease:
    key: str
    setup: bytes


@dataclass
class Order:
    """One worker's part of a pass."""

    pass_number: int
    spans: list[Span]
    chunks: list[int]  # the first rows of the arrays that come with the task
    owned: range
    owned_rows: int
    final: bool = False  # it is the whole pass


@dataclass
class Reply:
    origin: str
    nodes: list[Node] = field(default_factory=list)  # whose values are parcels
    result: Any = None
    kept_as: str | None = None  # the name under which the worker keeps part of the result
    error: BaseException | None = None
    error_block: int = 0
    stats: Stats = field(default_factory=Stats)
    fallbacks: dict[str, dict[str, Any]] = field(default_factory=dict)  # descriptions, by worker


class WorkerJob:
    """One job on one worker."""

    def __init__(self, lease: Lease, worker: Worker) -> None:
        self.key, self.worker, self.setup = lease.key, worker, loads(lease.setup)
        self.lock = threading.Lock()
        self.retired = False
        self.pass_number = -1
        self.progress: dict[str, int] = {}
        self.kept: dict[str, np.ndarray] = {}  # of the latest result
        self._runner: Runner | None = None

    @property
    def runner(self) -> Runner:
        if self._runner is None:
            options, worker = self.setup.options, self.worker
            if os.getpid() != self.setup.client_pid:
                warnings.simplefilter("ignore", KernelFallbackWarning)  # the client gives it, once for all
            limit = min(
                filter(None, (worker.memory_manager.memory_limit, options.memory_limit)), default=None
            )
            threads = options.threads or worker.state.nthreads
            backend, name = options.make_backend(), f"worker {worker.name}"
            self._runner = Runner(self.setup.needs, options.footprints, backend, name, limit, threads)
        return self._runner

    def holds(self, key: str, *states: str) -> bool:
        return getattr(self.worker.state.tasks.get(key), "state", None) in states

    async def watch_lease(self) -> None:
        """A worker may close, or its loop end and cancel this, in a process that lives on."""
        try:
            while not self.retired and self.holds(self.key, "memory") and self.worker.status != Status.closed:
                await asyncio.sleep(_LEASE_CHECK_SECONDS)
        finally:
            self.retire()

    def retire(self) -> None:
        """Give everything up now, or leave that to the task that is running."""
        self.retired = True
        if not self.lock.acquire(blocking=False):
            return
        try:
            runner, self._runner, self.kept = self._runner, None, {}
            if runner:
                runner.close()
                for source in filter(None, self.setup.stored):
                    source.close()
                # Freed blocks would otherwise count against the next job's budget.
                getattr(ctypes.CDLL(None) if os.name == "posix" else None, "malloc_trim", int)(0)
        finally:
            self.lock.release()
            with _worker_jobs_lock:
                if worker_jobs.get(self.key) is self:
                    del worker_jobs[self.key]
                if not any(worker_job.worker is self.worker for worker_job in worker_jobs.values()):
                    _set_metric(self.worker, wanted=False)

    def serve(self, work: Callable[[Runner, Reply], None]) -> Reply:
        reply = Reply(self.worker.address)
        key = str(self.worker.get_current_task())
        try:
            with self.lock, stopping_when(lambda: self.retired or self.holds(key, "cancelled")):
                check_stop()
                runner = self.runner
                try:
                    runner.retrying(partial(work, runner, reply))
                finally:
                    reply.error_block = runner.current_block
                    reply.stats, runner.loader.stats = runner.stats, Stats()
                if (description := runner.backend.describe()).get("fallback"):
                    reply.fallbacks[reply.origin] = description
        except Abandoned:
            reply.error = Abandoned()
        except _EXPECTED as error:
            reply.error = error.with_traceback(None)  # its frames hold blocks
            error.__cause__ = error.__context__ = None
        finally:
            if self.retired:
                self.retire()
        return reply


worker_jobs: dict[str, WorkerJob] = {}
_worker_jobs_lock = threading.Lock()


def _progress(worker: Worker) -> dict[str, int]:
    return {
        key: rows
        for worker_job in list(worker_jobs.values())
        for key, rows in worker_job.progress.copy().items()
    }


def _set_metric(worker: Worker, wanted: bool) -> None:
    """Replace the dictionary: a heartbeat may be iterating over it while it awaits another metric."""
    others = {name: metric for name, metric in list(worker.metrics.items()) if name != METRIC}
    worker.metrics = others | {METRIC: _progress} if wanted else others


def _worker_job(lease: Lease) -> WorkerJob:
    with _worker_jobs_lock:
        if lease.key not in worker_jobs:
            worker = get_worker()
            worker_jobs[lease.key] = worker_job = WorkerJob(lease, worker)
            _set_metric(worker, wanted=True)
            worker.loop.add_callback(worker_job.watch_lease)
        return worker_jobs[lease.key]


async def vacate(job_id: str) -> None:
    """Return once the job holds nothing in this process."""
    for worker_job in [worker_job for key, worker_job in list(worker_jobs.items()) if job_id in key]:
        worker_job.retire()
        while worker_jobs.get(worker_job.key) is worker_job:
            await asyncio.sleep(0.02)


def name_backend(pickled_options: bytes) -> Reply:
    options: Options = loads(pickled_options)
    reply = Reply(get_worker().address)
    try:
        factory = options.backend_factory
        reply.result = factory().name if factory else resolve_backend(options.backend)
    except InputError as error:
        reply.error = error
    return reply


def introduce(lease: Lease) -> Reply:
    def work(runner: Runner, reply: Reply) -> None:
        reply.result = runner.capacity, runner.backend.describe()

    return _worker_job(lease).serve(work)


def rest(lease: Lease) -> Reply:
    return _worker_job(lease).serve(lambda runner, reply: runner.rest())


def kept_array(lease_key: str, name: str) -> np.ndarray | None:
    """Make the array Dask's data. It depends on no task, so the scheduler forgets the pass that made it."""
    worker_job = worker_jobs.get(lease_key)
    return worker_job.kept.get(name) if worker_job else None


def _open_pass(parcel: Parcel, kept: np.ndarray | None) -> Pass:
    if parcel.omits_array and kept is None:
        raise Abandoned  # the client will send its own copy
    return parcel.open(kept)


def _finish(worker_job: WorkerJob, job: Pass, context: object, forest: list[Node], reply: Reply) -> None:
    reply.result = worker_job.runner.finish(job, context, forest)
    array = job.kept(reply.result) if hasattr(job, "kept") else None
    if array is not None and array.nbytes > LARGE_BYTES:
        reply.kept_as = uuid.uuid4().hex
        worker_job.kept = {reply.kept_as: array}


def _pack(runner: Runner, job: Pass, forest: list[Node]) -> list[Node]:
    began = perf_counter()
    nodes = []
    while forest:
        node = forest.pop()
        if not isinstance(node.value, Parcel):
            node = node._replace(value=Parcel.of(job.export(runner.backend, node.value)))
        nodes.append(node)
    runner.stats.reduce_seconds += perf_counter() - began
    return nodes


def fold(
    lease: Lease, parcel: Parcel, kept: np.ndarray | None, pickled_order: bytes, *arrays: Sequence[Array]
) -> Reply:
    """Reduce some blocks to their largest complete subtrees. ``arrays`` has the chunks of each column."""
    worker_job, order = _worker_job(lease), loads(pickled_order)
    key = str(worker_job.worker.get_current_task())

    def on_block(n_rows: int) -> None:
        worker_job.progress[key] += n_rows

    def work(runner: Runner, reply: Reply) -> None:
        if worker_job.pass_number != order.pass_number:
            worker_job.pass_number, worker_job.progress = order.pass_number, {}
        worker_job.progress[key] = 0
        layout, job = runner.layout, _open_pass(parcel, kept)
        columns = [
            layout.chunks(column, dict(zip(order.chunks, chunks, strict=True))) if chunks else stored
            for column, (stored, chunks) in enumerate(zip(worker_job.setup.stored, arrays, strict=True))
        ]
        runner.own(order.owned, order.owned_rows)
        runner.current_block = order.spans[0].blocks[0]
        context = job.begin(runner.backend, layout.dtype)
        forest: list[Node] = []
        runner.fold(job, context, order.spans, columns, forest, on_block)
        if order.final:
            _finish(worker_job, job, context, forest, reply)
        else:
            reply.nodes = _pack(runner, job, forest)

    reply = worker_job.serve(work)
    if reply.error:
        worker_job.progress[key] = FAILED
    return reply


def first_failure(replies: Sequence[Reply]) -> Reply | None:
    return min((each for each in replies if each.error), key=lambda each: each.error_block, default=None)


def _opened(value: object) -> object:
    """A subtree is copied only when it is merged. The others travel on as they came."""
    return value.open(copy=True) if isinstance(value, Parcel) else value


def combine(lease: Lease, parcel: Parcel, kept: np.ndarray | None, final: bool, *parts: Reply) -> Reply:
    """Merge subtrees as far as they go, and with ``final`` finish the pass."""

    def work(runner: Runner, reply: Reply) -> None:
        job = _open_pass(parcel, kept)
        began = perf_counter()
        forest: list[Node] = []
        for node in sorted((node for part in parts for node in part.nodes), key=lambda node: node.first):
            push(forest, node, lambda left, right: job.merge(runner.backend, _opened(left), _opened(right)))
        runner.stats.reduce_seconds += perf_counter() - began
        if final:
            forest = [node._replace(value=_opened(node.value)) for node in forest]
            _finish(_worker_job(lease), job, job.begin(runner.backend, runner.layout.dtype), forest, reply)
        else:
            reply.nodes = _pack(runner, job, forest)

    if failed := first_failure(parts):
        reply = Reply(failed.origin, error=failed.error, error_block=failed.error_block)
    else:
        reply = _worker_job(lease).serve(work)
    for part in parts:
        reply.stats.add(part.stats)
        reply.fallbacks.update(part.fallbacks)
        if part.origin != reply.origin:
            reply.stats.bytes_moved += sum(node.value.nbytes for node in part.nodes)
    return reply
