"""Reading from a web server, and what a failed or hanging request means."""

import os
import pickle
import random
import threading
import time

import dask
import numpy as np
import pytest
import rasterio

from daskkm import KMeans
from daskkm.errors import InputError
from daskkm.files import failures
from daskkm.files.locations import Location
from daskkm.files.urls import redact
from daskkm.inputs.dataset import open_data
from tests.inputs.helpers import image_cube, read_all
from tests.inputs.remote.helpers import X, whole_story
from tests.inputs.web import DROP, HANG, serving

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata is currently not part")


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://me:p@ss@host/a.npy?X-Amz-Signature=abc&b=c", "https://host/a.npy"),
        ("s3://key:with/slash@bucket/a", "s3://bucket/a"),
        ("simplecache::https://token@host:8080/a@b", "simplecache::https://host:8080/a@b"),
        ("s3://bucket/run@2/part-?.npy", "s3://bucket/run@2/part-?.npy"),
    ],
)
def test_urls_are_shown_without_credentials(url, shown):
    assert redact(url) == str(Location(url)) == shown


@pytest.mark.parametrize(
    "name", ["raw.zarr", "sharded.zarr", "group.zarr", "x.parquet?sig=1", "x.npy", "x.h5"]
)
def test_every_format_reads_from_a_web_server(web, name):
    np.testing.assert_array_equal(read_all(open_data(f"http://{web.address}/{name}").values), X)


@pytest.mark.parametrize("name", ["x.npy", "x.parquet", "x.h5"])
def test_a_failing_server_may_be_retried_and_leaks_no_signature(web, name):
    password, signature = "open-sesame", "0123abcd"
    dataset = open_data(f"http://me:{password}@{web.address}/{name}?signature={signature}")
    web.traffic.answer = lambda request: 503
    for call in (dataset.values.fingerprint, lambda: dataset.values.read(0, 10)):
        with pytest.raises(ConnectionError) as failure:
            call()
        for secret in (password, signature):
            assert secret not in whole_story(failure) + repr(dataset)
    web.traffic.reset()
    np.testing.assert_array_equal(dataset.values.read(0, 10), X[:10])


FORMATS = ["raw.zarr", "sharded.zarr", "group.zarr", "x.parquet", "x.npy", "chunked.h5/a/x"]


@pytest.mark.parametrize("name", FORMATS)
def test_a_fit_through_a_flaky_server_has_the_same_bits(web, stores, name):
    def fit(path):
        model = KMeans(3, init=X[:3], backend="cpu").fit(path)
        return model.cluster_centers_.tobytes(), model.inertia_, np.asarray(model.labels_).tolist()

    expected, chance = fit(stores / name), random.Random(name)
    faults = []

    def flaky(request):
        if chance.random() < 0.1:
            faults.append([429, 503, DROP][len(faults) % 3])
            return faults[-1]

    web.traffic.answer = flaky
    while len(faults) < 3:
        assert fit(f"http://{web.address}/{name}") == expected


@pytest.mark.parametrize("fault", [408, 429, 500, DROP, 401, 403, 400])
@pytest.mark.parametrize("key", ["c/1/0", "zarr.json"])
def test_a_failed_request_is_never_absence(web, key, fault):
    url = f"http://{web.address}/raw.zarr"
    source = open_data(url).values
    web.traffic.answer = lambda request: fault if request.path.endswith(key) else None
    with pytest.raises(InputError, match=f"cannot read .*{key}"):
        open_data(url)
    with pytest.raises((ConnectionError, PermissionError)):
        source.fingerprint()
    if key != "zarr.json":
        web.traffic.log.clear()
        with pytest.raises((ConnectionError, PermissionError)):
            failures.with_retries(lambda: source.read(50, 100))
        attempts = sum(request.path.endswith(key) for request in web.traffic.log)
        if fault != DROP:  # which aiohttp repeats as well
            assert attempts == (1 if fault in (400, 401, 403) else 1 + len(failures.RETRY_DELAYS))


@pytest.mark.parametrize("status", [404, 410, 403])
@pytest.mark.parametrize("name", ["raw.zarr?sig=1", "three.zarr/x?sig=1"])
def test_a_signed_store_is_read_whatever_its_absent_keys_answer(web, stores, status, name):
    def answer(request):
        path, _, query = request.path.partition("?")
        if query != "sig=1":
            return 401
        return status if path.endswith("c/1/0") or not (stores / path[1:]).is_file() else None

    web.traffic.answer = answer
    dataset = open_data(f"http://{web.address}/{name}", absent="fill")
    expected = X.copy()
    expected[np.s_[50:, :4] if name.startswith("raw") else np.s_[30:60]] = 0
    assert dataset.absent.count == 1
    np.testing.assert_array_equal(read_all(dataset.values), expected)


@pytest.mark.parametrize("name", ["x.npy", "raw.zarr"])
def test_a_server_that_forbids_everything_is_not_called_empty(web, name):
    web.traffic.answer = lambda request: 403
    with pytest.raises(InputError, match=r"cannot read .*403"):
        open_data(f"http://{web.address}/{name}")


@pytest.mark.parametrize("name", ["x.npy", "x.parquet", "x.h5", "sharded.zarr"])
@pytest.mark.parametrize(("lack", "message"), [("lengths", "no Content-Length"), ("ranges", "ignores range")])
def test_a_server_without_lengths_or_ranges_is_refused(web, name, lack, message):
    setattr(web, lack, False)
    try:
        rows = read_all(open_data(f"http://{web.address}/{name}").values)
    except InputError as error:
        refusal = str(error)
    else:  # one request took in the whole of a small file
        assert (lack, name in ("x.parquet", "x.h5")) == ("ranges", True)
        np.testing.assert_array_equal(rows, X)
        return
    assert message in refusal


@pytest.mark.slow
def test_a_request_that_hangs_is_tried_again_and_then_given_up(web):
    with dask.config.set({"daskkm.request-timeout": "500ms"}):
        source = pickle.loads(pickle.dumps(open_data(f"http://{web.address}/x.npy").values))
    answers, retries = [HANG], []
    web.traffic.answer = lambda request: answers.pop() if answers else None
    rows = failures.with_retries(lambda: source.read(0, 100), lambda: retries.append(1))
    np.testing.assert_array_equal(rows, X)
    assert retries
    web.traffic.answer = lambda request: HANG
    with pytest.raises(ConnectionError, match=r"no answer within 0.5 s.*failed 3 time"):
        source.read(0, 100)


def test_a_request_that_hangs_can_be_stopped(web):
    source, stop = open_data(f"http://{web.address}/raw.zarr").values, threading.Event()
    web.traffic.answer = lambda request: stop.set() or HANG
    with pytest.raises(ConnectionError, match="stopped"):
        failures.with_retries(lambda: source.read(0, 100), stop=stop)


def test_a_local_read_that_hangs_keeps_to_a_limit_that_is_set(tmp_path):
    np.save(tmp_path / "x.npy", X)
    with dask.config.set({"daskkm.request-timeout": 0.2}):
        source = open_data(tmp_path / "x.npy").values
    np.testing.assert_array_equal(read_all(source), X)
    os.unlink(tmp_path / "x.npy")
    os.mkfifo(tmp_path / "x.npy")
    with pytest.raises(ConnectionError, match="no answer within"):
        source.read(0, 10)
    os.close(os.open(tmp_path / "x.npy", os.O_WRONLY))  # lets the abandoned reads end


@pytest.mark.parametrize("setting", [{"timeout": "soon"}, {"timeout": 0}, {"retries": -1}])
def test_bad_limits_are_refused(setting):
    ((name, value),) = setting.items()
    with dask.config.set({f"daskkm.request-{name}": value}), pytest.raises(InputError, match=name):
        open_data("x.npy")


@pytest.mark.slow
def test_retry_after_is_heeded(web):
    answers = [429]
    web.traffic.answer, web.retry_after = (lambda request: answers.pop() if answers else None), 1
    began = time.monotonic()
    Location(f"http://{web.address}/x.npy").fetch()
    assert time.monotonic() - began >= 1


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_cube_in_a_store_that_cannot_be_listed_never_loses_its_coordinates(tmp_path, zarr_format):
    cube = image_cube()
    for name, consolidated in (("bare", False), ("listed", True)):
        cube.to_zarr(tmp_path / f"{name}.zarr", zarr_format=zarr_format, consolidated=consolidated)
    with serving(tmp_path) as web:
        dataset = open_data(f"http://{web.address}/listed.zarr/scene")
        assert dataset.cube.coords["y"].values.tolist() == cube.y.values.tolist()
        with pytest.raises(InputError, match="cannot be listed"):
            open_data(f"http://{web.address}/bare.zarr", array="scene")
        with pytest.raises(InputError, match=r"the coordinate 'band' of .* lies in"):
            open_data(f"http://{web.address}/bare.zarr/scene")


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{"driver": "COG"}, {"driver": "GTiff", "interleave": "band"}])
def test_a_geotiff_takes_a_few_requests(web, stores, layout):
    bands = np.random.default_rng(0).integers(0, 2**16, (4, 2048, 2200), np.uint16)
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 500_000, 0, -10, 4_000_000)}
    with rasterio.open(
        stores / "x.tif", "w", count=4, height=2048, width=2200, dtype="uint16", **place, **layout
    ) as raster:
        raster.write(bands)
    rows = read_all(open_data(f"http://{web.address}/x.tif").values, 2**16)
    np.testing.assert_array_equal(rows, bands.reshape(4, -1).T)
    assert len(web.traffic.log) <= (15 if layout["driver"] == "COG" else 100)


def test_a_failed_request_for_a_geotiff_is_not_called_damage(web, stores):
    bands = np.arange(2 * 300 * 300, dtype=np.float32).reshape(2, 300, 300)
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 500_000, 0, -10, 4_000_000)}
    shape = {"count": 2, "height": 300, "width": 300, "dtype": "float32"}
    with rasterio.open(stores / "failing.tif", "w", **shape, **place) as raster:
        raster.write(bands)
    web.traffic.answer = lambda request: 503 if request.range else None
    with pytest.raises(InputError, match=r"cannot read .*503"):
        open_data(f"http://{web.address}/failing.tif")
