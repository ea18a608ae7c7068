"""Job files and mappings, which hold one job or several steps: ``daskkm run`` and ``daskkm.run``."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import chdir
from pathlib import Path
from typing import Any

from daskkm.commands import Steps, job_of_keys, load_job
from daskkm.commands.execution import execute
from daskkm.commands.progress import plain_console
from daskkm.commands.record import Record
from daskkm.commands.workers import Workers
from daskkm.engine import current_client
from daskkm.errors import InputError
from daskkm.files.locations import Location
from daskkm.job import Job, spelt_keys
from daskkm.outputs.folder import RECORD, OutputFolder
from daskkm.seeding import METHODS

_INPUT_KEYS = ("input", "metadata", "model", "init", "result", "against", "exclude", "select")


def run(job: str | os.PathLike[str] | Mapping[str, Any]) -> Record | None:
    """Run a job as ``daskkm run`` does, and return the content of its last ``run.json``.

    It runs on the current Dask client. With none, it starts the workers that the job asks for, or else
    computes in this process. A dry run returns None.

    Parameters
    ----------
    job : path or mapping
        A job file, whose paths are relative to it, or a mapping with the same keys.
    """
    if isinstance(job, Mapping):
        folder, (name, loaded) = Path(), job_of_keys(spelt_keys(_with_plain_paths(job), "the job"), "the job")
    elif isinstance(job, str | os.PathLike):
        folder, (name, loaded) = Path(job).expanduser().parent, load_job(os.fspath(job), {})
    else:
        raise InputError(f"job must be the path of a job file or a mapping, not {type(job).__name__}")
    with chdir(folder):
        client = current_client()
        starts = client is None and loaded.asks_for_workers
        return _carry_out(
            name, loaded, Workers.asked_for(loaded) if starts else Workers(loaded.backend, client)
        )


def run_file(path: str, flags: Mapping[str, object]) -> None:
    name, loaded = load_job(path, flags)
    with chdir(Path(path).expanduser().parent):
        _carry_out(name, loaded, Workers.asked_for(loaded))


def _with_plain_paths(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _with_plain_paths(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_with_plain_paths, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _carry_out(name: str, job: Job | Steps, workers: Workers) -> Record | None:
    with workers:
        return _run_steps(job.jobs, workers) if isinstance(job, Steps) else execute(name, job, workers)


def _run_steps(jobs: Sequence[tuple[str, Job]], workers: Workers) -> Record | None:
    outputs = [job.locate(job.output) for _, job in jobs]
    # A late step's output is refused now, and not after hours.
    for at, (_, job) in enumerate(jobs):
        if any(_lies_in(outputs[at], other) or _lies_in(other, outputs[at]) for other in outputs[:at]):
            raise InputError(
                f"step {at + 1} shares {outputs[at]} with an earlier one; give each its own output"
            )
        for earlier, (_, reader) in enumerate(jobs[:at], 1):
            for place in (each for each in _inputs_of(reader) if _lies_in(each, outputs[at])):
                raise InputError(
                    f"step {at + 1} would replace {place}, which step {earlier} reads; give it another output"
                )
        OutputFolder(outputs[at], overwrite=job.overwrite or job.resume)

    console, record = plain_console(), None
    for at, (name, job) in enumerate(jobs):
        console.print(f"step {at + 1} of {len(jobs)}: {name}")
        if job.dry_run and (missing := _unwritten_input(job, outputs[:at])):
            console.print(f"it cannot be planned before {missing} is written")
            continue
        record = execute(name, job, workers)
    return record


def _lies_in(place: Location, folder: Location) -> bool:
    return place.resolved().startswith(folder.resolved())


def _inputs_of(job: Job) -> list[Location]:
    keys = [key for key in _INPUT_KEYS if key != "init" or getattr(job, key, None) not in METHODS]
    return [place for key in keys for place in job.locate_all(getattr(job, key, None))]


def _unwritten_input(job: Job, outputs: Sequence[Location]) -> Location | None:
    places = _inputs_of(job)
    needed = (output for output in outputs if any(_lies_in(place, output) for place in places))
    return next((output for output in needed if not (output / RECORD).exists()), None)
