"""Sets of shard files: which a folder, a glob or a list stands for, and in what order."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import numpy as np

from daskkm.files.connections import REMOTE_REQUESTS, SMALL_REQUESTS
from daskkm.files.damage import blaming, changed, decoding
from daskkm.files.digests import digest
from daskkm.files.failures import for_each
from daskkm.files.locations import Entry, Location
from daskkm.files.tables import refuse_tables, tables_among

_POLARS_PART = re.compile(r"(?<![^/])0[0-9a-f]{7}(?=\.parquet$)")

Result = TypeVar("Result")
Rank = Callable[[str], int | None]
"""Of a file's name. A folder stands for its files of the lowest rank; one of rank None is no shard."""


def even_edges(n_rows: int, target_rows: int) -> np.ndarray:
    """Block edges for rows that can be read from any offset."""
    return np.append(np.arange(0, n_rows, max(1, target_rows), dtype=np.int64), n_rows)


def is_hidden(name: str) -> bool:
    """Markers and unfinished work, by Hadoop's rule: ``_SUCCESS`` is one, the partition ``_day=1`` is not."""
    return name.startswith(".") or name.endswith("_$folder$") or (name.startswith("_") and "=" not in name)


def _shards_among(entries: Iterable[Entry], rank: Rank) -> list[Entry]:
    shown = [entry for entry in entries if not any(map(is_hidden, entry.key.split("/")))]
    ranks = [rank(entry.key) for entry in shown]
    best = min((each for each in ranks if each is not None), default=-1)
    return [entry for entry, own in zip(shown, ranks, strict=True) if own == best]


def _without_aliases(root: Location, entries: list[Entry]) -> list[Entry]:
    """Each local file once, however many links lead to it: under its own name, or else the first."""
    alike = Counter(entry[1:] for entry in entries)  # only these can be one file, and resolving is slow
    top, kept = os.path.realpath(root.path), {}
    for entry in entries:
        path = os.path.join(top, entry.key)
        real = os.path.realpath(path) if alike[entry[1:]] > 1 else path
        if real == path or real not in kept:
            kept[real] = entry
    chosen = set(kept.values())
    return [entry for entry in entries if entry in chosen]


def _glob(root: Location, pattern: str, rank: Rank, tables: dict[str, str], prefix: str = "") -> list[Entry]:
    """The files that match. A folder that matches stands for its files, as Spark's ``x.parquet`` does.

    The folders of table formats that it comes across are added to ``tables``.
    """
    from fsspec.utils import glob_translate

    def matches(text: str) -> Callable[[str], object]:
        return re.compile(glob_translate(text)).match

    def is_shard(key: str) -> bool:
        return "." in key.rpartition("/")[2] and rank(key) is not None

    head, _, rest = pattern.partition("/")
    if "**" in head:
        is_match, is_within = matches(pattern), matches(f"{pattern}/**" if rest else pattern)
        entries = list(root.listing())
        tables.update(tables_among(prefix + entry.key for entry in entries))
        found = [
            entry
            for entry in entries
            if is_match(entry.key) or (is_within(entry.key) and is_shard(entry.key))
        ]
        return [entry._replace(key=prefix + entry.key) for entry in found]
    is_match = matches(head)
    entries, below = root.children()
    marks = [
        *below,
        *(f"metadata/{name}" for name in ((root / "metadata").names() if "metadata" in below else ())),
    ]
    tables.update(tables_among(prefix + mark for mark in marks))
    files = {entry.key: entry for entry in entries if is_match(entry.key)}
    folders = [name for name in below if is_match(name) and not is_hidden(name)]
    found = [] if rest else [entry._replace(key=prefix + name) for name, entry in files.items()]
    if any(is_shard(entry.key) for entry in found):
        folders = [name for name in folders if is_shard(name)]

    def descend(name: str) -> list[Entry]:
        return _glob(root / name, rest or "**", rank, tables, f"{prefix}{name}/")

    return found + [entry for each in for_each(descend, folders, _requests(root)) for entry in each]


def _requests(root: Location) -> int:
    return 1 if root.is_local else REMOTE_REQUESTS


def natural_order(key: str) -> tuple[list[int | str], str]:
    """Sorts part-2 before part-10. Polars counts its parts in hexadecimal."""
    parts = re.split("([0-9]+)", _POLARS_PART.sub(lambda found: str(int(found[0], 16)), key))
    return [int(part) if at % 2 else part for at, part in enumerate(parts)], key


def _any_file(key: str) -> int:
    return 0


class FileSet:
    """One file, or the shards below a folder that match a glob, as they were when it was made."""

    def __init__(self, root: Location, pattern: str | None = None, rank: Rank = _any_file) -> None:
        self.root, self._pattern, self._rank = root, pattern, rank
        self.summary: Entry | None = None  # Parquet's _metadata, if the folder has one
        self._tables: dict[str, str] = {}
        entries = self._list(self._tables)
        self.keys = [entry.key for entry in entries]
        self.sizes = np.array([entry.size for entry in entries], np.int64)
        self._opened = digest(entries)

    def __str__(self) -> str:
        return str(self.root if self._pattern in (None, "**") else self.root / self._pattern)

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: int) -> Location:
        return self.root / self.keys[index]

    @property
    def is_one_file(self) -> bool:
        """Whether a file was named, as opposed to a folder or a glob."""
        return self._pattern is None

    @property
    def locations(self) -> tuple[Location, ...]:
        """A folder is input as a whole; of a glob only the files are."""
        return (self.root,) if self._pattern in (None, "**") else tuple(map(self.root.__truediv__, self.keys))

    def _list(self, tables: dict[str, str]) -> list[Entry]:
        if self._pattern is None:
            entry = self.root.stat()
            return [entry._replace(key="")] if entry else []
        entries = _glob(self.root, self._pattern, self._rank, tables)
        self.summary = next((entry for entry in entries if entry.key == "_metadata"), None)
        shards = _shards_among(entries, self._rank)
        shards.sort(key=lambda entry: natural_order(entry.key))
        return _without_aliases(self.root, shards) if self.root.is_local else shards

    def refuse_tables(self) -> None:
        """The files of a Delta, Hudi or Iceberg table may hold deleted rows. One named file is read."""
        if self._pattern is not None:
            refuse_tables(self.root, self.keys, self._tables)

    def inspect(self, function: Callable[[Location, int], Result]) -> list[Result]:
        """What a function makes of each file and its size. Whatever goes wrong names the file."""

        def inspect_file(index: int) -> Result:
            with blaming(self[index]), decoding():
                if not self.sizes[index]:
                    raise ValueError("it is empty")
                return function(self[index], int(self.sizes[index]))

        return for_each(inspect_file, range(len(self)), 1 if self.root.is_local else SMALL_REQUESTS)

    def fingerprint(self) -> str:
        entries = self._list({})
        if digest(entries) == self._opened:
            return self._opened
        found = {entry.key for entry in entries}
        for key in self.keys:
            if key not in found:
                raise changed(self.root / key, "has vanished")
        raise changed(self)


class FileList(FileSet):
    """Several files, folders or globs, one after another."""

    def __init__(self, parts: Sequence[FileSet]) -> None:
        self._parts, self.root, self.summary = parts, parts[0].root, None
        self._files = [part[index] for part in parts for index in range(len(part))]
        self.keys = [str(file) for file in self._files]
        self.sizes = np.concatenate([part.sizes for part in parts])

    def __str__(self) -> str:
        return f"{self._parts[0]} and {len(self._parts) - 1} more"

    def __getitem__(self, index: int) -> Location:
        return self._files[index]

    @property
    def is_one_file(self) -> bool:
        return False

    @property
    def locations(self) -> tuple[Location, ...]:
        return tuple(location for part in self._parts for location in part.locations)

    def refuse_tables(self) -> None:
        # A shell may have made this list of a glob, so here a named file is no exception.
        folders = {part.root.parent.path: part.root.parent for part in self._parts if part.is_one_file}
        for folder in folders.values():
            refuse_tables(folder / "file", [], {})
        for part in self._parts:
            part.refuse_tables()

    def fingerprint(self) -> str:
        return digest(for_each(lambda part: part.fingerprint(), self._parts, _requests(self.root)))
