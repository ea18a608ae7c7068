"""Adds blocks to a process's total, in whatever order its threads finish them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from time import perf_counter
from typing import TYPE_CHECKING, Any, cast

from daskkm.engine.blocks import VALUES, RowData
from daskkm.engine.reader import Loaded
from daskkm.engine.relay import Call, Relay
from daskkm.errors import InputError
from daskkm.protocols import Backend, DeviceBackend, Pass
from daskkm.protocols.stopping import check_stop, stopping_when

if TYPE_CHECKING:
    from daskkm.engine.runner import Runner

BAD_BLOCK = (InputError, OSError)  # of several such errors, the lowest block's is the one to raise
_POLL_SECONDS = 0.2
_LAST_READ_SECONDS = 10  # that a fold waits at its end for a read that it no longer needs


@dataclass(eq=False)
class Subtotal:
    """What one process has added up of one pass."""

    value: Any = None
    blocks: list[int] = field(default_factory=list)


@dataclass(eq=False)
class _Visit:
    index: int
    began: float = field(default_factory=perf_counter)
    stop: threading.Event = field(default_factory=threading.Event)
    future: Future | None = None  # None if the folding thread does it all
    is_read: bool = False
    loaded: Loaded | None = None  # until it is computed
    value: Any = None
    error: BaseException | None = None


class Fold:
    """Every thread of the pool reads its own block, but only so many compute, and the others read meanwhile.

    The folding thread launches a device's kernels. It also computes, unless the pass works on the host: the
    pool then does, and relays its launches. A single CPU thread with no reader folds too, if the block is at
    hand. Otherwise the pool computes, also while the folding thread waits for a claim's answer.
    """

    def __init__(
        self,
        runner: Runner,
        job: Pass,
        context: Callable[[], object],
        columns: Sequence[RowData],
        subtotal: Subtotal,
    ) -> None:
        self._runner, self._job, self._context, self._columns = runner, job, context, columns
        self.subtotal = subtotal
        self.running: dict[int, _Visit] = {}
        self.failure: tuple[int, BaseException] | None = None
        self._ready: SimpleQueue[_Visit | Call] = SimpleQueue()
        self._relays = bool(job.works_on_host and runner.plan.helpers)
        self._computing = threading.Semaphore(runner.plan.helpers if self._relays else runner.plan.threads)

    @property
    def room(self) -> int:
        """For further blocks. A read that was given up keeps its thread and its buffer until it ends."""
        runner = self._runner
        runner.hanging = [future for future in runner.hanging if not future.done()]
        if len(runner.hanging) >= runner.pool_threads:
            return 0
        return runner.plan.in_flight - len(self.running) - len(runner.hanging)

    def reading(self) -> dict[int, float]:
        """For how many seconds each block that is not here yet has been awaited."""
        now = perf_counter()
        return {at: now - each.began for at, each in self.running.items() if each.future and not each.is_read}

    def give_up(self, index: int) -> None:
        """The block will not be added here."""
        visit = self.running.pop(index)
        visit.stop.set()
        if visit.future:
            self._runner.hanging.append(visit.future)
            visit.future.add_done_callback(lambda _: self._discard(visit))

    def run(self, supply: Callable[[Fold], Sequence[int] | None]) -> None:
        """``supply`` gives up to ``room`` further blocks, or None to end the fold."""
        try:
            while (blocks := supply(self)) is not None:
                for index in blocks:
                    self._start(index)
                if self.running:
                    with suppress(Empty):
                        self._take(self._ready.get(timeout=_POLL_SECONDS))
                check_stop()
        finally:
            self._end()

    def _start(self, index: int) -> None:
        runner, on_device = self._runner, self._runner.backend.on_device
        context = self._context()
        self.running[index] = visit = _Visit(index)
        values = self._columns[VALUES]
        at_hand = runner.loader.is_ready(index) or (
            values.in_memory and (not on_device or getattr(values, "on_device", False))
        )
        is_alone = runner.plan.threads == 1 and (on_device or not runner.plan.readers)
        if (at_hand and is_alone and not self._relays) or runner.layout.n_blocks == 1:
            self._ready.put(visit)
        else:
            visit.future = runner.pool.submit(copy_context().run, self._in_pool, visit, context)

    def _read(self, visit: _Visit) -> None:
        runner = self._runner
        visit.value = self._job.recall(visit.index)
        if visit.value is None and self._job.needs_rows(visit.index):
            visit.loaded = runner.loader.load(visit.index, self._columns, visit.stop, self._relays)
        elif visit.value is None:
            visit.loaded = Loaded(None, None)
        visit.is_read = True
        runner.longest_read = max(runner.longest_read, perf_counter() - visit.began)

    def _compute(self, visit: _Visit, backend: Backend, context: object) -> None:
        if visit.loaded is not None:
            with self._computing:
                loaded, visit.loaded = visit.loaded, None
                visit.value = self._runner.apply(self._job, backend, context, visit.index, loaded)

    def _in_pool(self, visit: _Visit, context: object) -> None:
        try:
            with stopping_when(visit.stop.is_set):
                self._read(visit)
                backend = self._runner.backend
                if self._relays:
                    relay = Relay(cast(DeviceBackend, backend), self._ready.put)
                    self._compute(visit, cast(Backend, relay), context)
                elif not backend.on_device:
                    self._compute(visit, backend, context)
        except BaseException as error:
            visit.error = error
        self._ready.put(visit)

    def _take(self, item: _Visit | Call) -> None:
        return item.make() if isinstance(item, Call) else self._add(item)

    def _add(self, visit: _Visit) -> None:
        if visit.stop.is_set():
            return
        runner, subtotal, index = self._runner, self.subtotal, visit.index
        del self.running[index]
        try:
            if visit.error:
                raise visit.error
            if visit.future is None:
                self._read(visit)
            self._compute(visit, runner.backend, self._context())
        except BAD_BLOCK as error:
            if self.failure is None or index < self.failure[0]:
                self.failure = index, error
            return
        finally:
            value = visit.value
            self._discard(visit)
        began, earlier, blocks = perf_counter(), subtotal.value, subtotal.blocks
        subtotal.value, subtotal.blocks = None, []  # all must be done again if adding fails half way
        subtotal.value, subtotal.blocks = self._job.add(runner.backend, earlier, index, value), blocks
        blocks.append(index)
        runner.stats.reduce_seconds += perf_counter() - began

    def _discard(self, visit: _Visit) -> None:
        """An error's traceback leads back to its visit, and that cycle would hold blocks."""
        if visit.loaded is not None:
            self._runner.loader.release(visit.loaded)
        visit.loaded = visit.value = visit.error = visit.future = None

    def _end(self) -> None:
        """Nothing computes once the fold is over."""
        for visit in self.running.values():
            visit.stop.set()
        for visit in list(self.running.values()):
            if visit.future and not visit.future.cancel():
                wait([visit.future], max(0, visit.began + _LAST_READ_SECONDS - perf_counter()))
                wait([visit.future], None if visit.is_read else 0)
            self.give_up(visit.index)
        while not self._ready.empty():  # calls that were given up hold their blocks
            self._ready.get()
        self._runner.loader.tidy()
