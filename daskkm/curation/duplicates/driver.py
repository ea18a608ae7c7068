"""A search for duplicates from the centres to the matches, and the verdict on each row."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from daskkm.curation.duplicates.centers import choose_groups, pick_rows
from daskkm.curation.duplicates.query import DuplicateQuery
from daskkm.curation.duplicates.search import SearchGroups
from daskkm.curation.duplicates.visits import SpillVisits, unit_pieces
from daskkm.curation.runs import Runs, key_field, sortable
from daskkm.curation.stages import Receipt, Work, Workspace, discard, read_in_steps
from daskkm.engine import format_size
from daskkm.files.locations import Location
from daskkm.fitting.labelling import locating_bad_rows
from daskkm.inputs.row_columns import RowColumns
from daskkm.kernels.pairs import Borders, UnitRows, best_of_each, compare, tile_size
from daskkm.passes.checks import Check
from daskkm.protocols import Backend, Block, center_dtype
from daskkm.protocols.passes import Footprint

AUDITED_ROWS = 1024
_VISIT_COST = 150  # reading and gathering a row for one visit, in comparisons
_OUR_NAMES = ("keep", "duplicate_of", "similarity")


@dataclass(frozen=True, eq=False)
class Verdicts:
    """The table of duplicates, any range of which a worker can make from the matches."""

    matches: Runs
    columns: RowColumns
    buffer_bytes: int

    @property
    def schema(self) -> pa.Schema:
        ids, *kept = self.columns.schema
        ours = zip(_OUR_NAMES, (pa.bool_(), ids.type, pa.float64()), strict=True)
        return pa.schema([ids, *ours, *kept])

    def decide(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, pa.ChunkedArray]:
        """The duplicates' positions, and of their best matches the positions, similarities and ids."""
        id_type = sortable(self.columns.schema.empty_table()).schema.types[0]
        pieces, ids = [(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))], []
        for rows in self.matches.scan((start,), (stop,), self.buffer_bytes // 4):
            found = key_field(rows, 0), rows["earlier"].to_numpy(), rows["similarity"].to_numpy()
            best = best_of_each(found[0], found[2], found[1])
            pieces.append((found[0][best], found[1][best], found[2][best]))
            ids.append(rows["id"].take(best))
        positions, earlier, similarity = map(np.concatenate, zip(*pieces, strict=True))
        return positions, earlier, similarity, pa.chunked_array(ids, id_type)

    def tables(
        self, start: int, stop: int, positions: np.ndarray, similarity: np.ndarray, ids: pa.ChunkedArray
    ) -> Iterator[pa.Table]:
        """All rows of the range, given what ``decide`` found in it."""
        keep = np.ones(stop - start, bool)
        keep[positions - start] = False
        match = pa.array(np.cumsum(~keep) - 1, mask=keep)
        ours = pa.table([keep, ids.take(match), pa.array(similarity).take(match)], _OUR_NAMES)
        for first, carried in read_in_steps(self.columns, start, stop, self.buffer_bytes):
            own_ids, *kept = carried.columns
            columns = [own_ids, *ours.slice(first - start, len(carried)).columns, *kept]
            yield pa.table(columns, self.schema.names).cast(self.schema)

    def read(self, start: int, stop: int) -> pa.Table:
        positions, _, similarity, ids = self.decide(start, stop)
        return pa.concat_tables(self.tables(start, stop, positions, similarity, ids))


@dataclass(frozen=True, eq=False)
class Search:
    """A finished search."""

    verdicts: Verdicts
    folder: Location  # for further stages
    block_edges: np.ndarray
    n_clusters: int
    n_usable: int  # rows that have a direction
    n_visits: int
    n_comparisons: int
    # With probes, rows that were also compared with all others: their positions, and how many are duplicates.
    audited: np.ndarray
    n_audited_duplicates: int


def search_duplicates(space: Workspace, query: DuplicateQuery) -> Search:
    dataset, buffer_bytes = query.dataset, space.buffer_bytes
    dtype, columns = dataset.values.dtype, dataset.row_columns.avoiding(*_OUR_NAMES)
    groups = choose_groups(space, query)
    n_clusters = len(groups.centers)
    footprint = Footprint(
        per_worker=2 * groups.centers.nbytes + Borders.table_bytes(n_clusters),
        purpose=f"a search with {n_clusters} clusters",
        remedy="use fewer clusters",
    )
    audited, n_audited_duplicates = np.empty(0, np.int64), 0
    with space.reading(dataset, footprint) as engine, locating_bad_rows(dataset):
        folder, edges = space.folder_for(engine), engine.block_edges
        spill = SpillVisits(
            query.check, groups, query.threshold, query.probes, columns.without_kept(), buffer_bytes
        )
        spilled = space.over_blocks(folder / "routing", spill, engine)
        if query.probes is not None:
            rows, audited = pick_rows(engine, query, min(AUDITED_ROWS, engine.shape[0]), center_dtype(dtype))
            work = _Audit(query.check, rows, audited, query.threshold, buffer_bytes)
            audit = space.over_blocks(folder / "auditing", work, engine)
            n_audited_duplicates = int(np.count_nonzero(audit.totals))

    residents, visits = np.asarray(spilled.totals, np.float64)
    comparisons = residents * (visits - residents / 2 - 0.5)
    n_usable, n_visits, n_comparisons = (int(each.sum()) for each in (residents, visits, comparisons))
    copies = space.merged(folder / "routing", spilled)
    space.say(
        f"{n_clusters:,} cluster(s), {n_visits / max(n_usable, 1):.2f} visit(s) a row, "
        f"at most {n_comparisons:,} comparisons ({n_comparisons / max(n_usable * (n_usable - 1) / 2, 1):.2%} "
        f"of all pairs), {format_size(copies.size)} of scratch files"
    )

    costs = np.add.reduceat((comparisons + _VISIT_COST * visits) * (residents > 0), groups.edges[:-1])
    search = SearchGroups(
        copies, np.flatnonzero(costs), query.threshold, dataset.n_features, dtype, buffer_bytes
    )
    found = space.over_tasks(folder / "searching", search, costs[costs > 0], copies.size)
    discard(copies)
    verdicts = Verdicts(space.merged(folder / "searching", found), columns, buffer_bytes)
    counts = n_clusters, n_usable, n_visits, n_comparisons
    return Search(verdicts, folder, edges, *counts, audited, n_audited_duplicates)


@dataclass(frozen=True, eq=False)
class _Audit(Work):
    """Compares some rows with all others. The totals count the blocks in which each has a match."""

    check: Check
    rows: np.ndarray
    positions: np.ndarray
    threshold: float
    buffer_bytes: int

    def perform(self, backend: Backend, context: None, block: Block, folder: Location) -> Receipt:
        later = np.flatnonzero(self.positions > block.start)
        if not len(later):
            return Receipt()
        audited = UnitRows(backend, self.rows, self.positions, self.threshold)
        step = max(1, self.buffer_bytes // self.rows[0].nbytes)
        for unit, offsets in unit_pieces(backend, self.check, block, step):
            others = UnitRows(backend, unit, block.start + offsets, self.threshold)
            compare(
                backend,
                audited,
                later,
                others,
                range(len(unit)),
                False,
                tile_size(backend, self.buffer_bytes),
            )
        return Receipt(totals=(audited.partner >= 0).astype(np.int64))
