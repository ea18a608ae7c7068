"""A checkpoint holds its input's fingerprint, so these must stay what version 0.1.0 computed."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr

from daskkm import open_data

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
    "polars": lambda: open_data(pl.from_pandas(FRAME)).values,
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
    "polars": "5e9b17ed8102e28e1365141ff9d732fd",
    "arrow": "5e9b17ed8102e28e1365141ff9d732fd",
    "cube": "40acaba63acbf4616375c7d92f5e094c",
    "packed cube": "f09bb3ca0180033db055ed48d8ded8d1",
}


@pytest.mark.parametrize("name", SOURCES)
def test_a_fingerprint_is_the_released_one(name):
    assert SOURCES[name]().fingerprint() == RELEASED[name]
