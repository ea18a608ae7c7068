"""Labels from KMeans are those of the float64 oracle."""

import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.exceptions import ConvergenceWarning

from daskkm import KMeans
from daskkm.passes.sampling import largest_positive
from tests import oracle
from tests.algorithms.helpers import SEEDINGS, assert_exact


@pytest.mark.parametrize("offset", [0, 10, 1e3, 1e5])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("n_rows", "n_features"), [(20_000, 2), (10_000, 32), (600, 1000)])
def test_labels_are_exact_at_any_offset(n_rows, n_features, dtype, offset):
    rows = (np.random.default_rng(0).standard_normal((n_rows, n_features)) + offset).astype(dtype)
    model = KMeans(20, max_iter=4, random_state=0).fit(rows)
    assert model.cluster_centers_.dtype == dtype
    assert_exact(model, rows)
    np.testing.assert_array_equal(model.predict(rows), model.labels_)


@pytest.mark.parametrize("init", ["k-means++", "k-means||"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("repeats", [50, [30_000, 3000, 300, 30, 3, 1, 1, 1, 1, 1]])
def test_ten_distinct_rows_far_away_give_ten_distinct_centers(init, dtype, repeats):
    distinct = (np.random.default_rng(0).standard_normal((10, 32)) + 1e5).astype(dtype)
    model = KMeans(10, init=init, max_iter=1, random_state=0).fit(np.repeat(distinct, repeats, axis=0))
    assert model.history_[0]["inertia"] == 0  # the seeding found them all, with no help from relocation
    assert sorted(oracle.assign(distinct, model.cluster_centers_)[0]) == list(range(10))


@st.composite
def hard_tables(draw):
    n_rows, n_features = draw(st.integers(1, 300)), draw(st.sampled_from([1, 2, 3, 7, 16, 33]))
    dtype = draw(st.sampled_from([np.float32, np.float64]))
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    rows = rng.standard_normal((n_rows, n_features))
    if draw(st.booleans()):  # ties and repeats
        rows = np.round(rows)
    rows[rng.random(n_rows) < draw(st.sampled_from([0, 0.02, 0.5]))] += 1e6
    rows += draw(st.sampled_from([0, 1e3, -1e5]))
    exponents = [-40, -14, 0, 30] if dtype == np.float32 else [-400, -14, 0, 400]
    return (rows * 2.0 ** draw(st.sampled_from(exponents))).astype(dtype)


@settings(max_examples=150)
@given(hard_tables(), st.integers(1, 40), st.sampled_from(SEEDINGS), st.booleans(), st.integers(1, 8))
def test_any_fit_is_consistent_with_the_oracle(rows, n_clusters, init, weighted, max_iter):
    weights = np.arange(1, len(rows) + 1) % 4 * 0.5 if weighted else None
    model = KMeans(min(n_clusters, len(rows)), init=init, max_iter=max_iter, tol=0, random_state=0)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.simplefilter("ignore", ConvergenceWarning)
        model.fit(rows, sample_weight=weights)
    assert_exact(model, rows, weights)
    distances = np.sqrt(oracle.squared_distances(rows, model.cluster_centers_))
    np.testing.assert_allclose(model.transform(rows), distances, rtol=1e-5)


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [(t, np.float32) for t in ["f2", "f4", "i1", "u1", "i2", "u2"]]
    + [(t, np.float64) for t in ["f8", "i4", "i8"]],
)
@pytest.mark.parametrize("sample_size", [None, 100])
def test_centers_are_as_wide_as_the_values_need(dtype, expected, sample_size):
    rows = np.random.default_rng(0).integers(0, 120, (500, 3)).astype(dtype)
    model = KMeans(4, sample_size=sample_size, random_state=0).fit(rows)
    assert model.cluster_centers_.dtype == model.transform(rows).dtype == expected
    assert model.labels_.dtype == np.int32
    assert_exact(model, rows)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_float32_values_whose_squares_leave_float32(scale):
    rows = (np.random.default_rng(0).standard_normal((2000, 4)) * scale).astype(np.float32)
    model = KMeans(5, random_state=0).fit(rows)
    assert_exact(model, rows)
    assert model.inertia_ <= model.history_[-1]["inertia"] * (1 + 1e-6) < np.inf


@given(
    st.lists(st.sampled_from([0.0, np.nan, 1.0, 2.0, 3.0, 7.5]), min_size=1, max_size=200), st.integers(1, 9)
)
def test_the_farthest_rows_are_those_of_a_plain_sort(values, count):
    expected = sorted((i for i, value in enumerate(values) if value > 0), key=lambda i: -values[i])[:count]
    assert largest_positive(np.array(values), count).tolist() == expected
