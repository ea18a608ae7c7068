"""A cube's coordinates: stored ones are read with the same checks as its values, and decoded by xarray."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from daskkm.errors import InputError
from daskkm.inputs.boxes import Box, Shape, block_shape, shape_of
from daskkm.inputs.grid import Grid, GridSource
from daskkm.inputs.opened import Cube, OpenedInput, Values, is_dask, require

if TYPE_CHECKING:
    from daskkm.inputs.cube.variables import Variable

_BLOCK_VALUES = 2**20  # a longer coordinate stays lazy, since the client holds nothing per row
_TIME_UNITS = re.compile(
    r"\s*(\w*sec(ond)?|min(ute)?|h(ou)?r|day|month|\w*year|[dhs]|m(?=s))s? +since +[-+]?\d", re.I
)
_NOT_COPIED = ("bounds", "coordinates", "grid_mapping")  # they name arrays that the labels may lack


def with_stored_coordinates(
    table: OpenedInput, found: Mapping[str, Variable], mapping: object
) -> OpenedInput:
    """Give the table's cube these coordinates, and the grid mapping of this name if it is one of them."""
    if (cube := table.cube or (table.row_cube if find_spec("xarray") else None)) is None:
        return replace(table, row_cube=None)
    xarray = require("xarray", "xarray", f"the cube {table.description}")
    decoded = {name: _decode(xarray, name, variable, _values(variable)) for name, variable in found.items()}
    lazy = {name: values for name, values in decoded.items() if values.chunks}
    coords = xarray.Coordinates({name: values for name, values in decoded.items() if name not in lazy})
    coords = coords.assign(xarray.Coordinates(lazy, indexes={}))
    grid_mapping = mapping if isinstance(mapping, str) and mapping in decoded else None
    cube = replace(cube, coords=coords, grid_mapping=grid_mapping)
    return replace(table, cube=cube) if table.cube else replace(table, row_cube=cube)


def coordinate_values(variable: Variable) -> np.ndarray:
    """All of a 1-D coordinate, with times as times."""
    loaded = variable.load()
    whole = (slice(None),) * len(variable.shape)
    values = loaded.compute(scheduler="synchronous") if is_dask(loaded) else _Sliced(loaded)[whole]
    if values.ndim == 2:
        return np.array([text.encode() for text in _joined(values)], object)
    return values if time_dtype(variable) is None else _as_times(variable, values)


def is_characters(variable: Variable) -> bool:
    """NetCDF may store text as rows of characters."""
    return variable.dtype == "S1" and len(variable.shape) == 2


def _joined(characters: np.ndarray) -> np.ndarray:
    """Each byte was read alone, so those of a longer UTF-8 character came as escapes."""
    rows = (
        b"".join(bytes.fromhex(each[2:]) if len(each) > 1 else each.encode() for each in as_labels(row))
        for row in characters
    )
    return np.array([row.rstrip().decode(errors="backslashreplace") for row in rows], object)


def stands_for_times(variable: Variable) -> bool:
    is_duration = str(variable.attrs.get("dtype")).startswith("timedelta64")
    is_dated = bool(_TIME_UNITS.match(str(variable.attrs.get("units"))))
    return variable.dtype.kind in "iuf" and (is_duration or is_dated)


def time_dtype(variable: Variable) -> np.dtype | None:
    """The type of the times or durations that stored numbers stand for, if xarray can decode them."""
    if not stands_for_times(variable):
        return None
    dtype = _as_times(variable, np.ones(1, variable.dtype)).dtype
    return dtype if dtype.kind in "MmO" else None


def _as_times(variable: Variable, values: np.ndarray) -> np.ndarray:
    xarray = require("xarray", "xarray", f"reading times in {variable.attrs.get('units')!r}")
    coder = xarray.coders.CFDatetimeCoder(time_unit="us")  # nanoseconds end in 2262
    return _decode(xarray, "", replace(variable, dims=("row",)), values, decode_times=coder).values


class _DecodedColumn:
    """A ``Source`` over a column that is stored in another form."""

    def __init__(
        self, stored: GridSource, decode: Callable[[np.ndarray], np.ndarray], dtype: np.dtype
    ) -> None:
        self._stored, self._decode, self.dtype = stored, decode, dtype
        self.shape, self.row_shape, self.in_memory = (stored.shape[0], 1), stored.row_shape, stored.in_memory
        self.block_edges, self.read_overhead_bytes = stored.block_edges, stored.read_overhead_bytes
        self.fingerprint, self.survey, self.close = stored.fingerprint, stored.survey, stored.close

    def read(self, start: int, stop: int, out: np.ndarray | None = None) -> np.ndarray:
        out = np.empty((stop - start, 1), self.dtype) if out is None else out
        out[:, 0] = self._decode(self._stored.read(start, stop))
        return out


def text_column(characters: Values) -> Values:
    return (
        _joined_lazily(characters)
        if is_dask(characters)
        else _DecodedColumn(characters, _joined, np.dtype(object))
    )


def _joined_lazily(characters: Values) -> Values:
    return characters.rechunk({1: -1}).map_blocks(_joined, drop_axis=1, meta=np.empty(0, object))


def time_column(numbers: GridSource, variable: Variable, dtype: np.dtype) -> Values:
    """A column that is stored as numbers, such as days since 2000."""
    variable = replace(variable, load=tuple)  # a loader does not pickle
    return _DecodedColumn(numbers, partial(_checked_times, variable), dtype)


def _checked_times(variable: Variable, numbers: np.ndarray) -> np.ndarray:
    times = _as_times(variable, numbers[:, 0])
    if times.dtype.kind not in "MmO":
        raise InputError(
            f"some times in {variable.attrs['units']!r} are out of range; "
            "pip install cftime, or take the numbers with decode=False (--no-decode)"
        )
    return times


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


def positions_along(dim: str, wanted: np.ndarray, found: np.ndarray, subject: str) -> np.ndarray | None:
    """Where each of the rows' coordinates lies among those of another array. None if they are the same."""
    import pandas as pd

    rows, index = pd.Index(wanted), pd.Index(found)
    if index.equals(rows):
        return None
    positions = np.array([-1])
    if index.is_unique and wanted.dtype.kind in "iuf" and found.dtype.kind in "iuf":
        order = np.argsort(found)
        rounding = np.diff(found[order]).min() / 100 if len(found) > 1 else 1e-6 * abs(float(found[0]))
        nearest = pd.Index(found[order], dtype=float).get_indexer(
            rows.astype(float), "nearest", tolerance=float(rounding)
        )
        positions = np.where(nearest < 0, -1, order[nearest])
    elif index.is_unique:
        positions = index.get_indexer(rows)
    if (positions < 0).any():
        raise InputError(
            f"the coordinate {dim!r} of {subject} does not match that of the rows; "
            "reindex it, or pass plain values to match by position"
        )
    return None if np.array_equal(positions, np.arange(len(found))) else positions


def dimension_coordinates(cube: Cube) -> dict[str, np.ndarray]:
    coords = require("xarray", "xarray", "matching coordinates").Dataset(coords=cube.coords).coords
    return {dim: coords[dim].values for dim in cube.dims if dim in coords}


def check_same_order(rows: Mapping[str, np.ndarray], other: Mapping[str, np.ndarray], subject: str) -> None:
    """A stored array is read in place, so its coordinates must run as the rows' do."""
    for dim in rows.keys() & other.keys():
        if positions_along(dim, rows[dim], other[dim], subject) is not None:
            raise other_order(dim, subject)


def other_order(dim: str, subject: str) -> InputError:
    return InputError(
        f"the coordinate {dim!r} of {subject} runs in another order than that of the rows; "
        "open it with xarray and pass a DataArray over the rows' dimensions, which is aligned"
    )


def warn_of_other_crs(rows: Cube, other: Cube, subject: str) -> None:
    """Tiles of neighbouring UTM zones have equal coordinates. Only GDAL can tell if two WKT texts agree."""
    if rows.crs_wkt and other.crs_wkt and rows.crs_wkt != other.crs_wkt and find_spec("rasterio"):
        from rasterio.crs import CRS

        ours, theirs = (CRS.from_user_input(cube.crs_wkt) for cube in (rows, other))
        if ours != theirs:
            warnings.warn(
                f"the CRS of {subject} is {theirs}, but that of the rows is {ours}; "
                "equal coordinates are taken as the same place",
                stacklevel=1,
            )


def _decode(xarray: Any, name: str, variable: Variable, values: Values, decode_times: object = True) -> Any:
    if is_characters(variable):
        variable = replace(variable, dims=(variable.dims or ())[:1])
        values = _joined_lazily(values) if is_dask(values) else _joined(values)
    # CF allows no gaps along a dimension, where Zarr's default fill would turn 0 into NaN.
    may_have_gaps = variable.dims != (name,) and variable.dtype.kind in "iuf"
    attrs = {
        key: value
        for key, value in variable.attrs.items()
        if key not in _NOT_COPIED and (not key.startswith("_") or (key == "_FillValue" and may_have_gaps))
    }
    stored = xarray.Dataset({"stored values": (variable.dims or (), values, attrs)})
    try:
        decoded = xarray.decode_cf(stored, concat_characters=False, decode_times=decode_times)
    except (ValueError, OverflowError, ImportError):  # as for "months since": the numbers and units stay
        decoded = xarray.decode_cf(stored, concat_characters=False, decode_times=False)
    return decoded["stored values"].variable


def _values(variable: Variable) -> Any:
    if not variable.shape:
        return variable.load()
    array = _Sliced(variable.load())
    if prod(array.shape) <= _BLOCK_VALUES:
        return array[tuple(slice(0, length) for length in array.shape)]
    import dask.array as da

    chunks = block_shape(array.shape, array.grid.chunks, _BLOCK_VALUES)
    meta = np.empty((0,) * array.ndim, array.dtype)
    # Each read closes the file, so threads take turns.
    return da.from_array(array, chunks, name=False, fancy=False, meta=meta, lock=True)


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
