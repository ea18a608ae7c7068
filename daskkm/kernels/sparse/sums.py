"""The sums of a Lloyd step, which stay sparse until a dense table would be little larger.

Adding zero changes no sum, so the bits are those of dense tables added in the same order.
"""

from __future__ import annotations

from typing import TypeAlias

import numpy as np

from daskkm.kernels.sparse.centers import empty_csr
from daskkm.kernels.sparse.loops import Csr, add_rows, sum_groups

Sums: TypeAlias = Csr | np.ndarray


def _is_worth_keeping_sparse(n_values: int, shape: tuple[int, int]) -> bool:
    return 3 * n_values < shape[0] * shape[1]  # at most half the bytes of the dense table


def sum_by_label(rows: Csr, weights: np.ndarray, labels: np.ndarray, shape: tuple[int, int]) -> Sums:
    """Each cluster's sum of weighted rows, in row order. Rows with the label -1 are left out."""
    n_clusters, n_features = shape
    ends = np.cumsum(np.bincount(labels + 1, minlength=n_clusters + 1))
    members = np.argsort(labels, kind="stable")[ends[0] :]
    out = empty_csr(n_clusters, min(len(rows.data), n_clusters * n_features) + 1, np.float64)
    sum_groups(
        rows, weights, members, ends[1:] - ends[0], np.zeros(n_features), np.zeros(n_features, bool), out
    )
    n_values = int(out.indptr[-1])
    out.indices.resize(n_values, refcheck=False)
    out.data.resize(n_values, refcheck=False)
    return out if _is_worth_keeping_sparse(n_values, shape) else dense_sums(out, shape)


def dense_sums(sums: Sums, shape: tuple[int, int]) -> np.ndarray:
    if not isinstance(sums, Csr):
        return sums
    dense = np.zeros(shape)
    add_rows(sums, dense)
    return dense


def add_sums(left: Sums, right: Sums, shape: tuple[int, int]) -> Sums:
    """A dense argument is overwritten, unless it is read-only."""
    if isinstance(left, Csr) and isinstance(right, Csr):
        # Merging sparse sums costs several times as much for each value as adding them to dense ones.
        if _is_worth_keeping_sparse(4 * (len(left.data) + len(right.data)), shape):
            indptr = np.append(left.indptr, right.indptr[1:] + left.indptr[-1])
            stacked = Csr(indptr, np.append(left.indices, right.indices), np.append(left.data, right.data))
            return sum_by_label(stacked, np.ones(2 * shape[0]), np.tile(np.arange(shape[0]), 2), shape)
    elif isinstance(left, Csr):
        left, right = right, left
    total = np.require(dense_sums(left, shape), requirements=["C", "A", "W"])
    if isinstance(right, Csr):
        add_rows(right, total)
    else:
        total += right
    return total
