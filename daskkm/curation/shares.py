"""A sample with equal shares for the clusters: the first rows of each, in order of preference."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from daskkm.curation.parts import Parts, write_part
from daskkm.curation.runs import Runs, RunWriter, key_field, pack_keys, sortable
from daskkm.curation.stages import Receipt, Work, Workspace, read_in_steps
from daskkm.errors import InputError
from daskkm.files.locations import Location
from daskkm.inputs.opened import Dataset
from daskkm.inputs.row_columns import RowColumns
from daskkm.protocols import Backend, Block

Pick = Literal["random", "nearest", "farthest"]

NULL_MARKS = "_is_null"
_TASK_BYTES = 2**27


@dataclass(frozen=True, eq=False)
class LabelledRows:
    """The labels that a fit or a prediction wrote."""

    dataset: Dataset  # two features: the label and the distance
    kept: list[pa.Field]  # to write; a further column of the dataset, NAME_is_null, marks the nulls of one
    n_clusters: int
    distance_dtype: np.dtype
    verdicts: RowColumns | None  # ``id`` and ``keep`` of the same rows, from dedup
    ancestors: np.ndarray | None = None  # of each cluster, at each level


@dataclass(frozen=True, eq=False)
class BalancedSample:
    parts: Parts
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
    columns = labelled.dataset.row_columns
    with space.reading(labelled.dataset) as engine:
        folder = space.folder_for(engine)
        if seed is None:
            seed = int(space.settled(space.scratch() / "seed.json", lambda: [np.random.randint(2**31)])[0])
        spill = _SpillRanked(labelled, columns, pick, seed, space.buffer_bytes)
        spilled = space.over_blocks(folder / "ranking", spill, engine)
    sizes = np.asarray(spilled.totals)
    if size > sizes.sum():
        space.scratch().remove()  # there is nothing to resume
        left = "are labelled and not excluded" if labelled.verdicts else "are labelled"
        raise InputError(f"size is {size:,}, but only {sizes.sum():,} rows {left}")
    shares = shares_by_level(sizes, size, labelled.ancestors)

    runs = space.merged(folder / "ranking", spilled)
    before = np.cumsum([0, *sizes])
    tasks = (before[:-1] / before[-1] * runs.size) // _TASK_BYTES
    cuts = np.append(np.flatnonzero(np.diff(tasks, prepend=-1)), len(sizes))
    ours = [("label", pa.int32()), ("distance", pa.from_numpy_dtype(labelled.distance_dtype))]
    schema = pa.schema([columns.schema[0], *ours, *labelled.kept])
    work = _WriteShares(runs, cuts, shares, schema, space.buffer_bytes // 2)
    written = space.over_tasks(folder / "picking", work, np.diff(before[cuts]), runs.size)
    return BalancedSample(Parts(folder / "picking", written.files), sizes, shares, seed)


def _rank_in_cluster(labels: np.ndarray) -> np.ndarray:
    """For sorted labels."""
    return np.arange(len(labels)) - np.searchsorted(labels, labels)


@dataclass(frozen=True, eq=False)
class _SpillRanked(Work):
    """Eligible rows under the key (label, preference, position). The totals count them by label."""

    labelled: LabelledRows
    columns: RowColumns
    pick: Pick
    seed: int
    buffer_bytes: int

    def perform(self, backend: Backend, context: None, block: Block, folder: Location) -> Receipt:
        values, n_clusters = backend.download(block.values), self.labelled.n_clusters
        writer, sizes = RunWriter(folder, self.buffer_bytes), np.zeros(n_clusters, np.int64)
        for start, table in read_in_steps(
            self.columns, block.start, block.start + len(values), self.buffer_bytes
        ):
            offset, carried = start - block.start, sortable(table)
            labels, distances = values[offset : offset + len(table)].astype(np.float64).T
            rows = np.flatnonzero((labels >= 0) & self._is_kept(start, carried["id"]))
            labels = labels[rows].astype(np.int64)
            if labels.max(initial=0) >= n_clusters:
                raise InputError(f"there is a label {labels.max()}, but only {n_clusters} clusters")
            sizes += np.bincount(labels, minlength=n_clusters)
            keys = pack_keys(labels, self._preference(start, distances)[rows], start + rows)
            columns = [keys, distances[rows], *carried.take(rows).columns]
            writer.add(pa.record_batch(columns, ["key", "distance", *carried.schema.names]))
        return Receipt(writer.finish(), sizes)

    def _is_kept(self, start: int, ids: pa.Array) -> np.ndarray | bool:
        if self.labelled.verdicts is None:
            return True
        verdicts = sortable(self.labelled.verdicts.read(start, start + len(ids)))
        if not verdicts["id"].equals(ids):  # they may still differ only in type
            for row, (ours, theirs) in enumerate(
                zip(ids.to_pylist(), verdicts["id"].to_pylist(), strict=True)
            ):
                if ours != theirs:
                    raise InputError(
                        f"row {start + row} has the id {ours!r} in the labels and {theirs!r} in the "
                        "duplicates; both must come from the same input and ids"
                    )
        return verdicts["keep"].to_numpy(zero_copy_only=False)

    def _preference(self, start: int, distances: np.ndarray) -> np.ndarray:
        """Lower is taken first. A random one depends only on the seed and the row's position."""
        if self.pick == "random":
            return np.random.PCG64(self.seed).advance(start).random_raw(len(distances))
        bits = np.abs(distances).view(np.uint64)  # these sort as the numbers do
        return bits if self.pick == "nearest" else ~bits


@dataclass(frozen=True, eq=False)
class _WriteShares(Work):
    runs: Runs
    cuts: np.ndarray  # the first label of each task, and then the end
    shares: np.ndarray
    schema: pa.Schema
    window_bytes: int

    def perform(self, backend: Backend, context: None, block: Block, folder: Location) -> Receipt:
        return Receipt(write_part(folder, self._tables(block.index), self.schema))

    def _tables(self, task: int) -> Iterator[pa.Table]:
        low, high = self.cuts[task : task + 2].tolist()
        wanted = self.shares.copy()
        for rows in self.runs.scan((low,), (high,), self.window_bytes):
            labels = key_field(rows, 0)
            taken = _rank_in_cluster(labels) < wanted[labels]
            wanted -= np.bincount(labels[taken], minlength=len(wanted))
            _, distances, ids, *kept = rows.filter(taken).columns
            found = dict(zip(rows.schema.names[3:], kept, strict=True))
            for marks in found.keys() - self.schema.names:
                name = marks.removesuffix(NULL_MARKS)
                found[name] = pc.if_else(found.pop(marks).cast(pa.bool_()), None, found[name])
            yield pa.table({"id": ids, "label": labels[taken], "distance": distances} | found)
            if not wanted[low:high].any():
                return
