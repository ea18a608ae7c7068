"""Tables in memory: pandas, Polars, Hugging Face, and whatever has Arrow's stream interface."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from daskkm.errors import InputError
from daskkm.files.digests import digest
from daskkm.inputs.catalog import SERIES, Catalog, Hints
from daskkm.inputs.columns import (
    Cells,
    Column,
    Path,
    by_name,
    cells_at,
    describe_schema,
    describe_type,
    to_arrow,
)
from daskkm.inputs.coordinates import as_labels
from daskkm.inputs.sources.table import Pieces, Shard, Table
from daskkm.inputs.tables import TableCatalog
from daskkm.inputs.values import is_instance, is_numeric, row_dtype

_SAMPLED_ROWS = 64


def describe_object(data: Any, hints: Hints) -> Catalog:
    if is_instance(data, "datasets", "Dataset"):  # a table, as when it is read from its folder
        return TableCatalog("the dataset", _arrow_frame(data.with_format("arrow")[:]))
    name = (hints.ids or "weights") if hints.per_row else SERIES
    if isinstance(data, np.ndarray | pd.Index | pd.api.extensions.ExtensionArray):
        data = pd.Series(data, dtype=data.dtype)
    if is_instance(data, "polars", "Series"):
        data = data.struct.unnest() if hasattr(data.dtype, "fields") else data.to_frame(name)
    elif isinstance(data, pd.Series | pa.Array | pa.ChunkedArray):
        data = data.to_frame(name) if isinstance(data, pd.Series) else pa.table({name: data})
    elif hints.per_row and len(getattr(data, "shape", ())) > 1:
        raise InputError("weights and ids must be 1-D, with one value for each row, but are a table")
    if is_instance(data, "polars", "DataFrame"):
        columns = describe_schema(_from_polars(data.head(_SAMPLED_ROWS)).schema)
        shard = Shard("the data frame", len(data), columns)
        return FrameCatalog(Frame(shard, lambda path: cells_at(_from_polars(data[[path[0]]]), path)))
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

    def __init__(self, shard: Shard, load: Callable[[Path], Cells]) -> None:
        super().__init__([shard])
        self.subject, self.load = shard.name, load

    def select(self, names: Sequence[str], use: str) -> Frame:
        shard, held, columns = self.shards[0], {}, {}
        for column in (shard.columns[name] for name in names):
            held[column.path] = cells_of(self.load(column.path), use)
            columns[column.name] = column if column.fault else _described(column.path, held[column.path])
        return Table.select(Frame(shard._replace(columns=columns), held.__getitem__), names, use)

    def read(self, shard: Shard, paths: Sequence[Path], start: int, stop: int) -> Pieces:
        yield [self.load(path)[start:stop] for path in paths]

    def fingerprint(self) -> str:
        step = max(1, self.shards[0].n_rows // _SAMPLED_ROWS)
        return digest([_sample(self.load(each.path), step) for each in self.shards[0].columns.values()])


def _sample(cells: Cells, step: int) -> list[Any]:
    if isinstance(cells, pa.Array | pa.ChunkedArray):  # Arrow cannot take rows of its view types
        return [cells[at].as_py() for at in range(0, len(cells), step)]
    return to_arrow(cells[::step]).to_pylist()


def loaded_on_demand(subject: str, n_rows: int, loaders: Mapping[str, Callable[[], Any]]) -> Catalog:
    """A frame of which only the names are known, until a column is chosen."""
    columns = {name: describe_type((name,), pa.null()) for name in loaders}
    frame = Frame(Shard(subject, n_rows, columns), lambda path: pd.Series(loaders[path[0]]()))
    return FrameCatalog(frame)


def _arrow_frame(table: pa.Table) -> Frame:
    return Frame(Shard("the data frame", len(table), describe_schema(table.schema)), partial(cells_at, table))


def _from_polars(frame: Any) -> pa.Table:
    def convert(cells: Any) -> pa.Array:
        """Polars would hand over the addresses of its objects, and Arrow has no integers of 128 bits."""
        is_foreign = cells.dtype.is_object() or str(cells.dtype).endswith("Int128")
        return to_arrow(np.fromiter(cells, object)) if is_foreign else cells.to_arrow()

    return pa.table({cells.name: convert(cells) for cells in frame})


def pandas_frame(
    frame: pd.DataFrame, n_rows: int, subject: str, samples: Mapping[str, pd.Series] = {}
) -> Frame:
    """Its columns and the named levels of its index. ``samples`` stand in for some of the columns."""
    levels = [(name, frame.index.get_level_values(at)) for at, name in enumerate(frame.index.names) if name]
    found = [(str(label), samples.get(str(label), series), False) for label, series in frame.items()]
    found += [(str(name), pd.Series(level, copy=False), True) for name, level in levels]
    columns = by_name(describe_type((name,), _type_of(series), is_index) for name, series, is_index in found)
    cells = {(name,): series for name, series, _ in reversed(found)}
    return Frame(Shard(subject, n_rows, columns), cells.__getitem__)  # type: ignore[arg-type]


def _type_of(cells: pd.Series | np.ndarray) -> pa.DataType:
    """The type that Arrow would give them, found without a copy."""
    if isinstance(cells.dtype, np.dtype) and is_numeric(cells.dtype):
        return pa.from_numpy_dtype(row_dtype(cells.dtype, "the column"))
    if cells.dtype != object:
        return to_arrow(pd.Series(cells).iloc[:0]).type
    with suppress(pa.ArrowException):
        return pa.infer_type(np.asarray(cells), from_pandas=True)
    return to_arrow(cells).type


def _described(path: Path, cells: Cells) -> Column:
    if not isinstance(cells, pa.Array | pa.ChunkedArray):
        has_arrays = cells.dtype == object and set(map(type, cells)) == {np.ndarray}
        is_plain = has_arrays or (isinstance(cells, np.ndarray) and cells.dtype != object)
        return replace(describe_type(path, _type_of(cells)), has_nulls=False if is_plain else None)
    column, row_bytes = describe_type(path, cells.type), cells.get_total_buffer_size() // max(1, len(cells))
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
    dtype = series.dtype
    if isinstance(dtype, np.dtype) and is_numeric(dtype):
        return series.to_numpy()
    has_lists = series.dtype == object and pa.types.is_list(_type_of(series))
    if use == "ids":  # of any type, such as periods or the tuples of a MultiIndex
        is_foreign = has_lists or isinstance(dtype, pd.PeriodDtype)
        ids = to_arrow(series.map(str, na_action="ignore") if is_foreign else series)
        if series.dtype == object and not has_lists and pd.api.types.infer_dtype(series).startswith("mixed"):
            _check_distinct_as_text(series)
        return ids
    if has_lists or isinstance(dtype, pd.SparseDtype):
        return series.to_numpy() if has_lists else series.array
    if series.dtype == object and all(
        isinstance(cell, Real | Decimal | np.bool_) for cell in series.dropna()
    ):
        return series.to_numpy(np.float64, na_value=np.nan)  # Arrow has no one type for all numbers
    return to_arrow(series)


def _check_distinct_as_text(ids: pd.Series) -> None:
    """Ids of mixed types are written as text."""
    others = {str(each): each for each in ids if not isinstance(each, str)}
    if twins := [each for each in ids if isinstance(each, str) and each in others]:
        raise InputError(f"the ids hold both {others[twins[0]]!r} and {twins[0]!r}; give them one type")
