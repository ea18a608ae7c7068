"""Each cluster's nearest and farthest rows, kept while the rows are labelled."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

ROWS_PER_CLUSTER = 5
MAX_DESCRIBED_CLUSTERS = 2048
MAX_TEXT_LENGTH = 300
_SAMPLE_STEP = 32


def described_step(n_clusters: int) -> int:
    """Only clusters whose label is a multiple of this carry kept columns, which bounds them at any k."""
    return math.ceil(n_clusters / MAX_DESCRIBED_CLUSTERS)


def extremes_bytes(n_clusters: int) -> int:
    """For both kinds, with ids of up to 40 bytes and one text column, in four copies while they merge."""
    described = min(n_clusters, MAX_DESCRIBED_CLUSTERS)
    return 2 * 4 * ROWS_PER_CLUSTER * (68 * n_clusters + MAX_TEXT_LENGTH * described)


@dataclass(frozen=True, eq=False)
class Extremes:
    """Up to ``ROWS_PER_CLUSTER`` rows of each cluster, in order of label and then most extreme first.

    Rows at exactly the same distance are nearly always copies, so only the first of them is kept.
    """

    sign: int  # 1 for the nearest rows, -1 for the farthest
    labels: np.ndarray
    distances: np.ndarray  # squared
    positions: np.ndarray
    rows: pa.Table  # id, and the kept columns that can be shown, as text

    @classmethod
    def of_block(
        cls,
        sign: int,
        start: int,
        labels: np.ndarray,
        distances: np.ndarray,
        columns: pa.Table,
        n_clusters: int,
    ) -> Extremes:
        chosen = _least(labels, sign * distances, n_clusters)
        described = pa.array(chosen, mask=labels[chosen] % described_step(n_clusters) != 0)
        rows = {"id": _take(columns["id"], chosen)}
        for field in columns.schema:
            if field.name != "id" and _is_showable(field.type):
                text = _take(columns[field.name], described).cast(pa.string())
                rows[field.name] = pc.utf8_slice_codeunits(text, 0, MAX_TEXT_LENGTH)
        return cls(sign, labels[chosen], distances[chosen], start + chosen, pa.table(rows))

    def take(self, chosen: np.ndarray) -> Extremes:
        arrays = self.labels[chosen], self.distances[chosen], self.positions[chosen]
        return Extremes(self.sign, *arrays, self.rows.take(chosen))

    def offsets(self, n_clusters: int) -> np.ndarray:
        """The rows of cluster ``i`` are those from ``offsets[i]`` up to ``offsets[i + 1]``."""
        return np.searchsorted(self.labels, np.arange(n_clusters + 1))


class Contenders:
    """The extremes of many blocks. A merge goes over all clusters, so rows wait until there are many."""

    def __init__(self, first: Extremes, n_clusters: int) -> None:
        self.pieces, self._n_waiting = [first], 0
        self._limits = np.full(n_clusters, np.inf)  # a row beyond its cluster's cannot get in

    def add(self, other: Extremes) -> None:
        chosen = np.flatnonzero(other.sign * other.distances <= self._limits[other.labels])
        if len(chosen):
            self.pieces.append(other.take(chosen))
            self._n_waiting += len(chosen)
        if 4 * self._n_waiting > 3 * len(self.pieces[0].labels):
            self.merged()

    def merged(self) -> Extremes:
        pieces, sign = self.pieces, self.pieces[0].sign
        labels, distances, positions = (
            np.concatenate([getattr(piece, name) for piece in pieces])
            for name in ("labels", "distances", "positions")
        )
        # Complex numbers sort by both parts, and a stable sort merges the sorted pieces in linear time.
        keys = np.stack([labels, sign * distances], axis=1).view(np.complex128)[:, 0]
        order = np.argsort(keys, kind="stable")
        keys, ordered = keys[order], positions[order]
        starts = np.flatnonzero(np.append(len(keys) > 0, keys[1:] != keys[:-1]))
        if len(starts) < len(order):  # of equal keys, the first row stays
            first = np.repeat(np.minimum.reduceat(ordered, starts), np.diff(starts, append=len(order)))
            firsts = np.flatnonzero(ordered == first)
            order = order[firsts[np.searchsorted(firsts, starts)]]
        clusters = labels[order]
        is_kept = np.ones(len(order), bool)
        is_kept[ROWS_PER_CLUSTER:] = clusters[ROWS_PER_CLUSTER:] != clusters[:-ROWS_PER_CLUSTER]
        rows = pa.concat_tables([piece.rows for piece in pieces])
        best = Extremes(sign, labels, distances, positions, rows).take(order[is_kept])
        later = slice(ROWS_PER_CLUSTER - 1, None)
        is_last = best.labels[later] == best.labels[: 1 - ROWS_PER_CLUSTER]
        self._limits[best.labels[later][is_last]] = sign * best.distances[later][is_last]
        self.pieces, self._n_waiting = [best], 0
        return best


def _take(column: pa.ChunkedArray, indices: np.ndarray | pa.Array) -> pa.ChunkedArray:
    """Arrow cannot take from views."""
    plain = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    return (column.cast(plain[column.type]) if column.type in list(plain) else column).take(indices)


def _is_showable(kind: pa.DataType) -> bool:
    if pa.types.is_dictionary(kind):
        return _is_showable(kind.value_type)
    is_text = kind in (pa.string(), pa.large_string(), pa.string_view())
    return is_text or pa.types.is_decimal(kind) or pa.types.is_primitive(kind)


def _least(labels: np.ndarray, keys: np.ndarray, n_clusters: int) -> np.ndarray:
    """The offsets of each cluster's least distinct keys, in order of label and key. NaN keys are left out.

    It takes a few linear sweeps: sorting a block would cost more than labelling it with few clusters.
    """
    limits = np.full(n_clusters, np.inf)
    if len(keys) > _SAMPLE_STEP * ROWS_PER_CLUSTER * n_clusters:
        # The least keys of all rows are no larger than those of a sample.
        found = _least(labels[::_SAMPLE_STEP], keys[::_SAMPLE_STEP], n_clusters) * _SAMPLE_STEP
        counts = np.bincount(labels[found], minlength=n_clusters)
        is_full = counts == ROWS_PER_CLUSTER
        limits[is_full] = keys[found[np.cumsum(counts)[is_full] - 1]]
    remaining = np.flatnonzero(keys <= limits[labels])

    ranked = np.full((n_clusters, ROWS_PER_CLUSTER), len(keys))
    for first in ranked.T:
        clusters, values = labels[remaining], keys[remaining]
        least = np.full(n_clusters, np.inf)
        np.minimum.at(least, clusters, values)
        is_least = values == least[clusters]
        np.minimum.at(first, clusters[is_least], remaining[is_least])
        remaining = remaining[~is_least]
    return ranked[ranked < len(keys)]
