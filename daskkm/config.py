"""Reading and validating the YAML files that users write: cluster files and job files."""

from __future__ import annotations

import difflib
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from daskkm.errors import InputError

Model = TypeVar("Model", bound=BaseModel)


class Strict(BaseModel):
    """A section of a file. Unknown keys are refused."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


def _quantity(value: Any, parse: Callable[[str], float], example: str) -> float:
    try:
        # Dask's parsers take a bare unit for one of that unit.
        if any(character.isdigit() for character in str(value)) and math.isfinite(
            number := parse(str(value))
        ):
            return number
    except (ValueError, KeyError, OverflowError):
        pass
    raise ValueError(f"{value!r} is not {example}")


def _parse_size(value: Any) -> int:
    from dask.utils import parse_bytes

    return int(_quantity(value, parse_bytes, "a size such as 500MB or 2GB"))


def _parse_duration(value: Any) -> float:
    from dask.utils import parse_timedelta

    return _quantity(value, parse_timedelta, "a time such as 90s or 2h")


Size = Annotated[int, Field(gt=0), BeforeValidator(_parse_size)]
"""Bytes, written as ``2GB``, ``512MiB`` or ``2e9``."""

Duration = Annotated[float, Field(gt=0), BeforeValidator(_parse_duration)]
"""Seconds, written as ``90``, ``90s`` or ``2h``."""


class _Loader(yaml.SafeLoader):
    """YAML without two traps: a repeated key that wins silently, and ``4:00:00`` or ``010`` as other numbers."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        names = [key.value for key, _ in node.value]
        for position, (key, _) in enumerate(node.value):
            if key.value in names[:position]:
                raise yaml.MarkedYAMLError(
                    problem=f"{key.value!r} is given twice", problem_mark=key.start_mark
                )
        return super().construct_mapping(node, deep)

    def construct_decimal(self, node: yaml.ScalarNode) -> int | str:
        plain = node.value.removeprefix("-")
        return int(node.value) if plain == "0" or (plain.isdecimal() and plain[0] != "0") else node.value


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_decimal)


def load_yaml(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The mapping in a file; an empty one for an empty file."""
    try:
        data = yaml.load(Path(path).expanduser().read_bytes(), _Loader)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line} is not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{path} is not YAML in UTF-8: {str(error).splitlines()[0]}") from None
    if data is not None and not isinstance(data, dict):
        raise InputError(f"{path} must hold lines of the form 'key: value'")
    return data or {}


def _section_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_section_in, get_args(annotation))), None)


def _explain(model: type[BaseModel], problem: Any) -> str:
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
        shown = (
            "" if isinstance(problem["input"], dict) else f", not {problem['input']!r}"
        )  # it may hold secrets
        message = problem["msg"].removeprefix("Input ") + shown
    return f"{name}: {message}" if name else message


def validate(model: type[Model], data: Any, origin: str) -> Model:
    """The model for some data, or one ``InputError`` line that begins with the data's origin."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        # A misspelt key also causes a missing one. In a union, the member that got furthest was meant.
        problem = max(error.errors(), key=lambda each: (each["type"] == "extra_forbidden", len(each["loc"])))
        raise InputError(" ".join(f"{origin}: {_explain(model, problem)}".splitlines())) from None
