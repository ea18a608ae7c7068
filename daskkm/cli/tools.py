"""The flags of ``run`` and ``doctor``."""

from __future__ import annotations

import click

from daskkm.cli.base import Flag, run_options, stoppable, value, worker_options


@click.command()
@click.argument("job", metavar="JOB.yaml")
@value("-o --output", "OUT", "Folder or URL for the results.")
@worker_options
@run_options
def run(job: str, **flags: Flag) -> None:
    """Run the command, or the steps, that a job file describes.

    Its keys are the long flags of the commands. Flags given here take precedence.
    """
    with stoppable():
        from daskkm.commands.steps import run_file

        run_file(job, flags)


@click.command()
@worker_options
def doctor(**flags: Flag) -> None:
    """Check the installation, the workers and their kernels."""
    with stoppable():
        from daskkm.commands.doctor import examine
        from daskkm.job import Placement, job_from_flags

        examine(job_from_flags(Placement, flags))


COMMANDS = (run, doctor)
