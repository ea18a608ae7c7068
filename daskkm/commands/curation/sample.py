"""``daskkm sample``."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from daskkm.commands.curation.results import CHOSEN, LABELLING, Exclusion, Result
from daskkm.commands.curation.workspace import CommandWorkspace
from daskkm.commands.execution import Command, CommandRun
from daskkm.curation.ranking import Pick
from daskkm.curation.shares import LabelledRows, balanced_sample
from daskkm.errors import InputError
from daskkm.files.digests import digest
from daskkm.files.locations import Location
from daskkm.job import Count, Job, Paths, Text, Whole
from daskkm.protocols import center_dtype

SAMPLE = "sample.parquet"


class SampleJob(Job):
    result: Text
    size: Count
    pick: Pick = "random"
    exclude: Paths | None = None
    seed: Whole | None = None


class SampleCommand(Command):
    job_kind = SampleJob
    results = (SAMPLE, CHOSEN)

    def __init__(self, job: SampleJob) -> None:
        self._job = job
        result = Result.open(job.locate(job.result), LABELLING)
        record, (labels, kept) = result.record, result.labels()
        n_rows = labels.values.shape[0]
        if job.size > n_rows:
            raise InputError(f"size is {job.size:,}, but {result.folder} has only {n_rows:,} rows")
        described = {
            "description": labels.description,
            "rows": n_rows,
            "fingerprint": digest(labels.values.fingerprint(), None),
            "identity": record["input"].get("identity"),
        }
        exclusion = Exclusion.open(job, job.exclude, described, labels.row_columns)
        self._labelled = LabelledRows(
            labels,
            kept,
            record["parameters"]["n_clusters"],
            center_dtype(record["input"]["dtype"]),
            exclusion.selection,
            _read_ancestors(result.folder, record["parameters"].get("levels") or ()),
        )
        self.inputs = [result.folder, *exclusion.folders]
        parameters = job.model_dump(include={"size", "pick", "seed"})
        self.request = exclusion.added_to({"parameters": parameters, "input": described})

    def carry_out(self, run: CommandRun) -> str:
        job = self._job
        sample = balanced_sample(CommandWorkspace(run), self._labelled, job.size, job.pick, job.seed)
        for name, parts in ((SAMPLE, sample.parts), (CHOSEN, sample.marks)):
            run.publish_from_scratch(name, parts.folder, parts.named())
        run.record["parameters"] = run.record["parameters"] | {"seed": sample.seed}
        run.record["eligible_rows"] = int(sample.sizes.sum())
        return (
            f"{job.size:,} of {sample.sizes.sum():,} row(s), from {np.count_nonzero(sample.shares):,} "
            f"cluster(s), at most {sample.shares.max():,} from each"
        )


def _read_ancestors(result: Location, levels: Collection[int]) -> np.ndarray | None:
    if not levels:
        return None
    clusters = pq.ParquetFile(pa.BufferReader((result / "clusters.parquet").read_bytes()))
    names = [f"level_{number + 1}" for number in range(len(levels))]
    return np.column_stack(clusters.read(names).columns)
