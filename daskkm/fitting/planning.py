"""What can be settled before any row is read: the engine's budget, and the refusals."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from daskkm.balance.assignment import assignment_footprint
from daskkm.engine import BaseEngine, open_engine
from daskkm.errors import InputError
from daskkm.fitting.parameters import Parameters
from daskkm.fitting.subsample import sampling_footprint
from daskkm.inputs.choice import check_same_features
from daskkm.inputs.opened import Dataset
from daskkm.outputs.model import Model
from daskkm.passes.base import centers_footprint
from daskkm.passes.prices import pricing_footprint
from daskkm.passes.steps import totals_footprint
from daskkm.protocols import Engine, center_dtype
from daskkm.protocols.passes import Footprint
from daskkm.protocols.rows import Array, is_sparse, row_bytes_of
from daskkm.seeding import seeding_bytes

_SUMMARY_BYTES = 75  # for each cluster in the labelling pass: the sums of its rows, weight and inertia


def open_engine_for(
    dataset: Dataset,
    task: Parameters | Model,
    *,
    backend: str = "auto",
    labelling: Footprint = Footprint(),  # noqa: B008 (it is immutable)
    passes: Sequence[Footprint] = (),
    **options: Any,
) -> BaseEngine:
    """An engine whose memory plan suits a fit with these parameters, or predictions by this model.

    ``labelling`` is what the caller adds to the labelling pass, and ``passes`` are others that it will run.
    """
    values = dataset.values
    n_rows, n_features = values.shape
    prepared = dataset.nodata is not None or task.metric == "cosine" or task.standardize
    n_clusters = len(task.centers) if isinstance(task, Model) else task.n_clusters
    centers = centers_footprint(n_clusters, n_features, values.dtype, prepared)
    if task.balance is not None:
        centers += pricing_footprint(n_clusters, n_features, values.dtype, row_bytes_of(values))
    footprints = [centers + Footprint(total=_SUMMARY_BYTES * n_clusters) + labelling, *passes]
    if isinstance(task, Model):
        check_features(task, dataset)
    else:
        if math.isnan(n_rows) and isinstance(task.sample_size, float):
            with open_engine(values, dataset.weights, backend=backend, **options) as counting:
                n_rows = counting.shape[0]
        n_rows = np.iinfo(np.int64).max if math.isnan(n_rows) else n_rows
        _check_shape(task, n_rows, n_features)  # before the plan can blame memory for too many clusters
        footprints += fit_footprints(task, centers, n_rows, values)
        if task.balance is not None:
            footprints.append(centers + assignment_footprint(n_clusters, n_rows))
        if n_sampled := task.sample_rows(n_rows):
            footprints.append(sampling_footprint(n_sampled, row_bytes_of(values), task.nan_policy == "omit"))
    return open_engine(
        values,
        dataset.weights,
        backend=backend,
        footprints=footprints,
        transient=prepared or bool(task.balance),
        reads_once=isinstance(task, Model) and not (passes or labelling.partial),  # sums take a second pass
        **options,
    )


def fit_footprints(parameters: Parameters, centers: Footprint, n_rows: int, values: Array) -> list[Footprint]:
    """Of the Lloyd step and of seeding."""
    picked, n_sampled, n_features = 0, parameters.sample_rows(n_rows), values.shape[1]
    if isinstance(parameters.init, str):
        row_bytes = row_bytes_of(values) * center_dtype(values.dtype).itemsize // values.dtype.itemsize
        method = parameters.init_method(n_features, is_sparse(values))
        picked = seeding_bytes(method, parameters.n_clusters, n_sampled or n_rows, n_features, row_bytes)
    seeding = replace(
        centers
        + Footprint(lambda backend, _: 2 * picked * backend.on_device),  # merging there copies all pieces
        on_host=picked,
        purpose="holding the rows that seeding draws",
        remedy='use fewer clusters or init="random"',
    )
    return [centers + totals_footprint(parameters.n_clusters, values), seeding]


def check_fit(engine: Engine, parameters: Parameters) -> None:
    _check_shape(parameters, *engine.shape)


def _check_shape(parameters: Parameters, n_rows: int, n_features: int) -> None:
    n_clusters = parameters.n_clusters
    if n_rows < n_clusters:
        raise InputError(f"n_clusters={n_clusters} is more than the number of rows (n_samples={n_rows})")
    n_sampled = parameters.sample_rows(n_rows)
    if n_sampled is not None and n_sampled < n_clusters:
        raise InputError(f"n_clusters={n_clusters} is more than the {n_sampled} rows that sample_size draws")
    if isinstance(parameters.init, np.ndarray):
        check_init_shape(parameters.init, n_clusters, n_features)


def check_init_shape(centers: np.ndarray, n_clusters: int, n_features: int) -> None:
    if centers.shape != (n_clusters, n_features):
        raise InputError(
            f"init has the shape {centers.shape}, but {n_clusters} clusters of {n_features} features "
            f"need {(n_clusters, n_features)}"
        )


def check_features(model: Model, dataset: Dataset) -> None:
    check_same_features(model.features, dataset.features)
