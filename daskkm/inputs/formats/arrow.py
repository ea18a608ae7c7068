"""Arrow IPC files and streams, which Feather and Hugging Face's ``save_to_disk`` write."""

from __future__ import annotations

import json
import os
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import pyarrow as pa

from daskkm.errors import InputError
from daskkm.files.damage import blaming, decoding
from daskkm.files.locations import Location
from daskkm.files.shards import FileList, FileSet
from daskkm.inputs.catalog import Catalog, Hints, Use
from daskkm.inputs.columns import Cells, Column, cells_at, describe_schema
from daskkm.inputs.messages import listed
from daskkm.inputs.sources.table import Batches, Shard
from daskkm.inputs.table_catalog import TableCatalog, with_hive_keys

_READ_AHEAD_BYTES = 2**16
_MAPPED_BYTES = 32 * 2**20


class _Index(NamedTuple):
    """Where the record batches of one file lie."""

    rows: list[int]  # each one's first, and then the row count
    offsets: list[int] | None  # in a stream, which has no footer to say so
    copied_bytes: int  # of the largest, if reading it takes a copy; otherwise 0


def describe(place: FileSet | Location, hints: Hints) -> Catalog:
    if isinstance(place, FileSet):
        return ArrowCatalog(str(place), place, place.locations)
    if (place / "dataset_dict.json").exists():
        with blaming(place / "dataset_dict.json"):
            splits = json.loads((place / "dataset_dict.json").read_bytes())["splits"]
        if len(splits) != 1:
            raise InputError(f"{place} has the splits {listed(splits)}; give one, as {place / 'SPLIT'}")
        return describe(place / os.path.basename(splits[0]), hints)
    with blaming(place / "state.json"):
        names = [each["filename"] for each in json.loads((place / "state.json").read_bytes())["_data_files"]]
    parts = [FileSet(place / os.path.basename(name)) for name in names]
    if not parts or not all(parts):
        raise InputError(f"{place} lacks some of the files that its state.json lists: {listed(names)}")
    return ArrowCatalog(str(place), FileList(parts), (place,))


class ArrowCatalog(TableCatalog):
    def __init__(
        self,
        subject: str,
        files: FileSet,
        locations: tuple[Location, ...],
        amend: Callable[[int, Shard], Shard] = lambda _, shard: shard,
    ) -> None:
        surveys = files.inspect(_survey)
        self._files, self._indexes = files, [index for index, _ in surveys]
        shards = [
            Shard(str(files[at]), index.rows[-1], columns) for at, (index, columns) in enumerate(surveys)
        ]
        super().__init__(subject, with_hive_keys([amend(*each) for each in enumerate(shards)]), locations)

    def _batches(self, shards: Sequence[Shard], names: Sequence[str], batch_rows: int, use: Use) -> Batches:
        columns = [[shard.columns[name] for name in names] if shard.n_rows else [] for shard in shards]
        return _ArrowBatches(self._files, self._indexes, columns, batch_rows * (1 if use == "keep" else 16))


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
            cells = cells_at(batch, columns[name].path)
            n_nulls[name] += cells.null_count
            row_bytes[name] = max(row_bytes[name], cells.get_total_buffer_size() // max(1, len(batch)))
    for name, column in columns.items():
        nulls = (
            {} if column.is_list else {"has_nulls": n_nulls[name] > 0, "is_blank": n_nulls[name] == rows[-1]}
        )
        columns[name] = replace(column, row_bytes=row_bytes[name], **nulls)  # type: ignore[arg-type]
    is_copied = sum(sizes) > size or not file.is_plain_file  # compressed, or fetched
    return _Index(rows, offsets if is_stream else None, max(sizes) * is_copied), columns


class _ArrowBatches(Batches):
    def __init__(
        self, files: FileSet, indexes: list[_Index], columns: list[list[Column]], piece_rows: int
    ) -> None:
        self._files, self._indexes, self._columns, self._piece_rows = files, indexes, columns, piece_rows
        self.is_remote = not files.root.is_local
        self.shard_bytes = _MAPPED_BYTES + 3 * max(index.copied_bytes for index in indexes)
        self._latest: tuple[tuple[int, int], pa.RecordBatch] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_latest": None}

    def read(self, shard: int, start: int, stop: int) -> Generator[Sequence[Cells], None, None]:
        index = self._indexes[shard]
        number, batches = bisect_right(index.rows, start) - 1, None
        with decoding():
            while start < stop:
                if batches is None and (latest := self._latest) and latest[0] == (shard, number):
                    batch = latest[1]  # the block before this one ended in it
                else:
                    batches = batches or self._from(shard, number)
                    batch = next(batches)
                    self._latest = ((shard, number), batch) if index.copied_bytes else None
                first, end = index.rows[number], min(stop, index.rows[number + 1])
                for low in range(start, end, self._piece_rows):
                    piece = batch.slice(low - first, min(self._piece_rows, end - low))
                    yield [
                        cells_at(piece, each.path)
                        if each.implied is None
                        else pa.repeat(each.implied, len(piece))
                        for each in self._columns[shard]
                    ]
                start, number = end, number + 1

    def _from(self, shard: int, number: int) -> Iterator[pa.RecordBatch]:
        source, reader = _open(self._files[shard], int(self._files.sizes[shard]))
        offsets = self._indexes[shard].offsets
        if offsets is None:
            return map(reader.get_batch, range(number, reader.num_record_batches))
        if "dictionary<" in reader.schema.to_string(False):  # a batch depends on those before it
            for _ in range(number):
                reader.read_next_batch()
        else:
            source.seek(offsets[number])
        return iter(reader)

    def fingerprint(self) -> str:
        return self._files.fingerprint()

    def close(self) -> None:
        self._latest = None
