"""HDF5 files, and so those of NetCDF-4, from a path, a URL or an object of h5py."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any

import numpy as np

from daskkm.errors import InputError
from daskkm.files.damage import blaming, decoding
from daskkm.files.locations import Location
from daskkm.files.shards import FileSet
from daskkm.inputs.array_catalog import ArrayCatalog
from daskkm.inputs.catalog import Catalog, Field, Hints
from daskkm.inputs.coordinates import as_labels, with_roles
from daskkm.inputs.decoding import NETCDF_FILLS
from daskkm.inputs.formats.anndata import Store, describe_cells
from daskkm.inputs.messages import require
from daskkm.inputs.sources.hdf5 import Handle, Hdf5Grid
from daskkm.inputs.values import is_instance

if TYPE_CHECKING:
    import h5py

_BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable"
_BOOKKEEPING = {"CLASS", "NAME", "DIMENSION_LIST", "DIMENSION_LABELS", "REFERENCE_LIST"}


def describe_object(node: h5py.HLObject, hints: Hints) -> Catalog:
    """A dataset or group that the caller has open. Workers open its file for themselves."""
    if node.file.driver in ("core", "fileobj") or not os.path.isfile(node.file.filename):
        raise InputError(
            "this h5py object is not in a file that workers can open; pass its path, or its values"
        )
    if node.file.driver == "sec2" and not os.path.samestat(
        os.fstat(node.file.id.get_vfd_handle()), os.stat(node.file.filename)
    ):
        raise InputError(
            f"{node.file.filename} is now another file than the one that this h5py object has open; "
            "open it again, by its absolute path"
        )
    if node.file.mode != "r":
        node.file.flush()
    files = FileSet(Location(node.file.filename))
    if _is_dataset(node):
        return _describe(files, node.parent.name, hints._replace(inner=node.name.rpartition("/")[2]))
    return _describe(files, node.name, hints)


def describe(files: FileSet, hints: Hints) -> Catalog:
    return _describe(files, "/", hints)


def _describe(files: FileSet, path: str, hints: Hints) -> Catalog:
    handle = Handle(files)
    try:
        with blaming(files), decoding():
            group = handle.node(path)
            catalog = describe_cells(Store(str(files), handle.node, partial(Hdf5Grid, files)), path, hints)
            if catalog is not None:
                catalog.locations, catalog.on_close = files.locations, handle.close
                return catalog
            if hints.inner and _is_here(group, hints.inner) and not _is_dataset(group[hints.inner]):
                return _describe(files, group[hints.inner].name, hints._replace(inner=""))
            fields, attrs = _fields(files, handle, group, hints), _attrs(group)
    except BaseException:
        handle.close()
        raise
    pinned = hints.inner or None
    return ArrayCatalog(
        str(files),
        fields,
        "arrays",
        pinned=pinned,
        locations=files.locations,
        attrs=attrs,
        on_close=handle.close,
    )


def _fields(files: FileSet, handle: Handle, group: h5py.Group, hints: Hints) -> dict[str, Field]:
    paths: list[str] = []
    group.visit(lambda path: None if "_i_table/" in path else paths.append(path))  # PyTables' indexes
    for name in filter(None, (hints.inner, *hints.features)):
        link = group.get(name, getlink=True)
        if is_instance(link, "h5py", "ExternalLink"):
            raise InputError(f"{name!r} in {files} is a link to {link.filename}; open that file instead")
        paths += [name.strip("/")] if name in group else []  # visit follows no link
    datasets = {path: group[path] for path in paths if _holds_values(group[path])}
    field = partial(_field, files, handle)

    def find(above: h5py.Group, name: str) -> Field | None:
        return field(name, above[name]) if _is_here(above, name) and _holds_values(above[name]) else None

    fields = {name: field(name, dataset) for name, dataset in datasets.items()}
    for name, dataset in datasets.items():
        for dim, scale in _scales(dataset).items():
            path = str(PurePosixPath(name).with_name(dim))
            fields.setdefault(path, replace(field(path, scale), named_dims=(dim,)))
    above = (partial(find, group.file[str(path)]) for path in PurePosixPath(group.name).parents)
    return with_roles(fields.values(), _attrs(group), above)


def _is_dataset(node: h5py.HLObject) -> bool:
    return is_instance(node, "h5py", "Dataset")


def _is_here(group: h5py.Group, name: str) -> bool:
    """A link to another file is not followed."""
    return (
        not is_instance(group.get(name, getlink=True), "h5py", "ExternalLink") and group.get(name) is not None
    )


def _scales(dataset: h5py.Dataset) -> dict[str, h5py.Dataset]:
    """The attached scales that their dimension's name does not lead to, in the dataset's group or above."""
    above = PurePosixPath(dataset.name).parents
    dims = _dims(dataset) or [f"dim_{axis}" for axis in range(dataset.ndim)]
    return {
        dims[axis]: scale
        for axis, scale in _attached(dataset).items()
        if _holds_values(scale) and scale.ndim == 1
        if scale.name not in (str(folder / dims[axis]) for folder in above)
    }


def _attached(dataset: h5py.Dataset) -> dict[int, h5py.Dataset]:
    """The first scale of each axis that has one."""
    scales = {}
    for axis, dim in enumerate(() if dataset.is_scale else dataset.dims):
        with suppress(RuntimeError):  # a copy refers to scales that stayed in the other file
            if len(dim) and dim[0].name:
                scales[axis] = dim[0]
    return scales


def _check_layout(dataset: h5py.Dataset, subject: str) -> None:
    """Refuse where the library that wrote the file would give other rows than its dataset has."""
    for axis, scale in _attached(dataset).items():
        if scale.shape and (full := _dimension_length(scale)) > dataset.shape[axis]:
            raise InputError(
                f"{dataset.name} in {subject} has only {dataset.shape[axis]} of the {full} values "
                f"along {scale.name}; pass xarray.open_dataset of the file, which fills in the rest"
            )
    if "pandas_type" in dataset.parent.attrs and not _is_whole_frame(dataset):
        raise InputError(
            f"{subject} is a pandas frame, and not one array of numbers; pass pandas.read_hdf of it"
        )


def _is_whole_frame(block: h5py.Dataset) -> bool:
    """Whether it is all that ``to_hdf`` wrote: numbers, under names or under none."""
    items = block.parent.get("block0_items")
    if items is None or block.parent.attrs.get("nblocks") != 1 or "value_type" in block.attrs:
        return False
    return items.dtype.kind == "S" or np.array_equal(items[()], np.arange(len(items)))


def _dimension_length(scale: h5py.Dataset) -> int:
    """An unlimited dimension without a coordinate is as long as its longest variable."""
    if _holds_values(scale) or scale.maxshape != (None,):
        return int(scale.shape[0])
    users = scale.attrs.get("REFERENCE_LIST", ())
    return max((scale.file[reference].shape[axis] for reference, axis in users), default=0)


def _holds_values(node: h5py.HLObject) -> bool:
    return _is_dataset(node) and node.shape is not None and _BARE_DIMENSION not in str(node.attrs.get("NAME"))


def _dims(dataset: h5py.Dataset) -> tuple[str, ...] | None:
    if dataset.is_scale and (dataset.ndim == 1 or (dataset.ndim == 2 and dataset.dtype == "S1")):
        return (dataset.name.rpartition("/")[2], "characters")[: dataset.ndim]
    scales = {axis: scale.name.rpartition("/")[2] for axis, scale in _attached(dataset).items()}
    dims = tuple(dim.label or scales.get(axis, "") for axis, dim in enumerate(dataset.dims))
    return dims if all(dims) else None


def _attrs(node: h5py.HLObject) -> dict[str, Any]:
    """The attributes that are numbers or text."""
    attrs: dict[str, Any] = {}
    bitfield = require("h5py", "hdf5", "reading HDF5").h5t.BITFIELD
    for name in node.attrs.keys() - _BOOKKEEPING:
        if node.attrs.get_id(name).get_type().get_class() == bitfield:
            continue  # PyTables' booleans, which h5py cannot always read
        try:
            value = node.attrs[name]
        except TypeError:  # a type that NumPy lacks
            continue
        if isinstance(value, np.ndarray) and value.size == 1 and value.dtype.kind in "OS":
            value = value.item()  # NetCDF's string, which holds any text that is not ASCII
        value = value.decode(errors="replace") if isinstance(value, bytes) else value
        if np.asarray(value).dtype.kind in "iufU":
            attrs[name] = value if isinstance(value, str) else np.squeeze(value)[()]
        elif name == "long_name" and np.ndim(value) == 1:  # rioxarray's band names
            attrs[name] = as_labels(np.asarray(value))
    default = NETCDF_FILLS.get(node.dtype.str[1:]) if _is_dataset(node) else None
    if default is not None and (node.fillvalue == default or _is_unfilled_netcdf(node)):
        attrs.setdefault("_FillValue", node.dtype.type(default))
    return dict(sorted(attrs.items()))


def _is_unfilled_netcdf(dataset: h5py.Dataset) -> bool:
    """``fill_value=False`` skips the filling, but masked values are still stored as the default."""
    never = require("h5py", "hdf5", "reading HDF5").h5d.FILL_TIME_NEVER
    return dataset.id.get_create_plist().get_fill_time() == never and "_NCProperties" in dataset.file.attrs


def _field(files: FileSet, handle: Handle, name: str, dataset: h5py.Dataset) -> Field:
    try:
        dtype = dataset.dtype
    except TypeError:  # NumPy has no type for PyTables' times, for one
        return Field(name, None, tuple, dataset.shape)
    field = Field(
        name,
        dtype,
        partial(_open, files, handle, dataset.name),
        dataset.shape,
        _dims(dataset),
        _attrs(dataset),
    )
    if dataset.ndim == 2 and {"matrix", "row_attrs", "col_attrs"} <= dataset.file.keys():
        return replace(field, feature_dim="dim_0")  # Loom's columns are the cells
    items = dataset.parent.get("block0_items") if name.endswith("block0_values") else None
    if items is not None and items.dtype.kind == "S" and items.shape == dataset.shape[1:]:  # pandas' columns
        return replace(field, labels=partial(tuple, as_labels(items[()])))
    return field


def _open(files: FileSet, handle: Handle, path: str) -> Any:
    with blaming(files), decoding():
        dataset = handle.node(path)
        if not dataset.shape:
            return dataset.asstr(errors="replace")[()] if dataset.dtype.kind in "OS" else dataset[()]
        _check_layout(dataset, str(files))
        return Hdf5Grid(files, dataset)
