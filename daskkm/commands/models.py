"""The model that a command is given."""

from __future__ import annotations

import numpy as np

from daskkm import fitting
from daskkm.commands.execution import open_input
from daskkm.commands.record import Record, digest
from daskkm.errors import InputError
from daskkm.files.locations import Location
from daskkm.inputs.dataset import open_data
from daskkm.inputs.opened import Dataset
from daskkm.job import DataJob
from daskkm.outputs.model import Model, bare_model, model_bytes, read_model
from daskkm.protocols import center_dtype


def open_model_and_input(
    job: DataJob, path: str, metric: str | None = None
) -> tuple[Model, Dataset, list[Location]]:
    """A model, the job's rows as that model selects them, and the files of both.

    ``path`` is a model file, an output folder, or a .npy file of centres, for which ``metric`` is needed.
    """
    location = job.locate(path)
    if location.name.lower().endswith(".npy"):
        model = _model_of_centers(location, metric or "euclidean")
    elif not location.stat() and (location / "sweep.parquet").exists():
        raise InputError(f"{location} holds a model for each k of a sweep; give one, as {location / 'k-N'}")
    else:
        model = read_model(location)
        if metric not in (None, model.metric):
            raise InputError(f"the model {location} has the metric {model.metric}, not {metric}")
    dataset = open_input(job, _fitted=model.features)
    fitting.check_features(model, dataset)
    return model, dataset, [*dataset.locations, location if location.stat() else location / "model.npz"]


def _model_of_centers(location: Location, metric: str) -> Model:
    values = open_data(location).values
    centers = values.read(0, values.shape[0]).astype(center_dtype(values.dtype))
    values.close()
    if not (finite := np.isfinite(centers).all(axis=1)).all():
        raise InputError(f"centre {finite.argmin()} of {location} contains NaN or infinity")
    if metric == "cosine":
        norms = np.linalg.norm(centers.astype(np.float64), axis=1, keepdims=True)
        if not norms.all():
            raise InputError(f"centre {norms.argmin()} of {location} is zero, which has no direction")
        centers = (centers / norms).astype(centers.dtype)
    return bare_model(centers, metric)


def describe_model(model: Model, job: DataJob) -> Record:
    """The parameters that a model adds to a request."""
    return {
        "model": digest(model_bytes(model)),
        "n_clusters": len(model.centers),
        "metric": model.metric,
        "nan_policy": job.nan_policy or model.nan_policy,
        "standardize": model.standardize,
        "levels": None if model.ancestors is None else model.parameters["levels"],
    }
