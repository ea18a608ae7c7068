"""Rows grouped by cluster, and the external sort beneath."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from daskkm.curation import partition, runs
from daskkm.files.locations import Location
from tests import oracle
from tests.curation.helpers import awkward_rows, interrupt_at, saved, sharded, unit_rows, write_shards
from tests.product.commands import names_in, record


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
    assert len(groups) > 2
    assert all(group.count_rows(filter=wanted) == group.count_rows() for group in groups[1:-1])
    assert max(group.count_rows() for group in groups) < 100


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
