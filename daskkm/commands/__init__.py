"""What the commands do with a validated job. A new one is an ``execution.Command``, named in ``COMMANDS``."""

from __future__ import annotations

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from pydantic import PrivateAttr

from daskkm.config import validate
from daskkm.errors import InputError
from daskkm.job import Job, Placement, read_job_file, spelt_keys

if TYPE_CHECKING:
    from daskkm.commands.execution import Command

# Named and not imported, so that a command loads only its own code.
COMMANDS = {
    "fit": "daskkm.commands.fit:FitCommand",
    "predict": "daskkm.commands.predict:PredictCommand",
    "sweep": "daskkm.commands.sweep:SweepCommand",
    "partition": "daskkm.commands.curation.partition:PartitionCommand",
    "dedup": "daskkm.commands.curation.dedup:DedupCommand",
    "sample": "daskkm.commands.curation.sample:SampleCommand",
    "export": "daskkm.commands.curation.export:ExportCommand",
}
_OF_ALL_STEPS = (*Placement.model_fields, "dry_run")


class Steps(Placement):
    """Jobs that run in order on the same workers."""

    _jobs: list[tuple[str, Job]] = PrivateAttr(default_factory=list)

    @property
    def jobs(self) -> list[tuple[str, Job]]:
        return self._jobs


def find_command(name: str) -> type[Command]:
    return resolve_name(COMMANDS[name])


def load_job(path: str, flags: Mapping[str, object]) -> tuple[str, Job | Steps]:
    """The command that a job file names, and its job. ``flags`` take precedence over the file's keys."""
    forced = {name: flags[name] for name in ("resume", "overwrite") if flags.get(name) is not None}
    return job_of_keys(read_job_file(path, flags), path, forced)


def job_of_keys(
    keys: dict[str, object], origin: str, forced: Mapping[str, object] | None = None
) -> tuple[str, Job | Steps]:
    """``forced`` keys take precedence over those of each step."""
    if "steps" not in keys:
        return _one_job(keys, {}, origin)
    shared = dict(keys)
    listed = shared.pop("steps")
    if not (isinstance(listed, list) and listed and all(isinstance(step, Mapping) for step in listed)):
        raise InputError(f"{origin}: steps must be a list of jobs, each with lines of the form 'key: value'")
    if "output" in shared:
        raise InputError(f"{origin}: each step has an output of its own, so none can be given for all")
    steps = validate(Steps, {key: shared.pop(key) for key in Placement.model_fields if key in shared}, origin)
    for number, step in enumerate(listed, 1):
        own = spelt_keys(step, where := f"{origin}, step {number}")
        for key in own.keys() & _OF_ALL_STEPS:
            raise InputError(f"{where}: {key} holds for all steps, so it belongs beside 'steps'")
        steps.jobs.append(_one_job({**own, **(forced or {})}, shared, where))
    for key in shared:
        if not any(key in type(job).model_fields for _, job in steps.jobs):
            raise InputError(f"{origin}: no step takes the key {key!r}")
    return "steps", steps


def _one_job(keys: dict[str, object], defaults: Mapping[str, object], origin: str) -> tuple[str, Job]:
    name = keys.pop("command", "predict" if "model" in keys else "fit")
    if not isinstance(name, str) or name not in COMMANDS:
        shown = f", not {name!r}" if isinstance(name, str) else ""
        raise InputError(f"{origin}: command must be one of {', '.join(COMMANDS)}{shown}")
    job_kind = find_command(name).job_kind
    if "n_clusters" in keys and "n_clusters" not in job_kind.model_fields:
        raise InputError(
            f"{origin}: {name} takes no k or n_clusters; the key 'command' names another command"
        )
    taken = {key: value for key, value in defaults.items() if key in job_kind.model_fields}
    return name, validate(job_kind, taken | keys, origin)
