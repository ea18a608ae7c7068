"""CuPy's allocators, and a driver whose state the tests set and read through ``card``."""

import ctypes
import os
import threading
import weakref
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import numpy as np

from tests.emulator.pool import PoolModel

card = SimpleNamespace(
    name="NVIDIA H100", architecture=90, count=1, total=2 << 30, integrated=0, driver_error=None, can_pin=True
)
card.used = card.n_frees = 0


class CUDARuntimeError(RuntimeError):
    pass


def _count_devices():
    if card.driver_error:
        raise CUDARuntimeError(card.driver_error)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return card.count if visible is None else len(list(filter(None, visible.split(","))))


def _properties(device_id):
    return {
        "name": card.name.encode(),
        "major": card.architecture // 10,
        "minor": card.architecture % 10,
        "multiProcessorCount": 2,
        "sharedMemPerBlockOptin": 227 << 10,
        "totalGlobalMem": card.total,
        "integrated": card.integrated,
    }


_pinned = weakref.WeakSet()


def _attributes(address):
    is_pinned = any(0 <= address - memory.ptr < len(memory.bytes) for memory in list(_pinned))
    return SimpleNamespace(type=int(is_pinned))


runtime = SimpleNamespace(
    CUDARuntimeError=CUDARuntimeError,
    getDevice=lambda: 0,
    getDeviceCount=_count_devices,
    getDeviceProperties=_properties,
    memGetInfo=lambda: (card.total - card.used, card.total),
    memoryTypeHost=1,
    pointerGetAttributes=_attributes,
)


class Memory:
    """Calls ``free`` when nothing holds it any more."""

    def __init__(self, free):
        weakref.finalize(self, free)


def driver_malloc(size):
    if size > card.total - card.used:
        raise MemoryError("out of memory")
    card.used += size

    def free():
        card.used -= size
        card.n_frees += 1  # each waits for the device

    return Memory(free)


class MemoryPool(PoolModel):
    def __init__(self):
        super().__init__()
        self._limit = int(os.environ.get("CUPY_GPU_MEMORY_LIMIT", 0))
        self._charged = 0

    def _charge(self):
        total = self.total_bytes()
        card.used, self._charged = card.used + total - self._charged, total
        return card.used <= card.total and (not self._limit or total <= self._limit)

    def malloc(self, size):
        for _ in range(2):  # a full pool gives up its idle blocks, and tries again
            piece = self.take(size)
            if self._charge():
                return Memory(lambda piece=piece: setattr(piece, "is_free", True))
            piece.is_free = True
            self.free_all_blocks()
        raise MemoryError("out of memory")

    def free_all_blocks(self):
        super().free_all_blocks()
        self._charge()

    def free_bytes(self):
        return self.total_bytes() - self.used_bytes()

    def get_limit(self):
        return self._limit


default_pool = MemoryPool()
_allocator, _of_thread = default_pool.malloc, threading.local()


def set_allocator(allocator):
    global _allocator
    _allocator = allocator or driver_malloc


def get_allocator():
    return getattr(_of_thread, "allocator", None) or _allocator


@contextmanager
def using_allocator(allocator):
    before, _of_thread.allocator = getattr(_of_thread, "allocator", None), allocator
    try:
        yield
    finally:
        _of_thread.allocator = before


class PinnedMemory:
    def __init__(self, size):
        if not card.can_pin:
            raise CUDARuntimeError("cudaErrorMemoryAllocation: out of memory")
        self.bytes = np.empty(size, np.uint8)
        self.ptr = self.bytes.ctypes.data
        _pinned.add(self)


def PinnedMemoryPointer(memory, offset):
    buffer = (ctypes.c_char * len(memory.bytes)).from_buffer(memory.bytes)
    buffer.memory = memory
    return buffer


class Device(nullcontext):
    id = 0


class Stream(nullcontext):
    """Work is done as soon as it is queued."""

    def __init__(self, non_blocking=False, ptr=7):
        super().__init__()
        self.ptr = ptr

    def record(self, event):
        return event

    def wait_event(self, event):
        pass

    def synchronize(self):
        pass


Stream.null, Stream.ptds = Stream(ptr=0), Stream(ptr=2)
Event = SimpleNamespace


def get_current_stream():
    return Stream.null
