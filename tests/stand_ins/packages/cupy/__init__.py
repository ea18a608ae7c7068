"""CuPy's arrays, over the emulator's memory."""

import ctypes
import math
from dataclasses import dataclass

import numpy as np

from cupy import cuda
from tests.emulator.arrays import Allocation, DeviceArray


@dataclass
class _Pointer:
    ptr: int

    def __add__(self, offset):
        return _Pointer(self.ptr + offset)

    def memset_async(self, value, size):
        ctypes.memset(self.ptr, value, size)

    def copy_from_host_async(self, source, size, stream):
        ctypes.memmove(self.ptr, source, size)


class _Array(DeviceArray):
    @property
    def data(self):
        return _Pointer(self.address)

    @property
    def T(self):
        return _Array(self.allocation, self.contents.T)

    def set(self, values):
        self.contents[...] = values

    def get(self, stream=None, out=None, blocking=True):
        out = np.empty(self.shape, self.dtype) if out is None else out
        assert (out.shape, out.dtype) == (self.shape, self.dtype)
        assert self.flags.c_contiguous or stream is None  # CuPy would first copy it, on the current stream
        out[...] = self.contents
        return out


def ndarray(shape, dtype):
    nbytes = int(math.prod(np.atleast_1d(shape))) * np.dtype(dtype).itemsize
    memory, allocation = cuda.get_allocator()(nbytes), Allocation(nbytes)
    allocation.memory = memory
    return _Array(allocation, allocation.bytes.view(dtype).reshape(shape))


empty = ndarray


def asarray(values, dtype=None, order=None):
    if isinstance(values, _Array) and values.contents.flags.c_contiguous:
        return values
    array = ndarray(values.shape, values.dtype)
    array.set(getattr(values, "contents", values))
    return array


def get_default_memory_pool():
    return cuda.default_pool


def matmul(left, right, out):
    np.matmul(left.contents, right.contents, out=out.contents)
