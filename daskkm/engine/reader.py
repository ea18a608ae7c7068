"""Brings a block to where the back end computes: from the device cache, the host cache, or its source."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from time import perf_counter
from typing import NamedTuple

import numpy as np

from daskkm.engine.blocks import VALUES, WEIGHTS, BlockLayout, RowData
from daskkm.engine.cache import Cache, Key
from daskkm.engine.checks import checked_weights
from daskkm.engine.stats import Stats
from daskkm.files.failures import with_retries
from daskkm.kernels.cuda import is_device_array
from daskkm.protocols import Array, Backend


class Loaded(NamedTuple):
    values: Array
    weights: Array | None
    borrowed: Sequence[Array] = ()  # from the back end
    buffers: Sequence[np.ndarray] = ()  # from the ring
    was_read: bool = False
    host_values: np.ndarray | None = None


class Loader:
    """Safe for several threads, as long as no two load the same block."""

    def __init__(self, layout: BlockLayout, backend: Backend) -> None:
        self._layout, self._backend = layout, backend
        self._edges = layout.edges.tolist()
        self.host, self.device = Cache("host"), Cache("device")
        self.stats = Stats()
        self._lock, self._reader = threading.Lock(), threading.local()
        self._ring: list[np.ndarray] = []  # idle buffers; there is never more than one for each thread

    def is_ready(self, index: int) -> bool:
        return (index, VALUES) in (self.device if self._backend.on_device else self.host).values

    def is_resident(self, index: int) -> bool:
        return any((index, VALUES) in cache.values for cache in (self.device, self.host))

    def load(self, index: int, columns: Sequence[RowData], stop: threading.Event, both: bool) -> Loaded:
        """The block, until it is given to ``release``. ``stop`` ends a read that waits.

        With ``both``, values that go to a device also stay on the host for so long.
        """
        self._reader.stop, was_read = stop, not (self.is_resident(index) or columns[VALUES].in_memory)
        borrowed: list[Array] = []
        buffers: list[np.ndarray] = []
        try:
            values, source = self._place((index, VALUES), columns[VALUES], borrowed, buffers)
            while buffers and self._backend.on_device and not both:
                self._ring.append(buffers.pop())
            weights = None
            if self._layout.weighted:
                weights, _ = self._place((index, WEIGHTS), columns[WEIGHTS], borrowed, buffers)
        except BaseException:
            self.release(Loaded(None, None, borrowed, buffers))
            raise
        return Loaded(values, weights, borrowed, buffers, was_read, source if both else None)

    def release(self, loaded: Loaded) -> None:
        for array in loaded.borrowed:
            self._backend.release(array)
        self._ring.extend(loaded.buffers)

    def tidy(self) -> None:
        """Give up room that was reserved but never filled."""
        for cache in (self.host, self.device):
            cache.forget(lambda key: key not in cache.values)  # noqa: B023

    def close(self) -> None:
        self.host.close()
        self.device.close()
        self._ring.clear()

    def _admit(self, cache: Cache, key: Key) -> bool:
        index = key[0]
        row_bytes = 8 if key[1] == WEIGHTS else self._layout.value_bytes
        n_bytes = (self._edges[index + 1] - self._edges[index]) * row_bytes
        return cache.reserve(key, n_bytes)

    def _borrow_buffer(self, n_rows: int, buffers: list[np.ndarray]) -> np.ndarray:
        try:
            buffer = self._ring.pop()
        except IndexError:
            layout = self._layout
            buffer = self._backend.host_empty((layout.block_rows, layout.n_features), layout.dtype)
        buffers.append(buffer)
        return buffer[:n_rows]

    def _place(
        self, key: Key, column: RowData, borrowed: list[Array], buffers: list[np.ndarray]
    ) -> tuple[Array, np.ndarray | None]:
        """The array, and the one on the host that it has just been uploaded from."""
        backend = self._backend
        if (array := self.device.values.get(key)) is not None:
            return array, None
        stays = False
        if (array := self.host.values.get(key)) is not None:
            pass
        elif column.in_memory:
            array = self._read(key, column, None)
            if backend.on_device and key[1] == VALUES and is_device_array(array):
                return backend.upload(array), None
            stays = backend.on_device and self._admit(self.device, key)
        else:
            stays = backend.on_device and self._admit(self.device, key)
            array = self._read_stored(key, column, not stays and self._admit(self.host, key), buffers)
        if not backend.on_device:
            return backend.upload(array), None
        began, source = perf_counter(), array
        array = backend.upload(array, keep=stays)
        with self._lock:
            self.stats.transfer_seconds += perf_counter() - began
        if stays:
            self.device.fill(key, array)
        else:
            borrowed.append(array)
        return array, source if isinstance(source, np.ndarray) else None

    def _read_stored(self, key: Key, column: RowData, stays: bool, buffers: list[np.ndarray]) -> Array:
        n_rows = self._edges[key[0] + 1] - self._edges[key[0]]
        if key[1] == WEIGHTS or self._layout.sparse:
            out = None
        elif stays:
            out = self._backend.host_empty((n_rows, self._layout.n_features), self._layout.dtype)
        else:
            out = self._borrow_buffer(n_rows, buffers)
        array = self._read(key, column, out)
        if stays:
            self.host.fill(key, array)
        return array

    def _read(self, key: Key, column: RowData, out: np.ndarray | None) -> Array:
        start, stop = self._edges[key[0]], self._edges[key[0] + 1]
        if column.in_memory:
            array = column.read(start, stop)
        else:
            began = perf_counter()
            array = with_retries(lambda: column.read(start, stop, out), self._count_retry, self._reader.stop)
            with self._lock:
                self.stats.read_seconds += perf_counter() - began
                self.stats.bytes_read += array.nbytes
        return checked_weights(array, start) if key[1] == WEIGHTS else array

    def _count_retry(self) -> None:
        with self._lock:
            self.stats.read_retries += 1
