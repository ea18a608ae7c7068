"""The kinds and types of array that inputs hold, told without importing their libraries."""

from __future__ import annotations

import sys
from contextlib import suppress
from typing import Any

import numpy as np

from daskkm.errors import InputError, StoreError
from daskkm.inputs.sources.base import Values
from daskkm.protocols.rows import is_sparse


def is_instance(value: Any, module: str, *classes: str) -> bool:
    """``isinstance`` without the import: nobody holds an instance from a library that is not loaded."""
    loaded = sys.modules.get(module)
    return any(isinstance(value, getattr(loaded, name, ())) for name in classes)


def is_dask(value: object) -> bool:
    return is_instance(value, "dask.array", "Array")


def chunk_like(array: Values) -> np.ndarray:
    """An empty array of the kind that a Dask array's chunks are."""
    from dask.array.utils import meta_from_array

    return meta_from_array(array)


def counted(values: Values) -> Values:
    """The same values, of a known shape. ``compute_chunk_sizes`` works in place."""
    return values.copy().compute_chunk_sizes() if np.isnan(values.shape).any() else values


def with_features(values: Values, features: slice | np.ndarray) -> Values:
    is_plain = is_dask(values) and not is_sparse(values)
    return values[:, features] if is_plain else values.with_features(features)


def is_on_device(value: object) -> bool:
    return hasattr(value, "__cuda_array_interface__")


def _is_ml_type(dtype: np.dtype) -> bool:
    """bfloat16, the 8-bit floats and their likes, all of whose values float32 holds."""
    return dtype.type.__module__ == "ml_dtypes" and np.can_cast(dtype, np.float32)


def is_numeric(dtype: np.dtype) -> bool:
    return (dtype.kind in "biuf" and dtype.itemsize <= 8) or _is_ml_type(dtype)


def row_dtype(dtype: np.dtype, subject: str, text: bool = False) -> np.dtype:
    """The type in which stored values are handed out. With ``text``, times and strings pass too."""
    if _is_ml_type(dtype):
        return np.dtype(np.float32)
    if is_numeric(dtype):
        return np.dtype(np.uint8 if dtype.kind == "b" else dtype.newbyteorder("=").str)
    if text and dtype.kind in "OSTU":
        return np.dtype(object)
    if text and dtype.kind in "Mm":
        return dtype.newbyteorder("=")
    if dtype.kind == "c":
        raise InputError(f"Complex data not supported: {subject} holds {dtype}")
    raise InputError(f"{subject} holds {dtype}, but k-means needs integers or float16, float32 or float64")


def cast_exactly(values: np.ndarray, dtype: np.dtype, subject: str) -> np.ndarray:
    """Lazy data is only declared to be of some type, and a plain cast would turn NaN into an integer."""
    if np.can_cast(values.dtype, dtype):
        return values.astype(dtype, order="C", copy=False)
    with suppress(TypeError, ValueError, OverflowError), np.errstate(all="ignore"):
        cast = values.astype(dtype, order="C")
        if ((cast == values) | ((cast != cast) & (values != values))).all():
            return cast
    raise StoreError(
        f"{subject} holds {values.dtype} values that its declared type, {dtype}, cannot hold; "
        "declare or convert it with astype"
    )
