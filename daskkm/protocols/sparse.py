"""Sparse rows in the one form that sources hand out and the sparse back end takes."""

from __future__ import annotations

import numpy as np
from numpy.typing import DTypeLike
from scipy.sparse import csr_array, sparray, spmatrix

from daskkm.errors import InputError

RUN_ROWS = 256
"""Memory is planned from the fullest run of so many rows: one long row then does not shrink every block."""


class SparseRows(csr_array):
    """A CSR array with the ``len`` and ``nbytes`` of a NumPy array, so that the engine treats both alike."""

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + self.indices.nbytes + self.indptr.nbytes

    @property
    def row_bytes(self) -> int:
        return planned_row_bytes(self.indptr[::RUN_ROWS], self.nnz, len(self), self.dtype)

    def __array__(self, *args: object, **kwargs: object) -> np.ndarray:
        raise TypeError("sparse rows become dense only through dense_rows")


def planned_row_bytes(run_starts: np.ndarray, n_values: int, n_rows: int, dtype: np.dtype) -> int:
    """The mean size of a row in the fullest run. ``run_starts`` is ``indptr[::RUN_ROWS]``."""
    fullest = int(np.diff(run_starts, append=n_values).max(initial=0))
    return 4 + -(-fullest * (dtype.itemsize + 4) // max(1, min(RUN_ROWS, n_rows)))


def csr_rows(
    data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, n_features: int, dtype: DTypeLike
) -> SparseRows:
    """Checked rows with sorted, distinct, 32-bit indices. The arguments are shared, but never changed.

    Repeated indices are summed in the type of ``data``, as in ``toarray``. Kernels trust the result.
    """
    if indptr[0] != 0 or not indptr[-1] == len(indices) == len(data) or (indptr[1:] < indptr[:-1]).any():
        raise InputError("the row offsets (indptr) of the sparse matrix do not match its values")
    if len(indices) and not 0 <= indices.min() <= indices.max() < n_features:
        raise InputError(f"the sparse matrix has a column index outside its {n_features} columns")
    rows = SparseRows((len(indptr) - 1, n_features))
    # The constructor would copy a slice of a large matrix.
    index_dtype = np.int32 if len(indices) < 2**31 else np.int64
    rows.indices, rows.indptr = (np.require(each, index_dtype, ["C", "A"]) for each in (indices, indptr))
    rows.data = np.require(data, bool if data.dtype == bool else dtype, ["C", "A"])
    if not rows.has_canonical_format:
        rows = rows.copy()
        rows.sum_duplicates()
    rows.data = rows.data.astype(dtype, copy=False)
    return rows


def as_sparse_rows(matrix: sparray | spmatrix, dtype: DTypeLike) -> SparseRows:
    """A SciPy matrix or array of any format, as ``csr_rows`` gives it."""
    if matrix.format in ("csc", "bsr"):
        try:  # SciPy's conversion trusts the indices
            type(matrix)(matrix).check_format()
        except ValueError as error:
            raise InputError(f"the sparse matrix is inconsistent: {error}") from None
    csr = matrix.tocsr()
    return csr_rows(csr.data[: csr.nnz], csr.indices[: csr.nnz], csr.indptr, csr.shape[1], dtype)
