"""The verdict on each row, from the matches."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from daskkm.curation.duplicates.corpus import positions_of
from daskkm.curation.runs import Runs, from_binary
from daskkm.curation.stages import read_in_steps
from daskkm.inputs.row_columns import RowColumns
from daskkm.kernels.pairs import best_of_each

OUR_NAMES = ("keep", "duplicate_of", "similarity", "reference")


class Duplicates(NamedTuple):
    """Some rows of the input, ascending, and their best matches."""

    rows: np.ndarray
    earlier: np.ndarray  # positions in the corpus
    similarity: np.ndarray
    sources: np.ndarray  # the numbers of their datasets
    ids: pa.Array


@dataclass(frozen=True, eq=False)
class Verdicts:
    """The table of duplicates, any range of which a worker can make from the matches."""

    matches: Runs
    columns: RowColumns
    edges: np.ndarray  # of the input's blocks
    addresses: np.ndarray  # at those edges
    first_position: int
    n_references: int
    id_type: pa.DataType
    rank_dtype: np.dtype
    buffer_bytes: int

    @property
    def schema(self) -> pa.Schema:
        ids, *kept = self.columns.schema
        ours = list(zip(OUR_NAMES, (pa.bool_(), self.id_type, pa.float64(), pa.int32()), strict=True))
        return pa.schema([ids, *ours[: 4 if self.n_references else 3], *kept])

    def decide(self, start: int, stop: int) -> Duplicates:
        low = int(self.addresses[np.searchsorted(self.edges, start, side="right") - 1])
        high = int(self.addresses[np.searchsorted(self.edges, stop)])
        pieces = []
        for matches in self.matches.scan((low,), (high,), self.buffer_bytes // 4):
            rows = matches["position"].to_numpy() - self.first_position
            best = best_of_each(rows, matches["similarity"].to_numpy(), self._ranks(matches))
            pieces.append(matches.take(best[(start <= rows[best]) & (rows[best] < stop)]))
        if not pieces:
            none = np.empty(0, np.int64)
            return Duplicates(none, none, np.empty(0), none, pa.nulls(0))
        found = pa.concat_batches(pieces).sort_by("position")
        return Duplicates(
            found["position"].to_numpy() - self.first_position,
            positions_of(self._ranks(found)),
            found["similarity"].to_numpy(),
            found["source"].to_numpy(),
            found["id"],
        )

    def _ranks(self, matches: pa.RecordBatch) -> np.ndarray:
        return from_binary(matches["earlier"], self.rank_dtype)[:, 0]

    def tables(self, start: int, stop: int, found: Duplicates) -> Iterator[pa.Table]:
        """All rows of the range, given what ``decide`` found in it."""
        keep = np.ones(stop - start, bool)
        keep[found.rows - start] = False
        match = pa.array(np.cumsum(~keep) - 1, mask=keep)
        of_matches = [found.ids, pa.array(found.similarity)]
        if self.n_references:
            of_matches.append(pa.array(found.sources, mask=found.sources == self.n_references))
        ours = [pa.array(keep), *(column.take(match) for column in of_matches)]
        for first, carried in read_in_steps(self.columns, start, stop, self.buffer_bytes):
            own_ids, *kept = carried.columns
            columns = [own_ids, *(column.slice(first - start, len(carried)) for column in ours), *kept]
            yield pa.table(columns, self.schema.names).cast(self.schema)

    def read(self, start: int, stop: int) -> pa.Table:
        return pa.concat_tables(self.tables(start, stop, self.decide(start, stop)))
