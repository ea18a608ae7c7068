"""Inputs that are opened one by one and read as one, such as an HDF5 file for each slide."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from daskkm.errors import InputError
from daskkm.files.digests import digest
from daskkm.inputs.catalog import Catalog, Features, Field, PerRow, Use
from daskkm.inputs.choice import Choice
from daskkm.inputs.messages import check_known
from daskkm.inputs.sources.base import BaseSource, ColumnReader, total_absent
from daskkm.inputs.sources.shards import ShardSource
from daskkm.protocols import Array
from daskkm.protocols.rows import row_bytes_of, stack_rows

if TYPE_CHECKING:
    import pyarrow as pa

FILE = "file"
"""The column that holds each row's file, unless the files have one of that name."""


class StackedCatalog(Catalog):
    """The choice is made from the first part's fields, and every part must have those that are chosen."""

    def __init__(self, subject: str, parts: Sequence[Catalog]) -> None:
        first, self._parts = parts[0], parts
        fields = {**first.fields}
        fields.setdefault(FILE, Field(FILE, np.dtype(object), tuple, role="index"))
        super().__init__(subject, fields, first.kind, first.default, first.default_ids, first.pinned)
        self.locations = tuple(location for part in parts for location in part.locations)
        if first.tables:  # a part without them is then told what it lacks
            self.tables = (StackedCatalog(subject, [(*part.tables, part)[0] for part in parts]),)
            self.tables[0].fields = first.tables[0].fields
        self.other_names, self._lengths = first.other_names, list[int]()

    @property
    def n_rows(self) -> int:
        return sum(part.n_rows for part in self._parts)

    def _each(self, names: Sequence[str], open_part: Callable[[Catalog], Any]) -> list[Any]:
        opened = []
        for part in self._parts:
            check_known(names, part.fields, "field", part.subject)
            opened.append(open_part(part))
            part.close()  # there may be more files than a process may hold open
        return opened

    def _stack(self, sources: Sequence[BaseSource], exact: bool = False) -> StackedSource:
        self._lengths = [source.shape[0] for source in sources]
        return StackedSource([part.subject for part in self._parts], sources, exact)

    def open_features(self, choice: Choice) -> Features:
        first, *others = parts = self._each(choice.features, lambda part: part.open_features(choice))
        if first.keeps_shape and len(first.cube.dims) > 1:
            raise InputError(
                f"{self.subject} is several cubes; name one, or pass xarray.open_mfdataset of them"
            )
        for other in others:
            for what in ("names", "coordinates", "nodata"):
                if getattr(other, what) != getattr(first, what):
                    raise InputError(
                        f"{other.description} and {first.description} differ in their features' {what}"
                    )
        values, absent = (
            self._stack([part.values for part in parts]),
            total_absent(part.absent for part in parts),
        )
        return replace(
            first, values=values, description=self.subject, cube=None, keeps_shape=False, absent=absent
        )

    def open_per_row(self, name: str, use: Use, choice: Choice) -> PerRow:
        parts = self._each([name], lambda part: part.open_per_row(name, use, choice))
        return PerRow(self._stack([part.values for part in parts], use == "ids"), None, parts[0].arrow_type)

    def open_kept(self, names: Sequence[str], choice: Choice) -> list[ColumnReader]:
        readers: list[ColumnReader] = []
        for name in names:
            if name in self._parts[0].fields:
                parts = self._each([name], lambda part: part.open_kept([name], choice)[0])  # noqa: B023
            else:
                parts = [_Constant(name, part.subject) for part in self._parts]
            readers.append(StackedColumns(parts, self._lengths or [part.n_rows for part in self._parts]))
        return readers

    def close(self) -> None:
        for part in self._parts:
            part.close()


class _OpenParts:
    """Closes each part once no read needs it, except the latest, which the next block goes on with."""

    def __init__(self, parts: Sequence[Any]) -> None:
        self.parts = parts
        self._lock, self._reads = threading.Lock(), Counter[int]()

    def __reduce__(self) -> tuple[object, ...]:
        return _OpenParts, (self.parts,)

    def use(self, index: int, read: Callable[[Any], Any]) -> Any:
        with self._lock:
            self._reads[index] += 1
            self._close_idle()
        try:
            return read(self.parts[index])
        finally:
            with self._lock:
                self._reads[index] -= 1

    def _close_idle(self) -> None:
        for index in [index for index, count in self._reads.items() if not count]:
            del self._reads[index]
            self.parts[index].close()

    def close(self) -> None:
        with self._lock:
            self._close_idle()


class StackedSource(ShardSource):
    def __init__(self, names: Sequence[str], parts: Sequence[BaseSource], exact: bool) -> None:
        super().__init__(
            names, [part.shape for part in parts], [part.dtype for part in parts], parts[0].is_remote, exact
        )
        self._open, self.is_sparse, self.files_at_once = _OpenParts(parts), parts[0].is_sparse, 1
        if any(part.is_sparse != self.is_sparse for part in parts):
            raise InputError(f"of {names[0]} and the files after it, some are sparse and some dense")
        self._titles = names
        self.row_bytes = max(map(row_bytes_of, parts))

    def read(self, start: int, stop: int, out: np.ndarray | None = None) -> Array:
        if not self.is_sparse:
            return super().read(start, stop, out)
        pieces = [
            self._read_part(index, low - self._offsets[index], high - low)
            for index, low, high in self._spans(start, stop)
        ]
        return stack_rows(pieces).astype(self.dtype, copy=False)

    def _read_part(self, index: int, start: int, count: int) -> Array:
        return self._open.use(index, lambda part: part.read(int(start), int(start + count)))

    def _read_shard(self, index: int, start: int, out: np.ndarray) -> None:
        out[...] = self._read_part(index, start, len(out))

    def with_features(self, features: slice | np.ndarray) -> BaseSource:
        return StackedSource(self._titles, [part.with_features(features) for part in self._open.parts], False)

    def read_overhead_bytes(self, rows: int) -> int:
        return rows * self.row_bytes + max(
            part.read_overhead_bytes(min(rows, part.shape[0])) for part in self._open.parts
        )

    def fingerprint(self) -> str:
        return digest([part.fingerprint() for part in self._open.parts])

    def close(self) -> None:
        self._open.close()


class StackedColumns:
    """A ``ColumnReader`` over those of the parts."""

    def __init__(self, parts: Sequence[ColumnReader], lengths: Sequence[int]) -> None:
        import pyarrow as pa

        self._open, self._offsets = _OpenParts(parts), np.cumsum([0, *lengths]).tolist()
        self.row_bytes, self.held_bytes = (
            max(part.row_bytes for part in parts),
            max(part.held_bytes for part in parts),
        )
        try:
            self.schema = pa.unify_schemas([part.schema for part in parts], promote_options="permissive")
        except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
            raise InputError(f"the files differ in a kept column: {error}") from None

    def _pieces(self, start: int, stop: int) -> Iterator[pa.Table]:
        for index, (first, end) in enumerate(zip(self._offsets, self._offsets[1:], strict=False)):
            low, high = max(start, first) - first, min(stop, end) - first
            if low < high:
                yield self._open.use(index, lambda part: part.read_table(low, high)).cast(self.schema)  # noqa: B023

    def read_table(self, start: int, stop: int) -> pa.Table:
        import pyarrow as pa

        return pa.concat_tables(self._pieces(start, stop))

    def fingerprint(self) -> str:
        return digest([part.fingerprint() for part in self._open.parts])

    def close(self) -> None:
        self._open.close()


class _Constant:
    def __init__(self, name: str, value: str) -> None:
        import pyarrow as pa

        self.schema, self._value = pa.schema([(name, pa.string())]), value
        self.row_bytes, self.held_bytes = len(value), 0

    def read_table(self, start: int, stop: int) -> pa.Table:
        import pyarrow as pa

        return pa.table([pa.repeat(self._value, stop - start)], schema=self.schema)

    def fingerprint(self) -> str:
        return self._value

    def close(self) -> None:
        """It holds nothing open."""
