"""What the commands do with a validated job. A new one is a ``frame.Command``, named in ``COMMANDS``."""

from __future__ import annotations

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from daskkm.errors import InputError

if TYPE_CHECKING:
    from daskkm.commands.execution import Command
    from daskkm.job import Job

# Named and not imported, so that a command loads only its own code.
COMMANDS = {
    "fit": "daskkm.commands.fit:FitCommand",
    "predict": "daskkm.commands.predict:PredictCommand",
    "sweep": "daskkm.commands.sweep:SweepCommand",
    "partition": "daskkm.commands.curation.partition:PartitionCommand",
    "dedup": "daskkm.commands.curation.dedup:DedupCommand",
    "sample": "daskkm.commands.curation.sample:SampleCommand",
}


def find_command(name: str) -> type[Command]:
    return resolve_name(COMMANDS[name])


def load_job(path: str, flags: Mapping[str, object]) -> tuple[str, Job]:
    """The command that a job file names, and its job. ``flags`` take precedence over the file's keys."""
    from daskkm.config import validate
    from daskkm.job import read_job_file

    keys = read_job_file(path, flags)
    name = keys.pop("command", "predict" if "model" in keys else "fit")
    if not isinstance(name, str) or name not in COMMANDS:
        shown = f", not {name!r}" if isinstance(name, str) else ""
        raise InputError(f"{path}: command must be one of {', '.join(COMMANDS)}{shown}")
    job_kind = find_command(name).job_kind
    if "n_clusters" in keys and "n_clusters" not in job_kind.model_fields:
        raise InputError(f"{path}: {name} takes no k or n_clusters; the key 'command' names another command")
    return name, validate(job_kind, keys, path)
