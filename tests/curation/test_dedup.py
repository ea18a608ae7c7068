"""Duplicates against a float64 brute force."""

import os
import re
import shutil
import signal
import threading
import time
from functools import cache
from pathlib import Path

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

from daskkm import find_duplicates, open_data
from daskkm.curation.duplicates import results, rounds, search, visits
from daskkm.kernels import pairs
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
from tests.product.commands import names_in, record

RESULTS = ["duplicates.parquet", "report.html", "run.json"]


@cache
def case(threshold, dtype=np.float32):
    rows = awkward_rows(dtype=dtype)
    return rows, brute_force(rows, threshold)


def written(output="out"):
    return pq.read_table(f"{output}/duplicates.parquet")


def random_centers(n_clusters, n_features=12):
    return saved(np.random.default_rng(1).standard_normal((n_clusters, n_features)), "centers.npy")


@pytest.mark.parametrize(
    ("threshold", "n_clusters", "dtype"),
    [
        (0.99, 40, np.float32),
        (0.95, 7, np.float16),
        (0.9, 300, np.float64),
        (1, 1, np.float64),
        (0.01, 9, np.int8),
    ],
)
def test_equals_brute_force(threshold, n_clusters, dtype):
    rows, truth = case(threshold, dtype)
    assert_equals_brute_force(find_duplicates(rows, threshold, n_clusters=n_clusters), truth)


@pytest.mark.parametrize(("threshold", "n_clusters"), [(0.99, 1), (0.9, 25)])
def test_clusters_larger_than_memory_are_tiled(command, small_buffers, threshold, n_clusters):
    rows, truth = case(threshold)
    out = command("dedup", sharded(rows), "--threshold", threshold, "-k", n_clusters, "-o", "out").succeeded()
    assert_equals_brute_force(written(), truth)
    assert out.index("comparisons") < out.index("searching")
    assert names_in("out") == RESULTS


@settings(max_examples=12)
@given(st.integers(1, 120), st.integers(1, 9), st.integers(1, 6), st.floats(0.3, 1), st.integers(0, 99))
def test_any_small_input(n_rows, n_features, n_clusters, threshold, seed):
    rows = awkward_rows(n_rows, n_features, seed=seed)
    found = find_duplicates(rows, threshold, n_clusters=min(n_clusters, n_rows))
    assert_equals_brute_force(found, brute_force(rows, threshold))


def test_a_similarity_equal_to_the_threshold_counts():
    rows = np.random.default_rng(0).standard_normal((2, 384)).astype(np.float32) + 5
    similarity = brute_force(rows, 0.5)[1][1]
    assert find_duplicates(rows, similarity).keep.tolist() == [True, False]
    assert find_duplicates(rows, np.nextafter(similarity, 2)).keep.tolist() == [True, True]


def test_pairs_across_a_border_need_the_visits(command, monkeypatch):
    """Any centres give the exact answer, and one probe gives that of a search within clusters."""
    monkeypatch.setattr(pairs, "_TABLE_BYTES", 0)  # the path of a large k
    rows, truth = case(0.9)
    flags = saved(rows), "--threshold", 0.9, "--model", random_centers(200)
    command("dedup", *flags, "-o", "out").succeeded()
    assert_equals_brute_force(written(), truth)

    monkeypatch.setattr("daskkm.curation.duplicates.driver.AUDITED_ROWS", len(rows))
    out = command("dedup", *flags, "--probes", 1, "-o", "capped").succeeded()
    exact, capped = record("out"), record("capped")
    unit, keep = unit_rows(rows), written("capped")["keep"].to_numpy()
    has_match = np.array([(unit[:row][keep[:row]] @ unit[row] >= 0.9).any() for row in range(len(rows))])
    missed = (has_match & keep).sum()
    assert missed > 0
    assert has_match[~keep].all()
    assert (exact["exact"], capped["exact"]) == (True, False)
    assert capped["audit"] == {"rows": len(rows) - 2, "duplicates": has_match.sum(), "missed": missed}
    assert capped["search"]["visits"] == len(rows) - 2
    assert f"missed {missed} of" in out


@pytest.mark.parametrize("noise", [0, 3e-8, 1e-3])
def test_a_clump_costs_its_size(monkeypatch, noise):
    products, screen = [], pairs.Comparer._screen

    def counting(self, scores, *rest):
        products.append(scores.size)
        return screen(self, scores, *rest)

    monkeypatch.setattr(pairs.Comparer, "_screen", counting)
    rng = np.random.default_rng(0)
    rows = (rng.standard_normal(32) + noise * rng.standard_normal((20_000, 32))).astype(np.float32)
    found = find_duplicates(rows, 0.99)
    assert found.duplicate_of[1:].tolist() == [0] * (len(rows) - 1)
    assert sum(products) < 5 * len(rows)


@pytest.mark.parametrize("settled_rows", [300, 2000])
def test_a_chain_keeps_a_row_for_each_stretch(monkeypatch, settled_rows):
    monkeypatch.setattr(rounds, "_SETTLED_ROWS", settled_rows)
    angles = 0.06 * np.arange(900)
    rows = np.stack([f(angles * speed) for f in (np.sin, np.cos) for speed in (1, 0.37, 0.011)], axis=1)
    truth = brute_force(rows, 0.95)
    assert (truth[0] < 0).sum() > 50
    assert_equals_brute_force(find_duplicates(rows, 0.95, n_clusters=8), truth)


@pytest.mark.parametrize("threshold", [0.99, 0.95, 0.9])
@pytest.mark.parametrize(("against", "prefer"), [(True, False), (False, True), (True, True)])
def test_references_and_precedence(command, monkeypatch, threshold, against, prefer):
    monkeypatch.setattr(rounds, "_SETTLED_ROWS", 40)
    everything = awkward_rows(900)
    rows, references = everything[:750], [everything[750:850].astype(np.float16), everything[850:]] * against
    quality = np.random.default_rng(0).choice([-2.5, -0.0, 0, 1, 7, np.nan], len(rows))
    ids = [f"doc-{row}" for row in range(len(rows))]
    pd.DataFrame({"name": ids, "vector": list(rows), "quality": quality}).to_parquet("in.parquet")
    flags = [flag for each in references for flag in ("--against", saved(each, f"{len(each)}.npy"))]
    flags += ["--prefer", "quality"] * prefer + ["--columns", "vector", "--ids", "name", "-k", 6]
    command("dedup", "in.parquet", "--threshold", threshold, *flags, "-o", "out").succeeded()

    truth = brute_force(rows, threshold, references, quality if prefer else None)
    assert_equals_brute_force(
        written(), truth, [str(at) for each in references for at in range(len(each))] + ids
    )
    if against:
        sources = [0 if 0 <= at < 100 else 1 if 100 <= at < 150 else None for at in truth[0]]
        assert written()["reference"].to_pylist() == sources
        assert record("out")["duplicates_by_reference"] == [sources.count(0), sources.count(1)]
        assert " of reference 0</td>" in Path("out/report.html").read_text()


@pytest.mark.parametrize(
    "values",
    [
        pd.array([2**62, None, 2**62 + 1], "Int64"),
        pd.array([0, None, 2**63], "UInt64"),
        pd.array([False, None, True], "boolean"),
        pd.to_datetime(["1960-01-01", None, "2020-01-01"]),
    ],
)
def test_the_highest_value_is_preferred(command, values):
    pd.DataFrame({"vector": [[1.0, 2.0]] * 3, "mark": values}).to_parquet("in.parquet")
    command("dedup", "in.parquet", "--threshold", 0.9, "--prefer", "mark", "-o", "out").succeeded()
    assert written()["duplicate_of"].to_pylist() == [2, 2, None]


def test_unusable_references_and_precedence_are_refused(command):
    write_shards("docs", awkward_rows(30))
    flags = "dedup", "docs", "--threshold", 0.9, "-o", "out"
    command(*flags, "--prefer", "text").refused("numbers or times")
    command(*flags, "--against", saved(np.ones((4, 5)))).refused("has 5 features")


def test_the_preferred_column_is_no_feature(command):
    frame = pd.DataFrame({"x": [1.0, 2, 0], "y": [0.0, 0, 1], "score": [-50.0, 50, 0], "year": [1, -99, 3]})
    assert find_duplicates(frame.drop(columns="year"), 0.9, prefer="score").keep.tolist() == [
        False,
        True,
        True,
    ]
    frame.to_parquet("in.parquet")
    command(
        "dedup",
        "in.parquet",
        "--threshold",
        0.9,
        "--prefer",
        "score",
        "--keep",
        "year",
        "--columns",
        "x,y",
        "-o",
        "out",
    ).succeeded()
    assert written().column_names[4:] == ["year"]
    assert written()["duplicate_of"].to_pylist() == [1, None, None]


def test_python_takes_references_and_precedence(small_buffers):
    reference, rows = np.split(awkward_rows(700), [200])
    score = np.arange(len(rows)) % 7
    dataset = open_data(pd.DataFrame({"vector": list(rows), "score": score}), keep="score")
    found = find_duplicates(dataset, 0.9, against=reference, prefer="score", n_clusters=4, seed=3)
    assert_equals_brute_force(found, brute_force(rows, 0.9, [reference], score), [*range(200), *range(500)])


@pytest.mark.parametrize("threshold", [0.95, 0.1])
def test_scratch_is_small_and_known_first(command, monkeypatch, threshold):
    rows, sizes, remove = awkward_rows(1500, 96, np.float16), [], rounds.Rounds._update

    def measuring(*arguments):
        sizes.append(sum(path.stat().st_size for path in Path("out").rglob("*") if path.is_file()))
        remove(*arguments)

    monkeypatch.setattr(rounds.Rounds, "_update", measuring)
    flags = "dedup", sharded(rows), "--threshold", threshold, "-k", 40
    out = command(*flags, "-o", "out").succeeded()
    assert rows.nbytes < max(sizes) < 3 * rows.nbytes
    assert out.index("scratch files") < out.index("comparisons") < out.index("routing")

    usage = shutil.disk_usage(".")._replace(free=rows.nbytes)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    command(*flags, "-o", "full").refused("make room")
    assert not Path("full").exists()


def test_ids_kept_columns_and_the_report(command):
    rows, truth = case(0.95)
    table = write_shards("docs", rows)
    command("dedup", "docs", "--threshold", 0.95, "-k", 5, "--keep", "text,source", "-o", "out").succeeded()
    assert written().column_names == ["id", "keep", "duplicate_of", "similarity", "text", "source"]
    assert_equals_brute_force(written(), truth, table["id"].to_pylist())
    assert written().select(["text", "source"]).to_pylist() == table.select(["text", "source"]).to_pylist()

    run = record("out")
    levels = run["duplicates_by_threshold"]
    assert list(levels)[:2] == ["0.95", "0.96"]
    assert levels == {level: (truth[1] >= float(level)).sum() for level in levels}
    assert (run["omitted_rows"], run["passes"]) == (2, 2)
    page = Path("out/report.html").read_text()
    assert "&lt;b&gt;text" in page
    assert "<b>text" not in page


def test_frames_follow_the_input(tmp_path):
    rows, truth = case(0.95)
    frame = pd.DataFrame({"id": 2**60 + np.arange(len(rows)), "vector": list(rows), "keep": "mine"})
    found = find_duplicates(
        open_data(frame, columns="vector", ids="id", keep=["keep"]), 0.95, scratch=tmp_path
    )
    assert isinstance(found, pd.DataFrame)
    assert_equals_brute_force(found, truth, frame.id)
    assert set(found.keep_input) == {"mine"}
    assert names_in(tmp_path) == []

    lazy = find_duplicates(da.from_array(rows, chunks=(400, -1)), 0.95, scratch=tmp_path)
    assert lazy.npartitions == 4
    assert_equals_brute_force(lazy.compute(), truth)


@pytest.mark.parametrize("first", [np.int64(-(2**62) - 1), np.uint64(2**63 + 1)])
def test_pandas_and_dask_read_large_ids_of_matches_unrounded(command, first):
    ids = first + np.arange(3, dtype=first.dtype)
    pd.DataFrame({"id": ids, "vector": [[1.0, 0.0], [0.0, 1.0], [2.0, 0.0]]}).to_parquet("in.parquet")
    command("dedup", "in.parquet", "--threshold", 0.9, "-o", "out").succeeded()
    path = "out/duplicates.parquet"
    for rows in (pd.read_parquet(path), dd.read_parquet(path).compute(scheduler="sync")):
        assert rows.duplicate_of.dropna().tolist() == [int(first)]
        assert rows.id.tolist() == ids.tolist()


def test_the_report_puts_a_match_below_its_duplicate(command):
    vectors = [[1.0, 0.0], [0.0, 1.0], [24.0, 7.0]]
    pd.DataFrame({"id": list("abc"), "vector": vectors, "text": list("xyz")}).to_parquet("in.parquet")
    command("dedup", "in.parquet", "--threshold", 0.9, "--keep", "text", "-o", "out").succeeded()
    pairs = Path("out/report.html").read_text().partition("Example pairs")[2].partition("</table>")[0]
    assert re.findall(r">([^<]+)</td>", pairs) == ["0.96", "c", "z", "matches", "a", "x"]


def test_the_result_aligns_with_a_pandas_frame():
    frame = pd.DataFrame([[1.0, 0.0], [0.0, 1.0], [2.0, 0.0]], index=[2, 0, 1])
    assert frame.loc[find_duplicates(frame, 0.9).keep].index.tolist() == [2, 0]


def test_omitted_rows_are_kept_and_match_nothing(command):
    rows = awkward_rows(200)
    rows[[5, 6]], rows[[7, 8], 0] = np.nan, -9
    rows[8] = rows[7]
    flags = "dedup", saved(rows), "--threshold", 0.9, "--nodata", -9, "-k", 4, "-o", "out"
    command(*flags).refused("row 5 contains NaN")
    command(*flags, "--nan-policy", "omit").succeeded()
    rows[[7, 8]] = np.nan
    assert_equals_brute_force(written(), brute_force(rows, 0.9))
    assert find_duplicates(np.zeros((9, 3)), 0.9, n_clusters=3).keep.all()


def test_bad_requests_are_refused(command):
    path = saved(awkward_rows(50))
    command("fit", path, "-k", 2, "--standardize", "-o", "scaled").succeeded()
    for flags, words in [
        (["--threshold", 98], "at most 1"),
        (["--threshold", 0], "above 0"),
        (["--threshold", "nan"], "threshold"),
        (["--threshold", 0.9, "-k", 51], "more than the 50 rows"),
        (["--threshold", 0.9, "--model", "scaled"], "standardised"),
        (["--threshold", 0.9, "--model", random_centers(3), "-k", 3], "exclude each other"),
        (["--threshold", 0.9, "--probes", 0], "probes"),
    ]:
        command("dedup", path, *flags, "-o", "out").refused(words)
    assert "Memory plan" in command("dedup", path, "--threshold", 0.9, "-o", "out", "--dry-run").succeeded()
    assert not Path("out").exists()
    with pytest.raises(ValueError, match="sparse"):
        find_duplicates(scipy.sparse.eye_array(4, format="csr"), 0.9)


@pytest.mark.parametrize("work", [visits.RouteRows, search.SearchGroups, results._WriteVerdicts])
def test_each_stage_resumes(command, monkeypatch, work):
    rows, truth = case(0.95)
    flags = "dedup", sharded(rows), "--threshold", 0.95, "-k", 20, "-o", "out"
    done = interrupt_at(monkeypatch, work, 1, numbers_only=False)
    command(*flags).failed(1, "--resume")
    command(*flags[:3], 0.9, *flags[4:], "--resume").refused("threshold")
    monkeypatch.setattr("daskkm.curation.stages.buffer_bytes_for", lambda client: 2**16)  # smaller workers
    assert "resuming with" in command(*flags, "--resume").succeeded()
    assert len(set(done)) == len(done)  # no task was done twice
    assert_equals_brute_force(written(), truth)
    assert names_in("out") == RESULTS


def with_reference_and_precedence(rows):
    """The flags for the first hundred rows as a reference, and the answer. Ids count through both."""
    quality = np.random.default_rng(0).random(len(rows) - 100)
    table = {"id": np.arange(100, len(rows)), "vector": list(rows[100:]), "quality": quality}
    pd.DataFrame(table).to_parquet("in.parquet")
    flags = "in.parquet", "--against", saved(rows[:100]), "--prefer", "quality", "--threshold", 0.9
    return flags, brute_force(rows[100:], 0.9, [rows[:100]], quality)


def test_a_search_with_a_reference_and_precedence_resumes(command, monkeypatch):
    flags, truth = with_reference_and_precedence(awkward_rows(700))
    interrupt_at(monkeypatch, search.SearchGroups, 1)
    command("dedup", *flags, "-k", 9, "-o", "out").failed(1, "--resume")
    command("dedup", *flags, "-k", 9, "-o", "out", "--resume").succeeded()
    assert_equals_brute_force(written(), truth, range(700))


def test_a_lost_scratch_file_is_named(command, monkeypatch):
    flags = "dedup", sharded(awkward_rows()), "--threshold", 0.95, "-o", "out"
    interrupt_at(monkeypatch, search.SearchGroups, 0)
    command(*flags).failed(1)
    next(path for path in Path("out").glob(".*/*/routing-0/*") if not path.suffix).unlink()
    command(*flags, "--resume").refused("scratch file is missing")


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["routing", "searching", "matching"])
def test_a_killed_worker_changes_nothing(command, client, small_buffers, stage):
    rows = awkward_rows(4000)
    victim = next(iter(client.run(os.getpid).values()))
    finished = threading.Event()

    def kill_in_the_stage():
        while not finished.is_set():
            if any(Path("out").glob(f".*/*/{stage}-*/[0-9]*.json")):
                return os.kill(victim, signal.SIGKILL)
            time.sleep(0.002)

    if stage == "matching":
        flags, truth = with_reference_and_precedence(rows)
    else:
        flags, truth = (sharded(rows, 40), "--threshold", 0.9), brute_force(rows, 0.9)
    flags += "--model", random_centers(60), "-o", "out"
    killer = threading.Thread(target=kill_in_the_stage)
    killer.start()
    try:
        outcome = command("dedup", *flags, "--scheduler", client.scheduler.address)
    finally:
        finished.set()
        killer.join()
    assert outcome.status == 0, outcome.err
    assert record("out")["workers_lost"] == 1
    assert_equals_brute_force(written(), truth, range(len(rows)))
    assert names_in("out") == RESULTS
