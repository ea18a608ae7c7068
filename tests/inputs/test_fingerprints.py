"""A checkpoint holds its input's fingerprint, so these must stay what version 0.1.0 computed."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr

from daskkm import open_data
from daskkm.engine.arrays.chunks import Chunked
from daskkm.inputs.arrays import released_name

X = (np.arange(30_000).reshape(-1, 3) % 997).astype("float32")
FRAME = pd.DataFrame({"a": X[:, 0], "b": X[:, 1].astype("int64"), "w": X[:, 2]})
CUBE = xr.DataArray(X.astype("int16").reshape(100, 100, 3), dims=("y", "x", "band"))
SOURCES = {
    "numpy": lambda: open_data(X).values,
    "pandas": lambda: open_data(FRAME).values,
    "nullable": lambda: open_data(FRAME.astype("Int32").mask(FRAME > 900)).values,
    "vectors": lambda: open_data(pd.DataFrame({"v": list(X)})).values,
    "weights by name": lambda: open_data(FRAME, weights="w").weights,
    "weights in a series": lambda: open_data(X, weights=FRAME.b).weights,
    "objects": lambda: open_data(FRAME.astype("int64").astype(object)).values,
    "boolean objects": lambda: open_data((FRAME > 500).astype(object)).values,
    "boolean weights": lambda: open_data(X, weights=FRAME.b > 500).weights,
    "boolean polars": lambda: open_data(pl.from_pandas(FRAME > 500)).values,
    "polars": lambda: open_data(pl.from_pandas(FRAME)).values,
    "polars vectors": lambda: open_data(pl.Series(X)).values,
    "arrow": lambda: open_data(pa.table(FRAME)).values,
    "cube": lambda: open_data(CUBE.assign_attrs(nodata=5)).values,
    "packed cube": lambda: (
        open_data(CUBE.assign_attrs(scale_factor=0.5, _FillValue=7, nodatavals=(0, 0, 0))).values
    ),
}
RELEASED = {
    "numpy": "00939daf8b1700ea9ee19f89d7f26c95",
    "pandas": "1a38e3513e6d0de3821735ae19d05e0a",
    "nullable": "30aefc0bdc401974643066c672f09f10",
    "vectors": "329687c1f1ed6884048d419b18b30396",
    "weights by name": "1e7370a3c9b0d582d97be820fe20455e",
    "weights in a series": "8723b0e35335a5cfaa5b9bba398dd0ac",
    "objects": "6bb1903bbafe58e8bae2efec01cea3a8",
    "boolean objects": "b0b33b211cb6321337218ba066d32310",
    "boolean weights": "bda5f38227cfb45f59da4865f7872d1d",
    "boolean polars": "de46440556eba545e8a2b1d0616a607b",
    "polars": "5e9b17ed8102e28e1365141ff9d732fd",
    "polars vectors": "00939daf8b1700ea9ee19f89d7f26c95",
    "arrow": "5e9b17ed8102e28e1365141ff9d732fd",
    "cube": "40acaba63acbf4616375c7d92f5e094c",
    "packed cube": "f09bb3ca0180033db055ed48d8ded8d1",
}


@pytest.mark.parametrize("name", SOURCES)
def test_a_fingerprint_is_the_released_one(name):
    assert SOURCES[name]().fingerprint() == RELEASED[name]


def test_a_dask_input_is_named_after_its_released_form():
    frame, flags = dd.from_pandas(FRAME, npartitions=3), da.from_array(X > 500)
    dataset = open_data(frame, weights=frame.b)
    assert released_name(dataset.values) == frame.to_dask_array().name != dataset.values.name
    assert released_name(dataset.weights) == frame.b.to_dask_array().name
    assert released_name(open_data(flags).values) == flags.astype("uint8").name
    np.testing.assert_array_equal(dataset.values.compute(), X)
    assert open_data(frame, columns=["w", "b", "a"]).values.name != dataset.values.name


@pytest.mark.parametrize(("dtype", "width"), [(">f4", 3), ("<f4", 2)])
def test_the_fingerprint_of_a_dask_array_is_the_released_one(dtype, width):
    array = da.from_array(X.astype(dtype), chunks=(5000, width))
    released = array.astype("float32").rechunk({1: -1})
    assert Chunked(open_data(array).values).fingerprint() == f"{released.name}:{X.shape}"
