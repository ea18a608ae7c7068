"""Finds kernels by file, name and types, and the values that all launch code passes around."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from daskkm.kernels.cuda.compiler import Variant
from daskkm.protocols import Array

if TYPE_CHECKING:
    from daskkm.kernels.cuda.device import Device, Kernel

THREADS = 256
N_BLOCK_COUNTERS = 3  # enum Counter in common.cuh; the counters of candidate lists follow them


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def row_lanes(n_features: int) -> int:
    """How many lanes share a row: a power of two, with about eight features each."""
    return min(32, 1 << (n_features // 16).bit_length())


@dataclass(eq=False)
class DeviceCenters:
    """Centres on the device."""

    host: np.ndarray  # those of a start may be on the device too
    values: Array  # in the narrowest float type that holds both them and the rows
    operands: Any = None  # their form in a matrix product, made when first needed


class Launcher:
    """A device, with its kernels compiled as they are asked for."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._kernels: dict[tuple[Any, ...], Kernel] = {}

    def kernel(
        self, file: str, name: str, stored: np.dtype | None = None, real: np.dtype | None = None, **sizes: int
    ) -> Kernel:
        key = (file, name, stored, real, *sizes.values())
        if key not in self._kernels:
            types = {"STORED": stored, "REAL": real}
            defines = {macro: f"{t.kind}{8 * t.itemsize}" for macro, t in types.items() if t is not None}
            self._kernels[key] = self.device.kernel(Variant(file, (*defines.items(), *sizes.items())), name)
        return self._kernels[key]

    def strided_grid(self, most_useful: int) -> int:
        """Thread blocks for a kernel that strides over work whose amount only the device knows."""
        return min(most_useful, 8 * self.device.n_multiprocessors)
