"""Columns as rows of numbers, and as kept columns, whichever format gives their cells."""

from __future__ import annotations

from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from daskkm.files.damage import blaming
from daskkm.files.digests import digest
from daskkm.inputs.catalog import Use
from daskkm.inputs.columns import Cells, Column, cell_rows, common_dtype, fill_rows, refusal
from daskkm.inputs.sources.shards import ShardSource

_OPEN_FILES_BYTES = 96 * 2**20


class Shard(NamedTuple):
    name: str
    n_rows: int
    columns: Mapping[str, Column]


class Batches(ABC):
    """Some columns of a table, read a piece at a time. It pickles, and any thread may read."""

    in_memory = False
    is_remote = False
    library_bytes = 64 * 2**20  # Arrow's code, and what its allocator keeps
    shard_bytes: int  # the most that reading one shard holds

    @abstractmethod
    def read(self, shard: int, start: int, stop: int) -> Generator[Sequence[Cells], None, None]:
        """These rows of a shard, in pieces. Each piece has the cells of every column."""

    @abstractmethod
    def fingerprint(self) -> str: ...

    def close(self) -> None:  # noqa: B027 (not every format holds something open)
        """Give up open files and buffers. A later read opens them again."""


class TableSource(ShardSource):
    def __init__(
        self, shards: Sequence[Shard], columns: Sequence[Column], batches: Batches, use: Use
    ) -> None:
        """``columns`` have their widths. A shard with rows has each of them, perhaps in another type."""
        own = [[shard.columns.get(each.name, each) for each in columns] for shard in shards]
        widths = [
            sum(
                (0 if found.is_blank else found.width) or each.width or 0
                for found, each in zip(row, columns, strict=True)
            )
            for row in own
        ]
        super().__init__(
            [shard.name for shard in shards],
            [(shard.n_rows, width) for shard, width in zip(shards, widths, strict=True)],
            [common_dtype(row, use) for row in own],
            batches.is_remote,
            exact=use == "ids",
        )
        self._columns, self._batches, self._use, self.in_memory = columns, batches, use, batches.in_memory
        filled = (row for row, shard in zip(own, shards, strict=True) if shard.n_rows)
        self._stored = {each.dtype for row in filled for each in row if each.dtype and not each.is_blank}
        self.files_at_once = max(1, min(self.files_at_once, _OPEN_FILES_BYTES // max(1, batches.shard_bytes)))

    def _read_shard(self, index: int, start: int, out: np.ndarray) -> None:
        name, done = self._names[index], 0
        with closing(self._batches.read(index, start, start + len(out))) as pieces:
            for piece in pieces:
                parts = (
                    cell_rows(cells, column.width, self._use, refusal(column, name, start + done))
                    for column, cells in zip(self._columns, piece, strict=True)
                )
                fill_rows(out[done : done + len(piece[0])], self._columns, parts, name)
                done += len(piece[0])
        if done != len(out):
            raise ValueError(f"it gives {done} rows where {len(out)} were asked for")

    def read_overhead_bytes(self, rows: int) -> int:
        if self.in_memory:
            return 2 * rows * max(column.width or 0 for column in self._columns) * self.dtype.itemsize
        return self._batches.library_bytes + self.most_files_open(rows) * self._batches.shard_bytes

    def stored_dtypes(self) -> set[np.dtype]:
        return self._stored

    def locate(self, row: int) -> str | None:
        return None if self.in_memory else super().locate(row)

    def fingerprint(self) -> str:
        return digest(self._batches.fingerprint(), tuple(each.name for each in self._columns), self.shape)

    def close(self) -> None:
        self._batches.close()


class TableColumns:
    """A ``ColumnReader`` over the shards of a table."""

    def __init__(self, shards: Sequence[Shard], schema: pa.Schema, batches: Batches, row_bytes: int) -> None:
        self._names = [shard.name for shard in shards]
        self._offsets = np.cumsum([0, *(shard.n_rows for shard in shards)]).tolist()
        self.schema, self._batches, self.row_bytes = schema, batches, row_bytes
        self.held_bytes = max(sum(column.page_bytes for column in shard.columns.values()) for shard in shards)

    def read_table(self, start: int, stop: int) -> pa.Table:
        tables = [self.schema.empty_table()]
        for index in range(bisect_right(self._offsets, start) - 1, bisect_left(self._offsets, stop)):
            first, end = self._offsets[index : index + 2]
            if first < end:
                with blaming(self._names[index]):
                    pieces = self._batches.read(index, max(start, first) - first, min(stop, end) - first)
                    tables += map(self._conformed, list(pieces))
        return pa.concat_tables(tables[1:] or tables)

    def _conformed(self, piece: Sequence[pa.Array]) -> pa.Table:
        columns = [
            pa.nulls(len(cells), kind) if cells.null_count == len(cells) else cells.cast(kind)
            for cells, kind in zip(piece, self.schema.types, strict=True)
        ]
        return pa.table(columns, schema=self.schema)

    def fingerprint(self) -> str:
        return digest(self._batches.fingerprint(), self.schema.names)

    def close(self) -> None:
        self._batches.close()
