"""Labels within bounds for given centres.

A round ranks all rows under the current prices, and solves the transport problem of those that it keeps.
The ranking bounds the best possible inertia from below, which tells whether another round could pay.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from daskkm.balance.bounds import Bounds
from daskkm.balance.candidates import Candidates, MeasurePairs, RankRows
from daskkm.passes.checks import refuse_overflow
from daskkm.passes.prepared import PreparedData
from daskkm.passes.prices import Pricing
from daskkm.protocols.passes import Footprint

KEPT_ROWS, LEAST_QUOTA = 2**19, 32
DEPTH, MOST_DEPTH, SMALL_ARCS = 6, 64, 2**17  # small data has more candidates for each row
ADDED_ARCS = 2**19
SMALL_WORK = 2**28  # rows × features × clusters. Up to there, a round takes a moment
GAP, SMALL_DATA_GAP, MOST_ROUNDS = 1e-3, 1e-7, 8
NEARLY = 0.01  # of the rows may lie outside the bounds in an iteration, if it would take another round


class Placed(NamedTuple):
    pricing: Pricing
    prices: np.ndarray  # for the next centres to begin with
    cost: float  # the sum of squared distances, without weights
    least_cost: float  # that any labels within the bounds could have


def assignment_footprint(n_clusters: int, n_rows: int) -> Footprint:
    n_kept = min(n_rows, max(KEPT_ROWS, LEAST_QUOTA * n_clusters))
    row_bytes = 16 + 12 * DEPTH
    return Footprint(
        per_thread=lambda _, block_rows: 3 * block_rows * row_bytes, on_host=4 * n_kept * row_bytes
    )


def assign_within_bounds(
    data: PreparedData, centers: Any, prices: np.ndarray | None, balance: float, *, final: bool
) -> Placed:
    """Unless ``final``, the first labels that are about within the bounds will do."""
    n_rows, n_clusters = data.engine.shape[0], len(centers)
    quota = n_rows if n_rows <= KEPT_ROWS else max(LEAST_QUOTA, KEPT_ROWS // n_clusters)
    is_small = n_rows * data.n_features * n_clusters <= SMALL_WORK
    prices, quotas = np.zeros(n_clusters) if prices is None else prices, np.full(n_clusters, quota)
    placements: list[Placed] = []
    last_outside = np.inf
    for number in itertools.count():
        ranked = _Round.of(data, centers, prices, quotas, balance, number)
        n_outside, quotas = ranked.bounds.n_outside(ranked.sizes), np.full(n_clusters, quota)
        if ranked.has_enough_rows:
            placements.append(ranked.placed(unties=is_small and final))
            best = min(reversed(placements), key=lambda each: each.cost)
            least = max(each.least_cost for each in placements)
            is_close = placements[-1].cost - placements[-1].least_cost <= best.cost * (
                SMALL_DATA_GAP if is_small else GAP
            )
            if is_close or not final or len(placements) == MOST_ROUNDS:
                return (placements[-1] if is_close else best)._replace(least_cost=least)
            prices = placements[-1].prices
        elif not final and n_outside <= NEARLY * n_rows:
            return Placed(ranked.pricing, ranked.estimated_prices(), ranked.least_cost, ranked.least_cost)
        elif n_outside > last_outside / 2 or n_outside <= KEPT_ROWS // 4:
            # No price parts copies of a row, so keep as many as have to move.
            over = (ranked.sizes - ranked.bounds.lower).clip(0)
            must_go = (ranked.sizes - ranked.bounds.upper).clip(0)
            quotas += 2 * must_go + np.ceil(2 * n_outside * (over / over.sum())).astype(np.int64)
        else:
            prices, last_outside = ranked.estimated_prices(), n_outside
    raise AssertionError


@dataclass(eq=False)
class _Round:
    data: PreparedData
    centers: Any
    pricing: Pricing
    prices: np.ndarray  # as the centres' type rounds them
    bounds: Bounds
    sizes: np.ndarray
    least_cost: float
    kept: Candidates

    @classmethod
    def of(
        cls,
        data: PreparedData,
        centers: Any,
        prices: np.ndarray,
        quotas: np.ndarray,
        balance: float,
        seed: int,
    ) -> _Round:
        with_zero = np.append(prices, 0.0)
        squares = np.square(np.sqrt(with_zero - with_zero.min()).astype(centers.dtype), dtype=np.float64)
        pricing, prices = Pricing(squares[:-1]), squares[:-1] - squares[-1]
        depth = min(max(DEPTH, SMALL_ARCS // data.engine.shape[0]), MOST_DEPTH, len(centers))
        found = data.reduce(RankRows(data.preparation, centers, pricing, depth, quotas, seed))
        bounds = Bounds.of(int(found.sizes.sum()), len(centers), balance)
        paid = found.sizes.sum() * squares[-1] + (bounds.wanted(found.sizes, prices) * prices).sum()
        least_cost = max(found.cost.rounded().item() - float(paid), 0.0)
        return cls(data, centers, pricing, prices, bounds, found.sizes, least_cost, found.pieces[0])

    @property
    def _left_out(self) -> np.ndarray:
        return self.sizes - np.bincount(self.kept.labels[:, 0], minlength=len(self.sizes))

    @property
    def has_enough_rows(self) -> bool:
        """Whether moving kept rows alone can meet the bounds."""
        left_out, (lower, upper) = self._left_out, self.bounds
        return bool(left_out.max() <= upper and np.maximum(left_out, lower).sum() <= self.sizes.sum())

    def estimated_prices(self) -> np.ndarray:
        """Those of the problem in which kept rows also stand for the ones that were left out."""
        labels, n_clusters = self.kept.labels[:, 0], len(self.sizes)
        limits, order = np.zeros(n_clusters), np.argsort(labels, kind="stable")
        np.maximum.at(limits, labels, self.kept.keys)
        # A row was kept with the chance limit / slack.
        shares = (self.kept.costs[:, 1] - self.kept.costs[:, 0] - limits[labels]).clip(1e-300)
        stood_for = shares / np.bincount(labels, shares)[labels] * self._left_out[labels]
        counts = np.ones(len(labels), np.int64)
        counts[order] += np.diff(np.rint(np.cumsum(stood_for[order])), prepend=0).astype(np.int64)
        return self._solved(counts, np.zeros(n_clusters, np.int64))[0]

    def placed(self, unties: bool) -> Placed:
        kept, left_out = self.kept, self._left_out
        prices, labels, costs = self._solved(np.ones(len(kept.keys), np.int64), left_out, unties)
        sizes = left_out + np.bincount(labels, minlength=len(left_out))
        slack = (costs + self.pricing.prices[labels] - kept.costs[:, 0]).sum()
        unpaid = ((self.bounds.wanted(self.sizes, self.prices) - sizes) * self.prices).sum()
        gap, moved = float(slack + unpaid), labels != kept.labels[:, 0]
        if left_out.any() and gap > GAP * self.least_cost:  # these prices are too keen to move kept rows
            prices = self.estimated_prices()
        moves = {"rows": kept.positions[moved], "labels": labels[moved], "costs": kept.costs[moved, 0]}
        pricing = replace(self.pricing, **{f"moved_{name}": array for name, array in moves.items()})
        return Placed(pricing, prices, self.least_cost + gap, self.least_cost)

    def _solved(
        self, counts: np.ndarray, fixed: np.ndarray, unties: bool = False
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The prices; and if each count is 1, the kept rows' labels and squared distances."""
        from daskkm.balance.transport import Arcs, Stuck, Transport

        kept, n_clusters = self.kept, len(self.sizes)
        order, firsts = _alike(kept)
        rows, counts, depth = order[firsts], np.add.reduceat(counts[order], firsts), kept.labels.shape[1]
        targets = kept.labels[rows].ravel()
        arcs = Arcs(
            np.arange(len(rows) + 1) * depth, targets, kept.costs[rows].ravel() - self.pricing.prices[targets]
        )

        def with_more(arcs: Arcs, widths: np.ndarray, clusters: np.ndarray) -> Arcs:
            """The items take turns to get so many of the clusters."""
            if not widths.any():
                return arcs
            targets = clusters[np.arange(widths.sum()) % len(clusters)].astype(np.int32)
            costs = self._measure(np.repeat(kept.positions[rows], widths), targets)
            ends = np.repeat(arcs.starts[1:], widths)
            starts = arcs.starts + np.append(0, np.cumsum(widths))
            return Arcs(starts, np.insert(arcs.targets, ends, targets), np.insert(arcs.costs, ends, costs))

        # So many copies of a row might fill more clusters than they have candidates.
        is_many = (counts > self.bounds.upper * depth / 3) & (depth < n_clusters)
        arcs, n_added = with_more(arcs, is_many * n_clusters, np.arange(n_clusters)), ADDED_ARCS
        while True:
            problem = Transport(arcs, counts, fixed, self.bounds)
            plan = problem.solve(self.prices, (SMALL_DATA_GAP if unties else GAP / 10) * self.least_cost)
            if not isinstance(plan, Stuck):
                break
            others, confined = np.flatnonzero(~plan.clusters), counts * plan.items
            widths = np.ceil(n_added * (confined / confined.sum())).clip(0, len(others)).astype(np.int64)
            arcs, n_added = with_more(arcs, widths, others), 3 * n_added // 2

        labels, costs = np.empty(len(order), np.int32), np.empty(len(order))
        if counts.sum() == len(order):
            labels[order], costs[order] = (
                np.repeat(arcs.targets, plan.flows),
                np.repeat(arcs.costs, plan.flows),
            )
        return problem.untied(plan) if unties else plan.prices, labels, costs

    def _measure(self, positions: np.ndarray, labels: np.ndarray) -> np.ndarray:
        engine, order, squares = self.data.engine, np.argsort(positions, kind="stable"), np.empty(len(labels))
        job = MeasurePairs(self.data.preparation, self.centers, positions[order], labels[order])
        blocks = np.unique(np.searchsorted(engine.block_edges, job.positions, "right") - 1)
        squares[order] = np.concatenate(engine.reduce(job, blocks))
        refuse_overflow(squares.max())
        return squares


def _alike(kept: Candidates) -> tuple[np.ndarray, np.ndarray]:
    """An order in which rows with the same candidates and costs lie together, and where each run begins."""
    order = np.argsort(kept.costs[:, 0] + 0.618 * kept.costs[:, -1], kind="stable")
    is_first, costs = np.ones(len(order), bool), kept.costs[order, 0]
    at = np.flatnonzero(costs[1:] == costs[:-1]) + 1
    is_first[at] = np.any([(each[order[at]] != each[order[at - 1]]).any(axis=1) for each in kept[2:]], axis=0)
    return order, np.flatnonzero(is_first)
