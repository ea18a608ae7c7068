"""The ledger beside simulated workers, on a simulated clock."""

from dataclasses import dataclass, field

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from daskkm.engine.cluster.ledger import Claim, Ledger

TICK, PATIENCE = 0.05, 2.0


@dataclass(eq=False)
class Worker:
    name: str
    block_seconds: float = 0.1
    joins: float = 0.0
    dies: float = np.inf  # or freezes, and is given up; it then goes on asking
    forgets: float = np.inf  # its total, as a device does that runs out of memory
    hangs_on: int = -1  # the read with this number
    caches: bool = False
    added: list = field(default_factory=list)
    running: dict = field(default_factory=dict)  # by block: when it began, and when it will end
    reads: list = field(default_factory=list)
    resident: set = field(default_factory=set)
    n_told: int | None = None

    def act(self, ledger, numbers, now):
        if now >= self.forgets:
            self.added, self.running, self.n_told, self.forgets = [], {}, None, np.inf
        for block in [block for block, (_, end) in self.running.items() if end <= now + 1e-9]:
            del self.running[block]
            self.added.append(block)
            self.resident |= {block} if self.caches else set()
        added = {block: block in self.resident for block in self.added[self.n_told or 0 :]}
        overdue = {
            block: (now - began) / PATIENCE for block, (began, end) in self.running.items() if end == np.inf
        }
        room = 2 - len(self.running)
        claim = Claim(self.name, *numbers, added, self.n_told is None, list(self.running), room, overdue)
        self.n_told = len(self.added)
        ledger.hear(claim, now)
        grant = ledger.grant(claim, now)
        self.resident -= set(grant.moved)
        for block in grant.withdrawn:
            del self.running[block]
        for block in grant.blocks[:room]:
            free = max([now, *(end for _, end in self.running.values() if end < np.inf)])
            hangs = block not in self.resident and len(self.reads) == self.hangs_on
            self.running[block] = now, np.inf if hangs else free + self.block_seconds
            self.reads += [] if block in self.resident else [block]
        return grant.holders


class Cluster:
    def __init__(self, n_blocks, workers):
        self.ledger, self.blocks, self.workers = Ledger(np.full(n_blocks, 10)), range(n_blocks), workers
        self.now, self.numbers = 0.0, (0, 0)

    def members(self):
        return {each.name: 1 for each in self.workers if each.joins <= self.now < each.dies}

    def offer(self, is_new, batch):
        self.numbers = self.numbers[0] + is_new, self.numbers[1] + 1
        self.ledger.offer(self.numbers, self.blocks, batch, self.members(), {})
        for each in self.workers:
            each.added, each.running, each.n_told = [] if is_new else each.added, {}, None

    def run_pass(self):
        """Its seconds, after checking that each block is in exactly one of the totals to be merged."""
        began = self.now
        self.offer(True, self.blocks)
        while True:
            assert self.now < began + 500, "the pass never ends"
            self.ledger.status(self.members())
            if self.ledger.holders == []:
                self.offer(False, self.ledger.undone(self.members())[1])
            for each in self.workers:
                if each.joins <= self.now and (holders := each.act(self.ledger, self.numbers, self.now)):
                    totals = [worker.added for worker in self.workers if worker.name in holders]
                    assert sorted(block for total in totals for block in total) == list(self.blocks)
                    assert set(holders) <= self.members().keys()
                    return self.now - began
            self.now += TICK


def equal_workers(count, **options):
    return [Worker(f"w{number}", **options) for number in range(count)]


moments = st.floats(0, 6)
troubled = st.builds(
    Worker,
    name=st.uuids().map(str),
    block_seconds=st.sampled_from([0.05, 0.3, 2.0]),
    joins=st.just(0.0) | moments,
    dies=st.just(np.inf) | moments,
    forgets=st.just(np.inf) | moments,
    hangs_on=st.integers(-1, 4),
    caches=st.booleans(),
)


@settings(max_examples=150)
@given(st.integers(1, 40), st.lists(troubled, max_size=5))
def test_each_block_counts_once_when_workers_are_killed_frozen_or_overtaken(n_blocks, workers):
    cluster = Cluster(n_blocks, [Worker("sound", 0.2), *workers])
    for _ in range(3):
        cluster.run_pass()


@pytest.mark.parametrize("n_blocks", [7, 64, 400])
def test_resident_blocks_stay_where_they_are_when_all_is_well(n_blocks):
    workers = equal_workers(8, caches=True)
    cluster = Cluster(n_blocks, workers)
    for _ in range(20):
        cluster.run_pass()
    assert sorted(block for each in workers for block in each.reads) == list(range(n_blocks))


def test_a_worker_that_lags_for_a_moment_keeps_its_resident_blocks():
    workers = equal_workers(3, caches=True, block_seconds=0.05)
    cluster = Cluster(12, workers)
    cluster.run_pass()
    workers[1].block_seconds = 0.2
    cluster.run_pass()
    assert sorted(block for each in workers for block in each.reads) == list(range(12))


@pytest.mark.parametrize("caches", [False, True])
@pytest.mark.parametrize("n_workers", [8, 64])
def test_a_slow_worker_does_not_hold_the_others_up(n_workers, caches):
    cluster = Cluster(50 * n_workers, equal_workers(n_workers, caches=caches))
    cluster.workers[3].block_seconds *= 5
    for _ in range(3):
        assert 0.9 * cluster.run_pass() < 50 * n_workers * 0.1 / (n_workers - 0.8)


def test_workers_that_join_late_take_over_resident_blocks_also_in_short_passes():
    workers = equal_workers(4, caches=True, block_seconds=0.05)
    for each in workers[1:]:
        each.joins = 3.0
    cluster = Cluster(12, workers)
    seconds = [cluster.run_pass() for _ in range(30)]
    assert seconds[-1] < seconds[0] / 2
    assert sum(len(each.resident) for each in workers) == 12
