import sys

import dask.array as da
import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

from daskkm import KMeans, load_model
from daskkm.errors import InputError
from daskkm.inputs.dataset import open_data
from tests.inputs.helpers import image_cube, pixels, read_all, rows_of, table

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata is currently not part")
CUBE = image_cube()


@pytest.fixture(params=["memory", "dask", "lazy", "zarr2", "zarr3"])
def hold(request, tmp_path):
    """Puts an xarray object into one of the forms that a user may have it in."""

    def convert(data):
        if request.param in ("memory", "dask"):
            return data if request.param == "memory" else data.chunk(y=4, x=3)
        path = tmp_path / "a cubé [1].zarr"
        data.chunk(y=4, x=3).to_zarr(path, mode="w", zarr_format=2 if request.param == "zarr2" else 3)
        return xr.open_zarr(path, chunks=None, mask_and_scale=False) if request.param == "lazy" else path

    return convert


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
    np.testing.assert_array_equal(with_nan(open_data(hold(cube))), expected, strict=True)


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


def test_the_nodata_value_of_a_dataarray_of_weights_weighs_nothing():
    weights = xr.ones_like(CUBE[0], np.uint16).assign_attrs(_FillValue=65535)
    weights[0, 1] = 65535
    assert read_all(open_data(CUBE, weights=weights).weights)[:3, 0].tolist() == [1, 0, 1]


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


def test_stored_weights_of_another_shape_are_refused():
    with pytest.raises(InputError, match=r"weights have shape \(7, 9\), but the rows \(9, 7\)"):
        open_data(CUBE, weights=zarr.create_array({}, data=np.ones((7, 9))))


@pytest.mark.parametrize("lazy", [False, True])
def test_attributes_that_outlive_decoding_are_not_applied_again(lazy):
    packed = image_cube("int16").assign_attrs(scale_factor=0.01, add_offset=5)
    packed = packed.chunk(y=4) if lazy else packed
    scaled = (packed * packed.scale_factor + packed.add_offset).assign_attrs(packed.attrs)
    stretched = ((packed - packed.min()) / (packed.max() - packed.min())).drop_attrs().assign_attrs(nodata=0)
    centred = (packed - 50.0).drop_attrs().assign_attrs(_FillValue=0)
    for cube, message in [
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
    assert open_data(packed.astype("float32").drop_attrs().assign_attrs(nodata=0)).nodata == 0
    np.testing.assert_array_equal(
        rows_of(open_data((packed > 50).assign_attrs(packed.attrs))), pixels(packed > 50)
    )


def test_a_file_of_floats_is_decoded_unless_told_otherwise(tmp_path):
    zarr.create_array(tmp_path, data=table(), attributes={"scale_factor": 2, "nodata": 50})
    np.testing.assert_array_equal(rows_of(open_data(tmp_path)), table() * 2)
    np.testing.assert_array_equal(rows_of(open_data(tmp_path, decode=False)), table())


def test_each_band_has_its_own_scale_and_nodata_value(hold):
    cube = image_cube("int16").assign_attrs(
        scale_factor=[1, 0.5, 4], add_offset=[0, 0, 1], nodatavals=[0, 7, 8]
    )
    cube[:, 0, :3] = [0, 7, 8]
    expected = np.where(pixels(cube) == [0, 7, 8], np.nan, pixels(cube) * [1, 0.5, 4] + [0, 0, 1])
    np.testing.assert_array_equal(with_nan(open_data(hold(cube))), expected)
    np.testing.assert_array_equal(with_nan(open_data(cube.chunk(band=1))), expected)
    with pytest.raises(InputError, match="scale_factor has 3 values for 2 features"):
        open_data(hold(cube[:2]))


def test_a_nodata_attribute_that_is_no_number_is_ignored(tmp_path):
    zarr.create_array(tmp_path, data=table(), attributes={"missing_value": "N/A", "nodata": "-9999"})
    assert open_data(tmp_path).nodata == -9999


def test_bands_must_stand_where_they_did_in_the_fit(hold, tmp_path):
    KMeans(3, random_state=0).fit(CUBE.assign_coords(band=[2, 3, 4])).save(tmp_path / "model.npz")
    fitted = load_model(tmp_path / "model.npz")
    with pytest.raises(InputError, match="feature 0 has the coordinate 4, which was that of feature 2"):
        fitted.predict(hold(CUBE.assign_coords(band=[4.0, 3.0, 2.0])))
    for same in (CUBE.assign_coords(band=[2, 3, 8]), CUBE.drop_vars("band")):
        np.testing.assert_array_equal(fitted.predict(hold(same)), fitted.predict(CUBE.drop_vars("band")))


def test_variables_and_dates_must_stand_where_they_did_in_the_fit(hold):
    def year(first_day, **options):
        days = np.datetime64(first_day, "ns") + np.arange(3) * np.timedelta64(1, "D")
        series = CUBE.rename(band="time").assign_coords(time=days)
        return xr.Dataset({"rain": series, "heat": series * 2}).isel(options)

    def opened(data, variables=("rain", "heat")):
        return open_data(data, variables=variables, feature_dim="time")

    fitted = KMeans(3, random_state=0).fit(opened(year("2023-01-01")))
    np.testing.assert_array_equal(fitted.predict(opened(hold(year("2024-01-01")))), fitted.labels_)
    with pytest.raises(InputError, match="has the variable heat"):
        fitted.predict(opened(hold(year("2024-01-01")), ("heat", "rain")))
    with pytest.raises(InputError, match="has the coordinate 2023-01-03"):
        fitted.predict(opened(hold(year("2023-01-01", time=[2, 1, 0]))))


def test_a_model_chooses_its_variables(hold):
    bands = CUBE.assign_coords(band=["red", "green", "nir"]).to_dataset("band")
    fitted = KMeans(3, random_state=0).fit(open_data(bands, variables=["nir", "red"]))
    np.testing.assert_array_equal(fitted.predict(hold(bands)), fitted.labels_)


@pytest.mark.parametrize("role", ["weights", "ids"])
def test_weights_and_ids_are_matched_by_their_coordinates(role, tmp_path):
    band = CUBE[0].drop_vars("band")
    flipped = band.isel(y=slice(None, None, -1))
    for array in (flipped, flipped.T, flipped.assign_coords(y=(flipped.y + 1e-4).astype("float32"))):
        column = getattr(open_data(CUBE, **{role: array}), role)
        np.testing.assert_array_equal(read_all(column), pixels(CUBE)[:, :1])
    with pytest.raises(InputError, match=f"'x' of the {role} does not match"):
        open_data(CUBE, **{role: band.assign_coords(x=band.x + 15)})

    xr.DataTree.from_dict({"a": CUBE.to_dataset(), "b": flipped.to_dataset(name="w")}).to_zarr(
        tmp_path / "x.zarr"
    )
    for data, name in [(CUBE, tmp_path / "x.zarr/b/w"), (tmp_path / "x.zarr", "b/w")]:
        with pytest.raises(InputError, match=r"'y' of .* runs in another order"):
            open_data(data, **{role: name})
    band[:7].T.to_zarr(tmp_path / "turned.zarr")
    with pytest.raises(InputError, match="lies along 'x', 'y', but the rows along 'y', 'x'"):
        open_data(CUBE[:, :7], **{role: tmp_path / "turned.zarr"})


def test_an_unchunked_array_in_a_file_stays_there(tmp_path):
    """This rests on a private attribute of xarray."""
    CUBE.to_zarr(tmp_path)
    assert not open_data(xr.open_zarr(tmp_path, chunks=None).scene).in_memory
    assert open_data(xr.open_zarr(tmp_path, chunks=None).scene.load()).in_memory


def test_unsigned_storage_of_signed_numbers(hold):
    stored = np.array([[[1, 127, 128, 255]]], "uint8")
    cube = xr.DataArray(stored, dims=("band", "y", "x"), attrs={"_Unsigned": "false", "missing_value": 128})
    np.testing.assert_array_equal(with_nan(open_data(hold(cube)))[:, 0], [1, 127, np.nan, -1])


@pytest.mark.parametrize("suffix", ["nc", "zarr"])
@pytest.mark.filterwarnings("ignore:The data type")
def test_bands_that_are_named_in_bytes_must_stand_where_they_did(tmp_path, suffix):
    """NetCDF stores such names as rows of characters."""
    named = CUBE.assign_coords(band=np.array([b"red", b"green", b"nir"]))
    paths = [tmp_path / f"{name}.{suffix}" for name in ("same", "turned")]
    for cube, path in zip((named, named[::-1]), paths, strict=True):
        cube.to_netcdf(path, engine="h5netcdf") if suffix == "nc" else cube.to_zarr(path)
    for source in (paths[0], named, CUBE.assign_coords(band=["red", "green", "nir"])):
        fitted = KMeans(3, random_state=0).fit(source)
        np.testing.assert_array_equal(fitted.predict(paths[0]), fitted.labels_)
        with pytest.raises(InputError, match="feature 0 has the coordinate nir"):
            fitted.predict(paths[1])


def test_stacked_features_must_stand_where_they_did(hold):
    series = xr.concat([CUBE, CUBE * 2], xr.DataArray([10, 20], dims="month", name="month"))
    same, swapped = (series.stack(feature=levels) for levels in (("month", "band"), ("band", "month")))
    fitted = KMeans(3, random_state=0).fit(same)
    np.testing.assert_array_equal(fitted.predict(hold(same.reset_index("feature"))), fitted.labels_)
    for data in (swapped, hold(swapped.reset_index("feature"))):
        with pytest.raises(InputError, match="feature 1 has the coordinate 1 20"):
            fitted.predict(data)


def test_wavelengths_tell_the_order_of_bands_that_have_no_coordinate(hold):
    cube = CUBE.drop_vars("band").assign_coords(wavelength=("band", [490, 560, 665]))
    fitted = KMeans(3, random_state=0).fit(cube)
    np.testing.assert_array_equal(fitted.predict(hold(cube)), fitted.labels_)
    with pytest.raises(InputError, match="feature 0 has the coordinate 665"):
        fitted.predict(hold(cube[::-1]))
