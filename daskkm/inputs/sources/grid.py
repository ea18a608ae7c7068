"""Rows from N-dimensional arrays, which may lie in chunks: a table, a cube, or several variables."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from daskkm.errors import InputError
from daskkm.files.digests import digest
from daskkm.inputs.boxes import Box, Shape, block_shape, boxes, cover, edges_of, shape_of
from daskkm.inputs.decoding import AS_STORED, Decoding
from daskkm.inputs.sources.base import Absent, BaseSource, Values, total_absent
from daskkm.inputs.values import cast_exactly, chunk_like, row_dtype
from daskkm.protocols import center_dtype

_MAX_CHUNKS = 2**28
_DASK_BLOCK_BYTES = 32 * 2**20


class Grid(ABC):
    """A picklable array of any rank, read a box at a time."""

    in_memory = is_remote = False
    missing: np.ndarray | None = None  # if chunks were never written, a bit for each, packed along axis 0
    fill: Any = 0  # what such a chunk reads as

    def __init__(self, name: str, shape: Shape, dtype: np.dtype, chunks: Shape | None = None) -> None:
        self.name, self.shape, self.dtype, self.chunks = name, shape, dtype, chunks or (1,) * len(shape)
        if chunks and prod(cover(shape, chunks)) > _MAX_CHUNKS:
            raise InputError(f"{name} has more than {_MAX_CHUNKS:,} chunks; store it in larger ones")

    @abstractmethod
    def read(self, box: Box, out: np.ndarray) -> None:
        """Fill ``out``, which may have any strides and a wider type."""

    def overhead_bytes(self, box: Shape) -> int:
        """The most that reading one of the boxes that tile the array takes, or keeps for the next."""
        return 0 if self.in_memory else 2 * prod(box) * self.dtype.itemsize

    @abstractmethod
    def fingerprint(self) -> str: ...

    def lacks(self, chunk: Shape) -> bool:
        return self.missing is not None and self.missing[chunk[0] // 8, *chunk[1:]] & 128 >> chunk[0] % 8 > 0

    def chunk_name(self, chunk: Shape) -> str:
        return f"{self.name} at {tuple(at * length for at, length in zip(chunk, self.chunks, strict=True))}"

    def close(self) -> None:  # noqa: B027 (not every grid holds something open)
        """Give up open files and buffers. A later read opens them again."""


class Layer:
    """A grid that supplies one feature of each row, or as many as its feature axis is long."""

    def __init__(self, grid: Grid, axes: Shape, decoding: Decoding = AS_STORED, omits: bool = False) -> None:
        """``axes`` says where each axis of the grid lies among those of the rows. The features' is -1."""
        self.grid, self.axes, self.decoding, self.absent = grid, axes, decoding, Absent()
        if grid.missing is not None:
            missing = np.unpackbits(grid.missing, axis=0)
            first = tuple(map(int, np.unravel_index(missing.argmax(), missing.shape)))
            self.absent = Absent(int(missing.sum()), grid.chunk_name(first))
        self.omits = omits and grid.missing is not None  # such chunks then read as NaN

    def fills_with_gaps(self, nodata: float | None) -> bool:
        fill = np.full(1, self.grid.fill, float)
        return bool(fill[0] == nodata or np.isnan(self.decoding.apply(fill)[0]))

    def dtype(self, text: bool) -> np.dtype:
        decoded = self.decoding.dtype(row_dtype(self.grid.dtype, self.grid.name, text))
        return decoded if not self.omits or decoded.kind == "f" else center_dtype(decoded)

    @property
    def width(self) -> int:
        return self.grid.shape[self.axes.index(-1)] if -1 in self.axes else 1

    def along_rows(self, lengths: Shape) -> Shape:
        return tuple(length for axis, length in sorted(zip(self.axes, lengths, strict=True)) if axis >= 0)

    def read(self, box: Box, out: np.ndarray) -> None:
        """Fill ``out``, whose shape is the box's and then the width."""
        box = (*box, slice(0, self.width))
        view = (out if -1 in self.axes else out[..., 0]).transpose(self.axes)
        box = tuple(box[axis] for axis in self.axes)
        self.grid.read(box, view)
        self.decoding.apply(out)
        for part in chunk_parts(self.grid.shape, self.grid.chunks, box, view) if self.omits else ():
            if self.grid.lacks(part.chunk):
                part.out[...] = np.nan


class GridSource(BaseSource):
    """A ``Source`` whose features are those of its layers, side by side."""

    def __init__(self, layers: Sequence[Layer], text: bool = False) -> None:
        self._layers, first, self.absent = layers, layers[0], total_absent(each.absent for each in layers)
        self.parts = [layer.grid for layer in layers]
        self.row_shape = first.along_rows(first.grid.shape)
        self._row_chunks = first.along_rows(first.grid.chunks)
        self.shape = (prod(self.row_shape), sum(layer.width for layer in layers))
        self.dtype = np.result_type(*(layer.dtype(text) for layer in layers))
        self.in_memory = all(grid.in_memory for grid in self.parts)
        self.is_remote = any(grid.is_remote for grid in self.parts)

    def block_edges(self, target_rows: int) -> np.ndarray:
        return edges_of(self.row_shape, block_shape(self.row_shape, self._row_chunks, target_rows))

    def read(self, start: int, stop: int, out: np.ndarray | None = None) -> np.ndarray:
        if out is None:
            out = np.empty((stop - start, self.shape[1]), self.dtype)
        row = 0
        for box in boxes(self.row_shape, start, stop):
            count = prod(shape_of(box))
            view = out[row : row + count].reshape(*shape_of(box), self.shape[1])
            column = 0
            for layer in self._layers:
                layer.read(box, view[..., column : column + layer.width])
                column += layer.width
            row += count
        return out

    def read_overhead_bytes(self, rows: int) -> int:
        block = block_shape(self.row_shape, (1,) * len(self.row_shape), rows)
        masks = max(rows * layer.width if layer.decoding != AS_STORED else 0 for layer in self._layers)
        return masks + sum(
            layer.grid.overhead_bytes(tuple((*block, layer.width)[axis] for axis in layer.axes))
            for layer in self._layers
        )

    def fingerprint(self) -> str:
        layers = [(each.grid.fingerprint(), each.axes, each.decoding) for each in self._layers]
        return digest(layers, *["omit"] * any(each.omits for each in self._layers))


def dask_rows(arrays: list[Values], axes: list[Shape], decodings: list[Decoding], text: bool) -> Values:
    """What ``GridSource`` gives, for layers that are Dask arrays."""
    import dask.array as da

    layers = []
    for array, places, decoding in zip(arrays, axes, decodings, strict=True):
        if -1 not in places:
            array, places = array[..., None], (*places, -1)
        if places != (*range(array.ndim - 1), -1):
            array = da.moveaxis(array, range(array.ndim), places)
        dtype = decoding.dtype(row_dtype(array.dtype, "the array", text))
        if decoding != AS_STORED or dtype != array.dtype:
            meta = chunk_like(array).astype(dtype)
            array = array.map_blocks(_decode_block, decoding, dtype, dtype=dtype, meta=meta)
        layers.append(array)
    cube = da.concatenate(layers, axis=-1) if layers[1:] else layers[0]
    if cube.ndim == 2:
        return cube
    # Chunks that are runs in C order make the reshape a matter of each chunk alone.
    width = cube.shape[-1]
    block = block_shape(cube.shape[:-1], cube.chunksize[:-1], _DASK_BLOCK_BYTES // (width * cube.itemsize))
    return cube.rechunk((*block, width), method="tasks").reshape(-1, width)


def _decode_block(block: np.ndarray, decoding: Decoding, dtype: np.dtype) -> np.ndarray:
    return decoding.apply(cast_exactly(block, dtype, "a Dask chunk").copy())


class ChunkPart(NamedTuple):
    """The part of one chunk that a read needs."""

    chunk: Shape  # its coordinates
    box: Box  # within the chunk
    out: np.ndarray
    chunk_size: int  # values of the chunk that lie inside the array


def chunk_parts(shape: Shape, chunks: Shape, box: Box, out: np.ndarray) -> list[ChunkPart]:
    axes = []
    for part, chunk, total in zip(box, chunks, shape, strict=True):
        cuts = []
        for index in range(part.start // chunk, -(-part.stop // chunk)):
            low, high = max(part.start, index * chunk), min(part.stop, (index + 1) * chunk)
            inside = slice(low - index * chunk, high - index * chunk)
            target = slice(low - part.start, high - part.start)
            cuts.append((index, inside, target, min(chunk, total - index * chunk)))
        axes.append(cuts)
    parts = (zip(*cuts, strict=True) for cuts in product(*axes))
    return [ChunkPart(at, within, out[target], prod(lengths)) for at, within, target, lengths in parts]


@dataclass
class _Kept:
    unread: int  # values that no read has taken yet
    chunk: np.ndarray | None = None
    decoding: threading.Lock = field(default_factory=threading.Lock)


class ChunkCache:
    """Keeps partly read chunks, so that a split chunk is decoded once a pass. It pickles empty."""

    def __init__(self) -> None:
        self._capacity = 0
        self._lock = threading.Lock()
        self._kept: dict[Shape, _Kept] = {}
        self._reads: list[set[Shape]] = []

    def __reduce__(self) -> tuple[object, ...]:
        return ChunkCache, ()

    @contextmanager
    def reading(self, parts: list[ChunkPart], share: int) -> Iterator[None]:
        """Shield the chunks that one read needs: plain LRU would drop each just before its turn.

        The cache holds at most ``share`` chunks for each of the reads that have run at once.
        """
        with self._lock:
            self._reads.append(keys := {part.chunk for part in parts})
            self._capacity = max(self._capacity, share * len(self._reads))
        try:
            yield
        finally:
            with self._lock:
                self._reads.remove(keys)

    def copy(self, part: ChunkPart, decode: Callable[[], np.ndarray]) -> np.ndarray:
        """Fill the part's target, and return its values. The chunk goes once all of it has been used."""
        with self._lock:
            kept = self._kept.pop(part.chunk, None) or _Kept(part.chunk_size)
            kept.unread -= part.out.size
            if kept.unread > 0 and self._make_room():
                self._kept[part.chunk] = kept
        with kept.decoding:
            kept.chunk = decode() if kept.chunk is None else kept.chunk
        part.out[...] = values = kept.chunk[part.box]
        return values

    def _make_room(self) -> bool:
        if len(self._kept) < self._capacity:
            return True
        oldest = next((key for key in self._kept if not any(key in keys for keys in self._reads)), None)
        return oldest is not None and self._kept.pop(oldest) is not None
