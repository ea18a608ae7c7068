"""Dask arrays as columns of the data, and their evaluated chunks as something to read blocks from."""

from __future__ import annotations

import math
import sys
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from operator import itemgetter
from typing import TYPE_CHECKING

import numpy as np

from daskkm.errors import StoreError
from daskkm.inputs.values import cast_exactly, counted
from daskkm.kernels.cuda import is_device_array
from daskkm.protocols import Array
from daskkm.protocols.rows import is_sparse, row_bytes_of

if TYPE_CHECKING:
    import dask.array as da

_MAX_REDUCTIONS, _MAX_REDUCTION_BYTES = 64, 2**24


def is_dask_array(values: object) -> bool:
    return hasattr(values, "__dask_graph__")


class Chunked:
    """A Dask array with known lengths, in chunks of whole rows. A chunk is named by its first row."""

    in_memory = False

    def __init__(self, array: da.Array) -> None:
        from dask.array.utils import meta_from_array

        self.on_device = is_device_array(meta_from_array(array))
        self.is_sparse = is_sparse(array)
        if self.is_sparse:
            self.row_bytes = row_bytes_of(array)
        array = counted(array)
        if array.ndim == 2 and array.numblocks[1] > 1:  # joining would cast them all to the first one's type
            cast = array.map_blocks(cast_exactly, array.dtype, "a Dask chunk", meta=array)
            array = cast.rechunk({1: -1})
        self.array = array
        self.shape = (int(array.shape[0]), int(array.shape[1]) if array.ndim == 2 else 1)
        self.dtype = array.dtype.newbyteorder("=")
        self._graph, self._settled = self.array.__dask_graph__(), False
        lengths = np.array(self.array.chunks[0], np.int64)
        self._chunk_numbers = np.flatnonzero(lengths)
        self.chunk_edges = np.concatenate([[0], np.cumsum(lengths[self._chunk_numbers])])

    @cached_property
    def persisted(self) -> bool:
        """Whether every chunk is a future already."""
        if "distributed" not in sys.modules or len(self.array.__dask_layers__()) != len(
            self.array.dask.layers
        ):
            return False
        from distributed import futures_of

        return {future.key for future in futures_of(self.array)} >= set(self.keys(self.chunk_edges[:-1]))

    def block_edges(self, target_rows: int) -> np.ndarray:
        """Long chunks are split. Short ones are not joined: that would move them between workers."""
        edges = [0]
        for start, stop in pairwise(self.chunk_edges.tolist()):
            if start % target_rows == 0 and (stop % target_rows == 0 or stop == self.shape[0]):
                edges += [*range(start + target_rows, stop, target_rows), stop]  # as other sources are cut
            else:
                n_parts = max(1, round((stop - start) / target_rows))
                edges += [start + (stop - start) * part // n_parts for part in range(1, n_parts + 1)]
        return np.array(edges, np.int64)

    def keys(self, starts: Sequence[int] | np.ndarray) -> list[tuple]:
        numbers = self._chunk_numbers[np.searchsorted(self.chunk_edges, starts)]
        return [(self.array.name, number, 0)[: 1 + self.array.ndim] for number in numbers.tolist()]

    def graph(self, keys: list) -> object:
        """One graph for all these chunks, so that they share what they have in common."""
        return self.array.__dask_optimize__(self._graph, keys)

    def settle_reductions(self, get: Callable[[object, list], Sequence[object]]) -> None:
        """Compute once what every chunk takes from all rows, or each batch of ``X - X.mean(0)`` scans X."""
        if self._settled:
            return
        from dask.optimization import cull

        self._settled = True
        tasks, ends = dict(self._graph), self.keys(self.chunk_edges[[0, -2]])
        first, last = (cull(tasks, key)[1] for key in ends)
        taken = [
            {needed for key in own.keys() - other.keys() for needed in own[key]}
            for own, other in ((first, last), (last, first))
        ]
        shared = taken[0] & taken[1]
        if len(shared) > _MAX_REDUCTIONS:  # not reductions but a shuffle
            return
        keys = [key for key in shared if len(cull(tasks, key)[0]) >= len(self.chunk_edges)]
        for key, value in zip(keys, get(self.graph(keys), keys) if keys else (), strict=False):
            if isinstance(value, np.ndarray | np.number) and value.nbytes <= _MAX_REDUCTION_BYTES:
                tasks[key] = value
                self._graph = tasks

    def fingerprint(self) -> str:
        return f"{self.array.name}:{self.shape}"


class EvaluatedChunks:
    """Evaluated chunks of a column, by their declared ranges of rows."""

    in_memory = True

    def __init__(self, arrays: Mapping[tuple[int, int], Array], n_columns: int, dtype: np.dtype) -> None:
        self._arrays, self._ranges = arrays, sorted(arrays)
        self._n_columns, self._dtype = n_columns, dtype
        if any(is_sparse(chunk) and not hasattr(chunk, "row_bytes") for chunk in arrays.values()):
            raise StoreError(
                "the Dask array has sparse chunks but declares dense ones; "
                "make it with meta=scipy.sparse.csr_array((0, 0), dtype=...)"
            )
        self.on_device = all(map(is_device_array, arrays.values()))

    def read(self, start: int, stop: int, out: np.ndarray | None = None) -> Array:
        first, last = self._ranges[bisect_right(self._ranges, start, key=itemgetter(0)) - 1]
        rows = self._arrays[first, last][start - first : None if stop == last else stop - first]
        if rows.shape[0] != stop - start or math.prod(rows.shape[1:]) != self._n_columns:
            raise StoreError(f"the Dask chunk at row {first} does not have the shape that its array declares")
        if is_sparse(rows):
            return rows
        if isinstance(rows, np.ma.MaskedArray):
            if np.ma.is_masked(rows) and self._dtype.kind != "f":
                raise StoreError(f"the Dask chunk at row {first} has masked integers: convert them to float")
            rows = rows.filled(np.nan if self._dtype.kind == "f" else 0)
        if not is_device_array(rows):
            rows = np.require(np.asarray(rows), requirements="A")  # one off the network may be misaligned
        return cast_exactly(rows, self._dtype, f"the Dask chunk at row {first}").reshape(-1, self._n_columns)


def batches(
    blocks: Sequence[int], chunk_of_block: np.ndarray, cost_of_chunk: Mapping[int, float], budget: int
) -> Iterator[tuple[Sequence[int], list[int]]]:
    """Cut a pass into runs that cost at most the budget or are one chunk. Each comes with its chunks."""
    chunks: list[int] = []
    start, spent = 0, 0.0
    for offset, chunk in enumerate(chunk_of_block[np.asarray(blocks, np.intp)].tolist()):
        if chunks and chunk == chunks[-1]:
            continue
        if spent and spent + cost_of_chunk[chunk] > budget:
            yield blocks[start:offset], chunks
            chunks, start, spent = [], offset, 0
        chunks.append(chunk)
        spent += cost_of_chunk[chunk]
    yield blocks[start:], chunks


def leading(chunks: Iterable[int], size_of_chunk: Mapping[int, int], budget: int) -> list[int]:
    """The first chunks, as far as they fit."""
    chosen = []
    for chunk in chunks:
        budget -= size_of_chunk[chunk]
        if budget < 0:
            break
        chosen.append(chunk)
    return chosen
