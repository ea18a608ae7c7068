"""Moments, distances and the seeding steps of every back end, against plain NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from daskkm.protocols import Preparation, center_dtype
from tests import oracle
from tests.kernels.backend_checks import IDENTITY, STORED_TYPES, noise, prepared, upload_rows, whole_range


def check_moments(backend, values, weights=None, preparation=IDENTITY):
    moments = backend.moments(upload_rows(backend, values, weights, preparation))
    rows = prepared(values, preparation).astype(np.float64)
    valid = np.isfinite(rows).all(axis=1)
    weights = (np.ones(len(rows)) if weights is None else weights)[valid]
    rows = rows[valid]
    mean = weights @ rows / (weights.sum() or 1)
    assert moments.n_valid == len(rows)
    assert moments.first_omitted == (None if valid.all() else valid.argmin())
    assert_allclose(moments.weight, weights.sum(), rtol=1e-12)
    assert_allclose(moments.mean, mean, rtol=1e-12, atol=1e-13 * np.abs(rows[weights > 0]).max(initial=0))
    assert_allclose(moments.squared_deviations, weights @ (rows - mean) ** 2, rtol=1e-8)


@pytest.mark.parametrize("dtype", STORED_TYPES)
def test_moments_of_every_stored_type(backend, dtype):
    check_moments(backend, whole_range(333, 5, dtype))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", [(1, 3), (5001, 1), (3001, 2), (1001, 17), (700, 32), (90, 1000)], ids=str)
def test_moments_do_not_cancel(backend, shape, dtype):
    check_moments(backend, noise(*shape, 1, dtype, offset=1e5)[0])


@pytest.mark.parametrize("n_features", [2, 70])
def test_moments_with_weights_and_omitted_rows(backend, n_features):
    values = noise(2000, n_features, 1)[0]
    weights = np.random.default_rng(0).random(len(values))
    values[0], weights[0] = 1e9, 0  # no good as a point of reference
    values[700, -1], values[1500, 0], values[1999] = np.inf, np.nan, -9
    check_moments(backend, values, weights)
    check_moments(backend, values, weights, Preparation(nodata=-9.0, unit_norm=True))
    check_moments(backend, values, np.zeros(len(values)))
    check_moments(backend, np.full_like(values, np.nan))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "uint8", "int32"])
@pytest.mark.parametrize("shape", [(301, 1, 3), (130, 17, 37), (33, 300, 5)], ids=str)
def test_pairwise(backend, shape, dtype):
    values, centers = noise(*shape, dtype, offset=100, scale=5)
    values[2] = centers[1] = np.arange(shape[1]) % 100
    values[4, 0] = 7
    rows = upload_rows(backend, values, None, Preparation(nodata=7.0))
    found = backend.download(backend.pairwise(rows, backend.load_centers(centers, values.dtype)))
    assert found.dtype == center_dtype(dtype)
    expected = np.sqrt(oracle.squared_distances(prepared(values, rows.preparation), centers))
    assert_allclose(found, expected, rtol=(shape[1] + 4) * np.finfo(found.dtype).eps)


@pytest.mark.parametrize("scale", [1, 2.0**-100, 2.0**100])
def test_pairwise_is_not_squared(backend, scale):
    values = np.float32([[3 * scale, 4 * scale], [np.inf, 0]])
    centers = backend.load_centers(np.float32([[0, 0]]), values.dtype)
    found = backend.download(backend.pairwise(upload_rows(backend, values), centers))
    assert_array_equal(found, [[5 * scale], [np.nan]])


@pytest.mark.parametrize("shape", [(701, 2, 150), (131, 300, 4), (301, 40, 70)], ids=str)
def test_nearest_does_not_depend_on_how_centers_arrive(backend, shape):
    """A worker that lost its distances rebuilds them from all centres at once."""
    values, centers = noise(*shape, offset=1000)
    values[9], values[10] = np.nan, centers[-1]
    rows = upload_rows(backend, values)
    first, rest, every = (
        backend.load_centers(part, values.dtype) for part in (centers[:1], centers[1:], centers)
    )
    previous = backend.nearest(rows, first, None)
    lowered = backend.download(backend.nearest(rows, rest, previous))

    assert_allclose(backend.download(previous), oracle.assign(values, centers[:1])[1], rtol=1e-12)
    assert_allclose(lowered, oracle.assign(values, centers)[1], rtol=1e-12)
    assert_array_equal(lowered, backend.download(backend.nearest(rows, every, None)))
    assert_array_equal(lowered, backend.download(backend.assign(rows, every).distances))


def splitmix64(seed, position):
    mask = 2**64 - 1
    z = (seed + (position + 1) * 0x9E3779B97F4A7C15) & mask
    z = ((z ^ z >> 30) * 0xBF58476D1CE4E5B9) & mask
    z = ((z ^ z >> 27) * 0x94D049BB133111EB) & mask
    return z ^ z >> 31


def test_the_reference_generator_is_splitmix64():
    assert splitmix64(0, 0) == 0xE220A8397B1DCDAF


@pytest.mark.parametrize(
    ("count", "ceiling"), [(1, np.inf), (50, np.inf), (5000, np.inf), (500, 0.02), (9, 0.0)]
)
@pytest.mark.parametrize(("seed", "first_row"), [(0, 0), (2**64 - 5, 2**33 + 1)])
@pytest.mark.parametrize("masses", ["", "weights", "distances", "weights distances"])
def test_draw(backend, masses, seed, first_row, count, ceiling):
    rng = np.random.default_rng(0)
    values = noise(1500, 3, 1)[0]
    values[::7, 1], values[1::50, 2] = np.nan, -9
    preparation = Preparation(nodata=-9.0)
    valid = np.isfinite(prepared(values, preparation)).all(axis=1)
    weights, distances = np.ones((2, len(values)))
    if "weights" in masses:
        weights = rng.integers(0, 4, len(values)) / 2
    if "distances" in masses:
        distances = np.where(valid, rng.exponential(size=len(values)).round(1), np.nan)

    rows = upload_rows(backend, values, weights if "weights" in masses else None, preparation)
    uploaded = backend.upload(distances) if "distances" in masses else None
    draw = backend.draw(rows, uploaded, seed, first_row, count, ceiling)

    offsets = np.flatnonzero(valid & (weights * distances > 0))
    uniforms = np.array([((splitmix64(seed, first_row + int(row)) >> 11) + 0.5) / 2**53 for row in offsets])
    keys = -np.log(uniforms) / (weights * distances)[offsets]
    order = keys.argsort(kind="stable")[: min(count, (keys <= ceiling).sum())]
    assert draw.offsets.dtype == np.int64
    assert_array_equal(draw.offsets, offsets[order])
    assert_allclose(draw.keys, keys[order], rtol=1e-13)
    assert_array_equal(draw.weights, weights[draw.offsets])
    assert_array_equal(draw.distances, distances[draw.offsets])


@pytest.mark.parametrize("dtype", STORED_TYPES)
def test_gather(backend, dtype):
    values = whole_range(50, 3, dtype)
    rows = upload_rows(backend, values)
    found = backend.gather(rows, np.array([49, 0, 0]))
    assert found.dtype == center_dtype(dtype)
    assert_array_equal(found, prepared(values)[[49, 0, 0]])
    assert backend.gather(rows, np.array([], np.int64)).shape == (0, 3)


def plain_greedy(pool, weights, nearest, uniforms, floor):
    chosen = []
    for draws in uniforms:
        running = np.cumsum(weights * nearest)
        if running[-1] <= floor:
            break
        candidates = np.searchsorted(running, draws * running[-1], side="right")
        lowered = np.minimum(nearest, oracle.squared_distances(pool[candidates], pool))
        best = (lowered * weights).sum(axis=1).argmin()
        chosen.append(candidates[best])
        nearest = lowered[best]
    return chosen


def greedy_problem(n_rows, n_features, n_steps, n_candidates, **kind):
    rng = np.random.default_rng(3)
    pool = noise(n_rows, n_features, 1, **kind)[0]
    weights = rng.exponential(size=n_rows) * (rng.random(n_rows) > 0.1)
    return pool, weights, oracle.assign(pool, pool[:1])[1], rng.random((n_steps, n_candidates))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("offset", [0, 1e4])
@pytest.mark.parametrize(
    "shape",
    [
        (301, 1, 9, 1),
        (1500, 2, 25, 7),
        (700, 17, 12, 32),
        (130, 300, 5, 3),
        pytest.param((20_000, 6, 60, 8), marks=pytest.mark.large),
    ],
    ids=str,
)
def test_greedy(backend, shape, offset, dtype):
    pool, weights, nearest, uniforms = greedy_problem(*shape, dtype=dtype, offset=offset)
    before = nearest.copy()
    chosen = backend.greedy(pool, weights, nearest, uniforms, 0.0)
    assert chosen.dtype == np.int64
    assert_array_equal(nearest, before)
    assert_array_equal(chosen, plain_greedy(pool, weights, nearest, uniforms, 0.0))


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_greedy_at_extreme_scales(backend, scale):
    problem = greedy_problem(300, 4, 10, 4, scale=scale)
    assert_array_equal(backend.greedy(*problem, 0.0), plain_greedy(*problem, 0.0))


@pytest.mark.parametrize("share", [0.1, 2])
def test_greedy_stops_at_the_floor(backend, share):
    pool, weights, nearest, uniforms = greedy_problem(500, 2, 60, 4)
    floor = share * (weights @ nearest)
    chosen = backend.greedy(pool, weights, nearest, uniforms, floor)
    assert len(chosen) < len(uniforms)
    assert_array_equal(chosen, plain_greedy(pool, weights, nearest, uniforms, floor))


def test_greedy_takes_each_distinct_row_once(backend):
    pool = np.tile(noise(10, 8, 1, offset=1e5)[0], (30, 1))
    nearest = oracle.assign(pool, pool[:1])[1]
    uniforms = np.random.default_rng(0).random((15, 3))
    chosen = backend.greedy(pool, np.ones(len(pool)), nearest, uniforms, 0.0)
    assert sorted(chosen % 10) == list(range(1, 10))


@pytest.mark.parametrize("uniform", [0.0, np.nextafter(1.0, 0.0)])
def test_greedy_never_takes_a_row_without_mass(backend, uniform):
    pool = np.float32([[1000], [0], [10], [2000]])
    nearest = oracle.assign(pool, pool[1:2])[1]
    chosen = backend.greedy(pool, np.array([0.0, 1, 1, 0]), nearest, np.full((2, 2), uniform), 0.0)
    assert_array_equal(chosen, [2])
