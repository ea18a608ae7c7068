"""The Backend protocol for sparse rows. No block is ever made dense."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from daskkm.errors import InputError
from daskkm.kernels.accumulators import Accumulator
from daskkm.kernels.cpu import CpuBackend
from daskkm.kernels.sparse.centers import copy_csr, empty_csr, index_bytes, index_centers
from daskkm.kernels.sparse.loops import (
    CenterIndex,
    Csr,
    fill_distances,
    fill_squares,
    prepare_values,
    rank_centers,
    sum_groups,
)
from daskkm.protocols import Array, Assignment, Draw, Memo, Moments, Router, Rows, Totals, center_dtype
from daskkm.protocols.backend import Unrouted
from daskkm.protocols.rows import is_sparse
from daskkm.protocols.sparse import SparseRows, as_sparse_rows, csr_rows

_SLICE_VALUES = 2**17  # of a dense table that is worked on a part at a time


class SparseCenters(NamedTuple):
    values: Array  # as they were given
    index: CenterIndex  # type: ignore[assignment]


class SparsePartial(NamedTuple):
    sums: Csr
    n_features: int
    others: Totals  # with no features


def _prepared(rows: Rows, n_features: int | None = None) -> tuple[Csr, np.ndarray]:
    """The prepared rows with float64 values, and which of them are not omitted."""
    values, preparation = rows.values, rows.preparation
    if n_features not in (None, values.shape[1]):  # the loops do not check their indices
        raise ValueError(f"centres loaded for {n_features} features met {values.shape[1]} features")
    if preparation.offset is not None:
        raise InputError("standardize does not apply to sparse rows: subtracting the mean makes them dense")
    csr, valid = copy_csr(_sparse(values), np.float64), np.empty(values.shape[0], bool)
    nodata = np.nan if preparation.nodata is None else float(preparation.nodata)
    prepare_values(csr, nodata, preparation.unit_norm, center_dtype(values.dtype) == np.float32, valid)
    return csr, valid


def _sparse(values: Array) -> SparseRows:
    """Seeding may also hand over a few dense rows, such as centres."""
    if is_sparse(values):
        return values
    return as_sparse_rows(SparseRows(values), values.dtype)


def _weights(rows: Rows, valid: np.ndarray) -> np.ndarray:
    return np.where(valid, 1.0 if rows.weights is None else rows.weights, 0.0)


def _rank(csr: Csr, valid: np.ndarray, index: CenterIndex, n: int, decide: bool) -> tuple[Assignment, int]:
    n_clusters = len(index.norms)
    labels, distances = np.empty((len(valid), n), np.int32), np.empty((len(valid), n))
    work, candidates = np.empty((3, n_clusters)), np.empty(n_clusters, np.int64)
    n_rechecked = rank_centers(csr, valid, index, decide, work, candidates, labels, distances)
    return Assignment(labels, distances), n_rechecked


def _slices(n_rows: int, width: int) -> list[slice]:
    step = max(1, _SLICE_VALUES // width)
    return [slice(start, start + step) for start in range(0, n_rows, step)]


def _sum_by_label(rows: Csr, weights: np.ndarray, labels: np.ndarray, shape: tuple[int, int]) -> Csr:
    """Each cluster's sum of weighted rows, in row order. Rows with the label -1 are left out."""
    n_clusters, n_features = shape
    ends = np.cumsum(np.bincount(labels + 1, minlength=n_clusters + 1))
    members = np.argsort(labels, kind="stable")[ends[0] :]
    out = empty_csr(n_clusters, min(len(rows.data), n_clusters * n_features) + 1, np.float64)
    sum_groups(
        rows, weights, members, ends[1:] - ends[0], np.zeros(n_features), np.zeros(n_features, bool), out
    )
    for array in (out.indices, out.data):
        array.resize(int(out.indptr[-1]), refcheck=False)
    return out


def _partial(
    csr: Csr, weights: np.ndarray, found: Assignment, shape: tuple[int, int], n_rechecked: int
) -> SparsePartial:
    labels, distances, n_clusters = found.labels, np.where(weights > 0, found.distances, 0), shape[0]
    with np.errstate(over="ignore"):
        inertia = float((weights * distances).sum())
    others = Totals(
        np.empty((n_clusters, 0)),
        np.bincount(labels + 1, weights, n_clusters + 1)[1:],
        np.bincount(labels + 1, minlength=n_clusters + 1)[1:],
        inertia,
        n_rechecked,
        np.array([distances.max()]),
    )
    return SparsePartial(_sum_by_label(csr, weights, labels, shape), shape[1], others)


def _measure(csr: Csr, index: CenterIndex, labels: np.ndarray) -> np.ndarray:
    distances = np.empty(len(labels))
    fill_distances(csr, index, np.ascontiguousarray(labels), distances)
    return distances


def _positions(sums: Csr, n_features: int) -> np.ndarray:
    """Of the stored values, in the dense table."""
    return np.repeat(np.arange(len(sums.indptr) - 1) * n_features, np.diff(sums.indptr)) + sums.indices


class SparseBackend(CpuBackend):
    """The CPU back end's memory and random keys, with arithmetic of its own."""

    def __init__(self, row_bytes: int, beside_gpu: bool = False) -> None:
        super().__init__()
        self._row_bytes, self._beside_gpu = row_bytes, beside_gpu

    def describe(self) -> dict[str, Any]:
        fallback = "sparse rows are clustered on the CPUs, not on the GPU" if self._beside_gpu else None
        return super().describe() | {"kernels": "sparse", "fallback": fallback}

    def centers_bytes(self, n_features: int, n_clusters: int, dtype: np.dtype) -> int:
        return index_bytes(n_features, n_clusters, center_dtype(dtype).itemsize)

    def workspace_bytes(self, block_rows: int, n_features: int, n_clusters: int, dtype: np.dtype) -> int:
        n_values = block_rows * self._row_bytes // (np.dtype(dtype).itemsize + 4)
        return 40 * n_values + 64 * (block_rows + n_features + n_clusters) + 24 * _SLICE_VALUES

    def load_centers(self, centers: Array, dtype: np.dtype) -> SparseCenters:  # type: ignore[override]
        return SparseCenters(centers, index_centers(centers))

    def load_routes(self, centers: np.ndarray, groups: np.ndarray, discounts: np.ndarray) -> Router:
        index = index_centers(centers)
        return Unrouted(lambda rows: _rank(*_prepared(Rows(rows)), index, 2, decide=False)[0], self)

    def moments(self, rows: Rows) -> Moments:
        csr, valid = _prepared(rows)
        n_features, lengths, weights = rows.values.shape[1], np.diff(csr.indptr), _weights(rows, valid)
        # In the order of bincount, so that no weight is left for the zeros of a feature that has none.
        weight = float(np.cumsum(weights)[-1])
        value_weights = np.repeat(weights, lengths)
        csr.data[np.repeat(~valid, lengths)] = 0
        with np.errstate(over="ignore", invalid="ignore"):  # the checks refuse what overflows
            mean = np.bincount(csr.indices, value_weights * csr.data, n_features) / (weight or 1)
            gaps = np.subtract(csr.data, mean[csr.indices], out=csr.data)
            zeros_weight = weight - np.bincount(csr.indices, value_weights, n_features)
            value_weights *= gaps
            value_weights *= gaps
            deviations = np.bincount(csr.indices, value_weights, n_features) + zeros_weight * mean * mean
        return Moments(
            int(valid.sum()), None if valid.all() else int(valid.argmin()), weight, mean, deviations
        )

    def rank(self, rows: Rows, centers: SparseCenters, n: int) -> Assignment:  # type: ignore[override]
        if not 1 <= n <= len(centers.values):
            raise ValueError(f"cannot rank {n} of {len(centers.values)} centres")
        return _rank(*_prepared(rows, centers.values.shape[1]), centers.index, n, decide=True)[0]

    def assign(  # type: ignore[override]
        self, rows: Rows, centers: SparseCenters, memo: Memo | None = None
    ) -> Assignment:
        first = self.rank(rows, centers, 1)
        return Assignment(first.labels[:, 0], first.distances[:, 0])

    def nearest(  # type: ignore[override]
        self, rows: Rows, centers: SparseCenters, previous: np.ndarray | None
    ) -> np.ndarray:
        first, _ = _rank(*_prepared(rows, centers.values.shape[1]), centers.index, 1, decide=False)
        return first.distances[:, 0] if previous is None else np.minimum(first.distances[:, 0], previous)

    def pairwise(self, rows: Rows, centers: SparseCenters) -> np.ndarray:  # type: ignore[override]
        csr, valid = _prepared(rows, centers.values.shape[1])
        out = np.empty((len(valid), len(centers.values)), center_dtype(rows.values.dtype))
        for part in _slices(*out.shape):
            squares = np.empty(out[part].shape)
            fill_squares(csr._replace(indptr=csr.indptr[part.start :]), valid[part], centers.index, squares)
            with np.errstate(over="ignore"):
                out[part] = np.sqrt(squares)
        return out

    def step(  # type: ignore[override]
        self, rows: Rows, centers: SparseCenters, memo: Memo | None = None
    ) -> SparsePartial:
        csr, valid = _prepared(rows, centers.values.shape[1])
        first, n_rechecked = _rank(csr, valid, centers.index, 1, decide=True)
        found = Assignment(first.labels[:, 0], first.distances[:, 0])
        return _partial(csr, _weights(rows, valid), found, centers.values.shape, n_rechecked)

    def measure(self, rows: Rows, centers: SparseCenters, labels: np.ndarray) -> np.ndarray:  # type: ignore[override]
        return _measure(_prepared(rows, centers.values.shape[1])[0], centers.index, labels)

    def total(self, rows: Rows, centers: SparseCenters, labels: np.ndarray) -> SparsePartial:  # type: ignore[override]
        csr, valid = _prepared(rows, centers.values.shape[1])
        found = Assignment(labels, _measure(csr, centers.index, labels))
        return _partial(csr, _weights(rows, valid), found, centers.values.shape, 0)

    def widen(self, rows: Rows, n_features: int) -> Rows:
        values = _sparse(rows.values)
        return replace(
            rows, values=csr_rows(values.data, values.indices, values.indptr, n_features, values.dtype)
        )

    def accumulate(  # type: ignore[override]
        self, accumulator: Accumulator | None, block: int, partial: SparsePartial, n_limbs: int
    ) -> Accumulator:
        sums, n_features, others = partial
        accumulator = accumulator or Accumulator.zeros(len(others.counts), n_features, n_limbs)
        accumulator.add(block, others)
        accumulator.sums.add_scattered(sums.data, _positions(sums, n_features))
        return accumulator

    def totals(self, partial: SparsePartial | Totals) -> Totals:
        if isinstance(partial, Totals):
            return partial
        sums, n_features, others = partial
        dense = np.zeros((len(others.counts), n_features))
        dense.ravel()[_positions(sums, n_features)] = sums.data
        return replace(others, sums=dense)

    def draw(
        self, rows: Rows, distances: np.ndarray | None, seed: int, first_row: int, count: int, ceiling: float
    ) -> Draw:
        # Keys depend on a row's values only in whether it is omitted, which one dense column can say.
        column = np.where(_prepared(rows)[1], 0.0, np.nan)[:, None]
        return super().draw(Rows(column, rows.weights), distances, seed, first_row, count, ceiling)

    def gather(self, rows: Rows, offsets: np.ndarray) -> SparseRows:
        picked = _sparse(rows.values)[offsets]
        (indptr, indices, data), _ = _prepared(Rows(picked, None, rows.preparation))
        return csr_rows(data, indices, indptr, picked.shape[1], center_dtype(picked.dtype))

    def greedy(
        self, pool: Array, weights: np.ndarray, nearest: np.ndarray, uniforms: np.ndarray, floor: float
    ) -> np.ndarray:
        pool, chosen = _sparse(pool), []
        csr, valid = _prepared(Rows(pool))
        squares = np.empty((len(pool), uniforms.shape[1]))
        for draws in uniforms if len(pool) else ():
            running = np.cumsum(weights * nearest)
            if running[-1] <= floor:
                break
            last_with_mass = np.searchsorted(running, running[-1])
            candidates = np.minimum(np.searchsorted(running, draws * running[-1], "right"), last_with_mass)
            fill_squares(csr, valid, index_centers(pool[candidates]), squares)
            best = (weights[:, None] * np.maximum(nearest[:, None] - squares, 0)).sum(axis=0).argmax()
            nearest = np.minimum(nearest, squares[:, best])
            chosen.append(candidates[best])
        return np.array(chosen, np.int64)
