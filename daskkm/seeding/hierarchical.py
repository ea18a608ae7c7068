"""The start for many clusters: small steps on moving averages, in which a row meets about √k centres.

Between steps, centres that would be little missed move to where they split a cluster along its long axis.
The method is that of Bessa et al. (e-means, arXiv 2611.09501), with rows routed to a few groups of centres.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from daskkm.engine.held import patched
from daskkm.engine.spill import open_spill
from daskkm.passes.batches import Batches
from daskkm.passes.checks import refuse_overflow
from daskkm.passes.prepared import PreparedData
from daskkm.passes.sampling import DrawRows, Sample, on_host, sample_peak_bytes, smallest
from daskkm.protocols import OMITTED, Array, Backend, Rows
from daskkm.protocols.rows import dense_rows
from daskkm.seeding.plusplus import kmeans_plusplus
from daskkm.seeding.pool import OnPool, greedy_uniforms, lloyd_on_pool, picked_row_bytes, pool_rows
from daskkm.seeding.start import Start, Steps
from daskkm.seeding.steps import SPLIT_SHARE, Averages, Steering, Step
from daskkm.seeding.streams import Streams

# All but the first were chosen by measurement on embeddings.
COARSE_STEPS = 4
FEWEST_BATCH_ROWS, MOST_ROWS_A_CENTER, ENOUGH_ROWS = 4096, 256, 2**18
LARGE_BATCH_BYTES = 2**27  # a batch has four rows for each centre, or down to two if it would be larger
FEWEST_BATCHES = 8  # so that a centre has mostly forgotten a row when it meets that row again
EPOCHS, MOST_STEPS = 6, 128
RATE_SCALE, LAST_RATE_SHARE = 1.3, 0.11
MOVE_EVERY, MOVING_SHARE = 2, 0.8  # of the steps; the rest let the centres settle
MOST_MOVED_SHARE = 0.015  # of the centres, at one time
CLEAR_GAIN = 10  # times its cost. Such moves, and those of light centres, are not limited
REGROUP_EVERY = 4
# k-means++ is better with few rows, or if so many seeds have a twin: a seed at such a small share of
# their squared distance to the coarse centres.
FEWEST_ROWS_A_CENTER, MOST_TWINS, TWIN_SHARE = 8, 0.06, 1e-4
MOST_PLUSPLUS_WORK = 2**34  # k² d


class Schedule(NamedTuple):
    batch_rows: int
    n_batches: int
    n_steps: int
    first_rate: float

    @classmethod
    def of(cls, n_clusters: int, n_rows: int, row_bytes: int) -> Schedule:
        wanted = min(max(LARGE_BATCH_BYTES // row_bytes, 2 * n_clusters), 4 * n_clusters)
        n_batches = max(FEWEST_BATCHES, n_rows // max(wanted, FEWEST_BATCH_ROWS))
        batch_rows = -(-n_rows // n_batches)
        n_batches = min(n_batches, -(-max(MOST_ROWS_A_CENTER * n_clusters, ENOUGH_ROWS) // batch_rows))
        # Batches with many rows for each centre have little noise, so half the steps do.
        n_steps = min(EPOCHS * n_batches, MOST_STEPS // (2 if batch_rows >= 12 * n_clusters else 1))
        n_used, epochs = n_batches * batch_rows, n_steps / n_batches
        # The paper's law for the first step.
        rate = 0.8244 * n_clusters**-0.4617 * batch_rows**0.9003 * n_used**-0.4498 * epochs**-0.1057
        return cls(batch_rows, n_batches, n_steps, min(RATE_SCALE * rate, 0.9))

    def rate(self, step: int) -> float:
        """It falls along a cosine."""
        fallen = (1 - math.cos(math.pi * step / (self.n_steps - 1))) / 2
        return self.first_rate * (1 - (1 - LAST_RATE_SHARE) * fallen)

    def discounts(self, step: int, masses: np.ndarray) -> np.ndarray:
        """Hartigan's rule: a row adds only m / (m + 1) of its squared distance to a mean of m rows."""
        n_remembered = self.batch_rows / len(masses) * min(self.n_batches, 2 / self.rate(step))
        sizes = n_remembered * np.maximum(masses / (masses.mean() or 1.0), 0.1)
        return (sizes / (sizes + 1)).astype(np.float32)

    def moves_at(self, step: int) -> bool:
        return 1 / self.first_rate < step < MOVING_SHARE * self.n_steps and step % MOVE_EVERY == 0


def hierarchical_bytes(n_clusters: int, n_rows: int, n_features: int, row_bytes: int) -> int:
    """What its largest pass takes beside the centres: picked rows, or two copies of a batch and the axes."""
    n_seeded = n_clusters if _affords_plusplus(n_clusters, n_features) else math.isqrt(n_clusters)
    picked = sample_peak_bytes(min(max(pool_rows(n_seeded, row_bytes), n_clusters), n_rows), row_bytes)
    batch = Schedule.of(n_clusters, n_rows, row_bytes).batch_rows * (row_bytes + 64)
    return max(picked, 2 * batch + 8 * n_clusters * n_features)


def _affords_plusplus(n_clusters: int, n_features: int) -> bool:
    return n_clusters**2 * n_features <= MOST_PLUSPLUS_WORK


@dataclass(frozen=True, eq=False, kw_only=True)
class _CoarseCenters(OnPool):
    uniforms: np.ndarray

    def work(self, backend: Backend, pool: Rows) -> np.ndarray:
        rows, weights = pool.values, backend.download(pool.weights)
        first = backend.load_centers(on_host(backend, rows[:1]), rows.dtype)
        nearest = backend.download(backend.nearest(pool, first, None))
        refuse_overflow(nearest.max())
        seeds = on_host(
            backend, rows, np.append(0, backend.greedy(rows, weights, nearest, self.uniforms, 0.0))
        )
        return lloyd_on_pool(backend, pool, dense_rows(seeds), COARSE_STEPS, self.preparation.unit_norm)[0]


class Seeds(NamedTuple):
    centers: np.ndarray
    claims: np.ndarray  # what each one's own row would lose without it
    groups: np.ndarray
    n_twins: int
    n_drawn: int


def _nearest_seeds(backend: Backend, seeds: np.ndarray, groups: np.ndarray, rows: Array) -> np.ndarray:
    """Two for each row. A device's router would name only the first, which for a seed is itself."""
    if backend.on_device:
        found = backend.rank(Rows(backend.upload(rows)), backend.load_centers(seeds, seeds.dtype), 2)
        return backend.download(found.labels)
    return backend.load_routes(seeds, groups, np.ones(len(seeds), np.float32)).nearest_two(rows)[0]


def _gaps(seeds: np.ndarray, own: np.ndarray, near: np.ndarray) -> np.ndarray:
    """The squared distance from each of the seeds ``own`` to the next. ``near`` may list the seed itself."""
    others = np.where(near[:, 0] == own, near[:, 1], near[:, 0])
    parts = np.array_split(np.arange(len(own)), 16)
    gaps = [np.square(seeds[own[at]] - seeds[others[at]]).sum(axis=1, dtype=np.float64) for at in parts]
    return np.where(others == OMITTED, np.inf, np.concatenate(gaps))


@dataclass(frozen=True, eq=False, kw_only=True)
class _DrawSeeds(DrawRows):
    """The coarse centres, and the first rows of a draw by weight × squared distance to them."""

    n_seeds: int

    def finish(self, backend: Backend, context: object, total: list[Sample]) -> Seeds:
        drawn, coarse = smallest(backend, total, self.n_seeds), np.asarray(self.centers)
        seeds = np.concatenate([coarse, dense_rows(on_host(backend, drawn.rows))])
        found = backend.assign(Rows(backend.upload(seeds)), backend.load_centers(coarse, seeds.dtype))
        groups, gaps = backend.download(found.labels), drawn.distances
        if len(gaps):
            near = _nearest_seeds(backend, seeds, groups, drawn.rows)
            with np.errstate(over="ignore"):
                gaps = np.fmin(gaps, _gaps(seeds, np.arange(len(coarse), len(seeds)), near))
        claims = np.append(np.full(len(coarse), np.inf), drawn.weights * gaps)
        n_twins = int(np.count_nonzero(gaps < TWIN_SHARE * drawn.distances))
        return Seeds(seeds, claims, groups, n_twins, sum(len(piece.keys) for piece in total))


def _seeds(data: PreparedData, streams: Streams, n_counted: int) -> Seeds:
    """About √k coarse centres share k out, so each coarse cluster gets seeds in proportion to its inertia."""
    n_clusters, preparation, n_groups = data.n_clusters, data.preparation, math.isqrt(data.n_clusters)
    uniforms = greedy_uniforms(streams.generator("steps"), n_groups - 1, n_groups)
    count = pool_rows(n_groups, picked_row_bytes(data)) + 1
    coarse = data.reduce(_CoarseCenters(preparation, count, streams.draw_seed("pool"), uniforms=uniforms))
    n_seeds, seed = max(1, n_clusters - len(coarse)), streams.draw_seed("rows")
    return data.reduce(_DrawSeeds(preparation, max(n_seeds, n_counted), seed, coarse, n_seeds=n_seeds))


def choose_moves(
    averages: Averages, claims: np.ndarray, rents: np.ndarray | float = 0.0
) -> tuple[np.ndarray, np.ndarray]:
    """The centres to move, and the sorted clusters that they split. It takes k log k."""
    costs = np.where(averages.masses > 0, averages.costs, claims) + rents
    gains, most = SPLIT_SHARE * averages.spreads + rents, math.ceil(MOST_MOVED_SHARE * len(costs))
    cheap = np.lexsort((averages.masses, costs))[: len(costs) // 2]
    to_split, is_busy = iter(np.argsort(-gains, kind="stable").tolist()), np.zeros(len(costs), bool)
    is_gone, is_light, pairs = is_busy.copy(), averages.is_light, list[tuple[int, int]]()
    for moved, heir in zip(cheap.tolist(), averages.heirs[cheap].tolist(), strict=True):
        if is_busy[moved] or (heir != OMITTED and is_gone[heir]):
            continue
        is_busy[moved] = True
        split = next((each for each in to_split if not is_busy[each]), None)
        margin = 1 if len(pairs) < most or is_light[moved] else CLEAR_GAIN
        if split is None or not max(costs[moved], margin * costs[moved]) < gains[split]:
            break
        is_gone[moved] = is_busy[split] = True
        if heir != OMITTED:  # it is about to take rows over, and is then no longer spare
            is_busy[heir] = True
        pairs.append((split, moved))
    split, moved = np.array(sorted(pairs), np.int64).reshape(-1, 2).T
    return moved, split


def _after_moves(
    averages: Averages, moved: np.ndarray, split: np.ndarray, far_halves: np.ndarray
) -> Averages:
    """Both halves begin with an ordinary cost, and with nothing known of their axes."""
    both, heirs = np.append(moved, split), averages.heirs[moved]
    heirs, usual = heirs[heirs != OMITTED], np.median(averages.costs)
    averages.costs[heirs] = np.maximum(averages.costs[heirs], usual)
    averages.costs[both] = np.maximum(np.tile(averages.costs[split], 2) / 2, usual)
    averages.masses[both] = np.tile(averages.masses[split], 2) / 2
    averages.spreads[both] = averages.pulls[both] = 0
    averages.groups[moved], averages.heirs[both] = averages.groups[split], np.append(split, moved)
    return averages._replace(centers=patched(averages.centers, moved, far_halves))


def hierarchical(
    data: PreparedData, streams: Streams, start: Start | None, steering: Steering | None = None
) -> Steps:
    steering = steering or Steering()
    n_clusters, (n_rows, _) = data.n_clusters, data.engine.shape
    schedule = Schedule.of(n_clusters, n_rows, picked_row_bytes(data))
    schedule = schedule._replace(first_rate=steering.pace * schedule.first_rate)
    share = schedule.batch_rows / n_rows
    if start is None:
        n_enough = FEWEST_ROWS_A_CENTER * n_clusters * _affords_plusplus(n_clusters, data.n_features)
        centers, claims, groups, n_twins, n_drawn = _seeds(data, streams, n_enough)
        if n_clusters == 1 or len(centers) < n_clusters:  # then all rows are seeds
            return centers[:n_clusters]
        # Few, much-repeated or far rows hold their centres fast: choosing rows well gains more than steps.
        if n_enough and (n_drawn < n_enough or n_twins > MOST_TWINS * n_clusters):
            return (yield from kmeans_plusplus(data, streams, None))
        claims = claims * share  # they stand for the costs of seeds that have met no row yet
        masses, spreads, pulls, costs = np.zeros((4, n_clusters))
        heirs = np.full(n_clusters, OMITTED, np.int32)
        averages = Averages(centers, np.zeros_like(centers), masses, spreads, pulls, costs, heirs, groups)
    elif not start.arrays:
        return (yield from kmeans_plusplus(data, streams, start))
    else:
        claims, steering.arrays = (
            start.arrays["claims"],
            {name: start.arrays[name] for name in steering.arrays},
        )
        averages = Averages(start.rows, *(start.arrays[name] for name in Averages._fields[1:]))

    first_step, batch_bytes = start.step if start else 0, schedule.batch_rows * picked_row_bytes(data)
    batches = Batches(data.preparation, schedule.n_batches, share, streams.draw_seed("batches"), open_spill())
    for step in range(first_step, schedule.n_steps):
        centers, *others = averages
        arrays = dict(zip(Averages._fields[1:], others, strict=True), claims=claims, **steering.arrays)
        yield Start(centers, step, n_clusters * step // schedule.n_steps, arrays)
        moved, split = (
            choose_moves(averages, claims, steering.rents(averages))
            if schedule.moves_at(step)
            else np.empty((2, 0), np.int64)
        )
        regroups = step % REGROUP_EVERY == 0
        job = Step(
            batches,
            step % batches.count,
            batch_bytes,
            averages,
            schedule.rate(step),
            schedule.discounts(step, averages.masses),
            split,
            regroups,
            step > first_step,
        )
        averages, far_halves = steering.take(data, job, moved)
        if len(moved):
            averages = _after_moves(averages, moved, split, far_halves)
    return np.asarray(averages.centers)
