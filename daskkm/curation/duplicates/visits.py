"""The pass that writes each row once, with the groups of clusters in which it may have a duplicate."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from daskkm.curation.duplicates.centers import ClusterGroups
from daskkm.curation.duplicates.corpus import Precedence, ranks_of
from daskkm.curation.duplicates.segments import write_segment
from daskkm.curation.duplicates.statuses import KEPT, NEWLY_KEPT, OPEN, WAITING
from daskkm.curation.runs import sortable
from daskkm.curation.stages import Receipt, Work
from daskkm.files.locations import Location
from daskkm.inputs.row_columns import RowColumns
from daskkm.kernels.cpu.pieces import gather
from daskkm.kernels.pairs import Borders, Route, product_margin, tile_size
from daskkm.passes.base import host_values
from daskkm.passes.checks import Check
from daskkm.protocols import Backend, Block, Rows

_LEAST_TILE_ROWS = 64


def unit_pieces(
    backend: Backend, check: Check, block: Block, values: np.ndarray, step: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The block's rows that have a direction, as unit rows with their offsets. Bad rows are refused."""
    is_checked = check.hides_overflow(block)
    if is_checked:
        check.apply(backend, None, block)
    for start in range(0, len(block.values), step):
        offsets = np.arange(start, min(start + step, len(block.values)))
        unit = gather(Rows(values, None, check.preparation), offsets)
        usable = np.isfinite(unit).all(axis=1)
        if not usable.all():
            if not is_checked:
                check.apply(backend, None, block)
            is_checked, unit, offsets = True, unit[usable], offsets[usable]
        if len(offsets):
            yield unit, offsets


@dataclass(frozen=True, eq=False)
class RouteRows(Work):
    """Writes a segment. The one example is its row count; the totals are each cluster's rows and visits."""

    check: Check
    groups: ClusterGroups
    threshold: float
    probes: int | None
    ids: RowColumns
    preferred: Precedence | None
    first_position: int
    is_reference: bool
    record: np.dtype
    buffer_bytes: int

    def begin(self, backend: Backend, dtype: np.dtype) -> Borders:
        return Borders(backend, self.groups.centers, self.threshold)

    def perform(self, backend: Backend, context: Borders, block: Block, folder: Location) -> Receipt:
        (n_clusters, n_features), group_of = self.groups.centers.shape, self.groups.group_of
        values, n_groups = host_values(backend, block), len(self.groups.edges) - 1
        start, stop = block.start, block.start + len(values)
        preferred = None if self.preferred is None else self.preferred.read(start, stop)
        ranks = ranks_of(self.first_position + np.arange(start, stop), preferred, self.record["rank"])
        routes = Route(np.full(len(values), -1, np.int32), *np.zeros((2, len(values)), np.float32))
        statuses = np.full(len(values), NEWLY_KEPT if self.is_reference else OPEN, np.uint8)
        visits, totals = (
            np.zeros((-(-n_groups // 8), len(values)), np.uint8),
            np.zeros((2, n_clusters), np.int64),
        )

        step = max(_LEAST_TILE_ROWS, 2 * tile_size(backend, self.buffer_bytes) // max(n_clusters, n_features))
        for unit, offsets in unit_pieces(backend, self.check, block, values, step):
            route, rows, clusters = context.route(backend, unit, self.probes)
            totals += [np.bincount(each, minlength=n_clusters) for each in (route.home, clusters)]
            for whole, part in zip(routes, route, strict=True):
                whole[offsets] = part
            visited = np.zeros((n_groups, len(unit)), bool)
            visited[group_of[clusters], rows] = True
            visits[:, offsets] = np.packbits(visited, axis=0, bitorder="little")
            repeats = offsets[self._repeats(unit, route.home, ranks[offsets])]
            statuses[repeats] = KEPT if self.is_reference else WAITING

        order = np.argsort(routes.home, kind="stable")[np.count_nonzero(routes.home < 0) :]
        visits = visits[:, order]
        by_group = np.array([np.packbits(visits[group // 8] & (1 << group % 8)) for group in range(n_groups)])

        def records() -> Iterator[np.ndarray]:
            for some in np.array_split(order, 1 + 8 * len(order) * self.record.itemsize // self.buffer_bytes):
                piece = np.empty(len(some), self.record)
                for name, column in {"rank": ranks, **routes._asdict(), "vector": values}.items():
                    piece[name] = column[some]
                yield piece

        bounds = np.searchsorted(routes.home[order], self.groups.edges)
        ids = sortable(self.ids.read(start, stop)).take(order)
        file = write_segment(folder, bounds, statuses[order], by_group, records(), ids)
        return Receipt([file], totals, [[len(order)]])

    def _repeats(self, unit: np.ndarray, homes: np.ndarray, ranks: np.ndarray) -> np.ndarray:
        """The rows that may match the one before them in their home. Most of a clump then needs no search.

        Of a reference, only the equal ones: the first wins every tie, so they are nobody's match.
        """
        order = np.lexsort((ranks, homes))
        follows = np.flatnonzero(np.diff(homes[order]) == 0)
        earlier, later = order[follows], order[follows + 1]
        if self.is_reference:
            alike = unit[earlier, 0] == unit[later, 0]
            return later[alike][(unit[earlier[alike]] == unit[later[alike]]).all(axis=1)]
        scores = np.einsum("nd,nd->n", unit[earlier], unit[later])
        return later[scores >= self.threshold - product_margin(unit.shape[1], False)]
