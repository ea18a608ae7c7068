"""Inputs that the caller already holds: NumPy and its likes, CuPy and Dask arrays."""

from __future__ import annotations

import re
import warnings
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from daskkm.errors import InputError
from daskkm.files.damage import one_line
from daskkm.files.digests import digest
from daskkm.files.shards import even_edges
from daskkm.inputs.boxes import Box, Shape
from daskkm.inputs.nodata import Decoding, as_stored
from daskkm.inputs.opened import (
    Absent,
    OpenedInput,
    Selection,
    Values,
    cast_exactly,
    check_table_shape,
    chunk_like,
    is_dask,
    is_instance,
    is_numeric,
    is_on_device,
    listed,
    row_dtype,
)
from daskkm.protocols import Array, Source, center_dtype

if TYPE_CHECKING:
    import dask.array as da

SAMPLED_VALUES = 4096
_SLICED_VALUES = 2**22  # of whole rows that are read at a time, to take some features from them


class ArraySource:
    """A ``Source`` over a NumPy or CuPy array. Blocks are views, or converted one at a time."""

    in_memory = True

    def __init__(self, array: Array, text: bool = False) -> None:
        self.array = array[:, None] if array.ndim == 1 else array
        self.shape: tuple[int, int] = self.array.shape
        self.on_device = is_on_device(array)
        self._masked = is_instance(array, "numpy.ma", "MaskedArray")
        stored = row_dtype(array.dtype, "the array", text)
        self.dtype = center_dtype(stored) if self._masked else stored

    def block_edges(self, target_rows: int) -> np.ndarray:
        return even_edges(self.shape[0], target_rows)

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
        return _sample_digest(self.array)

    def close(self) -> None:
        """An array holds nothing open."""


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


class SlicedSource:
    """A ``Source`` over some of another's features."""

    def __init__(self, source: Source, features: slice | np.ndarray) -> None:
        self.whole, self._features = source, features
        self.shape = (source.shape[0], len(np.arange(source.shape[1])[features]))
        self.dtype, self.in_memory = source.dtype, source.in_memory
        self.is_remote = getattr(source, "is_remote", False)
        self.block_edges, self.close = source.block_edges, source.close
        self._step = max(1, _SLICED_VALUES // source.shape[1])

    def read(self, start: int, stop: int, out: np.ndarray | None = None) -> np.ndarray:
        if out is None:
            out = np.empty((stop - start, self.shape[1]), self.dtype)
        for low in range(start, stop, self._step):
            rows = self.whole.read(low, min(stop, low + self._step))
            out[low - start : low - start + len(rows)] = rows[:, self._features]
        return out

    def read_overhead_bytes(self, rows: int) -> int:
        rows = min(rows, self._step)
        return rows * self.whole.shape[1] * self.dtype.itemsize + self.whole.read_overhead_bytes(rows)

    def fingerprint(self) -> str:
        return digest(self.whole.fingerprint(), np.arange(self.whole.shape[1])[self._features].tobytes())


def slice_features(opened: OpenedInput, features: slice) -> OpenedInput:
    values = opened.values
    if is_dask(values):
        values = values[:, features]
    elif isinstance(values, ArraySource):
        values = ArraySource(values.array[:, features])
    else:
        values = SlicedSource(values, features)
    check_table_shape(values.shape, f"the slice of {opened.description}")
    names = opened.feature_names and opened.feature_names[features]
    coords = {kind: labels[features] for kind, labels in (opened.feature_coords or {}).items()}
    return replace(opened, values=values, feature_names=names, feature_coords=coords or None)


class MemoryGrid:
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
        return _sample_digest(self._array)

    def survey(self) -> Absent:
        return Absent()

    def close(self) -> None:
        """An array holds nothing open."""


def sample_slices(shape: Shape) -> Box:
    """Evenly spaced values for a fingerprint: hashing them all would cost more than a pass."""
    slices, budget = [], SAMPLED_VALUES
    for axis in reversed(range(len(shape))):
        kept = max(1, min(shape[axis], budget if axis == 0 else int(budget**0.5)))
        slices.append(slice(None, None, max(1, shape[axis] // kept)))
        budget //= kept
    return tuple(reversed(slices))


def digest_sample(shape: Shape, sample: Array) -> str:
    if is_on_device(sample):
        sample = sample.copy(order="C").get()
    return digest(shape, sample.dtype.str, sample.tolist() if sample.dtype.kind in "OT" else sample.tobytes())


def _sample_digest(array: Array) -> str:
    return digest_sample(array.shape, array[sample_slices(array.shape)])


def named_as(plain: da.Array, checked: da.Array) -> da.Array:
    """A checked conversion named after Dask's own, which gives the same values for sound data.

    Checkpoints know a Dask array by its name, which must not change with the code of the checks. The prefix
    keeps its keys apart from those of ``plain``, which may be on the same scheduler.
    """
    from dask.array import blockwise

    axes, name = tuple(range(checked.ndim)), f"daskkm-checked-{checked.dtype.name}-{plain.name}"
    return blockwise(_unchanged, axes, checked, axes, name=name, meta=chunk_like(checked), align_arrays=False)


def released_name(array: da.Array) -> str:
    """Its name without the prefix of ``named_as``."""
    return re.sub(r"^daskkm-checked-\w+-", "", array.name)


def _unchanged(chunk: Array) -> Array:
    return chunk


def open_array(data: Any, selection: Selection) -> OpenedInput:
    array = _as_array(data, "the input")
    selection.allow("an array")
    check_table_shape(array.shape, "the input")
    dtype = row_dtype(array.dtype, "the input")
    nodata = as_stored(selection.nodata, dtype)
    if is_dask(array):
        if array.dtype != dtype:
            cast = array.map_blocks(cast_exactly, dtype, "a Dask chunk", meta=chunk_like(array).astype(dtype))
            array = named_as(array.astype(dtype), cast)
        return OpenedInput(array, "Dask array", nodata=nodata)
    names = getattr(data, "columns", None)  # frames of other libraries
    return OpenedInput(
        ArraySource(array),
        "CuPy array" if is_on_device(array) else "NumPy array",
        feature_names=None if names is None else tuple(map(str, names)),
        nodata=nodata,
    )


def per_row_array(data: Any, role: str, cube_shape: Shape | None = None) -> Values:
    """Weights or ids as a one-column ``Source`` or a 1-D Dask array."""
    text = role == "ids"
    array = _as_array(data, f"the array of {role}", text)
    row_dtype(array.dtype, f"the array of {role}", text)
    if cube_shape and array.shape in (cube_shape, (1, *cube_shape)):  # rasterio reads a band as (1, y, x)
        array = array.reshape(-1)
    elif isinstance(data, np.matrix) and array.shape[1] == 1:  # a sparse matrix's sum(axis=1)
        array = array[:, 0]
    if array.ndim != 1:
        other = f", or of the cube's shape {cube_shape}" if cube_shape else ""
        raise InputError(
            f"{role} must be 1-D, with one value for each row{other}, but have shape {array.shape}"
        )
    if is_dask(array):
        return array
    if text and array.dtype == object:
        check_distinct_as_text(array)
    return ArraySource(array, text)


def check_distinct_as_text(ids: np.ndarray) -> None:
    """Ids of mixed types are written as text."""
    if len(kinds := set(map(type, ids))) > 1 and any(issubclass(kind, str) for kind in kinds):
        others = {str(each): each for each in ids if not isinstance(each, str)}
        for each in ids:
            if isinstance(each, str) and each in others:
                raise InputError(f"the ids hold both {others[each]!r} and {each!r}; give them one type")


def _as_array(data: Any, subject: str, text: bool = False) -> Array:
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
    if (
        is_instance(data, "h5netcdf", "Variable")
        and Decoding.declared(data.attrs, np.dtype(data.dtype), None) != Decoding()
    ):
        warnings.warn(
            f"{subject} is an h5netcdf variable, which does not apply its scale or fill value; "
            "pass the path of its file, or open that with xarray",
            stacklevel=1,
        )
    if is_instance(data, "numpy.ma", "MaskedArray"):
        if text and np.ma.is_masked(data):
            raise InputError(f"{subject} has masked values, but every row needs an id")
        return data.data if text else data  # floats, which make room for NaN, would merge long ids
    if isinstance(data, list | tuple) and data and all(isinstance(item, str) for item in data) and not text:
        raise InputError(
            f"{subject} is a list of strings ({listed(data[:2])}); for files, pass a folder or glob"
        )
    try:
        array = np.asarray(list(map(unmasked, data)) if _has_masked_rows(data) and not text else data)
        if text and isinstance(data, list | tuple) and array.dtype.kind in "fSU":
            return np.array(data, object)  # NumPy would round long numbers, and make text of them beside text
        return array.astype(np.float64) if array.dtype == object and not text else array
    except (TypeError, ValueError) as error:
        raise InputError(f"{subject} is not an array of numbers: {one_line(error)}") from None
