"""Pruning on the CPU changes the work and never a bit."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from daskkm.kernels.cpu import CpuBackend
from daskkm.protocols import Preparation, Rows
from tests import oracle
from tests.kernels.backend_checks import DictMemo, assert_same_bits, check_block, noise


def blobs(n_rows, n_features, n_means, dtype="float32", seed=0):
    rng = np.random.default_rng(seed)
    means = 4 * rng.standard_normal((n_means, n_features))
    return (means[rng.integers(0, n_means, n_rows)] + rng.standard_normal((n_rows, n_features))).astype(dtype)


class Twins:
    """A back end that prunes and one that does not, held to the same bits."""

    def __init__(self, memo=None):
        self.pruning, self.plain, self.memo = CpuBackend(), CpuBackend(prune=False), memo or DictMemo()

    def step(self, rows, centers):
        """Returns the totals, and the share of a full scan that the pruning step did."""
        loaded, unpruned = (
            each.load_centers(centers, rows.values.dtype) for each in (self.pruning, self.plain)
        )
        found, expected = self.pruning.assign(rows, loaded, self.memo), self.plain.assign(rows, unpruned)
        assert_array_equal(found.labels, expected.labels)
        assert_array_equal(found.distances, expected.distances)
        before = self.pruning.pairs_scanned
        totals = self.pruning.step(rows, loaded, self.memo)
        assert_same_bits(totals, self.plain.step(rows, unpruned, DictMemo()))
        return totals, (self.pruning.pairs_scanned - before) / (len(rows.values) * len(centers))

    def iterate(self, rows, centers, count):
        shares = []
        for _ in range(count):
            totals, share = self.step(rows, centers)
            centers = totals.means(centers, False)
            shares.append(share)
        return centers, shares


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize(("n_features", "n_clusters"), [(6, 200), (40, 50), (128, 130), (700, 4)])
def test_carried_lower_bounds_save_most_scans(n_features, n_clusters, dtype):
    values = blobs(5000, n_features, 2 * n_clusters, dtype)
    values[100::97, 1] = np.nan
    rows = Rows(values, np.random.default_rng(0).random(len(values)))
    _, shares = Twins().iterate(rows, values[:n_clusters].astype(np.result_type(dtype, "float32")), 20)
    assert shares[0] >= 1
    assert shares[-1] < 0.3


def test_blocks_of_several_pieces():
    values = blobs(70_001, 8, 100)
    _, shares = Twins().iterate(Rows(values), values[:80], 8)
    assert shares[-1] < 0.7


def test_one_restless_center_does_not_use_up_the_lower_bounds():
    values, twins = blobs(4000, 16, 100), Twins()
    centers, _ = twins.iterate(Rows(values), values[:120], 15)
    centers[7] = values[3000]
    assert twins.step(Rows(values), centers)[1] < 0.3


def test_lower_bounds_are_not_used_where_they_would_lose():
    twins, values = Twins(), noise(3000, 32, 1)[0]
    for seed in range(3):
        assert twins.step(Rows(values), noise(1, 32, 100, seed=seed)[1])[1] < 1.01


def test_a_block_may_be_stepped_twice_or_miss_a_step():
    values, twins = blobs(3000, 16, 100), Twins()
    rows = Rows(values)
    centers, _ = twins.iterate(rows, values[:60], 2)
    twins.step(rows, centers)
    assert twins.step(rows, centers)[1] < 0.05

    # Other blocks were stepped meanwhile, and the last move was tiny: it is not the move since the memo.
    elsewhere = centers[::-1].copy()
    twins.pruning.load_centers(elsewhere, values.dtype)
    assert twins.step(rows, elsewhere + np.float32(1e-4))[1] >= 1


def test_lower_bounds_belong_to_one_preparation_and_back_end():
    values, twins = blobs(3000, 16, 100), Twins()
    centers, _ = twins.iterate(Rows(values), values[:60], 3)
    assert Twins(twins.memo).step(Rows(values), centers)[1] >= 1
    twins.step(Rows(values), centers)
    moved = Preparation(offset=np.full(16, 3.0), scale=np.ones(16))
    assert twins.step(Rows(values, None, moved), centers)[1] >= 1


def test_centers_changed_in_place_are_loaded_anew():
    values, centers = noise(500, 16, 40)
    twins = Twins()
    twins.step(Rows(values), centers)
    centers[:] = centers[::-1].copy()
    assert_array_equal(twins.step(Rows(values), centers)[0].counts, oracle.totals(values, centers)[2])


def test_a_full_memo_only_costs_work():
    values, twins = blobs(3000, 16, 100), Twins(DictMemo(limit=1000))
    _, shares = twins.iterate(Rows(values), values[:60], 6)
    assert min(shares) >= 1
    assert not twins.memo.entries


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_center_that_moves_straight_at_a_row_uses_its_whole_floor(dtype):
    """The triangle inequality is then tight, and ends in a tie that the moved centre wins."""
    centers = np.zeros((40, 16), dtype)
    centers[:, 0] = 8 * np.arange(40)
    values = np.repeat(centers[1::2], 20, axis=0)
    values[:, 0] -= np.tile(np.arange(20) / 8, 20)
    twins = Twins()
    for _ in range(30):
        totals, share = twins.step(Rows(values), centers)
        assert_array_equal(totals.counts, oracle.totals(values, centers)[2])
        centers[::2, 0] += 0.25
    assert share < 0.9


@settings(max_examples=40)
@given(
    shape=st.sampled_from([(400, 5, 110), (300, 24, 40), (100, 260, 3)]),
    dtype=st.sampled_from(["float32", "float64"]),
    log_scale=st.integers(-40, 25),
    offset=st.sampled_from([0, 1e3, 1e6]),
    log_moves=st.lists(st.integers(-8, 1), min_size=2, max_size=5),
    seed=st.integers(0, 2**16),
)
def test_any_moves_at_any_scale(shape, dtype, log_scale, offset, log_moves, seed):
    rng, twins, scale = np.random.default_rng(seed), Twins(), 10.0**log_scale
    values, centers = noise(*shape, dtype, offset * scale, scale, seed)
    for log_move in log_moves:
        twins.step(Rows(values), centers)
        moves = rng.standard_normal(centers.shape) * rng.random((len(centers), 1)) ** 20
        centers = (centers + moves * scale * 10.0**log_move).astype(dtype)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("n_features", "n_clusters"), [(1, 256), (2, 700), (3, 3000), (4, 6000)])
def test_cells_save_most_scans(n_features, n_clusters, dtype):
    points = np.random.default_rng(0).random((8000 + n_clusters, n_features)).astype(dtype)
    centers, values = np.split(points, [n_clusters])
    values[::50] = np.nan
    assert max(Twins().iterate(Rows(values), centers, 2)[1]) < 0.3


def test_cells_leave_scattered_rows_to_the_scan():
    values, centers = noise(4000, 2, 600)
    assert Twins().step(Rows(values * 1000), centers)[1] > 0.7


@settings(max_examples=40)
@given(
    n_features=st.integers(1, 2),
    dtype=st.sampled_from(["float32", "float64"]),
    log_scale=st.integers(-44, 28),
    offset=st.sampled_from([0, 1e3, 1e7]),
    grid=st.sampled_from([1, 10, 1e6]),
    spoiler=st.sampled_from([0, 1e38, np.inf, -np.inf, np.nan]),
    seed=st.integers(0, 2**16),
)
def test_cells_with_ties_and_hard_scales(n_features, dtype, log_scale, offset, grid, spoiler, seed):
    points = np.random.default_rng(seed).standard_normal((2100, n_features))
    centers, values = np.split(
        (((points * grid).round() / grid + offset) * 10.0**log_scale).astype(dtype), [600]
    )
    values[5, 0] = values[9, -1] = spoiler
    check_block(CpuBackend(), values, centers)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize(("n_features", "n_clusters"), [(1, 200), (3, 301), (5, 420)])
def test_neighbours_save_most_scans_at_once(n_features, n_clusters, dtype):
    """In the second iteration, when the centres move too far for carried lower_bounds."""
    values = np.random.default_rng(0).random((40_000, n_features)).astype(dtype)
    centers = values[:n_clusters].astype(np.result_type(dtype, "float32"))
    values[::50] = np.nan
    _, shares = Twins().iterate(Rows(values), centers, 2)
    assert shares[0] >= 1
    assert shares[1] < 0.25


def test_neighbours_of_a_wrong_label_only_cost_work():
    twins, (values, centers) = Twins(), noise(10_000, 3, 300)
    twins.step(Rows(values), centers)
    assert twins.step(Rows(values), centers[::-1].copy())[1] > 0.8


def test_neighbours_are_not_searched_where_rows_outrun_their_lists():
    twins, (values, centers) = Twins(), noise(10_000, 3, 300)
    for shrink in (0.01, 0.02):
        share = twins.step(Rows(values), centers * np.float32(shrink))[1]
    assert share < 1.05


@settings(max_examples=30)
@given(
    n_features=st.sampled_from([1, 3]),
    dtype=st.sampled_from(["float32", "float64"]),
    log_scale=st.integers(-44, 28),
    offset=st.sampled_from([0, 1e3, 1e7]),
    grid=st.sampled_from([1, 10, 1e6]),
    spoiler=st.sampled_from([0, 1e38, np.inf, np.nan]),
    seed=st.integers(0, 2**16),
)
def test_neighbours_with_ties_and_hard_scales(n_features, dtype, log_scale, offset, grid, spoiler, seed):
    points = np.random.default_rng(seed).standard_normal((7000, n_features))
    centers, values = np.split(
        (((points * grid).round() / grid + offset) * 10.0**log_scale).astype(dtype), [200]
    )
    values[5, 0], twins = spoiler, Twins()
    for row in range(6, 9):
        centers[row] = values[row] if row < 8 else 3e38
        twins.step(Rows(values), centers)
