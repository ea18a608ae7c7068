"""Columns in memory as rows, whichever library holds them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from daskkm.errors import InputError
from daskkm.files.digests import digest
from daskkm.files.shards import even_edges
from daskkm.inputs.arrays import SAMPLED_VALUES, digest_sample, sample_slices, unmasked
from daskkm.inputs.columns import (
    Column,
    Refusal,
    arrow_rows,
    common_dtype,
    common_length,
    describe_type,
    fill_rows,
    refusal,
    with_gaps,
)
from daskkm.inputs.opened import row_dtype

Cells: TypeAlias = "np.ndarray | pd.arrays.SparseArray | pa.Array | pa.ChunkedArray"
"""One column's content. NumPy numbers and vectors stay where they are, and all else is Arrow's."""


class FrameSource:
    """A ``Source`` over columns in memory, which are converted a block at a time."""

    in_memory = True
    pandas_columns: Sequence[pd.Series] = ()

    def __init__(self, columns: Sequence[Column], cells: Sequence[Cells], role: str, subject: str) -> None:
        self._cells, self._role, self._subject = cells, role, subject
        self._columns = [described(*pair, role, subject) for pair in zip(columns, cells, strict=True)]
        self.shape = (len(cells[0]), sum(column.width or 0 for column in self._columns))
        self.dtype = common_dtype(self._columns, role)
        self.stored_dtypes = {
            each.dtype for each in self._columns if each.dtype is not None and not each.is_blank
        }

    def block_edges(self, target_rows: int) -> np.ndarray:
        return even_edges(self.shape[0], target_rows)

    def read(self, start: int, stop: int, out: np.ndarray | None = None) -> np.ndarray:
        return self._read(slice(start, stop), out)

    def _read(self, rows: slice, out: np.ndarray | None = None) -> np.ndarray:
        if out is None:
            out = np.empty((len(range(self.shape[0])[rows]), self.shape[1]), self.dtype)
        parts = (
            cell_rows(cells[rows], column.width, self._role, refusal(column, self._subject, rows.start or 0))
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


def described(column: Column, cells: Cells, role: str, subject: str) -> Column:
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


def cell_rows(cells: Cells, width: int | None, role: str, refuse: Refusal) -> np.ndarray:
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
