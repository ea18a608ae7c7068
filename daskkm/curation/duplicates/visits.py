"""The pass that sends each row to every group of clusters in which it may have a duplicate."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from daskkm.curation.duplicates.centers import ClusterGroups
from daskkm.curation.runs import RunWriter, as_binary, pack_keys, sortable
from daskkm.curation.stages import Receipt, Work
from daskkm.files.locations import Location
from daskkm.inputs.row_columns import RowColumns
from daskkm.kernels.pairs import Borders, tile_size
from daskkm.passes.base import rows_of
from daskkm.passes.checks import Check
from daskkm.protocols import Backend, Block

RESIDENT, VISITOR = 0, 1  # of a group
_LEAST_TILE_ROWS = 64


def unit_pieces(
    backend: Backend, check: Check, block: Block, step: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The block's rows that have a direction, as unit rows with their offsets. Bad rows are refused."""
    is_checked = check.hides_overflow(block)
    if is_checked:
        check.apply(backend, None, block)
    for start in range(0, len(block.values), step):
        offsets = np.arange(start, min(start + step, len(block.values)))
        unit = backend.gather(rows_of(block, check.preparation), offsets)
        usable = np.isfinite(unit).all(axis=1)
        if not usable.all():
            if not is_checked:
                check.apply(backend, None, block)
            is_checked, unit, offsets = True, unit[usable], offsets[usable]
        if len(offsets):
            yield unit, offsets


@dataclass(frozen=True, eq=False)
class SpillVisits(Work):
    """One copy of a row for each group, under the key (group, role, position), with its visits there.

    The totals count, for each cluster, its residents and all visits to it.
    """

    check: Check
    groups: ClusterGroups
    threshold: float
    probes: int | None
    ids: RowColumns
    buffer_bytes: int

    def begin(self, backend: Backend, dtype: np.dtype) -> Borders:
        return Borders(backend, self.groups.centers, self.threshold)

    def perform(self, backend: Backend, context: Borders, block: Block, folder: Location) -> Receipt:
        (n_clusters, n_features), group_of = self.groups.centers.shape, self.groups.group_of
        values = backend.download(block.values)
        ids = sortable(self.ids.read(block.start, block.start + len(values)))["id"]
        writer, totals = RunWriter(folder, 2 * self.buffer_bytes), np.zeros((2, n_clusters), np.int64)
        step = max(_LEAST_TILE_ROWS, 2 * tile_size(backend, self.buffer_bytes) // max(n_clusters, n_features))
        most_copies = max(1, self.buffer_bytes // 4 // values[0].nbytes)
        for unit, offsets in unit_pieces(backend, self.check, block, step):
            homes, rows, clusters = context.visits(unit, self.probes)
            totals += [np.bincount(each, minlength=n_clusters) for each in (homes, clusters)]
            clusters = np.sort(rows * n_clusters + clusters) % n_clusters  # a group's visits lie together
            starts = np.flatnonzero(np.diff(rows * n_clusters + group_of[clusters], prepend=-1))
            visits = pa.ListArray.from_arrays(np.append(starts, len(rows)), clusters.astype(np.int32))
            for first in range(0, len(starts), most_copies):
                some = starts[first : first + most_copies]
                group, home, offset = group_of[clusters[some]], homes[rows[some]], offsets[rows[some]]
                role = np.where(group == group_of[home], RESIDENT, VISITOR)
                copies = {
                    "key": pack_keys(group, role, block.start + offset),
                    "home": home.astype(np.int32),
                    "visits": visits.slice(first, len(some)),
                    "vector": as_binary(values[offset]),
                    "id": ids.take(offset),
                }
                writer.add(pa.record_batch(copies))
        return Receipt(writer.finish(), totals)
