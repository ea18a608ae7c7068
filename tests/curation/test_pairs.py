"""The arithmetic of the search on a device, and under the worst rounding that its margin allows."""

import numpy as np
import pytest

from daskkm import find_duplicates
from daskkm.kernels import pairs
from tests.curation.helpers import assert_equals_brute_force, awkward_rows, brute_force, unit_rows


def _unwrapped(value):
    if isinstance(value, tuple):
        return tuple(map(_unwrapped, value))
    assert not isinstance(value, np.ndarray), "a host array met a device array"
    return value.contents if isinstance(value, StandIn) else value


class StandIn:
    """Has a few of the methods of CuPy's arrays, refuses host arrays, and rounds products as TF32 does."""

    __array_ufunc__ = None

    def __init__(self, contents):
        self.contents, self.shape = contents, contents.shape

    def __array__(self, *_, **__):
        raise TypeError("a device array reaches the host only through download")

    @property
    def T(self):
        return StandIn(self.contents.T)

    def nonzero(self):
        return tuple(map(StandIn, self.contents.nonzero()))

    def __matmul__(self, other):
        left, right = ((each.contents.view(np.uint32) + 0x1000) & 0xFFFFE000 for each in (self, other))
        return StandIn(left.view(np.float32) @ right.view(np.float32))


def _forwarded(name):
    return lambda self, *values, **options: StandIn(
        getattr(self.contents, name)(*_unwrapped(values), **options)
    )


for _name in "max argmax ravel __getitem__ __lt__ __ge__ __sub__ __iadd__ __imul__ __ipow__ __iand__".split():  # noqa: SIM905
    setattr(StandIn, _name, _forwarded(_name))


class StandInDevice:
    on_device = True

    def upload(self, values):
        return StandIn(values.copy())

    def download(self, values):
        return values.contents


@pytest.mark.parametrize(
    ("threshold", "probes", "table_bytes"), [(0.99, None, 2**20), (0.9, 20, 0), (1, None, 0)]
)
def test_a_device_finds_the_same_matches(monkeypatch, threshold, probes, table_bytes):
    monkeypatch.setattr(pairs, "_TABLE_BYTES", table_bytes)
    rows = awkward_rows(600)
    rows = rows[rows.any(axis=1)]
    unit, device = unit_rows(rows).astype(np.float32), StandInDevice()
    borders, comparer = pairs.Borders(device, unit[:20], threshold), pairs.Comparer(device, 5000)
    route, visitors, clusters = borders.route(unit, probes)
    assert len(visitors) < 10 * len(rows)
    match, similarity = brute_force(rows, threshold)
    np.testing.assert_array_equal(
        pairs.keep_in_order(device, unit, threshold, 5000), np.flatnonzero(match < 0)
    )

    everyone = pairs.UnitRows(device, unit, np.arange(len(unit)), threshold, match >= 0)
    for cluster, is_visitor in enumerate(borders.visitors(everyone.rounded, route, 0, 20)):
        np.testing.assert_array_equal(np.flatnonzero(is_visitor), np.sort(visitors[clusters == cluster]))
        at_home = route.home == cluster
        for asking, kept in ((at_home | is_visitor, at_home), (at_home, is_visitor)):
            comparer.one_way(everyone, np.flatnonzero(asking), everyone, np.flatnonzero(kept & (match < 0)))
    np.testing.assert_array_equal(everyone.partner, match)
    np.testing.assert_array_equal(everyone.similarity[match >= 0], similarity[match >= 0])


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
