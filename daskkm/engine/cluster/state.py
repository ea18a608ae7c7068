"""A job's state on one worker, and what other workers may ask of it.

It hangs on a lease: a Dask future that the client holds. When the fit ends, fails or its client dies, Dask
forgets the lease and the worker gives the state up.
"""

from __future__ import annotations

import asyncio
import ctypes
import os
import threading
import warnings
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from cloudpickle import loads
from distributed import Status, Worker, get_worker

from daskkm.engine.base import Options
from daskkm.engine.blocks import RowData
from daskkm.engine.cluster import peers
from daskkm.engine.cluster.parcels import Parcel
from daskkm.engine.cluster.peers import WorkLost
from daskkm.engine.fold import Subtotal
from daskkm.engine.held import Request, Shelf
from daskkm.engine.memory import Needs
from daskkm.engine.runner import Runner
from daskkm.errors import KernelFallbackWarning
from daskkm.gpus import cores_of_gpu_worker
from daskkm.protocols import Pass

_LEASE_CHECK_SECONDS = 0.5


@dataclass(frozen=True)
class Setup:
    """What a worker needs to serve a job."""

    options: Options
    needs: Needs
    stored: tuple[RowData | None, ...]
    client_pid: int


@dataclass(frozen=True)
class Lease:
    key: str
    job_id: str
    setup: bytes


class WorkerJob(Shelf):
    def __init__(self, lease: Lease, worker: Worker) -> None:
        super().__init__(lease.job_id, worker.address)
        self.key, self.worker, self.setup = lease.key, worker, loads(lease.setup)
        self.name = f"worker {worker.name}"
        self.lock = threading.Lock()
        self.retired = False
        self.gone: Collection[str] = ()  # workers that are not worth asking
        self.pass_number = 0
        self.job: Pass | None = None
        self.subtotal = Subtotal()
        self._exported: tuple[int, Any] | None = None
        self._exporting = threading.Lock()
        self.opened_runner: Runner | None = None

    @property
    def runner(self) -> Runner:
        if self.opened_runner is None:
            options, worker = self.setup.options, self.worker
            if os.getpid() != self.setup.client_pid:
                warnings.simplefilter("ignore", KernelFallbackWarning)  # the client gives it, once for all
            limit = min(
                filter(None, (worker.memory_manager.memory_limit, options.memory_limit)), default=None
            )
            backend, name, threads = options.make_backend(), self.name, worker.state.nthreads
            threads = options.threads or (
                threads if backend.on_device else max(threads, cores_of_gpu_worker())
            )
            self.opened_runner = Runner(self.setup.needs, options.footprints, backend, name, limit, threads)
        return self.opened_runner

    def begin_pass(self, number: int) -> None:
        """Give up the last one's total, unless it is that very pass."""
        with self._exporting:
            self._exported = None
            if number != self.pass_number:
                self.pass_number, self.job, self.subtotal = number, None, Subtotal()

    def exported(self, pass_number: int) -> tuple[Pass, int, Any]:
        """The pass, how many blocks were added here, and their total on the host."""
        with self._exporting:
            if pass_number != self.pass_number or self.job is None or self.subtotal.value is None:
                raise WorkLost
            if self._exported is None:
                job, subtotal, runner = self.job, self.subtotal, self.runner
                total = runner.retrying(lambda: job.export(runner.backend, subtotal.value))
                self._exported = len(subtotal.blocks), total
            return self.job, *self._exported

    async def call(self, address: str, function: Callable[..., Awaitable], *arguments: Any) -> Parcel:
        if address in self.gone:
            raise WorkLost
        return await peers.ask(self.worker.rpc(address).daskkm, function, *arguments)

    async def ask(self, address: str, function: Callable[..., Awaitable], *arguments: Any) -> Any:
        """On behalf of this worker's task, whose reply counts the bytes."""
        parcel = await self.call(address, function, *arguments)
        if self.opened_runner:
            self.opened_runner.stats.count("received", self.name, parcel.nbytes)
        return parcel.open()

    def fetch(self, requests: Sequence[Request]) -> list[np.ndarray | None]:
        async def one(address: str, name: str, rows: Any) -> np.ndarray | None:
            try:
                if address == self.address:
                    return await shelved(self.job_id, address, name, rows)
                return await self.ask(address, shelved, self.job_id, address, name, rows)
            except WorkLost:
                return None

        async def each() -> list[np.ndarray | None]:
            return await asyncio.gather(*(one(*request) for request in requests))

        return peers.on_loop(self.worker, each())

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
            self.begin_pass(-1)
            runner, self.opened_runner, self.arrays = self.opened_runner, None, {}
            if runner:
                runner.close()
                for source in filter(None, self.setup.stored):
                    source.close()
                # Freed blocks would otherwise count against the next job's budget.
                getattr(ctypes.CDLL(None) if os.name == "posix" else None, "malloc_trim", int)(0)
        finally:
            self.lock.release()
            with _lock:
                if worker_jobs.get(self.key) is self:
                    del worker_jobs[self.key]


worker_jobs: dict[str, WorkerJob] = {}  # by lease. Workers may share a process
_lock = threading.Lock()


def worker_job_for(lease: Lease) -> WorkerJob:
    with _lock:
        if lease.key not in worker_jobs:
            worker = get_worker()
            worker_jobs[lease.key] = WorkerJob(lease, worker)
            worker.loop.add_callback(worker_jobs[lease.key].watch_lease)
        return worker_jobs[lease.key]


def find_worker_job(job_id: str, address: str) -> WorkerJob:
    for each in list(worker_jobs.values()):
        if (each.job_id, each.address) == (job_id, address) and not each.retired:
            return each
    raise WorkLost


async def shelved(job_id: str, address: str, name: str, rows: slice | np.ndarray) -> np.ndarray:
    if (array := find_worker_job(job_id, address).arrays.get(name)) is None:
        raise WorkLost
    return array[rows]


async def vacate(job_id: str) -> None:
    """Return once the job holds nothing in this process."""
    for worker_job in [each for each in list(worker_jobs.values()) if each.job_id == job_id]:
        worker_job.retire()
        while worker_jobs.get(worker_job.key) is worker_job:
            await asyncio.sleep(0.02)
