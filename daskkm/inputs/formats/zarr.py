"""Zarr arrays and groups, from a path, a URL, a zip file or an object of zarr-python."""

from __future__ import annotations

import base64
import struct
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from itertools import takewhile
from typing import Any
from zipfile import is_zipfile

import numpy as np
import zarr
from zarr.storage import LocalStore, ZipStore

from daskkm.errors import InputError, StoreError
from daskkm.files.damage import blaming, decoding, one_line
from daskkm.files.locations import Location
from daskkm.files.shards import FileSet
from daskkm.files.zarr_store import LocationStore, zarr_store
from daskkm.inputs.array_catalog import ArrayCatalog
from daskkm.inputs.catalog import Catalog, Field, Hints
from daskkm.inputs.coordinates import with_roles
from daskkm.inputs.decoding import VALID_ATTRIBUTES
from daskkm.inputs.formats.anndata import Store, describe_cells
from daskkm.inputs.sources.zarr_codecs import UNSPECIFIED_TYPE, refuse_pickle
from daskkm.inputs.sources.zarr_grid import ZarrGrid

_METADATA_FILES = ("zarr.json", ".zgroup", ".zarray")
_BAD_METADATA = (ValueError, TypeError, KeyError, AttributeError, ZeroDivisionError)
_DIMENSIONS_V2 = "_ARRAY_DIMENSIONS"


def describe(place: Location | FileSet, hints: Hints) -> Catalog:
    if isinstance(place, FileSet) and not (place.root.is_local and is_zipfile(place.root.path)):
        raise InputError(f"{place} is no local zip file; for a store in a remote one, give zip://::{place}")
    folder = place if isinstance(place, Location) else Location(f"zip://::{place.root.path}")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", UNSPECIFIED_TYPE)
        node = _open_node(folder)
        # An array's coordinates, weights and ids lie beside it, and a matrix's cells and genes higher up.
        is_element = "encoding-type" in node.attrs and not hints.per_row
        is_nested = is_element and folder.parent.name in ("obsm", "layers", "raw")
        has_company = isinstance(node, zarr.Array) and bool(hints.beside or _dims(node))
        if is_nested or has_company or (is_element and folder.name in ("X", "raw")):
            root = folder.parent.parent if is_nested else folder.parent
            with suppress(PermissionError, StoreError):  # the group may not be open to listing
                if root.path != folder.path and _is_node(root):
                    inner = f"{folder.parent.name}/" * is_nested + folder.name
                    return _describe_node(_open_node(root), root, hints._replace(inner=inner))
        return _describe_node(node, folder, hints)


def _is_node(folder: Location) -> bool:
    with suppress(PermissionError):
        return any((folder / name).if_present(Location.exists) for name in _METADATA_FILES)
    return False


def _open_node(location: Location) -> Any:
    try:
        store = zarr_store(location)
        with suppress(zarr.errors.NodeTypeValidationError, FileNotFoundError):
            return zarr.open_array(store, mode="r")
        # Consolidated metadata can be out of date, so it serves only where nothing can be listed.
        return zarr.open_group(store, mode="r", use_consolidated=location.is_http and None)
    except InputError:
        raise
    except _BAD_METADATA as error:
        raise StoreError(f"{location} has unreadable Zarr metadata: {one_line(error)}") from None


def _folder_of(node: Any) -> Location | None:
    """Workers fetch the chunks themselves if the store has a path."""
    store = node.store
    if type(store) in (LocationStore, LocalStore):
        return Location(store.root if type(store) is LocalStore else store.location) / node.path
    if type(store) is ZipStore and not store.read_only:  # a copy of it would truncate the file
        raise InputError("the zip file is open for writing; pass the path of a finished store")
    return Location(f"zip://::{store.path}") / node.path if type(store) is ZipStore else None


def describe_object(node: Any, hints: Hints) -> Catalog:
    return describe(folder, hints) if (folder := _folder_of(node)) else _describe_node(node, None, hints)


def _describe_node(node: Any, folder: Location | None, hints: Hints) -> Catalog:
    subject = str(folder or f"the Zarr object in a {type(node.store).__name__}")
    if isinstance(node, zarr.Array):
        catalog = ArrayCatalog(subject, {"": _field("", node)}, "array", pinned="")
    elif cells := describe_cells(Store(subject, partial(_below, node), partial(_grid, node)), node, hints):
        catalog = cells
    else:
        fields = with_roles(_arrays_in(node, subject), node.attrs)
        catalog = ArrayCatalog(subject, fields, "arrays", pinned=hints.inner or None, attrs=node.attrs)
    if folder:
        _refuse_coordinates_above(folder, catalog.fields)
    return replace(catalog, locations=(folder,) if folder else ())


def _refuse_coordinates_above(folder: Location, fields: Mapping[str, Field]) -> None:
    """Without them, features and weights would be matched by position."""
    dims = {dim for each in fields.values() for dim in each.named_dims or ()}
    is_top = folder.name.endswith(".zarr")
    dims -= {"..", *(name.rpartition("/")[2] for name in fields)}
    for above in takewhile(_is_node, folder.ancestors() if dims and not is_top else ()):
        for dim in (dim for dim in sorted(dims) if _is_node(above / dim)):
            raise InputError(f"the coordinate {dim!r} of {folder} lies in {above}; open that, with 'array'")


@contextmanager
def _below(group: Any, path: str) -> Iterator[Any]:
    with blaming(path), decoding():
        yield group[inner] if (inner := path.removeprefix(group.name).strip("/")) else group


def _grid(group: Any, path: str) -> ZarrGrid:
    with _below(group, path) as array:
        return _open(array)


def _arrays_in(group: Any, subject: str) -> list[Field]:
    members, problem = {}, "holds no array, or cannot be listed"
    try:
        with warnings.catch_warnings(action="ignore"):  # of files such as .DS_Store
            members = dict(group.members(max_depth=None))
    except _BAD_METADATA as error:
        problem = f"has an array with unreadable metadata ({one_line(error)})"
    if not members:
        raise StoreError(f"{subject} {problem}; give the path of the array that is meant")
    return [_field(name, each) for name, each in sorted(members.items()) if isinstance(each, zarr.Array)]


def _dims(array: Any) -> tuple[str, ...] | None:
    dims = getattr(array.metadata, "dimension_names", None) or array.attrs.get(_DIMENSIONS_V2)
    return tuple(dims) if dims and all(dims) and len(dims) == array.ndim else None


def _open(array: Any) -> Any:
    if array.ndim and (folder := _folder_of(array)):
        return ZarrGrid(array, folder)
    refuse_pickle(array.metadata.to_dict(), array.name)
    if array.ndim:
        if array.nchunks_initialized < array.nchunks:
            raise InputError(f"{array} lacks chunks; if they hold the fill value, pass dask.array.from_zarr")
        return import_module("dask.array").from_zarr(array)
    with blaming(f"the array {array.name}"), decoding():
        value = np.asarray(array[...])
    return value.astype(object) if value.dtype.kind == "T" else value


def _field(name: str, array: Any) -> Field:
    attrs = {key: value for key, value in array.attrs.items() if key not in VALID_ATTRIBUTES}  # as in xarray
    # xarray keeps _FillValue as the array's fill value in format 2, and floats as base64 in format 3.
    if _DIMENSIONS_V2 in attrs and array.metadata.zarr_format == 2 and array.fill_value is not None:
        attrs.setdefault("_FillValue", array.fill_value)
    if isinstance(attrs.get("_FillValue"), str):
        with suppress(ValueError, struct.error):
            (attrs["_FillValue"],) = struct.unpack("<d", base64.b64decode(attrs["_FillValue"], validate=True))
    return Field(name, np.dtype(array.dtype), tuple(array.shape), partial(_open, array), _dims(array), attrs)
