"""Rows grouped by cluster, and the external sort beneath."""

import os
import re
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from daskkm.curation import partition, runs
from daskkm.files.locations import Location
from tests import oracle
from tests.curation.helpers import (
    assert_equals_brute_force,
    awkward_rows,
    brute_force,
    interrupt_at,
    saved,
    sharded,
    unit_rows,
    write_shards,
)
from tests.inputs.s3 import s3_server  # noqa: F401
from tests.product.commands import names_in, record

pytestmark = pytest.mark.slow


@pytest.fixture
def small_files(monkeypatch):
    monkeypatch.setattr(partition, "LEAST_FILE_BYTES", 2**13)
    monkeypatch.setattr(partition, "MOST_FILE_BYTES", 2**14)
    monkeypatch.setattr("daskkm.curation.parts.ROW_GROUP_BYTES", 2**11)


def check_rows(output, rows, prepared, centers):
    """Returns the table, and the input's order in it."""
    labels, distances = oracle.assign(prepared, centers)
    order = np.argsort(labels, kind="stable")
    table = pq.read_table(f"{output}/rows.parquet")
    np.testing.assert_array_equal(table["label"], labels[order])
    np.testing.assert_allclose(table["distance"], np.sqrt(distances[order]), rtol=1e-6)
    np.testing.assert_array_equal(np.stack(table["vector"].to_numpy()), rows[order], strict=True)
    assert names_in(output) == ["rows.parquet", "run.json"]
    return table, order


@pytest.mark.filterwarnings("default:2 zero row:RuntimeWarning")
def test_rows_are_in_order_of_label_and_then_of_input(command, small_buffers, small_files):
    rows = awkward_rows(dtype=np.float16)
    source = write_shards("docs", rows, 12)
    centers = unit_rows(np.random.default_rng(0).standard_normal((30, 12)))
    flags = saved(centers), "docs", "--metric", "cosine", "--keep", "text,source", "-o", "out"
    outcome = command("partition", *flags)
    assert (outcome.status, "merging" in outcome.out, "2 zero row(s)" in outcome.err) == (0, True, True)
    table, order = check_rows("out", rows, unit_rows(rows), centers)
    assert table.column_names == ["id", "label", "distance", "vector", "text", "source"]
    carried = ["id", "text", "source"]
    assert table.select(carried).to_pylist() == source.select(carried).take(order).to_pylist()
    assert (record("out")["omitted_rows"], record("out")["passes"]) == (2, 1)

    # The statistics lead a reader to one list.
    wanted, files = ds.field("label") == 7, list(ds.dataset("out/rows.parquet").get_fragments())
    groups = [group for file in files for group in file.split_by_row_group(wanted)]
    assert len(files) > 5
    assert len({group.path for group in groups}) == 1
    fetched = [group.row_groups[0].num_rows for group in groups]
    assert max(fetched) < 100
    assert sum(fetched) < table.filter(wanted).num_rows + 2 * max(fetched)


@pytest.mark.parametrize("dtype", [np.uint8, np.int64, np.float64])
def test_one_cluster_larger_than_a_file(command, small_files, dtype):
    rows = np.random.default_rng(0).integers(0, 200, (2000, 3)).astype(dtype)
    centers = np.array([[-500.0] * 3, [100] * 3, [900] * 3])
    command("partition", saved(centers, "centers.npy"), saved(rows), "-o", "out").succeeded()
    table, _ = check_rows("out", rows, rows, centers)
    assert table["id"].to_pylist() == list(range(2000))
    assert len(names_in("out/rows.parquet")) > 2


def test_bad_rows_are_refused_or_come_first(command):
    rows = awkward_rows(100)
    rows[40, 1] = np.inf
    flags = "partition", saved(rows[:4], "centers.npy"), saved(rows), "-o", "out"
    command(*flags).refused("row 40 contains infinity")
    assert not Path("out").exists()
    command(*flags, "--nan-policy", "omit").succeeded()
    assert check_rows("out", rows, rows, rows[:4])[0]["id"][0].as_py() == 40


@pytest.mark.parametrize("work", [partition._SpillLabelled, partition._WriteRange])
def test_each_stage_resumes(command, monkeypatch, small_files, work):
    rows = awkward_rows()
    flags = "partition", saved(rows[:9], "centers.npy"), sharded(rows), "-o", "out"
    done = interrupt_at(monkeypatch, work, 3)
    command(*flags).failed(1, "--resume")
    monkeypatch.setattr(partition, "LEAST_FILE_BYTES", 2**12)  # other workers would choose other files
    monkeypatch.setattr(partition, "MOST_FILE_BYTES", 2**12)
    command(*flags, "--resume").succeeded()
    assert sorted(done) == list(range(len(done)))
    check_rows("out", rows, rows, rows[:9])


def test_output_in_a_store_without_local_files(command):
    rows = awkward_rows(300)
    output = Location(f"memory://{Path.cwd().name}/out")
    command("partition", saved(rows[:3], "centers.npy"), saved(rows), "-o", output).succeeded()
    table = pq.read_table(pa.BufferReader((output / "rows.parquet/part-00000.parquet").read_bytes()))
    assert table["id"].to_pylist() == np.argsort(oracle.assign(rows, rows[:3])[0], kind="stable").tolist()
    assert output.names() == ["rows.parquet", "run.json"]
    output.remove()


def test_all_four_commands_on_s3(command, s3):
    rows, url = awkward_rows(300), s3.url
    centers, data = saved(rows[:3], "centers.npy"), sharded(rows, 2)
    command("partition", centers, data, "-o", url("lists")).succeeded()
    command("dedup", data, "--threshold", 0.9, "-k", 3, "-o", url("dedup")).succeeded()
    command("predict", centers, data, "-o", url("labels")).succeeded()
    command("sample", url("labels"), "--size", 9, "--exclude", url("dedup"), "-o", url("sample")).succeeded()
    s3.fs.get(url("lists"), "lists", recursive=True)
    check_rows("lists", rows, rows, rows[:3])
    duplicates, sample = (
        pq.read_table(f"{s3.bucket}/{name}.parquet", filesystem=s3.fs)
        for name in ("dedup/duplicates", "sample/sample")
    )
    assert_equals_brute_force(duplicates, brute_force(rows, 0.9))
    assert duplicates["keep"].take(sample["id"]).to_pylist() == [True] * 9

    kinds = ["../a b", "c%2F?d"] * 150
    pq.write_table(pa.table({"kind": kinds}), "meta.parquet")
    flags = "--metadata", "meta.parquet", "--select", url("sample"), "--partition-by", "kind"
    command("export", data, *flags, "-o", url("dataset")).succeeded()
    dataset = pq.read_table(f"{s3.bucket}/dataset/rows.parquet", filesystem=s3.fs).sort_by("id")
    assert dataset["kind"].to_pylist() == [kinds[row] for row in sorted(sample["id"].to_pylist())]


@pytest.fixture
def s3(monkeypatch, s3_server):  # noqa: F811
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    s3_server.traffic.reset()
    yield s3_server
    s3_server.traffic.reset()


def is_copy_of_part(request):
    return request.method == "PUT" and "rows.parquet/part-" in request.path


def test_each_file_is_copied_once_on_s3_and_many_at_a_time(command, small_files, s3):
    rows, copies, together = awkward_rows(), [], threading.Barrier(4, timeout=30)

    def answer(request):
        if is_copy_of_part(request):
            copies.append(request.path)
            if re.search("part-0000[0-3]", request.path):
                together.wait()

    s3.traffic.answer = answer
    command("partition", saved(rows[:9], "centers.npy"), saved(rows), "-o", s3.url("once")).succeeded()
    s3.fs.get(s3.url("once"), "once", recursive=True)
    check_rows("once", rows, rows, rows[:9])
    assert len(copies) > 4
    assert not together.broken
    assert sorted(copies) == [
        f"/{s3.bucket}/once/rows.parquet/{name}" for name in names_in("once/rows.parquet")
    ]


def test_copying_that_was_cut_short_on_s3_resumes_without_sorting_again(
    command, monkeypatch, small_files, s3
):
    rows = awkward_rows()
    flags = "partition", saved(rows[:9], "centers.npy"), saved(rows), "-o", s3.url("cut")
    s3.traffic.answer = lambda request: 403 if is_copy_of_part(request) and "00003" in request.path else None
    assert "--resume" in command(*flags).err
    assert not s3.fs.exists(s3.url("cut/run.json"))
    s3.traffic.reset()
    monkeypatch.delattr(partition._WriteRange, "perform")
    command(*flags, "--resume").succeeded()
    s3.fs.get(s3.url("cut"), "cut", recursive=True)
    check_rows("cut", rows, rows, rows[:9])


def test_renaming_that_was_cut_short_resumes_without_sorting_again(command, monkeypatch, small_files):
    rows, replace = awkward_rows(), os.replace
    flags = "partition", saved(rows[:9], "centers.npy"), saved(rows), "-o", "out"
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", lambda old, new: replace(old, "" if "part-00003" in new else new))
        command(*flags).failed(1, "--resume")
    assert len(names_in("out/rows.parquet")) == 3
    monkeypatch.delattr(partition._WriteRange, "perform")
    command(*flags, "--resume").succeeded()
    check_rows("out", rows, rows, rows[:9])
    assert record("out")["files"] == ["rows.parquet"]


FIELDS = st.sampled_from([0, 1, 2, 255, 256, 2**32, 2**63])  # with zero bytes in every place


@settings(max_examples=60)
@given(
    st.lists(st.lists(st.tuples(FIELDS, FIELDS), min_size=1), max_size=4),
    st.tuples(FIELDS, FIELDS),
    st.tuples(FIELDS),
    st.integers(1, 4000),
)
def test_a_scan_gives_its_range_in_order(tmp_path_factory, batches, low, high, window):
    folder = Location(tmp_path_factory.mktemp("runs"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runs, "PAGE_BYTES", 40)
        patch.setattr(runs, "_INDEX_STRIDE", 2)
        writer = runs.RunWriter(folder, 100)
        for keys in batches:
            writer.add(pa.record_batch({"key": runs.pack_keys(*np.array(keys, np.uint64).T)}))
        scanned = list(runs.Runs(folder, writer.finish()).scan(low, high, window))
    found = [list(map(tuple, runs.from_binary(rows["key"], ">u8").tolist())) for rows in scanned]
    assert [key for keys in found for key in keys] == sorted(
        key for keys in batches for key in keys if low <= key < high
    )
    assert sum(len(set(keys)) for keys in found) == len({key for keys in found for key in keys})


def test_kept_columns_of_any_type_pass_through_all_three_commands(command, small_buffers):
    n_rows = 600
    numbers = np.arange(n_rows)
    kept = {
        "grade": pa.array(pd.Categorical.from_codes(numbers % 3, ["low", "mid", "high"], ordered=True)),
        "tags": pa.array([["a"] * (row % 3) if row % 7 else None for row in numbers]),
        "meta": pa.array([{"page": row, "lang": "é"} for row in numbers.tolist()]),
        "seen": pa.array(numbers, pa.timestamp("ms", "UTC")),
        "view": pa.array(["x" * (row % 40) for row in numbers], pa.string_view()),
        "nothing": pa.nulls(n_rows),
        "key": pa.array(numbers % 2 == 0),
        "page": pa.array(["long " * (4000 if row % 200 == 1 else 1) for row in numbers]),
    }
    rows = awkward_rows(n_rows)
    pq.write_table(pa.table({"x": list(rows), **kept}), "docs.parquet")
    centers = saved(rows[:5], "centers.npy")
    data = "docs.parquet", "--columns", "x", "--keep", ",".join(kept)
    command("partition", centers, *data, "-o", "a").succeeded()
    command("dedup", *data, "--threshold", 0.9, "-o", "b").succeeded()
    command("predict", centers, *data, "--label-format", "parquet", "-o", "labels").succeeded()
    command("sample", "labels", "--size", n_rows, "-o", "c").succeeded()
    for result in ("a/rows", "b/duplicates", "c/sample"):
        table = pq.read_table(f"{result}.parquet")
        order = np.argsort(table["id"].to_numpy())
        for name, column in kept.items():
            values = table[name].to_pylist()
            assert [values[row] for row in order] == column.to_pylist(), (result, name)
