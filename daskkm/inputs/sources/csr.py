"""The one source of sparse rows, wherever the three arrays of CSR lie."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import closing
from copy import copy
from itertools import pairwise
from typing import Any

import numpy as np

from daskkm.errors import InputError, StoreError
from daskkm.files.digests import digest
from daskkm.files.shards import even_edges
from daskkm.inputs.arrays import ArraySource
from daskkm.inputs.messages import check_rows_shape
from daskkm.inputs.sources.base import BaseSource, total_absent
from daskkm.inputs.values import row_dtype
from daskkm.protocols.sparse import RUN_ROWS, SparseRows, as_sparse_rows, csr_rows, planned_row_bytes

_MOST_LOADED_BYTES = 10**9  # of a stored matrix that is not CSR, and so cannot be read by rows
_OFFSETS_AT_ONCE = 4096 * RUN_ROWS


def sparse_dtype(stored: np.dtype, subject: str) -> np.dtype:
    """As ``row_dtype``, but SciPy has no float16."""
    dtype = row_dtype(stored, subject)
    return np.dtype(np.float32) if dtype == np.float16 else dtype


class SparseSource(BaseSource):
    """A ``Source`` over the values, column indices and row offsets of CSR, each a one-column ``Source``."""

    is_sparse = True

    def __init__(
        self, parts: Iterable[BaseSource], shape: Any, subject: str, are_flags: bool = False
    ) -> None:
        """Sources give booleans as 0 and 1, of which a repeated index would count twice."""
        (data, indices, indptr), self._are_flags = parts, are_flags
        check_rows_shape(shape, subject)
        self.parts, self._subject = (data, indices, indptr), subject
        self.shape, self._stored_width = shape, shape[1]
        self.dtype = sparse_dtype(data.dtype, subject)
        self.in_memory, self.is_remote = data.in_memory, data.is_remote
        # Offsets that are all 0 are never written, and lost ones do not fit the values.
        self.absent = total_absent([data.absent, indices.absent])
        self._features: np.ndarray | None = None
        with closing(self):
            self.row_bytes = planned_row_bytes(self._run_starts(), data.shape[0], shape[0], self.dtype)

    def _run_starts(self) -> np.ndarray:
        """Check all row offsets, a piece at a time, so that no later read asks for too much."""
        data, indices, indptr = self.parts
        sound = indptr.shape[0] == self.shape[0] + 1 and indices.shape == data.shape
        sound = sound and indices.dtype.kind in "iu" and indptr.dtype.kind in "iu"
        starts = []
        for start, stop in pairwise(even_edges(self.shape[0], _OFFSETS_AT_ONCE).tolist() if sound else ()):
            offsets = indptr.read(start, stop + 1)[:, 0].astype(np.int64)
            starts.append(offsets[:-1:RUN_ROWS].copy())
            sound = sound and bool((offsets[1:] >= offsets[:-1]).all())
        if not sound or starts[0][0] != 0 or offsets[-1] != data.shape[0]:
            raise StoreError(f"{self._subject} is damaged: its data, indices and indptr do not fit together")
        return np.concatenate(starts)

    def with_features(self, features: slice | np.ndarray) -> SparseSource:
        chosen, positions = copy(self), np.arange(self.shape[1])[features]
        chosen._features = positions if self._features is None else self._features[positions]
        chosen.shape = (self.shape[0], len(positions))
        return chosen

    def read(self, start: int, stop: int, out: np.ndarray | None = None) -> SparseRows:
        offsets = self.parts[2].read(start, stop + 1)[:, 0].astype(np.int64)
        first, last = int(offsets[0]), int(offsets[-1])
        data, indices = (
            part.read(first, last)[:, 0] if first < last else np.empty(0, part.dtype)
            for part in self.parts[:2]
        )
        data = data.astype(bool) if self._are_flags else data
        try:
            rows = csr_rows(data, indices, offsets - first, self._stored_width, self.dtype)
        except InputError as error:
            raise StoreError(f"rows {start} to {stop} of {self._subject} are damaged: {error}") from None
        return rows if self._features is None else as_sparse_rows(rows[:, self._features], self.dtype)

    def read_overhead_bytes(self, rows: int) -> int:
        data, indices, indptr = self.parts
        n_values = max(1, rows * self.row_bytes // (self.dtype.itemsize + 4))
        # The arrays as stored, and a copy that is sorted or has only some of the features.
        copies = n_values * (data.dtype.itemsize + indices.dtype.itemsize) + rows * self.row_bytes
        decoding = data.read_overhead_bytes(n_values) + indices.read_overhead_bytes(n_values)
        return copies + decoding + indptr.read_overhead_bytes(rows + 1) + 24 * rows

    def fingerprint(self) -> str:
        features = None if self._features is None else self._features.tobytes()
        return digest([part.fingerprint() for part in self.parts], self.shape, features)


def sparse_source(matrix: Any, subject: str = "the sparse matrix") -> SparseSource:
    """Sorted CSR is used where it lies. Anything else is converted once, and not in every pass."""
    check_rows_shape(matrix.shape, subject)
    rows = as_sparse_rows(matrix, sparse_dtype(matrix.dtype, subject))
    return SparseSource(map(ArraySource, (rows.data, rows.indices, rows.indptr)), matrix.shape, subject)


def check_loadable(n_bytes: int, subject: str, form: str, remedy: str) -> None:
    """Only CSR can be read by rows. Another format is loaded whole, up to a limit."""
    if n_bytes > _MOST_LOADED_BYTES:
        raise InputError(
            f"{subject} is in {form.upper()} format, which cannot be read by rows, and is over "
            f"{_MOST_LOADED_BYTES / 1e9:g} GB; store it as CSR: {remedy}"
        )
