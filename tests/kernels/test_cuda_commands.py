"""Every command on a GPU gives what it gives on the CPU: on dask-cuda's workers, and on the emulator."""

import json
from contextlib import nullcontext

import numpy as np
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from daskkm import load_model, start_cluster
from daskkm.cli import cli
from daskkm.engine import blocks
from daskkm.kernels.cuda.backend import CudaBackend
from tests import oracle
from tests.emulator import EmulatedDevice
from tests.kernels.test_cuda_fits import blobs
from tests.kernels.test_cuda_host import run

pytestmark = pytest.mark.slow

NEED_NO_KERNELS = {"run", "doctor"}  # the first runs the others; test_cuda_fits.py has the second


@pytest.fixture(
    params=[
        pytest.param("emulated", marks=[pytest.mark.emulated, pytest.mark.slow]),
        pytest.param("gpu", marks=pytest.mark.gpu),
    ]
)
def setting(request, monkeypatch):
    """The flags that name the workers, and the rows and clusters that they can afford."""
    if request.param == "gpu":
        with start_cluster({"kind": "local-cuda"}) as client:
            yield ["--scheduler", client.scheduler.address], 150_000, 512
        return
    device = EmulatedDevice()
    monkeypatch.setattr("daskkm.kernels.cuda.why_unavailable", lambda: None)
    monkeypatch.setattr("daskkm.kernels.cuda.create_cuda_backend", lambda: CudaBackend(device, fused=True))
    monkeypatch.setattr("daskkm.commands.workers.started_workers", lambda *_: nullcontext())
    monkeypatch.setitem(blocks._RULES, "cuda", blocks._BlockRule(1, 1, 128, 2**28))
    yield [], 300, 10


def assert_same_table(path, expected):
    found, expected = pq.read_table(path), pq.read_table(expected)
    assert found.schema == expected.schema
    for name in found.column_names:
        if "distance" in name:
            assert_allclose(found[name].to_pylist(), expected[name].to_pylist(), rtol=1e-6)
        else:
            assert found[name].equals(expected[name]), name


def test_every_command(setting, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (workers, n_rows, k), used = setting, set()
    rows = blobs(n_rows, 32, k, offset=0)
    rows[1::10] = rows[::10] * np.float32(1.001)
    np.save("rows.npy", rows)

    def command(output, name, *arguments, backend="cuda"):
        used.add(name)
        run(name, *map(str, arguments), "-o", output, *workers, backend=backend)
        assert json.loads((tmp_path / output / "run.json").read_text())["backend"] == backend

    def labels_of(output):
        return pq.read_table(f"{output}/labels.parquet")["label"].to_numpy()

    fit = "fit", "rows.npy", "-k", k, "--label-format", "parquet"
    command("fit", *fit)
    some = slice(None, None, 1 + n_rows // 5000)
    assert_array_equal(
        labels_of("fit")[some], oracle.assign(rows[some], load_model("fit").cluster_centers_)[0]
    )
    command("balanced", *fit, "--balance", 1.1)
    assert np.bincount(labels_of("balanced")).max() <= np.ceil(1.1 * n_rows / k)

    for table, *arguments in [
        ("labels", "predict", "fit", "rows.npy", "--top", 10, "--label-format", "parquet"),
        ("rows", "partition", "balanced", "rows.npy"),
        ("duplicates", "dedup", "rows.npy", "--threshold", 0.98, "-k", k),
        ("sample", "sample", "fit", "--size", 100, "--seed", 0),
        ("rows", "export", "rows.npy", "--select", "dedup-cuda"),
    ]:
        command(f"{arguments[0]}-cuda", *arguments)
        command(f"{arguments[0]}-cpu", *arguments, backend="cpu")
        assert_same_table(*(f"{arguments[0]}-{backend}/{table}.parquet" for backend in ("cuda", "cpu")))

    command("sweep", "sweep", "rows.npy", "-k", f"3,{k // 2}")
    for each in pq.read_table("sweep/sweep.parquet").to_pylist():
        centers = load_model(f"sweep/k-{each['k']}").cluster_centers_
        squares = [
            np.sort(oracle.squared_distances(part, centers))[:, :2] for part in np.array_split(rows, 50)
        ]
        first, second = np.sqrt(np.concatenate(squares)).T
        assert_allclose(each["silhouette"], (1 - first / second).mean(), rtol=1e-6)
    assert used | NEED_NO_KERNELS == set(cli.commands)
