"""``daskkm fit``."""

from __future__ import annotations

import numpy as np

from daskkm import fitting
from daskkm.commands.frame import Command, CommandRun, open_input
from daskkm.commands.labelling import RESULTS, LabelOutputs
from daskkm.commands.record import describe_data, digest
from daskkm.errors import InputError
from daskkm.fitting import Parameters
from daskkm.fitting.planning import check_init_shape
from daskkm.fitting.state import identity_of
from daskkm.inputs.dataset import open_data
from daskkm.inputs.paths import path_exists
from daskkm.job import FitJob
from daskkm.outputs.checkpoint import read_checkpoint
from daskkm.outputs.model import save_model
from daskkm.seeding import METHODS


class FitCommand(Command):
    job_kind = FitJob
    results = ("model.npz", *RESULTS)

    def __init__(self, job: FitJob) -> None:
        self._job = job
        self._dataset = dataset = open_input(job)
        self.inputs = list(dataset.locations)
        init: str | np.ndarray = job.init
        if job.init not in METHODS:
            file = job.locate(job.init)
            if not path_exists(file):
                raise InputError(f"init must be one of {', '.join(METHODS)}, or a file; there is no {file}")
            centers = open_data(file).values
            check_init_shape(centers, job.n_clusters, dataset.n_features)
            init = centers.read(0, job.n_clusters)
            self.inputs.append(file)
        same_names = {
            "n_clusters",
            "n_init",
            "max_iter",
            "tol",
            "seed",
            "metric",
            "standardize",
            "sample_size",
        }
        self._parameters = Parameters(
            init=init, nan_policy=job.nan_policy or "raise", **job.model_dump(include=same_names)
        )
        fitting.check_fit(dataset.values, self._parameters)
        described = self._parameters.to_json()
        if isinstance(init, np.ndarray):
            described["init"] += f" {digest(init.astype(np.float64).tobytes())}"
        self.request = describe_data(job, dataset, described)

    def carry_out(self, run: CommandRun) -> str:
        dataset, parameters, checkpoint = self._dataset, self._parameters, run.folder.checkpoint
        with run.engine_for(dataset, parameters) as engine:
            # Another fit's checkpoint is refused now, since that fit may still be running.
            if self._job.resume and read_checkpoint(checkpoint, identity_of(engine, dataset, parameters)):
                run.console.print(f"resuming from {checkpoint}")
            outputs = LabelOutputs(run, self._job, dataset, engine)
            n_rows, n_features = engine.shape
            run.display.expect(
                n_rows,
                n_features * engine.dtype.itemsize,
                parameters.sample_rows(n_rows),
                parameters.n_restarts,
            )
            fit = fitting.fit(
                engine,
                dataset,
                parameters,
                checkpoint=checkpoint,
                on_progress=run.on_event,
                write=outputs.writer.write,
                observer=outputs.observer,
            )
            model = fit.model
            omitted = outputs.finish(model, fit.labelling)
        save_model(model, run.begin() / "model.npz")
        run.record["parameters"]["seed"] = fit.seed
        run.record |= {
            "n_iter": model.n_iter,
            "converged": model.converged,
            "resumed": fit.resumed,
            "history": model.history,
        }
        ending = "converged" if model.converged else "not converged"
        return f"inertia {model.inertia:.7g} after {model.n_iter} iteration(s), {ending}{omitted}"
