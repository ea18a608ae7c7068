"""Memory and traffic when the centres are a large table."""

import os
import signal
import tracemalloc

import dask.array as da
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from daskkm import KMeans, fitting, open_data
from daskkm.engine import open_engine
from daskkm.engine.cluster.parcels import Parcel
from daskkm.engine.tree import Tree
from daskkm.inputs.dataset import Dataset
from daskkm.kernels.cpu import CpuBackend
from daskkm.protocols.passes import Footprint
from tests.algorithms.helpers import run_fit
from tests.engine.helpers import Doubled, Shape, Stored, is_clean, lloyd, until, write_zarr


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
    for module in ("tree", "blocks"):
        monkeypatch.setattr(f"daskkm.engine.{module}.LARGE_PARTIAL_BYTES", 2**20)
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
    assert (engine.plan.n_blocks, engine.layout.tree.depth) == (79, 3)
    assert 0.25 * engine.plan.workers[0].host.total < peak < engine.plan.workers[0].host.total


@given(st.integers(1, 10**6), st.integers(0, 2**36), st.integers(0, 2**50))
def test_only_large_partials_make_the_tree_shallower(n_blocks, partial_bytes, unmerged_bytes):
    tree = Tree.over(n_blocks)
    depth = tree.capped(partial_bytes, unmerged_bytes).depth
    assert min(3, tree.depth) <= depth <= tree.depth
    assert depth == tree.depth or partial_bytes > 2**25
    assert depth <= 3 or (depth + 1) * partial_bytes <= 2**35


def test_a_capped_tree_is_the_same_on_any_workers(threaded_client):
    threaded_client(3)
    options = {"backend": "cpu", "footprints": [lloyd(20_000, 256)]}
    with (
        open_engine(Stored(200, 2), **options) as spread,
        open_engine(Stored(200, 2), client=None, **options) as alone,
    ):
        assert spread.layout.tree.depth == 3
        assert spread.reduce(Shape()) == alone.reduce(Shape())
        assert min(worker.rows for worker in spread.plan.workers) > 0


def test_shares_are_uneven_where_the_partials_of_even_ones_would_not_fit(threaded_client):
    threaded_client(3)
    with open_engine(
        Stored(200, 2),
        backend="cpu",
        footprints=[Footprint(partial=3 * 10**8, partial_per_row=8)],
        memory_limit="2GB",
    ) as engine:
        assert sorted(worker.rows for worker in engine.plan.workers) == [0, 100, 100]


def test_a_parcel_shares_large_arrays_unless_asked_for_a_copy():
    large, small, omitted = np.arange(10**5), np.arange(10), np.ones(10**5)
    parcel = Parcel.of([large, small, omitted, None], omitted)
    assert large.nbytes < parcel.nbytes < large.nbytes + 1000
    shared, copied = (parcel.open(omitted, copy=copy) for copy in (False, True))
    assert np.shares_memory(shared[0], large)
    assert not np.shares_memory(copied[0], large)
    assert copied[2] is omitted
    np.testing.assert_equal(copied, [large, small, omitted, None])


def test_the_client_sends_the_centres_once(threaded_client, tmp_path):
    client = threaded_client(3)
    rows = np.random.default_rng(0).standard_normal((25_000, 128), np.float32)
    store, held = write_zarr(tmp_path / "rows.zarr", rows, 4096), []
    options = {"init": rows[:200], "max_iter": 5, "tol": 0}
    tasks = client.cluster.scheduler.tasks
    spread, stats = run_fit(store, 200, on_progress=lambda _: held.append(len(tasks)), **options)
    alone, _ = run_fit(store, 200, engine_options={"client": None}, **options)
    assert spread.model.centers.tobytes() == alone.model.centers.tobytes()
    assert stats.bytes_broadcast // rows[:200].nbytes == 3  # the start, to each worker
    assert max(held) <= 3 + 6  # no chain of earlier passes
    until(lambda: is_clean(client))


def test_lazy_chunks_follow_the_memory_of_a_thread():
    with open_engine(
        Stored(10**6, 10**5), backend="cpu", client=None, memory_limit="1GB", _threads=2
    ) as engine:
        (wide,) = engine.map(Doubled(), [(np.float32, (1000,))])
    assert max(wide.chunks[0]) * 4000 <= 10**9 / 2 / 16


@pytest.mark.slow
def test_centres_that_die_with_their_worker_are_sent_again(client, tmp_path):
    rows = np.random.default_rng(0).standard_normal((25_000, 128), np.float32)
    store, options = (
        write_zarr(tmp_path / "rows.zarr", rows, 4096),
        {"init": rows[:200], "max_iter": 4, "tol": 0},
    )

    def kill_holder(progress):
        if progress.iteration == 2:
            first = min(pids := client.run(os.getpid))  # it merges the last two partials
            os.kill(pids[first], signal.SIGKILL)

    struck, stats = run_fit(store, 200, on_progress=kill_holder, **options)
    alone, _ = run_fit(store, 200, engine_options={"client": None}, **options)
    assert struck.model.centers.tobytes() == alone.model.centers.tobytes()
    assert stats.workers_lost == 1
    assert stats.bytes_broadcast // rows[:200].nbytes >= 3 + 2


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
