"""The results of earlier commands as inputs, and the check that they are of the same rows."""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.parquet as pq

from daskkm.commands.record import Record
from daskkm.curation.selection import RowResult, Selection, masked
from daskkm.curation.shares import NULL_MARKS
from daskkm.curation.stored_types import StoredTypes
from daskkm.errors import InputError
from daskkm.files.digests import digest
from daskkm.files.locations import Location
from daskkm.fitting import Parameters
from daskkm.inputs.dataset import open_data
from daskkm.inputs.opened import Dataset
from daskkm.inputs.row_columns import RowColumns
from daskkm.job import Job
from daskkm.outputs.folder import RECORD
from daskkm.outputs.labels import TOP_NAMES

DUPLICATES, CHOSEN = "duplicates.parquet", "chosen.parquet"
LABELLING = ("fit", "predict")
_MARKS = {"dedup": DUPLICATES, "sample": CHOSEN}


@dataclass(frozen=True, eq=False)
class Result:
    folder: Location
    record: Record

    @classmethod
    def open(cls, folder: Location, commands: Sequence[str]) -> Result:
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
        return cls(folder, record)

    def beside(self, described: Record, ids: RowColumns) -> RowResult:
        """Its labels and distances, or its marks, for the input that is ``described`` as in run.json."""
        is_proven = self._is_proven_same(described)
        if (name := _MARKS.get(self.record["command"])) is None:
            rows = self.labels()[0]
            own_ids = rows.row_columns.without_kept()
        elif name in self.record["files"]:
            rows = open_data(self.folder / name, columns="keep", keep="id", ids=False)
            own_ids = rows.row_columns
        else:
            raise InputError(f"{self.folder} has no {name}; run sample again, with the seed in its {RECORD}")
        if rows.values.shape[0] != described["rows"]:
            raise InputError(f"files are missing from {self.folder}, or were added to it")
        return RowResult(str(self.folder), rows.values, *(() if is_proven else (own_ids, ids.without_kept())))

    def _is_proven_same(self, described: Record) -> bool:
        """False if only the ids can tell. Rows that are known to differ are refused."""
        found = self.record["input"]
        if found["rows"] != described["rows"]:
            raise InputError(
                f"{self.folder} covers {found['rows']:,} rows, and not {described['rows']:,}; "
                "both must come from the same input"
            )
        own, other = described.get("identity"), found.get("identity")
        if not (own and other):
            return False
        if own["fingerprint"] == other["fingerprint"]:
            return True
        own_features, other_features = (
            (each["features"], each["choice"] | {"was_named": None}) for each in (own, other)
        )
        has_other_features = own["path"] == other["path"] and own_features != other_features
        if not (own["ids"] or other["ids"] or has_other_features):
            raise InputError(
                f"{self.folder} comes from other data ({other['path']}), or the data has changed since, "
                "and there are no ids to show that the rows are the same; make it again from this input"
            )
        return False

    def labels(self) -> tuple[Dataset, list[pa.Field]]:
        """The labels and distances as two features, with the ids and the kept columns; and those columns."""
        names = self.folder.names()
        if "labels.parquet" in names:
            folder, ours = self.folder / "labels.parquet", ("id", "label", "distance", *TOP_NAMES)
            kept = [name for name in stored_types(folder).schema.names if name not in ours]
            dataset = open_data(folder, columns=["label", "distance"], keep=kept or None)
            return dataset, list(dataset.row_columns.schema)[1:]
        if "labels.zarr" in names:
            return _open_zarr_labels(self.folder / "labels.zarr", self.record["parameters"].get("keep") or ())
        raise InputError(f"{self.folder} holds neither labels.parquet nor labels.zarr")


def _open_zarr_labels(folder: Location, asked_for: Collection[str]) -> tuple[Dataset, list[pa.Field]]:
    import zarr

    from daskkm.files.zarr_store import zarr_store

    arrays = dict(zarr.open_group(zarr_store(folder), mode="r", use_consolidated=False).arrays())
    labels = arrays["labels"]
    ours = {"labels", "distances", "id", *str(labels.attrs.get("coordinates", "")).split()}
    ours.update(getattr(labels.metadata, "dimension_names", None) or ())
    kept = sorted(name for name, array in arrays.items() if array.shape == labels.shape and name not in ours)
    dataset = open_data(folder, variables=["labels", "distances"], keep=kept or None, decode=False)
    # Zarr has no nulls, and its booleans are read as bytes.
    marks = {name + NULL_MARKS for name in kept} - set(asked_for)
    return dataset, [
        field.with_type(pa.bool_()) if arrays[name].dtype == bool else field
        for name, field in zip(kept, list(dataset.row_columns.schema)[1:], strict=True)
        if name not in marks
    ]


def stored_types(place: Location) -> StoredTypes:
    """Those of a Parquet file, or of the first in a folder. They are empty if none can be read."""
    stat = place.stat()
    for entry in [stat] if stat else place.listing():
        if (file := place if stat else place / entry.key).name.endswith(".parquet"):
            with file.open(entry.size) as content:
                try:
                    return StoredTypes.of(pq.ParquetFile(content))
                except ValueError:
                    break  # opening the rows says what is wrong
    return StoredTypes(pa.schema([]), {})


@dataclass(frozen=True, eq=False)
class Exclusion:
    """What ``--exclude`` names."""

    selection: Selection
    folders: list[Location]

    @classmethod
    def open(
        cls, job: Job, paths: str | Sequence[str] | None, described: Record, ids: RowColumns
    ) -> Exclusion:
        folders = job.locate_all(paths)
        results = [Result.open(folder, ["dedup"]).beside(described, ids) for folder in folders]
        return cls(Selection(tuple(results)), folders)

    def applied_to(self, dataset: Dataset, parameters: Parameters) -> tuple[Dataset, Parameters]:
        """The rows and parameters of a fit that omits the excluded rows."""
        if not self.selection:
            return dataset, parameters
        return masked(dataset, self.selection, parameters.nan_policy), replace(parameters, nan_policy="omit")

    def added_to(self, request: Record) -> Record:
        """The request of a job that has this exclusion."""
        names = list(map(str, self.folders))
        parameters = request["parameters"] | {"exclude": names[0] if len(names) == 1 else names or None}
        described = dict(request["input"])
        if names:
            described["fingerprint"] = digest(described["fingerprint"], self.selection.fingerprint())
        return {"parameters": parameters, "input": described}
