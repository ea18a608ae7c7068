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

Flag = str | tuple[str, ...] | bool | None
Decorator = Callable[[Callable[..., None]], Callable[..., None]]


def options(*parts: Decorator) -> Decorator:
    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        for option in reversed(parts):
            command = option(command)
        return command

    return decorate


def _once(context: click.Context, parameter: click.Parameter, given: tuple[str | bool, ...]) -> Flag:
    """click would let the last of them win without a word."""
    if len(set(given)) > 1:
        raise click.UsageError(f"{max(parameter.opts, key=len)} is given more than once")
    return given[0] if given else None


def _joined(context: click.Context, parameter: click.Parameter, given: tuple[str, ...]) -> Flag:
    return ",".join(given) if given else None


def _paths(context: click.Context, parameter: click.Parameter, given: tuple[str, ...]) -> Flag:
    return given[0] if len(given) == 1 else given or None


def value(names: str, metavar: str, text: str, required: bool = False) -> Decorator:
    """If ``metavar`` shows a list, the lists of a repeated flag add up."""
    callback = _joined if ",..." in metavar else _paths if metavar.endswith("...") else _once
    return click.option(
        *names.split(), metavar=metavar, help=text, required=required, multiple=True, callback=callback
    )


def switch(name: str, text: str) -> Decorator:
    return click.option(name, is_flag=True, default=(), multiple=True, callback=_once, help=text)


input_argument = click.argument("input", nargs=-1, required=True, callback=_paths)
output_option = value("-o --output", "OUT", "Folder or URL for the results.", required=True)
exclude_option = value("--exclude", "DEDUP_OUT...", "Omit the duplicates that dedup found. Repeatable.")
data_options = options(
    value("--array", "NAME", "The array to take from a file or group that holds several."),
    value("--columns", "A,B,...|:N", "One vector column, several numeric ones, or features by position."),
    value("--feature-dim", "DIM", "Cube: the dimension that holds the features."),
    value("--variables", "A,B,...", "Cube: the variables that are the features."),
    value("--weights", "NAME|PATH", "A column, array or file of row weights."),
    value("--ids", "NAME|PATH", "A column, array or file of ids, carried into the labels."),
    switch("--no-ids", "Number the rows, even if the input has a column called id."),
    value("--keep", "A,B,...", "Columns of the input to carry into the output, such as text."),
    value("--metadata", "PATH...", "A table beside the input, row for row, for --ids, --weights and --keep."),
    value("--nodata", "VALUE", "A stored value that means missing."),
    switch("--decode/--no-decode", "Whether to apply an array's scale, offset and no-data attributes."),
    value("--nan-policy", "raise|omit", "Refuse rows with NaN or no-data, or label them -1."),
    value("--absent", "fill|omit", "What rows in chunks that were never written are.  [default: refused]"),
    value("--delimiter", "CHARACTER", "Text: what separates the cells.  [default: found out]"),
    value("--decimal", ".|,", "Text: the decimal mark.  [default: .]"),
    switch("--header/--no-header", "Text: whether the first row holds names.  [default: found out]"),
    value("--skip-rows", "N", "Text: lines to pass over at the top, such as a title."),
    value("--encoding", "NAME", "Text: such as cp1252 or utf-16.  [default: utf-8]"),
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


def carry_out(name: str, flags: Mapping[str, Flag]) -> None:
    """Run one of ``daskkm.commands.COMMANDS``."""
    with stoppable():
        from daskkm.commands import find_command
        from daskkm.commands.execution import execute
        from daskkm.commands.workers import Workers
        from daskkm.job import job_from_flags

        job = job_from_flags(find_command(name).job_kind, flags)
        with Workers.asked_for(job) as workers:
            execute(name, job, workers)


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
