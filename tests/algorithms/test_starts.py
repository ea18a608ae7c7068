"""The hierarchical start, swaps, and what "auto" chooses."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose, assert_array_equal

from daskkm import KMeans
from daskkm.errors import InputError
from daskkm.kernels.cpu import CpuBackend
from daskkm.seeding import chosen_method
from tests import oracle
from tests.algorithms.helpers import assert_exact, blobs, interrupt_at, run_fit, to_zarr

RELEASED = Path(__file__).parents[1] / "released" / "v1"


def separated_means(layout, n_features, rng):
    if layout == "grid":
        plane = 8.0 * np.stack(np.divmod(np.arange(100), 10), axis=1)
    else:
        plane = 8.0 * np.stack([np.arange(100), 6 * np.sin(np.arange(100) / 5)], axis=1)
    return plane @ np.linalg.qr(rng.standard_normal((n_features, 2)))[0].T


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 10))])
@pytest.mark.parametrize("layout", ["grid", "curve"])
@pytest.mark.parametrize("n_features", [2, 32])
def test_the_default_fit_finds_a_hundred_blobs(n_features, layout, seed):
    rng = np.random.default_rng(seed)
    means = separated_means(layout, n_features, rng)
    rows = (means[rng.integers(0, 100, 30_000)] + rng.standard_normal((30_000, n_features))).astype(
        np.float32
    )
    best = KMeans(100, init=means).fit(rows).inertia_
    assert KMeans(100, init="auto", random_state=seed).fit(rows).inertia_ < 1.01 * best


def test_swaps_keep_the_centre_of_a_cluster_too_rare_for_the_pool():
    rows = blobs(400_000, 2, 5, dtype=np.float32)
    rows[[7, 200_000]] = [[1e4, 0], [0, -1e5]]
    model = KMeans(7, init="auto", max_iter=0, random_state=0).fit(rows)
    assert sorted(model.cluster_sizes_)[:2] == [1, 1]


@pytest.mark.parametrize(
    ("n_clusters", "n_features", "method"),
    [(100, 10**5, "k-means++"), (800, 2, "k-means++"), (256, 384, "hierarchical"), (3000, 2, "hierarchical")],
)
def test_auto_chooses_by_k_and_d(n_clusters, n_features, method):
    assert chosen_method("auto", n_clusters, n_features) == method


@pytest.mark.slow
def test_auto_takes_the_start_that_can_be_steered_to_even_sizes():
    rows = blobs(4000, 2, 5)
    methods = [KMeans(40, balance=each, max_iter=0).fit(rows).init_method_ for each in (None, 2)]
    assert methods == ["k-means++", "hierarchical"]


@pytest.mark.parametrize("init", ["auto", "hierarchical", "random"])
def test_no_iterations_give_the_start_with_exact_labels(init):
    rows = blobs(3000, 5, 20)
    model = KMeans(20, init=init, max_iter=0, random_state=0).fit(rows)
    assert_exact(model, rows)
    assert (model.n_iter_, model.history_) == (0, [])


def test_no_iterations_still_refuse_a_bad_row():
    rows = blobs(100, 2, 3)
    rows[42, 1] = np.nan
    with pytest.raises(InputError, match="row 42 contains NaN"):
        KMeans(3, init=rows[:3], max_iter=0).fit(rows)


@pytest.mark.slow
def test_the_hierarchical_start_nearly_finds_many_blobs_in_as_many_passes_as_few():
    rng = np.random.default_rng(0)
    means = 3 * rng.standard_normal((600, 24), np.float32)
    rows = means[rng.integers(0, 600, 20_000)] + rng.standard_normal((20_000, 24), np.float32)
    (many, stats), (_, few_stats) = (
        run_fit(rows, k, init="hierarchical", max_iter=0, seed=0) for k in (600, 9)
    )
    assert many.model.inertia < 1.1 * oracle.totals(rows, means)[3]
    assert stats.passes == few_stats.passes


@pytest.mark.slow
@pytest.mark.parametrize("n_clusters", [20, 520])
def test_the_hierarchical_start_has_the_same_bits_on_any_workers(n_clusters, tmp_path):
    store = to_zarr(tmp_path / "rows.zarr", blobs(20_000, 16, 50, dtype=np.float32) + 1, 4096)
    options = {"init": "hierarchical", "max_iter": 0, "seed": 1, "metric": "cosine", "standardize": True}
    alone, _ = run_fit(store, n_clusters, engine_options={"_threads": 1}, **options)
    cluster = LocalCluster(
        3,
        threads_per_worker=1,
        processes=False,
        protocol="tcp",
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
    )
    with cluster, Client(cluster):
        shared, _ = run_fit(store, n_clusters, engine_options={"_host_cache_bytes": 0}, **options)
    assert_array_equal(shared.model.centers, alone.model.centers)
    assert_allclose(np.linalg.norm(alone.model.centers, axis=1), 1, rtol=1e-6)


@pytest.mark.parametrize("init", ["auto", "hierarchical"])
def test_rows_without_weight_or_values_get_no_centre(init):
    rows, weights = blobs(9000, 3, 10), np.ones(9000)
    rows[::3] += 1000
    rows[1::50], weights[::3] = np.nan, 0
    model = KMeans(10, init=init, max_iter=0, nan_policy="omit", random_state=0)
    assert np.abs(model.fit(rows, sample_weight=weights).cluster_centers_).max() < 100


@pytest.mark.filterwarnings("ignore:Number of distinct clusters")
@pytest.mark.parametrize("init", ["auto", "hierarchical"])
@pytest.mark.parametrize(("n_distinct", "n_clusters"), [(1, 1), (1, 4), (2, 2), (5, 9), (30, 30)])
def test_few_distinct_rows_all_become_centres(init, n_distinct, n_clusters):
    rows = np.tile(blobs(n_distinct, 2, 3), (9, 1))
    assert KMeans(n_clusters, init=init, random_state=0).fit(rows).inertia_ < 1e-20


def test_greedy_steps_choose_the_same_rows_on_any_threads():
    rng, backend = np.random.default_rng(0), CpuBackend()
    pool = rng.standard_normal((20_000, 64), np.float32)
    problem = pool, rng.random(20_000), oracle.assign(pool, pool[:1])[1], rng.random((20, 8)), 0.0
    expected = backend.greedy(*problem)
    backend.threads = 3
    assert_array_equal(backend.greedy(*problem), expected)


def test_a_released_checkpoint_of_the_old_default_resumes_under_the_new_one(tmp_path):
    rows, path = np.load(RELEASED / "rows.npy"), tmp_path / "checkpoint.npz"
    shutil.copy(RELEASED / "default-start-checkpoint.npz", path)
    with pytest.raises(KeyboardInterrupt):  # it is saved once more on the way
        run_fit(rows, 5, seed=0, tol=0, checkpoint=path, on_progress=interrupt_at("iterating", 0, 4))
    result, _ = run_fit(rows, 5, seed=0, tol=0, checkpoint=path)
    assert result.resumed
    assert (result.model.parameters["init"], result.model.init_method) == ("auto", "k-means++")
    assert_allclose(result.model.centers, np.load(RELEASED / "expected.npz")["default_centers"], rtol=1e-6)


def test_a_new_checkpoint_of_another_start_is_refused(tmp_path):
    rows, path = blobs(500, 2, 5), tmp_path / "checkpoint.npz"
    with pytest.raises(KeyboardInterrupt):
        run_fit(rows, 5, init="k-means++", checkpoint=path, on_progress=interrupt_at("iterating", 0, 1))
    with pytest.raises(InputError, match=r"init was k-means\+\+ and is now auto"):
        run_fit(rows, 5, checkpoint=path)
