"""The nearest few centres, on every back end, against a stable sort of the oracle's distances."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from daskkm.kernels.cuda.selfcheck import hard_block
from daskkm.protocols import Preparation
from tests.kernels.backend_checks import check_rank, noise, prepared, whole_range


@pytest.mark.parametrize("count", [1, 5, 70])
def test_rank_orders_the_centers(backend, count):
    values, centers = noise(67, 19, 70, offset=1e3)
    values[3, 2], values[66, 0] = np.nan, np.inf
    assert_array_equal(check_rank(backend, values, centers, count)[[3, 66]], -1)


@pytest.mark.parametrize("dtype", ["float16", "float64", "uint8", "int64"])
def test_rank_of_stored_and_prepared_rows(backend, dtype):
    values, cosine = whole_range(40, 9, dtype), Preparation(unit_norm=True)
    check_rank(backend, values, prepared(values)[:33], 4)
    check_rank(backend, values, prepared(values, cosine)[:33], 4, cosine)


@pytest.mark.parametrize("count", [2, 10, 100])
def test_rank_among_many_centers_near_ties_and_far_rows(backend, count):
    values, centers = hard_block(50, 30, 530)
    values[::7] *= 1e5  # their operands are clamped
    check_rank(backend, values, centers, count)


def test_rank_follows_the_defining_sum(backend):
    """These centres' distances differ only by the order in which their squares are added."""
    rng = np.random.default_rng(0)
    base = rng.standard_normal(70)
    centers = np.array([rng.permutation(base) for _ in range(40)])
    check_rank(backend, np.outer(rng.standard_normal(30), np.ones(70)), centers, 6)


@settings(max_examples=25)
@given(
    shape=st.tuples(st.integers(1, 20), st.integers(1, 20), st.integers(3, 80)),
    scale=st.sampled_from([1e-320, 1e-162, 1, 1e154, 1e200]),
    seed=st.integers(0, 2**16),
)
def test_rank_with_ties_at_any_scale(backend, shape, scale, seed):
    values, centers = noise(*shape, "float64", scale=2, seed=seed)
    check_rank(backend, values.round() * scale, centers.round() * scale, 3)
