"""The stand-in for ``daskkm.kernels.cuda.device.Device``."""

import math
import threading
import weakref
from collections import Counter
from pathlib import Path

import numpy as np

from daskkm.errors import DeviceMemoryError
from daskkm.kernels.cuda.compiler import SOURCE_FOLDER
from tests.emulator.arrays import Allocation, DeviceArray
from tests.emulator.build import kernel_library
from tests.emulator.launch import CompiledKernel
from tests.emulator.pool import PoolModel

MAX_SHARED_BYTES = {70: 96 << 10, 75: 64 << 10, 80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10}
MAX_SHARED_BYTES |= {100: 227 << 10, 120: 99 << 10}

_kernels = {}


def _contents(array):
    if not isinstance(array, DeviceArray):
        raise TypeError(f"expected a device array, not {type(array).__name__}")
    return array.contents


class _Mark:
    """Work is done as soon as it is queued, so there is nothing to wait for."""


class EmulatedDevice:
    """A small card of the given architecture.

    ``total_bytes`` is its memory, and may be changed at any time. ``source_folder`` replaces the kernels'
    folder. ``seed`` picks the order of blocks, warps and lanes, which differs from launch to launch.
    """

    def __init__(self, architecture=90, *, total_bytes=4 << 30, source_folder=SOURCE_FOLDER, seed=0):
        self.name = f"Emulated sm_{architecture}"
        self.architecture = architecture
        self.n_multiprocessors = 2
        self.max_shared_bytes = MAX_SHARED_BYTES[architecture]
        self.total_bytes = total_bytes
        self.shares_host_memory = False
        self.matmul_may_use_tf32 = False
        self.identity = (self.name, Path(source_folder))

        self.seconds_per_block = 60.0  # of processor time, after which a block counts as hung
        self.launches = Counter()  # by file and kernel name
        self.n_waits = 0  # how often the host has waited for the kernels
        self.uploaded, self.downloaded = [], []  # the bytes of each transfer
        self.launchers = set()  # threads
        self.pool = PoolModel()
        self.peak_bytes = 0
        self._folder = Path(source_folder)
        self._seed = seed
        self._sizes = {}  # of the live allocations

    def kernel(self, variant, name):
        key = (self._folder, variant, name, self.architecture)
        if key not in _kernels:
            _kernels[key] = CompiledKernel(kernel_library(*key), name)
        compiled = _kernels[key]

        def launch(n_blocks, n_threads, *arguments, shared_bytes=0):
            compiled.check_limits(n_blocks, n_threads, shared_bytes, self.max_shared_bytes)
            self.launches[variant.file, name] += 1
            self.launchers.add(threading.current_thread().name)
            seed = (self._seed << 32) + self.launches.total()
            compiled.run(n_blocks, n_threads, arguments, shared_bytes, seed, self.seconds_per_block)

        return launch

    @property
    def used_bytes(self):
        return sum(self._sizes.copy().values())

    def free_bytes(self):
        return max(0, self.total_bytes - self.used_bytes)

    def reserve(self, nbytes):
        self.pool.take(nbytes).is_free = True

    def give_back(self):
        self.pool.free_all_blocks()

    def counts(self):
        """What the device has done so far."""
        return Counter(
            launches=self.launches.total(),
            waits=self.n_waits,
            fresh_allocations=self.pool.n_fresh,
            uploads=len(self.uploaded),
            downloads=len(self.downloaded),
        )

    def empty(self, shape, dtype):
        shape = shape if isinstance(shape, tuple) else (shape,)
        if min(shape, default=0) < 0:
            raise ValueError("negative dimensions are not allowed")
        nbytes = int(math.prod(shape)) * np.dtype(dtype).itemsize
        if nbytes > self.free_bytes():
            raise DeviceMemoryError(f"{self.name}: out of memory allocating {nbytes:,} bytes")
        allocation = Allocation(nbytes)
        self._sizes[id(allocation)] = nbytes
        weakref.finalize(allocation, self._sizes.pop, id(allocation))
        if nbytes:
            weakref.finalize(allocation, setattr, self.pool.take(nbytes), "is_free", True)
        self.peak_bytes = max(self.peak_bytes, self.used_bytes)
        return DeviceArray(allocation, allocation.bytes.view(dtype).reshape(shape))

    def zeros(self, shape, dtype):
        array = self.empty(shape, dtype)
        array.contents[...] = 0
        return array

    def address(self, array):
        return array.address

    def to_device(self, values):
        if not isinstance(values, np.ndarray):
            if _contents(values).flags.c_contiguous:
                return values
            values = values.contents
        else:
            self.uploaded.append(values.nbytes)
        array = self.empty(values.shape, values.dtype)
        array.contents[...] = values
        return array

    def to_host(self, array):
        return self.all_to_host(array)[0]

    def all_to_host(self, *arrays):
        self.n_waits += 1
        self.downloaded += [array.nbytes for array in arrays]
        return [_contents(array).copy() for array in arrays]

    def matmul_transposed(self, left, right, out):
        operands = [_contents(array) for array in (left, right, out)]
        if any(operand.dtype != np.float32 for operand in operands):
            raise TypeError("matmul_transposed takes float32 arrays")
        left, right, out = operands
        with np.errstate(all="ignore"):
            if self.matmul_may_use_tf32:
                left, right = ((part.view(np.int32) & -(1 << 13)).view(np.float32) for part in (left, right))
            np.matmul(left, right.T, out=out)

    def pinned_empty(self, shape, dtype):
        return Allocation(math.prod(shape) * np.dtype(dtype).itemsize).bytes.view(dtype).reshape(shape)

    def mark(self):
        return _Mark()

    def empty_from_any_thread(self, nbytes):
        return self.empty(nbytes, np.uint8)

    def copy_in(self, target, values, after):
        if not isinstance(after, _Mark):
            raise TypeError("copy_in must wait for a mark")
        if not (_contents(target).flags.c_contiguous and values.flags.c_contiguous):
            raise ValueError("copy_in copies contiguous bytes")
        if values.nbytes > target.nbytes:
            raise ValueError(f"copy_in of {values.nbytes} bytes overruns a target of {target.nbytes}")
        self.uploaded.append(values.nbytes)
        target.contents.reshape(-1).view(np.uint8)[: values.nbytes] = values.reshape(-1).view(np.uint8)

    def copy_out(self, array, after):
        if not (isinstance(after, _Mark) and _contents(array).flags.c_contiguous):
            raise TypeError("copy_out copies contiguous bytes, after a mark")
        self.downloaded.append(array.nbytes)
        return array.contents.copy()

    def synchronize(self):
        self.n_waits += 1
