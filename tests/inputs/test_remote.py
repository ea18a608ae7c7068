import socket
import threading
import traceback
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO
from pathlib import Path

import dask
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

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

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata is currently not part")
X = table()


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(failures, "RETRY_DELAYS", (0.001,) * len(failures.RETRY_DELAYS))


@pytest.fixture
def s3(s3_server):  # noqa: F811
    return s3_server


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


class RangeHandler(SimpleHTTPRequestHandler):
    """Serves byte ranges as a web server does, or fails with the server's ``status``."""

    def do_GET(self):
        file = Path(self.translate_path(self.path))
        if self.server.status or not file.is_file():
            return self.send_error(self.server.status or 404)
        content = file.read_bytes()
        first, _, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
        content = content[int(first) : int(last or len(content)) + 1] if first else content[-int(last) :]
        self.send_response(206 if "Range" in self.headers else 200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def web(stores):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(RangeHandler, directory=stores)) as server:
        server.status, server.address = None, f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    "name", ["raw.zarr", "sharded.zarr", "group.zarr", "x.parquet?sig=1", "x.npy", "x.h5"]
)
def test_every_format_reads_from_a_web_server(web, name):
    np.testing.assert_array_equal(read_all(open_data(f"http://{web.address}/{name}").values), X)


@pytest.mark.parametrize("name", ["x.npy", "x.parquet", "x.h5"])
def test_a_failing_server_may_be_retried_and_leaks_no_signature(web, name):
    password, signature = "open-sesame", "0123abcd"
    dataset = open_data(f"http://me:{password}@{web.address}/{name}?signature={signature}")
    web.status = 503
    for call in (dataset.values.fingerprint, lambda: dataset.values.read(0, 10)):
        with pytest.raises(ConnectionError) as failure:
            call()
        for secret in (password, signature):
            assert secret not in whole_story(failure) + repr(dataset)
    web.status = None
    np.testing.assert_array_equal(dataset.values.read(0, 10), X[:10])
