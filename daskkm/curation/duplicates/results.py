"""Writing the table of duplicates, and what a report says of it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from daskkm.curation.duplicates.driver import Search
from daskkm.curation.duplicates.verdicts import Verdicts
from daskkm.curation.parts import Parts, write_part
from daskkm.curation.runs import Runs, key_field, pack_keys, write_run
from daskkm.curation.stages import Receipt, Work, Workspace
from daskkm.files.locations import Location
from daskkm.fitting.frames import to_pandas
from daskkm.protocols import Backend, Block

_THRESHOLDS = (0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.92, 0.94, 0.95, 0.96, 0.97, 0.98, 0.99, 0.995, 0.999, 1.0)
_EXAMPLES = 3  # between each two thresholds
_GROUPS = 10
_MATCHES_IN_A_TASK = 2**24


@dataclass(frozen=True, eq=False)
class DuplicateCounts:
    by_threshold: dict[float, int]  # the duplicates with at least this similarity
    by_reference: list[int]  # the duplicates of each reference's rows
    # A row is one of the input, and a match is a position in the corpus.
    examples: list[tuple[int, int, float]]  # a row, its match, and their similarity
    groups: list[tuple[int, int, int]]  # the largest: their duplicates, the first of those, and their match


def write_verdicts(space: Workspace, search: Search, threshold: float) -> tuple[Parts, DuplicateCounts]:
    """Write a Parquet file for each block."""
    thresholds = np.array([threshold, *(each for each in _THRESHOLDS if each > threshold)])
    work = _WriteVerdicts(search.verdicts, thresholds)
    folder, n_bytes = search.folder / "writing", search.verdicts.matches.size
    written = space.over_tasks(folder, work, np.diff(search.block_edges), n_bytes)
    search.verdicts.columns.fingerprint()

    examples = []
    for band in range(len(thresholds)):
        pairs = [
            (int(row), int(earlier), similarity)
            for at, row, earlier, similarity in written.examples
            if at == band
        ]
        examples += pairs[:: -(-len(pairs) // _EXAMPLES) or 1]
    counts = np.asarray(written.totals).tolist()
    by_threshold = dict(zip(thresholds.tolist(), counts, strict=False))
    examples.sort(key=lambda pair: pair[2])
    matched = space.merged(folder, Receipt([file for file in written.files if file.n_pages]))
    edges = np.arange(0, search.verdicts.first_position + search.block_edges[-1], _MATCHES_IN_A_TASK)
    grouping = _FindLargestGroups(matched, edges, space.buffer_bytes)
    costs = np.ones(len(edges) if matched.files else 0)
    groups = _largest(space.over_tasks(search.folder / "grouping", grouping, costs, matched.size).examples)
    parts = Parts(folder, [file for file in written.files if not file.n_pages])
    return parts, DuplicateCounts(by_threshold, counts[len(thresholds) :], examples, groups)


def _largest(groups: list) -> list:
    return sorted(map(tuple, groups), key=lambda group: (-group[0], group[2]))[:_GROUPS]


@dataclass(frozen=True, eq=False)
class _FindLargestGroups(Work):
    """Among the matches in one range of positions."""

    matched: Runs
    starts: np.ndarray
    window_bytes: int

    def perform(self, backend: Backend, context: None, block: Block, folder: Location) -> Receipt:
        start, groups = int(self.starts[block.index]), []
        for rows in self.matched.scan((start,), (start + _MATCHES_IN_A_TASK,), self.window_bytes):
            matches, firsts = np.unique(key_field(rows, 0), return_index=True)
            counts = np.add.reduceat(rows["count"].to_numpy(), firsts)
            found = np.stack([counts, np.minimum.reduceat(rows["row"].to_numpy(), firsts), matches], axis=1)
            groups += found[np.argsort(-counts, kind="stable")[:_GROUPS]].tolist()
        return Receipt(examples=_largest(groups))


@dataclass(frozen=True, eq=False)
class _WriteVerdicts(Work):
    """The totals count the duplicates at each threshold, and then those of each reference.

    Beside its file, a task writes a run that counts the duplicates of each match.
    """

    verdicts: Verdicts
    thresholds: np.ndarray

    def perform(self, backend: Backend, context: None, block: Block, folder: Location) -> Receipt:
        edges = self.verdicts.edges
        start, stop = edges[block.index : block.index + 2].tolist()
        found = self.verdicts.decide(start, stop)
        positions, earlier, similarity, references, _ = found
        tables = self.verdicts.tables(start, stop, found)
        bands = np.searchsorted(self.thresholds, similarity, side="right") - 1
        counts = np.bincount(bands, minlength=len(self.thresholds))[::-1].cumsum()[::-1]
        n_examples = -(-_EXAMPLES // (len(edges) - 1))
        examples = [
            [band, int(positions[row]), int(earlier[row]), float(similarity[row])]
            for band in range(len(self.thresholds))
            for row in np.flatnonzero(bands == band)[-n_examples:]
        ]
        totals = np.append(counts, np.bincount(references, minlength=self.verdicts.n_references + 1)[:-1])
        files = write_part(folder, tables, _for_pandas(self.verdicts.schema))
        if len(positions):
            matches, firsts, sizes = np.unique(earlier, return_index=True, return_counts=True)
            batch = pa.record_batch([pack_keys(matches), sizes, positions[firsts]], ["key", "count", "row"])
            files.append(write_run(folder, [batch]))
        return Receipt(files, totals, examples)


def _for_pandas(schema: pa.Schema) -> pa.Schema:
    """Tell pandas which integers have nulls. It would read them as floats, and round large ids."""
    fields = [field for field in schema if field.name in ("duplicate_of", "reference")]
    nulls = {field.name: pa.nulls(1, field.type) for field in fields if pa.types.is_integer(field.type)}
    if not nulls:
        return schema
    frame = to_pandas(pa.table(nulls))
    return schema.with_metadata(pa.Schema.from_pandas(frame, preserve_index=False).metadata)
