"""Every back end against the oracle, on every shape, stored type and preparation."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from daskkm.protocols import Preparation, center_dtype
from tests.kernels.backend_checks import (
    FLOATS,
    STORED_TYPES,
    check_assign,
    check_block,
    each_regime,
    noise,
    prepared,
    step_totals,
    upload_rows,
    whole_range,
)


@pytest.mark.large
@pytest.mark.parametrize("offset", [0, 1e3])
@pytest.mark.parametrize(
    "shape",
    [
        (5003, 1000, 3),
        (9001, 180, 17),
        (20_011, 32, 100),
        (20_011, 6, 550),
        (9001, 2, 3000),
        (1201, 128, 1024),
        (301, 768, 300),
        (101, 5000, 40),
        (301, 3, 100_000),
        (300_007, 8, 2),
    ],
    ids=str,
)
def test_large_shapes(backend, shape, offset):
    check_block(backend, *noise(*shape, offset=offset))


@pytest.mark.parametrize("n_clusters", [1, 2, 5, 8, 9, 16, 31, 33, 65, 129, 257])
@pytest.mark.parametrize(("n_rows", "n_features"), [(1, 5), (15, 64), (65, 7), (129, 33), (257, 2)])
def test_ragged_shapes(backend, n_rows, n_features, n_clusters):
    check_block(backend, *noise(n_rows, n_features, n_clusters))


@each_regime
@pytest.mark.parametrize("dtype", STORED_TYPES)
def test_every_stored_type(backend, dtype, shape):
    values = whole_range(*shape[:2], dtype)
    check_block(backend, values, (values[: shape[2]] * 0.75).astype(center_dtype(dtype)))


def test_every_float16_value(backend):
    values = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(-1, 1)
    check_block(backend, values, np.float32([[-3e4], [-1e-7], [0], [2e-7], [1e-4], [7]]))


@each_regime
@pytest.mark.parametrize("dtype", ["float16", *FLOATS])
def test_rows_that_are_not_finite_are_omitted(backend, dtype, shape):
    values, centers = noise(*shape, dtype)
    values[0, 0], values[17, -1], values[64, 1], values[-1] = np.nan, np.inf, -np.inf, np.nan
    assert check_block(backend, values, centers).counts.sum() == len(values) - 4
    assert check_block(backend, np.full_like(values, np.nan), centers).inertia == 0


@each_regime
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int16", "int32"])
@pytest.mark.parametrize("parts", ["nodata", "scale", "norm", "nodata scale norm"])
def test_preparation(backend, parts, dtype, shape):
    rng = np.random.default_rng(2)
    values = (rng.standard_normal(shape[:2]) * 50).astype(dtype)
    values[-1], values[-2, -1] = 0, -1000
    scaled = "scale" in parts
    preparation = Preparation(
        nodata=-1000.0 if "nodata" in parts else None,
        offset=rng.standard_normal(shape[1]) if scaled else None,
        scale=rng.uniform(10, 90, shape[1]) if scaled else None,
        unit_norm="norm" in parts,
    )
    expected = prepared(values, preparation)
    centers = np.nan_to_num(expected[: shape[2]])
    check_block(backend, values, centers, rng.random(len(values)), preparation)

    offsets = np.array([7, 0, 7, 100])
    gathered = backend.gather(upload_rows(backend, values, None, preparation), offsets)
    assert gathered.dtype == expected.dtype
    assert_array_equal(gathered, expected[offsets])


def test_a_row_that_overflows_when_prepared_is_omitted(backend):
    preparation = Preparation(offset=np.zeros(1), scale=np.array([1e-10]))
    labels = check_assign(backend, np.float32([[1], [1e30]]), np.float32([[0], [1e10]]), preparation)
    assert_array_equal(labels, [1, -1])


@pytest.mark.parametrize("n_features", [1, 3, 17])
def test_odd_widths(backend, n_features):
    values = np.zeros((4, n_features), np.float32)
    values[:, 0] = [0, 2, 10, 12]
    centers = backend.load_centers(values[[0, 3]], values.dtype)
    update = backend.update(backend.step(upload_rows(backend, values), centers), centers, False)
    assert_array_equal(update.centers[:, 0], [1, 11])
    assert step_totals(backend, values, update.centers).inertia == 4


def test_padding_is_never_a_label(backend):
    assert check_assign(backend, np.float32([[-1, -2]]), np.float32([[1, 0], [0, 1]])) == [0]


@pytest.mark.large
def test_offsets_past_32_bits(backend):
    values = np.zeros((2**21 + 3, 1024), np.uint8)  # untouched pages take no host memory
    values[-1] = 200
    rows = upload_rows(backend, values)
    centers = backend.load_centers(np.float32([[0] * 1024, [199] * 1024]), values.dtype)
    totals = backend.totals(backend.step(rows, centers))
    assert_array_equal(totals.counts, [len(values) - 1, 1])
    assert (totals.sums[1] == 200).all()
    assert (backend.gather(rows, np.array([len(values) - 1])) == 200).all()
