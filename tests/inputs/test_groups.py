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
    "zarr group by name": lambda stem: open_data(f"{stem}.zarr", array="a/b"),
    "netcdf group": lambda stem: open_data(f"{stem}.nc/a/b"),
    "h5py dataset": lambda stem: open_data(h5py.File(f"{stem}.nc")["a/b/scene"]),
    "tree node": lambda stem: open_data(xr.open_datatree(f"{stem}.zarr", engine="zarr")["a/b"].to_dataset()),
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
    band = CUBE.isel(band=0, drop=True)
    np.testing.assert_array_equal(read_all(dataset.with_weights(band).weights), pixels(CUBE)[:, :1])
    with pytest.raises(InputError, match=r"'y' of .* does not match"):
        dataset.with_weights(band.sortby("y"))
    model = KMeans(2, random_state=0).fit(dataset)
    xr.testing.assert_equal(model.labels_.coords.to_dataset(), CUBE.coords.to_dataset().drop_vars("band"))
    with pytest.raises(InputError, match="order of the fit"):
        model.predict(WAYS[way](save_tree(tmp_path / "reordered", CUBE[[2, 0, 1]], zarr_format)))


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_part_of_a_zarr_store_whose_coordinates_lie_above_it_is_refused(tmp_path, zarr_format):
    store = f"{save_tree(tmp_path / 'x', CUBE, zarr_format)}.zarr"
    for inner in ("a/b", "a/b/scene"):
        for part in (f"{store}/{inner}", zarr.open(store)[inner], zarr.open(f"{store}/{inner}")):
            with pytest.raises(InputError, match=r"the coordinate 'band' of .* lies in .*x\.zarr; open that"):
                open_data(part)


def test_stored_weights_are_checked_by_the_coordinates_above_them(tmp_path):
    stem = save_tree(tmp_path / "w", CUBE.isel(band=0, drop=True).sortby("y"))
    for weights, words in ((f"{stem}.zarr/a/b/scene", "lies in"), (f"{stem}.nc/a/b", "does not match")):
        with pytest.raises(InputError, match=words):
            open_data(CUBE, weights=weights)


def test_an_array_above_of_another_length_is_no_coordinate(tmp_path):
    xr.Dataset(coords={"y": [1, 2]}).to_zarr(tmp_path / "x.zarr")
    CUBE.drop_vars("y").to_zarr(tmp_path / "x.zarr", group="a", mode="a")
    assert set(open_data(tmp_path / "x.zarr", array="a").cube.coords) == {"x", "spatial_ref"}


def test_a_zarr_object_has_the_coordinates_beside_it(tmp_path):
    xr.DataArray(table(), {"row": range(100)}, ("row", "feature"), "x").to_zarr(tmp_path)
    assert open_data(zarr.open(tmp_path)["x"]).cube.along("row").tolist() == list(range(100))


@pytest.mark.parametrize("way", [way for way in WAYS if way != "tree node"])
def test_a_table_is_matched_to_the_row_coordinate_above_it(tmp_path, way):
    rows = xr.DataArray(table(4), {"id": [40, 30, 20, 10]}, ("id", "feature"), "scene")
    weights, stem = rows[:, 0].sortby("id"), save_tree(tmp_path / "x", rows)
    dataset = WAYS[way](stem)
    np.testing.assert_array_equal(read_all(dataset.with_weights(rows[:, 0]).weights), rows[:, :1])
    weights.to_netcdf(tmp_path / "w.nc")
    with pytest.raises(InputError, match="does not match"):
        dataset.with_weights(tmp_path / "w.nc")
    for each in (dataset, open_data(f"{stem}.zarr"), open_data(f"{stem}.nc/a/b/scene")):
        assert read_all(each.ids).ravel().tolist() == [40, 30, 20, 10]


def test_a_tree_is_told_to_give_one_node():
    with pytest.raises(InputError, match=r"to_dataset\(\) of one node"):
        open_data(xr.DataTree.from_dict({"/a": CUBE.to_dataset()}))
