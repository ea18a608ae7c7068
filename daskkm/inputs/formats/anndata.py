"""Single cells: AnnData's files, stores and objects, and the HDF5 files of 10x Genomics.

Cells are the rows, and their names the ids. The matrices and the names are streamed by the readers of HDF5
and Zarr, and anndata loads the annotations that are asked for.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from daskkm.errors import InputError
from daskkm.inputs import formats
from daskkm.inputs.array_catalog import ArrayCatalog
from daskkm.inputs.arrays import MemoryGrid
from daskkm.inputs.catalog import Catalog, Field, Hints
from daskkm.inputs.choice import Request
from daskkm.inputs.choose import choose
from daskkm.inputs.messages import listed, require
from daskkm.inputs.sources.base import BaseSource, Values
from daskkm.inputs.sources.grid import Grid, GridSource, Layer
from daskkm.inputs.values import is_instance

Node: TypeAlias = Any  # a group or an array, of h5py or of Zarr, which are used in the same way

_SPARSE = ("csr_matrix", "csc_matrix")
_NOT_CELLS = ("var", "varm", "varp", "uns", "obs")
_ANY_NUMBERS = np.dtype(np.float32)  # a matrix shows its own type once it is opened


def _catalog(subject: str, matrices: Iterable[Field], names: Field, obs: dict[str, Any]) -> ArrayCatalog:
    """``obs`` has a function that loads each column."""
    fields = {each.name: each for each in (*matrices, replace(names, name="obs_names"))}
    if "raw/X" in fields:
        fields["raw"] = replace(fields["raw/X"], name="raw", role="index")
    catalog = ArrayCatalog(subject, fields, "arrays", ("X",), "obs_names")
    if obs and names.shape[0]:
        from daskkm.inputs.formats.frames import loaded_on_demand  # pandas and Arrow are slow to load

        catalog.tables = (loaded_on_demand(f"the obs of {subject}", names.shape[0], obs),)
    return catalog


def _rows_of(get: Callable[[], Any]) -> Values:
    catalog = formats.describe_object(get(), Hints())
    return catalog.open_features(choose(catalog, Request(absent="fill"))).values  # the caller judges those


def describe_object(data: Any, hints: Hints) -> Catalog:
    """In memory, or backed by a file."""
    if not is_instance(data, "anndata", "AnnData"):
        return formats.describe_object(data.group, hints)
    if type(data.obs).__name__ == "Dataset2D":
        raise InputError("a lazy AnnData object is not read; pass the path of its file, which is streamed")

    def field(name: str, get: Callable[[], Any], labels: Any) -> Field:
        """``get`` is called late, since a view copies a matrix each time that it is asked for it."""
        shape = (data.n_obs, len(labels) if labels is not None else get().shape[1])
        names = None if labels is None else lambda: tuple(map(str, labels))
        return Field(name, _ANY_NUMBERS, shape, partial(_rows_of, get), labels=names)

    has_x = "X" in data.file if data.isbacked else (data._adata_ref if data.is_view else data)._X is not None
    matrices = [field("X", lambda: data.X, data.var_names)] if has_x else []
    matrices += [field("raw/X", lambda: data.raw.X, data.raw.var_names)] if data.raw is not None else []
    for name in filter(None, data.layers):
        matrices.append(field(f"layers/{name}", partial(data.layers.__getitem__, name), data.var_names))
    for name, matrix in data.obsm.items():
        if len(matrix.shape) == 2:
            columns = getattr(matrix, "columns", None)
            matrices.append(field(f"obsm/{name}", partial(data.obsm.__getitem__, name), columns))
    index = np.asarray(data.obs_names, object)
    names = Field("", index.dtype, index.shape, partial(MemoryGrid, index, "obs_names"))
    obs = {str(name): partial(data.obs.__getitem__, name) for name in data.obs.columns}
    return _catalog("the AnnData object", matrices, names, obs)


class Store(NamedTuple):
    """An HDF5 file or a Zarr group. Fields name its nodes by path, since a file is closed between uses."""

    subject: str
    node: Callable[[str], AbstractContextManager[Node]]
    grid: Callable[[str], Grid]

    def streamed(self, path: str, text: bool = False) -> GridSource:
        return GridSource([Layer(self.grid(path), (0,))], text)

    def loaded(self, path: str) -> Any:
        with self.node(path) as node:
            self._check_plain(node)
            return require("anndata.io", "anndata", f"{path} in {self.subject}").read_elem(node)

    def _check_plain(self, node: Node) -> None:
        if hasattr(node, "shape"):
            self.grid(node.name)  # it refuses pickled data, which anndata would load
        for name in () if hasattr(node, "shape") else node:
            self._check_plain(node[name])

    def texts(self, path: str) -> tuple[str, ...]:
        with closing(self.streamed(path, text=True)) as values:
            return tuple(map(str, values.read(0, values.shape[0])[:, 0]))

    def matrix(self, name: str, node: Node, var: Node | None = None) -> Field:
        labels = None if var is None else partial(self.texts, _index(var).name)
        if hasattr(node, "shape"):
            return Field(name, np.dtype(node.dtype), node.shape, partial(self.grid, node.name), labels=labels)
        if _encoding(node) in _SPARSE:
            shape = tuple(map(int, node.attrs["shape"]))
            return Field(name, _ANY_NUMBERS, shape, partial(self.sparse, node.name, shape), labels=labels)
        if not (columns := tuple(map(str, node.attrs.get("column-order", ())))):  # of a data frame
            return Field(name, None, (1, 1))
        shape, load = (*_index(node).shape, len(columns)), partial(_rows_of, partial(self.loaded, node.name))
        return Field(name, _ANY_NUMBERS, shape, load, labels=lambda: columns)

    def sparse(self, path: str, shape: tuple[int, ...]) -> BaseSource:
        from daskkm.inputs.sources.csr import SparseSource, check_loadable, sparse_source

        parts = [self.streamed(f"{path}/{name}") for name in ("data", "indices", "indptr")]
        with self.node(path) as node:
            is_by_rows, subject = _encoding(node) != "csc_matrix", f"{path} in {self.subject}"
        if is_by_rows:
            return SparseSource(parts, shape, subject)
        n_bytes = sum(part.shape[0] * part.dtype.itemsize for part in parts)
        check_loadable(n_bytes, subject, "csc", "adata.X = adata.X.tocsr(), and write it again")
        return sparse_source(self.loaded(path), subject)


def _encoding(node: Node) -> str:
    found = node.attrs.get("encoding-type", "")
    return found.decode() if isinstance(found, bytes) else str(found)


def _index(frame: Node) -> Node:
    index = frame[frame.attrs["_index"]]
    return index if hasattr(index, "shape") else index["values"]


def describe_cells(store: Store, group: Node, hints: Hints) -> ArrayCatalog | None:
    """The catalog of a group of HDF5 or Zarr, if it holds cells or a sparse matrix in AnnData's layout."""
    subject, kind, is_hdf5 = store.subject, _encoding(group), is_instance(group, "h5py", "Group")
    path = "/".join(part.strip("/") for part in (hints.inner, *hints.features[:1]) if part)
    if hints.per_row or path.partition("/")[0] in _NOT_CELLS:
        return None
    if kind in _SPARSE:
        return ArrayCatalog(subject, {"": store.matrix("", group)}, "array", pinned="")
    if kind == "MuData" and not hints.inner:
        raise InputError(f"{subject} is MuData; add to its path /mod/ and one of {listed(group['mod'])}")
    is_unmarked = is_hdf5 and not kind and all("_index" in group.get(n, group).attrs for n in ("obs", "var"))
    if is_unmarked or (kind == "anndata" and "obs/__categories" in group):
        raise InputError(f"{subject} is from anndata 0.7 or earlier; pass anndata.read_h5ad of it")
    if kind != "anndata":
        return _describe_10x(group, store) if is_hdf5 else None
    genes = {"X": "var", "raw/X": "raw/var"}
    matrices = [store.matrix(name, group[name], group[var]) for name, var in genes.items() if name in group]
    for folder in (each for each in ("obsm", "layers", "obsp") if each in group):
        var = group["var"] if folder == "layers" else None
        matrices += [store.matrix(f"{folder}/{name}", group[folder][name], var) for name in group[folder]]
    obs, names = group["obs"], group["obs"].attrs.get("column-order", ())
    columns = {str(name): partial(store.loaded, f"{obs.name}/{name}") for name in names}
    catalog = _catalog(subject, matrices, store.matrix("", _index(obs)), columns)
    return replace(catalog, pinned=hints.inner or None)


def _describe_10x(file: Node, store: Store) -> ArrayCatalog | None:
    """Cell Ranger stores genes × cells by columns, which are the rows of cells × genes."""
    nodes = (file[name] for name in file if is_instance(file.get(name, getlink=True), "h5py", "HardLink"))
    found = [each for each in nodes if hasattr(each, "keys") and {"barcodes", "indptr"} <= each.keys()]
    if len(found) != 1:
        return None
    matrix, shape = found[0], tuple(map(int, found[0]["shape"][:2][::-1]))
    genes = partial(store.texts, matrix["features/name" if "features" in matrix else "gene_names"].name)
    counts = Field("X", _ANY_NUMBERS, shape, partial(store.sparse, matrix.name, shape), labels=genes)
    return _catalog(store.subject, [counts], store.matrix("", matrix["barcodes"]), {})
