"""Objects that no other format claims: NumPy, CuPy, SciPy and Dask arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from daskkm.errors import InputError
from daskkm.files.damage import one_line
from daskkm.inputs.array_catalog import one_array
from daskkm.inputs.arrays import ArraySource, as_array
from daskkm.inputs.catalog import Catalog, Hints
from daskkm.inputs.messages import check_rows_shape
from daskkm.inputs.values import chunk_like, is_dask, is_instance, is_on_device


def describe_object(data: Any, hints: Hints) -> Catalog:
    if isinstance(data, np.ndarray) and data.dtype == object and data.ndim == 1:  # a column of vectors
        from daskkm.inputs.formats import frames  # pandas and Arrow are slow to load

        return frames.describe_object(data, hints)
    if is_instance(chunk_like(data) if is_dask(data) else data, "scipy.sparse", "sparray", "spmatrix"):
        from daskkm.inputs.sources.csr import sparse_source
        from daskkm.inputs.sources.sparse_chunks import sparse_chunks

        check_rows_shape(data.shape, "the input")
        if is_dask(data):
            return one_array("sparse Dask array", sparse_chunks(data))
        return one_array("sparse matrix", sparse_source(data))
    array = as_array(data, "the input")
    check_rows_shape(array.shape, "the input")
    if is_dask(array):
        return one_array("Dask array", array)
    try:
        source = ArraySource(array.astype(np.float64) if array.dtype == object else array)
    except (TypeError, ValueError) as error:
        raise InputError(f"the input is not an array of numbers: {one_line(error)}") from None
    names = getattr(data, "columns", None)  # of the frame of a library without Arrow
    labels = None if names is None else lambda: tuple(map(str, names))
    return one_array("CuPy array" if is_on_device(array) else "NumPy array", source, labels=labels)
