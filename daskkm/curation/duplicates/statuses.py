"""What is known of each row so far: a byte for each address, in a file that each step writes anew."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from daskkm.curation.duplicates.segments import Segment
from daskkm.curation.runs import Runs, ScratchFile, key_field, new_file, pack_keys, read_exactly
from daskkm.curation.stages import Receipt
from daskkm.files.locations import Location

# Bits, so that a set of statuses is their sum.
OPEN = 1
WAITING = 2  # open, and cannot be kept in this round, since an earlier open row may match it
NEWLY_KEPT = 4  # the rows that it matches are still to be found
KEPT = 8
DROPPED = 16
_EACH = np.array([OPEN, WAITING, NEWLY_KEPT, KEPT, DROPPED], np.uint8)


@dataclass(frozen=True, eq=False)
class Statuses:
    segments: Sequence[Segment]
    folder: Location
    file: ScratchFile
    counts: np.ndarray  # for each status, its residents in each group

    def read(self, segment: Segment) -> np.ndarray:
        return read_exactly(self.folder, self.file.name, segment.address, segment.n_rows)

    def residents(self, wanted: int) -> np.ndarray:
        """For each group, how many have one of the ``wanted`` statuses."""
        return self.counts[(_EACH & wanted) > 0].sum(axis=0)

    def count(self, wanted: int) -> int:
        return int(self.residents(wanted).sum())

    def discard(self) -> None:
        (self.folder / self.file.name).remove()


def save_statuses(
    folder: Location, segments: Sequence[Segment], decide: Callable[[Segment], np.ndarray]
) -> Statuses:
    """Write what ``decide`` says of each segment, unless an earlier attempt has done so."""
    receipt = folder / "statuses.json"
    if not receipt.exists():
        folder.make_folder()
        counts, size = np.zeros((len(_EACH), segments[0].n_groups), np.int64), 0
        with new_file(folder) as (name, file):
            for segment in segments:
                statuses, bounds = decide(segment), segment.bounds()
                size += file.write(statuses.astype(np.uint8).tobytes())
                counts += [
                    np.diff(np.searchsorted(np.flatnonzero(statuses == each), bounds)) for each in _EACH
                ]
        Receipt([ScratchFile(name, size)], counts).save(receipt)
    saved = Receipt.load(receipt)
    return Statuses(segments, folder, saved.files[0], np.asarray(saved.totals))


def as_marks(addresses: np.ndarray) -> pa.RecordBatch:
    """A set of addresses as words of 64 bits, which stay small however many tasks mark a row."""
    words, inverse = np.unique(addresses // 64, return_inverse=True)
    bits = np.zeros(len(words), np.uint64)
    np.bitwise_or.at(bits, inverse, np.uint64(1) << (addresses % 64).astype(np.uint64))
    return pa.record_batch({"key": pack_keys(words), "bits": bits})


def marked(runs: Runs, segment: Segment, window_bytes: int) -> np.ndarray:
    """Which rows of the segment are in runs of marks."""
    first, skipped = divmod(segment.address, 64)
    words = np.zeros((skipped + segment.n_rows) // 64 + 1, "<u8")
    for rows in runs.scan((first,), (first + len(words),), window_bytes):
        np.bitwise_or.at(words, key_field(rows, 0) - first, rows["bits"].to_numpy())
    return np.unpackbits(words.view(np.uint8), bitorder="little")[skipped : skipped + segment.n_rows].view(
        bool
    )


def matched(runs: Runs, segment: Segment, window_bytes: int) -> np.ndarray:
    """Which rows of the segment are in runs of matches."""
    found = np.zeros(segment.n_rows, bool)
    for rows in runs.scan((segment.address,), (segment.address + segment.n_rows,), window_bytes):
        found[key_field(rows, 0) - segment.address] = True
    return found
