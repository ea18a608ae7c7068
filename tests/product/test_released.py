"""What release 0.1.0 wrote or read: job files, results and checkpoints."""

import shutil

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import yaml

from daskkm.commands import load_job
from daskkm.outputs.archive import unpack
from tests import oracle, released
from tests.product.commands import centers, contents, labels, record

RELEASED = released.FOLDER / "v1"


@pytest.fixture
def rows(command, tmp_path):
    released.restore("v1", tmp_path)
    return np.load("rows.npy")


@pytest.mark.parametrize("name", ["deduplication", "demo", "embedding_index", "land_cover"])
def test_job_files_mean_what_they_did(name):
    path = RELEASED / "jobs" / f"{name}.yaml"
    command, job = load_job(str(path), {})
    changed = {"tol": 1e-4, "memory_limit": 10**9, "columns": ("embedding",), "variables": ("reflectance",)}
    keys = yaml.safe_load(path.read_text())
    assert command == "fit"
    assert job.model_dump(exclude_unset=True) == {key: changed.get(key, value) for key, value in keys.items()}


def test_a_job_file_runs(command, rows, tmp_path):
    (tmp_path / "demo/shards").mkdir(parents=True)
    np.save("demo/shards/part-0.npy", rows)
    shutil.copytree(RELEASED / "jobs", "pipelines")
    command("run", "pipelines/deduplication.yaml").succeeded()
    assert pd.read_parquet("demo/deduplication/labels.parquet")["label"].nunique() == 200


@pytest.mark.parametrize("label_format", ["zarr", "parquet"])
def test_a_result_opens_counts_as_complete_and_can_be_replaced(command, rows, tmp_path, label_format):
    old = tmp_path / f"result-{label_format}"
    if label_format == "zarr":
        written = xr.open_zarr(old / "labels.zarr").labels
    else:
        written = pd.read_parquet(old / "labels.parquet")["label"]
    np.testing.assert_array_equal(written, oracle.assign(rows, centers(old))[0])
    command("predict", old, "rows.npy", "-o", "again").succeeded()
    np.testing.assert_array_equal(labels("again"), written)
    assert record("again")["inertia"] == pytest.approx(record(old)["inertia"], rel=1e-12)

    before = contents(old)
    fit = ("fit", "rows.npy", "-k", 5, "--seed", 0, "--label-format", label_format, "-o", old)
    assert "already holds" in command(*fit, "--resume").succeeded()
    command(*fit, "--resume", "--init", "random").refused("its init is 'k-means++'")
    assert contents(old) == before
    command(*fit[:6], "-o", old, "--overwrite").succeeded()
    assert not (old / "labels.parquet").exists()


def test_a_checkpoint_of_the_default_start_resumes(command, rows, tmp_path):
    fit = ("fit", "rows.npy", "-k", 5, "--seed", 0, "--tol", 0, "-o", "out", "--resume")
    (tmp_path / "out").mkdir()
    checkpoint = (tmp_path / "default-start-checkpoint-of-a-file.npz").rename("out/checkpoint.npz")
    metadata, _ = unpack("checkpoint", 1, checkpoint.read_bytes(), "")

    assert "seeding" not in command(*fit).succeeded()
    assert record("out")["history"][:2] == metadata["state"]["run"]["history"]
    np.testing.assert_allclose(
        centers("out"), np.load(RELEASED / "expected.npz")["default_centers"], rtol=1e-6
    )
