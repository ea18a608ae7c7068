"""Tables in memory: pandas, Polars, Hugging Face, and whatever has Arrow's stream interface."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from daskkm.errors import InputError
from daskkm.files.digests import digest
from daskkm.inputs.catalog import SERIES, Catalog, Hints
from daskkm.inputs.columns import Cells, Column, by_name, describe_schema, describe_type, to_arrow
from daskkm.inputs.coordinates import as_labels
from daskkm.inputs.tables import Pieces, Shard, Table, TableCatalog
from daskkm.inputs.values import is_instance, is_numeric, row_dtype

_SAMPLED_ROWS = 64


def describe_object(data: Any, hints: Hints) -> Catalog:
    if is_instance(data, "datasets", "Dataset"):  # a table, as when it is read from its folder
        return TableCatalog("the dataset", _arrow_frame(data.with_format("arrow")[:]))
    name = (hints.ids or "weights") if hints.per_row else SERIES
    if isinstance(data, np.ndarray | pd.Index | pd.api.extensions.ExtensionArray):
        data = pd.Series(data, dtype=data.dtype)
    if is_instance(data, "polars", "Series") or isinstance(data, pd.Series):
        data = data.to_frame(name)
    elif isinstance(data, pa.Array | pa.ChunkedArray):
        data = pa.table({name: data})
    if is_instance(data, "polars", "DataFrame"):
        # Polars would hand over the addresses of its objects, and Arrow has no integers of 128 bits.
        if odd := [each for each, kind in data.schema.items() if str(kind).endswith(("Object", "Int128"))]:
            raise InputError(f"Arrow has no type for column {odd[0]!r} of the Polars frame; cast or drop it")
        shard = Shard("the data frame", len(data), describe_schema(data.head(0).to_arrow().schema))
        return FrameCatalog(Frame(shard, lambda column: data[column].to_arrow()))
    if not isinstance(data, pd.DataFrame):
        return FrameCatalog(_arrow_frame(pa.table(data)))
    catalog = FrameCatalog(pandas_frame(data, len(data), "the data frame"), data.columns)
    catalog.index = data.index
    return catalog


class FrameCatalog(TableCatalog):
    """All of its columns are features by default, also one called id."""

    def __init__(self, frame: Frame, labels: pd.Index | None = None) -> None:
        super().__init__(frame.subject, frame)
        self.kind, self.default_ids = "frame", None
        if labels is not None:
            texts = zip(labels, as_labels(labels.to_numpy()), strict=True)
            self.numbered = {str(label): text for label, text in texts if not isinstance(label, str)}
        only = self.fields.get(SERIES)
        if only and len(self.fields) == 1 and not (only.is_list or only.dtype == object):
            raise InputError("the input must be 2-D (rows × features), but is one column. Reshape your data")


class Frame(Table):
    """Most columns of a wide table are never read, so one is loaded and converted only once it is chosen."""

    in_memory = True

    def __init__(self, shard: Shard, load: Callable[[str], Cells]) -> None:
        super().__init__([shard])
        self.subject, self.load = shard.name, load

    def select(self, names: Sequence[str], use: str) -> Frame:
        shard, held = self.shards[0], {name: cells_of(self.load(name), use) for name in names}
        columns = {name: _described(shard.columns[name], cells) for name, cells in held.items()}
        return Table.select(Frame(shard._replace(columns=columns), held.__getitem__), names, use)

    def read(self, shard: Shard, names: Sequence[str], start: int, stop: int) -> Pieces:
        yield [self.load(name)[start:stop] for name in names]

    def fingerprint(self) -> str:
        step = max(1, self.shards[0].n_rows // _SAMPLED_ROWS)
        return digest([_sample(self.load(name), step) for name in self.names])


def _sample(cells: Cells, step: int) -> list[Any]:
    if isinstance(cells, pa.Array | pa.ChunkedArray):  # Arrow cannot take rows of its view types
        return [cells[at].as_py() for at in range(0, len(cells), step)]
    return to_arrow(cells[::step]).to_pylist()


def loaded_on_demand(subject: str, n_rows: int, loaders: Mapping[str, Callable[[], Any]]) -> Catalog:
    """A frame of which only the names are known, until a column is chosen."""
    columns = {name: describe_type(name, pa.null()) for name in loaders}
    return FrameCatalog(Frame(Shard(subject, n_rows, columns), lambda name: pd.Series(loaders[name]())))


def _arrow_frame(table: pa.Table) -> Frame:
    shard = Shard("the data frame", len(table), describe_schema(table.schema))
    return Frame(shard, dict(zip(table.column_names, table.columns, strict=True)).__getitem__)


def pandas_frame(
    frame: pd.DataFrame, n_rows: int, subject: str, samples: Mapping[str, pd.Series] = {}
) -> Frame:
    """Its columns and the named levels of its index. ``samples`` stand in for some of the columns."""
    found = [(str(label), samples.get(str(label), series), False) for label, series in frame.items()]
    for at, name in enumerate(frame.index.names):
        if name and name not in frame.columns:
            found.append((str(name), pd.Series(frame.index.get_level_values(at), copy=False), True))
    columns = by_name(describe_type(name, _type_of(series), is_index) for name, series, is_index in found)
    return Frame(Shard(subject, n_rows, columns), {name: series for name, series, _ in found}.__getitem__)


def _type_of(cells: pd.Series | np.ndarray) -> pa.DataType:
    """The type that Arrow would give them, found without a copy."""
    if isinstance(cells.dtype, np.dtype) and is_numeric(cells.dtype):
        return pa.from_numpy_dtype(row_dtype(cells.dtype, "the column"))
    if cells.dtype != object:
        return to_arrow(pd.Series(cells).iloc[:0]).type
    with suppress(pa.ArrowException):
        return pa.infer_type(np.asarray(cells), from_pandas=True)
    return to_arrow(cells).type


def _described(column: Column, cells: Cells) -> Column:
    if column.fault:
        return column
    if not isinstance(cells, pa.Array | pa.ChunkedArray):
        has_arrays = cells.dtype == object and set(map(type, cells)) == {np.ndarray}
        is_plain = has_arrays or (isinstance(cells, np.ndarray) and cells.dtype != object)
        return replace(describe_type(column.name, _type_of(cells)), has_nulls=False if is_plain else None)
    column = describe_type(column.name, cells.type)
    row_bytes = cells.get_total_buffer_size() // max(1, len(cells))
    has_nulls = any(map(_has_nulls, cells.chunks if isinstance(cells, pa.ChunkedArray) else [cells]))
    is_blank = 0 < cells.null_count == len(cells) and not column.is_list
    return replace(column, has_nulls=has_nulls, is_blank=is_blank, row_bytes=row_bytes)


def _has_nulls(cells: pa.Array) -> bool:
    cells = getattr(cells, "storage", cells)
    inner = cells.flatten() if hasattr(cells, "value_lengths") else getattr(cells, "dictionary", cells)
    return bool(cells.null_count or inner.null_count)


def cells_of(series: Cells, use: str) -> Cells:
    """Plain numbers stay NumPy's. Vectors and sparse numbers would grow, so they are converted by block."""
    if use == "keep" or not isinstance(series, pd.Series):
        return to_arrow(series)
    if isinstance(series.dtype, np.dtype) and is_numeric(series.dtype):
        return series.to_numpy()
    held = pd.api.types.infer_dtype(series)
    if use == "ids" and held.startswith("mixed"):  # as text, 1 and "1" would be one id
        raise InputError("ids must be all numbers, all text or all times; convert them with astype(str)")
    if isinstance(series.dtype, pd.SparseDtype):
        return series.array
    has_lists = series.dtype == object and pa.types.is_list(_type_of(series))
    return series.to_numpy() if has_lists else to_arrow(series)
