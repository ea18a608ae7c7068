"""The real ``Device`` beside CuPy's and RMM's allocators: with stand-ins for them, and on a GPU."""

import gc
import warnings
from importlib import import_module

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from daskkm import KMeans
from daskkm.engine import blocks, open_engine
from daskkm.errors import DeviceMemoryError, InputError
from daskkm.kernels import resolve_backend
from daskkm.kernels.cuda import compiler, why_unavailable
from daskkm.kernels.cuda.backend import CudaBackend
from daskkm.protocols import Rows
from tests import oracle, stand_ins
from tests.emulator import EmulatedDevice
from tests.engine.helpers import Stored
from tests.kernels.backend_checks import check_block, noise

MB = 1 << 20
VALUES, CENTERS = noise(400, 3, 41)


@pytest.fixture
def stand_in_cupy(monkeypatch):
    with stand_ins.installed():
        emulated, device = EmulatedDevice(), import_module("daskkm.kernels.cuda.device")
        monkeypatch.setattr(device, "_load", lambda _, __, variant, name: emulated.kernel(variant, name))
        monkeypatch.setattr("daskkm.kernels.cuda.backend._fallbacks", {(0, "sm_90a"): None})
        yield import_module("cupy")


@pytest.fixture(
    params=[pytest.param("stand-in", marks=pytest.mark.emulated), pytest.param("gpu", marks=pytest.mark.gpu)]
)
def cupy(request):
    cupy = request.getfixturevalue("stand_in_cupy") if request.param == "stand-in" else import_module("cupy")
    allocator = cupy.cuda.get_allocator()
    yield cupy
    cupy.cuda.set_allocator(allocator)


@pytest.fixture
def rmm(cupy):
    """As importing cuDF leaves things."""
    rmm = pytest.importorskip("rmm")
    resource = rmm.mr.get_current_device_resource()
    cupy.cuda.set_allocator(import_module("rmm.allocators.cupy").rmm_cupy_allocator)
    yield rmm
    rmm.mr.set_current_device_resource(resource)


def open_backend():
    return CudaBackend(import_module("daskkm.kernels.cuda.device").Device(), fused=True)


def test_where_rmm_has_no_pool_a_step_uses_one_of_ours(cupy, rmm):
    counted = rmm.mr.StatisticsResourceAdaptor(rmm.mr.CudaMemoryResource())
    rmm.mr.set_current_device_resource(counted)
    backend = open_backend()
    rows = backend.upload(VALUES)
    check_block(backend, VALUES, CENTERS)
    assert counted.allocation_counts.current_bytes == 0
    theirs = cupy.empty(1024, np.uint8)  # the user's own arrays still come from RMM
    assert counted.allocation_counts.current_bytes == theirs.nbytes < rows.nbytes


@pytest.mark.emulated
def test_beside_cudf_a_step_frees_nothing_to_the_driver(stand_in_cupy):
    stand_in_cupy.cuda.set_allocator(import_module("rmm.allocators.cupy").rmm_cupy_allocator)
    check_block(open_backend(), VALUES, CENTERS)
    assert stand_in_cupy.cuda.card.n_frees == 0


@pytest.mark.parametrize("adaptor", ["TrackingResourceAdaptor", "StatisticsResourceAdaptor"])
def test_only_the_unused_part_of_an_rmm_pool_is_free(cupy, rmm, adaptor):
    pool = rmm.mr.PoolMemoryResource(rmm.mr.CudaMemoryResource(), initial_pool_size=64 * MB)
    rmm.mr.set_current_device_resource(getattr(rmm.mr, adaptor)(pool))
    backend = open_backend()
    held = cupy.empty(40 * MB, np.uint8), backend.upload(np.zeros(8 * MB, np.uint8))
    in_pool = backend.free_device_bytes() - cupy.cuda.runtime.memGetInfo()[0]
    assert in_pool == 64 * MB - sum(array.nbytes for array in held)


def test_cupys_limit_bounds_what_is_free(cupy, monkeypatch):
    monkeypatch.setenv("CUPY_GPU_MEMORY_LIMIT", str(24 * MB))
    cupy.cuda.set_allocator(cupy.cuda.MemoryPool().malloc)
    backend, held = open_backend(), cupy.empty(16 * MB, np.uint8)
    assert backend.free_device_bytes() == 24 * MB - held.nbytes
    with pytest.raises(DeviceMemoryError):
        backend.upload(np.zeros(9 * MB, np.uint8))


def test_a_fit_gives_its_memory_back(cupy, tmp_path):
    pool = cupy.cuda.MemoryPool()
    cupy.cuda.set_allocator(pool.malloc)
    gc.disable()  # what only the collector would free counts as kept
    try:
        model = KMeans(41, init=CENTERS, max_iter=2, backend="cuda").fit(VALUES)
    finally:
        gc.enable()
    assert_array_equal(model.labels_, oracle.assign(VALUES, model.cluster_centers_)[0])
    assert pool.total_bytes() == 0


def test_other_threads_download_the_results_of_their_blocks(cupy, monkeypatch):
    monkeypatch.setitem(blocks._RULES, "cuda", blocks._BlockRule(1, 1, 128, 2**28))
    device = import_module("daskkm.kernels.cuda.device")
    monkeypatch.setattr(device, "PINNED_DOWNLOAD_BYTES", range(1024, MB))  # the distances, not the labels
    model = KMeans(41, init=CENTERS, max_iter=0, backend="cpu").fit(VALUES).set_params(backend="cuda")
    assert_allclose(-model.score(VALUES), oracle.assign(VALUES, CENTERS)[1].sum(), rtol=1e-12)


def test_where_pinning_is_refused_pageable_memory_does(cupy, monkeypatch):
    def refuse(*arguments):
        raise cupy.cuda.runtime.CUDARuntimeError(2)  # cudaErrorMemoryAllocation

    monkeypatch.setattr(cupy.cuda, "PinnedMemory", refuse)
    monkeypatch.setattr(import_module("cupyx"), "empty_pinned", refuse)
    backend, large = open_backend(), np.arange(3 * MB, dtype=np.float32)
    with pytest.warns(RuntimeWarning, match="pins no more host memory") as caught:
        assert_array_equal(backend.download(backend.upload(large)), large)
    assert len(caught) == 1
    with warnings.catch_warnings(action="error"):
        staged = backend.host_empty(VALUES.shape, VALUES.dtype)
        staged[:] = VALUES
        partial = backend.step(Rows(backend.upload(staged)), backend.load_centers(CENTERS, VALUES.dtype))
        assert backend.totals(partial).counts.sum() == len(VALUES)


def test_a_card_that_shares_the_hosts_memory_has_one_budget(cupy, monkeypatch):
    if card := getattr(cupy.cuda, "card", None):
        card.integrated = 1
    monkeypatch.setattr("daskkm.engine.runner.host_allowance", lambda *_: (2000 * MB, 1000 * MB, 1500 * MB))
    with open_engine(Stored(10**9, 10**6), backend="cuda", client=None) as engine:
        (plan,) = engine.plan.workers
    is_one_budget = 990 * MB < plan.host.total + plan.device.total <= 1000 * MB
    assert is_one_budget == bool(cupy.cuda.runtime.getDeviceProperties(0)["integrated"])


def test_a_card_that_nvrtc_13_has_dropped_is_named_with_the_remedy(stand_in_cupy):
    assert why_unavailable() is None
    if compiler.why_unsupported("V100", 70) is None:
        pytest.skip("this is NVRTC 12")
    stand_in_cupy.cuda.card.name, stand_in_cupy.cuda.card.architecture = "Tesla V100", 70
    with pytest.raises(InputError, match=r"NVRTC 13.* Tesla V100 \(compute capability 7.0\).* cuda12 extra"):
        resolve_backend("cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", [60, 70, 75, 120])
def test_the_verdict_on_a_card_is_nvrtcs_own(architecture):
    try:
        compiler.compile_variant(compiler.Variant("draw.cu"), f"sm_{architecture}")
    except compiler.CompileError:
        assert compiler.why_unsupported("card", architecture)
    else:
        assert compiler.why_unsupported("card", architecture) is None
