"""What a whole fit costs on the device: passes, launches, waits, transfers and allocations."""

from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from daskkm import KMeans
from daskkm.engine import BaseEngine, blocks
from daskkm.errors import InputError
from daskkm.kernels.cuda.backend import CudaBackend
from tests import oracle
from tests.emulator import EmulatedDevice
from tests.kernels.backend_checks import noise

pytestmark = pytest.mark.emulated

N_ITERATIONS = 3


@pytest.fixture
def device(monkeypatch):
    """The process's GPU. ``passes`` lists what it did from the start of each pass to that of the next."""
    device, reduce = EmulatedDevice(), BaseEngine.reduce
    device.marks = []
    device.passes = lambda: [after - before for before, after in pairwise([*device.marks, device.counts()])]
    monkeypatch.setattr("daskkm.kernels.cuda.why_unavailable", lambda: None)
    monkeypatch.setattr("daskkm.kernels.cuda.create_cuda_backend", lambda: CudaBackend(device, fused=True))
    monkeypatch.setattr("daskkm.engine.base.device_empty", device.empty)
    monkeypatch.setattr("daskkm.estimator.labels.device_empty", device.empty)
    monkeypatch.setattr(CudaBackend, "close", lambda _: None)  # it waits too, but for a queue that is empty

    def marked_reduce(*arguments):
        device.marks.append(device.counts())
        return reduce(*arguments)

    monkeypatch.setattr(BaseEngine, "reduce", marked_reduce)
    return device


def fit(rows, start, **options):
    return KMeans(len(start), init=start, max_iter=N_ITERATIONS, tol=0, backend="cuda", **options).fit(rows)


def column(passes, name):
    return [each[name] for each in passes]


@pytest.mark.every_case
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize(
    ("shape", "step_launches"),
    [
        pytest.param((1500, 3, 41), 8, id="low-dimension"),
        pytest.param((600, 109, 7), 3, id="one-read"),
        pytest.param((1500, 40, 50), 12, id="few-centres"),
        pytest.param((1500, 72, 260), 16, id="tensor-core"),
    ],
)
def test_a_resident_fit_costs_its_iterations_and_one_labelling(device, shape, step_launches, metric):
    rows, _ = noise(*shape)
    model = fit(device.to_device(rows), rows[: shape[2]], metric=metric)
    passes = device.passes()

    assert model.n_iter_ == N_ITERATIONS
    assert column(passes, "waits") == [1] * (N_ITERATIONS + 1)
    assert column(passes, "uploads") == [1] + [0] * N_ITERATIONS  # the start
    assert column(passes, "downloads") == [1] * N_ITERATIONS + [2]
    assert column(passes[1:-1], "launches") == [step_launches + (metric == "cosine")] * (N_ITERATIONS - 1)
    assert passes[-1]["launches"] <= passes[-2]["launches"] + 5
    assert column(passes[1:], "fresh_allocations") == [0] * N_ITERATIONS
    assert device.pool.total_bytes() < 4 * device.peak_bytes  # the reserve is of about the size needed
    if metric == "euclidean":
        labels, distances = oracle.assign(rows, model.cluster_centers_)
        assert_array_equal(device.to_host(model.labels_), labels)
        assert_allclose(model.summary()["inertia"], np.bincount(labels, distances), rtol=1e-12)


def test_blocks_in_the_cache_cost_no_waits_or_uploads_of_their_own(device, tmp_path, monkeypatch):
    monkeypatch.setitem(blocks._RULES, "cuda", blocks._BlockRule(4, 1, 256, 2**28))
    rows, _ = noise(1000, 40, 50)
    np.save(tmp_path / "rows.npy", rows)
    fit(tmp_path / "rows.npy", rows[:50], standardize=True)
    statistics, first, *later = device.passes()

    assert (statistics["uploads"], statistics["waits"]) == (4, 4)  # the blocks, and the moments of each
    assert first["uploads"] == 2  # the start, and the offset with the scale
    assert column([first, *later], "waits") == [1] * (N_ITERATIONS + 1)
    assert not sum(later, Counter()).keys() & {"uploads", "fresh_allocations"}


def test_the_last_pass_weighs_rows_and_counts_those_without_a_label(device):
    rows, weights = noise(300, 3, 9)[0], np.arange(300) % 3.0
    rows[100], rows[200, 1] = 0, np.nan
    fits = []
    for backend in ("cuda", "cpu"):
        model = KMeans(
            9, init=rows[:9], max_iter=2, tol=0, metric="cosine", nan_policy="omit", backend=backend
        )
        with pytest.warns(RuntimeWarning, match="1 zero row"):
            fits.append(model.fit(rows, sample_weight=weights))
    assert_array_equal(fits[0].labels_, fits[1].labels_)
    assert_allclose(*(each.summary()[["size", "inertia"]] for each in fits), rtol=1e-5)
    with pytest.raises(InputError, match="row 200 contains NaN"):
        fit(rows, rows[:9], metric="cosine")
