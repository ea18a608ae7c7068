"""Labels and Lloyd steps of every back end, against the oracle."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from daskkm.protocols import Preparation, Rows, center_dtype
from tests import oracle
from tests.kernels.backend_checks import (
    STORED_TYPES,
    DictMemo,
    assert_same_bits,
    check_assign,
    check_block,
    check_totals,
    noise,
    prepared,
    step_totals,
    upload_rows,
    whole_range,
)

FLOATS = ["float32", "float64"]
# (rows, features, clusters): low d, small k with large d, and large k × d.
REGIMES = [(701, 2, 150), (131, 300, 3), (301, 40, 70)]
each_regime = pytest.mark.parametrize("shape", REGIMES, ids=str)
each_float = pytest.mark.parametrize("dtype", FLOATS)


def large(*values):
    return pytest.param(*values, marks=pytest.mark.large)


@each_float
@pytest.mark.parametrize("offset", [0, 10, 1e3, 1e5])
@pytest.mark.parametrize("n_features", [1, 2, 3, 17, 32, 1000])
def test_labels_are_exact_at_any_offset(backend, n_features, offset, dtype):
    n_rows, n_clusters = (70, 9) if n_features == 1000 else (523, 37)
    check_block(backend, *noise(n_rows, n_features, n_clusters, dtype, offset))


@pytest.mark.large
@pytest.mark.parametrize("offset", [0, 1e3])
@pytest.mark.parametrize(
    "shape",
    [
        (5003, 1000, 3),
        (9001, 180, 17),
        (20_011, 32, 100),
        (20_011, 6, 550),
        (9001, 2, 3000),
        (1201, 128, 1024),
        (301, 768, 300),
        (101, 5000, 40),
        (301, 3, 100_000),
        (300_007, 8, 2),
    ],
    ids=str,
)
def test_large_shapes(backend, shape, offset):
    check_block(backend, *noise(*shape, offset=offset))


@pytest.mark.parametrize("n_clusters", [1, 2, 5, 8, 9, 16, 31, 33, 65, 129, 257])
@pytest.mark.parametrize(("n_rows", "n_features"), [(1, 5), (15, 64), (65, 7), (129, 33), (257, 2)])
def test_ragged_shapes(backend, n_rows, n_features, n_clusters):
    check_block(backend, *noise(n_rows, n_features, n_clusters))


@each_regime
@pytest.mark.parametrize("dtype", STORED_TYPES)
def test_every_stored_type(backend, dtype, shape):
    values = whole_range(*shape[:2], dtype)
    check_block(backend, values, (values[: shape[2]] * 0.75).astype(center_dtype(dtype)))


def test_every_float16_value(backend):
    values = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(-1, 1)
    check_block(backend, values, np.float32([[-3e4], [-1e-7], [0], [2e-7], [1e-4], [7]]))


@each_regime
@pytest.mark.parametrize(
    ("stored", "fitted"),
    [("float32", "float64"), ("float64", "float32"), ("float16", "float64"), ("int32", "float32")],
)
def test_rows_and_centers_of_different_precision(backend, stored, fitted, shape):
    values, centers = noise(*shape, "float64", offset=1000, scale=4)
    centers[1] = centers[0] + 1e-9  # only float64 centres tell these apart
    check_block(backend, values.astype(stored), centers.astype(fitted))


@each_regime
@each_float
def test_ties_go_to_the_lowest_index(backend, dtype, shape):
    values, centers = noise(*shape, dtype, scale=2)
    centers = centers.round()
    centers[-1] = centers[0]
    labels = check_assign(backend, values.round(), centers)
    assert len(centers) - 1 not in labels
    check_block(backend, values.round(), centers)


@each_regime
def test_identical_centers(backend, shape):
    values, centers = noise(*shape)
    centers[:] = centers[0]
    assert check_block(backend, values, centers).counts[0] == len(values)


@each_regime
@each_float
def test_rows_on_borders(backend, dtype, shape):
    """Midpoints of pairs of centres, where rounding alone decides."""
    _, centers = noise(*shape, dtype, offset=3)
    distances = oracle.squared_distances(centers, centers)
    first = np.arange(shape[0]) % len(centers)
    second = distances.argsort(axis=1)[first, 1]
    values = (centers[first] + centers[second]) / 2
    nudge = np.random.default_rng(1).integers(-2, 3, values.shape) * np.spacing(values)
    check_block(backend, (values + nudge).astype(dtype), centers)


@each_regime
@each_float
def test_many_centers_within_rounding_of_each_other(backend, dtype, shape):
    """The nearest centre is then seldom among the best two scores."""
    values, centers = noise(*shape, dtype)
    nudge = np.random.default_rng(1).integers(-3, 4, centers.shape) * np.spacing(centers[0])
    centers[1:] = (centers[0] + nudge)[1:]
    check_block(backend, values, centers)


def test_feature_order_defines_the_sum(backend):
    """The same squares in another order round differently, as does a fused multiply-add."""
    rng = np.random.default_rng(0)
    for n_features in (3, 8, 70):
        base = rng.standard_normal(n_features)
        centers = np.array([rng.permutation(base) for _ in range(20)])
        values = np.repeat(rng.standard_normal((100, 1)), n_features, axis=1)
        assert len(set(check_assign(backend, values, centers))) > 1


@each_regime
@pytest.mark.parametrize("far", [1e4, 1e12, 1e30])
def test_one_far_center(backend, shape, far):
    values, centers = noise(*shape)
    centers[1] = far
    values[5] = far
    check_block(backend, values, centers)


@each_regime
@each_float
@pytest.mark.parametrize("gap", [1e3, 1e5, 1e7])
def test_two_distant_groups(backend, gap, dtype, shape):
    values, centers = noise(*shape, dtype)
    values[::2] += gap
    centers[::2] += gap
    check_block(backend, values, centers)


@each_regime
@pytest.mark.parametrize(
    ("dtype", "scale"),
    [("float32", scale) for scale in (1e-44, 1e-40, 1e-30, 1e-22, 1e-19, 1e-6, 1e5, 1e18, 1e20, 1e30, 5e37)]
    + [("float64", scale) for scale in (1e-320, 1e-162, 1e-155, 1e-50, 1e50, 1e150)]
    + [("float16", scale) for scale in (1e-7, 1e-4, 1e4)],
)
def test_overflow_and_underflow(backend, dtype, scale, shape):
    check_block(backend, *noise(*shape, dtype, scale=scale))


@each_regime
def test_the_largest_float32_values(backend, shape):
    values, centers = noise(*shape)
    largest = np.finfo(np.float32).max
    check_block(backend, np.sign(values) * largest, np.tanh(centers) * largest)


@each_regime
def test_distances_that_overflow_float64_tie(backend, shape):
    values, centers = noise(*shape, "float64", scale=1e200)
    values[3] = centers[2]
    assert_array_equal(np.flatnonzero(check_assign(backend, values, centers)), [3])


@each_regime
def test_rows_of_very_different_size(backend, shape):
    values, centers = noise(*shape)
    values *= 10 ** np.random.default_rng(1).uniform(-40, 36, (len(values), 1))
    check_block(backend, values, centers)


@each_regime
def test_units_do_not_matter(backend, shape):
    values, centers = noise(*shape)
    unit = np.float32(2**-14)
    assert_array_equal(
        check_assign(backend, values * unit, centers * unit), check_assign(backend, values, centers)
    )


@each_regime
@pytest.mark.parametrize("dtype", ["float16", *FLOATS])
def test_rows_that_are_not_finite_are_omitted(backend, dtype, shape):
    values, centers = noise(*shape, dtype)
    values[0, 0], values[17, -1], values[64, 1], values[-1] = np.nan, np.inf, -np.inf, np.nan
    assert check_block(backend, values, centers).counts.sum() == len(values) - 4
    assert check_block(backend, np.full_like(values, np.nan), centers).inertia == 0


@each_regime
@each_float
def test_weights(backend, dtype, shape):
    values, centers = noise(*shape, dtype)
    weights = np.random.default_rng(1).exponential(size=len(values))
    weights[::3] = 0
    values[3] *= 50  # the farthest row, but without weight
    check_block(backend, values, centers, weights)
    check_block(backend, values, centers, np.zeros(len(values)))


@each_regime
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int16", "int32"])
@pytest.mark.parametrize("parts", ["nodata", "scale", "norm", "nodata scale norm"])
def test_preparation(backend, parts, dtype, shape):
    rng = np.random.default_rng(2)
    values = (rng.standard_normal(shape[:2]) * 50).astype(dtype)
    values[-1], values[-2, -1] = 0, -1000
    scaled = "scale" in parts
    preparation = Preparation(
        nodata=-1000.0 if "nodata" in parts else None,
        offset=rng.standard_normal(shape[1]) if scaled else None,
        scale=rng.uniform(10, 90, shape[1]) if scaled else None,
        unit_norm="norm" in parts,
    )
    expected = prepared(values, preparation)
    centers = np.nan_to_num(expected[: shape[2]])
    check_block(backend, values, centers, rng.random(len(values)), preparation)

    offsets = np.array([7, 0, 7, 100])
    gathered = backend.gather(upload_rows(backend, values, None, preparation), offsets)
    assert gathered.dtype == expected.dtype
    assert_array_equal(gathered, expected[offsets])


def test_a_row_that_overflows_when_prepared_is_omitted(backend):
    preparation = Preparation(offset=np.zeros(1), scale=np.array([1e-10]))
    labels = check_assign(backend, np.float32([[1], [1e30]]), np.float32([[0], [1e10]]), preparation)
    assert_array_equal(labels, [1, -1])


@pytest.mark.parametrize("n_features", [1, 3, 17])
def test_odd_widths(backend, n_features):
    values = np.zeros((4, n_features), np.float32)
    values[:, 0] = [0, 2, 10, 12]
    centers = backend.load_centers(values[[0, 3]], values.dtype)
    update = backend.update(backend.step(upload_rows(backend, values), centers), centers, False)
    assert_array_equal(update.centers[:, 0], [1, 11])
    assert step_totals(backend, values, update.centers).inertia == 4


def test_padding_is_never_a_label(backend):
    assert check_assign(backend, np.float32([[-1, -2]]), np.float32([[1, 0], [0, 1]])) == [0]


def test_narrow_types_are_summed_wide(backend):
    halves = step_totals(backend, np.full((2000, 1), 300, np.float16), np.float32([[0]]))
    assert halves.sums == [[600_000]]
    octets = step_totals(backend, np.uint8([[0], [1], [254], [255]]), np.float32([[0], [255]]))
    assert_array_equal(octets.means(np.zeros((2, 1)), False), [[0.5], [254.5]])


def test_weighted_inertia(backend):
    totals = step_totals(backend, np.float32([[0], [4]]), np.float32([[1]]), [3, 1])
    assert (totals.inertia, totals.sums[0, 0], totals.weights[0]) == (12, 4, 4)


def test_counts_do_not_overflow(backend):
    totals = step_totals(backend, np.float32([[1]]), np.float32([[0]]))
    left, right = (dataclasses.replace(totals, counts=np.array([2**31])) for _ in range(2))
    assert backend.totals(backend.merge(left, right)).counts == [2**32]


@pytest.mark.large
def test_offsets_past_32_bits(backend):
    values = np.zeros((2**21 + 3, 1024), np.uint8)  # untouched pages take no host memory
    values[-1] = 200
    rows = upload_rows(backend, values)
    centers = backend.load_centers(np.float32([[0] * 1024, [199] * 1024]), values.dtype)
    totals = backend.totals(backend.step(rows, centers))
    assert_array_equal(totals.counts, [len(values) - 1, 1])
    assert (totals.sums[1] == 200).all()
    assert (backend.gather(rows, np.array([len(values) - 1])) == 200).all()


@pytest.mark.parametrize("exported", [(), (0,), (1,), (0, 1)], ids=str)
def test_merge_has_the_bits_of_host_addition(backend, exported):
    values, centers = noise(400, 9, 11)
    halves = [values[:150], values[150:]]
    loaded = backend.load_centers(centers, values.dtype)
    partials = [backend.step(upload_rows(backend, half), loaded) for half in halves]
    for index in exported:
        partials[index] = backend.totals(partials[index])
    expected = step_totals(backend, halves[0], centers) + step_totals(backend, halves[1], centers)
    assert_same_bits(backend.totals(backend.merge(*partials)), expected)


@each_float
@pytest.mark.parametrize("exported", [False, True])
@pytest.mark.parametrize("empty_cluster", [False, True])
@pytest.mark.parametrize("unit_norm", [False, True])
def test_update(backend, unit_norm, empty_cluster, exported, dtype):
    values, centers = noise(400, 5, 7, dtype)
    if empty_cluster:
        centers[2] = 100
    totals = step_totals(backend, values, centers)
    loaded = backend.load_centers(centers, values.dtype)
    partial = backend.step(upload_rows(backend, values), loaded)
    update = backend.update(backend.totals(partial) if exported else partial, loaded, unit_norm)

    assert update.centers.dtype == dtype
    assert_allclose(update.centers, totals.means(centers, unit_norm), rtol=4 * np.finfo(dtype).eps)
    assert_allclose(update.shift, ((update.centers.astype(np.float64) - centers) ** 2).sum(), rtol=1e-12)
    assert_array_equal(update.counts, totals.counts)
    assert update.inertia == totals.inertia
    if empty_cluster:
        assert_array_equal(update.centers[2], centers[2])
        assert_same_bits(update.totals, totals)
    else:
        assert update.totals is None


def test_cosine_center(backend):
    values = np.float32([[5, 0], [0, 1]])
    rows = upload_rows(backend, values, None, Preparation(unit_norm=True))
    centers = backend.load_centers(np.float32([[1, 0]]), values.dtype)
    assert_allclose(backend.update(backend.step(rows, centers), centers, True).centers, [[0.5**0.5] * 2])


@each_regime
def test_a_memo_never_changes_the_bits(backend, shape):
    values, centers = noise(*shape)
    rows, memo = upload_rows(backend, values), DictMemo()
    for _ in range(4):
        loaded = backend.load_centers(centers, values.dtype)
        totals = backend.totals(backend.step(rows, loaded, memo))
        assert_same_bits(totals, step_totals(backend, values, centers))
        check_totals(totals, values, centers)
        centers = totals.means(centers, False)


@each_regime
def test_inputs_are_left_alone(backend, shape):
    values, centers = noise(*shape, offset=100)
    before = values.copy(), centers.copy()
    values.flags.writeable = centers.flags.writeable = False
    rows = upload_rows(backend, values)
    check_totals(backend.totals(backend.step(rows, backend.load_centers(centers, values.dtype))), *before)
    assert_array_equal(backend.download(rows.values), before[0])
    assert_array_equal(centers, before[1])


def test_borrowed_blocks(backend):
    """As the engine streams them: several are under way before any result is looked at."""
    values, centers = noise(600, 12, 10)
    loaded, partial = backend.load_centers(centers, values.dtype), None
    for block in np.split(values, 6):
        staged = backend.host_empty(block.shape, block.dtype)
        staged[:] = block
        borrowed = backend.upload(staged, keep=False)
        latest = backend.step(Rows(borrowed), loaded)
        backend.release(borrowed)
        partial = latest if partial is None else backend.merge(partial, latest)
    totals = backend.totals(partial)
    assert len(totals.peaks) == 6
    check_totals(dataclasses.replace(totals, peaks=totals.peaks.max(keepdims=True)), values, centers)


@each_regime
def test_threads_share_centers(backend, shape):
    values, centers = noise(*shape)
    rows, loaded = upload_rows(backend, values), backend.load_centers(centers, values.dtype)
    with ThreadPoolExecutor(1 if backend.on_device else 4) as pool:
        results = list(pool.map(lambda _: backend.totals(backend.step(rows, loaded)), range(6)))
    for totals in results:
        assert_same_bits(totals, step_totals(backend, values, centers))


def test_description(backend):
    assert {"device", "kernels", "fallback"} <= set(backend.describe())
    assert backend.on_device == (backend.name == "cuda") == (backend.free_device_bytes() > 0)
    assert 0 < backend.workspace_bytes(8192, 128, 1024, np.dtype("float32")) < 2**28


@settings(max_examples=120)
@given(
    shape=st.tuples(st.integers(1, 150), st.sampled_from([1, 2, 3, 5, 8, 16, 31, 70]), st.integers(1, 90)),
    dtype=st.sampled_from(FLOATS),
    log_scale=st.integers(-42, 28),
    offset=st.sampled_from([0, 1, 1e3, 1e5, 1e7]),
    gap=st.sampled_from([0, 0, 30, 1e4, 1e8]),
    feature_decades=st.sampled_from([0, 3, 12]),
    on_grid=st.booleans(),
    seed=st.integers(0, 2**16),
)
def test_hard_scales_and_shapes(
    backend, shape, dtype, log_scale, offset, gap, feature_decades, on_grid, seed
):
    rng = np.random.default_rng(seed)
    points = np.concatenate(noise(*shape, "float64", seed=seed))
    if on_grid:
        points = (2 * points).round()
    points += offset + gap * rng.integers(-1, 2, (len(points), 1))
    points *= 10 ** (log_scale - rng.uniform(0, feature_decades, shape[1]))
    check_block(backend, *np.split(points.astype(dtype), [shape[0]]))
