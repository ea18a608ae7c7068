"""A file object over ranges of bytes, for libraries that want to seek and read."""

from __future__ import annotations

import io
import os
from collections.abc import Callable

import numpy as np


class RangeReader(io.RawIOBase):
    """One request for each read, of at least ``read_ahead`` bytes. fsspec's files would read 50 MB ahead."""

    def __init__(self, fetch: Callable[[int, int], np.ndarray], size: int, read_ahead: int = 0) -> None:
        self._fetch, self._size, self._read_ahead = fetch, size, read_ahead
        self._position = 0
        self._ahead = 0, np.empty(0, np.uint8)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        target, start = memoryview(buffer).cast("B"), self._position
        length = min(len(target), self._size - start)
        if length <= 0:
            return 0
        first, data = self._ahead
        if not first <= start <= first + len(data) - length:
            first, data = start, self._fetch(start, min(max(length, self._read_ahead), self._size - start))
            if length < self._read_ahead:
                self._ahead = first, data
        data = data[start - first : start - first + length]
        target[: len(data)] = data.data
        self._position += len(data)
        return len(data)
