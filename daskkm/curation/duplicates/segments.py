"""The one copy of the rows in the scratch folder: a segment for each block, in order of home.

A segment's file holds where each group's residents begin, each row's first status, for each group a bit for
each row that visits it, the records, and the ids. A row's address counts through all segments.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from daskkm.curation.runs import ScratchFile, missing_from, new_file, read_exactly
from daskkm.files.locations import Location

_STRETCH_BYTES = 2**23  # of records that are fetched or mapped at one time


def record_dtype(rank_dtype: np.dtype, n_features: int, dtype: np.dtype) -> np.dtype:
    """A row as it is stored, with its rank and its route."""
    route = [("home", "<i4"), ("score", "<f4"), ("cutoff", "<f4")]
    return np.dtype([("rank", rank_dtype), *route, ("vector", dtype, (n_features,))])


def write_segment(
    folder: Location,
    bounds: np.ndarray,
    statuses: np.ndarray,
    visits: np.ndarray,
    records: Iterable[np.ndarray],
    ids: pa.RecordBatch,
) -> ScratchFile:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, ids.schema) as stream:
        stream.write_batch(ids)
    with new_file(folder) as (name, file):
        size = sum(file.write(part.tobytes()) for part in (bounds.astype("<i8"), statuses, visits))
        size += sum(file.write(piece.view(np.uint8).data) for piece in records)
        return ScratchFile(name, size + file.write(sink.getvalue()))


@dataclass(frozen=True, eq=False)
class Segment:
    folder: Location
    file: ScratchFile
    address: int  # of its first row
    n_rows: int
    n_groups: int
    record: np.dtype
    source: int  # the number of its dataset

    @property
    def _statuses_at(self) -> int:
        return 8 * (self.n_groups + 1)

    def _visits_at(self, group: int) -> int:
        return self._statuses_at + self.n_rows + group * -(-self.n_rows // 8)

    def _record_at(self, row: int) -> int:
        return self._visits_at(self.n_groups) + row * self.record.itemsize

    def _read(self, start: int, stop: int) -> np.ndarray:
        return read_exactly(self.folder, self.file.name, start, stop - start)

    def bounds(self) -> np.ndarray:
        """The first resident of each group, and then the number of rows."""
        return self._read(0, self._statuses_at).view("<i8")

    def first_statuses(self) -> np.ndarray:
        return self._read(self._statuses_at, self._visits_at(0))

    def visitors(self, group: int) -> np.ndarray:
        """Which rows visit a cluster of the group that is not their home."""
        bits = self._read(self._visits_at(group), self._visits_at(group + 1))
        return np.unpackbits(bits, count=self.n_rows).view(bool)

    def records(self, rows: np.ndarray) -> np.ndarray:
        """``rows`` ascend, and are not none."""
        width = self.record.itemsize
        taken = np.empty((len(rows), width), np.uint8)
        cuts = np.flatnonzero(np.diff(rows * width // _STRETCH_BYTES)) + 1
        for some, out in zip(np.split(rows, cuts), np.split(taken, cuts), strict=True):
            stretch = self._stretch(self._record_at(int(some[0])), self._record_at(int(some[-1]) + 1))
            np.take(stretch.reshape(-1, width), some - some[0], axis=0, out=out, mode="clip")
        return taken.view(self.record)[:, 0]

    def _stretch(self, start: int, stop: int) -> np.ndarray:
        """A local file is mapped, since visitors are a small part of the rows that lie between them."""
        if not self.folder.is_local:
            return self._read(start, stop)
        path = os.path.join(self.folder.path, self.file.name)
        try:
            return np.asarray(np.memmap(path, np.uint8, "r", start, (stop - start,)))
        except (FileNotFoundError, ValueError):
            raise missing_from(self.folder) from None

    def ids(self) -> pa.Array:
        content = pa.py_buffer(self._read(self._record_at(self.n_rows), self.file.size))
        return pa.ipc.open_stream(content).read_next_batch().column(0)
