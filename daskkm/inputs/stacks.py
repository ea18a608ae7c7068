"""Inputs that are opened one by one and read as one, such as an HDF5 file for each slide."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from daskkm.errors import InputError
from daskkm.files.digests import digest
from daskkm.inputs.catalog import Catalog, Rows, Use
from daskkm.inputs.choice import Choice
from daskkm.inputs.messages import check_known
from daskkm.inputs.sources.base import BaseSource, ColumnReader, total_absent
from daskkm.inputs.sources.shards import ShardSource, spans
from daskkm.inputs.values import is_dask
from daskkm.protocols import Array
from daskkm.protocols.rows import row_bytes_of, stack_rows


class StackedCatalog(Catalog):
    """The choice is made from the first part's fields, and every part must have those that are chosen."""

    def __init__(self, subject: str, parts: Sequence[Catalog]) -> None:
        first, self._parts = parts[0], parts
        fields = {name: each for own in (*first.tables, first) for name, each in own.fields.items()}
        super().__init__(subject, fields, first.kind, first.default, first.default_ids, first.pinned)
        self.locations = tuple(location for part in parts for location in part.locations)

    def _owners(self, *names: str) -> Iterator[Catalog]:
        for part in self._parts:
            check_known(names, (*part.fields, *part.names), "field", part.subject)
            yield part.owner(names[0])

    def _stack(self, parts: Sequence[Rows], exact: bool = False) -> Rows:
        values = StackedSource([part.subject for part in self._parts], [part.values for part in parts], exact)
        absent = total_absent(part.absent for part in parts)
        whole = replace(parts[0], values=values, description=self.subject, absent=absent)
        return replace(whole, place=None, keeps_shape=False)

    def open_features(self, choice: Choice) -> Rows:
        first, *others = parts = [part.open_features(choice) for part in self._owners(*choice.features)]
        if first.place is not None and len(first.place.dims) > 1:
            raise InputError(
                f"{self.subject} is several cubes; name one, or pass xarray.open_mfdataset of them"
            )
        for other in others:
            for what in ("feature_names", "feature_coords", "nodata"):
                if getattr(other, what) != getattr(first, what):
                    raise InputError(f"{other.description} and {first.description} differ in their {what}")
        self._offsets = np.cumsum([0, *(part.values.shape[0] for part in parts)])
        return self._stack(parts)

    def open_per_row(self, name: str, use: Use, choice: Choice) -> Rows:
        return self._stack(
            [part.open_per_row(name, use, choice) for part in self._owners(name)], use == "ids"
        )

    def open_kept(self, names: Sequence[str], choice: Choice) -> list[ColumnReader]:
        readers = ([part.open_kept([name], choice)[0] for part in self._owners(name)] for name in names)
        return [StackedColumns(parts, self._offsets) for parts in readers]


class _OpenParts:
    """Closes each part once no read needs it, except the latest, which the next block goes on with."""

    def __init__(self, parts: Sequence[Any]) -> None:
        self.parts, self._lock, self._reads = parts, threading.Lock(), Counter[int]()

    def __reduce__(self) -> tuple[object, ...]:
        return _OpenParts, (self.parts,)

    def read(self, method: str, index: int, start: int, stop: int) -> Any:
        with self._lock:
            self._reads[index] += 1
        self.close()
        try:
            return getattr(self.parts[index], method)(start, stop)
        finally:
            with self._lock:
                self._reads[index] -= 1

    def fingerprint(self) -> str:
        return digest([part.fingerprint() for part in self.parts])

    def close(self) -> None:
        with self._lock:
            for index in [index for index, count in self._reads.items() if not count]:
                del self._reads[index]
                self.parts[index].close()


class StackedSource(ShardSource):
    def __init__(self, names: Sequence[str], parts: Sequence[BaseSource], exact: bool = False) -> None:
        if any(map(is_dask, parts)):  # see decoded_field
            raise InputError(f"{names[0]} has too many times or characters to decode as ids; keep them")
        shapes, dtypes = [part.shape for part in parts], [part.dtype for part in parts]
        super().__init__(names, shapes, dtypes, parts[0].is_remote, exact)
        if len({part.is_sparse for part in parts}) > 1:
            raise InputError(f"of {names[0]} and the files after it, some are sparse and some dense")
        self._titles, self._open, self.is_sparse = names, _OpenParts(parts), parts[0].is_sparse
        self.row_bytes, self.files_at_once = max(map(row_bytes_of, parts)), 1

    def read(self, start: int, stop: int, out: np.ndarray | None = None) -> Array:
        if not self.is_sparse:
            return super().read(start, stop, out)
        pieces = [self._open.read("read", *span) for span in spans(self._offsets, start, stop)]
        return stack_rows(pieces).astype(self.dtype, copy=False)

    def _read_shard(self, index: int, start: int, out: np.ndarray) -> None:
        out[...] = self._open.read("read", index, start, start + len(out))

    def with_features(self, features: slice | np.ndarray) -> BaseSource:
        return StackedSource(self._titles, [part.with_features(features) for part in self._open.parts])

    def read_overhead_bytes(self, rows: int) -> int:
        most = max(part.read_overhead_bytes(min(rows, part.shape[0])) for part in self._open.parts)
        return rows * self.row_bytes + most

    def fingerprint(self) -> str:
        return self._open.fingerprint()

    def close(self) -> None:
        self._open.close()


class StackedColumns(_OpenParts):
    """A ``ColumnReader`` over those of the parts."""

    def __init__(self, parts: Sequence[ColumnReader], offsets: np.ndarray) -> None:
        from daskkm.inputs.columns import common_schema  # Arrow is slow to load

        super().__init__(parts)
        self._offsets, self.schema = offsets, common_schema(part.schema for part in parts)
        self.row_bytes = max(part.row_bytes for part in parts)
        self.held_bytes = max(part.held_bytes for part in parts)

    def __reduce__(self) -> tuple[object, ...]:
        return StackedColumns, (self.parts, self._offsets)

    def read_table(self, start: int, stop: int) -> Any:
        import pyarrow as pa

        tables = (self.read("read_table", *span) for span in spans(self._offsets, start, stop))
        return pa.concat_tables(table.cast(self.schema) for table in tables)
