"""Reading a box chunk by chunk, and the memory that one read leaves to the next: buffers and split chunks."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np

from daskkm.files.connections import REMOTE_REQUESTS
from daskkm.inputs.boxes import Box, Shape

_IN_FLIGHT_BYTES = 32 * 2**20


def chunks_in_flight(chunk_bytes: int) -> int:
    """How many chunks one read requests at once from a remote store."""
    return max(1, min(REMOTE_REQUESTS, _IN_FLIGHT_BYTES // max(1, chunk_bytes)))


class ChunkPart(NamedTuple):
    """The part of one chunk that a read needs."""

    chunk: Shape  # its coordinates
    box: Box  # within the chunk
    out: np.ndarray
    chunk_size: int  # values of the chunk that lie inside the array


def chunk_parts(shape: Shape, chunks: Shape, box: Box, out: np.ndarray) -> list[ChunkPart]:
    axes = []
    for part, chunk, total in zip(box, chunks, shape, strict=True):
        cuts = []
        for index in range(part.start // chunk, -(-part.stop // chunk)):
            low, high = max(part.start, index * chunk), min(part.stop, (index + 1) * chunk)
            inside = slice(low - index * chunk, high - index * chunk)
            target = slice(low - part.start, high - part.start)
            cuts.append((index, inside, target, min(chunk, total - index * chunk)))
        axes.append(cuts)
    parts = (zip(*cuts, strict=True) for cuts in product(*axes))
    return [ChunkPart(at, within, out[target], prod(lengths)) for at, within, target, lengths in parts]


class ScratchPool:
    """Lends byte buffers that only grow, since fresh pages cost as much as reading into them."""

    def __init__(self) -> None:
        self._idle: list[list[np.ndarray]] = []

    def __reduce__(self) -> tuple[object, ...]:
        return ScratchPool, ()

    @contextmanager
    def borrow(self) -> Iterator[Callable[[int], np.ndarray]]:
        held = []
        with suppress(IndexError):
            held = self._idle.pop()

        def allocate(nbytes: int) -> np.ndarray:
            if not held or nbytes > len(held[0]):
                held.clear()  # free the old one first
                held.append(
                    np.empty(nbytes + nbytes // 64, np.uint8)
                )  # the next chunk may be a little longer
            return held[0][:nbytes]

        yield allocate
        self._idle.append(held)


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
        self._kept: dict[Shape, _Kept] = {}
        self._reads: list[set[Shape]] = []

    def __reduce__(self) -> tuple[object, ...]:
        return ChunkCache, ()

    @contextmanager
    def reading(self, parts: list[ChunkPart], share: int) -> Iterator[None]:
        """Shield the chunks that one read needs: plain LRU would drop each just before its turn.

        The cache holds at most ``share`` chunks for each of the reads that have run at once.
        """
        with self._lock:
            self._reads.append(keys := {part.chunk for part in parts})
            self._capacity = max(self._capacity, share * len(self._reads))
        try:
            yield
        finally:
            with self._lock:
                self._reads.remove(keys)

    def copy(self, part: ChunkPart, decode: Callable[[], np.ndarray]) -> np.ndarray:
        """Fill the part's target, and return its values. The chunk goes once all of it has been used."""
        with self._lock:
            kept = self._kept.pop(part.chunk, None) or _Kept(part.chunk_size)
            kept.unread -= part.out.size
            if kept.unread > 0 and self._make_room():
                self._kept[part.chunk] = kept
        with kept.decoding:
            kept.chunk = decode() if kept.chunk is None else kept.chunk
        part.out[...] = values = kept.chunk[part.box]
        return values

    def _make_room(self) -> bool:
        if len(self._kept) < self._capacity:
            return True
        oldest = next((key for key in self._kept if not any(key in keys for keys in self._reads)), None)
        return oldest is not None and self._kept.pop(oldest) is not None
