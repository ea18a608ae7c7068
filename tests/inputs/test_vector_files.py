"""One message for every format that is not read, and the formats of vectors that are."""

import tracemalloc
import zipfile

import h5py
import ml_dtypes
import netCDF4
import numpy as np
import pytest
import safetensors.numpy
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

from daskkm import KMeans, open_data
from daskkm.errors import InputError, StoreError
from tests import oracle
from tests.inputs.helpers import image_cube, pixels, read_all, table

X = table()


@pytest.mark.parametrize("name", ["x.jsonl", "x.xlsx", "x.pkl", "x.mat", "x.png", "no suffix"])
def test_the_refusal_lists_the_formats_that_are_read(tmp_path, name):
    (tmp_path / name).write_bytes(b"content")
    for path in (tmp_path / name, tmp_path, tmp_path / "*"):
        with pytest.raises(InputError, match=r"read: Zarr; \.npy; Parquet; CSV and TSV; Lance; Delta; Arrow"):
            open_data(path)


def write_vectors(path, rows):
    if path.suffix.endswith("vecs"):
        path.write_bytes(b"".join(np.int32(len(row)).tobytes() + row.tobytes() for row in rows))
    else:
        path.write_bytes(np.array(rows.shape, "<u4").tobytes() + rows.tobytes())
    return path


DTYPES = {"fvecs": "f4", "bvecs": "u1", "ivecs": "i4", "fbin": "f4", "u8bin": "u1", "i8bin": "i1"}


@settings(max_examples=30)
@given(st.sampled_from(list(DTYPES)), st.integers(1, 9), st.integers(1, 99), st.integers(1, 60))
def test_benchmark_files_give_their_vectors(tmp_path_factory, suffix, width, cut, block_rows):
    folder, rows = tmp_path_factory.mktemp("vectors"), table(100, width, DTYPES[suffix])
    for number, shard in enumerate(np.split(rows, [cut])):
        write_vectors(folder / f"base-{number}.{suffix}", shard)
    np.testing.assert_array_equal(read_all(open_data(folder).values, block_rows), rows, strict=True)


@pytest.mark.parametrize("suffix", ["fvecs", "fbin"])
def test_a_benchmark_file_that_is_cut_short_is_refused(tmp_path, suffix):
    path = write_vectors(tmp_path / f"x.{suffix}", X)
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(StoreError, match=r"are not \d+ vectors of 6 values"):
        open_data(path)


def test_vectors_of_differing_lengths_are_refused(tmp_path):
    path = write_vectors(tmp_path / "x.fvecs", [X[0, :3], X[1, :1], X[2, :5]])
    with pytest.raises(StoreError, match="not all of its vectors have 3 values"):
        read_all(open_data(path).values)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.int8])
def test_safetensors(tmp_path, dtype):
    rows, path = X.astype(dtype), tmp_path / "x.safetensors"
    safetensors.numpy.save_file({"embeddings": rows, "ids": np.arange(100) * 3, "w": X[:, 0].copy()}, path)
    dataset = open_data(path, weights="w")
    expected = rows.astype(np.float32) if dtype is ml_dtypes.bfloat16 else rows
    np.testing.assert_array_equal(read_all(dataset.values), expected, strict=True)
    np.testing.assert_array_equal(read_all(dataset.weights), X[:, :1])
    assert dataset.row_columns.read(1, 3)["id"].to_pylist() == [3, 6]
    path.write_bytes(path.read_bytes()[:-2])
    with pytest.raises(StoreError, match="does not fit its place"):
        open_data(path)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_dense_npz(tmp_path, save):
    names = np.array([f"doc {row}" for row in range(100)])
    save(tmp_path / "x.npz", train=X, test=np.asfortranarray(X[::-1]), name=names, odd=np.array([{}] * 100))
    with pytest.raises(InputError, match=r"several arrays: 'train', 'test'.*--array"):
        open_data(tmp_path / "x.npz")
    datasets = [open_data(tmp_path / "x.npz", array=name, ids="name") for name in ("train", "test")]
    for dataset, rows in zip(datasets, (X, X[::-1]), strict=True):
        np.testing.assert_array_equal(read_all(dataset.values), rows, strict=True)
        assert dataset.row_columns.read(0, 100)["id"].to_pylist() == names.tolist()
    assert datasets[0].values.fingerprint() != datasets[1].values.fingerprint()
    with pytest.raises(InputError, match="pickled"):
        open_data(tmp_path / "x.npz", array="train", keep="odd")


@pytest.mark.parametrize("is_sparse", [False, True])
def test_an_unused_member_of_an_npz_is_not_inflated(tmp_path, is_sparse):
    path = tmp_path / "x.npz"
    scipy.sparse.save_npz(path, scipy.sparse.csr_array(X)) if is_sparse else np.savez(path, x=X)
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive, archive.open("big.npy", "w") as member:
        np.save(member, np.zeros(2**26, np.uint8))
    open_data(path)  # so that no import counts
    tracemalloc.start()
    rows = open_data(path).values.read(0, 100)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(rows.toarray() if is_sparse else rows, X)
    assert peak < 2**23


def test_a_cube_or_variables_in_an_npz_are_refused(tmp_path):
    np.savez(tmp_path / "x.npz", cube=image_cube().values, a=X[:, 0], b=X[:, 1])
    with pytest.raises(InputError, match="save a cube as Zarr or HDF5"):
        open_data(tmp_path / "x.npz", feature_dim="dim_0")
    with pytest.raises(InputError, match="read only as one array"):
        open_data(tmp_path / "x.npz", variables=["b", "a"])


@pytest.mark.parametrize("suffix", ["h5", "npy", "csv", "npz"])
@pytest.mark.parametrize("count", [1, 2])
def test_the_file_of_each_row_can_be_kept(tmp_path, suffix, count):
    paths = [tmp_path / f"{number}.{suffix}" for number in range(count)]
    for path in paths:
        if suffix == "h5":
            with h5py.File(path, "w") as file:
                file["x"] = X
        else:
            {"npy": np.save, "npz": np.savez, "csv": np.savetxt}[suffix](path, X)
    for data in (tmp_path, paths):
        found = open_data(data, keep="file", columns=slice(2)).row_columns.read(0, 100 * count)["file"]
        assert found.to_pylist() == [str(path) for path in paths for _ in X]


def test_one_hdf5_file_for_each_slide(tmp_path, command):
    coords = np.arange(200).reshape(100, 2)
    (tmp_path / "slides").mkdir()
    for number, part in zip((2, 10, 11), np.split(np.arange(100), [30, 31]), strict=True):
        with h5py.File(tmp_path / f"slides/slide-{number}.h5", "w") as file:
            file["features"], file["coords"] = X[part], coords[part]
    with pytest.raises(InputError, match="several arrays: 'coords', 'features'"):
        open_data(tmp_path / "slides")
    dataset = open_data(tmp_path / "slides", array="features", keep=["file", "coords"])
    np.testing.assert_array_equal(read_all(dataset.values), X, strict=True)
    model = KMeans(3, random_state=0).fit(dataset)
    found = model.predict_frame(dataset).compute()
    np.testing.assert_array_equal(found["label"], oracle.assign(X, model.cluster_centers_)[0])
    np.testing.assert_array_equal(np.stack(found["coords"]), coords)
    assert found["file"][29:32].tolist() == [f"{tmp_path}/slides/slide-{number}.h5" for number in (2, 10, 11)]
    command(
        "fit", "slides/*.h5", "--array", "features", "--keep", "coords,file", "-k", 3, "-o", "out"
    ).succeeded()
    with h5py.File(tmp_path / "slides/slide-12.h5", "w") as file:
        file["features"] = X[:, :5]
    with pytest.raises(InputError, match=r"slide-12\.h5 has 5 features"):
        open_data(tmp_path / "slides", array="features")


@pytest.mark.parametrize("form", ["NETCDF3_CLASSIC", "NETCDF3_64BIT"])
def test_netcdf_3(tmp_path, form):
    cube = image_cube().assign_coords(band=["red", "green", "nir"], spatial_ref=((), np.int32(0), {"a": "b"}))
    packing = {"dtype": "int16", "scale_factor": 0.01, "_FillValue": -1}
    cube.where(cube > 3).to_netcdf(
        tmp_path / "x.nc", format=form, encoding={"scene": packing}, unlimited_dims="band"
    )
    with netCDF4.Dataset(tmp_path / "x.nc") as file:
        expected = pixels(cube.copy(data=file["scene"][...].filled(np.nan)))
    dataset = open_data(tmp_path / "x.nc")
    assert np.isnan(expected).any()
    np.testing.assert_array_equal(read_all(dataset.values), expected)
    assert dataset.feature_names == ("red", "green", "nir")
    assert dataset.cube.coords["y"].values.tolist() == cube.y.values.tolist()
