"""Zarr arrays and groups, from a path, a URL, a zip file or an object of zarr-python."""

from __future__ import annotations

import base64
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from itertools import pairwise
from typing import Any
from zipfile import BadZipFile, ZipFile

import numpy as np
import zarr

from daskkm.errors import InputError, StoreError
from daskkm.files.damage import blaming, decoding, one_line
from daskkm.files.failures import for_each
from daskkm.files.locations import Location
from daskkm.files.shards import FileSet
from daskkm.files.zarr_store import zarr_store
from daskkm.inputs.array_catalog import ArrayCatalog
from daskkm.inputs.catalog import ID_NAMES, Catalog, Field, Hints
from daskkm.inputs.coordinates import in_reach, referred, with_roles
from daskkm.inputs.decoding import VALID_ATTRIBUTES
from daskkm.inputs.formats.anndata import Store, describe_cells
from daskkm.inputs.messages import option
from daskkm.inputs.sources.zarr.codecs import UNSPECIFIED_TYPE, refuse_pickle
from daskkm.inputs.sources.zarr.folder import StoreFolder, location_of
from daskkm.inputs.sources.zarr.grid import ZarrGrid

_METADATA_FILES = ("zarr.json", ".zarray", ".zgroup")
_GROUP_FILES = ("zarr.json", ".zgroup")
_BAD_METADATA = (ValueError, TypeError, KeyError, AttributeError, ZeroDivisionError, BadZipFile)
_DIMENSIONS_V2 = "_ARRAY_DIMENSIONS"


def describe(place: Location | FileSet, hints: Hints) -> Catalog:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", UNSPECIFIED_TYPE)
        if isinstance(place, Location):
            return _describe_folder(place, hints)
        if not place.root.is_local:
            raise InputError(f"to read a store in a remote zip file, give zip://STORE::{place}")
        return describe_object(_open_node(place.root), hints)


def _describe_folder(folder: Location, hints: Hints) -> Catalog:
    node = _open_node(folder)
    # An array's coordinates, weights and ids lie beside it, and a matrix's cells and genes higher up.
    is_element = "encoding-type" in node.attrs and not hints.per_row
    is_nested = is_element and folder.parent.name in ("obsm", "layers", "raw")
    has_company = isinstance(node, zarr.Array) and bool(hints.beside or _dims(node))
    if is_nested or has_company or (is_element and folder.name in ("X", "raw")):
        root = folder.parent.parent if is_nested else folder.parent
        with suppress(PermissionError):
            if root.path != folder.path and _is_group(root):
                inner = f"{folder.parent.name}/" * is_nested + folder.name
                return describe_object(_open_node(root), hints._replace(inner=inner), root)
    return describe_object(node, hints, folder)


def _is_group(folder: Location) -> bool:
    threads = 1 if folder.is_local else len(_GROUP_FILES)
    return any(for_each(lambda name: (folder / name).if_present(Location.exists), _GROUP_FILES, threads))


def _open_node(location: Location) -> Any:
    try:
        store, path = zarr_store(location), _folder_in_zip(location)
        with suppress(zarr.errors.NodeTypeValidationError, FileNotFoundError):
            return zarr.open_array(store, path=path, mode="r")
        # Consolidated metadata can be out of date, so it serves only where nothing can be listed.
        return zarr.open_group(store, path=path, mode="r", use_consolidated=location.is_http and None)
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
    folders = {folder for folder, _, leaf in keys if leaf in _METADATA_FILES and "/" not in folder}
    return folders.pop() if len(folders) == 1 else ""


def describe_object(node: Any, hints: Hints, root: Location | None = None) -> Catalog:
    """``root`` is the folder of the node's store, if it was opened from one."""
    root = root or location_of(node.store)
    place = None if root is None else root / node.path
    subject = str(place or StoreFolder(node.store, node.path))
    store = Store(subject, partial(_below, node), partial(_grid, node, root))
    groups = cache(lambda: list(_groups_above(node, root)))

    def above(leaf: str) -> Field | None:
        found = ((group.get(leaf), top) for group, top in groups() if leaf not in (".", ".."))
        return next((_field(leaf, each, top) for each, top in found if isinstance(each, zarr.Array)), None)

    if isinstance(node, zarr.Array):
        catalog = ArrayCatalog(subject, with_roles([_field("", node, root)], {}, above), "array", pinned="")
    elif not (catalog := describe_cells(store, node, hints)):  # type: ignore[assignment]
        arrays = _arrays_in(node, hints, place)
        if not arrays and place is not None and place.is_http and not hints.features:
            raise InputError(
                f"the arrays of {subject} cannot be listed over HTTP; name one with {option('array')}"
            )
        fields = with_roles([_field(name, each, root) for name, each in arrays.items()], node.attrs, above)
        catalog = ArrayCatalog(subject, fields, "arrays", pinned=hints.inner or None, attrs=node.attrs)
    catalog.locations = () if place is None else (place,)
    return catalog


@contextmanager
def _below(group: Any, path: str) -> Iterator[Any]:
    with blaming(path), decoding():
        yield group[inner] if (inner := path.removeprefix(group.name).strip("/")) else group


def _grid(group: Any, root: Location | None, path: str) -> ZarrGrid:
    with _below(group, path) as array:
        return ZarrGrid(array, root)


def _groups_above(node: Any, root: Location | None) -> Iterator[tuple[Any, Location | None]]:
    """Each with the folder of its store, which may itself have been opened at a subgroup."""
    path = node.path
    while path:
        path = path.rpartition("/")[0]
        with suppress(FileNotFoundError, PermissionError):
            yield zarr.open_group(node.store, path=path, mode="r", use_consolidated=False), root
    with suppress(PermissionError):
        for folder, above in pairwise(() if root is None else (root, *root.ancestors())):
            if folder.name.endswith(".zarr") or not _is_group(above):
                return
            yield _open_node(above), above


def _arrays_in(group: Any, hints: Hints, place: Location | None) -> dict[str, Any]:
    named = [name.strip("/") for name in (hints.inner, *hints.features) if name]
    members: dict[str, Any] = {}
    try:
        # An unreadable neighbour does no harm to an array that is named.
        with suppress(*_BAD_METADATA if named else ()), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Object at .* is not recognized")  # such as .DS_Store
            members = dict(group.members(max_depth=None))
        if not members or (place is not None and place.is_http):
            members |= _look_up(group, [*named, *hints.beside])
    except _BAD_METADATA as error:
        problem = f"an array in {place or 'the group'} has unreadable metadata: {one_line(error)}"
        hint = "" if named else f"; if another is meant, choose it with {option('array')}"
        raise StoreError(problem + hint) from None
    return {name: member for name, member in sorted(members.items()) if isinstance(member, zarr.Array)}


def _look_up(group: Any, names: list[str]) -> dict[str, Any]:
    """The named arrays and those that belong to them, in a group that cannot be listed."""
    wanted = dict.fromkeys(name for name in names if ".." not in name)
    found = {name: group[name] for name in wanted if name in group}
    related: list[str] = []
    for name, array in found.items():
        folder, slash, _ = name.rpartition("/")
        dims = _dims(array) if isinstance(array, zarr.Array) else None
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


def _field(name: str, array: Any, root: Location | None) -> Field:
    attrs = {key: value for key, value in array.attrs.items() if key not in VALID_ATTRIBUTES}  # as in xarray
    # xarray keeps _FillValue as the array's fill value in format 2, and floats as base64 in format 3.
    if _DIMENSIONS_V2 in attrs and array.metadata.zarr_format == 2 and array.fill_value is not None:
        attrs.setdefault("_FillValue", array.fill_value)
    if isinstance(attrs.get("_FillValue"), str):
        with suppress(ValueError, struct.error):
            (attrs["_FillValue"],) = struct.unpack("<d", base64.b64decode(attrs["_FillValue"], validate=True))
    load = partial(ZarrGrid, array, root) if array.ndim else partial(_scalar, array)
    return Field(name, np.dtype(array.dtype), tuple(array.shape), load, _dims(array), attrs)
