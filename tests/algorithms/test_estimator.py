"""What KMeans has beyond scikit-learn's."""

import io
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV

from daskkm import KMeans, load_model, open_data
from daskkm.errors import InputError
from daskkm.estimator import predictor
from tests import oracle
from tests.algorithms.helpers import blobs

RELEASED = Path(__file__).parents[1] / "released" / "v1"
ROWS = blobs(600, 3, 5, spread=2)
FRAME = pd.DataFrame(ROWS, columns=["a", "b", "c"])


def with_centers(centers, **options):
    model = KMeans(len(centers), **options)
    model.cluster_centers_ = centers
    return model


def unit(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


@pytest.fixture(params=["small", "engine", "lazy"])
def hold(request, monkeypatch):
    """Each way that rows can take through the estimator."""
    if request.param == "engine":
        monkeypatch.setattr(predictor, "MAX_SMALL_VALUES", 0)
    return (lambda rows: da.from_array(rows, (250, -1))) if request.param == "lazy" else np.asarray


@pytest.mark.parametrize("n", [1, 3, 7])
def test_nearest_centers_equal_the_oracle(hold, n):
    rows = ROWS.round()  # many ties
    model = with_centers(rows[[0, 1, 2, 1, 3, 4, 5]], nan_policy="omit")
    rows[17] = np.nan
    found = model.nearest_centers(hold(rows), n)
    assert all(type(each) is type(hold(rows)) for each in found)
    distances, labels = map(np.asarray, found)
    expected = oracle.squared_distances(rows, model.cluster_centers_)
    order = np.argsort(expected, axis=1, kind="stable")[:, :n]
    np.testing.assert_allclose(distances, np.sqrt(np.take_along_axis(expected, order, 1)))
    order[17] = -1
    np.testing.assert_array_equal(labels, order)


def test_nearest_centers_refuse_bad_rows_and_counts(hold):
    model, rows = with_centers(ROWS[:4]), ROWS.copy()
    rows[300, 1] = np.inf
    with pytest.raises(InputError, match="row 300 contains infinity"):
        np.asarray(model.nearest_centers(hold(rows), 2)[1])
    for n in (0, 5, 2.0, True):
        with pytest.raises(InputError, match="from 1 to the 4 clusters"):
            model.nearest_centers(ROWS, n)


def test_a_cube_gets_ranks_and_a_flat_frame():
    cube = xr.DataArray(ROWS.reshape(20, 30, 3), dims=("y", "x", "band"))
    model = KMeans(4, random_state=0).fit(cube)
    distances, labels = model.nearest_centers(cube, 2)
    assert distances.dims == labels.dims == ("y", "x", "rank")
    np.testing.assert_array_equal(labels[..., 0], model.labels_)
    np.testing.assert_array_equal(model.predict_frame(cube).label, model.labels_.values.ravel())


def test_predict_frame_joins_by_id_whatever_the_order_of_the_files(tmp_path):
    frame = FRAME.assign(
        id=[f"r{row}".encode() for row in range(600)],
        label="theirs",
        tags=[["x", "y"]] * 600,
        parent=pd.array([None, 2**60 + 1] * 300, "Int64"),
    )
    for part in range(12):
        frame[50 * part : 50 * part + 50].to_parquet(tmp_path / f"part-{part}.parquet", index=False)
    model = KMeans(4, random_state=0).fit(FRAME)
    lazy = model.predict_frame(open_data(tmp_path, columns=["a", "b", "c"], keep=["label", "tags", "parent"]))
    assert isinstance(lazy, dd.DataFrame)
    assert list(lazy.columns) == ["id", "label", "distance", "label_input", "tags", "parent"]
    found = lazy.compute().set_index("id").loc[frame.id]
    labels, distances = oracle.assign(ROWS, model.cluster_centers_)
    np.testing.assert_array_equal(found.label, labels)
    np.testing.assert_allclose(found.distance, np.sqrt(distances))
    assert list(found.tags.iloc[0]) == ["x", "y"]
    assert found.parent.tolist() == frame.parent.tolist()


def test_predict_frame_in_memory():
    model = KMeans(4, random_state=0).fit(FRAME)
    some = FRAME[FRAME.a > 0]
    assert (some.assign(label=model.predict_frame(some).label).label == model.labels_[FRAME.a > 0]).all()
    found = with_centers(model.cluster_centers_).predict_frame(open_data(ROWS, ids=np.arange(600)[::-1]))
    assert found.id.tolist() == list(range(599, -1, -1))
    np.testing.assert_array_equal(found.label, model.labels_)


def test_summary_is_in_the_units_of_the_input(tmp_path):
    frame, weights = FRAME.rename(columns={"b": "size"}) * 50 + 7, np.arange(600) % 3
    model = KMeans(4, standardize=True, tol=0, random_state=0).fit(frame, sample_weight=weights)
    summary = model.summary()
    assert list(summary) == ["label", "size", "inertia", "a", "size_input", "c"]
    costs = weights * oracle.assign((frame - model.mean_) / model.scale_, model.cluster_centers_)[1]
    for label, size, inertia, *center in summary.itertuples(index=False):
        members = model.labels_ == label
        assert (size, inertia) == (members.sum(), pytest.approx(costs[members].sum()))
        np.testing.assert_allclose(center, np.average(frame[members], axis=0, weights=weights[members]))
    model.save(tmp_path / "model.npz")
    pd.testing.assert_frame_equal(load_model(tmp_path).summary(), summary)


@pytest.mark.parametrize(
    "data",
    [da.from_array(ROWS, 100), pd.DataFrame(blobs(30, 257, 2)).add_prefix("f")],
    ids=["unnamed", "wide"],
)
def test_summary_has_one_list_column_for_other_features(data):
    model = KMeans(3, tol=0, random_state=0).fit(data)
    summary = model.summary()
    assert list(summary) == ["label", "size", "inertia", "center"]
    np.testing.assert_array_equal(np.stack(summary.center), model.cluster_centers_)
    assert summary.inertia.sum() == pytest.approx(model.inertia_)


@settings(max_examples=12)
@given(st.integers(0, 99), st.sampled_from(["euclidean", "cosine"]), st.booleans(), st.booleans())
def test_partial_fit_gives_the_means_of_all_rows_so_far(tmp_path_factory, seed, metric, standardize, lazy):
    rows, weights = blobs(400, 3, 4, seed=seed), np.random.default_rng(seed).random(400)
    model = KMeans(4, metric=metric, standardize=standardize, tol=0, random_state=seed)
    labels = [model.partial_fit(rows[:200], sample_weight=weights[:200]).labels_]
    prepared = (rows - model.mean_) / model.scale_ if standardize else rows
    prepared = unit(prepared) if metric == "cosine" else prepared
    path = tmp_path_factory.mktemp("daily") / "model.npz"
    for batch in (slice(200, 201), slice(201, 400)):
        model.save(path)
        model = load_model(path)
        labels.append(oracle.assign(prepared[batch], model.cluster_centers_)[0])
        model.partial_fit(
            da.from_array(rows[batch], 70) if lazy else rows[batch], sample_weight=weights[batch]
        )
        np.testing.assert_array_equal(model.labels_, labels[-1])
    labels = np.concatenate(labels)
    means = np.array([np.average(prepared[labels == i], 0, weights[labels == i]) for i in range(4)])
    means = unit(means) if metric == "cosine" else means
    np.testing.assert_allclose(model.cluster_centers_, means, atol=1e-9)
    inertias = np.bincount(labels, weights * np.square(prepared - means[labels]).sum(axis=1))
    np.testing.assert_allclose(model.summary().inertia, inertias, atol=1e-9)
    assert model.inertia_ == pytest.approx(inertias.sum())
    np.testing.assert_array_equal(model.cluster_sizes_, np.bincount(labels))


def test_a_refused_batch_leaves_the_model_as_it_was():
    model = KMeans(3, random_state=0).fit(ROWS)
    before = pickle.dumps(model)
    for batch, cause in [([[0, 0, 0], [0, np.nan, 0]], "row 1 contains NaN"), (ROWS * 1e200, "too large")]:
        with pytest.raises(InputError, match=cause):
            model.partial_fit(batch)
    assert pickle.dumps(model) == before


def test_a_model_without_weights_counts_its_rows():
    model = load_model(RELEASED / "result-zarr")
    assert model.summary().inertia.isna().all()
    row = np.load(RELEASED / "rows.npy")[:1]
    centers, sizes = model.cluster_centers_.copy(), model.cluster_sizes_
    (label,) = model.partial_fit(row).labels_
    prepared = row[0] if model.mean_ is None else (row[0] - model.mean_) / model.scale_
    centers[label] = (centers[label] * sizes[label] + prepared) / (sizes[label] + 1)
    np.testing.assert_allclose(model.cluster_centers_, centers, rtol=1e-6)
    assert model.summary().inertia.isna().all()


@pytest.mark.parametrize(("mean", "scale"), [(40, 12), (5e4, 2e4), (0, 1000), (0, 1e-3)])
def test_an_init_in_the_units_of_the_input_gets_a_warning(mean, scale):
    rows = ROWS * scale + mean
    with pytest.warns(UserWarning, match="init looks to be in the units of the input"):
        KMeans(5, init=rows[:5], standardize=True).fit(rows)
    rows[0] += 60 * scale  # an outlier with a centre of its own
    for metric in ("euclidean", "cosine"):
        centers = KMeans(5, standardize=True, metric=metric, random_state=0).fit(rows).cluster_centers_
        with warnings.catch_warnings(action="error"):
            KMeans(5, init=centers, standardize=True, metric=metric).fit(rows)


def test_keywords_of_other_libraries_change_nothing():
    expected = KMeans(4, init="k-means||", random_state=0).fit(ROWS).cluster_centers_
    for keywords in [
        {"algorithm": "elkan", "copy_x": False},
        {"oversampling_factor": 2, "init_max_iter": 5, "precompute_distances": "auto", "n_jobs": 1},
        {"max_samples_per_batch": 2**15, "output_type": None, "init_size": 0, "client": None},
    ]:
        keywords |= {"init": "scalable-k-means++", "random_state": 0}
        for model in (KMeans(4, **keywords), KMeans(4).set_params(**keywords)):
            np.testing.assert_array_equal(clone(model).fit(ROWS).cluster_centers_, expected)
    assert GridSearchCV(KMeans(2), {"algorithm": ["lloyd", "elkan"]}, cv=2).fit(ROWS).best_score_ < 0


@pytest.mark.parametrize(
    ("keyword", "advice"),
    [
        ({"batch_size": 100}, "sample_size"),
        ({"output_type": "cudf"}, "output follows the input"),
        ({"client": "another"}, "as_current"),
        ({"n_cluster": 3}, "did you mean 'n_clusters'"),
    ],
)
def test_other_keywords_are_refused_with_advice(keyword, advice):
    with pytest.raises(TypeError, match=advice):
        KMeans(**keyword)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int16", "int64"])
@pytest.mark.parametrize("options", [{}, {"metric": "cosine", "standardize": True}])
def test_small_calls_need_no_engine_and_equal_large_ones(dtype, options, monkeypatch):
    rows = np.asfortranarray(blobs(200, 24, 9) * 9).astype(dtype)
    model = KMeans(20, random_state=0, max_iter=2, **options).fit(rows)
    expected = np.asarray(model.transform(da.from_array(rows)))
    monkeypatch.setattr(predictor, "open_engine_for", None)
    with ThreadPoolExecutor(4) as threads:
        labels = list(threads.map(model.predict, rows[:, None]))
    np.testing.assert_array_equal(np.concatenate(labels), model.labels_, strict=True)
    np.testing.assert_array_equal(model.transform(rows), expected, strict=True)


def test_centers_that_are_edited_between_calls_take_effect(hold):
    model = KMeans(4, random_state=0).fit(ROWS)
    for edit in [
        lambda: model.cluster_centers_.__setitem__(-1, ROWS[5]),
        lambda: model.cluster_centers_.__imul__(-1),
        lambda: setattr(model, "cluster_centers_", np.asfortranarray(ROWS[:9], np.float32)),
        lambda: model.fit(ROWS[:50]),
    ]:
        before, earlier = oracle.assign(ROWS, model.cluster_centers_)[0], model.predict(hold(ROWS))
        edit()
        after = oracle.assign(ROWS, model.cluster_centers_)[0]
        assert (before != after).any()
        np.testing.assert_array_equal(model.predict(hold(ROWS)), after)
        np.testing.assert_array_equal(earlier, before)
    model.cluster_centers_[0, 0] = np.nan
    with pytest.raises(InputError, match="finite"):
        model.predict(ROWS[:1])


@pytest.mark.filterwarnings("error")
def test_a_pickle_of_the_first_release_works_in_full():
    model = pickle.loads((RELEASED / "kmeans.pickle").read_bytes())
    frame = pd.DataFrame(np.load(RELEASED / "rows.npy"), columns=["a", "b", "c"])
    with np.load(RELEASED / "expected.npz") as expected:
        np.testing.assert_array_equal(model.cluster_centers_, expected["centers"])
        np.testing.assert_array_equal(model.predict(frame), expected["labels"])
        np.testing.assert_array_equal(model.predict_frame(frame).label, expected["labels"])
    assert model.get_params().keys() == KMeans().get_params().keys()
    assert (model.init, model.init_method_, model.algorithm) == ("k-means++", "k-means++", "lloyd")
    assert "standardize=True" in repr(model)
    assert model.summary().inertia.isna().all()
    assert model.partial_fit(frame).cluster_sizes_.sum() == 2 * len(frame)
    assert clone(model).fit(frame).inertia_ == model.fit(frame).inertia_


def test_a_pickle_names_nothing_private():
    class Recording(pickle.Unpickler):
        def find_class(self, module, name):
            named.add((module, name))
            return super().find_class(module, name)

    named, model = set(), KMeans(3, metric="cosine", random_state=0).fit(FRAME)
    model.predict(FRAME[:1])
    loaded = Recording(io.BytesIO(pickle.dumps(model))).load()
    assert {each for each in named if not each[0].startswith("numpy")} == {("daskkm", "KMeans")}
    np.testing.assert_array_equal(
        loaded.partial_fit(FRAME[:99]).cluster_centers_, model.partial_fit(FRAME[:99]).cluster_centers_
    )


@pytest.mark.parametrize(("init", "method"), [("auto", "k-means++"), ("hierarchical", "hierarchical")])
def test_the_model_keeps_its_init_and_records_the_method(init, method, tmp_path):
    model = KMeans(5, max_iter=0, random_state=0, **({} if init == "auto" else {"init": init})).fit(ROWS)
    model.save(tmp_path / "model.npz")
    for each in (model, load_model(tmp_path), pickle.loads(pickle.dumps(model))):
        assert (each.init, each.init_method_, each.n_iter_) == (init, method, 0)
        np.testing.assert_array_equal(each.predict(ROWS), oracle.assign(ROWS, model.cluster_centers_)[0])
