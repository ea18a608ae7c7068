"""The catalog of any input: a path, a list of paths, or an object of some library."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from daskkm.errors import InputError
from daskkm.files.damage import one_line
from daskkm.files.failures import with_retries
from daskkm.files.locations import Location
from daskkm.inputs.catalog import Catalog, Hints
from daskkm.inputs.formats import format_of_object
from daskkm.inputs.paths import describe_paths

Result = TypeVar("Result")


def is_path(data: object) -> bool:
    return isinstance(data, str | os.PathLike | Location)


def with_catalog(
    data: Any, hints: Hints, storage_options: Mapping[str, Any] | None, use: Callable[[Catalog], Result]
) -> Result:
    """What ``use`` makes of the input's catalog, which holds files open only during the call."""
    paths = data if isinstance(data, list | tuple) else [data]
    locations = (
        [Location(each, storage_options) for each in paths] if paths and all(map(is_path, paths)) else []
    )

    def attempt() -> Result:
        catalog = (
            describe_paths(locations, hints)
            if locations
            else format_of_object(data).load().describe_object(data, hints)
        )
        try:
            return use(catalog)
        finally:
            catalog.close()

    if not locations:
        return attempt()
    try:
        return with_retries(attempt)
    except OSError as error:
        raise InputError(
            f"cannot read {locations[0]}: {one_line(error).removeprefix(f'{locations[0]}: ')}"
        ) from None
