import os
import signal
import threading
import time

import numpy as np
import pytest
from sklearn.cluster import kmeans_plusplus

from daskkm import KMeans
from daskkm.engine import open_engine
from daskkm.inputs.arrays import ArraySource
from daskkm.inputs.dataset import open_data
from daskkm.kernels import create_backend
from daskkm.passes.prepared import PreparedData
from daskkm.passes.sampling import DrawRows
from daskkm.protocols import Block, Preparation
from daskkm.seeding import Streams, seed_centers
from daskkm.seeding.pool import importance_weights, pool_rows
from tests import oracle
from tests.algorithms.helpers import SEEDINGS, blobs, column, run_fit, to_zarr


def seeded(data, n_clusters, method, seed=0, weights=None, **options):
    """The initial centres, and the passes that they took."""
    dataset = open_data(data, weights=weights)
    with open_engine(dataset.values, dataset.weights, **options) as engine:
        table = PreparedData(engine, Preparation(), n_clusters, omit=False)
        return seed_centers(table, method, Streams(seed), None, lambda start: None), engine.stats.passes


class DictMemo(dict):
    def keep(self, key, value, nbytes):
        self[key] = value
        return True


@pytest.mark.slow
@pytest.mark.parametrize("method", ["k-means++", "k-means||"])
def test_seeding_on_pools_is_as_good_as_greedy_seeding_on_all_rows(method):
    rows = blobs(60_000, 3, 40, spread=3)
    ours, passes = zip(*(seeded(rows, 200, method, seed) for seed in range(2)), strict=True)
    theirs = [kmeans_plusplus(rows, 200, random_state=seed)[0] for seed in range(2)]
    inertia = [np.mean([oracle.totals(rows[::3], c)[3] for c in starts]) for starts in (ours, theirs)]
    assert inertia[0] < 1.04 * inertia[1]
    assert max(passes) <= 7


@pytest.mark.parametrize("method", ["k-means++", "k-means||"])
def test_single_far_rows_among_many_are_found(method):
    rows = np.random.default_rng(0).standard_normal((100_000, 2))
    far = [5, 50_000, 99_999]
    rows[far] = [[1e4, 0], [0, 1e6], [-1e8, 0]]
    assert oracle.assign(rows[far], seeded(rows, 4, method)[0])[1].tolist() == [0, 0, 0]


def test_importance_weights_undo_the_draw():
    """Far and heavy rows are drawn more often than their share, the farthest always."""
    values, counts = [1.0, 3.0, 30.0, 1000.0], [80_000, 10_000, 300, 5]
    rows, weights = np.repeat(values, counts)[:, None], np.repeat([1, 4, 0.5, 2], counts)
    with open_engine(ArraySource(rows), ArraySource(weights)) as engine:
        drawn = engine.reduce(DrawRows(Preparation(), 16_385, 0, column(0)))
    estimates = [importance_weights(drawn)[drawn.rows[:-1, 0] == value].sum() for value in values]
    np.testing.assert_allclose(estimates, [80_000, 40_000, 150, 10], rtol=0.04)


@pytest.mark.parametrize("method", SEEDINGS)
def test_the_first_center_is_drawn_by_weight(method):
    firsts = [seeded(column(0, 1, 2), 1, method, seed, [1, 0, 3])[0].item() for seed in range(300)]
    assert firsts.count(1) == 0
    assert 200 < firsts.count(2) < 250


@pytest.mark.parametrize("method", SEEDINGS)
def test_seeding_depends_on_neither_blocks_nor_threads_nor_cache(method, tmp_path):
    rows = blobs(200_000, 2, 30, dtype=np.float32)
    expected, _ = seeded(rows, 60, method, _threads=1)
    store = to_zarr(tmp_path / "rows.zarr", rows, 11_111)
    np.testing.assert_array_equal(seeded(store, 60, method, _threads=3, _host_cache_bytes=0)[0], expected)
    assert len(np.unique(expected, axis=0)) == 60


def test_a_block_gives_the_same_draw_whatever_its_memo_holds():
    backend, rows = create_backend("cpu"), blobs(500, 3, 5)

    def draw(centers, memo):
        job = DrawRows(Preparation(), 50, 7, centers)
        (sample,) = job.apply(backend, job.begin(backend, rows.dtype), Block(0, 0, rows, None, memo))
        return sample.positions.tolist(), sample.distances.tolist()

    expected = draw(rows[:6], DictMemo())
    # The centres so far; a retry; a later round; and other runs' centres, fewer and as many.
    for earlier in (rows[:2], rows[:6], rows[:9], rows[10:12], rows[10:16]):
        memo = DictMemo()
        draw(earlier, memo)
        assert draw(rows[:6], memo) == expected


def test_a_block_that_is_tried_twice_does_not_lower_the_ceiling():
    backend, rows = create_backend("cpu"), blobs(500, 3, 5)
    job = DrawRows(Preparation(), 50, 7)
    context = job.begin(backend, rows.dtype)
    sizes = [len(job.apply(backend, context, Block(0, 0, rows, None, DictMemo()))[0]) for _ in range(3)]
    assert sizes == [50, 50, 50]


def test_a_draw_over_many_blocks_is_the_draw_over_one():
    backend, rows = create_backend("cpu"), blobs(300_000, 2, 5)
    job = DrawRows(Preparation(), 3000, 7, rows[:3])
    (whole,) = job.apply(backend, job.begin(backend, rows.dtype), Block(0, 0, rows, None, DictMemo()))
    with open_engine(ArraySource(rows)) as engine:
        assert len(engine.block_edges) > 5
        merged = engine.reduce(job)
    np.testing.assert_array_equal(merged.positions, whole.positions)
    np.testing.assert_array_equal(merged.rows, rows[whole.positions])


@pytest.mark.parametrize("method", SEEDINGS)
def test_unit_weights_change_nothing(method):
    rows = blobs(30_000, 2, 10)
    plain, weighted = (
        KMeans(10, init=method, max_iter=2, random_state=0).fit(rows, sample_weight=weights)
        for weights in (None, np.ones(len(rows)))
    )
    np.testing.assert_array_equal(plain.labels_, weighted.labels_)


@pytest.mark.parametrize("seed", range(3))
def test_parallel_seeding_strands_no_center_in_many_dimensions(seed):
    """A centre that is one row loses every other row to centres that are means of many."""
    rows = np.random.default_rng(0).standard_normal((10_000, 180), np.float32)
    model = KMeans(17, init="k-means||", max_iter=5, random_state=seed).fit(rows)
    assert model.cluster_sizes_.min() > 100


@pytest.mark.parametrize(
    ("n_clusters", "row_bytes", "expected"),
    [
        (3, 8, 16_384),
        (550, 24, 35_200),
        (3_000, 8, 65_536),
        (10_000, 512, 131_072),
        (3, 4_096, 2_048),
        (1_024, 4_096, 16_384),
        (256, 4_096, 8_192),
        (100_000, 4_096, 400_000),
        (2, 2**20, 256),
    ],
)
def test_the_pool_has_its_documented_size(n_clusters, row_bytes, expected):
    assert pool_rows(n_clusters, row_bytes) == expected


def seed_for_minutes(on_progress):
    rows = np.random.default_rng(0).standard_normal((100_000, 64), np.float32)
    options = {"init": "k-means++", "max_iter": 1, "engine_options": {"backend": "cpu", "client": None}}
    run_fit(rows[:2000], 100, **options)  # compiles the kernels
    with pytest.raises(KeyboardInterrupt):
        run_fit(rows, 20_000, on_progress=on_progress, **options)


@pytest.mark.slow
def test_ctrl_c_ends_a_long_seeding_within_seconds():
    timer, began = threading.Timer(3, os.kill, [os.getpid(), signal.SIGINT]), []

    def start_timer(progress):
        if (progress.phase, progress.iteration) == ("seeding", 1):
            began.append(time.monotonic())
            timer.start()

    try:
        seed_for_minutes(start_timer)
    finally:
        timer.cancel()
    assert time.monotonic() - began[0] < 30


@pytest.mark.slow
def test_a_long_seeding_shows_its_progress():
    def stop_after_a_pool(progress):
        if progress.phase == "seeding" and progress.iteration > 1:
            assert progress.iteration < progress.total / 10
            raise KeyboardInterrupt

    seed_for_minutes(stop_after_a_pool)
