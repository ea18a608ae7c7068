"""Adding rows to a fitted model, and going on from given centres."""

from __future__ import annotations

import warnings
from dataclasses import replace

import numpy as np

from daskkm.fitting.prediction import check_for, locating_bad_rows, warn_of_zero_rows
from daskkm.inputs.dataset import Dataset
from daskkm.outputs.model import Model
from daskkm.passes.base import Together
from daskkm.passes.checks import refuse_overflow
from daskkm.passes.labelling import Labelling, LabelRows, Observer, SumRows
from daskkm.protocols import Engine, Preparation


def add_rows(
    engine: Engine, dataset: Dataset, model: Model, observer: Observer | None = None
) -> tuple[Model, Labelling]:
    """Label the rows in one read, and move each centre to the mean of its earlier rows and its new ones."""
    check = check_for(model, dataset)
    # The sums come first, because the bounds that they leave spare the labelling most of its work.
    job = Together(
        (SumRows(check.preparation, model.centers), LabelRows(check, model.centers, observer=observer))
    )
    with locating_bad_rows(dataset):
        sums, labelling = engine.reduce(job)
    warn_of_zero_rows(labelling.n_zero_rows)

    # A cluster's earlier rows sum to its centre times a mass: their weight, or for cosine the sum's length.
    weights = model.known_weights + labelling.weights
    masses = model.known_weights if model.lengths is None else model.lengths
    sums = sums + masses[:, None] * model.centers
    masses = np.linalg.norm(sums, axis=1) if model.metric == "cosine" else weights
    refuse_overflow(masses.max(), np.abs(sums).max())
    centers = model.centers.copy()
    moves = (labelling.weights > 0) & (masses > 0)
    centers[moves] = sums[moves] / masses[moves, None]

    # Moving a centre to the mean lowers the inertia of all its rows by mass × distance².
    gains = masses * np.square(centers - model.centers, dtype=np.float64).sum(axis=1)
    inertias = model.inertias if model.sizes.any() else np.zeros(len(centers))
    moved = replace(
        model,
        centers=centers,
        sizes=model.sizes + labelling.sizes,
        inertia=max(model.inertia + labelling.inertia - float(gains.sum()), 0.0),
        weights=weights,
        inertias=None if inertias is None else np.maximum(inertias + labelling.inertias - gains, 0.0),
        lengths=masses if model.metric == "cosine" else None,
    )
    return moved, labelling


def warn_of_input_units(init: object, preparation: Preparation) -> None:
    """Warn if given centres are much likelier to be in the input's units than standardised."""
    if not isinstance(init, np.ndarray) or preparation.offset is None or preparation.scale is None:
        return
    centers = init[:: max(1, len(init) // 1024)].astype(np.float64)
    with np.errstate(over="ignore", invalid="ignore"):
        if preparation.unit_norm and np.allclose(np.linalg.norm(centers, axis=1), 1):
            return
        # Negative log densities of a Cauchy distribution, whose tails allow for the centres of outliers.
        as_standardized = np.log1p(centers**2)
        as_input = np.log1p(((centers - preparation.offset) / preparation.scale) ** 2) + np.log(
            preparation.scale
        )
        looks_like_input = np.mean(as_standardized - as_input) > 0.5
    if looks_like_input:
        message = (
            "init looks to be in the units of the input, but with standardize it is taken as standardised; "
            "pass (init - mean) / standard deviation"
        )
        warnings.warn(message, UserWarning, stacklevel=6)
