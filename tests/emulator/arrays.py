"""Device memory between guard pages, and arrays that allow no more than CuPy's do."""

import ctypes
import mmap

import numpy as np

POISON = 0x7FF7  # repeated, it is NaN in every float type and a wild index in every integer one
GUARD_BYTES = 1 << 20
ALIGNMENT = 16  # the most that any instruction needs

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class Allocation:
    """Poisoned bytes that end as near a guard as alignment allows. Poison fills the rest of their pages."""

    def __init__(self, nbytes):
        usable = nbytes + -nbytes % mmap.PAGESIZE
        mapping = np.frombuffer(mmap.mmap(-1, usable + 2 * GUARD_BYTES, flags=mmap.MAP_PRIVATE), np.uint8)
        for guard in (mapping[:GUARD_BYTES], mapping[-GUARD_BYTES:]):
            if _mprotect(guard.ctypes.data, GUARD_BYTES, 0):
                raise OSError("mprotect failed")
        pages = mapping[GUARD_BYTES:-GUARD_BYTES]
        pages.view(np.uint16)[:] = POISON
        start = (usable - nbytes) // ALIGNMENT * ALIGNMENT
        self.address = mapping.ctypes.data + GUARD_BYTES + start
        self.bytes = pages[start : start + nbytes]
        self._margins = pages[:start], pages[start + nbytes :]
        self._poison = self._read_margins()

    def _read_margins(self):
        return [margin.tobytes() for margin in self._margins]

    @property
    def is_overrun(self):
        return self._read_margins() != self._poison


class DeviceArray:
    """A view of an allocation. It has no arithmetic: every computation must be a kernel's."""

    __array_ufunc__ = None

    def __init__(self, allocation, contents):
        self.allocation = allocation
        self.contents = contents  # a NumPy view, for the emulator and its tests alone
        self.shape, self.dtype, self.ndim = contents.shape, contents.dtype, contents.ndim
        self.flags, self.strides = contents.flags, contents.strides
        self.size, self.nbytes, self.itemsize = contents.size, contents.nbytes, contents.itemsize

    @property
    def address(self):
        """CuPy gives an empty allocation a null pointer."""
        return self.contents.ctypes.data if len(self.allocation.bytes) else 0

    @property
    def __cuda_array_interface__(self):
        return {**self.contents.__array_interface__, "data": (self.address, False), "stream": None}

    def __len__(self):
        return len(self.contents)

    def __getitem__(self, key):
        key = key if isinstance(key, tuple) else (key,)
        if not all(part is None or isinstance(part, int | np.integer | slice) for part in key):
            raise TypeError("only basic indexing is emulated")
        return type(self)(self.allocation, self.contents[(*key, ...)])

    def __setitem__(self, key, values):
        """A copy within the device."""
        self[key].contents[...] = values.contents

    def view(self, dtype):
        return type(self)(self.allocation, self.contents.view(dtype))

    def reshape(self, *shape):
        reshaped = self.contents.reshape(*shape)
        if self.size and not np.may_share_memory(reshaped, self.contents):
            raise ValueError("this reshape would copy")
        return type(self)(self.allocation, reshaped)

    def _refuse(self, *args, **kwargs):
        raise TypeError("a device array reaches the host only through to_host")

    __array__ = __array_function__ = __reduce__ = __bool__ = __iter__ = __eq__ = _refuse

    def __repr__(self):
        return f"DeviceArray({self.shape}, {self.dtype})"
