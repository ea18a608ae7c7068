"""What is particular to the CPU kernels: their floors, tiers, memory, cache and instruction sets."""

import json
import os
import platform
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from daskkm.kernels.cpu import CpuBackend, compiler, greedy
from daskkm.kernels.cpu.scan import difference_targets, empty_proposals, expansion_targets, scan_panels
from daskkm.protocols import Preparation, Rows
from tests import oracle
from tests.kernels.backend_checks import DictMemo, check_block, noise, step_totals
from tests.kernels.test_backends_seeding import greedy_problem, plain_greedy


@pytest.mark.parametrize("make_targets", [expansion_targets, difference_targets])
@pytest.mark.parametrize("n_features", [1, 6, 100, 2000])
@pytest.mark.parametrize("kind", ["noise", "groups", "equal features", "subnormal squares"])
def test_floors_lie_under_the_true_distances(kind, n_features, make_targets):
    values, centers = noise(500, n_features, 70)
    if kind == "groups":
        values[::2] += 300
        centers[::3] += 300
    elif kind == "equal features":  # the roundings of a sum then add up, and do not cancel
        values[:], centers[:] = values[:, :1], centers[:, :1]
    elif kind == "subnormal squares":
        values, centers = values * np.float32(1e-22), centers * np.float32(1e-22)
    found, everyone = empty_proposals(len(values), n_features, values.dtype), np.arange(len(values))
    scan_panels(compiler.read_only(values), everyone, len(values), make_targets(centers), found)

    distances = oracle.squared_distances(values, centers)
    assert (found.lowest[everyone] <= distances.min(axis=1)).all()
    distances[everyone, found.labels[everyone]] = np.inf
    assert (found.lower_bounds[everyone] <= distances.min(axis=1)).all()
    if kind == "noise":
        assert np.median(found.lower_bounds[everyone] / distances.min(axis=1)) > 0.999


@pytest.mark.parametrize("shape", [(6000, 6, 200), (6000, 64, 100), (3000, 500, 3)], ids=str)
@pytest.mark.parametrize("kind", ["centred", "offset", "two groups", "far centre", "tiny", "huge"])
def test_hard_data_is_scanned_once_and_seldom_rechecked(kind, shape):
    scale = {"tiny": 1e-30, "huge": 1e30}.get(kind, 1)
    values, centers = noise(*shape, offset=1000 * (kind == "offset"), scale=scale)
    if kind == "two groups":
        values[::2] += 1000
        centers[::2] += 1000
    elif kind == "far centre":
        centers[0] = 1e12
    backend = CpuBackend(prune=False)
    assert step_totals(backend, values, centers).n_rechecked < 0.01 * len(values)
    assert backend.pairs_scanned < 1.05 * len(values) * len(centers)


def test_rows_in_doubt_are_counted():
    assert step_totals(CpuBackend(), np.float32([[1], [0], [1]]), np.float32([[0], [2]])).n_rechecked == 2


def test_very_wide_rows():
    check_block(CpuBackend(), *noise(5, 2**16 + 3, 20))


def test_rows_that_are_not_aligned():
    values, centers = noise(100, 5, 7)
    unaligned = np.frombuffer(b"\0" + values.tobytes(), values.dtype, offset=1).reshape(values.shape)
    check_block(CpuBackend(), unaligned, centers)


def test_rows_of_another_width_are_refused():
    backend, (values, centers) = CpuBackend(), noise(10, 5, 3)
    with pytest.raises(ValueError, match="5 features of float32 met 4 features"):
        backend.step(Rows(values[:, :4].copy()), backend.load_centers(centers, values.dtype))


def test_a_pool_too_large_to_keep_transposed(monkeypatch):
    monkeypatch.setattr(greedy, "MOST_PACKED_BYTES", 0)
    problem = greedy_problem(500, 21, 12, 5)
    assert_array_equal(CpuBackend().greedy(*problem, 0.0), plain_greedy(*problem, 0.0))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["uint8", "float32", "float64"])
@pytest.mark.parametrize(
    "shape", [(100_000, 2, 600), (4000, 1000, 3), (3000, 128, 2000), (50_000, 20, 50)], ids=str
)
def test_allocation_keeps_to_the_stated_workspace(shape, dtype):
    values, centers = noise(*shape, dtype, offset=100, scale=10)
    rows, backend = Rows(values, None, Preparation(nodata=0.0)), CpuBackend()

    def work():
        memo = DictMemo()
        for move in (0, 1e-3):
            loaded = backend.load_centers(centers + move, values.dtype)
            backend.step(rows, loaded, memo)
        backend.moments(rows)
        backend.draw(rows, backend.nearest(rows, loaded, None), 0, 0, 1000, np.inf)

    work()  # compiling allocates too
    backend.close()
    tracemalloc.start()
    try:
        work()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    partial = 8 * shape[2] * (shape[1] + 2)
    laid_out = backend.centers_bytes(*shape[1:], values.dtype)
    # The test itself holds the moved centres, and the set that was loaded before.
    assert (
        peak - 2 * centers.nbytes <= backend.workspace_bytes(*shape, values.dtype) + laid_out + partial < 40e6
    )


def probe(**environment):
    command = [sys.executable, "-m", "tests.kernels.cpu_probe"]
    root = Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def native():
    return probe()


@pytest.mark.slow
def test_compiled_code_is_reused_from_disk(native):
    assert probe()["n_compiled"] == 0


@pytest.mark.skipif(platform.machine() != "x86_64" or compiler.VECTOR_UNIT == "128-bit", reason="needs AVX2")
@pytest.mark.slow
def test_avx2_gives_the_same_bits(native):
    narrow = probe(NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx,+avx2,+fma")
    assert narrow["kernels"] == "avx2"
    assert narrow["digest"] == native["digest"]


@pytest.mark.slow
def test_the_narrowest_vectors_are_exact():
    """These are the widths and loads that Arm uses. On x86 they also lack a fused multiply-add."""
    assert probe(NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="")["kernels"] == "128-bit"
