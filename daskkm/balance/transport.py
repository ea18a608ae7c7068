"""The cheapest way to bring sizes within bounds, for rows in memory that may each go to a few clusters.

An *item* stands for one row or several. A further node, with the price 0, holds the places that clusters
leave free, so that the bounds become exact demands.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from daskkm.balance.bounds import Bounds
from daskkm.kernels.cpu.transport import Arcs, augment, cheapest_arcs

ITEMS_A_CLUSTER = 16  # that one search for paths begins with


class Plan(NamedTuple):
    prices: np.ndarray
    flows: np.ndarray  # the rows on each arc


class Stuck(NamedTuple):
    """Too many rows have no arc out of these clusters."""

    clusters: np.ndarray
    items: np.ndarray


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The numbers of these ranges, one after the other."""
    return np.repeat(starts - np.cumsum(lengths) + lengths, lengths) + np.arange(lengths.sum())


def _cheapest(arcs: Arcs, prices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    best, slacks = np.empty(len(arcs.starts) - 1, np.int64), np.empty(len(arcs.starts) - 1)
    cheapest_arcs(arcs, prices, best, slacks)
    return best, slacks


@dataclass(frozen=True, eq=False)
class Transport:
    arcs: Arcs
    counts: np.ndarray  # the rows of each item
    fixed: np.ndarray  # the further rows of each cluster
    bounds: Bounds

    def sizes(self, arcs: np.ndarray, flows: np.ndarray) -> np.ndarray:
        return self.fixed + np.bincount(self.arcs.targets[arcs], flows, len(self.fixed)).astype(np.int64)

    def solve(self, prices: np.ndarray, allowance: float) -> Plan | Stuck:
        """The plan costs at most ``allowance`` more than the best.

        Paths move one item at a time, so a sample of items that each stand for many first brings the prices
        near. Then only the items with the least slack are likely to move.
        """
        n_items, generator = len(self.counts), np.random.default_rng(0)
        n_active, last_surplus = ITEMS_A_CLUSTER * len(prices) + 256, np.inf
        while True:
            best, slacks = _cheapest(self.arcs, prices)
            labels, sizes = self.arcs.targets[best], self.sizes(best, self.counts)
            surplus = np.abs(sizes - self.bounds.wanted(sizes, prices)).sum()
            n_active *= 2 if surplus > 0.7 * last_surplus else 1
            is_rough, last_surplus = n_active < min(n_items, 6 * surplus), surplus
            active, weights = np.arange(n_items), self.counts
            if n_active < n_items:
                usual = np.bincount(labels, slacks, len(prices)) / np.bincount(
                    labels, None, len(prices)
                ).clip(1)
                shares = slacks / usual[labels].clip(1e-300)
                keys = shares * generator.random(n_items) / weights if is_rough else shares
                active = np.flatnonzero(keys <= (limit := np.partition(keys, n_active)[n_active]))
                if is_rough and limit:
                    weights = np.maximum(weights, np.rint(shares / limit).clip(0, 2**52).astype(np.int64))

            flows = np.zeros(len(self.arcs.costs), np.int64)
            flows[best] = weights
            found, is_stuck = self._moved(active, flows, prices, sizes)
            if is_stuck.any():
                if stuck := self._confined(is_stuck):
                    return stuck
                if not is_rough:
                    continue
            prices = found
            if not is_rough and (n_active >= n_items or self._loss(flows, prices) <= allowance):
                return Plan(prices, flows)
            last_surplus *= is_rough  # items that were left out would have moved, so take more

    def _moved(
        self, active: np.ndarray, flows: np.ndarray, prices: np.ndarray, sizes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Change the flows of these items. Returns the new prices, and the clusters that are stuck."""
        starts, targets, costs = self.arcs
        n_clusters, (lower, upper), wanted = len(prices), self.bounds, self.bounds.wanted(sizes, prices)
        lengths = starts[active + 1] - starts[active]
        own = ranges(starts[active], lengths)
        free_targets = np.column_stack([np.arange(n_clusters), np.full(n_clusters, n_clusters)])
        arcs = Arcs(
            np.cumsum(np.concatenate([[0], lengths, np.full(n_clusters, 2)])),
            np.append(targets[own], free_targets.astype(targets.dtype)),
            np.append(costs[own], np.zeros(2 * n_clusters)),
        )
        moved = np.append(flows[own], np.column_stack([upper - wanted, wanted - lower]))
        prices, excess = np.append(prices, 0.0), np.append(sizes - wanted, (wanted - sizes).sum())
        is_stuck = augment(arcs, moved, prices, excess)
        flows[own] = moved[: len(own)]
        is_between = (moved[len(own) :].reshape(-1, 2) > 0).all(axis=1)
        return np.where(is_between, 0.0, prices[:-1] - prices[-1]), is_stuck[:-1]

    def _confined(self, clusters: np.ndarray) -> Stuck | None:
        """None if the items that were left out have enough arcs out of these clusters."""
        items = np.logical_and.reduceat(clusters[self.arcs.targets], self.arcs.starts[:-1])
        n_inside, n_rows = int(clusters.sum()), self.counts.sum() + self.fixed.sum()
        room = min(n_inside * self.bounds.upper, n_rows - (len(clusters) - n_inside) * self.bounds.lower)
        return (
            Stuck(clusters, items) if self.counts[items].sum() + self.fixed[clusters].sum() > room else None
        )

    def _loss(self, flows: np.ndarray, prices: np.ndarray) -> float:
        """What rows pay beyond their cheapest arcs, which bounds what a better plan could save."""
        (starts, targets, costs), used = self.arcs, np.flatnonzero(flows)
        best = _cheapest(self.arcs, prices)[0][np.searchsorted(starts, used, "right") - 1]
        return float(
            flows[used] @ (costs[used] - costs[best] + prices[targets[used]] - prices[targets[best]])
        )

    def untied(self, plan: Plan) -> np.ndarray:
        """Prices for the same plan that leave no row tied between two clusters, unless it is parted."""
        (starts, targets, costs), prices, is_used = self.arcs, plan.prices.copy(), plan.flows > 0
        used = np.flatnonzero(is_used)
        items = np.repeat(np.arange(len(self.counts)), np.diff(starts))
        sizes, is_parted = self.sizes(used, plan.flows[used]), plan.flows < self.counts[items]
        for _ in range(12):
            slacks = costs + prices[targets]
            slacks -= np.minimum.reduceat(slacks, starts[:-1])[items]
            slacks[~is_parted] = np.inf
            # A price keeps its sign unless the cluster is at the bound that the other sign stands for.
            rise = np.where(sizes < self.bounds.upper, -prices, np.inf)
            fall = np.where(sizes > self.bounds.lower, prices, np.inf)
            np.minimum.at(rise, targets[used], np.minimum.reduceat(slacks, starts[:-1])[items[used]])
            np.minimum.at(fall, targets, slacks)
            reach = 4 * np.minimum(rise, fall).clip(0, costs.mean()) + costs.mean() / 100
            prices += (rise.clip(0, reach) - fall.clip(0, reach)) / 3
        return prices
