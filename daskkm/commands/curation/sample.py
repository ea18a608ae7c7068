"""``daskkm sample``."""

from __future__ import annotations

import json
from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from daskkm.commands.curation.dedup import DUPLICATES
from daskkm.commands.curation.workspace import CommandWorkspace
from daskkm.commands.execution import Command, CommandRun
from daskkm.commands.record import Record
from daskkm.curation.shares import NULL_MARKS, LabelledRows, Pick, balanced_sample
from daskkm.errors import InputError
from daskkm.files.digests import digest
from daskkm.files.locations import Location
from daskkm.inputs.dataset import open_data
from daskkm.inputs.opened import Dataset
from daskkm.inputs.row_columns import RowColumns
from daskkm.job import Count, Job, Text, Whole
from daskkm.outputs.folder import RECORD
from daskkm.outputs.labels import TOP_NAMES
from daskkm.protocols import center_dtype

SAMPLE = "sample.parquet"


class SampleJob(Job):
    result: Text
    size: Count
    pick: Pick = "random"
    exclude: Text | None = None
    seed: Whole | None = None


class SampleCommand(Command):
    job_kind = SampleJob
    results = (SAMPLE,)

    def __init__(self, job: SampleJob) -> None:
        self._job = job
        result = job.locate(job.result)
        record = _read_record(result, ("fit", "predict"))
        labels, kept = _open_labels(result, record["parameters"].get("keep") or ())
        n_rows = labels.values.shape[0]
        if job.size > n_rows:
            raise InputError(f"size is {job.size:,}, but {result} has only {n_rows:,} rows")
        verdicts = None if job.exclude is None else _open_verdicts(job.locate(job.exclude), n_rows)
        distance_dtype = center_dtype(record["input"]["dtype"])
        self._labelled = LabelledRows(
            labels,
            kept,
            record["parameters"]["n_clusters"],
            distance_dtype,
            verdicts,
            _read_ancestors(result, record["parameters"].get("levels") or ()),
        )

        self.inputs = [job.locate(path) for path in (job.result, job.exclude) if path]
        fingerprint = digest(labels.values.fingerprint(), verdicts and verdicts.fingerprint())
        self.request = {
            "parameters": job.model_dump(include={"size", "pick", "seed"})
            | {"exclude": job.exclude and str(job.locate(job.exclude))},
            "input": {"description": labels.description, "rows": n_rows, "fingerprint": fingerprint},
        }

    def carry_out(self, run: CommandRun) -> str:
        job = self._job
        sample = balanced_sample(CommandWorkspace(run), self._labelled, job.size, job.pick, job.seed)
        run.publish_from_scratch(SAMPLE, sample.parts.folder, sample.parts.named())
        run.record["parameters"] = run.record["parameters"] | {"seed": sample.seed}
        run.record["eligible_rows"] = int(sample.sizes.sum())
        return (
            f"{job.size:,} of {sample.sizes.sum():,} row(s), from {np.count_nonzero(sample.shares):,} "
            f"cluster(s), at most {sample.shares.max():,} from each"
        )


def _read_record(folder: Location, commands: tuple[str, ...]) -> Record:
    wanted = f"the output folder of daskkm {' or '.join(commands)} is needed"
    try:
        record = json.loads((folder / RECORD).read_bytes())
        command = record["command"]
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"there is no complete result in {folder}; {wanted}") from None
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{folder / RECORD} cannot be read; {wanted}") from None
    if command not in commands:
        raise InputError(f"{folder} comes from daskkm {command}; {wanted}")
    return record


def _open_labels(result: Location, asked_for: Collection[str]) -> tuple[Dataset, list[pa.Field]]:
    """The labels and distances as two features, with the ids and the kept columns; and those columns."""
    names = result.names()
    if "labels.parquet" in names:
        folder = result / "labels.parquet"
        kept = [name for name in _column_names(folder) if name not in ("id", "label", "distance", *TOP_NAMES)]
        dataset = open_data(folder, columns=["label", "distance"], keep=kept or None)
        return dataset, list(dataset.row_columns.schema)[1:]
    if "labels.zarr" in names:
        import zarr

        from daskkm.files.zarr_store import zarr_store

        folder = result / "labels.zarr"
        arrays = dict(zarr.open_group(zarr_store(folder), mode="r", use_consolidated=False).arrays())
        labels = arrays["labels"]
        ours = {"labels", "distances", "id", *str(labels.attrs.get("coordinates", "")).split()}
        ours.update(getattr(labels.metadata, "dimension_names", None) or ())
        kept = sorted(
            name for name, array in arrays.items() if array.shape == labels.shape and name not in ours
        )
        dataset = open_data(folder, variables=["labels", "distances"], keep=kept or None, decode=False)
        # Zarr has no nulls, and its booleans are read as bytes.
        marks = {name + NULL_MARKS for name in kept} - set(asked_for)
        return dataset, [
            field.with_type(pa.bool_()) if arrays[name].dtype == bool else field
            for name, field in zip(kept, list(dataset.row_columns.schema)[1:], strict=True)
            if name not in marks
        ]
    raise InputError(f"{result} holds neither labels.parquet nor labels.zarr")


def _read_ancestors(result: Location, levels: Collection[int]) -> np.ndarray | None:
    if not levels:
        return None
    clusters = pq.ParquetFile(pa.BufferReader((result / "clusters.parquet").read_bytes()))
    names = [f"level_{number + 1}" for number in range(len(levels))]
    return np.column_stack(clusters.read(names).columns)


def _column_names(folder: Location) -> list[str]:
    for entry in folder.listing():
        if entry.key.endswith(".parquet"):
            with (folder / entry.key).open(entry.size) as file:
                try:
                    return pq.read_schema(file).names
                except ValueError:
                    break  # opening the folder says what is wrong
    return []


def _open_verdicts(result: Location, n_rows: int) -> RowColumns:
    _read_record(result, ("dedup",))
    verdicts = open_data(result / DUPLICATES, columns=["similarity"], keep=["keep"])
    if verdicts.values.shape[0] != n_rows:
        raise InputError(
            f"{result} covers {verdicts.values.shape[0]:,} rows, but there are {n_rows:,} labels; "
            "both must come from the same input"
        )
    return verdicts.row_columns
