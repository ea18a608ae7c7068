"""Arrow IPC files and streams, which Feather and Hugging Face's ``save_to_disk`` write."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from daskkm.errors import InputError
from daskkm.files.damage import blaming
from daskkm.files.locations import Location
from daskkm.files.shards import FileList, FileSet
from daskkm.inputs.catalog import Catalog, Hints
from daskkm.inputs.columns import Column, describe_schema
from daskkm.inputs.messages import listed
from daskkm.inputs.sources.shards import spans
from daskkm.inputs.tables import Pieces, Shard, Table, TableCatalog, with_hive_keys

_READ_AHEAD_BYTES = 2**16
_MAPPED_BYTES = 32 * 2**20


class _Index(NamedTuple):
    """Where the record batches of one file lie."""

    rows: np.ndarray  # each one's first, and then the row count
    offsets: list[int]  # in a stream, which has no footer to say so
    copied_bytes: int  # of the largest, if reading it takes a copy; otherwise 0


def describe(place: FileSet | Location, hints: Hints) -> Catalog:
    table = ArrowTable(place if isinstance(place, FileSet) else _saved_files(place))
    table.shards = with_hive_keys(table.shards)
    return TableCatalog(str(place), table)


def _saved_files(folder: Location) -> FileSet:
    if (folder / "dataset_dict.json").exists():
        raise InputError(f"{folder} holds splits; give the folder of one: {listed(folder.children()[1])}")
    with blaming(folder / "state.json"):
        names = [each["filename"] for each in json.loads((folder / "state.json").read_bytes())["_data_files"]]
    parts = [FileSet(folder / os.path.basename(name)) for name in names]
    if not parts or not all(parts):
        raise InputError(f"{folder} lacks some of the files that its state.json lists: {listed(names)}")
    return FileList(parts)


def _open(file: Location, size: int) -> tuple[Any, Any]:
    """A local file is mapped for one read only, so that its pages do not add up in the worker's memory."""
    if file.is_plain_file:
        source = pa.memory_map(os.fsencode(file.path))
    else:
        source = pa.PythonFile(file.open(size, _READ_AHEAD_BYTES), "r")
    is_stream = source.read(6) != b"ARROW1"
    source.seek(0)
    return source, (pa.ipc.open_stream if is_stream else pa.ipc.open_file)(source)


def _survey(file: Location, size: int) -> tuple[_Index, dict[str, Column]]:
    source, reader = _open(file, size)
    is_stream = isinstance(reader, pa.RecordBatchReader)
    columns, rows, offsets, sizes = describe_schema(reader.schema), [0], [source.tell()], [0]
    n_nulls, row_bytes = Counter[str](), Counter[str]()
    for batch in reader if is_stream else map(reader.get_batch, range(reader.num_record_batches)):
        rows.append(rows[-1] + len(batch))
        offsets.append(source.tell())
        sizes.append(batch.get_total_buffer_size())
        for name in (name for name, column in columns.items() if not column.fault):
            cells = batch[name]
            n_nulls[name] += cells.null_count
            row_bytes[name] = max(row_bytes[name], cells.get_total_buffer_size() // max(1, len(batch)))
    for name, column in columns.items():
        if not column.is_list:
            column = replace(column, has_nulls=n_nulls[name] > 0, is_blank=n_nulls[name] == rows[-1])
        columns[name] = replace(column, row_bytes=row_bytes[name])
    is_copied = sum(sizes) > size or not file.is_plain_file  # compressed, or fetched
    return _Index(np.array(rows), offsets, max(sizes) * is_copied), columns


class ArrowTable(Table):
    def __init__(self, files: FileSet) -> None:
        surveys = list(enumerate(files.inspect(_survey)))
        super().__init__([Shard(str(files[at]), int(each.rows[-1]), own, at) for at, (each, own) in surveys])
        self._files, self._indexes = files, [index for _, (index, _) in surveys]
        self.is_remote = not files.root.is_local
        self._latest: tuple[tuple[int, int], pa.RecordBatch] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_latest": None}

    def read(self, shard: Shard, names: Sequence[str], start: int, stop: int) -> Pieces:
        index, step = self._indexes[shard.number], self.batch_rows * (1 if self.use == "keep" else 16)
        opened = None
        for number, low, high in spans(index.rows, start, stop):
            if (latest := self._latest) and latest[0] == (shard.number, number):
                batch = latest[1]  # the block before this one ended in it
            else:
                opened = opened or _open(self._files[shard.number], int(self._files.sizes[shard.number]))
                batch = _batch(*opened, index.offsets, number)
                self._latest = ((shard.number, number), batch) if index.copied_bytes else None
            for row in range(low, high, step):
                yield batch.slice(row, min(step, high - row)).select(names).columns

    def shard_bytes(self) -> int:
        return _MAPPED_BYTES + 3 * max(index.copied_bytes for index in self._indexes)

    def fingerprint(self) -> str:
        return self._files.fingerprint()

    def close(self) -> None:
        self._latest = None


def _batch(source: Any, reader: Any, offsets: list[int], number: int) -> pa.RecordBatch:
    if not isinstance(reader, pa.RecordBatchReader):
        return reader.get_batch(number)
    if "dictionary<" not in reader.schema.to_string(False):  # else a batch depends on those before it
        source.seek(offsets[number])
    return next(islice(reader, number - offsets.index(source.tell()), None))
