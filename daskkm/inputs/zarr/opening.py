"""Opening Zarr arrays and groups, from a path, a URL or an object of zarr-python."""

from __future__ import annotations

import base64
import struct
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any
from zipfile import BadZipFile, ZipFile

import numpy as np

from daskkm.errors import InputError, StoreError
from daskkm.files.damage import blaming, decoding, one_line
from daskkm.files.failures import for_each
from daskkm.files.locations import Location
from daskkm.inputs.anndata import open_stored_anndata
from daskkm.inputs.cube.coordinates import with_stored_coordinates
from daskkm.inputs.cube.variables import Variable, Variables, in_reach, referred
from daskkm.inputs.opened import ID_NAMES, OpenedInput, Selection
from daskkm.inputs.zarr.codecs import refuse_pickle
from daskkm.inputs.zarr.folder import StoreFolder, location_of
from daskkm.inputs.zarr.grid import ZarrGrid

METADATA_FILES = ("zarr.json", ".zarray", ".zgroup")
_GROUP_FILES = ("zarr.json", ".zgroup")
_BAD_METADATA = (ValueError, TypeError, KeyError, AttributeError, ZeroDivisionError, BadZipFile)
_DIMENSIONS_V2 = "_ARRAY_DIMENSIONS"


def is_zarr(location: Location, files: tuple[str, ...] = METADATA_FILES) -> bool:
    threads = 1 if location.is_local else len(files)
    return any(for_each(lambda name: (location / name).if_present(Location.exists), files, threads))


def open_zarr_path(location: Location, selection: Selection) -> OpenedInput:
    with warnings.catch_warnings():
        # That a type is not in the specification yet concerns those who write it.
        warnings.filterwarnings("ignore", ".*does not have a Zarr V3 specification")
        return _open_path(location, selection)


def _open_path(location: Location, selection: Selection) -> OpenedInput:
    node = _open_node(location)
    is_folder = not (location.is_local and location.stat())
    if is_folder and "encoding-type" in node.attrs and (cells := _within_anndata(location, selection)):
        return cells
    names_given = selection.weights or selection.ids or selection.keep
    if is_folder and hasattr(node, "shape") and (names_given or _dims(node)) and not selection.array:
        # The array's coordinates, weights and ids lie beside it.
        parent = location.parent
        with suppress(PermissionError):
            is_below = parent.path != location.path
            if is_below and is_zarr(parent, _GROUP_FILES) and not selection.variables:
                return open_zarr(_open_node(parent), replace(selection, array=location.name), parent)
    table = open_zarr(node, selection, location if is_folder else None)
    return replace(table, locations=(location,))


def _within_anndata(location: Location, selection: Selection) -> OpenedInput | None:
    """A matrix such as ``x.zarr/obsm/X_pca``, with the cells and genes of its store."""
    is_nested = location.parent.name in ("obsm", "layers", "raw")
    is_whole = not (selection.per_row or selection.array or selection.variables or selection.feature_dim)
    if not (is_whole and (is_nested or location.name in ("X", "raw"))):
        return None
    root = location.parent.parent if is_nested else location.parent
    path = f"{location.parent.name}/" * is_nested + location.name
    with suppress(PermissionError):
        if (
            is_zarr(root, _GROUP_FILES)
            and (group := _open_node(root)).attrs.get("encoding-type") == "anndata"
        ):
            return open_zarr(group, replace(selection, array=path), root)
    return None


def _open_node(location: Location) -> Any:
    import zarr

    try:
        store, path = location.zarr_store(), _folder_in_zip(location)
        with suppress(zarr.errors.NodeTypeValidationError, FileNotFoundError):
            return zarr.open_array(store, path=path, mode="r")
        # Consolidated metadata can be out of date, so it serves only where nothing can be listed.
        return zarr.open_group(
            store, path=path, mode="r", use_consolidated=None if location.is_http else False
        )
    except InputError:
        raise
    except _BAD_METADATA as error:
        raise StoreError(f"{location} has unreadable Zarr metadata: {one_line(error)}") from None


def _folder_in_zip(location: Location) -> str:
    """``zip -r x.zip x.zarr`` puts the store one level down."""
    if not (location.is_local and location.stat()):
        return ""
    with ZipFile(location.path) as archive:
        keys = [name.rpartition("/") for name in archive.namelist()]
    folders = {folder for folder, _, leaf in keys if leaf in METADATA_FILES and "/" not in folder}
    return folders.pop() if len(folders) == 1 else ""


def open_zarr(node: Any, selection: Selection, root: Location | None = None) -> OpenedInput:
    """``root`` is the folder of the node's store, if it was opened from one."""
    root = root or location_of(node.store)
    place = None if root is None else root / node.path
    subject = str(place or StoreFolder(node.store, node.path))
    is_group = not hasattr(node, "shape")
    if not is_group and (selection.array or selection.variables):
        raise InputError(f"{subject} is one array, not a group to choose from")
    if is_group and (cells := open_stored_anndata(node, selection, subject, partial(ZarrGrid, root=root))):
        return replace(cells, locations=() if place is None else (place,))
    arrays = _arrays_in(node, selection, place) if is_group else {"": node}
    if not arrays and place is not None and place.is_http and not (selection.array or selection.variables):
        raise InputError(f"the arrays of {subject} cannot be listed over HTTP; name one with 'array'")
    if (inner := (selection.array or "").strip("/")) and any(name.startswith(f"{inner}/") for name in arrays):
        return open_zarr(node[inner], replace(selection, array=None), root)
    variables = Variables(
        subject,
        {name: _variable(array, root) for name, array in arrays.items()},
        node.attrs if is_group else {},
    )
    names = variables.choose(selection)
    variables.inherit(names, (partial(_find, *each) for each in _groups_above(node, root)))
    table = replace(variables.open(names, selection), locations=() if place is None else (place,))
    found = variables.coordinates(names[0], table.cube or table.row_cube)
    return with_stored_coordinates(table, found, arrays[names[0]].attrs.get("grid_mapping"))


def _groups_above(node: Any, root: Location | None) -> Iterator[tuple[Any, Location | None]]:
    """Each with the folder of its store, which may itself have been opened at a subgroup."""
    import zarr

    path = node.path
    while path:
        path = path.rpartition("/")[0]
        with suppress(FileNotFoundError, PermissionError):
            yield zarr.open_group(node.store, path=path, mode="r", use_consolidated=False), root
    with suppress(PermissionError):
        for folder, above in pairwise(() if root is None else (root, *root.ancestors())):
            if folder.name.endswith(".zarr") or not is_zarr(above, _GROUP_FILES):
                return
            yield _open_node(above), above


def _find(group: Any, root: Location | None, name: str) -> Variable | None:
    array = None if name in (".", "..") else group.get(name)
    return _variable(array, root) if hasattr(array, "shape") else None


def _arrays_in(group: Any, selection: Selection, place: Location | None) -> dict[str, Any]:
    named = [name.strip("/") for name in (selection.array, *(selection.variables or ())) if name]
    members: dict[str, Any] = {}
    try:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Object at .* is not recognized")  # such as .DS_Store
                members = dict(group.members(max_depth=None))
        except _BAD_METADATA:
            if not named:  # the unreadable one may be the one that is meant
                raise
        if not members or (place is not None and place.is_http):
            members |= _look_up(group, named, selection)
    except _BAD_METADATA as error:
        hint = "" if named else "; if another is meant, choose it with 'array'"
        raise StoreError(
            f"an array in {place or 'the group'} has unreadable metadata: {one_line(error)}{hint}"
        ) from None
    return {name: member for name, member in sorted(members.items()) if hasattr(member, "shape")}


def _look_up(group: Any, named: list[str], selection: Selection) -> dict[str, Any]:
    """The named arrays and those that belong to them, in a group that cannot be listed."""
    others = (selection.weights, selection.ids, *selection.keep, *(selection.fitted_names or ()))
    wanted = dict.fromkeys([*named, *(name for name in others if name and ".." not in name)])
    found = {name: group[name] for name in wanted if name in group}
    related: list[str] = []
    for name, array in found.items():
        folder, slash, _ = name.rpartition("/")
        dims = _dims(array) if hasattr(array, "shape") else None
        related += [folder + slash + leaf for leaf in ID_NAMES]
        related += [path for leaf in (*(dims or ()), *referred(array.attrs)) for path in in_reach(name, leaf)]
    return found | {name: group[name] for name in dict.fromkeys(related) if name in group}


def _dims(array: Any) -> tuple[str, ...] | None:
    dims = getattr(array.metadata, "dimension_names", None) or array.attrs.get(_DIMENSIONS_V2)
    return tuple(dims) if dims and all(dims) and len(dims) == array.ndim else None


def _scalar(array: Any) -> Any:
    refuse_pickle(array.metadata.to_dict(), array.name)
    with blaming(f"the array {array.name}"), decoding():
        value = np.asarray(array[...])
    return value.astype(object) if value.dtype.kind == "T" else value


def _variable(array: Any, root: Location | None) -> Variable:
    attrs = dict(array.attrs)
    # xarray keeps _FillValue as the array's fill value in format 2, and floats as base64 in format 3.
    if _DIMENSIONS_V2 in attrs and array.metadata.zarr_format == 2 and array.fill_value is not None:
        attrs.setdefault("_FillValue", array.fill_value)
    if isinstance(attrs.get("_FillValue"), str):
        with suppress(ValueError, struct.error):
            (attrs["_FillValue"],) = struct.unpack("<d", base64.b64decode(attrs["_FillValue"], validate=True))
    load = partial(ZarrGrid, array, root) if array.ndim else partial(_scalar, array)
    return Variable(tuple(array.shape), np.dtype(array.dtype), _dims(array), attrs, load)
