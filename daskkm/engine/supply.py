"""Brings to the cluster the columns that workers cannot open: Dask arrays, and rows in memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from distributed import Future, futures_of
from distributed.client import _wait

from daskkm.engine.chunked import Chunked
from daskkm.engine.crew import Crew, WorkLost
from daskkm.engine.layout import Column, Table, is_stored
from daskkm.engine.stats import Stats
from daskkm.errors import ClusterError
from daskkm.kernels.cuda import is_device_array

_SCATTER_BYTES = 2**27  # at a time, since the scheduler holds them on their way
_EVALUATION_RETRIES = 2


class _Shipped:
    """Rows of the client's memory, scattered to the workers that own them."""

    def __init__(self, column: Column, table: Table, crew: Crew) -> None:
        self._column, self._crew = column, crew
        self._stops = dict(pairwise(table.piece_edges.tolist()))
        self.futures: dict[int, Future] = {}
        self._holders: dict[int, str] = {}

    def obtain(self, pieces: Sequence[int], address: str) -> list[Future]:
        missing = [
            piece
            for piece in pieces
            if piece not in self.futures
            or self.futures[piece].status != "finished"
            or self._holders[piece] != address
        ]
        batch: dict[int, np.ndarray] = {}
        for piece in missing:
            rows = self._column.read(piece, self._stops[piece])
            batch[piece] = rows.get() if is_device_array(rows) else rows
            if piece == missing[-1] or len(batch) * rows.nbytes >= _SCATTER_BYTES:
                self.futures.update(
                    zip(batch, self._crew.scatter(list(batch.values()), address), strict=True)
                )
                self._holders.update(dict.fromkeys(batch, address))
                batch = {}
        return [self.futures[piece] for piece in pieces]


class _Evaluated:
    """Pieces of a Dask array, wherever Dask makes them."""

    def __init__(self, column: Chunked, table: Table, crew: Crew, stats: Stats) -> None:
        self._column, self._crew, self._stats = column, crew, stats
        self._sizes = table.piece_bytes([column])
        self.futures: dict[int, Future] = {}

    def request(self, pieces: Sequence[int]) -> None:
        missing = [piece for piece in pieces if piece not in self.futures]
        if not missing:
            return
        column, client = self._column, self._crew.client
        keys = column.keys(missing)
        if column.persisted:
            held = {future.key: future for future in futures_of(column.array)}
            if any(held[key].client is not client or held[key].cancelled() for key in keys):
                raise ClusterError("the persisted Dask array is lost, or belongs to another client")
            # References of our own, which we may release.
            futures: list[Future] = [Future(key, client) for key in keys]
        else:
            futures = client.get(column.graph(keys), keys, sync=False, retries=_EVALUATION_RETRIES)
            self._stats.bytes_read += sum(self._sizes[piece] for piece in missing)
        self.futures.update(zip(missing, futures, strict=True))

    def obtain(self, pieces: Sequence[int], address: str | None = None) -> list[Future]:
        """Futures that are finished. The array's own errors are raised here."""
        self.request(pieces)
        futures = [self.futures[piece] for piece in pieces]
        try:
            if any(future.status != "finished" for future in futures):
                self._crew.watch(lambda: _wait(futures))
                for future in futures:
                    if future.status == "error":
                        self._crew.gather([future], ())
        except WorkLost:
            for piece, future in zip(pieces, futures, strict=True):
                if future.status in ("error", "cancelled"):
                    self.futures.pop(piece).release()
            raise
        return futures


class Supply:
    """Pieces stay on the cluster until they are dropped."""

    def __init__(self, table: Table, crew: Crew, stats: Stats) -> None:
        self._crew = crew
        self._sizes = table.piece_bytes([table.columns[0]])
        self._feeds: list[_Shipped | _Evaluated | None] = []
        for column in table.columns:
            if column is None or is_stored(column):
                self._feeds.append(None)
            elif isinstance(column, Chunked):
                self._feeds.append(_Evaluated(column, table, crew, stats))
            else:
                self._feeds.append(_Shipped(column, table, crew))

    @property
    def is_needed(self) -> bool:
        return any(self._feeds)

    def request(self, pieces: Sequence[int]) -> None:
        """Have Dask begin on these pieces, all in one graph."""
        for feed in self._feeds:
            if isinstance(feed, _Evaluated):
                feed.request(pieces)

    def evaluate(self, graph: Any, keys: list) -> list:
        """Small results, for the client."""
        futures = self._crew.client.get(graph, keys, sync=False, retries=_EVALUATION_RETRIES)
        try:
            return self._crew.gather(futures, ())
        except WorkLost:
            return []
        finally:
            for future in futures:
                future.release()

    def locate(self, pieces: Sequence[int]) -> Mapping[int, str]:
        """The member that holds each piece of the values. Of several, or failing any, the least busy."""
        feed, crew = self._feeds[0], self._crew
        assert isinstance(feed, _Evaluated)
        futures = feed.obtain(pieces)
        keys = [future.key for future in futures]
        holders = crew.watch(lambda: crew.client.scheduler.who_has(keys=keys)) or {}
        if not crew.members:
            raise WorkLost
        load: Counter[str] = Counter()
        places = {}
        for piece, key in zip(pieces, keys, strict=True):
            near = [address for address in holders.get(key, ()) if address in crew.members]
            places[piece] = min(near or crew.members, key=load.__getitem__)
            load[places[piece]] += self._sizes[piece]
        return places

    def obtain(self, pieces: Sequence[int], address: str) -> list[list[Future]]:
        """For each column, the pieces for a task on this worker, or none if it reads them itself."""
        return [feed.obtain(pieces, address) if feed else [] for feed in self._feeds]

    def drop(self, pieces: Sequence[int] | None = None) -> None:
        for feed in filter(None, self._feeds):
            for piece in list(feed.futures) if pieces is None else pieces:
                if piece in feed.futures:
                    feed.futures.pop(piece).release()
