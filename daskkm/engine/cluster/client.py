"""The engine on a Dask cluster. The client shares blocks out and holds nothing per row."""

from __future__ import annotations

import os
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from cloudpickle import dumps
from distributed import Client, Future

from daskkm.engine.arrays.chunks import batches, leading
from daskkm.engine.base import BaseEngine, Options
from daskkm.engine.blocks import BlockedColumns, Column, is_stored
from daskkm.engine.cluster import tasks
from daskkm.engine.cluster.broadcast import Broadcast, KeptArray
from daskkm.engine.cluster.feeds import ChunkFeeds
from daskkm.engine.cluster.relay import bring_rows
from daskkm.engine.cluster.rounds import Round
from daskkm.engine.cluster.tasks import Order, Reply
from daskkm.engine.cluster.workers import MAX_ATTEMPTS, Member, WorkerSet, too_many_attempts
from daskkm.engine.memory import plan_worker
from daskkm.engine.plan import Plan
from daskkm.engine.rows import Collect, store
from daskkm.engine.spill import SpilledColumn
from daskkm.engine.stats import Stats
from daskkm.engine.tree import LARGE_PARTIAL_BYTES, Span, Tree
from daskkm.errors import InputError, KernelFallbackWarning
from daskkm.protocols import Array, Outcome, Pass, RowMap

_COLLECTED_BYTES = 2**26  # of per-row results, on their way to the client at one time
_MAX_FAN_IN = 16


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
        if failed := tasks.first_failure(list(replies.values())):
            raise failed.error  # type: ignore[misc]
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
        self, values: Column, weights: Column, options: Options, client: Client, unfit: Collection[str] = ()
    ) -> None:
        self.stats = Stats()
        self._workers = worker_set = WorkerSet(client, unfit)
        try:
            worker_set.check_scheduler()
            worker_set.await_workers()
            worker_set.newcomers()  # before any task, also those that find a Dask array's chunk lengths
            self._open(values, weights, options)
        except BaseException:
            worker_set.close()
            raise
        worker_set.is_under_way = True

    def _open(self, values: Column, weights: Column, options: Options) -> None:
        worker_set, client = self._workers, self._workers.client
        backend_name = _agree_on_backend(worker_set, options)
        with client.as_current():
            data = BlockedColumns(values, weights, backend_name, False, options.footprints)
        super().__init__(data, options, backend_name)
        self._needs = options.needs(data, local=False)
        stored = tuple(column if is_stored(column) else None for column in data.columns)
        self._setup = dumps(
            tasks.Setup(replace(options, backend=backend_name), self._needs, stored, os.getpid())
        )
        self._feeds = ChunkFeeds(data, worker_set, self.stats)
        self._members: list[Member] = []
        self._pass_number = self._rows_reported = 0
        self._warned = False
        self._partial_bytes = max([1, *(each.partial for each in options.footprints)])
        self._kept: KeptArray | None = None
        try:
            self._update_workers()
        except BaseException:
            self.close()
            raise

    @property
    def plan(self) -> Plan:
        return Plan.of(self.backend_name, self._needs, self._plans)

    def describe(self) -> dict[str, Any]:
        workers = [
            {"name": plan.name, "threads": plan.threads, "memory_limit": plan.limit, **member.description}
            for member, plan in zip(self._members, self._plans, strict=True)
        ]
        return self._describe(workers, distributed=True)

    def _update_workers(self) -> None:
        """Take new workers on, and share the blocks out again if the workers have changed."""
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
            self._share_out()
            self._warn_of_fallback()

    def _enrol(self) -> None:
        worker_set = self._workers
        errors = worker_set.enrol(self._setup)
        for address, member in worker_set.members.items():
            try:
                plan_worker(self._needs, member.capacity, -(-self.shape[0] // len(worker_set.members)))
            except InputError as error:
                errors[address] = error
        for address, reason in errors.items():
            worker_set.turn_away(address, reason)

    def _speeds(self) -> list[int]:
        return [1 if member.capacity.on_device else member.capacity.threads for member in self._members]

    def _divide(self, blocks: Sequence[int] | np.ndarray) -> np.ndarray:
        """For each block a member's number: contiguous ranges, in proportion to the members' threads."""
        if not len(blocks):
            return np.empty(0, np.intp)
        cuts = self._cut_by.cuts(blocks, np.diff(self.block_edges)[blocks], self._speeds())
        return np.repeat(np.arange(len(self._members)), np.diff(cuts))

    def _tree_to_cut_by(self) -> Tree:
        """Even shares ship more subtrees. If those are too large to meet on a worker, shares are uneven."""
        if self._partial_bytes <= LARGE_PARTIAL_BYTES or self._data.placed:
            return self.layout.tree
        rooms = []
        for member in self._members:
            host = plan_worker(self._needs, member.capacity, -(-self.shape[0] // len(self._members))).host
            rooms.append(member.capacity.ceiling - host.total + host.partials)
        room = min(rooms) // (2 * self._partial_bytes)  # each as it came, and a copy
        return self.layout.tree.coarsened(np.diff(self.block_edges), self._speeds(), self._fan_in, room)

    def _share_out(self) -> None:
        data, everything = self._data, range(self._data.layout.tree.n_blocks)
        room = min(member.capacity.budget for member in self._members) // 4  # for partials on their way
        merged = max([4 * self._partial_bytes, *(each.on_host // 4 for each in self._options.footprints)])
        self._fan_in = int(np.clip(room // merged, 2, _MAX_FAN_IN))
        self._cut_by = self._tree_to_cut_by()
        self._owners = self._divide(everything)
        cuts = np.searchsorted(self._owners, np.arange(len(self._members) + 1)).tolist()
        rows = np.diff(self.block_edges[cuts]).tolist()
        if is_stored(data.columns[0]):
            self._owned = list(map(range, cuts, cuts[1:]))
        else:
            self._owned = [everything] * len(rows)
            if data.placed:
                rows = [-(-self.shape[0] * speed // sum(self._speeds())) for speed in self._speeds()]
        self._plans = tuple(
            plan_worker(self._needs, member.capacity, n_rows)
            for member, n_rows in zip(self._members, rows, strict=True)
        )
        if isinstance(values := data.columns[0], SpilledColumn):
            for member, bounds in zip(self._members, pairwise(self.block_edges[cuts].tolist()), strict=True):
                bring_rows(self._workers, values, *bounds, member.address)
        elif not is_stored(values):
            self._plan_batches(room)

    def _plan_batches(self, room_for_partials: int) -> None:
        """Decide which chunks stay on the cluster, and how many of the others are there at one time."""
        data = self._data
        sizes = data.chunk_bytes([each for each in data.columns if each is not None and not is_stored(each)])
        room = sum(plan.chunks(self._needs).resident for plan in self._plans)
        self._resident = set(sizes if self._needs.held else leading(sizes, sizes, room))
        # One batch is in use and the next is on its way, with whatever that is made from.
        self._batch_bytes = max(1, sum(plan.chunks(self._needs).read_ahead for plan in self._plans) // 3)
        least = 0.0
        if data.placed:  # each chunk may lie apart from its neighbours, and so ship a partial of its own
            least = self._batch_bytes / max(room_for_partials // self._partial_bytes, 2 * sum(self._speeds()))
        self._costs = {chunk: max(least, 0 if chunk in self._resident else n) for chunk, n in sizes.items()}
        if data.placed:
            self._feeds.drop()  # so that Dask spreads the chunks over the workers there are now
            self._workers.refresh()  # a round trip, after which the releases are on their way
        elif sizes:
            self._feeds.drop([chunk for chunk in sizes if chunk not in self._resident])
            self._owners = np.concatenate(
                [self._divide(span.blocks) for span, _ in self._batches(self._everything)]
            )

    def _batches(self, span: Span) -> list[tuple[Span, list[int]]]:
        if is_stored(self._data.columns[0]):
            return [(span, [])]
        return list(batches(span, self._data.chunk_of_block, self._costs, self._batch_bytes))

    def _dispatch(
        self, upcoming: list[int], spans: list[Span], again: bool
    ) -> Iterator[tuple[Member, Order, list[list[Future]]]]:
        self._update_workers()
        if not spans:
            return
        data, feeds = self._data, self._feeds
        blocks = np.concatenate([np.asarray(span.blocks, np.int64) for span in spans])
        chunk_of_block = data.chunk_of_block[blocks]
        if feeds.is_needed:
            feeds.request(np.unique(chunk_of_block).tolist())
            feeds.request(upcoming)
        if data.placed:
            places = feeds.locate(np.unique(chunk_of_block).tolist())
            numbers = {member.address: number for number, member in enumerate(self._members)}
            owners = np.array([numbers[places[chunk]] for chunk in chunk_of_block.tolist()])
        else:
            # What a lost worker leaves undone is divided among all, not left to its neighbours.
            owners = self._divide(blocks) if again else self._owners[blocks]
        shares: dict[int, list[Span]] = defaultdict(list)
        offsets = np.cumsum([len(span.blocks) for span in spans])[:-1]
        for span, owners_in_span in zip(spans, np.split(owners, offsets), strict=True):
            for number, run in span.runs(owners_in_span):
                shares[number].append(run)
        for number, runs in shares.items():
            member = self._members[number]
            chunks = np.unique(chunk_of_block[owners == number]).tolist() if feeds.is_needed else []
            order = Order(self._pass_number, runs, chunks, self._owned[number], self._plans[number].rows)
            yield member, order, feeds.obtain(chunks, member.address)

    def _run(self, job: Pass[Any, Outcome], span: Span) -> Outcome:
        self._update_workers()
        planned = self._batches(span)
        if self._data.placed and len(self._resident) < len(self._costs):
            self._data.columns[0].settle_reductions(self._feeds.evaluate)
        broadcast = Broadcast(self._workers, job, self._kept, self.stats)
        carried = None
        rows_done = self._rows_reported = 0
        try:
            for number, (part, chunks) in enumerate(planned):
                self._pass_number += 1
                final = number == len(planned) - 1
                dispatch = partial(self._dispatch, [] if final else planned[number + 1][1])
                round_ = Round(
                    self._workers, broadcast, dispatch, self._fan_in, partial(self._report, rows_done)
                )
                reply = self._accept(round_.run(part, carried, final))
                carried = Reply("client", reply.nodes)
                self._feeds.drop([chunk for chunk in chunks if chunk not in self._resident])
                rows_done += int(np.diff(self.block_edges)[np.asarray(part.blocks)].sum())
                self._report(rows_done, 0)
        finally:
            broadcast.release()
        if reply.kept_as and (member := self._workers.members.get(reply.origin)):
            self._drop_kept()
            arguments = member.lease.key, reply.kept_as
            future = self._workers.submit(tasks.kept_array, *arguments, on=member.address, strictly=False)
            self._kept = KeptArray(job.kept(reply.result), future, member.address)  # type: ignore[attr-defined]
        return reply.result

    def _drop_kept(self) -> None:
        if self._kept:
            self._kept.future.release()
            self._kept = None

    def _report(self, earlier_rows: int, rows: int) -> None:
        if self.on_progress and earlier_rows + rows > self._rows_reported:
            self._rows_reported = earlier_rows + rows
            self.on_progress(self._rows_reported)

    def _accept(self, reply: Reply) -> Reply:
        self.stats.add(reply.stats)
        for member in self._members:
            member.description = reply.fallbacks.get(member.address, member.description)
        self._warn_of_fallback()
        if reply.error:
            raise reply.error
        return reply

    def _warn_of_fallback(self) -> None:
        if not self._warned and (cause := self.describe()["fallback"]):
            self._warned = True
            message = f"a worker's GPU runs the slower portable kernels, not the fused ones: {cause}"
            warnings.warn(message, KernelFallbackWarning, stacklevel=2)

    def _fill(self, row_map: RowMap, outputs: tuple[Array, ...]) -> None:
        n_blocks = self._data.layout.tree.n_blocks
        n_rounds = min(n_blocks, 1 + sum(output.nbytes for output in outputs) // _COLLECTED_BYTES)
        for first in range(n_rounds):
            for start, results in self.reduce(Collect(row_map), np.arange(first, n_blocks, n_rounds)):
                store(outputs, start, results)

    def _make_way(self, values: Column, weights: Column, options: Options) -> DistributedEngine:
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
        self._drop_kept()
        self._feeds.drop()
        self._workers.close()
