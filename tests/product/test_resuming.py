"""A run that is stopped again and again repeats little, and ends as an undisturbed one."""

import itertools
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.sparse import random_array, save_npz

from daskkm.engine import BaseEngine, blocks
from daskkm.errors import StoreError
from daskkm.outputs.labels import LabelWriter
from tests.product.commands import centers, contents, record

pytestmark = pytest.mark.slow

ROWS = np.random.default_rng(0).standard_normal((49 * 64, 16), np.float32)


@pytest.fixture(autouse=True)
def small_blocks(command, monkeypatch):
    monkeypatch.setitem(blocks._RULES, "cpu", blocks._BlockRule(49, 1, 64, 2**25))
    np.save("rows.npy", ROWS)


def stop_after(monkeypatch, owner, name, count):
    """Each run is interrupted in that call of the method. Returns all calls that were let through."""
    original, calls, in_this_run = getattr(owner, name), [], itertools.count(1)

    def counted(*arguments, **options):
        if next(in_this_run) % (count + 1) == 0:
            raise KeyboardInterrupt
        calls.append(arguments)
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, counted)
    return calls


def run_to_the_end(command, *arguments):
    for n_runs in range(1, 200):
        if (outcome := command(*arguments, "-o", "out", "--resume")).status == 0:
            return n_runs, outcome.out
        outcome.failed(1, "--resume")
    pytest.fail("it never ends")


def assert_same_result(label_format="zarr"):
    assert contents(Path("out") / f"labels.{label_format}") == contents(
        Path("whole") / f"labels.{label_format}"
    )
    pd.testing.assert_frame_equal(*(pd.read_parquet(f"{each}/clusters.parquet") for each in ("out", "whole")))
    assert record("out")["inertia"] == record("whole")["inertia"]
    assert record("out")["files"] == record("whole")["files"]


@pytest.mark.parametrize("label_format", ["zarr", "parquet"])
def test_predict_keeps_its_finished_blocks(command, monkeypatch, label_format):
    table = {
        "x": pa.FixedSizeListArray.from_arrays(ROWS.ravel(), 16),
        "text": [f"t{at}" if at % 9 else None for at in range(len(ROWS))],
    }
    pq.write_table(pa.table(table), "rows.parquet")
    command("fit", "rows.npy", "-k", 7, "--seed", 0, "-o", "model").succeeded()
    predict = (
        "predict",
        "model",
        "rows.parquet",
        "--keep",
        "text",
        "--top",
        2,
        "--label-format",
        label_format,
    )
    command(*predict, "-o", "whole").succeeded()
    written = stop_after(monkeypatch, LabelWriter, "write", 42)
    n_runs, out = run_to_the_end(command, *predict)
    assert (n_runs, "blocks labelled" in out) == (2, True)
    assert len(written) == 49
    assert record("out")["bytes_read"] <= 7 * 64 * 64
    assert_same_result(label_format)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("init", ["auto", "hierarchical", "k-means++", "k-means||"])
def test_a_fit_that_is_stopped_after_every_few_passes_still_ends(command, monkeypatch, init, sparse):
    save_npz("rows.npz", random_array((900, 40), density=0.2, format="csr", rng=0))
    fit = (
        "fit",
        "rows.npz" if sparse else "rows.npy",
        "-k",
        20,
        "--init",
        init,
        "--seed",
        0,
        "--max-iter",
        3,
    )
    fit += () if sparse else ("--standardize",)
    with monkeypatch.context() as patched:
        undisturbed = stop_after(patched, BaseEngine, "reduce", 10**6)
        command(*fit, "-o", "whole").succeeded()
    passes = stop_after(monkeypatch, BaseEngine, "reduce", 9 if init == "hierarchical" else 2)
    assert run_to_the_end(command, *fit)[0] > 1
    assert len(passes) <= len(undisturbed) + 2
    assert centers("out").tobytes() == centers("whole").tobytes()
    assert_same_result()


@pytest.mark.parametrize("flags", [(), ("--standardize",)])
def test_no_sample_is_drawn_once_training_is_over(command, monkeypatch, flags):
    fit = ("fit", "rows.npy", "-k", 7, "--seed", 0, "--sample-size", 500, *flags)
    command(*fit, "-o", "whole").succeeded()
    stop_after(monkeypatch, LabelWriter, "write", 42)
    _, out = run_to_the_end(command, *fit)
    assert "sampling" not in out
    assert record("out")["bytes_read"] <= 7 * 64 * 64
    assert_same_result()


def test_finished_labels_outlive_an_input_that_is_away_for_a_while(command, monkeypatch):
    command("fit", "rows.npy", "-k", 7, "--seed", 0, "-o", "model").succeeded()
    write = LabelWriter.write

    def vanish(writer, start, *arguments):
        if start == 42 * 64:
            raise StoreError("the input store has changed since it was opened")
        return write(writer, start, *arguments)

    with monkeypatch.context() as patched:
        patched.setattr(LabelWriter, "write", vanish)
        command("predict", "model", "rows.npy", "-o", "out").refused("has changed")
    command("predict", "model", "rows.npy", "-o", "out", "--resume").succeeded()
    assert record("out")["bytes_read"] <= 7 * 64 * 64


def test_labels_of_refused_rows_do_not_stand_in_the_way_of_corrected_ones(command):
    command("fit", "rows.npy", "-k", 7, "--seed", 0, "-o", "model").succeeded()
    np.save("more.npy", np.concatenate([ROWS, np.full((1, 16), np.nan, np.float32)]))
    command("predict", "model", "more.npy", "-o", "out").refused("NaN")
    np.save("more.npy", ROWS)
    command("predict", "model", "more.npy", "-o", "out").succeeded()
