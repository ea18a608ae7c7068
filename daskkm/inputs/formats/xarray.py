"""xarray's objects, in memory or lazy."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import xarray

from daskkm.errors import InputError
from daskkm.inputs.array_catalog import ArrayCatalog
from daskkm.inputs.arrays import MemoryGrid
from daskkm.inputs.catalog import Catalog, Field, Hints
from daskkm.inputs.cubes import cube_of
from daskkm.inputs.decoding import DECODED_RANGE, NODATA_ATTRIBUTES, VALID_ATTRIBUTES, Decoding
from daskkm.inputs.values import is_on_device


def describe_object(data: Any, hints: Hints) -> Catalog:
    is_array = isinstance(data, xarray.DataArray)
    subject = "the DataArray" if is_array else "the xarray Dataset"
    if is_array:
        arrays = {**{str(name): each for name, each in data.coords.items()}, "": data}
    else:
        mappings = {each.attrs.get("grid_mapping") for each in data.data_vars.values()}
        data = data.set_coords([name for name in data.data_vars if name in mappings])
        arrays = {str(name): data[name] for name in data.variables}
    coordinates = set(map(str, data.coords))
    # xarray has no public way to tell that an array without chunks still lies in its file.
    lazy = any(not each.variable._in_memory for name, each in arrays.items() if name not in coordinates)
    fields = {name: _field(name, each, name in coordinates, subject, lazy) for name, each in arrays.items()}
    catalog = ArrayCatalog(subject, fields, "array", pinned="")
    catalog.cube_of_object = lambda name, dims: cube_of(arrays[name], dims)
    return catalog if is_array else replace(catalog, kind="arrays", pinned=None, attrs=data.attrs)


def _field(name: str, array: Any, is_coordinate: bool, subject: str, lazy: bool) -> Field:
    attrs, dtype = dict(array.attrs), array.dtype if isinstance(array.dtype, np.dtype) else np.dtype(object)
    if not is_coordinate and hasattr(array, "rio") and not attrs.keys() & NODATA_ATTRIBUTES:
        with suppress(ValueError, TypeError):  # an attribute that is no number
            attrs["nodata"] = array.rio.nodata  # rioxarray keeps a no-data value of its own
    stored = array.encoding.get("dtype") or array.encoding.get("rasterio_dtype")
    if stored and attrs.keys() & VALID_ATTRIBUTES and not Decoding.declared(attrs, dtype, None).is_packed:
        attrs[DECODED_RANGE] = _decoded_range(array, np.dtype(stored))
    load, dims = partial(_load, array.variable, subject, lazy), tuple(map(str, array.dims))
    return Field(name, dtype, array.shape, load, dims, attrs, "coordinate" if is_coordinate else "data")


def _decoded_range(array: Any, stored: np.dtype) -> tuple[float, ...] | None:
    """xarray leaves a valid range in the file's units, and drops the encoding with any arithmetic."""
    packing = Decoding.declared(array.attrs | array.encoding, stored, None)
    if packing.valid is None:
        return None
    ends = np.add(packing.valid, [-0.5, 0.5] if stored.kind in "iu" else 0)  # unpacking rounds
    return tuple(sorted((ends * (packing.scale or 1) + (packing.offset or 0)).tolist()))


def _load(variable: Any, subject: str, lazy: bool) -> Any:
    if not isinstance(variable.dtype, np.dtype):  # pandas' own types, which Dask cannot hold
        variable = variable.to_base_variable().copy(data=np.asarray(variable.values))
    if lazy:
        if variable.chunks is None:
            variable = variable.to_base_variable().chunk(-1 if variable.dtype.kind in "OT" else "auto")
        return variable.data
    if is_on_device(variable.data):
        raise InputError(f"{subject} is on a GPU: pass its data as a 2-D CuPy array, or chunk it with Dask")
    return MemoryGrid(variable.values, subject)
