"""Labelling a block piece by piece, by whichever way suits the centres."""

from __future__ import annotations

from collections.abc import Callable
from itertools import chain

import numpy as np

from daskkm.kernels.cpu import bounds, neighbours
from daskkm.kernels.cpu.cells import search_cells
from daskkm.kernels.cpu.centers import Centers
from daskkm.kernels.cpu.compiler import read_only
from daskkm.kernels.cpu.exact import fill_distances
from daskkm.kernels.cpu.pieces import MOST_PIECE_ROWS, Piece, pieces
from daskkm.kernels.cpu.scan import Proposals, empty_proposals
from daskkm.kernels.cpu.search import CHUNK, Filter, rank_by_scores, search, workspace_for
from daskkm.kernels.cpu.shortlist import Shortlists, empty_shortlists, fill_shortlists
from daskkm.kernels.cpu.tally import Tally, measure_and_add
from daskkm.kernels.cpu.tiles import BY_ROWS, TileLabels, label_tiles, settle_hints
from daskkm.protocols import OMITTED, Memo, Rows

CARRIED_REACH = 1.03  # a search leaves bounds this far beyond a row's squared distance, for pruning to use
FEWEST_SEARCHED_CLUSTERS = 32

Hinter = Callable[[np.ndarray, slice, Proposals, TileLabels], int]
"""Writes hints for the rows in a span of the block, and returns how many distances that took."""


def _hinter(rows: Rows, centers: Centers, memo: Memo | None, head_cost: float | None) -> Hinter | None:
    if memo is not None and centers.neighbours is not None:
        lists = centers.neighbours.finished()
        if (last := neighbours.recall(memo, len(rows.values), lists)) is not None:
            return lambda values, span, _, out: neighbours.search_neighbours(
                values, last[span], lists, centers.layout, out
            )
    if memo is not None and (plan := bounds.plan_hints(memo, rows, centers, head_cost)) is not None:
        return lambda values, span, found, out: bounds.write_hints(plan, values, span, found, out)
    if (cells := centers.cells) is not None:
        return lambda values, _, __, out: search_cells(
            values, cells, centers.order.points, centers.strips, out
        )
    return None


def label_block(rows: Rows, centers: Centers, tally: Tally, memo: Memo | None) -> tuple[TileLabels, int, int]:
    """Also returns the pairs of a row and a centre that were scanned, and the rows that were rechecked."""
    (n_rows, n_features), n_clusters = rows.values.shape, len(centers.values)
    labelled = TileLabels(np.empty(n_rows, np.int32), np.empty(n_rows), np.empty(n_rows))
    parts = pieces(rows, centers.dtype, centers.piece_rows)
    first = next(parts)
    heads = centers.head_search(first.values, n_rows, 1)
    few = n_rows < centers.fewest_panel_rows  # as in a call for one row, which should build no other form
    hint = None if few else _hinter(rows, centers, memo, heads and heads.cost)
    by_tiles = heads is None and not few
    room = min(n_rows, centers.layout.tile_rows if by_tiles and hint is None else MOST_PIECE_ROWS)
    found = empty_proposals(room, 0 if centers.by_rows or few else n_features, centers.dtype)
    counters = np.empty(BY_ROWS + 1, np.int64), np.empty(BY_ROWS + 1, np.int64)
    scratch = np.empty(room, np.int64), found, empty_shortlists(1, 1), counters
    n_pairs = n_rechecked = 0
    for piece in chain([first], parts):
        out = TileLabels(*(array[piece.span] for array in labelled))
        if hint is not None:
            n_pairs += hint(piece.values, piece.span, found, out)
        if by_tiles:
            scanned, rechecked = label_tiles(
                piece.values,
                piece.weights,
                centers.layout,
                centers.grid,
                hint is not None,
                scratch,
                out,
                tally,
            )
        else:
            reach = CARRIED_REACH if memo is not None and len(tally.slots) else 1.0
            hints = None if hint is None else found
            scanned, rechecked = _label_by_search(piece, centers, heads and heads.filter, reach, hints, out)
            measure_and_add(
                piece.values, piece.weights, centers.order.points, out.labels, out.distances, tally
            )
        n_pairs, n_rechecked = n_pairs + scanned * n_clusters, n_rechecked + rechecked
    return labelled, n_pairs, n_rechecked


def _label_by_search(
    piece: Piece,
    centers: Centers,
    filter_: Filter | None,
    reach: float,
    hints: Proposals | None,
    out: TileLabels,
) -> tuple[int, int]:
    members = np.arange(len(piece.values))
    if hints is not None:
        members = members[: settle_hints(piece.values, centers.order.points, members, hints, out)]
    kept = _shortlists(piece.values, members, centers, filter_, 1, reach, out.lower_bounds)
    out.labels[members] = kept.labels[members, 0]
    return len(members), int(kept.rechecked.sum())


def _shortlists(
    values: np.ndarray,
    members: np.ndarray,
    centers: Centers,
    filter_: Filter | None,
    n: int,
    reach: float,
    lower_bounds: np.ndarray,
) -> Shortlists:
    kept = empty_shortlists(len(values), n)
    if filter_ is None or len(values) < centers.fewest_panel_rows:
        fill_shortlists(values, centers.order, kept)
        lower_bounds[members] = 0
    else:
        work = workspace_for(filter_, values.shape[1])
        search(values, members, filter_, centers.order, reach, work, kept, lower_bounds)
    return kept


def _nearest_labels(values: np.ndarray, centers: Centers, n: int) -> np.ndarray:
    filter_ = None
    if heads := centers.head_search(values, len(values), n):
        filter_ = heads.filter
    elif len(values) >= centers.fewest_panel_rows and len(centers.values) >= max(
        FEWEST_SEARCHED_CLUSTERS, 4 * n
    ):
        filter_ = centers.plain_filter
    return _shortlists(values, np.arange(len(values)), centers, filter_, n, 1.0, np.empty(len(values))).labels


def rank_block(rows: Rows, centers: Centers, n: int) -> tuple[np.ndarray, np.ndarray]:
    """The labels and squared distances of each row's ``n`` nearest centres."""
    n_rows = len(rows.values)
    labels, distances = np.full((n_rows, n), OMITTED, np.int32), np.full((n_rows, n), np.nan)
    for span, values, _ in pieces(rows, centers.dtype, centers.piece_rows):
        labels[span] = _nearest_labels(values, centers, n)
        fill_distances(values, centers.order.points, labels[span], distances[span])
    # The definition sums in another order, so two distances that nearly tie could come out swapped.
    return labels, np.maximum.accumulate(distances, axis=1, out=distances)


def probe(values: np.ndarray, groups: Centers, n_probes: int) -> np.ndarray:
    """About the nearest groups of each row, whichever other rows come with it."""
    probes, unsure = np.empty((len(values), n_probes), np.int32), np.ones(len(values), np.bool_)
    if len(groups.values) <= CHUNK and (filter_ := groups.plain_filter) is not None:
        work = workspace_for(filter_, values.shape[1])
        rank_by_scores(values, filter_, len(groups.values), work, probes, unsure)
    if unsure.any():
        probes[unsure] = _nearest_labels(read_only(values[unsure]), groups, n_probes)
    return probes
