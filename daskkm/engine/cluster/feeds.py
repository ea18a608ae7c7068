"""Brings to the cluster the columns that workers cannot open: Dask arrays, and rows in memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
from distributed import Future, futures_of

from daskkm.engine.arrays.chunks import Chunked
from daskkm.engine.blocks import BlockedColumns, Column, is_stored
from daskkm.engine.cluster.workers import WorkerSet, WorkLost
from daskkm.engine.stats import Stats
from daskkm.errors import ClusterError
from daskkm.kernels.cuda import is_device_array

_SCATTER_BYTES = 2**27  # at a time, since the scheduler holds them on their way
_EVALUATION_RETRIES = 2


async def _until_done(futures: Sequence[Future]) -> None:
    for future in futures:
        await future.exception()  # waits without fetching the chunk


class _Shipped:
    """Rows of the client's memory, scattered to the workers that own them."""

    def __init__(self, column: Column, data: BlockedColumns, worker_set: WorkerSet) -> None:
        self._column, self._workers = column, worker_set
        self._stops = dict(pairwise(data.chunk_edges.tolist()))
        self.futures: dict[int, Future] = {}
        self._holders: dict[int, str] = {}

    def obtain(self, chunks: Sequence[int], address: str) -> list[Future]:
        missing = [
            chunk
            for chunk in chunks
            if chunk not in self.futures
            or self.futures[chunk].status != "finished"
            or self._holders[chunk] != address
        ]
        batch: dict[int, np.ndarray] = {}
        for chunk in missing:
            rows = self._column.read(chunk, self._stops[chunk])
            batch[chunk] = rows.get() if is_device_array(rows) else rows
            if chunk == missing[-1] or len(batch) * rows.nbytes >= _SCATTER_BYTES:
                self.futures.update(
                    zip(batch, self._workers.scatter(list(batch.values()), address), strict=True)
                )
                self._holders.update(dict.fromkeys(batch, address))
                batch = {}
        return [self.futures[chunk] for chunk in chunks]


class _Evaluated:
    """The chunks of a Dask array, wherever Dask makes them."""

    def __init__(self, column: Chunked, data: BlockedColumns, worker_set: WorkerSet, stats: Stats) -> None:
        self._column, self._workers, self._stats = column, worker_set, stats
        self._sizes = data.chunk_bytes([column])
        self.futures: dict[int, Future] = {}

    def request(self, chunks: Sequence[int]) -> None:
        missing = [chunk for chunk in chunks if chunk not in self.futures]
        if not missing:
            return
        column, client = self._column, self._workers.client
        keys = column.keys(missing)
        if column.persisted:
            held = {future.key: future for future in futures_of(column.array)}
            if any(held[key].client is not client or held[key].cancelled() for key in keys):
                raise ClusterError("the persisted Dask array is lost, or belongs to another client")
            # References of our own, which we may release.
            futures: list[Future] = [Future(key, client) for key in keys]
        else:
            futures = client.get(column.graph(keys), keys, sync=False, retries=_EVALUATION_RETRIES)
            self._stats.bytes_read += sum(self._sizes[chunk] for chunk in missing)
        self.futures.update(zip(missing, futures, strict=True))

    def obtain(self, chunks: Sequence[int], address: str | None = None) -> list[Future]:
        """Futures that are finished. The array's own errors are raised here."""
        self.request(chunks)
        futures = [self.futures[chunk] for chunk in chunks]
        try:
            if any(future.status != "finished" for future in futures):
                self._workers.watch(lambda: _until_done(futures))
                for future in futures:
                    if future.status in ("error", "cancelled"):
                        self._workers.gather([future], ())
        except WorkLost:
            for chunk, future in zip(chunks, futures, strict=True):
                if future.status in ("error", "cancelled"):
                    self.futures.pop(chunk).release()
            raise
        return futures


class ChunkFeeds:
    """Chunks stay on the cluster until they are dropped."""

    def __init__(self, data: BlockedColumns, worker_set: WorkerSet, stats: Stats) -> None:
        self._workers = worker_set
        self._sizes = data.chunk_bytes([data.columns[0]])
        self._feeds: list[_Shipped | _Evaluated | None] = []
        for column in data.columns:
            if column is None or is_stored(column):
                self._feeds.append(None)
            elif isinstance(column, Chunked):
                self._feeds.append(_Evaluated(column, data, worker_set, stats))
            else:
                self._feeds.append(_Shipped(column, data, worker_set))

    @property
    def is_needed(self) -> bool:
        return any(self._feeds)

    def request(self, chunks: Sequence[int]) -> None:
        """Have Dask begin on these chunks, all in one graph."""
        for feed in self._feeds:
            if isinstance(feed, _Evaluated):
                feed.request(chunks)

    def evaluate(self, graph: object, keys: list) -> list:
        """Small results, for the client."""
        futures = self._workers.client.get(graph, keys, sync=False, retries=_EVALUATION_RETRIES)
        try:
            return self._workers.gather(futures, ())
        except WorkLost:
            return []
        finally:
            for future in futures:
                future.release()

    def locate(self, chunks: Sequence[int]) -> Mapping[int, str]:
        """The member that holds each chunk of the values. Of several, or failing any, the least busy."""
        feed, worker_set = self._feeds[0], self._workers
        assert isinstance(feed, _Evaluated)
        futures = feed.obtain(chunks)
        keys = [future.key for future in futures]
        holders = worker_set.watch(lambda: worker_set.client.scheduler.who_has(keys=keys)) or {}
        if not worker_set.members:
            raise WorkLost
        load: Counter[str] = Counter()
        places = {}
        for chunk, key in zip(chunks, keys, strict=True):
            near = [address for address in holders.get(key, ()) if address in worker_set.members]
            places[chunk] = min(near or worker_set.members, key=load.__getitem__)
            load[places[chunk]] += self._sizes[chunk]
        return places

    def obtain(self, chunks: Sequence[int], address: str) -> list[list[Future]]:
        """For each column, the chunks for a task on this worker, or none if it reads them itself."""
        return [feed.obtain(chunks, address) if feed else [] for feed in self._feeds]

    def drop(self, chunks: Sequence[int] | None = None) -> None:
        for feed in filter(None, self._feeds):
            for chunk in list(feed.futures) if chunks is None else chunks:
                if chunk in feed.futures:
                    feed.futures.pop(chunk).release()
