"""HDF5 datasets, and so the variables of NetCDF-4 files."""

from __future__ import annotations

import os
import threading
import weakref
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import numpy as np

from daskkm.errors import InputError
from daskkm.storage.damage import blaming, decoding
from daskkm.storage.files import FileSet
from daskkm.storage.layout import Box, Shape, cover
from daskkm.storage.location import Location
from daskkm.storage.table import Absent, Cube, Selection, Table, digest, require
from daskkm.storage.variables import Variable, Variables

_CACHE_BYTES = 96 * 2**20
_BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable"
_BOOKKEEPING = ("CLASS", "NAME", "DIMENSION_LIST", "REFERENCE_LIST")


class _Handle:
    """An HDF5 file that opens when first used. It pickles closed."""

    def __init__(self, files: FileSet, cache_bytes: int = 0) -> None:
        self._files, self._cache_bytes = files, cache_bytes
        self._lock = threading.Lock()
        self._open = ExitStack()
        self._nodes: dict[str, Any] = {}
        # This also runs at exit: HDF5 would crash closing a Python file after the interpreter has gone.
        weakref.finalize(self, self._open.close)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Handle, (self._files, self._cache_bytes)

    def node(self, path: str) -> Any:
        with self._lock:
            if not self._nodes:
                h5py = require("h5py", "hdf5", "reading HDF5")
                # Through a Python file HDF5 takes no lock, which another reader's settings could clash with.
                stream = self._open.enter_context(self._files[0].open(int(self._files.sizes[0])))
                file = h5py.File(stream, "r", rdcc_nbytes=self._cache_bytes, rdcc_nslots=10007, rdcc_w0=1)
                self._nodes["/"] = self._open.enter_context(file)
            if path not in self._nodes:  # a dataset's chunk cache lives as long as its object
                self._nodes[path] = self._nodes["/"][path]
            return self._nodes[path]

    def close(self) -> None:
        with self._lock:
            self._nodes.clear()
            self._open.close()


class Hdf5Grid:
    """A ``Grid`` over one dataset."""

    in_memory = False

    def __init__(self, files: FileSet, dataset: Any) -> None:
        self._files, self._path = files, dataset.name
        self.name = f"{dataset.name} in {files}"
        if dataset.is_virtual or dataset.external:
            raise InputError(
                f"{self.name} lies in other files, whose loss would read as fill; copy it into one"
            )
        self.shape: Shape = dataset.shape
        self.chunks: Shape = dataset.chunks or (1,) * dataset.ndim
        self.dtype = np.dtype(dataset.dtype.str)
        self._chunk_bytes = prod(dataset.chunks or (0,)) * self.dtype.itemsize
        strip = self._chunk_bytes * prod(cover(self.shape, self.chunks)[1:])
        self._cache_bytes = min(strip, max(self._chunk_bytes, _CACHE_BYTES))
        self._handle = _Handle(files, self._cache_bytes)
        self._absent = self._find_absent(dataset)

    def _find_absent(self, dataset: Any) -> Absent:
        if dataset.chunks is None:
            return Absent() if dataset.id.get_storage_size() else Absent(1, self.name)
        present = np.zeros(cover(self.shape, self.chunks), bool)
        if dataset.id.get_num_chunks() == present.size:
            return Absent()
        dataset.id.chunk_iter(
            lambda chunk: present.__setitem__(tuple(np.floor_divide(chunk.chunk_offset, self.chunks)), True)
        )
        corner = np.multiply(np.unravel_index(present.argmin(), present.shape), self.chunks)
        return Absent(int(present.size - present.sum()), f"{self.name} at {tuple(corner.tolist())}")

    def read(self, box: Box, out: np.ndarray) -> None:
        ranges = ", ".join(f"{part.start}:{part.stop}" for part in box)
        with blaming(f"[{ranges}] of {self.name}"), decoding():
            dataset = self._handle.node(self._path)
            if self.dtype.kind in "OS":
                out[...] = dataset.asstr("utf-8")[box]
            elif out.flags.c_contiguous and out.dtype == self.dtype:
                dataset.read_direct(out, box)
            else:
                out[...] = dataset[box]

    def overhead_bytes(self, box: Shape) -> int:
        return prod(box) * self.dtype.itemsize + self._cache_bytes + 3 * self._chunk_bytes

    def fingerprint(self) -> str:
        return digest(self._files.fingerprint(), self._path)

    def survey(self) -> Absent:
        return self._absent

    def close(self) -> None:
        self._handle.close()


def open_h5py(node: Any, selection: Selection) -> Table:
    """A dataset or group that the caller has open. Workers open its file for themselves."""
    if node.file.driver in ("core", "fileobj") or not os.path.isfile(node.file.filename):
        raise InputError(
            "this h5py object is not in a file that workers can open; pass its path, or its values"
        )
    if node.file.mode != "r":
        node.file.flush()
    if hasattr(node, "shape"):
        selection.allow("an HDF5 dataset", "feature_dim")
        selection, node = replace(selection, array=node.name.rpartition("/")[2]), node.parent
    return open_hdf5(FileSet(Location(node.file.filename)), selection, node.name)


def open_hdf5(files: FileSet, selection: Selection, group_path: str = "/") -> Table:
    with blaming(files), decoding(), closing(_Handle(files)) as handle:
        group = handle.node(group_path)
        paths: list[str] = []
        group.visit(paths.append)
        paths += [name.strip("/") for name in (selection.array,) if name and name in group]  # a link
        datasets = {path: group[path] for path in paths if getattr(group[path], "shape", None) is not None}
        variables = Variables(
            str(files),
            {
                path: Variable(
                    each.shape, each.dtype, _dims(each), _attrs(each), partial(Hdf5Grid, files, each)
                )
                for path, each in datasets.items()
            },
        )
        names = variables.choose(selection)
        table = replace(variables.open(names, selection), locations=files.locations)
        return replace(table, cube=table.cube and _with_scales(table.cube, datasets[names[0]]))


def _dims(dataset: Any) -> tuple[str, ...] | None:
    if dataset.is_scale and dataset.ndim == 1:
        return (dataset.name.rpartition("/")[2],)
    dims = tuple(dim.label or (dim[0].name.rpartition("/")[2] if len(dim) else "") for dim in dataset.dims)
    return dims if all(dims) else None


def _attrs(dataset: Any) -> dict[str, Any]:
    values = {name: dataset.attrs[name] for name in dataset.attrs if name not in _BOOKKEEPING}
    return {
        name: value.decode(errors="replace") if isinstance(value, bytes) else value
        for name, value in values.items()
    }


def _with_scales(cube: Cube, dataset: Any) -> Cube:
    """Add the dimension scales and the grid mapping as coordinates."""

    def coordinate(dims: tuple[str, ...], source: Any) -> tuple[Any, ...]:
        plain = {
            name: np.squeeze(value).tolist()
            for name, value in _attrs(source).items()
            if not name.startswith("_") and np.asarray(value).dtype.kind in "iufU"
        }
        return dims, source.asstr()[()] if source.dtype.kind in "OS" else source[()], plain

    coords = {
        name: coordinate((name,), dim[0])
        for name, dim in zip(_dims(dataset) or (), dataset.dims, strict=False)
        if name in cube.dims and len(dim) and _BARE_DIMENSION not in str(dim[0].attrs.get("NAME"))
    }
    mapping = _attrs(dataset).get("grid_mapping")
    if mapping and mapping in dataset.parent and dataset.parent[mapping].shape == ():
        coords[mapping] = coordinate((), dataset.parent[mapping])
    return replace(cube, coords=coords, grid_mapping=mapping if mapping in coords else None)
