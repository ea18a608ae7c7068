"""Brings blocks to the device beside the running kernels."""

from __future__ import annotations

import threading
from collections import deque
from typing import TYPE_CHECKING, Any

import numpy as np

from daskkm.kernels.cuda.launcher import round_up
from daskkm.protocols import Array

if TYPE_CHECKING:
    from daskkm.kernels.cuda.device import Device

SPARE_BUFFERS = 2  # reusing the buffer just released would make the copy wait for the kernels that read it


class Uploads:
    """A ring of device buffers. Each comes back with a mark in the kernels' queue for its next copy."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._lock = threading.Lock()
        self._free: dict[int, deque[tuple[Array, Any]]] = {}  # by size
        self._lent: dict[int, Array] = {}  # by address

    def upload(self, values: Array, keep: bool) -> Array:
        if not isinstance(values, np.ndarray) or not values.size:
            return self._device.to_device(values)
        values = np.ascontiguousarray(values)
        buffer, mark = self._allocate(values.nbytes) if keep else self._borrow(values.nbytes)
        self._device.copy_in(buffer, values, mark)
        return buffer[: values.nbytes].view(values.dtype).reshape(values.shape)

    def release(self, values: Array) -> None:
        with self._lock:
            buffer = self._lent.pop(self._device.address(values), None)
            if buffer is not None and len(buffer) in self._free:
                self._free[len(buffer)].append((buffer, self._device.mark()))

    def clear(self) -> None:
        with self._lock:
            self._free.clear()
            self._lent.clear()

    def _allocate(self, nbytes: int) -> tuple[Array, Any]:
        return self._device.empty_from_any_thread(nbytes), self._device.mark()

    def _borrow(self, nbytes: int) -> tuple[Array, Any]:
        with self._lock:
            # Blocks of about one size share a ring; their weights get another.
            fitting = (size for size in self._free if nbytes <= size <= 4 * nbytes)
            size = min(fitting, default=round_up(nbytes, 1 << max(0, nbytes.bit_length() - 3)))
            for outgrown in [smaller for smaller in self._free if size // 4 < smaller < size]:
                del self._free[outgrown]
            free = self._free.setdefault(size, deque())
            buffer, mark = free.popleft() if len(free) >= SPARE_BUFFERS else self._allocate(size)
            self._lent[self._device.address(buffer)] = buffer
        return buffer, mark
