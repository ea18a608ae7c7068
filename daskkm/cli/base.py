"""What the commands share: their flags, and how they end."""

from __future__ import annotations

import signal
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import NoReturn

import click

# `timeout` and batch systems send a signal more than once, which must not cut the clean-up short.
SIGNAL_GRACE_SECONDS = 5

Flag = str | bool | None
Decorator = Callable[[Callable[..., None]], Callable[..., None]]


def options(*parts: Decorator) -> Decorator:
    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        for option in reversed(parts):
            command = option(command)
        return command

    return decorate


def value(name: str, metavar: str, text: str) -> Decorator:
    return click.option(name, metavar=metavar, help=text)


def switch(name: str, text: str) -> Decorator:
    return click.option(name, is_flag=True, default=None, help=text)


output_option = click.option(
    "-o", "--output", required=True, metavar="OUT", help="Folder or URL for the results."
)
data_options = options(
    value("--array", "NAME", "The array to take from a Zarr group or an HDF5 file."),
    value("--columns", "A,B,...|:N", "One vector column, several numeric ones, or features by position."),
    value("--feature-dim", "DIM", "Cube: the dimension that holds the features."),
    value("--variables", "A,B,...", "Cube: the variables that are the features."),
    value("--weights", "NAME|PATH", "A column, array or file of row weights."),
    value("--ids", "NAME|PATH", "A column, array or file of ids, carried into the labels."),
    value("--keep", "A,B,...", "Columns of the input to carry into the output, such as text."),
    value("--nodata", "VALUE", "A stored value that means missing."),
    switch("--decode/--no-decode", "Whether to apply an array's scale, offset and no-data attributes."),
    value("--nan-policy", "raise|omit", "Refuse rows with NaN or no-data, or label them -1."),
)
worker_options = options(
    value("--backend", "auto|cpu|cuda", "Where to compute.  [default: auto]"),
    value("--cluster", "FILE", "Start the cluster that this YAML file describes."),
    value("--scheduler", "ADDRESS", "Use a running Dask cluster."),
    value("--workers", "N", "Workers to start on this machine."),
    value("--memory-limit", "SIZE", "Host memory for each of them, such as 8GB."),
)
run_options = options(
    switch("--resume", "Continue from a checkpoint if there is one, and keep a complete run."),
    switch("--overwrite", "Replace an existing result, once the new one is whole."),
    switch("--dry-run", "Print the block layout and the memory plan, and write nothing."),
)


class OneInput(click.Command):
    """Explains a glob that the shell has expanded, where click would list every file."""

    allow_extra_args = True

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if extra := super().parse_args(ctx, args):
            ctx.fail(f"{extra[0]!r} is one argument too many; for shards, give their folder or a quoted glob")
        return []


def carry_out(name: str, flags: Mapping[str, Flag]) -> None:
    """Run one of ``daskkm.commands.COMMANDS``."""
    with stoppable():
        from daskkm.commands import find_command
        from daskkm.commands.frame import execute
        from daskkm.job import job_from_flags

        execute(name, job_from_flags(find_command(name).job_kind, flags))


@contextmanager
def stoppable() -> Iterator[None]:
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
        fail(1, f"stopped by {stop}", stop)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _say(kind: str, message: object) -> None:
    click.echo(f"daskkm: {kind}: {' '.join(str(message).splitlines())}", err=True)


def fail(status: int, message: object, error: BaseException | None = None) -> NoReturn:
    _say("error", "; ".join([str(message), *getattr(error, "__notes__", [])]))
    sys.exit(status)
