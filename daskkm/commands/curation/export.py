"""``daskkm export``."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from daskkm.commands.curation.partition import ROWS
from daskkm.commands.curation.results import LABELLING, Result, stored_types
from daskkm.commands.curation.workspace import CommandWorkspace
from daskkm.commands.execution import Command, CommandRun, open_input
from daskkm.commands.record import describe_data
from daskkm.curation.export import check_partition_column, export
from daskkm.curation.exported_columns import ExportedColumns, has_vectors
from daskkm.curation.selection import Selection
from daskkm.errors import InputError, StoreError
from daskkm.files.digests import digest
from daskkm.files.locations import write_atomic
from daskkm.inputs.choice import Choice, Fitted
from daskkm.inputs.opened import Dataset
from daskkm.inputs.row_columns import ArrayColumn
from daskkm.job import DataJob, Paths, Text
from daskkm.outputs.labels import parquet_bytes
from daskkm.protocols import center_dtype


class ExportJob(DataJob):
    select: Paths
    partition_by: Text | None = None


class ExportCommand(Command):
    job_kind = ExportJob
    results = (ROWS,)

    def __init__(self, job: ExportJob) -> None:
        self._job = job
        results = [Result.open(each, ("dedup", "sample", *LABELLING)) for each in job.locate_all(job.select)]
        labelled = [result for result in results if result.record["command"] in LABELLING]
        if len(labelled) > 1:
            raise InputError(f"both {labelled[0].folder} and {labelled[1].folder} have labels; select one")
        opener = _opener_as_for(job, results[0])
        dataset, self._left_out = _with_every_column(opener, job.keep or ())

        parameters = {"select": [str(each.folder) for each in results], "partition_by": job.partition_by}
        self.request = describe_data(job, dataset, parameters)
        described, ids = self.request["input"], dataset.row_columns
        self._selection = Selection(
            tuple(each.beside(described, ids) for each in results if each not in labelled)
        )
        tables = [
            *dataset.shards[:1],
            *(dataset.locations[len(dataset.shards) :][:1] if job.metadata else ()),
        ]
        self._columns = ExportedColumns(
            dataset,
            labelled[0].beside(described, ids) if labelled else None,
            center_dtype((labelled[0].record["input"] if labelled else described)["dtype"]),
            list(map(stored_types, tables)),
        )
        if job.partition_by is not None:
            check_partition_column(self._columns.schema, job.partition_by)
        described["fingerprint"] = digest(self._columns.fingerprint(), self._selection.fingerprint())
        self.inputs = [*dataset.locations, *(result.folder for result in results)]

    def carry_out(self, run: CommandRun) -> str:
        if self._left_out:
            run.console.print(f"left out, as they are no columns of the rows: {', '.join(self._left_out)}")
        found = export(CommandWorkspace(run), self._columns, self._selection, self._job.partition_by)
        if found.parts.files:
            run.publish_from_scratch(ROWS, found.parts.folder, found.parts.named())
        else:  # readers still need the columns
            write_atomic(
                run.begin() / ROWS / "part-00000.parquet", parquet_bytes(self._columns.schema.empty_table())
            )
        run.stats.passes, run.stats.bytes_read = 1, found.bytes_read
        run.record |= {"exported_rows": found.n_rows, "left_out": self._left_out}
        n_rows = self.request["input"]["rows"]
        return f"{found.n_rows:,} of {n_rows:,} row(s) in {len(found.parts.files) or 1:,} file(s)"


def _replaying(choice: Choice, n_features: int) -> Fitted:
    """To open the same fields again, and whole."""
    names = choice.features if choice.feature_dim is None else None
    return Fitted(replace(choice, positions=None), n_features, names)


def _opener_as_for(job: ExportJob, result: Result) -> Callable[..., Dataset]:
    """What the job leaves open of the features and ids is as it was for the result."""
    if not (identity := result.record["input"].get("identity")):
        return partial(open_input, job)
    fitted = _replaying(Choice.from_json(identity["choice"]), identity["features"])
    opener = partial(open_input, job, _fitted=fitted)
    if job.ids or job.no_ids or not identity["ids"]:
        return opener
    if identity["ids"] in opener(ids=False).field_names:
        return partial(opener, ids=identity["ids"])
    if opener().ids is None:
        raise InputError(
            f"{result.folder} has ids that the input does not hold; "
            "give the same --metadata or --ids again, or number the rows with --no-ids"
        )
    return opener


def _with_every_column(opener: Callable[..., Dataset], also: tuple[str, ...]) -> tuple[Dataset, list[str]]:
    """The input with all its columns kept, and the arrays beside its features that are no columns."""
    dataset = opener()
    opener = partial(opener, columns=None, _fitted=_replaying(dataset.choice, dataset.n_features))
    features = dataset.choice.features if has_vectors(dataset) else ()
    names = [name for name in dataset.field_names if name not in features]
    left_out: list[str] = []
    if not _is_table(dataset, opener):
        arrays = opener(metadata=None, ids=None, weights=None, keep=None).field_names
        left_out = [name for name in names if name in arrays and not _is_column(opener, name)]
    names = list(dict.fromkeys([*(name for name in names if name not in left_out), *also]))
    return opener(keep=names), left_out


def _is_table(dataset: Dataset, opener: Callable[..., Dataset]) -> bool:
    if has_vectors(dataset) or dataset.cube:
        return False
    return not isinstance(opener(keep=dataset.choice.features[:1]).kept[0], ArrayColumn)


def _is_column(opener: Callable[..., Dataset], name: str) -> bool:
    """Whether an array has a dense value for each row."""
    try:
        opener(keep=[name])
    except StoreError:
        raise
    except InputError:
        return False
    return True
