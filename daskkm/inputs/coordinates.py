"""Coordinates by the CF conventions. Stored ones are read as any array is, and xarray decodes them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from daskkm.files.digests import digest
from daskkm.inputs.boxes import Box, block_shape, shape_of
from daskkm.inputs.catalog import Field
from daskkm.inputs.cubes import Cube
from daskkm.inputs.messages import require
from daskkm.inputs.sources.grid import Grid
from daskkm.inputs.values import is_dask

_BLOCK_VALUES = 2**20  # a longer coordinate stays lazy, since the client holds nothing per row
_TIME = re.compile(
    r"\s*(\w*sec(ond)?|min(ute)?|h(ou)?r|day|month|\w*year|[dhs]|m(?=s))s? +since +[-+]?\d", re.I
)
_NOT_COPIED = ("bounds", "coordinates", "grid_mapping")  # they name arrays that the labels may lack

Labels = tuple[str, ...] | None


def with_roles(arrays: Iterable[Field], attrs: Mapping[str, Any]) -> dict[str, Field]:
    """The arrays of a group, with those marked that a dimension or an attribute names as coordinates."""
    fields = {each.name: each for each in arrays}
    every = (attrs, *(each.attrs for each in fields.values()))
    named = {leaf for own in every for key in _NOT_COPIED for leaf in str(own.get(key, "")).split()}
    for path, each in fields.items():
        leaf = path.rpartition("/")[2]
        if {leaf, path} & named or (each.named_dims and [*each.sizes] == [leaf]):
            fields[path] = replace(each, role="coordinate")
    return fields


def coordinates_of(array: Field, fields: Mapping[str, Field], sizes: Mapping[str, int]) -> dict[str, Field]:
    """The nearest of each name, in the array's group or above, that lie along these of its dimensions."""
    found = {}
    for path in sorted(fields, key=len):
        each, (folder, slash, leaf) = fields[path], path.rpartition("/")
        is_plain = each.dtype is not None and each.dtype.kind != "V"
        fits = (each.named_dims or not each.shape) and each.sizes.items() <= sizes.items()
        if each.role != "data" and is_plain and fits and array.name.startswith(folder + slash):
            found[leaf] = each
    return found


def stored_cube(array: Field, sizes: Mapping[str, int], fields: Mapping[str, Field], subject: str) -> Cube:
    xarray = require("xarray", "xarray", f"the cube {subject}")
    decoded = {name: _decoded(each, name) for name, each in coordinates_of(array, fields, sizes).items()}
    lazy = {name: values for name, values in decoded.items() if values.chunks}
    coords = xarray.Coordinates({name: values for name, values in decoded.items() if name not in lazy})
    coords = coords.assign(xarray.Coordinates(lazy, indexes={}))
    mapping = str(array.attrs.get("grid_mapping"))
    return Cube(tuple(sizes), tuple(sizes.values()), coords, mapping if mapping in decoded else None)


def feature_labels(
    arrays: Sequence[Field], dim: str | None, fields: Mapping[str, Field]
) -> tuple[Labels, Labels]:
    """The features' names if they have any, or else their coordinates."""
    if dim is None:
        return tuple(each.name for each in arrays), None
    if len(arrays) == 1:
        return (arrays[0].labels(), None) if arrays[0].labels else _labels_along(arrays[0], dim, fields)
    joined: list[str] = []
    for each in arrays:
        names, coords = _labels_along(each, dim, fields) if dim in each.dims else (None, None)
        joined += [f"{each.name} {label}" for label in names or coords or range(each.sizes.get(dim, 1))]
    return None, tuple(joined)


def _labels_along(array: Field, dim: str, fields: Mapping[str, Field]) -> tuple[Labels, Labels]:
    length = array.sizes[dim]
    along = coordinates_of(array, fields, {dim: length})
    found = {leaf: _whole(each) for leaf, each in along.items() if each.shape}
    if dim in found and all(isinstance(value, str) for value in found[dim]):
        return tuple(map(str, found[dim])), None
    if dim in found and isinstance(found[dim][0], tuple):  # a stack, whose levels are there too
        del found[dim]
    lists = [as_labels(found[leaf]) for leaf in sorted(found, key=dim.__ne__)]
    if isinstance(titles := array.attrs.get("long_name"), tuple | list):  # rioxarray's, for a file's bands
        by_number = {str(number): str(title) for number, title in enumerate(titles, 1)}
        numbers = as_labels(found["band"]) if "band" in found else []
        numbers = numbers if numbers and by_number.keys() >= {*numbers} else list(by_number)
        lists[:0] = [[by_number[number] for number in numbers]] * (len(numbers) == length)
    # A count says least, as bands are numbered again. A stack's levels are distinct only together.
    counts = [{str(first + at) for at in range(length)} for first in (0, 1)] if lists else []
    joined = [" ".join(labels) for labels in zip(*lists, strict=True)]
    candidates = [*sorted(lists, key=lambda labels: set(labels) in counts), joined]
    return None, next((tuple(each) for each in candidates if 0 < len(set(each)) == len(each)), None)


def as_labels(values: np.ndarray) -> list[str]:
    """Text that is the same for a coordinate in any type or unit."""
    if values.dtype.kind == "M":
        return np.datetime_as_string(values, unit="auto").tolist()
    values = values / np.timedelta64(1, "s") if values.dtype.kind == "m" else values
    if values.dtype.kind == "f":
        return [str(int(value) if value.is_integer() else np.float32(value)) for value in values.tolist()]
    return [
        each.decode(errors="backslashreplace") if isinstance(each, bytes) else str(each) for each in values
    ]


def holds_times(array: Field) -> bool:
    """Whether its numbers stand for times or durations."""
    is_duration = str(array.attrs.get("dtype")).startswith("timedelta64")
    is_dated = bool(_TIME.match(str(array.attrs.get("units"))))
    return (is_duration or is_dated) and array.dtype is not None and array.dtype.kind in "iuf"


def _whole(array: Field) -> np.ndarray:
    values = _decoded(array).data if array.is_characters or holds_times(array) else _values(array)
    return values.compute(scheduler="synchronous") if is_dask(values) else values


def _decoded(array: Field, name: str = "") -> Any:
    xarray = require("xarray", "xarray", f"decoding {array.name!r}")
    # CF allows no gaps along a dimension, where Zarr's default fill would turn 0 into NaN.
    fill = ["_FillValue"] if array.dims != (name,) and np.dtype(array.dtype).kind in "iuf" else []
    names = [key for key in array.attrs if key in fill or not (key in _NOT_COPIED or key.startswith("_"))]
    attrs = {key: array.attrs[key] for key in names} | ({"_Encoding": "utf-8"} if array.is_characters else {})
    stored = xarray.Dataset({"stored values": (array.dims, _values(array), attrs)})
    try:
        decoded = xarray.decode_cf(stored)
        return (decoded if decoded.chunksizes else decoded.load())["stored values"].variable
    except (ValueError, OverflowError, ImportError):  # as for "months since": the numbers and units stay
        stored["stored values"].attrs.pop("_Encoding", None)
        return xarray.decode_cf(stored, decode_times=False)["stored values"].variable


def _values(array: Field) -> Any:
    grid = array.open()
    if not isinstance(grid, Grid):  # one value, or a Dask array
        return grid
    sliced = _Sliced(grid)
    if prod(array.shape) <= _BLOCK_VALUES:
        return sliced[(slice(None),) * sliced.ndim]
    import dask.array as da

    chunks, name = block_shape(grid.shape, grid.chunks, _BLOCK_VALUES), digest(grid.name, grid.fingerprint())
    meta = np.empty((0,) * sliced.ndim, sliced.dtype)
    return da.from_array(sliced, chunks, name, lock=True, fancy=False, meta=meta)  # each read closes the file


class _Sliced:
    """A grid as Dask takes an array."""

    def __init__(self, grid: Grid) -> None:
        self.grid, self.shape, self.ndim = grid, grid.shape, len(grid.shape)
        is_text = grid.dtype.kind in "OST" and (grid.dtype, self.ndim) != ("S1", 2)
        self.dtype = np.dtype(object) if is_text else grid.dtype.newbyteorder("=")

    def __getitem__(self, index: Box) -> np.ndarray:
        box = tuple(slice(*part.indices(length)[:2]) for part, length in zip(index, self.shape, strict=True))
        with closing(self.grid):
            self.grid.read(box, out := np.empty(shape_of(box), self.dtype))
        return out
