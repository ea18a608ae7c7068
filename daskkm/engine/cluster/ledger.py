"""Who adds which block of a pass, so that each counts exactly once. The scheduler keeps it for the workers.

A worker begins with the blocks that it added last time. One that has none left takes over half of the longest
queue: soon where those blocks have to be read anyway, and only after waiting where they are resident.
"""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from daskkm.engine.blocks import divide

GRACE_SECONDS = 1.0  # less of a wait is noise, and not worth moving a block for
_IDLE_SHARE = 0.1  # of a pass, likewise
_SECONDS_A_WORKER = 1.0  # an adaptive cluster gets a worker for so much of a pass's work


class Claim(NamedTuple):
    """What a worker tells the ledger. Any block that it was given and does not list goes back."""

    worker: str
    pass_number: int
    round_number: int
    added: dict[int, bool]  # since its last claim, each with whether it is resident now
    is_first: bool  # then ``added`` lists all that its total holds
    running: list[int]
    room: int
    overdue: dict[int, float]  # running blocks, each with its read's time in units of the worker's patience
    failed: int | None = None


class Grant(NamedTuple):
    blocks: list[int]
    withdrawn: list[int]  # running blocks that it must not add
    moved: list[int]  # blocks that it need not keep any more
    holders: list[str] | None  # once the round is over: the workers with a total, or none if blocks remain


@dataclass(eq=False)
class _Share:
    threads: int
    queue: deque[int] = field(default_factory=deque)
    held: set[int] = field(default_factory=set)  # given out, and not yet added
    added: set[int] = field(default_factory=set)
    moved: list[int] = field(default_factory=list)
    began: float | None = None  # this and the next five are of the round
    rows: int = 0
    busy_seconds: float = 0.0
    idle_since: float | None = None
    is_wanting: bool = False
    is_too_slow: bool = False  # for the blocks that are left
    waited: float = 0.0  # in earlier rounds, without a break


class Ledger:
    """A *round* is one task on each worker. A pass takes several if it has batches, or after a loss."""

    def __init__(self, sizes: np.ndarray) -> None:
        self._sizes: list[int] = sizes.tolist()
        self._shares: dict[str, _Share] = {}
        self._owners: dict[int, str] = {}
        self._resident: set[int] = set()
        self._pass_number = self._round_number = 0
        self._blocks: Sequence[int] = ()
        self._offered: set[int] = set()
        self._suspects: list[int] = []
        self._withdrawals: Counter[int] = Counter()
        self._limit = math.inf  # the lowest bad block; higher ones no longer matter
        self._began: float | None = None
        self._rows_offered = self._rows_added = 0
        self.holders: list[str] | None = []
        self.workers_wanted = 1

    def regroup(self, members: Mapping[str, int]) -> None:
        """The workers, with their threads. What a worker that is gone had added no longer counts."""
        for worker in self._shares.keys() - members.keys():
            self._suspects += self._shares.pop(worker).held
            self.holders = []
        for worker, threads in members.items():
            self._shares.setdefault(worker, _Share(threads))

    def status(self, members: Mapping[str, int]) -> tuple[int, set[str] | None]:
        """The rows added so far and, once the round is over, the workers that have something to report."""
        self.regroup(members)
        rows = sum(self._sizes[block] for share in self._shares.values() for block in share.added)
        heard = {worker for worker, share in self._shares.items() if share.began is not None}
        return rows, None if self.holders is None else heard.union(self.holders)

    def undone(self, members: Mapping[str, int]) -> tuple[int, list[int], list[int]]:
        """The pass, its blocks that are in nobody's total, and those that lost workers were at."""
        self.regroup(members)
        added, suspects, self._suspects = self._added(), self._suspects, []
        return self._pass_number, [block for block in self._blocks if block not in added], suspects

    def _added(self) -> set[int]:
        return set().union(*(share.added for share in self._shares.values()))

    def offer(
        self,
        numbers: tuple[int, int],
        blocks: Sequence[int],
        batch: Sequence[int],
        members: Mapping[str, int],
        homes: Mapping[int, str],
    ) -> None:
        """Begin a round on a ``batch`` of the pass's ``blocks``. ``homes``: the workers with their chunks."""
        self.regroup(members)
        is_new = numbers[0] != self._pass_number
        for worker, old in self._shares.items():
            share = self._shares[worker] = _Share(old.threads, moved=old.moved, waited=old.waited)
            if not is_new:
                share.held, share.added = old.held, old.added
        if is_new:
            self._withdrawals.clear()
        (self._pass_number, self._round_number), self._blocks = numbers, blocks
        self._offered, self._limit, self._began, self.holders = set(batch), math.inf, None, None
        taken = self._added().union(*(share.held for share in self._shares.values()))
        waiting = [block for block in batch if block not in taken]
        self._rows_offered, self._rows_added = sum(self._sizes[block] for block in waiting), 0
        orphans: list[int] = []
        for block in waiting:
            owner = self._owners.get(block)
            if owner not in self._shares:
                self._resident.discard(block)
            if block not in self._resident:
                owner = homes.get(block, owner)
            (self._shares[owner].queue if owner in self._shares else orphans).append(block)
        shares = list(self._shares.values())
        numbers_of = divide([self._sizes[block] for block in orphans], [share.threads for share in shares])
        for block, number in zip(orphans, numbers_of.tolist(), strict=True):
            shares[number].queue.append(block)
        for share in shares:  # others take from the end
            share.queue = deque(sorted(share.queue, key=lambda block: (block not in self._resident, block)))

    def hear(self, claim: Claim, now: float) -> None:
        share = self._shares.get(claim.worker)
        if share is None or claim.pass_number != self._pass_number:
            return
        if claim.is_first:
            share.held, share.added = share.held | share.added, set()
        share.added.update(claim.added)
        for block, is_resident in claim.added.items():
            if (before := self._owners.get(block)) != claim.worker and before in self._shares:
                self._shares[before].moved.append(block)
            self._owners[block] = claim.worker
            (self._resident.add if is_resident else self._resident.discard)(block)
        if claim.round_number == self._round_number:
            self._began = now if self._began is None else self._began
            share.began = now if share.began is None else share.began
            if claim.added and not claim.is_first:
                rows = sum(self._sizes[block] for block in claim.added)
                share.rows, self._rows_added = share.rows + rows, self._rows_added + rows
                share.busy_seconds = now - share.began
            if claim.failed is not None and claim.failed < self._limit:
                self._limit = claim.failed
                for each in self._shares.values():
                    each.queue = deque(block for block in each.queue if block < self._limit)
        returned = share.held.difference(claim.running, share.added)
        share.held.intersection_update(claim.running)
        wanted = [block for block in returned if block in self._offered and block < self._limit]
        share.queue.extendleft(sorted(wanted, reverse=True))

    def abort(self, round_number: int) -> None:
        if round_number == self._round_number:
            self.holders = []

    def grant(self, claim: Claim, now: float) -> Grant:
        share = self._shares.get(claim.worker)
        if share is None or claim.round_number != self._round_number:
            return Grant([], [], [], [])
        if self.holders is None and not any(self._is_busy(each) for each in self._shares.values()):
            self._end_round(now)
        moved = [block for block in share.moved if self._owners[block] != claim.worker]
        share.moved = []
        if self.holders is not None:
            return Grant([], [], moved, self.holders)
        withdrawn = self._withdraw(share, claim.overdue)
        is_starved = claim.room > 0 and len(share.held) < share.threads
        share.is_too_slow = self._would_finish_last(share, now)
        if is_starved and not (share.queue or share.is_too_slow):
            self._steal(share, now)
        blocks = self._next_lot(share, claim.room) if claim.room > 0 and not share.is_too_slow else []
        share.held.update(blocks)
        share.is_wanting = is_starved and not (blocks or share.is_too_slow)
        share.idle_since = None if share.held else now if share.idle_since is None else share.idle_since
        self._ask_for_workers(now)
        return Grant(blocks, withdrawn, moved, None)

    def _is_busy(self, share: _Share) -> bool:
        return bool(share.queue) or any(block < self._limit for block in share.held)

    def _end_round(self, now: float) -> None:
        n_added = sum(len(share.added) for share in self._shares.values())
        is_complete = n_added == len(self._blocks)
        self.holders = [worker for worker, share in self._shares.items() if share.added and is_complete]
        for share in self._shares.values():
            idle = self._idle_seconds(share, now)
            share.waited = share.waited + idle if idle > _IDLE_SHARE * self._age(now) else 0.0

    def _age(self, now: float) -> float:
        return 0.0 if self._began is None else now - self._began

    @staticmethod
    def _idle_seconds(share: _Share, now: float) -> float:
        return 0.0 if share.idle_since is None else now - share.idle_since

    def _withdraw(self, share: _Share, overdue: Mapping[int, float]) -> list[int]:
        """Give reads that hang to workers that wait. A read that is slow everywhere gets ever more time."""
        withdrawn = []
        for block, lateness in overdue.items():
            others = (each for each in self._shares.values() if each.is_wanting and each is not share)
            if lateness > 2 ** self._withdrawals[block] and (other := next(others, None)):
                self._withdrawals[block] += 1
                share.held.remove(block)
                other.queue.append(block)
                other.is_wanting = False
                withdrawn.append(block)
        return withdrawn

    def _would_finish_last(self, share: _Share, now: float) -> bool:
        """Whether a worker at less than half the usual speed would hold the others up with one more block."""
        if not share.rows or share.busy_seconds <= GRACE_SECONDS:  # too soon to tell its speed from noise
            return False
        rate, joint_rate = share.rows / share.busy_seconds, self._rows_added / self._age(now)
        block_seconds = self._rows_offered / len(self._offered) / rate
        return (
            2 * rate * len(self._shares) < joint_rate
            and (len(share.held) + 1) * block_seconds > (self._rows_offered - self._rows_added) / joint_rate
            and self._idle_seconds(share, now) < block_seconds + GRACE_SECONDS  # or the others are stuck
        )

    def _steal(self, thief: _Share, now: float) -> None:
        idle = self._idle_seconds(thief, now)
        waits_now = idle > max(GRACE_SECONDS, _IDLE_SHARE * self._age(now))
        always_waits = thief.waited > 0 and thief.waited + idle > GRACE_SECONDS

        def is_for_the_taking(victim: _Share) -> bool:
            has_more = len(victim.queue) + len(victim.held) > 1
            if not victim.queue or waits_now or (always_waits and has_more) or victim.is_too_slow:
                return bool(victim.queue)
            return self._age(now) > GRACE_SECONDS and victim.queue[-1] not in self._resident

        victims = filter(is_for_the_taking, self._shares.values())
        if victim := max(victims, key=lambda each: len(each.queue) / each.threads, default=None):
            for _ in range(math.ceil(len(victim.queue) * thief.threads / (thief.threads + victim.threads))):
                if is_for_the_taking(victim):
                    thief.queue.appendleft(victim.queue.pop())

    def _next_lot(self, share: _Share, room: int) -> list[int]:
        """Enough until the worker's next claim, as far as its speed so far tells."""
        rows = min(8, claim_seconds(len(self._shares)) / max(share.busy_seconds, 1e-9)) * share.rows
        lot: list[int] = []
        while share.queue and (len(lot) < room or rows >= self._sizes[share.queue[0]]):
            lot.append(share.queue.popleft())
            rows -= self._sizes[lot[-1]]
        return lot

    def _ask_for_workers(self, now: float) -> None:
        if self._rows_added:
            seconds = self._age(now) * len(self._shares) * self._rows_offered / self._rows_added
            if self._age(now) > GRACE_SECONDS:  # the first blocks also wait for kernels to load
                wanted = min(len(self._offered), math.ceil(seconds / _SECONDS_A_WORKER))
                self.workers_wanted = max(self.workers_wanted, wanted)


def claim_seconds(n_workers: int) -> float:
    """Between a worker's claims, so that the scheduler gets about 500 a second at most."""
    return max(0.2, n_workers / 500)
