import pickle
import subprocess
import sys
import tracemalloc

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import zarr

from daskkm.errors import InputError
from daskkm.inputs.arrays import ArraySource
from daskkm.inputs.dataset import open_data
from tests.inputs.helpers import read_all, table

X = table()


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (X, X),
        (np.asfortranarray(X), X),
        (X[::-2, ::2], X[::-2, ::2]),
        (X.astype(">f4"), X),
        (X.astype("float16"), X.astype("float16")),
        (X > 50, (X > 50).astype("uint8")),
        (X.tolist(), X.astype("float64")),
        (X.astype(object), X.astype("float64")),
        (np.frombuffer(b"." + X.tobytes(), "float32", offset=1).reshape(X.shape), X),
        (np.ma.masked_greater(X.astype("int16"), 90), np.where(X >= 91, np.nan, np.floor(X))),
        (pd.DataFrame(X), X),
    ],
)
def test_any_array_gives_its_rows(data, expected):
    dataset = open_data(data)
    assert dataset.in_memory
    assert not dataset.on_device
    np.testing.assert_array_equal(read_all(dataset.values), expected, strict=True)
    assert dataset.values.read(0, 5).flags.aligned


def test_a_plain_block_is_a_view(tmp_path):
    np.save(tmp_path / "x.npy", X)
    for array in (X, np.load(tmp_path / "x.npy", mmap_mode="r")):
        assert np.shares_memory(open_data(array).values.read(10, 20), array)


@pytest.mark.parametrize("convert", [np.asfortranarray, lambda x: x.astype(">f8"), pd.DataFrame])
def test_an_array_is_never_copied_whole(convert):
    data = convert(np.ones((200_000, 8)))
    tracemalloc.start()
    source = open_data(data).values
    source.fingerprint()
    source.read(0, 1000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1_000_000


class DeviceArray:
    """Offers what a CuPy array does, and like one refuses to become a NumPy array."""

    __cuda_array_interface__ = True

    def __init__(self, array):
        self.array = array
        self.shape, self.ndim, self.dtype, self.flags = array.shape, array.ndim, array.dtype, array.flags

    def __array__(self, *args, **kwargs):
        raise TypeError("implicit conversion")

    def __getitem__(self, key):
        return DeviceArray(self.array[key])

    def copy(self, order):
        return DeviceArray(self.array.copy(order))

    def get(self):
        return self.array


def test_a_device_array_stays_on_the_device():
    dataset = open_data(DeviceArray(X), weights=DeviceArray(X[:, 0]))
    assert dataset.on_device
    assert np.shares_memory(dataset.values.read(5, 9).array, X)
    weights = dataset.weights.read(5, 9)
    assert weights.flags.c_contiguous
    np.testing.assert_array_equal(weights.array, X[5:9, :1])
    assert dataset.values.fingerprint() == ArraySource(X).fingerprint()


def test_the_fingerprint_follows_values_and_not_layout():
    assert ArraySource(X).fingerprint() == ArraySource(np.asfortranarray(X)).fingerprint()
    assert ArraySource(X).fingerprint() != ArraySource(X + 1).fingerprint()


def test_a_frame_gives_names_weights_and_ids():
    frame = pd.DataFrame(
        {"a": [1, 2], "b": pd.array([3, None], "Int64"), "c": [True, False], "w": [1, 4], "key": ["p", "q"]}
    )
    dataset = open_data(frame, weights="w", ids="key")
    assert dataset.feature_names == ("a", "b", "c")
    np.testing.assert_array_equal(read_all(dataset.values), [[1, 3, 1], [2, np.nan, 0]])
    assert read_all(dataset.weights).tolist() == [[1], [4]]
    assert read_all(dataset.ids).tolist() == [["p"], ["q"]]
    assert read_all(open_data(frame, columns=["w", "a"]).values).tolist() == [[1, 1], [4, 2]]
    with pytest.raises(InputError, match="column 'key' of the data frame holds"):
        open_data(frame)


def test_a_dask_array_passes_through_without_being_computed():
    def explode(block):
        raise AssertionError("computed")

    lazy = da.from_array(X, chunks=10).map_blocks(explode, meta=X[:0])
    filtered = lazy[lazy[:, 0] > 50]
    dataset = open_data(filtered, weights=filtered[:, 0])
    assert dataset.values is filtered
    assert not dataset.in_memory
    assert open_data(lazy > 0).values.dtype == np.uint8


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (X[0], {}, "Reshape your data"),
        (X[None], {}, r"must be 2-D .* \(1, 100, 6\)"),
        (X[:0], {}, "0 sample"),
        (X[:, :0], {}, "0 feature"),
        (da.from_array(X)[:, da.from_array(X[0]) > 50], {}, "unknown number of features"),
        (None, {}, "must be 2-D"),
        (X.astype(complex), {}, "Complex"),
        (X.astype(str), {}, "needs integers"),
        (X.astype("datetime64[s]"), {}, "needs integers"),
        ([[1, 2], [3]], {}, "not an array of numbers"),
        (["a.npy", "b.npy"], {}, "a.npy does not exist"),
        (X, {"weights": scipy.sparse.csr_array(X[:, :1])}, "only rows may be sparse"),
        (X, {"weights": np.ones(99)}, "99 weights for 100 rows"),
        (X, {"weights": X}, r"has shape \(100, 6\), but the rows \(100,\)"),
        (X, {"weights": np.array(["a"] * 100)}, "needs integers"),
        (X, {"columns": ["a"]}, "'columns' does not apply"),
        (X, {"nodata": "none"}, "must be a number"),
        ("", {}, "empty"),
    ],
)
def test_bad_input_is_refused_in_one_line(data, options, message):
    with pytest.raises(InputError, match=message) as refusal:
        open_data(data, **options)
    assert "\n" not in str(refusal.value)


def test_weights_come_from_a_number_an_array_or_a_path(tmp_path):
    np.save(tmp_path / "w.npy", np.full(100, 2))
    for weights in (2, [2] * 100, tmp_path / "w.npy", str(tmp_path / "w.npy")):
        assert read_all(open_data(X).with_weights(weights).weights).tolist() == [[2]] * 100


def test_nodata_is_rounded_as_the_array_rounded_it():
    assert open_data(X, nodata=-9999.9).nodata == float(np.float32(-9999.9))
    assert open_data(X, nodata=np.nan).nodata is None


def test_a_worker_reads_plain_zarr_without_any_heavy_import(tmp_path):
    zarr.create_array(tmp_path / "x.zarr", data=X, chunks=(10, 6))
    script = """
import pickle, sys
pickle.load(sys.stdin.buffer).read(0, 100)
print(*{"zarr", "dask", "xarray", "pandas", "pyarrow", "h5py", "fsspec"} & set(sys.modules))
"""
    source = pickle.dumps(open_data(tmp_path / "x.zarr").values)
    run = subprocess.run([sys.executable, "-c", script], input=source, capture_output=True, check=True)
    assert run.stdout.split() == []


@pytest.mark.parametrize("hold", [list, lambda rows: pd.Series(list(rows))])
def test_masked_rows_keep_their_masks(hold):
    rows = np.ma.masked_equal(np.array([[1, -99], [3, 4], [-99, 6]], "int16"), -99)
    np.testing.assert_array_equal(read_all(open_data(hold(rows)).values), [[1, np.nan], [3, 4], [np.nan, 6]])


@pytest.mark.parametrize("ids", [[2**60, 2**60 + 1], ["01", "1"]])
def test_ids_in_a_masked_array_keep_their_values(ids):
    assert open_data(X[:2], ids=np.ma.array(ids)).row_columns.read(0, 2)["id"].to_pylist() == ids
    with pytest.raises(InputError, match="has a null in column 'ids'"):
        open_data(X[:2], ids=np.ma.array(ids, mask=[False, True]))


@pytest.mark.parametrize("hold", [pd.array, pd.Index, pd.Series, lambda ids, dtype: ids])
def test_a_null_among_nullable_ids_is_refused(hold):
    with pytest.raises(InputError, match="null"):
        open_data(X[:3], ids=hold([2**60, 2**60 + 1, None], dtype="Int64")).row_columns.read(0, 3)
