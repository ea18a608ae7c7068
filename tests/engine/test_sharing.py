"""Passes that late, slow and unequal workers share, and large totals that stay on them."""

import threading
from dataclasses import dataclass

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster, get_worker, wait
from hypothesis import given
from hypothesis import strategies as st

from daskkm.engine import open_engine
from daskkm.engine.base import Options
from daskkm.engine.blocks import BlockedColumns, divide
from daskkm.engine.cluster.client import DistributedEngine
from daskkm.engine.cluster.workers import WorkerSet
from daskkm.inputs.arrays import ArraySource
from daskkm.kernels.cpu import CpuBackend
from daskkm.passes.checks import Check
from daskkm.passes.labelling import LabelRows
from daskkm.passes.steps import totals_footprint
from daskkm.protocols import Block, Preparation
from tests.algorithms.helpers import run_fit
from tests.engine.helpers import Stored, Sum, is_clean, noise, pause, until, write_zarr
from tests.engine.test_large_k import Embeddings

pytestmark = pytest.mark.slow

ROWS = noise(60 * 2**14, 4)
LAZY = da.random.default_rng(0).standard_normal((60 * 2**14, 4), chunks=(2**14, 4))
KINDS = {
    "store": lambda: Stored(600, 10),
    "array": lambda: ArraySource(ROWS),
    "lazy": lambda: LAZY,
    "persisted": lambda: LAZY.persist(),
}
read_may_end = threading.Event()


def alone(job, values):
    with open_engine(values, backend="cpu", client=None) as engine:
        return engine.reduce(job).tobytes()


@dataclass
class Waiting(Sum):
    """The first worker gets through its first block only once each of the others has begun one."""

    n_workers: int = 0
    begun = set()  # noqa: RUF012 (the workers are threads of this process)

    def apply(self, backend, context, block):
        self.begun.add(get_worker().name)
        until(lambda: len(self.begun) == self.n_workers)
        return super().apply(backend, context, block)


@pytest.mark.parametrize("kind", KINDS)
def test_workers_that_join_during_a_pass_share_it(threaded_client, kind):
    client, values = threaded_client(1), KINDS[kind]()
    Waiting.begun.clear()
    joining = threading.Thread(target=lambda: until(lambda: Waiting.begun) or client.cluster.scale(3))
    with open_engine(values, backend="cpu") as engine:
        joining.start()
        found = engine.reduce(Waiting(n_workers=3))
        rows = [worker["rows"] for worker in engine.describe()["workers"]]
    joining.join()
    assert found.tobytes() == alone(Sum(), values)
    assert (len(rows), sum(rows)) == (3, engine.shape[0])
    assert min(rows) > 0


class SlowOnTheFirst(Sum):
    def apply(self, backend, context, block):
        pause(1.0 if get_worker().name == 0 else 0.0)
        return super().apply(backend, context, block)


@pytest.mark.parametrize("kind", KINDS)
def test_a_slow_worker_is_relieved(threaded_client, kind):
    _, values = threaded_client(3), KINDS[kind]()
    with open_engine(values, backend="cpu") as engine:
        assert engine.reduce(SlowOnTheFirst()).tobytes() == alone(Sum(), values)
    assert engine.stats.rows.get("worker 0", 0) < engine.shape[0] / 3 / 2


class Hanging(Stored):
    def read(self, start, stop, out=None):
        if start == 50 and get_worker().name == 0:
            read_may_end.wait(120)
        return super().read(start, stop, out)


def test_another_worker_takes_a_block_whose_read_hangs(threaded_client):
    client, expected = threaded_client(2), alone(Sum(), Stored(600, 10))
    read_may_end.clear()
    try:
        with (
            dask.config.set({"daskkm.read-patience": "0.5s"}),
            open_engine(Hanging(600, 10), backend="cpu") as engine,
        ):
            assert [engine.reduce(Sum()).tobytes() for _ in range(2)] == [expected] * 2
            read_may_end.set()
            assert engine.reduce(Sum()).tobytes() == expected
    finally:
        read_may_end.set()
    assert engine.stats.workers_lost == 0
    until(lambda: is_clean(client))


def test_chunks_on_a_worker_that_was_turned_away_are_fetched_from_it(threaded_client):
    client = threaded_client(2)
    values, (outsider, _) = LAZY.persist(), sorted(client.nthreads())
    wait(values)
    assert client.has_what()[outsider]
    with DistributedEngine(
        values, None, Options("cpu", (), None, False, False, None, None, None, None), client, [outsider]
    ) as engine:
        assert engine.reduce(Sum()).tobytes() == alone(Sum(), LAZY)
    assert len(engine.stats.rows) == 1


def test_an_adaptive_cluster_grows_and_shrinks_again():
    options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0", "processes": False}
    with LocalCluster(n_workers=0, threads_per_worker=1, **options) as cluster, Client(cluster):
        cluster.adapt(minimum=0, maximum=8, interval="100ms")
        with open_engine(Stored(300, 1), backend="cpu") as engine:
            assert engine.reduce(Sum(delay=0.1)).tobytes() == alone(Sum(), Stored(300, 1))
        assert len(engine.stats.rows) == 8
        until(lambda: not cluster.scheduler.workers)


@pytest.mark.parametrize(
    ("shape", "n_clusters", "backend", "n_workers"),
    [
        ((400_000, 384), 16_384, "cpu", 32),
        ((10**9, 1024), 10**6, "cpu", 512),
        ((10**7, 768), 65_536, "cpu", 64),
        ((10**6, 768), 1024, "cuda", 64),
        ((10**7, 768), 65_536, "cuda", 64),
    ],
)
def test_every_worker_is_planned_a_share(shape, n_clusters, backend, n_workers):
    values = Embeddings(shape[0], None, shape[1])
    sizes = np.diff(
        BlockedColumns(values, None, backend, False, [totals_footprint(n_clusters, values)]).layout.edges
    )
    rows = np.bincount(divide(sizes, [1] * n_workers), sizes, n_workers)
    assert rows.min() > 0.4 * rows.mean()


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_large_totals_are_merged_in_ranges_and_stay_off_the_client(
    threaded_client, tmp_path, monkeypatch, metric
):
    rows = np.random.default_rng(0).standard_normal((4 * 8192, 128), np.float32)
    start = np.concatenate([rows[:700], rows[:324]])  # the copies have no rows
    store, options = (
        write_zarr(tmp_path / "x", rows, 4096),
        {"init": start, "max_iter": 4, "tol": 0, "metric": metric},
    )
    expected, _ = run_fit(store, 1024, engine_options={"client": None}, **options)
    threaded_client(4)
    fetched, fetch, on_scheduler = [], WorkerSet.fetch, []
    monkeypatch.setattr(
        WorkerSet, "fetch", lambda *arguments: fetched.append(fetch(*arguments)) or fetched[-1]
    )
    gather = WorkerSet.gather

    def counted_gather(*arguments):
        replies = gather(*arguments)
        on_scheduler.append(sum(getattr(reply.result, "nbytes", 0) for reply in replies or ()))
        return replies

    monkeypatch.setattr(WorkerSet, "gather", counted_gather)
    found, stats = run_fit(store, 1024, **options)
    assert found.model.centers.tobytes() == expected.model.centers.tobytes()
    assert found.model.history[0]["shift"] == expected.model.history[0]["shift"]
    assert found.model.sizes.all()
    assert (
        sum(piece.nbytes for pieces in fetched for piece in pieces) < 2 * start.nbytes
    )  # the end, and a patch
    assert max(on_scheduler) < start.nbytes / 8
    assert max(stats.received.values()) < 1.5 * min(stats.received.values())


@given(st.permutations(range(7)), st.lists(st.integers(0, 2), min_size=7, max_size=7))
def test_statistics_and_labelling_have_the_same_bits_in_any_order(order, owners):
    backend, rows = (
        CpuBackend(),
        np.repeat(noise(35, 3) + 1e6, 2, axis=0)[np.random.default_rng(0).permutation(70)],
    )
    check, weights = Check(Preparation(), False), np.random.default_rng(1).random(70)

    def result(job, indices, groups):
        context, totals = job.begin(backend, rows.dtype), {}
        for index, group in zip(indices, groups, strict=True):
            own = slice(10 * index, 10 * index + 10)
            value = job.apply(backend, context, Block(index, own.start, rows[own], weights[own], None))
            totals[group] = job.add(backend, totals.get(group), index, value)
        total, *others = totals.values()
        for other in others:
            total = job.merge(total, other)
        return vars(job.finish(backend, context, total))

    np.testing.assert_equal(result(check, order, owners), result(check, range(7), [0] * 7))
    labelling = LabelRows(check, rows[:3], lambda *_: None, lambda _, __, start, ___: [start])
    found, expected = result(labelling, order, owners), result(labelling, range(7), [0] * 7)
    for name in ("nearest", "farthest"):
        assert found.pop(name).rows == expected.pop(name).rows
    np.testing.assert_equal(found, expected)
