"""Objects that no other format claims: NumPy, CuPy, SciPy and Dask arrays, and Arrow streams."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from daskkm.errors import InputError
from daskkm.inputs.array_catalog import one_array
from daskkm.inputs.arrays import ArraySource, as_array, holds_vectors
from daskkm.inputs.catalog import Catalog, Hints
from daskkm.inputs.messages import check_rows_shape
from daskkm.inputs.values import cast_exactly, chunk_like, is_dask, is_instance, is_on_device, row_dtype

# NumPy would index the first without end, and take the columns of the second for its rows.
_MISREAD = {
    "AnnCollection": "join its parts with anndata.concat",
    "datasets.table": "pass the dataset itself",
}


def describe_object(data: Any, hints: Hints) -> Catalog:
    kind = type(data)
    if remedy := _MISREAD.get(kind.__name__.removesuffix("View")) or _MISREAD.get(kind.__module__):
        raise InputError(f"{kind.__name__} is not read; {remedy}")
    if holds_vectors(data) or (
        hasattr(kind, "__arrow_c_stream__") and not is_instance(data, "polars", "LazyFrame")
    ):
        from daskkm.inputs.formats import frames  # pandas and Arrow are slow to load

        return frames.describe_object(data, hints)
    if is_instance(chunk_like(data) if is_dask(data) else data, "scipy.sparse", "sparray", "spmatrix"):
        from daskkm.inputs.sources.csr import sparse_source
        from daskkm.inputs.sources.sparse_chunks import sparse_chunks

        check_rows_shape(data.shape, "the input")
        rows = sparse_chunks(data) if is_dask(data) else sparse_source(data)
        return one_array(
            "sparse Dask array" if is_dask(data) else "sparse matrix", rows.shape, rows.dtype, lambda: rows
        )
    array = as_array(data, "the input")
    check_rows_shape(array.shape, "the input")
    dtype = row_dtype(array.dtype, "the input")
    if is_dask(array):
        if array.dtype != dtype:
            array = array.map_blocks(
                cast_exactly, dtype, "a Dask chunk", meta=chunk_like(array).astype(dtype)
            )
        return one_array("Dask array", array.shape, dtype, lambda: array)
    subject = "CuPy array" if is_on_device(array) else "NumPy array"
    catalog = one_array(subject, array.shape, dtype, lambda: ArraySource(array))
    if (names := getattr(data, "columns", None)) is not None:  # the frame of a library without Arrow
        catalog.fields = {"": replace(catalog.fields[""], labels=lambda: tuple(map(str, names)))}
    return catalog
