"""Centres, laid out for products with sparse rows."""

from __future__ import annotations

import numpy as np
from numpy.typing import DTypeLike

from daskkm.kernels.sparse.loops import CenterIndex, Csr, fill_index, list_nonzeros
from daskkm.protocols import Array
from daskkm.protocols.rows import is_sparse

_FULL_SHARE = 4  # with one in so many centres using a feature, a vector loop over all is the faster


def empty_csr(n_rows: int, n_values: int, dtype: DTypeLike) -> Csr:
    return Csr(np.zeros(n_rows + 1, np.int64), np.empty(n_values, np.int32), np.empty(n_values, dtype))


def copy_csr(rows: Array, dtype: DTypeLike) -> Csr:
    """Fresh arrays have the same types and flags, so each loop is compiled once."""
    return Csr(rows.indptr.astype(np.int64), rows.indices.astype(np.int32), rows.data.astype(dtype))


def index_bytes(n_features: int, n_clusters: int, itemsize: int) -> int:
    return 2 * n_clusters * n_features * (itemsize + 4) + 40 * (n_features + n_clusters)


def index_centers(centers: Array) -> CenterIndex:
    """``centers`` are dense, or ``SparseRows`` that were picked from the data."""
    n_clusters, n_features = centers.shape
    if is_sparse(centers):
        by_center = copy_csr(centers, centers.dtype)
        n_users = np.bincount(by_center.indices, minlength=n_features)
    else:
        n_users = np.zeros(n_features, np.int32)
        for center in centers:
            n_users += center != 0
        by_center = empty_csr(n_clusters, int(n_users.sum()) + 1, centers.dtype)
        dense = np.ascontiguousarray(centers).view()
        dense.flags.writeable = False
        list_nonzeros(dense, by_center)
    starts = np.zeros(n_features + 1, np.int64)
    np.cumsum(np.where(_FULL_SHARE * n_users >= n_clusters, n_clusters, n_users), out=starts[1:])
    owners, values = np.empty(starts[-1], np.int32), np.zeros(starts[-1], centers.dtype)
    index = CenterIndex(by_center, starts, owners, values, np.zeros(n_clusters), np.zeros(n_clusters))
    fill_index(index, by_center.indptr[:-1].copy(), np.zeros(n_features, np.int32))
    return index
