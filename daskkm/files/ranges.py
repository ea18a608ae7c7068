"""A file object over ranges of bytes, for libraries that want to seek and read."""

from __future__ import annotations

import io
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

_NOTHING = (0, np.empty(0, np.uint8))


class RangeReader(io.RawIOBase):
    """One request for each read, of at least ``read_ahead`` bytes. fsspec's files would read 50 MB ahead."""

    def __init__(self, fetch: Callable[[int, int], np.ndarray], size: int, read_ahead: int = 0) -> None:
        self._fetch, self._size, self._read_ahead = fetch, size, read_ahead
        self._position = 0
        self._ahead = _NOTHING
        self._thread = threading.local()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    @contextmanager
    def prefetched(self, start: int, length: int) -> Iterator[None]:
        """Fetch a range that this thread is about to read, before it takes the library's lock."""
        self._thread.held = start, self._fetch(start, length)
        try:
            yield
        finally:
            self._thread.held = _NOTHING

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        target, start = memoryview(buffer).cast("B"), self._position
        length = min(len(target), self._size - start)
        if length <= 0:
            return 0
        for first, data in (getattr(self._thread, "held", _NOTHING), self._ahead):
            if first <= start and start + length <= first + len(data):
                break
        else:
            first, data = start, self._fetch(start, min(max(length, self._read_ahead), self._size - start))
            if length < self._read_ahead:
                self._ahead = first, data
        data = data[start - first : start - first + length]
        target[: len(data)] = data.data
        self._position += len(data)
        return len(data)
