"""The ``daskkm`` command. Flags are only collected here, and ``daskkm.job`` validates them.

Everything but click is imported inside the commands, so that ``--help`` is instant.
"""

from __future__ import annotations

import signal
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from typing import Any, NoReturn

import click

from daskkm.errors import ClusterError, InputError

# `timeout` and batch systems send a signal more than once, which must not cut the clean-up short.
SIGNAL_GRACE_SECONDS = 5

Decorator = Callable[[Callable[..., None]], Callable[..., None]]


def _options(*options: Decorator) -> Decorator:
    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _value(name: str, metavar: str, text: str) -> Decorator:
    return click.option(name, metavar=metavar, help=text)


def _switch(name: str, text: str) -> Decorator:
    return click.option(name, is_flag=True, default=None, help=text)


_output = click.option("-o", "--output", required=True, metavar="OUT", help="Folder or URL for the results.")
_data_options = _options(
    _value("--array", "NAME", "The array to take from a Zarr group or an HDF5 file."),
    _value("--columns", "A,B,...", "Parquet: one list column, or several numeric ones."),
    _value("--feature-dim", "DIM", "Cube: the dimension that holds the features."),
    _value("--variables", "A,B,...", "Cube: the variables that are the features."),
    _value("--weights", "NAME|PATH", "A column, array or file of row weights."),
    _value("--ids", "NAME|PATH", "A column, array or file of ids, carried into the labels."),
    _value("--nodata", "VALUE", "A stored value that means missing."),
    _value("--nan-policy", "raise|omit", "Refuse rows with NaN or no-data, or label them -1."),
    _value("--label-format", "zarr|parquet", "Format of the labels.  [default: zarr]"),
)
_cluster_options = _options(
    _value("--backend", "auto|cpu|cuda", "Where to compute.  [default: auto]"),
    _value("--cluster", "FILE", "Start the cluster that this YAML file describes."),
    _value("--scheduler", "ADDRESS", "Use a running Dask cluster."),
    _value("--workers", "N", "Workers to start on this machine."),
    _value("--memory-limit", "SIZE", "Host memory for each of them, such as 8GB."),
)
_run_options = _options(
    _switch("--resume", "Continue from a checkpoint if there is one, and keep a complete run."),
    _switch("--overwrite", "Replace an existing result, once the new one is whole."),
    _switch("--dry-run", "Print the block layout and the memory plan, and write nothing."),
)


class _OneInput(click.Command):
    """Explains a glob that the shell has expanded, where click would list every file."""

    allow_extra_args = True

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if extra := super().parse_args(ctx, args):
            ctx.fail(f"{extra[0]!r} is one argument too many; for shards, give their folder or a quoted glob")
        return []


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="daskkm", prog_name="daskkm")
def cli() -> None:
    """Exact k-means for data too big for memory, on GPUs or CPUs.

    Exit status: 0 done, 2 bad input or usage, 1 anything else.
    """


@cli.command(cls=_OneInput)
@click.argument("input")
@click.option("-k", "--n-clusters", required=True, metavar="K", help="Number of clusters.")
@_output
@_value("--init", "NAME|FILE.npy", "k-means++, 'k-means||', random, or K centres.  [default: k-means++]")
@_value("--n-init", "N", "Starts, of which the best is kept.  [default: 1]")
@_value("--max-iter", "N", "Most iterations of one start.  [default: 300]")
@_value("--tol", "T", "Stop at this centre shift, relative to the variance.  [default: 1e-4]")
@_value("--seed", "S", "Makes the result repeatable.  [default: drawn, and recorded]")
@_value("--metric", "euclidean|cosine", "The distance.  [default: euclidean]")
@_switch("--standardize", "Give each feature mean 0 and variance 1 first.")
@_value("--sample-size", "ROWS|SHARE", "Fit on a uniform sample (1e6, 0.1, 10%), then label every row.")
@_data_options
@_cluster_options
@_run_options
def fit(**flags: Any) -> None:
    """Cluster the rows of INPUT.

    INPUT is a path, glob or URL: Zarr, .npy, Parquet or HDF5. With no cluster flag, workers start on this
    machine: one for each GPU, or else CPU workers.
    """
    with _command():
        from daskkm.job import FitJob, job_from_flags

        _execute(job_from_flags(FitJob, flags))


@cli.command(cls=_OneInput)
@click.argument("model")
@click.argument("input")
@_output
@_data_options
@_cluster_options
@_run_options
def predict(**flags: Any) -> None:
    """Label the rows of INPUT by a saved model.

    MODEL is a model.npz, or the output folder of a fit.
    """
    with _command():
        from daskkm.job import PredictJob, job_from_flags

        _execute(job_from_flags(PredictJob, flags))


@cli.command()
@click.argument("job", metavar="JOB.yaml")
@click.option("-o", "--output", metavar="OUT", help="Folder or URL for the results.")
@_cluster_options
@_run_options
def run(job: str, **flags: Any) -> None:
    """Run the fit or prediction that a job file describes.

    Its keys are the long flags of those commands. Flags given here take precedence.
    """
    with _command():
        from daskkm.job import load_job

        loaded = load_job(job, flags)
        with chdir(Path(job).expanduser().parent):  # whatever in it is a path, is relative to the file
            _execute(loaded)


@cli.command()
@_cluster_options
def doctor(**flags: Any) -> None:
    """Check the installation, the workers and their kernels."""
    with _command():
        from daskkm.commands.doctor import examine
        from daskkm.job import Placement, job_from_flags

        examine(job_from_flags(Placement, flags))


def _execute(job: Any) -> None:
    from daskkm.commands.execute import execute

    execute(job)


@contextmanager
def _command() -> Iterator[None]:
    """Turn SIGINT and SIGTERM into an exception, so that a fit checkpoints and its workers are stopped."""
    last_signal = -float("inf")

    def interrupt(number: int, _frame: object) -> None:
        nonlocal last_signal
        if time.monotonic() - last_signal > SIGNAL_GRACE_SECONDS:
            last_signal = time.monotonic()
            raise KeyboardInterrupt(signal.Signals(number).name)

    handlers = {number: signal.signal(number, interrupt) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say("warning", message)
            yield
    except KeyboardInterrupt as stop:
        _fail(1, f"stopped by {stop}", stop)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _say(kind: str, message: object) -> None:
    click.echo(f"daskkm: {kind}: {' '.join(str(message).splitlines())}", err=True)


def _fail(status: int, message: object, error: BaseException | None = None) -> NoReturn:
    _say("error", "; ".join([str(message), *getattr(error, "__notes__", [])]))
    sys.exit(status)


def main(arguments: list[str] | None = None) -> None:
    try:
        cli.main(arguments, prog_name="daskkm", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(2)
    except click.UsageError as error:
        _fail(2, error.format_message())
    except InputError as error:
        _fail(2, error)
    except (ClusterError, OSError, MemoryError) as error:
        _fail(1, str(error) or type(error).__name__, error)
