"""The same rows in every format, on disk, on S3 and on a web server."""

import h5py
import numpy as np
import pytest
import zarr

from daskkm.files import failures
from tests.inputs.helpers import (
    list_column,
    write_parquet,
)
from tests.inputs.remote.helpers import X
from tests.inputs.s3 import s3_server  # noqa: F401
from tests.inputs.web import serving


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


@pytest.fixture
def web(stores):
    with serving(stores) as server:
        yield server
