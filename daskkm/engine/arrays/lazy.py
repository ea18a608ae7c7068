"""Per-row results as Dask arrays that need no engine: each computation opens the data for itself."""

from __future__ import annotations

import math
import threading
import uuid
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import pairwise
from operator import getitem
from typing import Any

import cloudpickle
import numpy as np
from numpy.typing import DTypeLike

from daskkm.engine.arrays.chunks import Chunked
from daskkm.engine.blocks import VALUES, WEIGHTS, BlockedColumns, BlockLayout, RowData, is_stored
from daskkm.engine.cache import NoMemo
from daskkm.engine.checks import Guard, checked_weights, read_rows
from daskkm.engine.rows import store
from daskkm.protocols import Array, Backend, Block, RowMap

Outputs = Sequence[tuple[DTypeLike, tuple[int, ...]]]

_MAX_CHUNK_BYTES = 2**27
_CHUNKS_PER_THREAD = 16  # leaves room for a chunk's input, its workspace, and chunks that wait

_lock = threading.Lock()
_device_turn = threading.Lock()  # Dask's threads would otherwise each put a block on the one device


class _Mapper:
    """What the tasks of one computation share."""

    def __init__(
        self,
        row_map: RowMap,
        outputs: Outputs,
        layout: BlockLayout,
        stored: Sequence[RowData],
        guard: Guard,
        make_backend: Callable[[], Backend],
    ) -> None:
        self.row_map, self.outputs, self.layout = row_map, outputs, layout
        self.stored, self.make_backend = stored, make_backend
        self.guard = Guard([column for column in stored if column is not None], guard.expected)
        self._begun: tuple[Backend, object] | None = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_begun": None}

    def _begin(self) -> tuple[Backend, object]:
        """Each worker has one copy of the mapper, so its tasks share a back end and the laid-out centres."""
        with _lock:
            if self._begun is None:
                backend = self.make_backend()
                weakref.finalize(self, backend.close).atexit = False
                with _device_turn if backend.on_device else nullcontext():
                    self._begun = backend, self.row_map.begin(backend, self.layout.dtype)
            return self._begun

    def map_rows(self, start: int, stop: int, values: Array, weights: Array) -> tuple[np.ndarray, ...]:
        layout = self.layout
        results = tuple(np.empty((stop - start, *shape), dtype) for dtype, shape in self.outputs)
        value_column, weight_column = self.stored
        if values is not None:
            value_column = layout.chunks(VALUES, {(start, stop): values})
        if weights is not None:
            weight_column = layout.chunks(WEIGHTS, {(start, stop): weights})
        first_block = int(np.searchsorted(layout.edges, start, side="right")) - 1
        inner = layout.edges[first_block + 1 : np.searchsorted(layout.edges, stop)].tolist()
        for index, (first, last) in enumerate(
            pairwise([start, *inner, stop] if start < stop else []), first_block
        ):
            try:
                values = read_rows(value_column, first, last)
                if layout.weighted:
                    weights = checked_weights(read_rows(weight_column, first, last), first)
            finally:
                self.guard.check(now=last == layout.n_rows)
            store(results, first - start, self._map_block(index, first, values, weights))
        return results

    def _map_block(self, index: int, start: int, values: Array, weights: Array) -> tuple[np.ndarray, ...]:
        backend, context = self._begin()
        with _device_turn if backend.on_device else nullcontext():
            weights = None if weights is None else backend.upload(weights)
            block = Block(index, start, backend.upload(values), weights, NoMemo())
            return tuple(map(backend.download, self.row_map.apply(backend, context, block)))


def _open_mapper(pickled: bytes) -> _Mapper:
    """A fresh copy, so that the files it opens are closed when the computation ends."""
    mapper = cloudpickle.loads(pickled)
    mapper.guard.check()
    return mapper


def _map_chunk(mapper: _Mapper, bounds: np.ndarray, values: Array = None, weights: Array = None) -> tuple:
    # Blockwise hands over a list of chunks along an axis that the result lacks; there is only one.
    values, weights = (each[0] if isinstance(each, list) else each for each in (values, weights))
    return mapper.map_rows(int(bounds["start"][0]), int(bounds["stop"][0]), values, weights)


def _split(lengths: Sequence[int], most: int) -> tuple[int, ...]:
    """Each length in nearly equal parts of at most so many rows."""
    parts = []
    for length in lengths:
        count = max(1, -(-length // most))
        parts += [length * (part + 1) // count - length * part // count for part in range(count)]
    return tuple(parts)


def map_lazily(
    data: BlockedColumns,
    guard: Guard,
    make_backend: Callable[[], Backend],
    row_map: RowMap,
    outputs: Outputs,
    thread_bytes: int,
) -> tuple[Array, ...]:
    """``thread_bytes`` is the least memory that any of the workers has for each of its threads."""
    import dask
    import dask.array as da

    values = data.columns[0]
    if not data.layout.n_rows:
        return tuple(da.empty((0, *shape), dtype=dtype) for dtype, shape in outputs)
    lengths = values.array.chunks[0] if data.placed else tuple(np.diff(data.layout.edges).tolist())
    row_bytes = sum(np.dtype(dtype).itemsize * math.prod(shape) for dtype, shape in outputs)
    chunk_bytes = min(_MAX_CHUNK_BYTES, thread_bytes // _CHUNKS_PER_THREAD)
    lengths = _split(lengths, max(1, chunk_bytes // max(1, row_bytes)))
    bounds = np.empty(len(lengths), [("start", np.int64), ("stop", np.int64)])
    bounds["stop"] = np.cumsum(lengths)
    bounds["start"] = bounds["stop"] - lengths

    token = uuid.uuid4().hex
    stored = [column if is_stored(column) else None for column in data.columns]
    mapper = _Mapper(row_map, outputs, data.layout, stored, guard, make_backend)
    opened = dask.delayed(_open_mapper)(cloudpickle.dumps(mapper), dask_key_name=f"daskkm-open-{token}")
    arguments: list[Any] = [opened, None, da.from_array(bounds, chunks=1, name=f"daskkm-rows-{token}"), "i"]
    for column, axes in zip(data.columns, ("ij", "ik"), strict=True):
        if isinstance(column, Chunked):
            arguments += [column.array.rechunk({0: lengths}), axes[: column.array.ndim]]
        elif column is not None and column.in_memory:
            rows = column.read(0, column.shape[0])
            arguments += [da.from_array(rows, chunks=(lengths, -1), name=f"daskkm-{axes}-{token}"), axes]
        else:
            arguments += [None, None]
    together = da.blockwise(
        _map_chunk,
        "i",
        *arguments,
        name=f"daskkm-map-{token}",
        align_arrays=False,
        adjust_chunks={"i": lengths},
        meta=np.empty(0, object),
    )
    return tuple(
        together.map_blocks(
            getitem,
            number,
            chunks=(lengths, *shape),
            new_axis=list(range(1, 1 + len(shape))) or None,
            meta=np.empty((0,) * (1 + len(shape)), dtype),
        )
        for number, (dtype, shape) in enumerate(outputs)
    )
