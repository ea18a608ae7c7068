"""AnnData: .h5ad files, Zarr stores and objects. Cells are the rows, and their names the ids."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from daskkm.errors import InputError
from daskkm.inputs.arrays import SlicedSource, per_row_array
from daskkm.inputs.grid import Grid, GridSource, Layer
from daskkm.inputs.nodata import Decoding, as_stored
from daskkm.inputs.opened import (
    ColumnReader,
    OpenedInput,
    Selection,
    check_known,
    check_table_shape,
    is_dask,
    is_instance,
    listed,
    require,
    row_dtype,
)
from daskkm.protocols import Source
from daskkm.protocols.rows import is_sparse

if TYPE_CHECKING:
    import anndata
    import h5py

    Node: TypeAlias = h5py.Group | h5py.Dataset  # or Zarr's, which are used in the same way

_SPARSE_ENCODINGS = ("csr_matrix", "csc_matrix")
_FOLDERS = ("obsm", "layers")


def _choose(
    wanted: str | None, paths: Container[str], choices: Callable[[], Iterable[str]], subject: str
) -> str:
    """The path of the matrix that is meant. Only ``X`` is ever a default."""
    name = {None: "X", "raw": "raw/X"}.get(wanted and wanted.strip("/")) or str(wanted).strip("/")
    if name in paths:
        return name
    found = [f"{folder}/{name}" for folder in _FOLDERS if wanted and f"{folder}/{name}" in paths]
    if len(found) != 1:
        problem = f"has {name!r} twice" if found else f"has no {name!r}"
        raise InputError(f"{subject} {problem}; choose with 'array' among {listed(found or choices())}")
    return found[0]


def _has_genes(path: str) -> bool:
    return path in ("X", "raw/X") or path.startswith("layers/")


def _with_genes(opened: OpenedInput, genes: tuple[str, ...] | None, selection: Selection) -> OpenedInput:
    """Name the features, and take those that ``columns`` or a fitted model names."""
    if genes is None:
        selection.allow(opened.description, "array")
        return opened
    wanted = selection.columns
    if wanted is None and selection.column_slice is None and selection.fitted_names not in (None, genes):
        wanted = selection.fitted_names if set(selection.fitted_names or ()) <= set(genes) else None
    if wanted is None:
        sliced = genes[selection.column_slice] if opened.is_sliced and selection.column_slice else genes
        return replace(opened, feature_names=sliced)

    import pandas as pd

    positions, _ = pd.Index(genes).get_indexer_non_unique(pd.Index(wanted))
    if (positions < 0).any() or len(set(wanted)) < len(wanted):
        known = set(genes)
        check_known(
            [name for name in wanted if name not in known] or wanted, genes, "gene", opened.description
        )
    if len(positions) > len(wanted):
        raise InputError(f"some of the chosen genes are in {opened.description} twice; make var_names unique")
    values = opened.values
    if is_sparse(values):
        values = values.with_features(positions)
    else:
        values = values[:, positions] if is_dask(values) else SlicedSource(values, positions)
    return replace(opened, values=values, feature_names=tuple(wanted))


def _with_cells(
    opened: OpenedInput,
    index: Source,
    columns: Iterable[str],
    column: Callable[[str], GridSource | ArrayLike],
    selection: Selection,
) -> OpenedInput:
    """Add the ids, and the columns of ``obs`` that the selection names. Each is streamed, or in memory."""
    import pyarrow as pa

    from daskkm.inputs.row_columns import ArrayColumn, FrameColumns

    def source(name: str, are_ids: bool = False) -> Source:
        cells = column(name)
        if isinstance(cells, GridSource):
            return cells
        return per_row_array(cells if are_ids else np.asarray(cells), "ids")

    def reader(name: str) -> ColumnReader:
        cells = column(name)
        if isinstance(cells, GridSource):
            return ArrayColumn(name, cells, pa.bool_() if cells.is_boolean else None)
        return FrameColumns({name: cells}, [name])

    names = tuple(map(str, columns))
    kept = [name.removeprefix("obs/") for name in selection.keep]
    check_known(kept, names, "obs column", opened.description)
    weights_name, ids_name = (
        (name or "").strip("/").removeprefix("obs/") for name in (selection.weights, selection.ids)
    )
    weights = source(weights_name) if weights_name in names else None
    ids = source(ids_name, are_ids=True) if ids_name in names else None if ids_name else index
    if weights is not None:
        row_dtype(weights.dtype, f"the obs column {weights_name!r}")
    if index.shape[0] != opened.values.shape[0]:
        raise InputError(f"{opened.description} has {opened.values.shape[0]} rows for {index.shape[0]} cells")
    readers = tuple(map(reader, kept))
    return replace(opened, ids=ids, weights=weights, kept=readers, names=names)


def open_anndata(
    data: anndata.AnnData, selection: Selection, open_matrix: Callable[[object, Selection], OpenedInput]
) -> OpenedInput:
    """An object in memory, backed by a file, or lazy. ``open_matrix`` opens whatever holds the values."""
    subject = "the AnnData object"
    selection.allow(subject, "array", "columns")
    paths = [f"{folder}/{name}" for folder in _FOLDERS for name in getattr(data, folder) if name is not None]
    paths += ["raw/X"] * (data.raw is not None)
    # A view makes a copy of X each time that it is asked for it.
    matrix: Any = (
        data.X if selection.array in (None, "X") and (not data.isbacked or "X" in data.file) else None
    )
    paths += ["X"] * (matrix is not None)
    path = _choose(selection.array, paths, lambda: paths, subject)
    folder, _, name = path.partition("/")
    if path != "X":
        matrix = data.raw.X if folder == "raw" else getattr(data, folder)[name]
    if hasattr(matrix, "columns") and hasattr(matrix, "to_memory"):  # a lazy object's data frame
        matrix = matrix.to_memory()

    opened = open_matrix(matrix, Selection(column_slice=selection.column_slice, nodata=selection.nodata))
    opened = replace(opened, description=f"AnnData ({path!r})", cube=None, index=None, matrix=path)
    genes = tuple(map(str, (data.raw if folder == "raw" else data).var_names)) if _has_genes(path) else None
    if is_instance(matrix, "pandas", "DataFrame") and opened.feature_names:
        genes = tuple(map(str, matrix.columns))
    index = per_row_array(np.asarray(data.obs_names), "ids")

    def column(name: str) -> ArrayLike:
        cells = data.obs[name]
        return cells.to_series() if hasattr(cells, "to_series") else cells  # a lazy object's is xarray's

    return _with_cells(_with_genes(opened, genes, selection), index, data.obs.columns, column, selection)


class _Store:
    """Elements in AnnData's layout. The large ones are streamed by our checked readers of HDF5 and Zarr."""

    def __init__(self, subject: str, grid: Callable[[Node], Grid]) -> None:
        self._subject, self._grid = subject, grid

    def _streamed(self, array: Node, text: bool = False) -> GridSource:
        return GridSource([Layer(self._grid(array), (0, -1)[: len(array.shape)], Decoding())], text)

    def _loaded(self, group: Node) -> ArrayLike:
        for name in group:
            self._grid(group[name]).close()  # it refuses pickled data, which anndata would load
        return require("anndata.io", "anndata", f"{group.name} in {self._subject}").read_elem(group)

    def _whole(self, array: Node) -> np.ndarray:
        with closing(self._streamed(array, text=True)) as values:
            return values.read(0, values.shape[0])[:, 0]

    def column(self, frame: Node, name: str) -> GridSource | ArrayLike:
        """A categorical or nullable column is a group."""
        node = frame[name]
        if hasattr(node, "shape") and "categories" in node.attrs:  # anndata 0.7 stores the codes alone
            import pandas as pd

            categories = self._whole(frame[f"__categories/{name}"])
            return pd.Series(pd.Categorical.from_codes(self._whole(node), categories))
        return self._streamed(node, text=True) if hasattr(node, "shape") else self._loaded(node)

    def index(self, frame: Node) -> Source:
        name = frame.attrs["_index"]
        names = self.column(frame, name + "/values" * (_encoding(frame[name]) == "nullable-string-array"))
        return names if isinstance(names, GridSource) else per_row_array(np.asarray(names), "ids")

    def names(self, frame: Node) -> tuple[str, ...]:
        with closing(self.index(frame)) as index:
            return tuple(map(str, index.read(0, index.shape[0])[:, 0]))

    def matrix(self, node: Node, description: str, selection: Selection) -> OpenedInput:
        if hasattr(node, "shape"):
            check_table_shape(node.shape, description)
            values = self._streamed(node)
            return OpenedInput(values, description, nodata=as_stored(selection.nodata, values.dtype))
        if names := _frame_columns(node):
            for name in names:
                if not hasattr(node[name], "shape") or "categories" in node[name].attrs:
                    raise InputError(f"the column {name!r} of {description} is not an array of numbers")
            values = GridSource([Layer(self._grid(node[name]), (0,), Decoding()) for name in names])
            return OpenedInput(values, description, nodata=as_stored(selection.nodata, values.dtype))
        if _encoding(node) not in _SPARSE_ENCODINGS:
            raise InputError(f"{description} is not a matrix, but a {_encoding(node) or 'group'}")
        from daskkm.inputs.sparse.source import SparseSource, check_loadable, opened_sparse, sparse_source

        if _encoding(node) == "csr_matrix":
            data, indices, indptr = (self._streamed(node[name]) for name in ("data", "indices", "indptr"))
            n_rows, n_features = map(int, node.attrs["shape"])
            rows = SparseSource(data, indices, indptr, (n_rows, n_features), description)
        else:
            n_bytes = node["data"].nbytes + node["indices"].nbytes
            check_loadable(n_bytes, description, "csc", "adata.X = adata.X.tocsr(), and write it again")
            rows = sparse_source(self._loaded(node), description)
        return opened_sparse(rows, description, selection)


def _encoding(node: Node) -> str:
    found = node.attrs.get("encoding-type", "")
    return found.decode() if isinstance(found, bytes) else str(found)


def _frame_columns(node: Node) -> tuple[str, ...] | None:
    """Only in ``obsm`` is a data frame a matrix, as a table of scores or abundances."""
    is_matrix = _encoding(node) == "dataframe" and node.name.split("/")[-2] == "obsm"
    return tuple(map(str, node.attrs["column-order"])) if is_matrix else None


def _is_anndata(group: Node) -> bool:
    if _encoding(group) or not hasattr(group, "visit"):  # a second look would cost Zarr a request
        return _encoding(group) == "anndata"
    return all(name in group and "_index" in group[name].attrs for name in ("obs", "var"))  # anndata 0.7


def open_stored_anndata(
    group: Node, selection: Selection, subject: str, grid: Callable[[Node], Grid]
) -> OpenedInput | None:
    """AnnData, or a sparse matrix in its layout, from a group of HDF5 or Zarr. None for anything else."""
    store, wanted = _Store(subject, grid), (selection.array or "").strip("/")
    if selection.per_row or selection.variables or selection.feature_dim:
        return None
    if _encoding(group) in _SPARSE_ENCODINGS and not wanted:
        selection.allow(subject)
        return store.matrix(group, subject, selection)
    if _encoding(group) == "MuData":
        parts = wanted.split("/", 2)
        if len(parts) < 2 or parts[0] != "mod" or parts[1] not in group["mod"]:
            modalities = listed(f"mod/{name}" for name in group["mod"])
            if not wanted:
                raise InputError(f"{subject} is MuData; choose with 'array' among {modalities}")
            return None
        group, subject, wanted = group["mod"][parts[1]], f"{subject}/mod/{parts[1]}", "".join(parts[2:])
    if not _is_anndata(group):
        return None

    def choices() -> list[str]:
        inner = [f"{folder}/{name}" for folder in _FOLDERS if folder in group for name in group[folder]]
        return [path for path in ("X", "raw/X") if path in group] + inner

    path = _choose(wanted or None, group, choices, subject)
    node, description = group[path], f"{subject} ({path!r})"
    if not (_has_genes(path) or path.startswith(("obsm/", "obsp/"))):  # its rows are not the cells
        return None if hasattr(node, "shape") else store.matrix(node, description, selection)
    genes = (
        store.names(group["raw/var" if path == "raw/X" else "var"])
        if _has_genes(path)
        else _frame_columns(node)
    )
    opened = _with_genes(store.matrix(node, description, selection), genes, selection)
    opened, obs = replace(opened, matrix=path), group["obs"]
    columns = [*obs.attrs.get("column-order", ()), obs.attrs["_index"]]
    return _with_cells(opened, store.index(obs), columns, lambda name: store.column(obs, name), selection)
