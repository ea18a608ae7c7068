"""Labels within bounds for given centres, in as many rounds as pay."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from daskkm.balance.rounds import DENSE_ARCS, Placed, Round
from daskkm.passes.prepared import PreparedData
from daskkm.passes.prices import Pricing
from daskkm.protocols.passes import Footprint

KEPT_ROWS, LEAST_QUOTA = 2**19, 32
DEPTH, MOST_DEPTH, SMALL_ARCS = 6, 64, 2**17  # small data has more candidates for each row
SMALL_ROWS, SMALL_WORK = 2**16, 2**28  # rows × features × clusters. Up to both, a round takes a moment
GAP, SMALL_DATA_GAP, MOST_ROUNDS, MOST_HALVINGS = 1e-3, 1e-7, 8, 6
FAIR_GAP = 0.02
# Shares of the rows, by which all sizes together miss the bounds.
FAR = 0.2  # a row's few candidates would give wild prices
NEAR = 0.01  # good enough for an iteration


def assignment_footprint(n_clusters: int, n_rows: int) -> Footprint:
    n_kept, row_bytes = min(n_rows, max(KEPT_ROWS, LEAST_QUOTA * n_clusters)), 16 + 12 * DEPTH
    return Footprint(
        host_per_thread=lambda _, block_rows: 3 * block_rows * row_bytes,
        device_per_thread=lambda _, block_rows: block_rows * row_bytes,
        on_host=4 * n_kept * row_bytes,
    )


def assign_within_bounds(
    data: PreparedData, centers: Any, prices: np.ndarray | None, balance: float, *, final: bool
) -> Placed:
    """Unless ``final``, the first labels that are about within the bounds will do."""
    n_rows, n_clusters = data.engine.shape[0], len(centers)
    quota = n_rows if n_rows <= KEPT_ROWS else max(LEAST_QUOTA, KEPT_ROWS // n_clusters)
    depth = min(max(DEPTH, SMALL_ARCS // n_rows), MOST_DEPTH, n_clusters)
    is_exact = final and n_rows <= SMALL_ROWS and n_rows * data.n_features * n_clusters <= SMALL_WORK
    gap = SMALL_DATA_GAP if is_exact else GAP
    prices, quotas = np.zeros(n_clusters) if prices is None else prices, np.full(n_clusters, quota)
    tried, last_outside, last_far = list[Placed](), np.inf, np.inf
    highest, anchor, n_halved = -np.inf, prices, 0
    for number in itertools.count():
        ranked = Round.of(data, centers, prices, balance, depth, quotas, number, gap)
        n_outside, quotas = ranked.bounds.n_outside(ranked.sizes), np.full(n_clusters, quota)
        is_far = n_outside > FAR * n_rows
        if ranked.least_cost >= highest or not is_far or n_halved == MOST_HALVINGS:
            highest, anchor, n_halved = ranked.least_cost, prices, 0
        if anchor is not prices:  # the step overshot
            prices, n_halved = (prices + anchor) / 2, n_halved + 1
        elif not number and is_far and depth < n_clusters <= (DENSE_ARCS // 2) ** 0.5:
            prices = ranked.prices_of_a_sample(balance)
        elif ranked.has_enough_rows:
            tried.append(latest := ranked.placed(is_exact, 0 if final else NEAR * n_rows))
            is_close = latest.cost - latest.least_cost <= gap * latest.cost
            # Wide clusters may hide in the gap that the prices of narrow ones are no use to ``predict``.
            n_far = n_outside if is_exact else ranked.bounds.loosened(1.5).n_outside(ranked.sizes)
            is_settled, last_far = not (0 if is_exact else NEAR * n_rows / 4) < n_far < last_far, n_far
            # A round on many rows is dear, so it has to halve the gap.
            gaps = [np.inf, *(each.cost - each.least_cost for each in tried)]
            is_slow = n_rows > SMALL_ROWS and gaps[-2] / 2 < gaps[-1] < FAIR_GAP * latest.cost
            if (is_close and is_settled) or is_slow or not final or len(tried) == MOST_ROUNDS:
                best = latest if is_close else min(tried, key=lambda each: each.cost)
                return best._replace(least_cost=max(each.least_cost for each in tried))
            prices = latest.prices
        elif not final and not is_far:
            prices = ranked.estimated_prices()
            return Placed(Pricing(prices - prices.min()), prices, ranked.least_cost, ranked.least_cost)
        elif n_outside > last_outside / 2 or n_outside <= KEPT_ROWS // 4:
            quotas += ranked.rows_to_move()  # no price parts the copies of a row
        else:
            prices, last_outside = ranked.estimated_prices(), n_outside
    raise AssertionError
