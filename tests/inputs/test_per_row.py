"""Weights and ids that come from another file or library than the rows."""

from datetime import datetime

import anndata
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
import xarray as xr

from daskkm.errors import InputError
from daskkm.inputs.dataset import open_data
from tests.inputs.helpers import image_cube, list_column, read_all, table

CUBE = image_cube()
WEIGHTS = CUBE.isel(band=0, drop=True).rename("w")
X = table(6, 2)


def ids_of(dataset):
    return dataset.row_columns.read(0, dataset.values.shape[0])["id"].to_pylist()


def test_stored_weights_are_checked_under_other_dimension_names(tmp_path):
    renamed = WEIGHTS.rename(y="lat", x="lon")
    renamed.to_netcdf(tmp_path / "same.nc", engine="h5netcdf")
    renamed.sortby("lat").to_netcdf(tmp_path / "flipped.nc", engine="h5netcdf")
    renamed.assign_coords(lat=np.arange(9.0) + 50).to_netcdf(tmp_path / "other.nc", engine="h5netcdf")
    found = open_data(CUBE, weights=tmp_path / "same.nc").weights
    np.testing.assert_array_equal(read_all(found)[:, 0], WEIGHTS.values.ravel())
    with pytest.raises(InputError, match=r"'lat' of .*flipped.nc does not match"):
        open_data(CUBE, weights=tmp_path / "flipped.nc")
    with pytest.raises(InputError, match=r"'lat' of .* does not match"):
        open_data(CUBE, weights=tmp_path / "other.nc")


def test_weights_stacked_in_another_order_is_refused():
    def stacked(array, *dims):
        return array.stack(pixel=dims).reset_index("pixel")

    rows = stacked(CUBE, "y", "x")
    open_data(rows, weights=stacked(WEIGHTS, "y", "x"))
    for held in (rows, rows.chunk(pixel=20)):
        with pytest.raises(InputError, match=r"the coordinate '[xy]' of the DataArray differs"):
            open_data(held, weights=stacked(WEIGHTS, "x", "y"))


def test_npy_weights_of_another_shape_is_refused(tmp_path):
    path, values = tmp_path / "w.npy", WEIGHTS.values
    for fitting in (values, values[None], values.ravel(), values.reshape(-1, 1)):
        np.save(path, fitting)
        np.testing.assert_array_equal(read_all(open_data(CUBE, weights=path).weights)[:, 0], values.ravel())
    np.save(path, values.T.copy())
    with pytest.raises(InputError, match=r"shape \(7, 9\), but the rows \(9, 7\)"):
        open_data(CUBE, weights=path)
    with pytest.raises(InputError, match=r"shape \(7, 9\), but the rows \(63,\)"):
        open_data(table(63), weights=path)


def test_the_row_sums_of_a_sparse_matrix_are_weights():
    matrix = scipy.sparse.csr_matrix(X)
    found = open_data(matrix, weights=matrix.sum(axis=1)).weights
    np.testing.assert_array_equal(read_all(found)[:, 0], X.sum(axis=1))


@pytest.mark.parametrize("kind", ["Int64", "category"])
@pytest.mark.parametrize("stored", [False, True])
def test_an_obs_column_with_a_gap_cannot_be_ids(tmp_path, kind, stored):
    keys = [2**60 + at for at in range(6)]
    columns = {"whole": keys, "gap": [*keys[:5], None]}
    obs = pd.DataFrame({name: pd.array(each, "Int64") for name, each in columns.items()}, list("abcdef"))
    cells = anndata.AnnData(X, obs.astype(kind))
    if stored:
        cells.write_h5ad(tmp_path / "x.h5ad")
        cells = tmp_path / "x.h5ad"
    assert ids_of(open_data(cells, ids="whole")) == keys
    with pytest.raises(InputError, match="has a null"):
        open_data(cells, ids="gap")


def test_packed_ids_are_unpacked(tmp_path):
    depths = np.arange(6) / 2 + 10
    data = xr.Dataset({"x": (("row", "feature"), X), "depth": ("row", depths)})
    packing = {"dtype": "int16", "scale_factor": 0.5, "add_offset": 10.0, "_FillValue": -1}
    data.to_netcdf(tmp_path / "x.nc", engine="h5netcdf", encoding={"depth": packing})
    assert ids_of(open_data(tmp_path / "x.nc", ids="depth")) == depths.tolist()
    assert ids_of(open_data(tmp_path / "x.nc", ids="depth", decode=False)) == list(range(6))


@pytest.mark.parametrize("kind", ["U", "S", "O"])
def test_a_dask_array_of_text_serves_as_ids(kind):
    ids = np.array(list("abcdef")).astype(kind)
    assert ids_of(open_data(X, ids=da.from_array(ids, chunks=4))) == ids.tolist()


@pytest.mark.parametrize("role", ["ids", "weights"])
def test_a_frame_of_one_column_does_not_pass_by_the_checks_of_a_series(role):
    frame = pd.DataFrame({"key": range(6)})
    with pytest.raises(InputError, match="persist"):
        open_data(X, **{role: dd.from_pandas(frame, 2).shuffle("key")})
    with pytest.raises(InputError, match="must have one column"):
        open_data(X, **{role: frame.assign(other=1)})


@pytest.mark.parametrize("role", ["ids", "weights"])
def test_a_packed_dataarray_is_refused(role):
    counts = WEIGHTS.astype("int16")
    open_data(CUBE, **{role: counts.assign_attrs(scale_factor=1.0, add_offset=0.0)})  # as from rioxarray
    with pytest.raises(InputError, match="DataArray has a scale_factor"):
        open_data(CUBE, **{role: counts.assign_attrs(add_offset=100.0)})
    found = getattr(open_data(CUBE, decode=True, **{role: counts.assign_attrs(add_offset=100.0)}), role)
    np.testing.assert_array_equal(read_all(found)[:, 0], counts.values.ravel() + 100)


def test_int96_times_keep_their_years_and_their_nanoseconds(tmp_path):
    far = [datetime(year, 12, 31, microsecond=7) for year in (1, 1600, 2000, 2263, 3000, 9999)]
    fine = pd.date_range("2020", periods=6, freq="ns")
    for columns in (pa.table({"t": far}), pa.table(pd.DataFrame({"t": fine}))):
        pq.write_table(columns.append_column("x", list_column(X)), tmp_path / "x.parquet", flavor="spark")
        found = open_data(tmp_path / "x.parquet", ids="t", keep="t").row_columns.read(0, 6)
        assert found["id"] == found["t"] == columns["t"]


@pytest.mark.parametrize("engine", ["netcdf4", "h5netcdf"])
def test_rows_of_characters_are_ids_and_kept_text_through_xarray(tmp_path, engine):
    names = ["a", "bcd", "é", "e f", "g", "h"]
    data = xr.Dataset({"x": (("row", "feature"), X), "id": ("row", np.char.encode(names))})
    data.to_netcdf(tmp_path / "x.nc", engine=engine)
    with pytest.raises(InputError, match=r"'id' cannot be the ids.*xarray\.open_dataset.*--no-ids"):
        open_data(tmp_path / "x.nc")
    with xr.open_dataset(tmp_path / "x.nc") as opened:
        assert ids_of(open_data(opened)) == [name.encode() for name in names]


def test_a_kept_obs_column_of_booleans_stays_boolean(tmp_path):
    anndata.AnnData(X, pd.DataFrame({"b": X[:, 0] > 50}, list("abcdef"))).write_h5ad(tmp_path / "x.h5ad")
    assert open_data(tmp_path / "x.h5ad", keep="b").row_columns.read(0, 6)["b"] == pa.chunked_array(
        [X[:, 0] > 50]
    )


def test_weights_of_one_band_as_rasterio_reads_them():
    found = open_data(CUBE, weights=WEIGHTS.values[None]).weights
    np.testing.assert_array_equal(read_all(found)[:, 0], WEIGHTS.values.ravel())


@pytest.mark.parametrize("role", ["keep", "ids", "weights"])
def test_a_derived_variable_that_inherited_a_scale(role):
    band = WEIGHTS.astype("uint16").assign_attrs(scale_factor=1e-4)
    data = xr.Dataset({"band": WEIGHTS, "ratio": band.copy(data=WEIGHTS.values), "count": band.copy()})
    with pytest.raises(InputError, match=r"'ratio'\) has a scale_factor"):
        open_data(data, variables="band", **{role: "ratio"})
    with pytest.raises(InputError, match=r"'count'\) has a scale_factor"):
        open_data(data, variables="band", **{role: "count"})


def test_a_collection_of_anndata_objects_is_refused():
    parts = [anndata.AnnData(X, pd.DataFrame(index=list(names))) for names in ("abcdef", "ghijkl")]
    with pytest.raises(InputError, match=r"anndata\.concat"):
        open_data(anndata.experimental.AnnCollection(parts))
