"""Real worker processes are killed, frozen and added. Only the time may change."""

import os
import signal
import threading
from dataclasses import dataclass
from functools import partial

import dask
import dask.array as da
import numpy as np
import pytest
import zarr

from daskkm import fitting
from daskkm.engine import open_engine
from daskkm.errors import ClusterError
from daskkm.inputs.arrays import ArraySource
from daskkm.inputs.dataset import open_data
from daskkm.outputs.labels import create_label_writer
from tests.engine.helpers import (
    Doomed,
    Stored,
    Sum,
    is_clean,
    leftovers,
    noise,
    pause,
    strike_once,
    until,
    write_zarr,
)

PARAMETERS = fitting.Parameters(6, max_iter=6, tol=0, seed=3)
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return write_zarr(tmp_path_factory.mktemp("faults") / "data.zarr", noise(100_000, 8), 4096)


def run_fit(store, folder, on_progress=None, checkpoint=None, on_open=None, **options):
    """The engine, and the bytes of all that the fit gave."""
    dataset = open_data(store)
    with fitting.open_engine_for(dataset, PARAMETERS, backend="cpu", **options) as engine:
        if on_open:
            on_open(engine)
        writer = create_label_writer(folder, dataset, engine.block_edges)
        outputs = {
            "open_writer": lambda: (writer.write, None),
            "on_progress": on_progress,
            "checkpoint": checkpoint,
        }
        model = fitting.fit(engine, dataset, PARAMETERS, **outputs).model
        writer.finish()
    arrays = model.centers, model.sizes, np.float64(model.inertia)
    return engine, [array.tobytes() for array in arrays] + written_labels(folder)


def written_labels(folder):
    group = zarr.open_group(folder / "labels.zarr", mode="r")
    return [group[name][:].tobytes() for name in ("labels", "distances")]


@pytest.fixture(scope="module")
def undisturbed(store, tmp_path_factory):
    return run_fit(store, tmp_path_factory.mktemp("undisturbed"), client=None)[1]


def resize(client, n_workers):
    scheduler = client.cluster.scheduler
    client.cluster.scale(n_workers)
    until(lambda: len(scheduler.workers) == len(scheduler.running) == n_workers, 300)


@pytest.fixture
def workers(client):
    """The cluster, once its nannies have replaced what the last test killed."""
    resize(client, 3)
    return client


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "n_calls"),
    [slow("draw", 2), slow("greedy", 1), ("step", 6), slow("update", 3), slow("assign", 2)],
    ids=["sampling", "seeding steps", "iteration", "finishing an iteration", "label writing"],
)
def test_a_killed_worker_changes_nothing(workers, store, undisturbed, tmp_path, method, n_calls):
    doomed = partial(Doomed, method, n_calls, tmp_path / "struck")
    engine, result = run_fit(store, tmp_path / "out", _backend_factory=doomed)
    assert engine.stats.workers_lost == 1
    assert result == undisturbed
    until(lambda: is_clean(workers))


@pytest.mark.parametrize(
    ("method", "n_calls"),
    [("draw", 2), ("step", 6), ("assign", 2)],
    ids=["seeding", "iteration", "label writing"],
)
@pytest.mark.slow
def test_a_frozen_worker_changes_nothing(workers, store, undisturbed, tmp_path, method, n_calls):
    doomed = partial(Doomed, method, n_calls, tmp_path / "struck", signal.SIGSTOP)
    try:
        with dask.config.set({"daskkm.worker-silence": "4s"}):
            engine, result = run_fit(store, tmp_path / "out", _backend_factory=doomed)
    finally:
        os.kill(int((tmp_path / "struck").read_text()), signal.SIGCONT)
    assert engine.stats.workers_lost >= 1
    assert result == undisturbed
    until(lambda: is_clean(workers))
    assert written_labels(tmp_path / "out") == undisturbed[-2:]  # also after the worker has woken


@pytest.mark.slow
def test_all_workers_killed_at_once_and_replaced_change_nothing(workers, store, undisturbed, tmp_path):
    def kill_all(progress):
        if progress.phase == "iterating" and progress.iteration == 2:
            for pid in workers.run(os.getpid).values():
                os.kill(pid, signal.SIGKILL)

    engine, result = run_fit(store, tmp_path, kill_all)
    assert engine.stats.workers_lost == 3
    assert result == undisturbed


@dataclass
class Strike(Sum):
    block: int = 0
    marker: str | None = None  # with none, every worker that meets the block dies

    def apply(self, backend, context, block):
        if block.index == self.block:
            pause(1.0)  # the other workers are done by then
            strike_once(self.marker, signal.SIGKILL) if self.marker else os.kill(os.getpid(), signal.SIGKILL)
        return super().apply(backend, context, block)


@pytest.mark.parametrize(
    "wrap",
    [ArraySource, lambda rows: da.from_array(rows, chunks=(9000, 3)) + 0],
    ids=["scattered", "lazy"],
)
@pytest.mark.slow
def test_data_that_dies_with_its_holder_is_brought_again(workers, tmp_path, wrap):
    values = wrap(noise(100_000))
    with open_engine(values, backend="cpu") as engine:
        expected = engine.reduce(Sum()).tobytes()
        # Block 0 is on the worker that also holds the scattered pass.
        assert engine.reduce(Strike(bytes(10**6), marker=tmp_path / "struck")).tobytes() == expected
        assert engine.reduce(Sum()).tobytes() == expected
    assert engine.stats.workers_lost == 1


@dataclass
class Freeze(Sum):
    marker: str = ""

    def apply(self, backend, context, block):
        strike_once(self.marker, signal.SIGSTOP)
        return super().apply(backend, context, block)


@pytest.mark.parametrize(
    "wrap", [ArraySource, lambda rows: da.from_array(rows, chunks=(9000, 3)) + 0], ids=["scattered", "lazy"]
)
@pytest.mark.slow
def test_data_on_a_frozen_worker_is_brought_again_or_waited_for(workers, tmp_path, wrap):
    def thaw():
        os.kill(int((tmp_path / "struck").read_text()), signal.SIGCONT)

    with (
        dask.config.set({"daskkm.worker-silence": "2s"}),
        open_engine(wrap(noise(100_000)), backend="cpu") as engine,
    ):
        expected = engine.reduce(Sum()).tobytes()
        (timer := threading.Timer(6, thaw)).start()
        assert engine.reduce(Freeze(marker=tmp_path / "struck")).tobytes() == expected
        timer.join()
    assert engine.stats.workers_lost == 1


@pytest.mark.slow
def test_survivors_keep_their_finished_work(workers, tmp_path):
    with open_engine(Stored(6400, 100), backend="cpu", _host_cache_bytes=0) as engine:
        expected = engine.reduce(Sum()).tobytes()
        assert engine.reduce(Strike(block=63, marker=tmp_path / "struck")).tobytes() == expected
    assert engine.stats.bytes_read == 2 * 6400 * 24


@pytest.mark.slow
def test_work_that_kills_every_worker_is_given_up(workers, monkeypatch):
    monkeypatch.setattr("daskkm.engine.cluster.client.MAX_ATTEMPTS", 2)
    with open_engine(Stored(30, 10), backend="cpu") as engine, pytest.raises(ClusterError, match="same work"):
        engine.reduce(Strike(block=1))


@pytest.mark.slow
def test_a_worker_added_in_each_phase_is_taken_on_and_changes_nothing(client, store, undisturbed, tmp_path):
    sizes = {("seeding", 0): 2, ("iterating", 2): 3, ("labelling", 0): 4}

    def add_worker(progress):
        if n_workers := sizes.pop((progress.phase, progress.iteration), None):
            resize(client, n_workers)
            (engine,) = engines  # it takes a worker on in a pass, once that has loaded its libraries
            until(lambda: engine.reduce(Sum()).any() and len(engine.plan.workers) == n_workers)

    resize(client, 1)
    engines = []
    engine, result = run_fit(store, tmp_path, add_worker, on_open=engines.append)
    assert result == undisturbed
    assert not sizes
    assert len(engine.plan.workers) == 4
    assert min(worker.rows for worker in engine.plan.workers) > 0


@pytest.mark.slow
def test_with_all_workers_gone_the_fit_fails_and_keeps_its_checkpoint(client, store, undisturbed, tmp_path):
    checkpoint = tmp_path / "checkpoint.npz"

    def remove_workers(progress):
        if progress.phase == "iterating" and progress.iteration == 3:
            resize(client, 0)

    with (
        dask.config.set({"daskkm.worker-wait": "1s"}),
        pytest.raises(ClusterError, match=r"no worker.* for 1 s"),
    ):
        run_fit(store, tmp_path / "first", remove_workers, checkpoint)
    assert checkpoint.exists()
    resize(client, 1)
    engine, result = run_fit(store, tmp_path / "second", None, checkpoint)
    assert engine.stats.passes <= 4
    assert result == undisturbed


@pytest.mark.parametrize("values", [Stored(30, 10), ArraySource(noise(30)), da.ones((30, 3), chunks=10)])
@pytest.mark.parametrize("poll_seconds", [0, 1000])
def test_a_closed_client_is_an_error(threaded_client, monkeypatch, poll_seconds, values):
    client = threaded_client(1)
    with open_engine(values, backend="cpu", client=client) as engine:
        monkeypatch.setattr("daskkm.engine.cluster.workers.POLL_SECONDS", poll_seconds)
        client.close()
        with pytest.raises(ClusterError, match="scheduler"):
            engine.reduce(Sum())
    until(lambda: not any(leftovers()))
