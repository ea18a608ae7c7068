"""The engine's own passes, which bring rows and per-row results back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from daskkm.kernels.cuda import is_device_array
from daskkm.protocols import Array, Backend, Block, RowMap, Rows


class _Listing:
    """A pass whose value is a list of host items, in block order."""

    def begin(self, backend: Backend, dtype: np.dtype) -> Any:
        return dtype

    def merge(self, backend: Backend, left: list, right: list) -> list:
        return left + right

    def export(self, backend: Backend, value: list) -> list:
        return value

    def finish(self, backend: Backend, context: Any, value: list) -> list:
        return value


@dataclass(frozen=True, eq=False)
class Take(_Listing):
    positions: np.ndarray  # sorted

    def apply(self, backend: Backend, context: np.dtype, block: Block) -> list[np.ndarray]:
        first, stop = np.searchsorted(self.positions, [block.start, block.start + len(block.values)])
        offsets = self.positions[first:stop] - block.start
        if backend.on_device:
            return [backend.gather(Rows(block.values), offsets).astype(context)]
        return [block.values[offsets]]


def store(outputs: tuple[Array, ...], start: int, results: tuple[Array, ...]) -> None:
    """Results are on the host, or on the device if the outputs are."""
    for output, result in zip(outputs, results, strict=True):
        if is_device_array(output) and isinstance(result, np.ndarray):
            output[start : start + len(result)].set(np.ascontiguousarray(result, output.dtype))
        else:
            output[start : start + len(result)] = result


@dataclass(frozen=True, eq=False)
class Collect(_Listing):
    """Lists each block's first row and results."""

    row_map: RowMap

    def begin(self, backend: Backend, dtype: np.dtype) -> Any:
        return self.row_map.begin(backend, dtype)

    def apply(self, backend: Backend, context: Any, block: Block) -> list:
        return [(block.start, tuple(map(backend.download, self.row_map.apply(backend, context, block))))]


@dataclass(frozen=True, eq=False)
class Fill(Collect):
    """Writes results into arrays of this process."""

    outputs: tuple[Array, ...]

    def apply(self, backend: Backend, context: Any, block: Block) -> list:
        results = self.row_map.apply(backend, context, block)
        if not is_device_array(self.outputs[0]):
            results = tuple(map(backend.download, results))
        store(self.outputs, block.start, results)
        return []
