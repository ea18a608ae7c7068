"""Reading from and writing to a local S3 server."""

import socket
from functools import partial
from io import BytesIO

import dask
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

from daskkm.errors import InputError, StoreError
from daskkm.files.locations import Location, write_atomic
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
from tests.inputs.remote.helpers import X, slow, whole_story
from tests.inputs.s3 import KEY, SECRET

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:Consolidated metadata is currently not part"),
]


@pytest.mark.parametrize("name", ["raw.zarr", "sharded.zarr/", "group.zarr", "npy/*.npy", "parquet", "x.h5"])
def test_every_format_reads_from_s3(s3, uploaded, name):
    dataset = open_data(f"{uploaded}/{name}", storage_options=s3.options)
    np.testing.assert_array_equal(read_all(dataset.values), X)
    assert dataset.values.fingerprint() == dataset.values.fingerprint()
    assert dataset.absent.count == 0
    assert SECRET not in repr([dataset, dataset.locations, dataset.description])


def test_an_open_s3_array_is_read_through_dask(s3, uploaded):
    array = zarr.open_array(f"{uploaded}/raw.zarr", mode="r", storage_options=s3.options)
    np.testing.assert_array_equal(open_data(array).values.compute(), array[:])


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


def test_zarr_on_s3_needs_no_right_to_list(s3, uploaded, stores):
    def answer(request):
        key = request.path.partition("] a/")[2]
        return None if key and (stores / key).is_file() else 403

    s3.traffic.answer = answer
    dataset = open_data(f"{uploaded}/three.zarr/x", storage_options=s3.options)
    np.testing.assert_array_equal(read_all(dataset.values), X)


def test_a_failed_listing_loses_no_shard(s3, stores):
    for day in "ab":
        s3.upload(stores / "x.npy", f"days/{day}/x.npy")
    s3.traffic.answer = lambda request: 400 if "prefix=days/b" in request.path.replace("%2F", "/") else None
    with pytest.raises(InputError, match=r"cannot read .*days/b"):
        open_data(s3.url("days/*/*.npy"), storage_options=s3.options)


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


@pytest.mark.parametrize("kind", ["npy", *slow("parquet", "zarr")])
def test_a_block_takes_one_request_for_each_file_or_chunk_and_sixteen_at_once(s3, tmp_path, kind):
    rows = table(16 * 400, 48)  # each part is larger than what is read ahead for metadata
    url = s3.upload(write_many(tmp_path, kind, rows, 16), f"many.{kind}")
    source = open_data(url, storage_options=s3.options).values
    s3.traffic.reset(gather=16)
    np.testing.assert_array_equal(source.read(0, len(rows)), rows)
    assert [request.method for request in s3.traffic.log] == ["GET"] * 16
    assert s3.traffic.gathered
    assert source.is_remote
    assert source.read_overhead_bytes(len(rows)) >= rows.nbytes


def test_the_chunks_of_hdf5_that_lie_together_share_a_request(s3, tmp_path):
    rows = table(16 * 400, 48)
    url = s3.upload(write_many(tmp_path, "h5", rows, 16), "many.h5")
    source = open_data(url, storage_options=s3.options).values
    s3.traffic.reset()
    np.testing.assert_array_equal(source.read(0, len(rows)), rows)
    assert len(s3.traffic.log) <= 2


def test_a_shards_index_is_fetched_once_and_by_its_offset(s3, uploaded):
    s3.traffic.reset()
    dataset = open_data(f"{uploaded}/sharded.zarr", storage_options=s3.options)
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
