"""Opening the datasets of an HDF5 file, from a path, a URL or an object of h5py."""

from __future__ import annotations

import os
import warnings
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any

import numpy as np

from daskkm.errors import InputError
from daskkm.files.damage import blaming, decoding
from daskkm.files.locations import Location
from daskkm.files.shards import FileSet
from daskkm.inputs.anndata import open_stored_anndata
from daskkm.inputs.cube.coordinates import as_labels, with_stored_coordinates
from daskkm.inputs.cube.variables import Variable, Variables
from daskkm.inputs.hdf5.grid import Handle, Hdf5Grid
from daskkm.inputs.hdf5.pandas_blocks import time_attrs, with_pandas_columns
from daskkm.inputs.opened import OpenedInput, Selection, require

if TYPE_CHECKING:
    import h5py

_BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable"
_BOOKKEEPING = {"CLASS", "NAME", "DIMENSION_LIST", "DIMENSION_LABELS", "REFERENCE_LIST"}
# What NetCDF stores for a masked value when no _FillValue is set. Its unsigned ones are also real values.
_NETCDF_FILLS = {"f4": 15 * 2.0**119, "f8": 15 * 2.0**119, "i2": 1 - 2**15, "i4": 1 - 2**31, "i8": 2 - 2**63}


def open_h5py(node: h5py.HLObject, selection: Selection) -> OpenedInput:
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
    if hasattr(node, "shape"):
        selection.allow("an HDF5 dataset", "feature_dim")
        selection, node = replace(selection, array=node.name.rpartition("/")[2]), node.parent
    return open_hdf5(FileSet(Location(node.file.filename)), selection, node.name)


def open_hdf5(files: FileSet, selection: Selection, group_path: str = "/") -> OpenedInput:
    with blaming(files), decoding(), closing(Handle(files)) as handle:
        group = handle.node(group_path)
        if cells := open_stored_anndata(group, selection, str(files), partial(Hdf5Grid, files)):
            return replace(cells, locations=files.locations)
        # A link to another file is not followed.
        is_here = selection.array and not hasattr(group.get(selection.array, getlink=True), "filename")
        if is_here and hasattr(inner := group.get(selection.array), "visit"):
            group, selection = inner, replace(selection, array=None)
        paths: list[str] = []
        group.visit(lambda path: None if "_i_table/" in path else paths.append(path))  # PyTables' indexes
        for name in filter(None, (selection.array, *(selection.variables or ()))):
            link = group.get(name, getlink=True)
            if hasattr(link, "filename"):
                raise InputError(f"{name!r} in {files} is a link to {link.filename}; open that file instead")
            paths += [name.strip("/")] if name in group else []  # visit follows no link
        arrays = {path: _variable(files, group[path]) for path in paths if _holds_values(group[path])}
        variables = Variables(str(files), arrays, _attrs(group))
        names = variables.choose(selection)
        _check_layout(group[names[0]], selection, str(files))
        variables.add_coordinates(_scales(files, group[names[0]]))
        above = (group.file[str(path)] for path in PurePosixPath(group.name).parents)
        variables.inherit(names, (partial(_find, files, each) for each in above))
        table = replace(variables.open(names, selection), locations=files.locations)
        if names[0].endswith("_values") and "pandas_type" in group[names[0]].parent.attrs:
            table = with_pandas_columns(table, group[names[0]], is_chosen=selection.array is not None)
        found = variables.coordinates(names[0], table.cube or table.row_cube)
        return with_stored_coordinates(table, found, arrays[names[0]].attrs.get("grid_mapping"))


def _scales(files: FileSet, dataset: h5py.Dataset) -> dict[str, Variable]:
    """The attached scales that their dimension's name does not lead to, in the dataset's group or above."""
    above = PurePosixPath(dataset.name).parents
    dims = _dims(dataset) or [f"dim_{axis}" for axis in range(dataset.ndim)]
    return {
        dims[axis]: replace(_variable(files, scale), dims=(dims[axis],))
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


def _find(files: FileSet, group: h5py.Group, name: str) -> Variable | None:
    is_here = not hasattr(group.get(name, getlink=True), "filename")
    return _variable(files, group[name]) if is_here and _holds_values(group.get(name)) else None


def _check_layout(dataset: h5py.Dataset, selection: Selection, subject: str) -> None:
    """Where the library that wrote the file would give other rows than its dataset has."""
    for axis, scale in _attached(dataset).items():
        if scale.shape and (full := _dimension_length(scale)) != dataset.shape[axis]:
            warnings.warn(
                f"{dataset.name} in {subject} has {dataset.shape[axis]} values along {scale.name}, which "
                f"has {full}; it is read as far as it was written, and without that coordinate",
                stacklevel=1,
            )
    if dataset.name.endswith("/table") and "pandas_type" in dataset.parent.attrs:
        raise InputError(f"{subject} is a pandas frame in format='table'; pass pandas.read_hdf of the file")
    if (
        {"matrix", "row_attrs", "col_attrs"} <= dataset.file.keys()
        and dataset.ndim == 2
        and not selection.feature_dim
    ):
        warnings.warn(
            f"{subject} is a Loom file, so its rows are genes; to cluster the cells, "
            "pass feature_dim='dim_0' (--feature-dim dim_0), or anndata.io.read_loom of the file",
            stacklevel=1,
        )


def _dimension_length(scale: h5py.Dataset) -> int:
    """An unlimited dimension without a coordinate is as long as its longest variable."""
    if _holds_values(scale) or scale.maxshape != (None,):
        return int(scale.shape[0])
    users = scale.attrs.get("REFERENCE_LIST", ())
    return max((scale.file[reference].shape[axis] for reference, axis in users), default=0)


def _holds_values(node: h5py.HLObject) -> bool:
    return getattr(node, "shape", None) is not None and _BARE_DIMENSION not in str(node.attrs.get("NAME"))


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
    attrs |= time_attrs(attrs)
    default = _NETCDF_FILLS.get(node.dtype.str[1:]) if hasattr(node, "dtype") else None
    if default is not None and (node.fillvalue == default or _is_unfilled_netcdf(node)):
        attrs.setdefault("_FillValue", node.dtype.type(default))
    return dict(sorted(attrs.items()))


def _is_unfilled_netcdf(dataset: h5py.Dataset) -> bool:
    """``fill_value=False`` skips the filling, but masked values are still stored as the default."""
    never = require("h5py", "hdf5", "reading HDF5").h5d.FILL_TIME_NEVER
    return dataset.id.get_create_plist().get_fill_time() == never and "_NCProperties" in dataset.file.attrs


def _variable(files: FileSet, dataset: h5py.Dataset) -> Variable:
    try:
        dtype = dataset.dtype
    except TypeError:  # NumPy has no type for PyTables' times, for one
        return Variable(dataset.shape, np.dtype("V"), None, {}, lambda: None)

    def load() -> Any:
        if dataset.shape:
            return Hdf5Grid(files, dataset)
        return dataset.asstr(errors="replace")[()] if dataset.dtype.kind in "OS" else dataset[()]

    return Variable(dataset.shape, dtype, _dims(dataset), _attrs(dataset), load)
