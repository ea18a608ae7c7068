"""Weights and ids that are no fields of the input. They must match its shape and its coordinates."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from daskkm.errors import InputError
from daskkm.files.locations import Location
from daskkm.inputs.array_catalog import one_array
from daskkm.inputs.arrays import ArraySource, as_array
from daskkm.inputs.catalog import Catalog, Hints, Rows, Use
from daskkm.inputs.choice import Choice, Dialect
from daskkm.inputs.choose import choose_per_row
from daskkm.inputs.cubes import Cube, check_same_grid, spread_over
from daskkm.inputs.decoding import Decoding, check_attributes
from daskkm.inputs.formats import describe_object, format_of_object
from daskkm.inputs.messages import check_count, listed
from daskkm.inputs.paths import check_same_order, is_path, path_exists, with_catalog
from daskkm.inputs.values import is_dask, is_instance

if TYPE_CHECKING:
    from daskkm.inputs.opened import Dataset


class Apart(NamedTuple):
    """Each is a path, an array or a column, and the weights may be one number."""

    weights: Any = None
    ids: Any = None
    storage_options: Mapping[str, Any] | None = None
    dialect: Dialect = Dialect()


def open_apart(dataset: Dataset, data: Any, use: Use, apart: Apart) -> tuple[Rows, tuple[Location, ...]]:
    """One value for each row of the dataset, and the files that they lie in."""
    n_rows, names, is_constant = dataset.values.shape[0], dataset.field_names, isinstance(data, Real)
    place, choice = dataset.place or Cube(("",), (n_rows,)), dataset.choice
    if isinstance(data, str) and names and not path_exists(Location(data, apart.storage_options)):
        if data in names:
            raise InputError(f"name {data!r} when opening the input: open_data(..., {use}={data!r})")
        where = f"{dataset.description}, which has {listed(names)}"
        raise InputError(f"the {use} {data!r} are neither a path nor in {where}")
    if is_constant and use == "weights":
        if np.isnan(n_rows):
            raise InputError("one weight for all rows needs a Dask array of known length")
        data = np.broadcast_to(float(data), n_rows)
    if is_instance(data, "xarray", "DataArray"):
        data = _decoded(data, use, choice)
        is_placed = place.dims != ("",) and (len(place.dims) > 1 or data.dims == place.dims)
        data = spread_over(place, data, f"the {use}") if is_placed else data.data

    def open_column(catalog: Catalog) -> tuple[Rows, tuple[Location, ...]]:
        if catalog.has_own_order or (dataset.has_own_order and not is_constant):
            raise InputError(
                f"after a merge, groupby, sort or sample, the rows of a Dask frame may come in another order "
                f"than its {use}; name the {use} as a column, or persist() the frame first"
            )
        own = Choice(decode=choice.decode, absent=choice.absent)
        column = catalog.open_per_row(choose_per_row(catalog), use, own)
        if column.values.shape[1:] not in ((), (1,)):
            raise InputError(f"{catalog.subject} must hold one value for each row, to serve as {use}")
        if column.place is not None:
            check_same_grid(place, column.place, catalog.subject)
        check_same_order(dataset.shards, catalog.locations, use)
        where = f" in {catalog.subject}, below any header (--header, --no-header)," if catalog.is_text else ""
        check_count(use + where, column.values.shape[0], n_rows)
        return column, catalog.locations

    hints = Hints(ids=use if use == "ids" else None, per_row=True, dialect=apart.dialect)
    if is_path(data) or format_of_object(data):
        return with_catalog(data, hints, apart.storage_options, open_column)
    array = _flat(data, use, place)
    if isinstance(array, np.ndarray) and (array.dtype == object or np.ma.isMaskedArray(array)):
        return open_column(describe_object(np.fromiter(array.tolist(), object), hints))  # as a frame's column
    values = array if is_dask(array) else ArraySource(array, text=use == "ids")
    return open_column(one_array(f"the array of {use}", values, array.shape))


def _decoded(array: Any, use: Use, choice: Choice) -> Any:
    """A weight that a DataArray declares to be no-data becomes 0."""
    decoding = Decoding.declared({} if choice.decode is False else array.attrs, array.dtype, None)
    if decoding.is_packed:
        check_attributes(array.attrs, array.dtype, f"the DataArray of {use}", choice, is_object=True)
        values = array.data.map_blocks(decoding.decoded) if array.chunks else decoding.decoded(array.values)
        return array.copy(data=values).fillna(0) if use == "weights" else array.copy(data=values)
    return array.where(~array.isin(decoding.nodata), 0) if use == "weights" and decoding.nodata else array


def _flat(data: Any, use: Use, place: Cube) -> Any:
    # NumPy would round long ids in a list, and make text of them beside text.
    is_list = use == "ids" and isinstance(data, list | tuple)
    array, shape = np.array(data, object) if is_list else as_array(data, f"the array of {use}"), place.shape
    if len(shape) > 1 and array.shape in (shape, (1, *shape)):  # rasterio reads a band as (1, y, x)
        return array.reshape(-1)
    if isinstance(data, np.matrix) and array.shape[1] == 1:  # a sparse matrix's sum(axis=1)
        return array[:, 0]
    if array.ndim != 1:
        other = f", or of the cube's shape {shape}" if len(shape) > 1 else ""
        raise InputError(
            f"{use} must be 1-D, with one value for each row{other}, but have shape {array.shape}"
        )
    return array
