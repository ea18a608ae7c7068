"""Carries out a fit or a prediction: the cheap refusals, then the cluster, the passes and the outputs."""

from __future__ import annotations

import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from rich.console import Console

from daskkm import fitting
from daskkm.commands.progress import Display, plain_console
from daskkm.commands.record import describe_outcome, describe_request, difference_from, record_bytes
from daskkm.commands.workers import checked_cluster, started_workers
from daskkm.engine import BaseEngine
from daskkm.errors import InputError
from daskkm.files.locations import Location, redact, write_atomic
from daskkm.fitting import Parameters
from daskkm.fitting.planning import check_init_shape
from daskkm.inputs.dataset import Dataset, open_data
from daskkm.inputs.paths import path_exists
from daskkm.job import FitJob, PredictJob
from daskkm.outputs.folder import RECORD, OutputFolder
from daskkm.outputs.labels import check_label_format, create_label_writer
from daskkm.outputs.model import Model, read_model, save_model
from daskkm.passes.labelling import Labelling
from daskkm.report.page import render_report
from daskkm.report.sample import MapGrid, Sampler, join_samples
from daskkm.seeding import METHODS


@dataclass(frozen=True, eq=False)
class _Result:
    model: Model
    labelling: Labelling
    grid: MapGrid | None
    fields: dict[str, Any]  # for run.json
    phase_seconds: dict[str, float]


def execute(job: FitJob | PredictJob) -> None:
    began = time.monotonic()
    console = plain_console()
    with _recorded_warnings() as warned, ExitStack() as stack:
        cluster = checked_cluster(job)
        check_label_format(job.label_format)
        dataset = _open_input(job)
        task, task_files = _parameters(job, dataset) if isinstance(job, FitJob) else _model(job, dataset)
        request = describe_request(job, dataset, task)
        folder = _output_folder(job, request, [*dataset.locations, *task_files])
        if folder is None:
            console.print(f"{job.locate(job.output)} already holds this job's complete result")
            return
        absent = dataset.survey()
        if absent.count:
            message = (
                f"{absent.count:,} absent chunk(s) read as the fill value; the first is {absent.first_key}"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=1)

        staging = None if job.dry_run else stack.enter_context(_staging(folder))
        client = stack.enter_context(started_workers(cluster, console))
        with fitting.open_engine_for(dataset, task, backend=job.backend, client=client) as engine:
            n_rows, n_features = engine.shape
            console.print(
                f"{dataset.description}: {n_rows:,} rows x {n_features:,} {engine.dtype}, "
                f"on the {engine.backend_name} back end"
            )
            if staging is None:
                console.print(str(engine.plan))
                return
            starting = time.monotonic() - began
            result = _compute(job, dataset, task, engine, folder, staging, console)
            record = request | result.fields | describe_outcome(engine, result.labelling)

        record["absent_chunks"] = absent._asdict()
        record["warnings"] = warned
        record["seconds"] = {
            "total": time.monotonic() - began,
            "phases": {"starting": starting, **result.phase_seconds},
            "work": dict(engine.stats.seconds),
        }
        if isinstance(job, FitJob):
            record["parameters"]["seed"] = result.model.parameters["seed"]
            record["history"] = result.model.history
        _write_results(staging, record, result, dataset)
        folder.publish(record_bytes(record))
        console.print(_summary(record, folder.location))


def _open_input(job: FitJob | PredictJob) -> Dataset:
    options = ("array", "columns", "feature_dim", "variables", "weights", "ids", "nodata", "storage_options")
    return open_data(job.input, **{name: getattr(job, name) for name in options})


def _parameters(job: FitJob, dataset: Dataset) -> tuple[Parameters, list[Location]]:
    """The parameters of a fit, and the files that they come from."""
    init: str | np.ndarray = job.init
    files = []
    if job.init not in METHODS:
        files.append(job.locate(job.init))
        if not path_exists(files[0]):
            raise InputError(f"init must be one of {', '.join(METHODS)}, or a file; there is no {files[0]}")
        centers = open_data(files[0]).values
        check_init_shape(centers, job.n_clusters, dataset.n_features)
        init = centers.read(0, job.n_clusters)
    same_names = {"n_clusters", "n_init", "max_iter", "tol", "seed", "metric", "standardize", "sample_size"}
    parameters = Parameters(
        init=init, nan_policy=job.nan_policy or "raise", **job.model_dump(include=same_names)
    )
    fitting.check_fit(dataset.values, parameters)
    return parameters, files


def _model(job: PredictJob, dataset: Dataset) -> tuple[Model, list[Location]]:
    """The model of a prediction, and its file."""
    location = job.locate(job.model)
    model = read_model(location)
    fitting.check_features(model, dataset.n_features, dataset.feature_names)
    return model, [location if location.stat() else location / "model.npz"]


def _output_folder(
    job: FitJob | PredictJob, request: dict[str, Any], inputs: list[Location]
) -> OutputFolder | None:
    """Where to write; None if this job is being resumed and has nothing left to do."""
    location = job.locate(job.output)
    if job.resume:
        folder = OutputFolder(location, inputs=inputs, overwrite=True)
        if folder.is_complete and not (job.overwrite and folder.checkpoint.exists()):
            difference = difference_from(request, location / RECORD)
            if difference is None:
                return None
            if not job.overwrite:
                raise InputError(
                    f"{location} holds another job's result: {difference}; pass --overwrite to replace it"
                )
    return OutputFolder(location, inputs=inputs, overwrite=job.overwrite, resume=job.resume)


@contextmanager
def _staging(folder: OutputFolder) -> Iterator[Location]:
    try:
        yield folder.begin()
    except BaseException as error:
        folder.abandon()
        with suppress(OSError):
            if folder.checkpoint.exists():
                error.add_note(f"pass --resume to continue from {folder.checkpoint}")
        raise


def _compute(
    job: FitJob | PredictJob,
    dataset: Dataset,
    task: Parameters | Model,
    engine: BaseEngine,
    folder: OutputFolder,
    staging: Location,
    console: Console,
) -> _Result:
    """Run the passes. In the last one the workers write the labels and pick the report's sample."""
    n_rows, n_features = engine.shape
    cube = dataset.cube
    grid = MapGrid(cube.dims, cube.shape) if cube and len(cube.shape) >= 2 else None
    writer = create_label_writer(staging, dataset, engine.block_edges, format=job.label_format)
    fitted_rows, restarts = n_rows, 1
    if isinstance(task, Parameters):
        fitted_rows, restarts = task.sample_rows(n_rows) or n_rows, task.n_restarts
        if folder.checkpoint.exists():
            console.print(f"resuming from {folder.checkpoint}")

    with Display(console, n_rows, n_features * engine.dtype.itemsize, fitted_rows, restarts) as display:
        engine.on_progress = display.on_rows
        hooks: dict[str, Any] = {
            "write": writer.write,
            "observer": Sampler.for_table(engine.shape, grid),
            "on_progress": display.on_event,
        }
        if isinstance(task, Parameters):
            fit = fitting.fit(engine, dataset, task, checkpoint=folder.checkpoint, **hooks)
            model, labelling = fit.model, fit.labelling
            fields = {"n_iter": model.n_iter, "converged": model.converged, "resumed": fit.resumed}
        else:
            model, fields = task, {}
            labelling = fitting.label(engine, dataset, task, nan_policy=job.nan_policy, **hooks)
        writer.finish()
    return _Result(model, labelling, grid, fields, display.phase_seconds)


def _write_results(staging: Location, record: dict[str, Any], result: _Result, dataset: Dataset) -> None:
    if record["command"] == "fit":
        save_model(result.model, staging / "model.npz")
    sample = join_samples(result.labelling.observed, dataset.n_features)
    page = render_report(
        record, result.model, result.labelling.sizes, sample, result.grid, dataset.feature_names
    )
    write_atomic(staging / "report.html", page.encode(errors="replace"))


def _summary(record: dict[str, Any], output: Location) -> str:
    text = f"inertia {record['inertia']:.7g}"
    if record["command"] == "fit":
        ending = "converged" if record["converged"] else "not converged"
        text += f" after {record['n_iter']} iteration(s), {ending}"
    if record["omitted_rows"]:
        text += f"; {record['omitted_rows']:,} row(s) omitted"
    return f"done in {record['seconds']['total']:.1f} s: {text}\nresults and report.html are in {output}"


@contextmanager
def _recorded_warnings() -> Iterator[list[str]]:
    """Show warnings as usual, and keep their text for run.json."""
    warned: list[str] = []
    show = warnings.showwarning

    def keep_and_show(message: Warning | str, *details: Any, **options: Any) -> None:
        warned.append(redact(str(message)))
        show(message, *details, **options)

    with warnings.catch_warnings():
        warnings.showwarning = keep_and_show
        yield warned
