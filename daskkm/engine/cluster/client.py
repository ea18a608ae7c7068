"""The engine on a Dask cluster. The client starts rounds of tasks, and holds nothing per row."""

from __future__ import annotations

import os
import warnings
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import dask
import numpy as np
from cloudpickle import dumps
from dask.utils import parse_timedelta
from distributed import Client, Future

from daskkm.engine.arrays.chunks import batches, leading
from daskkm.engine.base import BaseEngine, Options
from daskkm.engine.blocks import BlockedColumns, RowData, divide, is_stored
from daskkm.engine.cluster import scheduler, tasks
from daskkm.engine.cluster.feeds import ChunkFeeds
from daskkm.engine.cluster.merging import MAX_FAN_IN
from daskkm.engine.cluster.parcels import Parcel
from daskkm.engine.cluster.peers import WorkLost
from daskkm.engine.cluster.rounds import run_round
from daskkm.engine.cluster.state import Setup
from daskkm.engine.cluster.workers import MAX_ATTEMPTS, Member, WorkerSet, too_many_attempts
from daskkm.engine.held import LARGE_BYTES, names_in_use
from daskkm.engine.memory import plan_worker
from daskkm.engine.plan import Plan
from daskkm.engine.rows import Collect, store
from daskkm.engine.stats import Stats
from daskkm.errors import InputError, KernelFallbackWarning
from daskkm.protocols import Array, Outcome, Pass, RowMap

_COLLECTED_BYTES = 2**26  # of per-row results, on their way to the client at one time


def _agree_on_backend(worker_set: WorkerSet, options: Options) -> str:
    """The workers decide, since the client may have no GPU."""
    if options.backend == "cpu" and not options.backend_factory:
        return "cpu"
    for _ in range(MAX_ATTEMPTS):
        worker_set.await_workers()
        pickled = dumps(options)
        replies = worker_set.ask_each(
            {each: worker_set.submit(tasks.name_backend, pickled, on=each) for each in worker_set.newcomers()}
        )
        if error := tasks.first_failure(list(replies.values())):
            raise error
        names = {reply.result: address for address, reply in replies.items()}
        if len(names) > 1:
            raise InputError(
                f"worker {names['cuda']} has a GPU and worker {names['cpu']} has none; "
                'use backend "cpu", or only workers with GPUs'
            )
        if names:
            return next(iter(names))
    raise too_many_attempts()


class DistributedEngine(BaseEngine):
    def __init__(
        self, values: RowData, weights: RowData, options: Options, client: Client, unfit: Collection[str] = ()
    ) -> None:
        self.stats = Stats()
        self._workers = worker_set = WorkerSet(client, unfit)
        try:
            worker_set.open()
            worker_set.await_workers()
            worker_set.newcomers()  # before any task, also those that find a Dask array's chunk lengths
            self._open(values, weights, options)
        except BaseException:
            worker_set.close()
            raise
        worker_set.is_under_way = True

    def _open(self, values: RowData, weights: RowData, options: Options) -> None:
        worker_set, client = self._workers, self._workers.client
        backend_name = _agree_on_backend(worker_set, options)
        with client.as_current():
            data = BlockedColumns(values, weights, backend_name, False, options.footprints)
        super().__init__(data, options, backend_name)
        self._needs = options.needs(data, local=False)
        stored = tuple(column if is_stored(column) else None for column in data.columns)
        self._setup = dumps(Setup(replace(options, backend=backend_name), self._needs, stored, os.getpid()))
        self._feeds = ChunkFeeds(data, worker_set, self.stats)
        self._read_patience = parse_timedelta(dask.config.get("daskkm.read-patience", "10s"))
        self._members: list[Member] = []
        self._fed: list[Member] = []  # those over which the chunks were spread
        self._served: dict[str, dict[str, Any]] = {}  # by name: also the workers that have left
        self._pass_number = self._round_number = self._rows_reported = 0
        self._warned = False
        try:
            worker_set.on_scheduler(scheduler.set_blocks, np.diff(self.block_edges))
            self._update_workers()
        except BaseException:
            self.close()
            raise

    @property
    def plan(self) -> Plan:
        return Plan.of(self.backend_name, self._needs, tuple(self._plans.values()))

    def describe(self) -> dict[str, Any]:
        return self._describe(list(self._served.values()), distributed=True)

    def _update_workers(self) -> dict[str, int]:
        """Take new workers on. Returns the members as the ledger knows them."""
        worker_set = self._workers
        for _ in range(MAX_ATTEMPTS):
            worker_set.await_workers()
            if worker_set.alive.keys() != worker_set.members.keys():
                self._enrol()
            if worker_set.members:
                break
        else:
            raise too_many_attempts()
        self.stats.workers_lost = worker_set.n_lost
        if self._members != list(worker_set.members.values()):
            self._members = list(worker_set.members.values())
            self._plan_workers()
        return {str(member.lease.key): member.speed for member in self._members}

    def _enrol(self) -> None:
        worker_set = self._workers
        for address, reply in worker_set.enrol(self._setup).items():
            try:
                if reply.error:
                    raise reply.error
                plan_worker(self._needs, reply.result, -(-self.shape[0] // len(worker_set.alive)))
            except (InputError, OSError, MemoryError) as error:
                worker_set.turn_away(address, error)
            else:
                worker_set.admit(address, reply)

    def _plan_workers(self) -> None:
        members, sizes = self._members, np.diff(self.block_edges)
        rows = np.bincount(divide(sizes, [member.speed for member in members]), sizes, len(members))
        self._plans = {
            member: plan_worker(self._needs, member.capacity, int(n_rows))
            for member, n_rows in zip(members, rows, strict=True)
        }
        for plan, member in zip(self._plans.values(), members, strict=True):
            planned = {"name": plan.name, "threads": plan.threads, "memory_limit": plan.limit}
            self._served[plan.name] = planned | member.description
        self._warn_of_fallback()
        # Picked rows cannot be merged in parts, so few of them may be on their way to a worker at one time.
        picked = max([1, *(each.on_host for each in self._options.footprints)])
        self._fan_in = int(
            np.clip(min(member.capacity.budget for member in members) // picked, 2, MAX_FAN_IN)
        )

    def _spread_chunks(self) -> None:
        """Decide which chunks stay on the cluster, and how many of the others are there at one time."""
        data, budgets = self._data, [plan.chunks(self._needs) for plan in self._plans.values()]
        self._fed, self._resident = self._members, set[int]()
        sizes = data.chunk_bytes([each for each in data.columns if each is not None and not is_stored(each)])
        if self._needs.held or is_stored(data.columns[0]):  # then they are small, or there already
            self._resident = set(sizes)
        else:
            self._resident = set(leading(sizes, sizes, sum(budget.resident for budget in budgets)))
        self._first_passing_row = min(sizes.keys() - self._resident, default=self.shape[0])
        self._costs = {chunk: 0 if chunk in self._resident else size for chunk, size in sizes.items()}
        # One batch is in use and the next is on its way, with whatever that is made from.
        self._batch_bytes = max(1, sum(budget.read_ahead for budget in budgets) // 3)
        if self._feeds.drop():  # so that they are spread over the workers that are there now
            self._workers.refresh()  # a round trip, after which the releases are on their way
        if data.placed and len(self._resident) < len(sizes):
            data.columns[0].settle_reductions(self._feeds.evaluate)

    def _run(self, job: Pass[Outcome], blocks: Sequence[int]) -> Outcome:
        self._pass_number += 1
        self._rows_reported = 0
        parcel, undone, attempts = Parcel.of(job), blocks, Counter[int]()
        self._update_workers()
        if self._fed != self._members:
            self._spread_chunks()
        while True:
            with suppress(WorkLost):
                if results := self._run_batches(parcel, blocks, undone, job.may_need_rows or bool(attempts)):
                    self._report(int(np.diff(self.block_edges)[np.asarray(blocks)].sum()))
                    return job.join([results[number] for number in range(len(results))])
            self._workers.refresh()
            number, undone, suspects = self._workers.on_scheduler(scheduler.undone, self._update_workers())
            undone = undone if number == self._pass_number else blocks
            attempts.update(suspects or [-1 - len(undone)])  # a block that kills, or else no progress
            if max(attempts.values()) >= MAX_ATTEMPTS:
                raise too_many_attempts()

    def _run_batches(
        self, parcel: Parcel, blocks: Sequence[int], undone: Sequence[int], feeds: bool
    ) -> dict[int, Any]:
        """The results of the pass's parts, or none if blocks remain. Without ``feeds``, no chunk is made."""
        worker_set, planned = self._workers, [(undone, list[int]())]
        if feeds and len(self._resident) < len(self._costs):
            planned = list(batches(undone, self._data.chunk_of_block, self._costs, self._batch_bytes))
        in_use = names_in_use(worker_set.job_id)
        worker_set.retain(in_use)
        order_for = partial(self._order, len(blocks), in_use)
        job: Parcel | Future = parcel
        if parcel.nbytes > LARGE_BYTES:  # Dask copies it from one worker to the others
            (job,) = worker_set.scatter([parcel], self._members[0].address)
        self.stats.bytes_broadcast += parcel.nbytes * len(self._members)
        try:
            for (batch, chunks), (_, upcoming) in pairwise([*planned, ((), [])]):
                fed = (
                    batch if feeds else [at for at in batch if self.block_edges[at] < self._first_passing_row]
                )
                keys = self._feeds.place(fed, upcoming)
                self._round_number += 1
                numbers, members = (self._pass_number, self._round_number), self._update_workers()
                worker_set.on_scheduler(scheduler.offer, numbers, blocks, batch, members, keys)
                results = self._accept(
                    run_round(worker_set, job, order_for, self._update_workers, self._report)
                )
                self._feeds.drop([chunk for chunk in chunks if chunk not in self._resident])
        finally:
            if isinstance(job, Future):
                job.release()
        return results

    def _order(self, n_blocks: int, in_use: set[str], member: Member) -> tasks.Order:
        return tasks.Order(
            self._pass_number,
            self._round_number,
            n_blocks,
            n_workers=len(self._members),
            rows=self._plans[member].rows,
            first_passing_row=self._first_passing_row,
            fan_in=self._fan_in,
            read_patience=self._read_patience,
            gone=frozenset(self._workers.gone),
            seniors=self._workers.seniors,
            in_use=in_use,
        )

    def _accept(self, replies: dict[Member, tasks.Reply]) -> dict[int, Any]:
        for member, reply in replies.items():
            self.stats.add(reply.stats)
            self._served[member.capacity.name] |= reply.description
        self._warn_of_fallback()
        if error := tasks.first_failure(list(replies.values())):
            raise error
        return {
            at: part for each in replies.values() if each.result for at, part in each.result.open().items()
        }

    def _report(self, rows: int) -> None:
        if self.on_progress and rows > self._rows_reported:
            self._rows_reported = rows
            self.on_progress(rows)

    def _warn_of_fallback(self) -> None:
        if self.backend_name == "cuda" and not self._warned and (cause := self.describe()["fallback"]):
            self._warned = True
            message = f"a worker's GPU runs the slower portable kernels, not the fused ones: {cause}"
            warnings.warn(message, KernelFallbackWarning, stacklevel=2)

    def _fill(self, row_map: RowMap, outputs: tuple[Array, ...]) -> None:
        n_blocks = self.layout.n_blocks
        n_rounds = min(n_blocks, 1 + sum(output.nbytes for output in outputs) // _COLLECTED_BYTES)
        for first in range(n_rounds):
            for start, results in self.reduce(Collect(row_map), np.arange(first, n_blocks, n_rounds)):
                store(outputs, start, results)

    def _make_way(self, values: RowData, weights: RowData, options: Options) -> DistributedEngine:
        worker_set = self._workers
        if not self._needs.held:
            self._feeds.drop()
        worker_set.ask_each(
            {
                at: worker_set.submit(tasks.rest, member.lease, on=at)
                for at, member in worker_set.members.items()
            }
        )
        return DistributedEngine(values, weights, options, worker_set.client, worker_set.unfit)

    def _release(self) -> None:
        self._feeds.drop()
        self._workers.close()
