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
    homes, visitors, clusters = pairs.Borders(device, unit[:20], threshold).visits(unit, probes)
    assert len(visitors) < 10 * len(rows)

    order = np.argsort(homes, kind="stable")
    guests = pairs.UnitRows(device, unit, np.arange(len(unit)), threshold)
    hosts = pairs.UnitRows(device, unit[order], order, threshold)
    for cluster in np.unique(homes):
        span = range(*np.searchsorted(homes[order], [cluster, cluster + 1]))
        pairs.compare(device, guests, visitors[clusters == cluster], hosts, span, True, 5000)

    both = [
        np.concatenate([getattr(guests, name), getattr(hosts, name)])
        for name in ("positions", "similarity", "earlier")
    ]
    best = pairs.best_of_each(*both)
    earlier, similarity = brute_force(rows)
    found = similarity >= threshold
    np.testing.assert_array_equal(both[2][best] < len(rows), found)
    np.testing.assert_array_equal(both[2][best][found], earlier[found])
    np.testing.assert_array_equal(both[1][best][found], similarity[found])


def test_near_ties_are_not_all_measured(monkeypatch):
    """One text embedded many times gives rows that differ only by rounding."""
    rng = np.random.default_rng(0)
    rows = (rng.standard_normal(64) + 1e-6 * rng.standard_normal((700, 64))).astype(np.float32)
    offered, offer = [], pairs.UnitRows.offer

    def counting(self, rows, *rest):
        offered.append(len(rows))
        offer(self, rows, *rest)

    monkeypatch.setattr(pairs.UnitRows, "offer", counting)
    assert_equals_brute_force(find_duplicates(rows, 0.99), brute_force(rows), 0.99)
    assert sum(offered) < 3 * len(rows)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_gpu_gives_the_bits_of_the_brute_force(dtype):
    rows = awkward_rows(3000, 40, dtype)
    assert_equals_brute_force(
        find_duplicates(rows, 0.9, n_clusters=30, backend="cuda"), brute_force(rows), 0.9
    )
