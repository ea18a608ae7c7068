"""Checks a launch against the kernel's signature and the card's limits, and runs it."""

import ctypes
import struct
import subprocess
import threading
from functools import cache

import numpy as np

from tests.emulator.arrays import GUARD_BYTES, DeviceArray
from tests.emulator.build import runtime_library

MAX_STATIC_SHARED_BYTES = 48 << 10
_one_launch_at_a_time = threading.Lock()


class LaunchError(Exception):
    """A card would refuse the launch, or misread its arguments."""


class KernelFault(Exception):
    """A kernel did something that on a card is an error, a hang or undefined."""


class _Description(ctypes.Structure):
    _fields_ = (
        ("call", ctypes.c_uint64),
        ("static_begin", ctypes.c_uint64),
        ("static_end", ctypes.c_uint64),
        ("architecture", ctypes.c_int),
        ("max_threads", ctypes.c_int),
        ("signature", ctypes.c_char * 512),
    )


class _Fault(ctypes.Structure):
    _fields_ = (
        ("message", ctypes.c_char * 1024),
        ("address", ctypes.c_uint64),
        ("instruction", ctypes.c_uint64),
    )


@cache
def _runtime_launch():
    launch = ctypes.CDLL(str(runtime_library())).launch
    pointer, count = ctypes.c_void_p, ctypes.c_uint
    launch.argtypes = [pointer, count, count, count, pointer, ctypes.c_uint64, ctypes.c_double, pointer]
    launch.restype = ctypes.c_bool
    return launch


def _holds(dtype, kind, size):
    """Kernels keep float16 as its bits, and need unsigned counters for atomicAdd."""
    if dtype == np.float16:
        return (kind, size) == ("u", 2)
    return dtype.itemsize == size and (dtype.kind == kind or (size >= 4 and {dtype.kind, kind} == {"i", "u"}))


def _pack_pointer(argument, kind, size):
    if argument is None:
        return bytes(8)
    if not isinstance(argument, DeviceArray):
        raise LaunchError(f"must be a device array or None, not {type(argument).__name__}")
    if not argument.contents.flags.c_contiguous:
        raise LaunchError("is not contiguous")
    if not argument.dtype.isnative or (kind != "V" and not _holds(argument.dtype, kind, size)):
        raise LaunchError(f"points to {kind}{size}, but the array holds {argument.dtype}")
    if argument.address % size:
        raise LaunchError(f"is not aligned to {size} bytes")
    return struct.pack("Q", argument.address)


def _pack_number(argument, kind, size):
    """CuPy passes a Python int as int64, a float as double, and a NumPy scalar as it is."""
    if type(argument) is int and not -(2**63) <= argument < 2**63:
        raise LaunchError(f"is {argument}, which does not fit int64")
    value = np.asarray(argument) if isinstance(argument, int | float | np.generic) else None
    if value is None or not _holds(value.dtype, kind, size):
        raise LaunchError(f"is {kind}{size}, but got {type(argument).__name__}")
    return value.tobytes().ljust(8, b"\0")


class CompiledKernel:
    def __init__(self, path, name):
        self.name, self._path = name, path
        self._library = ctypes.CDLL(str(path))
        self._description = _Description()
        self._library.describe_kernel(ctypes.byref(self._description))
        self._parameters = list(struct.iter_unpack("ccB", self._description.signature))
        self.static_shared_bytes = self._description.static_end - self._description.static_begin

    def check_limits(self, n_blocks, n_threads, shared_bytes, max_shared_bytes):
        limits = (
            ("blocks", n_blocks, 1, 2**31 - 1),
            ("threads", n_threads, 1, min(1024, self._description.max_threads)),
            ("static shared bytes", self.static_shared_bytes, 0, MAX_STATIC_SHARED_BYTES),
            ("dynamic shared bytes", shared_bytes, 0, max_shared_bytes - self.static_shared_bytes),
        )
        for what, count, least, most in limits:
            if not isinstance(count, int | np.integer) or not least <= count <= most:
                raise LaunchError(f"{self.name} takes {least} to {most} {what}, not {count!r}")

    def _pack(self, arguments):
        if len(arguments) != len(self._parameters):
            raise LaunchError(f"{self.name} takes {len(self._parameters)} arguments, not {len(arguments)}")
        packed = b""
        for index, (passing, kind, size) in enumerate(self._parameters):
            try:
                pack = _pack_pointer if passing == b"*" else _pack_number
                packed += pack(arguments[index], kind.decode(), size)
            except LaunchError as error:
                raise LaunchError(f"{self.name}: argument {index} {error}") from None
        return packed

    def run(self, n_blocks, n_threads, arguments, shared_bytes, seed, seconds_per_block):
        packed, fault = self._pack(arguments), _Fault()
        arrays = {index: array for index, array in enumerate(arguments) if isinstance(array, DeviceArray)}
        with _one_launch_at_a_time:
            finished = _runtime_launch()(
                ctypes.byref(self._description),
                *(int(n_blocks), int(n_threads), int(shared_bytes)),
                *(packed, seed, seconds_per_block, ctypes.byref(fault)),
            )
        if not finished:
            raise KernelFault(f"{self.name}: {fault.message.decode()}{self._locate(fault, arrays)}")
        for index, array in arrays.items():
            if array.allocation.is_overrun:
                raise KernelFault(f"{self.name}: out-of-bounds write beside argument {index}, {array}")

    def _locate(self, fault, arrays):
        """The argument and the source lines that a bad access belongs to."""
        text = ""
        for index, array in arrays.items():
            offset = fault.address - array.allocation.address
            if -GUARD_BYTES <= offset < len(array.allocation.bytes) + GUARD_BYTES:
                text += f", at byte {fault.address - array.address} of argument {index}, {array}"
        if fault.instruction:
            library = (ctypes.c_uint64 * 4)()  # a Dl_info, whose second field is the base address
            ctypes.CDLL(None).dladdr(ctypes.c_void_p(self._description.call), library)
            command = ["addr2line", "-ise", self._path, hex((fault.instruction - library[1]) % 2**64)]
            lines = subprocess.run(command, capture_output=True, text=True).stdout.split()
            text += "".join(f", in {line}" for line in lines if ".cu" in line)
        return text
