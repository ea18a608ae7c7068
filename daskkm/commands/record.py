"""run.json: what a run was asked for and what came of it."""

from __future__ import annotations

import hashlib
import json
import math
import platform
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from typing import Any

import numpy as np

from daskkm.engine import BaseEngine
from daskkm.files.locations import Location, redact
from daskkm.fitting import Parameters
from daskkm.inputs.dataset import Dataset
from daskkm.job import Job
from daskkm.outputs.model import Model, model_bytes
from daskkm.passes.labelling import Labelling

FORMAT = "daskkm run"
FORMAT_VERSION = 1

_PACKAGES = (
    *("daskkm", "dask", "distributed", "numpy", "numba", "zarr", "scikit-learn"),
    *("dask-cuda", "cupy", "cupy-cuda12x", "cupy-cuda13x"),
)
_DATA_KEYS = {"array", "columns", "feature_dim", "variables", "weights", "ids", "nodata", "label_format"}


def versions(packages: Iterable[str] = _PACKAGES) -> dict[str, str]:
    """Of Python, and of those packages that are installed."""
    found = {"python": platform.python_version()}
    for package in packages:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def describe_request(job: Job, dataset: Dataset, task: Parameters | Model) -> dict[str, Any]:
    """The part of the record that is known beforehand, and that tells one job from another."""
    if isinstance(task, Parameters):
        command, parameters = "fit", task.to_json()
        if isinstance(task.init, np.ndarray):
            parameters["init"] += f" {_digest(task.init.astype(np.float64).tobytes())}"
    else:
        command = "predict"
        parameters = {
            "model": _digest(model_bytes(task)),
            "n_clusters": len(task.centers),
            "metric": task.metric,
            "nan_policy": job.nan_policy or task.nan_policy,
            "standardize": task.standardize,
        }
    for key, value in job.model_dump(include=_DATA_KEYS).items():
        if isinstance(value, float) and not math.isfinite(value):
            value = str(value)  # JSON has no such number
        parameters[key] = redact(value) if isinstance(value, str) else value
    sources = [source for source in (dataset.values, dataset.weights, dataset.ids) if source is not None]
    request = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "command": command,
        "parameters": parameters,
        "input": {
            "description": dataset.description,
            "rows": int(dataset.values.shape[0]),
            "features": dataset.n_features,
            "dtype": str(dataset.values.dtype),
            "fingerprint": _digest("\n".join(source.fingerprint() for source in sources).encode()),
        },
    }
    return json.loads(json.dumps(request))  # as it will read back


def describe_outcome(engine: BaseEngine, labelling: Labelling) -> dict[str, Any]:
    placement = engine.describe()
    return {
        "inertia": float(labelling.inertia),
        "omitted_rows": int(labelling.n_omitted),
        "backend": placement["backend"],
        "kernels": ", ".join(sorted({worker["kernels"] for worker in placement["workers"]})),
        "fallback": placement["fallback"],
        "passes": engine.stats.passes,
        "bytes_read": engine.stats.bytes_read,
        "bytes_moved": engine.stats.bytes_moved,
        "workers_lost": engine.stats.workers_lost,
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": versions(),
        "workers": placement["workers"],
        "plan": engine.plan.to_dict(),
    }


def record_bytes(record: dict[str, Any]) -> bytes:
    return json.dumps(record, indent=2).encode() + b"\n"


def difference_from(request: dict[str, Any], finished: Location) -> str | None:
    """How the run recorded at ``finished`` differs from this one, or None if it is the same job."""
    try:
        record = json.loads(finished.read_bytes())
        if record["command"] != request["command"]:
            return f"it comes from daskkm {record['command']}"
        for key, wanted in request["parameters"].items():
            found = record["parameters"][key]
            if found != wanted and not (key == "seed" and wanted is None):
                return f"its {key} is {found!r}, not {wanted!r}"
        same_data = record["input"]["fingerprint"] == request["input"]["fingerprint"]
    except (ValueError, KeyError, TypeError):
        return "its run.json cannot be read"
    return None if same_data else "its input was other data, or has changed since"
