"""The tree reduction over the workers' totals.

A large total is cut into parts, by ranges of clusters. Each part has a shallow tree and a root of its own, so
that a worker receives about one total's worth, however many workers there are.
"""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import Any

from daskkm.engine.cluster.scheduler import address_of
from daskkm.engine.cluster.state import find_worker_job
from daskkm.engine.stats import Stats

MAX_FAN_IN = 16
_LEAST_PART_BYTES = 2**19  # a smaller part costs more as a message than as bytes
_MOST_PART_BYTES = 2**24


def count_parts(most: int, total_bytes: int, n_holders: int) -> int:
    n_roots = max(1, min(n_holders, total_bytes // _LEAST_PART_BYTES))
    return max(1, min(most, n_roots * -(-total_bytes // (n_roots * _MOST_PART_BYTES))))


async def merged(
    job_id: str, pass_number: int, part: tuple[int, int], holders: Sequence[str], fan_in: int
) -> tuple[int, Stats, Any]:
    """On the first of the holders: their number of blocks, the traffic, and a part of their total."""
    worker_job, others = find_worker_job(job_id, address_of(holders[0])), holders[1:]
    job, n_blocks, whole = await asyncio.to_thread(worker_job.exported, pass_number)
    own, total, traffic = job.part(whole, *part), None, Stats()
    n_groups = min(fan_in, len(others))
    groups = [
        others[at * len(others) // n_groups : (at + 1) * len(others) // n_groups] for at in range(n_groups)
    ]
    asked = {
        asyncio.ensure_future(
            worker_job.call(address_of(group[0]), merged, job_id, pass_number, part, group, fan_in)
        )
        for group in groups
    }
    try:
        while asked:
            (arrived, *_), _ = await asyncio.wait(asked, return_when=asyncio.FIRST_COMPLETED)
            asked.remove(arrived)
            # The first to arrive takes the others, so that a worker's own total stays whole for a retry.
            n_more, below, other = arrived.result().open(copy=total is None)
            traffic.add(below)
            traffic.count("received", worker_job.name, arrived.result().nbytes)
            n_blocks += n_more
            total = await asyncio.to_thread(job.merge, *((other, own) if total is None else (total, other)))
    finally:
        for each in asked:
            each.add_done_callback(lambda task: task.cancelled() or task.exception())  # or asyncio logs it
            each.cancel()
    return n_blocks, traffic, own if total is None else total
