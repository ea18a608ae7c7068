"""Runs passes over blocks in one process: the caller's own, or a worker's."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from contextvars import copy_context
from functools import partial
from itertools import islice
from time import perf_counter
from typing import Any, TypeVar

from daskkm.engine.blocks import VALUES, Column, lies_on_device
from daskkm.engine.cache import BlockMemo, Cache, claimed_bytes
from daskkm.engine.memory import Capacity, Needs, PassBytes, host_allowance, plan_worker, results_in_flight
from daskkm.engine.reader import Loaded, Loader
from daskkm.engine.spill import release_spill
from daskkm.engine.stats import Stats
from daskkm.engine.tree import Node, Span, push
from daskkm.errors import DeviceMemoryError
from daskkm.protocols import Backend, Block, Outcome, Pass
from daskkm.protocols.passes import Footprint
from daskkm.protocols.stopping import check_stop, stopping_when

Item = TypeVar("Item")

_STOP_POLL_SECONDS = 0.25


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Runner:
    """One job's back end, caches and threads. It serves one call at a time."""

    def __init__(
        self,
        needs: Needs,
        footprints: Sequence[Footprint],
        backend: Backend,
        name: str,
        limit: int | None,
        threads: int,
    ) -> None:
        self.backend, self.layout, self._needs = backend, needs.layout, needs
        layout = needs.layout
        self.capacity = Capacity(
            name,
            *host_allowance(limit, claimed_bytes("host")),
            threads=threads,
            cores=usable_cores(),
            on_device=backend.on_device,
            device_free=backend.free_device_bytes() + claimed_bytes("device"),
            shares_host_memory=bool(backend.describe().get("shares_host_memory")),
            passes=tuple(
                PassBytes(each, *each.sizes(backend, max(1, layout.block_rows)))
                for each in footprints or [Footprint()]
            ),
        )
        self._edges = layout.edges.tolist()
        self.loader = Loader(layout, backend)
        self._memos = Cache("device" if backend.on_device else "host")
        self._device_room: int | None = None  # what is left for caches after the device ran out
        self._pool: ThreadPoolExecutor | None = None
        self._share: tuple[range, int] | None = None
        self._lock = threading.Lock()
        self.current_block = 0  # after an error, the block that raised it

    @property
    def stats(self) -> Stats:
        return self.loader.stats

    def own(self, blocks: range, rows: int) -> None:
        """Plan for these blocks, which may have so many rows here, and give up all others."""
        if self._share == (blocks, rows):
            return
        self.plan = plan = plan_worker(self._needs, self.capacity, rows)
        self.backend.threads = plan.threads
        self._share, self.loader.owned = (blocks, rows), blocks
        self._stop_threads()
        for cache in (self.loader.host, self.loader.device, self._memos):
            cache.retain(blocks)
        for cache, budget, room in (
            (self.loader.host, plan.host, self.capacity.budget),
            (self.loader.device, plan.device, self.capacity.device_budget),
        ):
            if budget:
                cache.resize(budget.resident)
                cache.set_aside, cache.room = budget.working, max(room, budget.total)
                self._memos.room = cache.room
                cache.make_way()
        self._memos.resize((plan.device or plan.host).row_state)
        if self._device_room is not None:
            self.loader.device.resize(min(self.loader.device.capacity, self._device_room))

    def rest(self) -> None:
        """Leave all memory to other jobs until ``own`` is called again."""
        self._share = None
        self._stop_threads()
        self.loader.close()
        self._memos.close()

    def retrying(self, work: Callable[[], Item]) -> Item:
        """Begin again with smaller caches whenever the device runs out of memory."""
        while True:
            try:
                return work()
            except DeviceMemoryError:
                blocks, memos = self.loader.device, self._memos
                if not self.backend.on_device or blocks.capacity == memos.capacity == 0:
                    raise
                if blocks.capacity:
                    self._device_room = blocks.n_bytes * 2 // 3
                    blocks.resize(self._device_room)
                    memos.resize(min(memos.capacity, max(memos.n_bytes, self._device_room // 4)))
                else:
                    memos.resize(memos.n_bytes // 2)

    def fold(
        self,
        job: Pass,
        context: object,
        spans: Sequence[Span],
        columns: Sequence[Column],
        forest: list[Node],
        on_block: Callable[[int], None] | None = None,
    ) -> None:
        """Add the spans' blocks to the forest. ``on_block`` gets each one's row count, and may raise."""
        indices = spans[0].blocks if len(spans) == 1 else [index for span in spans for index in span.blocks]
        merge = partial(job.merge, self.backend)
        edges, stats = self._edges, self.stats
        try:
            with closing(self._values(job, context, indices, columns)) as values:
                for index, following, left_gap, right_gap in self.layout.tree.places(spans):
                    self.current_block = index
                    node = Node(index, following, left_gap, right_gap, next(values))
                    began = perf_counter()
                    push(forest, node, merge)
                    stats.reduce_seconds += perf_counter() - began
                    if on_block:
                        on_block(edges[index + 1] - edges[index])
        except BaseException:
            self.loader.host.retain(self.loader.owned)
            self.loader.device.retain(self.loader.owned)
            raise

    def finish(self, job: Pass[Any, Outcome], context: object, forest: list[Node]) -> Outcome:
        (root,) = forest
        began = perf_counter()
        result = job.finish(self.backend, context, root.value)
        self.stats.reduce_seconds += perf_counter() - began
        return result

    def close(self) -> None:
        try:
            self.rest()  # first, so that the back end can give the freed blocks back to the device
        finally:
            release_spill(self.backend)
            self.backend.close()

    def _stop_threads(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
            self._pool = None

    def _apply(self, job: Pass, context: object, index: int, loaded: Loaded) -> object:
        began = perf_counter()
        try:
            check_stop()
            memo = BlockMemo(self._memos, index)
            block = Block(index, self._edges[index], loaded.values, loaded.weights, memo)
            return job.apply(self.backend, context, block)
        finally:
            self.loader.release(loaded)
            with self._lock:
                self.stats.compute_seconds += perf_counter() - began

    def _values(
        self, job: Pass, context: object, indices: Sequence[int], columns: Sequence[Column]
    ) -> Generator[object, None, None]:
        """Each block's value, in order, so that the lowest block's error is the one that is raised."""
        plan, loader, values = self.plan, self.loader, columns[VALUES]
        if self.backend.on_device:
            at_hand = self._needs.on_device or all(map(loader.is_ready, indices)) or lies_on_device(values)
        else:
            at_hand = plan.threads == 1 and (values.in_memory or all(map(loader.is_ready, indices)))
        if at_hand or len(indices) == 1:
            for index in indices:
                yield self._apply(job, context, index, loader.load(index, columns))
        elif self.backend.on_device:
            load = partial(loader.load, columns=columns)
            with closing(self._ahead(load, indices, max(1, plan.readers), loader.release)) as loads:
                for index in indices:
                    yield self._apply(job, context, index, next(loads))
        else:
            # Every thread reads its own block, but only so many compute, and the others read meanwhile.
            computing = threading.Semaphore(plan.threads)

            def load_and_apply(index: int) -> object:
                loaded = loader.load(index, columns)
                with computing:
                    return self._apply(job, context, index, loaded)

            yield from self._ahead(load_and_apply, indices, results_in_flight(plan.threads, plan.readers))

    def _ahead(
        self,
        function: Callable[[int], Item],
        indices: Sequence[int],
        window: int,
        discard: Callable[[Item], None] | None = None,
    ) -> Generator[Item, None, None]:
        """An ordered map on the threads. Nothing of it runs on once it is closed."""
        if self._pool is None:
            n_threads = self.plan.readers + (0 if self.backend.on_device else self.plan.threads)
            self._pool = ThreadPoolExecutor(max(1, n_threads), thread_name_prefix="daskkm")
        pool = self._pool
        remaining = iter(indices)
        pending: deque[Future[Item]] = deque()
        stop = self.loader.stop = threading.Event()

        def stoppable(index: int) -> Item:
            with stopping_when(stop.is_set):
                return function(index)

        def submit(count: int) -> None:
            pending.extend(
                pool.submit(copy_context().run, stoppable, each) for each in islice(remaining, count)
            )

        try:
            submit(window)
            while pending:
                while not (pending[0].done() or wait([pending[0]], _STOP_POLL_SECONDS).done):
                    check_stop()
                pending[0].result()
                submit(1)
                yield pending.popleft().result()
        finally:
            stop.set()
            _drain(pending, discard)
            self.loader.stop = None


def _drain(pending: deque[Future[Item]], discard: Callable[[Item], None] | None) -> None:
    """Empties the queue: a failed future's traceback leads back to it, and the cycle would hold blocks."""
    started = [future for future in pending if not future.cancel()]
    pending.clear()
    for future in wait(started).done:
        if discard and not future.exception():
            discard(future.result())
