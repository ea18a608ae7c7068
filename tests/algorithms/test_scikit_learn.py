"""KMeans behaves as scikit-learn's does."""

import copy
import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import sklearn.cluster
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from daskkm import KMeans
from daskkm.engine import open_engine
from daskkm.errors import InputError
from daskkm.inputs.arrays import ArraySource
from daskkm.kernels import create_backend
from daskkm.passes.prepared import PreparedData
from daskkm.passes.steps import lloyd_step, relocate_empty_clusters
from daskkm.protocols import Preparation
from tests.algorithms.helpers import assert_exact, blobs, column, sorted_centers

pytestmark = pytest.mark.slow

EXCEPTIONS = {
    "check_sample_weight_equivalence_on_dense_data": (
        "Random draws go by position, so repeating and shuffling rows changes the start. scikit-learn's own "
        "KMeans fails it too. From given centres it holds: see test_weights_equal_repeated_rows."
    ),
    "check_sample_weight_equivalence_on_sparse_data": "As on dense data.",
    "check_dtype_object": "A dict in an array is refused with InputError, and the check wants TypeError.",
}


@parametrize_with_checks(
    [KMeans(3, n_init=2), KMeans(3, init="k-means||", standardize=True, nan_policy="omit")],
    expected_failed_checks=lambda estimator: EXCEPTIONS,
)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("tol", [0, 1e-4, 1e-2])
@pytest.mark.parametrize("weighted", [False, True])
def test_the_same_start_gives_scikit_learns_result(tol, weighted):
    rows = blobs(20_000, 5, 12, spread=2) * 100
    weights = np.random.default_rng(0).random(len(rows)) if weighted else None
    ours, theirs = (
        kind(10, init=rows[:10], n_init=1, tol=tol).fit(rows, sample_weight=weights)
        for kind in (KMeans, sklearn.cluster.KMeans)
    )
    assert ours.n_iter_ == theirs.n_iter_ == len(ours.history_)
    np.testing.assert_array_equal(ours.labels_, theirs.labels_)
    np.testing.assert_allclose(ours.cluster_centers_, theirs.cluster_centers_, atol=1e-8)
    np.testing.assert_allclose(ours.transform(rows), theirs.transform(rows))
    assert ours.inertia_ == pytest.approx(theirs.inertia_)
    assert ours.score(rows[:99]) == pytest.approx(theirs.score(rows[:99]))


@pytest.mark.parametrize("weighted", [False, True])
def test_empty_clusters_take_the_farthest_rows_as_in_scikit_learn(weighted):
    rows = blobs(200_000, 2, 5)
    weights = np.random.default_rng(0).random(len(rows)) + 0.5 if weighted else None
    start = np.concatenate([rows[:4], [[1e3, 0], [0, 1e3], [1e3, 1e3]]])
    ours, theirs = (
        kind(7, init=start, n_init=1, max_iter=1).fit(rows, sample_weight=weights)
        for kind in (KMeans, sklearn.cluster.KMeans)
    )
    # Which empty cluster takes which row is not defined there.
    np.testing.assert_allclose(sorted_centers(ours), sorted_centers(theirs))
    assert ours.history_[0]["shift"] == pytest.approx(np.square(ours.cluster_centers_ - start).sum())


def test_a_cluster_that_gives_away_a_huge_row_keeps_a_sound_center():
    rows = column(*range(990, 1011), 1e22)
    model = KMeans(2, init=column(1000, 1000), max_iter=1).fit(rows)
    assert sorted_centers(model) == pytest.approx([1000, 1e22])


@pytest.mark.parametrize("dtype", ["float32", "float16", "int16"])
def test_a_relocation_does_not_cost_the_next_step_its_pruning(dtype):
    backend, means = create_backend("cpu"), np.random.default_rng(0).integers(0, 1000, (100, 32))
    rows = (np.repeat(means, 50, axis=0) + np.random.default_rng(1).integers(0, 9, (5000, 32))).astype(dtype)
    centers = np.concatenate([means, means[:1]]).astype(np.float32)
    with open_engine(ArraySource(rows), _backend_factory=lambda: backend) as engine:
        table = PreparedData(engine, Preparation(), 101, omit=False)
        centers = relocate_empty_clusters(table, centers, lloyd_step(table, centers)).centers
        before = backend.pairs_scanned
        assert lloyd_step(table, centers).counts.all()
    assert backend.pairs_scanned - before < 0.5 * 5000 * 101


def test_a_cluster_that_gives_away_all_its_rows_keeps_a_sound_center():
    rows = column(0, 1, 2, 3, 100, 130)
    model = KMeans(4, init=column(1, 114, 1e4, 2e4)).fit(rows, sample_weight=[1, 1, 1, 1, 0.1, 0.2])
    assert sorted_centers(model)[2:] == pytest.approx([100, 130])
    assert model.cluster_sizes_.all()


def test_weights_equal_repeated_rows():
    rows, repeats = blobs(300, 3, 4, spread=2), np.random.default_rng(0).integers(0, 4, 300)
    weighted = KMeans(5, init=rows[:5]).fit(rows, sample_weight=repeats)
    repeated = KMeans(5, init=rows[:5]).fit(np.repeat(rows, repeats, axis=0))
    np.testing.assert_allclose(weighted.cluster_centers_, repeated.cluster_centers_)
    assert (weighted.inertia_, weighted.n_iter_) == (pytest.approx(repeated.inertia_), repeated.n_iter_)


def test_more_restarts_keep_the_best():
    rows = blobs(2000, 2, 20)
    models = [KMeans(20, init="random", n_init=n, max_iter=5, random_state=3).fit(rows) for n in range(1, 9)]
    inertias = [model.inertia_ for model in models]
    assert inertias == sorted(inertias, reverse=True)
    assert inertias[-1] < inertias[0]
    assert_exact(models[-1], rows)


def test_given_centers_run_once_and_are_not_changed():
    rows = blobs(100, 2, 2)
    start = rows[:2].copy()
    with pytest.warns(RuntimeWarning, match="only one init"):
        KMeans(2, init=start, n_init=3).fit(rows)
    np.testing.assert_array_equal(start, rows[:2])


@pytest.mark.parametrize(("hold", "kind"), [(np.asarray, np.ndarray), (da.from_array, da.Array)])
def test_a_callable_init_gets_the_rows_and_a_new_generator_for_each_restart(hold, kind):
    rows, draws = blobs(100, 2, 3), []

    def init(given, n_clusters, random_state):
        assert isinstance(given, kind)
        np.testing.assert_array_equal(given, rows)
        draws.append(random_state.randint(2**30))
        return given[:n_clusters]

    model = KMeans(3, init=init, n_init="auto", random_state=0).fit(hold(rows))
    assert len(set(draws)) == len(draws) == 10
    np.testing.assert_array_equal(model.cluster_centers_, KMeans(3, init=rows[:3]).fit(rows).cluster_centers_)


def test_a_callable_init_cannot_change_the_input():
    rows = blobs(100, 2, 3)
    with pytest.raises(ValueError, match="read-only"):
        KMeans(3, init=lambda given, k, random_state: random_state.shuffle(given)).fit(rows)
    np.testing.assert_array_equal(rows, blobs(100, 2, 3))
    assert rows.flags.writeable


@pytest.mark.parametrize("make", [int, np.random.RandomState, np.random.default_rng])
def test_random_state_decides_the_result(make):
    rows = blobs(500, 2, 1)
    first, again, other = (KMeans(6, max_iter=1, random_state=make(s)).fit(rows).inertia_ for s in (1, 1, 2))
    assert first == again != other


def test_feature_names():
    frame = pd.DataFrame(blobs(50, 2, 2), columns=["height", "width"])
    model = KMeans(2, random_state=0).fit(frame)
    assert model.feature_names_in_.tolist() == ["height", "width"]
    with pytest.raises(InputError, match="feature 0 is 'width', not 'height'"):
        model.predict(frame[["width", "height"]])
    with pytest.warns(UserWarning, match="does not have valid feature names"):
        model.predict(frame.to_numpy())
    assert model.set_output(transform="pandas").transform(frame).columns.tolist() == ["kmeans0", "kmeans1"]
    assert not hasattr(model.fit(frame.to_numpy()), "feature_names_in_")


def test_pipelines_and_searches():
    pipeline = make_pipeline(StandardScaler(), KMeans(random_state=0))
    search = GridSearchCV(pipeline, {"kmeans__n_clusters": [1, 4]}, cv=2).fit(blobs(200, 3, 4))
    assert search.best_params_ == {"kmeans__n_clusters": 4}


@pytest.mark.parametrize("method", ["fit_predict", "fit_transform", "predict", "transform", "score"])
def test_methods_take_the_keywords_of_other_libraries(method):
    rows = column(0, 1, 10, 11)
    call = getattr(KMeans(2, random_state=0).fit(rows, convert_dtype=True), method)
    found = call(rows, convert_dtype=False, delayed=True, sample_weight=np.ones(4))
    np.testing.assert_array_equal(found, call(rows))
    with pytest.raises(TypeError, match="unexpected keyword argument 'weights'"):
        call(rows, weights=np.ones(4))


def test_assigned_centers_take_effect():
    fitted, fresh = KMeans(2).fit(column(0, 1, 10, 11)), KMeans(2)
    with pytest.raises(NotFittedError):
        fresh.predict(column(0))
    for model in (fitted, fresh):
        model.cluster_centers_ = [[50], [7], [-3]]
        assert model.predict(column(-1, 5, 40)).tolist() == [2, 1, 0]


def test_a_copy_keeps_the_labels_and_a_pickle_gives_them_again():
    rows = blobs(100, 2, 3)
    model = KMeans(3).fit(rows)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(rows), model.labels_)
    np.testing.assert_array_equal(copy.deepcopy(model).labels_, model.labels_)
    assert copy.copy(model).labels_ is model.labels_


def test_history_and_verbose(capsys):
    rows = blobs(1000, 2, 4, spread=1)
    KMeans(4, max_iter=5, tol=0).fit(rows)
    assert capsys.readouterr().out == ""
    model = KMeans(4, max_iter=5, tol=0, verbose=1, random_state=0).fit(rows)
    assert capsys.readouterr().out.count("Iteration") == 5
    history = pd.DataFrame(model.history_)
    assert history.columns.tolist() == ["iteration", "inertia", "shift", "seconds", "rechecked_share"]
    assert history.iteration.tolist() == [1, 2, 3, 4, 5]
    assert history.inertia.is_monotonic_decreasing
    assert model.inertia_ < history.inertia.min()
