"""The coordinates of a stored cube, read with the same checks as its values and decoded by xarray."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from daskkm.inputs.boxes import Box, Shape, block_shape, shape_of
from daskkm.inputs.cube.variables import Variable
from daskkm.inputs.grid import Grid
from daskkm.inputs.opened import OpenedInput, require

_BLOCK_VALUES = 2**20  # a longer coordinate stays lazy, since the client holds nothing per row
_NOT_COPIED = ("bounds", "coordinates", "grid_mapping")  # they name arrays that the labels may lack


def with_stored_coordinates(
    table: OpenedInput, found: Mapping[str, Variable], mapping: object
) -> OpenedInput:
    """Give the table's cube these coordinates, and the grid mapping of this name if it is one of them."""
    if table.cube is None:
        return table
    xarray = require("xarray", "xarray", f"the cube {table.description}")
    decoded = {name: _decode(xarray, name, variable) for name, variable in found.items()}
    lazy = {name: values for name, values in decoded.items() if values.chunks}
    coords = xarray.Coordinates({name: values for name, values in decoded.items() if name not in lazy})
    coords = coords.assign(xarray.Coordinates(lazy, indexes={}))
    grid_mapping = mapping if isinstance(mapping, str) and mapping in decoded else None
    return replace(table, cube=replace(table.cube, coords=coords, grid_mapping=grid_mapping))


def _decode(xarray: Any, name: str, variable: Variable) -> Any:
    # CF allows no gaps along a dimension, where Zarr's default fill would turn 0 into NaN.
    may_have_gaps = variable.dims != (name,) and variable.dtype.kind in "iuf"
    attrs = {
        key: value
        for key, value in variable.attrs.items()
        if key not in _NOT_COPIED and (not key.startswith("_") or (key == "_FillValue" and may_have_gaps))
    }
    stored = xarray.Dataset({"stored values": (variable.dims or (), _values(variable), attrs)})
    try:
        return xarray.decode_cf(stored, concat_characters=False)["stored values"].variable
    except (ValueError, OverflowError):  # such as "months since": the numbers and their units stay
        return xarray.decode_cf(stored, concat_characters=False, decode_times=False)["stored values"].variable


def _values(variable: Variable) -> Any:
    if not variable.shape:
        return variable.load()
    array = _Sliced(variable.load())
    if prod(array.shape) <= _BLOCK_VALUES:
        return array[tuple(slice(0, length) for length in array.shape)]
    import dask.array as da

    chunks = block_shape(array.shape, array.grid.chunks, _BLOCK_VALUES)
    return da.from_array(
        array, chunks, name=False, fancy=False, meta=np.empty((0,) * array.ndim, array.dtype)
    )


class _Sliced:
    """A grid as Dask takes an array."""

    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        self.shape: Shape = grid.shape
        self.ndim = len(grid.shape)
        self.dtype = np.dtype(object) if grid.dtype.kind in "OST" else grid.dtype.newbyteorder("=")

    def __getitem__(self, index: Box) -> np.ndarray:
        box = tuple(slice(*part.indices(length)[:2]) for part, length in zip(index, self.shape, strict=True))
        out = np.empty(shape_of(box), self.dtype)
        try:
            self.grid.read(box, out)
        finally:
            self.grid.close()
        return out
