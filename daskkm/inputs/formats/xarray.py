"""xarray's objects, in memory or lazy."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import xarray

from daskkm.errors import InputError
from daskkm.inputs.array_catalog import ArrayCatalog
from daskkm.inputs.arrays import MemoryGrid
from daskkm.inputs.catalog import Catalog, Field, Hints
from daskkm.inputs.cubes import cube_of
from daskkm.inputs.decoding import NODATA_ATTRIBUTES, VALID_ATTRIBUTES
from daskkm.inputs.messages import listed
from daskkm.inputs.values import is_on_device


def describe_object(data: Any, hints: Hints) -> Catalog:
    is_array = isinstance(data, xarray.DataArray)
    if is_array:
        subject, arrays = (
            "the DataArray",
            {**{str(name): each for name, each in data.coords.items()}, "": data},
        )
    else:
        subject, data = "the xarray Dataset", _dataset_of(data) if isinstance(data, xarray.DataTree) else data
        mappings = {each.attrs.get("grid_mapping") for each in data.data_vars.values()}
        data = data.set_coords([name for name in data.data_vars if name in mappings])
        arrays = {str(name): data[name] for name in data.variables}
    coordinates = set(map(str, data.coords))
    # xarray has no public way to tell that an array without chunks still lies in its file.
    lazy = any(not each.variable._in_memory for name, each in arrays.items() if name not in coordinates)
    fields = {
        name: Field(
            name,
            each.dtype if isinstance(each.dtype, np.dtype) else np.dtype(object),
            partial(_load, each.variable, subject, lazy),
            each.shape,
            tuple(map(str, each.dims)),
            _attrs(each, is_data=name not in coordinates),
            "coordinate" if name in coordinates else "data",
        )
        for name, each in arrays.items()
    }
    return ArrayCatalog(
        subject,
        fields,
        "array" if is_array else "arrays",
        pinned="" if is_array else None,
        attrs={} if is_array else data.attrs,
        cube_of_object=lambda name, dims: cube_of(arrays[name], dims),
    )


def _dataset_of(tree: Any) -> Any:
    nodes = [tree] if tree.data_vars else [node for node in tree.subtree if node.data_vars] or [tree]
    if len(nodes) > 1:
        raise InputError(f"the DataTree has arrays in {listed(node.path for node in nodes)}; pass one node")
    return nodes[0].to_dataset()


def _attrs(array: Any, is_data: bool) -> dict[str, Any]:
    """xarray leaves a valid range in the units of the file. rioxarray keeps a no-data value of its own."""
    attrs = {name: value for name, value in array.attrs.items() if name not in VALID_ATTRIBUTES}
    if is_data and hasattr(array, "rio") and not attrs.keys() & {*NODATA_ATTRIBUTES, "nodatavals"}:
        with suppress(ValueError, TypeError):  # an attribute that is no number
            attrs["nodata"] = array.rio.nodata
    return attrs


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
