"""What the columns of a table hold, and their cells as rows of numbers. Every kind of table shares this."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from daskkm.errors import InputError
from daskkm.inputs.messages import option
from daskkm.inputs.values import cast_exactly, is_instance
from daskkm.protocols import center_dtype

_TWICE = "is one of several columns of that name; rename them"

Cells: TypeAlias = Any
"""Part of one column: Arrow's, NumPy's plain numbers, or whatever ``to_arrow`` takes."""

Refusal = Callable[[int, str], Exception]
"""Makes the error for a row of some cells and its fault."""


@dataclass(frozen=True)
class Column:
    """What one shard has under a name."""

    name: str
    type: pa.DataType
    dtype: np.dtype | None  # of one value; None unless that is a number, text or a time
    is_list: bool = False
    width: int | None = 1  # None until a row has shown it
    has_nulls: bool | None = None  # None if that is not known
    is_blank: bool = False  # all null, so that its type means nothing
    is_index: bool = False
    implied: range | pa.Scalar | None = None  # its values, if the file holds them only as metadata
    fault: str | None = None  # why it cannot be read, in words that follow its name
    text_cell: str = ""  # in a column of delimited text, a cell that is no number, and the way out
    row_bytes: int = 0  # of a mean cell where its cells are longest; 0 if that is not known
    page_bytes: int = 0  # the most that reading it from a file holds

    def checked(self, use: str, part: str) -> Column:
        """Refuse a column that does not suit its use."""
        subject = f"column {self.name!r} of {part}"
        if self.fault:
            raise InputError(f"{subject} {self.fault}")
        if use == "ids" and (self.has_nulls or self.is_blank):
            raise InputError(f"{part} has a null in column {self.name!r}")
        usable = self.dtype is not None and (use == "ids" or self.dtype.kind in "iuf")
        if use != "keep" and not self.is_blank and (not usable or (self.is_list and use != "features")):
            hint = f"; choose others with {option('columns')}" if use == "features" else ""
            raise InputError(f"{subject} holds {self.type}, which cannot be {use}{self.text_cell}{hint}")
        return self


def common_dtype(columns: Sequence[Column], use: str) -> np.dtype:
    """The type of rows made of these columns. Integers become floats where a null must become NaN."""
    if use in ("ids", "keep") and any(_is_digits(_plain(column.type)) for column in columns):
        return np.dtype(object)  # such a key may have leading zeros, or more digits than float64
    dtypes = {column.dtype for column in columns if column.dtype is not None and not column.is_blank}
    dtype = np.result_type(*dtypes or [np.int8])
    may_have_gaps = use == "features" and any(column.has_nulls is not False for column in columns)
    return center_dtype(dtype) if may_have_gaps and dtype.kind != "f" else dtype


def by_name(columns: Iterable[Column]) -> dict[str, Column]:
    found: dict[str, Column] = {}
    for column in columns:
        found[column.name] = replace(column, fault=_TWICE) if column.name in found else column
    return found


def describe_schema(schema: pa.Schema) -> dict[str, Column]:
    index = (schema.pandas_metadata or {}).get("index_columns", ())
    return by_name(describe_type(field.name, field.type, field.name in index) for field in schema)


def describe_type(name: str, declared: pa.DataType, is_index: bool = False) -> Column:
    kind = _plain(declared)
    is_list = hasattr(kind, "value_field")
    is_period = getattr(declared, "extension_name", None) == "pandas.period"  # stored as an integer
    dtype = None if is_period else _numpy_type(kind.value_type if is_list else kind)
    width = getattr(kind, "list_size", None) if is_list else 1
    # Other libraries take the index that pandas or Dask saved for a plain column.
    is_index = is_index or name.startswith(("__index_level_", "__null_dask_index__"))
    return Column(name, declared, dtype, is_list, width, None, kind == pa.null(), is_index)


def _is_digits(kind: pa.DataType) -> bool:
    return pa.types.is_decimal(kind) or pa.types.is_string(kind)


def _plain(kind: pa.DataType) -> pa.DataType:
    kind = getattr(kind, "storage_type", kind)
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def kept_type(kind: pa.DataType) -> pa.DataType:
    """Arrow can neither take rows of a view type, nor always join dictionaries."""
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(kept_type(field.type)) for field in kind])
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType) and not pa.types.is_map(kind):
        item, size = kind.value_field.with_type(kept_type(kind.value_type)), getattr(kind, "list_size", -1)
        return pa.large_list(item) if pa.types.is_large_list(kind) else pa.list_(item, size)
    return {"string_view": pa.large_string(), "binary_view": pa.large_binary()}.get(str(kind), kind)


def _numpy_type(kind: pa.DataType) -> np.dtype | None:
    types = pa.types
    if types.is_integer(kind) or types.is_floating(kind):
        letter = "f" if types.is_floating(kind) else "i" if types.is_signed_integer(kind) else "u"
        return np.dtype(f"{letter}{kind.byte_width}")
    if types.is_timestamp(kind) or types.is_duration(kind):
        return np.dtype(f"{'M' if types.is_timestamp(kind) else 'm'}8[{kind.unit}]")
    name = str(kind).removeprefix("large_").removeprefix("fixed_size_")
    others = {"bool": "u1", "decimal": "f8", "date": "M8[D]", "string": "O", "binary": "O"}
    return next((np.dtype(dtype) for start, dtype in others.items() if name.startswith(start)), None)


def to_arrow(cells: Cells, kind: pa.DataType | None = None) -> pa.Array | pa.ChunkedArray:
    """A pandas column or NumPy array in Arrow's form. Objects that Arrow has no type for become text."""
    if isinstance(cells, pa.Array | pa.ChunkedArray):
        return cells
    if is_instance(cells.dtype, "pandas", "SparseDtype"):
        cells = np.asarray(cells)
    elif is_instance(getattr(cells.dtype, "categories", None), "pandas", "IntervalIndex", "PeriodIndex"):
        cells = cells.astype(object)  # as from pandas.cut; Arrow cannot decode such categories
    # Arrow takes neither the masks of NumPy's arrays nor another byte order.
    kinds = {each.__name__ for each in set(map(type, cells))} if cells.dtype == object else set()
    is_plain = "MaskedArray" not in kinds and ("ndarray" not in kinds or _are_native(cells))
    lists = (cell.tolist() if isinstance(cell, np.ndarray) else cell for cell in cells)
    for form in (cells, lists)[not is_plain :]:
        with suppress(pa.ArrowException, OverflowError):
            return pa.array(form, kind, from_pandas=True)
    import pandas as pd

    texts = [None if pd.isna(cell) is True else str(cell) for cell in cells]
    return pa.array(texts, pa.string()).cast(kind or pa.string())


def _are_native(cells: Cells) -> bool:
    return all(cell.dtype.isnative for cell in cells if isinstance(cell, np.ndarray))


def fill_rows(
    out: np.ndarray, columns: Sequence[Column], piece: Iterable[Cells], use: str, subject: str, first_row: int
) -> None:
    """Put each column's values side by side. Errors count the rows of ``subject`` from ``first_row``."""
    at = 0
    for column, cells in zip(columns, piece, strict=True):
        values, width = cell_rows(cells, column, use, subject, first_row), column.width or 0
        if not np.can_cast(values.dtype, out.dtype):
            values = cast_exactly(values, out.dtype, f"column {column.name!r} of {subject}")
        out[:, at : at + width] = values
        at += width


def cell_rows(cells: Cells, column: Column, use: str, subject: str, first_row: int) -> np.ndarray:
    """The cells as a 2-D array. Among features, a null number or vector is NaN."""

    def refuse(row: int, fault: str) -> InputError:
        return InputError(f"row {first_row + row} of {subject} {fault} in column {column.name!r}")

    if isinstance(cells, np.ndarray) and cells.dtype != object and column.width == 1:
        return cells[:, None]
    return _arrow_rows(to_arrow(cells), column.width, use, refuse)


def _arrow_rows(cells: Cells, width: int | None, use: str, refuse: Refusal) -> np.ndarray:
    if isinstance(cells, pa.ChunkedArray):
        cells = cells.chunk(0) if cells.num_chunks == 1 else cells.combine_chunks()
    # pyarrow and Arrow's definition disagree on what a permutation means. Axes of length 1 do not matter.
    if axes := getattr(cells.type, "permutation", None):
        stored = np.arange(cells.type.storage_type.list_size).reshape(cells.type.shape)
        if not np.array_equal(stored.transpose(np.argsort(axes)).ravel(), stored.ravel()):
            raise refuse(0, "has a tensor that is not in C order (use numpy.ascontiguousarray)")
    cells = getattr(cells, "storage", cells)
    cells = cells.dictionary_decode() if isinstance(cells, pa.DictionaryArray) else cells
    if cells.null_count and use != "keep":
        return _with_gaps(cells, width, use, refuse)
    if hasattr(cells, "value_lengths"):
        lengths = _values(cells.value_lengths())
        if width is None:
            width = int(lengths[(lengths > 0).argmax()]) if len(lengths) else 0
        if (odd := np.flatnonzero(lengths != width)).size:
            raise refuse(int(odd[0]), f"has {lengths[odd[0]]} values instead of {width}")
        return _arrow_rows(cells.flatten(), 1, use, refuse).reshape(len(cells), width)
    if width not in (None, 1) and len(cells):
        raise refuse(0, "or a later row is not a vector")
    if _is_digits(cells.type):
        cells = cells.cast(pa.string())  # Arrow's direct cast does not give the nearest float
        cells = cells if use in ("ids", "keep") else cells.cast(pa.float64())
    return _values(cells)[:, None]


def _with_gaps(cells: pa.Array, width: int | None, use: str, refuse: Refusal) -> np.ndarray:
    present = cells.is_valid().to_numpy(zero_copy_only=False)
    if use != "features":
        raise refuse(int(present.argmin()), "has a null")
    if not present.any():
        return np.full((len(cells), width or 0), np.nan, np.float16)
    places = np.flatnonzero(present)
    values = _arrow_rows(cells.drop_null(), width, use, lambda row, fault: refuse(int(places[row]), fault))
    dtype = values.dtype if values.dtype.kind == "f" else center_dtype(values.dtype)
    rows = np.full((len(cells), values.shape[1]), np.nan, dtype)
    rows[places] = values
    return rows


def _values(cells: pa.Array) -> np.ndarray:
    """Plain numbers are viewed in place: ``to_numpy`` would load pandas, at 50 MB a worker."""
    dtype = _numpy_type(cells.type)
    if dtype is None or dtype.kind not in "iuf" or cells.null_count or pa.types.is_boolean(cells.type):
        return cells.to_numpy(zero_copy_only=False)
    return np.frombuffer(cells.buffers()[1] or b"", dtype, len(cells), cells.offset * dtype.itemsize)
