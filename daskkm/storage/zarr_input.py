"""Opening Zarr arrays and groups, from a path, a URL or an object of zarr-python."""

from __future__ import annotations

import base64
import struct
import warnings
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any
from zipfile import BadZipFile

import numpy as np

from daskkm.errors import InputError, StoreError
from daskkm.storage.cube import with_coordinates
from daskkm.storage.damage import one_line
from daskkm.storage.location import Location
from daskkm.storage.table import Selection, Table, require
from daskkm.storage.variables import Variable, Variables
from daskkm.storage.zarr_folder import StoreFolder, location_of
from daskkm.storage.zarr_grid import ZarrGrid

METADATA_FILES = ("zarr.json", ".zarray", ".zgroup")
_BAD_METADATA = (ValueError, TypeError, KeyError, AttributeError, BadZipFile)
_DIMENSIONS_V2 = "_ARRAY_DIMENSIONS"


def is_zarr(location: Location, files: tuple[str, ...] = METADATA_FILES) -> bool:
    return any((location / name).stat() for name in files)


def open_zarr_path(location: Location, selection: Selection) -> Table:
    node = _open_node(location)
    is_folder = not (location.is_local and location.stat())
    names_given = selection.weights or selection.ids
    if is_folder and hasattr(node, "shape") and (names_given or _dims(node)) and not selection.array:
        # The array's coordinates, weights and ids lie beside it.
        parent = location.parent
        with suppress(PermissionError):
            if is_zarr(parent, ("zarr.json", ".zgroup")) and not selection.variables:
                return open_zarr(_open_node(parent), replace(selection, array=location.name), parent)
    table = open_zarr(node, selection, location if is_folder else None)
    return replace(table, locations=(location,))


def _open_node(location: Location) -> Any:
    import zarr

    with location.guard():
        try:
            # Consolidated metadata can be out of date, so it serves only where nothing can be listed.
            store = location.zarr_store()
            try:
                return zarr.open_array(store, mode="r")
            except (zarr.errors.NodeTypeValidationError, FileNotFoundError):
                return zarr.open_group(store, mode="r", use_consolidated=None if location.is_http else False)
        except _BAD_METADATA as error:
            raise StoreError(f"{location} has unreadable Zarr metadata: {location.scrub(error)}") from None


def open_zarr(node: Any, selection: Selection, root: Location | None = None) -> Table:
    """``root`` is the folder of the node's store, if it was opened from one."""
    root = root or location_of(node.store)
    place = None if root is None else root / node.path
    subject = str(place or StoreFolder(node.store, node.path))
    is_group = not hasattr(node, "shape")
    if not is_group and (selection.array or selection.variables):
        raise InputError(f"{subject} is one array, not a group to choose from")
    arrays = _arrays_in(node, selection, place) if is_group else {"": node}
    variables = Variables(
        subject,
        {name: _variable(array, root) for name, array in arrays.items()},
        str(node.attrs.get("coordinates", "")).split(),
    )
    names = variables.choose(selection)
    table = replace(variables.open(names, selection), locations=() if place is None else (place,))
    if table.cube is None or not is_group or _dims(arrays[names[0]]) is None:
        return table
    xarray = require("xarray", "xarray", f"the coordinates of the cube {subject}")
    group, _, leaf = arrays[names[0]].path.rpartition("/")
    unnamed = [  # xarray refuses a group that has any such array
        array.basename
        for array in arrays.values()
        if array.path.rpartition("/")[0] == group and array.ndim and not _dims(array)
    ]
    try:
        cube = xarray.open_zarr(
            node.store,
            group=group or None,
            chunks={},
            consolidated=bool(root and root.is_http),
            decode_coords="all",
            drop_variables=unnamed,
        )[leaf]
    except (KeyError, ValueError) as error:
        raise InputError(f"xarray cannot read the coordinates of {subject}: {one_line(error)}") from None
    return with_coordinates(table, cube)


def _arrays_in(group: Any, selection: Selection, place: Location | None) -> dict[str, Any]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Object at .* is not recognized")  # such as .DS_Store
        try:
            members = dict(group.members(max_depth=None))
        except _BAD_METADATA as error:
            raise StoreError(
                f"an array in {place or 'the group'} has unreadable metadata: {one_line(error)}"
            ) from None
    for name in (selection.array, *(selection.variables or ()), selection.weights, selection.ids):
        if name and name not in members and place is not None and place.is_http and name in group:
            members[name] = group[name]
    return {name: member for name, member in sorted(members.items()) if hasattr(member, "shape")}


def _dims(array: Any) -> tuple[str, ...] | None:
    dims = getattr(array.metadata, "dimension_names", None) or array.attrs.get(_DIMENSIONS_V2)
    return tuple(dims) if dims and all(dims) and len(dims) == array.ndim else None


def _variable(array: Any, root: Location | None) -> Variable:
    attrs = dict(array.attrs)
    # xarray keeps _FillValue as the array's fill value in format 2, and floats as base64 in format 3.
    if _DIMENSIONS_V2 in attrs and array.metadata.zarr_format == 2 and array.fill_value is not None:
        attrs.setdefault("_FillValue", array.fill_value)
    if isinstance(attrs.get("_FillValue"), str):
        with suppress(ValueError, struct.error):
            (attrs["_FillValue"],) = struct.unpack("<d", base64.b64decode(attrs["_FillValue"], validate=True))
    load = partial(ZarrGrid, array, root)
    return Variable(tuple(array.shape), np.dtype(array.dtype), _dims(array), attrs, load)
