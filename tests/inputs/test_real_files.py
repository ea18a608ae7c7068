"""Files and objects in the forms that other tools really give them."""

import json
import os
import shutil
from decimal import Decimal

import dask.array as da
import h5netcdf
import h5py
import ml_dtypes
import netCDF4
import numcodecs
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xarray as xr
import zarr

from daskkm.errors import InputError, StoreError
from daskkm.inputs import coordinates
from daskkm.inputs.dataset import open_data
from tests.inputs.helpers import (
    image_cube,
    list_column,
    pixels,
    read_all,
    rows_of,
    table,
    write_labels,
    write_parquet,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*(Zarr format 3|Zarr V3) specification")

X = np.floor(table())
SPARK_VECTOR = pa.struct(
    {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
)


def spark_vector(row, sparse):
    if not sparse:
        return {"type": 1, "values": row}
    indices = np.flatnonzero(row)
    return {"type": 0, "size": len(row), "indices": indices, "values": row[indices]}


@pytest.mark.parametrize("sparse", [[False], [True], [True, False, False]])
def test_spark_vectors_are_refused_and_their_label_is_not_taken(tmp_path, sparse):
    rows = np.where(X > 70, X, 0).astype("float64")
    cells = [spark_vector(row, sparse[at % len(sparse)]) for at, row in enumerate(rows)]
    columns = {"label": X[:, 0], "features": pa.array(cells, SPARK_VECTOR)}
    write_parquet(tmp_path / "part-00000-c000.snappy.parquet", columns, row_group_size=45)
    with pytest.raises(InputError, match="several columns: 'label', 'features'"):
        open_data(tmp_path)
    with pytest.raises(InputError, match=r"holds struct.* cannot be features"):
        open_data(tmp_path, columns="features")


def test_a_struct_is_one_column_that_can_be_kept(tmp_path):
    cells = [{"doc": {"key": f"k{at}"}} for at in range(100)]
    file = write_parquet(tmp_path / "x.parquet", {"v": list_column(X), "s": cells})
    assert open_data(file, keep="s").row_columns.read(0, 100)["s"].to_pylist() == cells
    with pytest.raises(InputError, match="which has 'v', 's'"):
        open_data(file, ids="s.doc.key")


def test_decimals_are_numbers_and_decimal_ids_keep_every_digit(tmp_path):
    columns = {"id": [Decimal(10**30 + 1), Decimal(2)], "price": [Decimal("1.25"), None]}
    dataset = open_data(write_parquet(tmp_path / "x.parquet", columns))
    np.testing.assert_array_equal(read_all(dataset.values), [[1.25], [np.nan]])
    assert read_all(dataset.ids).tolist() == [[str(10**30 + 1)], ["2"]]


@pytest.mark.parametrize("second", [{"id": pa.array([None], pa.int64())}, {"id": ["text"]}, {}])
def test_an_unusable_id_column_is_refused_unless_the_rows_are_numbered(tmp_path, second):
    write_parquet(tmp_path / "0.parquet", {"v": [[1.0]], "id": [1]})
    write_parquet(tmp_path / "1.parquet", {"v": [[2.0]], **second})
    with pytest.raises(InputError, match=r"'id' cannot be the ids: .*1\.parquet.*--no-ids"):
        open_data(tmp_path)
    dataset = open_data(tmp_path, ids=False)
    assert (dataset.ids, read_all(dataset.values).tolist()) == (None, [[1], [2]])
    with pytest.raises(InputError, match=r"1\.parquet"):
        open_data(tmp_path, ids="id")


@pytest.mark.parametrize(
    ("names", "pattern"),
    [
        (["0.parquet.gzip", "1.parquet"], ""),
        (["_day=1/a.parquet", "day=2/a.parquet"], ""),
        (["000000_0", "part-00000.snappy.parquet"], ""),
        (["day=1/a.parquet", "day=2/hour=3/a.parquet"], "day=*"),
        (["a.parquet", "b.parquet/part-0.parquet"], "*.parquet"),
        (["x/a.parquet", "x/y/b.parquet/part-0.snappy.parq"], "**/*.parquet"),
        ([os.fsdecode(b"caf\xe9/0.parquet"), "d/1.parquet"], ""),
    ],
)
def test_no_shard_is_passed_over(tmp_path, names, pattern):
    for name, rows in zip(names, np.split(X, 2), strict=True):
        os.renames(write_parquet(tmp_path / "new", {"v": list_column(rows)}), tmp_path / "data" / name)
    for name in ("README.md", "LICENSE"):
        (tmp_path / "data" / name).write_text("not data")
    write_parquet(tmp_path / "data/_temporary/0.parquet", {"v": list_column(X)})
    np.testing.assert_array_equal(read_all(open_data(tmp_path / "data" / pattern).values), X)


def test_a_glob_of_files_leaves_other_folders_alone(tmp_path):
    for name in ("a.parquet", "backup/a.parquet"):
        write_parquet(tmp_path / name, {"v": list_column(X)})
    assert open_data(tmp_path / "*").values.shape == X.shape


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, ml_dtypes.float8_e4m3fn])
@pytest.mark.parametrize(
    "hold", [np.asarray, da.from_array, lambda x: xr.DataArray(x, dims=("n", "feature"))]
)
def test_narrow_floats_become_float32(dtype, hold):
    narrow = (X / -7).astype(dtype)
    np.testing.assert_array_equal(rows_of(open_data(hold(narrow))), narrow.astype("float32"), strict=True)


def test_bfloat16_in_npy_is_refused(tmp_path):
    np.save(tmp_path / "x.npy", X.astype(ml_dtypes.bfloat16))
    with pytest.raises(InputError, match="V2"):
        open_data(tmp_path)


def test_a_column_of_vectors_in_memory():
    frame = pd.DataFrame({"text": "a", "label": 1, "tags": [["a"]] * 100, "vector": list(X)})
    for dataset in (
        open_data(frame),
        open_data(frame, columns="vector"),
        open_data(frame.vector),
        open_data(list_column(X)),
    ):
        np.testing.assert_array_equal(read_all(dataset.values), X, strict=True)
        assert dataset.feature_names is None
    assert open_data(frame).values.fingerprint() != open_data(frame.vector + 1).values.fingerprint()
    for odd, message in (([1.0], "row 1 of .* has 1 values instead of 2"), (3.0, "not a vector|cannot be")):
        with pytest.raises(InputError, match=message):
            read_all(open_data(pd.Series([[1.0, 2.0], odd])).values)


@pytest.mark.parametrize("dtypes", [[">f4"], ["f2"], ["f4", "f8"], ["u1", "f4"], [ml_dtypes.bfloat16]])
def test_vectors_in_cells_of_any_types(dtypes):
    cells = [row.astype(dtypes[at % len(dtypes)]) for at, row in enumerate(X)]
    np.testing.assert_array_equal(read_all(open_data(pd.DataFrame({"v": cells})).values), X)


@pytest.mark.parametrize(("dtype", "fill"), [("f4", 9.969209968386869e36), ("i2", -32767), ("u2", 65535)])
def test_the_default_fill_of_netcdf_is_no_data(tmp_path, dtype, fill):
    with h5py.File(tmp_path / "x.nc", "w") as file:
        file.create_dataset("x", data=[[1, fill]], dtype=dtype, fillvalue=fill)
        file.create_dataset("plain", data=[[1, fill]], dtype=dtype).attrs["nodata"] = "None"
    assert open_data(tmp_path / "x.nc", array="x").nodata == fill
    assert open_data(tmp_path / "x.nc", array="plain").nodata is None


@pytest.mark.parametrize("dtype", ["f4", "f8", "i2"])
def test_masked_values_of_netcdf_that_is_not_prefilled(tmp_path, dtype):
    with netCDF4.Dataset(tmp_path / "x.nc", "w") as file:
        dims = file.createDimension("row", 2), file.createDimension("feature", 2)
        file.createVariable("x", dtype, dims, fill_value=False)[:] = np.ma.masked_equal([[1, 2], [0, 4]], 2)
    dataset = open_data(tmp_path / "x.nc")
    assert (rows_of(dataset) == dataset.nodata).tolist() == [[False, True], [False, False]]


def test_unsigned_values_in_a_signed_type_are_left_to_xarray(tmp_path):
    with h5py.File(tmp_path / "x.nc", "w") as file:
        file["x"] = np.array([[1, 200], [255, 128]], "u1").view("i1")
        file["x"].attrs.update(_Unsigned=np.bytes_("true"), _FillValue=np.int8(-1))
    with pytest.raises(InputError, match=r"has _Unsigned.*xarray\.open_dataset"):
        open_data(tmp_path / "x.nc")
    with xr.open_dataset(tmp_path / "x.nc", engine="netcdf4") as data:
        np.testing.assert_array_equal(rows_of(open_data(data)), [[1, 200], [np.nan, 128]])


def test_a_missing_weight_is_not_a_number(tmp_path):
    group = zarr.create_group(tmp_path)
    group.create_array("x", data=X[:2])
    group.create_array("w", data=np.array([1, 255], "u1"), attributes={"nodata": 255})
    for weights in ("w", tmp_path / "w"):
        np.testing.assert_array_equal(read_all(open_data(tmp_path, weights=weights).weights), [[1], [np.nan]])


def test_hdf5_that_needs_a_plugin_or_another_file_says_so(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("x", X.shape, "f4", compression=511, allow_unknown_filter=True)
        file["far"] = h5py.ExternalLink("other.h5", "x")
    for name, message in [("x", "filter 511: pip install hdf5plugin"), ("far", "link to other.h5")]:
        with pytest.raises(InputError, match=message):
            open_data(tmp_path / "x.h5", array=name)


def test_netcdf_keeps_its_other_coordinates(tmp_path):
    with h5py.File(tmp_path / "x.nc", "w") as file:
        file["scene"], file["lat"], file["time"], file["age"] = image_cube().values, table(9, 7), 2, 3
        file["scene"].attrs["coordinates"] = "lat time age"
        file["time"].attrs["units"], file["age"].attrs["units"] = "days since 2020-01-01", "eons since then"
        for name, dims in (("scene", ("band", "y", "x")), ("lat", ("y", "x"))):
            for dim, label in zip(file[name].dims, dims, strict=True):
                dim.label = label
    write_labels(tmp_path, open_data(tmp_path / "x.nc"))
    labels = xr.open_zarr(tmp_path / "labels.zarr", decode_times={"age": False}).labels
    np.testing.assert_array_equal(labels.lat, table(9, 7))
    assert labels.time == np.datetime64("2020-01-03")
    assert (labels.age, labels.age.units) == (3, "eons since then")


def test_kept_fills_are_gaps_and_kept_times_are_not_taken_for_numbers(tmp_path):
    columns = {
        "end": np.array(["1650-01-01", "2020-01-02", "9999-12-31"], "M8[s]"),
        "lead": np.array([0, 1, 48], "m8[h]").astype("m8[s]"),
        "age": np.array([1.5, np.nan, 3]),
    }
    data = xr.Dataset({"x": (("row", "feature"), X[:3]), **{key: ("row", columns[key]) for key in columns}})
    data.age.attrs["units"], data.age.encoding["_FillValue"] = "years since fire", -1.0
    data.attrs["scales"] = [[1, 2], [1]]
    data.to_zarr(tmp_path / "x.zarr")
    for name in ("end", "lead"):
        with pytest.raises(InputError, match=rf"'{name}'\) holds times"):
            open_data(tmp_path / "x.zarr", keep=name)
    kept = open_data(tmp_path / "x.zarr", keep="age").row_columns.read(0, 3)
    np.testing.assert_array_equal(kept["age"].to_numpy(), columns["age"])


def test_long_coordinates_stay_lazy_and_damaged_ones_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr(coordinates, "_BLOCK_VALUES", 8)
    cube = image_cube().assign_coords(lat=(("y", "x"), table(9, 7)), y=[f"line {at}" for at in range(9)])
    cube.to_zarr(tmp_path / "x.zarr")
    dataset = open_data(tmp_path / "x.zarr")
    assert {name for name, values in dataset.cube.coords.items() if values.chunks} == {"y", "lat"}
    write_labels(tmp_path, dataset)
    for labels in (xr.open_zarr(tmp_path / "labels.zarr"), dataset.shape_output(np.arange(63), "labels")):
        np.testing.assert_array_equal(labels.lat, cube.lat)
        assert labels.y.values.tolist() == cube.y.values.tolist()
    os.truncate(tmp_path / "x.zarr/x/c/0", 5)
    with pytest.raises(StoreError, match=r"chunk c/0 of .*x\.zarr/x is damaged"):
        open_data(tmp_path / "x.zarr")


@pytest.mark.parametrize("name", ["x", "spatial_ref"])
def test_a_coordinate_is_never_unpickled(tmp_path, name):
    image_cube().to_zarr(tmp_path, zarr_format=2)
    metadata = tmp_path / name / ".zarray"
    metadata.write_text(
        json.dumps(json.loads(metadata.read_text()) | {"compressor": numcodecs.Pickle().get_config()})
    )
    with pytest.raises(InputError, match=r"'pickle'|pickle codec"):
        open_data(tmp_path)


def test_an_unreadable_neighbour_does_not_block_an_array_by_its_path(tmp_path):
    zarr.create_group(tmp_path).create_array("x", data=X, dimension_names=("row", "feature"))
    (shutil.copytree(tmp_path / "x", tmp_path / "odd") / "zarr.json").write_text("{")
    with pytest.raises(StoreError, match=r"unreadable metadata.*give the path of the array"):
        open_data(tmp_path)
    np.testing.assert_array_equal(rows_of(open_data(tmp_path / "x")), X)


def test_named_bands_are_the_feature_names(tmp_path):
    cube = image_cube().assign_coords(band=["red", "green", "nir"])
    cube.to_zarr(tmp_path / "x.zarr")
    with h5py.File(tmp_path / "x.nc", "w") as file:
        file["scene"], file["band"] = cube.values, cube.band.values.tolist()
        file["band"].make_scale()
        for dim, label in zip(file["scene"].dims, cube.dims, strict=True):
            dim.label = label
    for data in (
        cube,
        cube.chunk(),
        tmp_path / "x.zarr",
        xr.open_zarr(tmp_path / "x.zarr"),
        tmp_path / "x.nc",
    ):
        assert open_data(data).feature_names == ("red", "green", "nir")
    assert open_data(image_cube()).feature_names is None


def test_a_zipped_folder(tmp_path):
    image_cube().to_zarr(tmp_path / "x.zarr")
    archive = shutil.make_archive(tmp_path / "x", "zip", tmp_path, "x.zarr")
    with pytest.raises(InputError, match="No group found"):
        open_data(archive)
    dataset = open_data(f"zip://x.zarr::{archive}")
    np.testing.assert_array_equal(rows_of(dataset), pixels(image_cube()))
    assert set(dataset.cube.coords) == {"y", "x", "spatial_ref"}


def test_a_row_past_2_to_the_31_values(tmp_path):
    rows = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", "u1", (2**29 + 3, 4))  # a sparse file
    rows[-1] = 1, 2, 3, 4
    rows.flush()
    array = zarr.create_array(tmp_path / "x.zarr", shape=(2**31 + 3, 4), chunks=(2**18, 4), dtype="u1")
    array[-1] = 1, 2, 3, 4
    for name in ("x.npy", "x.zarr"):
        source = open_data(tmp_path / name, absent="fill").values
        stop = source.block_edges(2**24)[-1]
        assert source.read(int(stop) - 2, int(stop)).tolist() == [[0, 0, 0, 0], [1, 2, 3, 4]]


def test_the_variables_of_netcdf_libraries_do_not_pass_fills_as_values(tmp_path):
    values = np.ma.masked_array(X, np.eye(*X.shape, dtype=bool))
    with netCDF4.Dataset(tmp_path / "x.nc", "w") as file:
        dims = [file.createDimension(*each) for each in zip(("row", "feature"), X.shape, strict=True)]
        variable = file.createVariable("x", "i2", dims, fill_value=-9999)
        variable.scale_factor = 0.5
        variable[...] = values
    with netCDF4.Dataset(tmp_path / "x.nc") as file:
        np.testing.assert_array_equal(rows_of(open_data(file["x"])), values.filled(np.nan))
    with h5netcdf.File(tmp_path / "x.nc") as file, pytest.raises(InputError, match="applies no fill value"):
        open_data(file["x"])
