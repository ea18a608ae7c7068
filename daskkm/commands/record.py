"""run.json: what a run was asked for and what came of it."""

from __future__ import annotations

import hashlib
import json
import math
import platform
from collections.abc import Iterable, Sequence
from contextlib import suppress
from importlib import metadata
from typing import Any

from daskkm.engine import BaseEngine
from daskkm.files.locations import Location, redact
from daskkm.inputs.opened import Dataset
from daskkm.job import INPUT_KEYS, DataJob
from daskkm.outputs import earlier

Record = dict[str, Any]  # JSON

FORMAT = "daskkm run"
FORMAT_VERSION = 1

_PACKAGES = (
    *("daskkm", "dask", "distributed", "numpy", "numba", "zarr", "scikit-learn"),
    *("dask-cuda", "cupy", "cupy-cuda12x", "cupy-cuda13x"),
)


def versions(packages: Iterable[str] = _PACKAGES) -> dict[str, str]:
    """Of Python, and of those packages that are installed."""
    found = {"python": platform.python_version()}
    for package in packages:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def describe_data(job: DataJob, dataset: Dataset, parameters: Record) -> Record:
    """The request of a command that reads rows: its own ``parameters``, the data flags, and the input."""
    parameters = dict(parameters)
    for key, value in job.model_dump(include={*INPUT_KEYS, "label_format"}).items():
        if isinstance(value, float) and not math.isfinite(value):
            value = str(value)  # JSON has no such number
        if key == "metadata" and isinstance(value, tuple):
            value = list(map(redact, value))
        parameters[key] = redact(value) if isinstance(value, str) else value
    parts = (dataset.values, dataset.weights, dataset.ids, *dataset.kept)
    sources = [part for part in parts if part is not None]
    return {
        "parameters": parameters,
        "input": {
            "description": dataset.description,
            "rows": int(dataset.values.shape[0]),
            "features": dataset.n_features,
            "dtype": str(dataset.values.dtype),
            "fingerprint": digest("\n".join(source.fingerprint() for source in sources).encode()),
            "identity": _identity(dataset),
        },
    }


def _identity(dataset: Dataset) -> Record:
    """What tells whether two results are of the same rows, whichever other columns they were made with."""
    return {
        "path": dataset.description.partition(" ('")[0],
        "fingerprint": digest(dataset.values.fingerprint().encode()),
        "features": dataset.n_features,
        "choice": dataset.choice.to_json(),
        "ids": dataset.choice.ids or dataset.ids is not None,
    }


def new_record(command: str, request: Record) -> Record:
    """The part of run.json that is known beforehand, as it will read back."""
    header = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "command": command,
        "fingerprint_version": earlier.FINGERPRINT_VERSION,
    }
    return json.loads(json.dumps(header | request))


def describe_engine(engine: BaseEngine) -> Record:
    placement = engine.describe()
    return {
        "backend": placement["backend"],
        "kernels": ", ".join(sorted({worker["kernels"] for worker in placement["workers"]})),
        "fallback": placement["fallback"],
        "workers": placement["workers"],
        "plan": engine.plan.to_dict(),
    }


def record_bytes(record: Record) -> bytes:
    return json.dumps(record, indent=2).encode() + b"\n"


def difference_from(request: Record, finished: Location, inputs: Sequence[Location] = ()) -> str | None:
    """How the run recorded at ``finished`` differs from this one, or None if it is the same job."""
    try:
        record = json.loads(finished.read_bytes())
        if record["command"] != request["command"]:
            return f"it comes from daskkm {record['command']}"
        earlier.record(record, request, finished, inputs)
        for key, wanted in request["parameters"].items():
            found = record["parameters"].get(key)
            if found != wanted and not (key == "seed" and wanted is None):
                return f"its {key} is {found!r}, not {wanted!r}"
        same_data = record["input"]["fingerprint"] == request["input"]["fingerprint"]
    except (ValueError, KeyError, TypeError, AttributeError):
        return "its run.json cannot be read"
    return None if same_data else "its input was other data, or has changed since"
