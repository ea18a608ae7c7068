"""nan_policy, the cosine metric, standardisation and sampling."""

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import StandardScaler, normalize

from daskkm import KMeans, open_data
from daskkm.engine import open_engine
from daskkm.errors import InputError
from daskkm.fitting import Parameters, open_engine_for
from daskkm.fitting.subsample import draw_sample
from daskkm.kernels.cpu import CpuBackend
from daskkm.passes.prepared import PreparedData
from daskkm.protocols import Preparation, Rows
from daskkm.seeding import Streams
from tests import oracle
from tests.algorithms.helpers import SEEDINGS, assert_exact, blobs, column, sorted_centers, to_zarr

HOLDERS = [np.asarray, lambda rows: da.from_array(rows, chunks=(300, -1))]


def with_holes(rows, value=np.nan):
    holed, holes = rows.copy(), np.arange(len(rows)) % 7 == 0
    holed[holes, -1] = value
    return holed, holes


@pytest.mark.parametrize("hold", HOLDERS)
@pytest.mark.parametrize("tol", [0, 1e-3])
@pytest.mark.parametrize("value", [np.nan, -np.inf, -9999.0])
def test_omitted_rows_count_for_nothing(hold, tol, value):
    rows = blobs(1000, 3, 4, spread=2)
    holed, holes = with_holes(rows, value)
    data = open_data(hold(holed), nodata=-9999)
    model = KMeans(4, init=rows[1:5], tol=tol, nan_policy="omit").fit(data)
    clean = KMeans(4, init=rows[1:5], tol=tol).fit(rows[~holes])
    np.testing.assert_allclose(model.cluster_centers_, clean.cluster_centers_)
    assert model.n_iter_ == clean.n_iter_
    assert_exact(model, with_holes(rows)[0])
    np.testing.assert_array_equal(model.predict(data), model.labels_)
    np.testing.assert_array_equal(np.isnan(model.transform(data)).all(axis=1), holes)
    assert model.score(data) == pytest.approx(-clean.inertia_)


@pytest.mark.parametrize("init", SEEDINGS)
def test_no_center_is_seeded_from_an_omitted_row(init):
    rows = np.full((20_000, 1), np.nan)
    rows[[17, 19_000]] = column(3, 8)
    assert sorted_centers(KMeans(2, init=init, nan_policy="omit").fit(rows)) == [3, 8]
    with pytest.raises(InputError, match=r"n_clusters=3 .* 2 usable rows"):
        KMeans(3, init=init, nan_policy="omit").fit(rows)


@pytest.mark.parametrize("hold", HOLDERS)
@pytest.mark.parametrize("method", ["predict", "transform", "score"])
def test_a_fitted_model_refuses_bad_rows_until_told_otherwise(hold, method):
    rows = blobs(1000, 3, 4)
    model = KMeans(4).fit(rows)
    rows[777, 1] = np.nan
    with pytest.raises(InputError, match="row 777 contains NaN"):
        np.asarray(getattr(model, method)(hold(rows)))
    assert np.asarray(model.set_params(nan_policy="omit").predict(hold(rows)))[777] == -1


@pytest.mark.parametrize("init", SEEDINGS)
def test_cosine_finds_directions(init):
    rows = blobs(2000, 6, 5, spread=2)
    stretched = rows * np.random.default_rng(0).uniform(0.01, 100, (len(rows), 1))
    model = KMeans(5, init=init, metric="cosine", tol=0, random_state=0).fit(stretched)
    assert_exact(model, normalize(rows))
    sums = oracle.totals(normalize(rows), model.cluster_centers_)[0]
    np.testing.assert_allclose(model.cluster_centers_, normalize(sums))
    np.testing.assert_array_equal(model.predict(rows), (rows @ model.cluster_centers_.T).argmax(axis=1))


@pytest.mark.parametrize("hold", HOLDERS)
@pytest.mark.parametrize("options", [{}, {"tol": 0, "init": [[9, 0], [0, 9]]}, {"sample_size": 900}])
def test_a_zero_row_has_no_direction(hold, options):
    rows = np.abs(blobs(1000, 2, 2))
    rows[[3, 800]] = 0
    with pytest.warns(RuntimeWarning, match=r"^2 zero row"):
        model = KMeans(2, metric="cosine", random_state=0, **options).fit(hold(rows))
    assert np.flatnonzero(np.asarray(model.labels_) < 0).tolist() == [3, 800]
    with pytest.warns(RuntimeWarning, match=r"^2 zero row"):
        np.testing.assert_array_equal(model.predict(rows), model.labels_)
    rows[900, 0] = np.nan
    with pytest.raises(InputError, match="row 900 contains NaN"):
        model.fit(hold(rows))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_too_few_directions_end_soon(dtype):
    rows = (np.repeat([[1, 3, 0.1], [0.7, 0.2, 5]], 50, axis=0) * 2.0 ** np.arange(-50, 50)[:, None]).astype(
        dtype
    )
    with pytest.warns(ConvergenceWarning):
        model = KMeans(3, init=[[1, 3, 0], [1, 0, 5], [-1, -1, -1]], metric="cosine", tol=0).fit(rows)
    assert model.n_iter_ < 5


def test_opposite_rows_leave_their_center_where_it_was():
    model = KMeans(1, init=[[0, 2]], metric="cosine").fit([[1.0, 0.0], [-1.0, 0.0]])
    assert model.cluster_centers_.tolist() == [[0, 1]]


@pytest.mark.parametrize("hold", HOLDERS)
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_standardize_is_a_scaler_in_front(hold, metric):
    rows = blobs(1000, 4, 5, spread=2) * [1e-3, 1, 1e4, 0] + [5, -1e5, 0, 0.1]
    weights = np.random.default_rng(0).random(len(rows))
    scaler = StandardScaler().fit(rows[:, :3], sample_weight=weights)
    model = KMeans(5, standardize=True, metric=metric, random_state=0).fit(hold(rows), sample_weight=weights)
    np.testing.assert_allclose(model.mean_, [*scaler.mean_, 0.1])
    np.testing.assert_allclose(model.scale_, [*scaler.scale_, 1])

    prepared = (rows - model.mean_) / model.scale_
    plain = KMeans(5, metric=metric, random_state=0).fit(hold(prepared), sample_weight=weights)
    np.testing.assert_array_equal(model.cluster_centers_, plain.cluster_centers_)
    np.testing.assert_array_equal(model.predict(rows), plain.labels_)
    np.testing.assert_array_equal(model.transform(rows), plain.transform(prepared))


def test_standardized_float32_rows_are_labelled_exactly():
    rows = blobs(5000, 8, 1, dtype=np.float32) + np.float32(1e4)
    model = KMeans(30, standardize=True, max_iter=3, random_state=0).fit(rows)
    assert_exact(model, ((rows - model.mean_) / model.scale_).astype(np.float32))


def sample_of(data, count, seed=0, weights=None, omit=False):
    """The sample's only feature, its weights, and the passes that drew it."""
    dataset = open_data(data, weights=weights)
    with open_engine(dataset.values, dataset.weights) as engine:
        columns = draw_sample(PreparedData(engine, Preparation(), 1, omit=omit), count, seed)
    return *(each and each.read(0, each.shape[0])[:, 0] for each in columns), engine.stats.passes


def test_a_sample_is_uniform_whatever_the_weights():
    rows = np.arange(100_000.0)[:, None]
    positions, weights, passes = sample_of(rows, 10_000, weights=rows[:, 0] ** 2)
    assert (len(positions), passes) == (10_000, 1)
    assert (np.diff(positions) > 0).all()
    np.testing.assert_array_equal(weights, positions**2)
    assert np.abs(np.bincount(positions.astype(int) // 10_000) - 1000).max() < 120
    assert len(np.intersect1d(positions, sample_of(rows, 10_000, seed=1)[0])) < 1200


@pytest.mark.parametrize("count", [1, 70, 30_000, 99_999])
def test_a_sample_is_the_rows_with_the_smallest_keys(count):
    rows = np.arange(100_000.0)[:, None]
    draw = CpuBackend().draw(Rows(rows), None, Streams(0).draw_seed("sample"), 0, count, np.inf)
    np.testing.assert_array_equal(sample_of(rows, count)[0], np.sort(draw.offsets))


@pytest.mark.parametrize(("n_valid", "size", "passes"), [(30_000, 2000, 1), (5000, 2000, 2), (1500, 1500, 2)])
def test_a_sample_is_filled_with_rows_that_are_not_omitted(n_valid, size, passes):
    rows = np.arange(50_000.0)[:, None]
    rows[n_valid:] = np.nan
    positions, _, taken = sample_of(rows, 2000, omit=True)
    assert (len(positions), taken) == (size, passes)
    assert positions.max() < n_valid


@pytest.mark.parametrize(("init", "n_outliers"), [("k-means++", 1), ("random", 1), ("k-means++", 3)])
def test_outliers_do_not_end_a_fit_early(init, n_outliers):
    rows = np.random.default_rng(0).standard_normal((50_000, 2))
    rows[4321 : 4321 + n_outliers] = -9999
    model = KMeans(8, init=init, random_state=0).fit(rows)
    assert model.inertia_ < 1.01 * KMeans(8, init=model.cluster_centers_, tol=0).fit(rows).inertia_


@pytest.mark.filterwarnings("error")
def test_a_fit_that_was_capped_is_not_scolded():
    model = KMeans(3, init=column(0, 0, 9), max_iter=0).fit(column(0, 1, 9))
    assert model.cluster_sizes_.tolist() == [2, 0, 1]


@pytest.mark.parametrize("standardize", [False, True])
def test_a_sample_fit_labels_and_scores_every_row(standardize, tmp_path):
    rows, weights = blobs(40_000, 3, 6), np.random.default_rng(0).random(40_000)
    options = {"n_init": 3, "standardize": standardize, "random_state": 0}
    model = KMeans(6, sample_size=2000, **options).fit(
        to_zarr(tmp_path / "x", rows, 5000), sample_weight=weights
    )
    assert_exact(model, (rows - model.mean_) / model.scale_ if standardize else rows, weights)
    assert 1 < model.inertia_ / KMeans(6, **options).fit(rows, sample_weight=weights).inertia_ < 1.02
    assert model.history_[-1]["inertia"] < 0.1 * model.inertia_


@pytest.mark.parametrize("sample_size", [1.0, 500, 10**9])
def test_a_sample_of_all_rows_is_no_sample(sample_size):
    rows = blobs(500, 2, 5)
    sampled, whole = (KMeans(5, sample_size=size, random_state=0).fit(rows) for size in (sample_size, None))
    np.testing.assert_array_equal(sampled.cluster_centers_, whole.cluster_centers_)


def test_a_number_of_rows_may_be_typed_as_a_float():
    rows = blobs(1000, 2, 3)
    typed, whole = (KMeans(3, sample_size=size, random_state=0).fit(rows) for size in (1e2, 100))
    assert typed.history_[0]["inertia"] == whole.history_[0]["inertia"] < whole.inertia_ / 2


def test_a_share_of_rows_whose_number_is_unknown():
    rows = da.from_array(np.repeat(column(0, -1, 10), 100, axis=0), chunks=70)
    model = KMeans(2, sample_size=0.2, random_state=0).fit(rows[rows[:, 0] >= 0])
    assert (sorted_centers(model), model.cluster_sizes_.tolist()) == ([0, 10], [100, 100])


def test_a_sample_may_be_larger_than_the_memory():
    dataset = open_data(da.ones((10**8, 64), chunks=(10**5, 64)))
    with open_engine_for(dataset, Parameters(8, sample_size=0.5), memory_limit="4GB") as engine:
        assert engine.plan.workers[0].host.total <= 2 * 10**9


def test_output_follows_the_input(tmp_path):
    rows = blobs(600, 3, 4)
    cube = xr.DataArray(rows.reshape(20, 30, 3), dims=("y", "x", "band"), coords={"y": np.arange(20) * 2.0})
    reference = KMeans(4, random_state=0).fit(rows)
    for data, lazy in [
        (rows, False),
        (to_zarr(tmp_path / "x", rows, 100), True),
        (cube, False),
        (cube.chunk(), True),
    ]:
        model = KMeans(4, random_state=0)
        outputs = model.fit_predict(data), model.predict(data), model.transform(data)
        for output, expected in zip(
            outputs, [*[reference.labels_] * 2, reference.transform(rows)], strict=True
        ):
            if isinstance(data, xr.DataArray):
                assert output.dims[:2] == ("y", "x")
                assert output.y.equals(cube.y)
                output = output.data
            assert isinstance(output, da.Array if lazy else np.ndarray)
            np.testing.assert_allclose(np.asarray(output).reshape(expected.shape), expected)
