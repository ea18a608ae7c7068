"""Memory that one read leaves to the next: scratch buffers, and chunks that span several blocks."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np


class Scratch:
    """A byte buffer that only grows, since fresh pages cost as much as reading into them."""

    def __init__(self) -> None:
        self._buffer = np.empty(0, np.uint8)

    @staticmethod
    def size_for(nbytes: int) -> int:
        """With room for the next compressed chunk, which is often a little longer."""
        return nbytes + nbytes // 64

    def __call__(self, nbytes: int) -> np.ndarray:
        if nbytes > len(self._buffer):
            self._buffer = np.empty(0, np.uint8)  # free the old one first
            self._buffer = np.empty(self.size_for(nbytes), np.uint8)
        return self._buffer[:nbytes]


class ScratchPool:
    """Lends scratch buffers to threads. It pickles empty."""

    def __init__(self) -> None:
        self._idle: list[Scratch] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return ScratchPool, ()

    @contextmanager
    def borrow(self) -> Iterator[Scratch]:
        try:
            scratch = self._idle.pop()
        except IndexError:
            scratch = Scratch()
        try:
            yield scratch
        finally:
            self._idle.append(scratch)


@dataclass
class _Kept:
    unread: int  # values that no read has taken yet
    chunk: np.ndarray | None = None
    decoding: threading.Lock = field(default_factory=threading.Lock)


class ChunkCache:
    """Keeps partly read chunks, so that a split chunk is decoded once a pass. It pickles empty."""

    def __init__(self) -> None:
        self._capacity = 0
        self._lock = threading.Lock()
        self._kept: dict[Hashable, _Kept] = {}
        self._reads: list[set[Any]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return ChunkCache, ()

    @contextmanager
    def reading(self, keys: set[Any], share: int) -> Iterator[None]:
        """Shield the chunks that one read needs: plain LRU would drop each just before its turn.

        The cache holds at most ``share`` chunks for each of the reads that have run at once.
        """
        with self._lock:
            self._reads.append(keys)
            self._capacity = max(self._capacity, share * len(self._reads))
        try:
            yield
        finally:
            with self._lock:
                self._reads.remove(keys)

    def take(self, key: Hashable, size: int, count: int, decode: Callable[[], np.ndarray]) -> np.ndarray:
        """The chunk, of whose ``size`` values the caller uses ``count``. It goes once all are used."""
        with self._lock:
            kept = self._kept.pop(key, None) or _Kept(size)
            kept.unread -= count
            if kept.unread > 0 and self._make_room():
                self._kept[key] = kept
        with kept.decoding:
            if kept.chunk is None:
                kept.chunk = decode()
            return kept.chunk

    def _make_room(self) -> bool:
        if len(self._kept) < self._capacity:
            return True
        oldest = next((key for key in self._kept if not any(key in keys for keys in self._reads)), None)
        return self._kept.pop(oldest, None) is not None
