"""The CPU back end: the only package that uses Numba."""

from daskkm.kernels.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
