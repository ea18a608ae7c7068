"""Arrow tables and Polars frames."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from daskkm.errors import InputError
from daskkm.inputs.columns import Column, cells_at, describe_schema
from daskkm.inputs.frames.source import FrameSource
from daskkm.inputs.opened import ColumnReader
from daskkm.inputs.row_columns import FrameColumns, to_arrow


class ArrowFrame:
    """An Arrow table or record batch, or a Polars frame."""

    is_stored = False

    def __init__(self, frame: Any) -> None:
        self._is_polars = hasattr(frame, "to_arrow")
        if self._is_polars:
            import polars as pl

            # Arrow has no such integer, and its decimals end at 38 digits.
            for name in [name for name, kind in frame.schema.items() if str(kind).endswith("Int128")]:
                cells = frame[name].cast(pl.Decimal(38, 0), strict=False)
                is_whole = cells.null_count() == frame[name].null_count()
                frame = frame.with_columns(cells if is_whole else frame[name].cast(pl.String))
        self._frame = frame
        if self._is_polars:
            frame = pa.table({cells.name: _from_polars(_sample(cells))[:0] for cells in frame})
        self.columns = list(describe_schema(frame.schema))

    def __str__(self) -> str:
        return "the data frame"

    def _cells(self, column: Column) -> pa.Array | pa.ChunkedArray:
        name = column.path[0]
        if self._is_polars:  # only the chosen columns are converted, and numbers without a copy
            return cells_at(pa.table({name: _from_polars(self._frame.get_column(name))}), column.path)
        if len(self._frame.schema.get_all_field_indices(name)) > 1:
            raise InputError(f"{self} has several columns called {name!r}")
        return cells_at(self._frame, column.path)

    def values(self, columns: Sequence[Column], role: str) -> FrameSource:
        return FrameSource(columns, [self._cells(column) for column in columns], role, str(self))

    def readers(self, columns: Sequence[Column]) -> list[ColumnReader]:
        cells = {column.name: self._cells(column) for column in columns}
        return [FrameColumns(cells, list(cells))]


def _sample(cells: Any) -> Any:
    return cells.drop_nulls().head(1) if cells.dtype.is_object() else cells.head(0)


def _from_polars(cells: Any) -> pa.Array:
    """Polars would hand over the addresses of its objects, such as UUIDs."""
    return to_arrow(cells.to_list()) if cells.dtype.is_object() else cells.to_arrow()
