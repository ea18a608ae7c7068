"""Reading and validating the YAML files that users write, and the model of a cluster file."""

from __future__ import annotations

import difflib
import math
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar, get_args

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails

from daskkm.errors import InputError

Model = TypeVar("Model", bound=BaseModel)

_MIN_MEMORY_LIMIT = 300_000_000  # a worker needs about this much before it holds any data
MAX_FILE_BYTES = 8_000_000
MAX_VALUES = 100_000  # keys and values, with an alias counted as all that it stands for
MAX_KEYS = 1000  # of one mapping
MAX_DEPTH = 20


class Strict(BaseModel):
    """A section of a file. Unknown keys are refused."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


def _quantity(value: object, parse: Callable[[str], float], example: str) -> float:
    try:
        # Dask's parsers take a bare unit for one of that unit.
        if any(character.isdigit() for character in str(value)) and math.isfinite(
            number := parse(str(value))
        ):
            return number
    except (ValueError, KeyError, OverflowError):
        pass
    raise ValueError(f"{value!r} is not {example}")


def _parse_size(value: object) -> int:
    from dask.utils import parse_bytes

    return int(_quantity(value, parse_bytes, "a size such as 500MB or 2GB"))


def _parse_duration(value: object) -> float:
    from dask.utils import parse_timedelta

    return _quantity(value, parse_timedelta, "a time such as 90s or 2h")


Size = Annotated[int, Field(gt=0), BeforeValidator(_parse_size)]
"""Bytes, written as ``2GB``, ``512MiB`` or ``2e9``."""

Duration = Annotated[float, Field(gt=0), BeforeValidator(_parse_duration)]
"""Seconds, written as ``90``, ``90s`` or ``2h``."""


class _TooLargeError(yaml.MarkedYAMLError):
    """A file is past one of the limits."""


class _Loader(yaml.SafeLoader):
    """YAML in which no repeated key wins silently, and ``4:00:00``, ``010`` and ``1.10`` stay as typed."""

    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        self._n_values = self._depth = self._deepest = 0
        self._extents: dict[
            yaml.Node, tuple[int, int]
        ] = {}  # the values and the levels of each finished node

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        """Applies the limits as the file is read, so that a refusal comes at once."""
        mark, n_before, outer_deepest = self.peek_event().start_mark, self._n_values, self._deepest
        self._deepest = self._depth
        if self.check_event(yaml.AliasEvent):
            node = super().compose_node(parent, index)
            n_values, n_levels = self._extents.get(node, (0, MAX_DEPTH))  # unfinished: it holds itself
            self._count(n_values, self._depth + n_levels, mark)
        else:
            self._depth += 1
            self._count(1, self._depth, mark)
            node = super().compose_node(parent, index)
            self._depth -= 1
            self._extents[node] = (self._n_values - n_before, self._deepest - self._depth)
        self._deepest = max(self._deepest, outer_deepest)
        if isinstance(parent, yaml.MappingNode) and len(parent.value) >= MAX_KEYS:
            raise _TooLargeError(problem=f"a section has more than {MAX_KEYS:,} keys", problem_mark=mark)
        return node

    def _count(self, n_values: int, depth: int, mark: yaml.Mark) -> None:
        self._n_values += n_values
        self._deepest = max(self._deepest, depth)
        if depth > MAX_DEPTH:
            raise _TooLargeError(problem=f"it is nested more than {MAX_DEPTH} levels deep", problem_mark=mark)
        if self._n_values > MAX_VALUES:
            problem = f"it holds more than {MAX_VALUES:,} values, with its aliases written out"
            raise _TooLargeError(problem=problem, problem_mark=mark)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        names = set()
        for key, _ in node.value:
            if str(key.value) in names:
                raise yaml.MarkedYAMLError(
                    problem=f"{key.value!r} is given twice", problem_mark=key.start_mark
                )
            names.add(str(key.value))
        return super().construct_mapping(node, deep)

    def construct_decimal(self, node: yaml.ScalarNode) -> int | str:
        plain = node.value.removeprefix("-")
        return int(node.value) if plain == "0" or (plain.isdecimal() and plain[0] != "0") else node.value

    def construct_fraction(self, node: yaml.ScalarNode) -> float | str:
        number = self.construct_yaml_float(node)
        return number if str(number) == node.value or not math.isfinite(number) else node.value


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_decimal)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_fraction)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def load_yaml(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The mapping in a file; an empty one for an empty file."""
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise InputError(
            f"{path} is too large for a file of settings: it has more than {MAX_FILE_BYTES:,} bytes"
        )
    if pasted := re.search(rb"(?m)^[\w -]*:?\xc2\xa0", content):  # YAML would blame another line
        number = content.count(b"\n", 0, pasted.start()) + 1
        raise InputError(f"{path}, line {number} has a no-break space; replace it with a plain one")
    try:
        data = yaml.load(content, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        fault = "too large" if isinstance(error, _TooLargeError) else "not valid YAML"
        raise InputError(f"{path}{line} is {fault}: {error.problem}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{path} is not YAML in UTF-8: {str(error).splitlines()[0]}") from None
    if data is not None and not isinstance(data, dict):
        raise InputError(f"{path} must hold lines of the form 'key: value'")
    return data or {}


def _section_in(annotation: object) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_section_in, get_args(annotation))), None)


def _explain(model: type[BaseModel], problem: ErrorDetails) -> str:
    section: type[BaseModel] | None = model
    path, known = [], []
    for step in problem["loc"]:  # it also names the members of unions, which are not keys
        fields = {field.alias or name: field for name, field in (section or Strict).model_fields.items()}
        known = list(fields)
        if step in fields:
            path.append(step)
            section = _section_in(fields[step].annotation)
    if problem["type"] in ("extra_forbidden", "invalid_key"):
        key = str(problem["loc"][-1])
        nearest = difflib.get_close_matches(key.lower().replace("-", "_"), known, n=1, cutoff=0)
        return f"unknown key {'.'.join([*path, key])!r}; the nearest valid one is {nearest[0]!r}"
    name = ".".join(path)
    if problem["type"] == "missing":
        return f"the key {name!r} is missing"
    if problem["type"] == "value_error":
        message = str(problem["ctx"]["error"])
    else:
        # A section may hold secrets.
        shown = "" if isinstance(problem["input"], dict) else f", not {problem['input']!r}"
        message = problem["msg"].removeprefix("Input ") + shown
    return f"{name}: {message}" if name else message


def validate(model: type[Model], data: object, origin: str) -> Model:
    """The model for some data, or one ``InputError`` line that begins with the data's origin."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        # A misspelt key also causes a missing one. In a union, the member that got furthest was meant.
        problem = max(error.errors(), key=lambda each: (each["type"] == "extra_forbidden", len(each["loc"])))
        raise InputError(" ".join(f"{origin}: {_explain(model, problem)}".splitlines())) from None


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"must be a number, not {str(value).lower()}")
    return value


def _one_line(text: str) -> str:
    if not text.isprintable():
        raise ValueError(f"must be one line of text, not {text!r}")
    return text


Count = Annotated[int, Field(ge=1), BeforeValidator(_not_boolean)]
Line = Annotated[str, AfterValidator(_one_line)]
Name = Annotated[str, Field(pattern=r"^[\w.,:@+-]+$")]  # safe as it is in a shell or an #SBATCH line


class SlurmConfig(Strict):
    """One job of the queue. Each of its GPUs gets a worker."""

    gpus_per_job: Annotated[int, Field(ge=0), BeforeValidator(_not_boolean)] = 1  # 0: one CPU worker a job
    gpu_type: Name | None = None
    cores_per_worker: Count = 8
    partition: Name | None = None
    account: Name | None = None
    walltime: Name = "04:00:00"
    directives: tuple[Line, ...] = ()
    prologue: tuple[str, ...] = ()  # shell commands, run as they are
    python: Line | None = None
    log_directory: Line | None = None
    key_directory: Line | None = None
    queue_wait: Duration = 24 * 3600.0


_STARTED = {"workers", "memory_limit", "host", "interface", "dashboard", "local_directory", "worker_ttl"}
_KEYS_OF_KIND = {
    "auto": _STARTED | {"threads", "devices", "rmm_pool_size", "log_level"},
    "local": _STARTED | {"threads", "log_level"},
    "local-cuda": _STARTED | {"devices", "rmm_pool_size", "log_level"},
    "slurm": _STARTED | {"rmm_pool_size", "slurm", "log_level"},
    "scheduler": {"address", "scheduler_file"},
}


class ClusterConfig(Strict):
    """The content of a cluster file. cluster.yaml explains each key."""

    kind: Literal["auto", "local", "local-cuda", "scheduler", "slurm"] = "auto"
    workers: Count | None = None
    threads: Count | None = None
    memory_limit: Size | None = None
    devices: Annotated[tuple[Name, ...], Field(min_length=1)] | None = None
    rmm_pool_size: Size | None = None
    address: Line | None = None
    scheduler_file: Line | None = None
    host: Name | None = None
    interface: Name | None = None
    dashboard: Name | None = None
    local_directory: Line | None = None
    worker_ttl: Duration | None = None
    log_level: Literal["debug", "info", "warning", "error", "critical"] | None = None
    slurm: SlurmConfig | None = None

    @model_validator(mode="before")
    @classmethod
    def _infer_kind(cls, data: object) -> object:
        if isinstance(data, Mapping) and data.get("kind") is None:
            given = {key for key, value in data.items() if value is not None}
            kind = (
                "scheduler" if given & _KEYS_OF_KIND["scheduler"] else "slurm" if "slurm" in given else "auto"
            )
            return {**data, "kind": kind}
        return data

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key, value in self:
            if value is not None and key != "kind" and key not in _KEYS_OF_KIND[self.kind]:
                raise ValueError(f"{key} has no meaning for a cluster of kind {self.kind}")
        if self.kind == "scheduler" and (self.address is None) == (self.scheduler_file is None):
            raise ValueError("a cluster of kind scheduler needs either address or scheduler_file")
        if self.host and self.interface:
            raise ValueError("give host or interface, not both")
        if self.memory_limit and self.memory_limit < _MIN_MEMORY_LIMIT:
            raise ValueError(
                f"memory_limit is {self.memory_limit:,} bytes, and a worker needs at least 300MB"
            )
        if self.kind == "slurm" and not (self.host or self.interface):
            raise ValueError(
                "a SLURM cluster needs host or interface, since its nodes cannot reach 127.0.0.1"
            )
        if self.kind == "slurm" and not self.memory_limit:
            raise ValueError("a SLURM cluster needs memory_limit, the memory to request for each worker")
        return self

    def relative_to(self, folder: Path) -> ClusterConfig:
        """With its paths taken from the folder of the file that it came from."""

        def resolve(section: Strict, key: str) -> dict[str, str]:
            path = getattr(section, key)
            return {key: str(folder.absolute() / Path(path).expanduser())} if path else {}

        slurm = self.slurm and self.slurm.model_copy(
            update=resolve(self.slurm, "log_directory") | resolve(self.slurm, "key_directory")
        )
        paths = resolve(self, "scheduler_file") | resolve(self, "local_directory")
        return self.model_copy(update={**paths, "slurm": slurm})


ClusterSource = str | os.PathLike[str] | Mapping[str, Any] | ClusterConfig | None


def load_cluster_config(source: ClusterSource) -> ClusterConfig:
    if isinstance(source, str | os.PathLike):
        config = validate(ClusterConfig, load_yaml(source), str(source))
        return config.relative_to(Path(source).expanduser().parent)
    return validate(ClusterConfig, {} if source is None else source, "cluster")
