"""HDF5 files, and so those of NetCDF-4, from a path, a URL or an object of h5py."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from math import prod
from operator import floordiv, setitem
from pathlib import PurePosixPath
from typing import Any

import h5py
import numpy as np

from daskkm.errors import InputError
from daskkm.files.damage import blaming, decoding
from daskkm.files.digests import digest
from daskkm.files.locations import Location
from daskkm.files.shards import FileSet
from daskkm.inputs.array_catalog import ArrayCatalog
from daskkm.inputs.boxes import Box, Shape, cover
from daskkm.inputs.catalog import Catalog, Field, Hints
from daskkm.inputs.coordinates import as_labels, with_roles
from daskkm.inputs.decoding import NETCDF_FILLS
from daskkm.inputs.formats.anndata import Store, describe_cells
from daskkm.inputs.sources.grid import Grid

with suppress(ImportError):
    import hdf5plugin  # noqa: F401 (this registers its filters)

_BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable"
_PLAIN_CLASSES = (h5py.h5t.INTEGER, h5py.h5t.FLOAT, h5py.h5t.STRING)
_BOOKKEEPING = {"CLASS", "NAME", "DIMENSION_LIST", "DIMENSION_LABELS", "REFERENCE_LIST"}
_CACHE_BYTES = 96 * 2**20
# HDF5 reads its metadata in many small pieces, and one chunk at a time.
_METADATA_BYTES, _READ_AHEAD_BYTES = 2**16, 2**22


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
        for name in filter(None, (hints.inner, *hints.features)):
            if isinstance(link := group.get(name, getlink=True), h5py.ExternalLink):
                raise InputError(f"{name!r} in {files} is a link to {link.filename}; open that file instead")
        if hints.inner and isinstance(inner := group.get(hints.inner), h5py.Group):
            return describe(files, hints._replace(inner=""), inner.name)
        fields = _fields(files, group, hints)
        return ArrayCatalog(str(files), fields, "arrays", pinned=hints.inner or None, attrs=_attrs(group))


@contextmanager
def _opened(files: FileSet, path: str) -> Iterator[Any]:
    with blaming(files), decoding(), ExitStack() as stack:
        yield _open_file(files, stack, _METADATA_BYTES)[path]


def _fields(files: FileSet, group: h5py.Group, hints: Hints) -> dict[str, Field]:
    paths: list[str] = []
    group.visit(lambda path: None if "_i_table/" in path else paths.append(path))  # PyTables' indexes
    named = filter(None, (hints.inner, *hints.features))
    paths += [name.strip("/") for name in named if name in group]  # visit follows no link
    fields = {path: _field(files, path, group[path]) for path in paths if _holds_values(group[path])}
    for name, array in list(fields.items()):  # a scale is its axis' coordinate, wherever else it lies
        for axis, scale in _scales(group[name]).items():
            dim, path = array.dims[axis], str(PurePosixPath(name).with_name(array.dims[axis]))
            if _holds_values(scale) and scale.ndim == 1:
                fields.setdefault(path, replace(_field(files, path, scale), named_dims=(dim,)))
    return with_roles(fields.values(), _attrs(group))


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
        return _Dataset(files, dataset)


def _open_file(files: FileSet, stack: ExitStack, read_ahead: int, cache_bytes: int = 0) -> h5py.File:
    """Through a Python file HDF5 takes no lock, which another reader's settings could clash with."""
    stream = stack.enter_context(files[0].open(int(files.sizes[0]), read_ahead))
    return stack.enter_context(h5py.File(stream, "r", rdcc_nbytes=cache_bytes, rdcc_nslots=10007, rdcc_w0=1))


class _Handle:
    """A dataset that opens when first used, and keeps its cache of chunks until closed. It pickles closed."""

    def __init__(self, files: FileSet, path: str, cache_bytes: int) -> None:
        self._arguments, self._lock, self._open = (files, path, cache_bytes), threading.Lock(), ExitStack()
        self._dataset: h5py.Dataset | None = None
        # This also runs at exit: HDF5 would crash closing a Python file after the interpreter has gone.
        weakref.finalize(self, self._open.close)

    def __reduce__(self) -> tuple[object, ...]:
        return _Handle, self._arguments

    def read(self, box: Box, out: np.ndarray) -> None:
        files, path, cache_bytes = self._arguments
        with self._lock:  # h5py serves one thread at a time anyway
            if self._dataset is None:
                self._dataset = _open_file(files, self._open, _READ_AHEAD_BYTES, cache_bytes)[path]
            if out.dtype == object:  # Latin-1 names and binary keys are no damage; escapes keep them distinct
                out[...] = self._dataset.asstr("utf-8", "backslashreplace")[box]
            elif out.flags.c_contiguous and out.dtype == self._dataset.dtype:
                self._dataset.read_direct(out, box)
            else:
                out[...] = self._dataset[box]

    def close(self) -> None:
        with self._lock:
            self._dataset = None
            self._open.close()


class _Dataset(Grid):
    def __init__(self, files: FileSet, dataset: h5py.Dataset) -> None:
        name, dtype = f"{dataset.name} in {files}", np.dtype(dataset.dtype.str)
        super().__init__(name, dataset.shape, dtype, dataset.chunks)
        _check_readable(dataset, self.name, int(files.sizes[0]))
        self._files, self._path, self.fill = files, dataset.name, dataset.fillvalue
        self._chunk_bytes = prod(dataset.chunks or (0,)) * self.dtype.itemsize
        strip = self._chunk_bytes * prod(cover(self.shape, self.chunks)[1:])
        self._cache_bytes = min(strip, max(self._chunk_bytes, _CACHE_BYTES))
        self.is_remote = not files.root.is_local
        self._handle, self.missing = _Handle(files, dataset.name, self._cache_bytes), _absent_chunks(dataset)

    def read(self, box: Box, out: np.ndarray) -> None:
        ranges = ", ".join(f"{part.start}:{part.stop}" for part in box)
        with blaming(f"[{ranges}] of {self.name}"), decoding():
            self._handle.read(box, out)

    def overhead_bytes(self, box: Shape) -> int:
        box_bytes = prod(box) * self.dtype.itemsize
        fetched = 2 * (box_bytes + _READ_AHEAD_BYTES) * self.is_remote  # a response is gathered, then joined
        return box_bytes + fetched + self._cache_bytes + 3 * self._chunk_bytes

    def fingerprint(self) -> str:
        return digest(self._files.fingerprint(), self._path)

    def close(self) -> None:
        self._handle.close()


def _absent_chunks(dataset: h5py.Dataset) -> np.ndarray | None:
    if dataset.chunks is None or dataset.id.get_num_chunks() == prod(cover(dataset.shape, dataset.chunks)):
        return None
    absent: Any = np.ones(cover(dataset.shape, chunks := dataset.chunks), bool)
    dataset.id.chunk_iter(lambda at: setitem(absent, tuple(map(floordiv, at.chunk_offset, chunks)), False))
    return np.packbits(absent, axis=0)


def _check_readable(dataset: h5py.Dataset, name: str, file_bytes: int) -> None:
    if dataset.is_virtual or dataset.external:
        raise InputError(f"{name} lies in other files, whose loss would read as fill; copy it into one")
    # A header can claim any shape, and the file need not hold it.
    if dataset.chunks is None and not prod(dataset.shape) <= dataset.id.get_storage_size() <= file_bytes:
        raise InputError(f"{name} has shape {dataset.shape}, but its values were never written")
    settings = dataset.id.get_create_plist()  # HDF5 would report a missing decompressor as it does damage
    for number, *_, label in map(settings.get_filter, range(settings.get_nfilters())):
        if not h5py.h5z.filter_avail(number):
            codec = label.decode(errors="replace").partition(";")[0] or number
            raise InputError(f"{name} is compressed with HDF5 filter {codec}: pip install hdf5plugin")
