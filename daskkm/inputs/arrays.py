"""Arrays that the caller already holds: NumPy and its likes, and CuPy."""

from __future__ import annotations

import numpy as np

from daskkm.files.digests import digest
from daskkm.inputs.boxes import Box
from daskkm.inputs.sources.base import BaseSource
from daskkm.inputs.sources.grid import Grid
from daskkm.inputs.values import is_instance, is_on_device, row_dtype
from daskkm.protocols import Array, center_dtype

_SAMPLED_VALUES = 4096


class ArraySource(BaseSource):
    """A ``Source`` over a NumPy or CuPy array. Blocks are views, or converted one at a time."""

    in_memory = True

    def __init__(self, array: Array, text: bool = False) -> None:
        self.array = array[:, None] if array.ndim == 1 else array
        self.shape = self.array.shape
        self.on_device = is_on_device(array)
        self._masked = is_instance(array, "numpy.ma", "MaskedArray")
        stored = row_dtype(array.dtype, "the array", text)
        self.dtype = center_dtype(stored) if self._masked else stored

    def read(self, start: int, stop: int, out: np.ndarray | None = None) -> Array:
        block = self.array[start:stop]
        if self.on_device:
            if block.dtype != self.dtype:
                return block.astype(self.dtype, order="C")
            return block if block.flags.c_contiguous else block.copy(order="C")
        flags = block.flags
        if flags.c_contiguous and flags.aligned and block.dtype == self.dtype and not self._masked:
            return np.asarray(block)
        if out is None:
            out = np.empty(block.shape, self.dtype)
        out[...] = block
        if self._masked:
            out[np.ma.getmaskarray(block)] = np.nan
        return out

    def read_overhead_bytes(self, rows: int) -> int:
        return rows * self.shape[1] if self._masked else 0

    def fingerprint(self) -> str:
        return sample_digest(self.array)

    def with_features(self, features: slice | np.ndarray) -> BaseSource:
        is_view = isinstance(features, slice)
        return ArraySource(self.array[:, features]) if is_view else super().with_features(features)


class MemoryGrid(Grid):
    """A ``Grid`` over a NumPy array."""

    in_memory = True

    def __init__(self, array: np.ndarray, name: str) -> None:
        super().__init__(name, array.shape, array.dtype)
        self._array = array

    def read(self, box: Box, out: np.ndarray) -> None:
        out[...] = self._array[box]

    def fingerprint(self) -> str:
        return sample_digest(self._array)


def sample_digest(array: Array) -> str:
    """Of evenly spaced values: hashing them all would cost more than a pass."""
    slices, budget = [], _SAMPLED_VALUES
    for axis in reversed(range(array.ndim)):
        kept = max(1, min(array.shape[axis], budget if axis == 0 else int(budget**0.5)))
        slices.append(slice(None, None, max(1, array.shape[axis] // kept)))
        budget //= kept
    sample = array[tuple(reversed(slices))]
    sample = sample.copy(order="C").get() if is_on_device(sample) else sample
    content = sample.tolist() if sample.dtype.kind in "OT" else sample.tobytes()
    return digest(array.shape, sample.dtype.str, content)
