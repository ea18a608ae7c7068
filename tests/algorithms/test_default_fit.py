"""What a fit with no options finds, when it stops, and what its start reads."""

import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_array_equal
from scipy.sparse import random_array
from sklearn import cluster, datasets

from daskkm import KMeans
from daskkm.protocols import OMITTED
from daskkm.seeding.hierarchical import choose_moves
from daskkm.seeding.steps import Averages
from tests import oracle
from tests.algorithms.helpers import assert_exact, blobs, run_fit, to_zarr
from tests.kernels.test_cpu_search import spectrum

pytestmark = pytest.mark.slow


def settled_inertia(model, rows):
    return KMeans(model.n_clusters, init=model.cluster_centers_, tol=0).fit(rows).inertia_


def test_a_few_rows_at_the_origin_do_not_end_a_fit_of_one_city():
    rows = np.random.default_rng(0).normal([52.5, 13.4], 0.05, (100_000, 2))
    rows[::50] = 0
    model = KMeans(30, random_state=0).fit(rows)
    assert KMeans(30, tol=1e-4, random_state=0).fit(rows).n_iter_ == 1 < model.n_iter_
    assert model.inertia_ < 1.01 * settled_inertia(model, rows)


def test_one_far_row_leaves_the_others_as_well_off_as_without_it():
    rows = np.random.default_rng(0).standard_normal((30_000, 16), np.float32)
    without = KMeans(1000, random_state=0).fit(rows).inertia_
    rows[77] = -9999
    assert KMeans(1000, random_state=0).fit(rows).inertia_ < 1.003 * without


@pytest.mark.parametrize("n_clusters", [3, 128])
def test_seeds_that_attract_no_other_row_do_not_stay_alone(n_clusters):
    # With many features, noise lies twice as far from another row as from a mean.
    rows = np.random.default_rng(0).standard_normal((50_000, 256), np.float32)
    model = KMeans(n_clusters, init="hierarchical", random_state=0).fit(rows)
    assert np.count_nonzero(model.cluster_sizes_ < 10) <= n_clusters // 20
    by_plusplus = KMeans(n_clusters, init="k-means++", max_iter=20, random_state=0).fit(rows)
    assert model.inertia_ < 1.001 * by_plusplus.inertia_


def test_a_far_row_without_a_centre_of_its_own_does_not_end_a_fit():
    rows, weights = np.random.default_rng(0).random((20_000, 2)), np.ones(20_000)
    start = rows[:8] / 10
    rows[5] = 3e3
    assert KMeans(8, init=start).fit(rows, sample_weight=weights).n_iter_ > 10


@pytest.mark.parametrize("load", [datasets.load_iris, datasets.load_wine, datasets.load_digits])
@pytest.mark.parametrize("n_clusters", [3, 10])
def test_ordinary_data_takes_scikit_learns_iterations(load, n_clusters):
    rows = load().data
    start = cluster.kmeans_plusplus(rows, n_clusters, random_state=0)[0] + 1e-3  # no ties
    theirs = cluster.KMeans(n_clusters, init=start, n_init=1).fit(rows)
    assert KMeans(n_clusters, init=start).fit(rows).n_iter_ == theirs.n_iter_


@pytest.mark.parametrize("n_clusters", [1024, 1400])
def test_much_repeated_rows_fare_as_in_scikit_learn(n_clusters):
    rng, shares = np.random.default_rng(0), 1 / np.arange(1, 1501)
    rows = spectrum(1500, 48, 0, 1)[0][rng.choice(1500, 20_000, p=shares / shares.sum())]
    theirs = cluster.KMeans(n_clusters, n_init=1, random_state=0).fit(rows).inertia_
    assert KMeans(n_clusters, random_state=0).fit(rows).inertia_ < 1.03 * theirs


def unequal_blobs():
    sizes = np.maximum(2000 / np.arange(1, 201), 3).astype(int)
    return datasets.make_blobs(sizes, 128, random_state=0)[0], 200, None


def fill_values():
    rows = blobs(20_000, 64, 50, dtype=np.float32)
    rows[np.random.default_rng(0).random(rows.shape) < 0.0015] = -9999
    return rows, 256, None


def one_skewed_feature():
    return np.random.default_rng(0).lognormal(0, 2, (20_000, 1)), 1000, None


def few_rows_with_weight():
    return spectrum(20_000, 384, 0, 1)[0], 128, np.arange(20_000) % 50 == 0


@pytest.mark.parametrize("make", [unequal_blobs, fill_values, one_skewed_feature, few_rows_with_weight])
def test_uneven_data_fares_as_in_scikit_learn(make):
    rows, n_clusters, weights = make()
    ours = KMeans(n_clusters, random_state=0).fit(rows, sample_weight=weights)
    theirs = cluster.KMeans(n_clusters, random_state=0).fit(rows.astype(float), sample_weight=weights)
    assert ours.inertia_ < 1.05 * theirs.inertia_


def test_many_clusters_take_few_iterations_and_beat_a_converged_kmeans_plusplus():
    rows = spectrum(20_000, 96, 0, 1)[0]
    model = KMeans(256, random_state=0).fit(rows)
    assert_exact(model, rows)
    assert model.n_iter_ <= 5
    assert model.inertia_ < cluster.KMeans(256, n_init=1, random_state=0).fit(rows).inertia_


def test_sorted_rows_fare_as_shuffled_ones():
    rows = blobs(40_000, 32, 40, spread=1.0, dtype=np.float32)
    in_order = rows[np.argsort(oracle.assign(rows, rows[:200])[0])]
    inertias = [KMeans(400, max_iter=0, random_state=0).fit(each).inertia_ for each in (rows, in_order)]
    assert inertias[1] == pytest.approx(inertias[0], rel=3e-3)


def test_weights_count_as_repeated_rows_do():
    rows = blobs(20_000, 32, 40, spread=1.0, dtype=np.float32)
    weights = np.where(rows[:, 0] > 0, 30.0, 1.0)
    weighted = KMeans(400, max_iter=0, random_state=0).fit(rows, sample_weight=weights)
    assert weighted.inertia_ < 0.99 * -KMeans(400, random_state=0).fit(rows).score(
        rows, sample_weight=weights
    )


def test_sparse_rows_fare_as_dense_ones():
    rows = random_array((6000, 60), density=0.1, format="csr", rng=0, dtype=np.float32)
    with pytest.warns(RuntimeWarning, match="zero row"):
        sparse, dense = [KMeans(300, metric="cosine", random_state=0).fit(x) for x in (rows, rows.toarray())]
    assert sparse.inertia_ == pytest.approx(dense.inertia_, rel=0.02)


@pytest.mark.parametrize("n_clusters", [16, 200])
def test_a_rare_far_row_keeps_its_seed(n_clusters):
    rows = blobs(400_000, 2, 5, dtype=np.float32)
    rows[[7, 200_000, 300_001]] = [[1e4, 0], [0, -1e5], [-3e3, 3e3]]
    model = KMeans(n_clusters, init="hierarchical", max_iter=0, random_state=1).fit(rows)
    assert sorted(model.cluster_sizes_)[:3] == [1, 1, 1]


@pytest.mark.parametrize("n_workers", [0, 3])
@pytest.mark.parametrize("kind", ["store", "lazy"])
def test_out_of_core_the_start_reads_three_times_and_has_the_same_bits(tmp_path, kind, n_workers):
    rows = blobs(5 * 8192, 64, 50, dtype=np.float32)
    data = to_zarr(tmp_path / "rows.zarr", rows, 4096)
    data, options = da.from_zarr(data).rechunk(8192) if kind == "lazy" else data, {"max_iter": 0, "seed": 0}
    expected, _ = run_fit(rows, 1100, **options)
    local = {"processes": False, "protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers, threads_per_worker=1, **local) as workers, Client(workers) as client:
        engine_options = {"_host_cache_bytes": 0, "client": client if n_workers else None}
        found, stats = run_fit(data, 1100, engine_options=engine_options, **options)
    assert_array_equal(found.model.centers, expected.model.centers)
    assert (stats.passes, stats.bytes_read) == (3 + 1, 4 * rows.nbytes)


def test_of_two_centres_that_stand_in_for_each_other_only_one_moves():
    costs, heirs = np.array([0, 0, *[900.0] * 198]), np.array([1, 0, *[OMITTED] * 198])
    ones, spreads = np.ones(200), np.arange(200.0)
    moved, split = choose_moves(Averages(None, None, ones, spreads, ones, costs, heirs, ones), ones)
    assert (moved.tolist(), split.tolist()) == ([0], [199])
