"""The tasks that run on workers."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from time import perf_counter
from typing import Any

from cloudpickle import loads
from distributed import get_worker

from daskkm.engine.base import Options
from daskkm.engine.blocks import RowData
from daskkm.engine.cluster import peers, scheduler
from daskkm.engine.cluster.fetching import ChunksOnCluster, fetch_spilled
from daskkm.engine.cluster.ledger import Claim, claim_seconds
from daskkm.engine.cluster.merging import count_parts, merged
from daskkm.engine.cluster.parcels import Parcel
from daskkm.engine.cluster.peers import WorkLost
from daskkm.engine.cluster.state import Lease, WorkerJob, worker_job_for
from daskkm.engine.fold import BAD_BLOCK, Fold
from daskkm.engine.held import LARGE_BYTES, StateLost, worker_shelf
from daskkm.engine.runner import Runner
from daskkm.engine.spill import SpilledColumn
from daskkm.engine.stats import Stats
from daskkm.errors import InputError
from daskkm.kernels import resolve_backend
from daskkm.protocols import Pass
from daskkm.protocols.stopping import Abandoned, check_stop, stopping_when

_EXPECTED = (*BAD_BLOCK, MemoryError, StateLost, WorkLost)  # returned, since Dask logs what a task raises


@dataclass(frozen=True)
class Order:
    """What a worker needs to know of a round."""

    pass_number: int
    round_number: int
    n_blocks: int
    n_workers: int
    rows: int  # that the worker should plan for
    first_passing_row: int
    fan_in: int
    read_patience: float
    gone: frozenset[str]
    seniors: Sequence[str]
    in_use: set[str]  # the names of held arrays


@dataclass
class Reply:
    result: Any = None  # of a round: a parcel of the results of this worker's parts, by their numbers
    error: BaseException | None = None
    error_block: int = -1
    stats: Stats = field(default_factory=Stats)
    description: dict[str, Any] = field(default_factory=dict)


def first_failure(replies: Sequence[Reply]) -> BaseException | None:
    """A loss comes last, since another worker's error may have caused it."""
    failed = [each for each in replies if each.error]
    failed.sort(key=lambda each: (isinstance(each.error, WorkLost), each.error_block))
    return failed[0].error if failed else None


def _serve(worker_job: WorkerJob, work: Callable[[Runner, Reply], None]) -> Reply:
    reply, key = Reply(), str(worker_job.worker.get_current_task())
    token = worker_shelf.set(worker_job)
    try:
        with worker_job.lock, stopping_when(lambda: worker_job.retired or worker_job.holds(key, "cancelled")):
            check_stop()
            try:
                work(worker_job.runner, reply)
            except _EXPECTED as error:
                reply.error = error
            check_stop()  # nobody would read the reply, so the next one carries these costs
            if runner := worker_job.opened_runner:
                reply.stats, runner.loader.stats = runner.stats, Stats()
                reply.description = runner.backend.describe()
    except Abandoned:
        reply.error = WorkLost()
    finally:
        worker_shelf.reset(token)
        if worker_job.retired:
            worker_job.retire()
    if reply.error:
        reply.error.__traceback__ = reply.error.__cause__ = reply.error.__context__ = None  # they hold blocks
    return reply


def name_backend(pickled_options: bytes) -> Reply:
    options: Options = loads(pickled_options)
    try:
        return Reply(
            options.backend_factory().name if options.backend_factory else resolve_backend(options.backend)
        )
    except InputError as error:
        return Reply(error=error)


def introduce(lease: Lease) -> Reply:
    def work(runner: Runner, reply: Reply) -> None:
        reply.result = runner.capacity

    peers.serve(get_worker())
    return _serve(worker_job_for(lease), work)


def rest(lease: Lease) -> Reply:
    def work(runner: Runner, reply: Reply) -> None:
        worker_job.begin_pass(-1)
        runner.rest()

    worker_job = worker_job_for(lease)
    return _serve(worker_job, work)


class _Claims:
    """Supplies a fold with the blocks that the ledger grants."""

    def __init__(self, worker_job: WorkerJob, order: Order) -> None:
        self._worker_job, self._order = worker_job, order
        self.chunks: scheduler.ChunkKeys = {}
        self.holders: list[str] | None = None
        self._lot: deque[int] = deque()
        self._told: list[int] | None = None  # the list of added blocks that the ledger knows, in part
        self._n_told = 0
        self._due = 0.0

    def _claim(self, fold: Fold | None) -> Claim:
        order, runner, blocks = self._order, self._worker_job.runner, self._worker_job.subtotal.blocks
        is_first = blocks is not self._told
        new, job = blocks[0 if is_first else self._n_told :], self._worker_job.job
        added = {at: runner.loader.is_resident(at) or not (job is None or job.needs_rows(at)) for at in new}
        self._told, self._n_told = blocks, len(blocks)
        told = self._worker_job.key, order.pass_number, order.round_number, added, is_first
        if fold is None:
            return Claim(*told, [], 0, {})
        patience = max(order.read_patience, 3 * runner.longest_read)
        overdue = {
            block: seconds / patience for block, seconds in fold.reading().items() if seconds > patience
        }
        return Claim(*told, list(fold.running), fold.room, overdue, fold.failure[0] if fold.failure else None)

    def _tell(self, function: Callable, claim: Claim) -> Any:
        """It is not given up half way, so that the ledger hears a worker's claims in their order."""
        worker = self._worker_job.worker
        call = peers.ask(worker.scheduler.daskkm, function, self._worker_job.job_id, claim)
        return peers.on_loop(worker, call, stoppable=False).open()

    def __call__(self, fold: Fold) -> list[int] | None:
        has_news = len(fold.subtotal.blocks) > self._n_told and fold.room > 0
        if (not self._lot and (has_news or not fold.running)) or perf_counter() > self._due:
            grant, chunks = self._tell(scheduler.claim, self._claim(fold))
            self._due = perf_counter() + 2 * claim_seconds(self._order.n_workers)
            self._lot, self.holders = deque(grant.blocks), grant.holders
            self.chunks.update(chunks)
            self._worker_job.runner.forget(grant.moved)
            for block in grant.withdrawn:
                fold.give_up(block)
        if self.holders is not None:
            return None
        return [self._lot.popleft() for _ in range(min(fold.room, len(self._lot)))]

    def forget_lot(self) -> None:
        self._lot.clear()
        self._due = 0.0

    def abort(self) -> None:
        with suppress(WorkLost):
            self._tell(scheduler.abort, self._claim(None))


def _columns(worker_job: WorkerJob, chunks: scheduler.ChunkKeys) -> list[RowData]:
    columns = []
    for number, stored in enumerate(worker_job.setup.stored):
        if isinstance(stored, SpilledColumn):
            stored.fetch = partial(fetch_spilled, worker_job.job_id, worker_job.address)
        columns.append(stored or ChunksOnCluster(worker_job, number, chunks))
    return columns


def _finish(worker_job: WorkerJob, job: Pass, context: Callable, order: Order, holders: list[str]) -> dict:
    """The results of the parts whose root this worker is."""
    runner, first, results = worker_job.runner, holders.index(worker_job.key), {}
    count = count_parts(*job.divisible(runner.layout.dtype), len(holders)) if len(holders) > 1 else 1
    worker_job.least_bytes = LARGE_BYTES if count == 1 else 0
    for number in range(first, count, len(holders)):
        n_blocks, total = len(worker_job.subtotal.blocks), worker_job.subtotal.value
        if len(holders) > 1:
            began, tree = perf_counter(), holders[first:] + holders[:first]
            merging = merged(worker_job.job_id, order.pass_number, (number, count), tree, order.fan_in)
            n_blocks, traffic, total = peers.on_loop(worker_job.worker, merging)
            runner.stats.add(traffic)
            runner.stats.reduce_seconds += perf_counter() - began
        if n_blocks != order.n_blocks:
            raise WorkLost
        results[number] = runner.finish(job, context(), total)
    return results


def take_part(lease: Lease, parcel: Parcel, order: Order) -> Reply:
    """Add blocks until the round is over. If that ends the pass, merge and finish this worker's parts."""
    worker_job = worker_job_for(lease)

    def work(runner: Runner, reply: Reply) -> None:
        claims = _Claims(worker_job, order)

        def add_blocks() -> None:
            fold = Fold(runner, job, context, _columns(worker_job, claims.chunks), worker_job.subtotal)
            claims.forget_lot()
            fold.run(claims)
            reply.error_block, reply.error = fold.failure or (-1, None)

        try:
            worker_job.begin_pass(order.pass_number)
            worker_job.gone, worker_job.seniors = order.gone, order.seniors
            worker_job.retain(order.in_use)
            runner.plan_for(order.rows)
            runner.first_passing_row = order.first_passing_row
            job = worker_job.job = parcel.open()
            context = cache(lambda: job.begin(runner.backend, runner.layout.dtype))
            runner.retrying(add_blocks)
        except BaseException:
            claims.abort()
            raise
        if claims.holders and worker_job.key in claims.holders:
            reply.result = Parcel.of(_finish(worker_job, job, context, order, claims.holders))

    return _serve(worker_job, work)
