"""The workers that serve a job, and waiting for them without waiting for ever.

Tasks are pinned strictly, so that none is stolen from the worker that holds its blocks. The scheduler would
then wait for a dead worker without end, so every wait here also watches who is alive.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import time
import uuid
import warnings
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import dask
from dask.utils import parse_timedelta
from distributed import Client, Future, KilledWorker

from daskkm.engine.cluster import tasks
from daskkm.engine.cluster.preflight import Installation, make_probe, mismatch
from daskkm.engine.memory import Capacity
from daskkm.errors import ClusterError, InputError

POLL_SECONDS = 0.25
MAX_ATTEMPTS = 6
_VACATE_SECONDS = 5

Answer = TypeVar("Answer")


class WorkLost(Exception):
    """A worker, or data that it held, is gone. The work can be given out again."""


def too_many_attempts() -> ClusterError:
    return ClusterError(
        f"the same work was lost with its worker {MAX_ATTEMPTS} times; "
        "the workers' logs will say why, and too low a memory limit is a common cause"
    )


@dataclass(eq=False)
class Member:
    address: str
    lease: Future
    capacity: Capacity
    description: dict[str, Any]


class WorkerSet:
    def __init__(self, client: Client, unfit: Collection[str] = ()) -> None:
        self.client = client
        self.members: dict[str, Member] = {}  # in order of arrival
        self.alive: dict[str, dict[str, Any]] = {}  # what the scheduler knows of each, members or not
        self.n_lost = 0
        self.is_under_way = False
        self._job_id = uuid.uuid4().hex
        self._n_keys = 0
        self._silence_limit = parse_timedelta(dask.config.get("daskkm.worker-silence", "20s"))
        self._wait_limit = parse_timedelta(dask.config.get("daskkm.worker-wait", "120s"))
        self._heard: dict[str, tuple[float, float]] = {}  # the last heartbeat, and the silence since
        self._refreshed = -float("inf")
        self._deserted = 0.0
        self.unfit = set(unfit)  # workers that were turned away
        self._leases: dict[str, Future] = {}
        self._checked: set[str] = set()  # the workers that have our version of daskkm
        self._demand: Future | None = None

    def _key(self, name: str) -> str:
        self._n_keys += 1
        return f"daskkm-{name}-{self._job_id}{self._n_keys:08x}"

    def _require_connection(self) -> None:
        if self.client.status != "running" or self.client.scheduler is None:
            raise ClusterError("the connection to the scheduler is closed")

    def submit(
        self, function: Callable[..., object], *arguments: object, on: str, strictly: bool = True
    ) -> Future:
        self._require_connection()
        return self.client.submit(
            function,
            *arguments,
            key=self._key(function.__name__),
            workers=[on],
            allow_other_workers=not strictly,
        )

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
        if not self.alive and self._demand is None:
            # An adaptive cluster starts workers only for a pending task, and keeps one that holds its result.
            self._demand = self.client.submit(int, key=self._key("demand"))
        while not self.alive:
            time.sleep(POLL_SECONDS)
            self.refresh()

    def check_scheduler(self) -> None:
        """It unpickles every task, so it needs our daskkm as the workers do."""
        self._require_connection()
        probe = make_probe()
        found = self.watch(lambda: self.client.run_on_scheduler(probe))
        if problem := mismatch("the scheduler", probe(), found):
            raise InputError(problem)

    def newcomers(self) -> list[str]:
        """The workers that are not members yet and have our daskkm. One that has not refuses a new job."""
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
        return sorted(self._checked.intersection(self.alive) - self.members.keys())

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

    def enrol(self, setup: bytes) -> dict[str, BaseException]:
        """Make members of the workers that are new. Returns the errors of those that cannot serve."""
        introductions = {}
        for address in self.newcomers():
            key = self._key("lease")
            self._leases[address] = self.client.submit(tasks.Lease, key, setup, key=key, workers=[address])
            introductions[address] = self.submit(tasks.introduce, self._leases[address], on=address)
        errors = {}
        for address, reply in sorted(self.ask_each(introductions).items()):
            if reply.error:
                errors[address] = reply.error
            elif address in self._leases:
                self.members[address] = Member(address, self._leases[address], *reply.result)
        return errors

    def dismiss(self, address: str) -> None:
        self.members.pop(address, None)
        if address in self._leases:
            self._leases.pop(address).release()

    def progress(self, address: str, task: Future) -> int | None:
        """What the worker's last heartbeat said of a task; None if that had not begun."""
        return self.alive.get(address, {}).get("metrics", {}).get(tasks.METRIC, {}).get(task.key)

    def close(self) -> None:
        """Releasing the leases is enough; the rest is so that the memory is free when this returns."""
        if self._demand:
            self._demand.release()
        client, addresses = self.client, list(self._leases)
        keys = [lease.key for lease in self._leases.values()]
        for address in addresses:
            self.dismiss(address)

        async def vacate() -> None:
            await client.run(tasks.vacate, self._job_id, workers=addresses, on_error="ignore")
            while any((await client.scheduler.who_has(keys=keys)).values()):
                await asyncio.sleep(0.005)

        if addresses and client.status == "running":
            bounded = self._start(lambda: asyncio.wait_for(vacate(), _VACATE_SECONDS))
            concurrent.futures.wait([bounded], _VACATE_SECONDS)
