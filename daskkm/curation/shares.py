"""A sample with equal shares for the clusters: the first rows of each, in order of preference."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from daskkm.curation.parts import Parts, write_part
from daskkm.curation.ranking import (
    Pick,
    Ranking,
    count_eligible,
    find_limits,
    rank_in_cluster,
    ranking_footprint,
)
from daskkm.curation.runs import Runs, RunWriter, key_field, pack_keys, sortable
from daskkm.curation.selection import Selection
from daskkm.curation.stages import Receipt, Work, Workspace, read_in_steps
from daskkm.errors import InputError
from daskkm.files.locations import Location
from daskkm.inputs.opened import Dataset
from daskkm.inputs.row_columns import RowColumns
from daskkm.passes.base import host_values
from daskkm.protocols import Backend, Block

NULL_MARKS = "_is_null"
_TASK_BYTES = 2**27
_MARKED_ROWS, _MARKED_AT_ONCE = 2**24, 2**17  # in a file, and in memory


@dataclass(frozen=True, eq=False)
class LabelledRows:
    """The labels that a fit or a prediction wrote."""

    dataset: Dataset  # two features: the label and the distance
    kept: list[pa.Field]  # to write; a further column of the dataset, NAME_is_null, marks the nulls of one
    n_clusters: int
    distance_dtype: np.dtype
    selection: Selection  # of the rows that may be picked
    ancestors: np.ndarray | None = None  # of each cluster, at each level


@dataclass(frozen=True, eq=False)
class BalancedSample:
    parts: Parts
    marks: Parts  # ``id`` and ``keep`` of all rows, in input order
    sizes: np.ndarray  # of each cluster, the rows that could be picked
    shares: np.ndarray  # and those that were
    seed: int


def equal_shares(sizes: np.ndarray, total: int) -> np.ndarray:
    """Shares that differ by at most one, except that no cluster gives more than it has.

    The rows that do not divide evenly come from the largest clusters.
    """
    order = np.argsort(sizes, kind="stable")
    ascending, n_left = sizes[order], np.arange(len(sizes), 0, -1)
    smaller = np.cumsum(ascending) - ascending
    first_capped = int(np.searchsorted(smaller + ascending * n_left, total))
    level, extra = divmod(total - int(smaller[first_capped]), int(n_left[first_capped]))
    shares = np.minimum(sizes, level)
    shares[order[len(sizes) - extra :]] += 1
    return shares


def shares_by_level(sizes: np.ndarray, total: int, ancestors: np.ndarray | None) -> np.ndarray:
    """Equal shares for the clusters of the top level, of which each shares its own out in the same way."""
    if ancestors is None or not ancestors.size:
        return equal_shares(sizes, total)
    order, shares = np.argsort(ancestors[:, -1], kind="stable"), np.empty_like(sizes)
    groups = np.split(order, np.flatnonzero(np.diff(ancestors[order, -1])) + 1)
    for members, share in zip(
        groups, equal_shares(np.array([sizes[each].sum() for each in groups]), total), strict=True
    ):
        shares[members] = shares_by_level(sizes[members], int(share), ancestors[members, :-1])
    return shares


def balanced_sample(
    space: Workspace, labelled: LabelledRows, size: int, pick: Pick, seed: int | None
) -> BalancedSample:
    """Two passes over the labels find each cluster's last row to take, so only the sample is spilled."""
    columns, n_clusters = labelled.dataset.row_columns, labelled.n_clusters
    with space.reading(labelled.dataset, ranking_footprint(size, n_clusters)) as engine:
        folder = space.folder_for(engine)
        folder.make_folder()
        if seed is None:
            seed = int(space.settled(space.scratch() / "seed.json", lambda: [np.random.randint(2**31)])[0])
        ranking = Ranking(n_clusters, labelled.selection, pick, seed)
        space.announce("counting")
        sizes = space.settled(folder / "sizes.json", lambda: count_eligible(engine, ranking))
        if size > sizes.sum():
            left = "are labelled and not excluded" if labelled.selection else "are labelled"
            raise InputError(f"size is {size:,}, but only {sizes.sum():,} rows {left}")
        shares = shares_by_level(sizes, size, labelled.ancestors)
        limits = space.settled(
            folder / "limits.json", lambda: find_limits(engine, ranking, shares).view(np.int64)
        )
        spill = _SpillRanked(ranking, shares, limits.view(np.uint64), columns, space.buffer_bytes)
        spilled = space.over_blocks(folder / "ranking", spill, engine)

    runs = space.merged(folder / "ranking", spilled)
    before = np.cumsum([0, *np.asarray(spilled.totals)])
    tasks = (before[:-1] / before[-1] * runs.size) // _TASK_BYTES
    cuts = np.append(np.flatnonzero(np.diff(tasks, prepend=-1)), n_clusters)
    ours = [("label", pa.int32()), ("distance", pa.from_numpy_dtype(labelled.distance_dtype))]
    schema = pa.schema([columns.schema[0], *ours, *labelled.kept])
    work = _WriteShares(runs, cuts, shares, schema, space.buffer_bytes // 2)
    written = space.over_tasks(folder / "taking", work, np.diff(before[cuts]), runs.size).files
    parts = Parts(folder / "taking", [file for file in written if not file.n_pages])

    chosen = space.merged(folder / "taking", Receipt([file for file in written if file.n_pages]))
    edges = np.append(np.arange(0, engine.shape[0], _MARKED_ROWS), engine.shape[0])
    marking = _WriteMarks(
        chosen, edges, pa.schema([columns.schema[0], ("keep", pa.bool_())]), space.buffer_bytes
    )
    marks = Parts(
        folder / "marking", space.over_tasks(folder / "marking", marking, np.diff(edges), chosen.size).files
    )
    return BalancedSample(parts, marks, sizes, shares, seed)


@dataclass(frozen=True, eq=False)
class _SpillRanked(Work):
    """The rows up to their cluster's limit, under their keys. The totals count them by label."""

    ranking: Ranking
    shares: np.ndarray
    limits: np.ndarray
    columns: RowColumns
    buffer_bytes: int

    def perform(self, backend: Backend, context: None, block: Block, folder: Location) -> Receipt:
        values = host_values(backend, block)
        keys = self.ranking.keys(block.start, values)
        labels, preferences, positions = keys.T
        most, last = self.limits[labels].T
        keys = keys[
            (self.shares[labels] > 0) & ((preferences < most) | ((preferences == most) & (positions <= last)))
        ]
        labels, _, positions = keys.T.astype(np.int64)

        writer = RunWriter(folder, self.buffer_bytes)
        low, high = (int(positions[0]), int(positions[-1]) + 1) if len(keys) else (0, 0)
        for start, table in read_in_steps(self.columns, low, high, self.buffer_bytes):
            own = slice(*np.searchsorted(positions, [start, start + len(table)]))
            carried = sortable(table).take(positions[own] - start)
            distances = values[positions[own] - block.start, 1].astype(np.float64)
            columns = [pack_keys(*keys[own].T), distances, *carried.columns]
            writer.add(pa.record_batch(columns, ["key", "distance", *carried.schema.names]))
        return Receipt(writer.finish(), np.bincount(labels, minlength=len(self.shares)))


@dataclass(frozen=True, eq=False)
class _WriteShares(Work):
    """A task writes a file of the sample, and runs of the same rows' ids under their positions."""

    runs: Runs
    cuts: np.ndarray  # the first label of each task, and then the end
    shares: np.ndarray
    schema: pa.Schema
    window_bytes: int

    def perform(self, backend: Backend, context: None, block: Block, folder: Location) -> Receipt:
        chosen = RunWriter(folder, self.window_bytes)
        return Receipt(write_part(folder, self._tables(block.index, chosen), self.schema) + chosen.finish())

    def _tables(self, task: int, chosen: RunWriter) -> Iterator[pa.Table]:
        low, high = self.cuts[task : task + 2].tolist()
        wanted = self.shares.copy()
        for rows in self.runs.scan((low,), (high,), self.window_bytes):
            labels = key_field(rows, 0)
            taken = rank_in_cluster(labels) < wanted[labels]
            wanted -= np.bincount(labels[taken], minlength=len(wanted))
            _, distances, ids, *kept = rows.filter(taken).columns
            chosen.add(pa.record_batch([pack_keys(key_field(rows, 2)[taken]), ids], ["key", "id"]))
            found = dict(zip(rows.schema.names[3:], kept, strict=True))
            for marks in found.keys() - self.schema.names:
                name = marks.removesuffix(NULL_MARKS)
                found[name] = pc.if_else(found.pop(marks).cast(pa.bool_()), None, found[name])
            yield pa.table({"id": ids, "label": labels[taken], "distance": distances} | found)
            if not wanted[low:high].any():
                return


@dataclass(frozen=True, eq=False)
class _WriteMarks(Work):
    """A row that is not chosen has no id, and so takes almost no space."""

    chosen: Runs
    edges: np.ndarray
    schema: pa.Schema
    window_bytes: int

    def perform(self, backend: Backend, context: None, block: Block, folder: Location) -> Receipt:
        low, high = self.edges[block.index : block.index + 2].tolist()
        spans = pairwise([*range(low, high, _MARKED_AT_ONCE), high])
        return Receipt(write_part(folder, (self._table(*span) for span in spans), self.schema))

    def _table(self, start: int, stop: int) -> pa.Table:
        keep, found = (
            np.zeros(stop - start, bool),
            list(self.chosen.scan((start,), (stop,), self.window_bytes)),
        )
        for rows in found:
            keep[key_field(rows, 0) - start] = True
        ids = pa.concat_arrays([rows["id"] for rows in found] or [pa.nulls(0)])
        return pa.table([ids.take(pa.array(keep.cumsum() - 1, mask=~keep)), keep], self.schema.names).cast(
            self.schema
        )
