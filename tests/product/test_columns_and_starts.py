"""Kept columns, the nearest centres, the table of clusters, and starts from earlier work."""

import datetime
import decimal
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray as xr

from daskkm import load_model
from tests import oracle
from tests.product.commands import centers, labels, names_in, record


@pytest.fixture
def table(command, rows):
    names = [f"doc {row}" for row in range(len(rows))]
    frame = pd.DataFrame(rows, columns=list("abcde")).assign(id=names, text=[f"<b>{n}</b>" for n in names])
    frame.assign(label=np.arange(len(rows)) % 7).to_parquet("table.parquet", row_group_size=700)
    return frame


def test_kept_columns_and_clusters(command, table, rows):
    fit = ("fit", "table.parquet", "-k", 4, "--columns", "a,b,c,d,e", "--keep", "text,label", "--seed", 0)
    command(*fit, "-o", "zarr").succeeded()
    command(*fit, "-o", "out", "--label-format", "parquet").succeeded()
    written = pd.read_parquet("out/labels.parquet")
    assert list(written) == ["id", "label", "distance", "text", "label_input"]
    assert written["text"].tolist() == table["text"].tolist()
    assert written["label_input"].tolist() == [row % 7 for row in range(3000)]
    group = xr.open_zarr("zarr/labels.zarr")
    assert set(group.data_vars) == {"labels", "distances", "text", "label_input"}
    assert group.text.values.tolist() == table["text"].tolist()

    expected, squared = oracle.assign(rows, centers("out"))
    clusters = pd.read_parquet("out/clusters.parquet")
    np.testing.assert_array_equal(clusters["size"], np.bincount(expected))
    np.testing.assert_allclose(clusters["inertia"], np.bincount(expected, squared), rtol=1e-9)
    np.testing.assert_array_equal(clusters[list("abcde")], centers("out"))
    for label, cluster in clusters.iterrows():
        by_distance = table["id"][expected == label].to_numpy()[np.argsort(squared[expected == label])]
        assert (cluster["nearest_ids"][0], cluster["farthest_ids"][0]) == (by_distance[0], by_distance[-1])
    command(*fit[:6], "--keep", "text", "--seed", 0, "-o", "zarr", "--resume").refused("its keep is")


def test_kept_columns_of_every_type_reach_both_formats(command):
    moment = datetime.datetime(2024, 5, 1, 12)
    kept = {
        "count": pa.array([2**62 + 1, None, 3]),
        "share": pa.array([0.5, None, 1.5], pa.float32()),
        "flag": pa.array([True, None, False]),
        "price/kg": pa.array([decimal.Decimal("1.10"), None, decimal.Decimal("2.00")]),
        "..": pa.array(["é", None, ""]).dictionary_encode(),
        "labels": pa.array([b"\0", b"a", b""]),
        "at": pa.array([moment, None, moment], pa.timestamp("us", "UTC")),
        "day": pa.array([moment.date(), None, moment.date()]),
        "tags": pa.array([["a", "b"], [], ["c"]]),
    }
    pq.write_table(pa.table({"x": [0.0, 1.0, 9.0], **kept}), "in.parquet")
    fit = ("fit", "in.parquet", "-k", 2, "--columns", "x", "--keep", ",".join(kept))
    command(*fit, "-o", "parquet", "--label-format", "parquet").succeeded()
    assert (
        pq.read_table("parquet/labels.parquet").select(list(kept)).to_pydict() == pa.table(kept).to_pydict()
    )

    command(*fit, "-o", "zarr").succeeded()
    group = xr.open_zarr("zarr/labels.zarr").load()
    lists = {name: group[name].values.tolist() for name in group}
    assert (lists["count"], lists["flag"]) == ([2**62 + 1, 0, 3], [True, False, False])
    assert (lists["price_kg"], lists["_."]) == (["1.10", "", "2.00"], ["é", "", ""])
    assert lists["labels_input"] == [b"\0", b"a", b""]
    assert list(map(json.loads, lists["tags"])) == [["a", "b"], [], ["c"]]
    np.testing.assert_array_equal(group.share, [0.5, np.nan, 1.5])
    np.testing.assert_array_equal(group["at"], np.array([moment, "NaT", moment], "M8[us]"))
    np.testing.assert_array_equal(group.day, np.array([moment.date(), "NaT", moment.date()], "M8[D]"))
    masks = {name: values for name, values in lists.items() if name.endswith("_is_null")}
    assert masks == {f"{name}_is_null": [False, True, False] for name in ("count", "flag", "price_kg", "_.")}


def test_top_centres_from_a_bare_file(command, data, rows):
    np.save("centres.npy", rows[[0, 1, 2, 1, 4, 5]])  # with a tie
    squared = np.square(rows[:, None].astype(float) - np.load("centres.npy")).sum(axis=2)
    order = np.argsort(squared, axis=1, kind="stable")[:, :3]
    distances = np.sqrt(np.take_along_axis(squared, order, axis=1))
    predict = ("predict", "centres.npy", data, "--top")
    command(*predict, 3, "-o", "zarr").succeeded()
    command(*predict, 3, "-o", "parquet", "--label-format", "parquet").succeeded()
    group, frame = xr.open_zarr("zarr/labels.zarr").load(), pd.read_parquet("parquet/labels.parquet")
    assert group.top_labels.dims == ("row", "rank")
    for written in (group.to_dict("array")["data_vars"], {name: {"data": frame[name]} for name in frame}):
        np.testing.assert_array_equal(np.stack(written["top_labels"]["data"]), order)
        np.testing.assert_allclose(np.stack(written["top_distances"]["data"]), distances, rtol=1e-6)
    np.testing.assert_array_equal(labels("zarr"), order[:, 0])
    command(*predict, 7, "-o", "out").refused("top", "6 clusters")
    command(*predict, 2, "-o", "zarr", "--resume").refused("its top is 3")


def test_bare_centres_by_cosine_and_bad_ones(command):
    np.save("rows.npy", np.array([[1.0, 0.5], [0.5, 1.0]]))
    np.save("centres.npy", np.array([[100, 0], [0, 1]]))
    command("predict", "centres.npy", "rows.npy", "-o", "plain").succeeded()
    command("predict", "centres.npy", "rows.npy", "-o", "cosine", "--metric", "cosine").succeeded()
    assert (labels("plain").tolist(), labels("cosine").tolist()) == ([1, 1], [0, 1])
    np.save("centres.npy", np.array([[1, 0], [0, np.nan]]))
    command("predict", "centres.npy", "rows.npy", "-o", "out").refused("centre 1", "NaN")


def test_the_model_chooses_the_columns(command, table):
    command("fit", "table.parquet", "-k", 4, "--columns", "d,a", "-o", "fitted").succeeded()
    command("predict", "fitted", "table.parquet", "-o", "out").succeeded()
    np.testing.assert_array_equal(labels("out"), labels("fitted"))
    command("predict", "fitted", "table.parquet", "-o", "new", "--metric", "cosine").refused("euclidean")


def test_a_result_without_a_model_is_not_read_as_centres(command, data):
    command("sweep", data, "-k", "2,3", "--max-iter", 0, "-o", "sweep").succeeded()
    command("partition", "sweep/k-2", data, "-o", "lists").succeeded()
    command("fit", data, "--init", "lists", "-o", "out").refused("no model file", "lists")
    command("fit", data, "--init", "sweep", "-o", "out").refused("a model for each k", "sweep/k-N")
    command("predict", "sweep", data, "-o", "out").refused("a model for each k", "sweep/k-N")


def test_a_warm_start_carries_standardised_centres_over_to_new_rows(command, rows):
    np.save("monday.npy", rows * 100 + 5000)
    command("fit", "monday.npy", "-k", 4, "-o", "monday", "--standardize", "--seed", 0).succeeded()
    mostly_one = np.flatnonzero((labels("monday") == 0) | (np.arange(3000) % 20 == 0))
    np.save("tuesday.npy", np.load("monday.npy")[mostly_one])  # with other means and scales

    command("fit", "tuesday.npy", "--init", "monday", "-o", "start", "--max-iter", 0).succeeded()
    before, after = (pd.read_parquet(f"{day}/clusters.parquet")["center"] for day in ("monday", "start"))
    np.testing.assert_allclose(np.stack(after), np.stack(before), rtol=1e-6)
    assert (record("start")["n_iter"], record("start")["parameters"]["standardize"]) == (0, True)

    again = ("fit", "tuesday.npy", "--init", "monday/model.npz", "-o", "tuesday")
    command(*again).succeeded()
    np.testing.assert_array_equal(labels("tuesday"), labels("monday")[mostly_one])
    assert load_model("tuesday/model.npz").n_iter_ <= 2
    assert "already holds" in command(*again, "--resume").succeeded()
    command(*again, "-k", 5, "--overwrite").refused("4 clusters, not 5")


def test_columns_by_position_unless_one_has_that_name(command, data, rows):
    np.save("start.npy", rows[:3, :2])
    command("fit", data, "--init", "start.npy", "--columns", ":2", "-o", "out").succeeded()
    np.testing.assert_array_equal(labels("out"), oracle.assign(rows[:, :2], centers("out"))[0])
    pd.DataFrame({"a": [0.0, 2.0], "b": [0.0, 4.0], "0:2": [0.0, 6.0]}).to_parquet("odd.parquet")
    command("fit", "odd.parquet", "-k", 1, "--columns", "0:2", "-o", "named").succeeded()
    assert centers("named").tolist() == [[3]]


def test_decoding_can_be_turned_off_and_a_label_cube_declares_no_data(command):
    stored = xr.DataArray(np.full((2, 3, 1), 10, np.int16), dims=("y", "x", "band"), name="image")
    stored.assign_attrs(scale_factor=0.5).to_zarr("cube.zarr", consolidated=False)
    command("fit", "cube.zarr", "-k", 1, "-o", "decoded").succeeded()
    command("fit", "cube.zarr", "-k", 1, "-o", "raw", "--no-decode").succeeded()
    assert (centers("decoded").item(), centers("raw").item()) == (5, 10)
    written = xr.open_zarr("raw/labels.zarr").labels
    assert (written.dtype, written.attrs["nodata"]) == (np.int32, -1)
    assert record("raw")["files"] == [name for name in names_in("raw") if name != "run.json"]
