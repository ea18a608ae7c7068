"""GeoTIFF in and out, with files that rasterio writes and reads."""

import numpy as np
import pytest
import rasterio
import rioxarray
import xarray as xr
from PIL import Image
from rasterio import Affine
from rasterio.control import GroundControlPoint
from rasterio.enums import ColorInterp

from daskkm import KMeans, open_data
from daskkm.errors import InputError
from daskkm.inputs.formats import geotiff as raster_module
from daskkm.outputs.labels import create_label_writer
from tests import oracle
from tests.inputs.s3 import s3_server  # noqa: F401
from tests.product.commands import centers, names_in

pytestmark = pytest.mark.filterwarnings("ignore:Use `@` matmul", "ignore:(Scales|Offsets) differ across")

PLACE = {"crs": "EPSG:32633", "transform": Affine(10.1, 0, 500_000.3, 0, -10.1, 4_000_000)}
TILED = {"tiled": True, "blockxsize": 32, "blockysize": 32, "compress": "deflate"}
BANDS = np.random.default_rng(0).integers(0, 200, (3, 300, 70)).astype(np.uint16)


def write(path, bands=BANDS, driver="GTiff", mask=None, attributes=None, **options):
    count, height, width = bands.shape
    shape = {"count": count, "height": height, "width": width, "dtype": bands.dtype}
    with rasterio.open(path, "w", driver, **shape, **PLACE | options) as raster:
        for name, value in (attributes or {}).items():
            setattr(raster, name, value)
        raster.write(bands)
        if mask is not None:
            raster.write_mask(mask)
    return path


def rows_of(dataset, block_rows=1000):
    edges = dataset.values.block_edges(block_rows)
    rows = np.concatenate([dataset.values.read(*edges[at : at + 2]) for at in range(len(edges) - 1)])
    return np.where(rows == dataset.nodata, np.nan, rows)


def pixels(bands):
    return bands.reshape(len(bands), -1).T


@pytest.mark.parametrize("layout", [{}, TILED, TILED | {"interleave": "band"}, {"driver": "COG"}])
@pytest.mark.parametrize("block_rows", [50, 1000, 10**6])
def test_every_layout(tmp_path, layout, block_rows):
    dataset = open_data(write(tmp_path / "x.tif", **layout))
    assert dataset.values.dtype == np.uint16
    np.testing.assert_array_equal(rows_of(dataset, block_rows), pixels(BANDS))


@pytest.mark.parametrize(("strip_bytes", "n_decodes"), [(2**20, 1), (7000, 2)])
def test_windows_keep_to_the_tiles_and_none_is_decoded_for_each_block(
    tmp_path, monkeypatch, strip_bytes, n_decodes
):
    for name, value in {
        "_LEAST_STRIP_BYTES": 1,
        "_WINDOW_BYTES": 1,
        "_MOST_STRIP_BYTES": strip_bytes,
    }.items():
        monkeypatch.setattr(raster_module, name, value)
    dataset, opened, calls = open_data(write(tmp_path / "x.tif", **TILED)), raster_module.open_raster, []
    monkeypatch.setattr(
        raster_module, "open_raster", lambda *arguments: calls.append(0) or opened(*arguments)
    )
    np.testing.assert_array_equal(rows_of(dataset, 5 * 70), pixels(BANDS))
    assert len(calls) == 3 * -(-300 * n_decodes // 32)


def test_nodata_masks_scales_and_names(tmp_path):
    mask = np.random.default_rng(1).random(BANDS.shape[1:]) > 0.1
    attributes = {"scales": (0.1, 2, 1), "offsets": (0, -5, 0), "descriptions": ("red", "green", "nir")}
    path = write(tmp_path / "x.tif", mask=mask, nodata=0, attributes=attributes, **TILED)
    expected = pixels(np.where(mask & (BANDS != 0), BANDS, np.nan)) * [0.1, 2, 1] + [0, -5, 0]
    assert open_data(path).feature_names == ("red", "green", "nir")
    np.testing.assert_array_equal(rows_of(open_data(path)), expected)
    np.testing.assert_array_equal(rows_of(open_data(path, variables=["nir", "red"])), expected[:, [2, 0]])
    np.testing.assert_array_equal(rows_of(open_data(path, variables="2")), expected[:, [1]])
    np.testing.assert_array_equal(rows_of(open_data(path, columns=slice(2))), expected[:, :2])
    np.testing.assert_array_equal(rows_of(open_data(path, decode=False)), pixels(BANDS))


def test_an_alpha_band_masks_unless_it_holds_measurements(tmp_path):
    colours, alpha = BANDS.astype(np.uint8), np.where(BANDS[:1] > 20, 255, 0).astype(np.uint8)
    dataset = open_data(write(tmp_path / "rgba.tif", np.concatenate([colours, alpha])))
    np.testing.assert_array_equal(rows_of(dataset), pixels(np.where(alpha, colours, np.nan)))
    with pytest.raises(InputError, match=r"several bands.*--variables.*marked as alpha"):
        open_data(write(tmp_path / "rgbn.tif", colours[[0, 1, 2, 0]]))
    dataset = open_data(tmp_path / "rgbn.tif", variables=[1, 2, 3, 4])
    np.testing.assert_array_equal(rows_of(dataset), pixels(colours[[0, 1, 2, 0]]))


@pytest.mark.parametrize(
    ("count", "dtype", "opaque", "nodata"),
    [(5, "uint16", 65535, None), (3, "float32", 1, None), (3, "int16", 32767, None), (3, "uint8", 255, 250)],
)
def test_an_alpha_band_masks_also_where_gdal_ignores_it(tmp_path, count, dtype, opaque, nodata):
    colours, alpha = BANDS[np.arange(count) % 3], np.where(BANDS[:1] > 20, opaque, 0)
    kinds = {"colorinterp": [ColorInterp.gray, *[ColorInterp.undefined] * (count - 1), ColorInterp.alpha]}
    bands = np.concatenate([colours, alpha]).astype(dtype)
    path = write(tmp_path / "x.tif", bands, attributes=kinds, nodata=nodata)
    np.testing.assert_array_equal(rows_of(open_data(path)), pixels(np.where(alpha, colours, np.nan)))
    np.testing.assert_array_equal(rows_of(open_data(path, decode=False)), pixels(colours))


@pytest.mark.parametrize("fill", [0, 255])
def test_near_infrared_is_found_off_the_diagonal(tmp_path, fill):
    bands = np.full((4, 300, 300), fill, np.uint8)
    bands[:, :30, -70:] = BANDS[[0, 1, 2, 0], :30]
    with pytest.raises(InputError, match="marked as alpha"):
        open_data(write(tmp_path / "x.tif", bands, nodata=fill))


def test_one_file_for_each_band(tmp_path):
    for name, band in zip(("B2", "B3", "B10"), BANDS, strict=True):
        write(tmp_path / f"T33_20240601_{name}.TIF", band[None], nodata=7)
    (tmp_path / "metadata.txt").write_text("a bystander")
    for path in (tmp_path, tmp_path / "*_B*.TIF"):
        dataset = open_data(path)
        assert (dataset.feature_names, dataset.values.dtype) == (("B2", "B3", "B10"), np.uint16)
        np.testing.assert_array_equal(rows_of(dataset), pixels(np.where(BANDS == 7, np.nan, BANDS)))

    moved = Affine(10.1, 0, 500_005, 0, -10.1, 4_000_000)
    for options, words in [
        ({"bands": BANDS[:1, ::2, ::2]}, r"shape \(150, 35\)"),
        ({"bands": BANDS[:1], "transform": moved}, "'x' of it does not match"),
        ({"bands": BANDS[:1], "crs": "EPSG:32634"}, "CRS of it is EPSG:32634"),
    ]:
        write(tmp_path / "T33_20240601_SCL.TIF", **options)
        with pytest.raises(InputError, match=f"SCL.TIF is not on the grid.*{words}"):
            open_data(tmp_path)
    assert open_data(tmp_path, variables=["B10", "B2"]).feature_names == ("B10", "B2")


def test_a_cut_file_is_damaged(tmp_path):
    path = write(tmp_path / "x.tif", **TILED)
    path.write_bytes(path.read_bytes()[:-3000])
    with pytest.raises(InputError, match=r"x\.tif is damaged"):
        KMeans(3).fit(path)


def test_labels_in_python_have_the_coordinates_of_rioxarray(tmp_path):
    path = write(tmp_path / "x.tif")
    labels, scene = KMeans(3, max_iter=1).fit(path).labels_, rioxarray.open_rasterio(path)
    assert labels.rio.crs == scene.rio.crs
    for dim in "xy":
        np.testing.assert_allclose(labels[dim], scene[dim], rtol=1e-14)


@pytest.mark.parametrize("transform", [PLACE["transform"], Affine(8, 6, 500_000, 6, -8, 4_000_000)])
def test_labels_tif_lies_in_the_right_place_with_omitted_pixels_masked(command, transform):
    write("x.tif", nodata=0, transform=transform, **TILED)
    fit = ["fit", "x.tif", "-k", 4, "--max-iter", 2, "--nan-policy", "omit"]
    command(*fit, "--label-format", "geotiff", "-o", "out").succeeded()
    assert names_in("out") == [
        "centers.npy",
        "clusters.parquet",
        "labels.tif",
        "model.npz",
        "report.html",
        "run.json",
    ]
    expected = oracle.assign(pixels(np.where(BANDS, BANDS, np.nan)), centers("out"))[0].reshape(300, 70)
    with rasterio.open("out/labels.tif") as raster:
        assert (raster.crs, raster.transform, raster.block_shapes) == (PLACE["crs"], transform, [(256, 256)])
        assert len({raster.colormap(1)[label] for label in range(4)}) == 4
        labels = raster.read(1, masked=True)
    assert labels.mask.any()
    np.testing.assert_array_equal(labels.astype(int).filled(-1), expected)

    command("predict", "out", "x.tif", "-o", "cube").succeeded()
    cube = xr.open_zarr("cube/labels.zarr", decode_coords="all").labels
    assert (cube.dtype, cube.rio.nodata, cube.rio.crs) == (np.int32, -1, PLACE["crs"])
    np.testing.assert_array_equal(cube, expected)


def written(folder, dataset, labels, n_clusters):
    edges = dataset.values.block_edges(3000)
    writer = create_label_writer(folder, dataset, edges, "geotiff")
    for start, part in zip(edges[:-1], np.split(labels.ravel(), edges[1:-1]), strict=True):
        writer.write(int(start), part, np.zeros(len(part)))
    writer.finish(n_clusters)


@pytest.mark.parametrize(
    ("n_clusters", "dtype", "nodata"),
    [(255, "uint8", 255), (256, "uint16", 65535), (65535, "uint16", 65535), (65536, "int32", -1)],
)
def test_the_type_leaves_room_for_nodata(tmp_path, n_clusters, dtype, nodata):
    labels = np.resize([-1, 0, n_clusters - 1], (300, 70))
    written(tmp_path, open_data(write(tmp_path / "x.tif")), labels, n_clusters)
    with rasterio.open(tmp_path / "labels.tif") as raster:
        assert (raster.dtypes[0], raster.nodata) == (dtype, nodata)
        np.testing.assert_array_equal(raster.read(1, masked=True).astype(int).filled(-1), labels)


def test_a_sliced_cube_with_dates_is_placed_by_its_coordinates(tmp_path):
    scene = rioxarray.open_rasterio(write(tmp_path / "x.tif"))[:, 10::2, 5:].expand_dims(time=4)
    labels = np.random.default_rng(0).integers(0, 9, (4, 145, 65))
    written(tmp_path, open_data(scene.load()), labels, 9)
    with rasterio.open(tmp_path / "labels.tif") as raster:
        np.testing.assert_allclose(raster.xy(144, 64), (scene.x[-1], scene.y[-1]), rtol=1e-12)
        np.testing.assert_array_equal(raster.read(masked=True).filled(99), labels)
    for cube, words in [
        (scene.isel(x=[0, 1, 5]), "evenly spaced"),
        (scene.transpose(..., "x", "y"), "y and x"),
        (scene.rename(time="year").assign_coords(year=range(4)).transpose(..., "year"), "y and x"),
        (scene.rename(x="easting", y="northing").transpose(..., "northing"), "y and x"),
        (np.ones((5, 2)), "is a table"),
    ]:
        with pytest.raises(InputError, match=words):
            create_label_writer(tmp_path / "other", open_data(cube), np.arange(2), "geotiff")


def test_a_slice_of_a_rotated_scene_is_placed_by_its_coordinates(tmp_path):
    path = write(tmp_path / "x.tif", transform=Affine(8, 6, 500_000, 6, -8, 4_000_000))
    written(tmp_path, open_data(rioxarray.open_rasterio(path).load()[:, 10::2, 20:]), np.zeros(145 * 50), 2)
    with rasterio.open(tmp_path / "labels.tif") as raster, rasterio.open(path) as scene:
        np.testing.assert_allclose(raster.xy(144, 49), scene.xy(298, 69), rtol=1e-12)


@pytest.mark.slow
def test_reading_and_writing_on_s3(tmp_path, s3_server):  # noqa: F811
    from daskkm.files.locations import Location

    url = s3_server.upload(write(tmp_path / "x.tif", driver="COG", nodata=0), "x.tif")
    dataset = open_data(url, storage_options=s3_server.options)
    np.testing.assert_array_equal(rows_of(dataset), pixels(np.where(BANDS, BANDS, np.nan)))
    assert KMeans(3, max_iter=1, nan_policy="omit").fit(dataset).labels_.rio.crs == PLACE["crs"]
    written(Location(s3_server.url("out"), s3_server.options), dataset, BANDS[0], 200)
    assert s3_server.fs.find(s3_server.url("out")) == [f"{s3_server.bucket}/out/labels.tif"]
    with rasterio.MemoryFile(s3_server.fs.cat_file(s3_server.url("out/labels.tif"))) as file:
        np.testing.assert_array_equal(file.open().read(1), BANDS[0])


@pytest.mark.parametrize(
    ("dtype", "nodata"), [("float32", -3.402823e38), ("float32", -3.40282e38), ("float64", -3.40282346639e38)]
)
def test_a_nodata_value_that_is_the_least_float_rounded(tmp_path, dtype, nodata):
    bands = np.where(BANDS > 20, BANDS, np.finfo(np.float32).min).astype(dtype)
    path = write(tmp_path / "x.tif", bands, nodata=nodata)
    for data in (path, rioxarray.open_rasterio(path).load()):
        np.testing.assert_array_equal(rows_of(open_data(data)), pixels(np.where(BANDS > 20, BANDS, np.nan)))


@pytest.mark.parametrize("masked", [False, True])
def test_a_valid_range_that_rioxarray_has_read_applies(tmp_path, masked):
    with rasterio.open(write(tmp_path / "x.tif"), "r+") as raster:
        raster.update_tags(valid_range="{0,100}")
    dataset = open_data(rioxarray.open_rasterio(tmp_path / "x.tif", masked=masked).load())
    np.testing.assert_array_equal(rows_of(dataset), pixels(np.where(BANDS <= 100, BANDS, np.nan)))


def test_a_rioxarray_object_is_never_half_scaled(tmp_path):
    path = write(tmp_path / "x.tif", attributes={"scales": (0.5,) * 3, "offsets": (1, 2, 3)})
    scene = rioxarray.open_rasterio(path)
    scene.to_netcdf(tmp_path / "x.nc", engine="h5netcdf")
    for data in (scene, scene[:2], scene.astype("float32"), tmp_path / "x.nc"):
        with pytest.raises(InputError, match="mask_and_scale=True"):
            open_data(data)
    for data, decode, expected in [
        (rioxarray.open_rasterio(path, mask_and_scale=True), None, pixels(BANDS) * 0.5 + [1, 2, 3]),
        (rioxarray.open_rasterio(path), False, pixels(BANDS)),
    ]:
        np.testing.assert_array_equal(rows_of(open_data(data.load(), decode=decode)), expected)


def test_bands_keep_their_order_between_a_file_and_its_object(tmp_path):
    path = write(tmp_path / "x.tif")
    scene = rioxarray.open_rasterio(path).load()
    for fitted, other in [(open_data(path, variables=["3", "2", "1"]), scene), (scene[::-1], path)]:
        with pytest.raises(InputError, match="order of the fit"):
            KMeans(3, max_iter=1).fit(fitted).predict(other)


@pytest.mark.filterwarnings("ignore:X .* feature names")
def test_a_model_of_named_bands_refuses_them_reordered_by_rioxarray(tmp_path):
    path = write(tmp_path / "x.tif", attributes={"descriptions": ("red", "green", "nir")})
    fitted = KMeans(3, random_state=0).fit(path)
    with pytest.raises(InputError, match="feature 0 is 'nir', not 'red'"):
        fitted.predict(rioxarray.open_rasterio(path)[::-1])


@pytest.mark.filterwarnings("ignore:X .* feature names")
def test_band_names_decide_between_rioxarray_objects(tmp_path):
    def scene(bands, *names):
        return rioxarray.open_rasterio(
            write(tmp_path / f"{names[0]}.tif", bands, attributes={"descriptions": names})
        )

    fitted = KMeans(3, random_state=0).fit(scene(BANDS, "red", "green", "nir").load())
    turned = scene(BANDS[::-1], "nir", "green", "red").load()
    for data in (turned, tmp_path / "nir.tif"):
        with pytest.raises(InputError, match="feature 0 is 'nir', not 'red'"):
            fitted.predict(data)
    np.testing.assert_array_equal(fitted.predict(turned[::-1]), fitted.labels_)


def test_an_export_of_the_fitted_bands_is_matched_by_position(tmp_path):
    path = write(tmp_path / "all.tif", np.concatenate([BANDS[:1] // 2, BANDS]))
    fitted = KMeans(3, random_state=0).fit(open_data(path, variables=["2", "3", "4"]))
    np.testing.assert_array_equal(fitted.predict(write(tmp_path / "export.tif")), fitted.labels_)
    np.testing.assert_array_equal(fitted.predict(path), fitted.labels_)


def test_band_names_that_agree_overrule_the_numbers_of_chosen_bands(tmp_path):
    names = ("red", "green", "nir")
    first = write(tmp_path / "a.tif", attributes={"descriptions": names})
    turned = write(tmp_path / "b.tif", BANDS[::-1], attributes={"descriptions": names[::-1]})
    fitted = KMeans(3, random_state=0).fit(open_data(first, variables=names[::2]))
    np.testing.assert_array_equal(fitted.predict(open_data(turned, variables=names[::2])), fitted.labels_)


@pytest.mark.parametrize(("dtype", "nodata"), [("uint16", 65535), ("float32", -9999), ("float32", np.nan)])
def test_pixels_without_a_weight_weigh_nothing(tmp_path, dtype, nodata):
    weights = write(tmp_path / "w.tif", np.where(BANDS[:1] > 50, 2, nodata).astype(dtype), nodata=nodata)
    column = open_data(write(tmp_path / "x.tif"), weights=weights).weights
    np.testing.assert_array_equal(column.read(0, column.shape[0]), pixels(BANDS[:1] > 50) * 2)


@pytest.mark.parametrize("hold", [str, rioxarray.open_rasterio])
def test_weights_from_the_next_utm_zone_are_refused(tmp_path, hold):
    scene = write(tmp_path / "x.tif")
    same = rioxarray.open_rasterio(write(tmp_path / "same.tif", BANDS[:1]))
    same.spatial_ref.attrs["crs_wkt"] = same.rio.crs.to_wkt(version="WKT2_2019")
    open_data(hold(scene), weights=same)
    with pytest.raises(InputError, match="is EPSG:32634, but that of the rows is EPSG:32633"):
        open_data(hold(scene), weights=hold(write(tmp_path / "w.tif", BANDS[:1], crs="EPSG:32634")))


def test_attributes_that_to_dataset_took_from_the_bands_are_refused(tmp_path):
    def bands(**options):
        scene = rioxarray.open_rasterio(write(tmp_path / "x.tif", **options)).load()
        return scene.assign_coords(band=["r", "g", "b"]).to_dataset("band")

    open_data(bands(), variables=["r", "g"])
    bands(nodata=7).to_netcdf(tmp_path / "x.nc", engine="h5netcdf")
    for data in (bands(nodata=7), tmp_path / "x.nc"):
        with pytest.raises(InputError, match="as a whole has '_FillValue'"):
            open_data(data, variables=["r", "g"])
        assert open_data(data, variables=["r", "g"], nodata=7).nodata == 7


@pytest.mark.parametrize("options", [{"nodata": 7}, {"decode": True}])
@pytest.mark.parametrize("term", ["scales", "offsets"])
def test_scales_that_to_dataset_took_are_refused_beside_other_options(tmp_path, term, options):
    scene = rioxarray.open_rasterio(write(tmp_path / "x.tif", attributes={term: (2, 3, 4)})).load()
    with pytest.raises(InputError, match=f"as a whole has '{term}'"):
        open_data(scene.to_dataset("band"), variables=[1, 2, 3], **options)


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
def test_further_pages_are_refused_and_overviews_are_not(tmp_path):
    first, *others = map(Image.fromarray, BANDS)
    first.save(tmp_path / "pages.tif", save_all=True, append_images=others)
    with pytest.raises(InputError, match="has several pages"):
        open_data(tmp_path / "pages.tif")
    with rasterio.open(write(tmp_path / "x.tif"), "r+") as raster:
        raster.build_overviews([2, 4])
    np.testing.assert_array_equal(rows_of(open_data(tmp_path / "x.tif")), pixels(BANDS))


def test_rotated_weights_from_another_place_is_refused(tmp_path):
    here, there = (Affine(10, 1, east, 1, -10, 4_000_000) for east in (500_000, 500_010))
    scene = write(tmp_path / "x.tif", transform=here)
    open_data(scene, weights=write(tmp_path / "here.tif", BANDS[:1], transform=here))
    with pytest.raises(InputError, match="another origin, pixel size or rotation"):
        open_data(scene, weights=write(tmp_path / "there.tif", BANDS[:1], transform=there))


@pytest.mark.parametrize(("flag", "names"), [(1, [""] * 4), (255, ["red", "green", "nir", "water"])])
def test_a_fourth_band_of_flags_is_refused_unless_it_is_named(tmp_path, flag, names):
    bands = np.concatenate([BANDS, (BANDS[:1] > 100) * flag]).astype(np.uint8)
    path = write(tmp_path / "x.tif", bands, attributes={"descriptions": names})
    with pytest.raises(InputError, match="marked as alpha"):
        open_data(path)
    np.testing.assert_array_equal(rows_of(open_data(path, variables=[1, 2, 3, 4])), pixels(bands))
    bands[3] = 255
    assert open_data(write(tmp_path / "rgba.tif", bands)).n_features == 3


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
@pytest.mark.parametrize(
    "text", ["ImageJ=1.11a\nimages=5\nslices=5\n", '{"shape": [5, 300, 70], "truncated": true}']
)
def test_a_stack_with_one_directory_is_refused(tmp_path, text):
    Image.fromarray(BANDS[0]).save(tmp_path / "x.tif", description=text)
    with pytest.raises(InputError, match="has several pages"):
        open_data(tmp_path / "x.tif")


def test_a_nodata_value_that_only_rioxarray_knows_applies():
    scene = xr.DataArray(BANDS, dims=("band", "y", "x"))
    for marked in (scene.rio.set_nodata(7, inplace=False), scene.assign_attrs(fill_value=7)):
        assert open_data(marked).nodata == 7
    assert open_data(scene.assign_attrs(fill_value="none")).nodata is None


def test_bands_of_which_only_some_are_described_must_keep_their_order(tmp_path):
    first, second = (
        write(tmp_path / f"{names}.tif", attributes={"descriptions": [*names, ""]}) for names in ("rg", "gr")
    )
    model = KMeans(3, random_state=0).fit(first)
    np.testing.assert_array_equal(model.predict(rioxarray.open_rasterio(first)), model.labels_)
    with pytest.raises(InputError, match="feature 0 is 'g', not 'r'"):
        model.predict(second)


def test_descriptions_that_repeat_in_each_file_must_keep_their_order(tmp_path):
    for names in ("rgn", "ngr"):
        (tmp_path / names).mkdir()
        for season in ("spring", "summer"):
            write(tmp_path / names / f"{season}.tif", attributes={"descriptions": list(names)})
    with pytest.raises(InputError, match="feature 0 is 'n"):
        KMeans(3, random_state=0).fit(tmp_path / "rgn").predict(tmp_path / "ngr")


@pytest.mark.parametrize(
    "change",
    [
        lambda scene: xr.concat([scene, scene * 2], "time").stack(feature=("time", "band")),
        lambda scene: scene.rename(band="channel"),
        lambda scene: scene.assign_coords(band=[0, 1, 2]),
        lambda scene: scene.drop_vars("band"),
    ],
)
def test_band_names_outlive_a_change_of_the_dimension(tmp_path, change):
    first, turned = (
        change(
            rioxarray.open_rasterio(
                write(tmp_path / f"{names}.tif", attributes={"descriptions": [*names]})
            ).load()
        )
        for names in ("rgn", "ngr")
    )
    model = KMeans(3, random_state=0).fit(first)
    np.testing.assert_array_equal(model.predict(first), model.labels_)
    with pytest.raises(InputError, match="feature 0 is 'n"):
        model.predict(turned)


def test_a_scene_that_ground_control_points_place_gets_no_labels_tif(tmp_path):
    points = [GroundControlPoint(row, col, 10 + col, 50 - row) for row in (0, 9) for col in (0, 9)]
    dataset = open_data(write(tmp_path / "x.tif", transform=None, gcps=points))
    with pytest.raises(InputError, match=r"ground control points.*gdalwarp"):
        create_label_writer(tmp_path / "out", dataset, np.arange(2), "geotiff")


def test_each_band_may_have_its_own_mask(tmp_path):
    masks = (np.random.default_rng(1).random(BANDS.shape) > 0.1).astype(np.uint8) * 255
    path = write(tmp_path / "x.tif")
    with rasterio.open(write(tmp_path / "x.tif.msk", masks), "r+") as raster:
        raster.update_tags(**{f"INTERNAL_MASK_FLAGS_{band}": 0 for band in (1, 2, 3)})
    with rasterio.open(path) as raster:
        hidden = pixels(raster.read(masked=True).mask)
    assert hidden.any(axis=1).sum() > hidden[:, 0].sum() > 0
    np.testing.assert_array_equal(np.isnan(rows_of(open_data(path))).any(axis=1), hidden.any(axis=1))
    np.testing.assert_array_equal(np.isnan(rows_of(open_data(path, variables="2"))), hidden[:, [1]])
