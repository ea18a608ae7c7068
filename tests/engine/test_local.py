import json
import shutil
import threading
import time
import weakref

import dask.array as da
import numpy as np
import pytest
import zarr
from threadpoolctl import threadpool_limits

from daskkm.engine import open_engine
from daskkm.errors import InputError, StoreError
from daskkm.inputs.arrays import ArraySource
from daskkm.inputs.dataset import open_data
from daskkm.kernels.accumulators import BinnedSums
from daskkm.protocols.passes import Footprint
from tests.engine.helpers import (
    BadBlock,
    Doubled,
    Refuse,
    Stored,
    Sum,
    Visits,
    leftovers,
    lloyd,
    noise,
    write_zarr,
)


def local(values, weights=None, **options):
    return open_engine(values, weights, client=None, backend="cpu", **options)


@pytest.mark.parametrize("n_blocks", [1, 37, pytest.param(2500, marks=pytest.mark.slow)])
def test_bits_depend_on_neither_threads_nor_cache(n_blocks):
    source = Stored(n_blocks * 5 - 2, 5)
    sums = set()
    for threads, cache in [(1, None), (1, 0), (2, 1000), (5, None)]:
        with local(source, _threads=threads, _host_cache_bytes=cache) as engine:
            sums |= {engine.reduce(Sum()).tobytes() for _ in range(2)}
    assert len(sums) == 1
    np.testing.assert_allclose(np.frombuffer(sums.pop()), source.rows().sum(axis=0), rtol=1e-9)


def test_blocks_depend_on_neither_threads_nor_memory():
    source = ArraySource(np.broadcast_to(np.float32(0), (1_000_000, 64)))
    with local(source, _threads=1) as one, local(source, _threads=7, memory_limit="50GB") as other:
        np.testing.assert_array_equal(one.block_edges, other.block_edges)
        assert set(np.diff(one.block_edges)[:-1]) == {2**14}


@pytest.mark.parametrize(
    ("n_rows", "n_features"), [(1_000_003, 2), (100_000, 3), (30_000, 16), (20_000, 1500)]
)
def test_chunks_of_a_power_of_two_rows_give_the_blocks_of_an_array(tmp_path, n_rows, n_features):
    shape = n_rows, n_features
    rows = np.broadcast_to(np.float32(0), shape)
    columns = [ArraySource(rows), da.zeros(shape, dtype="f4", chunks=(2**15, -1))]
    for chunk_rows in (2**8, 2**13, 2**16):
        path = tmp_path / f"{chunk_rows}.zarr"
        zarr.create_array(path, shape=shape, chunks=(chunk_rows, n_features), dtype="f4")
        columns.append(open_data(path, absent="fill").values)
    layouts = set()
    for values in columns:
        with local(values) as engine:
            layouts.add(tuple(engine.block_edges))
    (edges,) = layouts
    assert len(edges) > 3


@pytest.mark.parametrize(("cached_blocks", "reads"), [(None, 10), (4, 10 + 2 * 6), (0, 30)])
def test_resident_blocks_are_never_read_again(cached_blocks, reads):
    source = Stored(1000, 100)
    with local(source, _host_cache_bytes=cached_blocks and cached_blocks * 2400) as engine:
        for _ in range(3):
            engine.reduce(Sum())
    assert len(source.reads) == reads
    assert (engine.stats.passes, engine.stats.bytes_read) == (3, reads * 2400)
    assert 2 * engine.plan.bytes_per_pass == (reads - 10) * 2400


def test_one_thread_reads_while_it_computes():
    source = Stored(40, 10)

    class AwaitNextRead(Sum):
        def apply(self, backend, context, block):
            deadline = time.monotonic() + 20
            while len(source.reads) < 2 and time.monotonic() < deadline:
                time.sleep(0.01)
            return BinnedSums.of(np.array([[len(source.reads) >= 2]]))

    with local(source, _threads=1) as engine:
        assert engine.reduce(AwaitNextRead()) == 4


def test_few_partials_are_alive_at_once():
    alive, counts = weakref.WeakValueDictionary(), []

    class Counted(Sum):
        def apply(self, backend, context, block):
            time.sleep(0.2 * (block.index == 0))  # the other threads must not run away
            alive[block.index] = value = BinnedSums.zeros(1, 1)
            counts.append(len(alive))
            return value

    with local(Stored(5000, 1), _threads=4) as engine:
        engine.reduce(Counted())
    assert max(counts) <= 1 + engine.plan.workers[0].in_flight + 4  # and one that each thread has just made


def test_thread_limits_are_honoured():
    with threadpool_limits(1), local(ArraySource(noise(10))) as engine:
        assert engine.describe()["workers"][0]["threads"] == 1


def test_memos_last_from_pass_to_pass_and_subsets_visit_only_their_blocks():
    with local(Stored(50, 10)) as engine:
        engine.reduce(Visits(), np.array([1, 4]))
        assert [count for _, _, count in engine.reduce(Visits())] == [1, 2, 1, 1, 2]
        assert engine.stats.passes == 2  # a part of a pass is rounded up


def test_the_lowest_bad_block_wins_and_the_engine_lives_on():
    source = Stored(100, 10)
    with local(source, _threads=4) as engine:
        with pytest.raises(BadBlock, match="block 2"):
            engine.reduce(Refuse(bad=(2, 3, 4)))
        np.testing.assert_allclose(engine.reduce(Sum()), source.rows().sum(axis=0))
    assert not any(leftovers())


@pytest.mark.parametrize("bad", [-1.0, np.nan, np.inf])
@pytest.mark.parametrize("wrap", [lambda w: ArraySource(w[:, None]), lambda w: da.from_array(w, chunks=7)])
def test_a_bad_weight_is_named(bad, wrap):
    weights = np.ones(100)
    weights[[57, 90]] = bad
    with local(Stored(100, 10), wrap(weights)) as engine:
        with pytest.raises(InputError, match="row 57 "):
            engine.reduce(Sum())
        with pytest.raises(InputError, match="row 57 "):
            engine.map(Doubled(), Doubled.outputs)[0][:60].compute()


def test_weights_of_another_length_are_refused():
    with pytest.raises(InputError, match="9 weights for 10 rows"):
        local(Stored(10, 5), ArraySource(np.ones((9, 1))))


def test_read_errors_are_retried_a_bounded_number_of_times(monkeypatch):
    monkeypatch.setattr("daskkm.files.failures.RETRY_DELAYS", (0, 0, 0))
    with local(source := Stored(20, 10, failures=3)) as engine:
        np.testing.assert_allclose(engine.reduce(Sum()), source.rows().sum(axis=0))
        assert engine.stats.read_retries == 6
    with local(source := Stored(10, 10, failures=99)) as engine, pytest.raises(ConnectionResetError):
        engine.reduce(Sum())
    assert len(source.reads) == 4


@pytest.mark.parametrize("cache", [0, None])
@pytest.mark.parametrize("harm", ["replace", "delete"])
def test_a_store_that_changes_is_an_error(tmp_path, harm, cache):
    path = write_zarr(tmp_path / "data.zarr", noise(100), 10)
    engine = local(open_data(path).values, _host_cache_bytes=cache)
    engine.reduce(Sum())
    sums, _ = engine.map(Doubled(), Doubled.outputs)
    np.testing.assert_array_equal(sums.compute(), noise(100).sum(axis=1))
    shutil.rmtree(path) if harm == "delete" else write_zarr(path, noise(100, seed=1), 10)
    with pytest.raises(StoreError), engine:
        engine.reduce(Sum())
    with pytest.raises(StoreError):
        sums.compute()


def test_an_interrupt_ends_the_pass_and_its_threads():
    def interrupt(rows):
        if rows >= 30:
            raise KeyboardInterrupt

    engine = local(source := Stored(10_000, 10), _threads=2)
    engine.on_progress = interrupt
    with pytest.raises(KeyboardInterrupt), engine:
        engine.reduce(Sum())
    assert len(source.reads) < 20
    assert not any(leftovers())


@pytest.mark.parametrize(
    ("source", "options", "words"),
    [
        (Stored(10**7, 10**7, 100), {}, "8 GB of rows at a time.*smaller chunks"),
        (Stored(1000, 10, overhead=2 * 10**9), {}, "smaller chunks"),
        (
            Stored(10**6, 100, 1000),
            {"footprints": [lloyd(100_000, 1000)]},
            "100000 clusters of 1000 features.*fewer clusters",
        ),
        (Stored(1000, 10), {"footprints": [Footprint(on_host=10**9, remedy="pick less")]}, "pick less"),
    ],
)
def test_a_job_that_cannot_fit_is_refused_before_any_read(source, options, words):
    with pytest.raises(InputError, match=f"does not fit.*{words}.*above 1 GB"):
        local(source, memory_limit="1GB", **options)
    assert not source.reads


def test_the_plan_keeps_to_half_the_limit_whatever_the_rows():
    totals = []
    for n_rows in (10**9, 10**10):
        with local(Stored(n_rows, 100_000, 32), memory_limit="40GB", footprints=[lloyd(256, 32)]) as engine:
            totals.append(engine.plan.workers[0].host.total)
    assert totals == [20 * 10**9] * 2
    assert json.loads(json.dumps(engine.plan.to_dict()))["n_blocks"] == 100_000
    assert "100,000 of up to 100,000 rows (25.6 MB)" in str(engine.plan)


def test_a_second_job_shares_the_budget_of_the_first(monkeypatch):
    monkeypatch.setattr("daskkm.engine.runner.host_allowance", lambda *_: (10**8, 3 * 10**7, 10**8))
    with local(Stored(400_000, 4000, 16), _threads=1) as first:
        first.reduce(Sum())
        assert leftovers()[0] > 1.8 * 10**7
        with local(Stored(400_000, 40_000, 16), _threads=1) as second:
            for engine in (second, first):
                engine.reduce(Sum())
                assert leftovers()[0] <= 3 * 10**7


@pytest.mark.parametrize("cache", [None, 0])
def test_awkward_dask_arrays(cache):
    rows = noise(90, 6)
    kept = rows[:, 0] > 0
    kept[20:50] = False
    array, weights = da.from_array(rows, chunks=(10, 2)), da.arange(90, chunks=10)
    mask = da.from_array(kept, chunks=10)
    with local(array[mask], weights[mask], _host_cache_bytes=cache) as engine:
        assert engine.shape == (kept.sum(), 6)
        assert np.diff(engine.block_edges).min() > 0
        expected = rows[kept] * np.arange(90)[kept, None]
        np.testing.assert_allclose(engine.reduce(Sum()), expected.sum(axis=0))
        sums, doubled = engine.map(Doubled(), Doubled.outputs)
    np.testing.assert_allclose(sums.compute(), expected.sum(axis=1))
    np.testing.assert_array_equal(doubled.compute(), 2 * rows[kept, :2])


def test_a_chunk_of_the_wrong_shape_is_an_error():
    lying = da.ones((20, 3), chunks=(10, 3)).map_blocks(lambda chunk: chunk[:5], dtype=float)
    with local(lying) as engine, pytest.raises(InputError, match="shape"):
        engine.reduce(Sum())


@pytest.mark.parametrize("value", [np.nan, 0.5, 1e30])
@pytest.mark.parametrize("chunks", [(10, 2), (10, 1)])
def test_a_chunk_that_its_declared_type_cannot_hold_is_an_error(value, chunks):
    rows = np.ones((20, 2))
    rows[15, 1] = value
    lying = da.from_array(rows, chunks=chunks).map_blocks(np.copy, meta=np.empty((0, 0), np.int64))
    with local(lying) as engine, pytest.raises(InputError, match="int64"):
        engine.reduce(Sum())


def test_remote_stores_get_many_readers_within_the_budget():
    for block_rows, readers in [(1000, range(16, 17)), (10**7, range(2, 16))]:
        source = Stored(100 * block_rows, block_rows)
        source.is_remote = True
        with local(source, memory_limit="8GB", _threads=2) as engine:
            assert engine.plan.workers[0].readers in readers
            assert engine.plan.workers[0].host.total <= 4 * 10**9


def test_a_lazy_array_comes_in_batches_and_its_mean_is_computed_once():
    made, alive, counts, lock = [], weakref.WeakValueDictionary(), [], threading.Lock()

    def make(block_id=None):
        made.append(block_id)
        return np.full((100, 3), float(block_id[0]))

    def track(chunk):
        with lock:
            alive[len(counts)] = chunk
            counts.append(len(alive))
        return chunk

    array = da.map_blocks(make, chunks=((100,) * 40, (3,)), meta=np.empty((0, 0)))
    with local(
        (array - array.mean(axis=0)).map_blocks(track, meta=array._meta), _host_cache_bytes=0
    ) as engine:
        for _ in range(2):
            np.testing.assert_array_equal(engine.reduce(Sum()), 0)
    assert len(made) == 3 * 40
    assert max(counts) <= 3
