"""Rows that lie one after another in files, read by byte range.

A memory map would count as the worker's memory, and crash if the file were cut short.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from daskkm.errors import InputError
from daskkm.files.connections import REMOTE_REQUESTS
from daskkm.files.digests import digest
from daskkm.files.failures import for_each
from daskkm.files.shards import FileSet
from daskkm.inputs.boxes import Shape
from daskkm.inputs.sources.shards import ShardSource
from daskkm.inputs.values import row_dtype

BFLOAT16 = np.dtype("V2")
_STEP_BYTES = 8 * 2**20  # of rows that are converted, or requested from an object store, at a time
_COLUMNS_AT_ONCE = 16  # of a Fortran-order file: enough to fill a cache line of each row


class Layout(NamedTuple):
    """Where an array lies in a file. Its first axis is the rows."""

    shape: Shape
    dtype: np.dtype
    offset: int
    fortran: bool = False
    is_counted: bool = False  # each row begins with its width, as an int32

    @property
    def width(self) -> int:
        return prod(self.shape[1:])

    @property
    def row_bytes(self) -> int:
        return self.width * self.dtype.itemsize + 4 * self.is_counted

    @property
    def row_dtype(self) -> np.dtype:
        return np.dtype("f4") if self.dtype == BFLOAT16 else row_dtype(self.dtype, "the array", text=True)


class FlatSource(ShardSource):
    def __init__(self, files: FileSet, layouts: Sequence[Layout], exact: bool = False) -> None:
        shapes = [(each.shape[0], each.width) for each in layouts]
        dtypes = [each.row_dtype for each in layouts]
        super().__init__(files, shapes, dtypes, not files.root.is_local, exact)
        self._files, self._layouts, self._requests = files, layouts, REMOTE_REQUESTS if self.is_remote else 1

    def _read_shard(self, index: int, start: int, out: np.ndarray) -> None:
        layout, file = self._layouts[index], self._files[index]

        def fill(offset: int, target: np.ndarray) -> None:
            """Read into a contiguous array."""
            length = target.size * layout.dtype.itemsize + 4 * len(target) * layout.is_counted
            direct = target.dtype == layout.dtype and not layout.is_counted
            allocate = (lambda count: target.reshape(-1).view(np.uint8)[:count]) if direct else None
            data = file.fetch("", layout.offset + offset, length, allocate)
            if len(data) != length:
                raise ValueError("it is shorter than its header says")
            if layout.is_counted:
                rows = data.view([("width", "<i4"), ("values", layout.dtype, (layout.width,))])
                if (rows["width"] != layout.width).any():
                    raise ValueError(f"not all of its vectors have {layout.width} values")
                target[...] = rows["values"]
            elif not np.may_share_memory(data, target):
                _copy(data.view(layout.dtype).reshape(target.shape), target)

        if layout.fortran:
            for low in range(0, layout.width, _COLUMNS_AT_ONCE):
                columns = np.empty((min(_COLUMNS_AT_ONCE, layout.width - low), len(out)), layout.dtype)
                firsts = ((low + at) * layout.shape[0] + start for at in range(len(columns)))
                parts = list(zip((first * layout.dtype.itemsize for first in firsts), columns, strict=True))
                for_each(lambda part: fill(*part), parts, self._requests)
                _copy(columns.T, out[:, low : low + len(columns)])
        else:
            step = max(1, _STEP_BYTES // layout.row_bytes)
            lows, row_bytes = range(0, len(out), step), layout.row_bytes
            for_each(lambda low: fill((start + low) * row_bytes, out[low : low + step]), lows, self._requests)

    def read_overhead_bytes(self, rows: int) -> int:
        most = 0
        for layout in {each._replace(shape=(0, each.width)) for each in self._layouts if each.shape[0]}:
            if layout.fortran:
                most = max(most, 2 * rows * min(_COLUMNS_AT_ONCE, layout.width) * layout.dtype.itemsize)
            elif layout.dtype != self.dtype or layout.is_counted or not self._files.root.is_plain_file:
                requests = self._requests * self.files_at_once
                most = max(most, min(rows * layout.row_bytes, max(layout.row_bytes, _STEP_BYTES) * requests))
        if any(each.dtype == BFLOAT16 for each in self._layouts):
            most *= 3  # with its float32 copy
        return most if self._requests == 1 else 2 * most  # a response is gathered, then joined

    def fingerprint(self) -> str:
        return digest(self._files.fingerprint(), self.shape, self.dtype.str)


class FlatMember(FlatSource):
    """One of the arrays in a file, with a vector or one value for each row."""

    def __init__(self, files: FileSet, name: str, layout: Layout) -> None:
        if len(layout.shape) not in (1, 2):
            raise InputError(f"{name!r} in {files} has shape {layout.shape}; save a cube as Zarr or HDF5")
        super().__init__(files, [layout])
        self._name = name

    def fingerprint(self) -> str:
        return super().fingerprint() + self._name


def _copy(values: np.ndarray, target: np.ndarray) -> None:
    if values.dtype == BFLOAT16 and target.dtype != BFLOAT16:  # the upper half of a float32
        values = np.left_shift(values.view("<u2"), 16, dtype=np.uint32).view(np.float32)
    target[...] = values
