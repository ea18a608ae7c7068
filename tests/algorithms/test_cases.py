"""Small inputs that other libraries get wrong, in this process and on two workers."""

import pickle
import shutil

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from sklearn.exceptions import ConvergenceWarning

from daskkm import KMeans, open_data, start_cluster
from daskkm.engine import current_client
from daskkm.errors import InputError, StoreError
from daskkm.passes.checks import Statistics
from tests.algorithms.helpers import SEEDINGS, assert_exact, blobs, column, sorted_centers, to_zarr

A = column(0, 2, 10, 12)


@pytest.fixture(
    scope="module", params=["in process", pytest.param("two workers", marks=pytest.mark.slow)], autouse=True
)
def place(request):
    if request.param == "in process":
        yield
        return
    with start_cluster({"kind": "local", "workers": 2, "threads": 1}):
        yield


def assert_is_a(data):
    model = KMeans(2, random_state=0).fit(data)
    assert sorted_centers(model) == [1, 11]
    assert model.inertia_ == 4
    low = model.cluster_centers_[:, 0].argmin()
    assert np.asarray(model.labels_).tolist() == [low, low, 1 - low, 1 - low]


def interleaved(*blocks):
    """A Dask array whose blocks lie on alternate workers, if there are any."""
    arrays = [da.from_array(block, chunks=-1).map_blocks(np.copy) for block in blocks]
    if (client := current_client()) is not None:
        workers = sorted(client.nthreads())
        arrays = [client.persist(array, workers=[workers[at % 2]]) for at, array in enumerate(arrays)]
    return da.concatenate(arrays)


def test_empty_block():
    assert_is_a(da.from_array(A, chunks=((2, 0, 2), 1)))


def test_unknown_lengths():
    rows = da.from_array(column(0, -1, 2, -1, -1, -1, 10, 12), chunks=(3, 1))
    assert_is_a(rows[rows[:, 0] >= 0])


def test_column_chunks():
    assert_is_a(da.from_array(np.pad(A, ((0, 0), (0, 5))), chunks=(2, 2)))


@pytest.mark.parametrize("width", [1, 3, 17])
def test_odd_widths(width):
    assert_is_a(np.pad(A, ((0, 0), (0, width - 1))))


def test_labels_come_in_input_order():
    rows = column(80, 0, 70, 10, 60, 20, 50, 30, 40)
    model = KMeans(9, init=np.sort(rows, axis=0)).fit(interleaved(rows[:2], rows[2:5], rows[5:]))
    assert isinstance(model.labels_, da.Array)
    assert model.labels_.compute().tolist() == [8, 0, 7, 1, 6, 2, 5, 3, 4]


@pytest.mark.parametrize("init", SEEDINGS)
def test_few_rows_per_worker(init):
    rows = interleaved(*np.split(column(1, 2, 3, 4, 5, 6), 6))
    assert sorted_centers(KMeans(6, init=init, random_state=0).fit(rows)) == [1, 2, 3, 4, 5, 6]
    with pytest.raises(InputError, match=r"=7 .*=6"):
        KMeans(7, init=init).fit(rows)


@pytest.mark.parametrize(("max_iter", "inertia"), [(300, 4), (1, 24)])
def test_inertia_belongs_to_the_returned_centers(max_iter, inertia):
    model = KMeans(2, init=column(0, 2), max_iter=max_iter).fit(interleaved(A[:2], A[2:]))
    assert model.inertia_ == inertia
    assert_exact(model, A)


@pytest.mark.parametrize("hold", [np.asarray, lambda array: da.from_array(array, chunks=1)])
def test_weighted_inertia(hold):
    rows, weights = hold(column(0, 4)), hold(np.array([3, 1]))
    model = KMeans(1).fit(rows, sample_weight=weights)
    assert (sorted_centers(model), model.inertia_) == ([1], 12)
    assert model.score(rows, sample_weight=weights) == -12


@pytest.mark.parametrize("init", [*SEEDINGS, column(0, 1000), lambda rows, k, random_state: rows[1:]])
def test_a_row_without_weight_gets_no_center(init):
    for seed in range(3):
        model = KMeans(2, init=init, random_state=seed).fit(column(0, 10, 1000), sample_weight=[1, 1, 0])
        assert sorted_centers(model) == [0, 10]


def test_transform_is_not_squared():
    assert KMeans(1).fit([[0.0, 0.0]]).transform([[3.0, 4.0]]).tolist() == [[5]]


def test_labels_match_centers_after_one_iteration():
    rows = column(0, 2, 3, 10)
    model = KMeans(2, init=column(0, 2), max_iter=1).fit(rows)
    assert model.labels_.tolist() == model.predict(rows).tolist() == [0, 0, 1, 1]


def test_integer_input():
    model = KMeans(2, random_state=0).fit(column(0, 1, 254, 255, dtype=np.uint8))
    assert sorted_centers(model) == [0.5, 254.5]


def test_float16_sums():
    assert sorted_centers(KMeans(1).fit(np.full((2000, 1), 300, np.float16))) == [300]


@pytest.mark.parametrize("init", SEEDINGS)
def test_units_do_not_matter(init):
    rows = blobs(20_000, 3, 8, spread=2, dtype=np.float32)
    plain, scaled = (KMeans(5, init=init, random_state=0).fit(x) for x in (rows, rows * np.float32(2**-14)))
    np.testing.assert_array_equal(plain.labels_, scaled.labels_)
    assert plain.n_iter_ == scaled.n_iter_ > 1


def test_padding_is_never_the_nearest_center():
    assert KMeans(2, init=np.eye(2)).fit(np.eye(2)).predict([[-1.0, -2.0]]).tolist() == [0]


@pytest.mark.parametrize("init", SEEDINGS)
@pytest.mark.parametrize("values", [(1, 5), (0.1, 0.7)])  # the means of the second pair round
def test_too_few_distinct_rows(init, values):
    rows = np.repeat(column(*values), 30, axis=0)
    with pytest.warns(ConvergenceWarning, match=r"\(2\).*\(3\)"):
        model = KMeans(3, init=init, tol=0, random_state=0).fit(rows)
    assert model.n_iter_ < 6
    assert sorted(model.cluster_sizes_) == [0, 30, 30]
    assert_exact(model, rows)


def test_counts_do_not_overflow_32_bits():
    statistics = Statistics(2**31, 2**31, 2.0**31, np.zeros(1), np.zeros(1))
    assert (statistics + statistics).n_valid == 2**32


def test_cosine():
    model = KMeans(1, metric="cosine").fit([[5.0, 0.0], [0.0, 1.0]])
    np.testing.assert_allclose(model.cluster_centers_, [[0.5**0.5, 0.5**0.5]])


def test_sample_of_sorted_data(tmp_path):
    for index, value in enumerate([0] * 5 + [10] * 5):
        np.save(tmp_path / f"part-{index}.npy", np.full((100, 1), value, np.float32))
    model = KMeans(2, sample_size=0.2, random_state=0).fit(tmp_path)
    assert sorted_centers(model) == [0, 10]
    assert model.cluster_centers_[model.labels_.compute(), 0].tolist() == [0] * 500 + [10] * 500
    assert model.cluster_sizes_.tolist() == [500, 500]


def test_no_data_value():
    pixels = np.array([[[0, 2, -9999], [10, -9999, 12]]], np.int16)
    cube = xr.DataArray(pixels, dims=("band", "y", "x"), coords={"x": [5, 6, 7]}, attrs={"_FillValue": -9999})
    model = KMeans(2, init=column(0, 10), nan_policy="omit").fit(cube)
    assert sorted_centers(model) == [1, 11]
    assert model.labels_.values.tolist() == model.predict(cube).values.tolist() == [[0, 0, -1], [1, -1, 1]]
    assert model.labels_.x.values.tolist() == [5, 6, 7]
    with pytest.raises(InputError, match=r"row 2 contains the no-data value -9999 \(y 0, x 2\)"):
        KMeans(2).fit(cube)


def test_store_gone(tmp_path):
    model = KMeans(2, random_state=0).fit(to_zarr(tmp_path / "a.zarr", A, 2))
    shutil.rmtree(tmp_path / "a.zarr")
    with pytest.raises(StoreError):
        model.labels_.compute()


@pytest.mark.parametrize("hold", [np.asarray, da.from_array])
def test_a_saved_model_is_the_size_of_its_centers(hold, tmp_path):
    model = KMeans(16, max_iter=3, random_state=0).fit(hold(blobs(100_000, 8, 16)))
    model.save(tmp_path / "model.npz")
    most = model.cluster_centers_.nbytes + 3000
    assert (tmp_path / "model.npz").stat().st_size < most
    assert len(pickle.dumps(model)) < most


@pytest.mark.parametrize("options", [{}, {"init": column(0, 1), "tol": 0}, {"sample_size": 100}])
@pytest.mark.parametrize("stored", [False, True])
def test_the_first_bad_row_is_named(options, stored, tmp_path):
    """The second worker meets its bad row at once, and the first only at the end of its range."""
    rows = blobs(160_000, 1, 2)
    rows[[75_000, 82_000, 159_999]] = column(np.inf, np.nan, np.nan)
    data = open_data(to_zarr(tmp_path / "bad.zarr", rows, 8192)) if stored else rows
    with pytest.raises(InputError, match="row 75000 contains infinity"):
        KMeans(2, **options).fit(data)
    with pytest.raises(InputError, match="row 75000 contains infinity"):
        KMeans(2).fit(A).score(data)
    if not stored:
        with pytest.raises(InputError, match="row 75000 contains infinity"):
            KMeans(2).fit(A).predict(data)
