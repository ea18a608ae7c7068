"""The head-and-tail bound and the shortlists of the CPU back end."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from daskkm import fitting, open_data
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
    elif kind == "uneven features":
        values, centers = (
            each * 10.0 ** np.random.default_rng(seed).integers(-4, 5, 50) for each in (values, centers)
        )
    elif kind == "uneven rows":
        values, centers = (
            each * 10.0 ** (np.arange(len(each))[:, None] % 9 - 4) for each in (values, centers)
        )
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
    "uneven features",
    "uneven rows",
    "huge rows",
    "tiny",
    "huge",
]


def nearest_by_definition(values, centers, n):
    distances = oracle.squared_distances(values, centers)
    labels = np.argsort(distances, axis=1, kind="stable")[:, :n]
    return np.where(np.isfinite(values).all(axis=1)[:, None], labels, -1), distances


@pytest.mark.slow
@settings(max_examples=150)
@given(
    kind=st.sampled_from(KINDS),
    decay=st.sampled_from([0, 1, 4]),
    head=st.sampled_from([(6, 6), (48, 48), (24, 0), (48, 0), (24, 12), (48, 12)]),
    skew=st.sampled_from([0, 1e-4]),
    n=st.sampled_from([1, 3]),
    seed=st.integers(0, 99),
)
def test_any_head_gives_the_definitions_order_and_true_bounds(kind, decay, head, skew, n, seed):
    (values, centers), (n_head, n_floats) = hard_case(kind, decay, seed), head
    loaded = Centers(centers, values.dtype, True, None)
    values = read_only(values, loaded.dtype)
    axes = np.linalg.svd(centers - centers.mean(axis=0, dtype=np.float64), full_matrices=False)[2][:n_head]
    axes = axes * (1 + skew * np.random.default_rng(seed).standard_normal((n_head, 1)))
    filter_, kept = (
        heads.head_filter(loaded.points, heads.Head(axes, n_floats, 0.0), loaded.differences),
        empty_shortlists(150, n),
    )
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


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("largest", [1, 30, 1e3, 1e5])
def test_features_that_dwarf_the_rest_change_no_label(largest, dtype):
    values, centers = spectrum(4000, 192, 800, 1.5, dtype=dtype)
    for each in (values, centers):
        each[:, :3] *= [largest, largest**0.5, 1 / largest]
    backend = CpuBackend()
    loaded = backend.load_centers(centers, values.dtype)
    assert_array_equal(backend.assign(Rows(values), loaded).labels, oracle.assign(values, centers)[0])
    assert loaded.head_search(values, 0, 1) is not None


def test_choosing_a_head_of_wide_rows_takes_little_memory():
    assert max(heads.choice_bytes(k, d) for k in (256, 2048, 10**6) for d in range(64, 4097, 64)) < 110e6
    dataset, parameters = open_data(np.zeros((20_000, 4096), np.float32)), fitting.Parameters(256)
    with fitting.open_engine_for(
        dataset, parameters, backend="cpu", client=None, memory_limit="1GB"
    ) as engine:
        assert engine.plan.workers[0].host.shared < 100e6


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
