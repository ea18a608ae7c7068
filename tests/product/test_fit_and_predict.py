import io
import json
import os
import sys

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray as xr
from rich.console import Console

from daskkm import KMeans, load_model
from daskkm.commands.progress import Display
from daskkm.fitting import Progress
from tests import oracle
from tests.inputs.s3 import KEY, SECRET, s3_server  # noqa: F401
from tests.product.commands import COMMAND, RESULTS, centers, labels, names_in, record, run_process, store


def test_fit_uses_its_own_threads_and_writes_the_contract(command, tmp_path, data, rows):
    out = command("fit", data, "-k", 4, "-o", "out", "--backend", "cpu").succeeded()
    assert [worker["name"] for worker in record("out")["workers"]] == ["this process"]
    assert all(word in out for word in ("seeding", "iterating 1/300", "inertia", "GB/s", "left", "labelling"))
    assert "\x1b" not in out

    output = tmp_path / "out"
    assert names_in(output) == RESULTS
    expected, squared = oracle.assign(rows, centers(output))
    written = xr.open_zarr(output / "labels.zarr")
    assert written.labels.dtype == np.int32
    np.testing.assert_array_equal(written.labels, expected)
    np.testing.assert_allclose(written.distances, np.sqrt(squared), rtol=1e-6)
    with np.load(output / "model.npz", allow_pickle=False) as model:
        np.testing.assert_array_equal(model["sizes"], np.bincount(expected))
        assert json.loads(str(model["metadata"]))["format_version"] == 1

    run = record(output)
    assert run["inertia"] == pytest.approx(squared.sum(), rel=1e-9)
    assert (run["format_version"], run["converged"], run["backend"]) == (1, True, "cpu")
    assert run["bytes_read"] == rows.nbytes
    assert run["passes"] > run["n_iter"] == len(run["history"]) > 0
    assert set(run["history"][0]) >= {"inertia", "shift", "seconds", "rechecked_share"}
    assert set(run["versions"]) >= {"python", "daskkm", "dask", "zarr"}
    assert set(run["seconds"]["work"]) == {"read", "transfer", "compute", "reduce"}
    assert 0 < sum(run["seconds"]["phases"].values()) <= run["seconds"]["total"]
    assert run["kernels"] == run["workers"][0]["kernels"]
    assert (run["omitted_rows"], run["absent_chunks"]["count"], run["warnings"]) == (0, 0, [])

    # The seed that was drawn repeats the run, also through the estimator.
    again = KMeans(4, random_state=run["parameters"]["seed"], backend="cpu").fit(data)
    np.testing.assert_array_equal(again.cluster_centers_, centers(output))


def test_help_imports_nothing_heavy():
    outcome = run_process(sys.executable, "-X", "importtime", "-m", "daskkm", "fit", "--help")
    assert outcome.status == 0
    assert "--memory-limit" in outcome.out
    imported = {line.rpartition("|")[2].strip() for line in outcome.err.splitlines()}
    assert "click" in imported
    assert not imported & {"numpy", "dask", "distributed", "zarr", "numba", "sklearn", "pydantic", "rich"}


def test_given_centres_and_weights(command):
    np.save("rows.npy", np.array([[0.0], [4.0], [100.0]]))
    np.save("weights.npy", np.array([3, 1, 2]))
    np.save("start.npy", np.array([[90.0], [2.0]]))
    flags = ("--init", "start.npy", "--weights", "weights.npy")
    command("fit", "rows.npy", "-k", 2, "-o", "out", *flags).succeeded()
    assert centers("out").tolist() == [[100], [1]]
    assert record("out")["inertia"] == 12

    again = ("fit", "rows.npy", "-k", 2, "-o", "out", *flags, "--resume")
    assert "already holds" in command(*again).succeeded()
    np.save("start.npy", np.array([[2.0], [90.0]]))
    command(*again).refused("its init is")


def test_every_fit_flag_reaches_the_fit(command, data, rows):
    flags = "--init random --n-init 2 --max-iter 3 --tol 0 --seed 7 --metric cosine --standardize"
    out = command("fit", data, "-k", 9, "-o", "out", *flags.split(), "--sample-size", "20%").succeeded()
    assert "sample inertia" in out
    same = KMeans(9, init="random", n_init=2, max_iter=3, tol=0, random_state=7, metric="cosine")
    same.set_params(standardize=True, sample_size=0.2).fit(data)
    np.testing.assert_array_equal(centers("out"), same.cluster_centers_)
    np.testing.assert_array_equal(labels("out"), load_model("out/model.npz").predict(rows))
    assert (record("out")["n_iter"], record("out")["converged"]) == (3, False)


def test_predict_applies_the_model_to_other_rows(command, data, rows):
    command("fit", data, "-k", 4, "-o", "fitted", "--standardize", "--seed", 0).succeeded()
    other = rows[::-2].copy()
    other[5, 1] = np.nan
    np.save("other.npy", other)
    command("predict", "fitted/model.npz", "other.npy", "-o", "out").refused("row 5")
    command("predict", "fitted", "other.npy", "-o", "out", "--nan-policy", "omit").succeeded()
    expected = labels("fitted")[::-2].copy()
    expected[5] = -1
    np.testing.assert_array_equal(labels("out"), expected)
    assert names_in("out") == ["clusters.parquet", "labels.zarr", "report.html", "run.json"]
    assert (record("out")["passes"], record("out")["omitted_rows"]) == (1, 1)
    command("predict", "fitted", "other.npy", "-o", "fitted", "--overwrite").refused("holds the input")


def test_every_format_gives_the_same_labels(command, tmp_path, rows):
    folder = tmp_path / "données d'été [1]"
    (folder / "npy").mkdir(parents=True)
    (folder / "parquet").mkdir()
    names = list("abcde")
    for index, shard in enumerate(np.array_split(rows, 12)):
        np.save(folder / "npy" / f"part-{index}.npy", shard)
        table = pa.table({"vector": list(shard), **dict(zip(names, shard.T, strict=True))})
        pq.write_table(table, folder / "parquet" / f"part-{index}.parquet")
    with h5py.File(folder / "rows.h5", "w") as file:
        file["group/rows"], file["other"] = rows, rows[:9]
    cube = xr.DataArray(rows.reshape(50, 60, 5), dims=("y", "x", "wavelength"), name="cube")
    cube.to_zarr(folder / "cube.zarr", consolidated=False)
    variables = cube.assign_coords(wavelength=names).to_dataset("wavelength")
    variables.to_zarr(folder / "variables.zarr", consolidated=False)
    np.save("start.npy", rows[:6])

    inputs = [
        (store(folder / "rows.zarr", rows),),
        (folder / "npy",),
        (folder / "parquet", "--columns", "vector"),
        (folder / "parquet", "--columns", "a, b,c,d,e"),
        (folder / "rows.h5", "--array", "group/rows"),
        (folder / "cube.zarr", "--feature-dim", "wavelength"),
        (folder / "variables.zarr", "--variables", "a,b,c,d,e"),
    ]
    expected = KMeans(6, init=rows[:6], max_iter=2).fit(rows).labels_
    for index, source in enumerate(inputs):
        output = folder / f"résultat {index}"
        command("fit", *source, "-k", 6, "--init", "start.npy", "--max-iter", 2, "-o", output).succeeded()
        np.testing.assert_array_equal(labels(output).ravel(), expected)
    assert labels(output).shape == (50, 60)


def test_parquet_labels_carry_ids_and_no_data(on_cluster):
    table = {"name": ["p", "q", "r", "s", "t"], "x": [0, 2, -9999, 10, 12]}
    pq.write_table(pa.table(table), "rows.parquet")
    flags = "--ids name --columns x --nodata -9999 --nan-policy omit --label-format parquet"
    on_cluster("fit", "rows.parquet", "-k", 2, "-o", "out", "--seed", 0, *flags.split()).succeeded()
    written = pq.read_table("out/labels.parquet").to_pydict()
    assert written["id"] == table["name"]
    assert [centers("out")[label, 0] for label in written["label"] if label >= 0] == [1, 1, 11, 11]
    np.testing.assert_array_equal(written["distance"], [1, 1, np.nan, 1, 1])
    assert written["label"][2] == -1


def test_dry_run_prints_the_plan_and_writes_nothing(on_cluster, data, tmp_path):
    out = on_cluster("fit", data, "-k", 4, "-o", "out", "--dry-run").succeeded().lower()
    assert all(word in out for word in ("3,000 rows", "block", "resident", "workspace", "pass"))
    assert names_in(tmp_path) == ["data.zarr"]


@pytest.mark.slow
def test_object_storage_in_and_out(on_cluster, s3_server, data, rows, tmp_path):  # noqa: F811
    job = {"input": s3_server.upload(data, "data.zarr"), "output": s3_server.url("out"), "k": 4, "seed": 0}
    (tmp_path / "job.yaml").write_text(json.dumps(job | {"storage_options": s3_server.options}))
    printed = on_cluster("run", "job.yaml").succeeded()
    s3_server.fs.get(s3_server.url("out"), str(tmp_path / "copy"), recursive=True)
    assert names_in("copy") == RESULTS
    np.testing.assert_array_equal(labels("copy"), oracle.assign(rows, centers("copy"))[0])
    assert "already holds" in on_cluster("run", "job.yaml", "--resume").succeeded()
    refusal = on_cluster("run", "job.yaml")
    refusal.refused("--overwrite")
    texts = [(tmp_path / "copy" / name).read_text() for name in ("report.html", "run.json")]
    public = printed + refusal.err + "".join(texts)
    assert KEY not in public
    assert SECRET not in public

    # With flags alone the credentials come from the environment, which the workers inherit.
    arguments = ("predict", s3_server.url("out/model.npz"), job["input"], "-o", s3_server.url("predicted"))
    run_process(*COMMAND, *arguments, "--workers", 1, env=os.environ | s3_server.environment).succeeded()
    s3_server.fs.get(s3_server.url("predicted"), str(tmp_path / "predicted"), recursive=True)
    np.testing.assert_array_equal(labels("predicted"), labels("copy"))


def _shown(terminal, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    console = Console(file=io.StringIO(), force_terminal=terminal, width=80)
    with Display(console) as display:
        display.expect(n_rows=10**9, row_bytes=8)
        display.expect_fit(None, restarts=2)
        display.on_event(Progress("seeding", 0, 0, 64))
        display.on_rows(10**8)
        display.on_event(Progress("iterating", 0, 40, 100, inertia=1234.5, shift=1.0, seconds=4.0))
    return console.file.getvalue()


def test_progress_is_plain_lines_off_a_terminal_and_redrawn_on_one(monkeypatch):
    line = "iterating 40/100 (start 1/2)  inertia 1234.5  2 GB/s  at most 0:10:40 left"
    assert _shown(False, monkeypatch).splitlines() == ["seeding 0/64 (start 1/2)", line]
    on_terminal = _shown(True, monkeypatch)
    assert line in on_terminal
    assert "\x1b[2K" in on_terminal


def test_a_long_pass_still_prints_lines(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("daskkm.commands.progress.monotonic", lambda: now[0])
    console = Console(file=io.StringIO(), force_terminal=False, width=120)
    with Display(console) as display:
        display.expect(n_rows=10**9, row_bytes=100)
        display.on_event(Progress("labelling"))
        for now[0], done in ((10, 10**8), (50, 25 * 10**7)):
            display.on_rows(done)
    assert console.file.getvalue().splitlines() == [
        "labelling",
        "labelling  25% of a pass  0.5 GB/s  0:02:30 left in it",
    ]
    assert display.phase_seconds == {"labelling": 50}
