"""HDF5 files, and so those of NetCDF-4, from a path, a URL or an object of h5py."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import PurePosixPath
from typing import Any

import h5py
import numpy as np

from daskkm.errors import InputError
from daskkm.files.damage import blaming, decoding
from daskkm.files.locations import Location
from daskkm.files.shards import FileSet
from daskkm.inputs.array_catalog import ArrayCatalog
from daskkm.inputs.catalog import Catalog, Field, Hints
from daskkm.inputs.coordinates import as_labels, in_reach, with_roles
from daskkm.inputs.decoding import NETCDF_FILLS
from daskkm.inputs.formats.anndata import Store, describe_cells
from daskkm.inputs.sources.hdf5 import Handle, Hdf5Grid

_BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable"
_PLAIN_CLASSES = (h5py.h5t.INTEGER, h5py.h5t.FLOAT, h5py.h5t.STRING)
_BOOKKEEPING = {"CLASS", "NAME", "DIMENSION_LIST", "DIMENSION_LABELS", "REFERENCE_LIST"}


def describe_object(node: h5py.HLObject, hints: Hints) -> Catalog:
    """A dataset or group that the caller has open. Workers open its file for themselves."""
    file = node.file
    is_stored = file.driver not in ("core", "fileobj") and os.path.isfile(file.filename)
    if is_stored and file.driver == "sec2":  # its name may now mean another file
        is_stored = os.path.samestat(os.fstat(file.id.get_vfd_handle()), os.stat(file.filename))
    if not is_stored:
        raise InputError(
            f"workers would not find this h5py object in {file.filename}; pass its path or its values"
        )
    if file.mode != "r":
        file.flush()
    files, (folder, _, leaf) = FileSet(Location(file.filename)), node.name.rpartition("/")
    path, inner = (folder or "/", leaf) if isinstance(node, h5py.Dataset) else (node.name, "")
    return replace(describe(files, hints._replace(inner=inner), path), locations=files.locations)


def describe(files: FileSet, hints: Hints, path: str = "/") -> Catalog:
    with _opened(files, path) as group:
        store = Store(str(files), partial(_opened, files), partial(_open, files))
        if catalog := describe_cells(store, group, hints):
            return catalog
        if hints.inner and isinstance(inner := _here(group, hints.inner), h5py.Group):
            return describe(files, hints._replace(inner=""), inner.name)
        fields = _fields(files, group, hints)
        return ArrayCatalog(str(files), fields, "arrays", pinned=hints.inner or None, attrs=_attrs(group))


@contextmanager
def _opened(files: FileSet, path: str) -> Iterator[Any]:
    with blaming(files), decoding(), closing(Handle(files)) as handle:
        yield handle.node(path)


def _here(group: h5py.Group, name: str) -> h5py.HLObject | None:
    """A link to another file is not followed."""
    return None if isinstance(group.get(name, getlink=True), h5py.ExternalLink) else group.get(name)


def _fields(files: FileSet, group: h5py.Group, hints: Hints) -> dict[str, Field]:
    paths: list[str] = []
    group.visit(lambda path: None if "_i_table/" in path else paths.append(path))  # PyTables' indexes
    for name in filter(None, (hints.inner, *hints.features)):
        if isinstance(link := group.get(name, getlink=True), h5py.ExternalLink):
            raise InputError(f"{name!r} in {files} is a link to {link.filename}; open that file instead")
        paths += [name.strip("/")] if name in group else []  # visit follows no link
    fields = {path: _field(files, path, group[path]) for path in paths if _holds_values(group[path])}
    for name, array in list(fields.items()):  # a scale is its axis' coordinate, wherever else it lies
        for axis, scale in _scales(group[name]).items():
            dim, path = array.dims[axis], str(PurePosixPath(name).with_name(array.dims[axis]))
            is_found = scale.name in in_reach(group[name].name, dim)  # by the name of its dimension
            if _holds_values(scale) and scale.ndim == 1 and not is_found:
                fields.setdefault(path, replace(_field(files, path, scale), named_dims=(dim,)))

    def above(leaf: str) -> Field | None:
        found = (_here(group.file, str(folder / leaf)) for folder in PurePosixPath(group.name).parents)
        return next((_field(files, leaf, each) for each in found if _holds_values(each)), None)

    return with_roles(fields.values(), _attrs(group), above)


def _holds_values(node: Any) -> bool:
    is_array = isinstance(node, h5py.Dataset) and node.shape is not None
    return is_array and _BARE_DIMENSION not in str(node.attrs.get("NAME"))


def _scales(dataset: h5py.Dataset) -> dict[int, h5py.Dataset]:
    """The first scale of each axis that has one."""
    scales = {}
    for axis, dim in enumerate(() if dataset.is_scale else dataset.dims):
        with suppress(RuntimeError):  # a copy refers to scales that stayed in the other file
            if len(dim) and dim[0].name:
                scales[axis] = dim[0]
    return scales


def _dims(dataset: h5py.Dataset) -> tuple[str, ...] | None:
    if dataset.is_scale and (dataset.ndim == 1 or (dataset.ndim == 2 and dataset.dtype == "S1")):
        return (dataset.name.rpartition("/")[2], "characters")[: dataset.ndim]
    scales = {axis: scale.name.rpartition("/")[2] for axis, scale in _scales(dataset).items()}
    dims = tuple(dim.label or scales.get(axis, "") for axis, dim in enumerate(dataset.dims))
    return dims if all(dims) else None


def _attrs(node: h5py.HLObject) -> dict[str, Any]:
    """The attributes that are numbers or text."""
    attrs: dict[str, Any] = {}
    for name in sorted(node.attrs.keys() - _BOOKKEEPING):
        if node.attrs.get_id(name).get_type().get_class() not in _PLAIN_CLASSES:
            continue  # such as PyTables' booleans and times, which h5py cannot always read
        value = np.squeeze(node.attrs[name])
        if value.dtype.kind in "OSU" and all(isinstance(each, str | bytes) for each in value.flat):
            attrs[name] = as_labels(value.ravel()) if value.ndim else as_labels(value.ravel())[0]
        elif value.dtype.kind in "iuf":
            attrs[name] = value[()]
    return attrs


def _field(files: FileSet, name: str, dataset: h5py.Dataset) -> Field:
    try:
        dtype, attrs = dataset.dtype, _attrs(dataset)
    except TypeError:  # NumPy has no type for PyTables' times, for one
        return Field(name, None, dataset.shape)
    if (fill := NETCDF_FILLS.get(dtype.str[1:])) is not None:
        # With fill_value=False, NetCDF skips the filling, but still stores masked values as the default.
        is_unfilled = dataset.id.get_create_plist().get_fill_time() == h5py.h5d.FILL_TIME_NEVER
        if dataset.fillvalue == fill or (is_unfilled and "_NCProperties" in dataset.file.attrs):
            attrs.setdefault("_FillValue", dtype.type(fill))
    field = Field(name, dtype, dataset.shape, partial(_open, files, dataset.name), _dims(dataset), attrs)
    is_loom = dataset.ndim == 2 and {"matrix", "row_attrs", "col_attrs"} <= dataset.file.keys()
    return replace(field, feature_dim="dim_0") if is_loom else field  # Loom's columns are the cells


def _open(files: FileSet, path: str) -> Any:
    """Refuse where the library that wrote the file would give other rows than its dataset has."""
    with _opened(files, path) as dataset:
        if not dataset.shape:
            return dataset.asstr(errors="replace")[()] if dataset.dtype.kind in "OS" else dataset[()]
        if "pandas_type" in dataset.parent.attrs:
            raise InputError(f"{files} is a pandas frame, and not one array; pass pandas.read_hdf of it")
        for axis, scale in _scales(dataset).items():
            # An unlimited dimension without a coordinate is as long as its longest variable.
            users = scale.attrs.get("REFERENCE_LIST", ()) if scale.maxshape == (None,) else ()
            lengths = [*scale.shape[:1], *(scale.file[user].shape[along] for user, along in users)]
            if (full := max(lengths, default=0)) > dataset.shape[axis]:
                raise InputError(
                    f"{path} in {files} has only {dataset.shape[axis]} of the {full} values along "
                    f"{scale.name}; pass xarray.open_dataset of the file, which fills in the rest"
                )
        return Hdf5Grid(files, dataset)
