"""Bounds on the sizes of clusters."""

import math
import pickle
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.optimize import linprog
from scipy.spatial.distance import cdist

from daskkm import KMeans, load_model
from daskkm.balance import assignment, rounds
from daskkm.errors import InputError
from daskkm.passes.prices import Pricing
from tests.algorithms.helpers import blobs, interrupt_at, run_fit, to_zarr

pytestmark = pytest.mark.filterwarnings("ignore:Number of distinct clusters")  # the lower bound may be 0


def bounds(n_rows, n_clusters, balance):
    mean, ratio = Fraction(n_rows, n_clusters), Fraction(str(balance))
    return math.floor(mean / ratio), math.ceil(mean * ratio)


def assert_within_bounds(labels, n_clusters, balance):
    labels = np.asarray(labels)
    sizes = np.bincount(labels[labels >= 0], minlength=n_clusters)
    lower, upper = bounds(int(sizes.sum()), n_clusters, balance)
    assert lower <= sizes.min() <= sizes.max() <= upper
    return sizes


def least_cost(squares, balance):
    """By a linear program."""
    n_rows, n_clusters = squares.shape
    lower, upper = bounds(n_rows, n_clusters, balance)
    sizes = sparse.kron(np.ones((1, n_rows)), sparse.eye(n_clusters))
    once = sparse.kron(sparse.eye(n_rows), np.ones((1, n_clusters)))
    limits = np.repeat([upper, -lower], n_clusters)
    return linprog(squares.ravel(), sparse.vstack([sizes, -sizes]), limits, once, np.ones(n_rows)).fun


def cost_and_least(model, rows, balance):
    squares = cdist(rows, model.cluster_centers_, "sqeuclidean")
    return squares[np.arange(len(rows)), np.asarray(model.labels_)].sum(), least_cost(squares, balance)


@pytest.fixture
def as_if_large(monkeypatch):
    """Few rows are kept, each with few candidates."""
    for name, value in {"KEPT_ROWS": 256, "SMALL_ARCS": 0, "SMALL_WORK": 0}.items():
        monkeypatch.setattr(assignment, name, value)
    monkeypatch.setattr(rounds, "ADDED_ARCS", 512)


@settings(max_examples=60)
@given(
    st.integers(1, 120),
    st.sampled_from([0.02, 0.1, 0.3, 0.9, 1]),
    st.sampled_from([1, 1.1, 2]),
    st.sampled_from([0, 0, 0.5, 0.95]),
    st.sampled_from([0, 7]),
    st.integers(0, 99),
)
def test_bounds_hold_at_the_least_cost(n_rows, clusters_a_row, balance, copied_share, n_omitted, seed):
    n_clusters, rows = math.ceil(n_rows * clusters_a_row), blobs(n_rows + n_omitted, 3, 3, seed=seed)
    rng = np.random.default_rng(seed)
    rows[rng.random(len(rows)) < copied_share] = rows[0]
    is_labelled = rng.permutation(len(rows)) >= n_omitted
    rows[~is_labelled, 1] = np.nan

    model = KMeans(n_clusters, balance=balance, nan_policy="omit", max_iter=4, random_state=seed).fit(rows)
    np.testing.assert_array_equal(model.labels_ >= 0, is_labelled)
    np.testing.assert_array_equal(
        model.cluster_sizes_, assert_within_bounds(model.labels_, n_clusters, balance)
    )
    squares = cdist(rows[is_labelled], model.cluster_centers_, "sqeuclidean")
    cost = squares[np.arange(n_rows), model.labels_[is_labelled]].sum()
    assert model.inertia_ == pytest.approx(cost, abs=1e-9)
    assert cost <= 1.00001 * least_cost(squares, balance) + 1e-9


def uneven(kind, n_rows=3000):
    rng = np.random.default_rng(1)
    rows = rng.standard_normal((n_rows, 4))
    if kind == "blobs":
        rows += 30 * rng.standard_normal((4, 4))[rng.choice(4, n_rows, p=[0.7, 0.2, 0.07, 0.03])]
    elif kind == "copies":
        rows[rng.random(n_rows) < 0.4], rows[rng.random(n_rows) < 0.3] = rows[0], rows[1]
    elif kind == "skewed":
        rows = np.sort(np.exp(rows), axis=0)
    return rows.astype(np.float32)


@pytest.mark.parametrize("kind", ["blobs", "copies", "skewed"])
@pytest.mark.parametrize(
    ("balance", "max_iter"),
    [(1, 0), *(pytest.param(*each, marks=pytest.mark.slow) for each in [(1.1, 3), (2, 0)])],
)
def test_rows_that_do_not_all_fit_in_memory_are_placed_as_well(as_if_large, kind, balance, max_iter):
    rows, written = uneven(kind, 1500), []
    fit, _ = run_fit(
        rows, 30, balance=balance, max_iter=max_iter, seed=0, write=lambda *block: written.append(block)
    )
    labels = np.concatenate([block[1] for block in sorted(written, key=lambda block: block[0])])
    assert_within_bounds(labels, 30, balance)
    squares = cdist(rows, fit.model.centers, "sqeuclidean")
    own, least = squares[np.arange(len(rows)), labels], least_cost(squares, balance)
    assert own.sum() <= 1.001 * least
    assert 1 - least / own.sum() - 1e-7 <= fit.balance["gap"] < 0.01
    assert fit.balance["displaced_share"] == np.mean(own > squares.min(axis=1) * (1 + 1e-9))


def test_a_second_ranking_gives_the_same_bits_on_a_worker_that_has_lost_its_labels(as_if_large, monkeypatch):
    rows, recall, n_recalled = uneven("copies"), Pricing.recall, []
    rows[::50] = np.nan

    def fitted(remembers):
        def recalled(pricing, block):
            n_recalled.append(recall(pricing, block) is not None)
            return recall(pricing, block) if remembers else None

        monkeypatch.setattr(Pricing, "recall", recalled)
        return KMeans(30, balance=1.1, max_iter=0, nan_policy="omit", random_state=0).fit(rows)

    model, other = fitted(True), fitted(False)
    assert sum(n_recalled) > 2  # the labelling passes are two
    assert_within_bounds(model.labels_, 30, 1.1)
    np.testing.assert_array_equal(model.labels_, other.labels_)
    np.testing.assert_array_equal(model.prices_, other.prices_)


def test_the_bounds_are_those_of_the_number_as_it_was_typed():
    rows = np.append(np.linspace(0, 1, 150), np.linspace(50, 51, 50))[:, None]
    assert sorted(KMeans(2, balance=1.1, random_state=0).fit(rows).cluster_sizes_) == [90, 110]


@pytest.mark.parametrize(
    "options", [{"metric": "cosine"}, {"standardize": True}, {"sample_size": 200}, {"n_init": 2}]
)
def test_other_options_keep_the_bounds(options):
    rows = blobs(600, 40, 3, dtype=np.float32) * np.arange(1, 41, dtype=np.float32)
    model = KMeans(7, balance=1, random_state=0, **options).fit(rows)
    assert_within_bounds(model.labels_, 7, 1)
    if "metric" in options:
        rows = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    if "standardize" in options:
        rows = (rows - model.mean_) / model.scale_
    cost, least = cost_and_least(model, rows, 1)
    assert cost == pytest.approx(least, rel=1e-5) == model.inertia_


def test_bounds_count_rows_and_weights_move_the_means():
    rows, weights = blobs(300, 2, 2), np.random.default_rng(0).integers(0, 9, 300)
    model = KMeans(5, balance=1, tol=0, random_state=0).fit(rows, sample_weight=weights)
    assert model.cluster_sizes_.tolist() == [60] * 5
    means = [np.average(rows[model.labels_ == at], 0, weights[model.labels_ == at]) for at in range(5)]
    np.testing.assert_allclose(model.cluster_centers_, means)


@pytest.mark.parametrize("init", ["k-means++", "hierarchical"])
def test_sparse_rows_keep_the_bounds(init):
    rows = sparse.random_array((600, 50), density=0.1, rng=0, format="csr")
    model = KMeans(9, balance=1, init=init, max_iter=3, random_state=0).fit(rows)
    assert_within_bounds(model.labels_, 9, 1)
    cost, least = cost_and_least(model, rows.toarray(), 1)
    assert cost == pytest.approx(least, rel=1e-6)


def test_predict_uses_the_prices_and_the_other_methods_do_not(tmp_path):
    rows, new = np.split(uneven("blobs", 900), [600])
    fitted = KMeans(6, balance=1, random_state=0).fit(rows)
    np.testing.assert_array_equal(fitted.predict(rows), fitted.labels_)
    fitted.save(tmp_path / "model.npz")
    assert '"format_version": 2' in str(np.load(tmp_path / "model.npz")["metadata"])
    squares = cdist(new, fitted.cluster_centers_, "sqeuclidean")
    by_prices = (squares + fitted.prices_).argmin(axis=1)
    assert (by_prices != squares.argmin(axis=1)).any()
    for model in (fitted, load_model(tmp_path / "model.npz"), pickle.loads(pickle.dumps(fitted))):
        assert model.balance == 1
        np.testing.assert_array_equal(model.predict(new), by_prices)
        np.testing.assert_array_equal(model.predict_frame(new).label, by_prices)
        np.testing.assert_array_equal(model.nearest_centers(new)[1][:, 0], squares.argmin(axis=1))
        np.testing.assert_allclose(model.transform(new) ** 2, squares, rtol=1e-5)
        assert -model.score(new) == pytest.approx(squares[np.arange(300), by_prices].sum())


def test_the_prices_of_narrow_clusters_hold_beside_wide_ones():
    rows = np.random.default_rng(0).lognormal(0, 2, (8000, 1))
    assert np.ptp(np.bincount(KMeans(80, balance=1, random_state=0).fit(rows).predict(rows))) <= 4


@pytest.mark.parametrize("n_clusters", [40, 100, 300])
def test_far_groups_of_unequal_sizes_get_centres_and_prices_to_match(n_clusters):
    rng = np.random.default_rng(0)
    places = 30 * rng.normal(size=(4, 4))
    rows, new_rows = (
        places[rng.choice(4, 30_000, p=[0.7, 0.2, 0.07, 0.03])] + rng.normal(size=(30_000, 4)) for _ in "ab"
    )
    model = KMeans(n_clusters, balance=1.25, random_state=0).fit(rows)
    assert_within_bounds(model.labels_, n_clusters, 1.25)
    assert model.inertia_ < 1.15 * KMeans(n_clusters, random_state=0).fit(rows).inertia_
    sizes = np.bincount(model.predict(new_rows), minlength=n_clusters) / (30_000 / n_clusters)
    assert 0.4 < sizes.min() < sizes.max() < 2


def test_lazy_labels_part_copies_too(tmp_path):
    model = KMeans(30, balance=1, max_iter=2, random_state=0).fit(
        to_zarr(tmp_path / "x", uneven("copies"), 500)
    )
    assert np.bincount(model.labels_.compute()).tolist() == [100] * 30


@pytest.mark.parametrize("stop", [("seeding", 0, 20), ("iterating", 0, 2), ("balancing", 0, 0)])
def test_a_resumed_fit_has_the_same_bits(tmp_path, stop):
    rows, options = (
        uneven("plain"),
        {"balance": 1.1, "init": "hierarchical", "tol": 0, "max_iter": 3, "seed": 0},
    )
    whole = run_fit(rows, 40, **options)[0].model
    with pytest.raises(KeyboardInterrupt):
        run_fit(rows, 40, checkpoint=tmp_path / "state.npz", on_progress=interrupt_at(*stop), **options)
    resumed = run_fit(rows, 40, checkpoint=tmp_path / "state.npz", **options)[0]
    assert resumed.resumed
    for name in ("centers", "prices", "moved_rows", "moved_labels"):
        np.testing.assert_array_equal(getattr(resumed.model, name), getattr(whole, name))


@pytest.mark.parametrize("balance", [0.9, np.nan, np.inf, "1", True])
def test_a_bad_balance_is_refused(balance):
    with pytest.raises(InputError, match="balance must be a finite number of at least 1"):
        KMeans(2, balance=balance).fit(np.eye(4))


def test_partial_fit_is_refused():
    for model in (KMeans(2, balance=1), KMeans(2, balance=1).fit(np.eye(4)).set_params(balance=None)):
        with pytest.raises(InputError, match="partial_fit cannot keep the bounds"):
            model.partial_fit(np.eye(4))
