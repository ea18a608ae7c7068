"""Data and comparisons with the oracle, for any back end. Only the Backend protocol is used."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from daskkm.protocols import Preparation, Rows, center_dtype
from tests import oracle

IDENTITY = Preparation()
STORED_TYPES = [f"float{bits}" for bits in (16, 32, 64)] + [
    f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)
]
FLOATS = ["float32", "float64"]
# (rows, features, clusters): low d, small k with large d, few centres, and many.
REGIMES = [(701, 2, 150), (131, 300, 3), (301, 40, 70), (290, 20, 260)]
each_regime = pytest.mark.parametrize("shape", REGIMES, ids=str)
each_float = pytest.mark.parametrize("dtype", FLOATS)


class DictMemo:
    def __init__(self, limit=np.inf):
        self.entries, self.limit = {}, limit

    def get(self, key):
        return self.entries.get(key)

    def fits(self, key, nbytes):
        return nbytes <= self.limit

    def keep(self, key, value, nbytes):
        self.drop(key)
        if self.fits(key, nbytes):
            self.entries[key] = value
        return key in self.entries

    def drop(self, key):
        self.entries.pop(key, None)


def noise(n_rows, n_features, n_clusters, dtype="float32", offset=0.0, scale=1.0, seed=0):
    """Gaussian rows and centres. Without clusters, many rows lie near a border."""
    rng = np.random.default_rng(seed)
    values = rng.standard_normal((n_rows, n_features)) * scale + offset
    centers = rng.standard_normal((n_clusters, n_features)) * (scale / 2) + offset
    return values.astype(dtype), centers.astype(center_dtype(dtype))


def whole_range(n_rows, n_features, dtype, seed=0):
    """Rows that use all of an integer type's range, or Gaussian ones."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "f":
        return (rng.standard_normal((n_rows, n_features)) * 100).astype(dtype)
    limits = np.iinfo(dtype)
    return rng.integers(limits.min, limits.max, (n_rows, n_features), dtype, endpoint=True)


def prepared(values, preparation=IDENTITY):
    rows = values.astype(np.float64)
    with np.errstate(all="ignore"):
        if preparation.nodata is not None:
            rows[(rows == preparation.nodata).any(axis=1)] = np.nan
        if preparation.offset is not None:
            rows = (rows - preparation.offset) / preparation.scale
        if preparation.unit_norm:
            rows /= np.sqrt(np.cumsum(rows * rows, axis=1)[:, -1:])
        return rows.astype(center_dtype(values.dtype))


def upload_rows(backend, values, weights=None, preparation=IDENTITY):
    weights = None if weights is None else backend.upload(np.asarray(weights, np.float64))
    return Rows(backend.upload(values), weights, preparation)


def step_totals(backend, values, centers, weights=None, preparation=IDENTITY):
    rows = upload_rows(backend, values, weights, preparation)
    return backend.totals(backend.step(rows, backend.load_centers(centers, values.dtype)))


def check_assign(backend, values, centers, preparation=IDENTITY):
    rows = upload_rows(backend, values, None, preparation)
    found = backend.assign(rows, backend.load_centers(centers, values.dtype))
    labels, distances = backend.download(found.labels), backend.download(found.distances)
    true_labels, true_distances = oracle.assign(prepared(values, preparation), centers)
    assert (labels.dtype, distances.dtype) == (np.int32, np.float64)
    assert_array_equal(labels, true_labels)
    assert_allclose(distances, true_distances, rtol=1e-12, atol=1e-320)
    return labels


def check_rank(backend, values, centers, count, preparation=IDENTITY):
    rows = upload_rows(backend, values, None, preparation)
    found = backend.rank(rows, backend.load_centers(centers, values.dtype), count)
    labels, distances = backend.download(found.labels), backend.download(found.distances)
    expected = prepared(values, preparation)
    squares, valid = oracle.squared_distances(expected, centers), np.isfinite(expected).all(axis=1)[:, None]
    order = squares.argsort(axis=1, kind="stable")[:, :count]
    assert (labels.dtype, distances.dtype) == (np.int32, np.float64)
    assert_array_equal(labels, np.where(valid, order, -1))
    true_distances = np.where(valid, np.take_along_axis(squares, order, axis=1), np.nan)
    assert_allclose(distances, true_distances, rtol=1e-12, atol=1e-320)
    return labels


def check_totals(totals, rows, centers, weights=None):
    """``rows`` are prepared already."""
    labels, distances = oracle.assign(rows, centers)
    valid = labels >= 0
    weights = np.ones(len(rows)) if weights is None else np.asarray(weights, np.float64)
    labels, distances, weights = labels[valid], distances[valid], weights[valid]
    terms = rows[valid].astype(np.float64) * weights[:, None]
    sums, magnitudes = np.zeros((2, *centers.shape))
    np.add.at(sums, labels, terms)
    np.add.at(magnitudes, labels, np.abs(terms))

    assert (totals.sums.dtype, totals.weights.dtype, totals.counts.dtype) == ("float64", "float64", "int64")
    assert_array_equal(totals.counts, np.bincount(labels, minlength=len(centers)))
    assert_allclose(totals.weights, np.bincount(labels, weights, len(centers)), rtol=1e-12)
    assert totals.sums.shape == centers.shape
    assert (np.abs(totals.sums - sums) <= 1e-12 * magnitudes).all()
    precision = (centers.shape[1] + 64) * np.finfo(centers.dtype).eps
    assert_allclose(totals.inertia, (weights * distances).sum(), rtol=precision, atol=1e-315)
    assert_allclose(totals.peaks, [distances[weights > 0].max(initial=0)], rtol=precision, atol=1e-315)
    assert 0 <= totals.n_rechecked <= len(rows)


def check_block(backend, values, centers, weights=None, preparation=IDENTITY):
    """Labels, distances and totals all agree with the oracle. Returns the totals."""
    check_assign(backend, values, centers, preparation)
    totals = step_totals(backend, values, centers, weights, preparation)
    check_totals(totals, prepared(values, preparation), centers, weights)
    return totals


def assert_same_bits(left, right):
    """Of two Totals; how many rows were rechecked is no part of the result."""
    for field in ("sums", "weights", "counts", "inertia", "peaks"):
        assert np.asarray(getattr(left, field)).tobytes() == np.asarray(getattr(right, field)).tobytes(), (
            field
        )
