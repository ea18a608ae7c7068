"""The search of one group of clusters: its residents are held in tiles, and all its rows stream past each."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa

from daskkm.curation.duplicates.centers import resident_rows
from daskkm.curation.duplicates.visits import RESIDENT, VISITOR
from daskkm.curation.runs import Runs, RunWriter, from_binary, key_field, pack_keys
from daskkm.curation.stages import Receipt, Work
from daskkm.files.locations import Location
from daskkm.kernels.pairs import UnitRows, compare, tile_size
from daskkm.protocols import Backend, Block, Preparation, Rows

_PIECE_BYTES = 2**22


def first_equal(rows: np.ndarray, tags: np.ndarray | int = 0) -> np.ndarray:
    """For each row, the index of the first with the same bytes and tag. Rarely it is only the row's own."""
    words: np.ndarray = rows.view(np.uint32 if rows[0].nbytes % 4 == 0 else np.uint8)
    factors = np.asarray(np.random.PCG64(0).random_raw(words.shape[1])) | np.uint64(1)
    hashes = np.einsum("nd,d->n", words, factors) + np.asarray(tags).astype(np.uint64)
    _, first, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    first = first[inverse]
    copies = np.flatnonzero(first != np.arange(len(rows)))
    for some in np.array_split(copies, 1 + len(copies) * rows[0].nbytes // _PIECE_BYTES):
        colliding = some[(words[some] != words[first[some]]).any(axis=1)]
        first[colliding] = colliding
    return first


def _matches(
    positions: np.ndarray, earlier: np.ndarray, similarity: np.ndarray, ids: pa.Array
) -> pa.RecordBatch:
    return pa.record_batch(
        {"key": pack_keys(positions), "earlier": earlier, "similarity": similarity, "id": ids}
    )


@dataclass(frozen=True, eq=False)
class _Residents:
    """Distinct rows in order of home and then of position."""

    rows: UnitRows
    homes: np.ndarray
    ids: pa.Array


@dataclass(frozen=True, eq=False)
class SearchGroups(Work):
    """Writes matches under the key (position,): a row's best in each tile, with the earlier row's id."""

    runs: Runs
    groups: np.ndarray  # of each task
    threshold: float
    n_features: int
    dtype: np.dtype
    buffer_bytes: int

    @property
    def _capacity(self) -> int:
        return resident_rows(self.buffer_bytes, self.n_features, self.dtype)

    @property
    def _window_bytes(self) -> int:
        return self._capacity // 2 * (self.n_features * self.dtype.itemsize + 48)

    def perform(self, backend: Backend, context: None, block: Block, folder: Location) -> Receipt:
        group, writer = int(self.groups[block.index]), RunWriter(folder, self.buffer_bytes // 4)
        start: int | None = 0
        while start is not None:
            residents, start = self._next_tile(backend, group, start)
            if residents is None:
                break
            for rows in self.runs.scan((group,), (group + 1,), self._window_bytes):
                for matches in self._search(backend, residents, rows):
                    writer.add(matches)
            del residents  # before the next tile is read
        return Receipt(writer.finish())

    def _next_tile(self, backend: Backend, group: int, start: int) -> tuple[_Residents | None, int | None]:
        """The residents from position ``start`` that fit, and where the next tile begins, if there is one.

        Only the first of equal rows can be anyone's match, so copies take no room.
        """
        held, following = None, None
        for rows in self.runs.scan((group, RESIDENT, start), (group, VISITOR), self._window_bytes // 2):
            if held is not None and len(held) + len(rows) > self._capacity:
                following = int(key_field(rows, 2)[0])
                break
            rows = rows.drop_columns("visits")
            held = rows if held is None else pa.concat_batches([held, rows])
            first = first_equal(from_binary(held["vector"], self.dtype), held["home"].to_numpy())
            if not (is_first := first == np.arange(len(held))).all():
                held = held.filter(is_first)
        if held is None:
            return None, None
        homes = held["home"].to_numpy()
        order = np.argsort(homes, kind="stable")
        unit = UnitRows(
            backend, self._prepared(backend, held, order), key_field(held, 2)[order], self.threshold
        )
        return _Residents(unit, homes[order], held["id"].take(order)), following

    def _prepared(self, backend: Backend, rows: pa.RecordBatch, order: np.ndarray) -> np.ndarray:
        stored = backend.upload(from_binary(rows["vector"], self.dtype))
        return backend.gather(Rows(stored, None, Preparation(unit_norm=True)), order)

    def _search(
        self, backend: Backend, residents: _Residents, rows: pa.RecordBatch
    ) -> Iterator[pa.RecordBatch]:
        order = np.argsort(key_field(rows, 2), kind="stable")  # a window may hold both roles
        values, positions = self._prepared(backend, rows, order), key_field(rows, 2)[order]
        rows = rows.drop_columns("vector").take(order)
        guests, hosts = UnitRows(backend, values, positions, self.threshold), residents.rows
        first = first_equal(values)

        tile = tile_size(backend, self.buffer_bytes)
        for cluster, is_away, visitors in _visitors(rows, first):
            span = range(*np.searchsorted(residents.homes, [cluster, cluster + 1]))
            if span:
                # At home the reverse is left out: the other row streams past this one too.
                compare(backend, guests, visitors, hosts, span, is_away, tile)

        for later, other_ids in ((guests, residents.ids), (hosts, rows["id"])):
            found = np.flatnonzero(later.partner >= 0)
            ids = other_ids.take(later.partner[found])
            yield _matches(later.positions[found], later.earlier[found], later.similarity[found], ids)
        hosts.partner[:] = -1

        copies = np.flatnonzero(first != np.arange(len(first)))
        originals = first[copies]
        yield _matches(
            positions[copies], positions[originals], np.ones(len(copies)), rows["id"].take(originals)
        )
        # A row before the original may also have a similarity of 1, and then it wins the tie.
        tied = (guests.partner[originals] >= 0) & (guests.similarity[originals] == 1)
        copies, originals = copies[tied], originals[tied]
        ids = residents.ids.take(guests.partner[originals])
        yield _matches(positions[copies], guests.earlier[originals], np.ones(len(copies)), ids)


def _visitors(rows: pa.RecordBatch, first: np.ndarray) -> Iterator[tuple[int, bool, np.ndarray]]:
    """Each cluster with the rows that are at home in it, and with those that are not. Copies are left out."""
    clusters = rows["visits"].flatten().to_numpy().astype(np.int64)
    visitors = np.repeat(np.arange(len(rows)), rows["visits"].value_lengths().to_numpy())
    is_original = first[visitors] == visitors
    clusters, visitors = clusters[is_original], visitors[is_original]
    kinds = 2 * clusters + (clusters != rows["home"].to_numpy()[visitors])
    order = np.argsort(kinds, kind="stable")
    kinds, visitors = kinds[order], visitors[order]
    for start, stop in pairwise([*np.flatnonzero(np.diff(kinds, prepend=-1)).tolist(), len(kinds)]):
        cluster, is_away = divmod(int(kinds[start]), 2)
        yield cluster, bool(is_away), visitors[start:stop]
