"""What every command that writes a result goes through: refusals, workers, staging, and run.json last."""

from __future__ import annotations

import json
import re
import secrets
import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, ClassVar

from daskkm.commands import find_command
from daskkm.commands.progress import Display, plain_console
from daskkm.commands.record import (
    Record,
    describe_engine,
    difference_from,
    new_record,
    record_bytes,
    versions,
)
from daskkm.commands.workers import Workers
from daskkm.engine import BaseEngine, Stats
from daskkm.errors import InputError
from daskkm.files.locations import Location, redact, write_atomic
from daskkm.fitting import Parameters, Progress, open_engine_for
from daskkm.inputs.dataset import open_data
from daskkm.inputs.opened import Dataset
from daskkm.job import INPUT_KEYS, DataJob, Job
from daskkm.outputs.folder import RECORD, OutputFolder, TakenOverError
from daskkm.outputs.model import Model
from daskkm.protocols.passes import Footprint

if TYPE_CHECKING:
    from distributed import Client

_REQUEST = "request.json"


class Command(ABC):
    """One command. Its constructor opens the inputs and makes each refusal that needs no worker."""

    job_kind: ClassVar[type[Job]]
    results: Sequence[str]  # the names that it writes in the output folder
    inputs: Sequence[Location]  # what it reads, which the output must not overlap
    request: Record  # ``parameters``, and ``input`` with a ``fingerprint``: what tells one job from another

    @abstractmethod
    def __init__(self, job: Job) -> None: ...

    @abstractmethod
    def carry_out(self, run: CommandRun) -> str:
        """Write the results, in ``run.begin()`` or for ``publish_from_scratch``. Returns a short outcome."""


class _DryRunOver(Exception):
    pass


class CommandRun:
    """What a command works with. It adds its own fields to ``record``, which becomes run.json."""

    def __init__(self, job: Job, record: Record, folder: OutputFolder, began: float) -> None:
        self.job, self.record, self.folder = job, record, folder
        self.console = plain_console()
        self.display = Display(self.console)
        self.client: Client | None = None  # None: this process's threads compute
        self.stats = Stats()  # of the engines that have closed
        self._request = dict(record)
        self._began = began
        self._starting_seconds = 0.0
        self._staging: Location | None = None
        self._render: Callable[[Record], str] | None = None

    def engine_for(
        self,
        dataset: Dataset,
        task: Parameters | Model,
        passes: Sequence[Footprint] = (),
        labelling: Footprint | None = None,
    ) -> AbstractContextManager[BaseEngine]:
        """An engine for a fit or a prediction, with the memory of further ``passes`` and of label writers."""
        engine = open_engine_for(
            dataset,
            task,
            backend=self.job.backend,
            passes=passes,
            labelling=labelling or Footprint(),
            client=self.client,
        )
        return self.watching(engine, dataset)

    @contextmanager
    def watching(self, engine: BaseEngine, dataset: Dataset | None = None) -> Iterator[BaseEngine]:
        """Show an engine's progress, record what it cost, and close it. A dry run prints its plan."""
        with engine:
            n_rows = engine.shape[0]
            if dataset is not None and "absent_chunks" not in self.record:
                self._introduce(dataset, engine)
            if self.job.dry_run:
                self.console.print(str(engine.plan))

            def on_rows(done: int) -> None:
                self.display.on_rows(done)
                if done >= n_rows:
                    self.check_claim()

            self.display.expect(n_rows, engine.row_bytes)
            engine.on_progress = on_rows
            yield engine
            if "plan" not in self.record:
                self.record |= describe_engine(engine)
            elif dataset is not None:
                self._add_rows(engine.describe()["workers"])
        self.stats.add(engine.stats)

    def _add_rows(self, workers: list[Record]) -> None:
        known = {worker["name"]: worker for worker in self.record["workers"]}
        for worker in workers:
            known.setdefault(worker["name"], worker | {"rows": 0})["rows"] += worker["rows"]
        self.record["workers"] = list(known.values())

    def _introduce(self, dataset: Dataset, engine: BaseEngine) -> None:
        self.record["absent_chunks"] = dataset.absent._asdict()
        self.console.print(
            f"{dataset.description}: {engine.shape[0]:,} rows x {engine.shape[1]:,} {engine.dtype}, "
            f"on the {engine.backend_name} back end"
        )

    def begin(self) -> Location:
        """The staging folder. The first call ends a dry run, and displaces any other run in the output.

        So call it late: after the engine has opened, and whatever else can refuse the job.
        """
        if self.job.dry_run:
            raise _DryRunOver
        if self._staging is None:
            self._starting_seconds = time.monotonic() - self._began
            self._staging = self.folder.begin()
        return self._staging

    def scratch(self) -> Location:
        """A folder that outlives a failure. If it holds files, this very job wrote them and is resuming."""
        self.begin()
        if not (self.folder.scratch / _REQUEST).exists():
            self.folder.scratch.make_folder()
            write_atomic(self.folder.scratch / _REQUEST, record_bytes(self._request))
        return self.folder.scratch

    def publish_from_scratch(
        self, name: str, source: Location, files: Mapping[str, str] | None = None
    ) -> None:
        """Make ``source``, a file or folder below ``scratch()``, the result ``name`` when the command ends.

        If that is cut short, a resumed run finds ``source`` whole. ``files`` is as in ``OutputFolder.adopt``.
        """
        places = [source, *source.ancestors()]
        depth = [each.path for each in places].index(self.folder.scratch.path)
        self.folder.adopt(name, "/".join(each.name for each in reversed(places[:depth])), files)

    def seed(self) -> int:
        """The request's seed, or that of the run being resumed, or a new one. Call it before ``scratch``."""
        parameters, earlier = self.record["parameters"], self.folder.scratch / _REQUEST
        if parameters["seed"] is None and self.job.resume and earlier.exists():
            parameters["seed"] = json.loads(earlier.read_bytes())["parameters"].get("seed")
        if parameters["seed"] is None:
            parameters["seed"] = secrets.randbelow(2**31)
        return parameters["seed"]

    def phase(self, name: str, detail: str = "") -> None:
        self.check_claim()
        self.display.phase(name, detail)

    def on_event(self, event: Progress) -> None:
        """The listener for a fit or a prediction."""
        self.check_claim()
        self.display.on_event(event)

    def check_claim(self) -> None:
        if self._staging is not None:
            self.folder.check_claim()

    def report(self, render: Callable[[Record], str]) -> None:
        """Have report.html rendered from the finished record. A failure of that is only a warning."""
        self._render = render

    def _publish(self, warned: list[str]) -> None:
        staging = self.begin()
        self.display.charge_phase()
        costs = ("passes", "bytes_read", "bytes_moved", "workers_lost")
        self.record |= {name: getattr(self.stats, name) for name in costs} | {
            "finished": datetime.now(UTC).isoformat(timespec="seconds"),
            "versions": versions(),
            "warnings": warned,
            "seconds": {
                "total": time.monotonic() - self._began,
                "phases": {"starting": self._starting_seconds, **self.display.phase_seconds},
                "work": self.stats.seconds,
            },
        }
        if self._render is not None:
            try:
                page = self._render(self.record)
            except Exception as error:  # the results took far longer, and do not depend on it
                message = f"report.html could not be made: {type(error).__name__}: {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
            else:
                write_atomic(staging / "report.html", page.encode(errors="replace"))
        self.record["files"] = self.folder.new_results()
        self.folder.publish(record_bytes(self.record))

    @contextmanager
    def _clearing_up(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self._staging is None:
                raise
            try:
                with suppress(OSError):
                    self.folder.check_claim()  # a takeover is the cause of whatever then went wrong
                    self._keep_progress(error)
            except TakenOverError as takeover:
                self.folder.clear_after_takeover()
                raise takeover from None
            finally:
                self.folder.abandon()
            raise

    def _keep_progress(self, error: BaseException) -> None:
        folder = self.folder
        if folder.scratch.exists() and not any(entry.key != _REQUEST for entry in folder.scratch.listing()):
            folder.scratch.remove()
        for kept in (folder.checkpoint, folder.scratch):
            if kept.exists():
                error.add_note(f"pass --resume to continue from {kept}")
                return


def execute(name: str, job: Job, workers: Workers) -> Record | None:
    """Returns the content of run.json, or None after a dry run."""
    began = time.monotonic()
    with _recorded_warnings() as warned:
        job = job.model_copy(update={"backend": workers.backend})
        command = find_command(name)(job)
        record, output = new_record(name, command.request), job.locate(job.output)
        folder = _output_folder(job, command, record)
        if folder is None:
            plain_console().print(f"{output} already holds this job's complete result")
            return None if job.dry_run else json.loads((output / RECORD).read_bytes())
        if not job.dry_run:
            folder.check_writable()
        run = CommandRun(job, record, folder, began)
        with run._clearing_up(), workers.serving(run.console, run.display.on_compiling) as run.client:
            try:
                with run.display:
                    outcome = command.carry_out(run)
                run._publish(warned)
            except _DryRunOver:
                return None
        written = "results and report.html" if "report.html" in record["files"] else "results"
        run.console.print(f"done in {record['seconds']['total']:.1f} s: {outcome}\n{written} are in {output}")
        return json.loads(record_bytes(record))


def open_input(job: DataJob, **replaced: Any) -> Dataset:
    """The rows that a job's data flags select."""
    options = job.model_dump(include={*INPUT_KEYS, "storage_options"}) | replaced
    if options.pop("no_ids"):
        options["ids"] = False
    positions = re.fullmatch(r"(-?\d+)?:(-?\d+)?(?::(-?\d+)?)?", ",".join(job.columns or ()))
    try:
        return open_data(job.input, **options)
    except InputError:
        if positions is None:
            raise
    # Only now, since a column may be called "12:30".
    options["columns"] = slice(*(part and int(part) for part in positions.groups()))
    return open_data(job.input, **options)


def _output_folder(job: Job, command: Command, request: Record) -> OutputFolder | None:
    """Where to write; None if this job is being resumed and has nothing left to do."""
    location = job.locate(job.output)
    if job.resume:
        found = OutputFolder(location, inputs=command.inputs, overwrite=True)
        is_unfinished = found.checkpoint.exists() or found.scratch.exists()
        if found.is_complete and not (job.overwrite and is_unfinished):
            difference = difference_from(request, location / RECORD, command.inputs)
            if difference is None:
                return None
            if not job.overwrite:
                raise InputError(
                    f"{location} holds another job's result: {difference}; pass --overwrite to replace it"
                )
        if (found.scratch / _REQUEST).exists() and (
            difference := difference_from(request, found.scratch / _REQUEST, command.inputs)
        ):
            raise InputError(
                f"{location} holds another job's unfinished run: {difference}; "
                "pass --overwrite without --resume to start anew"
            )
    return OutputFolder(
        location, inputs=command.inputs, results=command.results, overwrite=job.overwrite, resume=job.resume
    )


@contextmanager
def _recorded_warnings() -> Iterator[list[str]]:
    """Show each warning once, and keep its text for run.json."""
    warned: list[str] = []
    show = warnings.showwarning

    def keep_and_show(message: Warning | str, *details: object) -> None:
        if (text := redact(str(message))) not in warned:  # each fit of a sweep would repeat it
            warned.append(text)
            show(message, *details)  # type: ignore[arg-type]

    with warnings.catch_warnings():
        warnings.showwarning = keep_and_show  # type: ignore[assignment]
        yield warned
