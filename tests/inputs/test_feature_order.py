"""A model refuses a cube whose features have changed places, and takes one whose labels are only new."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from daskkm import KMeans, load_model, open_data
from daskkm.errors import InputError
from tests.inputs.helpers import image_cube

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata is currently not part")
CUBE = image_cube()


def test_bands_must_stand_where_they_did_in_the_fit(hold, tmp_path):
    KMeans(3, random_state=0).fit(CUBE.assign_coords(band=[2, 3, 4])).save(tmp_path / "model.npz")
    fitted = load_model(tmp_path / "model.npz")
    with pytest.raises(InputError, match="feature 0 is '4', not '2'"):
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
    with pytest.raises(InputError, match="feature 0 is 'heat"):
        fitted.predict(opened(hold(year("2024-01-01")), ("heat", "rain")))
    with pytest.raises(InputError, match="feature 0 is 'rain 2023-01-03'"):
        fitted.predict(opened(hold(year("2023-01-01", time=[2, 1, 0]))))


def test_a_model_chooses_its_variables(hold):
    bands = CUBE.assign_coords(band=["red", "green", "nir"]).to_dataset("band")
    fitted = KMeans(3, random_state=0).fit(open_data(bands, variables=["nir", "red"]))
    np.testing.assert_array_equal(fitted.predict(hold(bands)), fitted.labels_)


@pytest.mark.parametrize("suffix", ["nc", "zarr"])
@pytest.mark.filterwarnings("ignore:The data type", "ignore:X .* feature names")
def test_bands_that_are_named_in_bytes_must_stand_where_they_did(tmp_path, suffix):
    """NetCDF stores such names as rows of characters."""
    named = CUBE.assign_coords(band=np.array([b"red", b"green", b"nir"]))
    paths = [tmp_path / f"{name}.{suffix}" for name in ("same", "turned")]
    for cube, path in zip((named, named[::-1]), paths, strict=True):
        cube.to_netcdf(path, engine="h5netcdf") if suffix == "nc" else cube.to_zarr(path)
    for source in (paths[0], named, CUBE.assign_coords(band=["red", "green", "nir"])):
        fitted = KMeans(3, random_state=0).fit(source)
        np.testing.assert_array_equal(fitted.predict(paths[0]), fitted.labels_)
        with pytest.raises(InputError, match=r"feature 0 is '(nir)'"):
            fitted.predict(paths[1])


def test_stacked_features_must_stand_where_they_did(hold):
    series = xr.concat([CUBE, CUBE * 2], xr.DataArray([10, 20], dims="month", name="month"))
    same, swapped = (series.stack(feature=levels) for levels in (("month", "band"), ("band", "month")))
    fitted = KMeans(3, random_state=0).fit(same)
    np.testing.assert_array_equal(fitted.predict(hold(same.reset_index("feature"))), fitted.labels_)
    for data in (swapped, hold(swapped.reset_index("feature"))):
        with pytest.raises(InputError, match="feature 1 is '1 20', not '2 10'"):
            fitted.predict(data)


def test_wavelengths_tell_the_order_of_bands_that_have_no_coordinate(hold):
    cube = CUBE.drop_vars("band").assign_coords(wavelength=("band", [490, 560, 665]))
    fitted = KMeans(3, random_state=0).fit(cube)
    np.testing.assert_array_equal(fitted.predict(hold(cube)), fitted.labels_)
    with pytest.raises(InputError, match="feature 0 is '665', not '490'"):
        fitted.predict(hold(cube[::-1]))


def test_wavelengths_tell_the_order_of_bands_that_were_numbered_again(hold):
    fitted = KMeans(3, random_state=0).fit(CUBE.assign_coords(wavelength=("band", [490, 560, 665])))
    with pytest.raises(InputError, match="feature 0 is '665', not '490'"):
        fitted.predict(hold(CUBE.assign_coords(wavelength=("band", [665, 560, 490]))))


@pytest.mark.parametrize("cube", [CUBE, CUBE.drop_vars("band")])
def test_a_quality_flag_tells_no_order(hold, cube):
    fitted = KMeans(3, random_state=0).fit(cube.assign_coords(cloudy=("band", [0, 1, 0])))
    other = hold(cube.assign_coords(cloudy=("band", [1, 0, 0])))
    np.testing.assert_array_equal(fitted.predict(other), fitted.labels_)


def test_stacked_variables_must_stand_where_they_did_also_with_new_dates():
    def year(first):
        series = CUBE.rename(band="time").assign_coords(time=first + np.arange(3))
        return xr.Dataset({"rain": series, "heat": series * 2})

    def stacked(data):
        return data.to_dataarray().stack(feature=("variable", "time"))

    for fit in (stacked(year(0)), open_data(year(0), variables=["rain", "heat"], feature_dim="time")):
        fitted = KMeans(3, random_state=0).fit(fit)
        np.testing.assert_array_equal(fitted.predict(stacked(year(10))), fitted.labels_)
        with pytest.raises(InputError, match="feature 0 is '10 heat'"):
            fitted.predict(stacked(year(10)[["heat", "rain"]]))


def test_band_names_that_agree_excuse_no_other_order(hold):
    scene = CUBE.assign_attrs(long_name=("red", "green", "nir"))
    seasons = xr.Dataset({"summer": scene, "winter": scene * 2})
    fitted = KMeans(3, random_state=0).fit(open_data(seasons, variables=["summer", "winter"]))
    with pytest.raises(InputError, match="feature 0 is 'winter red'"):
        fitted.predict(open_data(hold(seasons), variables=["winter", "summer"]))


@pytest.mark.parametrize("names", [("nir", "green", "red"), ("blue", "red", "green")])
def test_band_names_stand_where_they_did_in_netcdf(tmp_path, names):
    def as_file(names):
        CUBE.assign_attrs(long_name=names).to_netcdf(tmp_path / f"{names[0]}.nc", engine="h5netcdf")
        return tmp_path / f"{names[0]}.nc"

    fitted = KMeans(3, random_state=0).fit(as_file(("red", "green", "nir")))
    with pytest.raises(InputError, match=f"feature 0 is '{names[0]}', not 'red'"):
        fitted.predict(as_file(names))


def test_a_slice_of_features_takes_their_labels_along(hold):
    fitted = KMeans(3, random_state=0).fit(open_data(hold(CUBE), columns=slice(None, None, -1)))
    np.testing.assert_array_equal(fitted.predict(CUBE[::-1]), fitted.labels_)
    with pytest.raises(InputError, match="feature 0 is '1', not '3'"):
        fitted.predict(CUBE)


def test_dates_that_were_joined_along_the_bands_must_stand_where_they_did(hold):
    def joined(*days):
        return xr.concat([CUBE.assign_coords(day=("band", [day] * 3)) for day in days], "band")

    fitted = KMeans(3, random_state=0).fit(joined(10, 20))
    np.testing.assert_array_equal(fitted.predict(hold(joined(30, 40))), fitted.labels_)
    with pytest.raises(InputError, match="feature 0 is '1 20', not '1 10'"):
        fitted.predict(hold(joined(20, 10)))


@pytest.mark.parametrize(
    "labels", [pd.Categorical(list("abc")), pd.interval_range(0, 3), pd.period_range("2020", periods=3)]
)
def test_coordinates_of_pandas_types_label_a_lazy_cube(labels):
    cube = CUBE.drop_vars("band").chunk().assign_coords(group=("band", labels))
    fitted = KMeans(3, random_state=0).fit(cube)
    with pytest.raises(InputError, match="order of the fit"):
        fitted.predict(cube[::-1])


@pytest.mark.parametrize(
    "labels", [[850, 650, 450], [850.0, 650.5, 450.0], pd.date_range("2020", periods=3)[::-1]]
)
def test_a_cubes_coordinate_is_compared_with_a_frames_columns(labels):
    cube, frame = CUBE.assign_coords(band=labels), pd.DataFrame(CUBE.values.reshape(3, -1).T, columns=labels)
    for first, same, turned in ((cube, frame, frame.iloc[:, ::-1]), (frame, cube, cube[::-1])):
        model = KMeans(2, random_state=0).fit(first)
        model.predict(same)
        with pytest.raises(InputError, match="order of the fit"):
            model.predict(turned)


@pytest.mark.parametrize("bands", [["red", "green", "nir"], [665, 560, 842]])
@pytest.mark.parametrize("variables", [["scene", "height"], ["height", "scene"]])
def test_bands_beside_a_layer_without_them_must_keep_their_order(bands, variables):
    data = xr.Dataset({"scene": CUBE.assign_coords(band=bands), "height": CUBE[0].drop_vars("band") * 2})
    dataset = open_data(data, variables=variables)
    layers = [data[name].values.reshape(-1, 63).T for name in variables]
    np.testing.assert_array_equal(dataset.values.read(0, 63), np.hstack(layers))
    model = KMeans(3, random_state=0).fit(dataset)
    xr.testing.assert_equal(model.predict(dataset), model.labels_)
    with pytest.raises(InputError, match="order of the fit"):
        model.predict(open_data(data.sortby("band"), variables=variables))
