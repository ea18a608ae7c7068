import base64
import json
import os
import pickle
import random
import shutil
import socket
import threading
import time
import traceback
from functools import partial
from io import BytesIO
from pathlib import Path

import dask
import fsspec
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

from daskkm import KMeans
from daskkm.errors import InputError, StoreError
from daskkm.files import failures
from daskkm.files.locations import Location, write_atomic
from daskkm.files.urls import redact
from daskkm.inputs.dataset import open_data
from daskkm.outputs.folder import OutputFolder
from tests.inputs.helpers import (
    image_cube,
    list_column,
    pixels,
    read_all,
    table,
    write_labels,
    write_parquet,
)
from tests.inputs.s3 import KEY, SECRET, s3_server  # noqa: F401
from tests.inputs.web import DROP, HANG, serving

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata is currently not part")
X = table()


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(failures, "RETRY_DELAYS", (0.001,) * len(failures.RETRY_DELAYS))


@pytest.fixture
def s3(s3_server):  # noqa: F811
    yield s3_server
    s3_server.traffic.reset()


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stores")
    zarr.create_array(folder / "raw.zarr", data=X, chunks=(50, 4), compressors=None)
    zarr.create_array(folder / "sharded.zarr", data=X, chunks=(20, 6), shards=(60, 6))
    zarr.create_group(folder / "group.zarr", zarr_format=2).create_array("x", data=X, chunks=(30, 6))
    zarr.consolidate_metadata(folder / "group.zarr")
    (folder / "npy").mkdir()
    for number, rows in [(2, X[:45]), (10, np.asfortranarray(X[45:]))]:
        np.save(folder / f"npy/part-{number}.npy", rows)
        write_parquet(folder / f"parquet/part-{number}.parquet", {"v": list_column(rows)}, row_group_size=20)
    np.save(folder / "x.npy", X)
    write_parquet(folder / "x.parquet", {"v": list_column(X)})
    with h5py.File(folder / "x.h5", "w") as file:
        file["x"] = X
    with h5py.File(folder / "chunked.h5", "w", userblock_size=512) as file:
        file.create_dataset("a/x", data=X, chunks=(7, 4), compression="gzip")
    zarr.create_group(folder / "three.zarr").create_array("x", data=X, chunks=(30, 6))
    return folder


@pytest.fixture(scope="module")
def uploaded(s3_server, stores):  # noqa: F811
    return s3_server.upload(stores, "données [1] a")


@pytest.mark.parametrize("name", ["raw.zarr", "sharded.zarr/", "group.zarr", "npy/*.npy", "parquet", "x.h5"])
def test_every_format_reads_from_s3(s3, uploaded, name):
    dataset = open_data(f"{uploaded}/{name}", storage_options=s3.options)
    np.testing.assert_array_equal(read_all(dataset.values), X)
    assert dataset.values.fingerprint() == dataset.values.fingerprint()
    assert dataset.survey().count == 0
    assert SECRET not in repr([dataset, dataset.locations, dataset.description])


def test_an_open_s3_array_keeps_its_options(s3, uploaded):
    array = zarr.open_array(f"{uploaded}/raw.zarr", mode="r", storage_options=s3.options)
    np.testing.assert_array_equal(read_all(open_data(array).values), X)


def test_damage_and_change_on_s3(s3, stores):
    url = s3.upload(stores / "raw.zarr", "changing.zarr")
    source = open_data(url, storage_options=s3.options).values
    s3.fs.pipe_file(f"{url}/c/1/0", bytes(800))
    with pytest.raises(StoreError, match="has changed"):
        source.fingerprint()
    s3.fs.pipe_file(f"{url}/c/1/0", bytes(799))
    with pytest.raises(StoreError, match=r"chunk c/1/0 .* damaged"):
        open_data(url, storage_options=s3.options)
    s3.fs.rm(url, recursive=True)
    with pytest.raises(StoreError, match="has vanished"):
        source.read(0, 1)
    with pytest.raises(InputError, match="does not exist"):
        open_data(url, storage_options=s3.options)


@pytest.mark.slow
def test_a_cube_from_s3_to_s3_and_again(s3, tmp_path):
    image_cube().to_zarr(tmp_path / "cube.zarr")
    dataset = open_data(s3.upload(tmp_path / "cube.zarr", "in/cube.zarr"), storage_options=s3.options)
    np.testing.assert_array_equal(read_all(dataset.values), pixels(image_cube()))
    url = s3.url("out [é]")
    folder = partial(OutputFolder, inputs=dataset.locations, storage_options=s3.options)
    with pytest.raises(InputError, match="holds the input"):
        folder(s3.url("in/"))
    output = folder(url)
    write_labels(output.begin(), dataset)
    write_atomic(output.checkpoint, b"state")
    output.publish(b"{}")
    labels = xr.open_zarr(f"{url}/labels.zarr", storage_options=s3.options).labels
    assert labels.x.values.tolist() == image_cube().x.values.tolist()
    np.testing.assert_array_equal(labels, np.arange(63).reshape(9, 7))
    with pytest.raises(InputError, match="--overwrite"):
        folder(url)
    write_atomic(output.location / "mine.txt", b"keep")
    output = folder(url, overwrite=True)
    write_labels(output.begin(), dataset, "parquet", target_rows=100)
    output.publish(b"{}")
    assert output.location.names() == ["labels.parquet", "mine.txt", "run.json"]
    part = (output.location / "labels.parquet/part-00000.parquet").read_bytes()
    assert pd.read_parquet(BytesIO(part))["label"].tolist() == list(range(63))


def test_a_mistyped_bucket_is_refused_and_not_created(s3):
    with pytest.raises(InputError, match="cannot write to s3://mistyped/out"):
        OutputFolder("s3://mistyped/out", storage_options=s3.options).begin()
    assert not s3.fs.exists("mistyped")


def whole_story(refusal):
    return "".join(traceback.format_exception(refusal.value))


@pytest.mark.slow
def test_errors_hold_no_credentials(s3):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        closed = {
            **s3.options,
            "endpoint_url": f"http://{KEY}:hunter22@127.0.0.1:{unused.getsockname()[1]}",
            "config_kwargs": {"retries": {"max_attempts": 0}},
        }
        for url, options in [(s3.url("x.zarr"), closed), (f"s3://{KEY}:{SECRET}@{s3.bucket}/x", s3.options)]:
            for call in (open_data, lambda *args, **kwargs: OutputFolder(*args, **kwargs).begin()):
                with pytest.raises(InputError) as refusal, dask.config.set({"daskkm.request-retries": 0}):
                    call(url, storage_options=options)
                for secret in (KEY, *SECRET.split("/")[1:], "hunter" + "22"):
                    assert secret not in whole_story(refusal)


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


@pytest.fixture
def web(stores):
    with serving(stores) as server:
        yield server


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
    dataset = open_data(f"http://{web.address}/{name}")
    expected = X.copy()
    expected[np.s_[50:, :4] if name.startswith("raw") else np.s_[30:60]] = 0
    assert dataset.survey().count == 1
    np.testing.assert_array_equal(read_all(dataset.values), expected)


@pytest.mark.parametrize("name", ["x.npy", "raw.zarr"])
def test_a_server_that_forbids_everything_is_not_called_empty(web, name):
    web.traffic.answer = lambda request: 403
    with pytest.raises(InputError, match=r"cannot read .*403"):
        open_data(f"http://{web.address}/{name}")


def test_zarr_on_s3_needs_no_right_to_list(s3, uploaded, stores):
    def answer(request):
        key = request.path.partition("] a/")[2]
        return None if key and (stores / key).is_file() else 403

    s3.traffic.answer = answer
    dataset = open_data(f"{uploaded}/three.zarr", array="x", storage_options=s3.options)
    np.testing.assert_array_equal(read_all(dataset.values), X)


def test_a_failed_listing_loses_no_shard(s3, stores):
    for day in "ab":
        s3.upload(stores / "x.npy", f"days/{day}/x.npy")
    s3.traffic.answer = lambda request: 400 if "prefix=days/b" in request.path.replace("%2F", "/") else None
    with pytest.raises(InputError, match=r"cannot read .*days/b"):
        open_data(s3.url("days/*/*.npy"), storage_options=s3.options)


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


@pytest.mark.parametrize("name", ["sharded.zarr", *slow("npy", "parquet/*.parquet", "chunked.h5")])
@pytest.mark.parametrize("chain", ["simplecache::{url}/{name}", "zip://{name}::{url}.zip"])
def test_chained_urls_are_read(s3, uploaded, stores, tmp_path, chain, name):
    if chain.startswith("zip"):
        uploaded = s3.url("packed")
        s3.upload(Path(shutil.make_archive(tmp_path / "x", "zip", stores)), "packed.zip")
    dataset = open_data(chain.format(url=uploaded, name=name), storage_options={"s3": s3.options})
    before = dataset.values.fingerprint()
    np.testing.assert_array_equal(read_all(dataset.values), X)
    np.testing.assert_array_equal(dataset.values.read(0, 100), X)
    assert dataset.values.fingerprint() == before


@pytest.mark.parametrize("chain", ["zip://::{}", "zip::{}", "zip://::simplecache::{}"])
def test_the_top_of_a_zip_file_is_read(web, stores, chain):
    shutil.make_archive(stores / "top", "zip", stores / "group.zarr")
    dataset = open_data(chain.format(f"http://{web.address}/top.zip"))
    np.testing.assert_array_equal(read_all(dataset.values), X)


def publish_labels(url, options=None):
    output = OutputFolder(url, overwrite=True, storage_options=options)
    output.check_writable()
    write_labels(output.begin(), open_data(X), target_rows=100)
    write_atomic(output.checkpoint, b"state")
    output.publish(b"{}")


@pytest.mark.slow
def test_an_output_behind_a_cache_lands_in_the_store(s3, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    publish_labels(f"simplecache::{s3.url('cached')}", {"s3": s3.options})
    assert Location(s3.url("cached"), s3.options).names() == ["labels.zarr", "run.json"]
    assert os.listdir() == []
    with pytest.raises(InputError, match="cannot write to"):
        publish_labels("zip://out::x.zip")


@pytest.mark.slow
def test_ftp_takes_an_output_and_gives_it_back(tmp_path):
    pytest.importorskip("pyftpdlib")
    from pyftpdlib import authorizers, handlers, ioloop, servers

    users = authorizers.DummyAuthorizer()
    users.add_user("me", "sesame", str(tmp_path), perm="elradfmw")
    handler = type("Handler", (handlers.FTPHandler,), {"authorizer": users})
    server, done = servers.FTPServer(("127.0.0.1", 0), handler, ioloop.IOLoop()), threading.Event()

    def serve():
        while not done.is_set():
            server.ioloop.loop(0.01, blocking=False)
        server.close_all()

    threading.Thread(target=serve, daemon=True).start()
    url = f"ftp://me:sesame@127.0.0.1:{server.address[1]}/out"
    try:
        for _ in range(2):
            publish_labels(url)
        assert sorted(os.listdir(tmp_path / "out")) == ["labels.zarr", "run.json"]
        weights = open_data(X, weights=f"{url}/labels.zarr/labels").weights
        assert read_all(weights)[:, 0].tolist() == list(range(100))
    finally:
        done.set()


def test_a_zarr_object_over_references_is_read(web, stores):
    metadata = {"zarr_format": 2, "shape": [100, 6], "chunks": [50, 6], "dtype": "<f4", "order": "C"}
    references = {
        ".zgroup": '{"zarr_format": 2}',
        "x/.zarray": json.dumps({**metadata, "compressor": None, "filters": None, "fill_value": 0}),
        "x/0.0": [f"http://{web.address}/x.npy", 128, 1200],
        "x/1.0": "base64:" + base64.b64encode(X[50:].tobytes()).decode(),
    }
    options = {"fo": references, "remote_protocol": "http"}
    fs = fsspec.filesystem("reference", **options, asynchronous=True, remote_options={"asynchronous": True})
    group = zarr.open_group(zarr.storage.FsspecStore(fs, read_only=True, path=""), mode="r", zarr_format=2)
    for dataset in (
        open_data(group),
        open_data(group["x"]),
        open_data("reference://", storage_options=options),
    ):
        answers = [503]
        web.traffic.answer = lambda request, answers=answers: answers.pop() if answers else None
        np.testing.assert_array_equal(read_all(dataset.values), X)


@pytest.mark.parametrize("library", ["obstore", "icechunk"])
def test_other_stores_that_are_rewritten_at_the_same_size_have_another_fingerprint(tmp_path, library):
    module = pytest.importorskip(library)
    if library == "icechunk":
        repository = module.Repository.create(module.local_filesystem_storage(str(tmp_path)))

    def written(rows):
        if library == "obstore":
            store = zarr.storage.ObjectStore(module.store.LocalStore(tmp_path))
        else:
            store = repository.writable_session("main").store
        zarr.create_array(store, name="x", data=rows, chunks=(50, 6), compressors=None, overwrite=True)
        if library == "icechunk":
            store.session.commit("rows")
            store = repository.readonly_session("main").store
        source = open_data(zarr.open_array(store, path="x", mode="r")).values
        np.testing.assert_array_equal(read_all(source), rows)
        return source.fingerprint()

    assert written(X) != written(X + 1)


def write_many(folder, kind, rows, count):
    parts = np.split(rows, count)
    if kind == "h5":
        with h5py.File(folder / "many.h5", "w") as file:
            file.create_dataset("x", data=rows, chunks=parts[0].shape, compression="gzip")
    elif kind == "zarr":
        zarr.create_array(folder / "many.zarr", data=rows, chunks=parts[0].shape)
    else:
        (folder / f"many.{kind}").mkdir()
        for number, part in enumerate(parts):
            path = folder / f"many.{kind}/{number}.{kind}"
            np.save(path, part) if kind == "npy" else write_parquet(path, {"v": list_column(part)})
    return folder / f"many.{kind}"


@pytest.mark.parametrize("kind", ["npy", *slow("parquet", "h5", "zarr")])
def test_a_block_takes_one_request_for_each_file_or_chunk_and_sixteen_at_once(s3, tmp_path, kind):
    rows = table(16 * 400, 48)  # each part is larger than what is read ahead for metadata
    url = s3.upload(write_many(tmp_path, kind, rows, 16), f"many.{kind}")
    source = open_data(url, storage_options=s3.options).values
    if kind == "h5":
        source.read(0, len(rows))  # reads the file's metadata
    s3.traffic.reset(gather=16)
    np.testing.assert_array_equal(source.read(0, len(rows)), rows)
    assert [request.method for request in s3.traffic.log] == ["GET"] * 16
    assert s3.traffic.gathered
    assert source.is_remote
    assert source.read_overhead_bytes(len(rows)) >= rows.nbytes


def test_a_shards_index_is_fetched_once_and_by_its_offset(s3, uploaded):
    s3.traffic.reset()
    dataset = open_data(f"{uploaded}/sharded.zarr", storage_options=s3.options)
    dataset.survey()
    np.testing.assert_array_equal(read_all(dataset.values, 20), X)
    asked = [request for request in s3.traffic.log if "/c/" in request.path]
    assert [request.method for request in asked] == ["GET"] * (2 + 5)
    assert not any(request.range.startswith("bytes=-") for request in asked)


def test_a_folder_on_s3_is_deleted_in_one_batch(s3):
    folder = Location(s3.url("old"), s3.options)
    for name in [*map(str, range(10)), "[0]"]:
        write_atomic(folder / name, b"x")
    write_atomic(folder.parent / "older/0", b"keep")
    s3.traffic.reset()
    folder.remove()
    assert [request.method for request in s3.traffic.log if request.method not in ("GET", "HEAD")] == [
        "POST",
        "DELETE",  # the name that fsspec would take for a pattern
    ]
    assert (folder.names(), (folder.parent / "older").names()) == ([], ["0"])
