"""The block plan: a function of the source's shape and chunking and of the back end's name, nothing else."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from daskkm.engine.arrays.chunks import Chunked, EvaluatedChunks, is_dask_array
from daskkm.engine.tree import Tree
from daskkm.errors import InputError
from daskkm.kernels.cuda import is_device_array

Column = Any
"""The values or the weights of a table: a ``Source``, ``Chunked``, or on a worker ``EvaluatedChunks``."""

VALUES, WEIGHTS = 0, 1
NARROW_ROWS, NARROW_BYTES = 2**15, 2**19  # with fewer of both, a block is done before it repays its Python
AMPLE_BYTES = 2**22  # up to here, Python's share is still worth halving the number of blocks


@dataclass(frozen=True)
class _BlockRule:
    max_blocks: int  # until they are as large as they may be
    min_rows: int
    max_rows: int
    max_bytes: float

    def target_rows(self, n_rows: int, row_bytes: int) -> int:
        """A power of two, so that chunks of 2**n rows give the blocks, and bits, of a plain array."""
        even = -(-n_rows // self.max_blocks)
        narrow = max(NARROW_BYTES // row_bytes, min(2 * even, AMPLE_BYTES // row_bytes))
        wanted = max(even, self.min_rows, min(NARROW_ROWS, narrow))
        allowed = max(1, int(min(self.max_rows, self.max_bytes / row_bytes)))
        return 1 << min((wanted - 1).bit_length(), allowed.bit_length() - 1)


# Threads want many blocks. A device pays for each launch, and so wants few.
_RULES = {
    "cpu": _BlockRule(96, 8192, 2**20, 2**25),
    "cuda": _BlockRule(24, 2**16, 2**21, 2**28),
}
_ON_DEVICE = _BlockRule(1, 1, 2**22, float("inf"))


@dataclass(frozen=True, eq=False)
class BlockLayout:
    """What every worker knows of the table."""

    edges: np.ndarray
    n_features: int
    dtype: np.dtype
    weighted: bool
    tree: Tree

    @property
    def n_rows(self) -> int:
        return int(self.edges[-1])

    @property
    def row_bytes(self) -> int:
        return self.n_features * self.dtype.itemsize + 8 * self.weighted

    @cached_property
    def block_rows(self) -> int:
        """Of the longest block."""
        return int(np.diff(self.edges).max(initial=0))

    def chunks(self, column: int, arrays: Mapping[int, Any]) -> EvaluatedChunks:
        """The values or the weights, from arrays by their first rows."""
        if column == VALUES:
            return EvaluatedChunks(arrays, self.n_features, self.dtype)
        return EvaluatedChunks(arrays, 1, np.dtype(np.float64))


def is_stored(column: Column) -> bool:
    """Whether each worker opens the column for itself."""
    return column is not None and not column.in_memory and not isinstance(column, Chunked)


def lies_on_device(column: Column) -> bool:
    if not column.in_memory:
        return False
    if hasattr(column, "on_device"):
        return column.on_device
    return is_device_array(column.read(0, min(1, column.shape[0])))


class BlockedColumns:
    """The columns of a job, cut into blocks. Columns that are handed over come in chunks of whole blocks."""

    def __init__(self, values: Any, weights: Any, backend_name: str, views: bool) -> None:
        """``views``: rows that lie on the device can be used in place, with no copy of a block."""
        values, weights = (Chunked(each) if is_dask_array(each) else each for each in (values, weights))
        n_rows, n_features = values.shape
        if weights is not None and weights.shape[0] != n_rows:
            raise InputError(f"there are {weights.shape[0]} weights for {n_rows} rows")
        self.on_device = lies_on_device(values)
        rule = _ON_DEVICE if views and self.on_device and backend_name == "cuda" else _RULES[backend_name]
        target = rule.target_rows(n_rows, max(1, n_features * values.dtype.itemsize))
        edges = np.unique(np.asarray(values.block_edges(target) if n_rows else [0], np.int64))
        # Dask's chunks lie anywhere, so no two of them may share a leaf.
        self.placed = isinstance(values, Chunked)
        tree = Tree.over(len(edges) - 1, one_block_leaves=self.placed)
        self.layout = BlockLayout(edges, n_features, values.dtype, weights is not None, tree)
        self.chunk_edges = values.chunk_edges if self.placed else edges
        if isinstance(weights, Chunked) and n_rows:
            chunks = values.array.chunks[0] if self.placed else tuple(np.diff(edges).tolist())
            weights = Chunked(weights.array.rechunk({0: chunks}))
        self.columns: tuple[Column, Column] = (values, weights)

    @cached_property
    def chunk_of_block(self) -> np.ndarray:
        """The first row of each block's chunk."""
        return self.chunk_edges[np.searchsorted(self.chunk_edges, self.layout.edges[:-1], side="right") - 1]

    def chunk_bytes(self, columns: list[Column]) -> dict[int, int]:
        row_bytes = sum(column.shape[1] * column.dtype.itemsize for column in columns)
        sizes = np.diff(self.chunk_edges) * row_bytes
        return dict(zip(self.chunk_edges[:-1].tolist(), sizes.tolist(), strict=True))
