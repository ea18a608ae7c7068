"""Sets of shard files, and the rows that they hold one after another."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from daskkm.errors import InputError
from daskkm.files.connections import REMOTE_REQUESTS, SMALL_REQUESTS
from daskkm.files.damage import blaming, changed, decoding
from daskkm.files.digests import digest
from daskkm.files.failures import for_each
from daskkm.files.locations import Entry, Location
from daskkm.files.tables import refuse_tables, tables_among

_SHARD_NAME = re.compile(r".\.(?:(npy)|(?:parquet|parq|pq)(?:\.(?:gzip|snappy|zstd|zst|lz4|brotli))?)$", re.I)
_HIVE_NAME = re.compile(r"(?:^|/)\d+_\d+[^./]*$")

Result = TypeVar("Result")


def even_edges(n_rows: int, target_rows: int) -> np.ndarray:
    """Block edges for rows that can be read from any offset."""
    return np.append(np.arange(0, n_rows, max(1, target_rows), dtype=np.int64), n_rows)


def format_by_name(key: str) -> str | None:
    match = _SHARD_NAME.search(key)
    return match and ("npy" if match[1] else "parquet")


def _is_hidden(name: str) -> bool:
    """Markers and unfinished work, by Hadoop's rule: ``_SUCCESS`` is one, the partition ``_day=1`` is not."""
    return name.startswith(".") or name.endswith("_$folder$") or (name.startswith("_") and "=" not in name)


def _shards_among(entries: Iterable[Entry]) -> list[Entry]:
    shown = [entry for entry in entries if not any(map(_is_hidden, entry.key.split("/")))]
    # Hive and Trino give their Parquet files no suffix.
    shards = [entry for entry in shown if format_by_name(entry.key) or _HIVE_NAME.search(entry.key)]
    shards = shards or [entry for entry in shown if entry.key.lower().endswith((".tif", ".tiff"))]
    return shards or [entry for entry in shown if "." not in entry.key.rpartition("/")[2]]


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


def _glob(root: Location, pattern: str, tables: dict[str, str], prefix: str = "") -> list[Entry]:
    """The files that match. A folder that matches stands for its files, as Spark's ``x.parquet`` does.

    The folders of table formats that it comes across are added to ``tables``.
    """
    from fsspec.utils import glob_translate

    def matches(text: str) -> Callable[[str], object]:
        return re.compile(glob_translate(text)).match

    head, _, rest = pattern.partition("/")
    if "**" in head:
        is_match, is_within = matches(pattern), matches(f"{pattern}/**" if rest else pattern)
        entries = list(root.listing())
        tables.update(tables_among(prefix + entry.key for entry in entries))
        found = [
            entry
            for entry in entries
            if is_match(entry.key) or (is_within(entry.key) and format_by_name(entry.key))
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
    folders = [name for name in below if is_match(name) and not _is_hidden(name)]
    found = [] if rest else [entry._replace(key=prefix + name) for name, entry in files.items()]
    if any(format_by_name(entry.key) for entry in found):
        folders = [name for name in folders if format_by_name(name)]

    def descend(name: str) -> list[Entry]:
        return _glob(root / name, rest or "**", tables, f"{prefix}{name}/")

    return found + [entry for each in for_each(descend, folders, _requests(root)) for entry in each]


def _requests(root: Location) -> int:
    return 1 if root.is_local else REMOTE_REQUESTS


def natural_order(key: str) -> tuple[list[int | str], str]:
    """Sorts part-2 before part-10."""
    parts = re.split("([0-9]+)", key)
    return [int(part) if at % 2 else part for at, part in enumerate(parts)], key


class FileSet:
    """One file, or the shards below a folder that match a glob, as they were when it was made."""

    def __init__(self, root: Location, pattern: str | None = None) -> None:
        self.root, self._pattern = root, pattern
        self.summary: Entry | None = None  # Parquet's _metadata, if the folder has one
        tables: dict[str, str] = {}
        entries = self._list(tables)
        self.keys = [entry.key for entry in entries]
        self.sizes = np.array([entry.size for entry in entries], np.int64)
        self._opened = digest(entries)
        # No table format holds .npy files.
        if pattern is not None and {format_by_name(key) for key in self.keys} != {"npy"}:
            refuse_tables(root, self.keys, tables)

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
        entries = _glob(self.root, self._pattern, tables)
        self.summary = next((entry for entry in entries if entry.key == "_metadata"), None)
        shards = _shards_among(entries)
        shards.sort(key=lambda entry: natural_order(entry.key))
        return _without_aliases(self.root, shards) if self.root.is_local else shards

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


class ShardSource:
    """The part of a ``Source`` that is the same for every format of shards.

    Blocks run across the files' ends, so the layout does not depend on how the rows were sharded.
    """

    in_memory = False

    def __init__(
        self,
        files: FileSet,
        shapes: Sequence[tuple[int, int]],
        dtypes: Sequence[np.dtype],
        exact: bool = False,
    ) -> None:
        """``exact`` is for ids, which a common type must not round."""
        self._files = files
        self.is_remote = not files.root.is_local
        self.files_at_once = _requests(files.root)
        self._offsets = np.cumsum([0, *(n_rows for n_rows, _ in shapes)], dtype=np.int64)
        filled = [index for index, (n_rows, _) in enumerate(shapes) if n_rows] or [0]
        width = shapes[filled[0]][1]
        for index in filled:
            if shapes[index][1] != width:
                raise InputError(
                    f"{files[index]} has {shapes[index][1]} features, but {files[filled[0]]} has {width}"
                )
            if dtypes[index].hasobject != dtypes[filled[0]].hasobject:
                raise InputError(f"of {files[filled[0]]} and {files[index]}, one holds text and one numbers")
        self.shape = (int(self._offsets[-1]), width)
        self.dtype = np.result_type(*{dtypes[index] for index in filled})
        if exact and self.dtype.kind == "f" and any(dtypes[index].kind in "iu" for index in filled):
            examples = {dtypes[index]: index for index in reversed(filled)}
            found = " and ".join(f"{dtype} in {files[index]}" for dtype, index in examples.items())
            raise InputError(f"the ids are {found}, and no type holds them all; store them in one type")

    def block_edges(self, target_rows: int) -> np.ndarray:
        return even_edges(self.shape[0], target_rows)

    def read(self, start: int, stop: int, out: np.ndarray | None = None) -> np.ndarray:
        if out is None:
            out = np.empty((stop - start, self.shape[1]), self.dtype)

        def read_span(span: tuple[int, int, int]) -> None:
            index, low, high = span
            with blaming(self._files[index]):
                self._read_shard(index, low - int(self._offsets[index]), out[low - start : high - start])

        for_each(read_span, list(self._spans(start, stop)), self.files_at_once)
        return out

    def most_files_open(self, rows: int) -> int:
        """How many files one read of so many rows may have open at once."""
        ends = np.unique(self._offsets)[1:]
        spanned = np.searchsorted(ends[:-1], ends - 1 + rows) - np.arange(len(ends)) + 1
        return min(self.files_at_once, int(spanned.max(initial=1)))

    def _spans(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        while start < stop:
            index = self._shard_of(start)
            end = min(stop, int(self._offsets[index + 1]))
            yield index, start, end
            start = end

    def _shard_of(self, row: int) -> int:
        return int(np.searchsorted(self._offsets, row, side="right")) - 1

    def _read_shard(self, index: int, start: int, out: np.ndarray) -> None:
        raise NotImplementedError

    def locate(self, row: int) -> str:
        index = self._shard_of(row)
        return f"row {row - self._offsets[index]} of {self._files[index]}"
