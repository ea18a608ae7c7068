"""``daskkm partition``."""

from __future__ import annotations

from typing import Literal

import numpy as np

from daskkm.commands.curation.results import Exclusion
from daskkm.commands.curation.workspace import CommandWorkspace
from daskkm.commands.execution import Command, CommandRun
from daskkm.commands.models import describe_model, open_model_and_input
from daskkm.commands.record import describe_data
from daskkm.curation.partition import partition
from daskkm.curation.stages import refuse_unusable
from daskkm.job import DataJob, Paths, Text

ROWS = "rows.parquet"


class PartitionJob(DataJob):
    model: Text
    exclude: Paths | None = None
    metric: Literal["euclidean", "cosine"] | None = None


class PartitionCommand(Command):
    job_kind = PartitionJob
    results = (ROWS,)

    def __init__(self, job: PartitionJob) -> None:
        self._job = job
        self._model, self._dataset, self.inputs = open_model_and_input(job, job.model, job.metric)
        refuse_unusable(self._dataset, "partition")
        request = describe_data(job, self._dataset, describe_model(self._model, job))
        exclusion = Exclusion.open(job, job.exclude, request["input"], self._dataset.row_columns)
        self.request, self._selection = exclusion.added_to(request), exclusion.selection
        self.inputs = [*self.inputs, *exclusion.folders]

    def carry_out(self, run: CommandRun) -> str:
        space = CommandWorkspace(run)
        parts, counts = partition(space, self._dataset, self._model, self._job.nan_policy, self._selection)
        run.publish_from_scratch(ROWS, parts.folder, parts.named())
        n_omitted, sizes = int(counts[0]), counts[1:]
        run.record["omitted_rows"] = n_omitted
        omitted = f"; {n_omitted:,} row(s) omitted" if n_omitted else ""
        return (
            f"{sizes.sum():,} row(s) in {np.count_nonzero(sizes):,} cluster(s) "
            f"and {len(parts.files):,} file(s){omitted}"
        )
