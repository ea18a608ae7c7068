"""The catalog of every kind of table. A format gives its shards' columns, and a way to read their cells."""

from __future__ import annotations

import re
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from daskkm.errors import InputError
from daskkm.files.damage import blaming, one_line
from daskkm.files.locations import Location
from daskkm.inputs.catalog import ID_NAMES, Catalog, Features, Field, PerRow, Role, Use
from daskkm.inputs.choice import Choice
from daskkm.inputs.columns import Column, cell_rows, describe_type, kept_type, refusal
from daskkm.inputs.decoding import common_mark
from daskkm.inputs.messages import check_known, check_rows_shape
from daskkm.inputs.sources.base import ColumnReader, Values
from daskkm.inputs.sources.table import Batches, Shard, TableColumns, TableSource
from daskkm.inputs.values import is_dask

_BATCH_VALUES = 2**18
_SCAN_ROWS = 1024
_KEPT_BATCH_BYTES = 2**21
_HIVE_KEY = re.compile(r"(?<=/)([^/=]+)=([^/]*)(?=/)")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


class TableCatalog(Catalog):
    def __init__(self, subject: str, shards: Sequence[Shard], locations: tuple[Location, ...] = ()) -> None:
        self._shards = shards
        self.columns: dict[str, Column] = {}
        # An empty shard often has no columns, or columns of no type.
        for shard in [shard for shard in shards if shard.n_rows]:
            for name, column in shard.columns.items():
                if name not in self.columns or self.columns[name].is_blank:
                    self.columns[name] = column
        if not any(shard.n_rows for shard in shards):
            check_rows_shape((0, len(shards[0].columns) if shards else 0), subject)
        fields = {
            name: Field(
                name,
                column.dtype,
                partial(self.columns.get, name),
                role=_role(column),
                is_list=column.is_list,
            )
            for name, column in self.columns.items()
        }
        super().__init__(
            subject, fields, "table", default_ids=_default_ids(self.columns), locations=locations
        )
        self.numbered: Mapping[str, str] = {}  # the labels of the columns that have no text for a name

    @property
    def n_rows(self) -> int:
        return sum(shard.n_rows for shard in self._shards)

    @abstractmethod
    def _batches(
        self, shards: Sequence[Shard], names: Sequence[str], batch_rows: int, use: Use
    ) -> Batches: ...

    def _inspect(self, column: Column, use: Use) -> Column:
        """What more is known of a column once it is chosen."""
        return column

    def open_features(self, choice: Choice) -> Features:
        names = choice.features
        values = self._open_rows(names, "features", choice)
        check_rows_shape(values.shape, self.subject)
        stored = (
            {self.columns[name].dtype or values.dtype for name in names}
            if is_dask(values)
            else values.stored_dtypes()
        )
        nodata = common_mark(choice.nodata, stored, values.dtype, "columns")
        description = self.subject.removeprefix("the ")
        if any(self.columns[name].is_list for name in names):
            return Features(values, description, nodata=nodata)
        if self.numbered.keys() & names:  # as in scikit-learn, only text is a name
            return Features(
                values, description, None, tuple(self.numbered.get(name, name) for name in names), nodata
            )
        return Features(values, description, names, nodata=nodata)

    def open_per_row(self, name: str, use: Use, choice: Choice) -> PerRow:
        kind = self.columns[name].type
        is_uuid = getattr(kind, "extension_name", None) == "arrow.uuid" and not self.locations
        outranks_numpy = is_uuid or getattr(kind, "tz", None) is not None
        return PerRow(self._open_rows([name], use, choice), None, kind if outranks_numpy else None)

    def open_kept(self, names: Sequence[str], choice: Choice) -> Sequence[ColumnReader]:
        shards, fields = self._checked(names, "keep"), []
        for name in names:
            own = [shard.columns[name] for shard in shards if shard.n_rows]
            kinds = {
                kept_type(each.type): None for each in [each for each in own if not each.is_blank] or own[:1]
            }
            try:
                schemas = [pa.schema([(name, kind)]) for kind in kinds]
                fields.append(pa.unify_schemas(schemas, promote_options="permissive").field(0))
            except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
                raise InputError(
                    f"the shards of {self.subject} differ in a kept column: {one_line(error)}"
                ) from None
        row_bytes = self._row_bytes(shards, names)
        batches = self._batches(
            shards, names, max(1, min(_SCAN_ROWS, _KEPT_BATCH_BYTES // max(1, row_bytes))), "keep"
        )
        return [TableColumns(shards, pa.schema(fields), batches, row_bytes)]

    def _row_bytes(self, shards: Sequence[Shard], names: Sequence[str]) -> int:
        return max(sum(column.row_bytes for column in shard.columns.values()) for shard in shards)

    def _checked(self, names: Sequence[str], use: Use) -> list[Shard]:
        """The shards, with only these columns."""
        shards = []
        for shard in self._shards:
            check_known(names if shard.n_rows else (), shard.columns, "column", shard.name)
            columns = {name: self._inspect(shard.columns[name], use) for name in names if shard.n_rows}
            for column in columns.values():
                column.check(use, shard.name)
            shards.append(shard._replace(columns=columns))
        return shards

    def _open_rows(self, names: Sequence[str], use: Use, choice: Choice) -> Values:
        shards, columns = self._checked(names, use), []
        for name in names:
            found = {index: shard.columns[name] for index, shard in enumerate(shards) if shard.n_rows}
            for index, column in found.items():
                if use == "ids" and (column.has_nulls or column.is_blank):
                    for _ in self._scan(shards, index, name, use):  # it ends in the error that names the row
                        pass
            filled = {index: column for index, column in found.items() if not column.is_blank}
            declared = (column.width for column in filled.values())
            scanned = (rows.shape[1] for index in filled for rows in self._scan(shards, index, name, use))
            width = next(filter(None, declared), 0) or next(filter(None, scanned), 0 if filled else 1)
            columns.append(replace(next(iter((filled or found).values())), width=width))
        batch_rows = max(1, _BATCH_VALUES // max(1, sum(column.width or 0 for column in columns)))
        return TableSource(shards, columns, self._batches(shards, names, batch_rows, use), use)

    def _scan(self, shards: Sequence[Shard], index: int, name: str, use: Use) -> Iterator[np.ndarray]:
        """Where the metadata leaves a width open, or shows that there is a null, the rows tell the rest."""
        shard, row = shards[index], 0
        with closing(self._batches(shards, [name], _SCAN_ROWS, use)) as batches, blaming(shard.name):
            while row < shard.n_rows:
                for (cells,) in list(
                    batches.read(index, row, min(shard.n_rows, row + min(row + _SCAN_ROWS, 2**14)))
                ):
                    yield cell_rows(cells, None, use, refusal(shard.columns[name], shard.name, row))
                    row += len(cells)


def _role(column: Column) -> Role:
    return "index" if column.is_index else "member" if len(column.path) > 1 else "data"


def with_hive_keys(shards: Sequence[Shard]) -> Sequence[Shard]:
    """With a column for each key in the names of their folders, as in lang=de."""
    keys = [
        {unquote(key): unquote(value) for key, value in _HIVE_KEY.findall(shard.name)} for shard in shards
    ]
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
