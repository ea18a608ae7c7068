"""What a job has in one process, the caller's own or a worker's, from pass to pass."""

from __future__ import annotations

import os
import threading
import traceback
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from time import perf_counter
from typing import TypeVar

from daskkm.engine.cache import BlockMemo, Cache, claimed_bytes
from daskkm.engine.memory import Capacity, Needs, PassBytes, host_allowance, plan_worker
from daskkm.engine.reader import Loaded, Loader
from daskkm.engine.spill import release_spill
from daskkm.engine.stats import Stats
from daskkm.errors import DeviceMemoryError
from daskkm.protocols import Backend, Block, Outcome, Pass
from daskkm.protocols.passes import Footprint
from daskkm.protocols.stopping import check_stop

Item = TypeVar("Item")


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
        layout, block_rows = needs.layout, max(1, needs.layout.block_rows)
        self.capacity = Capacity(
            name,
            *host_allowance(limit, claimed_bytes("host")),
            threads=threads,
            cores=usable_cores(),
            on_device=backend.on_device,
            device_free=backend.free_device_bytes() + claimed_bytes("device"),
            shares_host_memory=bool(backend.describe().get("shares_host_memory")),
            passes=tuple(
                PassBytes(each, *each.sizes(backend, block_rows), *each.held(backend, block_rows))
                for each in footprints or [Footprint()]
            ),
        )
        self._edges = layout.edges.tolist()
        self.loader = Loader(layout, backend)
        self._memos = Cache("device" if backend.on_device else "host")
        self._device_room: int | None = None  # what is left for caches after the device ran out
        self._pool: ThreadPoolExecutor | None = None
        self._planned_rows: int | None = None
        self._lock = threading.Lock()
        self.first_passing_row = layout.n_rows  # the chunks from here on are made again for each pass
        self.hanging: list[Future] = []  # reads that were given up
        self.longest_read = 0.0  # in seconds

    @property
    def stats(self) -> Stats:
        return self.loader.stats

    @property
    def pool_threads(self) -> int:
        return max(1, self.plan.readers + (0 if self.backend.on_device else self.plan.threads))

    @property
    def pool(self) -> ThreadPoolExecutor:
        if self._pool is None:
            self._pool = ThreadPoolExecutor(self.pool_threads, thread_name_prefix="daskkm")
        return self._pool

    def forget(self, blocks: Collection[int]) -> None:
        """They have gone to another worker."""
        blocks = set(blocks)
        for cache in (self.loader.host, self.loader.device, self._memos) if blocks else ():
            cache.forget(lambda key: key[0] in blocks)

    def plan_for(self, rows: int) -> None:
        """Divide the memory for a share of about so many rows."""
        if rows == self._planned_rows:
            return
        self.plan = plan = plan_worker(self._needs, self.capacity, rows)
        self.backend.threads, self._planned_rows = plan.threads, rows
        self._stop_threads()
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
        """Leave all memory to other jobs until ``plan_for`` is called again."""
        self._planned_rows = None
        self._stop_threads()
        self.loader.close()
        self._memos.close()

    def retrying(self, work: Callable[[], Item]) -> Item:
        """Try again with smaller caches whenever the device runs out of memory."""
        while True:
            try:
                return work()
            except DeviceMemoryError as error:
                traceback.clear_frames(error.__traceback__)  # they hold blocks
                blocks, memos = self.loader.device, self._memos
                if not self.backend.on_device or blocks.capacity == memos.capacity == 0:
                    raise
                if blocks.capacity:
                    self._device_room = blocks.n_bytes * 2 // 3
                    blocks.resize(self._device_room)
                    memos.resize(min(memos.capacity, max(memos.n_bytes, self._device_room // 4)))
                else:
                    memos.resize(memos.n_bytes // 2)

    def apply(self, job: Pass, backend: Backend, context: object, index: int, loaded: Loaded) -> object:
        began, (start, stop) = perf_counter(), self._edges[index : index + 2]
        try:
            check_stop()
            is_passing = loaded.values is not None and start >= self.first_passing_row
            stays = not is_passing and (not loaded.was_read or self.loader.is_resident(index))
            memo = BlockMemo(self._memos, index)
            block = Block(index, start, loaded.values, loaded.weights, memo, stays, loaded.host_values)
            value = job.apply(backend, context, block)
        finally:
            self.loader.release(loaded)
        with self._lock:
            self.stats.compute_seconds += perf_counter() - began
            if job.reads_all_rows or loaded.was_read or is_passing:
                self.stats.count("rows", self.capacity.name, stop - start)
        return value

    def finish(self, job: Pass[Outcome], context: object, total: object) -> Outcome:
        began = perf_counter()
        result = self.retrying(lambda: job.finish(self.backend, context, total))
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
            self._pool.shutdown(wait=all(future.done() for future in self.hanging), cancel_futures=True)
            self._pool = None
