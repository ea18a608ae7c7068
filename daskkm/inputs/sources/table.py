"""Columns as rows of numbers, and as kept columns, whichever format gives their cells."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from copy import copy
from dataclasses import replace
from itertools import chain
from typing import NamedTuple, Self, TypeAlias

import numpy as np
import pyarrow as pa

from daskkm.files.damage import blaming, decoding
from daskkm.files.digests import digest
from daskkm.inputs.columns import (
    Cells,
    Column,
    Path,
    cell_rows,
    common_dtype,
    common_schema,
    fill_rows,
    kept_type,
)
from daskkm.inputs.messages import check_known
from daskkm.inputs.sources.shards import ShardSource, spans

BATCH_VALUES = 2**18
_OPEN_FILES_BYTES = 96 * 2**20
_KEPT_BATCH_BYTES = 2**21

Pieces: TypeAlias = Generator[Sequence[Cells], None, None]
"""Some rows, a few at a time. Each piece has the cells of every column."""


class Shard(NamedTuple):
    name: str
    n_rows: int
    columns: Mapping[str, Column]
    number: int = 0  # of its file


class Table(ABC):
    """What a format of tables implements. Once columns are selected it pickles, and any thread may read."""

    in_memory = is_remote = False
    library_bytes = 64 * 2**20  # Arrow's code, and what its allocator keeps
    batch_rows = 1024
    names: tuple[str, ...]  # those that were selected, and for what
    use: str

    def __init__(self, shards: Sequence[Shard]) -> None:
        self.shards = [shard for shard in shards if shard.n_rows]  # an empty one may have no types

    @abstractmethod
    def read(self, shard: Shard, paths: Sequence[Path], start: int, stop: int) -> Pieces: ...

    @abstractmethod
    def fingerprint(self) -> str: ...

    def shard_bytes(self) -> int:
        """The most that reading one shard holds."""
        return 0

    def row_bytes(self) -> int:
        return max(sum(column.row_bytes for column in shard.columns.values()) for shard in self.shards)

    def close(self) -> None:  # noqa: B027 (not every format holds something open)
        """Give up open files and buffers. A later read opens them again."""

    def select(self, names: Sequence[str], use: str) -> Self:
        """With only these columns, which every shard must have."""
        chosen = copy(self)
        chosen.shards, chosen.names, chosen.use = [], tuple(names), use
        for shard in self.shards:
            check_known(names, shard.columns, "column", shard.name)
            columns = {name: shard.columns[name].checked(use, shard.name) for name in names}
            chosen.shards.append(shard._replace(columns=columns))
        return chosen

    def pieces(self, shard: Shard, start: int, stop: int) -> Pieces:
        """Of all selected columns, also those that the file only implies."""
        columns = shard.columns.values()
        paths = [column.path for column in columns if column.implied is None]
        with decoding(), closing(self.read(shard, paths, start, stop)) as pieces:
            for piece in pieces if paths else [[]]:
                stored, end = iter(piece), start + len(piece[0]) if paths else stop
                yield [
                    next(stored) if each.implied is None else _implied(each, start, end) for each in columns
                ]
                start = end

    def measured(self) -> list[Column]:
        """The selected columns with their widths. Where no metadata gives one, the first rows do."""
        columns = []
        for at, name in enumerate(self.names):
            filled = [shard for shard in self.shards if not shard.columns[name].is_blank]
            widths = chain((shard.columns[name].width for shard in filled), self._widths(filled, at))
            with closing(self):
                width = next(filter(None, widths), 0 if filled else 1)
            columns.append(replace((filled or self.shards)[0].columns[name], width=width))
        return columns

    def _widths(self, shards: Sequence[Shard], at: int) -> Iterator[int]:
        for shard in shards:
            column, step = shard.columns[self.names[at]], self.batch_rows
            for row in range(0, shard.n_rows, step):
                with blaming(shard.name):
                    pieces = list(self.pieces(shard, row, min(shard.n_rows, row + step)))
                yield max(cell_rows(each[at], column, self.use, shard.name, row).shape[1] for each in pieces)


def _implied(column: Column, start: int, stop: int) -> pa.Array:
    if isinstance(column.implied, range):
        return pa.array(column.implied[start:stop], pa.int64())
    return pa.repeat(column.implied, stop - start)


class TableSource(ShardSource):
    def __init__(self, table: Table) -> None:
        self._table, self._columns, self.in_memory = table, table.measured(), table.in_memory
        table.batch_rows = max(1, BATCH_VALUES // max(1, sum(each.width or 0 for each in self._columns)))
        own = [list(shard.columns.values()) for shard in table.shards]
        shapes = [(shard.n_rows, self._width(row)) for shard, row in zip(table.shards, own, strict=True)]
        names, dtypes = [shard.name for shard in table.shards], [common_dtype(row, table.use) for row in own]
        super().__init__(names, shapes, dtypes, table.is_remote, exact=table.use == "ids")
        self.stored_dtypes = {each.dtype for row in own for each in row if each.dtype and not each.is_blank}
        self._shard_bytes = table.shard_bytes()
        self.files_at_once = max(1, min(self.files_at_once, _OPEN_FILES_BYTES // max(1, self._shard_bytes)))

    def _width(self, own: Sequence[Column]) -> int:
        pairs = zip(own, self._columns, strict=True)
        return sum((0 if found.is_blank else found.width) or common.width or 0 for found, common in pairs)

    def _read_shard(self, index: int, start: int, out: np.ndarray) -> None:
        shard, use, done = self._table.shards[index], self._table.use, 0
        with closing(self._table.pieces(shard, start, start + len(out))) as pieces:
            for piece in pieces:
                fill_rows(
                    out[done : done + len(piece[0])], self._columns, piece, use, shard.name, start + done
                )
                done += len(piece[0])
        if done != len(out):
            raise ValueError(f"it gives {done} rows where {len(out)} were asked for")

    def read_overhead_bytes(self, rows: int) -> int:
        if self.in_memory:
            return 2 * rows * max(column.width or 0 for column in self._columns) * self.dtype.itemsize
        return self._table.library_bytes + self.most_files_open(rows) * self._shard_bytes

    def locate(self, row: int) -> str | None:
        return None if self.in_memory else super().locate(row)

    def fingerprint(self) -> str:
        return digest(self._table.fingerprint(), self._table.names, self.shape)

    def close(self) -> None:
        self._table.close()


class TableColumns:
    """A ``ColumnReader`` over the selected columns of a table, in types that suit all of its shards."""

    def __init__(self, table: Table) -> None:
        self._table, self._offsets = table, np.cumsum([0, *(shard.n_rows for shard in table.shards)])
        self.schema, self.row_bytes = pa.schema(map(self._field, table.names)), table.row_bytes()
        self.held_bytes = max(
            sum(each.page_bytes for each in shard.columns.values()) for shard in table.shards
        )
        table.batch_rows = max(1, min(table.batch_rows, _KEPT_BATCH_BYTES // max(1, self.row_bytes)))

    def _field(self, name: str) -> pa.Field:
        own = [shard.columns[name] for shard in self._table.shards]
        kinds = dict.fromkeys(each.type for each in own if not each.is_blank) or [own[0].type]
        return common_schema(pa.schema([(name, kept_type(kind))]) for kind in kinds).field(0)

    def read_table(self, start: int, stop: int) -> pa.Table:
        tables: list[pa.Table] = []
        for index, low, high in spans(self._offsets, start, stop):
            with blaming((shard := self._table.shards[index]).name):
                tables += map(self._conformed, list(self._table.pieces(shard, low, high)))
        return pa.concat_tables(tables or [self.schema.empty_table()])

    def _conformed(self, piece: Sequence[pa.Array]) -> pa.Table:
        columns = [
            pa.nulls(len(cells), kind) if cells.null_count == len(cells) else cells.cast(kind)
            for cells, kind in zip(piece, self.schema.types, strict=True)
        ]
        return pa.table(columns, schema=self.schema)

    def fingerprint(self) -> str:
        return digest(self._table.fingerprint(), self.schema.names)

    def close(self) -> None:
        self._table.close()
