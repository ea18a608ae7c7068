"""``--exclude``: the duplicates are omitted, and everything else is as if they were not there."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
import xarray as xr

from daskkm import load_model
from daskkm.kernels.cuda.backend import CudaBackend
from daskkm.passes.labelling import LabelRows
from tests import oracle
from tests.curation.helpers import saved, sharded, write_shards
from tests.emulator import EmulatedDevice
from tests.product.commands import centers, labels, record

RNG = np.random.default_rng(0)
ROWS = RNG.integers(1, 100, (600, 12)).astype(np.float32)
ROWS[RNG.choice(np.arange(20, 600), 200, replace=False)] = ROWS[RNG.integers(0, 3, 200)]
KEEP = ~pd.DataFrame(ROWS).duplicated().to_numpy()


def dedup(command, data, *flags, output="dedup"):
    command("dedup", data, "--threshold", 0.9999, "-k", 1, *flags, "-o", output).succeeded()


def write_table(**columns):
    vectors = {name: pa.array(list(rows)) for name, rows in columns.items()}
    pq.write_table(pa.table(vectors), "table.parquet")
    return "table.parquet"


def assert_is_one_iteration_on_the_kept_rows(rows=ROWS, keep=KEEP):
    first = oracle.assign(rows[keep], rows[3:8])[0]
    expected = [rows[keep][first == label].mean(axis=0, dtype=np.float64) for label in range(5)]
    np.testing.assert_allclose(centers("out"), expected, rtol=1e-6)
    np.testing.assert_array_equal(
        labels("out").ravel(), np.where(keep, oracle.assign(rows, centers("out"))[0], -1)
    )
    assert record("out")["excluded_rows"] == record("out")["omitted_rows"] == np.count_nonzero(~keep)


def iterate_once(command, data, *flags):
    return command("fit", data, "--init", saved(ROWS[3:8], "start.npy"), "--max-iter", 1, *flags, "-o", "out")


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.uint8, np.int64])
def test_a_fit_is_that_of_the_kept_rows(command, dtype):
    dedup(command, sharded(ROWS.astype(dtype)))
    assert "200 of them excluded" in iterate_once(command, "shards", "--exclude", "dedup").succeeded()
    assert_is_one_iteration_on_the_kept_rows()
    assert load_model("out").nan_policy == "raise"


@pytest.mark.slow
@pytest.mark.emulated
def test_the_cuda_back_end_gives_the_same_dataset(command, monkeypatch):
    columns = {name: ROWS[:, at].astype(np.int16) for at, name in enumerate("abcdefghijkl")}
    data = write_table(**columns), "--columns", ",".join(columns)
    dedup(command, *data)
    monkeypatch.setattr(
        "daskkm.engine.base.create_backend", lambda _: CudaBackend(EmulatedDevice(), fused=True)
    )
    iterate_once(command, *data, "--exclude", "dedup").succeeded()
    assert_is_one_iteration_on_the_kept_rows()
    assert f"<td>{ROWS[KEEP, 0].mean():.4g}" in Path("out/report.html").read_text().partition("<tfoot>")[2]
    command("partition", "out", *data, "--exclude", "dedup", "-o", "lists").succeeded()
    command("sample", "out", "--size", 400, "-o", "sample").succeeded()
    command("export", *data, "--select", "sample", "--select", "out", "-o", "dataset").succeeded()
    assert {record(name)["backend"] for name in ("out", "lists", "sample", "dataset")} == {"cuda"}
    assert pq.read_table("lists/rows.parquet").sort_by("id")["label"].to_pylist() == labels("out").tolist()
    assert pq.read_table("dataset/rows.parquet")["label"].to_pylist() == labels("out")[KEEP].tolist()


def test_a_cube(command):
    xr.DataArray(ROWS.reshape(20, 30, 12), dims=("y", "x", "band"), name="a").to_zarr(
        "cube.zarr", consolidated=False
    )
    dedup(command, "cube.zarr")
    iterate_once(command, "cube.zarr", "--exclude", "dedup").succeeded()
    assert labels("out").shape == (20, 30)
    assert_is_one_iteration_on_the_kept_rows()


def test_sparse_rows_by_the_duplicates_among_their_embeddings(command):
    counts = np.where(np.random.default_rng(1).random(ROWS.shape) < 0.5, ROWS, 0)
    counts[3:8] = ROWS[3:8]
    scipy.sparse.save_npz("counts.npz", scipy.sparse.csr_array(counts))
    ids = "--ids", saved(np.arange(600) * 7, "ids.npy")
    dedup(command, saved(ROWS), *ids)
    iterate_once(command, "counts.npz", *ids, "--exclude", "dedup").succeeded()
    assert_is_one_iteration_on_the_kept_rows(counts)

    counts[[np.argmin(KEEP), np.flatnonzero(KEEP)[-1]], 4] = np.inf
    scipy.sparse.save_npz("counts.npz", scipy.sparse.csr_array(counts))
    outcome = iterate_once(command, "counts.npz", *ids, "--exclude", "dedup", "--overwrite")
    outcome.refused(f"row {np.flatnonzero(KEEP)[-1]} contains infinity")


def test_several_results_and_other_features_of_the_same_table(command):
    other = np.random.default_rng(1).standard_normal((600, 12))
    other[400:] = other[0]
    write_table(first=ROWS, second=other)
    for name in ("first", "second"):
        dedup(command, "table.parquet", "--columns", name, output=name)
    iterate_once(
        command, "table.parquet", "--columns", "first", "--exclude", "first", "--exclude", "second"
    ).succeeded()
    assert_is_one_iteration_on_the_kept_rows(keep=KEEP & (np.arange(600) < 400))


@pytest.mark.parametrize(("bad", "words"), [(np.nan, "NaN in 'c'"), (-9, "the no-data value -9 in 'c'")])
def test_a_bad_row_is_still_refused_unless_it_is_excluded(command, bad, words):
    row, values = int(np.flatnonzero(KEEP)[300]), ROWS[:, 2].copy()
    values[[np.argmin(KEEP), row]] = bad
    dedup(command, write_table(vector=ROWS, b=ROWS[:, 1], c=values))
    flags = (
        "fit",
        "table.parquet",
        "--columns",
        "b,c",
        "--nodata",
        -9,
        "-k",
        3,
        "--exclude",
        "dedup",
        "-o",
        "out",
    )
    command(*flags).refused(f"row {row} contains {words}")
    command(*flags, "--nan-policy", "omit").succeeded()
    assert (record("out")["omitted_rows"], record("out")["omitted_by_feature"]) == (201, {"c": 1})

    flags = "partition", "out", "table.parquet", "--nan-policy", "raise", "--exclude", "dedup", "-o", "lists"
    command(*flags).refused(f"row {row} contains {words}")
    values[row] = 1
    dedup(command, write_table(vector=ROWS, b=ROWS[:, 1], c=values), "--overwrite")
    command(*flags).succeeded()
    assert (pd.read_parquet("lists/rows.parquet").sort_values("id").label >= 0).tolist() == KEEP.tolist()


def test_bounds_count_the_remaining_rows(command):
    dedup(command, sharded(ROWS))
    command(
        "fit", "shards", "-k", 8, "--balance", 1, "--exclude", "dedup", "--seed", 0, "-o", "out"
    ).succeeded()
    assert np.bincount(labels("out") + 1).tolist() == [200] + [50] * 8
    command("partition", "out", "shards", "--exclude", "dedup", "-o", "lists").succeeded()
    table = pq.read_table("lists/rows.parquet").sort_by("id")
    assert table["label"].to_pylist() == labels("out").tolist()
    np.testing.assert_array_equal(table["vector"].to_pylist(), ROWS)


def test_a_sample_and_a_sweep_draw_only_kept_rows(command):
    dedup(command, sharded(ROWS))
    flags = "shards", "--exclude", "dedup", "--seed", 0, "--sample-size"
    command("fit", *flags, 400, "-k", 1, "-o", "out").succeeded()
    command("sweep", *flags, 400, "-k", "1,2", "-o", "sweep").succeeded()
    for folder in ("out", "sweep/k-1"):
        np.testing.assert_allclose(centers(folder)[0], ROWS[KEEP].mean(axis=0), rtol=1e-6)
        assert load_model(folder).nan_policy == "raise"
    assert record("sweep")["excluded_rows"] == 200


def test_results_of_other_rows_are_refused(command):
    table = write_shards("docs", ROWS)
    pq.write_table(table.take(np.r_[:500, 501, 500, 502:600]), "moved.parquet")
    pq.write_table(table, "copy.parquet")
    for data, output in (
        ("docs", "docs-out"),
        (saved(ROWS), "rows-out"),
        (saved(ROWS[:9], "few.npy"), "few-out"),
    ):
        dedup(command, data, output=output)
    for data, result, words in [
        ("moved.parquet", "docs-out", "row 500 has the id 'doc-501', but 'doc-500' in"),
        (saved(ROWS[::-1], "other.npy"), "rows-out", "comes from other data"),
        ("rows.npy", "few-out", "covers 9 rows"),
        ("rows.npy", "docs", "no complete result"),
    ]:
        iterate_once(command, data, "--exclude", result).refused(words)
    assert not Path("out").exists()
    iterate_once(command, "copy.parquet", "--exclude", "docs-out").succeeded()  # its ids show the same rows
    assert_is_one_iteration_on_the_kept_rows()


def test_it_is_part_of_what_is_resumed(command, monkeypatch):
    dedup(command, sharded(ROWS))
    apply = LabelRows.apply

    def interrupted(self, backend, context, block):
        if block.index == 3:
            raise MemoryError
        return apply(self, backend, context, block)

    with monkeypatch.context() as patch:
        patch.setattr(LabelRows, "apply", interrupted)
        iterate_once(command, "shards", "--exclude", "dedup").failed(1, "--resume")
    iterate_once(command, "shards", "--resume").refused("its exclude is")
    assert "resuming with" in iterate_once(command, "shards", "--exclude", "dedup", "--resume").succeeded()
    assert_is_one_iteration_on_the_kept_rows()
    command("dedup", "shards", "--threshold", 0.9, "-o", "dedup", "--overwrite").succeeded()
    iterate_once(command, "shards", "--exclude", "dedup", "--resume").refused("has changed since")
