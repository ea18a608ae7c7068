"""Labels of every back end where rounding misleads: offsets, ties, far centres and extreme scales."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from tests import oracle
from tests.kernels.backend_checks import (
    FLOATS,
    check_assign,
    check_block,
    each_float,
    each_regime,
    noise,
)


@each_float
@pytest.mark.parametrize("offset", [0, 10, 1e3, 1e5])
@pytest.mark.parametrize("n_features", [1, 2, 3, 17, 32, 1000])
def test_labels_are_exact_at_any_offset(backend, n_features, offset, dtype):
    n_rows, n_clusters = (70, 9) if n_features == 1000 else (523, 37)
    check_block(backend, *noise(n_rows, n_features, n_clusters, dtype, offset))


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
