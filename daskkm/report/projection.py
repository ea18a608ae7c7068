"""Rows and centres on a sample's principal axes."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from daskkm.protocols.rows import Array, dense_rows, is_sparse

MAX_SPARSE_FEATURES = 512


@dataclass(frozen=True, eq=False)
class Projection:
    """The first three principal axes of a sample. Axes that it lacks are zero."""

    features: np.ndarray | slice  # those that the axes are made of
    mean: np.ndarray
    axes: np.ndarray  # (3, number of those features)
    explained: float  # share of the variance along the first two

    @classmethod
    def of(cls, rows: Array) -> Projection:
        features, share = _most_varying(rows) if is_sparse(rows) else (slice(None), 1.0)
        rows = dense_rows(rows[:, features])
        mean = rows.mean(axis=0, dtype=np.float64)
        centered = rows - mean
        axes = np.zeros((3, rows.shape[1]))
        largest = np.abs(centered).max()
        if largest == 0:
            return cls(features, mean, axes, 1.0)
        centered /= largest  # so that squares neither overflow nor vanish
        _, singular, found = np.linalg.svd(centered, full_matrices=False)
        axes[: len(found)] = found[:3] / largest
        return cls(features, mean, axes, share * float((singular[:2] ** 2).sum() / (singular**2).sum()))

    def __call__(self, rows: Array) -> np.ndarray:
        # In slices, because float64 copies of all centres can be large.
        step = math.ceil(2**21 / len(self.mean))
        pieces = (rows[start : start + step, self.features] for start in range(0, rows.shape[0], step))
        return np.concatenate([(dense_rows(piece) - self.mean) @ self.axes.T for piece in pieces])


def _most_varying(rows: Array) -> tuple[np.ndarray, float]:
    """As many features of sparse rows as can be made dense, and their share of the variance."""
    rows = rows.astype(np.float64)
    variances = np.maximum(rows.power(2).mean(axis=0) - rows.mean(axis=0) ** 2, 0)
    features = np.sort(np.argsort(-variances, kind="stable")[:MAX_SPARSE_FEATURES])
    return features, float(variances[features].sum() / (variances.sum() or 1.0))
