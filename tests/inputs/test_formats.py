"""Every format through ``KMeans``, in this process and on workers."""

import shutil

import dask.array as da
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

from daskkm import KMeans, open_data, start_cluster
from daskkm.errors import InputError, StoreError
from tests import oracle
from tests.inputs.helpers import image_cube, list_column, write_parquet

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata is currently not part")

HEIGHT, WIDTH = 160, 128
RNG = np.random.default_rng(0)
X = (RNG.normal(size=(HEIGHT * WIDTH, 4)) + 3 * RNG.integers(0, 2, (HEIGHT * WIDTH, 4))).astype("float32")
NAMES = ["a", "b", "c", "d"]
CUBE = xr.DataArray(
    X.reshape(HEIGHT, WIDTH, 4), dims=("y", "x", "band"), coords={"band": NAMES}, name="scene"
)


def fit(data, **options):
    return KMeans(9, max_iter=5, random_state=0, backend="cpu", **options).fit(data)


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("formats") / "mes données [été]"
    zarr.create_array(folder / "v3.zarr", data=X, chunks=(1024, 4), shards=(4096, 4))
    zarr.create_array(folder / "v2.zarr", data=X, chunks=(16384, 3), zarr_format=2)
    zarr.create_group(folder / "group.zarr").create_array("deep/x", data=X)
    np.save(folder / "x.npy", X)
    (folder / "npy").mkdir()
    for number, rows in zip([1, 2, 10, 11], np.split(X, [3000, 3000, 15000]), strict=True):
        np.save(folder / f"npy/part-{number}.npy", np.asfortranarray(rows))
        write_parquet(folder / f"lists/part-{number}.parquet", {"v": list_column(rows, "list")})
    write_parquet(folder / "fixed.parquet", {"v": list_column(X)}, row_group_size=5000)
    pd.DataFrame(X, columns=NAMES).to_parquet(folder / "columns.parquet")
    with h5py.File(folder / "x.h5", "w") as file:
        file.create_dataset("x", data=X, chunks=(2048, 4), compression="gzip")
    CUBE.drop_vars("band").transpose("band", ...).chunk(band=1, y=32, x=50).to_zarr(folder / "cube.zarr")
    CUBE.to_dataset("band").to_zarr(folder / "variables.zarr")
    stored = [
        "v3.zarr",
        "v2.zarr",
        "group.zarr",
        "x.npy",
        "npy",
        "npy/*.npy",
        "lists",
        "fixed.parquet",
        "x.h5",
    ]
    return {
        **{name: str(folder / name) for name in [*stored, "cube.zarr"]},
        "columns": open_data(folder / "columns.parquet", columns=NAMES),
        "variables": open_data(folder / "variables.zarr", variables=NAMES),
        "zarr object": zarr.open_array(folder / "v3.zarr"),
        "frame": pd.DataFrame(X),
        "cube": CUBE,
        "dask": da.from_array(X, chunks=(8192, 2)),
        "dask cube": CUBE.chunk(y=64, x=50),
    }


@pytest.fixture(scope="module")
def expected():
    model = fit(X)
    np.testing.assert_array_equal(model.labels_, oracle.assign(X, model.cluster_centers_)[0])
    return model


def check_all(inputs, expected):
    for name, data in inputs.items():
        model = fit(data)
        np.testing.assert_array_equal(model.cluster_centers_, expected.cluster_centers_, name, strict=True)
        np.testing.assert_array_equal(np.asarray(model.labels_).ravel(), expected.labels_, name)
        is_cube = "cube" in name or name == "variables"
        assert model.labels_.shape == ((HEIGHT, WIDTH) if is_cube else (len(X),)), name
        labels = model.labels_.data if is_cube else model.labels_
        assert isinstance(labels, np.ndarray if name in ("frame", "cube") else da.Array), name


def test_every_format_gives_the_same_bits(inputs, expected):
    check_all(inputs, expected)


@pytest.mark.slow
def test_every_format_gives_the_same_bits_on_workers(inputs, expected):
    with start_cluster({"kind": "local", "workers": 2, "threads": 1}):
        check_all(inputs, expected)


def test_nodata_pixels_get_no_cluster(tmp_path):
    cube = image_cube("int16").assign_attrs(_FillValue=-9999)
    cube[:, 2, :3] = -9999
    cube.to_zarr(tmp_path / "cube.zarr")
    for data in (cube, tmp_path / "cube.zarr"):
        model = fit(data, nan_policy="omit")
        assert np.argwhere(model.labels_.values == -1).tolist() == [[2, 0], [2, 1], [2, 2]]
        assert model.cluster_centers_.min() > 0
        assert model.labels_.x.values.tolist() == cube.x.values.tolist()
        with pytest.raises(InputError, match="row 14"):
            fit(data)


@pytest.mark.parametrize("name", ["v3.zarr", "npy", "lists"])
def test_labels_of_a_deleted_store_are_an_error(inputs, tmp_path, name):
    model = fit(shutil.copytree(inputs[name], tmp_path / name))
    shutil.rmtree(tmp_path / name)
    with pytest.raises(StoreError, match="vanished"):
        model.labels_.compute()
