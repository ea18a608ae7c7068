"""The rows of ``sample_size`` stay with the workers."""

import os
import signal
import tracemalloc

import dask.array as da
import numpy as np
import psutil
import pytest
from scipy.sparse import csr_array

from daskkm import KMeans, open_data
from daskkm.engine import spill
from daskkm.errors import InputError
from tests.algorithms.helpers import run_fit
from tests.engine.helpers import is_clean, noise, until, write_zarr

ROWS, WEIGHTS = noise(100_000, 8), np.random.default_rng(1).random(100_000)
OPTIONS = {"init": "random", "max_iter": 4, "tol": 0, "seed": 0}


def n_spills():
    return len(spill._spills)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "sample_size"), [("zarr", 500), ("zarr", 0.7), ("memory", 0.3), ("dask", 0.3)]
)
def test_workers_fit_the_same_sample_and_keep_none_of_it(client, tmp_path, kind, sample_size):
    values = {
        "zarr": write_zarr(tmp_path / "x", ROWS, 4096),
        "memory": ROWS,
        "dask": da.from_array(ROWS, (9000, 8)),
    }
    data = open_data(values[kind], weights=WEIGHTS)
    spread, stats = run_fit(data, 5, sample_size=sample_size, **OPTIONS)
    alone, _ = run_fit(
        open_data(ROWS, weights=WEIGHTS),
        5,
        sample_size=sample_size,
        engine_options={"client": None},
        **OPTIONS,
    )
    assert spread.model.centers.tobytes() == alone.model.centers.tobytes()
    assert stats.passes == 2
    until(lambda: is_clean(client) and not any(client.run(n_spills).values()))


@pytest.mark.slow
def test_the_sample_does_not_pass_through_the_client(client, tmp_path):
    rows = np.random.default_rng(0).random((100_000, 64), np.float32)
    store = write_zarr(tmp_path / "x", rows, 8192)
    run_fit(store, 2, sample_size=100, **OPTIONS)  # for the imports
    tracemalloc.start()
    try:
        run_fit(store, 2, sample_size=0.9, **OPTIONS)
        assert tracemalloc.get_traced_memory()[1] < rows.nbytes / 8
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_a_callable_init_gets_the_sample_in_memory_if_it_fits(client, tmp_path, monkeypatch):
    store, seen = write_zarr(tmp_path / "x", ROWS, 4096), []
    model = KMeans(
        3, init=lambda rows, k, random_state: seen.append(rows) or rows[:k], sample_size=40_000, max_iter=1
    )
    model.fit(store)
    assert isinstance(seen[0], np.ndarray)
    assert np.isin(ROWS[:, 0], seen[0][:, 0]).sum() == len(seen[0]) == 40_000
    memory = psutil.virtual_memory()._replace(available=10**6)
    monkeypatch.setattr("psutil.virtual_memory", lambda: memory)
    with pytest.raises(InputError, match=r"callable init.*2.56 MB.*lower sample_size"):
        model.fit(store)


def test_a_sample_of_sparse_rows_is_that_of_dense_ones():
    rows, seen = ROWS[:3000] * (ROWS[:3000] > 0), []
    for data in (rows, csr_array(rows)):
        init = lambda rows, k, random_state: seen.append(rows) or ROWS[:k]  # noqa: E731
        KMeans(3, init=init, sample_size=500, max_iter=1, random_state=0).fit(data)
    np.testing.assert_array_equal(seen[0], seen[1].toarray())


@pytest.mark.slow
def test_a_sample_that_dies_with_its_worker_is_drawn_again(client, tmp_path):
    store, phases = write_zarr(tmp_path / "x", ROWS, 4096), []

    def kill_one(progress):
        phases.append(progress.phase)
        if progress.iteration == 2 and progress.seconds:
            os.kill(min(client.run(os.getpid).values()), signal.SIGKILL)

    struck, stats = run_fit(store, 5, sample_size=0.9, on_progress=kill_one, **OPTIONS)
    alone, _ = run_fit(store, 5, sample_size=0.9, engine_options={"client": None}, **OPTIONS)
    assert struck.model.centers.tobytes() == alone.model.centers.tobytes()
    assert (phases.count("sampling"), stats.workers_lost, stats.passes) == (2, 1, 3)
