"""The workers that serve a job, and waiting for them without waiting for ever.

Each task is pinned to its worker, whose total it adds to. The scheduler would
then wait for a dead worker without end, so every wait here also watches who is alive.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import threading
import time
import uuid
import warnings
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import dask
import numpy as np
from dask.utils import parse_timedelta
from distributed import Client, Future, KilledWorker

from daskkm.engine.cluster import peers, scheduler, state, tasks
from daskkm.engine.cluster.peers import WorkLost
from daskkm.engine.cluster.preflight import Installation, make_probe, mismatch
from daskkm.engine.held import Request, Shelf, client_shelves
from daskkm.engine.memory import Capacity
from daskkm.errors import ClusterError, InputError

POLL_SECONDS = 0.25
MAX_ATTEMPTS = 6
_VACATE_SECONDS = 5
_N_SENIORS = 4

Answer = TypeVar("Answer")


def too_many_attempts() -> ClusterError:
    return ClusterError(
        f"the same work was lost with its worker {MAX_ATTEMPTS} times; "
        "the workers' logs will say why, and too low a memory limit is a common cause"
    )


async def until_done(futures: Sequence[Future]) -> None:
    for future in futures:
        await future.exception()  # waits without fetching the result


@dataclass(eq=False)
class Member:
    address: str
    lease: Future
    capacity: Capacity
    description: dict[str, Any]

    @property
    def speed(self) -> int:
        """As far as it is known before any pass."""
        return 1 if self.capacity.on_device else self.capacity.threads


class WorkerSet(Shelf):
    def __init__(self, client: Client, unfit: Collection[str] = ()) -> None:
        super().__init__(uuid.uuid4().hex)
        client_shelves[self.job_id] = self
        self.client = client
        self.gone: set[str] = set()  # members that were lost
        self.members: dict[str, Member] = {}  # in order of arrival
        self.alive: dict[str, dict[str, Any]] = {}  # what the scheduler knows of each, members or not
        self.n_lost = 0
        self.is_under_way = False
        self._n_keys = 0
        self._silence_limit = parse_timedelta(dask.config.get("daskkm.worker-silence", "20s"))
        self._wait_limit = parse_timedelta(dask.config.get("daskkm.worker-wait", "120s"))
        self._heard: dict[str, tuple[float, float]] = {}  # the last heartbeat, and the silence since
        self._refreshed = -float("inf")
        self._deserted = 0.0
        self.unfit = set(unfit)  # workers that were turned away
        self._leases: dict[str, Future] = {}
        self._checked: set[str] = set()  # the workers that have our version of daskkm
        self._introductions: dict[str, Future] = {}
        self._fetching = threading.Lock()  # the fits of a sweep have a thread each
        self._is_open = False

    def _key(self, name: str) -> str:
        self._n_keys += 1
        return f"daskkm-{name}-{self.job_id}{self._n_keys:08x}"

    def _require_connection(self) -> None:
        if self.client.status != "running" or self.client.scheduler is None:
            raise ClusterError("the connection to the scheduler is closed")

    def submit(self, function: Callable[..., object], *arguments: object, on: str) -> Future:
        self._require_connection()
        return self.client.submit(function, *arguments, key=self._key(function.__name__), workers=[on])

    def refresh(self, max_age: float = 0.0) -> None:
        """Learn who is alive. Raises ``ClusterError`` if nobody has been for too long."""
        self._require_connection()  # first, since a recent answer may be from before it closed
        now = time.monotonic()
        if now - self._refreshed < max_age:
            return
        # A gap in our own watch, such as a suspended process, is not the workers' silence.
        elapsed, self._refreshed = min(now - self._refreshed, 4 * POLL_SECONDS), now
        alive, heard = {}, {}
        for address, worker in self._ask_scheduler().items():
            last_seen, silence = self._heard.get(address, (None, 0.0))
            quiet = worker["last_seen"] == last_seen or worker["status"] == "paused"
            heard[address] = worker["last_seen"], silence + elapsed if quiet else 0.0
            responds = heard[address][1] <= self._silence_limit
            if responds and worker["status"] in ("running", "paused") and address not in self.unfit:
                alive[address] = worker
        self.alive, self._heard = alive, heard
        for address in self._leases.keys() - alive.keys():
            self.n_lost += address in self.members
            self.gone.add(address)
            self.dismiss(address)
        self._deserted = 0.0 if alive else self._deserted + elapsed
        if self._deserted > self._wait_limit:
            raise ClusterError(
                f"no worker has been available for {self._wait_limit:g} s: all are gone, silent, or paused "
                "for lack of memory (the Dask setting daskkm.worker-wait changes how long to wait)"
            )

    def _ask_scheduler(self) -> dict[str, dict[str, Any]]:
        client = self.client
        try:
            timeout = max(self._wait_limit, 30)
            return client.sync(client.scheduler.identity, n_workers=-1, callback_timeout=timeout)["workers"]
        except OSError as error:
            raise ClusterError(f"the scheduler does not answer: {error}") from error

    def await_workers(self) -> None:
        self.refresh(POLL_SECONDS)
        while not self.alive:
            time.sleep(POLL_SECONDS)
            self.refresh()

    def open(self) -> None:
        """The scheduler unpickles tasks and keeps the ledger, so it needs our daskkm as the workers do."""
        self._require_connection()
        probe = make_probe()
        found = self.watch(lambda: self.client.run_on_scheduler(probe))
        if problem := mismatch("the scheduler", probe(), found):
            raise InputError(problem)
        self._is_open = True
        self.watch(lambda: self.client.run_on_scheduler(scheduler.open_job, self.job_id, self.client.id))

    def on_scheduler(self, function: Callable[..., Awaitable], *arguments: object) -> Any:
        """The answer of a function in ``scheduler``, for this job."""
        self._require_connection()
        send = self.client.scheduler.daskkm
        return self.watch(lambda: peers.ask(send, function, self.job_id, *arguments)).open()  # type: ignore[union-attr]

    def fetch(self, requests: Sequence[Request]) -> list[np.ndarray | None]:
        """By way of the scheduler, since a client may not reach the workers."""

        async def one(address: str, *wanted: object) -> np.ndarray | None:
            def send(**message: object) -> Awaitable:
                return self.client.scheduler.proxy(msg={"op": peers.OPERATION, **message}, worker=address)

            with suppress(WorkLost):
                if address in self.members:
                    return (await peers.ask(send, state.shelved, self.job_id, address, *wanted)).open()
            return None

        with self._fetching:
            while True:
                self.refresh(POLL_SECONDS)
                needed = {request[0] for request in requests} & self.members.keys()
                with suppress(WorkLost):
                    return (
                        self.watch(lambda: asyncio.gather(*(one(*each) for each in requests)), needed) or []
                    )

    def newcomers(self) -> list[str]:
        """The workers that have no lease yet and have our daskkm. One that has not refuses a new job."""
        client, probe = self.client, make_probe()
        unchecked = sorted(self.alive.keys() - self._checked)
        if unchecked:
            ours = probe()
            answers: dict[str, Installation] | None = None
            with suppress(WorkLost):
                answers = self.watch(
                    lambda: client.run(probe, workers=unchecked, on_error="ignore"), unchecked
                )
            for address, found in sorted((answers or {}).items()):
                if problem := mismatch(f"worker {address}", ours, found):
                    self.turn_away(address, InputError(problem))
                else:
                    self._checked.add(address)
        return sorted(self._checked.intersection(self.alive) - self._leases.keys())

    def turn_away(self, address: str, reason: BaseException) -> None:
        """A worker that cannot serve refuses the job, unless that is under way."""
        if not self.is_under_way:
            raise reason
        warnings.warn(f"the new worker {address} is not used: {reason}", RuntimeWarning, stacklevel=2)
        self.dismiss(address)
        self.unfit.add(address)
        self.alive.pop(address, None)

    def _start(self, operation: Callable[[], Awaitable[Answer]]) -> concurrent.futures.Future[Answer]:
        async def run() -> Answer:
            try:
                return await operation()
            except (concurrent.futures.CancelledError, asyncio.CancelledError, KilledWorker) as error:
                raise WorkLost from error

        loop: Any = self.client.loop
        return asyncio.run_coroutine_threadsafe(run(), loop.asyncio_loop)

    def watch(
        self,
        operation: Callable[[], Awaitable[Answer]],
        needed: Collection[str] = (),
        interrupt: Callable[[], bool] | None = None,
    ) -> Answer | None:
        """The answer of a call to the client, or None if ``interrupt``, asked at each poll, says so.

        An operation that is given up is not cancelled, since the client shares its gathers between threads.
        It ends when its futures are released.
        """
        pending = self._start(operation)
        while not concurrent.futures.wait([pending], POLL_SECONDS).done:
            self.refresh()
            if not self.alive.keys() >= set(needed):
                raise WorkLost
            if interrupt and interrupt():
                return None
        return pending.result()

    def gather(
        self, futures: Sequence[Future], needed: Collection[str], interrupt: Callable[[], bool] | None = None
    ) -> Any:
        return self.watch(lambda: self.client.gather(list(futures), asynchronous=True), needed, interrupt)

    def scatter(self, items: Sequence[object], address: str) -> list[Future]:
        named = {self._key("data"): item for item in items}

        async def send() -> dict[str, Future]:
            try:
                return await self.client.scatter(named, workers=[address], timeout=1, asynchronous=True)
            except (OSError, KeyError) as error:
                raise WorkLost from error

        futures = self.watch(send, [address]) or {}
        return [futures[key] for key in named]

    def ask_each(self, futures: dict[str, Future]) -> dict[str, tasks.Reply]:
        """The replies of the workers that live to give one."""
        replies = {}
        try:
            for address, future in futures.items():
                with suppress(WorkLost):
                    (replies[address],) = self.gather([future], [address])
        finally:
            for future in futures.values():
                future.release()
        return replies

    def enrol(self, setup: bytes) -> dict[str, tasks.Reply]:
        """The replies of the new workers that are ready. Only a job without members waits long for them."""
        newcomers = self.newcomers()
        for address in newcomers:
            key = f"{self._key('lease')}@{address}"
            lease = self.client.submit(state.Lease, key, self.job_id, setup, key=key, workers=[address])
            self._leases[address] = lease
            self._introductions[address] = self.submit(tasks.introduce, lease, on=address)
        if newcomers:
            introductions = list(self._introductions.values())
            with suppress(WorkLost):
                self.watch(lambda: until_done(introductions), interrupt=lambda: True)
        ready = [at for at, future in self._introductions.items() if future.done() or not self.members]
        replies = self.ask_each({address: self._introductions.pop(address) for address in sorted(ready)})
        for address in set(ready) - replies.keys():
            self.dismiss(address)
        return {address: reply for address, reply in replies.items() if address in self._leases}

    def admit(self, address: str, reply: tasks.Reply) -> None:
        self.members[address] = Member(address, self._leases[address], reply.result, reply.description)
        self.gone.discard(address)
        self.seniors = list(self.members)[:_N_SENIORS]

    def dismiss(self, address: str) -> None:
        self.members.pop(address, None)
        self.seniors = list(self.members)[:_N_SENIORS]
        for futures in (self._introductions, self._leases):
            if address in futures:
                futures.pop(address).release()

    def close(self) -> None:
        """Releasing the leases is enough; the rest is so that the memory is free when this returns."""
        client, addresses = self.client, list(self._leases)
        keys = [lease.key for lease in self._leases.values()]
        for address in addresses:
            self.dismiss(address)

        async def vacate() -> None:
            await peers.ask(client.scheduler.daskkm, scheduler.close_job, self.job_id)
            if addresses:
                await client.run(state.vacate, self.job_id, workers=addresses, on_error="ignore")
            while keys and any((await client.scheduler.who_has(keys=keys)).values()):
                await asyncio.sleep(0.005)

        if self._is_open and client.status == "running":
            bounded = self._start(lambda: asyncio.wait_for(vacate(), _VACATE_SECONDS))
            concurrent.futures.wait([bounded], _VACATE_SECONDS)
