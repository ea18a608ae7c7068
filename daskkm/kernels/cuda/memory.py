"""Which allocator a job takes device memory from, and how much that can still give."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any

import cupy

_RMM_POOLS = ("PoolMemoryResource", "ArenaMemoryResource", "CudaAsyncMemoryResource")


@cache
def _own_pool() -> cupy.cuda.MemoryPool:
    """It lasts as long as the process, since CuPy never frees the split blocks of a pool that is gone."""
    return cupy.cuda.MemoryPool()


def _rmm_resources(allocator: object) -> Iterator[Any]:
    """If the allocator is RMM's: the current resource, and those that it draws on."""
    if allocator is not getattr(sys.modules.get("rmm.allocators.cupy"), "rmm_cupy_allocator", None):
        return
    resource = sys.modules["rmm"].mr.get_current_device_resource()
    yield resource
    while hasattr(resource, "get_upstream"):
        yield (resource := resource.get_upstream())


class DeviceMemory:
    """The allocator that CuPy uses now. Its methods act on the current device.

    Importing cuDF or cuML moves CuPy to RMM, whose default is a bare cudaMalloc and a cudaFree that waits for
    the device. A pool of our own takes the place of that one.
    """

    def __init__(self) -> None:
        self.allocator = cupy.cuda.get_allocator()
        self._rmm = {type(resource).__name__: resource for resource in _rmm_resources(self.allocator)}
        if self._rmm and not self._rmm.keys() & _RMM_POOLS:
            self.allocator, self._rmm = _own_pool().malloc, {}
        owner = getattr(self.allocator, "__self__", None)
        self._pool = owner if isinstance(owner, cupy.cuda.MemoryPool) else None
        self._held_before = self._pool.total_bytes() if self._pool else 0

    def free_bytes(self) -> int:
        free = cupy.cuda.runtime.memGetInfo()[0]
        if self._pool:
            free += self._pool.free_bytes()
            limit = self._pool.get_limit()
            return max(0, min(free, limit - self._pool.used_bytes())) if limit else free
        if rmm_pool := self._rmm.get("PoolMemoryResource"):
            free += max(0, rmm_pool.pool_size() - self._used_of_rmm())
        return free

    def _used_of_rmm(self) -> int:
        """RMM counts only through an adaptor. Without one, the cache shrinks when the pool is full."""
        if tracker := self._rmm.get("TrackingResourceAdaptor"):
            return tracker.get_allocated_bytes()
        if statistics := self._rmm.get("StatisticsResourceAdaptor"):
            return statistics.allocation_counts.current_bytes
        return 0

    def reserve(self, nbytes: int) -> None:
        """Have a CuPy pool hold so many idle bytes in one piece, if there is room."""
        if self._pool:
            with suppress(MemoryError):
                self._pool.malloc(nbytes)

    def give_back(self) -> None:
        """Return a CuPy pool's idle blocks to the driver, if the job made the pool grow."""
        if self._pool and self._pool.total_bytes() > self._held_before:
            self._pool.free_all_blocks()
