"""A search for duplicates, from the centres to the verdicts."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from daskkm.curation.duplicates.centers import ClusterGroups, choose_groups
from daskkm.curation.duplicates.corpus import Corpus
from daskkm.curation.duplicates.estimates import count_comparisons
from daskkm.curation.duplicates.query import DuplicateQuery
from daskkm.curation.duplicates.rounds import Rounds
from daskkm.curation.duplicates.search import AuditRows, RowStore
from daskkm.curation.duplicates.segments import Segment, record_dtype
from daskkm.curation.duplicates.statuses import KEPT, save_statuses
from daskkm.curation.duplicates.verdicts import OUR_NAMES, Verdicts
from daskkm.curation.duplicates.visits import RouteRows
from daskkm.curation.runs import sortable
from daskkm.curation.stages import Workspace
from daskkm.files.digests import digest
from daskkm.files.locations import Location
from daskkm.fitting.prediction import locating_bad_rows
from daskkm.kernels.pairs import Borders
from daskkm.protocols.passes import Footprint

AUDITED_ROWS = 1024


class Audit(NamedTuple):
    """Of a search with probes."""

    rows: int  # that were compared with all kept rows
    duplicates: int  # those that an earlier kept row matches
    missed: int  # those of them that were kept


@dataclass(frozen=True, eq=False)
class Search:
    """A finished search."""

    verdicts: Verdicts
    folder: Location  # for further stages
    block_edges: np.ndarray
    n_clusters: int
    n_usable: int  # rows of the input that have a direction
    n_visits: int  # of those rows, their homes included
    n_comparisons: int
    n_rounds: int
    audit: Audit | None


def search_duplicates(space: Workspace, query: DuplicateQuery, corpus: Corpus) -> Search:
    """``corpus`` adds references and precedence to the query's dataset."""
    groups = choose_groups(space, query, corpus)
    segments: list[Segment] = []
    totals = np.zeros((2, len(groups.centers)), np.int64)
    for source in range(len(corpus.datasets)):  # the input is the last
        edges, own_totals = _route(space, query, corpus, groups, source, segments)
        totals += own_totals
    folder = space.scratch() / digest([segment.file.name for segment in segments])[:12]

    statuses = save_statuses(folder, segments, Segment.first_statuses)
    store = RowStore(
        statuses, query.threshold, query.dataset.n_features, corpus.unit_dtype, space.buffer_bytes
    )
    plain_ids = sortable(pa.schema([("id", corpus.id_type)]).empty_table()).schema.types[0]
    rounds = Rounds(space, folder, store, groups, plain_ids)
    matches = rounds.run()

    own = segments[1 - len(edges) :]
    addresses = np.array([*(segment.address for segment in own), own[-1].address + own[-1].n_rows])
    n_usable, n_all = int(own_totals[0].sum()), int(totals[0].sum())
    audit = None if query.probes is None else _audit(space, folder, rounds.store, addresses, query.seed)
    for segment in segments:
        (segment.folder / segment.file.name).remove()

    verdicts = Verdicts(
        matches,
        query.dataset.row_columns.avoiding(*OUR_NAMES[: 4 if corpus.references else 3]),
        edges,
        addresses,
        corpus.first_position,
        len(corpus.references),
        corpus.id_type,
        corpus.rank_dtype,
        space.buffer_bytes,
    )
    residents, visits = totals / max(n_all, 1)
    n_comparisons = count_comparisons(residents, visits, n_usable, n_all - n_usable)
    counts = len(groups.centers), n_usable, int(own_totals.sum()), n_comparisons, rounds.count
    return Search(verdicts, folder, edges, *counts, audit)


def _route(
    space: Workspace,
    query: DuplicateQuery,
    corpus: Corpus,
    groups: ClusterGroups,
    source: int,
    segments: list[Segment],
) -> tuple[np.ndarray, np.ndarray]:
    """Append a dataset's segments. Returns its blocks' edges, and its rows and visits by cluster."""
    dataset, n_clusters = corpus.datasets[source], len(groups.centers)
    is_reference = source < len(corpus.references)
    footprint = Footprint(
        per_worker=2 * groups.centers.nbytes + Borders.table_bytes(n_clusters),
        purpose=f"a search with {n_clusters} clusters",
        remedy="use fewer clusters",
    )
    record = record_dtype(corpus.rank_dtype, dataset.n_features, dataset.values.dtype)
    work = RouteRows(
        replace(query, dataset=dataset, n_clusters=None, model=None).check,
        groups,
        query.threshold,
        query.probes,
        dataset.row_columns.without_kept(),
        None if is_reference else corpus.preferred,
        int(corpus.starts[source]),
        is_reference,
        record,
        space.buffer_bytes,
    )
    with space.reading(dataset, footprint) as engine, locating_bad_rows(dataset):
        folder, edges = space.folder_for(engine) / f"routing-{source}", engine.block_edges
        routed = space.over_blocks(folder, work, engine)
    for file, (n_rows,) in zip(routed.files, routed.examples, strict=True):
        address = segments[-1].address + segments[-1].n_rows if segments else 0
        segments.append(Segment(folder, file, address, int(n_rows), len(groups.edges) - 1, record, source))
    return edges, np.asarray(routed.totals)


def _audit(space: Workspace, folder: Location, store: RowStore, addresses: np.ndarray, seed: int) -> Audit:
    """Compare random rows of the input with all kept rows."""
    n_rows, segments = int(addresses[-1] - addresses[0]), store.statuses.segments
    if not n_rows:
        return Audit(0, 0, 0)
    picked = np.random.default_rng(seed).choice(n_rows, min(AUDITED_ROWS, n_rows), replace=False)
    picked = addresses[0] + np.sort(picked)
    sizes = np.array([segment.file.size for segment in segments])
    found = space.over_tasks(folder / "auditing", AuditRows(store, picked), sizes, int(sizes.sum()))
    is_duplicate = np.asarray(found.totals) > 0
    statuses = np.concatenate([store.statuses.read(each)[rows] for each, rows in store.by_segment(picked)])
    return Audit(len(picked), int(is_duplicate.sum()), int((is_duplicate & (statuses == KEPT)).sum()))
