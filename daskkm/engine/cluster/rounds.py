"""One round of tasks: a fold on each worker, and a few merges above them. It outlives its workers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from cloudpickle import dumps
from distributed import Future

from daskkm.engine.cluster import tasks
from daskkm.engine.cluster.broadcast import Broadcast
from daskkm.engine.cluster.tasks import Order, Reply
from daskkm.engine.cluster.workers import MAX_ATTEMPTS, Member, WorkerSet, WorkLost, too_many_attempts
from daskkm.engine.tree import Span
from daskkm.protocols.stopping import Abandoned


class Dispatcher(Protocol):
    def __call__(self, spans: list[Span], again: bool) -> Iterator[tuple[Member, Order, list[list[Future]]]]:
        """Share blocks out among the workers that are there now, each with its chunks."""


@dataclass(frozen=True, eq=False)
class _Part:
    member: Member
    spans: list[Span]
    future: Future
    final: bool


class Round:
    def __init__(
        self,
        worker_set: WorkerSet,
        job: Broadcast,
        dispatch: Dispatcher,
        fan_in: int,
        on_rows: Callable[[int], None],
    ) -> None:
        self._workers, self._job, self._dispatch = worker_set, job, dispatch
        self._fan_in, self._on_rows = fan_in, on_rows
        self._parts: list[_Part] = []
        self._merges: list[Future] = []

    def run(self, span: Span, carried: Reply | None, final: bool) -> Reply:
        """The span's subtrees merged with those of earlier batches, or with ``final`` the result."""
        waiting, again = [span], False
        attempts: Counter[int] = Counter()
        try:
            while True:
                try:
                    self._submit_folds(waiting, again, alone=final and carried is None)
                    return self._collect(carried, final)
                except WorkLost:
                    self._workers.refresh()
                    self._job.use_backup()
                    waiting, again = self._salvage(span), True
                    attempts.update([block for each in waiting for block in each.blocks] or span.blocks[:1])
                    if max(attempts.values()) >= MAX_ATTEMPTS:
                        raise too_many_attempts() from None
        finally:
            self._release([])

    def _submit_folds(self, spans: list[Span], again: bool, alone: bool) -> None:
        shares = list(self._dispatch(spans, again))
        for member, order, chunks in shares:
            order.final = alone and len(shares) == 1 and not self._parts
            arguments = member.lease, *self._job.arguments(member), dumps(order), *chunks
            future = self._workers.submit(tasks.fold, *arguments, on=member.address)
            self._parts.append(_Part(member, order.spans, future, order.final))
        self._parts.sort(key=lambda part: part.spans[0].blocks[0])

    def _submit_merges(self, carried: Reply | None, final: bool) -> Future:
        level = [(part.member, part.future) for part in self._parts]
        if self._parts[0].final:
            return level[0][1]
        while True:
            groups = [level[start : start + self._fan_in] for start in range(0, len(level), self._fan_in)]
            is_root = len(groups) == 1
            level = []
            for group in groups:
                member = group[0][0]
                inputs: list[Future] = [future for _, future in group]
                if is_root and carried:
                    inputs += self._workers.scatter([carried], member.address)
                    self._merges.append(inputs[-1])
                arguments = member.lease, *self._job.arguments(member), final and is_root, *inputs
                self._merges.append(self._workers.submit(tasks.combine, *arguments, on=member.address))
                level.append((member, self._merges[-1]))
            if is_root:
                return level[0][1]

    def _collect(self, carried: Reply | None, final: bool) -> Reply:
        worker_set = self._workers
        if any(part.member not in worker_set.members.values() for part in self._parts):
            raise WorkLost
        root = self._submit_merges(carried, final)
        replies = worker_set.gather([root], self._addresses(self._parts), self._poll)
        if replies is None:
            # A block is bad. Only an earlier one can take its place, so later parts need not end.
            last = max(next(self._failed()).spans[-1].blocks)
            earlier = [part for part in self._parts if part.spans[0].blocks[0] <= last]
            replies = worker_set.gather([part.future for part in earlier], self._addresses(earlier))
        reply = tasks.first_failure(replies) or replies[0]
        if isinstance(reply.error, Abandoned):
            self._release([])
            raise WorkLost
        return reply

    @staticmethod
    def _addresses(parts: Sequence[_Part]) -> set[str]:
        return {part.member.address for part in parts}

    def _rows_done(self, part: _Part) -> int | None:
        return self._workers.progress(part.member.address, part.future)

    def _failed(self) -> Iterator[_Part]:
        return (part for part in self._parts if self._rows_done(part) == tasks.FAILED)

    def _poll(self) -> bool:
        self._on_rows(sum(max(0, self._rows_done(part) or 0) for part in self._parts))
        return any(self._failed())

    def _salvage(self, span: Span) -> list[Span]:
        """Keep the parts that are safe, and return the blocks of the others.

        One that has not begun is not safe: it may be waiting for data from the worker that was lost.
        """
        self._release(
            [
                part
                for part in self._parts
                if part.member in self._workers.members.values()
                and part.future.status in ("finished", "pending")
                and (part.future.status == "finished" or self._rows_done(part) is not None)
            ]
        )
        safe = {block for part in self._parts for each in part.spans for block in each.blocks}
        return [each for is_safe, each in span.runs([block in safe for block in span.blocks]) if not is_safe]

    def _release(self, kept: list[_Part]) -> None:
        for future in [*reversed(self._merges), *(part.future for part in self._parts if part not in kept)]:
            future.release()
        self._parts, self._merges = kept, []
