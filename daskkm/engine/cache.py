"""Disposable state on a worker. It is admitted until full and never evicted, since every pass is a scan."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import Any
from weakref import WeakSet

_lock = threading.RLock()
_caches: WeakSet[Cache] = WeakSet()

Key = tuple[int, Hashable]  # a block's index, and what is kept for it


def claimed_bytes(place: str | None = None) -> int:
    """What all jobs in this process hold in "host" or "device" memory, or in both."""
    with _lock:
        return sum(cache.n_bytes + cache.set_aside for cache in _caches if place in (None, cache.place))


class Cache:
    """Entries up to a capacity of its own, within the room that all jobs in this process share."""

    def __init__(self, place: str) -> None:
        self.place = place
        self.capacity = self.n_bytes = self.room = 0
        self.set_aside = 0  # for the job's buffers, partials and workspace
        self.values: dict[Key, Any] = {}
        self._sizes: dict[Key, int] = {}
        with _lock:
            _caches.add(self)

    def fits(self, key: Key, n_bytes: int) -> bool:
        with _lock:
            more = n_bytes - self._sizes.get(key, 0)
            return self.n_bytes + more <= self.capacity and claimed_bytes(self.place) + more <= self.room

    def make_way(self) -> None:
        """The one eviction: a job needs what it sets aside, so the entries of other jobs yield to it."""
        with _lock:
            excess = claimed_bytes(self.place) - self.room
            for cache in [each for each in _caches if each.place == self.place and each is not self]:
                for key in reversed(list(cache.values)):
                    if excess <= 0:
                        return
                    excess -= cache._sizes.get(key, 0)
                    cache.drop(key)

    def close(self) -> None:
        self.set_aside = 0
        self.resize(0)
        self.forget(lambda key: True)

    def reserve(self, key: Key, n_bytes: int) -> bool:
        """Make room for an entry of ``values``, in place of any that the key has."""
        with _lock:
            self.drop(key)
            if not self.fits(key, n_bytes):
                return False
            self._sizes[key] = n_bytes
            self.n_bytes += n_bytes
            return True

    def drop(self, key: Key) -> None:
        with _lock:
            self.values.pop(key, None)
            self.n_bytes -= self._sizes.pop(key, 0)

    def fill(self, key: Key, value: object) -> None:
        """A read that was given up may end after its room has gone."""
        with _lock:
            if key in self._sizes:
                self.values[key] = value

    def forget(self, is_unwanted: Callable[[Key], bool]) -> None:
        with _lock:
            for key in list(filter(is_unwanted, self._sizes)):
                self.drop(key)

    def resize(self, capacity: int) -> None:
        with _lock:
            self.capacity = capacity
            while self.n_bytes > capacity:
                self.drop(next(reversed(self._sizes)))


class BlockMemo:
    """One block's part of a cache, as a ``protocols.Memo``."""

    __slots__ = ("_block", "_cache")

    def __init__(self, cache: Cache, block: int) -> None:
        self._cache, self._block = cache, block

    def get(self, key: str) -> object | None:
        return self._cache.values.get((self._block, key))

    def fits(self, key: str, nbytes: int) -> bool:
        return self._cache.fits((self._block, key), nbytes)

    def keep(self, key: str, value: object, nbytes: int) -> bool:
        with _lock:
            if admitted := self._cache.reserve((self._block, key), nbytes):
                self._cache.values[self._block, key] = value
        return admitted

    def drop(self, key: str) -> None:
        self._cache.drop((self._block, key))


class NoMemo:
    """For a block that is visited once."""

    def get(self, key: str) -> None:
        return None

    def fits(self, key: str, nbytes: int) -> bool:
        return False

    def keep(self, key: str, value: object, nbytes: int) -> bool:
        return False

    def drop(self, key: str) -> None:
        pass
