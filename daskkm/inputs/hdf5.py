"""HDF5 datasets, and so the variables of NetCDF-4 files."""

from __future__ import annotations

import os
import re
import threading
import warnings
import weakref
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from dataclasses import replace
from functools import partial
from math import prod
from operator import floordiv
from pathlib import PurePosixPath
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from daskkm.errors import InputError
from daskkm.files.damage import blaming, decoding
from daskkm.files.digests import digest
from daskkm.files.failures import for_each
from daskkm.files.locations import Location
from daskkm.files.ranges import RangeReader
from daskkm.files.shards import FileSet
from daskkm.inputs.anndata import open_stored_anndata
from daskkm.inputs.boxes import Box, Shape, cover, shape_of
from daskkm.inputs.cube.coordinates import as_labels, with_stored_coordinates
from daskkm.inputs.cube.variables import Variable, Variables
from daskkm.inputs.opened import Absent, OpenedInput, Selection, listed, require
from daskkm.inputs.reuse import ChunkCache, ChunkPart, chunk_parts, chunks_in_flight

if TYPE_CHECKING:
    import h5py

_CACHE_BYTES = 96 * 2**20
_READ_AHEAD_BYTES = 2**16  # HDF5 reads its metadata in many small pieces
_BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable"
_BOOKKEEPING = {"CLASS", "NAME", "DIMENSION_LIST", "DIMENSION_LABELS", "REFERENCE_LIST"}
_PANDAS_TIME = re.compile(r"(datetime|timedelta)64(?:\[([mun]?s)\b.*\])?")
_TIME_UNITS = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
# What NetCDF stores for a masked value when no _FillValue is set. Its unsigned ones are also real values.
_NETCDF_FILLS = {"f4": 15 * 2.0**119, "f8": 15 * 2.0**119, "i2": 1 - 2**15, "i4": 1 - 2**31, "i8": 2 - 2**63}


class _Handle:
    """An HDF5 file that opens when first used. It pickles closed."""

    def __init__(self, files: FileSet, cache_bytes: int = 0) -> None:
        self._files, self._cache_bytes = files, cache_bytes
        self._lock = threading.Lock()
        self._open = ExitStack()
        self._nodes: dict[str, h5py.HLObject] = {}
        self._stream: IO[bytes] | RangeReader | None = None
        # This also runs at exit: HDF5 would crash closing a Python file after the interpreter has gone.
        weakref.finalize(self, self._open.close)

    def __reduce__(self) -> tuple[object, ...]:
        return _Handle, (self._files, self._cache_bytes)

    def node(self, path: str) -> h5py.HLObject:
        with self._lock:
            if not self._nodes:
                h5py = require("h5py", "hdf5", "reading HDF5")
                with suppress(ImportError):
                    import hdf5plugin  # noqa: F401 (this registers its filters)
                # Through a Python file HDF5 takes no lock, which another reader's settings could clash with.
                self._stream = self._files[0].open(int(self._files.sizes[0]), _READ_AHEAD_BYTES)
                self._open.callback(self._stream.close)
                file = h5py.File(
                    self._stream, "r", rdcc_nbytes=self._cache_bytes, rdcc_nslots=10007, rdcc_w0=1
                )
                self._nodes["/"] = self._open.enter_context(file)
            if path not in self._nodes:  # a dataset's chunk cache lives as long as its object
                self._nodes[path] = self._nodes["/"][path]
            return self._nodes[path]

    def prefetched(self, start: int, length: int) -> AbstractContextManager[None]:
        """h5py reads under one lock for the whole process, so remote bytes are fetched before it is taken."""
        if isinstance(self._stream, RangeReader) and length:
            return self._stream.prefetched(start, length)
        return nullcontext()

    def close(self) -> None:
        with self._lock:
            self._nodes.clear()
            self._open.close()


class Hdf5Grid:
    """A ``Grid`` over one dataset."""

    in_memory = False

    def __init__(self, files: FileSet, dataset: h5py.Dataset) -> None:
        self._files, self._path = files, dataset.name
        self.name = f"{dataset.name} in {files}"
        if dataset.is_virtual or dataset.external:
            raise InputError(
                f"{self.name} lies in other files, whose loss would read as fill; copy it into one"
            )
        _check_filters(dataset, self.name)
        self.shape: Shape = dataset.shape
        self.chunks: Shape = dataset.chunks or (1,) * dataset.ndim
        self.dtype = np.dtype(dataset.dtype.str)
        self._chunk_bytes = prod(dataset.chunks or (0,)) * self.dtype.itemsize
        strip = self._chunk_bytes * prod(cover(self.shape, self.chunks)[1:])
        self._cache_bytes = min(strip, max(self._chunk_bytes, _CACHE_BYTES))
        self.is_remote = not files.root.is_local
        self._by_chunk = self.is_remote and dataset.chunks is not None
        self._handle = _Handle(files, 0 if self._by_chunk else self._cache_bytes)
        self._cache = ChunkCache()
        self._offset = dataset.id.get_offset()  # None unless it is stored in one piece
        self._places = np.zeros((*cover(self.shape, self.chunks), 2) if self._by_chunk else 0, np.int64)
        self._absent = self._survey(dataset)

    def _survey(self, dataset: h5py.Dataset) -> Absent:
        """Find the absent chunks, and in a remote file the offset and length of the others."""
        if dataset.chunks is None:
            return Absent() if dataset.id.get_storage_size() else Absent(1, self.name)
        present = np.zeros(cover(self.shape, self.chunks), bool)
        if not self._by_chunk and dataset.id.get_num_chunks() == present.size:
            return Absent()

        def note(chunk: h5py.h5d.StoreInfo) -> None:
            at = tuple(map(floordiv, chunk.chunk_offset, self.chunks))
            present[at] = True
            if self._by_chunk:
                self._places[at] = chunk.byte_offset, chunk.size

        dataset.id.chunk_iter(note)
        if present.all():
            return Absent()
        corner = np.multiply(np.unravel_index(present.argmin(), present.shape), self.chunks)
        return Absent(int(present.size - present.sum()), f"{self.name} at {tuple(corner.tolist())}")

    def read(self, box: Box, out: np.ndarray) -> None:
        ranges = ", ".join(f"{part.start}:{part.stop}" for part in box)
        with blaming(f"[{ranges}] of {self.name}"), decoding():
            dataset = self._handle.node(self._path)
            if self._by_chunk:
                parts = chunk_parts(self.shape, self.chunks, box, out)
                with self._cache.reading(
                    {part.chunk for part in parts}, self._cache_bytes // self._chunk_bytes
                ):
                    for_each(partial(self._read_part, dataset), parts, chunks_in_flight(self._chunk_bytes))
                return
            with self._handle.prefetched(*self._span(box)):
                if out.flags.c_contiguous and out.dtype == self.dtype and self.dtype.kind not in "OS":
                    dataset.read_direct(out, box)
                else:
                    out[...] = self._values(dataset, box)

    def _span(self, box: Box) -> tuple[int, int]:
        """The offset and length of a box that is one run of bytes in a remote file."""
        if not self.is_remote or self._offset is None or self.dtype.hasobject:
            return 0, 0
        first = int(np.ravel_multi_index([part.start for part in box], self.shape))
        count = int(np.ravel_multi_index([part.stop - 1 for part in box], self.shape)) - first + 1
        is_run = count == prod(shape_of(box))
        return self._offset + first * self.dtype.itemsize, count * self.dtype.itemsize if is_run else 0

    def _read_part(self, dataset: h5py.Dataset, part: ChunkPart) -> None:
        def decode() -> np.ndarray:
            box = tuple(slice(at * n, (at + 1) * n) for at, n in zip(part.chunk, self.chunks, strict=True))
            with self._handle.prefetched(*self._places[part.chunk].tolist()):
                return self._values(dataset, box)

        part.out[...] = self._cache.take(part.chunk, part.chunk_size, part.out.size, decode)[part.box]

    def _values(self, dataset: h5py.Dataset, box: Box) -> np.ndarray:
        # Latin-1 names and binary keys are no damage, and with escapes they stay distinct.
        return dataset.asstr("utf-8", "backslashreplace")[box] if self.dtype.kind in "OS" else dataset[box]

    def overhead_bytes(self, box: Shape) -> int:
        chunks = 3 * self._chunk_bytes
        if self._by_chunk:
            return self._cache_bytes + chunks * (1 + chunks_in_flight(self._chunk_bytes))
        copies = 3 if self.is_remote else 1  # a response is gathered, then joined
        return copies * prod(box) * self.dtype.itemsize + self._cache_bytes + chunks

    def fingerprint(self) -> str:
        return digest(self._files.fingerprint(), self._path)

    def survey(self) -> Absent:
        return self._absent

    def close(self) -> None:
        self._handle.close()
        self._cache = ChunkCache()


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
    with blaming(files), decoding(), closing(_Handle(files)) as handle:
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
            table = _with_pandas_columns(table, group[names[0]], is_chosen=selection.array is not None)
        found = variables.coordinates(names[0], table.cube or table.row_cube)
        return with_stored_coordinates(table, found, arrays[names[0]].attrs.get("grid_mapping"))


def _scales(files: FileSet, dataset: h5py.Dataset) -> dict[str, Variable]:
    """The attached scales that their dimension's name does not lead to, in the dataset's group or above."""
    above = PurePosixPath(dataset.name).parents
    dims = _dims(dataset) or [f"dim_{axis}" for axis in range(dataset.ndim)]
    attached = zip(dims, () if dataset.is_scale else dataset.dims, strict=False)
    return {
        name: replace(_variable(files, dim[0]), dims=(name,))
        for name, dim in attached
        if len(dim) and _holds_values(dim[0]) and dim[0].ndim == 1
        if dim[0].name not in (str(folder / name) for folder in above)
    }


def _find(files: FileSet, group: h5py.Group, name: str) -> Variable | None:
    is_here = not hasattr(group.get(name, getlink=True), "filename")
    return _variable(files, group[name]) if is_here and _holds_values(group.get(name)) else None


def _check_layout(dataset: h5py.Dataset, selection: Selection, subject: str) -> None:
    """Where the library that wrote the file would give other rows than its dataset has."""
    for axis, dim in enumerate(() if dataset.is_scale else dataset.dims):
        if len(dim) and dim[0].shape and (full := _dimension_length(dim[0])) != dataset.shape[axis]:
            warnings.warn(
                f"{dataset.name} in {subject} has {dataset.shape[axis]} values along {dim[0].name}, which "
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


def _with_pandas_columns(table: OpenedInput, block: h5py.Dataset, is_chosen: bool) -> OpenedInput:
    """``to_hdf`` stores one block for the columns of each type, and pickles those of objects."""
    columns = _pandas_labels(block.parent, block.name.rpartition("/")[2].removesuffix("values") + "items")
    columns = columns if len(columns) == table.values.shape[1] else []
    if block.parent.attrs.get("nblocks", 1) > 1 and not is_chosen:
        warnings.warn(
            f"{table.description} is only the columns of one type ({listed(columns)}) of a pandas frame; "
            "to cluster others, pass pandas.read_hdf of the file",
            stacklevel=2,
        )
    return replace(table, feature_coords={"column": columns} if columns else None)


def _pandas_labels(frame: h5py.Group, name: str) -> list[str]:
    """A block's columns, as ``str`` gives them. A MultiIndex is stored as levels, with codes for each."""
    count = frame.attrs.get(f"{name}_nlevels", 0)
    levels = [frame.get(f"{name}_level{at}") for at in range(count)] or [frame.get(name)]
    if any(level is None or level.ndim != 1 or level.dtype.kind not in "Siuf" for level in levels):
        return []
    if not count:
        kind = np.bytes_(levels[0].attrs.get("kind", b"")).decode()
        is_time = kind.startswith("datetime64[") and levels[0].dtype == np.int64
        return as_labels(levels[0][()].view(kind) if is_time else levels[0][()])
    parts = (level[()][frame[f"{name}_label{at}"][()]] for at, level in enumerate(levels))
    values = (as_labels(part) if part.dtype.kind == "S" else part.tolist() for part in parts)
    return list(map(str, zip(*values, strict=True)))


def _holds_values(node: h5py.HLObject) -> bool:
    return getattr(node, "shape", None) is not None and _BARE_DIMENSION not in str(node.attrs.get("NAME"))


def _check_filters(dataset: h5py.Dataset, name: str) -> None:
    """HDF5 would report a missing decompressor as it does damage."""
    h5py, settings = require("h5py", "hdf5", "reading HDF5"), dataset.id.get_create_plist()
    for number, *_, label in map(settings.get_filter, range(settings.get_nfilters())):
        if not h5py.h5z.filter_avail(number):
            codec = label.decode(errors="replace").partition(";")[0] or number
            raise InputError(f"{name} is compressed with HDF5 filter {codec}: pip install hdf5plugin")


def _dims(dataset: h5py.Dataset) -> tuple[str, ...] | None:
    if dataset.is_scale and (dataset.ndim == 1 or (dataset.ndim == 2 and dataset.dtype == "S1")):
        return (dataset.name.rpartition("/")[2], "characters")[: dataset.ndim]
    dims = tuple(dim.label or (dim[0].name.rpartition("/")[2] if len(dim) else "") for dim in dataset.dims)
    return dims if all(dims) else None


def _attrs(node: h5py.HLObject) -> dict[str, Any]:
    """The attributes that are numbers or text."""
    attrs: dict[str, Any] = {}
    for name in node.attrs.keys() - _BOOKKEEPING:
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
    if time := _PANDAS_TIME.fullmatch(str(attrs.get("value_type", attrs.get("kind")))):
        unit = _TIME_UNITS[time[2] or "ns"]  # in CF's words
        attrs |= (
            {"units": f"{unit} since 1970-01-01"}
            if time[1] == "datetime"
            else {"units": unit, "dtype": f"timedelta64[{time[2] or 'ns'}]"}
        )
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
