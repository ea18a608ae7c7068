"""Coordinates by the CF conventions. Stored ones are read as any array is, and xarray decodes them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import numpy as np

from daskkm.errors import InputError
from daskkm.inputs.boxes import Box, block_shape, shape_of
from daskkm.inputs.catalog import Field
from daskkm.inputs.cubes import Cube
from daskkm.inputs.messages import option, require
from daskkm.inputs.sources.grid import Grid
from daskkm.inputs.values import is_dask

_BLOCK_VALUES = 2**20  # a longer coordinate stays lazy, since the client holds nothing per row
_TIME_UNITS = re.compile(
    r"\s*(\w*sec(ond)?|min(ute)?|h(ou)?r|day|month|\w*year|[dhs]|m(?=s))s? +since +[-+]?\d", re.I
)
_NOT_COPIED = ("bounds", "coordinates", "grid_mapping")  # they name arrays that the labels may lack


def referred(attrs: Mapping[str, Any]) -> list[str]:
    """The coordinates that an array's attributes name."""
    return " ".join(str(attrs.get(name, "")) for name in _NOT_COPIED).split()


def in_reach(name: str, leaf: str) -> Iterator[str]:
    """The paths of this name in an array's group and in those above it."""
    folders = name.split("/")[:-1]
    return ("/".join([*folders[:depth], leaf]) for depth in range(len(folders), -1, -1))


def with_roles(
    arrays: Iterable[Field], attrs: Mapping[str, Any], above: Iterable[Callable[[str], Field | None]] = ()
) -> dict[str, Field]:
    """The arrays of a group with its coordinates marked, and with those that only the groups above have."""
    fields = {each.name: each for each in arrays}
    coordinates, missing = set(referred(attrs)), set()
    for name, each in fields.items():
        if each.named_dims and each.dims[: len(each.cell_shape)] == (name.rpartition("/")[2],):
            coordinates.add(name)
        for leaf in (*(each.named_dims or ()), *referred(each.attrs)):
            path = next((path for path in in_reach(name, leaf) if path in fields), None)
            if path is None and "/" not in leaf:
                missing.add(leaf)
            elif leaf not in each.dims:
                coordinates.add(path or leaf)
    fields |= {name: replace(fields[name], role="coordinate") for name in coordinates & fields.keys()}
    groups = iter(above)
    while missing and (find := next(groups, None)):
        found = {leaf: outer for leaf in sorted(missing) if (outer := find(leaf)) is not None}
        fields |= {leaf: replace(each, name=leaf, role="inherited") for leaf, each in found.items()}
        missing -= found.keys()
    return fields


def coordinates_of(array: Field, fields: Mapping[str, Field], dims: Iterable[str]) -> dict[str, Field]:
    """The nearest of each name, in the array's group or above, that lie along these of its dimensions."""
    sizes, found = {dim: array.sizes.get(dim) for dim in dims}, {}
    for path in sorted(fields, key=len):
        each, (folder, slash, leaf) = fields[path], path.rpartition("/")
        fits = all(sizes.get(dim) == length for dim, length in zip(each.dims, each.cell_shape, strict=False))
        is_usable = (
            each.role in ("coordinate", "inherited") and each.dtype is not None and each.dtype.kind != "V"
        )
        if (
            is_usable
            and (each.named_dims or not each.shape)
            and fits
            and array.name.startswith(folder + slash)
        ):
            found[leaf] = each
    return found


def stored_cube(array: Field, dims: tuple[str, ...], coordinates: Mapping[str, Field], subject: str) -> Cube:
    xarray = require("xarray", "xarray", f"the cube {subject}")
    decoded = {name: _decode(xarray, name, each, _values(each)) for name, each in coordinates.items()}
    lazy = {name: values for name, values in decoded.items() if values.chunks}
    coords = xarray.Coordinates({name: values for name, values in decoded.items() if name not in lazy})
    coords = coords.assign(xarray.Coordinates(lazy, indexes={}))
    mapping = str(array.attrs.get("grid_mapping"))
    return Cube(
        dims, tuple(array.sizes[dim] for dim in dims), coords, mapping if mapping in decoded else None
    )


def labels_along(array: Field, dim: str, fields: Mapping[str, Field]) -> tuple[tuple[str, ...] | None, bool]:
    """One label for each position along the feature dimension, and whether the labels are names."""
    found = {leaf: _whole(each) for leaf, each in coordinates_of(array, fields, [dim]).items() if each.shape}
    if dim in found and all(isinstance(value, str) for value in found[dim]):
        return tuple(map(str, found[dim])), True
    is_stacked = dim in found and isinstance(found[dim][0], tuple)
    lists = [
        as_labels(found[leaf]) for leaf in sorted(found, key=dim.__ne__) if not (is_stacked and leaf == dim)
    ]
    titles = array.attrs.get("long_name")
    if isinstance(titles, tuple | list):  # rioxarray's, for all the bands of a file
        by_number = {str(number): str(title) for number, title in enumerate(titles, 1)}
        numbers = as_labels(found["band"]) if "band" in found else []
        numbers = numbers if numbers and by_number.keys() >= {*numbers} else list(by_number)
        lists[:0] = [[by_number[number] for number in numbers]] * (len(numbers) == array.sizes[dim])
    # A count says least, as bands are numbered again. A stack's levels are distinct only together.
    counts = [{str(first + at) for at in range(array.sizes[dim])} for first in (0, 1)]
    joined = [" ".join(labels) for labels in zip(*lists, strict=True)]
    candidates = [*sorted(lists, key=lambda labels: set(labels) in counts), joined]
    return next((tuple(each) for each in candidates if 0 < len(set(each)) == len(each)), None), False


def as_labels(values: np.ndarray) -> list[str]:
    """Text that is the same for a coordinate in any type or unit."""
    if values.dtype.kind == "M":
        return np.datetime_as_string(values, unit="auto").tolist()
    if values.dtype.kind == "m":
        values = values / np.timedelta64(1, "s")
    if values.dtype.kind == "f":
        return [str(int(value) if value.is_integer() else np.float32(value)) for value in values.tolist()]
    return [
        each.decode(errors="backslashreplace") if isinstance(each, bytes) else str(each) for each in values
    ]


def stands_for_times(array: Field) -> bool:
    is_duration = str(array.attrs.get("dtype")).startswith("timedelta64")
    is_dated = bool(_TIME_UNITS.match(str(array.attrs.get("units"))))
    return array.dtype is not None and array.dtype.kind in "iuf" and (is_duration or is_dated)


def time_decoder(array: Field) -> tuple[Callable[[np.ndarray], np.ndarray], np.dtype] | None:
    """What turns a column of stored numbers into times or durations, if xarray can, and their type."""
    if not stands_for_times(array):
        return None
    dtype = _as_times(array.attrs, np.ones(1, array.dtype)).dtype
    return (partial(_checked_times, dict(array.attrs)), dtype) if dtype.kind in "MmO" else None


def joined_characters(characters: np.ndarray) -> np.ndarray:
    """Each byte was read alone, so those of a longer UTF-8 character came as escapes."""
    rows = (
        b"".join(bytes.fromhex(each[2:]) if len(each) > 1 else each.encode() for each in as_labels(row))
        for row in characters
    )
    return np.array([row.rstrip().decode(errors="backslashreplace") for row in rows], object)


def _whole(array: Field) -> np.ndarray:
    opened, box = array.open(), (slice(None),) * len(array.shape)
    values = opened.compute(scheduler="synchronous") if is_dask(opened) else _Sliced(opened)[box]
    if array.is_characters:
        return joined_characters(values)
    return _as_times(array.attrs, values) if stands_for_times(array) else values


def _as_times(attrs: Mapping[str, Any], values: np.ndarray) -> np.ndarray:
    xarray = require("xarray", "xarray", f"reading times in {attrs.get('units')!r}")
    coder = xarray.coders.CFDatetimeCoder(time_unit="us")  # nanoseconds end in 2262
    return _decode(
        xarray, "", Field("", values.dtype, tuple, values.shape, None, attrs), values, coder
    ).values


def _checked_times(attrs: Mapping[str, Any], numbers: np.ndarray) -> np.ndarray:
    times = _as_times(attrs, numbers[:, 0])
    if times.dtype.kind not in "MmO":
        raise InputError(
            f"some times in {attrs['units']!r} are out of range; "
            f"pip install cftime, or take the numbers with {option('decode', False)}"
        )
    return times


def _decode(xarray: Any, name: str, array: Field, values: Any, decode_times: object = True) -> Any:
    dims = array.dims[: len(array.cell_shape)]
    if array.is_characters and is_dask(values):
        values = values.rechunk({1: -1}).map_blocks(joined_characters, drop_axis=1, meta=np.empty(0, object))
    elif array.is_characters:
        values = joined_characters(values)
    # CF allows no gaps along a dimension, where Zarr's default fill would turn 0 into NaN.
    may_have_gaps = dims != (name,) and np.dtype(array.dtype).kind in "iuf"
    attrs = {
        key: value
        for key, value in array.attrs.items()
        if key not in _NOT_COPIED and (not key.startswith("_") or (key == "_FillValue" and may_have_gaps))
    }
    stored = xarray.Dataset({"stored values": (dims, values, attrs)})
    try:
        decoded = xarray.decode_cf(stored, concat_characters=False, decode_times=decode_times)
    except (ValueError, OverflowError, ImportError):  # as for "months since": the numbers and units stay
        decoded = xarray.decode_cf(stored, concat_characters=False, decode_times=False)
    return decoded["stored values"].variable


def _values(array: Field) -> Any:
    if not array.shape:
        return array.open()
    sliced = _Sliced(array.open())
    if prod(array.shape) <= _BLOCK_VALUES:
        return sliced[(slice(None),) * sliced.ndim]
    import dask.array as da

    chunks = block_shape(array.shape, sliced.grid.chunks, _BLOCK_VALUES)
    meta = np.empty((0,) * sliced.ndim, sliced.dtype)
    # Each read closes the file, so threads take turns.
    return da.from_array(sliced, chunks, name=False, fancy=False, meta=meta, lock=True)


class _Sliced:
    """A grid as Dask takes an array."""

    def __init__(self, grid: Grid) -> None:
        self.grid, self.shape, self.ndim = grid, grid.shape, len(grid.shape)
        self.dtype = np.dtype(object) if grid.dtype.kind in "OST" else grid.dtype.newbyteorder("=")

    def __getitem__(self, index: Box) -> np.ndarray:
        box = tuple(slice(*part.indices(length)[:2]) for part, length in zip(index, self.shape, strict=True))
        out = np.empty(shape_of(box), self.dtype)
        try:
            self.grid.read(box, out)
        finally:
            self.grid.close()
        return out
