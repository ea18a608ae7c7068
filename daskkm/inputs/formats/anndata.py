"""Single cells: AnnData's files, stores and objects, and the HDF5 files of 10x Genomics.

Cells are the rows, and their names the ids. The matrices and the names are streamed by the readers of HDF5
and Zarr, and anndata loads the annotations that are asked for.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from daskkm.errors import InputError
from daskkm.files.damage import blaming, decoding
from daskkm.inputs.array_catalog import ArrayCatalog
from daskkm.inputs.arrays import ArraySource
from daskkm.inputs.catalog import Catalog, Field, Hints
from daskkm.inputs.choice import Request
from daskkm.inputs.choose import choose
from daskkm.inputs.formats import format_of_object
from daskkm.inputs.messages import listed, option, require
from daskkm.inputs.sources.base import BaseSource, Values
from daskkm.inputs.sources.grid import Grid, GridSource, Layer
from daskkm.inputs.values import is_instance

if TYPE_CHECKING:
    import h5py
    import pandas as pd

    Node: TypeAlias = h5py.Group | h5py.Dataset  # or Zarr's, which are used in the same way

_SPARSE = ("csr_matrix", "csc_matrix")
_FOLDERS = ("obsm", "layers", "obsp")
_NOT_CELLS = ("var", "varm", "varp", "uns", "obs")
_CELL_NAMES = "obs_names"
_ANY_NUMBERS = np.dtype(np.float32)  # a matrix shows its own type once it is opened


def _catalog(
    subject: str, matrices: Iterable[Field], names: Field, obs: pd.DataFrame | None, prefix: str = ""
) -> ArrayCatalog:
    fields = {prefix + each.name: replace(each, name=prefix + each.name) for each in matrices}
    for alias, name in ((f"{prefix}raw", f"{prefix}raw/X"), (prefix.rstrip("/"), f"{prefix}X")):
        if alias and name in fields:
            fields[alias] = replace(fields[name], name=alias, role="member")
    catalog = ArrayCatalog(subject, {**fields, names.name: names}, "arrays", (f"{prefix}X",), names.name)
    if obs is not None and len(obs.columns):
        from daskkm.inputs.formats.frames import pandas_catalog

        catalog.tables = (pandas_catalog(obs.rename_axis(None), f"the obs of {subject}"),)
    return catalog


def _rows_of(matrix: Any) -> Values:
    catalog = format_of_object(matrix).load().describe_object(matrix, Hints())
    with closing(catalog):
        return catalog.open_features(
            choose(catalog, Request(absent="fill"))
        ).values  # the caller judges those


def describe_object(data: Any, hints: Hints) -> Catalog:
    """In memory, backed by a file, or lazy."""
    if is_instance(data, "anndata", "Raw"):
        raise InputError("pass the AnnData object with array='raw', so that the cells keep their names")
    if not is_instance(data, "anndata", "AnnData"):
        return format_of_object(data.group).load().describe_object(data.group, hints)

    def field(name: str, get: Callable[[], Any], labels: Any) -> Field:
        """``get`` is called late, since a view copies a matrix each time that it is asked for it."""
        shape = (data.n_obs, len(labels) if labels is not None else get().shape[1])
        names = None if labels is None else lambda: tuple(map(str, labels))
        return Field(name, _ANY_NUMBERS, lambda: _rows_of(get()), shape, labels=names)

    has_x = "X" in data.file if data.isbacked else (data._adata_ref if data.is_view else data)._X is not None
    matrices = [field("X", lambda: data.X, data.var_names)] if has_x else []
    if data.raw is not None:
        matrices.append(field("raw/X", lambda: data.raw.X, data.raw.var_names))
    for name in filter(None, data.layers):
        matrices.append(field(f"layers/{name}", partial(data.layers.__getitem__, name), data.var_names))
    for name, matrix in data.obsm.items():
        if len(matrix.shape) == 2:
            held = _in_memory(matrix)
            matrices.append(field(f"obsm/{name}", partial(_in_memory, held), getattr(held, "columns", None)))
    index = np.asarray(data.obs_names, object)
    names = Field(_CELL_NAMES, index.dtype, partial(ArraySource, index, True), index.shape)
    wanted = [name for name in data.obs.columns if str(name) in hints.beside]
    catalog = _catalog(
        "the AnnData object", matrices, names, _in_memory(data.obs[wanted]) if wanted else None
    )
    catalog.other_names = tuple(map(str, data.obs.columns))
    return catalog


def _in_memory(element: Any) -> Any:
    """The data frames of a lazy object are small beside its matrices."""
    return element.to_memory() if type(element).__name__ == "Dataset2D" else element


class Store(NamedTuple):
    """An HDF5 file or a Zarr group. Fields name its nodes by path, since a file is closed between uses."""

    subject: str
    node: Callable[[str], Node]
    grid: Callable[[Node], Grid]

    def open(self, path: str) -> Grid:
        with blaming(self.subject), decoding():
            return self.grid(self.node(path))

    def streamed(self, *paths: str, text: bool = False) -> GridSource:
        return GridSource([Layer(self.open(path), (0,)) for path in paths], text)

    def loaded(self, node: Node) -> Any:
        self._check_plain(node)
        with blaming(self.subject), decoding():
            return require("anndata.io", "anndata", f"{node.name} in {self.subject}").read_elem(node)

    def _check_plain(self, node: Node) -> None:
        if _is_array(node):
            self.grid(node).close()  # it refuses pickled data, which anndata would load
        else:
            for name in node:
                self._check_plain(node[name])

    def texts(self, path: str) -> tuple[str, ...]:
        with closing(self.streamed(path, text=True)) as values:
            return tuple(map(str, values.read(0, values.shape[0])[:, 0]))

    def names(self, array: Node) -> Field:
        return Field(_CELL_NAMES, np.dtype(object), partial(self.open, array.name), array.shape)

    def matrix(self, name: str, node: Node, var: Node | None = None) -> Field:
        labels = None if var is None else partial(self.texts, _index(var).name)
        if _is_array(node):
            return Field(name, np.dtype(node.dtype), partial(self.open, node.name), node.shape, labels=labels)
        if _encoding(node) in _SPARSE:
            shape = tuple(map(int, node.attrs["shape"]))
            return Field(name, _ANY_NUMBERS, partial(self.sparse, node.name, shape), shape, labels=labels)
        columns = tuple(map(str, node.attrs.get("column-order", ())))  # of a data frame
        if not columns or not all(
            _is_array(node[each]) and "categories" not in node[each].attrs for each in columns
        ):
            return Field(name, None, tuple, (1, 1))
        paths, shape = [node[each].name for each in columns], (node[columns[0]].shape[0], len(columns))
        return Field(name, _ANY_NUMBERS, partial(self.streamed, *paths), shape, labels=lambda: columns)

    def sparse(self, path: str, shape: tuple[int, ...]) -> BaseSource:
        from daskkm.inputs.sources.csr import SparseSource, check_loadable, sparse_source

        node, subject = self.node(path), f"{path} in {self.subject}"
        if _encoding(node) != "csc_matrix":
            data, indices, indptr = (
                self.streamed(f"{path}/{name}") for name in ("data", "indices", "indptr")
            )
            return SparseSource(data, indices, indptr, (shape[0], shape[1]), subject)
        n_bytes = node["data"].nbytes + node["indices"].nbytes
        check_loadable(n_bytes, subject, "csc", "adata.X = adata.X.tocsr(), and write it again")
        return sparse_source(self.loaded(node), subject)

    def annotations(self, obs: Node, names: list[str]) -> pd.DataFrame:
        import pandas as pd

        columns = {name: self.loaded(obs[name]) for name in names}
        for name in (each for each in names if f"__categories/{each}" in obs):  # as anndata 0.7 wrote them
            columns[name] = pd.Categorical.from_codes(columns[name], self.loaded(obs[f"__categories/{name}"]))
        return pd.DataFrame(columns)


def _is_array(node: Node) -> bool:
    return hasattr(node, "shape")


def _encoding(node: Node) -> str:
    found = node.attrs.get("encoding-type", "")
    return found.decode() if isinstance(found, bytes) else str(found)


def _index(frame: Node) -> Node:
    index = frame[frame.attrs["_index"]]
    return index if _is_array(index) else index["values"]


def _is_anndata(group: Node) -> bool:
    if _encoding(group) or not is_instance(group, "h5py", "Group"):  # a second look would cost Zarr a request
        return _encoding(group) == "anndata"
    return all(name in group and "_index" in group[name].attrs for name in ("obs", "var"))  # anndata 0.7


def describe_cells(store: Store, root: str, hints: Hints) -> ArrayCatalog | None:
    """The catalog of a group of HDF5 or Zarr, if it holds cells or a sparse matrix in AnnData's layout."""
    group, subject, prefix = store.node(root), store.subject, ""
    path = "/".join(part.strip("/") for part in (hints.inner, *hints.features[:1]) if part)
    if hints.per_row:
        return None
    if _encoding(group) in _SPARSE:
        return ArrayCatalog(subject, {"": store.matrix("", group)}, "array", pinned="")
    if _encoding(group) == "MuData":
        parts = path.split("/")
        if len(parts) < 2 or parts[0] != "mod" or parts[1] not in group["mod"]:
            modalities = listed(f"mod/{name}" for name in group["mod"])
            if not path:
                raise InputError(f"{subject} is MuData; choose with {option('array')} among {modalities}")
            return None
        group, prefix = group["mod"][parts[1]], f"mod/{parts[1]}/"
    if not _is_anndata(group) or path.partition("/")[0] in _NOT_CELLS:
        return _describe_10x(group, store) if is_instance(group, "h5py", "Group") else None
    matrices = [
        store.matrix(name, group[name], group[var])
        for name, var in (("X", "var"), ("raw/X", "raw/var"))
        if name in group
    ]
    for folder in (each for each in _FOLDERS if each in group):
        var = group["var"] if folder == "layers" else None
        matrices += [store.matrix(f"{folder}/{name}", group[folder][name], var) for name in group[folder]]
    obs = group["obs"]
    columns = tuple(map(str, obs.attrs.get("column-order", ())))
    wanted = [name for name in columns if name in hints.beside]
    catalog = _catalog(
        subject,
        matrices,
        store.names(_index(obs)),
        store.annotations(obs, wanted) if wanted else None,
        prefix,
    )
    catalog.other_names, catalog.pinned = columns, hints.inner or None
    return catalog


def _describe_10x(file: Node, store: Store) -> ArrayCatalog | None:
    """Cell Ranger stores genes × cells by columns, which are the rows of cells × genes."""
    groups = (file[name] for name in file if is_instance(file.get(name, getlink=True), "h5py", "HardLink"))
    found = [
        each
        for each in groups
        if is_instance(each, "h5py", "Group") and {"barcodes", "indptr"} <= each.keys()
    ]
    if len(found) != 1:
        return None
    (matrix,) = found
    shape = tuple(map(int, matrix["shape"][:2][::-1]))
    genes = partial(store.texts, matrix["features/name" if "features" in matrix else "gene_names"].name)
    counts = Field("X", _ANY_NUMBERS, partial(store.sparse, matrix.name, shape), shape, labels=genes)
    return _catalog(store.subject, [counts], store.names(matrix["barcodes"]), None)
