"""Warns when a few extreme rows have made the tolerance so loose that a fit ended early."""

from __future__ import annotations

import warnings

import numpy as np

from daskkm.inputs.dataset import Dataset
from daskkm.lloyd import Run
from daskkm.passes.labelling import Labelling
from daskkm.passes.prepared import PreparedData
from daskkm.passes.sampling import FarthestRows

_LOOSENING = 10  # the factor by which the outliers must have raised the variance
_FEW = 1e-3  # of the rows
_STRIP_VALUES = 2**20


def warn_of_outliers(
    table: PreparedData, dataset: Dataset, run: Run, labelling: Labelling, variance: float
) -> None:
    """``variance`` is what ``tol`` was multiplied by. Only data that looks suspect is read again."""
    centers, weights, sizes = run.centers, labelling.weights, labelling.sizes
    if not (run.converged and run.history and run.history[-1]["shift"] > 0) or len(centers) == 1:
        return
    step = max(1, _STRIP_VALUES // centers.shape[1])
    strips = [slice(start, start + step) for start in range(0, len(centers), step)]

    def scatter(chosen: np.ndarray) -> tuple[np.ndarray, float]:
        """The mean of these clusters' rows, and their mean variance."""
        shares = weights * chosen / (weights @ chosen)
        mean = np.sum([shares[strip] @ centers[strip] for strip in strips], axis=0)
        between = sum(shares[strip] @ np.square(centers[strip] - mean).sum(axis=1) for strip in strips)
        return mean, (between + labelling.inertias @ chosen / (weights @ chosen)) / centers.shape[1]

    # Outliers either have small clusters to themselves, or make up the inertia of the one they joined.
    small = sizes <= max(1, _FEW * sizes.sum())
    small &= sizes[small].sum() <= max(1, 10 * _FEW * sizes.sum())
    costliest = np.arange(len(centers)) == labelling.inertias.argmax()
    total = variance * weights.sum() * centers.shape[1]
    if small.any() and weights @ ~small and scatter(~small)[1] * _LOOSENING < variance:
        usual, least_distance = ~small, 0.0
    elif labelling.inertias.max() > total * (1 - 1 / _LOOSENING) and weights @ ~costliest:
        usual, least_distance = ~costliest, total / _LOOSENING
    else:
        return
    mean, usual_variance = scatter(usual)
    farthest = table.engine.reduce(FarthestRows(table.preparation, 1, mean[None].astype(centers.dtype)))
    if not len(farthest) or farthest.weights[0] * farthest.distances[0] < least_distance:
        return
    position = int(farthest.positions[0])
    place = f" ({where})" if (where := dataset.locate(position)) else ""
    warnings.warn(
        f"row {position}{place} lies far from the others: such rows raise the variance that scales tol "
        f"from about {usual_variance:.3g} to {variance:.3g}, so the fit may have ended early, after "
        f"{len(run.history)} iteration(s); remove them, declare their value as nodata, or lower tol",
        RuntimeWarning,
        stacklevel=4,
    )
