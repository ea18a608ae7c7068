"""Bad parameters and data get one line that names the cause."""

import subprocess
import sys

import numpy as np
import pytest

import daskkm
from daskkm import KMeans
from daskkm.errors import InputError
from daskkm.kernels.cuda import why_unavailable
from tests.algorithms.helpers import SEEDINGS, blobs, column

ROWS = blobs(20, 2, 2)
pytestmark = pytest.mark.filterwarnings("error")


def refusal(function, *arguments, **options):
    with pytest.raises(InputError) as caught:
        function(*arguments, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        *[("n_clusters", value, "n_clusters") for value in (0, -1, 2.0, "2", True, None, 21, 10**9, 2**40)],
        *[("n_init", value, "n_init") for value in (0, "many")],
        *[("tol", value, "tol") for value in (-1e-9, np.nan, np.inf, "1e-4")],
        *[("sample_size", value, "sample_size") for value in (0, 0.0, 1.5, "20%", 1, 0.01)],
        *[("random_state", value, "random_state") for value in (-1, 0.5, "0")],
        ("max_iter", -1, "max_iter"),
        ("metric", "manhattan", "euclidean, cosine"),
        ("nan_policy", "ignore", "raise, omit"),
        ("standardize", "no", "standardize"),
        ("backend", "gpu", "auto, cpu, cuda"),
        ("checkpoint", True, "checkpoint"),
        ("init", "kmeans++", "k-means++, k-means||, random"),
        ("init", None, "init"),
        ("init", np.zeros((3, 2)), "(3, 2)"),
        ("init", np.zeros((2, 3)), "(2, 3)"),
        ("init", [[0, 0], [1]], "init"),
        ("init", [[0, 0], [1, np.nan]], "row 1"),
        ("init", [[0, 0], [1, 1e200]], "too large"),
        ("init", np.eye(2) * 1j, "complex"),
        ("init", lambda rows, k, random_state: rows[:1], "(1, 2)"),
    ],
)
def test_bad_parameters(name, value, cause):
    assert cause in refusal(KMeans(2).set_params(**{name: value}).fit, ROWS)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (ROWS[:, 0], "Reshape"),
        (ROWS[:0], "0"),
        (ROWS * 1j, "omplex"),
        ("no/such/data.zarr", "data.zarr"),
    ],
)
def test_bad_data(data, cause):
    assert cause in refusal(KMeans(2).fit, data)


@pytest.mark.parametrize(
    "options", [{}, {"init": ROWS[:2], "tol": 0}, {"sample_size": 10}, {"standardize": True}]
)
@pytest.mark.parametrize(
    ("weights", "cause"),
    [
        (np.arange(20) - 1, "negative"),
        (np.full(20, np.nan), "weight"),
        (np.zeros(20), "zero"),
        ([1, 2], "2 weights"),
    ],
)
def test_bad_weights(options, weights, cause):
    assert cause in refusal(KMeans(2, **options).fit, ROWS, sample_weight=weights)


@pytest.mark.parametrize(
    "options",
    [
        *({"init": init} for init in SEEDINGS),
        {"init": ROWS[:2], "tol": 0},
        {"metric": "cosine"},
        {"standardize": True},
    ],
)
@pytest.mark.parametrize("scale", [1e160, 1e307])
def test_values_whose_squares_overflow(options, scale):
    assert "too large" in refusal(KMeans(2, **options).fit, ROWS * scale)
    model = KMeans(2, **options).fit(ROWS)
    for method in (model.predict, model.transform, model.score):
        assert "too large" in refusal(method, ROWS * scale)


@pytest.mark.parametrize("method", ["predict", "transform", "score"])
def test_a_wrong_feature_count(method):
    message = refusal(getattr(KMeans(2).fit(ROWS), method), column(1, 2))
    assert "1 features" in message
    assert "expecting 2" in message


def test_given_centers_that_the_fit_cannot_use():
    assert "row 1 of init is zero" in refusal(KMeans(2, init=[[1, 0], [0, 0]], metric="cosine").fit, ROWS)
    assert "float32" in refusal(KMeans(2, init=[[1, 0], [0, 1e60]]).fit, ROWS.astype(np.float32))


@pytest.mark.skipif(why_unavailable() is None, reason="needs a machine without a GPU")
def test_cuda_without_a_gpu():
    assert "needs a GPU" in refusal(KMeans(2, backend="cuda").fit, ROWS)


def test_importing_the_package_loads_nothing_heavy():
    code = "import sys, daskkm; print({'numpy', 'dask', 'sklearn', 'numba', 'zarr'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
    assert all(getattr(daskkm, name) for name in daskkm.__all__)
    assert not hasattr(daskkm, "KMedoids")
