"""Whole fits on the CUDA back end: through the engine on the emulator, and as users run them on a GPU."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from functools import partial

import dask.array as da
import numpy as np
import pytest
import zarr
from numpy.testing import assert_allclose, assert_array_equal

from daskkm import KMeans, fitting, load_model, open_data, start_cluster
from daskkm.engine import blocks as layout
from daskkm.kernels.cuda.backend import CudaBackend
from tests import oracle
from tests.emulator import EmulatedDevice
from tests.kernels.conftest import real_device
from tests.kernels.sanitizer_cases import run_cases


def blobs(n_rows, n_features, n_blobs, dtype="float32", offset=1000):
    rng = np.random.default_rng(0)
    means = 3 * rng.standard_normal((n_blobs, n_features))
    return (
        offset + means[rng.integers(0, n_blobs, n_rows)] + rng.standard_normal((n_rows, n_features))
    ).astype(dtype)


def stored(path, rows, chunk_rows):
    zarr.create_array(path, data=rows, chunks=(chunk_rows, rows.shape[1]))
    return path


def fit_on(backend_factory, data, parameters, **options):
    dataset = open_data(data)
    with fitting.open_engine_for(dataset, parameters, _backend_factory=backend_factory, **options) as engine:
        return fitting.fit(engine, dataset, parameters).model


def check_model(model, rows, labels):
    true_labels, distances = oracle.assign(rows, model.cluster_centers_)
    assert_array_equal(labels, true_labels)
    assert_allclose(model.inertia_, distances.sum(), rtol=1e-6)
    assert_array_equal(model.cluster_sizes_, np.bincount(true_labels, minlength=model.n_clusters))


@pytest.mark.emulated
@pytest.mark.parametrize("init", ["k-means++", "k-means||", "random"])
@pytest.mark.parametrize(("n_features", "n_clusters"), [(2, 12), (20, 6), (20, 35)])
def test_an_emulated_fit_from_zarr_agrees_with_the_cpu(tmp_path, monkeypatch, init, n_features, n_clusters):
    monkeypatch.setitem(layout._RULES, "cuda", layout._BlockRule(4, 1, 2**21, 2**28))
    path = stored(tmp_path / "rows.zarr", blobs(1000, n_features, n_clusters), 125)
    parameters = fitting.Parameters(n_clusters, init=init, max_iter=4, seed=0)
    emulated = partial(CudaBackend, EmulatedDevice(), fused=True)
    resident, on_cpu = fit_on(emulated, path, parameters), fit_on(None, path, parameters, backend="cpu")
    assert_allclose(resident.inertia, on_cpu.inertia, rtol=0.02)
    streamed = fit_on(emulated, path, parameters, _device_cache_bytes=0, _host_cache_bytes=0)
    assert_array_equal(streamed.centers, resident.centers)


@pytest.mark.gpu
@pytest.mark.parametrize("init", ["k-means++", "k-means||", "random"])
@pytest.mark.parametrize(("n_features", "n_clusters"), [(2, 200), (40, 9), (120, 5), (70, 300)])
def test_cupy_in_gives_cupy_out(init, n_features, n_clusters):
    import cupy

    rows = blobs(5000, n_features, n_clusters)
    on_device = cupy.asarray(rows)
    model = KMeans(n_clusters, init=init, random_state=0).fit(on_device)
    check_model(model, rows, model.labels_.get())
    assert_array_equal(model.predict(cupy.asfortranarray(on_device)).get(), model.labels_.get())
    assert_array_equal(model.predict(rows), model.labels_.get())
    expected = np.sqrt(oracle.squared_distances(rows[:50], model.cluster_centers_))
    assert_allclose(model.transform(on_device[:50]).get(), expected, rtol=1e-6)
    on_cpu = KMeans(n_clusters, init=model.cluster_centers_, max_iter=1, backend="cpu").fit(on_device)
    assert_allclose(on_cpu.inertia_, model.inertia_, rtol=1e-3)


@pytest.mark.gpu
def test_options_on_a_users_own_stream():
    import cupy

    rows = blobs(20_000, 48, 50, "float16", offset=2)
    rows[7, 3] = np.nan
    model = KMeans(50, metric="cosine", standardize=True, nan_policy="omit", sample_size=0.5, random_state=0)
    expected = model.fit(cupy.asarray(rows), sample_weight=cupy.arange(len(rows))).cluster_centers_
    with cupy.cuda.Stream(non_blocking=True):
        model.fit(cupy.asarray(rows), sample_weight=cupy.arange(len(rows)))
        labels = model.labels_.get()
    assert_array_equal(model.cluster_centers_, expected)
    assert_array_equal(np.flatnonzero(labels < 0), [7])


@pytest.mark.gpu
@pytest.mark.parametrize(("n_features", "n_clusters"), [(3, 500), (64, 7), (128, 7), (64, 500)])
def test_residency_does_not_change_the_bits(tmp_path, n_features, n_clusters):
    rows = blobs(600_000, n_features, n_clusters)
    np.save(path := tmp_path / "rows.npy", rows)
    parameters = fitting.Parameters(n_clusters, max_iter=6, tol=0, seed=0)
    expected = fit_on(None, path, parameters, backend="cuda").centers
    for device_bytes, host_bytes in [(0, None), (0, 0), (rows.nbytes // 3, rows.nbytes // 3)]:
        caches = {"_device_cache_bytes": device_bytes, "_host_cache_bytes": host_bytes}
        assert_array_equal(fit_on(None, path, parameters, backend="cuda", **caches).centers, expected)


@pytest.mark.gpu
def test_a_device_that_fills_up_shrinks_the_cache(tmp_path):
    import cupy

    np.save(path := tmp_path / "rows.npy", blobs(1_000_000, 64, 100))
    parameters = fitting.Parameters(100, init="random", max_iter=3, seed=0)
    expected = fit_on(None, path, parameters, backend="cuda").centers
    pool = cupy.cuda.MemoryPool()
    pool.set_limit(size=300_000_000)
    previous = cupy.cuda.get_allocator()
    cupy.cuda.set_allocator(pool.malloc)
    try:
        found = fit_on(lambda: CudaBackend(real_device()), path, parameters).centers
    finally:
        cupy.cuda.set_allocator(previous)
    assert_array_equal(found, expected)


@pytest.mark.gpu
def test_the_portable_path_with_tf32_switched_on():
    script = (
        "from tests.kernels.sanitizer_cases import *; from daskkm.kernels.cuda.device import Device;"
        "check_block(CudaBackend(Device(), fused=False), *hard_block(5000, 64, 128))"
    )
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"CUPY_TF32": "1"}, check=True)


@pytest.mark.gpu
@pytest.mark.parametrize("rmm_pool_size", [None, "4GB"])
def test_fits_on_a_local_cuda_cluster(tmp_path, rmm_pool_size):
    import cupy

    if rmm_pool_size:
        pytest.importorskip("rmm")
    rows = blobs(200_000, 16, 40)
    path = stored(tmp_path / "rows.zarr", rows, 25_000)
    alone = KMeans(40, random_state=0, backend="cuda").fit(path)
    with start_cluster({"kind": "local-cuda", "rmm_pool_size": rmm_pool_size}):
        model = KMeans(40, random_state=0, backend="cuda").fit(path)
        check_model(model, rows, model.labels_.compute())
        assert_array_equal(model.cluster_centers_, alone.cluster_centers_)

        on_device = da.from_zarr(path).map_blocks(cupy.asarray)
        for data in (on_device, on_device.persist()):
            again = KMeans(40, init=model.cluster_centers_, max_iter=2).fit(data)
            check_model(again, rows, cupy.asnumpy(again.labels_.compute()))


@pytest.mark.gpu
def test_two_workers_give_the_bits_of_one(tmp_path):
    """They share a card, so that one card is enough to merge partials between workers."""
    from distributed import Client

    path = stored(tmp_path / "rows.zarr", blobs(300_000, 16, 40), 20_000)
    model = KMeans(40, random_state=0, backend="cuda")
    expected = model.fit(path).cluster_centers_
    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"):
        assert_array_equal(model.fit(path).cluster_centers_, expected)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "pool", [[], ["--rmm-pool-size", "1GB", "--set-rmm-allocator-for-libs", "cupy"]], ids=["cupy", "rmm"]
)
def test_two_dask_cuda_workers_finish_a_fit_from_zarr_when_one_is_killed(tmp_path, pool):
    """Each is a command of its own, since one dask-cuda cluster puts only one worker on a card."""
    import psutil
    from distributed import Client

    if pool:
        pytest.importorskip("rmm")
    path = stored(tmp_path / "rows.zarr", blobs(600_000, 16, 40), 20_000)
    parameters = fitting.Parameters(40, init="random", max_iter=8, tol=0, seed=0)
    expected = fit_on(None, path, parameters, backend="cuda").centers
    first_card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    with (
        Client(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0") as client,
        ExitStack() as stack,
    ):
        local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        command = [sys.executable, "-m", "dask_cuda.cli", client.scheduler.address, *local, *pool]
        for _ in range(2):
            worker = subprocess.Popen(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": first_card})
            stack.enter_context(worker)
            stack.callback(worker.terminate)
        client.wait_for_workers(2, timeout=120)
        victims = [psutil.Process(min(client.run(os.getpid).values()))]

        def kill_one(progress):
            if progress.phase == "iterating" and progress.iteration == 3 and victims:
                victims.pop().kill()

        dataset = open_data(path)
        with fitting.open_engine_for(dataset, parameters, backend="cuda") as engine:
            found = fitting.fit(engine, dataset, parameters, on_progress=kill_one).model.centers
    assert not victims
    assert_array_equal(found, expected)


@pytest.mark.slow
@pytest.mark.emulated
def test_the_sanitizers_cases_pass():
    run_cases(EmulatedDevice(), EmulatedDevice(80))


@pytest.mark.gpu
def test_the_command_line_finds_the_gpu(tmp_path):
    rows = blobs(100_000, 16, 40)
    command = [sys.executable, "-m", "daskkm"]
    fit = [*command, "fit", stored(tmp_path / "rows.zarr", rows, 25_000), "-k", "40", "-o", tmp_path / "out"]
    run = subprocess.run(fit, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
    assert "LocalCUDACluster" in run.stdout + run.stderr
    record = json.loads((tmp_path / "out/run.json").read_text())
    assert (record["backend"], record["kernels"]) == ("cuda", "fused")
    check_model(load_model(tmp_path / "out"), rows, zarr.open(tmp_path / "out/labels.zarr")["labels"][:])

    doctor = subprocess.run([*command, "doctor"], capture_output=True, text=True, check=True)
    assert real_device().name in doctor.stdout
    assert "fused" in doctor.stdout
