"""Plain float64 k-means, to test everything else against."""

import numpy as np


def squared_distances(rows, centers):
    """Squared differences summed in feature order, which is what defines an exact label."""
    rows, centers = np.asarray(rows, np.float64), np.asarray(centers, np.float64)
    total = np.zeros((len(rows), len(centers)))
    with np.errstate(over="ignore", invalid="ignore"):
        for feature in range(rows.shape[1]):
            total += (rows[:, feature, None] - centers[None, :, feature]) ** 2
    return total


def assign(rows, centers):
    """Labels and squared distances; -1 and NaN for a row that is not finite."""
    distances = squared_distances(rows, centers)
    valid = np.isfinite(np.asarray(rows, np.float64)).all(axis=1)
    return np.where(valid, distances.argmin(axis=1), -1), np.where(valid, distances.min(axis=1), np.nan)


def totals(rows, centers, weights=None):
    """Sums, weights and counts of the clusters, and the inertia."""
    labels, distances = assign(rows, centers)
    valid = labels >= 0
    weights = (np.ones(len(rows)) if weights is None else np.asarray(weights, np.float64))[valid]
    sums = np.zeros(np.shape(centers))
    np.add.at(sums, labels[valid], np.asarray(rows, np.float64)[valid] * weights[:, None])
    return (
        sums,
        np.bincount(labels[valid], weights, len(centers)),
        np.bincount(labels[valid], minlength=len(centers)),
        float(weights @ distances[valid]),
    )
