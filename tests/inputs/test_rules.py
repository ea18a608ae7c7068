"""With no options the rows are right, or the input is refused. A model replays its choice."""

import dask.array as da
import h5py
import netCDF4
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
import zarr

from daskkm import KMeans, find_duplicates, load_model, open_data
from daskkm.errors import InputError, StoreError
from tests import oracle
from tests.inputs.helpers import image_cube, list_column, read_all, rows_of, table, write_parquet
from tests.product.commands import centers, labels, record

X = table()
PEOPLE = {"age": X[:, 0], "income": X[:, 1], "tags": [[1, 2]] * 100}


def test_a_list_of_integers_is_no_vector_by_default(tmp_path):
    frames = (pd.DataFrame(PEOPLE), pl.DataFrame(PEOPLE), pa.table(PEOPLE))
    for data in (*frames, write_parquet(tmp_path / "x.parquet", PEOPLE)):
        with pytest.raises(InputError, match="several columns: 'age', 'income', 'tags'"):
            open_data(data)
        assert rows_of(open_data(data, columns="tags")).tolist() == PEOPLE["tags"]
    for data in frames:
        np.testing.assert_array_equal(rows_of(open_data(data, keep="tags")), X[:, :2])
    quantised = X.astype("int8")
    np.testing.assert_array_equal(
        rows_of(open_data(pa.table({**PEOPLE, "v": list_column(quantised)}))), quantised
    )


def test_ids_with_a_null_are_refused_unless_the_rows_are_numbered(command, tmp_path):
    write_parquet(tmp_path / "x.parquet", {"id": [3, None, 1, 0], "v": list_column(X[:4])})
    fit = ("fit", "x.parquet", "-k", 2, "--label-format", "parquet", "-o", "out")
    command(*fit).refused("has a null in column 'id'")
    command(*fit, "--no-ids").succeeded()
    assert pd.read_parquet("out/labels.parquet")["id"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("form", "dtype", "flag", "attrs"),
    [
        ("NETCDF4", "i2", 32761, {"valid_range": np.int16([0, 10_000]), "scale_factor": 0.5}),
        ("NETCDF3_CLASSIC", "i2", 32761, {"valid_range": np.int16([0, 10_000])}),
        ("NETCDF4", "i2", -5, {"valid_min": np.int16(0)}),
        ("NETCDF4", "f4", 1e6, {"valid_min": np.float32(0), "valid_max": np.float32(100)}),
        ("NETCDF4", "u2", 65535, {}),
    ],
)
def test_what_netcdf4_masks_is_missing(tmp_path, form, dtype, flag, attrs):
    with netCDF4.Dataset(tmp_path / "x.nc", "w", format=form) as file:
        variable = file.createVariable(
            "x", dtype, (file.createDimension("row", 100), file.createDimension("n", 6))
        )
        variable[:] = np.where(X > 97, flag, X).astype(dtype)
        variable.setncatts(attrs)
    with netCDF4.Dataset(tmp_path / "x.nc") as file:
        expected = file["x"][:].astype(float).filled(np.nan)
    model = KMeans(3, nan_policy="omit", random_state=0).fit(tmp_path / "x.nc")
    np.testing.assert_array_equal(np.isnan(expected), X > 97)
    np.testing.assert_array_equal(model.labels_, oracle.assign(expected, model.cluster_centers_)[0])


@pytest.mark.parametrize("chunks", [None, {}])
@pytest.mark.parametrize("packing", [{}, {"scale_factor": 0.1, "add_offset": -3.0}, {"scale_factor": -2.0}])
def test_a_valid_range_holds_through_xarray_until_arithmetic_may_outdate_it(tmp_path, packing, chunks):
    with netCDF4.Dataset(tmp_path / "x.nc", "w") as file:
        dims = file.createDimension("row", 100), file.createDimension("n", 6)
        file.createVariable("x", "i2", dims)[:] = X.astype("i2")
        file["x"].setncatts({"valid_range": np.int16([3, 96]), **packing})
    with netCDF4.Dataset(tmp_path / "x.nc") as file:
        expected = file["x"][:].astype(float).filled(np.nan)
    assert np.isnan(expected).sum() == ((X < 3) | (X >= 97)).sum() > 0
    with xr.open_dataset(tmp_path / "x.nc", chunks=chunks) as data:
        np.testing.assert_allclose(rows_of(open_data(data)), expected)
        derived = (data.x * 2).assign_attrs(data.x.attrs)
        with pytest.raises(InputError, match=r"has a valid range.*decode=False"):
            open_data(derived)
        np.testing.assert_array_equal(rows_of(open_data(derived, decode=False)), derived)


def with_a_gap(path, dtype="f4", **options):
    if path.suffix == ".zarr":
        array = zarr.create_array(path, shape=X.shape, chunks=(20, 6), dtype=dtype, **options)
        array[:40], array[60:] = X[:40], X[60:]
    else:
        with h5py.File(path, "w") as file:
            array = file.create_dataset("x", X.shape, dtype, chunks=(20, 6))
            array[:40], array[60:] = X[:40], X[60:]
    return path


GAP = (np.arange(100) // 20 == 2)[:, None]


@pytest.mark.parametrize("name", ["x.zarr", "x.h5"])
@pytest.mark.parametrize("dtype", ["f4", "u1"])
def test_a_chunk_that_was_never_written_is_refused_unless_the_user_says_what_it_is(tmp_path, name, dtype):
    path, rows = with_a_gap(tmp_path / name, dtype), X.astype(dtype)
    for call in (KMeans(3).fit, KMeans(3).fit(X).predict, lambda path: find_duplicates(path, 0.99)):
        with pytest.raises(
            InputError, match=r"1 chunk\(s\) were never written.*--absent fill.*--absent omit"
        ):
            call(path)
    np.testing.assert_array_equal(read_all(open_data(path, absent="fill").values), rows * ~GAP, strict=True)
    dataset = open_data(path, absent="omit")
    model = KMeans(3, random_state=0).fit(dataset)
    expected = oracle.assign(np.where(GAP, np.nan, rows), model.cluster_centers_)[0]
    np.testing.assert_array_equal(model.labels_, expected)
    np.testing.assert_array_equal(model.predict(dataset), expected)
    assert find_duplicates(dataset, 0.9).compute()["keep"][40:60].all()


def test_the_commands_take_absent(command, tmp_path):
    fit = ("fit", with_a_gap(tmp_path / "x.zarr"), "-k", 3, "-o", "out")
    command(*fit).refused("--absent")
    assert command(*fit, "--absent", "omit").err == ""
    assert (record("out")["omitted_rows"], record("out")["absent_chunks"]["count"]) == (20, 1)


@pytest.mark.parametrize(
    "options", [{"fill_value": np.nan}, {"fill_value": -9, "attributes": {"nodata": -9}}]
)
def test_a_fill_value_that_is_no_data_needs_no_option(tmp_path, options):
    model = KMeans(3, nan_policy="omit").fit(with_a_gap(tmp_path / "x.zarr", **options))
    np.testing.assert_array_equal(model.labels_ == -1, GAP[:, 0])


def test_weights_that_were_never_written_are_refused(tmp_path):
    zarr.create_array(tmp_path, shape=(100,), chunks=(50,), dtype="f4")[:50] = 1
    with pytest.raises(InputError, match="never written"):
        open_data(X, weights=tmp_path)
    assert read_all(open_data(X, weights=tmp_path, absent="fill").weights).sum() == 50


@pytest.mark.parametrize(
    "options",
    [
        {"array": "other"},
        {"array": "x", "nodata": 50},
        {"array": "x", "decode": False},
        {"array": "x", "columns": slice(2, 5)},
    ],
)
def test_predict_replays_the_choice_of_the_fit(command, tmp_path, options):
    group = zarr.create_group("x.zarr")
    group.create_array("x", data=X.astype("i2"), attributes={"scale_factor": 3.0})
    group.create_array("other", data=X[::-1])
    model = KMeans(4, nan_policy="omit", random_state=0).fit(open_data("x.zarr", **options))
    model.save("model.npz")
    command("predict", "model.npz", "x.zarr", "-o", "out").succeeded()
    for found in (labels("out"), model.predict("x.zarr"), load_model("model.npz").predict("x.zarr")):
        np.testing.assert_array_equal(found, model.labels_)
    np.testing.assert_array_equal(model.predict(open_data("x.zarr", array=options["array"])), model.labels_)


def test_a_replayed_choice_yields_to_the_options_and_to_an_input_that_it_does_not_fit():
    rows = np.where(X > 97, -1, X)
    model = KMeans(3, nan_policy="omit", random_state=0).fit(open_data(rows, nodata=-1, columns=slice(1, 4)))
    for data in (rows, rows[:, 1:4]):
        np.testing.assert_array_equal(model.predict(data), model.labels_)
    assert (model.labels_ == -1).any()
    assert (model.predict(open_data(rows, nodata=-2)) >= 0).all()


def test_a_model_replays_its_feature_dimension(tmp_path):
    series = xr.concat([image_cube() * factor for factor in (1, 3, 2)], "time")
    model = KMeans(3, random_state=0).fit(open_data(series, feature_dim="time"))
    xr.testing.assert_equal(model.predict(series), model.labels_)


def test_lists_add_up_and_any_other_flag_is_given_once(command, tmp_path):
    write_parquet(tmp_path / "x.parquet", {"a": X[:, 0], "b": X[:, 1], "height, m": X[:, 2]})
    fit = ("fit", "x.parquet", "-k", 2, "--columns", "b", "--columns", "height, m,a", "-o", "out")
    for twice in (["-k", 3], ["--decode", "--no-decode"], ["-o", "other"], ["--seed", 1, "--seed", 2]):
        command(*fit, *twice).refused("is given more than once")
    command(*fit, "--keep", "height, m", "--label-format", "parquet").succeeded()
    assert load_model("out").feature_names_in_.tolist() == ["b", "height, m", "a"]
    np.testing.assert_array_equal(pd.read_parquet("out/labels.parquet")["height, m"], X[:, 2])
    np.testing.assert_array_equal(np.load("out/centers.npy"), centers("out"), strict=True)


def test_a_dask_chunk_that_is_longer_than_declared_is_refused():
    longer = da.from_array(X, chunks=50).map_blocks(lambda block: np.vstack([block, block]), meta=X[:0])
    with pytest.raises(StoreError, match="does not have the shape that its array declares"):
        KMeans(2).fit(longer)
