import math

import numpy as np
from cupy import cuda


def empty_pinned(shape, dtype):
    size = math.prod(shape)
    memory = cuda.PinnedMemory(max(1, size * np.dtype(dtype).itemsize))
    return np.frombuffer(cuda.PinnedMemoryPointer(memory, 0), dtype, size).reshape(shape)
