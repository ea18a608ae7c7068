"""``daskkm fit``."""

from __future__ import annotations

from dataclasses import fields, replace
from typing import Any

import numpy as np

from daskkm import fitting
from daskkm.commands.curation.results import Exclusion
from daskkm.commands.execution import Command, CommandRun, open_input
from daskkm.commands.label_outputs import RESULTS, LabelOutputs, check_labels, output_footprint
from daskkm.commands.models import open_model_and_input
from daskkm.commands.record import describe_data, digest
from daskkm.engine import BaseEngine
from daskkm.errors import InputError
from daskkm.files.locations import Location, write_atomic
from daskkm.fitting import Parameters
from daskkm.fitting.planning import check_init_shape
from daskkm.fitting.prediction import locating_bad_rows
from daskkm.fitting.state import identity_of
from daskkm.inputs.dataset import open_data
from daskkm.inputs.paths import path_exists
from daskkm.job import FitJob, FitOptions
from daskkm.outputs.checkpoint import read_checkpoint
from daskkm.outputs.folder import RECORD
from daskkm.outputs.model import Model, centers_bytes, save_model
from daskkm.passes.checks import Check
from daskkm.protocols import Preparation
from daskkm.seeding import METHODS


def parameters_of(job: FitOptions, **replaced: Any) -> Parameters:
    """A job's keys have the names of the parameters. One that is not given has the parameter's default."""
    given = job.model_dump(include={field.name for field in fields(Parameters)}, exclude_none=True)
    return Parameters(**given | replaced)


def with_nan_policy(model: Model, nan_policy: str) -> Model:
    """A fit with excluded rows ran under "omit". Its predictions follow the user's own policy."""
    return replace(model, parameters=model.parameters | {"nan_policy": nan_policy})


class FitCommand(Command):
    job_kind = FitJob
    results = ("model.npz", "centers.npy", *RESULTS)

    def __init__(self, job: FitJob) -> None:
        self._job = job
        self._earlier: Model | None = None  # of a warm start
        file = None if job.init is None or job.init in METHODS else job.locate(job.init)
        if file is None:
            if job.n_clusters is None:
                raise InputError("the number of clusters is missing: give -k, or n_clusters in a job file")
            self._dataset = open_input(job)
            self._parameters, self.inputs = parameters_of(job), self._dataset.locations
        elif not path_exists(file):
            raise InputError(f"init must be one of {', '.join(METHODS)}, or a file; there is no {file}")
        elif file.name.lower().endswith(".npz") or (
            not file.stat() and any((file / name).exists() for name in ("model.npz", RECORD))
        ):
            self._start_from_model(job.init or "")
        else:
            self._start_from_centers(file)
        fitting.check_fit(self._dataset.values, self._parameters)
        check_labels(job, self._dataset)
        described = self._parameters.to_json()
        if isinstance(init := self._parameters.init, np.ndarray):
            kind = "array" if self._earlier is None else "model"
            described["init"] = f"{kind} {digest(init.astype(np.float64).tobytes())}"
        request = describe_data(job, self._dataset, described)
        self._exclusion = Exclusion.open(job, job.exclude, request["input"], self._dataset.row_columns)
        self.request = self._exclusion.added_to(request)
        self.inputs = [*self.inputs, *self._exclusion.folders]
        self._nan_policy = self._parameters.nan_policy
        self._dataset, self._parameters = self._exclusion.applied_to(self._dataset, self._parameters)

    def _start_from_centers(self, file: Location) -> None:
        self._dataset = open_input(self._job)
        centers = open_data(file).values
        n_clusters = self._job.n_clusters or centers.shape[0]
        check_init_shape(centers, n_clusters, self._dataset.n_features)
        self._parameters = parameters_of(self._job, init=centers.read(0, n_clusters), n_clusters=n_clusters)
        self.inputs = [*self._dataset.locations, file]

    def _start_from_model(self, path: str) -> None:
        """The model also gives defaults for preparing, bounds and levels. Its centres go into input units."""
        job = self._job
        model, self._dataset, self.inputs = open_model_and_input(job, path)
        if job.n_clusters not in (None, len(model.centers)):
            raise InputError(f"the model {path} has {len(model.centers)} clusters, not {job.n_clusters}")
        inherited = {
            name: getattr(model, name)
            for name in ("metric", "standardize", "nan_policy")
            if getattr(job, name) is None
        }
        inherited |= {
            name: model.parameters.get(name) for name in ("balance", "levels") if getattr(job, name) is None
        }
        centers = model.in_input_units(model.centers)
        self._earlier = model
        self._parameters = parameters_of(job, init=centers, n_clusters=len(centers), **inherited)

    def _standardised_start(self, run: CommandRun, engine: BaseEngine) -> Parameters:
        """A warm start's centres in the units of the new rows, whose means and scales have moved."""
        parameters = self._parameters
        run.phase("checking")
        with locating_bad_rows(self._dataset):
            found = engine.reduce(Check(Preparation(self._dataset.nodata), parameters.nan_policy == "omit"))
        if not found.weight:
            return parameters  # the fit says why there are no usable rows
        return replace(parameters, init=(parameters.init - found.mean) / found.scales)

    def carry_out(self, run: CommandRun) -> str:
        dataset, parameters, checkpoint = self._dataset, self._parameters, run.folder.checkpoint
        labelling = output_footprint(dataset, parameters.n_clusters)
        with run.engine_for(dataset, parameters, labelling=labelling) as engine:
            if self._earlier is not None and parameters.standardize and not self._job.dry_run:
                parameters = self._standardised_start(run, engine)
            # Another fit's checkpoint is refused now, since that fit may still be running.
            if self._job.resume and read_checkpoint(
                checkpoint, identity_of(engine, dataset, parameters), dataset.locations
            ):
                run.console.print(f"resuming from {checkpoint}")
            with LabelOutputs(
                run, self._job, dataset, engine, selection=self._exclusion.selection
            ) as outputs:
                run.display.expect_fit(parameters.sample_rows(engine.shape[0]), parameters.n_restarts)
                fit = fitting.fit(
                    engine,
                    dataset,
                    parameters,
                    checkpoint=checkpoint,
                    on_progress=run.on_event,
                    open_writer=outputs.open_writer,
                    observer=outputs.observer,
                )
                model = with_nan_policy(fit.model, self._nan_policy)
                if fit.balance:
                    run.record["balance"] = fit.balance
                omitted = outputs.finish(model, fit.labelling)
        save_model(model, run.begin() / "model.npz")
        write_atomic(run.begin() / "centers.npy", centers_bytes(model))
        run.record["parameters"]["seed"] = fit.seed
        run.record |= {
            "init_method": model.init_method,
            "n_iter": model.n_iter,
            "converged": model.converged,
            "resumed": fit.resumed,
            "history": model.history,
        }
        ending = "converged" if model.converged else "as --max-iter allows"
        return f"inertia {model.inertia:.7g} after {model.n_iter} iteration(s), {ending}{omitted}"
