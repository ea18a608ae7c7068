"""The Backend protocol on the CPU."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import njit

from daskkm.protocols import Assignment, Draw, Memo, Moments, Rows, Totals, Update, center_dtype


@njit(nogil=True, cache=True)
def _label(rows: np.ndarray, columns: np.ndarray, labels: np.ndarray, distances: np.ndarray) -> None:
    total = np.empty(columns.shape[1])
    for row in range(len(rows)):
        total[:] = 0
        for feature in range(rows.shape[1]):
            value = rows[row, feature]
            for center in range(len(total)):
                total[center] += (value - columns[feature, center]) ** 2
        labels[row] = total.argmin()
        distances[row] = total[labels[row]]


def _prepare(rows: Rows, offsets: Any = slice(None)) -> np.ndarray:
    values, how = rows.values[offsets].astype(np.float64), rows.preparation
    with np.errstate(all="ignore"):
        if how.nodata is not None:
            values[(values == how.nodata).any(axis=1)] = np.nan
        if how.offset is not None:
            values = (values - how.offset) / how.scale
        if how.unit_norm:
            values /= np.sqrt(np.cumsum(values * values, axis=1)[:, -1:])
        return values.astype(center_dtype(rows.values.dtype)).astype(np.float64)


def _weights(rows: Rows) -> np.ndarray:
    return np.ones(len(rows.values)) if rows.weights is None else rows.weights


class CpuBackend:
    """One thread a call, without the GIL."""

    name = "cpu"
    on_device = False

    def describe(self) -> dict[str, Any]:
        return {"device": "cpu", "kernels": "plain", "fallback": None}

    def free_device_bytes(self) -> int:
        return 0

    def workspace_bytes(self, block_rows: int, n_features: int, n_clusters: int, dtype: np.dtype) -> int:
        return 2**21 + 24 * block_rows + 24 * n_clusters * n_features

    def host_empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        return np.empty(shape, dtype)

    def upload(self, values: Any, keep: bool = True) -> np.ndarray:
        return values.get() if hasattr(values, "__cuda_array_interface__") else values

    def release(self, values: np.ndarray) -> None:
        pass

    def download(self, values: np.ndarray) -> np.ndarray:
        return values

    def close(self) -> None:
        pass

    def load_centers(self, centers: np.ndarray, dtype: np.dtype) -> Any:
        return np.array(centers)

    def moments(self, rows: Rows) -> Moments:
        values = _prepare(rows)
        valid = np.isfinite(values).all(axis=1)
        values, weights = values[valid], _weights(rows)[valid]
        weight = float(weights.sum())
        mean = np.einsum("n,nd->d", weights, values) / (weight or 1)
        deviations = np.einsum("n,nd->d", weights, (values - mean) ** 2)
        return Moments(len(values), None if valid.all() else int(valid.argmin()), weight, mean, deviations)

    def assign(self, rows: Rows, centers: Any) -> Assignment:
        values = _prepare(rows)
        labels, distances = np.empty(len(values), np.int32), np.empty(len(values))
        _label(values, np.array(centers.T, np.float64, order="C"), labels, distances)
        omitted = ~np.isfinite(values).all(axis=1)
        labels[omitted], distances[omitted] = -1, np.nan
        return Assignment(labels, distances)

    def step(self, rows: Rows, centers: Any, memo: Memo | None = None) -> Totals:
        found = self.assign(rows, centers)
        valid = found.labels >= 0
        labels, distances, weights = found.labels[valid], found.distances[valid], _weights(rows)[valid]
        sums = np.zeros(centers.shape)
        np.add.at(sums, labels, _prepare(rows)[valid] * weights[:, None])
        return Totals(
            sums,
            np.bincount(labels, weights, len(centers)).astype(np.float64),
            np.bincount(labels, minlength=len(centers)),
            float((weights * distances).sum()),
            0,
            np.array([distances[weights > 0].max(initial=0.0)]),
        )

    def merge(self, left: Totals, right: Totals) -> Totals:
        return left + right

    def totals(self, partial: Totals) -> Totals:
        return partial

    def update(self, partial: Totals, centers: Any, unit_norm: bool) -> Update:
        means = partial.means(centers, unit_norm)
        shift = float(np.square(means.astype(np.float64) - centers).sum())
        kept = None if partial.weights.all() else partial
        return Update(means, shift, partial.counts, partial.inertia, partial.n_rechecked, kept)

    def pairwise(self, rows: Rows, centers: Any) -> np.ndarray:
        values = _prepare(rows)
        out = np.stack([np.sqrt(((values - center) ** 2).sum(axis=1)) for center in centers], axis=1)
        out[~np.isfinite(values).all(axis=1)] = np.nan
        return out.astype(center_dtype(rows.values.dtype))

    def nearest(self, rows: Rows, centers: Any, previous: np.ndarray | None) -> np.ndarray:
        distances = self.assign(rows, centers).distances
        return distances if previous is None else np.minimum(distances, previous)

    def draw(
        self, rows: Rows, distances: np.ndarray | None, seed: int, first_row: int, count: int, ceiling: float
    ) -> Draw:
        weights = _weights(rows)
        distances = np.ones(len(weights)) if distances is None else distances
        z = np.arange(first_row + 1, first_row + 1 + len(weights), dtype=np.uint64)
        z = z * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
        z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        z ^= z >> np.uint64(31)
        with np.errstate(all="ignore"):
            mass = weights * distances
            keys = -np.log(((z >> np.uint64(11)) + 0.5) / 2.0**53) / mass
        offsets = np.flatnonzero(np.isfinite(_prepare(rows)).all(axis=1) & (mass > 0) & (keys <= ceiling))
        offsets = offsets[np.argsort(keys[offsets], kind="stable")[:count]]
        return Draw(offsets, keys[offsets], weights[offsets], distances[offsets])

    def gather(self, rows: Rows, offsets: np.ndarray) -> np.ndarray:
        return _prepare(rows, offsets).astype(center_dtype(rows.values.dtype))

    def greedy(
        self, pool: np.ndarray, weights: np.ndarray, nearest: np.ndarray, uniforms: np.ndarray, floor: float
    ) -> np.ndarray:
        pool, chosen = pool.astype(np.float64), []
        for draws in uniforms:
            running = np.cumsum(weights * nearest)
            if running[-1] <= floor:
                break
            last = np.searchsorted(running, running[-1])
            candidates = np.minimum(np.searchsorted(running, draws * running[-1], side="right"), last)
            lowered = [np.minimum(nearest, ((pool - pool[row]) ** 2).sum(axis=1)) for row in candidates]
            best = int(np.argmin([(weights * each).sum() for each in lowered]))
            chosen.append(candidates[best])
            nearest = lowered[best]
        return np.array(chosen, np.int64)
