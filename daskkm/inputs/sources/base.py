"""The traits that every source declares, and a source over some of another's features."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence, Set
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from daskkm.files.digests import digest
from daskkm.files.shards import even_edges
from daskkm.protocols import Array

if TYPE_CHECKING:
    import pyarrow as pa

_SLICED_VALUES = 2**22  # of whole rows that are read at a time, to take some features from them

Values: TypeAlias = Any
"""A ``BaseSource``, or a Dask array: 2-D for features, and 1-D for weights or ids."""


class Absent(NamedTuple):
    """Chunks that were never written."""

    count: int = 0  # type: ignore[assignment]
    first_key: str | None = None


def total_absent(parts: Iterable[Absent]) -> Absent:
    found = [each for each in parts if each.count]
    return Absent(sum(each.count for each in found), found[0].first_key if found else None)


class BaseSource(ABC):
    """A ``protocols.Source`` with the defaults of dense rows in a local file."""

    shape: tuple[int, int]
    dtype: np.dtype
    in_memory = False
    on_device = False
    is_remote = False
    is_sparse = False
    absent = Absent()
    parts: Sequence[Any] = ()  # what it reads from, and closes with itself
    stored_dtypes: Set[np.dtype] = frozenset()  # of the parts, if the rows are joined from several

    def block_edges(self, target_rows: int) -> np.ndarray:
        return even_edges(self.shape[0], target_rows)

    @abstractmethod
    def read(self, start: int, stop: int, out: np.ndarray | None = None) -> Array: ...

    def read_overhead_bytes(self, rows: int) -> int:
        return 0

    @abstractmethod
    def fingerprint(self) -> str: ...

    def with_features(self, features: slice | np.ndarray) -> BaseSource:
        return SlicedSource(self, features)

    def locate(self, row: int) -> str | None:
        """Where a row lies, if its number alone does not say."""
        return None

    def close(self) -> None:
        """Give up open files and buffers. A later read opens them again."""
        for part in self.parts:
            part.close()


class ColumnReader(Protocol):
    """Picklable columns of any type, read by row range from several threads."""

    schema: pa.Schema
    row_bytes: int  # of a mean row where rows are longest; 0 if only reading them tells
    held_bytes: int  # what one read holds beside its rows

    def read_table(self, start: int, stop: int) -> pa.Table: ...

    def fingerprint(self) -> str: ...

    def close(self) -> None: ...


class SlicedSource(BaseSource):
    def __init__(self, whole: BaseSource, features: slice | np.ndarray) -> None:
        self._whole, self._features, self.parts = whole, features, (whole,)
        self._positions = np.arange(whole.shape[1])[features]
        self.shape = (whole.shape[0], len(self._positions))
        self.dtype, self.in_memory, self.is_remote = whole.dtype, whole.in_memory, whole.is_remote
        self._step = max(1, _SLICED_VALUES // whole.shape[1])

    def block_edges(self, target_rows: int) -> np.ndarray:
        return self._whole.block_edges(target_rows)

    def read(self, start: int, stop: int, out: np.ndarray | None = None) -> np.ndarray:
        if out is None:
            out = np.empty((stop - start, self.shape[1]), self.dtype)
        for low in range(start, stop, self._step):
            rows = self._whole.read(low, min(stop, low + self._step))
            out[low - start : low - start + len(rows)] = rows[:, self._features]
        return out

    def read_overhead_bytes(self, rows: int) -> int:
        rows = min(rows, self._step)
        return rows * self._whole.shape[1] * self.dtype.itemsize + self._whole.read_overhead_bytes(rows)

    def fingerprint(self) -> str:
        return digest(self._whole.fingerprint(), self._positions.tobytes())

    def locate(self, row: int) -> str | None:
        return self._whole.locate(row)
