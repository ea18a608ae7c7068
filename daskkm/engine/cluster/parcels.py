"""Pickling that leaves large arrays where they are, so that Dask sends them without a copy."""

from __future__ import annotations

import io
import pickle
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np

LARGE_BYTES = 2**16  # anything smaller rides in its task, which saves the round trip of a scatter


@dataclass(frozen=True, eq=False)
class Parcel:
    header: bytes
    buffers: list[np.ndarray]  # views of the large arrays' bytes
    omits_array: bool

    @classmethod
    def of(cls, value: object, omit: np.ndarray | None = None) -> Parcel:
        """``omit`` is an array that the receiver gets by another way."""
        file, buffers = io.BytesIO(), []

        def stays_in_header(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes <= LARGE_BYTES:
                return True
            buffers.append(np.frombuffer(buffer.raw(), np.uint8))
            return False

        pickler = _Pickler(file, 5, stays_in_header)
        pickler.omit = omit
        pickler.dump(value)
        return cls(file.getvalue(), buffers, pickler.has_omitted)

    @property
    def nbytes(self) -> int:
        return len(self.header) + sum(buffer.nbytes for buffer in self.buffers)

    def open(self, omitted: np.ndarray | None = None, copy: bool = False) -> Any:
        """With ``copy``, the value may be changed in place, and the parcel opened again."""
        # A buffer that came off the network may be misaligned.
        buffers = [each.copy() if copy or each.ctypes.data % 8 else each for each in self.buffers]
        return _Unpickler(self.header, buffers, omitted).load()


class _Pickler(cloudpickle.Pickler):
    omit: np.ndarray | None = None
    has_omitted = False

    def persistent_id(self, part: object) -> int | None:
        if part is None or part is not self.omit:
            return None
        self.has_omitted = True
        return 0


class _Unpickler(pickle.Unpickler):
    def __init__(self, header: bytes, buffers: list[np.ndarray], omitted: np.ndarray | None) -> None:
        super().__init__(io.BytesIO(header), buffers=buffers)
        self._omitted = None if omitted is None else np.require(omitted, requirements="A")

    def persistent_load(self, name: object) -> np.ndarray | None:
        return self._omitted
