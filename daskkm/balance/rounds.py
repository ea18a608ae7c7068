"""A round ranks all rows under given prices, and solves the transport problem of those that it keeps.

The ranking also bounds the best possible inertia from below, which tells whether another round could pay.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from daskkm.balance.bounds import Bounds
from daskkm.balance.candidates import Candidates, MeasurePairs, RankRows
from daskkm.passes.checks import refuse_overflow
from daskkm.passes.prepared import PreparedData
from daskkm.passes.prices import Pricing

ADDED_ARCS = 2**18  # at one time, for rows that are stuck
MOST_LEAPING_CLUSTERS = 256  # up to there, a step of the prices may be of any length
DENSE_ARCS, SAMPLED_ROWS_A_CLUSTER = 2**21, 32


class Placed(NamedTuple):
    pricing: Pricing
    prices: np.ndarray  # for the next round to begin with
    cost: float  # the sum of squared distances, without weights
    least_cost: float  # that any labels within the bounds could have


@dataclass(frozen=True, eq=False)
class Round:
    data: PreparedData
    centers: Any
    pricing: Pricing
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
        quotas: np.ndarray,
        seed: int,
        gap: float,
    ) -> Round:
        with_zero = np.append(prices, 0.0)
        squares = np.square(np.sqrt(with_zero - with_zero.min()).astype(centers.dtype), dtype=np.float64)
        pricing, prices = Pricing(squares[:-1]), squares[:-1] - squares[-1]
        found = data.reduce(RankRows(data.preparation, centers, pricing, depth, quotas, seed))
        bounds = Bounds.of(int(found.sizes.sum()), len(centers), balance)
        paid = found.sizes.sum() * squares[-1] + (bounds.wanted(found.sizes, prices) * prices).sum()
        least_cost = found.cost.rounded().item() - float(paid)
        return cls(data, centers, pricing, prices, bounds, found.sizes, least_cost, found.pieces[0], gap)

    @property
    def _left_out(self) -> np.ndarray:
        return self.sizes - np.bincount(self.kept.labels[:, 0], minlength=len(self.sizes))

    @property
    def has_enough_rows(self) -> bool:
        """Whether moving kept rows alone can meet the bounds."""
        left_out, (lower, upper) = self._left_out, self.bounds
        return bool(left_out.max() <= upper and np.maximum(left_out, lower).sum() <= self.sizes.sum())

    def rows_to_move(self) -> np.ndarray:
        """More than each cluster has to give up."""
        must, may = ((self.sizes - bound).clip(0) for bound in self.bounds[::-1])
        n_more, spare = max((self.bounds.lower - self.sizes).clip(0).sum() - must.sum(), 0), may - must
        return np.ceil(1.2 * (must + n_more * (spare / max(spare.sum(), 1)))).astype(np.int64)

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
        return self._trusted(self._solved(self._stood_for(), np.zeros_like(self.sizes), n_spared)[0])

    def _trusted(self, prices: np.ndarray) -> np.ndarray:
        """Among many clusters, one whose price fell far would draw the rows that have not listed it."""
        if len(prices) <= MOST_LEAPING_CLUSTERS:
            return prices
        reach, steps = np.quantile(self.kept.costs[:, -1] - self.kept.costs[:, 0], 0.25), prices - self.prices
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
        return sample._solved(np.ones(n_drawn, np.int64), np.zeros_like(self.sizes), dense=True)[0]

    def placed(self, unties: bool, n_spared: float) -> Placed:
        kept, left_out = self.kept, self._left_out
        prices, labels, costs = self._solved(
            np.ones(len(kept.keys), np.int64), left_out, n_spared, unties=unties
        )
        sizes = left_out + np.bincount(labels, minlength=len(left_out))
        slack = (costs + self.pricing.prices[labels] - kept.costs[:, 0]).sum()
        unpaid = ((self.bounds.wanted(self.sizes, self.prices) - sizes) * self.prices).sum()
        extra, moved = float(slack + unpaid), labels != kept.labels[:, 0]
        if (
            left_out.any() and extra > self.gap * self.least_cost
        ):  # the rows that were left out would move too
            prices = self.estimated_prices()
        else:
            prices = self._trusted(prices)
        pricing = replace(
            self.pricing,
            moved_rows=kept.positions[moved],
            moved_labels=labels[moved],
            moved_costs=kept.costs[moved, 0],
        )
        return Placed(pricing, prices, self.least_cost + extra, self.least_cost)

    def _solved(
        self,
        counts: np.ndarray,
        fixed: np.ndarray,
        n_spared: float = 0,
        *,
        unties: bool = False,
        dense: bool = False,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The prices; and if each count is 1, the kept rows' labels and squared distances."""
        from daskkm.balance.transport import Arcs, Stuck, Transport  # it loads Numba

        kept, n_clusters, depth = self.kept, len(self.sizes), self.kept.labels.shape[1]
        order, firsts = _alike(kept)
        rows, counts = order[firsts], np.add.reduceat(counts[order], firsts)
        targets = kept.labels[rows].ravel()
        costs = kept.costs[rows].ravel() - self.pricing.prices[targets]
        allowance = (
            0.0 if unties else self.gap / 10 * max(costs[::depth].mean() * (counts.sum() + fixed.sum()), 0)
        )

        # So many copies of a row might fill more clusters than they have candidates.
        is_dense = ((counts > self.bounds.upper * depth / 3) | dense) & (depth < n_clusters)
        is_listed, widths = np.repeat(~is_dense, depth), is_dense * n_clusters
        arcs = Arcs(np.append(0, np.cumsum(~is_dense * depth)), targets[is_listed], costs[is_listed])
        others, n_added = np.arange(n_clusters), ADDED_ARCS
        while True:
            if widths.any():  # the items take turns to get so many of the other clusters
                targets = others[np.arange(widths.sum()) % len(others)].astype(np.int32)
                arcs = arcs.with_more(
                    widths, targets, self._measure(np.repeat(kept.positions[rows], widths), targets)
                )
            problem = Transport(arcs, counts, fixed, self.bounds)
            if not isinstance(plan := problem.solve(self.prices, allowance, n_spared), Stuck):
                break
            others, confined, n_added = np.flatnonzero(~plan.clusters), counts * plan.items, 5 * n_added // 4
            widths = np.ceil(n_added * (confined / confined.sum())).clip(0, len(others)).astype(np.int64)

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
