"""The model that a command is given."""

from __future__ import annotations

from daskkm import fitting
from daskkm.commands.frame import open_input
from daskkm.commands.record import Record, digest
from daskkm.files.locations import Location
from daskkm.inputs.dataset import Dataset
from daskkm.job import DataJob
from daskkm.outputs.model import Model, model_bytes, read_model


def open_model_and_input(job: DataJob, path: str) -> tuple[Model, Dataset, list[Location]]:
    """A model, the job's rows checked against it, and the files of both."""
    location = job.locate(path)
    dataset = open_input(job)
    model = read_model(location)
    fitting.check_features(model, dataset.n_features, dataset.feature_names)
    return model, dataset, [*dataset.locations, location if location.stat() else location / "model.npz"]


def describe_model(model: Model, job: DataJob) -> Record:
    """The parameters that a model adds to a request."""
    return {
        "model": digest(model_bytes(model)),
        "n_clusters": len(model.centers),
        "metric": model.metric,
        "nan_policy": job.nan_policy or model.nan_policy,
        "standardize": model.standardize,
    }
