"""Whole fits on the CUDA back end, real or emulated, against the same fits on the CPU."""

import numpy as np
import pytest

from daskkm import KMeans
from daskkm.engine import open_engine
from daskkm.errors import InputError
from daskkm.inputs.arrays import ArraySource
from daskkm.inputs.dataset import open_data
from daskkm.passes.checks import Check
from daskkm.passes.labelling import Distances, Labels
from daskkm.protocols import Preparation
from tests import oracle
from tests.algorithms.helpers import SEEDINGS, assert_exact, blobs, run_fit, to_zarr
from tests.kernels.conftest import BACKENDS, marked

ROWS = blobs(600, 5, 6, dtype=np.float32)


@pytest.fixture(
    params=[
        *map(marked, ["gpu-fused", "gpu-portable", "emulated-fused"]),
        pytest.param("emulated-portable", marks=[pytest.mark.emulated, pytest.mark.slow]),
    ]
)
def on_device(request):
    return {"_backend_factory": BACKENDS[request.param]}


@pytest.mark.parametrize(
    "options",
    [
        *({"init": init} for init in SEEDINGS),
        {"init": np.concatenate([ROWS[:4], np.full((2, 5), 1e3)]), "tol": 0},
        {"metric": "cosine", "standardize": True, "n_init": 2},
        {"balance": 1, "standardize": True},
        {"init": lambda rows, k, random_state: rows[1 : k + 1], "metric": "cosine"},
    ],
)
def test_a_fit_agrees_with_the_cpus(on_device, options):
    rows = ROWS.copy()
    rows[::50] = np.nan
    data = open_data(rows, weights=np.arange(len(rows)) % 3)
    options = {"max_iter": 3, "seed": 0, "nan_policy": "omit", **options}
    labels = []
    ours, _ = run_fit(
        data, 6, engine_options=on_device, write=lambda _, part, __: labels.extend(part), **options
    )
    cpus, _ = run_fit(data, 6, engine_options={"backend": "cpu"}, **options)
    np.testing.assert_allclose(ours.model.centers, cpus.model.centers, rtol=1e-5, atol=1e-6)
    assert ours.model.inertia == pytest.approx(cpus.model.inertia, rel=1e-5)
    assert np.bincount(np.add(labels, 1)).tolist() == [12, *cpus.model.sizes]


def test_row_maps_check_and_label(on_device):
    check, rows = Check(Preparation(), omit=False), ROWS.copy()
    with open_engine(ArraySource(rows), **on_device) as engine:
        (labels,) = engine.map(Labels(check, rows[:6]), [(np.int32, ())])
        (distances,) = engine.map(Distances(check, rows[:6]), [(np.float32, (6,))])
    np.testing.assert_array_equal(labels, oracle.assign(rows, rows[:6])[0])
    np.testing.assert_allclose(distances**2, oracle.squared_distances(rows, rows[:6]), rtol=1e-5)
    rows[432, 4] = np.inf
    with open_engine(ArraySource(rows), **on_device) as engine, pytest.raises(InputError, match="row 432"):
        engine.map(Labels(check, rows[:6]), [(np.int32, ())])


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"sample_size": 0.5}, {"init": "k-means||"}])
def test_cupy_input_gives_cupy_output(options, tmp_path):
    import cupy

    rows = blobs(100_000, 16, 20, dtype=np.float32)
    model = KMeans(20, random_state=0, checkpoint=tmp_path / "checkpoint.npz", **options).fit(
        cupy.asarray(rows)
    )
    assert isinstance(model.cluster_centers_, np.ndarray)
    assert isinstance(model.labels_, cupy.ndarray)
    assert isinstance(model.transform(cupy.asarray(rows[:9])), cupy.ndarray)
    assert bool((model.predict(cupy.asarray(rows)) == model.labels_).all())
    model.labels_ = model.labels_.get()
    assert_exact(model, rows)
    np.testing.assert_array_equal(model.predict(to_zarr(tmp_path / "x", rows, 30_000)), model.labels_)
