import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import dask.array as da
import numpy as np
import pytest
from distributed import wait

from daskkm import KMeans
from daskkm.engine import current_client, open_engine
from daskkm.errors import InputError, KernelFallbackWarning, StoreError
from daskkm.inputs.arrays import ArraySource
from daskkm.inputs.dataset import open_data
from daskkm.kernels.cuda import why_unavailable
from tests.certificates import environment_for
from tests.engine.helpers import (
    BadBlock,
    Doubled,
    FakeDevice,
    Refuse,
    Stored,
    Sum,
    Visits,
    is_clean,
    leftovers,
    noise,
    until,
    write_zarr,
)

pytestmark = pytest.mark.slow

ROWS, WEIGHTS = noise(50_000, 4), np.random.default_rng(1).random(50_000)


def cpu(values, weights=None, **options):
    return open_engine(values, weights, backend="cpu", **options)


def in_process(job, values, weights=None):
    with cpu(values, weights, client=None) as engine:
        return engine.reduce(job)


@pytest.mark.parametrize("n_blocks", [1, 2, 37, 1500])
def test_workers_add_each_block_once_and_give_the_in_process_bits(client, n_blocks):
    source = Stored(n_blocks * 2, 2)
    with cpu(source) as engine:
        assert [start for start, _, _ in engine.reduce(Visits())] == list(range(0, 2 * n_blocks, 2))
        assert engine.reduce(Sum()).tobytes() == in_process(Sum(), source).tobytes()


@pytest.mark.parametrize("cache", [None, 100_000])
@pytest.mark.parametrize(
    ("values", "weights"),
    [
        ("zarr", "memory"),
        ("zarr", "dask"),
        ("memory", "memory"),
        ("dask", "dask"),
        ("dask", "zarr"),
        ("columns", "memory"),
        ("persisted", None),
    ],
)
def test_every_kind_of_column_gives_the_in_process_bits(client, tmp_path, values, weights, cache):
    def column(kind, rows):
        if kind == "zarr":
            return open_data(
                write_zarr(tmp_path / f"{rows.ndim}.zarr", rows.reshape(len(rows), -1), 1000)
            ).values
        if kind in ("memory", None):
            return kind and ArraySource(rows.reshape(len(rows), -1))
        lengths = (20_000, 0, 1, 9999, 5000, 15_000) if rows.ndim == 2 else 7777
        array = da.from_array(rows, chunks=(lengths, 3 if kind == "columns" else 4)[: rows.ndim]) + 0
        return array.persist() if kind == "persisted" else array

    columns = column(values, ROWS), column(weights, WEIGHTS)
    with cpu(*columns, _host_cache_bytes=cache) as engine:
        sums = [engine.reduce(Sum()).tobytes() for _ in range(2)]
        mapped, _ = engine.map(Doubled(), Doubled.outputs)
    assert sums == [in_process(Sum(), *columns).tobytes()] * 2
    assert isinstance(mapped, np.ndarray if values == "memory" else da.Array)
    np.testing.assert_array_equal(mapped, ROWS.sum(axis=1) * (WEIGHTS if weights else 1))


def test_a_store_that_fits_is_read_once_and_blocks_keep_their_worker(client):
    with cpu(Stored(3000, 100)) as engine:
        visits = [engine.reduce(Visits()) for _ in range(3)]
    assert engine.stats.bytes_read == 3000 * 24
    assert [count for _, _, count in visits[-1]] == [3] * 30
    assert len({pid for _, pid, _ in visits[-1]}) == 3


def test_a_persisted_array_is_used_where_it_lies(client):
    pids = client.run(os.getpid)
    holders = [list(pids)[index % 2] for index in range(6)]
    futures = {}
    for index, at in enumerate(holders):  # under the array's own keys, since an alias may run anywhere
        futures |= client.scatter({("mine", index, 0): ROWS[3 * index : 3 * index + 3]}, workers=[at])
    array = da.Array(futures, "mine", ((3,) * 6, (4,)), float).persist()
    wait(array)
    with cpu(array) as engine:
        assert [pid for _, pid, _ in engine.reduce(Visits())] == [pids[at] for at in holders]
    np.testing.assert_array_equal(array.compute(), ROWS[:18])


def test_a_lazy_array_that_does_not_fit_stays_in_its_budget(client):
    array = da.random.default_rng(0).random((40_000, 4), chunks=(1000, 4))
    centred, held = array - array.mean(axis=0), []

    def count_chunks(rows):
        held.append(sum(client.run(lambda dask_worker: dask_worker.state.nbytes).values()) // 32_000)

    with cpu(centred, _host_cache_bytes=3 * 32_000) as engine:
        engine.on_progress = count_chunks
        first, second = engine.reduce(Sum()), engine.reduce(Sum())
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(first, 0, atol=1e-8)
    assert engine.stats.bytes_read == (40 + 31) * 32_000
    assert max(held) <= 20


def test_a_lazy_arrays_own_error_arrives(client):
    def fail(chunk):
        raise ZeroDivisionError("in the user's code")

    with (
        cpu(da.ones((4, 2), chunks=2).map_blocks(fail, meta=np.empty((0, 0)))) as engine,
        pytest.raises(ZeroDivisionError),
    ):
        engine.reduce(Sum())


def test_a_large_pass_is_sent_once_to_each_worker(client):
    def received():
        return sum(client.run(lambda dask_worker: dask_worker.state.transfer_incoming_count_total).values())

    with cpu(Stored(3000, 10)) as engine:
        before = received()
        engine.reduce(Sum(padding=bytes(10**6)))
        assert received() - before <= 2  # to the two that it was not scattered to
        assert engine.stats.bytes_broadcast // 10**6 == 3


def test_the_lowest_bad_block_wins_as_itself(client):
    source = Stored(300, 10)
    with cpu(source) as engine:
        with pytest.raises(BadBlock, match="block 12"):
            engine.reduce(Refuse(bad=(12, 13, 25)))
        assert engine.reduce(Sum()).tobytes() == in_process(Sum(), source).tobytes()


def test_a_bad_block_does_not_wait_for_later_ones(client):
    with cpu(Stored(30_000, 1)) as engine, pytest.raises(BadBlock, match="block 1"):
        engine.reduce(Refuse(delay=0.1, bad=(1,)))  # the other workers would need longer than a test may
    until(lambda: is_clean(client))


def test_progress_rises_to_all_rows_and_an_interrupt_stops_the_workers(client):
    seen = []

    def interrupt(rows):
        raise KeyboardInterrupt

    with cpu(Stored(30_000, 1)) as engine:
        engine.on_progress = interrupt
        with pytest.raises(KeyboardInterrupt):
            engine.reduce(Sum(delay=0.1))
        engine.on_progress = seen.append
        engine.reduce(Sum(delay=0.05), np.arange(0, 30_000, 300))
    assert seen == sorted(seen)
    assert seen[0] < seen[-1] == 100


def test_a_store_that_changes_under_workers_is_an_error(client, tmp_path):
    path = write_zarr(tmp_path / "data.zarr", ROWS, 1000)
    with cpu(open_data(path).values, _host_cache_bytes=0) as engine:
        engine.reduce(Sum())
        write_zarr(path, ROWS + 1, 1000)
        with pytest.raises(StoreError, match="changed"):
            engine.reduce(Sum())
        engine.close()


def test_a_job_too_large_for_the_workers_is_refused(client):
    with pytest.raises(InputError, match=r"does not fit on worker \d.*above 2 GB"):
        cpu(Stored(10**7, 10**7, 100))
    until(lambda: is_clean(client))


@pytest.mark.skipif(why_unavailable() is None, reason="there is a GPU")
def test_workers_without_a_gpu_refuse_cuda(client):
    with pytest.raises(InputError, match="needs a GPU"):
        open_engine(Stored(10, 5), backend="cuda")


def test_workers_choose_the_back_end_and_a_fallback_warns_once(client):
    source = Stored(3000, 100)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with open_engine(
            source, _backend_factory=partial(FakeDevice, fallback="it will not compile")
        ) as engine:
            sums = [engine.reduce(Sum()).tobytes() for _ in range(2)]
            assert engine.stats.bytes_read == 30 * 2400
    assert sums == [in_process(Sum(), source).tobytes()] * 2
    assert (engine.backend_name, engine.describe()["fallback"]) == ("cuda", "it will not compile")
    (warning,) = (each for each in caught if each.category is KernelFallbackWarning)
    assert "it will not compile" in str(warning.message)


def test_fits_leave_nothing_behind_and_two_can_share_the_cluster(client, tmp_path):
    def fit(path, seed):
        return KMeans(5, max_iter=4, random_state=seed, backend="cpu").fit(path).cluster_centers_

    good = write_zarr(tmp_path / "good.zarr", ROWS, 1000)
    bad = write_zarr(
        tmp_path / "bad.zarr", np.where(np.arange(50_000)[:, None] == 40_000, np.nan, ROWS), 1000
    )
    alone = [fit(good, seed) for seed in (0, 1)]
    assert not any(map(any, client.run(leftovers).values()))
    with pytest.raises(InputError, match=r"40,?000") as kept_with_its_frames:
        fit(bad, 0)
    with ThreadPoolExecutor(2) as pool:
        np.testing.assert_array_equal(list(pool.map(fit, [good] * 2, (0, 1))), alone)
    until(lambda: is_clean(client))
    assert kept_with_its_frames.traceback


def test_a_dead_clients_cache_is_released(client):
    script = (
        "import sys; from distributed import Client; from daskkm.engine import open_engine\n"
        "from tests.engine.helpers import Stored, Sum\n"
        "client = Client(sys.argv[1]); engine = open_engine(Stored(30_000, 1), backend='cpu')\n"
        "engine.on_progress = lambda rows: print(rows, flush=True); engine.reduce(Sum(delay=0.1))"
    )
    command = [sys.executable, "-c", script, client.scheduler.address]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        env={**os.environ, "PYTHONPATH": os.getcwd(), **environment_for(client)},
    ) as other:
        try:
            assert other.stdout.readline()
            assert not is_clean(client)
        finally:
            other.kill()
    until(lambda: is_clean(client))


def test_a_fit_inside_a_task_runs_there(client):
    assert current_client() is client
    assert client.submit(lambda: current_client() is None, pure=False).result()


def test_tasks_depend_on_neither_blocks_nor_passes(client):
    scheduler = client.cluster.scheduler
    until(lambda: not scheduler.tasks)
    made = []
    for n_blocks in (30, 6000):
        with cpu(Stored(n_blocks, 1)) as engine:
            for _ in range(3):
                before = scheduler.n_tasks
                engine.reduce(Sum(), np.arange(0, n_blocks, n_blocks // 30))
                made.append(scheduler.n_tasks - before)
                until(lambda: len(scheduler.tasks) == 3)  # the leases
            before = scheduler.n_tasks
            engine.reduce(Sum())
            made.append(scheduler.n_tasks - before)
    assert set(made) == {3}


@pytest.mark.parametrize(("n_workers", "threads"), [(8, 1), (20, 1), (2, 3)])
def test_one_total_a_worker_crosses_the_network(threaded_client, n_workers, threads):
    source = Stored(2048, 1, 1000)
    with cpu(source, client=threaded_client(n_workers, threads)) as engine:
        assert engine.reduce(Sum()).tobytes() == in_process(Sum(), source).tobytes()
    assert engine.stats.bytes_moved // 25_000 == len(engine.stats.rows) - 1 > 0
