"""Data frames and their columns: pandas, Polars, Arrow and Dask."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
from dask.utils import key_split

from daskkm.errors import InputError
from daskkm.files.digests import digest
from daskkm.files.shards import even_edges
from daskkm.inputs.arrays import (
    SAMPLED_VALUES,
    digest_sample,
    first_cell,
    holds_vectors,
    named_as,
    sample_slices,
    unmasked,
)
from daskkm.inputs.columns import (
    Column,
    Refusal,
    arrow_rows,
    cells_at,
    common_dtype,
    common_length,
    describe_schema,
    describe_type,
    fill_rows,
    kept_type,
    refusal,
    with_gaps,
)
from daskkm.inputs.opened import (
    ColumnReader,
    OpenedInput,
    Selection,
    Values,
    check_known,
    is_dask,
    is_instance,
    is_numeric,
    row_dtype,
)
from daskkm.inputs.row_columns import ArrayColumn, FrameColumns, to_arrow
from daskkm.inputs.tables import TableInput, open_table

if TYPE_CHECKING:
    import dask.array as da
    import dask.dataframe as dd

# The tasks of Dask's shuffle on disk. Unlike the others, it takes rows in the order in which they arrive.
_UNORDERED = ("shuffle-partition",)
# Those of its shuffle between workers, which cannot be run for a few rows at a time.
_ON_WORKERS = ("shuffle-transfer", "hash-join-transfer")

Cells: TypeAlias = "np.ndarray | pd.arrays.SparseArray | pa.Array | pa.ChunkedArray"
"""One column's content. NumPy numbers and vectors stay where they are, and all else is Arrow's."""


def open_frame(frame: Any, selection: Selection) -> OpenedInput:
    table: TableInput
    if isinstance(frame, pd.DataFrame):
        table = _PandasFrame(frame)
    elif is_instance(frame, "dask.dataframe", "DataFrame"):
        table = _DaskFrame(frame, selection)
    else:
        return open_table(_ArrowFrame(frame), selection)
    opened = open_table(table, selection)
    names = opened.feature_names
    if is_dask(opened.values) and names == tuple(map(str, frame.columns)) and not selection.per_row:
        opened = _as_released(opened, frame, frame.dtypes)
    if names and not {label for label in frame.columns if isinstance(label, str)}.issuperset(names):
        # As in scikit-learn, only text is a name.
        return replace(opened, feature_names=None, feature_coords={"column": list(names)})
    return opened


def open_series(series: Any, selection: Selection) -> OpenedInput:
    """A column by itself: of vectors, or of the weights or ids that ``selection.per_row`` says."""
    name = selection.per_row or "vectors"
    if isinstance(series, np.ndarray):
        series = pd.Series(series, dtype=object)
    frame = series.to_frame(name) if hasattr(series, "to_frame") else pa.table({name: series})
    opened = open_frame(frame, selection)
    if opened.feature_names and not selection.per_row:
        raise InputError("the input must be 2-D (rows × features), but is one column. Reshape your data")
    if is_dask(opened.values) and selection.per_row:
        return _as_released(opened, series, [series.dtype])
    return opened


def _as_released(
    opened: OpenedInput, whole: dd.DataFrame | dd.Series, dtypes: Iterable[object]
) -> OpenedInput:
    """Version 0.1.0 read a Dask frame through ``to_dask_array``, and its checkpoints hold that name."""
    if not all(isinstance(dtype, np.dtype) and dtype.kind in "iuf" for dtype in dtypes):
        return opened
    plain = whole.to_dask_array()
    return (
        replace(opened, values=named_as(plain, opened.values))
        if plain.dtype == opened.values.dtype
        else opened
    )


class FrameSource:
    """A ``Source`` over columns in memory, which are converted a block at a time."""

    in_memory = True
    pandas_columns: Sequence[pd.Series] = ()

    def __init__(self, columns: Sequence[Column], cells: Sequence[Cells], role: str, subject: str) -> None:
        self._cells, self._role, self._subject = cells, role, subject
        self._columns = [_described(*pair, role, subject) for pair in zip(columns, cells, strict=True)]
        self.shape = (len(cells[0]), sum(column.width or 0 for column in self._columns))
        self.dtype = common_dtype(self._columns, role)

    def block_edges(self, target_rows: int) -> np.ndarray:
        return even_edges(self.shape[0], target_rows)

    def read(self, start: int, stop: int, out: np.ndarray | None = None) -> np.ndarray:
        return self._read(slice(start, stop), out)

    def _read(self, rows: slice, out: np.ndarray | None = None) -> np.ndarray:
        if out is None:
            out = np.empty((len(range(self.shape[0])[rows]), self.shape[1]), self.dtype)
        parts = (
            _rows(cells[rows], column.width, self._role, refusal(column, self._subject, rows.start or 0))
            for column, cells in zip(self._columns, self._cells, strict=True)
        )
        fill_rows(out, self._columns, parts, self._subject)
        return out

    def read_overhead_bytes(self, rows: int) -> int:
        return 2 * rows * max(column.width or 0 for column in self._columns) * self.dtype.itemsize

    def fingerprint(self) -> str:
        """Checkpoints hold it, so each kind of frame keeps the form that it has always had."""
        every = slice(None, None, max(1, prod(self.shape) // SAMPLED_VALUES))
        if any(column.is_list for column in self._columns):
            return digest(self.shape, [row.tobytes() for row in self._read(every)])
        if self.pandas_columns:
            return digest(
                self.shape, self.dtype.str, [list(each.array[every]) for each in self.pandas_columns]
            )
        rows, features = sample_slices(self.shape)
        sample = self._read(rows)[:, features]
        is_boolean = sample.dtype == np.uint8 and all(str(each.type) == "bool" for each in self._columns)
        return digest_sample(self.shape, sample.view(bool) if is_boolean else sample)

    def close(self) -> None:
        """A frame holds nothing open."""


def _described(column: Column, cells: Cells, role: str, subject: str) -> Column:
    """The column as all of its cells show it to be."""
    column.check(role)
    if isinstance(cells, pa.Array | pa.ChunkedArray):
        column = describe_type(column.path, cells.type)
        column = replace(column, is_blank=0 < cells.null_count == len(cells) and not column.is_list)
        column.check(role)
        chunks = getattr(cells, "chunks", [cells])
        has_nulls = any(map(_has_nulls, chunks))
        for start in range(0, len(cells), 1024):
            if column.width:
                break
            first = arrow_rows(cells[start : start + 1024], None, role, refusal(column, subject, start))
            column = replace(column, width=first.shape[1])
        return replace(column, has_nulls=has_nulls)
    if cells.dtype != object:
        return replace(column, has_nulls=bool(pd.isna(getattr(cells, "fill_value", 0))))
    present, dtypes = np.flatnonzero(~pd.isna(cells)), set()
    for row in present.tolist():
        vector = unmasked(cells[row])
        if vector.shape != (column.width,):
            raise InputError(
                f"row {row} of the input is not a vector of {column.width} values, as the first is"
            )
        dtypes.add(np.dtype(np.float64) if vector.dtype == object else vector.dtype)
    dtype = np.result_type(*(row_dtype(each, f"column {column.name!r}") for each in dtypes))
    return replace(column, dtype=dtype, has_nulls=len(present) < len(cells))


def _has_nulls(cells: pa.Array) -> bool:
    cells = getattr(cells, "storage", cells)
    inner = getattr(
        cells,
        "dictionary",
        cells.flatten() if hasattr(cells, "value_lengths") and not cells.null_count else cells,
    )
    return bool(cells.null_count or inner.null_count)


def _rows(cells: Cells, width: int | None, role: str, refuse: Refusal) -> np.ndarray:
    if isinstance(cells, pa.Array | pa.ChunkedArray):
        return arrow_rows(cells, width, role, refuse)
    if cells.dtype != object:
        if width != 1 and not np.isnan(cells).all():
            raise refuse(0, "is not a vector")
        return np.asarray(cells)[:, None]
    present = ~pd.isna(cells)
    return with_gaps(present, width, refuse, partial(_stacked, cells[present], width))


def _stacked(cells: np.ndarray, width: int | None, refuse: Refusal) -> np.ndarray:
    vectors = [unmasked(cell) for cell in cells]
    for row, vector in enumerate(vectors):
        if vector.ndim != 1 or vector.dtype.kind in "SUTcMm":
            raise refuse(row, "is not a vector of numbers")
    common_length(np.array([len(vector) for vector in vectors]), width, refuse)
    rows = np.array(vectors)
    return rows.astype(np.float64) if rows.dtype == object else rows  # None becomes NaN


class _ArrowFrame:
    """An Arrow table or record batch, or a Polars frame."""

    is_stored = False

    def __init__(self, frame: Any) -> None:
        self._is_polars = hasattr(frame, "to_arrow")
        if self._is_polars:
            import polars as pl

            wide = [name for name, kind in frame.schema.items() if str(kind).endswith("Int128")]
            frame = frame.cast(
                dict.fromkeys(wide, pl.Decimal(38, 0)), strict=False
            )  # Arrow has no such integer
        self._frame = frame
        self.columns = list(describe_schema((frame.head(0).to_arrow() if self._is_polars else frame).schema))

    def __str__(self) -> str:
        return "the data frame"

    def _cells(self, column: Column) -> pa.Array | pa.ChunkedArray:
        name = column.path[0]
        if self._is_polars:  # only the chosen columns are converted, and numbers without a copy
            return cells_at(pa.table({name: self._frame.get_column(name).to_arrow()}), column.path)
        if len(self._frame.schema.get_all_field_indices(name)) > 1:
            raise InputError(f"{self} has several columns called {name!r}")
        return cells_at(self._frame, column.path)

    def values(self, columns: Sequence[Column], role: str) -> FrameSource:
        return FrameSource(columns, [self._cells(column) for column in columns], role, str(self))

    def readers(self, columns: Sequence[Column]) -> list[ColumnReader]:
        cells = {column.name: self._cells(column) for column in columns}
        return [FrameColumns(cells, list(cells))]


class _PandasFrame:
    is_stored = False

    def __init__(self, frame: pd.DataFrame) -> None:
        levels = [
            (name, frame.index.get_level_values(at)) for at, name in enumerate(frame.index.names) if name
        ]
        self.columns: list[Column] = []
        self._content: dict[int, tuple[Hashable, pd.Series]] = {}  # by identity, since names may repeat
        for label, series in frame.items():
            self._add(label, series)
        for label, level in levels:
            self._add(label, pd.Series(level, copy=False), is_index=True)

    def _add(self, label: Hashable, series: pd.Series, is_index: bool = False) -> None:
        column = _describe_series(str(label), series)
        self.columns.append(replace(column, is_index=True) if is_index else column)
        self._content[id(self.columns[-1])] = label, series

    def __str__(self) -> str:
        return "the data frame"

    def values(self, columns: Sequence[Column], role: str) -> Values:
        chosen = [self._content[id(column)][1] for column in columns]
        if role == "ids" and columns[0].is_list:  # tuples, such as a MultiIndex gives
            chosen = [chosen[0].map(str)]
            columns = [_describe_series(columns[0].name, chosen[0])]
        source = FrameSource(columns, [_cells(series) for series in chosen], role, str(self))
        source.pandas_columns = chosen if role == "features" else ()
        is_boxed = any(each.dtype == object for each in chosen) and not any(each.is_list for each in columns)
        if is_boxed and role != "ids":
            source.dtype = np.dtype(np.float64)  # as checkpoints have it, whatever the objects' own types
        return source

    def readers(self, columns: Sequence[Column]) -> list[ColumnReader]:
        cells = {column.name: self._content[id(column)][1] for column in columns}
        return [FrameColumns(cells, list(cells))]


class _DaskFrame(_PandasFrame):
    """Described by its metadata, and by its first cells where only those show what a column holds."""

    def __init__(self, frame: dd.DataFrame, selection: Selection) -> None:
        from dask.dataframe.utils import make_meta

        self._frame, meta = frame, make_meta(frame)
        named = (
            *(selection.columns or map(str, meta.columns)),
            selection.weights,
            selection.ids,
            *selection.keep,
        )
        unclear = [label for label, series in meta.items() if str(label) in named and _needs_cells(series)]
        samples: dict[Hashable, pd.Series] = {}
        for number in range(frame.npartitions if unclear else 0):
            partition = frame[unclear].partitions[number].compute()
            samples |= {label: series for label, series in partition.items() if series.notna().any()}
            unclear = [label for label in unclear if label not in samples]
            has_vectors = any(_describe_series("", series).is_vector for series in samples.values())
            if not unclear or (has_vectors and selection.columns is None):
                break
        super().__init__(meta)
        for position, label in enumerate(meta.columns):
            if label in samples:
                self._add(label, samples[label])
                self.columns[position] = self.columns.pop()

    def __str__(self) -> str:
        return "the Dask frame"

    def _select(self, columns: Sequence[Column]) -> dd.DataFrame:
        frame = self._frame.reset_index() if any(column.is_index for column in columns) else self._frame
        return frame[[self._content[id(column)][0] for column in columns]]

    def _check_order(self, role: str) -> None:
        """Weights, ids and kept columns are computed apart from the features, and matched by position."""
        shuffles = _UNORDERED if role == "weights" else _UNORDERED + _ON_WORKERS
        if any(key_split(key).startswith(shuffles) for key in self._frame.optimize().__dask_graph__()):
            raise InputError(
                f"the Dask frame is shuffled, sorted or merged, so its {role} cannot be matched to its rows; "
                "persist() it first"
            )

    def values(self, columns: Sequence[Column], role: str) -> da.Array:
        text = [column.name for column in columns if column.dtype == object]
        if text and role == "features":
            raise InputError(
                f"column {text[0]!r} holds text, which cannot be features; choose others with 'columns', "
                "or turn off Dask's dataframe.convert-string if it held vectors or decimals"
            )
        if role != "features":
            self._check_order(role)
        # Any partition may have nulls, and pandas then hands over floats where integers were declared.
        found = [
            replace(_described(column, _cells(self._content[id(column)][1]), role, str(self)), has_nulls=None)
            for column in columns
        ]
        meta = np.empty((0, sum(column.width or 0 for column in found)), common_dtype(found, role))
        rows = self._select(columns).map_partitions(partial(_partition_rows, found, role, meta), meta=meta)
        return rows if role == "features" else rows[:, 0]

    def readers(self, columns: Sequence[Column]) -> list[ColumnReader]:
        self._check_order("kept columns")
        return [
            ArrayColumn(
                column.name,
                self._select([column]).map_partitions(_partition_objects, meta=np.empty(0, object)),
                kept_type(to_arrow(self._content[id(column)][1]).type),
            )
            for column in columns
        ]


def _partition_rows(
    columns: Sequence[Column], role: str, meta: np.ndarray, frame: pd.DataFrame
) -> np.ndarray:
    subject = "a partition of the Dask frame"
    wanted, found = [column.name for column in columns], list(map(str, frame.columns))
    if len(frame) and found != wanted:  # Dask does not hold a partition to its metadata
        check_known(wanted, found, "column", subject)
        frame = frame.iloc[:, list(map(found.index, wanted))]
    out = np.empty((len(frame), meta.shape[1]), meta.dtype)
    parts = (
        _rows(_cells(series), column.width, role, refusal(column, subject, 0))
        for column, (_, series) in zip(columns, frame.items(), strict=True)
    )
    if len(frame):  # an empty partition's types mean nothing
        fill_rows(out, columns, parts, subject)
    return out


def _partition_objects(frame: pd.DataFrame) -> np.ndarray:
    return frame.iloc[:, 0].astype(object).to_numpy()


def _needs_cells(series: pd.Series) -> bool:
    is_open = series.dtype == object or isinstance(series.dtype, pd.CategoricalDtype)
    return is_open or _describe_series("", series).width is None


def _holds_numbers(series: pd.Series) -> bool:
    dtype = (
        getattr(series.dtype, "subtype", None) if isinstance(series.dtype, pd.SparseDtype) else series.dtype
    )
    return isinstance(dtype, np.dtype) and is_numeric(dtype)


def _describe_series(name: str, series: pd.Series) -> Column:
    """By its type or its first cell, since most columns of a wide table are never read."""
    if _holds_numbers(series):
        dtype = getattr(series.dtype, "subtype", series.dtype)
        return Column((name,), dtype, row_dtype(dtype, name))
    if isinstance(series.dtype, np.dtype) and series.dtype.kind in "cfV":
        return Column((name,), series.dtype, None)
    if series.dtype != object:
        return describe_type((name,), to_arrow(series.iloc[:0]).type)
    first = first_cell(series.to_numpy())
    if holds_vectors(first):
        return Column((name,), series.dtype, np.dtype(np.float64), is_list=True, width=len(first[0]))
    column = describe_type((name,), to_arrow(first).type)
    return replace(column, type=series.dtype) if column.type == pa.string() else column


def _cells(series: pd.Series) -> Cells:
    if _holds_numbers(series):
        return series.array if isinstance(series.dtype, pd.SparseDtype) else series.to_numpy()
    if series.dtype == object and holds_vectors(series.to_numpy()):
        return series.to_numpy()
    return to_arrow(series)
