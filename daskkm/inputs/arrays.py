"""Inputs that the caller already holds: NumPy and its likes, pandas, CuPy and Dask."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from daskkm.errors import InputError
from daskkm.files.damage import one_line
from daskkm.files.digests import digest
from daskkm.files.shards import even_edges
from daskkm.inputs.boxes import Box, Shape
from daskkm.inputs.nodata import as_stored
from daskkm.inputs.opened import (
    Absent,
    OpenedInput,
    Selection,
    check_known,
    check_table_shape,
    is_dask,
    is_instance,
    is_numeric,
    is_on_device,
    listed,
    row_dtype,
)
from daskkm.protocols import Array, Source, center_dtype

_SAMPLED_VALUES = 4096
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


class FrameSource:
    """A ``Source`` over chosen columns of a pandas frame, which may differ in type."""

    in_memory = True

    def __init__(self, frame: Any, positions: Sequence[int]) -> None:
        self._columns = [frame.iloc[:, position].array for position in positions]
        self.shape = (len(frame), len(positions))
        self.dtype = np.result_type(*(_column_dtype(frame.iloc[:, position]) for position in positions))

    def block_edges(self, target_rows: int) -> np.ndarray:
        return even_edges(self.shape[0], target_rows)

    def read(self, start: int, stop: int, out: np.ndarray | None = None) -> np.ndarray:
        if out is None:
            out = np.empty((stop - start, self.shape[1]), self.dtype)
        missing = {"na_value": np.nan} if self.dtype.kind == "f" else {}
        for position, column in enumerate(self._columns):
            out[:, position] = column[start:stop].to_numpy(dtype=self.dtype, **missing)
        return out

    def read_overhead_bytes(self, rows: int) -> int:
        return rows * 2 * self.dtype.itemsize

    def fingerprint(self) -> str:
        step = max(1, prod(self.shape) // _SAMPLED_VALUES)
        return digest(self.shape, self.dtype.str, [list(column[::step]) for column in self._columns])

    def close(self) -> None:
        """A frame holds nothing open."""


class VectorSource:
    """A ``Source`` over a column whose cells are vectors, as pandas holds embeddings."""

    in_memory = True

    def __init__(self, cells: np.ndarray, subject: str) -> None:
        self._cells = cells
        self.shape = (len(cells), len(cells[0]))
        dtypes = set()
        for row, vector in enumerate(map(np.asarray, cells)):
            if vector.shape != self.shape[1:]:
                raise InputError(
                    f"row {row} of {subject} is not a vector of {self.shape[1]} values, as row 0 is"
                )
            dtypes.add(vector.dtype)
        check_table_shape(self.shape, subject)
        self.dtype = np.result_type(*(row_dtype(dtype, subject) for dtype in dtypes))

    def block_edges(self, target_rows: int) -> np.ndarray:
        return even_edges(self.shape[0], target_rows)

    def read(self, start: int, stop: int, out: np.ndarray | None = None) -> np.ndarray:
        if out is None:
            out = np.empty((stop - start, self.shape[1]), self.dtype)
        for row, vector in enumerate(self._cells[start:stop]):
            out[row] = vector
        return out

    def read_overhead_bytes(self, rows: int) -> int:
        return 0

    def fingerprint(self) -> str:
        rows = range(0, self.shape[0], max(1, prod(self.shape) // _SAMPLED_VALUES))
        return digest(self.shape, [self.read(row, row + 1).tobytes() for row in rows])

    def close(self) -> None:
        """A column holds nothing open."""


def _holds_vectors(cells: Any) -> bool:
    if not isinstance(cells, np.ndarray) or cells.dtype != object or cells.ndim != 1 or not len(cells):
        return False
    is_vector = isinstance(cells[0], np.ndarray | list | tuple)
    return is_vector and all(np.isscalar(value) and is_numeric(np.asarray(value).dtype) for value in cells[0])


class SlicedSource:
    """A ``Source`` over some of another's features."""

    def __init__(self, source: Source, features: slice) -> None:
        self.whole, self._features = source, features
        self.shape = (source.shape[0], len(range(source.shape[1])[features]))
        self.dtype, self.in_memory = source.dtype, source.in_memory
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
        return digest(self.whole.fingerprint(), self._features.indices(self.whole.shape[1]))


def slice_features(opened: OpenedInput, features: slice) -> OpenedInput:
    values = opened.values
    if is_dask(values):
        values = values[:, features]
    elif isinstance(values, ArraySource):
        values = ArraySource(values.array[:, features])
    else:
        values = SlicedSource(values, features)
    check_table_shape(values.shape, f"the slice of {opened.description}")
    return replace(
        opened, values=values, feature_names=opened.feature_names and opened.feature_names[features]
    )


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


def _sample_digest(array: Array) -> str:
    """A digest of evenly spaced rows: hashing them all would cost more than a pass."""
    sample, budget = array, _SAMPLED_VALUES
    for axis in reversed(range(array.ndim)):
        kept = max(1, min(array.shape[axis], budget if axis == 0 else int(budget**0.5)))
        sample = sample[(slice(None),) * axis + (slice(None, None, max(1, array.shape[axis] // kept)),)]
        budget //= kept
    if is_on_device(sample):
        sample = sample.copy(order="C").get()
    content = sample.tolist() if sample.dtype.kind in "OT" else sample.tobytes()
    return digest(array.shape, array.dtype.str, content)


def _column_dtype(column: Any) -> np.dtype:
    dtype = getattr(column.dtype, "numpy_dtype", column.dtype)  # nullable types name their plain twin
    if isinstance(dtype, np.dtype) and is_numeric(dtype):
        dtype = row_dtype(dtype, "the column")
        return center_dtype(dtype) if dtype.kind != "f" and column.hasnans else dtype
    if column.dtype == object and all(isinstance(value, int | float | np.number) for value in column):
        return np.dtype(np.float64)
    raise InputError(
        f"column {column.name!r} holds {column.dtype}, not numbers; choose others with 'columns'"
    )


def open_frame(frame: Any, selection: Selection) -> OpenedInput:
    subject = "the data frame"
    selection.allow(subject, "columns")
    names = [str(name) for name in frame.columns]
    if selection.columns is None:
        positions = [
            at
            for at, name in enumerate(names)
            if name not in (selection.weights, selection.ids, *selection.keep)
        ]
    else:
        check_known(selection.columns, names, "column", subject)
        positions = [names.index(name) for name in selection.columns]
    check_table_shape((len(frame), len(positions)), subject)
    chosen = tuple(frame.columns[position] for position in positions)
    columns = [frame.iloc[:, at] for at in positions]
    vectors = [
        column
        for column in columns
        if column.dtype.kind == "O" and _holds_vectors(column.iloc[:1].to_numpy())
    ]
    values: VectorSource | FrameSource
    if len(vectors) == 1 and (selection.columns is None or len(columns) == 1):
        values, chosen = VectorSource(vectors[0].to_numpy(), f"column {vectors[0].name!r}"), (None,)
    else:
        values = FrameSource(frame, positions)
    weights, ids = (
        per_row_array(frame.iloc[:, names.index(name)], role) if name in names else None
        for role, name in (("weights", selection.weights), ("ids", selection.ids))
    )
    check_known(selection.keep, names, "column", subject)
    from daskkm.inputs.row_columns import ArrayColumn

    kept = (per_row_array(frame.iloc[:, names.index(name)], "ids") for name in selection.keep)
    return OpenedInput(
        values,
        "data frame",
        kept=tuple(map(ArrayColumn, selection.keep, kept)),
        weights=weights,
        ids=ids,
        feature_names=chosen if all(isinstance(name, str) for name in chosen) else None,
        nodata=as_stored(selection.nodata, values.dtype),
        names=tuple(names),
    )


def open_array(data: Any, selection: Selection) -> OpenedInput:
    selection.allow("an array")
    array = _as_array(data, "the input")
    if _holds_vectors(array):
        vectors = VectorSource(array, "the input")
        return OpenedInput(vectors, "column of vectors", nodata=as_stored(selection.nodata, vectors.dtype))
    check_table_shape(array.shape, "the input")
    dtype = row_dtype(array.dtype, "the input")
    nodata = as_stored(selection.nodata, dtype)
    if is_dask(array):
        return OpenedInput(
            array if array.dtype == dtype else array.astype(dtype), "Dask array", nodata=nodata
        )
    names = getattr(data, "column_names", None) or getattr(data, "columns", None)  # Arrow and Polars
    return OpenedInput(
        ArraySource(array),
        "CuPy array" if is_on_device(array) else "NumPy array",
        feature_names=None if names is None else tuple(map(str, names)),
        nodata=nodata,
    )


def per_row_array(data: Any, role: str, cube_shape: Shape | None = None) -> Any:
    """Weights or ids as a one-column ``Source`` or a 1-D Dask array."""
    text = role == "ids"
    array = _as_array(data, f"the array of {role}", text)
    row_dtype(array.dtype, f"the array of {role}", text)
    if array.shape == cube_shape:
        array = array.reshape(-1)
    if array.ndim != 1:
        raise InputError(f"{role} must be 1-D, with one value for each row, but have shape {array.shape}")
    return array if is_dask(array) else ArraySource(array, text)


def _as_array(data: Any, subject: str, text: bool = False) -> Array:
    if is_instance(data, "dask.dataframe", "DataFrame", "Series"):
        data = data.to_dask_array()
    kind = type(data._meta if is_dask(data) else data)
    if "sparse" in kind.__module__.split("."):
        raise InputError(f"sparse input is not supported: make {subject} dense, a block at a time if large")
    if is_dask(data):
        return data
    if is_on_device(data):
        if kind.__module__.partition(".")[0] in ("torch", "cudf", "numba", "jax", "jaxlib"):
            raise InputError(f"{subject} is a {kind.__name__} on a GPU: pass cupy.asarray of it")
        return data
    if is_instance(data, "numpy.ma", "MaskedArray"):
        return data
    if isinstance(data, list | tuple) and data and all(isinstance(item, str) for item in data) and not text:
        raise InputError(
            f"{subject} is a list of strings ({listed(data[:2])}); for files, pass a folder or glob"
        )
    try:
        array = np.asarray(data)
        is_boxed = array.dtype == object and not text and not _holds_vectors(array)
        return array.astype(np.float64) if is_boxed else array
    except (TypeError, ValueError) as error:
        hint = "; pass only the columns to cluster" if hasattr(data, "schema") else ""  # Arrow and Polars
        raise InputError(
            f"{subject} is not an array of numbers: {one_line(error).rstrip('.')}{hint}"
        ) from None
