"""What ``fit`` and ``predict`` share: the last pass, in which the workers write the labels."""

from __future__ import annotations

from daskkm.commands.frame import CommandRun
from daskkm.commands.record import Record
from daskkm.engine import BaseEngine
from daskkm.inputs.dataset import Dataset
from daskkm.job import LabelJob
from daskkm.outputs.labels import create_label_writer
from daskkm.outputs.model import Model
from daskkm.passes.labelling import Labelling
from daskkm.report.page import render_report
from daskkm.report.sample import MapGrid, Sampler, join_samples

RESULTS = ("labels.zarr", "labels.parquet", "report.html")


class LabelOutputs:
    """The labels and the report. ``writer`` and ``observer`` go to the labelling pass."""

    def __init__(self, run: CommandRun, job: LabelJob, dataset: Dataset, engine: BaseEngine) -> None:
        self._run, self._dataset = run, dataset
        cube = dataset.cube
        self._grid = MapGrid(cube.dims, cube.shape) if cube and len(cube.shape) >= 2 else None
        self.writer = create_label_writer(run.begin(), dataset, engine.block_edges, format=job.label_format)
        self.observer = Sampler.for_table(engine.shape, self._grid)

    def finish(self, model: Model, labelling: Labelling) -> str:
        """Complete the files and the record. Returns what the closing line says of omitted rows."""
        self.writer.finish()
        dataset = self._dataset

        def render(record: Record) -> str:
            sample = join_samples(labelling.observed, dataset.n_features)
            return render_report(record, model, labelling.sizes, sample, self._grid, dataset.feature_names)

        self._run.report(render)
        self._run.record |= {"inertia": float(labelling.inertia), "omitted_rows": int(labelling.n_omitted)}
        return f"; {labelling.n_omitted:,} row(s) omitted" if labelling.n_omitted else ""
