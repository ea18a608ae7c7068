"""``daskkm predict``."""

from __future__ import annotations

from daskkm import fitting
from daskkm.commands.execution import Command, CommandRun
from daskkm.commands.label_outputs import RESULTS, LabelOutputs, check_labels, output_footprint
from daskkm.commands.models import describe_model, open_model_and_input
from daskkm.commands.record import describe_data
from daskkm.fitting.prediction import check_top
from daskkm.job import PredictJob


class PredictCommand(Command):
    job_kind = PredictJob
    results = RESULTS

    def __init__(self, job: PredictJob) -> None:
        self._job = job
        self._model, self._dataset, self.inputs = open_model_and_input(job, job.model, job.metric)
        if job.top:
            check_top("top", job.top, self._model)
        check_labels(job, self._dataset, job.top or 0)
        self.request = describe_data(job, self._dataset, describe_model(self._model, job) | {"top": job.top})

    def carry_out(self, run: CommandRun) -> str:
        dataset, model, top = self._dataset, self._model, self._job.top or 0
        footprint = output_footprint(dataset, len(model.centers), top)
        with (
            run.engine_for(dataset, model, labelling=footprint) as engine,
            LabelOutputs(run, self._job, dataset, engine, top) as outputs,
        ):
            labelling = fitting.label(
                engine,
                dataset,
                model,
                nan_policy=self._job.nan_policy,
                on_progress=run.on_event,
                open_writer=outputs.open_writer,
                observer=outputs.observer,
                top=top,
            )
            return f"inertia {labelling.inertia:.7g}{outputs.finish(model, labelling)}"
