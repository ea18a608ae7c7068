"""The ids and kept columns that go beside the labels, as Arrow tables."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import numpy as np
import pyarrow as pa

from daskkm.errors import InputError
from daskkm.files.digests import digest
from daskkm.inputs.columns import to_arrow
from daskkm.inputs.sources.base import ColumnReader, Values
from daskkm.inputs.values import cast_exactly, counted, is_dask, is_on_device, row_dtype
from daskkm.protocols.rows import is_sparse

_MEASURED_ROWS = 64
_OUR_NAMES = ("id", "label", "distance")


class RowColumns:
    """``id``, which is the row number if there are no ids, and then the kept columns.

    It pickles, and any thread of any worker may read it.
    """

    def __init__(
        self, ids: ColumnReader | None, kept: Sequence[ColumnReader], ours: Sequence[str] = _OUR_NAMES
    ) -> None:
        self._ids, self._kept, self._ours = ids, tuple(kept), tuple(ours)
        self.has_ids = ids is not None
        fields = [field for reader in kept for field in reader.schema]
        names = [field.name for field in fields]
        for position, name in enumerate(names):
            if name in ours:
                while name in (*ours, *names):
                    name += "_input"
                names[position] = name
        types = [pa.int64() if ids is None else ids.schema.types[0], *(field.type for field in fields)]
        self.schema = pa.schema(zip(["id", *names], types, strict=True))

    def avoiding(self, *names: str) -> RowColumns:
        """The same columns, for an output that has these names of its own too."""
        return RowColumns(self._ids, self._kept, (*self._ours, *names))

    def without_kept(self) -> RowColumns:
        return RowColumns(self._ids, ())

    def read(self, start: int, stop: int) -> pa.Table:
        if start == stop:
            return self.schema.empty_table()
        columns = [column for reader in self._readers() for column in reader.read_table(start, stop).columns]
        numbers = [] if self.has_ids else [pa.array(np.arange(start, stop, dtype=np.int64))]
        return pa.Table.from_arrays(numbers + columns, schema=self.schema)

    def memory(self, n_rows: int) -> tuple[int, int]:
        """The bytes of a row's kept columns, and what a read holds beside them.

        Where the format does not say how long its text is, the first rows stand for all.
        """
        declared, measured = sum(reader.row_bytes for reader in self._kept), 0
        if not all(reader.row_bytes for reader in self._kept) and (count := min(_MEASURED_ROWS, n_rows)):
            with closing(self):
                measured = self.read(0, count).nbytes // count
        return max(declared, measured), sum(reader.held_bytes for reader in self._kept)

    def fingerprint(self) -> str:
        """Raises ``StoreError`` if a stored column has changed since it was opened."""
        return digest([reader.fingerprint() for reader in self._readers()], self.schema.names)

    def close(self) -> None:
        for reader in self._readers():
            reader.close()

    def _readers(self) -> tuple[ColumnReader, ...]:
        return self._kept if self._ids is None else (self._ids, *self._kept)


class ArrayColumn:
    """A ``ColumnReader`` over a source or a Dask array. Several values for each row become a list."""

    row_bytes = held_bytes = 0

    def __init__(self, name: str, column: Values, kind: pa.DataType | np.dtype | None = None) -> None:
        if is_sparse(column):
            raise InputError(f"{name!r} is sparse, so it cannot be kept as a column")
        self._column = counted(column)
        self.n_rows = self._column.shape[0]
        if kind is None and column.dtype.kind in "OSTU":  # only the values tell text from bytes or numbers
            with closing(self):
                count = self.n_rows if not is_dask(column) and column.in_memory else 1
                kind = to_arrow(self._values(0, count).ravel()).type
        kind = row_dtype(column.dtype, name, text=True) if kind is None else kind
        kind = pa.from_numpy_dtype(kind) if isinstance(kind, np.dtype) else kind
        self._kind = pa.string() if pa.types.is_null(kind) else kind
        self._width = column.shape[1] if column.shape[1:] not in ((), (1,)) else None
        self.schema = pa.schema([(name, pa.list_(self._kind, self._width) if self._width else self._kind)])

    def _values(self, start: int, stop: int) -> np.ndarray:
        if is_dask(self._column):
            values = _compute_here(self._column[start:stop])
            values = cast_exactly(values, row_dtype(self._column.dtype, "", text=True), "a Dask chunk")
        else:
            values = self._column.read(start, stop)
        return values.get() if is_on_device(values) else values

    def read_table(self, start: int, stop: int) -> pa.Table:
        values, kind = self._values(start, stop).ravel(), self._kind
        values = cast_exactly(values, np.dtype(bool), "a column") if kind == pa.bool_() else values
        cells = to_arrow(values, kind)
        cells = pa.FixedSizeListArray.from_arrays(cells, self._width) if self._width else cells
        return pa.table([cells], schema=self.schema)

    def fingerprint(self) -> str:
        return self._column.name if is_dask(self._column) else self._column.fingerprint()

    def close(self) -> None:
        if not is_dask(self._column):
            self._column.close()


def _compute_here(array: Values) -> Any:
    """Compute a few chunks in this thread, unless they are made from data that lies on the cluster."""
    import dask.array as da
    from dask.core import flatten

    distributed, scheduler = sys.modules.get("distributed"), "synchronous"
    if distributed and distributed.futures_of(array):
        # Unlike gather, get gives up its task's thread while it waits, so a worker of one thread goes on.
        scheduler = distributed.get_client().get
    # Only culled: Dask's fusion fails on one chunk of a frame that isin() has filtered.
    graph = array.dask.cull(set(flatten(array.__dask_keys__())))
    culled = da.Array(graph, array.name, array.chunks, meta=array)
    return culled.compute(scheduler=scheduler, optimize_graph=False)
