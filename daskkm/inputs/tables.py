"""What a format of tables implements, and its columns as a catalog, as rows and as kept columns."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from copy import copy
from dataclasses import replace
from typing import NamedTuple, Self, TypeAlias
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from daskkm.errors import InputError
from daskkm.files.damage import blaming, decoding
from daskkm.files.digests import digest
from daskkm.inputs.catalog import ID_NAMES, Catalog, Field, Rows, Use
from daskkm.inputs.choice import Choice
from daskkm.inputs.columns import Cells, Column, cell_rows, common_dtype, describe_type, fill_rows, kept_type
from daskkm.inputs.decoding import common_mark
from daskkm.inputs.messages import check_known, check_rows_shape
from daskkm.inputs.sources.base import ColumnReader, Values
from daskkm.inputs.sources.shards import ShardSource, spans

_HIVE_KEY = re.compile(r"(?<=/)([^/=]+)=([^/]*)(?=/)")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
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
    def read(self, shard: Shard, names: Sequence[str], start: int, stop: int) -> Pieces: ...

    @abstractmethod
    def fingerprint(self) -> str: ...

    def shard_bytes(self) -> int:
        """The most that reading one shard holds."""
        return 0

    def page_bytes(self) -> int:
        return max(sum(column.page_bytes for column in shard.columns.values()) for shard in self.shards)

    def row_bytes(self) -> int:
        return max(sum(column.row_bytes for column in shard.columns.values()) for shard in self.shards)

    def close(self) -> None:  # noqa: B027 (not every format holds something open)
        """Give up open files and buffers. A later read opens them again."""

    def select(self, names: Sequence[str], use: str) -> Self:
        """With only these columns, which every shard must have. One that is only kept may be null there."""
        chosen = copy(self)
        chosen.shards, chosen.names, chosen.use = [], tuple(names), use
        for shard in self.shards:
            for name in names if use == "keep" else ():
                shard = with_constant(shard, name, pa.scalar(None))
            check_known(names, shard.columns, "column", shard.name)
            columns = {name: shard.columns[name].checked(use, shard.name) for name in names}
            chosen.shards.append(shard._replace(columns=columns))
        return chosen

    def pieces(self, shard: Shard, start: int, stop: int) -> Pieces:
        """Of all selected columns, also those that the file only implies."""
        columns = shard.columns.values()
        names = [column.name for column in columns if column.implied is None]
        with decoding(), closing(self.read(shard, names, start, stop)) as pieces:
            for piece in pieces if names else [[]]:
                stored, end = iter(piece), start + len(piece[0]) if names else stop
                yield [
                    next(stored) if each.implied is None else _implied(each, start, end) for each in columns
                ]
                start = end

    def measured(self) -> list[Column]:
        """The selected columns with their widths. Where no metadata gives one, the first rows do."""
        columns = []
        for at, name in enumerate(self.names):
            filled = [shard for shard in self.shards if not shard.columns[name].is_blank]
            with closing(self):
                width = next(filter(None, self._widths(filled, at)), 0 if filled else 1)
            columns.append(replace((filled or self.shards)[0].columns[name], width=width))
        return columns

    def _widths(self, shards: Sequence[Shard], at: int) -> Iterator[int | None]:
        yield from (shard.columns[self.names[at]].width for shard in shards)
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
        width = sum(each.width or 0 for each in self._columns)
        table.batch_rows = max(1, BATCH_VALUES // max(1, width))
        shapes = [(shard.n_rows, width) for shard in table.shards]  # reading checks each vector's
        dtypes = [common_dtype([*shard.columns.values()], table.use) for shard in table.shards]
        names = [shard.name for shard in table.shards]
        super().__init__(names, shapes, dtypes, table.is_remote, exact=table.use == "ids")
        self._shard_bytes, self.parts = table.shard_bytes(), (table,)
        self.files_at_once = max(1, min(self.files_at_once, _OPEN_FILES_BYTES // max(1, self._shard_bytes)))

    def _read_shard(self, index: int, start: int, out: np.ndarray) -> None:
        shard, use, done = self._table.shards[index], self._table.use, 0
        with closing(self._table.pieces(shard, start, start + len(out))) as pieces:
            for piece in pieces:
                rows = out[done : done + len(piece[0])]
                fill_rows(rows, self._columns, piece, use, shard.name, start + done)
                done += len(rows)
        if done != len(out):
            raise ValueError(f"it gives {done} rows where {len(out)} were asked for")

    def read_overhead_bytes(self, rows: int) -> int:
        if self.in_memory:
            return 2 * rows * max(column.width or 0 for column in self._columns) * self.dtype.itemsize
        return self._table.library_bytes + self.files_at_once * self._shard_bytes

    def locate(self, row: int) -> str | None:
        return None if self.in_memory else super().locate(row)

    def fingerprint(self) -> str:
        return digest(self._table.fingerprint(), self._table.names, self.shape)


class TableColumns:
    """A ``ColumnReader`` over the selected columns of a table, in types that suit all of its shards."""

    def __init__(self, table: Table) -> None:
        self._table, self._offsets = table, np.cumsum([0, *(shard.n_rows for shard in table.shards)])
        self.schema, self.row_bytes = pa.schema(map(self._field, table.names)), table.row_bytes()
        self.held_bytes = table.page_bytes()
        table.batch_rows = max(1, min(table.batch_rows, _KEPT_BATCH_BYTES // max(1, self.row_bytes)))

    def _field(self, name: str) -> pa.Field:
        own = [shard.columns[name] for shard in self._table.shards]
        kinds = dict.fromkeys(each.type for each in own if not each.is_blank) or [own[0].type]
        schemas = [pa.schema([(name, kept_type(kind))]) for kind in kinds]
        try:
            return pa.unify_schemas(schemas, promote_options="permissive").field(0)
        except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
            raise InputError(f"the shards differ in a kept column: {error}") from None

    def read_table(self, start: int, stop: int) -> pa.Table:
        tables: list[pa.Table] = []
        for index, low, high in spans(self._offsets, start, stop):
            with blaming((shard := self._table.shards[index]).name):
                tables += map(self._conformed, list(self._table.pieces(shard, low, high)))
        return pa.concat_tables(tables or [self.schema.empty_table()])

    def _conformed(self, piece: Sequence[pa.Array]) -> pa.Table:
        columns = []
        for cells, kind in zip(piece, self.schema.types, strict=True):
            if pa.types.is_dictionary(cells.type):  # Arrow cannot take from a view type
                cells = cells.cast(pa.dictionary(cells.type.index_type, kept_type(cells.type)))
            columns.append(pa.nulls(len(cells), kind) if cells.null_count == len(cells) else cells.cast(kind))
        return pa.table(columns, schema=self.schema)

    def fingerprint(self) -> str:
        return digest(self._table.fingerprint(), self.schema.names)

    def close(self) -> None:
        self._table.close()


class TableCatalog(Catalog):
    def __init__(self, subject: str, table: Table) -> None:
        if not table.shards:
            raise InputError(f"{subject} has 0 samples while a minimum of 1 is required")
        self.table, self.columns = table, dict[str, Column]()
        for shard in table.shards:
            for name, column in shard.columns.items():
                if name not in self.columns or self.columns[name].is_blank:
                    self.columns[name] = column
        fields = {
            name: Field(name, each.dtype, role="index" if each.is_index else "data", is_list=each.is_list)
            for name, each in self.columns.items()
        }
        super().__init__(subject, fields, "table", default_ids=_default_ids(self.columns))
        self.numbered: Mapping[str, str] = {}  # the labels of the columns that have no text for a name

    def count_rows(self) -> int:
        return sum(shard.n_rows for shard in self.table.shards)

    def _rows(self, table: Table) -> Values:
        return TableSource(table)

    def open_features(self, choice: Choice) -> Rows:
        table = self.table.select(choice.features, "features")
        names, values = choice.features, self._rows(table)
        check_rows_shape(values.shape, self.subject)
        stored = {each.dtype for own in table.shards for each in own.columns.values() if not each.is_blank}
        nodata = common_mark(choice.nodata, [each for each in stored if each is not None], values.dtype)
        rows = Rows(values, self.subject.removeprefix("the "), nodata=nodata)
        if any(self.columns[name].is_list for name in names):
            return rows
        if self.numbered.keys() & names:  # as in scikit-learn, only text is a name
            return replace(rows, feature_coords=tuple(self.numbered.get(name, name) for name in names))
        return replace(rows, feature_names=names)

    def open_per_row(self, name: str, use: Use, choice: Choice) -> Rows:
        table = self.table.select([name], use)
        column = table.shards[0].columns[name]
        if column.is_list or (column.dtype is None and not column.is_blank):
            raise InputError(f"only numbers, text and times are kept of {self.subject}, and so not {name!r}")
        outranks_numpy = getattr(column.type, "tz", None) or (use == "keep" and column.type == pa.bool_())
        return Rows(self._rows(table), name, id_type=column.type if outranks_numpy else None)

    def open_kept(self, names: Sequence[str], choice: Choice) -> Sequence[ColumnReader]:
        return [TableColumns(self.table.select(names, "keep"))]


def with_hive_keys(shards: list[Shard]) -> list[Shard]:
    """With a column for each key in the names of their folders, as in lang=de."""
    keys = [{unquote(key): unquote(value) for key, value in _HIVE_KEY.findall(each.name)} for each in shards]
    for key in {key: None for own in keys for key in own}:
        values = [None if own.get(key) == _HIVE_NULL else own.get(key) for own in keys]
        are_numbers = all(value is None or re.fullmatch(r"0|-?[1-9]\d{0,17}", value) for value in values)
        cells = pa.array(values, pa.string()).cast(pa.int64() if are_numbers else pa.string())
        shards = [with_constant(shard, key, cell) for shard, cell in zip(shards, cells, strict=True)]
    return shards


def with_constant(shard: Shard, name: str, value: pa.Scalar, is_index: bool = True) -> Shard:
    """With a column of one value, unless the file has its own. An index is no feature by default."""
    column = replace(describe_type(name, value.type, is_index), implied=value, has_nulls=not value.is_valid)
    return shard if name in shard.columns else shard._replace(columns={**shard.columns, name: column})


def _default_ids(columns: Mapping[str, Column]) -> str | None:
    """A column of numbers or text called id, or else a named pandas index."""
    columns = {name: each for name, each in columns.items() if not isinstance(each.implied, pa.Scalar)}
    index = [name for name, each in columns.items() if each.is_index]
    named_index = [name for name in index if len(index) == 1 and not name.startswith("__")]
    for name in (*ID_NAMES, *named_index):
        column = columns.get(name)
        if column and column.dtype is not None and column.dtype.kind not in "Mm" and not column.is_list:
            return name
    return None
