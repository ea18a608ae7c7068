"""The cheapest way to bring sizes within bounds, for rows in memory that may each go to a few clusters.

An *item* stands for one row or several. A further node, with the price 0, holds the places that clusters
leave free, so that the bounds become exact demands.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from daskkm.balance.bounds import Bounds
from daskkm.balance.sweeps import sweeps
from daskkm.kernels.cpu.transport import Arcs, augment, cheapest

PATIENCE, FEW_SWEEPS, MOST_SWEEPS = 12, 32, 500


class Plan(NamedTuple):
    prices: np.ndarray
    flows: np.ndarray  # the rows on each arc


class Stuck(NamedTuple):
    """Too many rows have no arc out of these clusters."""

    clusters: np.ndarray
    items: np.ndarray


@dataclass(frozen=True, eq=False)
class Transport:
    arcs: Arcs
    counts: np.ndarray  # the rows of each item
    fixed: np.ndarray  # the further rows of each cluster
    bounds: Bounds
    may_stay_confined: float  # rows. The prices that fail to free them run away, and mean nothing

    def sizes(self, arcs: np.ndarray, flows: np.ndarray) -> np.ndarray:
        return self.fixed + np.bincount(self.arcs.targets[arcs], flows, len(self.fixed)).astype(np.int64)

    def solve(self, prices: np.ndarray, allowance: float, n_spared: float) -> Plan | Stuck:
        """The plan may cost about ``allowance`` more than the best, and miss the bounds by ``n_spared`` rows.

        Paths move one item at a time, so sweeps first bring the prices near.
        """
        if isinstance(swept := self._swept(prices, allowance, n_spared / 2), Stuck):
            return swept
        (starts, targets, costs), (lower, upper), n_clusters = self.arcs, self.bounds, len(prices)
        best, slacks = cheapest(self.arcs, swept)
        sizes = self.sizes(best, self.counts)
        wanted, flows = self.bounds.wanted(sizes, swept), np.zeros(len(costs), np.int64)
        flows[best] = self.counts
        if np.abs(sizes - wanted).sum() < n_spared:
            return Plan(swept, flows)
        # Clusters differ in scale, so each has a tolerance of a few steps from one row's slack to the next.
        steps = (
            np.bincount(targets[best], slacks, n_clusters)
            / np.bincount(targets[best], None, n_clusters).clip(1) ** 2
        )
        tolerances = np.minimum(4 * steps, allowance / (np.abs(sizes - wanted).sum() + n_clusters))

        to_free = np.column_stack([np.arange(n_clusters), np.full(n_clusters, n_clusters)])
        arcs = Arcs(
            np.append(starts, starts[-1] + 2 * np.arange(1, n_clusters + 1)),
            np.append(targets, to_free.astype(targets.dtype)),
            np.append(costs, np.zeros(2 * n_clusters)),
        )
        flows = np.append(flows, np.column_stack([upper - wanted, wanted - lower]))
        prices, excess = np.append(swept, 0.0), np.append(sizes - wanted, (wanted - sizes).sum())
        is_stuck = augment(arcs, flows, prices, excess, np.append(tolerances, 0.0))[:-1]
        if is_stuck.any():
            return Stuck(is_stuck, np.logical_and.reduceat(is_stuck[targets], starts[:-1]))
        is_between = (flows[len(costs) :].reshape(-1, 2) > 0).all(axis=1)
        return Plan(np.where(is_between, 0.0, prices[:-1] - prices[-1]), flows[: len(costs)])

    def approached(self, prices: np.ndarray) -> np.ndarray:
        """After a few sweeps, for rows that are only a sample."""
        return next(islice(self._sweeps(prices), FEW_SWEEPS, None))[0]

    def _swept(self, start: np.ndarray, allowance: float, n_spared: float) -> np.ndarray | Stuck:
        """The best prices that sweeps find."""
        best, earlier, least_costs, ahead = start, start, [-np.inf], self._sweeps(start)
        for number in range(1, MOST_SWEEPS):
            prices, surplus, least_cost = next(ahead)
            if surplus <= max(n_spared, (len(prices) / 2 + 64) * max(1, number / 32)):
                return prices
            best = prices if least_cost > max(least_costs) else best
            least_costs.append(least_cost)
            if number % PATIENCE == 0:
                if max(least_costs) - max(least_costs[:-PATIENCE]) <= allowance / 100:
                    break
                if stuck := self._confined(prices - start):  # their prices would rise for ever
                    return stuck
                if (leap := self._leap(prices, prices - earlier)) is not None:
                    ahead = self._sweeps(prices := prices + leap)
                earlier = prices
        return best

    def _sweeps(self, prices: np.ndarray) -> Iterator[tuple[np.ndarray, float, float]]:
        return sweeps(self.arcs, self.counts, self.fixed, self.bounds, prices)

    def _leap(self, prices: np.ndarray, drifts: np.ndarray) -> np.ndarray | None:
        """For a far group of clusters whose prices creep in step, the rest of their way."""
        ordered = np.sort(drifts)
        cut = np.diff(ordered, append=ordered[-1]).argmax()
        group = (drifts > ordered[cut]) == (ordered[-1] > -ordered[0])
        if not group.any() or 2 * np.ptp(drifts[group]) >= np.ptp(drifts):
            return None
        starts, targets, costs = self.arcs
        outside, inside = (
            np.minimum.reduceat(np.where(side[targets], costs + prices[targets], np.inf), starts[:-1])
            for side in (~group, group)
        )
        drift, own = drifts[group].mean(), prices[group]
        wanted = np.where(np.where(own, own, drift) > 0, self.bounds.upper, self.bounds.lower)
        order = np.argsort(slacks := inside - outside, kind="stable")
        last = np.searchsorted(np.cumsum(self.counts[order])[:-1], (wanted - self.fixed[group]).sum())
        # Past a price of 0, the other bound would hold.
        n_drifts = (np.append(-slacks[order[last]], -own[own * drift < 0]) / drift).min()
        return n_drifts * drift * group if 4 < n_drifts < np.inf else None

    def _confined(self, suspicion: np.ndarray) -> Stuck | None:
        """The most suspect clusters, up to where they confine the most rows too many, if they ever do."""
        order, (lower, upper) = np.argsort(suspicion, kind="stable")[::-1], self.bounds
        ranks, n_inside = np.argsort(order), np.arange(1, len(order) + 1)
        reaches = np.maximum.reduceat(ranks[self.arcs.targets], self.arcs.starts[:-1])
        n_rows = np.cumsum(np.bincount(reaches, self.counts, len(order)) + self.fixed[order])
        excess = n_rows - np.minimum(n_inside * upper, n_rows[-1] - (len(order) - n_inside) * lower)
        last = excess.argmax()
        return Stuck(ranks <= last, reaches <= last) if excess[last] > self.may_stay_confined else None

    def untied(self, plan: Plan) -> np.ndarray:
        """Prices for the same plan that leave no row tied between two clusters, unless it is parted."""
        (starts, targets, costs), prices, is_used = self.arcs, plan.prices.copy(), plan.flows > 0
        used = np.flatnonzero(is_used)
        items = self.arcs.items()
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
