"""What ``fit`` and ``predict`` share: the last pass, in which the workers write the labels."""

from __future__ import annotations

from daskkm.commands.frame import CommandRun
from daskkm.engine import BaseEngine
from daskkm.files.locations import write_atomic
from daskkm.fitting.summary import cluster_table
from daskkm.inputs.dataset import Dataset
from daskkm.job import LabelJob
from daskkm.outputs.labels import create_label_writer, label_writer_kind, parquet_bytes
from daskkm.outputs.model import Model
from daskkm.passes.labelling import Labelling, writing_footprint
from daskkm.protocols.passes import Footprint
from daskkm.report.run import render_run
from daskkm.report.sample import Sampler

RESULTS = ("labels.zarr", "labels.parquet", "labels.tif", "clusters.parquet", "report.html")
_KEPT_VALUE_BYTES = 128  # a guess, as the length of text is known only once it is read


def check_labels(job: LabelJob, dataset: Dataset, top: int = 0) -> None:
    label_writer_kind(job.label_format).check(dataset, top)


def output_footprint(dataset: Dataset, n_clusters: int, top: int = 0) -> Footprint:
    kept_bytes = _KEPT_VALUE_BYTES * (len(dataset.row_columns.schema) - 1)
    return writing_footprint(n_clusters, top) + Footprint(per_thread=lambda _, rows: rows * kept_bytes)


class LabelOutputs:
    """The labels, clusters.parquet and the report. ``writer`` and ``observer`` go to the labelling pass."""

    def __init__(
        self, run: CommandRun, job: LabelJob, dataset: Dataset, engine: BaseEngine, top: int = 0
    ) -> None:
        self._run, self._dataset = run, dataset
        self.writer = create_label_writer(run.begin(), dataset, engine.block_edges, job.label_format, top)
        self.observer = Sampler.for_dataset(dataset, engine.shape)

    def finish(self, model: Model, labelling: Labelling) -> str:
        """Complete the files and the record. Returns what the closing line says of omitted rows."""
        run, dataset = self._run, self._dataset
        self.writer.finish(len(model.centers))
        clusters = cluster_table(model, labelling, dataset.feature_names)
        write_atomic(run.begin() / "clusters.parquet", parquet_bytes(clusters))
        run.report(lambda record: render_run(record, model, labelling, dataset))
        run.record |= {"inertia": float(labelling.inertia), "omitted_rows": int(labelling.n_omitted)}
        return f"; {labelling.n_omitted:,} row(s) omitted" if labelling.n_omitted else ""
