"""The selected rows as a Parquet dataset. Tasks spill them in order, and others write a range of them each.

Files are thus of the same size whether one row in a million is selected or all, and a task has one file open
however many partitions there are.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby, pairwise
from operator import itemgetter
from typing import NamedTuple
from urllib.parse import quote

import numpy as np
import pyarrow as pa

from daskkm.curation.exported_columns import ExportedColumns
from daskkm.curation.partition import LEAST_FILE_BYTES, MOST_FILE_BYTES
from daskkm.curation.parts import Parts, write_part
from daskkm.curation.runs import Runs, RunWriter, pack_keys, sortable
from daskkm.curation.selection import Selection
from daskkm.curation.stages import Receipt, Work, Workspace, read_in_steps
from daskkm.curation.stored_types import with_categories, without_column
from daskkm.errors import InputError
from daskkm.files.locations import Location
from daskkm.protocols import Backend, Block

_TASK_BYTES = 2**27
_ENOUGH_TASKS = 32
_LEAST_TASK_ROWS = 4096
_BYTES_PER_KEY = 2**20  # of the keys that are sampled to cut the files
_MOST_NAME_BYTES = 255
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


class Exported(NamedTuple):
    parts: Parts
    n_rows: int
    bytes_read: int


def check_partition_column(schema: pa.Schema, name: str) -> None:
    if name not in schema.names:
        raise InputError(f"there is no column {name!r} to partition by; there are {schema.names[:30]}")
    kind = sortable(schema.empty_table().select([name])).schema.types[0]
    if not (pa.types.is_integer(kind) or kind in (pa.string(), pa.large_string(), pa.bool_(), pa.date32())):
        raise InputError(f"partitions need text, whole numbers, booleans or dates, and {name!r} holds {kind}")
    if len(schema) == 1:
        raise InputError(f"{name!r} is the only column, so the files of its partitions would have none")


def export(
    space: Workspace, columns: ExportedColumns, selection: Selection, partition_by: str | None
) -> Exported:
    n_rows, row_bytes = columns.values.shape[0], columns.row_bytes()
    space.say(f"{n_rows:,} row(s) of about {row_bytes:,} bytes, in {len(columns.schema):,} column(s)")
    task_rows = max(1, min(_TASK_BYTES // row_bytes, max(n_rows // _ENOUGH_TASKS, _LEAST_TASK_ROWS)))
    folder = space.scratch()
    edges = space.settled(folder / "edges.json", lambda: np.unique(columns.values.block_edges(task_rows)))
    spill = _SpillSelected(columns, selection, edges, partition_by, space.buffer_bytes)
    spilled = space.over_tasks(folder / "selecting", spill, np.diff(edges), n_rows * row_bytes)
    columns.fingerprint()
    selection.fingerprint()
    n_selected, bytes_read = np.asarray(spilled.totals).tolist()
    if not n_selected:
        return Exported(Parts(folder, []), 0, bytes_read)

    runs = space.merged(folder / "selecting", spilled)
    cuts = space.settled(folder / "cuts.json", lambda: file_cuts(np.array(spilled.examples, np.int64)))
    schema = without_column(columns.schema, partition_by)
    work = _WriteFiles(runs, cuts, schema, columns.categories, partition_by, space.buffer_bytes)
    written = space.over_tasks(folder / "writing", work, np.diff(cuts[:, 2]), runs.size)
    return Exported(Parts(folder / "writing", written.files), n_selected, bytes_read)


def file_cuts(sampled: np.ndarray) -> np.ndarray:
    """From sampled keys and the bytes that each stands for: each task's first key and the bytes before it.

    The last is the end. Only a partition that is larger than a file is cut.
    """
    partitions, positions, sizes = sampled[np.lexsort(sampled.T[1::-1])].T
    before = np.append(0, sizes.cumsum())
    file_bytes = np.clip(before[-1] // _ENOUGH_TASKS, LEAST_FILE_BYTES, MOST_FILE_BYTES)
    cuts = {(0, 0): 0}
    for at in np.searchsorted(before, np.linspace(0, before[-1], -(-before[-1] // file_bytes) + 1)[1:-1]):
        at = min(at, len(sizes) - 1)
        first, stop = np.searchsorted(partitions, partitions[at] + np.arange(2))
        is_large = before[stop] - before[first] > file_bytes
        cuts[partitions[at], positions[at] if is_large else 0] = before[at if is_large else first]
    return np.array([*((*key, size) for key, size in cuts.items()), (2**62, 0, before[-1])])


def folder_name(column: str, value: str | None) -> str:
    """As in Hive. All that a path, a URL or a reader could take for more than text is escaped."""

    def escaped(text: str, first_too: bool) -> str:
        return f"%{ord(text[0]):02X}{quote(text[1:], safe='')}" if first_too else quote(text, safe="")

    # Readers pass over folders whose names begin so.
    key = escaped(column, column.startswith(("_", ".")))
    name = f"{key}={_HIVE_NULL if value is None else escaped(value, value == _HIVE_NULL)}"
    if len(name) > _MOST_NAME_BYTES:
        raise InputError(f"the value {str(value)[:40]!r}... of {column!r} is too long to name a folder")
    return name


def _folders_of(rows: pa.RecordBatch, column: str) -> tuple[list[str], np.ndarray]:
    """The distinct folders, and the number of each row's."""
    coded = rows[column].cast(pa.large_string()).dictionary_encode(null_encoding="encode")
    return [folder_name(column, value) for value in coded.dictionary.to_pylist()], coded.indices.to_numpy()


@dataclass(frozen=True, eq=False)
class _SpillSelected(Work):
    """Rows under the key (a hash of their folder, position). The totals are the rows, and bytes read."""

    columns: ExportedColumns
    selection: Selection
    edges: np.ndarray
    partition_by: str | None
    buffer_bytes: int

    def perform(self, backend: Backend, context: None, block: Block, folder: Location) -> Receipt:
        writer, totals, sampled = RunWriter(folder, self.buffer_bytes), np.zeros(2, np.int64), []
        rng, (low, high) = (
            np.random.default_rng(block.index),
            self.edges[block.index : block.index + 2].tolist(),
        )
        for start, table in read_in_steps(self.columns, low, high, self.buffer_bytes):
            offsets = np.flatnonzero(self.selection.read(start, start + len(table)))
            totals += len(offsets), table.nbytes
            if len(offsets):
                rows = sortable(table.take(offsets))
                hashes, n_keys = self._hashes(rows), -(-rows.nbytes // _BYTES_PER_KEY)
                writer.add(rows.add_column(0, "", pack_keys(hashes, start + offsets)))
                for at in rng.integers(len(rows), size=n_keys):
                    sampled.append([int(hashes[at]), start + int(offsets[at]), rows.nbytes // n_keys + 1])
        return Receipt(writer.finish(), totals, sampled)  # type: ignore[arg-type]

    def _hashes(self, rows: pa.RecordBatch) -> np.ndarray:
        if self.partition_by is None:
            return np.zeros(len(rows), np.int64)
        names, numbers = _folders_of(rows, self.partition_by)
        hashes = [int.from_bytes(hashlib.blake2b(name.encode(), digest_size=7).digest()) for name in names]
        return np.array(hashes, np.int64)[numbers]


@dataclass(frozen=True, eq=False)
class _WriteFiles(Work):
    runs: Runs
    cuts: np.ndarray
    schema: pa.Schema
    categories: Mapping[str, pa.Array]
    partition_by: str | None
    window_bytes: int

    def perform(self, backend: Backend, context: None, block: Block, folder: Location) -> Receipt:
        files = []
        for name, pieces in groupby(self._pieces(block.index), itemgetter(0)):
            (folder / name).make_folder()
            written = write_part(folder / name, map(itemgetter(1), pieces), self.schema)
            files += [file._replace(name=f"{name}/{file.name}".lstrip("/")) for file in written]
        return Receipt(files)

    def _pieces(self, task: int) -> Iterator[tuple[str, pa.Table]]:
        """The task's rows in order, with their folders."""
        low, high = map(tuple, self.cuts[task : task + 2, :2].tolist())
        for keyed in self.runs.scan(low, high, self.window_bytes):
            rows = keyed.remove_column(0)
            table = with_categories(pa.table(rows).select(self.schema.names), self.categories)
            if self.partition_by is None:
                yield "", table
                continue
            names, numbers = _folders_of(rows, self.partition_by)
            for start, stop in pairwise([*np.flatnonzero(np.diff(numbers, prepend=-1)).tolist(), len(rows)]):
                yield names[numbers[start]], table.slice(start, stop - start)
