import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

from daskkm.errors import InputError, StoreError
from daskkm.inputs.dataset import open_data
from daskkm.outputs.labels import create_label_writer
from tests.inputs.helpers import image_cube, list_column, table, write_labels, write_parquet

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata is currently not part")


def test_xarray_opens_the_labels_of_a_table(tmp_path):
    write_labels(tmp_path, open_data(table(100)))
    result = xr.open_zarr(tmp_path / "labels.zarr")
    assert result.labels.dtype == np.int32
    assert result.attrs == {"daskkm_format": 1}
    np.testing.assert_array_equal(result.labels, np.arange(100))
    np.testing.assert_array_equal(result.distances, np.arange(100) / 2)


def test_omitted_rows_stay_minus_one(tmp_path):
    writer = create_label_writer(tmp_path, open_data(table(2)), np.array([0, 2]))
    for _ in range(2):
        writer.write(0, np.array([-1, -1]), np.array([np.nan, np.nan]))
    writer.finish()
    result = xr.open_zarr(tmp_path / "labels.zarr")
    assert result.labels.values.tolist() == [-1, -1]
    assert np.isnan(result.distances).all()


@pytest.mark.parametrize(
    "ids",
    [
        np.arange(100, dtype=np.uint64) + 2**63,
        [f"é<{number}>" for number in range(100)],
        [bytes([number, 255, 0]) for number in range(100)],
    ],
    ids=["uint64", "text", "binary"],
)
def test_ids_reach_both_formats(tmp_path, ids):
    path = write_parquet(
        tmp_path / "in.parquet", {"id": ids, "vector": list_column(table(100))}, row_group_size=45
    )
    write_labels(tmp_path, open_data(path))
    write_labels(tmp_path, open_data(path), "parquet")
    assert xr.open_zarr(tmp_path / "labels.zarr").labels.id.values.tolist() == list(ids)
    assert pd.read_parquet(tmp_path / "labels.parquet")["id"].tolist() == list(ids)


def test_parquet_labels_are_in_row_order_with_row_numbers_for_ids(tmp_path):
    write_labels(tmp_path, open_data(table(100)), "parquet", target_rows=7)
    frame = pd.read_parquet(tmp_path / "labels.parquet")
    assert list(frame) == ["id", "label", "distance"]
    assert frame["id"].tolist() == frame["label"].tolist() == list(range(100))
    assert frame["label"].dtype == np.int32


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_cube_keeps_its_shape_and_coordinates(tmp_path, zarr_format):
    cube = image_cube().expand_dims(time=pd.date_range("2020-01-01", periods=2))
    cube = cube.assign_coords(lat=(("y", "x"), table(9, 7)), season=("time", ["wet", "dry"]))
    cube.chunk(y=4).assign_coords(season=cube.season.astype(object)).to_zarr(
        tmp_path / "in.zarr", zarr_format=zarr_format
    )
    write_labels(tmp_path, open_data(tmp_path / "in.zarr"), target_rows=30)
    labels = xr.open_zarr(tmp_path / "labels.zarr").labels
    assert labels.dims == ("time", "y", "x")
    np.testing.assert_array_equal(labels, np.arange(126).reshape(2, 9, 7))
    assert set(labels.coords) == {"time", "y", "x", "lat", "season", "spatial_ref"}
    for name in labels.coords:
        np.testing.assert_array_equal(labels[name], cube[name])
    assert labels.y.attrs == {"units": "m"}
    assert labels[labels.attrs["grid_mapping"]].attrs["crs_wkt"] == "a projection"


@settings(max_examples=25)
@given(st.lists(st.integers(1, 6), min_size=1, max_size=3), st.integers(1, 40))
def test_any_block_size_owns_whole_chunks(tmp_path_factory, shape, target_rows):
    folder = tmp_path_factory.mktemp("labels")
    cube = xr.DataArray(np.ones((*shape, 2)), dims=[*"abc"[: len(shape)], "band"])
    write_labels(folder, open_data(cube), target_rows=target_rows)
    labels = zarr.open_array(folder / "labels.zarr/labels", mode="r")
    np.testing.assert_array_equal(labels, np.arange(np.prod(shape)).reshape(shape))


@pytest.mark.parametrize("format", ["zarr", "parquet"])
def test_a_missing_block_is_noticed_and_a_partial_one_refused(tmp_path, format):
    writer = create_label_writer(tmp_path, open_data(table(4)), np.array([0, 2, 4]), format)
    writer.write(0, np.zeros(2), np.zeros(2))
    with pytest.raises(ValueError, match="not one block"):
        writer.write(2, np.zeros(1), np.zeros(1))
    with pytest.raises(StoreError, match="rows 2 to 4 are missing"):
        writer.finish()


def test_an_unknown_format_is_refused(tmp_path):
    with pytest.raises(InputError, match="not 'csv'"):
        create_label_writer(tmp_path, open_data(table(4)), np.array([0, 4]), "csv")
