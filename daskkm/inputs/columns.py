"""What the columns of a table hold, and their cells as rows of numbers. Every kind of table shares this."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from daskkm.errors import InputError
from daskkm.inputs.arrays import unmasked
from daskkm.inputs.messages import option
from daskkm.inputs.values import cast_exactly
from daskkm.protocols import center_dtype

_SPARK_VECTOR = ["type", "size", "indices", "values"]

Path = tuple[str, ...]
Cells: TypeAlias = "np.ndarray | pa.Array | pa.ChunkedArray"
"""Part of one column. NumPy's numbers and vectors stay as they are, and all else is Arrow's."""

Refusal = Callable[[int, str], Exception]
"""Makes the error for a row of some cells and its fault."""


@dataclass(frozen=True)
class Column:
    """A column, or a field of a struct column."""

    path: Path
    type: pa.DataType | np.dtype
    dtype: np.dtype | None  # of one value; None unless that is a number, text or a time
    is_list: bool = False
    width: int | None = 1  # None until a row has shown it
    has_nulls: bool | None = None  # None if that is not known
    is_blank: bool = False  # all null, so that its type means nothing
    is_index: bool = False
    implied: range | pa.Scalar | None = None  # its values, if the file holds them only as metadata
    alias: str | None = None  # its name, if the file has it under another
    fault: str | None = None  # why it cannot be read, in words that follow its name
    text_cell: str | None = None  # in a column of delimited text, a cell that is no number, and the way out
    row_bytes: int = 0  # of a mean cell where its cells are longest; 0 if that is not known
    page_bytes: int = 0  # the most that reading it from a file holds

    @property
    def name(self) -> str:
        return self.alias or ".".join(self.path)

    @property
    def is_numeric(self) -> bool:
        return self.dtype is not None and self.dtype.kind in "iuf"

    def check(self, use: str, part: object) -> None:
        """Refuse a column whose type does not suit its use."""
        subject = f"column {self.name!r} of {part}"
        if self.fault:
            raise InputError(f"{subject} {self.fault}")
        usable = self.is_numeric or (use == "ids" and self.dtype is not None)
        if use != "keep" and not self.is_blank and (not usable or (self.is_list and use != "features")):
            hint = f"; choose others with {option('columns')}" if use == "features" else ""
            raise InputError(
                f"{subject} holds {self.type}, which cannot be {use}{self.text_cell or ''}{hint}"
            )


def common_dtype(columns: Sequence[Column], use: str) -> np.dtype:
    """The type of rows made of these columns. Integers become floats where a null must become NaN."""
    if use == "ids" and any(_is_decimal(column.type) or column.type == pa.string() for column in columns):
        return np.dtype(object)  # such a key may have leading zeros, or more digits than float64
    dtypes = {column.dtype for column in columns if column.dtype is not None and not column.is_blank}
    dtype = np.result_type(*dtypes or [np.int8])
    may_have_gaps = use == "features" and any(column.has_nulls is not False for column in columns)
    return center_dtype(dtype) if may_have_gaps and dtype.kind != "f" else dtype


def by_name(columns: Iterable[Column]) -> dict[str, Column]:
    """A column called "a.b" comes before the member b of a, and a column before an index."""
    found: dict[str, Column] = {}
    for column in columns:
        first = found.setdefault(column.name, column)
        ranks = [(len(each.path), each.is_index) for each in (column, first)]
        if ranks[0] < ranks[1]:
            found[column.name] = column
        elif ranks[0] == ranks[1] and first is not column:
            found[column.name] = replace(column, fault="is one of several columns of that name; rename them")
    return found


def describe_schema(schema: pa.Schema) -> dict[str, Column]:
    index = (schema.pandas_metadata or {}).get("index_columns", ())
    return by_name(describe_type(path, kind, path[0] in index) for path, kind in _fields(schema, ()))


def describe_type(path: Path, declared: pa.DataType, is_index: bool = False) -> Column:
    kind = _plain(declared)
    if is_spark_vector(kind):
        kind = kind.field("values").type
    is_list = hasattr(kind, "value_field")
    is_period = getattr(declared, "extension_name", None) == "pandas.period"  # stored as an integer
    return Column(
        path,
        declared,
        None if is_period else _numpy_type(kind.value_type if is_list else kind),
        is_list,
        getattr(kind, "list_size", None) if is_list else 1,
        is_blank=pa.types.is_null(kind),
        # Other libraries take the index that pandas or Dask saved for a plain column.
        is_index=is_index or path[0].startswith(("__index_level_", "__null_dask_index__")),
    )


def _fields(fields: Iterable[pa.Field], parent: Path) -> Iterator[tuple[Path, pa.DataType]]:
    for field in fields:
        yield (*parent, field.name), field.type
        if pa.types.is_struct(field.type) and not is_spark_vector(field.type):
            yield from _fields(field.type, (*parent, field.name))


def cells_at(table: pa.Table | pa.RecordBatch, path: Path) -> pa.Array | pa.ChunkedArray:
    cells = table.column(path[0])
    for name in path[1:]:
        cells = cells.flatten()[cells.type.get_field_index(name)]  # unlike field(), this keeps outer nulls
    return cells


def is_spark_vector(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) and [field.name for field in kind] == _SPARK_VECTOR


def _plain(kind: pa.DataType) -> pa.DataType:
    kind = getattr(kind, "storage_type", kind)
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def kept_type(kind: pa.DataType) -> pa.DataType:
    """Arrow can neither take rows of a view type, nor always join dictionaries."""
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(kept_type(field.type)) for field in kind])
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        item = kind.value_field.with_type(kept_type(kind.value_type))
        return (
            pa.large_list(item)
            if pa.types.is_large_list(kind)
            else pa.list_(item, getattr(kind, "list_size", -1))
        )
    return {"string_view": pa.large_string(), "binary_view": pa.large_binary()}.get(str(kind), kind)


def _is_decimal(kind: pa.DataType | np.dtype) -> bool:
    return isinstance(kind, pa.DataType) and pa.types.is_decimal(_plain(kind))


def _numpy_type(kind: pa.DataType) -> np.dtype | None:
    types = pa.types
    if types.is_boolean(kind):
        return np.dtype(np.uint8)
    if types.is_decimal(kind):
        return np.dtype(np.float64)
    if types.is_integer(kind) or types.is_floating(kind):
        letter = "f" if types.is_floating(kind) else "i" if types.is_signed_integer(kind) else "u"
        return np.dtype(f"{letter}{kind.byte_width}")
    if types.is_timestamp(kind) or types.is_duration(kind):
        return np.dtype(f"{'M' if types.is_timestamp(kind) else 'm'}8[{kind.unit}]")
    if types.is_date(kind):
        return np.dtype("M8[D]")
    is_text = str(kind).removeprefix("large_").startswith(("string", "binary", "fixed_size_binary"))
    return np.dtype(object) if is_text else None


def refusal(column: Column, subject: object, first_row: int) -> Refusal:
    return lambda row, fault: InputError(
        f"row {first_row + row} of {subject} {fault} in column {column.name!r}"
    )


def fill_rows(
    out: np.ndarray, columns: Sequence[Column], parts: Iterable[np.ndarray], subject: object
) -> None:
    """Put each column's values side by side."""
    at = 0
    for column, values in zip(columns, parts, strict=True):
        if not np.can_cast(values.dtype, out.dtype):
            values = cast_exactly(values, out.dtype, f"column {column.name!r} of {subject}")
        width = column.width or 0
        out[:, at : at + width] = values
        at += width


def cell_rows(cells: Cells, width: int | None, use: str, refuse: Refusal) -> np.ndarray:
    """The cells as a 2-D array. Among features, a null number or vector is NaN."""
    if not isinstance(cells, np.ndarray):
        return _arrow_rows(cells, width, use, refuse)
    if cells.dtype != object:
        if width != 1 and not np.isnan(cells).all():
            raise refuse(0, "is not a vector")
        return cells[:, None]
    import pandas as pd

    present = ~pd.isna(cells)
    return with_gaps(present, width, refuse, partial(_stacked, cells[present], width))


def _stacked(cells: np.ndarray, width: int | None, refuse: Refusal) -> np.ndarray:
    vectors = [unmasked(cell) for cell in cells]
    for row, vector in enumerate(vectors):
        if vector.ndim != 1 or vector.dtype.kind in "SUTcMm":
            raise refuse(row, "is not a vector of numbers")
    common_length(np.array([len(vector) for vector in vectors]), width, refuse)
    rows = np.array(vectors)
    return rows.astype(np.float64) if rows.dtype == object else rows  # None becomes NaN


def _arrow_rows(
    cells: pa.Array | pa.ChunkedArray, width: int | None, use: str, refuse: Refusal
) -> np.ndarray:
    if isinstance(cells, pa.ChunkedArray):
        cells = cells.chunk(0) if cells.num_chunks == 1 else cells.combine_chunks()
    if (axes := getattr(cells.type, "permutation", None)) and axes != sorted(axes):
        return _arrow_rows(cells.storage, width, use, refuse)[:, _tensor_order(cells.type, refuse)]
    cells = getattr(cells, "storage", cells)
    if hasattr(cells, "dictionary_decode"):
        cells = cells.dictionary_decode()
    if cells.null_count:
        present = cells.is_valid().to_numpy(zero_copy_only=False)
        if use != "features":
            raise refuse(int(present.argmin()), "has a null")
        return with_gaps(
            present, width, refuse, lambda refuse: _arrow_rows(cells.drop_null(), width, use, refuse)
        )
    if is_spark_vector(cells.type):
        return _spark_rows(cells, width, refuse)
    if hasattr(cells, "value_lengths"):
        width = common_length(_values(cells.value_lengths()), width, refuse)
        return _arrow_rows(cells.flatten(), 1, use, refuse).reshape(len(cells), width)
    if pa.types.is_decimal(cells.type) or pa.types.is_string(cells.type):
        cells = cells.cast(pa.string())  # Arrow's direct cast does not give the nearest float
        cells = cells if use == "ids" else cells.cast(pa.float64())
    if width not in (None, 1) and len(cells):
        raise refuse(0, "is not a vector")
    return _values(cells)[:, None]


def _tensor_order(kind: pa.FixedShapeTensorType, refuse: Refusal) -> np.ndarray:
    """Where a tensor's values are stored. pyarrow inverts the permutation that Arrow defines."""
    stored = np.arange(kind.storage_type.list_size).reshape(kind.shape)
    defined, written = (
        stored.transpose(axes).ravel() for axes in (kind.permutation, np.argsort(kind.permutation))
    )
    if not (np.array_equal(written, defined) or np.array_equal(written, stored.ravel())):
        raise refuse(0, "has a tensor whose order of axes is ambiguous (use numpy.ascontiguousarray)")
    return written


def with_gaps(
    present: np.ndarray, width: int | None, refuse: Refusal, read_present: Callable[[Refusal], np.ndarray]
) -> np.ndarray:
    """The rows that are present, with rows of NaN for the others."""
    if not present.any():
        return np.full((len(present), width or 0), np.nan, np.float16)
    values = read_present(lambda row, fault: refuse(int(np.flatnonzero(present)[row]), fault))
    if present.all():
        return values
    dtype = values.dtype if values.dtype.kind == "f" else center_dtype(values.dtype)
    rows = np.full((len(present), values.shape[1]), np.nan, dtype)
    rows[present] = values
    return rows


def common_length(lengths: np.ndarray, width: int | None, refuse: Refusal) -> int:
    if width is None:
        width = int(lengths[(lengths > 0).argmax()]) if len(lengths) else 0
    if (odd := np.flatnonzero(lengths != width)).size:
        raise refuse(int(odd[0]), f"has {lengths[odd[0]]} values instead of {width}")
    return width


def _spark_rows(cells: pa.Array, width: int | None, refuse: Refusal) -> np.ndarray:
    """Spark ML stores each vector densely (type 1) or sparsely (type 0), whichever is smaller."""
    kinds, sizes, indices, values = cells.flatten()
    is_dense, counts = _values(kinds) == 1, _values(values.value_lengths())
    width = common_length(np.where(is_dense, counts, _values(sizes.fill_null(0))), width, refuse)
    rows = np.zeros((len(cells), width))
    numbers, in_dense_row = _values(values.flatten()), np.repeat(is_dense, counts)
    rows[is_dense] = numbers[in_dense_row].reshape(-1, width)
    owners = np.repeat(np.flatnonzero(~is_dense), counts[~is_dense])
    rows[owners, _values(indices.flatten())] = numbers[~in_dense_row]
    return rows


def _values(cells: pa.Array) -> np.ndarray:
    """Plain numbers are viewed in place: ``to_numpy`` would load pandas, at 50 MB a worker."""
    dtype = _numpy_type(cells.type)
    if dtype is None or dtype.kind not in "iuf" or cells.null_count or pa.types.is_boolean(cells.type):
        return cells.to_numpy(zero_copy_only=False)
    return np.frombuffer(cells.buffers()[1] or b"", dtype, len(cells), cells.offset * dtype.itemsize)
