"""Pickling that leaves large arrays where they are, so that Dask sends them without a copy."""

from __future__ import annotations

import pickle
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np

from daskkm.engine.held import LARGE_BYTES


@dataclass(frozen=True, eq=False)
class Parcel:
    header: bytes
    buffers: list[np.ndarray]  # views of the large arrays' bytes

    @classmethod
    def of(cls, value: object) -> Parcel:
        buffers = []

        def stays_in_header(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes <= LARGE_BYTES:
                return True
            buffers.append(np.frombuffer(buffer.raw(), np.uint8))
            return False

        return cls(cloudpickle.dumps(value, 5, stays_in_header), buffers)

    @property
    def nbytes(self) -> int:
        return len(self.header) + sum(buffer.nbytes for buffer in self.buffers)

    def open(self, copy: bool = False) -> Any:
        """With ``copy``, the value may be changed in place, and the parcel opened again."""
        # A buffer that came off the network may be misaligned.
        buffers = [each.copy() if copy or each.ctypes.data % 8 else each for each in self.buffers]
        return pickle.loads(self.header, buffers=buffers)
