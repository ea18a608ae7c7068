"""Flags and job files, validated into one description of a run."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from daskkm.cluster import ClusterConfig, load_cluster_config
from daskkm.config import Size, Strict, load_yaml, validate
from daskkm.errors import InputError
from daskkm.files.locations import Location

MAX_SWEPT = 256
INPUT_KEYS = (
    "array",
    "columns",
    "feature_dim",
    "variables",
    "weights",
    "ids",
    "no_ids",
    "keep",
    "metadata",
    "nodata",
    "decode",
    "absent",
    "delimiter",
    "decimal",
    "header",
    "skip_rows",
    "encoding",
)
_CLUSTER_KEYS = ("cluster", "scheduler", "workers", "memory_limit")


def _not_a_switch(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("a number is needed")
    return value


def _whole(value: object) -> object:
    """Let 1e6 stand for a whole number."""
    if isinstance(value, str) and "e" in value.lower():
        with suppress(ValueError):
            return float(value)
    return _not_a_switch(value)


def _rows_or_share(value: object) -> int | float:
    """1 is one row; 1.0 and 100% are all of them."""
    text = str(value).strip()
    try:
        number = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        number = 0.0
    if number.is_integer() and not text.endswith("%") and (number > 1 or text == "1"):
        return int(number)
    if 0 < number <= 1:
        return number
    raise ValueError("a number of rows, or a share such as 0.1 or 10%, is needed")


def _names(value: object) -> Sequence[object]:
    if isinstance(value, str):
        return re.split(r"\s*,\s*", value.strip())
    return value if isinstance(value, list | tuple) else [value]


def _counts(value: object) -> list[object]:
    """Lists and ranges, such as 4,8,16 or 2:12 or 10:100:10. A range includes its end."""
    counts: list[object] = []
    for part in _names(value):
        if not (isinstance(part, str) and ":" in part):
            counts.append(part)
        elif bounds := re.fullmatch(r"(\d{1,10}) *: *(\d{1,10})(?: *: *([1-9]\d{0,9}))?", part):
            first, last, step = (int(bound or 1) for bound in bounds.groups())
            if first > last:
                raise ValueError(f"the range {part} runs backwards")
            counts += range(first, last + 1, step)[: MAX_SWEPT + 1]
        else:
            raise ValueError(f"{part!r} is not a range such as 2:12 or 10:100:10")
        if len(counts) > MAX_SWEPT:
            raise ValueError(f"a sweep takes at most {MAX_SWEPT} values")
    return counts


def _unless_auto(value: Any) -> Any:
    return None if value == "auto" else value


Count = Annotated[int, BeforeValidator(_whole), Field(ge=1)]
Whole = Annotated[int, BeforeValidator(_whole), Field(ge=0)]
Number = Annotated[float, BeforeValidator(_not_a_switch)]
Text = Annotated[str, Field(min_length=1)]
Names = Annotated[tuple[Text, ...], BeforeValidator(_names)]
Paths = Text | Annotated[tuple[Text, ...], Field(min_length=1)]


class Placement(Strict):
    """Where the work runs."""

    backend: Literal["auto", "cpu", "cuda"] = "auto"
    cluster: ClusterConfig | Text | None = None
    scheduler: Text | None = None
    workers: Count | None = None
    memory_limit: Size | None = None

    @model_validator(mode="after")
    def _one_cluster(self) -> Self:
        given = [key for key in _CLUSTER_KEYS if getattr(self, key) is not None]
        if len(given) > 1 and given[0] in ("cluster", "scheduler"):
            raise ValueError(f"{given[0]} and {given[1]} exclude each other")
        return self

    @property
    def asks_for_workers(self) -> bool:
        return any(getattr(self, key) is not None for key in _CLUSTER_KEYS)

    def cluster_config(self) -> ClusterConfig:
        own = {"address": self.scheduler, "workers": self.workers, "memory_limit": self.memory_limit}
        config = load_cluster_config(
            self.cluster or {key: value for key, value in own.items() if value is not None}
        )
        if config.kind == "auto" and self.backend == "cpu":
            return config.model_copy(update={"kind": "local"})
        return config


class Job(Placement):
    """What every command that writes a result takes."""

    output: Text
    storage_options: dict[str, object] | None = Field(None, repr=False)
    resume: bool = False
    overwrite: bool = False
    dry_run: bool = False

    def locate(self, path: str) -> Location:
        return Location(path, self.storage_options)

    def locate_all(self, paths: str | Sequence[str] | None) -> list[Location]:
        return list(map(self.locate, [paths] if isinstance(paths, str) else paths or ()))


class DataJob(Job):
    """A job that reads rows."""

    input: Paths
    array: Text | None = None
    columns: Names | None = None
    feature_dim: Text | None = None
    variables: Names | None = None
    weights: Text | None = None
    ids: Text | None = None
    no_ids: bool | None = None
    keep: Names | None = None
    nodata: Number | None = None
    metadata: Paths | None = None
    decode: bool | None = None
    absent: Literal["fill", "omit"] | None = None
    delimiter: Text | None = None
    decimal: Literal[".", ","] | None = None
    header: bool | None = None
    skip_rows: Whole | None = None
    encoding: Text | None = None
    nan_policy: Literal["raise", "omit"] | None = None

    @model_validator(mode="after")
    def _ids_or_none(self) -> Self:
        if self.ids and self.no_ids:
            raise ValueError("ids and no_ids exclude each other")
        return self

    @model_validator(mode="before")
    @classmethod
    def _omit_with_absent_rows(cls, keys: object) -> object:
        if isinstance(keys, Mapping) and keys.get("absent") == "omit":
            if keys.get("nan_policy") == "raise":
                raise ValueError("absent: omit and nan_policy: raise exclude each other")
            return {**keys, "nan_policy": "omit"}
        return keys


class LabelJob(DataJob):
    """A job that writes a label for each row."""

    label_format: Literal["zarr", "parquet", "geotiff"] = "zarr"


class FitOptions(DataJob):
    """How centres are found. None stands for the default, which a warm start takes from its model."""

    exclude: Paths | None = None
    init: Text | None = None
    n_init: Count = 1
    max_iter: Whole = 300
    tol: Annotated[
        Annotated[Number, Field(ge=0, allow_inf_nan=False)] | None, BeforeValidator(_unless_auto)
    ] = None
    seed: Whole | None = None
    metric: Literal["euclidean", "cosine"] | None = None
    standardize: bool | None = None
    sample_size: Annotated[int | float, BeforeValidator(_rows_or_share)] | None = None


class FitJob(FitOptions, LabelJob):
    n_clusters: Count | None = None  # given centres also tell it
    balance: Annotated[Number, Field(ge=1, allow_inf_nan=False)] | None = None
    levels: Annotated[tuple[Count, ...], BeforeValidator(_names)] | None = None


class SweepJob(FitOptions):
    n_clusters: Annotated[
        list[Count], Field(min_length=1), BeforeValidator(_counts), AfterValidator(lambda k: sorted(set(k)))
    ]


class PredictJob(LabelJob):
    model: Text
    top: Count | None = None
    metric: Literal["euclidean", "cosine"] | None = None


Kind = TypeVar("Kind", bound=Placement)


def _given(flags: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in flags.items() if value is not None}


def job_from_flags(kind: type[Kind], flags: Mapping[str, object]) -> Kind:
    return validate(kind, _given(flags), "command line")


def spelt_keys(given: Mapping[str, object], origin: str) -> dict[str, object]:
    """Keys may also be spelt as the flags are."""
    keys: dict[str, object] = {}
    for key, value in given.items():
        name = "n_clusters" if key == "k" else str(key).replace("-", "_")
        if name in keys:
            raise InputError(f"{origin}: {name} is given twice")
        keys[name] = value
    return keys


def read_job_file(path: str, flags: Mapping[str, object]) -> dict[str, object]:
    """The keys of a job file, with ``flags`` taking precedence."""
    keys = spelt_keys(load_yaml(path), path)
    flags = _given(flags)
    for name in ("output", "cluster"):
        if name in flags:
            flags[name] = Location(str(flags[name])).path
    replaced = set(flags)
    if replaced & {"cluster", "scheduler"}:
        replaced.update(_CLUSTER_KEYS)
    elif replaced & {"workers", "memory_limit"}:
        replaced.update(("cluster", "scheduler"))
    return {key: value for key, value in keys.items() if key not in replaced} | flags
