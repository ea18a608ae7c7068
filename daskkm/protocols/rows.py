"""Rows as they are stored, and as they are clustered."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

Array: TypeAlias = Any
"""An array where the back end computes: NumPy or ``SparseRows`` on the CPU, a device array on a GPU."""

OMITTED = -1
"""The label of a row that belongs to no cluster."""


def center_dtype(dtype: DTypeLike) -> np.dtype:
    """float32 where it holds every stored value exactly, otherwise float64."""
    dtype = np.dtype(dtype)
    narrow = dtype.itemsize <= (4 if dtype.kind == "f" else 2)
    return np.dtype(np.float32 if narrow else np.float64)


def is_sparse(values: object) -> bool:
    """Whether this is a SciPy sparse matrix, or a source of sparse rows."""
    scipy_sparse = sys.modules.get("scipy.sparse")  # nobody holds a matrix unless it is loaded
    return getattr(values, "is_sparse", None) is True or bool(scipy_sparse and scipy_sparse.issparse(values))


def row_bytes_of(values: Array) -> int:
    """The memory to plan for one row of an array or a source."""
    return values.row_bytes if is_sparse(values) else values.shape[1] * values.dtype.itemsize


def dense_rows(rows: Array) -> np.ndarray:
    """A few picked rows, dense or sparse, as a NumPy array."""
    return rows.toarray() if is_sparse(rows) else rows


def stack_rows(pieces: Sequence[Array]) -> Array:
    """Picked rows, one piece below the other. The result is sparse if any piece is."""
    if not any(map(is_sparse, pieces)):
        return np.concatenate(pieces)
    from scipy.sparse import csr_array, vstack

    from daskkm.protocols.sparse import as_sparse_rows

    stacked = vstack([csr_array(piece) for piece in pieces], format="csr")
    return as_sparse_rows(stacked, stacked.dtype)


def arrays_of_rows(name: str, rows: Array) -> dict[str, np.ndarray]:
    """Picked rows, dense or sparse, as plain arrays for an .npz file."""
    if not is_sparse(rows):
        return {name: rows}
    return {
        f"{name}_{part}": np.asarray(getattr(rows, part)) for part in ("data", "indices", "indptr", "shape")
    }


def rows_from_arrays(name: str, arrays: Mapping[str, np.ndarray]) -> Array:
    if name in arrays:
        return arrays[name]
    from daskkm.protocols.sparse import csr_rows

    data, indices, indptr, shape = (
        arrays[f"{name}_{part}"] for part in ("data", "indices", "indptr", "shape")
    )
    return csr_rows(data, indices, indptr, int(shape[1]), data.dtype)


class Source(Protocol):
    """A picklable description of a table of rows, which each worker opens for itself.

    A source of sparse rows also has ``is_sparse = True`` and ``row_bytes``. Its ``read`` ignores ``out``
    and returns ``SparseRows``.
    """

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def dtype(self) -> np.dtype:
        """Native byte order: an integer type, float16, float32 or float64."""

    @property
    def in_memory(self) -> bool:
        """Whether the rows already lie in this process, so that caching them would only copy them."""

    def block_edges(self, target_rows: int) -> np.ndarray:
        """Increasing int64 row offsets, from 0 to the row count, about ``target_rows`` apart."""

    def read(self, start: int, stop: int, out: np.ndarray | None = None) -> Array:
        """The rows as a C-contiguous array. Safe to call from several threads.

        A stored source fills and returns ``out`` if given. An in-memory one may return a view instead.
        Damage raises ``StoreError``; any other ``OSError`` may be retried.
        """

    def read_overhead_bytes(self, rows: int) -> int:
        """The most memory that one ``read`` of so many rows takes beside its result."""

    def fingerprint(self) -> str:
        """A digest that changes when the data does. Raises ``StoreError`` if the data is gone."""

    def close(self) -> None:
        """Give up open files and buffers. A later ``read`` opens them again."""


@dataclass(frozen=True, eq=False)
class Preparation:
    """How stored rows become the rows that are clustered. Back ends apply it on the fly.

    In float64 and in this order: a row that holds ``nodata`` becomes NaN; ``(x - offset) / scale``;
    division by the row's norm (the square root of its squares summed in feature order), which makes a
    zero row NaN. The result is then rounded to ``center_dtype`` of the stored type.
    """

    nodata: float | None = None
    offset: np.ndarray | None = None  # (n_features,) float64, given together with scale
    scale: np.ndarray | None = None
    unit_norm: bool = False

    @property
    def is_identity(self) -> bool:
        return self.nodata is None and self.offset is None and not self.unit_norm


@dataclass(frozen=True, eq=False)
class Rows:
    """One block as a back end sees it. A row that is not finite once prepared is omitted from everything."""

    values: Array  # (n_rows, n_features), C-contiguous, stored type, at least one row, never written to
    weights: Array | None = None  # (n_rows,) float64, finite and not negative
    preparation: Preparation = Preparation()
