import json
from functools import partial

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from daskkm import fitting, open_data
from daskkm.commands import execution
from daskkm.commands.progress import Display
from daskkm.engine.held import StateLost
from daskkm.files.locations import Location
from daskkm.fitting.sweep import sweep, sweep_footprint
from daskkm.job import SweepJob, job_from_flags
from daskkm.kernels.cuda.backend import CudaBackend
from tests.emulator import EmulatedDevice
from tests.product.commands import centers, names_in, record, store

MEASURES = ["inertia", "silhouette", "davies_bouldin", "imbalance"]


def plain_measures(rows, centres, weights):
    centres = centres.astype(float)
    distances = np.sqrt(np.square(rows[:, None].astype(float) - centres).sum(axis=2))
    labels, (a, b) = distances.argmin(axis=1), np.sort(distances, axis=1)[:, :2].T
    clusters = range(len(centres))
    spreads = [np.average(a[labels == i], weights=weights[labels == i]) for i in clusters]
    worst = [
        max((spreads[i] + spreads[j]) / np.linalg.norm(centres[i] - centres[j]) for j in clusters if j != i)
        for i in clusters
    ]
    imbalance = len(centres) * np.square(np.bincount(labels)).sum() / len(rows) ** 2
    return [(weights * a**2).sum(), np.average((b - a) / b, weights=weights), np.mean(worst), imbalance]


@pytest.fixture
def uncached(monkeypatch):
    """Each pass then reads the store."""

    def open_engine_for(*arguments, **options):
        return fitting.open_engine_for(*arguments, **options, _host_cache_bytes=0)

    monkeypatch.setattr(execution, "open_engine_for", open_engine_for)


def test_nine_values_share_their_reads_and_have_the_bits_of_single_fits(command, uncached, data, rows):
    out = command("sweep", data, "-k", "2:10", "-o", "out", "--seed", 1).succeeded()
    assert "highest at k = 4" in out
    assert set(names_in("out")) == {
        *(f"k-{k}" for k in range(2, 11)),
        "report.html",
        "run.json",
        "sweep.parquet",
    }
    table = pd.read_parquet("out/sweep.parquet")
    assert list(table) == ["k", *MEASURES]
    assert table["k"].tolist() == list(range(2, 11))
    reads = []
    for k, *measures in table.itertuples(index=False):
        command("fit", data, "-k", k, "-o", k, "--seed", 1).succeeded()
        assert centers(f"out/k-{k}").tobytes() == centers(str(k)).tobytes()
        expected = plain_measures(rows, centers(str(k)), np.ones(len(rows)))
        np.testing.assert_allclose(measures, expected, rtol=1e-10)
        reads.append(record(str(k))["bytes_read"] / rows.nbytes)
    # A single fit's reads include its labelling, so this is its seeding and iterations plus two.
    assert record("out")["bytes_read"] / rows.nbytes == record("out")["passes"] <= max(reads) + 1 < sum(reads)
    assert min(reads) > 2
    command("predict", "out/k-4", data, "-o", "labels").succeeded()
    assert record("labels")["inertia"] == table["inertia"][2]


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--init k-means||", "--sample-size 40% --n-init 2 --init random"])
def test_weights_omitted_rows_and_preparation_on_workers(on_cluster, rows, flags):
    rows[7] = np.nan
    weights = np.random.default_rng(1).integers(0, 4, len(rows))
    np.save("weights.npy", weights)
    given = (store("rows.zarr", rows), "--weights", "weights.npy", "--nan-policy", "omit", "--seed", 0)
    given += ("--standardize", "--metric", "cosine", *flags.split())
    on_cluster("sweep", *given, "-k", "5,1,3", "-o", "out").succeeded()
    on_cluster("fit", *given, "-k", 5, "-o", "single").succeeded()
    assert centers("out/k-5").tobytes() == centers("single").tobytes()
    if "--sample-size" in flags:  # one draw, the labels and the measures
        assert record("out")["passes"] == record("single")["passes"] + 1

    with np.load("out/k-5/model.npz") as model:
        prepared = (np.delete(rows, 7, axis=0) - model["offset"]) / model["scale"]
    prepared /= np.linalg.norm(prepared, axis=1, keepdims=True)
    table = pd.read_parquet("out/sweep.parquet").set_index("k")
    for k in (3, 5):
        expected = plain_measures(prepared, centers(f"out/k-{k}"), np.delete(weights, 7))
        np.testing.assert_allclose(table.loc[k], expected, rtol=1e-5)  # prepared rows are float32
    assert table.loc[1].isna().tolist() == [False, True, True, False]
    assert record("out")["omitted_rows"] == 1


def test_a_stopped_sweep_resumes_with_the_seed_that_it_drew(command, data, tmp_path, monkeypatch):
    job = {"command": "sweep", "input": str(data), "output": "out", "k": [6, "7:9"], "tol": 0}
    (tmp_path / "job.yaml").write_text(json.dumps(job))

    def interrupt(display, name, detail=""):
        if detail.startswith("pass 8,"):
            raise KeyboardInterrupt("SIGINT")

    with monkeypatch.context() as patched:
        patched.setattr(Display, "phase", interrupt)
        command("run", "job.yaml").failed(1, "SIGINT", "--resume")
    command("run", "job.yaml").refused("--resume")
    command("sweep", data, "-k", "6:8", "--tol", 0, "-o", "out", "--resume").refused("n_clusters")
    command("run", "job.yaml", "--resume").succeeded()
    assert "already holds" in command("run", "job.yaml", "--resume").succeeded()

    seed = record("out")["parameters"]["seed"]
    command("sweep", data, "-k", "6:9", "--tol", 0, "--seed", seed, "-o", "whole").succeeded()
    assert record("out")["resumed"]
    assert record("out")["passes"] < record("whole")["passes"]
    assert (tmp_path / "out/sweep.parquet").read_bytes() == (tmp_path / "whole/sweep.parquet").read_bytes()

    (tmp_path / "out/k-notes").write_text("mine")
    command("sweep", data, "-k", 2, "-o", "out", "--overwrite").succeeded()
    assert names_in("out") == ["k-2", "k-notes", "report.html", "run.json", "sweep.parquet"]


@pytest.mark.filterwarnings("always:Number of distinct clusters:sklearn.exceptions.ConvergenceWarning")
def test_more_clusters_than_distinct_rows(command):
    np.save("rows.npy", np.repeat([[0.0], [1.0], [5.0]], 4, axis=0))
    outcome = command("sweep", "rows.npy", "-k", "3:4", "-o", "out", "--init", "random", "--seed", 0)
    assert (outcome.status, outcome.err.count("distinct clusters")) == (0, 1)
    table = pd.read_parquet("out/sweep.parquet")
    assert table[["inertia", "davies_bouldin"]].to_numpy().tolist() == [[0, 0], [0, 0]]
    assert table["imbalance"].tolist() == pytest.approx([1, 4 / 3])


def test_a_failure_of_all_fits_or_of_one_leaves_nothing(command, rows, tmp_path):
    rows[5:] = np.nan
    np.save("rows.npy", rows)
    command("sweep", "rows.npy", "-k", "2:9", "-o", "out").refused("row 5")
    assert names_in(tmp_path) == ["rows.npy"]
    command("sweep", "rows.npy", "-k", "2,9", "-o", "out", "--nan-policy", "omit").refused("9", "5 usable")


@pytest.mark.parametrize(
    ("values", "word"),
    [
        ("9:2", "backwards"),
        ("2:", "range"),
        ("0:3", "n_clusters"),
        ("2:9999999999", "256"),
        ("2,3001", "3000"),
    ],
)
def test_bad_values(command, data, values, word):
    command("sweep", data, "-k", values, "-o", "out").refused(word)


@settings(derandomize=True, max_examples=25)
@given(st.integers(1, 99), st.integers(0, 99), st.integers(1, 9), st.lists(st.integers(1, 300), max_size=4))
def test_lists_and_ranges(first, length, step, others):
    text = ", ".join([f"{first}:{first + length}:{step}", *map(str, others)])
    job = job_from_flags(SweepJob, {"input": "a", "output": "b", "n_clusters": text})
    assert job.n_clusters == sorted({*range(first, first + length + 1, step), *others})


def test_a_lost_sample_is_drawn_again(command, data, monkeypatch):
    flags = (data, "-k", "6,9", "--sample-size", 1000, "--seed", 0, "--tol", 0, "-o")
    command("sweep", *flags, "whole").succeeded()
    phase = Display.phase

    def lose(display, name, detail=""):
        if detail.startswith("pass 7,"):
            raise StateLost
        phase(display, name, detail)

    monkeypatch.setattr(Display, "phase", lose)
    command("sweep", *flags, "out").succeeded()
    assert record("out")["passes"] == record("whole")["passes"] + 1
    assert centers("out/k-9").tobytes() == centers("whole/k-9").tobytes()


@pytest.mark.slow
@pytest.mark.emulated
def test_fits_that_share_a_gpu_have_the_bits_of_single_ones(data, rows, tmp_path):
    dataset = open_data(data)
    fits = [fitting.Parameters(k, init="random", max_iter=2, seed=0) for k in (3, 5)]
    options = {"_backend_factory": partial(CudaBackend, EmulatedDevice(), fused=True), "client": None}
    with fitting.open_engine_for(
        dataset, fits[-1], passes=[sweep_footprint(dataset, fits)], **options
    ) as engine:
        found = sweep(engine, dataset, fits, Location(tmp_path / "checkpoints"), lambda *_: None)
        for parameters, measured in zip(fits, found.values(), strict=True):
            alone = fitting.fit(engine, dataset, parameters).model.centers
            assert measured.fit.model.centers.tobytes() == alone.tobytes()
            expected = plain_measures(rows, alone, np.ones(len(rows)))[1:3]
            np.testing.assert_allclose([measured.silhouette, measured.davies_bouldin], expected, rtol=1e-9)
