"""The catalog of every kind of table."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from urllib.parse import unquote

import pyarrow as pa

from daskkm.errors import InputError
from daskkm.inputs.catalog import ID_NAMES, Catalog, Field, Role, Rows, Use
from daskkm.inputs.choice import Choice
from daskkm.inputs.columns import Column, describe_type
from daskkm.inputs.decoding import common_mark
from daskkm.inputs.messages import check_rows_shape
from daskkm.inputs.sources.base import ColumnReader, Values
from daskkm.inputs.sources.table import Shard, Table, TableColumns, TableSource
from daskkm.inputs.values import is_dask

_HIVE_KEY = re.compile(r"(?<=/)([^/=]+)=([^/]*)(?=/)")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


class TableCatalog(Catalog):
    def __init__(self, subject: str, table: Table) -> None:
        if not table.shards:
            raise InputError(f"{subject} has 0 samples while a minimum of 1 is required")
        self.table, self.columns = table, dict[str, Column]()
        for shard in table.shards:
            for name, column in shard.columns.items():
                if name not in self.columns or self.columns[name].is_blank:
                    self.columns[name] = column
        fields = {name: _field(column) for name, column in self.columns.items()}
        super().__init__(subject, fields, "table", default_ids=_default_ids(self.columns))
        self.numbered: Mapping[str, str] = {}  # the labels of the columns that have no text for a name

    def count_rows(self) -> int:
        return sum(shard.n_rows for shard in self.table.shards)

    def _rows(self, table: Table) -> Values:
        return TableSource(table)

    def open_features(self, choice: Choice) -> Rows:
        names, values = choice.features, self._rows(self.table.select(choice.features, "features"))
        check_rows_shape(values.shape, self.subject)
        declared = {self.columns[name].dtype or values.dtype for name in names}
        nodata = common_mark(
            choice.nodata, declared if is_dask(values) else values.stored_dtypes, values.dtype
        )
        rows = Rows(values, self.subject.removeprefix("the "), nodata=nodata)
        if any(self.columns[name].is_list for name in names):
            return rows
        if self.numbered.keys() & names:  # as in scikit-learn, only text is a name
            return replace(rows, feature_coords=tuple(self.numbered.get(name, name) for name in names))
        return replace(rows, feature_names=names)

    def open_per_row(self, name: str, use: Use, choice: Choice) -> Rows:
        kind = self.columns[name].type
        is_uuid = getattr(kind, "extension_name", None) == "arrow.uuid" and not self.locations
        outranks_numpy = is_uuid or getattr(kind, "tz", None) is not None
        return Rows(
            self._rows(self.table.select([name], use)), name, id_type=kind if outranks_numpy else None
        )

    def open_kept(self, names: Sequence[str], choice: Choice) -> Sequence[ColumnReader]:
        return [TableColumns(self.table.select(names, "keep"))]


def _field(column: Column) -> Field:
    role: Role = "index" if column.is_index else "member" if len(column.path) > 1 else "data"
    return Field(column.name, column.dtype, role=role, is_list=column.is_list)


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
    column = replace(
        describe_type((name,), value.type, is_index), implied=value, has_nulls=not value.is_valid
    )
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
