"""Dask arrays whose chunks are SciPy matrices."""

from __future__ import annotations

from functools import cached_property, partial

import dask.array as da
import numpy as np
from scipy.sparse import csr_array, hstack, sparray, spmatrix

from daskkm.inputs.sources.csr import sparse_dtype
from daskkm.inputs.values import cast_exactly
from daskkm.protocols.sparse import SparseRows, as_sparse_rows


class SparseDaskArray(da.Array):
    """A Dask array of ``SparseRows``, with what the engine asks of a sparse source."""

    is_sparse = True

    @cached_property
    def row_bytes(self) -> int:
        """Dask does not know how full chunks are, so the first, a middle one and the last stand for all."""
        filled = np.flatnonzero(np.array(self.chunks[0]) != 0)
        numbers = np.unique(filled[[0, len(filled) // 2, -1]]).tolist()
        chunks = self.to_delayed(optimize_graph=False)[numbers, 0]
        return max(da.compute(*(chunk.row_bytes for chunk in chunks)))

    def with_features(self, features: slice | np.ndarray) -> SparseDaskArray:
        return sparse_chunks(self, np.arange(self.shape[1])[features])


def sparse_chunks(data: da.Array, features: np.ndarray | None = None) -> SparseDaskArray:
    dtype, width = sparse_dtype(data.dtype, "the input"), data.shape[1] if features is None else len(features)
    meta, join = csr_array((0, 0), dtype=dtype), partial(_join, features=features, dtype=dtype)
    rows = da.blockwise(join, "ik", data, "ij", new_axes={"k": width}, meta=meta)
    return SparseDaskArray(rows.dask, rows.name, rows.chunks, meta=meta)


def _join(chunks: list[sparray | spmatrix], features: np.ndarray | None, dtype: np.dtype) -> SparseRows:
    matrix = csr_array(chunks[0]) if len(chunks) == 1 else hstack(list(map(csr_array, chunks)), format="csr")
    rows = as_sparse_rows(matrix, sparse_dtype(matrix.dtype, "a Dask chunk"))
    rows.data = cast_exactly(rows.data, dtype, "a Dask chunk")
    return rows if features is None else as_sparse_rows(rows[:, features], dtype)
