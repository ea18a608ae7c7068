import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from daskkm import KMeans, start_cluster
from daskkm.errors import InputError
from daskkm.files.locations import Location, write_atomic
from daskkm.fitting import state
from tests.algorithms.helpers import SEEDINGS, blobs, interrupt_at, run_fit, to_zarr, without_times

ROWS = blobs(20_000, 16, 12, spread=1.5, dtype=np.float32)
OPTIONS = {"max_iter": 6, "n_init": 3, "seed": 5}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint.npz"


def stop(path, where=("iterating", 1, 2), data=ROWS, error=KeyboardInterrupt, n_clusters=8, **options):
    with pytest.raises(error):
        run_fit(
            data, n_clusters, checkpoint=path, on_progress=interrupt_at(*where, error), **OPTIONS | options
        )


def assert_same(model, expected):
    np.testing.assert_array_equal(model.centers, expected.centers)
    np.testing.assert_array_equal(model.sizes, expected.sizes)
    assert (model.inertia, model.converged) == (expected.inertia, expected.converged)
    assert without_times(model.history) == without_times(expected.history)


@pytest.mark.parametrize(
    ("where", "n_left"),
    [
        (("iterating", 0, 0), 18),
        (("iterating", 0, 4), 14),
        (("seeding", 1, 1), 12),
        (("iterating", 1, 6), 6),
        (("iterating", 2, 1), 5),
        (("labelling", 0, 0), 0),
    ],
)
@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit])
def test_a_resumed_fit_repeats_no_iteration_and_gives_the_same_bits(path, where, n_left, error):
    options = OPTIONS | {"init": "k-means++", "tol": 0}  # from the default start, runs end too soon
    stop(path, where, error=error, **options)
    events = []
    result, _ = run_fit(ROWS, 8, checkpoint=path, on_progress=events.append, **options)
    assert result.resumed
    assert sum(event.inertia is not None for event in events) == n_left
    assert_same(result.model, run_fit(ROWS, 8, **options)[0].model)


@pytest.mark.parametrize(
    "options",
    [
        *({"init": init} for init in SEEDINGS[1:]),
        {"init": ROWS[:8], "tol": 0.02, "max_iter": 100},
        {"init": lambda rows, k, random_state: rows[random_state.choice(len(rows), k)]},
        {"metric": "cosine", "standardize": True},
        {"sample_size": 0.1, "standardize": True},
    ],
)
def test_every_kind_of_fit_resumes(path, options):
    stop(path, ("iterating", 0, 2), **options)
    resumed, _ = run_fit(ROWS, 8, checkpoint=path, **OPTIONS | options)
    assert resumed.resumed
    assert_same(resumed.model, run_fit(ROWS, 8, **OPTIONS | options)[0].model)


def test_without_a_seed_the_checkpoints_is_taken(path):
    stop(path, seed=None)
    seed = json.loads(str(np.load(path)["metadata"]))["state"]["seed"]
    model = KMeans(8, max_iter=6, n_init=3, checkpoint=path).fit(ROWS)
    expected = KMeans(8, max_iter=6, n_init=3, random_state=seed).fit(ROWS)
    np.testing.assert_array_equal(model.cluster_centers_, expected.cluster_centers_)
    assert not path.exists()


def test_the_file_is_there_before_any_failure(path):
    """A process that is killed gets no chance to write."""
    seen = []
    run_fit(ROWS, 8, checkpoint=path, on_progress=lambda p: seen.append((p.phase, path.exists())), max_iter=2)
    assert {phase for phase, exists in seen if not exists} == {"seeding"}


def test_slow_checkpoints_are_written_seldom(path, monkeypatch):
    clock, writes = SimpleNamespace(now=0), []

    def write(location, checkpoint):
        writes.append(clock.now)
        clock.now += 1

    def iterate(progress):
        clock.now += 4 * (progress.inertia is not None)

    monkeypatch.setattr(state, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(state, "write_checkpoint", write)
    run_fit(ROWS, 8, checkpoint=path, on_progress=iterate, init="k-means++", max_iter=13, tol=0, seed=0)
    assert writes == [0, 1, 22, 43, 56]  # in and after seeding, after each 20 times its cost, and at the end


def test_a_folder_is_no_checkpoint(tmp_path):
    for folder in (Location(tmp_path), Location("memory://checkpoints/folder")):
        write_atomic(folder / "notes.txt", b"mine")
        with pytest.raises(InputError, match="is a folder"):
            KMeans(2, checkpoint=str(folder)).fit(ROWS)
        assert (folder / "notes.txt").read_bytes() == b"mine"


def one_value_changed():
    rows = ROWS.copy()
    rows[12_347, 1] += 1
    return rows


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        ({"n_clusters": 9}, "n_clusters was 8 and is now 9"),
        ({"random_state": 6}, "seed was 5 and is now 6"),
        ({"init": "random"}, "init was auto and is now random"),
        ({"tol": 0.5}, "tol was auto and is now 0.5"),
        ({"metric": "cosine"}, "metric was euclidean and is now cosine"),
        ({"X": ROWS[:-1]}, r"shape was \[20000, 16\] and is now \[19999, 16\]"),
        ({"X": ROWS.astype(np.float64)}, "dtype was float32 and is now float64"),
        ({"X": one_value_changed()}, "the data has changed"),
        ({"sample_weight": np.full(len(ROWS), 2.0)}, "weighted was False and is now True"),
    ],
)
def test_a_checkpoint_of_another_fit_is_refused_and_kept(path, change, difference):
    stop(path)
    before, change = path.read_bytes(), dict(change)
    data, weights = change.pop("X", ROWS), change.pop("sample_weight", None)
    model = KMeans(8, max_iter=6, n_init=3, random_state=5, checkpoint=path).set_params(**change)
    with pytest.raises(InputError, match=difference):
        model.fit(data, sample_weight=weights)
    assert path.read_bytes() == before


def test_other_given_centers_are_another_fit(path):
    stop(path, ("iterating", 0, 2), init=ROWS[:8])
    with pytest.raises(InputError, match="init was array"):
        run_fit(ROWS, 8, checkpoint=path, init=ROWS[1:9], **OPTIONS)
    assert run_fit(ROWS, 8, checkpoint=path, init=ROWS[:8].tolist(), **OPTIONS)[0].resumed


def test_a_rewritten_store_is_other_data(path, tmp_path):
    store = to_zarr(tmp_path / "x", ROWS, 5000)
    stop(path, data=store)
    shutil.rmtree(store)
    with pytest.raises(InputError, match="the data has changed"):
        run_fit(to_zarr(store, one_value_changed(), 5000), 8, checkpoint=path, **OPTIONS)


def test_a_file_that_is_no_checkpoint_is_refused_and_kept(path):
    stop(path)
    whole = path.read_bytes()
    KMeans(2).fit(ROWS).save(path)
    for content in (path.read_bytes(), whole[:-40], b"", b"notes"):
        path.write_bytes(content)
        with pytest.raises(InputError, match="not a daskkm checkpoint"):
            KMeans(8, checkpoint=path).fit(ROWS)
        assert path.read_bytes() == content


@pytest.mark.parametrize("init", ["k-means++", ROWS[:8]])
def test_refused_data_leaves_no_checkpoint_in_the_way(path, init):
    rows = ROWS.copy()
    rows[-1] = np.nan
    with pytest.raises(InputError, match="NaN"):
        KMeans(8, init=init, checkpoint=path).fit(rows)
    assert not path.exists()


def test_a_version_1_checkpoint_resumes(path):
    """It was stopped after one iteration of the second of two runs."""
    saved = np.load(shutil.copy(Path(__file__).parent / "files" / "checkpoint-v1.npz", path))
    rows, events = (np.arange(60.0).reshape(30, 2) ** 2) % 37, []
    expected = min(KMeans(3, init=saved[name]).fit(rows).inertia_ for name in ("run_centers", "best_centers"))
    result, _ = run_fit(rows, 3, init="random", n_init=2, checkpoint=path, on_progress=events.append)
    assert (result.resumed, events[0].restart, events[0].iteration) == (True, 1, 1)
    assert result.model.inertia == pytest.approx(expected)


@pytest.mark.slow
def test_any_number_of_workers_gives_the_same_bits_and_can_resume(path, tmp_path):
    rows = blobs(70_000, 3, 12, spread=1.5, dtype=np.float32)
    store = to_zarr(tmp_path / "x", rows, 5000)
    fits = [
        {"init": "k-means++"},
        {"init": "k-means||", "standardize": True},
        {"init": "random", "sample_size": 0.3, "metric": "cosine"},
        {"init": np.concatenate([rows[:6], [[99, 0, 0], [0, 99, 0]]])},
    ]

    def results():
        models = [KMeans(8, max_iter=3, random_state=0, **options).fit(store) for options in fits]
        return [(m.cluster_centers_.tobytes(), m.labels_.compute().tobytes(), m.inertia_) for m in models]

    expected, undisturbed = results(), run_fit(store, 8, **OPTIONS)[0].model
    stop(path, ("iterating", 0, 2), store)
    with start_cluster({"kind": "local", "workers": 1, "threads": 1}) as client:
        for n_workers in (1, 2, 3):
            client.cluster.scale(n_workers)
            client.wait_for_workers(n_workers)
            assert results() == expected
            stop(path, ("iterating", n_workers - 1, 4), store)
    assert_same(run_fit(store, 8, checkpoint=path, **OPTIONS)[0].model, undisturbed)


@pytest.mark.parametrize("dtype", ["int64", "int16", "bool"])
def test_a_dask_frame_resumes_what_began_on_its_integers(path, dtype, monkeypatch):
    """Version 0.1.0 read a Dask frame as ``to_dask_array`` gives it."""
    frame = dd.from_pandas(pd.DataFrame(np.maximum(ROWS * 4, 0).astype(dtype)), npartitions=3)
    with monkeypatch.context() as patched:
        patched.setattr("daskkm.outputs.earlier.FINGERPRINT_VERSION", None)
        stop(path, data=frame.to_dask_array())
    result, _ = run_fit(frame, 8, checkpoint=path, **OPTIONS)
    assert result.resumed
    np.testing.assert_allclose(result.model.centers, run_fit(frame, 8, **OPTIONS)[0].model.centers, rtol=1e-5)
