"""The nearest centres of many rows: cheap lower bounds on all distances, and full distances for few.

A tile of rows meets the centres a cache-sized chunk at a time. The centres with the lowest bounds are
measured at once, which gives each row a threshold. Others under the threshold go on a candidate list, and
are measured later if they are still under it.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from daskkm.kernels.cpu.codes import SignedCodes, add_six_products, round_panel
from daskkm.kernels.cpu.compiler import PANEL_REGISTERS, aligned_zeros, inlined, kernel, round_up, routine
from daskkm.kernels.cpu.exact import is_finite
from daskkm.kernels.cpu.scan import GROUP, Targets, pack_panel, register_lanes, six_products, squared_norms
from daskkm.kernels.cpu.shortlist import (
    ExactOrder,
    Shortlists,
    bound_on_others,
    last_distance,
    offer,
    offer_all,
)
from daskkm.kernels.cpu.vectors import (
    element,
    fill,
    lane_bits,
    load,
    lowest_bit,
    maximum,
    minimum,
    panel_zeros,
    reinterpret,
    square_root,
    store,
    where,
    width,
)

TILE_ROWS = 256
CHUNK = 85 * GROUP  # its heads, its scores and the tile share the second-level cache
LIST_LENGTH = 2**17  # of candidates; the longer they wait, the fewer are still under their thresholds
ROUNDING_SHARE = 2.0**-6  # about the relative error of 8 bits; any value gives a true bound


class Filter(NamedTuple):
    """What gives the lower bounds: expanded scores over all features, or over a head and a tail's norm."""

    targets: (
        Targets  # what is multiplied in floats: all features, or the head's first ones and the tail's norm
    )
    n_columns: int  # of those
    axes: np.ndarray  # (head features, features), padded to whole registers; no rows if there is no head
    codes: SignedCodes  # the rest of the head
    tail_slack: float  # the share of a squared norm by which the tail's is rounded up


class Workspace(NamedTuple):
    whole: np.ndarray  # one panel with all features
    heads: np.ndarray  # and its head
    panels: np.ndarray  # the tile, as the filter sees it
    words: np.ndarray
    steps: np.ndarray
    starts: np.ndarray
    row_norms: np.ndarray
    thresholds: np.ndarray
    scores: np.ndarray  # of one panel and one chunk
    minima: np.ndarray  # of each group's six scores
    least: np.ndarray
    least_at: np.ndarray
    # The candidate list.
    places: np.ndarray
    centers: np.ndarray
    bounds: np.ndarray


def workspace_for(filter_: Filter, n_features: int) -> Workspace:
    dtype, n_columns = filter_.targets.points.dtype, filter_.targets.points.shape[1]
    height = PANEL_REGISTERS * register_lanes(dtype)
    row_norms, thresholds, steps = aligned_zeros((3, TILE_ROWS), dtype)
    places, centers = np.empty((2, LIST_LENGTH), np.int32)
    return Workspace(
        aligned_zeros((round_up(n_features, register_lanes(dtype)) * bool(len(filter_.axes)), height), dtype),
        aligned_zeros((len(filter_.axes), height), dtype),
        aligned_zeros((TILE_ROWS // height, n_columns * height), dtype),
        aligned_zeros(
            (TILE_ROWS // height, max(0, len(filter_.axes) + 1 - filter_.n_columns) // 4 * height), np.int32
        ),
        steps,
        np.empty(height, np.int64),
        row_norms,
        thresholds,
        aligned_zeros((min(CHUNK, len(filter_.targets.points)), height), dtype),
        aligned_zeros((min(CHUNK, len(filter_.targets.points)) // GROUP, height), dtype),
        np.empty(height, dtype),
        np.empty(height, np.int32),
        places,
        centers,
        np.empty(LIST_LENGTH, dtype),
    )


@routine
def _fill_products(
    panel: Any, at: int, n_columns: int, points: Any, first: int, stop: int, out: Any, to: int
) -> None:
    zeros = panel_zeros(panel)
    for group in range(first, stop, GROUP):
        sums = six_products(panel, at, n_columns, points, group, (zeros, zeros, zeros, zeros, zeros, zeros))
        for index in range(GROUP):
            store(out, to + (group - first + index) * width(zeros), sums[index])


@routine
def _load_panel(rows: Any, filter_: Filter, work: Workspace, panel: int) -> None:
    """Lay out the rows at ``work.starts``, and note their squared norms less the margin."""
    n_features, n_head, targets = rows.shape[1], len(filter_.axes), filter_.targets
    zeros, at, origin = panel_zeros(rows), panel * work.panels.shape[1], np.intp(0)
    height = width(zeros)
    if n_head:
        pack_panel(rows, work.starts, height, targets.shift, work.whole, origin)
        norms = squared_norms(work.whole, origin, n_features)
        _fill_products(work.whole, origin, n_features, filter_.axes, origin, n_head, work.heads, origin)
        tails = maximum(norms * (1 + filter_.tail_slack) - squared_norms(work.heads, origin, n_head), 0)
        n_floats = filter_.n_columns - 1
        for feature in range(n_floats):
            store(work.panels, at + feature * height, load(zeros, work.heads, feature * height))
        least_step, to = math.sqrt(targets.underflow), panel * work.words.shape[1]
        steps, rounded, errors = round_panel(
            work.heads, n_floats * height, n_head - n_floats, least_step, work.words, to
        )
        store(work.steps, panel * height, steps)
        tails = tails + (errors * (1 / ROUNDING_SHARE) + rounded * ROUNDING_SHARE) * 1.01
        store(work.panels, at + n_floats * height, square_root(tails + targets.underflow))
    else:
        pack_panel(rows, work.starts, height, targets.shift, work.panels, at)
        norms = squared_norms(work.panels, at, n_features)
    # NaN marks a row without usable bounds: no score of it passes a comparison.
    store(
        work.row_norms,
        panel * height,
        where(norms < targets.largest, norms, fill(zeros, np.nan)) * targets.keep,
    )


@routine
def _score_chunk(filter_: Filter, first: int, stop: int, work: Workspace, panel: int) -> None:
    zeros, targets, norms = panel_zeros(work.panels), filter_.targets, filter_.targets.norms
    height, at = width(zeros), panel * work.panels.shape[1]
    n_words, words_at = work.words.shape[1] // height, panel * work.words.shape[1]
    for group in range(first, stop, GROUP):
        to, base = (group - first) * height, load(zeros, work.row_norms, panel * height)
        own = (
            base + element(norms, group),
            base + element(norms, group + 1),
            base + element(norms, group + 2),
            base + element(norms, group + 3),
            base + element(norms, group + 4),
            base + element(norms, group + 5),
        )
        sums = six_products(work.panels, at, filter_.n_columns, targets.points, group, own)
        for index in range(GROUP):
            store(work.scores, to + index * height, sums[index])
        steps, least = load(zeros, work.steps, panel * height), fill(zeros, np.inf)
        add_six_products(work.words, words_at, n_words, steps, filter_.codes, group, work.scores, to)
        for index in range(GROUP):
            least = minimum(load(zeros, work.scores, to + index * height), least)
        store(work.minima, to // GROUP, least)


@inlined
def _threshold(order: ExactOrder, kept: Shortlists, row: int, reach: float) -> float:
    """A centre whose score is above this is farther than the last on the shortlist, by the definition too."""
    return last_distance(kept, row) * order.stretch * reach + 2 * order.underflow


@routine
def _sift(first: int, stop: int, work: Workspace) -> int:
    """Drop the listed candidates that are no longer under their thresholds. Returns the list's new end."""
    count = first
    for entry in range(first, stop):
        place, bound = element(work.places, entry), element(work.bounds, entry)
        at = np.uintp(count)
        work.places[at], work.centers[at], work.bounds[at] = place, element(work.centers, entry), bound
        count += bound <= element(work.thresholds, place)
    return count


@routine
def _measure(
    rows: Any,
    tile: Any,
    first: int,
    stop: int,
    order: ExactOrder,
    reach: float,
    work: Workspace,
    kept: Shortlists,
) -> int:
    """Offer the listed candidates that are still under their thresholds. Returns their number."""
    count = _sift(first, stop, work)  # first, so that the centres to fetch are known
    for entry in range(first, count):
        place = element(work.places, entry)
        if element(work.bounds, entry) <= element(work.thresholds, place):
            row, center = element(tile, place), np.intp(element(work.centers, entry))
            offer(
                rows, row, center, np.intp(element(work.centers, min(entry + 2, count - 1))), order, kept, row
            )
            work.thresholds[np.uintp(place)] = _threshold(order, kept, row, reach)
    return count - first


@inlined
def _strike(work: Workspace, group: int, lane: int) -> int:
    """Take the lowest of a group's scores out of one lane. Returns its place in the chunk."""
    height, lowest, second, found = len(work.least), np.inf, np.inf, group * GROUP
    for index in range(group * GROUP, (group + 1) * GROUP):
        score = element(work.scores, index * height + lane)
        found = index if score < lowest else found
        larger = lowest if score < lowest else score
        lowest, second = score if score < lowest else lowest, larger if larger < second else second
    work.scores[np.uintp(found), np.uintp(lane)], work.minima[np.uintp(group), np.uintp(lane)] = (
        np.nan,
        second,
    )
    return found


@routine
def _list_lowest(first: int, n_scores: int, n_runs: int, work: Workspace, panel: int, count: int) -> int:
    """List each row's lowest score in each of so many runs of centres, and strike it from the scores."""
    zeros, n_groups = panel_zeros(work.panels), -(-n_scores // GROUP)
    height, length = width(zeros), -(-n_groups // n_runs)
    for run in range(0, n_groups, length):
        least, least_at = fill(zeros, np.inf), reinterpret(zeros)
        for group in range(run, min(run + length, n_groups)):
            minima = load(zeros, work.minima, group * height)
            least, least_at = minimum(minima, least), where(minima < least, group, least_at)
        store(work.least, 0, least)
        store(work.least_at, 0, least_at)
        hits = lane_bits(least < load(zeros, work.thresholds, panel * height))
        while hits:
            lane, at = lowest_bit(hits), np.uintp(count)
            index = work.least_at[np.uintp(lane)] = _strike(work, np.intp(element(work.least_at, lane)), lane)
            work.places[at], work.centers[at] = panel * height + lane, first + index
            work.bounds[at] = element(work.least, lane)
            count, hits = count + 1, hits & (hits - 1)
    return count


@routine
def _list_others(first: int, n_scores: int, work: Workspace, panel: int, count: int) -> int:
    zeros = panel_zeros(work.panels)
    height = width(zeros)
    thresholds = load(zeros, work.thresholds, panel * height)
    for group in range(0, n_scores, GROUP):
        if not lane_bits(load(zeros, work.minima, group // GROUP * height) <= thresholds):
            continue
        for index in range(group, min(group + GROUP, n_scores)):
            hits = lane_bits(load(zeros, work.scores, index * height) <= thresholds)
            while hits:
                lane, at = lowest_bit(hits), np.uintp(count)
                work.places[at], work.centers[at] = panel * height + lane, first + index
                work.bounds[at] = element(work.scores, index * height + lane)
                count, hits = count + 1, hits & (hits - 1)
    return count


@kernel
def rank_by_scores(
    rows: Any, filter_: Filter, n_clusters: int, work: Workspace, labels: Any, unsure: Any
) -> None:
    """Each row's lowest scores, among at most one chunk of centres, with no distance measured.

    A row is ``unsure`` if its scores are not well above their rounding error.
    """
    (n_rows, n_features), height, zero = rows.shape, len(work.starts), np.intp(0)
    work.thresholds[:] = np.inf
    for start in range(0, n_rows, height):
        count = min(height, n_rows - start)
        for lane in range(height):
            work.starts[lane] = (start + min(lane, count - 1)) * n_features
        _load_panel(rows, filter_, work, zero)
        _score_chunk(filter_, zero, n_clusters, work, zero)
        for at in range(labels.shape[1]):
            _list_lowest(zero, n_clusters, np.intp(1), work, zero, zero)
            for lane in range(count):
                labels[start + lane, at] = work.least_at[lane]
        for lane in range(count):
            error = (1 - filter_.targets.keep) * work.row_norms[lane]
            unsure[start + lane] = not 32 * error < work.least[lane] < np.inf


@kernel
def search(
    rows: Any,
    members: Any,
    filter_: Filter,
    order: ExactOrder,
    reach: float,
    work: Workspace,
    kept: Shortlists,
    lower_bounds: Any,
) -> int:
    """Fill the members' shortlists, and bound the distance to all other centres. Returns the pairs measured.

    Every centre within ``reach`` times the last listed squared distance is measured, so a ``reach`` above 1
    gives bounds with room to spare.
    """
    n_features, n_clusters, n = rows.shape[1], len(order.points), kept.labels.shape[1]
    height, n_measured, nothing = len(work.starts), 0, np.intp(0)
    for start in range(0, len(members), TILE_ROWS):
        tile = members[start : start + TILE_ROWS]
        n_panels, count = -(-len(tile) // height), nothing
        for panel in range(n_panels):
            for lane in range(height):
                work.starts[lane] = element(tile, min(panel * height + lane, len(tile) - 1)) * n_features
            _load_panel(rows, filter_, work, panel)
        for place in range(TILE_ROWS):
            work.thresholds[place] = np.inf if place < len(tile) else np.nan

        for first in range(0, n_clusters, CHUNK):
            n_scores = min(CHUNK, n_clusters - first)
            for panel in range(n_panels):
                if count + n_scores * height >= len(work.places):
                    count = _sift(nothing, count, work)
                    if 2 * (count + n_scores * height) >= len(work.places):
                        n_measured += _measure(rows, tile, nothing, count, order, reach, work, kept)
                        count = nothing
                _score_chunk(filter_, first, first + n_scores, work, panel)
                stop = _list_lowest(first, n_scores, 2 * n - 1, work, panel, count)
                n_measured += _measure(rows, tile, count, stop, order, reach, work, kept)
                count = _list_others(first, n_scores, work, panel, count)
        n_measured += _measure(rows, tile, nothing, count, order, reach, work, kept)

        for place in range(len(tile)):
            row, unmeasured = element(tile, place), np.inf
            if work.row_norms[place] == work.row_norms[place]:
                unmeasured = last_distance(kept, row) * reach
            elif is_finite(rows, row):
                offer_all(rows, row, order, kept, row)
            lower_bounds[row] = min(bound_on_others(order, kept, row), unmeasured)
    return n_measured
