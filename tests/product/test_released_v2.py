"""What the release in tests/released/v2 wrote or read opens whole, and means the same."""

import json
import os
import pickle
from pathlib import Path

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import yaml

from daskkm import KMeans, load_model, open_data
from daskkm.commands import load_job
from daskkm.config import load_cluster_config
from tests import oracle, released
from tests.algorithms.helpers import run_fit
from tests.algorithms.test_checkpoint import OPTIONS, assert_same, stop
from tests.product.commands import centers, contents, labels, record

RELEASED = released.FOLDER / "v2"
ROWS = np.load(RELEASED / "rows.npy")
EXPECTED = dict(np.load(RELEASED / "expected.npz"))
FINISHED = {
    "fit": "fit rows.npy -k 5 --seed 0",
    "predict": "predict results/fit rows.npy --top 2 --label-format parquet",
    "sweep": "sweep rows.npy -k 3,5 --seed 0",
    "partition": "partition results/fit rows.npy",
    "dedup": "dedup rows.npy --threshold 0.9999",
    "sample": "sample results/fit --size 50 --seed 0",
}
INPUT_OF_MODEL = {
    "plain": "rows.npy",
    "cosine": "table.parquet",  # the model's feature names choose among its columns
    "read-with": "group.zarr --array measured --nodata -9999",
}


@pytest.fixture(autouse=True)
def restored(command, tmp_path):
    released.restore("v2", tmp_path)


def stored(path):
    """The metadata and arrays of a model or checkpoint, read without daskkm."""
    with np.load(path) as archive:
        arrays = dict(archive)
    return json.loads(str(arrays.pop("metadata"))), arrays


@pytest.mark.parametrize("name", INPUT_OF_MODEL)
def test_a_model_gives_its_labels(command, name):
    command("predict", f"models/{name}.npz", *INPUT_OF_MODEL[name].split(), "-o", "out").succeeded()
    np.testing.assert_array_equal(labels("out"), EXPECTED[f"{name}_labels"])


@pytest.mark.parametrize("name", INPUT_OF_MODEL)
def test_a_model_loses_nothing_when_it_is_loaded_and_saved(name):
    load_model(f"models/{name}.npz").save("again.npz")
    (metadata, arrays), (new_metadata, new_arrays) = stored(f"models/{name}.npz"), stored("again.npz")
    for key, values in arrays.items():
        np.testing.assert_array_equal(new_arrays[key], values, strict=True)
    assert new_metadata["parameters"].items() >= metadata.pop("parameters").items()
    del metadata["format_version"]
    assert {key: new_metadata[key] for key in metadata} == metadata


def test_a_model_keeps_how_it_prepares_rows():
    table, model = pd.read_parquet("table.parquet"), load_model("models/cosine.npz")
    assert (model.metric, model.standardize, list(model.feature_names_in_)) == ("cosine", True, list("abcd"))
    np.testing.assert_allclose(model.mean_, np.average(table[list("abcd")], 0, table.weight), rtol=1e-6)
    np.testing.assert_array_equal(model.cluster_sizes_, np.bincount(EXPECTED["cosine_labels"]))


def test_a_model_remembers_how_its_input_was_read(command):
    command("predict", "models/read-with.npz", "group.zarr", "-o", "out").succeeded()
    np.testing.assert_array_equal(labels("out"), EXPECTED["read-with_labels"])
    assert (labels("out") == -1).any()


def test_a_pickled_estimator_is_whole():
    model = pickle.loads(Path("kmeans.pickle").read_bytes())
    table = pd.read_parquet("table.parquet")
    features = table[list("abcd")]
    assert model.get_params().keys() == KMeans().get_params().keys()
    assert (model.n_clusters, model.random_state, model.standardize, model.tol) == (5, 0, True, 1e-4)
    assert (model.inertia_, model.n_iter_) == (EXPECTED["pickle_inertia"], EXPECTED["pickle_n_iter"])
    np.testing.assert_array_equal(model.cluster_centers_, EXPECTED["pickle_centers"])
    np.testing.assert_array_equal(model.predict(features), EXPECTED["pickle_labels"])
    assert model.score(features, sample_weight=table.weight.to_numpy()) == pytest.approx(-model.inertia_)


@pytest.mark.parametrize(
    ("name", "arguments", "checkpoints"),
    [
        ("fit", "fit rows.npy -k 8", {"": "checkpoint.npz"}),
        ("sampled", "fit rows.npy -k 8 --sample-size 300", {"": "checkpoint.npz"}),
        ("sweep", "sweep rows.npy -k 7,8", {f"-{k}": f".daskkm-scratch/k-{k}.npz" for k in (7, 8)}),
    ],
)
def test_an_unfinished_run_goes_on_from_its_checkpoint(command, name, arguments, checkpoints):
    folder = Path("unfinished", name)
    histories = {k: stored(folder / file)[0]["state"]["run"]["history"] for k, file in checkpoints.items()}
    command(*arguments.split(), "--seed", 0, "-o", folder, "--resume").succeeded()
    assert record(folder)["resumed"]
    for k, history in histories.items():
        metadata, arrays = stored(folder / (k and f"k{k}") / "model.npz")
        assert metadata["history"][: len(history)] == history  # with their seconds, so none was repeated
        assert len(metadata["history"]) > len(history)
        np.testing.assert_allclose(arrays["centers"], EXPECTED[f"{name}{k}_centers"], atol=1e-5)


@pytest.mark.parametrize("name", FINISHED)
def test_a_result_counts_as_complete_until_its_input_changes(command, name):
    folder = Path("results", name)
    before = contents(folder)
    resume = (*FINISHED[name].split(), "-o", folder, "--resume")
    assert "already holds" in command(*resume).succeeded()
    for path in (Path("rows.npy"), *Path("results/fit/labels.zarr").rglob("*")):
        os.utime(path)
    command(*resume).refused("has changed since")
    assert contents(folder) == before


@pytest.mark.parametrize("name", FINISHED)
def test_a_result_is_replaced_whole(command, name):
    folder = Path("results", name)
    command("partition", "models/plain.npz", "rows.npy", "-o", folder, "--overwrite").succeeded()
    assert sorted(os.listdir(folder)) == ["rows.parquet", "run.json"]


@pytest.mark.parametrize("folder", ["results/fit", "results/sweep/k-3"])
def test_a_result_serves_as_a_model_and_as_a_start(command, folder):
    command("predict", folder, "rows.npy", "-o", "labelled").succeeded()
    np.testing.assert_array_equal(labels("labelled"), oracle.assign(ROWS, centers(folder))[0])
    command("fit", "rows.npy", "--init", folder, "--max-iter", 0, "-o", "warm").succeeded()
    np.testing.assert_array_equal(centers("warm"), centers(folder))


@pytest.mark.parametrize("folder", ["results/fit", "results/predict"])
def test_labels_and_duplicates_serve_a_sample(command, folder):
    command("sample", folder, "--size", 390, "--exclude", "results/dedup", "-o", "out").succeeded()
    drawn = pd.read_parquet("out/sample.parquet").sort_values("id")
    np.testing.assert_array_equal(drawn["id"], np.arange(390))  # the last ten rows repeat the first
    np.testing.assert_array_equal(drawn["label"], EXPECTED["plain_labels"][:390])


def test_partitioned_rows_serve_as_an_input(command):
    path = "results/partition/rows.parquet"
    command("predict", "results/fit", path, "--columns", "vector", "-o", "out").succeeded()
    np.testing.assert_array_equal(labels("out"), np.sort(EXPECTED["plain_labels"]))


@pytest.mark.parametrize("name", ["deduplication", "demo", "embedding_index", "land_cover"])
def test_job_files_mean_what_they_did(name):
    path = RELEASED / "jobs" / f"{name}.yaml"
    command, job = load_job(str(path), {})
    keys = yaml.safe_load(path.read_text())
    parsed = {"memory_limit": 10**9, "columns": ("embedding",)}
    assert command == keys.pop("command", "fit")
    assert job.model_dump(exclude_unset=True) == {key: parsed.get(key, value) for key, value in keys.items()}


def test_the_cluster_file_means_what_it_did():
    assert load_cluster_config("cluster.yaml") == load_cluster_config(None)
    text = Path("cluster.yaml").read_text()
    section = text[text.index("# slurm:") :].replace("\n# ", "\n").removeprefix("# ")
    Path("slurm.yaml").write_text(f"interface: ib0\nmemory_limit: 8GB\n{section}")
    assert load_cluster_config("slurm.yaml").slurm.model_dump(exclude_unset=True) == {
        "gpus_per_job": 4,
        "gpu_type": "h100",
        "cores_per_worker": 8,
        "partition": "gpu",
        "account": "my-project",
        "walltime": "04:00:00",
        "queue_wait": 24 * 3600,
        "log_directory": str(Path("logs").absolute()),
        "python": "/opt/envs/daskkm/bin/python",
        "directives": ("--qos=high",),
        "prologue": ("module load cuda",),
    }


def test_an_earlier_checkpoint_or_result_is_not_taken_for_that_of_older_data(command):
    os.mkdir("other")
    np.save("other/rows.npy", ROWS + 100)
    os.utime("other/rows.npy", ns=(released.STAMP - 10**9,) * 2)
    fit = ("fit", "other/rows.npy", "--seed", 0, "--resume")
    command(*fit, "-k", 8, "-o", "unfinished/fit").refused("the data has changed")
    command(*fit, "-k", 5, "-o", "results/fit").refused("other data")


def test_a_stored_array_keeps_the_fingerprint_that_checkpoints_know_it_by():
    for path in Path("group.zarr").rglob("*"):
        os.utime(path, ns=(released.STAMP,) * 2)
    assert (
        open_data("group.zarr", array="measured").values.fingerprint() == "0938689f6ba1d988ed1d30e66eb29086"
    )


def test_an_earlier_checkpoint_of_a_dask_array_lends_no_score_to_other_data(monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr("daskkm.outputs.earlier.FINGERPRINT_VERSION", None)
        stop("fit.npz", data=da.from_array(ROWS))
    other = da.from_array(ROWS * 100)
    assert_same(
        run_fit(other, 8, checkpoint="fit.npz", **OPTIONS)[0].model, run_fit(other, 8, **OPTIONS)[0].model
    )
