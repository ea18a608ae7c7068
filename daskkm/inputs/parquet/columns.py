"""What the columns of a Parquet file hold, by its footer, and their values as NumPy arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from daskkm.files.locations import Location
from daskkm.inputs.parquet.cursor import arrow, open_parquet_file

_PAGE_BYTES = 4 * 2**20  # a page and a dictionary of the writers' usual 1 MB, each packed and unpacked
_SPARK_VECTOR = ["type", "size", "indices", "values"]

Refusal = Callable[[Any, str], Exception]
"""Makes the error for a row of a batch and its fault."""


@dataclass(frozen=True)
class Column:
    """A column, or a field of a struct column."""

    path: tuple[str, ...]
    type: Any
    type_name: str
    dtype: np.dtype | None  # None if it holds neither numbers nor text
    is_list: bool
    width: int | None  # None if the rows cannot all be of one length
    has_nulls: bool
    page_bytes: int

    @property
    def is_numeric(self) -> bool:
        return self.dtype is not None and self.dtype != object

    @property
    def may_hide_vectors(self) -> bool:
        """As text, as bytes or in lists of lists."""
        return not self.is_numeric and (self.is_list or self.dtype is not None)

    @property
    def is_decimal(self) -> bool:
        return self.type_name.startswith("decimal")


class Footer(NamedTuple):
    n_rows: int
    columns: dict[str, Column]
    pandas_index: list[str]
    nbytes: int


def read_footer(file: Location, size: int, known: dict[Column, Column]) -> Footer:
    with open_parquet_file(file, size) as reader:
        metadata, schema = reader.metadata, reader.schema_arrow
        leaves: dict[tuple[str, ...], int] = {}
        for leaf, path in enumerate(reader.reader.column_paths):
            for length in range(len(path)):
                leaves.setdefault(tuple(path[: length + 1]), leaf)
    groups = [metadata.row_group(group) for group in range(metadata.num_row_groups)]

    def chunks_of(*path: str) -> list[Any]:
        return [group.column(leaves[path]) for group in groups]

    columns: dict[str, Column] = {}
    for path, kind in _fields(schema, ()):
        column = _describe(path, kind, chunks_of, metadata.num_rows)
        if len(path) == 1 or ".".join(path) not in columns:
            columns[".".join(path)] = known.setdefault(column, column)  # thousands of files repeat a few
    index = [
        name for name in (schema.pandas_metadata or {}).get("index_columns", ()) if isinstance(name, str)
    ]
    return Footer(metadata.num_rows, columns, index, metadata.serialized_size)


def _fields(fields: Any, parent: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    for field in fields:
        if arrow().types.is_struct(field.type) and not _is_spark_vector(field.type):
            yield from _fields(field.type, (*parent, field.name))
        else:
            yield (*parent, field.name), field.type


def _is_spark_vector(kind: Any) -> bool:
    return arrow().types.is_struct(kind) and [field.name for field in kind] == _SPARK_VECTOR


def _describe(path: tuple[str, ...], declared: Any, chunks_of: Callable[..., list[Any]], rows: int) -> Column:
    kind, leaf, sparse_widths = getattr(declared, "storage_type", declared), path, []
    if _is_spark_vector(kind):
        kind, leaf = kind.field("values").type, (*path, "values")
        sizes = [chunk.statistics for chunk in chunks_of(*path, "size") if chunk.is_stats_set]
        sparse_widths = [size.max for size in sizes if size.has_min_max]
    kind = kind.value_type if arrow().types.is_dictionary(kind) else kind
    is_list, chunks = hasattr(kind, "value_field"), chunks_of(*leaf)
    width, ragged = divmod(sum(chunk.num_values for chunk in chunks), max(1, rows))
    largest = max(
        (chunk.total_uncompressed_size + chunk.total_compressed_size for chunk in chunks), default=0
    )
    return Column(
        path,
        declared,
        str(declared),
        _numpy_type(kind.value_type if is_list else kind),
        is_list,
        max(sparse_widths, default=getattr(kind, "list_size", None if ragged else width)),
        any(chunk.is_stats_set and chunk.statistics.null_count for chunk in chunks),
        min(_PAGE_BYTES, 1 << largest.bit_length()) * (2 if sparse_widths else 1),
    )


def _numpy_type(kind: Any) -> np.dtype | None:
    types = arrow().types
    if types.is_boolean(kind):
        return np.dtype(np.uint8)
    if types.is_decimal(kind):
        return np.dtype(np.float64)
    if types.is_integer(kind) or types.is_floating(kind):
        letter = "f" if types.is_floating(kind) else "i" if types.is_signed_integer(kind) else "u"
        return np.dtype(f"{letter}{kind.byte_width}")
    is_text = str(kind).removeprefix("large_").startswith(("string", "binary", "fixed_size_binary"))
    return np.dtype(object) if is_text else None


def to_numpy(batch: Any, path: tuple[str, ...], width: int | None, role: str, refuse: Refusal) -> np.ndarray:
    """One column of a batch, as a 2-D array. A null float feature is NaN, because pandas saves NaN so."""
    pa, array = arrow(), batch.column(path[0])
    for name in path[1:]:
        array = array.flatten()[array.type.get_field_index(name)]  # unlike field(), this keeps outer nulls
    array = getattr(array, "storage", array)
    if hasattr(array, "dictionary_decode"):
        array = array.dictionary_decode()
    is_list, n_rows = hasattr(array, "value_lengths"), len(array)
    if (is_list or _is_spark_vector(array.type)) and array.null_count:
        raise refuse(_first_null(array), "is null")
    if _is_spark_vector(array.type):
        return _spark_rows(array, width, refuse)
    if is_list:
        width, array = _common_length(_list_lengths(array), width, refuse), array.flatten()
    else:
        width = 1
    if pa.types.is_decimal(array.type):
        array = array.cast(pa.string() if role == "ids" else pa.float64())
    if array.null_count and (role != "features" or not pa.types.is_floating(array.type)):
        raise refuse(_first_null(array) // width, "has a null")
    return _values(array).reshape(n_rows, width)


def _spark_rows(array: Any, width: int | None, refuse: Refusal) -> np.ndarray:
    """Spark ML stores each vector densely (type 1) or sparsely (type 0), whichever is smaller."""
    kinds, sizes, indices, values = array.flatten()
    is_dense, counts = _values(kinds) == 1, _list_lengths(values)
    width = _common_length(np.where(is_dense, counts, _values(sizes.fill_null(0))), width, refuse)
    rows = np.zeros((len(array), width))
    numbers, in_dense_row = _values(values.flatten()), np.repeat(is_dense, counts)
    rows[is_dense] = numbers[in_dense_row].reshape(-1, width)
    owners = np.repeat(np.flatnonzero(~is_dense), counts[~is_dense])
    rows[owners, _values(indices.flatten())] = numbers[~in_dense_row]
    return rows


def _common_length(lengths: np.ndarray, width: int | None, refuse: Refusal) -> int:
    width = int(lengths[0]) if width is None else width
    if (odd := np.flatnonzero(lengths != width)).size:
        raise refuse(odd[0], f"has {lengths[odd[0]]} values instead of {width}")
    return width


def _first_null(array: Any) -> int:
    return int(array.is_null().to_numpy(zero_copy_only=False).argmax())


def _list_lengths(array: Any) -> np.ndarray:
    if hasattr(array.type, "list_size"):
        return np.full(len(array), array.type.list_size)
    return np.diff(_values(array.offsets))


def _values(array: Any) -> np.ndarray:
    """Plain numbers are viewed in place: ``to_numpy`` would load pandas, at 50 MB a worker."""
    dtype = _numpy_type(array.type)
    if dtype is None or dtype.hasobject or array.null_count or arrow().types.is_boolean(array.type):
        return array.to_numpy(zero_copy_only=False)
    return np.frombuffer(array.buffers()[1] or b"", dtype, len(array), array.offset * dtype.itemsize)
