"""The calls to CuPy. The tests swap this one class for an emulator."""

from __future__ import annotations

import math
import os
import threading
import warnings
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

import cupy
import cupyx
import numpy as np
from numpy.typing import DTypeLike

from daskkm.errors import DeviceMemoryError
from daskkm.kernels.cuda.compiler import Variant, compiled_file, target_name
from daskkm.kernels.cuda.memory import DeviceMemory
from daskkm.protocols import Array

STAGING_BYTES = 8 << 20
PINNED_DOWNLOAD_BYTES = range(1 << 18, 1 << 26)  # below it pinning gains nothing; above, the pool hoards

Kernel = Callable[..., None]
"""Called as ``kernel(n_blocks, n_threads, *arguments, shared_bytes=0)``.

An argument is a device array or None for a pointer, an int for a 64-bit integer, or a float for a double.
"""


@cache
def _load(device_id: int, target: str, variant: Variant, name: str) -> Kernel:
    function = cupy.RawModule(path=str(compiled_file(variant, target))).get_function(name)
    limit = cupy.cuda.Device(device_id).attributes["MaxSharedMemoryPerBlockOptin"]
    function.max_dynamic_shared_size_bytes = limit - function.shared_size_bytes

    def launch(n_blocks: int, n_threads: int, *arguments: Any, shared_bytes: int = 0) -> None:
        function((n_blocks,), (n_threads,), arguments, shared_mem=shared_bytes)

    return launch


@cache
def _properties(device_id: int) -> dict[str, Any]:
    return cupy.cuda.runtime.getDeviceProperties(device_id)


def _pin_outside_pool(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """CuPy's pinned pool rounds up to a power of two, and keeps what is freed."""
    size = math.prod(shape)
    memory = cupy.cuda.PinnedMemory(max(1, size * np.dtype(dtype).itemsize))
    return np.frombuffer(cupy.cuda.PinnedMemoryPointer(memory, 0), dtype, size).reshape(shape)


def _is_pinned(values: np.ndarray) -> bool:
    return cupy.cuda.runtime.pointerGetAttributes(values.ctypes.data).type == cupy.cuda.runtime.memoryTypeHost


class Device:
    """The current GPU. Kernels run on the current stream; ``copy_in`` and ``copy_out`` run beside it.

    Given an older ``architecture``, it runs that one's kernels, which the driver translates.
    """

    def __init__(self, architecture: int | None = None) -> None:
        self._device = cupy.cuda.Device()
        current = cupy.cuda.get_current_stream()
        # Other threads cannot name this thread's default stream, but the legacy stream waits for it.
        self._stream = cupy.cuda.Stream.null if current.ptr == cupy.cuda.Stream.ptds.ptr else current
        self._reader = threading.local()
        self._memory = DeviceMemory()
        self._can_pin = True
        properties = _properties(self._device.id)
        self.name: str = properties["name"].decode()
        self.architecture: int = architecture or 10 * properties["major"] + properties["minor"]
        self.n_multiprocessors: int = properties["multiProcessorCount"]
        self.max_shared_bytes: int = properties["sharedMemPerBlockOptin"]
        self.total_bytes: int = properties["totalGlobalMem"]
        self.shares_host_memory = bool(properties["integrated"])
        self.matmul_may_use_tf32 = any(
            os.environ.get(name, "0") not in ("", "0") for name in ("CUPY_TF32", "NVIDIA_TF32_OVERRIDE")
        )
        self._target = f"compute_{architecture}" if architecture else target_name(self.architecture)
        self.identity: Hashable = (self._device.id, self._target)

    def kernel(self, variant: Variant, name: str) -> Kernel:
        return _load(self._device.id, self._target, variant, name)

    def free_bytes(self) -> int:
        with cupy.cuda.Device(self._device.id):
            return self._memory.free_bytes()

    def reserve(self, nbytes: int) -> None:
        self._memory.reserve(nbytes)

    def give_back(self) -> None:
        with cupy.cuda.Device(self._device.id):
            self._memory.give_back()

    def _allocating(self, function: Callable[..., Array], *arguments: Any) -> Array:
        try:
            with cupy.cuda.using_allocator(self._memory.allocator):
                return function(*arguments)
        except MemoryError as error:  # CuPy's pool and RMM both raise a kind of it
            raise DeviceMemoryError(f"the GPU is full: {error}") from None

    def _pinned(
        self, allocate: Callable[..., np.ndarray], shape: tuple[int, ...], dtype: DTypeLike
    ) -> np.ndarray:
        """Pageable memory once the driver has refused to pin, as it does past a limit under WSL2."""
        if self._can_pin:
            try:
                return allocate(shape, dtype)
            except cupy.cuda.runtime.CUDARuntimeError as error:
                self._can_pin = False
                message = f"the driver pins no more host memory, so copies to the GPU are slower: {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
        return np.empty(shape, dtype)

    def empty(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> Array:
        return self._allocating(cupy.ndarray, shape, dtype)

    def zeros(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> Array:
        array = self.empty(shape, dtype)
        array.data.memset_async(0, array.nbytes)
        return array

    def address(self, array: Array) -> int:
        return array.data.ptr

    def to_device(self, values: Array) -> Array:
        """A C-contiguous array on this device. Host values may be changed as soon as this returns."""
        if isinstance(values, np.ndarray):
            array = self.empty(values.shape, values.dtype)
            array.set(np.ascontiguousarray(values))
            if values.size and _is_pinned(values):  # the driver has taken a copy only of pageable memory
                self.synchronize()
            return array
        with cupy.cuda.Device(self._device.id), self._stream:
            return self._allocating(cupy.asarray, values, None, "C")

    def to_host(self, array: Array) -> np.ndarray:
        """Waits for the kernels queued so far."""
        return array.get(out=self._target_for(array))

    def _target_for(self, array: Array) -> np.ndarray | None:
        if array.nbytes in PINNED_DOWNLOAD_BYTES:
            return self._pinned(cupyx.empty_pinned, array.shape, array.dtype)
        return None

    def all_to_host(self, *arrays: Array) -> list[np.ndarray]:
        """Several arrays for one wait."""
        copies = [
            self._pinned(cupyx.empty_pinned, array.shape, array.dtype)
            if array.nbytes < PINNED_DOWNLOAD_BYTES.stop
            else np.empty(array.shape, array.dtype)
            for array in arrays
        ]
        for array, copy in zip(arrays, copies, strict=True):
            array.get(stream=self._stream, out=copy, blocking=False)
        self.synchronize()
        return copies

    def matmul_transposed(self, left: Array, right: Array, out: Array) -> None:
        """``out = left @ right.T``, in float32."""
        self._allocating(lambda: cupy.matmul(left, right.T, out=out))

    def pinned_empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        with cupy.cuda.Device(self._device.id):
            return self._pinned(_pin_outside_pool, shape, dtype)

    def mark(self) -> Any:
        """A point in the kernels' queue, for a copy to wait for."""
        with cupy.cuda.Device(self._device.id):
            return self._stream.record(cupy.cuda.Event(disable_timing=True))

    def empty_from_any_thread(self, nbytes: int) -> Array:
        """Bytes that kernels queued before the next ``mark`` may still be using."""
        with cupy.cuda.Device(self._device.id), self._stream:
            return self.empty(nbytes, np.uint8)

    def _own_stream(self, after: Any) -> Any:
        if not hasattr(self._reader, "stream"):
            self._reader.stream = cupy.cuda.Stream(non_blocking=True)
        self._reader.stream.wait_event(after)
        return self._reader.stream

    def copy_out(self, array: Array, after: Any) -> np.ndarray:
        """Copy a C-contiguous array on this thread's own stream. Only this thread waits for it."""
        with cupy.cuda.Device(self._device.id):
            return array.get(stream=self._own_stream(after), out=self._target_for(array))

    def copy_in(self, target: Array, values: np.ndarray, after: Any) -> None:
        """Copy C-contiguous host values on this thread's own stream. Only this thread waits for it."""
        with cupy.cuda.Device(self._device.id):
            stream = self._own_stream(after)
            if _is_pinned(values) or not self._can_pin:
                target.data.copy_from_host_async(values.ctypes.data, values.nbytes, stream)
            else:
                self._copy_through_staging(target, values.reshape(-1).view(np.uint8), stream)
            stream.synchronize()

    def _copy_through_staging(self, target: Array, source: np.ndarray, stream: Any) -> None:
        """The driver stages pageable memory too, but for one thread at a time."""
        halves = self._pinned(cupyx.empty_pinned, (2, min(STAGING_BYTES, len(source))), np.uint8)
        for index, start in enumerate(range(0, len(source), STAGING_BYTES)):
            piece, staged = source[start : start + STAGING_BYTES], halves[index % 2]
            staged[: len(piece)] = piece
            stream.synchronize()
            (target.data + start).copy_from_host_async(staged.ctypes.data, len(piece), stream)
        stream.synchronize()

    def synchronize(self) -> None:
        self._stream.synchronize()
