"""``--balance`` and ``--levels``, from the fit to the commands that take its result."""

import os
import re
import runpy
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist

from daskkm import KMeans, load_model
from daskkm.errors import InputError
from tests.algorithms.helpers import run_fit
from tests.product.commands import ROOT, centers, labels, record, store


def test_written_labels_and_partitions_hold_the_bounds(command, rows):
    rows[:900] = rows[0]
    store("copies.zarr", rows)
    command("fit", "copies.zarr", "-k", 12, "--balance", 1, "--seed", 0, "-o", "fit").succeeded()
    assert np.bincount(labels("fit")).tolist() == [250] * 12
    squares, balance = cdist(rows, centers("fit"), "sqeuclidean"), record("fit")["balance"]
    is_displaced = squares[np.arange(3000), labels("fit")] > squares.min(axis=1) * (1 + 1e-9)
    sizes = dict.fromkeys(["lower_bound", "upper_bound", "smallest", "largest"], 250)
    assert balance == sizes | {"displaced_share": is_displaced.mean(), "gap": pytest.approx(0, abs=1e-5)}
    assert "250 to 250" in Path("fit/report.html").read_text()

    command("fit", "copies.zarr", "--init", "fit", "--max-iter", 1, "-o", "warm").succeeded()
    assert np.bincount(labels("warm")).tolist() == [250] * 12

    np.save("same.npy", rows)
    command("partition", "fit", "same.npy", "-o", "parts").succeeded()
    np.testing.assert_array_equal(
        pd.read_parquet("parts/rows.parquet").sort_values("id").label, labels("fit")
    )

    np.save("new.npy", new := rows[::-1] + np.float32(0.01))
    by_prices = (cdist(new, centers("fit"), "sqeuclidean") + load_model("fit").prices_).argmin(axis=1)
    command("partition", "fit", "new.npy", "-o", "new-parts").succeeded()
    np.testing.assert_array_equal(
        pd.read_parquet("new-parts/rows.parquet").sort_values("id").label, by_prices
    )
    command("predict", "fit", "new.npy", "--top", 2, "-o", "top").succeeded()
    np.testing.assert_array_equal(labels("top"), by_prices)


@pytest.mark.slow
def test_workers_give_the_bits_of_one_process_also_after_a_loss(client, tmp_path, monkeypatch):
    monkeypatch.setattr("daskkm.balance.assignment.KEPT_ROWS", 2**12)
    rows = np.random.default_rng(0).standard_normal((80_000, 96), np.float32)
    data, options = store(tmp_path / "x.zarr", rows, 8000), {"balance": 1, "max_iter": 2, "seed": 0}
    moments = [("iterating", 0), ("balancing", 0)]  # a pass lies between, in which the first loss is seen

    def kill_one(progress):
        if (progress.phase, progress.iteration) in moments:
            moments.pop(0)
            client.wait_for_workers(2)
            os.kill(min(client.run(os.getpid).values()), signal.SIGKILL)

    here = run_fit(data, 160, engine_options={"client": None}, **options)[0].model
    there, stats = run_fit(data, 160, on_progress=kill_one, **options)
    assert stats.workers_lost
    assert there.model.sizes.tolist() == [500] * 160
    for name in ("centers", "prices", "moved_rows", "moved_labels"):
        np.testing.assert_array_equal(getattr(there.model, name), getattr(here, name))


@pytest.fixture
def topics():
    """Six far topics of very unequal sizes."""
    rng = np.random.default_rng(0)
    topic = np.repeat(np.arange(6), [4000, 2000, 900, 500, 500, 100])
    return topic, (12 * np.eye(6)[topic] + rng.standard_normal((len(topic), 6))).astype(np.float32)


@pytest.mark.parametrize("source", ["fit", "predicted"])
def test_a_sample_is_shared_out_from_the_top_level_down(command, topics, source):
    topic, rows = topics
    np.save("x.npy", rows)
    command("fit", "x.npy", "-k", 300, "--levels", "60,6", "--seed", 0, "-o", "fit").succeeded()
    command("predict", "fit", "x.npy", "-o", "predicted").succeeded()
    command("sample", source, "--size", 1600, "--seed", 0, "-o", "sample").succeeded()
    clusters = pd.read_parquet(f"{source}/clusters.parquet")
    pd.testing.assert_frame_equal(
        load_model("fit").summary().filter(like="level"), clusters[["level_1", "level_2"]]
    )
    assert (clusters.groupby("level_1").level_2.nunique() == 1).all()

    sample = pd.read_parquet("sample/sample.parquet").merge(clusters[["label", "level_1", "level_2"]])
    assert np.bincount(topic[sample.id]).tolist() == [300] * 5 + [100]
    taken = (
        clusters.groupby(["level_2", "level_1"])[["size"]]
        .sum()
        .assign(n=sample.value_counts(["level_2", "level_1"]))
    )
    assert (taken.n >= np.minimum(taken["size"], taken.groupby("level_2").n.transform("max") - 1)).all()
    assert all(f"Level {number}" in Path(source, "report.html").read_text() for number in (1, 2))


@pytest.mark.parametrize("levels", [(3, 3), (8,), (2, 4), (0,), (2.5,), "4,2"])
def test_levels_that_do_not_fall_are_refused(rows, levels):
    with pytest.raises(InputError, match="levels must"):
        KMeans(8, levels=levels).fit(rows)


def test_levels_change_no_cluster(rows):
    plain, tiered = (KMeans(20, levels=levels, random_state=0).fit(rows) for levels in (None, (4, 1)))
    np.testing.assert_array_equal(tiered.cluster_centers_, plain.cluster_centers_)
    assert tiered.summary().filter(like="level").nunique().tolist() == [4, 1]


def test_the_guide(command, tmp_path):
    runpy.run_path(str(ROOT / "pipelines/sample_data.py"))["embeddings"](
        tmp_path / "demo/embeddings", shard_rows=200, n_features=16
    )
    for line in re.findall(r"^daskkm (.*)", (ROOT / "docs/sizes-and-levels.md").read_text(), re.MULTILINE):
        command(*line.split()).succeeded()
    assert [len(pd.read_parquet(f"demo/equal-shards/rows.parquet/label={at}")) for at in range(16)] == [
        150
    ] * 16
    assert len(pd.read_parquet("demo/even-sample/sample.parquet")) == 600
