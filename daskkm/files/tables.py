"""Recognising the folders of table formats, whose Parquet files may hold rows that were deleted."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from contextlib import suppress

from daskkm.errors import InputError
from daskkm.files.connections import REMOTE_REQUESTS
from daskkm.files.failures import for_each
from daskkm.files.locations import Location

_KINDS = {"_delta_log": "a Delta", ".hoodie": "a Hudi", "metadata": "an Iceberg"}
_MARK = re.compile(r"(.*?(?:^|/))(?:(_delta_log|\.hoodie)(?:/|$)|(metadata)/[^/]*\.metadata\.json$)")


def tables_among(keys: Iterable[str]) -> dict[str, str]:
    """The folders that these keys show to be tables, each with a closing slash, and their marks."""
    return {found[1]: found[2] or found[3] for found in map(_MARK.match, keys) if found}


def refuse_tables(root: Location, keys: list[str], seen: dict[str, str]) -> None:
    """Refuse shards that lie in a table: one that was ``seen`` below their root, or one above it."""
    for prefix, mark in seen.items():
        if not prefix or any(key.startswith(prefix) for key in keys):
            raise _refusal(root / prefix.rstrip("/"), mark)

    def look_for(place: tuple[Location, str]) -> None:
        folder, mark = place
        with suppress(PermissionError):  # the user may be allowed only the shards' own folder
            if mark == "metadata":
                found = bool(tables_among(f"{mark}/{name}" for name in (folder / mark).names()))
            else:
                found = (folder / mark).exists()
            if found:
                raise _refusal(folder, mark)

    real = Location(os.path.realpath(root.path)) if root.is_local else root
    places = [(folder, mark) for folder in real.ancestors() for mark in _KINDS]
    for_each(look_for, places, 1 if root.is_local else REMOTE_REQUESTS)


def _refusal(folder: Location, mark: str) -> InputError:
    remedy = "give that folder itself" if mark == "_delta_log" else "export it to Parquet"
    return InputError(f"{folder} is {_KINDS[mark]} table, whose files may hold deleted rows; {remedy}")
