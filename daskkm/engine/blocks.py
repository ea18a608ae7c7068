"""The block layout: a function of the data's shape and chunks, the back end's name and the footprints."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from daskkm.engine.arrays.chunks import Chunked, EvaluatedChunks, is_dask_array
from daskkm.errors import InputError
from daskkm.kernels.accumulators import MAX_TERMS
from daskkm.kernels.cuda import is_device_array
from daskkm.protocols import Array
from daskkm.protocols.passes import Footprint
from daskkm.protocols.rows import is_sparse, row_bytes_of

RowData = Any
"""The values or the weights of the data: a ``Source``, ``Chunked``, or on a worker ``EvaluatedChunks``."""

VALUES, WEIGHTS = 0, 1
# A block below both of these sizes spends more time in Python than in the kernel.
NARROW_ROWS, NARROW_BYTES = 2**15, 2**19
AMPLE_BYTES = 2**22  # up to this size, halving the number of blocks still saves time in Python
LARGE_PARTIAL_BYTES = 2**25
_ENOUGH_BLOCKS = 64
_MOST_SIDE_BYTES = 2**27  # of a block's kept columns in all their copies, and of one copy of its results


@dataclass(frozen=True)
class _BlockRule:
    max_blocks: int  # exceeded only when blocks have reached their largest size
    min_rows: int
    max_rows: int
    max_bytes: float
    shared_bytes: float = math.inf  # blocks above this size are halved until there are enough to share

    def target_rows(self, n_rows: int, row_bytes: int) -> int:
        """A power of two, so that chunks of 2**n rows give the blocks, and bits, of a plain array."""
        even = -(-n_rows // self.max_blocks)
        narrow = max(NARROW_BYTES // row_bytes, min(2 * even, AMPLE_BYTES // row_bytes))
        wanted = max(even, self.min_rows, min(NARROW_ROWS, narrow))
        shared = max(n_rows / _ENOUGH_BLOCKS, self.shared_bytes / row_bytes)
        allowed = max(1, int(min(self.max_rows, self.max_bytes / row_bytes, shared)))
        return 1 << min((wanted - 1).bit_length(), allowed.bit_length() - 1)


# Threads want many blocks. A device pays for each launch, and so wants no more than its peers need.
_RULES = {
    "cpu": _BlockRule(96, 8192, 2**20, 2**25),
    "cuda": _BlockRule(24, 2**16, 2**21, 2**28, 32e6),
}
_ON_DEVICE = _BlockRule(1, 1, 2**22, float("inf"))
# Adding their partials costs as much as labelling, so there should be few.
_SPARSE_WITH_LARGE_PARTIALS = _BlockRule(24, 2**15, 2**20, 2**24)


@dataclass(frozen=True, eq=False)
class BlockLayout:
    """What every worker knows of the data."""

    edges: np.ndarray
    n_features: int
    dtype: np.dtype
    weighted: bool
    chunk_edges: np.ndarray  # of the chunks in which columns are handed over
    value_bytes: int  # of one row, without its weight
    sparse: bool

    @property
    def n_rows(self) -> int:
        return int(self.edges[-1])

    @property
    def n_blocks(self) -> int:
        return len(self.edges) - 1

    @property
    def row_bytes(self) -> int:
        return self.value_bytes + 8 * self.weighted

    @cached_property
    def block_rows(self) -> int:
        """Of the longest block."""
        return int(np.diff(self.edges).max(initial=0))

    def chunks(self, column: int, arrays: Mapping[tuple[int, int], Array]) -> EvaluatedChunks:
        """The values or the weights, from arrays by their ranges of rows."""
        if column == VALUES:
            return EvaluatedChunks(arrays, self.n_features, self.dtype)
        return EvaluatedChunks(arrays, 1, np.dtype(np.float64))


def divide(sizes: Sequence[int] | np.ndarray, speeds: Sequence[int]) -> np.ndarray:
    """For each block a worker's number: contiguous ranges, with rows in proportion to the speeds."""
    middles = np.cumsum(sizes) - np.divide(sizes, 2)
    return np.searchsorted(np.cumsum(speeds) / sum(speeds) * np.sum(sizes), middles)


def is_stored(column: RowData) -> bool:
    """Whether each worker opens the column for itself."""
    return column is not None and not column.in_memory and not isinstance(column, Chunked)


def lies_on_device(column: RowData) -> bool:
    if hasattr(column, "on_device"):
        return column.on_device
    return column.in_memory and is_device_array(column.read(0, min(1, column.shape[0])))


def _reads_device_views(column: RowData) -> bool:
    """Whether blocks are views of a device array. Those of a Fortran-ordered one, for example, are copies."""
    if not (column.in_memory and lies_on_device(column)):
        return False
    first, second = (column.read(0, min(2, column.shape[0])) for _ in range(2))
    return first.__cuda_array_interface__["data"][0] == second.__cuda_array_interface__["data"][0]


def _rows_for_small_values(footprints: Sequence[Footprint]) -> list[int]:
    """For each large partial, the rows of a block whose own value is not large."""
    return [
        1 << max(0, (LARGE_PARTIAL_BYTES // each.partial_per_row).bit_length() - 1)
        for each in footprints
        if each.partial > LARGE_PARTIAL_BYTES and each.partial_per_row
    ]


class BlockedColumns:
    """The columns of a job, cut into blocks. Columns that are handed over come in chunks of whole blocks."""

    def __init__(
        self,
        values: RowData,
        weights: RowData,
        backend_name: str,
        views: bool,
        footprints: Sequence[Footprint] = (),
    ) -> None:
        """``views``: the passes can use rows that lie on the device in place, with no copy of a block."""
        values, weights = (Chunked(each) if is_dask_array(each) else each for each in (values, weights))
        n_rows, n_features = values.shape
        if weights is not None and weights.shape[0] != n_rows:
            raise InputError(f"there are {weights.shape[0]} weights for {n_rows} rows")
        self.on_device = lies_on_device(values)
        self.views = views and backend_name == "cuda" and _reads_device_views(values)
        row_bytes = row_bytes_of(values)
        rule = _ON_DEVICE if self.views else _RULES[backend_name]
        if is_sparse(values) and _rows_for_small_values(footprints):
            rule = _SPARSE_WITH_LARGE_PARTIALS
        target = rule.target_rows(n_rows, max(1, row_bytes))
        if backend_name == "cpu":
            target = min([target, *_rows_for_small_values(footprints)])
        with_results = backend_name == "cuda"  # its blocks are so long that their results may be huge
        per_row = (each.side_per_row + with_results * each.result_per_row // 2 for each in footprints)
        if side_bytes := max(per_row, default=0):
            target = min(target, 1 << max(0, (_MOST_SIDE_BYTES // side_bytes).bit_length() - 1))
        edges = np.unique(np.asarray(values.block_edges(target) if n_rows else [0], np.int64))
        if len(edges) > MAX_TERMS:
            raise InputError(f"the data has {len(edges) - 1:,} blocks, and a job can have {MAX_TERMS - 1:,}")
        self.placed = isinstance(values, Chunked)
        self.chunk_edges = values.chunk_edges if self.placed else edges
        self.layout = BlockLayout(
            edges,
            n_features,
            values.dtype,
            weights is not None,
            self.chunk_edges,
            row_bytes,
            is_sparse(values),
        )
        if isinstance(weights, Chunked) and n_rows:
            chunks = values.array.chunks[0] if self.placed else tuple(np.diff(edges).tolist())
            weights = Chunked(weights.array.rechunk({0: chunks}))
        self.columns: tuple[RowData, RowData] = (values, weights)

    @cached_property
    def chunk_of_block(self) -> np.ndarray:
        """The first row of each block's chunk."""
        return self.chunk_edges[np.searchsorted(self.chunk_edges, self.layout.edges[:-1], side="right") - 1]

    def chunk_bytes(self, columns: list[RowData]) -> dict[int, int]:
        row_bytes = sum(map(row_bytes_of, columns))
        sizes = np.diff(self.chunk_edges) * row_bytes
        return dict(zip(self.chunk_edges[:-1].tolist(), sizes.tolist(), strict=True))
