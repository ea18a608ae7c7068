import os
import subprocess
import sys

import h5netcdf.legacyapi
import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr

from daskkm.errors import InputError, StoreError
from daskkm.inputs.dataset import open_data
from tests.inputs.helpers import image_cube, pixels, read_all, table, write_labels

X = table()


def save(path, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("train/x", data=X, **options)
    return path


@pytest.mark.parametrize("options", [{}, {"dtype": ">f4"}, {"chunks": (47, 4), "compression": "gzip"}])
def test_the_one_dataset_is_taken(tmp_path, options):
    dataset = open_data(save(tmp_path / "no suffix", **options))
    np.testing.assert_array_equal(read_all(dataset.values), X, strict=True)
    assert dataset.absent == (0, None)


def test_choices_weights_and_ids(tmp_path):
    with h5py.File(save(tmp_path / "x.h5"), "a") as file:
        file["test"], file["train/w"], file["train/id"] = X[:5], X[:, 0], [f"é{row}" for row in range(100)]
        file["dangling"] = h5py.SoftLink("/nowhere")
        for dataset in (
            open_data(file["train/x"], weights="w"),
            open_data(file["train"], weights=file["train/w"]),
            open_data(tmp_path / "x.h5", array="/train/x", weights="train/w"),
        ):
            np.testing.assert_array_equal(read_all(dataset.values), X)
            np.testing.assert_array_equal(read_all(dataset.weights), X[:, :1])
            assert dataset.ids.read(99, 100).tolist() == [["é99"]]
    with pytest.raises(InputError, match="several arrays: 'test', 'train/x'"):
        open_data(tmp_path / "x.h5")


def test_unwritten_chunks_are_counted(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("x", X.shape, "f4", chunks=(20, 6))[:40] = X[:40]
    assert open_data(tmp_path / "x.h5", absent="fill").absent == (3, f"/x in {tmp_path}/x.h5 at (40, 0)")


def test_damage_and_loss_are_named(tmp_path):
    path = save(tmp_path / "x.h5", chunks=(20, 6), compression="gzip")
    with h5py.File(path) as file:
        offset = file["train/x"].id.get_chunk_info(2).byte_offset
    with open(path, "r+b") as file:
        file.seek(offset + 20)
        file.write(b"damage")
    source = open_data(path).values
    with pytest.raises(StoreError, match=r"\[40:60, 0:6\] of /train/x in .*x.h5 is damaged"):
        read_all(source)
    os.truncate(path, offset)
    with pytest.raises(StoreError, match=r"x\.h5 is damaged"):
        open_data(path)
    path.unlink()
    with pytest.raises(StoreError, match="has vanished"):
        read_all(source)


def test_a_virtual_dataset_is_refused(tmp_path):
    layout = h5py.VirtualLayout(X.shape, "f4")
    layout[:] = h5py.VirtualSource(tmp_path / "lost.h5", "x", X.shape)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    with pytest.raises(InputError, match="lies in other files"):
        open_data(tmp_path / "x.h5")


def test_dimension_scales_make_a_cube(tmp_path):
    cube = image_cube("int16")
    with h5py.File(tmp_path / "x.nc", "w") as file:
        file["scene"], file["crs"] = cube.values, 0
        file["scene"].attrs.update(_FillValue=np.array([-9999], "int16"), grid_mapping=np.bytes_("crs"))
        for axis, dim in enumerate(cube.dims):
            file[dim] = cube[dim].values
            file[dim].attrs["units"] = np.bytes_("m")
            file[dim].make_scale(dim)
            file["scene"].dims[axis].attach_scale(file[dim])
    dataset = open_data(tmp_path / "x.nc")
    assert dataset.nodata == -9999
    np.testing.assert_array_equal(read_all(dataset.values), pixels(cube), strict=True)
    write_labels(tmp_path, dataset)
    for labels in (
        xr.open_zarr(tmp_path / "labels.zarr").labels,
        dataset.shape_output(np.arange(63), "labels"),
    ):
        assert labels.y.values.tolist() == cube.y.values.tolist()
        assert (labels.y.units, labels.grid_mapping) == ("m", "crs")


def test_a_process_ends_cleanly_with_the_file_still_open(tmp_path):
    script = """
import ctypes, sys
from daskkm.inputs.dataset import open_data
source = open_data(sys.argv[1]).values
source.read(0, 1)
ctypes.pythonapi.Py_IncRef(ctypes.py_object(source))  # never freed, as by a daemon thread
"""
    assert subprocess.run([sys.executable, "-c", script, save(tmp_path / "x.h5")]).returncode == 0


def test_ids_that_are_not_utf8_are_escaped(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["x"], file["ids"] = X[:2], np.array(["é".encode("latin-1"), "è".encode("latin-1")])
    assert open_data(tmp_path / "x.h5").row_columns.read(0, 2)["id"].to_pylist() == [r"\xe9", r"\xe8"]


def test_a_name_in_the_root_and_beside_the_features_must_be_given_in_full(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["test/x"], file["test/w"], file["w"] = np.eye(3), [1, 2, 3], [4, 5, 6]
    with pytest.raises(InputError, match="both '/w' and 'test/w'"):
        open_data(tmp_path / "x.h5/test/x", weights="w")
    for name, weights in (("/w", [4, 5, 6]), ("test/w", [1, 2, 3])):
        assert read_all(open_data(tmp_path / "x.h5/test/x", weights=name).weights).ravel().tolist() == weights


@pytest.mark.filterwarnings(
    "ignore::pandas.errors.PerformanceWarning", "ignore:serializing objects with pickle"
)
@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame({"a": X[:, 0], "vector": list(X)}),
        pd.DataFrame(X, columns=list("abcdef")),
        pd.DataFrame({"a": X[:, 0], "n": range(100)}),
        pd.DataFrame({"lap": np.ones(3, "m8[s]")}),
        pd.DataFrame(X, columns=pd.MultiIndex.from_product([["a", "b"], [7, 8, 9]])),
    ],
)
def test_a_pandas_frame_is_refused(tmp_path, frame):
    frame.to_hdf(tmp_path / "x.h5", key="rows")
    with pytest.raises(InputError, match=r"pandas\.read_hdf"):
        open_data(tmp_path / "x.h5", array="rows/block0_values")


def test_an_h5py_object_whose_name_now_means_another_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "next").mkdir()
    save(tmp_path / "next/x.h5")
    with h5py.File(save("x.h5")) as file:
        monkeypatch.chdir("next")
        with pytest.raises(InputError, match="would not find this h5py object"):
            open_data(file["train/x"])


def test_the_rows_of_a_loom_file_are_its_cells(tmp_path):
    with h5py.File(tmp_path / "x.loom", "w") as file:
        file["matrix"], file["row_attrs/Gene"], file["col_attrs/CellID"] = X.T, range(6), range(100)
    np.testing.assert_array_equal(read_all(open_data(tmp_path / "x.loom").values), X)
    np.testing.assert_array_equal(read_all(open_data(tmp_path / "x.loom", feature_dim="dim_0").values), X)


def test_a_variable_that_ends_before_its_unlimited_dimension(tmp_path):
    with netCDF4.Dataset(tmp_path / "x.nc", "w") as file:
        dims = file.createDimension("time"), file.createDimension("feature", 6)
        file.createVariable("time", "i4", dims[:1])[:] = range(5)
        file.createVariable("x", "f4", dims)[:] = X[:5]
        file["time"][5] = 5
    with pytest.raises(InputError, match="5 of the 6 values along /time"):
        open_data(tmp_path / "x.nc")


def with_scales(path, values, scales, labels=()):
    with h5py.File(path, "w") as file:
        file["x"] = values
        for axis, scale in scales.items():
            file[f"scale{axis}"] = scale
            file[f"scale{axis}"].make_scale()
            file["x"].dims[axis].attach_scale(file[f"scale{axis}"])
        for dim, label in zip(file["x"].dims, labels, strict=False):
            dim.label = label
    return path


def test_scales_are_the_coordinates_of_labelled_dimensions(tmp_path):
    cube = image_cube()
    scales = {axis: cube[dim].values for axis, dim in enumerate(cube.dims)}
    path = with_scales(tmp_path / "cube.h5", cube.values, scales, cube.dims)
    with pytest.raises(InputError, match=r"'y' of .* does not match"):
        open_data(path, weights=cube[0].sortby("y"))
    dataset = open_data(path, weights=cube[0])
    np.testing.assert_array_equal(read_all(dataset.weights), pixels(cube)[:, :1])
    assert dataset.feature_coords == ("1", "2", "3")


def test_a_scale_on_the_features_alone_names_them(tmp_path):
    path = with_scales(tmp_path / "x.h5", X, {1: list("abcdef")})
    assert open_data(path, feature_dim="dim_1").feature_names == tuple("abcdef")


def test_netcdf_attributes_that_are_not_ascii(tmp_path):
    cube = image_cube().assign_coords(spatial_ref=((), 0, {"crs_wkt": "12°E"}), höhe=("x", range(7)))
    cube.to_netcdf(tmp_path / "x.nc", engine="netcdf4")
    found = open_data(tmp_path / "x.nc").cube
    assert found.crs_wkt == "12°E"
    assert found.coords["höhe"].values.tolist() == list(range(7))


def test_a_kept_name_must_not_mean_two_arrays(tmp_path):
    with h5py.File(save(tmp_path / "x.h5"), "a") as file:
        file["y"], file["train/y"] = X[:, 0], X[:, 1]
    with pytest.raises(InputError, match="both '/y' and 'train/y'"):
        open_data(tmp_path / "x.h5", keep="y")
    found = open_data(tmp_path / "x.h5", keep=["/y", "train/y"]).row_columns.read(0, 100)
    np.testing.assert_array_equal(np.column_stack([found["y"], found["train/y"]]), X[:, :2])


def test_scales_in_a_group_of_their_own(tmp_path):
    cube = image_cube()
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["scene"] = cube.values
        for axis, name in enumerate(cube.dims):
            file[f"coords/{name}"] = cube[name].values
            file["scene"].dims[axis].attach_scale(file[f"coords/{name}"])
    assert open_data(tmp_path / "x.h5").cube.coords["y"].values.tolist() == cube.y.values.tolist()


@pytest.mark.parametrize("library", [netCDF4.Dataset, h5netcdf.legacyapi.Dataset])
def test_a_variable_that_ends_before_another_along_a_bare_dimension(tmp_path, library):
    with library(tmp_path / "x.nc", "w") as file:
        file.createDimension("row", None)
        file.createDimension("feature", 6)
        file.createVariable("whole", "f4", ("row", "feature"))[:6] = X[:6]
    np.testing.assert_array_equal(read_all(open_data(tmp_path / "x.nc").values), X[:6])
    with netCDF4.Dataset(tmp_path / "short.nc", "w") as file:
        dims = file.createDimension("row"), file.createDimension("feature", 6)
        file.createVariable("x", "f4", dims)[:] = X[:5]
        file.createVariable("stamp", "i4", dims[:1])[:] = range(6)
    with pytest.raises(InputError, match="5 of the 6 values along /row"):
        open_data(tmp_path / "short.nc")


def test_a_dataset_that_was_copied_without_its_scales(tmp_path):
    path = with_scales(tmp_path / "x.h5", X, {0: range(100), 1: range(6)})
    with h5py.File(path) as source, h5py.File(tmp_path / "copy.h5", "w") as target:
        source.copy("x", target)
    np.testing.assert_array_equal(read_all(open_data(tmp_path / "copy.h5").values), X)
