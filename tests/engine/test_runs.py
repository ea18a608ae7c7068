"""Jobs on clusters and in processes that are not set up as we would like, and jobs that are stopped."""

import asyncio
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import dask
import numpy as np
import pytest
from distributed import Client, LocalCluster

import daskkm
from daskkm import KMeans
from daskkm.engine import open_engine
from daskkm.engine.cluster.preflight import make_probe, mismatch
from daskkm.errors import InputError
from daskkm.protocols.stopping import check_stop
from tests.engine.helpers import Stored, Sum, leftovers, noise, until

pytestmark = pytest.mark.slow

LOCAL = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0", "processes": False}
WITHOUT_DASKKM = "import sys; sys.modules['daskkm'] = None; from dask.__main__ import main; main()"


@contextmanager
def dask_process(*arguments, code="from dask.__main__ import main; main()", folder):
    command = [sys.executable, "-c", code, *map(str, arguments), "--host", "127.0.0.1"]
    command += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


def column_sums(client):
    with open_engine(Stored(30, 10), backend="cpu", client=client) as engine:
        np.testing.assert_allclose(engine.reduce(Sum()), Stored(30, 10).rows().sum(axis=0))


def test_a_worker_without_daskkm_is_named_before_any_task(threaded_client, tmp_path):
    client = threaded_client(1)
    scheduler = client.cluster.scheduler
    with (
        open_engine(Stored(30, 10), backend="cpu") as engine,
        dask_process(
            "worker", scheduler.address, "--no-nanny", code=WITHOUT_DASKKM, folder=tmp_path
        ) as worker,
    ):
        until(lambda: len(scheduler.running) == 2)
        n_tasks = scheduler.n_tasks
        with pytest.raises(InputError, match=r"worker tcp://127.0.0.1:\d+ cannot import daskkm; install"):
            column_sums(client)
        assert scheduler.n_tasks == n_tasks
        with pytest.warns(RuntimeWarning, match="new worker .* is not used.*cannot import"):
            engine.reduce(Sum())  # a job that is under way goes on without it
        assert worker.poll() is None
        assert len(scheduler.running) == 2


def test_a_scheduler_with_other_code_is_named(tmp_path):
    (tmp_path / "daskkm").mkdir()
    (tmp_path / "daskkm" / "__init__.py").write_text("")
    file = tmp_path / "scheduler.json"
    with (
        dask_process("scheduler", "--port", 0, "--scheduler-file", file, folder=tmp_path) as scheduler,
        Client(scheduler_file=file) as client,
    ):
        with pytest.raises(InputError, match="the scheduler has a version of daskkm whose code differs"):
            column_sums(client)
        shutil.copytree(Path(daskkm.__file__).parent, tmp_path / "daskkm", dirs_exist_ok=True)
        with pytest.raises(InputError, match=r"code differs.*restart"):  # it still runs what it had loaded
            column_sums(client)
        assert scheduler.poll() is None


def test_a_scheduler_without_daskkm_is_named(tmp_path):
    file = tmp_path / "scheduler.json"
    arguments = ("scheduler", "--port", 0, "--scheduler-file", file)
    with (
        dask_process(*arguments, code=WITHOUT_DASKKM, folder=tmp_path),
        Client(scheduler_file=file) as client,
    ):
        with pytest.raises(InputError, match="the scheduler cannot import daskkm; install"):
            column_sums(client)
        assert client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks) == 0


@pytest.mark.parametrize(
    ("code", "words"),
    [("raise ModuleNotFoundError", "cannot import daskkm"), ("", "has daskkm 0.0.1, but the client has")],
)
def test_a_refused_worker_and_its_nanny_live_on(threaded_client, tmp_path, code, words):
    for name, text in [("daskkm/__init__.py", code), ("daskkm-0.0.1.dist-info/METADATA", "Version: 0.0.1")]:
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    client = threaded_client(0)
    scheduler = client.cluster.scheduler
    with dask_process("worker", scheduler.address, "--nworkers", 1, folder=tmp_path) as nanny:
        until(lambda: scheduler.running)
        before = client.run(os.getpid)
        with dask.config.set({"daskkm.worker-wait": "20s"}), pytest.raises(InputError, match=words):
            column_sums(client)
        assert scheduler.n_tasks == 0
        assert client.run(os.getpid) == before
        assert nanny.poll() is None


def test_another_version_is_named():
    _, digest = ours = make_probe()()
    assert mismatch("worker 1", ours, ours) is None
    assert mismatch("worker 1", ("0.2", digest), (None, digest)) is None
    assert "worker 1 has daskkm 0.1, but the client has 0.2" in mismatch(
        "worker 1", ("0.2", digest), ("0.1", digest)
    )


def test_a_heartbeat_that_awaits_a_metric_survives_a_job(threaded_client):
    client = threaded_client(1)
    (worker,) = client.cluster.workers.values()
    entered, release = threading.Event(), threading.Event()

    async def slow(worker):
        entered.set()
        await asyncio.to_thread(release.wait, 20)

    worker.metrics = worker.metrics | {"slow": slow}
    heartbeat = asyncio.run_coroutine_threadsafe(worker.get_metrics(), worker.loop.asyncio_loop)
    assert entered.wait(20)
    with open_engine(Stored(30, 10), backend="cpu"):
        release.set()
        assert "slow" in heartbeat.result(20)
    assert "slow" in worker.metrics


def test_an_adaptive_cluster_without_workers_scales_up():
    with LocalCluster(n_workers=0, threads_per_worker=1, **LOCAL) as cluster, Client(cluster) as client:
        cluster.adapt(minimum=0, maximum=2, interval="50ms")
        with dask.config.set({"daskkm.worker-wait": "20s"}):
            column_sums(client)
        until(lambda: not cluster.scheduler.workers)


def fit_and_exit(expected):
    centers = KMeans(3, max_iter=2, random_state=0, backend="cpu").fit(noise(500)).cluster_centers_
    os._exit(int(centers.tobytes() != expected.tobytes()))


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_a_forked_child_fits_without_its_parents_client(threaded_client):
    """This also fails if Dask no longer puts the process id into a client's id."""
    expected = KMeans(3, max_iter=2, random_state=0, backend="cpu").fit(noise(500)).cluster_centers_
    threaded_client(1)
    child = multiprocessing.get_context("fork").Process(target=fit_and_exit, args=(expected,))
    child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0


def test_an_asynchronous_client_is_refused_with_a_way_out():
    async def main():
        async with Client(n_workers=1, threads_per_worker=1, asynchronous=True, **LOCAL) as client:
            with pytest.raises(InputError, match=r"asynchronous Client.*asyncio.to_thread"):
                KMeans(2).fit(noise(10))
            await asyncio.to_thread(column_sums, client)

    asyncio.run(main())


@dataclass
class Endless(Sum):
    """Sends the client Ctrl-C's signal from within a step that would take a minute."""

    step: str = "apply"
    client_pid: int = 0
    marker: Path | None = None

    def spin(self):
        os.kill(self.client_pid, signal.SIGINT)
        for _ in range(6000):
            check_stop()
            time.sleep(0.01)
        self.marker.touch()

    def apply(self, backend, context, block):
        if self.step == "apply" and block.index == 1:
            self.spin()
        return super().apply(backend, context, block)

    def finish(self, backend, context, value):
        self.spin()


@pytest.mark.parametrize(("n_workers", "step"), [(0, "apply"), (1, "apply"), (2, "finish")])
def test_an_interrupt_ends_a_long_step(threaded_client, tmp_path, n_workers, step):
    client = threaded_client(n_workers) if n_workers else None
    with open_engine(Stored(40, 10), backend="cpu", client=client, _threads=2) as engine:
        with pytest.raises(KeyboardInterrupt):
            engine.reduce(Endless(step=step, client_pid=os.getpid(), marker=tmp_path / "ran to its end"))
        engine.reduce(Sum())  # it waits for the workers to be free
    assert not list(tmp_path.iterdir())
    until(lambda: not any(leftovers()))
