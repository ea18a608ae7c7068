"""Chained URLs, FTP, references and the stores of other libraries."""

import base64
import json
import os
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import zarr

from daskkm.errors import InputError
from daskkm.files.locations import Location, write_atomic
from daskkm.inputs.dataset import open_data
from daskkm.outputs.folder import OutputFolder
from tests.inputs.helpers import (
    read_all,
    write_labels,
)
from tests.inputs.remote.helpers import X, slow

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:Consolidated metadata is currently not part"),
]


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


def test_an_output_behind_a_cache_lands_in_the_store(s3, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    publish_labels(f"simplecache::{s3.url('cached')}", {"s3": s3.options})
    assert Location(s3.url("cached"), s3.options).names() == ["labels.zarr", "run.json"]
    assert os.listdir() == []
    with pytest.raises(InputError, match="cannot write to"):
        publish_labels("zip://out::x.zip")


@pytest.mark.filterwarnings("ignore:The asyn(core|chat) module is deprecated:DeprecationWarning")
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


def test_references_are_read(web, stores):
    metadata = {"zarr_format": 2, "shape": [100, 6], "chunks": [50, 6], "dtype": "<f4", "order": "C"}
    references = {
        ".zgroup": '{"zarr_format": 2}',
        "x/.zarray": json.dumps({**metadata, "compressor": None, "filters": None, "fill_value": 0}),
        "x/0.0": [f"http://{web.address}/x.npy", 128, 1200],
        "x/1.0": "base64:" + base64.b64encode(X[50:].tobytes()).decode(),
    }
    options = {"fo": references, "remote_protocol": "http"}
    dataset, answers = open_data("reference://", storage_options=options), [503]
    web.traffic.answer = lambda request: answers.pop() if answers else None
    np.testing.assert_array_equal(read_all(dataset.values), X)


@pytest.mark.parametrize("library", ["obstore", "icechunk"])
def test_the_stores_of_other_libraries_are_read_through_dask(tmp_path, library):
    module = pytest.importorskip(library)
    if library == "obstore":
        store = zarr.storage.ObjectStore(module.store.LocalStore(tmp_path))
    else:
        repository = module.Repository.create(module.local_filesystem_storage(str(tmp_path)))
        store = repository.writable_session("main").store
    array = zarr.create_array(store, name="x", data=X, chunks=(50, 6))
    np.testing.assert_array_equal(open_data(array).values.compute(), X)
