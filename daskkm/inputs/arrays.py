"""Arrays that the caller already holds: NumPy and its likes, and CuPy."""

from __future__ import annotations

from typing import Any

import numpy as np

from daskkm.errors import InputError
from daskkm.files.damage import one_line
from daskkm.files.digests import digest
from daskkm.inputs.boxes import Box, Shape
from daskkm.inputs.sources.base import BaseSource
from daskkm.inputs.sources.grid import Grid
from daskkm.inputs.values import chunk_like, is_dask, is_instance, is_numeric, is_on_device, row_dtype
from daskkm.protocols import Array, center_dtype

_SAMPLED_VALUES = 4096


class ArraySource(BaseSource):
    """A ``Source`` over a NumPy or CuPy array. Blocks are views, or converted one at a time."""

    in_memory = True

    def __init__(self, array: Array, text: bool = False) -> None:
        self.array = array[:, None] if array.ndim == 1 else array
        self.shape = self.array.shape
        self.on_device = is_on_device(array)
        self._masked = is_instance(array, "numpy.ma", "MaskedArray")
        stored = row_dtype(array.dtype, "the array", text)
        self.dtype = center_dtype(stored) if self._masked else stored

    def read(self, start: int, stop: int, out: np.ndarray | None = None) -> Array:
        block = self.array[start:stop]
        if self.on_device:
            if block.dtype != self.dtype:
                return block.astype(self.dtype, order="C")
            return block if block.flags.c_contiguous else block.copy(order="C")
        if self._is_usable(block):
            return np.asarray(block)
        if out is None:
            out = np.empty(block.shape, self.dtype)
        out[...] = block
        if self._masked:
            out[np.ma.getmaskarray(block)] = np.nan
        return out

    def _is_usable(self, block: Array) -> bool:
        aligned = self.on_device or block.flags.aligned
        return block.flags.c_contiguous and aligned and block.dtype == self.dtype and not self._masked

    def read_overhead_bytes(self, rows: int) -> int:
        return rows * self.shape[1] if self._masked else 0

    def fingerprint(self) -> str:
        return sample_digest(self.array)

    def with_features(self, features: slice | np.ndarray) -> BaseSource:
        return (
            ArraySource(self.array[:, features])
            if isinstance(features, slice)
            else super().with_features(features)
        )


def holds_vectors(cells: Any) -> bool:
    """Whether this is an object array whose first cell that is neither missing nor empty is a vector."""
    if not isinstance(cells, np.ndarray) or cells.dtype != object or cells.ndim != 1:
        return False
    first = first_cell(cells)
    if (
        not len(first)
        or not isinstance(first[0], np.ndarray | list | tuple)
        or getattr(first[0], "ndim", 1) != 1
    ):
        return False
    return all(
        value is None or (np.isscalar(value) and is_numeric(np.asarray(value).dtype))
        for value in (np.asarray(first[0]) if isinstance(first[0], np.ndarray) else first[0])  # no mask
    )


def unmasked(vector: Any) -> np.ndarray:
    """``np.asarray``, but with NaN for masked values and not the numbers that lie under the mask."""
    if is_instance(vector, "numpy.ma", "MaskedArray") and np.ma.is_masked(vector):
        return vector.astype(center_dtype(vector.dtype)).filled(np.nan)
    return np.asarray(vector)


def _has_masked_rows(data: object) -> bool:
    kinds = set(map(type, data)) if isinstance(data, list | tuple) else ()
    return any(kind.__module__.startswith("numpy.ma") for kind in kinds)


def first_cell(cells: np.ndarray) -> np.ndarray:
    """The first cell of an object array that is neither missing nor empty, as an array of one or none."""
    import pandas as pd

    for row, cell in enumerate(cells):
        shape = (len(cell),) if isinstance(cell, list | tuple) else np.shape(cell)
        if shape[0] if shape else not pd.isna(cell):
            return cells[row : row + 1]
    return cells[:0]


class MemoryGrid(Grid):
    """A ``Grid`` over a NumPy array."""

    in_memory = True

    def __init__(self, array: np.ndarray, name: str) -> None:
        self._array = array
        self.name = name
        self.shape: Shape = array.shape
        self.chunks: Shape = (1,) * array.ndim
        self.dtype = array.dtype

    def read(self, box: Box, out: np.ndarray) -> None:
        out[...] = self._array[box]

    def overhead_bytes(self, box: Shape) -> int:
        return 0

    def fingerprint(self) -> str:
        return sample_digest(self._array)


def sample_digest(array: Array) -> str:
    """Of evenly spaced values: hashing them all would cost more than a pass."""
    slices, budget = [], _SAMPLED_VALUES
    for axis in reversed(range(array.ndim)):
        kept = max(1, min(array.shape[axis], budget if axis == 0 else int(budget**0.5)))
        slices.append(slice(None, None, max(1, array.shape[axis] // kept)))
        budget //= kept
    sample = array[tuple(reversed(slices))]
    sample = sample.copy(order="C").get() if is_on_device(sample) else sample
    content = sample.tolist() if sample.dtype.kind in "OT" else sample.tobytes()
    return digest(array.shape, sample.dtype.str, content)


def check_distinct_as_text(ids: np.ndarray) -> None:
    """Ids of mixed types are written as text."""
    if len(kinds := set(map(type, ids))) > 1 and any(issubclass(kind, str) for kind in kinds):
        others = {str(each): each for each in ids if not isinstance(each, str)}
        for each in ids:
            if isinstance(each, str) and each in others:
                raise InputError(f"the ids hold both {others[each]!r} and {each!r}; give them one type")


def as_array(data: Any, subject: str, text: bool = False) -> Array:
    if is_instance(data, "dask.dataframe", "DataFrame", "Series"):
        data = data.to_dask_array()  # of cuDF partitions, say
    if is_instance(data, "polars", "LazyFrame") or is_instance(data, "pyarrow.dataset", "Dataset"):
        raise InputError(
            f"{subject} is a {type(data).__name__}: load it, or pass the path of its Parquet files"
        )
    kind = type(chunk_like(data) if is_dask(data) else data)
    if "sparse" in kind.__module__.split("."):
        raise InputError(f"{subject} is a sparse {kind.__name__}; only rows may be sparse, as SciPy's")
    if is_dask(data):
        return data
    if is_on_device(data):
        if kind.__module__.partition(".")[0] in ("torch", "cudf", "numba", "jax", "jaxlib"):
            raise InputError(f"{subject} is a {kind.__name__} on a GPU: pass cupy.asarray of it")
        return data
    if text and hasattr(getattr(data, "dtype", None), "na_value") and data.isna().any():
        raise InputError(f"{subject} has nulls, but every row needs an id")  # NumPy would round the others
    if is_instance(data, "netCDF4", "Variable"):
        data = data[...]  # np.asarray would drop the mask
        data = data if np.ma.is_masked(data) else np.asarray(data)
    if is_instance(data, "h5netcdf", "Variable"):
        raise InputError(
            f"{subject} is an h5netcdf variable, which applies no fill value; pass its file's path"
        )
    if is_instance(data, "numpy.ma", "MaskedArray"):
        if text and np.ma.is_masked(data):
            raise InputError(f"{subject} has masked values, but every row needs an id")
        return data.data if text else data  # floats, which make room for NaN, would merge long ids
    try:
        array = np.asarray(list(map(unmasked, data)) if _has_masked_rows(data) and not text else data)
        if text and isinstance(data, list | tuple) and array.dtype.kind in "fSU":
            return np.array(data, object)  # NumPy would round long numbers, and make text of them beside text
        return array.astype(np.float64) if array.dtype == object and not text else array
    except (TypeError, ValueError) as error:
        raise InputError(f"{subject} is not an array of numbers: {one_line(error)}") from None
