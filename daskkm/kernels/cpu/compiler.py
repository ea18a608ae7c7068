"""What the processor offers, and how kernels are compiled for it and cached."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numba import njit
from numba.core.registry import cpu_target
from numpy.typing import DTypeLike

from daskkm.kernels.cpu.compiling import holding_signals

# Numba keys its disk cache by the same three values, so code for one processor never runs on another.
_triple, CPU_NAME, _features = cpu_target.target_context.codegen().magic_tuple()
_enabled = {feature[1:] for feature in _features.split(",") if feature.startswith("+")}

# A panel is PANEL_REGISTERS registers tall. Its sums for six centres must leave a few registers free.
if "avx512f" in _enabled:
    VECTOR_UNIT, REGISTER_BYTES, PANEL_REGISTERS = "avx512", 64, 4
elif "avx2" in _enabled:
    VECTOR_UNIT, REGISTER_BYTES, PANEL_REGISTERS = "avx2", 32, 2
else:
    VECTOR_UNIT, REGISTER_BYTES, PANEL_REGISTERS = "128-bit", 16, 4
HAS_FMA = "fma" in _enabled or _triple.startswith(("aarch64", "arm64"))
HAS_MASKED_LOADS = REGISTER_BYTES > 16
HAS_PAIR_PRODUCTS = ("avx512bw" if VECTOR_UNIT == "avx512" else "avx2") in _enabled
HAS_VNNI = VECTOR_UNIT == "avx512" and "avx512vnni" in _enabled
SUMS_BYTES_IN_HALVES = HAS_PAIR_PRODUCTS and not HAS_VNNI
CACHE_LINE = 64
SLAB_VALUES = 2**16

_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_DIGEST = hashlib.sha256(_SOURCES).hexdigest()[:8]

# Kernels allocate nothing, so they need no reference counts: those are atomic, and slow in inner loops.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}
_UNWRAPPED: dict[str, Any] = _OPTIONS | {"no_cpython_wrapper": True}


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls: on first use, without the GIL, and cached on disk."""
    # Numba notices edits to a kernel's own file only, and not to what the kernel calls.
    function.__qualname__ += f"_{_DIGEST}"
    try:
        compiled = njit(nogil=True, cache=True, **_OPTIONS)(function)
    except RuntimeError:  # no cache folder is writable, as in a read-only container
        compiled = njit(nogil=True, **_OPTIONS)(function)
    compiled.compile = holding_signals()(compiled.compile)
    return compiled


def routine(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call."""
    return njit(**_UNWRAPPED)(function)


def inlined(function: Callable[..., Any]) -> Any:
    """A routine for inner loops."""
    return njit(forceinline=True, **_UNWRAPPED)(function)


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def slabs(table: np.ndarray, times: int = 1) -> Iterator[slice]:
    """Runs of rows that are small enough for NumPy's temporary arrays not to matter."""
    step = max(1, times * SLAB_VALUES // table.shape[1])
    return (slice(start, start + step) for start in range(0, len(table), step))


def aligned_zeros(shape: tuple[int, int], dtype: DTypeLike) -> np.ndarray:
    """An array that starts on a cache line, so that a vector access touches one line and not two."""
    nbytes = shape[0] * shape[1] * np.dtype(dtype).itemsize
    memory = np.zeros(nbytes + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % CACHE_LINE)


def read_only(values: np.ndarray, dtype: DTypeLike | None = None) -> np.ndarray:
    """Numba compiles anew for each combination of array flags, so inputs all get the same ones."""
    view = np.require(values, dtype, ["C", "A", "E"]).view()
    view.flags.writeable = False
    return view
