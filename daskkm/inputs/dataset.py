"""``open_data``: any input, as rows that workers can read."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral, Real
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np

from daskkm.errors import InputError
from daskkm.files.locations import Location
from daskkm.files.shards import ShardSource
from daskkm.inputs.anndata import open_anndata
from daskkm.inputs.arrays import SlicedSource, holds_vectors, open_array, per_row_array, slice_features
from daskkm.inputs.cube.xarray_objects import (
    check_like,
    flatten_like,
    open_xarray,
    per_row_values,
    shape_like,
)
from daskkm.inputs.grid import total_absent
from daskkm.inputs.hdf5.opening import open_h5py
from daskkm.inputs.nodata import as_stored
from daskkm.inputs.opened import (
    Absent,
    OpenedInput,
    Selection,
    chunk_like,
    counted,
    is_dask,
    is_instance,
    is_on_device,
    listed,
)
from daskkm.inputs.paths import open_path, path_exists
from daskkm.inputs.zarr.opening import open_zarr

if TYPE_CHECKING:
    from daskkm.inputs.row_columns import RowColumns


@dataclass(frozen=True, eq=False, repr=False)
class Dataset(OpenedInput):
    """An opened input, which ``KMeans`` takes in place of an array. It holds no stored rows."""

    read_with: dict[str, str] | None = None  # the given options that change which values are read
    has_uncounted_ids: bool = False  # given apart from the rows, while the length of either was unknown

    def __repr__(self) -> str:
        rows, features = self.values.shape
        return f"<Dataset {self.description}: {rows} × {features} {self.values.dtype}>"

    @property
    def n_features(self) -> int:
        return int(self.values.shape[1])

    @property
    def in_memory(self) -> bool:
        """Whether per-row output is due as an array in memory."""
        return not is_dask(self.values) and self.values.in_memory

    @property
    def on_device(self) -> bool:
        if is_dask(self.values):
            return is_on_device(chunk_like(self.values))
        return bool(getattr(self.values, "on_device", False))

    @cached_property
    def row_columns(self) -> RowColumns:
        """The ids and the kept columns. For a Dask input of unknown length, this counts its rows."""
        from daskkm.inputs.row_columns import ArrayColumn, RowColumns

        ids = None if self.ids is None else ArrayColumn("id", self.ids, self.id_type)
        if ids is not None and self.has_uncounted_ids:
            _check_count("ids", ids.n_rows, counted(self.values).shape[0])
        return RowColumns(ids, self.kept)

    def with_weights(self, weights: Any) -> Dataset:
        """The same rows with other weights: an array, a path or one number. None changes nothing."""
        return self if weights is None else self._with("weights", weights, None)

    def shape_output(self, flat: Any, name: str) -> Any:
        """Per-row output as a DataArray if the input was a cube, otherwise as it is."""
        return flat if self.cube is None else shape_like(self.cube, flat, name)

    def survey(self) -> Absent:
        """The chunks of the values, weights and ids that were absent when the store was opened."""
        return total_absent([part.survey() for part in self._sources() if hasattr(part, "survey")])

    def locate(self, row: int) -> str | None:
        """Where a row lies, if its number alone does not say: in which shard, or where in the cube."""
        if self.cube is not None and len(self.cube.dims) > 1:
            places = zip(self.cube.dims, np.unravel_index(row, self.cube.shape), strict=True)
            return ", ".join(f"{dim} {index}" for dim, index in places)
        values = _unsliced(self.values)
        return values.locate(row) if isinstance(values, ShardSource) else None

    def close(self) -> None:
        """Give up open files and buffers. The dataset stays usable."""
        for source in self._sources():
            source.close()

    def _sources(self) -> list[Any]:
        parts = (_unsliced(self.values), self.weights, self.ids, *self.kept)
        return [part for part in parts if part is not None and not is_dask(part)]

    def _with(self, role: str, data: Any, storage_options: Mapping[str, Any] | None) -> Dataset:
        n_rows, locations, cube = self.values.shape[0], self.locations, self.cube
        cube_shape = None if self.cube is None else self.cube.shape
        if isinstance(data, str) and self.names and not path_exists(Location(data, storage_options)):
            if data in self.names:
                raise InputError(f"name {data!r} when opening the input: open_data(..., {role}={data!r})")
            raise InputError(
                f"the {role} {data!r} are neither a path nor in {self.description}, "
                f"which has {listed(self.names)}"
            )
        if is_constant := isinstance(data, Real) and role == "weights":
            if np.isnan(n_rows):
                raise InputError("one weight for all rows needs a Dask array of known length")
            data = np.broadcast_to(float(data), n_rows)
        if is_instance(data, "dask.dataframe", "Index") and role == "ids":
            data = data.to_series()
        if is_instance(data, "xarray", "DataArray"):
            data = per_row_values(data, role)
            cube = cube or (self.row_cube if self.row_cube and data.dims == self.row_cube.dims else None)
            data = data.data if cube is None else flatten_like(cube, data, f"the {role}")
        if stored := _open_stored(data, Selection(per_row=role), storage_options):
            column, locations = stored.values, locations + stored.locations
            if column.shape[1] != 1 or (role == "weights" and column.dtype == object):
                raise InputError(
                    f"{stored.description} must hold one number for each row, to serve as {role}"
                )
            shape, rows_shape = getattr(column, "row_shape", column.shape), cube_shape or (n_rows,)
            if shape[1:] not in ((), (1,)) and shape != cube_shape:
                raise InputError(f"the {role} have shape {shape}, but the rows {rows_shape}")
            if (axes := getattr(column, "flattened", ())) not in ((), tuple(n for n in rows_shape if n > 1)):
                warnings.warn(
                    f"the {role} have shape {axes}, but the rows {rows_shape}; they are taken in C order",
                    stacklevel=1,
                )
            if (cube := cube or self.row_cube) and stored.cube:
                check_like(cube, stored.cube, stored.description)
        elif _is_series(data):
            from daskkm.inputs.frames.opening import open_series

            stored = open_series(data, Selection(per_row=role))
            column = stored.values
        else:
            column = per_row_array(data, role, cube_shape)
        if not (is_uncounted := bool(np.isnan(column.shape[0] + n_rows))):
            _check_count(role, column.shape[0], n_rows)
        if (stored and stored.has_own_order) or (self.has_own_order and not is_constant):
            warnings.warn(
                "Dask reads each choice of columns in partitions of its own, so after a merge, groupby or "
                f"sample the {role} may not match the rows; name the {role} as a column, or persist() the "
                "frame first",
                stacklevel=1,
            )
        if role == "weights":
            return replace(self, locations=locations, weights=column)
        id_type = stored and stored.id_type
        return replace(self, locations=locations, ids=column, id_type=id_type, has_uncounted_ids=is_uncounted)


def _check_count(role: str, count: int, n_rows: int) -> None:
    if count != n_rows:
        raise InputError(f"there are {count} {role} for {n_rows} rows")


def _unsliced(values: Any) -> Any:
    return values.whole if isinstance(values, SlicedSource) else values


def open_data(
    data: Any,
    *,
    array: str | None = None,
    columns: str | Sequence[str] | slice | None = None,
    feature_dim: str | None = None,
    variables: str | Sequence[str] | None = None,
    weights: Any = None,
    ids: Any = None,
    keep: str | Sequence[str] | None = None,
    nodata: float | None = None,
    decode: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
    _fitted_names: Sequence[str] | None = None,
) -> Dataset:
    """Open an input for ``KMeans``, reading only its metadata.

    Parameters
    ----------
    data : path, glob, URL or array
        Zarr, .npy, Parquet or HDF5, or a NumPy, CuPy, Dask, Zarr, h5py, pandas or xarray object.
    array : str, optional
        The array to take from a Zarr group, an HDF5 file or an xarray Dataset.
    columns : str, list of str or slice, optional
        The vector column, or the numeric columns, to take from Parquet or a data frame. A slice takes
        features of any input by position.
    feature_dim : str, optional
        The dimension of a cube that holds the features. By default band, channel or feature.
    variables : list of str, optional
        Arrays over the same dimensions, each of which is a feature.
    weights, ids : name, path or array, optional
        One value for each row. In stored data, a column or array called ``id`` or ``ids`` is the
        default for ``ids``.
    keep : str or list of str, optional
        Columns or arrays of the input, of any type, to carry into per-row output.
    nodata : float, optional
        A stored value that means "missing", beside any that the input declares.
    decode : bool, optional
        Whether to apply an array's scale, offset and no-data attributes. By default they apply, but a float
        DataArray that may have been decoded already is refused.
    storage_options : dict, optional
        Passed to fsspec for a URL: credentials and endpoint, for example.

    Returns
    -------
    Dataset
    """
    if nodata is not None and not isinstance(nodata, Real):
        raise InputError(f"nodata must be a number, not {nodata!r}")
    if decode not in (None, True, False):
        raise InputError(f"decode must be True, False or None, not {decode!r}")
    if isinstance(weights, Integral) and _is_frame(data) and weights in getattr(data, "axes", [[]])[-1]:
        hint = f"for the column, pass weights='{weights}'"
        warnings.warn(f"weights={weights} gives every row that weight; {hint}", stacklevel=2)
    ids = str(ids) if isinstance(ids, Integral) and _is_frame(data) else ids  # a column's label
    column_slice = _checked_slice(columns) if isinstance(columns, slice) else None
    selection = Selection(
        array=array,
        columns=None if isinstance(columns, slice) else _names(columns, "columns"),
        column_slice=column_slice,
        keep=() if keep is None or not len(keep) else _names(keep, "keep") or (),
        decode=decode,
        fitted_names=None if _fitted_names is None else tuple(_fitted_names),
        feature_dim=feature_dim,
        variables=_names(variables, "variables"),
        weights=weights if isinstance(weights, str) else None,
        ids=ids if isinstance(ids, str) else None,
        nodata=nodata,
    )
    if isinstance(data, Dataset):
        selection.allow("an opened dataset")
        for option, value in {"columns": columns, "keep": keep, "nodata": nodata, "decode": decode}.items():
            if value is not None:
                raise InputError(f"'{option}' does not apply to an opened dataset")
        dataset, selection = data, Selection()
    else:
        opened = _open_stored(data, selection, storage_options) or _open_held(data, selection)
        if selection.keep and not opened.kept:
            raise InputError(f"'keep' does not apply to {opened.description}, which has no other columns")
        if column_slice is not None and not opened.is_sliced:
            opened = slice_features(opened, column_slice)
        matrix = None if array is None and opened.matrix == "X" else opened.matrix
        options = {
            "array": matrix or (array and array.strip("/")),
            "feature_dim": feature_dim,
            "nodata": as_stored(nodata, np.dtype(float)),
            "decode": decode,
        }
        read_with = {option: str(value) for option, value in options.items() if value is not None}
        dataset = Dataset(**vars(opened), read_with=read_with or None)
    for role, given in (("weights", weights), ("ids", ids)):
        found_by_name = getattr(selection, role) is not None and getattr(dataset, role) is not None
        if given is not None and not found_by_name:
            dataset = dataset._with(role, given, storage_options)
    return dataset


def _checked_slice(columns: slice) -> slice:
    parts = (columns.start, columns.stop, columns.step)
    if not all(isinstance(part, Integral | None) for part in parts) or columns.step == 0:
        raise InputError(f"a slice of columns takes positions, such as slice(30), not {columns}")
    return columns


def _names(names: str | Sequence[str] | None, option: str) -> tuple[str, ...] | None:
    if names is None:
        return None
    if not len(names):
        raise InputError(f"'{option}' names nothing")
    return (names,) if isinstance(names, str) else tuple(map(str, names))


def _open_stored(
    data: Any, selection: Selection, storage_options: Mapping[str, Any] | None
) -> OpenedInput | None:
    if isinstance(data, str | PathLike | Location):
        return open_path(Location(data, storage_options), selection)
    if is_instance(data, "anndata.abc", "CSRDataset", "CSCDataset"):
        data = data.group
    if is_instance(data, "zarr", "Array", "Group"):
        return open_zarr(data, selection)
    if is_instance(data, "h5py", "Dataset", "Group"):
        return open_h5py(data, selection)
    return None


def _open_held(data: Any, selection: Selection) -> OpenedInput:
    if is_instance(data, "anndata", "AnnData"):
        return open_anndata(
            data, selection, lambda part, own: _open_stored(part, own, None) or _open_held(part, own)
        )
    if type(data).__name__.startswith("AnnCollection"):  # NumPy would index it without end
        raise InputError("an AnnCollection is not read; join its parts with anndata.concat")
    if is_instance(data, "datasets.table", "Table"):  # NumPy would take its columns for rows
        raise InputError("this table ignores its dataset's order; pass dataset.with_format('arrow')[:]")
    if is_instance(data, "anndata", "Raw"):
        raise InputError("pass the AnnData object with array='raw', so that the cells keep their names")
    if is_instance(chunk_like(data) if is_dask(data) else data, "scipy.sparse", "sparray", "spmatrix"):
        from daskkm.inputs.sparse.held import open_sparse

        return open_sparse(data, selection)
    if is_instance(data, "xarray", "DataArray", "Dataset", "DataTree"):
        return open_xarray(data, selection)
    if _is_frame(data) or _is_series(data) or holds_vectors(data):
        from daskkm.inputs.frames.opening import open_frame, open_series  # pandas is slow to load

        return (open_frame if _is_frame(data) else open_series)(data, selection)
    return open_array(data, selection)


def _is_frame(data: object) -> bool:
    return _is_host_table(data, "DataFrame") or is_instance(data, "pyarrow", "Table", "RecordBatch")


def _is_series(data: object) -> bool:
    return _is_host_table(data, "Series") or is_instance(data, "pyarrow", "Array", "ChunkedArray")


def _is_host_table(data: object, kind: str) -> bool:
    if is_instance(data, "dask.dataframe", kind):
        from dask.dataframe.utils import make_meta

        data = make_meta(data)  # its partitions may be cuDF's
    return is_instance(data, "pandas", kind) or is_instance(data, "polars", kind)
