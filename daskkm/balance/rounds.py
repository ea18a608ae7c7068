"""A round ranks all rows under given prices, and solves the transport problem of those that it keeps.

The ranking also bounds the best possible inertia from below, which tells whether another round could pay.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from daskkm.balance.bounds import Bounds
from daskkm.balance.candidates import Candidates, MeasurePairs, RankRows
from daskkm.passes.checks import refuse_overflow
from daskkm.passes.prepared import PreparedData
from daskkm.passes.prices import Pricing

if TYPE_CHECKING:
    from daskkm.balance.transport import Arcs, Plan, Transport

ADDED_ARCS = 2**18  # at one time, for rows that are stuck
MOST_LEAPING_CLUSTERS = 256  # up to there, a step of the prices may be of any length
WIDE_GAP = 0.04
DENSE_ARCS, SAMPLED_ROWS_A_CLUSTER = 2**21, 32
NEAR, SPARED_COST = 0.01, 0.06  # shares of the rows, and of the inertia that placing them adds at worst


class Placed(NamedTuple):
    pricing: Pricing
    prices: np.ndarray  # for the next round to begin with
    cost: float  # the sum of squared distances, without weights
    least_cost: float  # that any labels within the bounds could have
    reach: float  # of a step of the prices


class _Items(NamedTuple):
    """Kept rows with the same candidates and costs are one item."""

    order: np.ndarray  # of the kept rows, item by item
    positions: np.ndarray  # of each item's first row
    allowance: float  # by how much a plan may miss the least cost


@dataclass(frozen=True, eq=False)
class Round:
    data: PreparedData
    job: RankRows
    prices: np.ndarray  # as the centres' type rounds them
    bounds: Bounds
    sizes: np.ndarray
    least_cost: float
    kept: Candidates
    gap: float  # that is aimed at

    @classmethod
    def of(
        cls,
        data: PreparedData,
        centers: Any,
        prices: np.ndarray,
        balance: float,
        depth: int,
        quota: int,
        seed: int,
        gap: float,
    ) -> Round:
        with_zero = np.append(prices, 0.0)
        squares = np.square(np.sqrt(with_zero - with_zero.min()).astype(centers.dtype), dtype=np.float64)
        pricing, prices = Pricing(squares[:-1]), squares[:-1] - squares[-1]
        job = RankRows(data.preparation, centers, pricing, depth, np.full(len(centers), quota), seed)
        found = data.reduce(job)
        bounds = Bounds.of(int(found.sizes.sum()), len(centers), balance)
        paid = found.sizes.sum() * squares[-1] + (bounds.wanted(found.sizes, prices) * prices).sum()
        least_cost = found.cost.rounded().item() - float(paid)
        return cls(data, job, prices, bounds, found.sizes, least_cost, found.pieces[0], gap)

    @property
    def _left_out(self) -> np.ndarray:
        return self.sizes - np.bincount(self.kept.labels[:, 0], minlength=len(self.sizes))

    @property
    def _limits_steps(self) -> bool:
        return len(self.sizes) > MOST_LEAPING_CLUSTERS

    @cached_property
    def _reach(self) -> float:
        """Most rows list all clusters that are so much dearer than their best."""
        return float(np.quantile(self.kept.costs[:, -1] - self.kept.costs[:, 0], 0.25))

    def _rows_to_move(self) -> np.ndarray:
        """More than each cluster has to give up."""
        must, may = ((self.sizes - bound).clip(0) for bound in self.bounds[::-1])
        n_more, spare = max((self.bounds.lower - self.sizes).clip(0).sum() - must.sum(), 0), may - must
        return np.ceil(1.2 * (must + n_more * (spare / max(spare.sum(), 1)))).astype(np.int64)

    def with_enough_rows(self) -> Round:
        """So that moving kept rows alone can meet the bounds."""
        is_short = self._left_out > (self.sizes - (n_moving := self._rows_to_move())).clip(0)
        if not is_short.any():
            return self
        (more,) = self.data.reduce(replace(self.job, quotas=(self.job.quotas + n_moving) * is_short)).pieces
        others = self.kept.take(~is_short[self.kept.labels[:, 0]])
        kept = Candidates(*map(np.concatenate, zip(others, more, strict=True)))
        return replace(self, kept=kept.take(np.argsort(kept.positions)))

    def _stood_for(self) -> np.ndarray:
        """About how many rows each kept one stands for. It was kept with the chance limit / slack."""
        labels, costs = self.kept.labels[:, 0], self.kept.costs
        limits, order = np.zeros(len(self.sizes)), np.argsort(labels, kind="stable")
        np.maximum.at(limits, labels, self.kept.keys)
        shares = (costs[:, 1] - costs[:, 0] - limits[labels]).clip(1e-300)
        others, counts = (
            shares / np.bincount(labels, shares)[labels] * self._left_out[labels],
            np.ones(len(labels), np.int64),
        )
        counts[order] += np.diff(np.rint(np.cumsum(others[order])), prepend=0).astype(np.int64)
        return counts

    def estimated_prices(self) -> np.ndarray:
        n_spared = self.bounds.n_outside(self.sizes) / 5  # about the error of the sample
        problem, items = self._problem(self._stood_for(), np.zeros_like(self.sizes), n_spared)
        if self._limits_steps:
            return self._trusted(problem.approached(self.prices))
        return self._solved(problem, items, n_spared)[1].prices

    def _trusted(self, prices: np.ndarray) -> np.ndarray:
        """Among many clusters, one whose price fell far would draw the rows that have not listed it."""
        if not self._limits_steps:
            return prices
        reach, steps = self._reach, prices - self.prices
        return self.prices + steps.clip(np.median(steps) - reach, np.median(steps) + 2 * reach)

    def prices_of_a_sample(self, balance: float) -> np.ndarray:
        """Of a few uniform rows, each of which may go to any cluster."""
        n_clusters, n_rows, order = (
            len(self.sizes),
            self.sizes.sum(),
            np.argsort(self.kept.labels[:, 0], kind="stable"),
        )
        n_drawn = min(n_rows, n_clusters * min(SAMPLED_ROWS_A_CLUSTER, DENSE_ARCS // n_clusters**2))
        drawn = order[
            np.searchsorted(
                np.cumsum(self._stood_for()[order]), (np.arange(n_drawn) + 0.5) * n_rows / n_drawn
            )
        ]
        sample = replace(
            self, kept=self.kept.take(drawn), bounds=Bounds.of(int(n_drawn), n_clusters, balance)
        )
        problem, items = sample._problem(np.ones(n_drawn, np.int64), np.zeros_like(self.sizes), 0, dense=True)
        return sample._solved(problem, items, 0)[1].prices

    def n_spared(self) -> float:
        """By so many rows an iteration may miss the bounds. Far groups must not hide a lack of centres."""
        centers = np.asarray(self.job.centers)
        span = 4 * np.square(centers - centers.mean(axis=0), dtype=np.float64).sum(axis=1).max()
        return min(NEAR * self.sizes.sum(), SPARED_COST * max(self.least_cost, 0) / span) if span else 0

    def placed(self, is_exact: bool, n_spared: float) -> Placed:
        kept, left_out = self.kept, self._left_out
        problem, items = self._problem(np.ones(len(kept.keys), np.int64), left_out, n_spared)
        problem, plan = self._solved(problem, items, n_spared, is_exact)
        prices, places = problem.untied(plan) if is_exact else plan.prices, np.argsort(items.order)
        labels, costs = (np.repeat(each, plan.flows)[places] for each in problem.arcs[1:])
        sizes = left_out + np.bincount(labels, minlength=len(left_out))
        slack = (costs + self.job.pricing.prices[labels] - kept.costs[:, 0]).sum()
        unpaid = ((self.bounds.wanted(self.sizes, self.prices) - sizes) * self.prices).sum()
        extra, moved = float(slack + unpaid), labels != kept.labels[:, 0]
        pricing = replace(
            self.job.pricing,
            moved_rows=kept.positions[moved],
            moved_labels=labels[moved],
            moved_costs=kept.costs[moved, 0],
        )
        cost = self.least_cost + extra
        # Far groups of clusters need long steps, and show by a wide gap.
        prices = prices if extra > WIDE_GAP * cost else self._trusted(prices)
        return Placed(pricing, prices, cost, self.least_cost, self._reach)

    def next_prices(self, placed: Placed) -> np.ndarray:
        """Where the kept rows had to move far, those that were left out would move too."""
        is_rough = self._left_out.any() and placed.cost > (1 + self.gap) * self.least_cost
        if self._limits_steps and self.least_cost < (1 - WIDE_GAP) * placed.cost:
            return placed.prices
        return self.estimated_prices() if is_rough else placed.prices

    def _problem(
        self, counts: np.ndarray, fixed: np.ndarray, n_spared: float, *, dense: bool = False
    ) -> tuple[Transport, _Items]:
        """Each kept row stands for so many."""
        from daskkm.balance.transport import Arcs, Transport  # it loads Numba

        kept, n_clusters, depth = self.kept, len(self.sizes), self.job.depth
        order, firsts = _alike(kept)
        rows, counts = order[firsts], np.add.reduceat(counts[order], firsts)
        positions, targets = kept.positions[rows], kept.labels[rows].ravel()
        costs = kept.costs[rows].ravel() - self.job.pricing.prices[targets]
        allowance = self.gap / 10 * max(costs[::depth].mean() * (counts.sum() + fixed.sum()), 0)

        # So many copies of a row might fill more clusters than they have candidates.
        is_dense = ((counts > self.bounds.upper * depth / 3) | dense) & (depth < n_clusters)
        is_listed = np.repeat(~is_dense, depth)
        arcs = Arcs(np.append(0, np.cumsum(~is_dense * depth)), targets[is_listed], costs[is_listed])
        arcs = self._with_arcs(arcs, positions, is_dense * n_clusters, np.arange(n_clusters))
        # Few rows list a remote cluster. Finding that out by a solve would take seconds.
        n_listing = np.bincount(kept.labels[rows, 1:].ravel(), np.repeat(counts, depth - 1), n_clusters)
        if not n_spared and len(remote := np.flatnonzero(n_listing < 4 * (self.bounds.lower - self.sizes))):
            arcs = self._with_arcs(arcs, positions, ~is_dense * (depth < n_clusters) * 1, remote)
        problem = Transport(arcs, counts, fixed, self.bounds, n_spared / 4 * self._limits_steps)
        return problem, _Items(order, positions, allowance)

    def _solved(
        self, problem: Transport, items: _Items, n_spared: float, is_exact: bool = False
    ) -> tuple[Transport, Plan]:
        """Rows that are stuck get further arcs, until there is a plan."""
        from daskkm.balance.transport import Stuck

        n_added, allowance = ADDED_ARCS, 0.0 if is_exact else items.allowance
        while isinstance(plan := problem.solve(self.prices, allowance, n_spared), Stuck):
            others, confined = np.flatnonzero(~plan.clusters), problem.counts * plan.items
            n_added = 5 * n_added // 4
            widths = np.ceil(n_added * (confined / confined.sum())).clip(0, len(others)).astype(np.int64)
            problem = replace(problem, arcs=self._with_arcs(problem.arcs, items.positions, widths, others))
        return problem, plan

    def _with_arcs(self, arcs: Arcs, positions: np.ndarray, widths: np.ndarray, clusters: np.ndarray) -> Arcs:
        """The items take turns to get so many of these clusters."""
        if not widths.any():
            return arcs
        targets = clusters[np.arange(widths.sum()) % len(clusters)].astype(np.int32)
        return arcs.with_more(widths, targets, self._measure(np.repeat(positions, widths), targets))

    def _measure(self, positions: np.ndarray, labels: np.ndarray) -> np.ndarray:
        engine, order, squares = self.data.engine, np.argsort(positions, kind="stable"), np.empty(len(labels))
        job = MeasurePairs(self.data.preparation, self.job.centers, positions[order], labels[order])
        blocks = np.flatnonzero(np.diff(np.searchsorted(job.positions, engine.block_edges)))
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
