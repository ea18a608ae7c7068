"""Labels within bounds for given centres, in as many rounds as pay."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from daskkm.balance.rounds import DENSE_ARCS, Placed, Round
from daskkm.passes.prepared import PreparedData
from daskkm.protocols.passes import Footprint

KEPT_ROWS, LEAST_QUOTA = 2**19, 32
DEPTH, MOST_DEPTH, SMALL_ARCS = 4, 64, 2**17  # small data has more candidates for each row
SMALL_ROWS, SMALL_WORK = 2**16, 2**28  # rows × features × clusters. Up to both, a round takes a moment
GAP, SMALL_DATA_GAP, MOST_ROUNDS, MOST_HALVINGS = 1e-3, 1e-7, 8, 6
LARGE_DATA_GAP, FAIR_GAP = 3e-3, 0.02  # a further round would save about a quarter of the gap
# Shares of the rows, by which all sizes together miss the bounds.
FAR = 0.2  # a row's few candidates would give wild prices
SETTLED = 0.005  # for bounds that are half as wide again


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
    gap, is_large = SMALL_DATA_GAP if is_exact else GAP, n_rows > SMALL_ROWS
    prices = np.zeros(n_clusters) if prices is None else prices
    tried, last_outside, last_far = list[Placed](), np.inf, np.inf
    highest, anchor, n_halved = -np.inf, prices, 0
    for number in itertools.count():
        ranked = Round.of(data, centers, prices, balance, depth, quota, number, gap)
        n_outside = ranked.bounds.n_outside(ranked.sizes)
        is_far = n_outside > FAR * n_rows
        if ranked.least_cost >= highest or not is_far or n_halved == MOST_HALVINGS:
            highest, anchor, n_halved = ranked.least_cost, prices, 0
        if anchor is not prices:  # the step overshot
            prices, n_halved = (prices + anchor) / 2, n_halved + 1
        elif not number and is_far and depth < n_clusters <= (DENSE_ARCS // 2) ** 0.5:
            prices = ranked.prices_of_a_sample(balance)
        elif n_rows > KEPT_ROWS and KEPT_ROWS // 2 < n_outside <= last_outside / 2:  # too many to keep
            prices, last_outside = ranked.estimated_prices(), n_outside
        else:
            tried.append(
                latest := ranked.with_enough_rows().placed(is_exact, 0 if final else ranked.n_spared())
            )
            if not final:
                return latest._replace(prices=ranked.next_prices(latest))
            is_close = latest.cost - latest.least_cost <= (LARGE_DATA_GAP if is_large else gap) * latest.cost
            # Wide clusters may hide in the gap that the prices of narrow ones are no use to ``predict``.
            n_far = n_outside if is_exact else ranked.bounds.loosened(1.5).n_outside(ranked.sizes)
            is_settled, last_far = not (0 if is_exact else SETTLED * n_rows) < n_far < last_far, n_far
            # A round on many rows is dear, so it has to halve the gap.
            gaps = [np.inf, *(each.cost - each.least_cost for each in tried)]
            is_slow = is_large and gaps[-2] / 2 < gaps[-1] < FAIR_GAP * latest.cost
            if (is_close and is_settled) or is_slow or len(tried) == MOST_ROUNDS:
                best = latest if is_close else min(tried, key=lambda each: each.cost)
                return best._replace(least_cost=max(each.least_cost for each in tried))
            prices = ranked.next_prices(latest)
    raise AssertionError
