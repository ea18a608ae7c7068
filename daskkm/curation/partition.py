"""The rows in order of label: one pass spills sorted runs, and a task for each file merges its range."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from daskkm.curation.parts import Parts, write_part
from daskkm.curation.runs import Runs, RunWriter, as_binary, from_binary, key_field, pack_keys, sortable
from daskkm.curation.selection import Selection, refuse_bad
from daskkm.curation.stages import Receipt, Work, Workspace, read_in_steps
from daskkm.files.locations import Location
from daskkm.fitting.prediction import check_for, locating_bad_rows, pricing_of, warn_of_zero_rows
from daskkm.inputs.opened import Dataset
from daskkm.inputs.row_columns import RowColumns
from daskkm.outputs.model import Model
from daskkm.passes.base import centers_footprint, host_values
from daskkm.passes.labelling import AgainstCenters
from daskkm.passes.prices import pricing_footprint
from daskkm.protocols import OMITTED, Backend, Block, center_dtype
from daskkm.protocols.rows import row_bytes_of

LEAST_FILE_BYTES, MOST_FILE_BYTES = 2**25, 2**28


def partition(
    space: Workspace, dataset: Dataset, model: Model, nan_policy: str | None, selection: Selection
) -> tuple[Parts, np.ndarray]:
    """The files of rows, and the count of each label, from −1."""
    columns, check = dataset.row_columns.avoiding("vector"), check_for(model, dataset, nan_policy)
    dtype, prepared = dataset.values.dtype, not check.preparation.is_identity
    footprint = centers_footprint(len(model.centers), dataset.n_features, dtype, prepared)
    if model.balance:
        footprint += pricing_footprint(
            len(model.centers), dataset.n_features, dtype, row_bytes_of(dataset.values)
        )
    refuses_retained = bool(selection) and not check.omit  # an excluded row may be bad
    check = replace(check, omit=check.omit or refuses_retained)
    labeller = AgainstCenters(check, model.centers, pricing=pricing_of(model, with_moves=True))
    with space.reading(dataset, footprint) as engine, locating_bad_rows(dataset):
        folder = space.folder_for(engine)
        spill = _SpillLabelled(labeller, columns, selection, refuses_retained, space.buffer_bytes)
        spilled = space.over_blocks(folder / "labelling", spill, engine)
    columns.fingerprint()
    sizes, n_zero_rows = np.split(spilled.totals, [-1])
    warn_of_zero_rows(int(n_zero_rows[0]))

    runs = space.merged(folder / "labelling", spilled)
    file_bytes = np.clip(runs.size // (4 * space.n_threads), LEAST_FILE_BYTES, MOST_FILE_BYTES)
    file_rows = max(1, int(sizes.sum()) * int(file_bytes) // runs.size)
    cuts = space.settled(folder / "cuts.json", lambda: file_cuts(sizes, file_rows))
    vector = pa.list_(pa.from_numpy_dtype(dtype), dataset.n_features)
    ours = [("label", pa.int32()), ("distance", pa.from_numpy_dtype(center_dtype(dtype))), ("vector", vector)]
    schema = pa.schema([columns.schema[0], *ours, *list(columns.schema)[1:]])
    work = _WriteRange(runs, cuts, dtype, schema, space.buffer_bytes)
    written = space.over_tasks(folder / "sorting", work, np.diff(cuts[:, 2]), runs.size)
    return Parts(folder / "sorting", written.files), sizes


def file_cuts(sizes: np.ndarray, file_rows: int) -> np.ndarray:
    """The key at which each file begins, with the rows before it, and then the same for the end.

    A cluster lies in one file unless it is larger than one. Then it is cut at evenly spaced positions.
    """
    n_rows, cuts = int(sizes.sum()), [(0, 0, 0)]
    before = 0
    for label, size in enumerate(sizes.tolist()):
        if before > cuts[-1][2] and before + size - cuts[-1][2] > file_rows:
            cuts.append((label, 0, before))
        pieces = -(-size // file_rows)
        cuts += [(label, at * n_rows // pieces, before + at * size // pieces) for at in range(1, pieces)]
        before += size
    return np.array([*cuts, (len(sizes), 0, n_rows)])


@dataclass(frozen=True, eq=False)
class _SpillLabelled(Work):
    """Rows under the key (label + 1, position). The totals count each label, and then the zero rows."""

    labeller: AgainstCenters
    columns: RowColumns
    selection: Selection
    refuses_retained: bool
    buffer_bytes: int

    def begin(self, backend: Backend, dtype: np.dtype) -> Any:
        return self.labeller.begin(backend, dtype)

    def perform(self, backend: Backend, context: Any, block: Block, folder: Location) -> Receipt:
        assignment = self.labeller.assign(backend, context, block)
        labels, distances = backend.download(assignment.labels), backend.download(assignment.distances)
        n_zero_rows = self.labeller.count_finite(backend, block, distances) - np.count_nonzero(
            labels != OMITTED
        )
        values, writer = host_values(backend, block), RunWriter(folder, self.buffer_bytes)
        if self.selection:
            retained = self.selection.read(block.start, block.start + len(labels))
            if self.refuses_retained and (labels[retained] == OMITTED).any():
                refuse_bad(block.start, values, retained, self.labeller.check.preparation.nodata)
            labels, distances = np.where(retained, labels, OMITTED), np.where(retained, distances, np.nan)

        distances = np.sqrt(distances).astype(center_dtype(values.dtype))
        for start, table in read_in_steps(
            self.columns, block.start, block.start + len(labels), self.buffer_bytes
        ):
            span, carried = slice(start - block.start, start - block.start + len(table)), sortable(table)
            keys = pack_keys(labels[span] - OMITTED, np.arange(start, start + len(table)))
            columns = [keys, distances[span], as_binary(values[span]), *carried.columns]
            writer.add(pa.record_batch(columns, ["key", "distance", "vector", *carried.schema.names]))
        sizes = np.bincount(labels - OMITTED, minlength=len(self.labeller.centers) + 1)
        return Receipt(writer.finish(), np.append(sizes, n_zero_rows))


@dataclass(frozen=True, eq=False)
class _WriteRange(Work):
    runs: Runs
    cuts: np.ndarray
    dtype: np.dtype
    schema: pa.Schema
    window_bytes: int

    def perform(self, backend: Backend, context: None, block: Block, folder: Location) -> Receipt:
        return Receipt(write_part(folder, self._tables(block.index), self.schema))

    def _tables(self, task: int) -> Iterator[pa.Table]:
        low, high = map(tuple, self.cuts[task : task + 2, :2].tolist())
        for rows in self.runs.scan(low, high, self.window_bytes):
            _, distances, vectors, ids, *kept = rows.columns
            values = from_binary(vectors, self.dtype)
            vectors = pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
            yield pa.table([ids, key_field(rows, 0) + OMITTED, distances, vectors, *kept], self.schema.names)
