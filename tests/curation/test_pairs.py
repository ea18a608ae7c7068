"""The arithmetic of the search on a device, and under the worst rounding that its margin allows."""

import numpy as np
import pytest

from daskkm import find_duplicates
from daskkm.kernels import create_backend, pairs
from daskkm.kernels.cuda import pairs as device_pairs
from daskkm.kernels.cuda.backend import CudaBackend
from tests.curation.helpers import assert_equals_brute_force, awkward_rows, brute_force, unit_rows
from tests.emulator import EmulatedDevice


def tf32_card():
    device = EmulatedDevice()
    device.matmul_may_use_tf32 = True
    return device


@pytest.mark.parametrize(
    ("threshold", "probes", "dtype"), [(0.99, None, np.float32), (0.9, 20, np.float64), (1, None, np.float32)]
)
@pytest.mark.parametrize(
    "make_backend",
    [
        pytest.param(lambda: create_backend("cpu"), id="cpu"),
        pytest.param(lambda: CudaBackend(tf32_card(), fused=True), id="emulated", marks=pytest.mark.emulated),
        pytest.param(lambda: create_backend("cuda"), id="gpu", marks=pytest.mark.gpu),
    ],
)
def test_each_back_end_finds_the_same_matches(monkeypatch, make_backend, threshold, probes, dtype):
    monkeypatch.setattr(pairs, "_TABLE_BYTES", 0)
    rows = awkward_rows(600, dtype=dtype)
    rows = rows[rows.any(axis=1)]
    unit, backend = unit_rows(rows).astype(dtype), make_backend()
    borders = pairs.Borders(backend, unit[:20].astype(np.float32), threshold)
    route, visitors, clusters = borders.route(backend, unit, probes)
    assert len(visitors) < 10 * len(rows)
    match, similarity = brute_force(rows, threshold)
    np.testing.assert_array_equal(
        pairs.keep_in_order(backend, unit, threshold, 5000), np.flatnonzero(match < 0)
    )

    everyone = pairs.UnitRows(backend, unit, np.arange(len(unit)), threshold, match >= 0)
    comparer = pairs.Comparer(backend, 5000)
    for cluster, is_visitor in enumerate(borders.visitors(backend, everyone.rounded, route, 0, 20)):
        np.testing.assert_array_equal(np.flatnonzero(is_visitor), np.sort(visitors[clusters == cluster]))
        at_home = route.home == cluster
        for asking, kept in ((at_home | is_visitor, at_home), (at_home, is_visitor)):
            comparer.one_way(everyone, np.flatnonzero(asking), everyone, np.flatnonzero(kept & (match < 0)))
    np.testing.assert_array_equal(everyone.partner, match)
    np.testing.assert_array_equal(everyone.similarity[match >= 0], similarity[match >= 0])


@pytest.mark.emulated
def test_more_ties_than_a_device_can_list_come_in_batches(monkeypatch):
    monkeypatch.setattr(device_pairs, "ITEM_COLUMNS", 64)
    monkeypatch.setattr(device_pairs, "ITEM_PAIRS", 64 * 64)
    backend, unit, everyone = (
        CudaBackend(EmulatedDevice(), fused=True),
        np.full((200, 4), 0.5, "f4"),
        np.arange(200),
    )
    rows = pairs.UnitRows(backend, unit, everyone, 0.9, np.ones(200, bool))
    pairs.Comparer(backend, 5000).one_way(rows, everyone, rows, everyone)
    np.testing.assert_array_equal(rows.partner, [-1] + [0] * 199)


def test_near_ties_are_not_all_measured(monkeypatch):
    """At a threshold of 1, rows that differ only by rounding are all kept, and all are candidates."""
    rng = np.random.default_rng(0)
    rows = (rng.standard_normal(64) + 1e-6 * rng.standard_normal((700, 64))).astype(np.float32)
    offered, offer = [], pairs.UnitRows.offer

    def counting(self, rows, *rest):
        offered.append(len(rows))
        offer(self, rows, *rest)

    monkeypatch.setattr(pairs.UnitRows, "offer", counting)
    assert_equals_brute_force(find_duplicates(rows, 1), brute_force(rows, 1))
    assert 0 < sum(offered) < 3 * len(rows)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_gpu_gives_the_bits_of_the_brute_force(dtype):
    rows = awkward_rows(3000, 40, dtype)
    assert_equals_brute_force(
        find_duplicates(rows, 0.9, n_clusters=30, backend="cuda"), brute_force(rows, 0.9)
    )
