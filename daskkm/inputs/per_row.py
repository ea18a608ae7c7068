"""Weights and ids that are no fields of the input. They must match its shape and its coordinates."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from daskkm.errors import InputError
from daskkm.files.locations import Location
from daskkm.inputs.arrays import ArraySource, as_array, check_distinct_as_text
from daskkm.inputs.boxes import Shape
from daskkm.inputs.catalog import Catalog, Hints, PerRow, Use
from daskkm.inputs.choice import Choice
from daskkm.inputs.choose import choose_per_row
from daskkm.inputs.cubes import Cube, check_same_grid, spread_over
from daskkm.inputs.decoding import Decoding, decoding_of
from daskkm.inputs.describe import is_path, with_catalog
from daskkm.inputs.formats import format_of_object
from daskkm.inputs.sources.base import Values
from daskkm.inputs.values import is_dask, is_instance, row_dtype


class Apart(NamedTuple):
    column: PerRow
    locations: tuple[Location, ...] = ()
    has_own_order: bool = False


def open_apart(
    data: Any, use: Use, rows: Cube, choice: Choice, storage_options: Mapping[str, Any] | None
) -> Apart:
    """``rows`` is where the rows lie. Those of a plain table lie along one dimension of no name."""

    def from_catalog(catalog: Catalog) -> Apart:
        own = Choice(decode=choice.decode, absent=choice.absent)
        column = catalog.open_per_row(choose_per_row(catalog), use, own)
        if column.values.shape[1:] not in ((), (1,)):
            raise InputError(f"{catalog.subject} must hold one value for each row, to serve as {use}")
        if column.cube is not None:
            check_same_grid(rows, column.cube, catalog.subject)
        return Apart(column, catalog.locations, catalog.has_own_order)

    if is_instance(data, "dask.dataframe", "Index"):
        data = data.to_series()
    if is_instance(data, "xarray", "DataArray"):
        data = _decoded(data, use, choice.decode)
        is_placed = rows.dims != ("",) and (len(rows.dims) > 1 or data.dims == rows.dims)
        data = spread_over(rows, data, f"the {use}") if is_placed else data.data
    elif is_path(data) or format_of_object(data).module != "arrays":
        if format_of_object(data).module.endswith("frames") and len(getattr(data, "shape", ())) > 1:
            raise InputError(f"{use} must be 1-D, with one value for each row, but are a table")
        hints = Hints(ids=use if use == "ids" else None, per_row=True)
        return with_catalog(data, hints, storage_options, from_catalog)
    return Apart(PerRow(_one_column(data, use, rows.shape)))


def _decoded(array: Any, use: Use, decode: bool | None) -> Any:
    """A weight that a DataArray declares to be no-data becomes 0."""
    attrs = {} if decode is False else array.attrs
    if (decoding := Decoding.declared(attrs, array.dtype, None)).is_packed:
        decoding_of(attrs, array.dtype, f"the DataArray of {use}", decode, is_object=True)
        decoded = array.astype(decoding.dtype(array.dtype))
        values = decoded.data
        values = (
            values.map_blocks(lambda block: decoding.apply(block.copy()))
            if is_dask(values)
            else decoding.apply(values.copy())
        )
        return decoded.copy(data=values).fillna(0) if use == "weights" else decoded.copy(data=values)
    return array.where(~array.isin(decoding.nodata), 0) if use == "weights" and decoding.nodata else array


def _one_column(data: Any, use: Use, shape: Shape) -> Values:
    text = use == "ids"
    array = as_array(data, f"the array of {use}", text)
    row_dtype(array.dtype, f"the array of {use}", text)
    if len(shape) > 1 and array.shape in (shape, (1, *shape)):  # rasterio reads a band as (1, y, x)
        array = array.reshape(-1)
    elif isinstance(data, np.matrix) and array.shape[1] == 1:  # a sparse matrix's sum(axis=1)
        array = array[:, 0]
    if array.ndim != 1:
        other = f", or of the cube's shape {shape}" if len(shape) > 1 else ""
        raise InputError(
            f"{use} must be 1-D, with one value for each row{other}, but have shape {array.shape}"
        )
    if is_dask(array):
        return array
    if text and array.dtype == object:
        check_distinct_as_text(array)
    return ArraySource(array, text)
