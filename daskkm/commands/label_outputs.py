"""What ``fit`` and ``predict`` share: the last pass, in which the workers write the labels."""

from __future__ import annotations

import uuid
from contextlib import suppress
from typing import Self

from daskkm.commands.execution import CommandRun
from daskkm.commands.receipts import ReceiptFiles
from daskkm.commands.record import digest
from daskkm.curation.selection import Selection
from daskkm.engine import BaseEngine
from daskkm.errors import InputError, StoreError
from daskkm.files.locations import Location, write_atomic
from daskkm.fitting.summary import cluster_table
from daskkm.inputs.opened import Dataset
from daskkm.job import LabelJob
from daskkm.outputs.labels import create_label_writer, label_writer_kind, parquet_bytes
from daskkm.outputs.model import Model
from daskkm.passes.labelling import Labelling, Receipts, Writer, writing_footprint
from daskkm.protocols.passes import Footprint
from daskkm.report.features import Feature, describe_features, omissions
from daskkm.report.run import render_run
from daskkm.report.sample import Sampler, feature_titles, join_samples

RESULTS = ("labels.zarr", "labels.parquet", "labels.tif", "clusters.parquet", "report.html")
_KEPT_COPIES = 4  # as they are read, joined, encoded and written


def check_labels(job: LabelJob, dataset: Dataset, top: int = 0) -> None:
    label_writer_kind(job.label_format).check(dataset, top)


def output_footprint(dataset: Dataset, n_clusters: int, top: int = 0) -> Footprint:
    row_bytes, held_bytes = dataset.row_columns.memory(dataset.values.shape[0])
    kept = Footprint(host_per_thread=held_bytes, side_per_row=_KEPT_COPIES * row_bytes)
    return writing_footprint(n_clusters, top) + kept


class LabelOutputs:
    """The labels, clusters.parquet and the report. Labels grow in the scratch folder, for ``--resume``."""

    def __init__(
        self,
        run: CommandRun,
        job: LabelJob,
        dataset: Dataset,
        engine: BaseEngine,
        top: int = 0,
        selection: Selection | None = None,
    ) -> None:
        run.begin()
        self._run, self._format, self._dataset, self._top = run, job.label_format, dataset, top
        self._edges = engine.block_edges
        self.observer = Sampler.for_dataset(dataset, engine.shape, selection)
        self._folder: Location | None = None

    def open_writer(self) -> tuple[Writer, Receipts]:
        scratch, stem = self._run.scratch(), f"labels-{digest(self._edges.tobytes())[:12]}-"
        # A name of its own, so that the workers of a run that this one has displaced cannot write here.
        name = next((name for name in scratch.names() if name.startswith(stem)), stem + uuid.uuid4().hex[:12])
        self._folder = scratch / name
        self._writer = create_label_writer(self._folder, self._dataset, self._edges, self._format, self._top)
        (receipts := self._folder / "receipts").make_folder()
        if n_done := sum(name.endswith(".npz") for name in receipts.names()):
            self._run.console.print(f"resuming with {n_done:,} of {len(self._edges) - 1:,} blocks labelled")
        return self._writer.write, ReceiptFiles(receipts, self._writer)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Labels of refused data are of no use, and would only stand in the way of the corrected data."""
        is_refused = isinstance(error, InputError) and not isinstance(
            error, StoreError
        )  # a store may come back
        if self._folder and error and (is_refused or not (self._folder / "receipts").names()):
            with suppress(OSError):
                self._folder.remove()

    def finish(self, model: Model, labelling: Labelling) -> str:
        """Complete the files and the record. Returns what the closing line says of omitted rows."""
        run, dataset = self._run, self._dataset
        self._writer.finish(len(model.centers))
        run.publish_from_scratch(self._writer.name, self._writer.location)
        clusters = cluster_table(model, labelling, dataset.feature_names)
        write_atomic(run.begin() / "clusters.parquet", parquet_bytes(clusters))
        run.report(lambda record: render_run(record, model, labelling, dataset))
        run.record["inertia"] = float(labelling.inertia)
        record_omissions(run, model, labelling, dataset)
        excluded = f", {count:,} of them excluded" if (count := run.record["excluded_rows"]) else ""
        return f"; {labelling.n_omitted:,} row(s) omitted{excluded}" if labelling.n_omitted else ""


def record_omissions(run: CommandRun, model: Model, labelling: Labelling, dataset: Dataset) -> list[Feature]:
    """From a labelling that a ``Sampler`` observed. Returns the named features."""
    sample = join_samples(labelling.observed, dataset.values.shape)
    features = describe_features(sample.profile, model, feature_titles(dataset))
    run.record |= {
        "omitted_rows": int(labelling.n_omitted),
        "excluded_rows": sample.n_excluded,
        "omitted_by_feature": omissions(features),
    }
    return features
