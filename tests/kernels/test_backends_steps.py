"""Lloyd steps of every back end: totals, merges and updates, called as the engine calls them."""

import copy
import dataclasses
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from daskkm.protocols import Preparation, Rows
from tests.kernels.backend_checks import (
    DictMemo,
    assert_same_bits,
    check_block,
    check_totals,
    each_float,
    each_regime,
    noise,
    step_totals,
    upload_rows,
)


@each_regime
@each_float
def test_weights(backend, dtype, shape):
    values, centers = noise(*shape, dtype)
    weights = np.random.default_rng(1).exponential(size=len(values))
    weights[::3] = 0
    values[3] *= 50  # the farthest row, but without weight
    check_block(backend, values, centers, weights)
    check_block(backend, values, centers, np.zeros(len(values)))


def test_narrow_types_are_summed_wide(backend):
    halves = step_totals(backend, np.full((2000, 1), 300, np.float16), np.float32([[0]]))
    assert halves.sums == [[600_000]]
    octets = step_totals(backend, np.uint8([[0], [1], [254], [255]]), np.float32([[0], [255]]))
    assert_array_equal(octets.means(np.zeros((2, 1)), False), [[0.5], [254.5]])


def test_weighted_inertia(backend):
    totals = step_totals(backend, np.float32([[0], [4]]), np.float32([[1]]), [3, 1])
    assert (totals.inertia, totals.sums[0, 0], totals.weights[0]) == (12, 4, 4)


def test_counts_do_not_overflow(backend):
    values = np.float32([[1]])
    partial = backend.step(upload_rows(backend, values), backend.load_centers(values, values.dtype))
    total = backend.export(backend.accumulate(None, 0, partial, 2))
    for _ in range(32):
        total += copy.deepcopy(total)
    assert backend.update(
        backend.rounded(total), backend.load_centers(values, values.dtype), False
    ).counts == [2**32]


@each_float
@pytest.mark.parametrize("exported", [False, True])
@pytest.mark.parametrize("empty_cluster", [False, True])
@pytest.mark.parametrize("unit_norm", [False, True])
def test_update(backend, unit_norm, empty_cluster, exported, dtype):
    values, centers = noise(400, 5, 7, dtype)
    if empty_cluster:
        centers[2] = 100
    totals = step_totals(backend, values, centers)
    loaded = backend.load_centers(centers, values.dtype)
    partial = backend.step(upload_rows(backend, values), loaded)
    update = backend.update(backend.totals(partial) if exported else partial, loaded, unit_norm)

    assert update.centers.dtype == dtype
    assert_allclose(update.centers, totals.means(centers, unit_norm), rtol=4 * np.finfo(dtype).eps)
    assert_allclose(update.shift, ((update.centers.astype(np.float64) - centers) ** 2).sum(), rtol=1e-12)
    assert_array_equal(update.counts, totals.counts)
    assert update.inertia == totals.inertia
    if empty_cluster:
        assert_array_equal(update.centers[2], centers[2])
        assert_same_bits(update.totals, totals)
    else:
        assert update.totals is None


def test_cosine_center(backend):
    values = np.float32([[5, 0], [0, 1]])
    rows = upload_rows(backend, values, None, Preparation(unit_norm=True))
    centers = backend.load_centers(np.float32([[1, 0]]), values.dtype)
    assert_allclose(backend.update(backend.step(rows, centers), centers, True).centers, [[0.5**0.5] * 2])


@each_regime
def test_a_memo_never_changes_the_bits(backend, shape):
    values, centers = noise(*shape)
    rows, memo = upload_rows(backend, values), DictMemo()
    for _ in range(4):
        loaded = backend.load_centers(centers, values.dtype)
        totals = backend.totals(backend.step(rows, loaded, memo))
        assert_same_bits(totals, step_totals(backend, values, centers))
        check_totals(totals, values, centers)
        centers = totals.means(centers, False)


@each_regime
def test_inputs_are_left_alone(backend, shape):
    values, centers = noise(*shape, offset=100)
    before = values.copy(), centers.copy()
    values.flags.writeable = centers.flags.writeable = False
    rows = upload_rows(backend, values)
    check_totals(backend.totals(backend.step(rows, backend.load_centers(centers, values.dtype))), *before)
    assert_array_equal(backend.download(rows.values), before[0])
    assert_array_equal(centers, before[1])


def test_borrowed_blocks(backend):
    """As the engine streams them: several are under way before any result is looked at."""
    values, centers = noise(600, 12, 10)
    loaded, partial = backend.load_centers(centers, values.dtype), None
    for index, block in enumerate(np.split(values, 6)):
        staged = backend.host_empty(block.shape, block.dtype)
        staged[:] = block
        borrowed = backend.upload(staged, keep=False)
        latest = backend.step(Rows(borrowed), loaded)
        backend.release(borrowed)
        partial = backend.accumulate(partial, index, latest, 2)
    totals = backend.totals(backend.rounded(partial))
    assert len(totals.peaks) == 6
    check_totals(dataclasses.replace(totals, peaks=totals.peaks.max(keepdims=True)), values, centers)


@each_regime
def test_threads_share_centers(backend, shape):
    values, centers = noise(*shape)
    rows, loaded = upload_rows(backend, values), backend.load_centers(centers, values.dtype)
    with ThreadPoolExecutor(1 if backend.on_device else 4) as pool:
        results = list(pool.map(lambda _: backend.totals(backend.step(rows, loaded)), range(6)))
    for totals in results:
        assert_same_bits(totals, step_totals(backend, values, centers))


def test_description(backend):
    assert {"device", "kernels", "fallback"} <= set(backend.describe())
    assert backend.on_device == (backend.name == "cuda") == (backend.free_device_bytes() > 0)
    assert 0 < backend.workspace_bytes(8192, 128, 1024, np.dtype("float32")) < 2**28
