"""The engine's own passes, which bring per-row results back."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from daskkm.kernels.cuda import is_device_array
from daskkm.protocols import Array, Backend, Block, RowMap
from daskkm.protocols.passes import PerBlock


def store(outputs: tuple[Array, ...], start: int, results: tuple[Array, ...]) -> None:
    """Results are on the host, or on the device if the outputs are."""
    for output, result in zip(outputs, results, strict=True):
        if is_device_array(output) and isinstance(result, np.ndarray):
            output[start : start + len(result)].set(np.ascontiguousarray(result, output.dtype))
        else:
            output[start : start + len(result)] = result


@dataclass(frozen=True, eq=False)
class Collect(PerBlock):
    """Lists each block's first row and results, in block order."""

    row_map: RowMap

    def begin(self, backend: Backend, dtype: np.dtype) -> object:
        return self.row_map.begin(backend, dtype)

    def apply(self, backend: Backend, context: object, block: Block) -> tuple[int, tuple]:
        return block.start, tuple(map(backend.download, self.row_map.apply(backend, context, block)))


@dataclass(frozen=True, eq=False)
class Fill(Collect):
    """Writes results into arrays of this process."""

    outputs: tuple[Array, ...]

    def apply(self, backend: Backend, context: object, block: Block) -> tuple[int, tuple]:
        results = self.row_map.apply(backend, context, block)
        if not is_device_array(self.outputs[0]):
            results = tuple(map(backend.download, results))
        store(self.outputs, block.start, results)
        return block.start, ()
