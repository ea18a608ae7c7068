"""Prices that come ever nearer to the right ones, by moving all of them at once."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from daskkm.balance.bounds import Bounds
from daskkm.kernels.cpu.transport import Arcs, cheapest, count_slacks

COOLING = 0.93


def sweeps(
    arcs: Arcs, counts: np.ndarray, fixed: np.ndarray, bounds: Bounds, prices: np.ndarray
) -> Iterator[tuple[np.ndarray, float, float]]:
    """Each price goes half the way to where it alone would meet its bounds.

    Yields the prices, about how many rows are still to move, and the bound that they put on the cost from
    below. The right prices make that largest, so momentum builds while it rises.

    An item of many rows would jump from cluster to cluster. It is spread over its arcs by a softmax instead,
    whose temperature falls as the prices settle.
    """
    n_clusters, is_heavy = len(prices), counts > max(8, bounds.upper // 16)
    light, heavy, heavy_counts = counts * ~is_heavy, arcs.of(np.flatnonzero(is_heavy)), counts[is_heavy]
    slacks = cheapest(arcs, prices)[1]
    some = slacks[(slacks > 0) & np.isfinite(slacks)][:: 1 + len(slacks) // 1000]
    usual = temperature = np.median(some) if len(some) else 1.0
    edges, owners = np.append(0, usual * 2.0 ** np.arange(-26, 22)), heavy.items()
    paces, n_rising, last_cost = np.zeros(n_clusters), 0, -np.inf
    while True:
        table = np.zeros((n_clusters, 2, len(edges) - 1), np.int64)
        paid = count_slacks(arcs, light, prices, edges[1], table)
        exponents = -(heavy.costs + prices[heavy.targets]) / temperature
        norms = np.logaddexp.reduceat(exponents, heavy.starts[:-1])
        log_spread = np.full(n_clusters, -np.inf)
        np.logaddexp.at(log_spread, heavy.targets, exponents + (np.log(heavy_counts) - norms)[owners])
        sizes = fixed + table[:, 0].sum(axis=1) + np.exp(log_spread)
        wanted = bounds.wanted(sizes, prices)
        least_cost = paid - temperature * (heavy_counts * norms).sum() + ((fixed - wanted) * prices).sum()
        blurred = min(heavy_counts.sum(), light.sum()) * temperature / usual
        surplus = np.abs(sizes - wanted).sum()
        yield prices, surplus + blurred, least_cost

        n_rising, last_cost = n_rising + 1 if least_cost > last_cost else 0, least_cost
        ahead = prices + n_rising / (n_rising + 4) * paces
        low, high = (
            ahead + _rises(sizes - bound, table, edges, log_spread, temperature) / 2 for bound in bounds[::-1]
        )
        paces, prices = np.clip(0.0, low, high) - prices, np.clip(0.0, low, high)
        if surplus < max(blurred, n_clusters):
            temperature = max(COOLING * temperature, edges[1])


def _rises(
    excess: np.ndarray, table: np.ndarray, edges: np.ndarray, log_spread: np.ndarray, temperature: float
) -> np.ndarray:
    """By how much each price alone must rise to send so many rows away, light ones or heavy."""
    at = np.arange(len(excess))
    counts = table[at, (excess < 0).astype(int)]
    below = counts.cumsum(axis=1)
    wanted = np.minimum(np.abs(excess), below[:, -1])
    bins = (below < wanted[:, None]).sum(axis=1)
    by_light = (
        edges[bins + 1] - np.diff(edges)[bins] * (below[at, bins] - wanted) / counts[at, bins].clip(1)
    ) * (wanted > 0)
    by_heavy = temperature * np.abs(log_spread - np.log((np.exp(log_spread) - excess).clip(1e-3)))
    is_heavy = np.where(
        wanted < np.abs(excess), np.isfinite(by_heavy), (by_heavy < by_light) & (np.exp(log_spread) > excess)
    )
    return np.sign(excess) * np.where(is_heavy, by_heavy, by_light)
