"""xarray input, and per-row output in a cube's shape with its coordinates."""

from __future__ import annotations

import warnings
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from daskkm.errors import InputError
from daskkm.inputs.arrays import MemoryGrid
from daskkm.inputs.boxes import block_shape, edges_of
from daskkm.inputs.cube.coordinates import (
    check_same_order,
    dimension_coordinates,
    other_order,
    positions_along,
    warn_of_other_crs,
)
from daskkm.inputs.cube.variables import Variable, Variables
from daskkm.inputs.nodata import NODATA_ATTRIBUTES, Decoding, check_not_decoded
from daskkm.inputs.opened import (
    Cube,
    OpenedInput,
    Selection,
    Values,
    is_dask,
    is_instance,
    is_on_device,
    listed,
    require,
)


def open_xarray(data: Any, selection: Selection) -> OpenedInput:
    if is_instance(data, "xarray", "DataArray"):
        subject = "the DataArray"
        selection.allow(subject, "feature_dim")
        arrays = {**data.coords, "": data}
        selection = replace(selection, array="")
    else:
        subject = "the xarray Dataset"
        data = _dataset_of(data) if is_instance(data, "xarray", "DataTree") else data
        mappings = {_grid_mapping(array) for array in data.data_vars.values()}
        data = data.set_coords([name for name in data.data_vars if name in mappings])
        arrays = {str(name): data[name] for name in data.variables}
    # xarray has no public way to tell that an array without chunks still lies in its file.
    lazy = any(not array.variable._in_memory for name, array in arrays.items() if name not in data.coords)
    variables = Variables(
        subject,
        {
            str(name): Variable(
                array.shape,
                array.dtype if isinstance(array.dtype, np.dtype) else np.dtype(object),
                tuple(map(str, array.dims)),
                array.attrs,
                partial(_load, array.variable, subject, lazy),
            )
            for name, array in arrays.items()
        },
        data.attrs if is_instance(data, "xarray", "Dataset") else {},
        [str(name) for name in data.coords],
    )
    names = variables.choose(selection)
    table = variables.open(names, selection, as_cube=True)
    beside = (selection.weights, selection.ids, *selection.keep)
    for name in dict.fromkeys((*names, *beside)) if selection.decode is None else ():
        if name not in arrays:
            continue
        array, label = arrays[name], f"{subject} ({name!r})" if name else subject
        n_features = table.values.shape[1] // len(names) if name in names else 1
        if array.dtype.kind == "f":
            declared = Decoding.declared(array.attrs, array.dtype, None, n_features)
            # The user's own nodata is beyond doubt.
            declared = replace(declared, nodata=tuple(set(declared.nodata) - {selection.nodata}))
            if declared != Decoding():
                check_not_decoded(
                    _load(array.variable, subject, lazy) if lazy else array.values, declared, label
                )
        elif (
            name not in names
            and array.dtype.kind in "iu"
            and Decoding.declared(array.attrs, array.dtype, None).is_packed
        ):
            warnings.warn(
                f"the scale or offset of {label} is applied; if it was only inherited, call drop_attrs()",
                stacklevel=1,
            )
    for name in names if selection.decode is not False and selection.nodata is None else ():
        _warn_of_rio_nodata(arrays[name], subject)
    return _with_coordinates(table, arrays[names[0]])


def _dataset_of(tree: Any) -> Any:
    nodes = [tree] if tree.data_vars else [node for node in tree.subtree if node.data_vars] or [tree]
    if len(nodes) > 1:
        raise InputError(f"the DataTree has arrays in {listed(node.path for node in nodes)}; pass one node")
    return nodes[0].to_dataset()


def _warn_of_rio_nodata(array: Any, subject: str) -> None:
    """rioxarray also takes a no-data value from ``set_nodata`` and from the attribute ``fill_value``."""
    if not hasattr(array, "rio") or array.attrs.keys() & {*NODATA_ATTRIBUTES, "nodatavals"}:
        return
    with suppress(ValueError, TypeError):  # an attribute that is no number
        if array.rio.nodata is not None and np.isfinite(array.rio.nodata):
            warnings.warn(
                f"rio.nodata of {subject} is {array.rio.nodata}, but no attribute of CF says so, and it is "
                "taken as data; call rio.write_nodata, or pass 'nodata'",
                stacklevel=1,
            )


def _load(variable: Any, subject: str, lazy: bool) -> Any:
    if not isinstance(variable.dtype, np.dtype):  # pandas' own types, which Dask cannot hold
        variable = variable.to_base_variable().copy(data=np.asarray(variable.values))
    if lazy:
        if variable.chunks is None:
            variable = variable.to_base_variable().chunk(-1 if variable.dtype.kind in "OT" else "auto")
        return variable.data
    if is_on_device(variable.data):
        raise InputError(f"{subject} is on a GPU: pass its data as a 2-D CuPy array, or chunk it with Dask")
    return MemoryGrid(variable.values, subject)


def _with_coordinates(table: OpenedInput, array: Any) -> OpenedInput:
    """Give the table's cube those coordinates of a DataArray that do not run along the features."""
    if table.cube is None:
        return table
    foreign = [name for name, values in array.coords.items() if not set(values.dims) <= set(table.cube.dims)]
    coords = array.coords.to_dataset().drop_vars(foreign).coords
    mapping = _grid_mapping(array)
    return replace(
        table, cube=replace(table.cube, coords=coords, grid_mapping=mapping if mapping in coords else None)
    )


def _grid_mapping(array: Any) -> str | None:
    return array.attrs.get("grid_mapping") or array.encoding.get("grid_mapping")


def per_row_values(array: Any, role: str) -> Any:
    """A DataArray of weights or ids. A weight that it declares to be no-data becomes 0."""
    declared = Decoding.declared(array.attrs, array.dtype, None)
    if declared.is_packed:  # a count or a mask inherits the attributes of the array that it was made from
        warnings.warn(
            f"the scale_factor, add_offset or _Unsigned of the DataArray of {role} is not applied; "
            "open it with mask_and_scale=True, or call its drop_attrs() if the values are right",
            stacklevel=1,
        )
    return array.where(~array.isin(declared.nodata), 0) if role == "weights" and declared.nodata else array


def flatten_like(cube: Cube, array: Any, subject: str) -> Values:
    """A DataArray over some of the cube's dimensions, such as area weights, spread over all in its order."""
    warn_of_other_crs(cube, Cube(array.dims, array.shape, array.coords, _grid_mapping(array)), subject)
    for dim, wanted in dimension_coordinates(cube).items():
        if dim in array.dims and dim in array.coords:
            positions = positions_along(dim, wanted, array[dim].values, subject)
            array = array if positions is None else array.isel({dim: positions})
    for name in sorted(array.coords.keys() & cube.coords.keys() - set(cube.dims)):
        ours, theirs = cube.coords[name].variable, array[name].variable  # as reset_index leaves levels
        if ours.ndim == 1 and ours.sizes == theirs.sizes and not ours.equals(theirs):
            _warn_of_position(subject, f"the coordinate {name!r} differs from that of the rows")
    sizes = dict(zip(cube.dims, cube.shape, strict=True))
    # rioxarray gives a file of one band a dimension for it.
    array = array.squeeze([dim for dim, length in array.sizes.items() if length == 1 and dim not in sizes])
    if any(sizes.get(dim) != length for dim, length in array.sizes.items()):
        raise InputError(f"a DataArray of sizes {dict(array.sizes)} does not fit rows of sizes {sizes}")
    return array.variable.set_dims(sizes).transpose(*cube.dims).data


def check_like(cube: Cube, other: Cube, subject: str) -> None:
    if other.dims != cube.dims and set(other.dims) == set(cube.dims):
        raise InputError(f"{subject} lies along {listed(other.dims)}, but the rows along {listed(cube.dims)}")
    rows, found = dimension_coordinates(cube), dimension_coordinates(other)
    check_same_order(rows, found, subject)
    warn_of_other_crs(cube, other, subject)
    for ours, theirs in zip(cube.dims, other.dims, strict=False):
        if ours != theirs and ours in rows and theirs in found:
            _check_renamed(ours, rows[ours], theirs, found[theirs], subject)
    # A rotated grid has no coordinates.
    here, there = (str(each.mapping_attrs.get("GeoTransform", "")).split() for each in (cube, other))
    if here and there and here != there and not (rows and found):
        _warn_of_position(subject, "it has another origin, pixel size or rotation than the rows")


def _check_renamed(ours: str, wanted: np.ndarray, theirs: str, found: np.ndarray, subject: str) -> None:
    try:
        positions = positions_along(theirs, wanted, found, subject)
    except InputError:  # under another name, it may be another measure of the same grid
        _warn_of_position(subject, f"its coordinate {theirs!r} is not the rows' {ours!r}")
        return
    if positions is not None:
        raise other_order(theirs, subject)


def _warn_of_position(subject: str, doubt: str) -> None:
    warnings.warn(f"matching {subject} by position, though {doubt}", stacklevel=1)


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
