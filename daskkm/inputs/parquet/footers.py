"""What the columns of a Parquet file hold, by its footer."""

from __future__ import annotations

import json
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from daskkm.files.locations import Location
from daskkm.inputs.columns import Column, Path, describe_schema, describe_type, is_spark_vector
from daskkm.inputs.parquet.cursor import open_parquet_file, with_durations

_PAGE_BYTES = 4 * 2**20  # a page and a dictionary of the writers' usual 1 MB, each packed and unpacked


class Footer(NamedTuple):
    n_rows: int
    columns: dict[Path, Column]
    nbytes: int
    lost_index: str | None


def read_footer(file: Location, size: int, known: dict[Column, Column]) -> Footer:
    """``known`` lets thousands of files share their few descriptions."""
    with open_parquet_file(file, size) as reader:
        metadata, schema = reader.metadata, with_durations(_with_pandas_types(reader.schema_arrow))
        leaves: dict[Path, int] = {}
        for number, path in enumerate(reader.reader.column_paths):
            for length in range(len(path)):
                leaves.setdefault(tuple(path[: length + 1]), number)
    groups = [metadata.row_group(group) for group in range(metadata.num_row_groups)]
    columns, spark_intervals = {}, _spark_intervals(schema)
    for column in describe_schema(schema):
        sizes, leaf = [], column.path
        if is_spark_vector(column.type):
            sizes = [group.column(leaves[*leaf, "size"]).statistics for group in groups]
            leaf = (*leaf, "values")
        chunks = [group.column(leaves[leaf]) for group in groups if group.num_rows]
        column = _with_statistics(column, chunks, metadata.num_rows)
        if sparse_widths := [size.max for size in sizes if size and size.has_min_max]:
            column = replace(
                column, width=max(sparse_widths), is_blank=False, page_bytes=2 * column.page_bytes
            )
        if raw_form := _raw_form(column, metadata, leaves[leaf], spark_intervals):
            column = replace(column, raw_form=raw_form)
        columns[column.path] = known.setdefault(column, column)
    lost_index = None
    for index in (schema.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(index, dict) and index["name"] is not None:
            counted = range(index["start"], index["stop"], index["step"])
            if len(counted) != metadata.num_rows:  # it is that of a whole table, copied to its parts
                lost_index = str(index["name"])
            else:
                column = describe_type((str(index["name"]),), pa.int64(), is_index=True)
                columns.setdefault(column.path, replace(column, has_nulls=False, counted=counted))
    return Footer(metadata.num_rows, columns, metadata.serialized_size, lost_index)


def _with_pandas_types(schema: pa.Schema) -> pa.Schema:
    """Until pandas has registered its types with Arrow, a period is read as a bare integer."""
    names = ((field.metadata or {}).get(b"ARROW:extension:name", b"") for field in schema)
    if not any(name.startswith(b"pandas.") for name in names):
        return schema
    import pandas as pd

    pa.array(pd.array([], "period[D]"))  # this registers them
    return pa.ipc.read_schema(schema.serialize())


def _spark_intervals(schema: pa.Schema) -> set[str]:
    described = (schema.metadata or {}).get(b"org.apache.spark.sql.parquet.row.metadata", b"")
    fields = json.loads(described)["fields"] if b'"interval ' in described else ()
    return {each["name"] for each in fields if str(each["type"]).startswith("interval ")}


def _raw_form(column: Column, metadata: pq.FileMetaData, leaf: int, spark_intervals: set[str]) -> str | None:
    if column.name in spark_intervals:
        return "Spark's intervals, as whole microseconds or months"
    stored = None if column.is_numeric else metadata.schema.column(leaf).converted_type
    if stored == "JSON" and "fastparquet" in metadata.created_by:
        return "fastparquet's objects, as JSON text"
    return (
        "intervals, as the 12 bytes of their months, days and milliseconds" if stored == "INTERVAL" else None
    )


def _with_statistics(column: Column, chunks: list[pq.ColumnChunkMetaData], n_rows: int) -> Column:
    n_values = sum(chunk.num_values for chunk in chunks)  # a null or empty list counts as one null value
    counts = [chunk.statistics.null_count if chunk.statistics else None for chunk in chunks]
    n_nulls = sum(count or 0 for count in counts)
    has_nulls = True if n_nulls else None if None in counts else False
    width = column.width
    if width is None and has_nulls is False and n_values % max(1, n_rows) == 0:
        width = n_values // max(1, n_rows)
    largest = max(
        (chunk.total_uncompressed_size + chunk.total_compressed_size for chunk in chunks), default=0
    )
    is_nested = column.is_list or column.dtype is None  # whose nulls may be empty lists, or in one field
    return replace(
        column,
        width=width,
        has_nulls=has_nulls,
        is_blank=column.is_blank or (n_nulls == n_rows and not is_nested),
        page_bytes=min(_PAGE_BYTES, 1 << largest.bit_length()),
    )
