"""The rows that earlier results retain, and an input without the others."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from daskkm.errors import InputError
from daskkm.files.digests import digest
from daskkm.inputs.opened import Dataset
from daskkm.inputs.row_columns import RowColumns
from daskkm.inputs.sources.base import BaseSource
from daskkm.passes.checks import BadRowError
from daskkm.protocols import Array, Source, center_dtype
from daskkm.protocols.rows import dense_rows, is_sparse, row_bytes_of


@dataclass(frozen=True, eq=False)
class RowResult:
    """An earlier result with an entry for each row of the input."""

    name: str
    values: Source
    ids: RowColumns | None = None  # in the last column, unless the rows are known to be the input's
    input_ids: RowColumns | None = None

    def read(self, start: int, stop: int, check: bool = True) -> np.ndarray:
        if check and self.ids and self.input_ids:
            self._compare(start, *(each.read(start, stop).columns[-1] for each in (self.input_ids, self.ids)))
        return self.values.read(start, stop)

    def _compare(self, start: int, own: pa.ChunkedArray, found: pa.ChunkedArray) -> None:
        """A sample has no ids for the rows that it left out."""
        if own.type == found.type and pc.all(pc.equal(*map(_storage, (own, found))), min_count=0).as_py():
            return
        for row, (wanted, other) in enumerate(zip(own.to_pylist(), found.to_pylist(), strict=True), start):
            if other is not None and other != wanted:
                raise InputError(
                    f"row {row} has the id {wanted!r}, but {other!r} in {self.name}; "
                    "both must come from the same input and ids"
                )


def _storage(ids: pa.ChunkedArray) -> pa.ChunkedArray:
    return ids.cast(ids.type.storage_type) if isinstance(ids.type, pa.BaseExtensionType) else ids


@dataclass(frozen=True, eq=False)
class Selection:
    """The rows that all of some results retain. Each has one column, which is true for those."""

    results: tuple[RowResult, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.results)

    def read(self, start: int, stop: int, check: bool = True) -> np.ndarray:
        retained = np.ones(stop - start, bool)
        for result in self.results:
            retained &= result.read(start, stop, check)[:, 0] != 0
        return retained

    def fingerprint(self) -> str:
        return digest([result.values.fingerprint() for result in self.results])

    def close(self) -> None:
        for result in self.results:
            result.values.close()
            for ids in filter(None, (result.ids, result.input_ids)):
                ids.close()


def refuse_bad(start: int, rows: Array, retained: np.ndarray, nodata: float | None) -> None:
    """The first retained row that is not finite."""
    values = rows.data if is_sparse(rows) else rows
    is_bad = ~np.isfinite(values)
    if nodata is not None:
        is_bad |= values == np.float64(nodata)
    if is_sparse(rows):
        offsets = np.searchsorted(rows.indptr, np.flatnonzero(is_bad), side="right") - 1
    else:
        offsets = np.flatnonzero(is_bad.any(axis=1))
    for offset in offsets[retained[offsets]][:1].tolist():
        raise BadRowError.of(start + offset, dense_rows(rows[offset : offset + 1]), nodata)


class _Masked(BaseSource):
    """Rows that are not selected read as NaN, which every pass omits.

    Passes then cannot tell them from bad rows, so it is this source that refuses those.
    """

    def __init__(self, dataset: Dataset, selection: Selection, omit: bool) -> None:
        self.whole, self._nodata, self._selection, self._omit = (
            dataset.values,
            dataset.nodata,
            selection,
            omit,
        )
        whole = self.whole
        self.shape, self.in_memory, self.is_sparse = whole.shape, whole.in_memory, whole.is_sparse
        self.dtype = whole.dtype if whole.dtype.kind == "f" else center_dtype(whole.dtype)
        self.row_bytes = row_bytes_of(whole) * self.dtype.itemsize // whole.dtype.itemsize + 12
        self._checked: set[tuple[int, int]] = set()

    def block_edges(self, target_rows: int) -> np.ndarray:
        return self.whole.block_edges(target_rows)

    def read(self, start: int, stop: int, out: np.ndarray | None = None) -> Array:
        is_new = (start, stop) not in self._checked
        retained = self._selection.read(start, stop, check=is_new)
        stored = self.whole.read(start, stop, out if self.dtype == self.whole.dtype else None)
        if is_new and not self._omit:
            refuse_bad(start, stored, retained, self._nodata)
        self._checked.add((start, stop))
        if self.is_sparse:
            return self._masked_sparse(stored, retained)
        out = np.empty(stored.shape, self.dtype) if out is None else out
        if stored is not out:
            out[:] = stored
        out[~retained] = np.nan
        return out

    def _masked_sparse(self, rows: Array, retained: np.ndarray) -> Array:
        from daskkm.protocols.sparse import csr_rows

        lengths = np.diff(rows.indptr)
        counts, taken = np.where(retained, lengths, 1), np.repeat(retained, lengths)
        places = np.repeat(retained, counts)
        data, indices = np.full(len(places), np.nan, self.dtype), np.zeros(len(places), np.int32)
        data[places], indices[places] = rows.data[taken], rows.indices[taken]
        return csr_rows(data, indices, np.append(0, counts.cumsum()), self.shape[1], self.dtype)

    def read_overhead_bytes(self, rows: int) -> int:
        return self.whole.read_overhead_bytes(rows) + rows * (row_bytes_of(self.whole) + 64)

    def fingerprint(self) -> str:
        return digest(self.whole.fingerprint(), self._selection.fingerprint(), self._omit)

    def locate(self, row: int) -> str | None:
        return self.whole.locate(row)

    def close(self) -> None:
        self.whole.close()
        self._selection.close()


class _MaskedDataset(Dataset):
    def missing_in(self, row: int) -> str | None:
        return Dataset.missing_in(replace(self, values=self.values.whole), row)


def masked(dataset: Dataset, selection: Selection, nan_policy: str) -> Dataset:
    """For a fit that omits rows with NaN. ``nan_policy`` says what becomes of the selected ones."""
    copy = _MaskedDataset(**{each.name: getattr(dataset, each.name) for each in fields(dataset)})
    return replace(copy, values=_Masked(dataset, selection, nan_policy == "omit"))
