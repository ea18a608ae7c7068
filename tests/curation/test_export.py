"""``export``, against a filter of the whole table in memory."""

import datetime
import decimal
import os
import runpy
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
import rasterio
import scipy.sparse
import xarray as xr
import zarr
from hypothesis import given
from hypothesis import strategies as st

from daskkm.curation import export
from tests.curation.helpers import interrupt_at, saved, write_shards
from tests.product.commands import ROOT, contents, labels, names_in, record

ROWS = np.random.default_rng(0).standard_normal((400, 12)).astype(np.float32)
ROWS[3::4] = ROWS[2::4]
KEEP = np.arange(400) % 4 != 3


def dedup(command, data, *flags):
    command("dedup", data, "--threshold", 0.999, "-k", 1, *flags, "-o", "dedup").succeeded()


def predict(command, data, *flags):
    command("predict", saved(ROWS[:20:4], "centers.npy"), data, *flags, "-o", "labels").succeeded()


def exported(command, data, *flags):
    command("export", data, *flags, "-o", "out").succeeded()
    return pq.read_table("out/rows.parquet")


@pytest.fixture
def small_files(monkeypatch, small_buffers):
    monkeypatch.setattr(export, "LEAST_FILE_BYTES", 2**13)
    monkeypatch.setattr(export, "_BYTES_PER_KEY", 2**8)


def test_every_column_keeps_its_type_and_values(command, small_files):
    def cycled(values, kind=None):
        return pa.array([values[row % len(values)] for row in range(400)], kind)

    table = pa.table(
        {
            "key": cycled([2**63 + 1, 5], pa.uint64()),
            "vector": pa.FixedSizeListArray.from_arrays(ROWS.astype(np.float16).ravel(), 12),
            "other": cycled([[0.5, None], [], None]),
            "label": cycled(["own", None]),
            "source": cycled(["a", "b", None]).dictionary_encode(),
            "when": cycled([1, None, 10**18], pa.timestamp("ns", "Europe/Paris")),
            "day": cycled([datetime.date(2024, 2, 29)]),
            "price": cycled([decimal.Decimal("1.10"), None]),
            "raw": cycled([b"\xff", None], pa.large_binary()),
            "meta": cycled([{"url": "x", "size": {"w": 1}}, None]),
            "tags": cycled([[("a", 1)], None], pa.map_(pa.string(), pa.int8())),
            "flag": cycled([True, None, False]),
        }
    )
    pq.write_table(table, "in.parquet")
    dedup(command, "in.parquet", "--columns", "vector")
    predict(command, "in.parquet", "--columns", "vector")
    found = exported(command, "in.parquet", "--select", "dedup", "--select", "labels")
    expected = pq.read_table("in.parquet").filter(KEEP).rename_columns({"label": "label_input"})
    assert found.schema.names == [*expected.schema.names, "label", "distance"]
    assert found.schema.types == [*expected.schema.types, pa.int32(), pa.float32()]
    assert found.select(expected.schema.names).to_pylist() == expected.to_pylist()
    assert found["label"].to_pylist() == labels("labels")[KEEP].tolist()
    np.testing.assert_array_equal(found["distance"], zarr.open_array("labels/labels.zarr/distances")[:][KEEP])
    assert (len(names_in("out/rows.parquet")) > 2, record("out")["exported_rows"]) == (True, 300)


def graded(index=None):
    grades = pd.Categorical(["mid", "low", None, "high"] * 100, ["low", "mid", "high", "top"], ordered=True)
    count, seen = pd.array([2**62 + 1, None] * 200, "Int64"), pd.array([True, None] * 200, "boolean")
    return pd.DataFrame({"grade": grades, "count": count, "seen": seen, "part": pd.array([1] * 400)}, index)


@pytest.mark.parametrize(
    "index",
    [pd.Index(map(str, range(400)), name="doc"), pd.RangeIndex(400, name="doc"), np.arange(400)[::-1]],
)
def test_pandas_reads_back_the_frame_that_it_saved(command, small_files, index):
    frame = graded(index).assign(vector=list(ROWS))
    frame.to_parquet("in.parquet")
    dedup(command, "in.parquet")
    exported(command, "in.parquet", "--select", "dedup")
    pd.testing.assert_frame_equal(pd.read_parquet("out/rows.parquet"), frame[KEEP])
    exported(command, "in.parquet", "--select", "dedup", "--partition-by", "part", "--overwrite")
    pd.testing.assert_frame_equal(
        pd.read_parquet("out/rows.parquet").drop(columns="part"), frame[KEEP].drop(columns="part")
    )
    if frame.index.name:
        dedup(command, "in.parquet", "--against", "out/rows.parquet", "--overwrite")
        found = pd.read_parquet("dedup/duplicates.parquet")
        assert found.duplicate_of[KEEP].tolist() == frame.index[KEEP].tolist()


def test_polars_reads_back_the_frame_that_it_saved(command):
    grades = pl.Series(["mid", "low"] * 200, dtype=pl.Enum(["low", "mid", "high"]))
    frame = pl.DataFrame({"vector": ROWS, "grade": grades, "site": grades.cast(pl.Categorical)})
    frame.write_parquet("in.parquet")
    dedup(command, "in.parquet")
    exported(command, "in.parquet", "--select", "dedup")
    found = pl.read_parquet("out/rows.parquet")
    assert (found.schema, found.rows()) == (frame.schema, frame.filter(KEEP).rows())


def test_shards_with_other_categories_and_a_leftover_index(command):
    Path("in").mkdir()
    frame = pd.DataFrame({"vector": list(ROWS), "site": ["z", "a"] * 50 + [str(row) for row in range(300)]})
    for name, rows in (("a", frame[:100]), ("b", frame[100:].set_axis(np.arange(300) ** 2))):
        sites = pd.Categorical(rows.site, rows.site.unique(), ordered=True)
        rows.assign(site=sites).to_parquet(f"in/{name}.parquet")
    dedup(command, "in")
    assert exported(command, "in", "--select", "dedup")["site"].to_pylist() == frame.site[KEEP].tolist()
    assert not record("out")["left_out"]


def test_a_column_that_only_later_files_have_and_polars_categories(command):
    frame = pd.DataFrame({"vector": list(ROWS)})
    Path("in").mkdir()
    pl.from_pandas(frame[:200]).write_ipc("in/a.arrow")
    pl.from_pandas(frame[200:]).with_columns(new=pl.lit("x", pl.Categorical)).write_ipc("in/b.arrow")
    dedup(command, "in")
    assert (
        exported(command, "in", "--select", "dedup")["new"].to_pylist()
        == np.repeat([None, "x"], 200)[KEEP].tolist()
    )


def test_ids_from_metadata_are_not_replaced_by_numbers(command):
    frame = graded().assign(doc=np.arange(400) * 3, scores=[[0.5]] * 400)
    frame.to_parquet("meta.parquet")
    dedup(command, saved(ROWS), "--metadata", "meta.parquet", "--ids", "doc")
    command("export", "rows.npy", "--select", "dedup", "-o", "out").refused("the same --metadata")
    exported(command, "rows.npy", "--metadata", "meta.parquet", "--select", "dedup")
    found = pd.read_parquet("out/rows.parquet").drop(columns="vector")
    pd.testing.assert_frame_equal(found, frame[KEEP].reset_index(drop=True))
    dedup(command, "rows.npy", "--against", "out/rows.parquet", "--overwrite")
    assert record("dedup")["duplicates_by_reference"] == [400]


def test_exported_columns_of_numbers_serve_as_a_reference(command):
    frame = pd.DataFrame(ROWS, columns=[*"abcdefghijk", "distance"]).assign(text="x")
    frame.to_csv("in.csv", index=False)
    dedup(command, "in.csv", "--keep", "text")
    predict(command, "in.csv", "--keep", "text")
    flags = "dedup", "in.csv", "--keep", "text", "--threshold", 0.999, "--against", "out/rows.parquet"
    exported(command, "in.csv", "--select", "labels")
    command(*flags, "-o", "new").refused("the rows' own is 'distance_input'")
    exported(command, "in.csv", "--select", "dedup", "--overwrite")
    command(*flags, "-o", "new").succeeded()
    assert record("new")["duplicates_by_reference"] == [400]


def test_a_sample_is_found_by_position_where_ids_repeat(command):
    pd.DataFrame({"id": np.arange(400) % 7, "row": np.arange(400), "vector": list(ROWS)}).to_parquet(
        "in.parquet"
    )
    predict(command, "in.parquet", "--keep", "row", "--label-format", "parquet")
    command("sample", "labels", "--size", 30, "-o", "sample").succeeded()
    found = exported(command, "in.parquet", "--select", "sample")
    assert found.schema.names == ["id", "row", "vector"]
    assert found["row"].to_pylist() == sorted(pd.read_parquet("sample/sample.parquet").row)
    assert names_in("out/rows.parquet") == ["part-00000.parquet"]  # from four blocks


def test_an_array_with_its_metadata(command):
    texts = [f"text {row}" for row in range(400)]
    pd.DataFrame({"text": texts, "vector": np.arange(400)}).to_parquet("meta.parquet")
    dedup(command, saved(ROWS), "--columns", ":6")
    found = exported(
        command, "rows.npy", "--metadata", "meta.parquet", "--columns", ":6", "--select", "dedup"
    )
    assert found.schema.names == ["id", "vector", "text", "vector_input"]
    assert found["id"].to_pylist() == found["vector_input"].to_pylist() == np.flatnonzero(KEEP).tolist()
    assert found["text"].to_pylist() == np.array(texts)[KEEP].tolist()
    np.testing.assert_array_equal(found["vector"].to_pylist(), ROWS[KEEP])


@pytest.mark.parametrize("flags", [("--array", "x"), ("--variables", "a,b")])
def test_a_group_gives_the_arrays_that_have_a_value_for_each_row(command, flags):
    arrays = {"x": (("row", "f"), ROWS), "a": ("row", ROWS[:, 0]), "b": ("row", ROWS[:, 1])}
    group = xr.Dataset(arrays | {"name": ("row", np.arange(400) * 2), "scale": ("f", np.ones(12))})
    group.to_zarr("in.zarr", consolidated=False)
    dedup(command, "in.zarr", *flags, "--ids", "name")
    keep = pd.read_parquet("dedup/duplicates.parquet").keep.to_numpy()
    assert (
        "no columns of the rows: scale"
        in command("export", "in.zarr", "--select", "dedup", "-o", "out").succeeded()
    )
    found = pq.read_table("out/rows.parquet").to_pydict()
    np.testing.assert_array_equal(found.pop("vector" if "x" in flags else "x"), ROWS[keep])
    assert found == {name: group[name].values[keep].tolist() for name in ("a", "b", "name")}


def test_sparse_cells_with_their_annotations(command):
    counts = scipy.sparse.csr_matrix(np.maximum(ROWS, 0))
    cells = anndata.AnnData(counts, {"kind": ["a", "b"] * 200}, obsm={"X_pca": ROWS}, layers={"raw": counts})
    cells.write_h5ad("cells.h5ad")
    predict(command, "cells.h5ad", "--array", "X")
    found = exported(command, "cells.h5ad", "--select", "labels")
    assert record("out")["left_out"] == ["layers/raw"]
    command(
        "predict", "centers.npy", "cells.h5ad", "--array", "X", "--keep", "layers/raw", "-o", "kept"
    ).refused("is sparse")
    assert found["kind"].to_pylist() == cells.obs.kind.tolist()
    assert found["indices"].combine_chunks().values.to_pylist() == counts.indices.tolist()
    assert found["values"].to_pylist() == [row.data.tolist() for row in counts]


def test_pixels_of_a_raster(command, tmp_path):
    runpy.run_path(str(ROOT / "pipelines/sample_data.py"))["scene"](tmp_path / "scene.tif", 20, 30)
    command("fit", "scene.tif", "-k", 2, "--nan-policy", "omit", "-o", "labels").succeeded()
    found = exported(command, "scene.tif", "--select", "labels")
    assert found["label"].to_pylist() == labels("labels").ravel().tolist()
    with rasterio.open("scene.tif") as scene:
        assert [found[name].to_pylist() for name in scene.descriptions] == scene.read().reshape(
            4, -1
        ).tolist()
    assert found["id"].to_pylist() == list(range(600))


def test_text_as_it_was_saved(command):
    Path("in.csv").write_text("name;a;b;zip\nx;1,5;2;007\ny;3;4,5;010\nz;3;4,5;020\n")
    dedup(command, "in.csv", "--columns", "a,b", "--decimal", ",")
    found = exported(command, "in.csv", "--select", "dedup", "--decimal", ",")
    assert found.to_pydict() == {"name": ["x", "y"], "a": [1.5, 3], "b": [2, 4.5], "zip": ["007", "010"]}


def test_partition_values_stay_text(command, small_files, tmp_path):
    values = [
        "../../up",
        "/etc/x",
        "a/b",
        "a%2Fb",
        ".",
        "",
        None,
        "x=y",
        "007",
        "é ü?#*",
        "s3://b::c",
        "a\\b\n",
    ]
    column = [values[row % 12] if row < 120 else "large" for row in range(400)]
    pd.DataFrame({"_k/..": column, "id": range(400), "vector": list(ROWS)}).to_parquet("in.parquet")
    predict(command, "in.parquet")
    before = set(contents(tmp_path))
    command("export", "in.parquet", "--select", "labels", "--partition-by", "_k/..", "-o", "out").succeeded()
    new = set(contents(tmp_path)) - before - {Path("out/run.json")}
    assert {path.parents[1] for path in new} == {Path("out/rows.parquet")}
    assert len(new) - 12 == len(names_in("out/rows.parquet/%5Fk%2F..=large")) > 1
    found = ds.dataset("out/rows.parquet", partitioning="hive").to_table().sort_by("id")
    assert found["_k/.."].to_pylist() == column


@pytest.mark.slow
def test_a_thousand_labels_get_a_file_each(command, small_files):
    rows = np.arange(3000.0)[:, None] % 1000
    command("predict", saved(rows[:1000], "centers.npy"), saved(rows), "-o", "labels").succeeded()
    found = exported(command, "rows.npy", "--select", "labels", "--partition-by", "label").to_pandas()
    assert len(list(Path("out").glob("rows.parquet/label=*/*.parquet"))) == 1000
    assert found.groupby("label", observed=True).id.agg(list).to_dict() == {
        label: [label, label + 1000, label + 2000] for label in range(1000)
    }


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(1, 2**26)), min_size=1, max_size=60))
def test_cuts_ascend_and_part_only_large_partitions(sampled):
    sampled = np.array([(partition, at, size) for at, (partition, size) in enumerate(sampled)])
    cuts = export.file_cuts(sampled)
    keys = list(map(tuple, cuts[:, :2].tolist()))
    assert keys == sorted(set(keys))
    assert keys[0] == (0, 0)
    for partition, position in keys:
        assert not position or sampled[sampled[:, 0] == partition, 2].sum() > export.LEAST_FILE_BYTES


def test_no_rows_give_a_table_with_no_rows(command):
    table = write_shards("docs", ROWS)
    dedup(command, "docs", "--against", "docs")
    found = exported(command, "docs", "--select", "dedup", "--partition-by", "source")
    assert (len(found), found.schema.names) == (0, table.schema.names)


@pytest.mark.parametrize("stage", [export._SpillSelected, export._WriteFiles])
def test_it_resumes(command, small_files, monkeypatch, stage):
    table = write_shards("docs", ROWS)
    dedup(command, "docs")
    done = interrupt_at(monkeypatch, stage, 2)
    flags = "docs", "--select", "dedup", "--partition-by", "source"
    command("export", *flags, "-o", "out").failed(1, "--resume")
    command("export", *flags[:3], "-o", "out", "--resume").refused("its partition_by is 'source'")
    found = exported(command, *flags, "--resume")
    assert sorted(done) == list(range(len(done)))
    assert found.sort_by("id").to_pylist() == table.filter(KEEP).sort_by("id").to_pylist()
    assert "already holds" in command("export", *flags, "-o", "out", "--resume").succeeded()


def die_once(stage, mark):
    perform = stage.perform

    def dying(self, *arguments):
        receipt = perform(self, *arguments)
        if not os.path.exists(mark):
            Path(mark).touch()
            os._exit(1)
        return receipt

    stage.perform = dying


@pytest.mark.slow
@pytest.mark.parametrize("stage", [export._SpillSelected, export._WriteFiles])
def test_a_lost_worker_loses_and_repeats_no_row(command, client, small_files, tmp_path, stage):
    table = write_shards("docs", ROWS)
    dedup(command, "docs")
    client.run(die_once, stage, str(tmp_path / "died"))
    found = exported(command, "docs", "--select", "dedup", "--scheduler", client.scheduler.address)
    assert found.to_pylist() == table.filter(KEEP).to_pylist()
    assert record("out")["workers_lost"] >= 1


def test_bad_requests_are_refused(command):
    table = write_shards("docs", ROWS)
    long = table.set_column(2, "text", pa.array(["x" * 300] * 400))
    pq.write_table(long, "long.parquet")
    pq.write_table(table.take(np.arange(400)[::-1]), "reversed.parquet")
    dedup(command, "docs")
    predict(command, "docs")
    command("sample", "labels", "--size", 5, "-o", "sample").succeeded()
    released = ROOT / "tests/released/v2"
    for flags, words in [
        (["docs", "--select", "labels", "--select", "labels"], "have labels; select one"),
        (["docs", "--select", "docs"], "no complete result"),
        (["docs", "--select", "dedup", "--partition-by", "label"], "no column 'label'"),
        (["docs", "--select", "labels", "--partition-by", "distance"], "holds float"),
        (["long.parquet", "--select", "dedup", "--partition-by", "text"], "too long to name a folder"),
        *((["reversed.parquet", "--select", name], "has the id") for name in ("dedup", "labels", "sample")),
        ([released / "rows.npy", "--select", released / "results/sample"], "run sample again"),
    ]:
        command("export", *flags, "-o", "out").refused(words)
    assert not Path("out").exists()
    assert len(exported(command, released / "rows.npy", "--select", released / "results/dedup")) == 390
