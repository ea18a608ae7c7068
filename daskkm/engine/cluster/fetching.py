"""Rows that lie on the cluster, for any worker that gets their block: Dask's chunks, and a spilled sample."""

from __future__ import annotations

import asyncio
from bisect import bisect_left, bisect_right
from contextlib import suppress
from typing import Any

import numpy as np
from dask.typing import Key
from distributed import Worker
from distributed.worker import get_data_from_worker

from daskkm.engine.blocks import VALUES
from daskkm.engine.cluster import peers
from daskkm.engine.cluster.peers import WorkLost
from daskkm.engine.cluster.scheduler import ChunkKeys
from daskkm.engine.cluster.state import WorkerJob, find_worker_job
from daskkm.engine.held import StateLost
from daskkm.engine.spill import open_spill
from daskkm.protocols import Array

_SILENT_SECONDS, _PAUSE_SECONDS = 10, 0.25


async def _rows_of_chunk(worker: Worker, key: Key, rows: slice) -> Array:
    if key not in worker.data:
        raise WorkLost
    chunk: Array = worker.data[key]
    return chunk[rows]


async def _rows_for_peer(job_id: str, address: str, key: Key, rows: slice) -> Array:
    return await _rows_of_chunk(find_worker_job(job_id, address).worker, key, rows)


class ChunksOnCluster:
    """A column whose chunks Dask holds. Of another worker's chunk only the block comes, and does not stay."""

    in_memory = True

    def __init__(self, worker_job: WorkerJob, number: int, chunks: ChunkKeys) -> None:
        self._worker_job, self._number, self._chunks = worker_job, number, chunks
        self._needs = worker_job.setup.needs
        self.on_device = self._needs.on_device and number == VALUES

    async def _find(self, key: Key, rows: slice) -> Array:
        worker_job, worker = self._worker_job, self._worker_job.worker
        if key in worker.data:
            return await _rows_of_chunk(worker, key, rows)
        while holders := (await worker.scheduler.who_has(keys=[key]))[key]:
            holder = min(holders, key=worker_job.gone.__contains__)
            with suppress(WorkLost):
                return await worker_job.ask(holder, _rows_for_peer, worker_job.job_id, holder, key, rows)
            # The holder does not serve the job, or is silent. Dask makes the chunk again if it gives it up.
            with suppress(OSError):
                async with asyncio.timeout(_SILENT_SECONDS if holder in worker_job.gone else None):
                    answer: Any = await get_data_from_worker(worker.rpc, [key], holder, who=worker.address)
                if key in answer.get("data", ()):
                    return answer["data"][key][rows]
            await asyncio.sleep(_PAUSE_SECONDS)
        raise WorkLost

    def read(self, start: int, stop: int, out: np.ndarray | None = None) -> Array:
        layout = self._needs.layout
        if (keys := self._chunks.get(bisect_left(layout.edges, start))) is None:
            raise WorkLost  # the client had hoped that this chunk would not be needed
        key = keys[self._number]
        first, last = layout.chunk_edges[bisect_right(layout.chunk_edges, start) - 1 :][:2].tolist()
        # A chunk's last block takes all that is left, so that one which is too long is noticed.
        rows = slice(start - first, None if stop == last else stop - first)
        found = peers.on_loop(self._worker_job.worker, self._find(key, rows))
        return layout.chunks(self._number, {(start, stop): found}).read(start, stop)


async def _spilled(name: str, block: int) -> np.ndarray:
    if (pickled := await asyncio.to_thread(open_spill(name).read, block)) is None:
        raise WorkLost
    return np.frombuffer(pickled, np.uint8)


def fetch_spilled(job_id: str, address: str, name: str, block: int, holder: str) -> bytes:
    try:
        worker_job = find_worker_job(job_id, address)
        return peers.on_loop(worker_job.worker, worker_job.ask(holder, _spilled, name, block)).tobytes()
    except WorkLost:
        raise StateLost("the sample was lost with a worker") from None
