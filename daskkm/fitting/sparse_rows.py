"""Sparse rows as a callable ``init`` gets them."""

from __future__ import annotations

from itertools import pairwise

import dask.array as da
import numpy as np
from dask import delayed
from scipy.sparse import csr_array

from daskkm.kernels.sparse import create_sparse_backend
from daskkm.protocols import Array, Preparation, Rows, Source, center_dtype


def _prepare(rows: Array, preparation: Preparation) -> csr_array:
    picked = create_sparse_backend("cpu", 0).gather(Rows(rows, None, preparation), np.arange(len(rows)))
    return csr_array(picked)


def prepared_sparse_rows(values: Source | da.Array, preparation: Preparation, edges: np.ndarray) -> Array:
    """A CSR array if the rows are in memory, and otherwise a Dask array of them."""
    meta = csr_array((0, 0), dtype=center_dtype(values.dtype))
    if isinstance(values, da.Array):
        return values.map_blocks(_prepare, preparation, meta=meta)
    if values.in_memory:
        return _prepare(values.read(0, values.shape[0]), preparation)
    source, chunks = delayed(values), []
    for start, stop in pairwise(edges.tolist()):
        chunk = delayed(_prepare)(source.read(start, stop), preparation)
        chunks.append(da.from_delayed(chunk, (stop - start, values.shape[1]), meta=meta))
    return da.concatenate(chunks)
