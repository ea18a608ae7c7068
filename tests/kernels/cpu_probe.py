"""Checks every CPU kernel against the oracle, in a process of its own, and prints a digest of the results."""

import ctypes
import hashlib
import json
import mmap

import numpy as np
from numba.core import event
from numpy.testing import assert_array_equal

from daskkm import KMeans
from daskkm.kernels.cpu import CpuBackend
from daskkm.protocols import Preparation, Rows
from tests.kernels.backend_checks import DictMemo, assert_same_bits, check_block, noise
from tests.kernels.test_backends_seeding import check_moments, greedy_problem, plain_greedy
from tests.kernels.test_cpu_search import spectrum

PROT_NONE = 0


def before_a_guard_page(values):
    """A copy that cannot be read past its end without a crash."""
    size = -(-values.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    guard = ctypes.c_void_p(memory.ctypes.data + size)
    assert ctypes.CDLL(None).mprotect(guard, mmap.PAGESIZE, PROT_NONE) == 0
    copy = memory[size - values.nbytes : size].view(values.dtype).reshape(values.shape)
    copy[:] = values
    return copy


def results(backend):
    for dtype in ("float32", "float64"):
        for shape in [(1501, 2, 600), (203, 3, 9), (401, 19, 70), (67, 301, 3), (131, 130, 200)]:
            for gap in (0, 1e4):
                values, centers = noise(*shape, dtype, offset=100)
                values[::2] += gap
                centers[::2] += gap
                values[7, 1], centers[-1] = np.nan, centers[0]
                values, memo = before_a_guard_page(values), DictMemo()
                rows = Rows(values, np.random.default_rng(0).random(len(values)))
                for _ in range(2):
                    totals = check_block(backend, values, centers, rows.weights)
                    assert_same_bits(
                        backend.step(rows, backend.load_centers(centers, values.dtype), memo), totals
                    )
                    yield from (totals.sums, totals.inertia)
                    centers[1] = values[3]
                check_moments(backend, values, rows.weights)
                yield backend.moments(rows).squared_deviations
                yield backend.draw(rows, None, 1, 0, len(values), np.inf).offsets
        pool, *problem = greedy_problem(333, 11, 9, 5, dtype=dtype)
        chosen = backend.greedy(before_a_guard_page(pool), *problem, 0.0)
        assert_array_equal(chosen, plain_greedy(pool, *problem, 0.0))
    values, centers = spectrum(700, 150, 300, 2)
    yield check_block(
        backend, before_a_guard_page(values), np.repeat(centers, 5, axis=0)
    ).sums  # by 8-bit heads
    yield (
        KMeans(130, init="hierarchical", max_iter=0, random_state=0, backend="cpu")
        .fit(values)
        .cluster_centers_
    )
    yield check_block(backend, *noise(99, 21, 8, "float16"), None, Preparation(unit_norm=True)).sums


if __name__ == "__main__":
    backend = CpuBackend()
    with event.install_recorder("numba:compile") as recorder:
        digest = hashlib.sha256(b"".join(np.asarray(result).tobytes() for result in results(backend)))
    print(json.dumps(backend.describe() | {"digest": digest.hexdigest(), "n_compiled": len(recorder.buffer)}))
