import errno
import itertools
import os
import resource
import signal
import subprocess
import time
from contextlib import contextmanager, suppress

import numpy as np
import psutil
import pytest
import zarr

from daskkm.cli import main
from tests.certificates import environment_for
from tests.product.commands import COMMAND, RESULTS, Outcome, contents, names_in, record, store

LONG_FIT = ("-k", "60", "--max-iter", "80", "--tol", "0", "--seed", "3", "--backend", "cpu")


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    """Noise that takes many iterations, and the output of a fit to it on two workers."""
    folder = tmp_path_factory.mktemp("undisturbed")
    data = store(
        folder / "noise.zarr", np.random.default_rng(0).standard_normal((40_000, 8), np.float32), 4096
    )
    main(["fit", str(data), *LONG_FIT, "-o", str(folder / "out"), "--workers", "2"])
    assert record(folder / "out")["n_iter"] == 80
    return data, folder / "out"


@contextmanager
def fit_under_way(*arguments, shown="iterating 3/"):
    """A fit in a process group of its own, and the processes that it started."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [*COMMAND, "fit", *map(str, arguments)], start_new_session=True, **pipes
    ) as process:
        try:
            assert any(line.startswith(shown) for line in process.stdout), process.stderr.read()
            yield process, psutil.Process(process.pid).children(recursive=True)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def assert_all_end(processes):
    """An ended orphan stays a zombie where nothing reaps it."""

    def runs(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    for _ in range(300):
        if not (processes := list(filter(runs, psutil.wait_procs(processes, timeout=0.1)[1]))):
            return
    pytest.fail(f"still running: {processes}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "send", "workers"),
    [
        (signal.SIGINT, os.killpg, 0),  # Ctrl-C, on the command's own threads
        (signal.SIGKILL, os.killpg, 3),
        (signal.SIGKILL, os.kill, 1),
        (signal.SIGINT, os.killpg, 1),
        (signal.SIGTERM, os.kill, 1),
        (signal.SIGTERM, os.killpg, 1),  # a batch system
    ],
)
def test_a_stopped_fit_resumes_to_the_same_bits(on_cluster, undisturbed, tmp_path, number, send, workers):
    data, expected = undisturbed
    output = tmp_path / "out"
    placement = ("--workers", workers) if workers else ()
    with fit_under_way(data, *LONG_FIT, "-o", output, *placement, "--resume") as (process, children):
        assert len(children) >= workers
        send(process.pid, number)
        process.wait(120)
        assert_all_end(children)
        if number != signal.SIGKILL:
            Outcome(process.returncode, *process.communicate()).failed(1, number.name, "--resume")
    assert [name for name in names_in(output) if not name.startswith(".")] == ["checkpoint.npz"]

    on_cluster("fit", data, *LONG_FIT, "-o", output).refused("--resume")
    on_cluster("fit", data, "-k", 61, *LONG_FIT[2:], "-o", output, "--resume").refused(
        "n_clusters", "60", "61"
    )
    out = on_cluster("fit", data, *LONG_FIT, "-o", output, "--resume").succeeded()
    assert "seeding" not in out
    assert number == signal.SIGKILL or "iterating 2/" not in out
    assert names_in(output) == RESULTS
    assert record(output)["resumed"]
    assert contents(output / "labels.zarr") == contents(expected / "labels.zarr")
    with np.load(output / "model.npz") as resumed, np.load(expected / "model.npz") as whole:
        assert resumed["centers"].tobytes() == whole["centers"].tobytes()
    inertias = [[step["inertia"] for step in record(each)["history"]] for each in (output, expected)]
    assert inertias[0] == inertias[1]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_in_a_long_seeding_frees_the_workers(client, tmp_path, monkeypatch, number):
    for name, value in environment_for(client).items():
        monkeypatch.setenv(name, value)
    np.save(tmp_path / "noise.npy", np.random.default_rng(0).standard_normal((100_000, 64), np.float32))
    flags = (
        "-k",
        20_000,
        "--init",
        "k-means++",
        "-o",
        tmp_path / "out",
        "--scheduler",
        client.scheduler.address,
    )
    with fit_under_way(tmp_path / "noise.npy", *flags, shown="seeding 1/") as (process, _):
        time.sleep(3)  # for the pool to be drawn
        process.send_signal(number)
        process.wait(30)
        Outcome(process.returncode, *process.communicate()).failed(1, number.name)
    for worker in client.nthreads():
        client.submit(os.getpid, workers=[worker], pure=False).result(30)


def test_a_complete_result_is_replaced_only_on_request(command, data, tmp_path):
    fit = ("fit", data, "-o", "out", "-k")
    command(*fit, 4, "--resume").succeeded()
    (tmp_path / "out/notes.txt").write_text("mine")
    before = contents(tmp_path / "out")

    command(*fit, 4).refused("--overwrite")
    assert "already holds" in command(*fit, 4, "--resume").succeeded()
    assert "already holds" in command(*fit, 4, "--resume", "--overwrite").succeeded()
    command(*fit, 5, "--resume").refused("n_clusters is 4, not 5", "--overwrite")
    command(*fit, 5, "--overwrite", "--dry-run").succeeded()
    zarr.open_array(data)[7] = np.nan
    command(*fit, 4, "--resume").refused("has changed")
    command(*fit, 4, "--overwrite").refused("row 7")
    assert contents(tmp_path / "out") == before

    command(
        *fit, 5, "--overwrite", "--resume", "--nan-policy", "omit", "--label-format", "parquet"
    ).succeeded()
    assert names_in("out") == [
        "centers.npy",
        "clusters.parquet",
        "labels.parquet",
        "model.npz",
        "notes.txt",
        "report.html",
        "run.json",
    ]
    assert record("out")["parameters"]["n_clusters"] == 5


def test_a_disk_that_fills_at_any_write_keeps_the_old_result(command, data, tmp_path, monkeypatch):
    fit = ("fit", data, "-o", "out", "--seed", 0, "--max-iter", 1, "-k")
    command(*fit, 2).succeeded()
    before = contents(tmp_path / "out")
    real_fsync = os.fsync

    for room in itertools.count():
        writes = itertools.count()

        def fsync(descriptor, room=room, writes=writes):
            if next(writes) >= room:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            real_fsync(descriptor)

        monkeypatch.setattr(os, "fsync", fsync)
        outcome = command(*fit, 3, "--overwrite")
        if outcome.status == 0:
            break
        outcome.failed(1 if room >= 2 else 2, "No space left")  # the probe and the claim come before any work
        after = contents(tmp_path / "out")
        progress = ("checkpoint.npz", ".daskkm-scratch")
        assert {path: content for path, content in after.items() if path.parts[0] not in progress} == before
    assert room >= 6  # a probe, the claim, the checkpoint, the model, the report and the record
    assert names_in("out") == RESULTS
    assert record("out")["parameters"]["n_clusters"] == 3


def limit_file_size(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))


@pytest.mark.slow
def test_workers_that_cannot_write_labels_leave_only_the_checkpoint(on_cluster, client, data):
    on_cluster("fit", data, "-k", 4, "--seed", 0, "-o", "whole").succeeded()
    client.run(limit_file_size, 200)
    try:
        on_cluster("fit", data, "-k", 4, "--seed", 0, "-o", "out").failed(1, "File too large", "--resume")
    finally:
        client.run(limit_file_size, resource.getrlimit(resource.RLIMIT_FSIZE)[0])
    assert names_in("out") == ["checkpoint.npz"]
    assert (
        "iterating" not in on_cluster("fit", data, "-k", 4, "--seed", 0, "-o", "out", "--resume").succeeded()
    )
    assert record("out")["inertia"] == record("whole")["inertia"]
