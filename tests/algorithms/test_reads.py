"""How often a fit reads a store that does not stay in memory."""

import tracemalloc

import dask.array as da
import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from daskkm import KMeans
from tests import oracle
from tests.algorithms.helpers import blobs, run_fit, to_zarr

ROWS = blobs(80_000, 2, 1, dtype=np.float32) - np.float32(3)
STREAMED = {"_host_cache_bytes": 0}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return to_zarr(tmp_path_factory.mktemp("reads") / "rows.zarr", ROWS, 8000)


@pytest.mark.parametrize(
    ("options", "extra"),
    [
        ({"tol": 0}, 1),
        ({}, 1),
        ({"nan_policy": "omit"}, 1),
        ({"metric": "cosine"}, 1),
        ({"standardize": True}, 2),
    ],
)
def test_given_centers_take_one_read_for_each_iteration_and_one_for_labels(store, options, extra):
    written = {}
    start = (ROWS[:3] - ROWS.mean(axis=0)) if "standardize" in options else ROWS[:3]
    result, stats = run_fit(
        store,
        3,
        init=start,
        max_iter=4,
        engine_options=STREAMED,
        write=lambda start, labels, distances: written.update({start: labels}),
        **options,
    )
    assert stats.bytes_read == (result.model.n_iter + extra) * ROWS.nbytes
    labels = np.concatenate([written[start] for start in sorted(written)])
    np.testing.assert_array_equal(np.bincount(labels), result.model.sizes)


def test_written_distances_are_not_squared(store):
    written = {}
    result, _ = run_fit(
        store, 3, max_iter=1, write=lambda start, _, distances: written.update({start: distances})
    )
    distances = np.concatenate([written[start] for start in sorted(written)])
    np.testing.assert_allclose(distances**2, oracle.assign(ROWS, result.model.centers)[1])


def test_an_empty_cluster_reads_only_the_block_of_the_farthest_row(store):
    start = np.array([ROWS[0], [1e3, 1e3]])
    result, stats = run_fit(store, 2, init=start, max_iter=1, engine_options=STREAMED)
    np.testing.assert_array_equal(result.model.centers[1], ROWS[oracle.assign(ROWS, start)[1].argmax()])
    assert 2 < stats.bytes_read / ROWS.nbytes <= 2.2
    assert stats.passes == 3  # the part of a pass counts too


@pytest.mark.parametrize(("init", "reads"), [("random", 1), ("k-means++", 2), ("k-means||", 7)])
def test_the_checks_share_the_first_draws_read(store, init, reads):
    _, stats = run_fit(store, 3, init=init, max_iter=2, seed=0, engine_options=STREAMED)
    assert stats.passes == reads + 2 + 1


@pytest.mark.parametrize("standardize", [False, True])
def test_a_sample_fit_reads_the_store_twice(store, standardize):
    _, stats = run_fit(store, 3, sample_size=1000, standardize=standardize, engine_options=STREAMED)
    assert stats.bytes_read == 2 * ROWS.nbytes


def test_predict_reads_nothing_until_it_is_computed():
    def never(block):
        raise AssertionError("read")

    model = KMeans(3, max_iter=1).fit(ROWS)
    rows = da.from_array(ROWS, chunks=(8000, 2)).map_blocks(never, meta=ROWS[:0])
    assert model.predict(rows).shape == (80_000,)
    assert model.transform(rows).shape == (80_000, 3)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"metric": "cosine", "standardize": True}, {"sample_size": 1000}])
@pytest.mark.parametrize("order", ["C", "F"])
def test_a_fit_in_memory_makes_no_copy_of_the_rows(options, order):
    rows = np.random.default_rng(0).random((32, 1_000_000), np.float32).T.copy(order)
    model = KMeans(4, init="random", max_iter=1, backend="cpu", **options).fit(rows[:2000])  # compiles
    with threadpool_limits(2):
        tracemalloc.start()
        model.fit(rows)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < rows.nbytes / 3
