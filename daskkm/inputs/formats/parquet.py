"""Parquet files, described by their footers, with the keys of Hive's folders as columns."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Self

import pyarrow as pa
import pyarrow.parquet as pq

from daskkm.errors import InputError
from daskkm.files.damage import blaming, decoding
from daskkm.files.locations import Location
from daskkm.files.shards import FileSet
from daskkm.inputs.catalog import Catalog, Hints
from daskkm.inputs.columns import Column, Path, cells_at, describe_schema, describe_type
from daskkm.inputs.sources.parquet_cursor import Cursor, CursorPool, open_parquet_file
from daskkm.inputs.sources.table import BATCH_VALUES, Pieces, Shard, Table
from daskkm.inputs.tables import TableCatalog, with_hive_keys

_BYTES_PER_BATCH_VALUE = 48  # the value, its two levels and their growth, the last batch and a conversion
_FOOTER_GROWTH = 12
_PAGE_BYTES = 4 * 2**20  # a page and a dictionary of the writers' usual 1 MB, each packed and unpacked
_WRITTEN_ROWS = 1024
_WHOLE_FILE_BYTES = 8 * 2**20  # about what an object store sends in the time of two more requests
_FOOTER_BYTES = 2**16  # what Arrow reads to find the footer


def describe(files: FileSet, hints: Hints) -> Catalog:
    files.refuse_tables()
    catalog = TableCatalog(str(files), ParquetTable(files))
    # Dask and fastparquet read only what _metadata lists, and leave earlier parts in the folder.
    if summary := files.summary:
        with suppress(pa.ArrowException), open_parquet_file(files.root / summary.key, summary.size) as reader:
            if 0 < reader.metadata.num_rows != catalog.count_rows():
                raise InputError(
                    f"the files of {files} hold {catalog.count_rows()} rows, but its _metadata lists "
                    f"{reader.metadata.num_rows}; delete the files that an earlier write left, or _metadata"
                )
    return catalog


class ParquetTable(Table):
    """Read forwards, by cursors that outlast a read."""

    _cursors: CursorPool
    _buffer_bytes: int  # of one column

    def __init__(self, files: FileSet) -> None:
        footers = files.inspect(partial(_read_footer, known={}))
        shards = [Shard(str(files[at]), n_rows, own, at) for at, (n_rows, own, _) in enumerate(footers)]
        super().__init__(with_hive_keys(shards))
        self._files, self.is_remote = files, not files.root.is_local
        self._footer_bytes = max(nbytes for _, _, nbytes in footers)

    def select(self, names: Sequence[str], use: str) -> Self:
        chosen, all_buffers = super().select(names, use), 16 * 2**20 if self.is_remote else 2**20
        chosen._cursors, chosen._buffer_bytes = CursorPool(), all_buffers // min(len(names), 64)
        return chosen

    def read(self, shard: Shard, paths: Sequence[Path], start: int, stop: int) -> Pieces:
        def create() -> Cursor:
            # A small remote file takes one request, and not one for its footer and each column.
            size = int(self._files.sizes[shard.number])
            small = _WHOLE_FILE_BYTES if self.use == "features" else _FOOTER_BYTES
            whole = self.is_remote and size <= small
            reader = open_parquet_file(self._files[shard.number], size, self._buffer_bytes, whole)
            return Cursor(reader, [".".join(path) for path in paths], self.batch_rows, whole)

        with self._cursors.borrow(shard.number, start, stop, create) as cursor:
            for batch in cursor.batches(start, stop):
                yield [cells_at(batch, path) for path in paths]

    def shard_bytes(self) -> int:
        pages = max(sum(column.page_bytes for column in shard.columns.values()) for shard in self.shards)
        longest = max(shard.n_rows for shard in self.shards) * max(1, BATCH_VALUES // self.batch_rows)
        buffers = min(self._buffer_bytes * len(self.names), int(self._files.sizes.max()))
        batch = min(BATCH_VALUES, longest) * _BYTES_PER_BATCH_VALUE
        return _FOOTER_GROWTH * self._footer_bytes + pages + batch + 2 * buffers

    def row_bytes(self) -> int:
        return sum(map(self._cell_bytes, self.names))

    def _cell_bytes(self, name: str) -> int:
        """A footer counts each text of a dictionary only once, so the largest dictionary is read."""
        shard = max(self.shards, key=lambda shard: shard.columns[name].row_bytes)
        column, file = shard.columns[name], self._files[shard.number]
        if column.dtype != object or column.is_list or column.implied is not None:
            return column.row_bytes
        path, size = ".".join(column.path), int(self._files.sizes[shard.number])
        opened = partial(open_parquet_file, file, size, _FOOTER_BYTES, read_dictionary=[path])
        with blaming(file), decoding(), opened() as reader:
            leaf = reader.reader.column_paths.index(list(column.path))
            chunks = [reader.metadata.row_group(at).column(leaf) for at in range(reader.num_row_groups)]
            sizes = [each.total_uncompressed_size * bool(each.num_values) for each in chunks]
            cells = cells_at(next(reader.iter_batches(1, [sizes.index(max(sizes))], [path])), column.path)
        texts = getattr(cells, "dictionary", cells)
        return max(column.row_bytes, texts.nbytes // max(1, len(texts)))

    def fingerprint(self) -> str:
        return self._files.fingerprint()

    def close(self) -> None:
        self._cursors.close()


def _read_footer(
    file: Location, size: int, known: dict[Column, Column]
) -> tuple[int, dict[str, Column], int]:
    """Its rows, columns and size. ``known`` lets thousands of files share their few descriptions."""
    with open_parquet_file(file, size) as reader:
        metadata, schema, leaves = reader.metadata, _with_pandas_types(reader.schema_arrow), defaultdict(list)
        for number, path in enumerate(reader.reader.column_paths):
            for length in range(len(path)):
                leaves[tuple(path[: length + 1])].append(number)
    groups = [group for group in map(metadata.row_group, range(metadata.num_row_groups)) if group.num_rows]
    columns = {}
    for name, column in describe_schema(schema).items() if groups else ():
        column = _with_statistics(column, groups, leaves[column.path])
        columns[name] = known.setdefault(column, column)
    for index in (schema.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(index, dict) and index["name"] is not None:  # a RangeIndex is stored as its bounds
            column = describe_type((str(index["name"]),), pa.int64(), is_index=True)
            counted = range(index["start"], index["stop"], index["step"])
            cut = "is only stored as the range of a whole table; write it with preserve_index=True"
            fault = None if len(counted) == metadata.num_rows else cut
            columns.setdefault(column.name, replace(column, has_nulls=False, implied=counted, fault=fault))
    return metadata.num_rows, columns, metadata.serialized_size


def _with_pandas_types(schema: pa.Schema) -> pa.Schema:
    """Until pandas has registered its types with Arrow, a period is read as a bare integer."""
    if not any(b"pandas.period" in (field.metadata or {}).values() for field in schema):
        return schema
    import pandas as pd

    pa.array(pd.array([], "period[D]"))  # this registers them
    return pa.ipc.read_schema(schema.serialize())


def _with_statistics(column: Column, groups: list[pq.RowGroupMetaData], leaves: list[int]) -> Column:
    chunks = [group.column(leaf) for group in groups for leaf in leaves]
    lengths = [group.num_rows for group in groups]
    counts = [chunk.statistics.null_count if chunk.statistics else None for chunk in chunks]
    n_nulls = sum(count or 0 for count in counts)  # a null or empty list counts as one null value
    has_nulls = True if n_nulls else None if None in counts else False
    width, rest = divmod(sum(chunk.num_values for chunk in chunks), sum(lengths))
    if column.width is None and has_nulls is False and not rest and len(leaves) == 1:
        column = replace(column, width=width)
    if n_nulls == sum(lengths) and not column.is_list and column.dtype is not None:
        column = replace(column, is_blank=True)
    sizes = (
        sum(each.column(leaf).total_uncompressed_size for leaf in leaves) // each.num_rows for each in groups
    )
    row_bytes = max(sizes) + 8
    step = 1 << max(0, row_bytes.bit_length() - 3)  # rounded, so that shards share their descriptions
    row_bytes = -(-row_bytes // step) * step
    largest = max(chunk.total_uncompressed_size + chunk.total_compressed_size for chunk in chunks)
    page_bytes = len(leaves) * min(_PAGE_BYTES, 1 << largest.bit_length())
    if column.dtype == object:  # a page ends only after a whole batch of its writer, however long the texts
        page_bytes = max(page_bytes, 3 * min(_WRITTEN_ROWS, max(lengths)) * row_bytes)
    return replace(column, row_bytes=row_bytes, has_nulls=has_nulls, page_bytes=page_bytes)
