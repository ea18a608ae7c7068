"""Rows from N-dimensional arrays: a table, a cube with a feature axis, or several variables."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Protocol

import numpy as np

from daskkm.files.digests import digest
from daskkm.inputs.boxes import Box, Shape, block_shape, boxes, edges_of, shape_of
from daskkm.inputs.nodata import Decoding
from daskkm.inputs.opened import Absent, row_dtype


class Grid(Protocol):
    """A picklable array of any rank, read a box at a time."""

    name: str
    shape: Shape
    chunks: Shape
    dtype: np.dtype
    in_memory: bool

    def read(self, box: Box, out: np.ndarray) -> None:
        """Fill ``out``, which may have any strides and a wider type."""

    def overhead_bytes(self, box: Shape) -> int:
        """The most that reading one of the boxes that tile the array takes, or keeps for the next."""

    def fingerprint(self) -> str: ...

    def survey(self) -> Absent: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class Layer:
    """A grid that supplies one feature of each row, or as many as its feature axis is long."""

    grid: Grid
    axes: Shape  # for each axis of the grid, its place among the row axes; -1 for the features
    decoding: Decoding

    @property
    def width(self) -> int:
        return self.grid.shape[self.axes.index(-1)] if -1 in self.axes else 1

    def along_rows(self, lengths: Shape) -> Shape:
        return tuple(length for axis, length in sorted(zip(self.axes, lengths, strict=True)) if axis >= 0)

    def read(self, box: Box, out: np.ndarray) -> None:
        """Fill ``out``, whose shape is the box's and then the width."""
        box = (*box, slice(0, self.width))
        view = (out if -1 in self.axes else out[..., 0]).transpose(self.axes)
        self.grid.read(tuple(box[axis] for axis in self.axes), view)
        self.decoding.apply(out)


class GridSource:
    """A ``Source`` whose features are those of its layers, side by side."""

    def __init__(self, layers: Sequence[Layer], text: bool = False) -> None:
        self._layers = tuple(layers)
        first = layers[0]
        self.row_shape = first.along_rows(first.grid.shape)
        self._row_chunks = first.along_rows(first.grid.chunks)
        self.shape = (prod(self.row_shape), sum(layer.width for layer in layers))
        self.dtype = np.result_type(
            *(layer.decoding.dtype(row_dtype(layer.grid.dtype, layer.grid.name, text)) for layer in layers)
        )
        self.is_boolean = all(layer.grid.dtype.kind == "b" for layer in layers)  # read as 0 and 1
        self.in_memory = all(layer.grid.in_memory for layer in layers)
        self.is_remote = any(getattr(layer.grid, "is_remote", False) for layer in layers)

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
        return digest([(layer.grid.fingerprint(), layer.axes, layer.decoding) for layer in self._layers])

    def survey(self) -> Absent:
        return total_absent([layer.grid.survey() for layer in self._layers])

    def close(self) -> None:
        for layer in self._layers:
            layer.grid.close()


def total_absent(surveys: Sequence[Absent]) -> Absent:
    first_key = next((each.first_key for each in surveys if each.count), None)
    return Absent(sum(each.count for each in surveys), first_key)
