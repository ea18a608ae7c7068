"""The sparse back end against the dense float64 oracle."""

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st

from daskkm.kernels import create_backend
from daskkm.kernels.sparse import create_sparse_backend
from daskkm.protocols import Preparation, Rows, center_dtype
from daskkm.protocols.sparse import as_sparse_rows
from tests import oracle

BACKEND = create_sparse_backend("cpu", 100)
KINDS = ["normal", "counts", "unit", "offset", "huge column", "tiny", "mirrored"]


def sparse(dense):
    return as_sparse_rows(sp.csr_array(dense), dense.dtype)


def generated(kind, seed, dtype, density=0.1, n_clusters=9):
    """Rows and centres. All kinds but the first are full of ties, or of products that cancel."""
    rng = np.random.default_rng(seed)
    shape = (150, int(rng.integers(1, 300)))
    values = rng.integers(1, 3, shape) if kind in ("counts", "mirrored") else rng.standard_normal(shape)
    rows = values * (rng.random(shape) < density) * 1.0
    if kind == "unit":
        rows /= np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-9)
    elif kind == "offset":
        rows[:, ::7] += 10.0 ** rng.integers(3, 9)
    elif kind == "huge column":
        rows[:, rng.integers(shape[1])] = 1e15
    elif kind == "tiny":
        rows *= 1e-161 if dtype == np.float64 else 1e-40
    centers = rows[rng.integers(len(rows), size=n_clusters)]
    if kind == "mirrored":  # equal but for the order of rounding
        centers = np.stack([rng.permutation(np.linspace(0.1, 0.7, shape[1])) for _ in centers])
    elif seed % 2:
        centers[::2] = (centers[::2] + rows[:40].mean(axis=0)) / 2
    return rows.astype(dtype), centers.astype(dtype)


cases = st.builds(
    generated,
    st.sampled_from(KINDS),
    st.integers(0, 10**6),
    st.sampled_from([np.float32, np.float64]),
    st.sampled_from([0.0, 0.01, 0.1, 0.9]),
    st.sampled_from([1, 2, 9, 40]),
)


@settings(max_examples=150)
@given(cases, st.booleans())
def test_labels_ranks_and_distances_are_exact(case, sparse_centers):
    dense, centers = case
    rows = Rows(sparse(dense))
    loaded = BACKEND.load_centers(sparse(centers) if sparse_centers else centers, dense.dtype)
    squares = oracle.squared_distances(dense, centers)

    assigned = BACKEND.assign(rows, loaded)
    np.testing.assert_array_equal(assigned.labels, squares.argmin(axis=1))
    np.testing.assert_allclose(assigned.distances, squares.min(axis=1), rtol=1e-12)
    np.testing.assert_allclose(BACKEND.nearest(rows, loaded, None), squares.min(axis=1), rtol=1e-12)
    for n in {min(3, len(centers)), len(centers)}:
        ranked = BACKEND.rank(rows, loaded, n)
        np.testing.assert_array_equal(ranked.labels, squares.argsort(axis=1, kind="stable")[:, :n])
        np.testing.assert_allclose(ranked.distances, np.sort(squares, axis=1)[:, :n], rtol=1e-12)
    tolerance = {"rtol": 1e-11} if dense.dtype == np.float64 else {"rtol": 1e-6, "atol": 1e-44}
    np.testing.assert_allclose(BACKEND.pairwise(rows, loaded), np.sqrt(squares), **tolerance)


@pytest.mark.parametrize("kind", ["unit", "offset", "huge column", "mirrored"])
def test_the_hard_cases_defeat_a_plain_product(kind):
    def n_wrong(dense, centers):
        plain = (np.square(centers).sum(axis=1) - 2 * dense @ centers.T).argmin(axis=1)
        return (plain != oracle.assign(dense, centers)[0]).sum()

    assert sum(n_wrong(*generated(kind, seed, np.float64, 0.02)) for seed in range(10))


@pytest.mark.parametrize("density", [0.002, 0.05, 0.8])
def test_partials_add_up_to_the_oracles_totals(density):
    dense, centers = generated("normal", 3, np.float32, density, n_clusters=40)
    dense[7, 0], weights = np.nan, np.random.default_rng(0).random(len(dense))
    loaded, total = BACKEND.load_centers(centers, dense.dtype), None
    for index, part in enumerate(np.split(np.arange(len(dense)), [3, 6, 100])):
        total = BACKEND.accumulate(
            total, index, BACKEND.step(Rows(sparse(dense[part]), weights[part]), loaded), 2
        )
    found = BACKEND.rounded(total)
    mine = (found.sums, found.weights, found.counts, found.inertia)
    for value, wanted in zip(mine, oracle.totals(dense, centers, weights), strict=True):
        np.testing.assert_allclose(value, wanted, rtol=1e-12, atol=1e-14)
    for unit_norm in (False, True):
        update = BACKEND.update(found, loaded, unit_norm)
        np.testing.assert_array_equal(update.centers, found.means(centers, unit_norm))
        assert update.shift == pytest.approx(np.square(update.centers - centers.astype(float)).sum())


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
@pytest.mark.parametrize("preparation", [Preparation(), Preparation(nodata=2), Preparation(unit_norm=True)])
def test_preparation_moments_and_draws_match_the_dense_back_end(dtype, preparation):
    dense = generated("counts", 5, dtype, 0.01)[0]
    if not preparation.unit_norm:
        dense[:, 1] += 10**6
    weights, cpu = np.random.default_rng(0).integers(0, 3, len(dense)) * 0.3, create_backend("cpu")
    ours, theirs = Rows(sparse(dense), weights, preparation), Rows(dense, weights, preparation)

    found, expected = BACKEND.moments(ours), cpu.moments(theirs)
    assert (found.n_valid, found.first_omitted) == (expected.n_valid, expected.first_omitted)
    assert (found.n_valid < len(dense)) != preparation.is_identity
    np.testing.assert_allclose(found.mean, expected.mean, rtol=1e-12)
    np.testing.assert_allclose(found.squared_deviations, expected.squared_deviations, rtol=1e-6, atol=1e-12)
    drawn = BACKEND.draw(ours, None, 1, 0, 30, np.inf).offsets
    np.testing.assert_array_equal(drawn, cpu.draw(theirs, None, 1, 0, 30, np.inf).offsets)
    picked = BACKEND.gather(ours, drawn)
    assert picked.dtype == center_dtype(dtype)
    np.testing.assert_array_equal(picked.toarray(), cpu.gather(theirs, drawn))


def test_greedy_steps_choose_what_the_dense_back_end_chooses():
    pool, rng = generated("normal", 2, np.float32, 0.3)[0], np.random.default_rng(0)
    arguments = (rng.random(len(pool)), oracle.assign(pool, pool[:1])[1], rng.random((200, 4)), 0.0)
    chosen = BACKEND.greedy(sparse(pool), *arguments)
    np.testing.assert_array_equal(chosen[:20], create_backend("cpu").greedy(pool, *arguments)[:20])
    assert sorted(chosen) == list(range(1, len(pool)))  # it ends when every row is a centre


def test_a_gpu_worker_says_that_it_uses_its_cpus(monkeypatch):
    assert BACKEND.describe()["fallback"] is None
    monkeypatch.setattr("daskkm.kernels.cuda.why_unavailable", lambda: None)
    backend = create_sparse_backend("auto", 100)
    assert backend.name == "cpu"
    assert "on the CPUs" in backend.describe()["fallback"]
