"""What the columns of a Parquet file hold, by its footer."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from daskkm.files.locations import Location
from daskkm.inputs.columns import Column, Path, describe_schema, describe_type, is_spark_vector
from daskkm.inputs.sources.parquet_cursor import open_parquet_file

_PAGE_BYTES = 4 * 2**20  # a page and a dictionary of the writers' usual 1 MB, each packed and unpacked
_WRITTEN_ROWS = 1024


class Footer(NamedTuple):
    n_rows: int
    columns: dict[str, Column]
    nbytes: int


def read_footer(file: Location, size: int, known: dict[Column, Column]) -> Footer:
    """``known`` lets thousands of files share their few descriptions."""
    with open_parquet_file(file, size) as reader:
        metadata, schema = reader.metadata, _with_pandas_types(reader.schema_arrow)
        leaves: dict[Path, int] = {}
        for number, path in enumerate(reader.reader.column_paths):
            for length in range(len(path)):
                leaves.setdefault(tuple(path[: length + 1]), number)
    groups = [metadata.row_group(group) for group in range(metadata.num_row_groups)]
    columns = {}
    for column in describe_schema(schema).values():
        sizes, leaf = [], column.path
        if is_spark_vector(column.type):
            sizes = [group.column(leaves[*leaf, "size"]).statistics for group in groups]
            leaf = (*leaf, "values")
        chunks = [group.column(leaves[leaf]) for group in groups if group.num_rows]
        column = _with_statistics(column, chunks, [group.num_rows for group in groups if group.num_rows])
        if sparse_widths := [size.max for size in sizes if size and size.has_min_max]:
            column = replace(
                column, width=max(sparse_widths), is_blank=False, page_bytes=2 * column.page_bytes
            )
        columns[column.name] = known.setdefault(column, column)
    for index in (schema.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(index, dict) and index["name"] is not None:  # a RangeIndex is stored as its bounds
            column = describe_type((str(index["name"]),), pa.int64(), is_index=True)
            counted = range(index["start"], index["stop"], index["step"])
            fault = "is only stored as the range of a whole table; write it with preserve_index=True"
            column = replace(column, has_nulls=False, implied=counted)
            columns.setdefault(
                column.name, column if len(counted) == metadata.num_rows else replace(column, fault=fault)
            )
    return Footer(metadata.num_rows, columns, metadata.serialized_size)


def _with_pandas_types(schema: pa.Schema) -> pa.Schema:
    """Until pandas has registered its types with Arrow, a period is read as a bare integer."""
    names = ((field.metadata or {}).get(b"ARROW:extension:name", b"") for field in schema)
    if not any(name.startswith(b"pandas.") for name in names):
        return schema
    import pandas as pd

    pa.array(pd.array([], "period[D]"))  # this registers them
    return pa.ipc.read_schema(schema.serialize())


def _with_statistics(column: Column, chunks: list[pq.ColumnChunkMetaData], lengths: list[int]) -> Column:
    n_rows = sum(lengths)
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
    sizes = [chunk.total_uncompressed_size / count for chunk, count in zip(chunks, lengths, strict=True)]
    row_bytes = int(max(sizes, default=0)) + 8
    step = 1 << max(0, row_bytes.bit_length() - 3)  # rounded, so that shards share their descriptions
    row_bytes = -(-row_bytes // step) * step
    page_bytes = min(_PAGE_BYTES, 1 << largest.bit_length())
    if column.dtype == object:  # a page ends only after a whole batch of its writer, however long the texts
        page_bytes = max(page_bytes, 3 * min(_WRITTEN_ROWS, max(lengths, default=0)) * row_bytes)
    return replace(
        column,
        row_bytes=row_bytes,
        width=width,
        has_nulls=has_nulls,
        is_blank=column.is_blank or (n_nulls == n_rows and not is_nested),
        page_bytes=page_bytes,
    )


def dictionary_cell_bytes(file: Location, size: int, path: str) -> int:
    """The mean length of the texts in a column's largest dictionary. A footer counts each only once."""
    with open_parquet_file(file, size) as reader:
        metadata = reader.metadata
    groups = [metadata.row_group(group) for group in range(metadata.num_row_groups)]
    leaves = [at for at in range(metadata.num_columns) if metadata.schema.column(at).path == path]
    chunks = {at: each.column(leaf) for at, each in enumerate(groups) for leaf in leaves if each.num_rows}
    sizes = {at: each.total_uncompressed_size for at, each in chunks.items() if each.has_dictionary_page}
    if not sizes:
        return 0
    options = {"metadata": metadata, "read_dictionary": [path], "buffer_size": 2**16, "pre_buffer": False}
    with file.open(size) as stream:
        batch = next(
            pq.ParquetFile(stream, **options).iter_batches(1, [max(sizes, key=sizes.__getitem__)], [path])
        )
    cells = batch.column(0)
    return (
        cells.dictionary.nbytes // max(1, len(cells.dictionary))
        if isinstance(cells, pa.DictionaryArray)
        else 0
    )
