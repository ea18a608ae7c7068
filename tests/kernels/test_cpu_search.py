"""The head-and-tail bound, the shortlists and the routes of the CPU back end."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from daskkm.kernels.cpu import CpuBackend, heads
from daskkm.kernels.cpu.centers import Centers
from daskkm.kernels.cpu.compiler import read_only
from daskkm.kernels.cpu.search import search, workspace_for
from daskkm.kernels.cpu.shortlist import empty_shortlists
from daskkm.protocols import Preparation, Rows
from tests import oracle
from tests.kernels.backend_checks import DictMemo, assert_same_bits


def spectrum(n_rows, n_features, n_clusters, decay, seed=0, dtype=np.float32):
    """Rows and centres whose variance along the j-th of some random axes falls as j ** -decay."""
    rng = np.random.default_rng(seed)
    axes = np.linalg.qr(rng.standard_normal((n_features, n_features)))[0]
    scales = np.arange(1, n_features + 1) ** (-decay / 2)
    points = ((rng.standard_normal((n_rows + n_clusters, n_features)) * scales) @ axes).astype(dtype)
    return points[:n_rows], points[n_rows:]


def hard_case(kind, decay, seed, dtype=np.float32):
    values, centers = spectrum(150, 50, 530, decay, seed, np.float64)
    if kind == "offset":
        values, centers = values + 3000, centers + 3000
    elif kind == "groups":
        values[::2] += 1000
        centers[::3] += 1000
    elif kind == "ties":
        values, centers = np.round(2 * values), np.round(2 * centers)
        centers[-40:] = centers[:40]
    elif kind == "midpoints":
        values = (centers[:150] + centers[oracle.assign(centers[:150], centers[150:])[0] + 150]) / 2
    elif kind == "rows on centres":
        values = centers[-150:].copy()
    elif kind == "no tails":  # the tail's norm is then a difference of equal numbers
        values[:, 6:], centers[:, 6:] = 0, 0
    elif kind == "huge rows":
        values[::7] *= 1e25
        values[3], values[5, 2] = np.nan, np.inf
    elif kind in ("tiny", "huge"):
        values, centers = (each * {"tiny": 1e-21, "huge": 1e17}[kind] for each in (values, centers))
    return values.astype(dtype), centers.astype(dtype)


KINDS = [
    "plain",
    "offset",
    "groups",
    "ties",
    "midpoints",
    "rows on centres",
    "no tails",
    "huge rows",
    "tiny",
    "huge",
]


def nearest_by_definition(values, centers, n):
    distances = oracle.squared_distances(values, centers)
    labels = np.argsort(distances, axis=1, kind="stable")[:, :n]
    return np.where(np.isfinite(values).all(axis=1)[:, None], labels, -1), distances


@settings(max_examples=60)
@given(
    kind=st.sampled_from(KINDS),
    decay=st.sampled_from([0, 1, 4]),
    n_head=st.sampled_from([6, 24, 48]),
    skew=st.sampled_from([0, 1e-4]),
    n=st.sampled_from([1, 3]),
    seed=st.integers(0, 99),
)
def test_any_head_gives_the_definitions_order_and_true_bounds(kind, decay, n_head, skew, n, seed):
    values, centers = hard_case(kind, decay, seed)
    loaded = Centers(centers, values.dtype, True, None)
    values = read_only(values, loaded.dtype)
    axes = np.linalg.svd(centers - centers.mean(axis=0, dtype=np.float64), full_matrices=False)[2][:n_head]
    axes = axes * (1 + skew * np.random.default_rng(seed).standard_normal((n_head, 1)))
    filter_, kept = heads.head_filter(loaded.points, axes, loaded.differences), empty_shortlists(150, n)
    bounds, work = np.empty(150), workspace_for(filter_, 50)
    search(values, np.arange(150), filter_, loaded.order, 1.03, work, kept, bounds)

    labels, distances = nearest_by_definition(values, centers, n)
    assert_array_equal(kept.labels, labels)
    np.put_along_axis(distances, labels, np.inf, axis=1)
    assert (bounds <= distances.min(axis=1))[labels[:, 0] >= 0].all()


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float64, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", KINDS)
def test_rank_is_the_definitions_order(kind, dtype):
    values, centers = hard_case(kind, 2, 1, dtype)
    for n_rows, n_clusters, n in ((150, 530, 8), (150, 40, 2), (2, 530, 3), (150, 5, 5), (150, 530, 100)):
        backend, rows, some = CpuBackend(), values[:n_rows], centers[:n_clusters]
        found = backend.rank(Rows(rows), backend.load_centers(some, rows.dtype), n)
        labels, distances = nearest_by_definition(rows, some, n)
        assert_array_equal(found.labels, labels)
        expected = np.where(labels < 0, np.nan, np.take_along_axis(distances, labels, axis=1))
        assert_allclose(found.distances, expected, rtol=1e-13)


@pytest.mark.parametrize(("decay", "used"), [(0, False), (2, True)])
def test_heads_are_used_on_a_steep_spectrum_alone_and_change_no_bit(decay, used):
    values, centers = spectrum(2000, 96, 600, decay)
    rows = Rows(values, np.arange(2000.0) % 3, Preparation(nodata=float(values[7, 7])))
    plain, backend, memo = CpuBackend(prune=False), CpuBackend(), DictMemo()
    for _ in range(6):
        loaded = backend.load_centers(centers, values.dtype)
        totals = backend.totals(backend.step(rows, loaded, memo))
        assert (loaded.head_search(values, 0, 1) is not None) == used
        assert_same_bits(totals, plain.totals(plain.step(rows, plain.load_centers(centers, values.dtype))))
        centers = totals.means(centers, False)
    assert backend.pairs_scanned < 0.9 * plain.pairs_scanned


def test_a_block_totals_only_the_clusters_that_it_touches():
    values, centers = spectrum(600, 80, 1000, 0)
    backend = CpuBackend()
    loaded = backend.load_centers(centers, values.dtype)
    parts = [backend.step(Rows(each), loaded) for each in np.split(values, 3)]
    assert all(len(part.sums) <= 200 for part in parts)
    total = None
    for index, part in enumerate(parts):
        total = backend.accumulate(total, index, part, 2)
    merged = backend.rounded(total)
    sums, _, counts, _ = oracle.totals(values, centers)
    assert_allclose(merged.sums, sums, atol=1e-12)
    assert_array_equal(merged.counts, counts)


@pytest.mark.parametrize("gap", [0, 1e4])
def test_routed_labels_are_nearly_exact_and_do_not_depend_on_the_block(gap):
    values, centers = spectrum(3000, 32, 900, 2)
    values[::2] += gap
    centers[::2] += gap
    values[11] = np.nan
    backend = CpuBackend()
    loaded = backend.load_centers(centers, values.dtype, approximate=True)
    found, labels = backend.rank(Rows(values), loaded, 2), oracle.assign(values, centers)[0]
    assert np.mean(found.labels[:, 0] == labels) > 0.9
    assert found.labels[11, 0] == -1
    second = np.sort(oracle.squared_distances(values, centers), axis=1)[:, 1]
    assert np.nanmedian(np.abs(found.distances[:, 1] / second - 1)) < 1e-3
    assert_array_equal(backend.assign(Rows(values[100:103]), loaded).labels, found.labels[100:103, 0])
    assert_array_equal(
        backend.assign(Rows(values), backend.load_centers(centers, values.dtype)).labels, labels
    )
