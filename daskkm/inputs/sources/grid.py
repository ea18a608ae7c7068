"""Rows from N-dimensional arrays: a table, a cube with a feature axis, or several variables."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from daskkm.files.digests import digest
from daskkm.inputs.boxes import Box, Shape, block_shape, boxes, edges_of, shape_of
from daskkm.inputs.decoding import Decoding
from daskkm.inputs.sources.base import Absent, BaseSource, total_absent
from daskkm.inputs.sources.reuse import chunk_parts
from daskkm.inputs.values import cast_exactly, chunk_like, row_dtype
from daskkm.protocols import center_dtype

if TYPE_CHECKING:
    import dask.array as da

MAX_CHUNKS = 2**28
_DASK_BLOCK_BYTES = 32 * 2**20


class Grid(ABC):
    """A picklable array of any rank, read a box at a time."""

    name: str
    shape: Shape
    chunks: Shape
    dtype: np.dtype
    in_memory = False
    is_remote = False
    fill: Any = 0  # what a chunk that was never written reads as

    @abstractmethod
    def read(self, box: Box, out: np.ndarray) -> None:
        """Fill ``out``, which may have any strides and a wider type."""

    @abstractmethod
    def overhead_bytes(self, box: Shape) -> int:
        """The most that reading one of the boxes that tile the array takes, or keeps for the next."""

    @abstractmethod
    def fingerprint(self) -> str: ...

    def absent_chunks(self) -> np.ndarray | None:
        """True for each chunk that was never written. None if all were."""
        return None

    def chunk_name(self, chunk: Shape) -> str:
        return f"{self.name} at {tuple(at * length for at, length in zip(chunk, self.chunks, strict=True))}"

    def count_absent(self, absent: np.ndarray | None) -> Absent:
        if absent is None:
            return Absent()
        first = tuple(map(int, np.unravel_index(absent.argmax(), absent.shape)))
        return Absent(int(absent.sum()), self.chunk_name(first))

    def close(self) -> None:  # noqa: B027 (not every grid holds something open)
        """Give up open files and buffers. A later read opens them again."""


@dataclass(frozen=True, eq=False)
class Layer:
    """A grid that supplies one feature of each row, or as many as its feature axis is long."""

    grid: Grid
    axes: Shape  # for each axis of the grid, its place among the row axes; -1 for the features
    decoding: Decoding = Decoding()  # noqa: RUF009 (it is immutable)
    omitted: np.ndarray | None = None  # True for each chunk that reads as NaN

    def dtype(self, text: bool) -> np.dtype:
        decoded = self.decoding.dtype(row_dtype(self.grid.dtype, self.grid.name, text))
        return decoded if self.omitted is None or decoded.kind == "f" else center_dtype(decoded)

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
        if self.omitted is not None:
            for part in chunk_parts(self.grid.shape, self.grid.chunks, box, view):
                if self.omitted[part.chunk]:
                    part.out[...] = np.nan


class GridSource(BaseSource):
    """A ``Source`` whose features are those of its layers, side by side."""

    def __init__(self, layers: Sequence[Layer], text: bool = False) -> None:
        self._layers = tuple(layers)
        first = layers[0]
        self.row_shape = first.along_rows(first.grid.shape)
        self._row_chunks = first.along_rows(first.grid.chunks)
        self.shape = (prod(self.row_shape), sum(layer.width for layer in layers))
        self.dtype = np.result_type(*(layer.dtype(text) for layer in layers))
        self.in_memory = all(layer.grid.in_memory for layer in layers)
        self.is_remote = any(layer.grid.is_remote for layer in layers)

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
        masks = max(rows * layer.width if layer.decoding != Decoding() else 0 for layer in self._layers)
        return masks + sum(
            layer.grid.overhead_bytes(tuple((*block, layer.width)[axis] for axis in layer.axes))
            for layer in self._layers
        )

    def fingerprint(self) -> str:
        return digest(
            [
                (
                    each.grid.fingerprint(),
                    each.axes,
                    each.decoding,
                    *(() if each.omitted is None else ["omit"]),
                )
                for each in self._layers
            ]
        )

    def absent(self) -> Absent:
        return total_absent(layer.grid.count_absent(layer.grid.absent_chunks()) for layer in self._layers)

    def close(self) -> None:
        for layer in self._layers:
            layer.grid.close()


class DecodedColumn(BaseSource):
    """A column that is stored in another form, such as times as days since 2000."""

    def __init__(
        self, stored: BaseSource, decode: Callable[[np.ndarray], np.ndarray], dtype: np.dtype
    ) -> None:
        self._stored, self._decode = stored, decode
        self.shape, self.dtype, self.in_memory = (stored.shape[0], 1), dtype, stored.in_memory

    def read(self, start: int, stop: int, out: np.ndarray | None = None) -> np.ndarray:
        out = np.empty((stop - start, 1), self.dtype) if out is None else out
        out[:, 0] = self._decode(self._stored.read(start, stop))
        return out

    def read_overhead_bytes(self, rows: int) -> int:
        return self._stored.read_overhead_bytes(rows)

    def fingerprint(self) -> str:
        return self._stored.fingerprint()

    def close(self) -> None:
        self._stored.close()


def dask_rows(arrays: list[da.Array], axes: list[Shape], decodings: list[Decoding], text: bool) -> da.Array:
    """What ``GridSource`` gives, for layers that are Dask arrays."""
    import dask.array as da

    layers = []
    for array, places, decoding in zip(arrays, axes, decodings, strict=True):
        if -1 not in places:
            array, places = array[..., None], (*places, -1)
        array = da.moveaxis(array, range(array.ndim), places)
        dtype = decoding.dtype(row_dtype(array.dtype, "the array", text))
        if decoding != Decoding() or dtype != array.dtype:
            array = array.rechunk({-1: -1})  # a scale may be one for each feature
            meta = chunk_like(array).astype(dtype)
            array = array.map_blocks(_decode_block, decoding, dtype, dtype=dtype, meta=meta)
        layers.append(array)
    cube = da.concatenate(layers, axis=-1)
    if cube.ndim == 2:
        return cube
    # Chunks that are runs in C order make the reshape a matter of each chunk alone.
    width = cube.shape[-1]
    block = block_shape(cube.shape[:-1], cube.chunksize[:-1], _DASK_BLOCK_BYTES // (width * cube.itemsize))
    return cube.rechunk((*block, width), method="tasks").reshape(-1, width)


def _decode_block(block: np.ndarray, decoding: Decoding, dtype: np.dtype) -> np.ndarray:
    return decoding.apply(cast_exactly(block, dtype, "a Dask chunk").copy())
