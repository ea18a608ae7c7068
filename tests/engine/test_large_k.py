"""Memory and traffic when the centres are a large table."""

import os
import signal
import tracemalloc
from functools import partial

import dask.array as da
import numpy as np
import pytest
from scipy.spatial.distance import cdist

from daskkm import KMeans, fitting, open_data
from daskkm.engine import open_engine
from daskkm.engine.cluster.parcels import Parcel
from daskkm.inputs.opened import Dataset
from daskkm.kernels.cpu import CpuBackend
from tests.algorithms.helpers import run_fit
from tests.engine.helpers import Doomed, Doubled, Stored, count_held_arrays, is_clean, until, write_zarr


class Embeddings(Stored):
    dtype = np.dtype(np.float32)

    def block_edges(self, target_rows):
        return np.append(np.arange(0, self.shape[0], target_rows), self.shape[0])


def plan_for(n_rows, n_features, n_clusters, memory_limit, threads):
    dataset, parameters = (
        Dataset(Embeddings(n_rows, None, n_features), "rows"),
        fitting.Parameters(n_clusters),
    )
    options = {"client": None, "memory_limit": memory_limit, "_threads": threads}
    with fitting.open_engine_for(dataset, parameters, backend="cpu", **options) as engine:
        return engine.plan.workers[0]


@pytest.mark.parametrize("n_rows", [10**7, 10**9])
@pytest.mark.parametrize(("n_clusters", "share"), [(65_536, 0.5), (262_144, 0.5), (1_000_000, 0.8)])
def test_a_large_worker_keeps_all_its_threads(n_rows, n_clusters, share):
    plan = plan_for(n_rows, 768, n_clusters, "64GB", 16)
    assert plan.threads == 16
    assert plan.host.total <= share * 64e9


@pytest.mark.slow
@pytest.mark.parametrize("threads", [1, 3])
def test_the_plan_bounds_the_measured_peak(monkeypatch, tmp_path, threads):
    """Scaled down: partials count as large from 1 MB. tracemalloc sees NumPy's and Numba's arrays."""
    monkeypatch.setattr("daskkm.engine.blocks.LARGE_PARTIAL_BYTES", 2**20)
    rows = np.random.default_rng(0).standard_normal((20_000, 256), np.float32)
    dataset = open_data(write_zarr(tmp_path / "rows.zarr", rows, 256))
    parameters = fitting.Parameters(4096, init="random", max_iter=2, tol=0, seed=0)
    for _ in range(2):  # the first loads the kernels
        tracemalloc.start()
        try:
            options = {"client": None, "_threads": threads, "_host_cache_bytes": 0}
            with fitting.open_engine_for(dataset, parameters, backend="cpu", **options) as engine:
                fitting.fit(engine, dataset, parameters)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert engine.plan.n_blocks == 79
    assert 0.25 * engine.plan.workers[0].host.total < peak < engine.plan.workers[0].host.total


def test_a_parcel_shares_large_arrays_unless_asked_for_a_copy():
    large, small = np.arange(10**5), np.arange(10)
    parcel = Parcel.of([large, small, None])
    assert large.nbytes < parcel.nbytes < large.nbytes + 1000
    shared, copied = (parcel.open(copy=copy) for copy in (False, True))
    assert np.shares_memory(shared[0], large)
    assert not np.shares_memory(copied[0], large)
    np.testing.assert_equal(copied, [large, small, None])


def test_the_client_sends_centres_for_no_iteration_but_the_first(threaded_client, tmp_path):
    client = threaded_client(3)
    rows = np.random.default_rng(0).standard_normal((25_000, 128), np.float32)
    store, held = write_zarr(tmp_path / "rows.zarr", rows, 4096), []
    options = {"init": rows[:200], "max_iter": 5, "tol": 0}
    tasks = client.cluster.scheduler.tasks
    spread, stats = run_fit(store, 200, on_progress=lambda _: held.append(len(tasks)), **options)
    alone, _ = run_fit(store, 200, engine_options={"client": None}, **options)
    assert spread.model.centers.tobytes() == alone.model.centers.tobytes()
    assert stats.bytes_broadcast // rows[:200].nbytes == 2 * 3  # the start and the result, to each worker
    assert max(held) <= 3 + 6  # no chain of earlier passes
    until(lambda: is_clean(client))


def test_lazy_chunks_follow_the_memory_of_a_thread():
    with open_engine(
        Stored(10**6, 10**5), backend="cpu", client=None, memory_limit="1GB", _threads=2
    ) as engine:
        (wide,) = engine.map(Doubled(), [(np.float32, (1000,))])
    assert max(wide.chunks[0]) * 4000 <= 10**9 / 2 / 16


@pytest.mark.slow
def test_centres_that_die_with_their_worker_are_made_again(client, tmp_path):
    rows = np.random.default_rng(0).standard_normal((25_000, 128), np.float32)
    store, options = (
        write_zarr(tmp_path / "rows.zarr", rows, 4096),
        {"init": rows[:200], "max_iter": 4, "tol": 0},
    )

    killed = []

    def kill_holder(progress):
        """Only the root has the new centres beside the old ones."""
        if progress.iteration == 2 and not killed:
            n_held = client.run(count_held_arrays)
            killed.append(client.run(os.getpid)[max(n_held, key=n_held.get)])
            os.kill(killed[0], signal.SIGKILL)

    struck, stats = run_fit(store, 200, on_progress=kill_holder, **options)
    alone, _ = run_fit(store, 200, engine_options={"client": None}, **options)
    assert struck.model.centers.tobytes() == alone.model.centers.tobytes()
    assert stats.workers_lost == 1
    assert [step["iteration"] for step in struck.model.history] == [1, 2, 3, 4]
    assert stats.passes > 5


@pytest.mark.slow
@pytest.mark.parametrize("sample_size", [None, 0.9])
def test_centres_that_a_survivor_has_are_not_made_again(client, tmp_path, sample_size):
    until(lambda: len(client.cluster.scheduler.running) == 3)
    rows = np.random.default_rng(0).standard_normal((30_000, 128), np.float32)
    store, iterations = write_zarr(tmp_path / "rows.zarr", rows, 4096), []
    options = {"init": rows[:200], "max_iter": 5, "tol": 0, "sample_size": sample_size, "seed": 0}
    doomed = partial(Doomed, "step", 4, tmp_path / "struck")  # a worker has one or two blocks
    struck, _ = run_fit(
        store, 200, engine_options={"_backend_factory": doomed}, on_progress=iterations.append, **options
    )
    alone, _ = run_fit(store, 200, engine_options={"client": None}, **options)
    assert struck.model.centers.tobytes() == alone.model.centers.tobytes()
    assert [each.iteration for each in iterations if each.seconds] == [1, 2, 3, 4, 5]


def test_lazy_labels_lay_the_centres_out_once(monkeypatch):
    rows, loads = np.random.default_rng(0).random((1000, 4)), []
    model, load = KMeans(5, max_iter=1, backend="cpu").fit(rows), CpuBackend.load_centers
    monkeypatch.setattr(CpuBackend, "load_centers", lambda *arguments: loads.append(1) or load(*arguments))
    labels = model.predict(da.from_array(rows, chunks=(100, 4))).compute(scheduler="threads")
    np.testing.assert_array_equal(labels, model.labels_)
    assert len(loads) == 1


@pytest.mark.parametrize("kind", ["zarr", "dask"])
def test_lazy_distances_come_in_bounded_chunks(tmp_path, kind):
    rng = np.random.default_rng(0)
    rows, model = rng.random((100_000, 2)), KMeans(backend="cpu")
    model.cluster_centers_ = rng.random((20_000, 2))
    data = (
        write_zarr(tmp_path / "x.zarr", rows, 50_000)
        if kind == "zarr"
        else da.from_array(rows, chunks=(70_000, 2))
    )
    distances = model.transform(data)
    assert 2**25 < max(distances.chunks[0]) * 20_000 * 8 <= 2**27
    picked = [32_767, 32_768, 70_000]
    np.testing.assert_allclose(
        distances[picked, :50].compute(), cdist(rows[picked], model.cluster_centers_[:50])
    )
