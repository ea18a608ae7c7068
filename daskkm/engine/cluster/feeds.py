"""Brings to the cluster the columns that workers cannot open: Dask arrays, and rows in memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise, repeat

import numpy as np
from distributed import Future, futures_of

from daskkm.engine.arrays.chunks import Chunked
from daskkm.engine.blocks import BlockedColumns, RowData, divide, is_stored
from daskkm.engine.cluster.peers import WorkLost
from daskkm.engine.cluster.scheduler import ChunkKeys
from daskkm.engine.cluster.workers import WorkerSet, until_done
from daskkm.engine.stats import Stats
from daskkm.errors import ClusterError
from daskkm.kernels.cuda import is_device_array

_SCATTER_BYTES = 2**27  # at a time, since the scheduler holds them on their way
_EVALUATION_RETRIES = 2


class _Shipped:
    """Rows of the client's memory, scattered over the workers."""

    def __init__(self, column: RowData, data: BlockedColumns, worker_set: WorkerSet) -> None:
        self._column, self._workers = column, worker_set
        self._stops = dict(pairwise(data.chunk_edges.tolist()))
        self.futures: dict[int, Future] = {}
        self._holders: dict[int, str] = {}

    def _is_there(self, chunk: int) -> bool:
        is_sent = chunk in self.futures and self.futures[chunk].status == "finished"
        return is_sent and self._holders[chunk] in self._workers.members

    def obtain(self, chunks: Sequence[int]) -> list[Future]:
        members = list(self._workers.members.values())
        missing = [chunk for chunk in chunks if not self._is_there(chunk)]
        numbers = divide([self._stops[chunk] - chunk for chunk in missing], [each.speed for each in members])
        shares = defaultdict(list)
        for chunk, number in zip(missing, numbers.tolist(), strict=True):
            shares[members[number].address].append(chunk)
        for address, share in shares.items():
            batch: dict[int, np.ndarray] = {}
            for chunk in share:
                rows = self._column.read(chunk, self._stops[chunk])
                batch[chunk] = rows.get() if is_device_array(rows) else rows
                if chunk == share[-1] or len(batch) * rows.nbytes >= _SCATTER_BYTES:
                    scattered = self._workers.scatter(list(batch.values()), address)
                    self.futures.update(zip(batch, scattered, strict=True))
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

    def obtain(self, chunks: Sequence[int]) -> list[Future]:
        """Futures that are finished. The array's own errors are raised here."""
        self.request(chunks)
        futures = [self.futures[chunk] for chunk in chunks]
        try:
            if any(future.status != "finished" for future in futures):
                self._workers.watch(lambda: until_done(futures))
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
        self._data = data
        self._feeds: list[_Shipped | _Evaluated | None] = []
        for column in data.columns:
            if column is None or is_stored(column):
                self._feeds.append(None)
            elif isinstance(column, Chunked):
                self._feeds.append(_Evaluated(column, data, worker_set, stats))
            else:
                self._feeds.append(_Shipped(column, data, worker_set))

    def place(self, blocks: Sequence[int], upcoming: Sequence[int]) -> ChunkKeys:
        """Bring the blocks' chunks to the cluster, and have Dask begin on the ``upcoming`` chunks."""
        if not any(self._feeds):
            return {}
        chunk_of_block = self._data.chunk_of_block[np.asarray(blocks, np.intp)].tolist()
        chunks = sorted(set(chunk_of_block))
        for wanted in (chunks, upcoming):
            for feed in self._feeds:
                if isinstance(feed, _Evaluated):
                    feed.request(wanted)
        keys = [
            [future.key for future in feed.obtain(chunks)] if feed else repeat(None) for feed in self._feeds
        ]
        by_chunk = dict(zip(chunks, zip(*keys, strict=False), strict=True))
        return {block: by_chunk[chunk] for block, chunk in zip(blocks, chunk_of_block, strict=True)}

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

    def drop(self, chunks: Sequence[int] | None = None) -> bool:
        """Whether there were any."""
        dropped = [
            feed.futures.pop(chunk)
            for feed in filter(None, self._feeds)
            for chunk in (list(feed.futures) if chunks is None else chunks)
            if chunk in feed.futures
        ]
        for future in dropped:
            future.release()
        return bool(dropped)
