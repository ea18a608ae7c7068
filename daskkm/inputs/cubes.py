"""Where the rows of a cube lie: output in its shape, and matching other arrays to it by coordinates."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

import numpy as np

from daskkm.errors import InputError
from daskkm.inputs.boxes import Shape, block_shape, edges_of
from daskkm.inputs.messages import listed, require
from daskkm.inputs.values import is_dask


@dataclass(frozen=True, eq=False)
class Cube:
    """The shape and coordinates of the rows, which are its positions in C order."""

    dims: tuple[str, ...]
    shape: Shape
    coords: Mapping[str, Any] = field(default_factory=dict, repr=False)  # as xarray takes them
    grid_mapping: str | None = None

    @property
    def mapping_attrs(self) -> Mapping[str, Any]:
        name = self.grid_mapping or "spatial_ref"
        return self.coords[name].attrs if name in self.coords else {}

    @property
    def crs_wkt(self) -> str | None:
        return self.mapping_attrs.get("crs_wkt") or self.mapping_attrs.get("spatial_ref")

    def along(self, dim: str) -> np.ndarray | None:
        return self.coords[dim].values if dim in self.coords else None


def cube_of(array: Any, dims: tuple[str, ...]) -> Cube:
    """Some dimensions of a DataArray, with the coordinates that lie along no other."""
    foreign = [name for name, values in array.coords.items() if not set(values.dims) <= set(dims)]
    coords = array.coords.to_dataset().drop_vars(foreign).coords
    mapping = array.attrs.get("grid_mapping") or array.encoding.get("grid_mapping")
    return Cube(dims, tuple(array.sizes[dim] for dim in dims), coords, mapping if mapping in coords else None)


def shape_like(cube: Cube, flat: Any, name: str) -> Any:
    """One value or one vector for each row, as a DataArray."""
    xarray = require("xarray", "xarray", "output in a cube's shape")
    if is_dask(flat) and len(cube.shape) > 1:
        block = block_shape(cube.shape, (1,) * len(cube.shape), max(flat.chunks[0]))
        lengths = tuple(np.diff(edges_of(cube.shape, block)).tolist())
        flat = flat.rechunk({0: lengths}, method="tasks")
    return xarray.DataArray(
        flat.reshape(*cube.shape, *flat.shape[1:]),
        coords=cube.coords,
        dims=(*cube.dims, "cluster")[: len(cube.dims) + flat.ndim - 1],
        name=name,
        attrs={"grid_mapping": cube.grid_mapping} if cube.grid_mapping else None,
    )


def spread_over(cube: Cube, array: Any) -> Any:
    """A DataArray over some of the cube's dimensions, such as area weights, over all of them."""
    sizes = dict(zip(cube.dims, cube.shape, strict=True))
    # rioxarray gives a file of one band a dimension for it.
    array = array.squeeze([dim for dim, length in array.sizes.items() if length == 1 and dim not in sizes])
    if not array.sizes.keys() <= sizes.keys():
        return array
    return array.expand_dims({dim: sizes[dim] for dim in sizes if dim not in array.dims}).transpose(*sizes)


def check_same_grid(cube: Cube, other: Cube, subject: str) -> None:
    """Weights and ids are read in place, so their shape and coordinates must be those of the rows."""
    if [n for n in other.shape if n > 1] != [n for n in cube.shape if n > 1]:
        if sum(length > 1 for length in other.shape) > 1:
            raise InputError(f"{subject} has shape {other.shape}, but the rows {cube.shape}")
        return  # one value after another, in C order
    if other.dims != cube.dims and set(other.dims) == set(cube.dims):
        raise InputError(f"{subject} lies along {listed(other.dims)}, but the rows along {listed(cube.dims)}")
    for own, dim in zip(cube.dims[::-1], other.dims[::-1], strict=False):
        if not _are_same(cube.along(own), other.along(dim)):
            raise _mismatch(f"the coordinate {dim!r} of {subject} does not match that of the rows", "reindex")
    _check_same_place(cube, other, subject)


def _are_same(ours: np.ndarray | None, theirs: np.ndarray | None) -> bool:
    """Coordinates may be absent, and numbers rounded."""
    import pandas as pd

    if ours is None or theirs is None or pd.Index(ours).equals(pd.Index(theirs)):
        return True
    if ours.shape != theirs.shape or not {ours.dtype.kind, theirs.dtype.kind} <= set("iuf"):
        return False
    step = np.diff(np.sort(ours)).min() if len(ours) > 1 else 1e-4 * abs(ours[0])
    return "f" in (ours.dtype.kind, theirs.dtype.kind) and np.allclose(ours, theirs, 0, step / 100)


def _mismatch(problem: str, remedy: str) -> InputError:
    return InputError(f"{problem}; {remedy} it, or pass plain values, which are matched by position")


def _check_same_place(cube: Cube, other: Cube, subject: str) -> None:
    """What the coordinates of the dimensions do not show."""
    for name in sorted(other.coords.keys() & cube.coords.keys() - set(cube.dims)):
        ours, theirs = cube.coords[name].variable, other.coords[name].variable  # such as a stack's levels
        if ours.ndim == 1 and ours.sizes == theirs.sizes and not ours.equals(theirs):
            raise _mismatch(f"the coordinate {name!r} of {subject} differs from the rows'", "reorder")
    # Tiles of neighbouring UTM zones have equal coordinates. Only GDAL can tell if two WKT texts agree.
    if cube.crs_wkt and other.crs_wkt and cube.crs_wkt != other.crs_wkt:
        ours, theirs = cube.crs_wkt, other.crs_wkt
        if find_spec("rasterio"):
            from rasterio.crs import CRS

            ours, theirs = CRS.from_user_input(ours), CRS.from_user_input(theirs)
        if ours != theirs:
            raise _mismatch(f"the CRS of {subject} is {theirs}, but that of the rows is {ours}", "warp")
    here, there = (str(each.mapping_attrs.get("GeoTransform", "")).split() for each in (cube, other))
    is_rotated = any(each.along(dim) is None for each in (cube, other) for dim in each.dims[-1:])
    if here and there and here != there and is_rotated:
        raise _mismatch(f"{subject} has another origin, pixel size or rotation than the rows", "warp")
