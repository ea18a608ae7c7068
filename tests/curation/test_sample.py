"""Samples with equal shares for the clusters."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

from daskkm.curation.shares import _SpillRanked, equal_shares
from tests.curation.helpers import awkward_rows, interrupt_at, saved, sharded, write_shards
from tests.product.commands import ROOT, labels, names_in, record


@given(st.lists(st.integers(0, 30), min_size=1).filter(any), st.floats(0, 1))
def test_shares_are_as_equal_as_the_sizes_allow(sizes, fraction):
    sizes = np.array(sizes)
    total = max(1, round(fraction * sizes.sum()))
    shares = equal_shares(sizes, total)
    assert shares.sum() == total
    assert ((shares >= 0) & (shares <= sizes)).all()
    assert (shares[shares < sizes] >= shares.max() - 1).all()


def predict(command, data, *flags):
    centers = saved(awkward_rows(8, seed=3), "centers.npy")
    command("predict", centers, data, "--nan-policy", "omit", "-o", "result", *flags).succeeded()


def picked(output="out"):
    return pd.read_parquet(f"{output}/sample.parquet")


@pytest.mark.parametrize(("pick", "label_format"), [("nearest", "parquet"), ("farthest", "zarr")])
def test_picks_by_distance_among_the_rows_that_dedup_keeps(
    command, small_buffers, monkeypatch, pick, label_format
):
    monkeypatch.setattr("daskkm.curation.shares._TASK_BYTES", 2**11)
    monkeypatch.setattr("daskkm.curation.shares._MARKED_ROWS", 150)
    monkeypatch.setattr("daskkm.curation.shares._MARKED_AT_ONCE", 7)
    rows = awkward_rows(400)
    rows[3] = np.nan
    write_shards("docs", rows)
    predict(command, "docs", "--keep", "text", "--label-format", "parquet")
    found = pd.read_parquet("result/labels.parquet")
    predict(command, "docs", "--keep", "text", "--label-format", label_format, "--top", 2, "--overwrite")
    command("dedup", "docs", "--threshold", 0.99, "--nan-policy", "omit", "-o", "dedup").succeeded()
    command("sample", "result", "--size", 120, "--pick", pick, "--exclude", "dedup", "-o", "out").succeeded()

    eligible = found[pd.read_parquet("dedup/duplicates.parquet").keep & (found.label >= 0)]
    ranked = eligible.sort_values(["label", "distance"], ascending=[True, pick == "nearest"], kind="stable")
    sizes = np.bincount(eligible.label, minlength=8)
    shares = equal_shares(sizes, 120)
    assert (shares == sizes).any()  # a small cluster leaves some of its share to the others
    expected = ranked[ranked.groupby("label").cumcount() < shares[ranked.label]].reset_index(drop=True)
    pd.testing.assert_frame_equal(picked()[expected.columns].fillna(""), expected.fillna(""))
    assert names_in("out") == ["chosen.parquet", "run.json", "sample.parquet"]
    chosen = pd.read_parquet("out/chosen.parquet")
    assert chosen.keep.tolist() == found.id.isin(expected.id).tolist()
    assert chosen.id.dropna().tolist() == found.id[chosen.keep].tolist()


@pytest.mark.parametrize("pick", ["random", "nearest"])
def test_only_about_the_sample_is_spilled(command, monkeypatch, pick):
    rows = np.random.default_rng(0).standard_normal((3000, 12))
    rows[::2] = awkward_rows(8, seed=3)[0]  # half of all rows tie at one centre
    predict(command, sharded(rows), "--label-format", "parquet")
    spilled, perform = [], _SpillRanked.perform
    monkeypatch.setattr(
        _SpillRanked, "perform", lambda *given: spilled.append(perform(*given)) or spilled[-1]
    )
    command("sample", "result", "--size", 200, "--pick", pick, "--seed", 0, "-o", "exact").succeeded()
    assert sum(receipt.totals.sum() for receipt in spilled) == 200

    spilled.clear()
    monkeypatch.setattr(
        "daskkm.curation.ranking.MOST_KEYS", 100
    )  # as for a sample too large to rank in memory
    command("sample", "result", "--size", 200, "--pick", pick, "--seed", 0, "-o", "out").succeeded()
    assert 200 < sum(receipt.totals.sum() for receipt in spilled) <= 200 + 8 * (len(spilled) + 1)
    pd.testing.assert_frame_equal(picked(), picked("exact"))


def test_kept_columns_get_their_nulls_and_types_back_from_zarr(command):
    kept = {
        "count": [2**62 + 1, None, 0],
        "flag": [True, False, None],
        "key": ["a", None, ""],
        "raw": [b"\xff", b"", None],
        "age": [30, 41, 52],
        "age_is_null": [False, True, False],  # the user's own column
    }
    pq.write_table(pa.table({"x": [0.0, 1.0, 3.0], **kept}), "in.parquet")
    flags = "--columns", "x", "--keep", ",".join(kept), "-o", "result"
    command("predict", saved(np.zeros((1, 1))), "in.parquet", *flags).succeeded()
    command("sample", "result", "--size", 3, "--pick", "nearest", "-o", "out").succeeded()
    found = pq.read_table("out/sample.parquet").drop_columns(["id", "label", "distance"])
    assert found.to_pydict() == kept
    assert found.schema.field("flag").type == pa.bool_()


def test_a_random_pick_follows_its_seed_alone(command, monkeypatch):
    rows = np.random.default_rng(0).standard_normal((3000, 12))
    predict(command, sharded(rows), "--label-format", "parquet")
    done = interrupt_at(monkeypatch, _SpillRanked, 0)
    command("sample", "result", "--size", 400, "-o", "out").failed(1, "--resume")
    command("sample", "result", "--size", 400, "-o", "out", "--resume").succeeded()
    assert sorted(done) == list(range(len(done)))
    assert picked().id.is_unique
    assert abs(picked().id.mean() - 1500) < 200

    predict(command, saved(rows), "--overwrite")  # other blocks, and another format
    seed = record("out")["parameters"]["seed"]
    command("sample", "result", "--size", 400, "--seed", seed, "-o", "same").succeeded()
    command("sample", "result", "--size", 400, "--seed", seed + 1, "-o", "other").succeeded()
    pd.testing.assert_frame_equal(picked("same"), picked())
    assert set(picked("other").id) != set(picked().id)


@pytest.mark.parametrize("result", ["result-zarr", "result-parquet"])
def test_results_of_the_first_release(command, result):
    command("sample", ROOT / "tests/released/v1" / result, "--size", 9, "-o", "out").succeeded()
    assert picked().columns.tolist() == ["id", "label", "distance"]
    assert len(picked()) == 9


def test_bad_requests_are_refused(command):
    rows = awkward_rows(60)
    write_shards("docs", rows)
    predict(command, saved(rows))
    for data, output in (("rows.npy", "dedup"), ("docs", "named"), (saved(rows[:50], "few.npy"), "few")):
        command("dedup", data, "--threshold", 0.9, "-o", output).succeeded()
    for flags, words in [
        (["result", "--size", 61], "only 60 rows"),
        (["result", "--size", 59, "--exclude", "dedup"], "labelled and not excluded"),
        (["result", "--size", 5, "--exclude", "few"], "covers 50 rows"),
        (["result", "--size", 5, "--exclude", "named"], "the id 0, but 'doc-0' in"),
        (["result", "--size", 5, "--exclude", "result"], "comes from daskkm predict"),
        (["result", "--size", 5, "--pick", "best"], "pick"),
        (["docs", "--size", 5], "no complete result"),
    ]:
        command("sample", *flags, "-o", "out").refused(words)
    assert not Path("out").exists()


def test_pixels_of_a_cube_are_numbered_in_order(command):
    pixels = np.random.default_rng(0).standard_normal((6, 7, 12))
    cube = xr.DataArray(pixels, dims=("y", "x", "band"), coords={"y": np.arange(6.0)}, name="pixels")
    cube.to_zarr("cube.zarr", consolidated=False)
    predict(command, "cube.zarr")
    command("sample", "result", "--size", 42, "-o", "out").succeeded()
    assert picked().columns.tolist() == ["id", "label", "distance"]
    assert picked().sort_values("id").label.tolist() == labels(Path("result")).ravel().tolist()
