"""The 16-bit scan's floors lie under the true distances, and close enough to settle most rows."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from daskkm.kernels.cpu import CpuBackend
from daskkm.kernels.cpu.compiler import HAS_PAIR_PRODUCTS, read_only
from daskkm.kernels.cpu.quantized import scan_grid
from daskkm.kernels.cpu.scan import empty_proposals
from tests.kernels.backend_checks import check_block, noise

pytestmark = pytest.mark.skipif(not HAS_PAIR_PRODUCTS, reason="this processor has no 16-bit products")


def settled_share(values, centers):
    """Checks every floor."""
    grid = CpuBackend().load_centers(centers, values.dtype).grid
    found, everyone = empty_proposals(*values.shape, values.dtype), np.arange(len(values))
    scan_grid(read_only(values), everyone, len(values), grid, found)
    labels = np.minimum(found.labels[everyone], len(centers) - 1)
    distances = np.square(values[:, None].astype(np.float64) - centers).sum(axis=2)
    assert (found.lowest[everyone] <= distances.min(axis=1)).all()
    own = distances[everyone, labels]
    distances[everyone, labels] = np.inf
    assert (found.lower_bounds[everyone] <= distances.min(axis=1)).all()
    return np.mean(own < found.lower_bounds[everyone])


@pytest.mark.parametrize("offset", [0, 1e3])
@pytest.mark.parametrize(("n_features", "n_clusters"), [(12, 48), (13, 61), (33, 125), (128, 70)])
def test_most_rows_are_settled(n_features, n_clusters, offset):
    assert settled_share(*noise(500, n_features, n_clusters, offset=offset)) > 0.9


@settings(max_examples=60)
@given(
    n_features=st.integers(12, 40),
    log_scale=st.integers(-10, 14),
    concentration=st.sampled_from([0, 30]),
    seed=st.integers(0, 2**16),
)
def test_rows_from_the_centres_to_far_beyond_the_grid(n_features, log_scale, concentration, seed):
    """Concentrated in one feature, they reach the ends of 16 bits as well as those of 31."""
    rng = np.random.default_rng(seed)
    centers = rng.standard_normal((50, n_features))
    centers[:, 0] *= 1 + concentration
    factors = np.concatenate([np.linspace(-8, 8, 401), [1e3, -1e9]])
    values = centers[rng.integers(0, 50, len(factors))] * factors[:, None]
    values, centers = ((each * 10.0**log_scale).astype(np.float32) for each in (values, centers))
    assert settled_share(values, centers) > 0
    check_block(CpuBackend(), values, centers)
