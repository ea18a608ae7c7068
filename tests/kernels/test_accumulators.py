"""Any order and grouping of blocks gives the same bits, and those are as accurate as float64 sums."""

import copy
import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from daskkm.kernels.accumulators import BinnedSums, limbs_for
from daskkm.kernels.sparse import create_sparse_backend
from daskkm.protocols import Rows
from daskkm.protocols.sparse import SparseRows, as_sparse_rows
from tests import oracle
from tests.kernels.backend_checks import assert_same_bits, upload_rows

N_BLOCKS = 6
KINDS = ["plain", "outlier", "far", "uneven features", "weighted"]
orders = st.permutations(range(N_BLOCKS))
workers = st.lists(st.integers(0, 2), min_size=N_BLOCKS, max_size=N_BLOCKS)


def summed(terms, groups, n_limbs):
    totals = {}
    for term, group in zip(terms, groups, strict=True):
        totals.setdefault(group, BinnedSums.zeros(1, 1, n_limbs)).add(np.array([term]))
    total, *others = totals.values()
    for other in others:
        total += other
    return total.rounded().item()


@given(
    st.lists(st.floats(-1e300, 1e300), min_size=N_BLOCKS, max_size=N_BLOCKS),
    orders,
    workers,
    st.integers(2, 3),
)
def test_a_sum_is_free_of_order_and_loses_only_the_bits_below_its_last_limb(terms, order, groups, n_limbs):
    found = summed(terms, [0] * N_BLOCKS, n_limbs)
    assert summed([terms[at] for at in order], groups, n_limbs).hex() == found.hex()
    exact = sum(map(Fraction, terms))
    lost = N_BLOCKS * Fraction(max(map(abs, terms))) / 2 ** (40 * (n_limbs - 1))
    assert abs(Fraction(found) - exact) <= lost + 2 * Fraction(math.ulp(float(exact)))


@given(st.floats(allow_nan=False, allow_infinity=False))
def test_three_limbs_hold_any_float64(term):
    assert summed([term], [0], 3) == term


@pytest.mark.parametrize("terms", [(1, np.inf), (np.inf, -np.inf), (np.nan, 1), (1.7e308, 1.7e308)])
@pytest.mark.parametrize("groups", [(0, 0), (0, 1)])
def test_overflow_is_never_lost(terms, groups):
    with np.errstate(over="ignore"):
        assert not math.isfinite(summed(terms, groups, 2))


def hard_rows(kind, dtype):
    rng = np.random.default_rng(0)
    values = rng.standard_normal((40 * N_BLOCKS, 4)) * 10.0 ** rng.integers(-2, 3, (40 * N_BLOCKS, 1))
    weights = 10.0 ** rng.uniform(-9, 9, len(values)) if kind == "weighted" else None
    if kind == "outlier":
        values[100] = 1e20
    values = values * ([1e12, 1, 1e-12, 1e-25] if kind == "uneven features" else 1) + 3e6 * (kind == "far")
    return values.astype(dtype), weights, values[98:103].astype(dtype)


def check_any_order(backend, blocks, values, weights, centers):
    loaded, n_limbs = backend.load_centers(centers, values.dtype), limbs_for(values.dtype)
    partials = [backend.step(rows, loaded) for rows in blocks]

    def accumulated(indices):
        total = None
        for index in indices:
            total = backend.accumulate(total, index, partials[index], n_limbs)
        return total

    expected = backend.totals(backend.rounded(accumulated(range(N_BLOCKS))))
    labels = oracle.assign(values, centers)[0]
    terms = values.astype(np.float64) * (1 if weights is None else weights[:, None])
    for cluster, sums in enumerate(expected.sums):
        own = terms[labels == cluster]
        precision = 2e-15 if values.dtype == np.float64 else N_BLOCKS * 2.0**-40
        assert (np.abs(sums - list(map(math.fsum, own.T))) <= precision * np.abs(own).sum(axis=0)).all()
    assert_array_equal(expected.counts, np.bincount(labels, minlength=len(centers)))
    assert_allclose(expected.weights, np.bincount(labels, weights, len(centers)), rtol=1e-14)

    @settings(max_examples=8)
    @given(orders, workers, st.integers(1, 5))
    def check(order, groups, n_parts):
        shares = [[index for index in order if groups[index] == group] for group in set(groups)]
        exported = [backend.export(accumulated(share)) for share in shares]
        parts = []
        for number in range(n_parts):
            total, *others = (each.part(number, n_parts) for each in exported)
            parts.append(total := copy.deepcopy(total))
            for other in others:
                total += other
        rounded = [backend.totals(backend.rounded(part)) for part in parts]
        joined = {
            name: np.concatenate([getattr(each, name) for each in rounded])
            for name in ("sums", "weights", "counts")
        }
        assert_same_bits(type(expected)(**vars(rounded[0]) | joined), expected)
        for unit_norm in (False, True):
            updates = [
                backend.update(totals, loaded, unit_norm, part.first_cluster)
                for totals, part in zip(rounded, parts, strict=True)
            ]
            whole = backend.update(backend.rounded(accumulated(order)), loaded, unit_norm)
            for name in ("centers", "shifts"):
                assert_array_equal(
                    np.concatenate([getattr(each, name) for each in updates]), getattr(whole, name)
                )

    check()


def split(array):
    return [None] * N_BLOCKS if array is None else np.split(array, N_BLOCKS)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kind", KINDS)
def test_blocks_add_up_in_any_order_and_grouping(backend, kind, dtype):
    values, weights, centers = hard_rows(kind, dtype)
    blocks = [upload_rows(backend, *each) for each in zip(split(values), split(weights), strict=True)]
    check_any_order(backend, blocks, values, weights, centers)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kind", KINDS)
def test_sparse_blocks_add_up_in_any_order_and_grouping(kind, dtype):
    values, weights, centers = hard_rows(kind, dtype)
    values[::2, 1:3] = 0
    sparse = [as_sparse_rows(SparseRows(block), dtype) for block in split(values)]
    blocks = list(map(Rows, sparse, split(weights)))
    check_any_order(create_sparse_backend("cpu", 100), blocks, values, weights, centers)
