"""Objects that no other format claims: NumPy, CuPy, SciPy and Dask arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from daskkm.errors import InputError
from daskkm.files.damage import one_line
from daskkm.inputs.array_catalog import one_array
from daskkm.inputs.arrays import ArraySource
from daskkm.inputs.catalog import Catalog, Hints
from daskkm.inputs.formats import Format
from daskkm.inputs.messages import check_rows_shape
from daskkm.inputs.values import chunk_like, is_dask, is_instance, is_on_device

_OTHER_GPU_LIBRARIES = ("torch", "cudf", "numba", "jax", "jaxlib")


def describe_object(data: Any, hints: Hints) -> Catalog:
    if hints.per_row:
        return _describe_per_row(data, hints)
    if isinstance(data, np.ndarray) and data.dtype == object and data.ndim == 1:  # a column of vectors
        return Format("frames").load().describe_object(data, hints)
    if is_instance(chunk_like(data) if is_dask(data) else data, "scipy.sparse", "sparray", "spmatrix"):
        from daskkm.inputs.sources.csr import sparse_source
        from daskkm.inputs.sources.sparse_chunks import sparse_chunks

        check_rows_shape(data.shape, "the input")
        if is_dask(data):
            return one_array("sparse Dask array", sparse_chunks(data))
        return one_array("sparse matrix", sparse_source(data))
    array = _as_array(data, "the input", of_numbers=True)
    check_rows_shape(array.shape, "the input")
    if is_dask(array):
        return one_array("Dask array", array)
    names = getattr(data, "columns", None)  # of the frame of a library without Arrow
    labels = None if names is None else lambda: tuple(map(str, names))
    return one_array(f"{'CuPy' if is_on_device(array) else 'NumPy'} array", ArraySource(array), labels=labels)


def _describe_per_row(data: Any, hints: Hints) -> Catalog:
    subject = f"the array of {hints.ids or 'weights'}"
    array = _as_array(data, subject)
    flat = array if array.ndim == 1 else array.reshape(-1)
    if isinstance(flat, np.ndarray) and (flat.dtype == object or np.ma.isMaskedArray(flat)):
        return Format("frames").load().describe_object(np.fromiter(flat.tolist(), object), hints)
    return one_array(subject, flat if is_dask(flat) else ArraySource(flat, text=bool(hints.ids)), array.shape)


def _as_array(data: Any, subject: str, of_numbers: bool = False) -> Any:
    """A NumPy, CuPy or Dask array, with its mask if it has one."""
    kind = type(chunk_like(data) if is_dask(data) else data)
    if "sparse" in kind.__module__.split("."):
        raise InputError(f"{subject} is a sparse {kind.__name__}; only rows may be sparse, as SciPy's")
    if is_on_device(data) and kind.__module__.partition(".")[0] in _OTHER_GPU_LIBRARIES:
        raise InputError(f"{subject} is a {kind.__name__} on a GPU: pass cupy.asarray of it")
    if is_dask(data) or is_on_device(data):
        return data
    data = data[...] if is_instance(data, "netCDF4", "Variable") else data  # np.asarray would drop the mask
    parts = data if isinstance(data, list | tuple) else [data]
    has_masks = any(each.__module__.startswith("numpy.ma") for each in set(map(type, parts)))
    try:
        array = np.ma.asanyarray(data) if has_masks else np.asarray(data)
        return array.astype(np.float64) if of_numbers and array.dtype == object and array.ndim == 2 else array
    except (TypeError, ValueError) as error:
        raise InputError(f"{subject} is not an array of numbers: {one_line(error)}") from None
