"""Moves spilled rows from worker to worker, so that each has those of its own blocks."""

from __future__ import annotations

from collections import defaultdict

from daskkm.engine.cluster.workers import WorkerSet, WorkLost
from daskkm.engine.spill import SpilledColumn, SpillLost, open_spill

_BATCH_BYTES = 2**24


def export_rows(name: str, blocks: list[int]) -> dict[int, bytes]:
    try:
        return {block: open_spill(name).read(block) for block in blocks}
    except SpillLost:
        return {}


def import_rows(name: str, rows: dict[int, bytes]) -> bool:
    for block, pickled in rows.items():
        open_spill(name).write(block, pickled)
    return bool(rows)


def bring_rows(worker_set: WorkerSet, column: SpilledColumn, start: int, stop: int, address: str) -> None:
    """Raises ``SpillLost`` if no living worker has some of the rows."""
    missing = defaultdict(list)
    for block in column.blocks_of(start, stop):
        if address not in column.holders[block]:
            holders = worker_set.alive.keys() & column.holders[block]
            if not holders:
                raise SpillLost
            missing[holders.pop()].append(block)
    name, step = column.spill.name, max(1, _BATCH_BYTES // (int(column.counts.max()) * column.row_bytes))
    for holder, blocks in missing.items():
        for first in range(0, len(blocks), step):
            sent = worker_set.submit(export_rows, name, blocks[first : first + step], on=holder)
            received = worker_set.submit(import_rows, name, sent, on=address)
            try:
                if worker_set.gather([received], [holder, address]) != [True]:
                    raise SpillLost
            except WorkLost:
                raise SpillLost from None
            finally:
                received.release()
                sent.release()
        for block in blocks:
            column.holders[block].add(address)
