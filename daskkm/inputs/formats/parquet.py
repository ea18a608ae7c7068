"""Parquet files, with the keys of Hive's folders as columns."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from contextlib import suppress
from functools import partial

import pyarrow as pa

from daskkm.errors import InputError
from daskkm.files.damage import blaming, decoding
from daskkm.files.shards import FileSet
from daskkm.inputs.catalog import Catalog, Hints, Use
from daskkm.inputs.columns import Cells, Column, cells_at
from daskkm.inputs.sources.parquet_cursor import Cursor, CursorPool, open_cursor, open_parquet_file
from daskkm.inputs.sources.parquet_footers import dictionary_cell_bytes, read_footer
from daskkm.inputs.sources.table import Batches, Shard
from daskkm.inputs.table_catalog import TableCatalog, with_hive_keys

_BYTES_PER_BATCH_VALUE = 48  # the value, its two levels and their growth, the last batch and a conversion
_FOOTER_GROWTH = 12


def describe(files: FileSet, hints: Hints) -> Catalog:
    files.refuse_tables()
    shards, footer_bytes = read_shards(files)
    _check_summary(files, sum(shard.n_rows for shard in shards))
    return ParquetCatalog(str(files), files, with_hive_keys(shards), footer_bytes)


def read_shards(files: FileSet) -> tuple[list[Shard], int]:
    """With the size of the largest footer."""
    footers = files.inspect(partial(read_footer, known={}))
    shards = [Shard(str(files[at]), footer.n_rows, footer.columns) for at, footer in enumerate(footers)]
    return shards, max((footer.nbytes for footer in footers), default=0)


def _check_summary(files: FileSet, n_rows: int) -> None:
    """Dask and fastparquet read only what ``_metadata`` lists, and leave earlier parts in the folder."""
    if (summary := files.summary) is None:
        return
    with suppress(pa.ArrowException), open_parquet_file(files.root / summary.key, summary.size) as reader:
        if 0 < reader.metadata.num_rows != n_rows:
            raise InputError(
                f"the files of {files} hold {n_rows} rows, but its _metadata lists "
                f"{reader.metadata.num_rows}; delete the files that an earlier write left, or else _metadata"
            )


class ParquetCatalog(TableCatalog):
    def __init__(self, subject: str, files: FileSet, shards: Sequence[Shard], footer_bytes: int) -> None:
        super().__init__(subject, shards, files.locations)
        self._files, self._footer_bytes = files, footer_bytes

    def _row_bytes(self, shards: Sequence[Shard], names: Sequence[str]) -> int:
        total = 0
        for name in names:
            sizes = [shard.columns[name].row_bytes if shard.n_rows else -1 for shard in shards]
            index = sizes.index(max(sizes))
            column, file = shards[index].columns[name], self._files[index]
            with blaming(file), decoding():
                is_text = column.dtype == object and column.implied is None
                cell_bytes = is_text and dictionary_cell_bytes(
                    file, int(self._files.sizes[index]), ".".join(column.path)
                )
            total += max(column.row_bytes, cell_bytes)
        return total

    def _batches(self, shards: Sequence[Shard], names: Sequence[str], batch_rows: int, use: Use) -> Batches:
        columns = [[shard.columns[name] for name in names] if shard.n_rows else [] for shard in shards]
        batches = _ParquetBatches(self._files, columns, batch_rows, whole=use == "features")
        pages = max(sum(column.page_bytes for column in own) for own in columns)
        values = min(
            max(2**18, batch_rows), max(shard.n_rows for shard in shards) * max(1, 2**18 // batch_rows)
        )
        buffers = min(batches.buffer_bytes * len(names), int(self._files.sizes.max()))
        batches.shard_bytes = (
            _FOOTER_GROWTH * self._footer_bytes + pages + values * _BYTES_PER_BATCH_VALUE + 2 * buffers
        )
        return batches


class _ParquetBatches(Batches):
    """Read forwards, by cursors that outlast a read."""

    def __init__(self, files: FileSet, columns: list[list[Column]], batch_rows: int, whole: bool) -> None:
        self._files, self._columns, self._batch_rows, self._whole = files, columns, batch_rows, whole
        self._cursors, self.is_remote = CursorPool(), not files.root.is_local
        all_buffers = 16 * 2**20 if self.is_remote else 2**20
        self.buffer_bytes = max(all_buffers // max(map(len, columns)), all_buffers // 64)

    def read(self, shard: int, start: int, stop: int) -> Generator[Sequence[Cells], None, None]:
        columns = self._columns[shard]
        stored = [".".join(column.path) for column in columns if column.implied is None]

        def create() -> Cursor:
            file, size = self._files[shard], int(self._files.sizes[shard])
            return open_cursor(file, size, stored, self._batch_rows, self.buffer_bytes, self._whole)

        if not stored:
            yield [_implied(column, start, stop - start) for column in columns]
            return
        with decoding(), self._cursors.borrow(shard, start, stop, create) as cursor:
            for row, batch in cursor.batches(start, stop):
                yield [
                    cells_at(batch, each.path) if each.implied is None else _implied(each, row, len(batch))
                    for each in columns
                ]

    def fingerprint(self) -> str:
        return self._files.fingerprint()

    def close(self) -> None:
        self._cursors.close()


def _implied(column: Column, start: int, count: int) -> pa.Array:
    if isinstance(column.implied, range):
        return pa.array(column.implied[start : start + count], pa.int64())
    return pa.repeat(column.implied, count)
