"""What a job keeps on the scheduler: its ledger, and its wish for workers."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

import numpy as np
from distributed import Scheduler

from daskkm.engine.cluster.ledger import Claim, Grant, Ledger, claim_seconds
from daskkm.engine.cluster.peers import WorkLost, serve

ChunkKeys = dict[int, tuple[Any, ...]]
"""By block, and for each column, the key of its chunk; None where workers read the column themselves."""


@dataclass(eq=False)
class _Job:
    scheduler: Scheduler
    ledger: Ledger = field(default_factory=lambda: Ledger(np.empty(0)))
    chunks: ChunkKeys = field(default_factory=dict)
    round_over: asyncio.Event = field(default_factory=asyncio.Event)
    watcher: asyncio.Task | None = None


jobs: dict[str, _Job] = {}


async def open_job(job_id: str, client_id: str, dask_scheduler: Scheduler) -> None:
    scheduler = dask_scheduler

    def adaptive_target(target_duration: float | None = None) -> int:
        """Dask goes by the number of tasks, and a pass has one for each worker that is there already."""
        wanted = (job.ledger.workers_wanted for job in jobs.values() if job.scheduler is scheduler)
        return max([type(scheduler).adaptive_target(scheduler, target_duration), *wanted])

    async def watch_client() -> None:
        try:
            while client_id in scheduler.clients:
                await asyncio.sleep(1)
        finally:
            jobs.pop(job_id, None)

    serve(scheduler)
    scheduler.adaptive_target = scheduler.handlers["adaptive_target"] = adaptive_target  # type: ignore[method-assign]
    jobs[job_id] = _Job(scheduler, watcher=asyncio.create_task(watch_client()))


async def close_job(job_id: str) -> None:
    if (job := jobs.pop(job_id, None)) and job.watcher:
        job.watcher.cancel()


def _job(job_id: str) -> _Job:
    if job_id not in jobs:
        raise WorkLost
    return jobs[job_id]


async def set_blocks(job_id: str, sizes: np.ndarray) -> None:
    _job(job_id).ledger = Ledger(sizes)


async def status(job_id: str, members: Mapping[str, int]) -> tuple[int, set[str] | None]:
    return _job(job_id).ledger.status(members)


async def undone(job_id: str, members: Mapping[str, int]) -> tuple[int, list[int], list[int]]:
    return _job(job_id).ledger.undone(members)


async def offer(
    job_id: str,
    numbers: tuple[int, int],
    blocks: Sequence[int],
    batch: Sequence[int],
    members: Mapping[str, int],
    chunks: ChunkKeys,
) -> None:
    job, homes = _job(job_id), {}
    by_address = {address_of(member): member for member in members}
    for block, (key, _) in chunks.items():
        task: Any = job.scheduler.tasks.get(key)
        near = [
            by_address[each.address] for each in (task and task.who_has) or () if each.address in by_address
        ]
        if near:
            homes[block] = sorted(near)[block % len(near)]
    job.round_over.set()
    job.chunks, job.round_over = chunks, asyncio.Event()
    job.ledger.offer(numbers, blocks, batch, members, homes)


async def claim(job_id: str, request: Claim) -> tuple[Grant, ChunkKeys]:
    """A worker with nothing to do waits here for a while, so that it hears at once when the round is over."""
    job = _job(job_id)
    round_over = job.round_over
    job.ledger.hear(request, monotonic())
    grant = job.ledger.grant(request, monotonic())
    if grant.holders is None and not (grant.blocks or request.running):
        with suppress(TimeoutError):
            await asyncio.wait_for(round_over.wait(), claim_seconds(len(job.scheduler.workers)) / 2)
    if job.ledger.holders is not None:
        job.round_over.set()
    return grant, {block: job.chunks[block] for block in grant.blocks if block in job.chunks}


async def abort(job_id: str, last: Claim) -> None:
    """A worker's task has ended early, so the others must not wait for it."""
    job = _job(job_id)
    job.ledger.hear(last, monotonic())
    job.ledger.abort(last.round_number)


def address_of(member: str) -> str:
    """A member's name is its lease's key, so that a worker that was given up and returns is another one."""
    return member.partition("@")[2]
