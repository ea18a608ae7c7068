"""The tasks that compare rows. Each holds some in memory, and reads the others from their segments."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from daskkm.curation.duplicates.centers import ClusterGroups, resident_rows
from daskkm.curation.duplicates.corpus import positions_of
from daskkm.curation.duplicates.segments import Segment
from daskkm.curation.duplicates.statuses import KEPT, OPEN, Statuses, as_marks
from daskkm.curation.runs import RunWriter, as_binary, pack_keys
from daskkm.curation.stages import Receipt, Work
from daskkm.files.locations import Location
from daskkm.kernels.cpu.pieces import prepare
from daskkm.kernels.pairs import Borders, Comparer, Route, UnitRows, keep_in_order, tile_size
from daskkm.protocols import Backend, Block, Preparation, center_dtype

_PREPARED_BYTES = 2**19  # at one time, so that they stay in a cache

Selection = tuple[Segment, np.ndarray, np.ndarray]
"""Some rows of a segment, ascending, and which of them ask for a match."""


class Loaded(NamedTuple):
    unit: UnitRows
    addresses: np.ndarray
    route: Route


@dataclass(frozen=True, eq=False)
class RowStore:
    """Loads rows from the segments, in bounded memory."""

    statuses: Statuses
    threshold: float
    n_features: int
    unit_dtype: np.dtype
    buffer_bytes: int

    @property
    def capacity(self) -> int:
        return resident_rows(self.buffer_bytes, self.n_features, self.unit_dtype)

    def windows(
        self,
        segments: Sequence[Segment],
        choose: Callable[[Segment, np.ndarray], np.ndarray],
        asking: int,
        size: int,
    ) -> Iterator[list[Selection]]:
        """The rows that ``choose`` takes, given a segment's statuses, at most ``size`` at a time."""
        held: list[Selection] = []
        room = size = max(1, size)
        for segment in segments:
            statuses = self.statuses.read(segment)
            rows = np.flatnonzero(choose(segment, statuses))
            while len(rows):
                some, rows = rows[:room], rows[room:]
                held.append((segment, some, (statuses[some] & asking) > 0))
                if not (room := room - len(some)):
                    yield held
                    held, room = [], size
        if held:
            yield held

    def load(self, backend: Backend, window: list[Selection], by_home: bool = False) -> Loaded:
        """Unit rows in order of rank, or of home and then rank."""
        records = [segment.records(rows) for segment, rows, _ in window]
        ranks, *route = (
            np.concatenate([each[name] for each in records]) for name in ("rank", *Route._fields)
        )
        order = np.lexsort((ranks, route[0])) if by_home else np.argsort(ranks)
        places, values = np.argsort(order), np.empty((len(order), self.n_features), self.unit_dtype)
        step = max(1, _PREPARED_BYTES // values[0].nbytes)
        while records:
            vectors = records.pop(0)["vector"]
            for start in range(0, len(vectors), step):
                stored = vectors[start : start + step]
                here, places = np.split(places, [len(stored)])
                unit = np.empty(stored.shape, center_dtype(stored.dtype))
                values[here] = prepare(stored, Preparation(unit_norm=True), unit)
        addresses = np.concatenate([segment.address + rows for segment, rows, _ in window])
        asking = np.concatenate([asks for _, _, asks in window])
        loaded = UnitRows(backend, values, ranks[order], self.threshold, asking[order])
        return Loaded(loaded, addresses[order], Route(*(column[order] for column in route)))

    def by_segment(self, addresses: np.ndarray) -> Iterator[tuple[Segment, np.ndarray]]:
        """Ascending addresses as rows of their segments."""
        segments = self.statuses.segments
        cuts = np.searchsorted(addresses, [segment.address for segment in segments[1:]])
        for segment, some in zip(segments, np.split(addresses, cuts), strict=True):
            if len(some):
                yield segment, some - segment.address

    def load_asking(self, backend: Backend, addresses: np.ndarray) -> Loaded:
        window = [
            (each, rows, np.ones(len(rows), bool)) for each, rows in self.by_segment(np.sort(addresses))
        ]
        return self.load(backend, window)


class GroupTask(NamedTuple):
    """Compares the residents of a group, in every ``n_parts``-th segment, with the group's visitors."""

    group: int
    part: int
    n_parts: int
    hosts: int  # the statuses of those residents
    guests: int  # and of those visitors


@dataclass(frozen=True, eq=False)
class SearchGroups(Work):
    """Finds matches for the rows whose status is ``asking``.

    Without an ``id_type`` it writes marks for those that may have one. With it, it writes under each one's
    address its best match in the task.
    """

    store: RowStore
    groups: ClusterGroups
    tasks: Sequence[GroupTask]
    asking: int
    id_type: pa.DataType | None

    def begin(self, backend: Backend, dtype: np.dtype) -> Borders:
        return Borders(backend, self.groups.centers, self.store.threshold)

    def perform(self, backend: Backend, context: Borders, block: Block, folder: Location) -> Receipt:
        task, store, segments = self.tasks[block.index], self.store, self.store.statuses.segments
        writer = RunWriter(folder, store.buffer_bytes // 4)
        comparer = Comparer(backend, tile_size(backend, store.buffer_bytes), self.id_type is not None)

        def residents(segment: Segment, statuses: np.ndarray, wanted: int = task.hosts) -> np.ndarray:
            chosen, span = (
                np.zeros(len(statuses), bool),
                slice(*segment.bounds()[task.group : task.group + 2]),
            )
            chosen[span] = statuses[span] & wanted
            return chosen

        def visitors(segment: Segment, statuses: np.ndarray) -> np.ndarray:
            away = segment.visitors(task.group) & ((statuses & task.guests) > 0)
            asking = task.guests & self.asking
            return away | residents(segment, statuses, asking) if asking else away

        for tile in store.windows(
            segments[task.part :: task.n_parts], residents, self.asking, store.capacity
        ):
            hosts = store.load(backend, tile, by_home=True)
            partners = np.full(len(hosts.addresses), -1)  # addresses, since guests come and go
            for window in store.windows(segments, visitors, self.asking, store.capacity // 2):
                guests = store.load(backend, window)
                comparer.meet(
                    guests.unit, hosts.unit, self._meetings(comparer, context, task.group, guests, hosts)
                )
                improved = hosts.unit.partner >= 0
                partners[improved] = guests.addresses[hosts.unit.partner[improved]]
                hosts.unit.partner[:] = -1
                self._write(writer, guests, hosts.addresses[guests.unit.partner])
                del guests  # before the next are read
            self._write(writer, hosts, partners)
            del hosts
        return Receipt(writer.finish())

    def _meetings(
        self, comparer: Comparer, borders: Borders, group: int, guests: Loaded, hosts: Loaded
    ) -> Iterator[tuple[np.ndarray, ...]]:
        low, high = self.groups.edges[group : group + 2].tolist()
        edges = np.searchsorted(hosts.route.home, np.arange(low, high + 1))
        step = max(1, comparer.tile // len(guests.addresses))
        for first in range(low, high, step):
            visits = borders.visitors(
                comparer.backend, guests.unit.rounded, guests.route, first, min(first + step, high)
            )
            for cluster, is_visitor in enumerate(visits, first):
                if len(columns := np.arange(edges[cluster - low], edges[cluster - low + 1])):
                    yield np.flatnonzero(guests.route.home == cluster), np.flatnonzero(is_visitor), columns

    def _write(self, writer: RunWriter, rows: Loaded, partners: np.ndarray) -> None:
        found = np.flatnonzero(rows.unit.matched)
        if not len(found):
            return
        if self.id_type is None:
            writer.add(as_marks(rows.addresses[found]))
            return
        found = found[np.argsort(partners[found])]
        ids, sources = [], []
        for segment, some in self.store.by_segment(partners[found]):
            ids.append(segment.ids().take(some).cast(self.id_type))
            sources.append(np.full(len(some), segment.source, np.int32))
        matches = {
            "key": pack_keys(rows.addresses[found]),
            "position": positions_of(rows.unit.ranks[found]),
            "earlier": as_binary(rows.unit.earlier[found, None]),
            "similarity": rows.unit.similarity[found],
            "source": np.concatenate(sources),
            "id": pa.concat_arrays(ids),
        }
        writer.add(pa.record_batch(matches))


@dataclass(frozen=True, eq=False)
class SettleFirst(Work):
    """One task, which goes through the first open rows in order and marks those that it keeps."""

    store: RowStore
    n_rows: int

    def perform(self, backend: Backend, context: None, block: Block, folder: Location) -> Receipt:
        store, segments = self.store, self.store.statuses.segments
        n_rows = min(self.n_rows, store.capacity)
        ranks, addresses = np.empty(0, segments[0].record["rank"]), np.empty(0, np.int64)
        for window in store.windows(segments, lambda _, statuses: statuses == OPEN, OPEN, n_rows):
            ranks = np.concatenate([ranks, *(segment.records(rows)["rank"] for segment, rows, _ in window)])
            addresses = np.concatenate([addresses, *(segment.address + rows for segment, rows, _ in window)])
            first = np.argsort(ranks)[:n_rows]
            ranks, addresses = ranks[first], addresses[first]
        loaded = store.load_asking(backend, addresses)
        kept = keep_in_order(
            backend, loaded.unit.values, store.threshold, tile_size(backend, store.buffer_bytes)
        )
        writer = RunWriter(folder, store.buffer_bytes)
        writer.add(as_marks(loaded.addresses[kept]))
        return Receipt(writer.finish())


@dataclass(frozen=True, eq=False)
class AuditRows(Work):
    """Compares some rows with all kept ones, in a task for each segment. The totals count their matches."""

    store: RowStore
    addresses: np.ndarray  # ascending

    def begin(self, backend: Backend, dtype: np.dtype) -> Loaded:
        return self.store.load_asking(backend, self.addresses)

    def perform(self, backend: Backend, context: Loaded, block: Block, folder: Location) -> Receipt:
        store, unit = self.store, context.unit
        audited = UnitRows(backend, unit.values, unit.ranks, store.threshold, unit.asking)
        comparer = Comparer(backend, tile_size(backend, store.buffer_bytes))
        segment = store.statuses.segments[block.index]
        for window in store.windows([segment], lambda _, statuses: statuses == KEPT, 0, store.capacity):
            kept = store.load(backend, window).unit
            comparer.one_way(audited, np.arange(len(unit.values)), kept, np.arange(len(kept.values)))
        return Receipt(totals=audited.matched[np.argsort(context.addresses)].astype(np.int64))
