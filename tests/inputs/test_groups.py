"""Arrays whose coordinates lie outside the part of the store that is opened."""

import h5py
import numpy as np
import pytest
import xarray as xr
import zarr

from daskkm import KMeans
from daskkm.errors import InputError
from daskkm.inputs.dataset import open_data
from tests.inputs.helpers import image_cube, pixels, read_all, rows_of, table

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata is currently not part")
CUBE = image_cube().assign_coords(band=[665.0, 560.0, 842.0])
WAYS = {
    "zarr group": lambda stem: open_data(f"{stem}.zarr/a/b"),
    "zarr array": lambda stem: open_data(f"{stem}.zarr/a/b/scene"),
    "zarr group by name": lambda stem: open_data(f"{stem}.zarr", array="a/b"),
    "zarr group object": lambda stem: open_data(zarr.open(f"{stem}.zarr")["a/b"]),
    "zarr array object": lambda stem: open_data(zarr.open(f"{stem}.zarr")["a/b/scene"]),
    "zarr array object by path": lambda stem: open_data(zarr.open(f"{stem}.zarr/a/b/scene")),
    "netcdf group": lambda stem: open_data(f"{stem}.nc/a/b"),
    "h5py dataset": lambda stem: open_data(h5py.File(f"{stem}.nc")["a/b/scene"]),
    "tree node": lambda stem: open_data(xr.open_datatree(f"{stem}.zarr", engine="zarr")["a/b"]),
}


def save_tree(stem, cube, zarr_format=3):
    tree = xr.DataTree.from_dict({"/": xr.Dataset(coords=cube.coords), "/a/b": cube.to_dataset()})
    tree.to_zarr(f"{stem}.zarr", zarr_format=zarr_format)
    tree.to_netcdf(f"{stem}.nc", engine="netcdf4")
    return stem


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("way", WAYS)
def test_coordinates_in_a_group_above(tmp_path, way, zarr_format):
    dataset = WAYS[way](save_tree(tmp_path / "x", CUBE, zarr_format))
    np.testing.assert_array_equal(rows_of(dataset), pixels(CUBE))
    upside_down = CUBE.isel(band=0, drop=True).sortby("y")
    np.testing.assert_array_equal(read_all(dataset.with_weights(upside_down).weights), pixels(CUBE)[:, :1])
    model = KMeans(2, random_state=0).fit(dataset)
    xr.testing.assert_equal(model.labels_.coords.to_dataset(), CUBE.coords.to_dataset().drop_vars("band"))
    with pytest.raises(InputError, match="order of the fit"):
        model.predict(WAYS[way](save_tree(tmp_path / "reordered", CUBE[[2, 0, 1]], zarr_format)))


def test_stored_weights_are_checked_by_the_coordinates_above_them(tmp_path):
    stem = save_tree(tmp_path / "w", CUBE.isel(band=0, drop=True).sortby("y"))
    for weights in (f"{stem}.zarr/a/b/scene", zarr.open(f"{stem}.zarr")["a/b/scene"], f"{stem}.nc/a/b"):
        with pytest.raises(InputError, match="runs in another order"):
            open_data(CUBE, weights=weights)


def test_an_array_above_of_another_length_is_no_coordinate(tmp_path):
    xr.Dataset(coords={"y": [1, 2]}).to_zarr(tmp_path / "x.zarr")
    CUBE.drop_vars("y").to_zarr(tmp_path / "x.zarr", group="a", mode="a")
    assert set(open_data(tmp_path / "x.zarr/a").cube.coords) == {"x", "spatial_ref"}


def test_a_zarr_array_object_of_rows_stays_a_table(tmp_path):
    xr.DataArray(table(), {"row": range(100)}, ("row", "feature"), "x").to_zarr(tmp_path)
    assert open_data(zarr.open(tmp_path)["x"]).cube is None


@pytest.mark.parametrize("way", [way for way in WAYS if way != "tree node"])
def test_a_table_is_matched_to_the_row_coordinate_above_it(tmp_path, way):
    rows = xr.DataArray(table(4), {"id": [40, 30, 20, 10]}, ("id", "feature"), "scene")
    weights, stem = rows[:, 0].sortby("id"), save_tree(tmp_path / "x", rows)
    dataset = WAYS[way](stem)
    np.testing.assert_array_equal(read_all(dataset.with_weights(weights).weights), rows[:, :1])
    weights.to_netcdf(tmp_path / "w.nc")
    with pytest.raises(InputError, match="runs in another order"):
        dataset.with_weights(tmp_path / "w.nc")
    for each in (dataset, open_data(f"{stem}.zarr"), open_data(f"{stem}.nc/a/b/scene")):
        assert read_all(each.ids).ravel().tolist() == [40, 30, 20, 10]


def test_a_tree_stands_for_its_one_node_with_arrays():
    tree = xr.DataTree.from_dict({"/a": CUBE.to_dataset()})
    np.testing.assert_array_equal(rows_of(open_data(tree)), pixels(CUBE))
    tree["b"] = CUBE.to_dataset()
    with pytest.raises(InputError, match="arrays in '/a', '/b'; pass one node"):
        open_data(tree)
