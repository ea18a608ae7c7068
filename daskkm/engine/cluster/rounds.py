"""One round of a pass, as the client sees it: a task on each member, also on those that join meanwhile."""

from __future__ import annotations

from collections.abc import Callable

from distributed import Future

from daskkm.engine.cluster import scheduler, tasks
from daskkm.engine.cluster.parcels import Parcel
from daskkm.engine.cluster.peers import WorkLost
from daskkm.engine.cluster.workers import Member, WorkerSet


def run_round(
    worker_set: WorkerSet,
    job: Parcel | Future,
    order_for: Callable[[Member], tasks.Order],
    update_workers: Callable[[], dict[str, int]],
    on_rows: Callable[[int], None],
) -> dict[Member, tasks.Reply]:
    """The ledger must have the round's offer. Raises ``WorkLost`` if a member is lost."""
    futures: dict[Member, Future] = {}
    awaited: set[str] | None = None  # once the round is over, it does not wait for tasks that never began

    def has_changed() -> bool:
        nonlocal awaited
        if awaited is not None:
            return False
        rows, awaited = worker_set.on_scheduler(scheduler.status, update_workers())
        on_rows(rows)
        return awaited is not None or futures.keys() != set(worker_set.members.values())

    try:
        while True:
            if not futures.keys() <= set(worker_set.members.values()):
                raise WorkLost
            for address, member in worker_set.members.items():
                if member not in futures and awaited is None:
                    futures[member] = worker_set.submit(
                        tasks.take_part, member.lease, job, order_for(member), on=address
                    )
            wanted = [member for member in futures if awaited is None or member.lease.key in awaited]
            needed = [member.address for member in wanted]
            if (
                replies := worker_set.gather([futures[each] for each in wanted], needed, has_changed)
            ) is not None:
                return dict(zip(wanted, replies, strict=True))
    finally:
        for future in futures.values():
            future.release()
