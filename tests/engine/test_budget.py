"""Small versions of benchmarks/memory.py and benchmarks/scaling.py."""

import sys
import tracemalloc

import numpy as np
import pytest
import zarr

from benchmarks import memory, scaling
from daskkm import fitting, open_data
from daskkm.inputs.opened import Dataset
from tests.engine.helpers import Stored


@pytest.mark.skipif(sys.platform != "linux", reason="the peaks come from /proc")
@pytest.mark.slow
def test_no_process_passes_four_fifths_of_the_limit_on_a_store_that_does_not_fit(tmp_path):
    measured = memory.run_case(memory.write_zarr, 5e8, parent=tmp_path, memory_limit="600MB")
    assert measured.peak < 480e6
    assert len(measured.other_peaks) >= 2
    assert measured.record["workers_lost"] == 0
    for n_bytes in (measured.record["bytes_read"], measured.file_bytes):
        assert 2 < n_bytes / measured.data_bytes <= memory.ITERATIONS + 2


@pytest.mark.slow
def test_ten_times_the_rows_take_the_same_memory(monkeypatch):
    monkeypatch.setattr("daskkm.engine.runner.host_allowance", lambda *_: (10**8, 10**7, 10**8))
    parameters, peaks = fitting.Parameters(4, init="random", max_iter=2, tol=0, seed=0), []
    for n_rows in (1000, 300_000, 3_000_000):  # the first loads the kernels
        dataset = Dataset(Stored(n_rows, 20_000, 4), "rows")
        tracemalloc.start()
        try:
            with fitting.open_engine_for(dataset, parameters, backend="cpu", client=None) as engine:
                fitting.fit(engine, dataset, parameters)
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    assert peaks[2] < peaks[1] + 2.7e6  # less than a byte for each further row


@pytest.mark.slow
def test_a_store_of_100_000_blocks_is_planned_with_a_task_or_two_a_worker(threaded_client, tmp_path):
    n_rows, n_features = scaling.BLOCK_SHAPE
    zarr.create_array(tmp_path, shape=(100_000 * n_rows, n_features), chunks=scaling.BLOCK_SHAPE, dtype="f4")
    client = threaded_client(2)
    dataset = open_data(tmp_path, absent="fill")
    with fitting.open_engine_for(dataset, fitting.Parameters(256), backend="cpu") as engine:
        assert engine.plan.n_blocks == 100_000
        assert engine.stats.bytes_read == 0
        assert client.cluster.scheduler.n_tasks <= 4


def test_the_scheduler_holds_no_more_tasks_after_many_iterations(threaded_client):
    scheduler, rows = threaded_client(2).cluster.scheduler, np.random.default_rng(0).random((400, 2))
    dataset = Dataset(scaling.TinyBlocks(rows), "tiny blocks")
    seen = scaling.observe_fit(dataset, rows[:8], 8, lambda _: (scheduler.n_tasks, len(scheduler.tasks)))
    made, held = np.transpose(seen)
    assert np.diff(made).tolist() == [2] * 7
    assert held.max() <= 2 + 2
