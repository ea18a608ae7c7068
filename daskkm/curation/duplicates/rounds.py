"""The rule, in rounds: keep the rows that no earlier open row can match, and drop those that they match.

Between rounds, no kept row matches an open one. So an open row with no earlier open match is kept.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from daskkm.curation.duplicates.centers import ClusterGroups
from daskkm.curation.duplicates.search import GroupTask, RowStore, SearchGroups, SettleFirst
from daskkm.curation.duplicates.segments import Segment
from daskkm.curation.duplicates.statuses import (
    DROPPED,
    KEPT,
    NEWLY_KEPT,
    OPEN,
    WAITING,
    marked,
    matched,
    save_statuses,
)
from daskkm.curation.runs import Runs, ScratchFile
from daskkm.curation.stages import Receipt, Workspace, discard
from daskkm.files.locations import Location

_SETTLED_ROWS = 16_384  # in one task; a search in clusters is faster for more
_UNDECIDED = OPEN | WAITING


class Rounds:
    """Each step is a stage with a folder of its own, so a resumed run passes through the finished ones."""

    def __init__(
        self, space: Workspace, folder: Location, store: RowStore, groups: ClusterGroups, id_type: pa.DataType
    ) -> None:
        self._space, self._folder, self._groups, self._id_type = space, folder, groups, id_type
        self.store, self.count = store, 0
        self._matches: list[ScratchFile] = []
        (self._capacity,) = space.settled(folder / "capacity.json", lambda: [store.capacity]).tolist()

    def run(self) -> Runs:
        """Decide every row. Returns the matches with kept rows, among which is each dropped row's best."""
        if self.store.statuses.count(NEWLY_KEPT):  # the references
            self._drop_matches(WAITING)
        few, searching_pays = min(_SETTLED_ROWS, self._capacity), True
        while n_open := self.store.statuses.count(_UNDECIDED):
            self.count += 1
            # A search decides only the head of each chain. Going in order decides any few rows.
            searches = self.count == 1 or (searching_pays and n_open > few)
            if searches:
                self._keep_unmatched()
            else:
                self._keep_first(few)
            self._drop_matches(OPEN)
            if searches:
                searching_pays = n_open - self.store.statuses.count(_UNDECIDED) > few
        return self._space.merged(self._folder, Receipt(self._matches))

    def _keep_unmatched(self) -> None:
        folder = self._folder / f"searching-{self.count}"
        marks = self._space.merged(folder, self._search(folder, [(_UNDECIDED, _UNDECIDED)], OPEN, None))

        def decide(segment: Segment, statuses: np.ndarray) -> np.ndarray:
            return np.where((statuses == OPEN) & ~marked(marks, segment, self._window), NEWLY_KEPT, statuses)

        self._update(folder, decide)
        discard(marks)

    def _keep_first(self, n_rows: int) -> None:
        folder = self._folder / f"settling-{self.count}"
        marks = Runs(
            folder, self._space.over_tasks(folder, SettleFirst(self.store, n_rows), np.ones(1), 0).files
        )
        self._update(
            folder, lambda segment, old: np.where(marked(marks, segment, self._window), NEWLY_KEPT, old)
        )

    def _drop_matches(self, waiting_becomes: int) -> None:
        """Rows that are dropped already ask too, since a newly kept row may be more like them."""
        folder, asking = self._folder / f"matching-{self.count}", _UNDECIDED | DROPPED
        # The two directions are tasks apart, so that no task holds part of a clump and reads all of it.
        found = self._search(folder, [(NEWLY_KEPT, asking), (asking, NEWLY_KEPT)], asking, self._id_type)
        matches = self._space.merged(folder, found)
        below = matches.folder.path.removeprefix(self._folder.path).lstrip("/")
        self._matches += [file._replace(name=f"{below}/{file.name}") for file in matches.files]

        def decide(segment: Segment, statuses: np.ndarray) -> np.ndarray:
            changes = [matched(matches, segment, self._window), statuses == NEWLY_KEPT, statuses == WAITING]
            return np.select(changes, [DROPPED, KEPT, waiting_becomes], statuses.astype(int))

        self._update(folder, decide)

    def _search(
        self, folder: Location, sides: Sequence[tuple[int, int]], asking: int, id_type: pa.DataType | None
    ) -> Receipt:
        """``sides`` are the statuses of hosts and of their guests."""
        statuses, tasks, costs = self.store.statuses, [], []
        for hosts, guests in sides:
            visitors = statuses.residents(guests)
            for group, n_hosts in enumerate(statuses.residents(hosts).tolist() if visitors.any() else []):
                n_parts = min(math.ceil(n_hosts / self._capacity), len(statuses.segments))
                for part in range(n_parts):
                    tasks.append(GroupTask(group, part, n_parts, hosts, guests))
                    costs.append(n_hosts / n_parts + min(visitors[group], self._capacity) + visitors.mean())
        work = SearchGroups(self.store, self._groups, tasks, asking, id_type)
        n_bytes = int(sum(costs)) * statuses.segments[-1].record.itemsize
        return self._space.over_tasks(folder, work, np.array(costs), n_bytes)

    @property
    def _window(self) -> int:
        return self._space.buffer_bytes

    def _update(self, folder: Location, decide: Callable[[Segment, np.ndarray], np.ndarray]) -> None:
        old = self.store.statuses
        new = save_statuses(folder, old.segments, lambda segment: decide(segment, old.read(segment)))
        self.store = replace(self.store, statuses=new)
        old.discard()
