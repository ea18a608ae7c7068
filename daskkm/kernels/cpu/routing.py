"""Approximate labels for a start: each row meets only the centres in the few groups that lie nearest to it.

Rows and centres are rounded to 8 bits about their group's mean, so neither an offset nor distant groups cost
precision. Groups that lie near the middle share it as their origin, and a row is rounded once for them all.
A row's result depends on nothing but that row, the centres and the groups.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from daskkm.kernels.cpu.block_labels import probe
from daskkm.kernels.cpu.centers import Centers, working_dtype
from daskkm.kernels.cpu.codes import (
    add_six_products,
    copy_point,
    empty_codes,
    round_panel,
    round_point,
    round_points,
)
from daskkm.kernels.cpu.compiler import PANEL_REGISTERS, aligned_zeros, kernel, read_only, round_up
from daskkm.kernels.cpu.exact import OCTET, octet_zeros
from daskkm.kernels.cpu.scan import GROUP, central_point, pack_panel, register_lanes
from daskkm.kernels.cpu.vectors import (
    element,
    lane_bits,
    lane_sum,
    load,
    load_first,
    lowest_bit,
    panel_zeros,
    store,
    width,
)
from daskkm.protocols import OMITTED
from daskkm.protocols.stopping import check_stop

FEWEST_PROBES, MOST_PROBES = 6, 9  # and between them the root of the number of groups
PIECE_BYTES = 2**21  # of rows, which are read once for each probe and so should stay in the cache
CENTRAL_REACH = 3  # a squared distance from the middle, in units of the group's own spread
_ROWS_AT_ONCE = 8 * GROUP


class Panels(NamedTuple):
    """The centres in order of group. Each group fills whole panels."""

    origins: np.ndarray  # of the groups
    is_central: np.ndarray
    firsts: np.ndarray  # each group's first panel, and the end of the last
    numbers: np.ndarray  # (panel, lane): the centre, or OMITTED
    words: np.ndarray
    steps: np.ndarray
    norms: np.ndarray  # squared; infinite in an empty lane
    discounts: np.ndarray
    least_step: float


@kernel
def _add_to_groups(centers: Any, groups: Any, sums: Any, squares: Any) -> None:
    zeros, n_features = octet_zeros(), centers.shape[1]
    for center in range(len(centers)):
        total = zeros
        for at in range(0, n_features, OCTET):
            target = groups[center] * sums.shape[1] + at
            part = load_first(zeros, centers, center * n_features + at, n_features - at)
            store(sums, target, load(zeros, sums, target) + part)
            total = total + part * part
        squares[groups[center]] += lane_sum(total)


@kernel
def _round_centers(centers: Any, out: Panels, panel: Any, starts: Any) -> None:
    n_features, height = centers.shape[1], len(starts)
    for group in range(len(out.origins)):
        for at in range(out.firsts[group], out.firsts[group + 1]):
            for lane in range(height):
                starts[lane] = max(out.numbers[at, lane], out.numbers[at, 0]) * n_features
            pack_panel(centers, starts, height, out.origins[group], panel, np.intp(0))
            to = at * out.words.shape[1]
            steps, norms, _ = round_panel(panel, 0, n_features + 3 & -4, out.least_step, out.words, to)
            store(out.steps, at * height, steps)
            store(out.norms, at * height, norms)


@kernel
def _nearest_two(rows: Any, visitors: Any, edges: Any, panels: Panels, scratch: Any, found: Any) -> None:
    """The ``visitors`` of each group lie between two ``edges``."""
    central, codes, scores = scratch
    (labels, squares), zeros, n_features = found, panel_zeros(rows), rows.shape[1]
    height, stride = width(zeros), panels.words.shape[1]
    for group in range(len(panels.origins)):
        for start in range(edges[group], edges[group + 1], _ROWS_AT_ONCE):
            count = min(_ROWS_AT_ONCE, edges[group + 1] - start)
            for place in range(count):
                row = element(visitors, start + place)
                if panels.is_central[group]:
                    copy_point(central, row, codes, place)
                else:
                    origin = panels.origins[group]
                    round_point(rows, row * n_features, n_features, origin, panels.least_step, codes, place)
            for panel in range(panels.firsts[group], panels.firsts[group + 1]):
                for first in range(0, count, GROUP):
                    for place in range(GROUP):
                        norms = load(zeros, panels.norms, panel * height) + element(
                            codes.norms, first + place
                        )
                        store(scores, place * height, norms)
                    steps = load(zeros, panels.steps, panel * height)
                    add_six_products(
                        panels.words, panel * stride, stride // height, steps, codes, first, scores, 0
                    )
                    for place in range(min(GROUP, count - first)):
                        at = np.uintp(2 * element(visitors, start + first + place))
                        second = at + np.uintp(1)
                        discounted = load(zeros, scores, place * height) * load(
                            zeros, panels.discounts, panel * height
                        )
                        store(scores, place * height, discounted)
                        hits = lane_bits(discounted < squares[second])
                        while hits:
                            lane, hits = lowest_bit(hits), hits & (hits - 1)
                            score, label = element(scores, place * height + lane), panels.numbers[panel, lane]
                            if score < squares[at]:
                                squares[second], labels[second] = squares[at], labels[at]
                                squares[at], labels[at] = score, label
                            elif score < squares[second]:
                                squares[second], labels[second] = score, label


class Routes:
    """A ``protocols.Router``."""

    def __init__(self, centers: np.ndarray, groups: np.ndarray, discounts: np.ndarray) -> None:
        (_, n_features), dtype = centers.shape, working_dtype(centers, centers.dtype)
        centers, lanes = read_only(centers, dtype), register_lanes(dtype)
        _, groups, sizes = np.unique(groups, return_inverse=True, return_counts=True)
        sums = np.zeros((len(sizes), round_up(n_features, max(OCTET, lanes))))
        _add_to_groups(centers, groups, sums, squares := np.zeros(len(sizes)))
        means, height = (sums / sizes[:, None]).astype(dtype), PANEL_REGISTERS * lanes
        self._groups = Centers(means[:, :n_features].copy(), dtype, False, None)
        self._middle, exact_means = central_point(means), sums / sizes[:, None]
        with np.errstate(over="ignore", invalid="ignore"):
            spreads = squares / sizes - np.square(exact_means).sum(axis=1)
            is_central = np.square(exact_means - self._middle).sum(axis=1) < CENTRAL_REACH * spreads
        origins = np.where(is_central[:, None], self._middle, means)

        firsts, order = np.append(0, np.cumsum(-(-sizes // height))), np.argsort(groups, kind="stable")
        numbers = np.full((firsts[-1], height), OMITTED, np.int32)
        shifts = np.repeat(firsts[:-1] * height - (np.cumsum(sizes) - sizes), sizes)
        numbers.ravel()[np.arange(len(order)) + shifts] = order
        words = aligned_zeros((len(numbers), -(-n_features // 4) * height), np.int32)
        steps, norms = np.empty((2, *numbers.shape), dtype)
        self._panels = Panels(
            origins,
            is_central,
            firsts,
            numbers,
            words,
            steps,
            norms,
            discounts.astype(dtype)[numbers],
            float(np.sqrt(np.finfo(dtype).tiny)),
        )
        scratch = (
            aligned_zeros((round_up(n_features, max(4, lanes)), height), dtype),
            np.empty(height, np.int64),
        )
        _round_centers(centers, self._panels, *scratch)
        norms[numbers == OMITTED] = np.inf

    def groups_of(self, centers: np.ndarray) -> np.ndarray:
        return probe(read_only(centers, self._groups.dtype), self._groups, 1)[:, 0]

    def nearest_two(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        panels, (n_rows, n_features), dtype = self._panels, rows.shape, self._panels.origins.dtype
        labels, squares = np.full((n_rows, 2), OMITTED, np.int32), np.full((n_rows, 2), np.inf, dtype)
        codes, scores = (
            empty_codes(_ROWS_AT_ONCE, n_features, dtype),
            aligned_zeros((GROUP, panels.numbers.shape[1]), dtype),
        )
        n_groups = len(panels.origins)
        n_probes = min(max(FEWEST_PROBES, math.isqrt(n_groups)), MOST_PROBES, n_groups)
        step = max(PIECE_BYTES // (n_features * dtype.itemsize), 8 * n_groups)
        central = empty_codes(min(step, n_rows), n_features, dtype)
        for start in range(0, n_rows, step):
            check_stop()
            piece = read_only(rows[start : start + step], dtype)
            probes = probe(piece, self._groups, n_probes).ravel()
            order = np.argsort(probes.astype(np.uint16), kind="stable")  # 16 bits sort in linear time
            edges = np.append(0, np.cumsum(np.bincount(probes[probes != OMITTED], minlength=n_groups)))
            found = labels[start : start + step].ravel(), squares[start : start + step].ravel()
            if panels.is_central.any():
                round_points(piece, self._middle, panels.least_step, central, 0)
            _nearest_two(piece, order // n_probes, edges, panels, (central, codes, scores), found)
        return labels, squares
