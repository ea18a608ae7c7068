"""Products in 8 bits, and the routes that a start takes with them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from daskkm.kernels.cpu import CpuBackend
from daskkm.kernels.cpu.codes import add_six_products, empty_codes, round_panel, round_points
from daskkm.kernels.cpu.compiler import PANEL_REGISTERS, kernel, read_only
from daskkm.kernels.cpu.scan import register_lanes
from daskkm.kernels.cpu.vectors import store
from tests import oracle
from tests.kernels.test_cpu_search import spectrum

HEIGHT = PANEL_REGISTERS * register_lanes(np.dtype(np.float32))


@kernel
def multiply(panel, words, codes, found, scores):
    steps, norms, errors = round_panel(panel, 0, len(panel), 1e-19, words, 0)
    store(found, 0, steps)
    store(found, HEIGHT, norms)
    store(found, 2 * HEIGHT, errors)
    add_six_products(words, 0, len(words), steps, codes, 0, scores, 0)


def extreme_points(kind, n_points, n_features, rng):
    points = rng.standard_normal((n_points, n_features))
    if kind == "equal":  # the largest sums that there can be
        points = np.repeat(rng.choice([-1.0, 1.0], (n_points, 1)), n_features, axis=1)
    elif kind == "one word":  # and the largest pairs
        points = np.sign(points[:, :1]) * (np.arange(n_features) < 4)
    elif kind == "uneven":
        points *= 10.0 ** rng.uniform(-6, 6, n_features)
    return read_only(points, np.float32)


@given(st.sampled_from(["plain", "equal", "one word", "uneven"]), st.integers(1, 80), st.integers(0, 99))
def test_no_sum_saturates_or_wraps_and_the_errors_are_those_of_rounding(kind, n_words, seed):
    rng, n_features = np.random.default_rng(seed), 4 * n_words
    rows, points = (extreme_points(kind, count, n_features, rng) for count in (HEIGHT, 6))
    codes, words = empty_codes(6, n_features, rows.dtype), np.zeros((n_words, HEIGHT), np.int32)
    round_points(points, np.zeros(n_features, np.float32), 1e-19, codes, 0)
    found, scores = np.zeros((3, HEIGHT), np.float32), np.zeros((6, HEIGHT), np.float32)
    multiply(rows.T.copy(), words, codes, found, scores)

    rounded_rows = (words.T.copy().view(np.uint8) - 128.0) * found[0][:, None]
    rounded_points = codes.values[:, :n_features] * (codes.steps[:, None] / -2.0).astype(np.float64)
    sizes = np.outer(*(np.linalg.norm(each, axis=1) for each in (rounded_points, rounded_rows)))
    assert (np.abs(scores + 2 * rounded_points @ rounded_rows.T) <= 2e-6 * sizes).all()
    for exact, rounded, norms, errors in (
        (rows, rounded_rows, *found[1:]),
        (points, rounded_points, codes.norms, codes.errors),
    ):
        assert_allclose(norms, np.square(rounded).sum(axis=1), rtol=1e-4)
        assert (
            np.abs(np.sqrt(errors) - np.linalg.norm(exact - rounded, axis=1)) <= 1e-5 * np.sqrt(norms)
        ).all()
        assert (errors < 0.03**2 * norms).all() or kind == "uneven"


@pytest.mark.parametrize(
    ("n_features", "gap", "first_scale"), [(33, 0, 1), (33, 1e4, 1), (33, 0, 300), (2, 0, 1), (300, 0, 1)]
)
def test_routed_labels_are_nearly_exact_and_do_not_depend_on_the_block(n_features, gap, first_scale):
    values, centers = spectrum(3000, n_features, 900, 2)
    for each in (values, centers):
        each[::2] += gap
        each[:, 0] *= first_scale
    values[11], centers[5] = np.nan, 1e20
    router = CpuBackend().load_routes(
        centers, oracle.assign(centers, centers[:30])[0], np.ones(900, np.float32)
    )
    labels, squares = router.nearest_two(values)
    assert labels[11, 0] == -1
    distances = np.delete(oracle.squared_distances(values, centers), 11, axis=0)
    found = np.take_along_axis(distances, np.delete(labels, 11, axis=0), axis=1)
    assert found[:, 0].sum() < 1.03 * distances.min(axis=1).sum()
    assert np.median(np.abs(np.delete(squares, 11, axis=0) / found - 1)) < 0.1
    assert_array_equal(router.nearest_two(values[100:103])[1], squares[100:103])
