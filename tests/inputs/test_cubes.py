import pickle
import sys

import dask.array as da
import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

from daskkm.errors import InputError
from daskkm.inputs.dataset import open_data
from tests.inputs.helpers import image_cube, pixels, read_all, rows_of, table

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata is currently not part")
CUBE = image_cube()


def with_nan(dataset):
    rows = rows_of(dataset).astype("float64")
    return np.where(rows == dataset.nodata, np.nan, rows)


@pytest.mark.parametrize("order", [("band", "y", "x"), ("y", "band", "x"), ("x", "y", "band")])
def test_the_feature_dimension_may_lie_anywhere(hold, order):
    cube = CUBE.transpose(*order)
    dataset = open_data(hold(cube))
    np.testing.assert_array_equal(rows_of(dataset, 10), pixels(cube), strict=True)
    expected = cube.isel(band=0, drop=True)
    for flat in (pixels(cube)[:, 0], da.from_array(pixels(cube)[:, 0], chunks=20)):
        labels = dataset.shape_output(flat, "labels")
        assert type(labels.data) is type(flat)
        xr.testing.assert_equal(labels.compute(), expected)
        assert (labels.name, labels.attrs, labels.y.units) == ("labels", expected.attrs, "m")
    assert dataset.shape_output(da.ones((63, 4), chunks=9), "distances").dims == (*expected.dims, "cluster")


@settings(max_examples=40)
@given(st.permutations(["time", "y", "x", "band"]), st.data())
def test_any_cube_in_any_chunks(tmp_path_factory, dims, data):
    shape = [data.draw(st.integers(1, 5)) for _ in dims]
    chunks = [data.draw(st.integers(2, 5)) for _ in dims]
    cube = xr.DataArray(table(np.prod(shape), 1).reshape(shape), dims=dims)
    path = tmp_path_factory.mktemp("cube")
    compressors = data.draw(st.sampled_from([None, "auto"]))
    zarr.create_array(path, data=cube.values, chunks=chunks, dimension_names=dims, compressors=compressors)
    for held in (path, cube, cube.chunk(dict(zip(dims, chunks, strict=True)))):
        dataset = open_data(held)
        np.testing.assert_array_equal(rows_of(dataset, data.draw(st.integers(1, 40))), pixels(cube))


def test_variables_are_features_in_the_order_named(hold):
    bands = xr.Dataset({"red": CUBE[0].drop_vars("band"), "nir": CUBE[1].drop_vars("band").T.astype("uint8")})
    bands["area"] = bands.red.T * 2
    with pytest.raises(InputError, match=r"several arrays: .*'nir'.*'variables'"):
        open_data(hold(bands))
    dataset = open_data(hold(bands), variables=["red", "nir"], weights="area")
    assert dataset.feature_names == ("red", "nir")
    expected = np.stack([pixels(CUBE)[:, 0], np.floor(pixels(CUBE)[:, 1])], axis=1)
    np.testing.assert_array_equal(rows_of(dataset), expected, strict=True)
    weights = dataset.weights.compute() if hasattr(dataset.weights, "dask") else read_all(dataset.weights)
    np.testing.assert_array_equal(weights.ravel(), expected[:, 0] * 2)
    with pytest.raises(InputError, match=r"'line'.* has shape"):
        open_data(hold(bands.assign(line=bands.red.isel(x=0, drop=True))), variables=["red", "line"])


def test_an_unusual_feature_dimension_must_be_named(hold):
    cube = hold(CUBE.rename(band="wavelength"))
    with pytest.raises(InputError, match="which of 'wavelength', 'y', 'x' holds"):
        open_data(cube)
    with pytest.raises(InputError, match="no dimension 'band'; it has 'wavelength'"):
        open_data(cube, feature_dim="band")
    np.testing.assert_array_equal(rows_of(open_data(cube, feature_dim="wavelength")), pixels(CUBE))


def test_a_single_band_map_is_not_taken_for_a_table(hold):
    with pytest.raises(InputError, match="feature_dim"):
        open_data(hold(CUBE[0]))


@pytest.mark.parametrize("dtype", ["int16", "float32"])
@pytest.mark.parametrize("attribute", ["_FillValue", "nodata", "missing_value"])
def test_a_declared_nodata_value_is_found(hold, attribute, dtype):
    cube = image_cube(dtype).assign_attrs({attribute: -9999})
    cube[1, 2, 3] = -9999
    dataset = open_data(hold(cube))
    assert (dataset.nodata, dataset.values.dtype) == (-9999, dtype)
    assert np.argwhere(np.isnan(with_nan(dataset))).tolist() == [[17, 1]]
    assert dataset.locate(17) == "y 2, x 3"


def test_each_variable_has_its_own_nodata_value(hold):
    a = xr.DataArray(np.array([[0, 255, 7]], "uint8"), dims=("y", "x"), attrs={"nodata": 0})
    dataset = open_data(hold(xr.Dataset({"a": a, "b": a.assign_attrs(nodata=255)})), variables=["a", "b"])
    np.testing.assert_array_equal(with_nan(dataset), [[np.nan, 0], [255, np.nan], [7, 7]])


def test_packed_values_are_unpacked_as_xarray_does(hold):
    cube = image_cube("int16").assign_attrs(scale_factor=0.01, add_offset=-0.1, _FillValue=50)
    expected = pixels(xr.decode_cf(cube.to_dataset()).scene)
    assert np.isnan(expected).any()
    np.testing.assert_array_equal(with_nan(open_data(hold(cube), decode=True)), expected, strict=True)


def test_coordinates_masks_and_grid_mappings_are_not_choices(tmp_path):
    scene = CUBE.assign_coords(lat=(("y", "x"), table(9, 7))).to_dataset().reset_coords("spatial_ref")
    scene["quality"] = scene.lat > 50
    scene.to_zarr(tmp_path / "x.zarr")
    zarr.open_group(tmp_path / "x.zarr").create_array("stray", data=np.ones(3))
    for data in (scene, tmp_path / "x.zarr", tmp_path / "x.zarr/scene", zarr.open_group(tmp_path / "x.zarr")):
        dataset = open_data(data)
        np.testing.assert_array_equal(rows_of(dataset), pixels(CUBE))
        assert set(dataset.cube.coords) == {"y", "x", "lat", "spatial_ref"}


def test_weights_in_the_shape_of_the_cube():
    dataset = open_data(CUBE)
    for weights in (CUBE[0].values, CUBE[0].T, CUBE[:1], CUBE[0].values.ravel()):
        np.testing.assert_array_equal(read_all(dataset.with_weights(weights).weights), pixels(CUBE)[:, :1])
    assert read_all(dataset.with_weights(CUBE.x).weights)[:, 0].tolist() == CUBE.x.values.tolist() * 9


def test_the_nodata_value_of_a_dataarray_of_weights_is_no_weight():
    weights = xr.ones_like(CUBE[0], np.uint16).assign_attrs(_FillValue=65535)
    weights[0, 1] = 65535
    np.testing.assert_array_equal(read_all(open_data(CUBE, weights=weights).weights)[:3, 0], [1, np.nan, 1])


def test_a_zarr_table_with_named_dimensions_stays_a_table(tmp_path):
    zarr.create_array(tmp_path, data=table(), dimension_names=("row", "feature"))
    assert open_data(tmp_path).cube is None


def test_a_stored_cube_names_the_xarray_extra(tmp_path, monkeypatch):
    CUBE.to_zarr(tmp_path / "x.zarr")
    monkeypatch.setitem(sys.modules, "xarray", None)
    with pytest.raises(InputError, match=r"daskkm\[xarray\]"):
        open_data(tmp_path / "x.zarr")


def test_labels_of_a_stacked_cube_can_be_unstacked():
    dataset = open_data(CUBE.stack(pixel=("y", "x")))
    labels = dataset.shape_output(rows_of(dataset)[:, 0], "labels")
    xr.testing.assert_equal(labels.unstack().reindex_like(CUBE), CUBE.isel(band=0, drop=True))


def test_stored_weights_of_another_shape_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"has shape \(7, 9\), but the rows \(9, 7\)"):
        open_data(CUBE, weights=zarr.create_array(tmp_path, data=np.ones((7, 9))))


@pytest.mark.parametrize("lazy", [False, True])
def test_attributes_that_outlive_decoding_are_not_applied_again(lazy):
    packed = image_cube("int16").assign_attrs(scale_factor=0.01, add_offset=5)
    packed = packed.chunk(y=4) if lazy else packed
    scaled = (packed * packed.scale_factor + packed.add_offset).assign_attrs(packed.attrs)
    stretched = ((packed - packed.min()) / (packed.max() - packed.min())).drop_attrs().assign_attrs(nodata=0)
    centred = (packed - 50.0).drop_attrs().assign_attrs(_FillValue=0)
    for cube, message in [
        (packed, "scale_factor"),
        (scaled, "scale_factor"),
        (stretched, "no-data value 0"),
        (centred, "no-data value 0"),
    ]:
        for data in (cube, cube.to_dataset(name="scene")):
            with pytest.raises(InputError, match=f"{message}.*decode=True.*decode=False"):
                open_data(data)
            np.testing.assert_array_equal(with_nan(open_data(data, decode=False)), pixels(cube))
    np.testing.assert_allclose(rows_of(open_data(scaled, decode=True)), pixels(scaled) * 0.01 + 5)
    assert open_data(stretched, decode=True).nodata == open_data(stretched, nodata=0).nodata == 0
    assert open_data(packed.astype("float32").drop_attrs().assign_attrs(nodata=-9999)).nodata == -9999
    np.testing.assert_array_equal(
        rows_of(open_data((packed > 50).assign_attrs(packed.attrs))), pixels(packed > 50)
    )


def test_a_file_of_floats_is_decoded_unless_told_otherwise(tmp_path):
    zarr.create_array(tmp_path, data=table(), attributes={"scale_factor": 2, "nodata": 50})
    np.testing.assert_array_equal(rows_of(open_data(tmp_path)), table() * 2)
    np.testing.assert_array_equal(rows_of(open_data(tmp_path, decode=False)), table())


@pytest.mark.parametrize("name", ["scale_factor", "add_offset", "nodatavals"])
def test_an_attribute_that_differs_by_band_is_refused(hold, name):
    cube = image_cube("int16")
    with pytest.raises(InputError, match=f"other {name} for each band"):
        open_data(hold(cube.assign_attrs({name: [1, 7, 4]})), decode=True)
    expected = with_nan(open_data(hold(cube.assign_attrs({name: 7})), decode=True))
    assert not np.array_equal(expected, pixels(cube))
    found = with_nan(open_data(hold(cube.assign_attrs({name: [7, 7, 7]})), decode=True))
    np.testing.assert_array_equal(found, expected)


def test_a_nodata_attribute_that_is_no_number_is_ignored(tmp_path):
    zarr.create_array(tmp_path, data=table(), attributes={"missing_value": "N/A", "nodata": "-9999"})
    assert open_data(tmp_path).nodata == -9999


@pytest.mark.parametrize("role", ["weights", "ids"])
def test_weights_and_ids_are_matched_by_their_coordinates(role, tmp_path):
    band = CUBE[0].drop_vars("band")
    flipped = band.isel(y=slice(None, None, -1))
    rounded = band.assign_coords(y=(band.y + 1e-4).astype("float32"))
    for array in (band, band.T, rounded, band.chunk(y=4), flipped.reindex_like(band)):
        column = getattr(open_data(CUBE, **{role: array}), role)
        found = column.compute() if hasattr(column, "dask") else read_all(column)[:, 0]
        np.testing.assert_array_equal(found, pixels(CUBE)[:, 0])
    for dim, array in (("x", band.assign_coords(x=band.x + 15)), ("y", flipped), ("y", flipped.y)):
        with pytest.raises(InputError, match=f"'{dim}' of the DataArray does not match.*reindex"):
            open_data(CUBE, **{role: array})

    xr.DataTree.from_dict({"a": CUBE.to_dataset(), "b": flipped.to_dataset(name="w")}).to_zarr(
        tmp_path / "x.zarr"
    )
    for data, name in [(CUBE, tmp_path / "x.zarr/b/w"), (tmp_path / "x.zarr", "b/w")]:
        with pytest.raises(InputError, match=r"'y' of .* does not match"):
            open_data(data, **{role: name})
    band[:7].T.to_zarr(tmp_path / "turned.zarr")
    with pytest.raises(InputError, match="lies along 'x', 'y', but the rows along 'y', 'x'"):
        open_data(CUBE[:, :7], **{role: tmp_path / "turned.zarr"})


def test_an_unchunked_array_in_a_file_stays_there(tmp_path):
    """This rests on a private attribute of xarray."""
    CUBE.to_zarr(tmp_path)
    assert not open_data(xr.open_zarr(tmp_path, chunks=None).scene).in_memory
    assert open_data(xr.open_zarr(tmp_path, chunks=None).scene.load()).in_memory


def test_unsigned_storage_of_signed_numbers_is_left_to_xarray(hold):
    stored = np.array([[[1, 127, 128, 255]]], "uint8")
    cube = xr.DataArray(stored, dims=("band", "y", "x"), attrs={"_Unsigned": "false"})
    with pytest.raises(InputError, match=r"has _Unsigned.*xarray"):
        open_data(hold(cube), decode=True)
    assert rows_of(open_data(xr.decode_cf(cube.to_dataset(name="v"))))[:, 0].tolist() == [1, 127, -128, -1]


@pytest.mark.parametrize("suffix", ["nc", "zarr"])
def test_stored_times_as_ids_and_kept_arrays_are_left_to_xarray(tmp_path, suffix):
    days = np.datetime64("2024-02-27", "us") + np.arange(4) * np.timedelta64(1, "D")
    sent = np.where([True, False, True, True], days + np.timedelta64(90, "m"), np.datetime64("NaT", "us"))
    columns = {"sent": sent, "depth": [1.5, np.nan, 2, 3]}
    data = xr.Dataset({name: ("time", values) for name, values in columns.items()}, {"time": days})
    data["x"] = ("time", "feature"), table(4)
    data.depth.encoding["_FillValue"] = -9999.0
    path = tmp_path / f"x.{suffix}"
    data.to_netcdf(path, engine="h5netcdf") if suffix == "nc" else data.to_zarr(path)
    for options in ({"ids": "time"}, {"keep": "sent"}):
        with pytest.raises(InputError, match=r"holds times.*xarray\.open_dataset"):
            open_data(path, **options)
    depths = pickle.loads(pickle.dumps(open_data(path, keep="depth").row_columns)).read(0, 4)["depth"]
    np.testing.assert_array_equal(depths.to_numpy(), columns["depth"])
    with xr.open_dataset(path) as opened:
        found = open_data(opened, ids="time", keep=["sent", "depth"]).row_columns.read(0, 4)
    for name, values in {"id": days, **columns}.items():
        np.testing.assert_array_equal(found[name].to_numpy(), values)
    as_stored = open_data(path, ids="time", decode=False)
    assert as_stored.row_columns.read(0, 4)["id"].to_pylist() == [0, 1, 2, 3]


@pytest.mark.parametrize("block_values", [10, 2**20])
def test_coordinates_stored_as_characters_go_with_the_labels(tmp_path, monkeypatch, block_values):
    monkeypatch.setattr("daskkm.inputs.coordinates._BLOCK_VALUES", block_values)
    texts = {"station": ["Zürich", "Bern", "a\\b", "Sion"], "canton": ["ZH", "BE", "", "VS"]}
    coords = {name: ("station", values) for name, values in texts.items()}
    data = xr.Dataset({"v": (("station", "time", "band"), np.ones((4, 2, 3)))}, coords)
    data.to_netcdf(tmp_path / "x.nc", engine="h5netcdf", encoding={name: {"dtype": "S1"} for name in texts})
    found = open_data(tmp_path / "x.nc").cube.coords
    assert {name: found[name].values.tolist() for name in found} == texts


def test_threads_read_a_long_coordinate_of_one_file(tmp_path, monkeypatch):
    monkeypatch.setattr("daskkm.inputs.coordinates._BLOCK_VALUES", 4)
    lat = np.arange(400.0).reshape(100, 4)
    data = xr.Dataset({"v": (("y", "x", "band"), np.ones((100, 4, 3)))}, {"lat": (("y", "x"), lat)})
    data.to_netcdf(tmp_path / "x.nc", engine="h5netcdf")
    found = open_data(tmp_path / "x.nc").cube.coords["lat"].data
    assert found.npartitions == 100
    np.testing.assert_array_equal(found.compute(scheduler="threads", num_workers=8), lat)


def test_kept_booleans_stay_booleans(hold):
    flags = CUBE.isel(band=0, drop=True) > CUBE.mean()
    dataset = open_data(hold(xr.Dataset({"v": CUBE, "flag": flags})), keep="flag")
    kept = dataset.row_columns.read(0, flags.size)["flag"]
    np.testing.assert_array_equal(kept.to_numpy(), flags.values.ravel(), strict=True)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    "times", [np.array([1, "NaT", 3], "m8[D]"), np.array(["2020", "NaT", "2021"], "M8[D]")]
)
def test_stored_times_are_no_features(tmp_path, times, zarr_format):
    data = xr.Dataset({"a": ("row", [1.0, 2.0, 3.0]), "t": ("row", times)})
    data.to_zarr(tmp_path, zarr_format=zarr_format)
    with pytest.raises(InputError, match=r"holds times.*--no-decode"):
        open_data(tmp_path, variables=["a", "t"])


def test_a_2d_dataarray_is_rows_by_features():
    series = CUBE.rename(band="time").stack(cell=("y", "x"))
    dataset = open_data(series)
    np.testing.assert_array_equal(rows_of(dataset), series.values)
    assert dataset.shape_output(np.arange(3), "labels").time.values.tolist() == [1, 2, 3]


@pytest.mark.parametrize("units", ["mm since 1993", "m since 1993", "kg m-2 accumulated since 00 UTC"])
def test_an_amount_since_a_date_is_no_time(tmp_path, units):
    zarr.create_array(tmp_path, data=table(), attributes={"units": units})
    np.testing.assert_array_equal(rows_of(open_data(tmp_path)), table())
