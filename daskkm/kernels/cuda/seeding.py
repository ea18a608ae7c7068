"""Launches the kernels of seeding: random draws, and greedy steps on a pool."""

from __future__ import annotations

import math

import numpy as np

from daskkm.kernels.cuda.launcher import THREADS, Launcher, ceil_div, round_up
from daskkm.kernels.cuda.rows import measure
from daskkm.protocols import Array, Draw

KEY_BINS = 1 << 14
POOL_THREADS = 128
STEPS_BETWEEN_LOOKS = 256  # once the device has stopped, further steps are empty launches
N_CHOSEN, STOPPED, CANDIDATES = 1, 2, 3  # enum State in greedy.cu


def draw(
    launcher: Launcher,
    distances: Array,
    weights: Array,
    seed: int,
    first_row: int,
    count: int,
    ceiling: float,
) -> Draw:
    """``distances`` is NaN for omitted rows."""
    device, n_rows = launcher.device, len(distances)
    keys, histogram = device.empty(n_rows, np.float64), device.zeros(KEY_BINS, np.int32)
    signed_seed = (int(seed) + 2**63) % 2**64 - 2**63
    launcher.kernel("draw.cu", "draw_keys")(
        ceil_div(n_rows, THREADS), THREADS, distances, weights, n_rows, signed_seed, int(first_row),
        float(ceiling), keys, histogram,
    )  # fmt: skip
    running = np.cumsum(device.to_host(histogram))
    last_bin = min(int(np.searchsorted(running, count)), KEY_BINS - 1)
    records = np.empty((0, 4))
    if running[last_bin]:
        drawn = device.empty((int(running[last_bin]), 4), np.float64)
        launcher.kernel("draw.cu", "list_drawn")(
            ceil_div(n_rows, THREADS), THREADS, keys, distances, weights, n_rows, last_bin,
            device.zeros(1, np.int32), drawn,
        )  # fmt: skip
        records = device.to_host(drawn)
    offsets, *others = records[np.lexsort((records[:, 0], records[:, 1]))[:count]].T.copy()
    return Draw(offsets.astype(np.int64), *others)


def _within_range(launcher: Launcher, pool: Array) -> tuple[Array, float]:
    """The pool and a scale at which its squares neither overflow nor vanish; float64 if float32 has none."""
    device = launcher.device
    if pool.dtype == np.float64:
        return pool, 1.0
    labels, origin = device.zeros(len(pool), np.int32), device.zeros((1, pool.shape[1]), pool.dtype)
    # The norms bound the values. Distances to a row also show what is small beside a huge common part.
    squares = device.all_to_host(
        *(measure(launcher, pool, each, labels, None) for each in (origin, pool[:1]))
    )
    largest = math.sqrt(squares[0].max())
    small = min((float(np.quantile(each[each > 0], 0.1)) for each in squares if each.any()), default=0.0)
    if largest < 2.0**70 * math.sqrt(small / pool.shape[1]):
        return pool, math.ldexp(1.0, 50 - math.frexp(largest)[1])
    wide = device.empty(pool.shape, np.float64)
    wide[:] = pool
    return wide, 1.0


def greedy(
    launcher: Launcher,
    pool: Array,
    weights: np.ndarray,
    nearest: np.ndarray,
    uniforms: np.ndarray,
    floor: float,
) -> np.ndarray:
    device = launcher.device
    (n_rows, n_features), (n_steps, n_trials) = pool.shape, uniforms.shape
    if not n_rows or not n_steps:
        return np.empty(0, np.int64)
    slots, n_chunks = round_up(n_trials, 4), ceil_div(n_rows, POOL_THREADS)
    pool, scale = _within_range(launcher, device.to_device(pool))
    transpose, try_candidates, choose = (
        launcher.kernel("greedy.cu", name, real=pool.dtype, TRIALS=slots)
        for name in ("transpose_pool", "try_candidates", "choose_candidates")
    )

    rows, columns = pool, device.empty(pool.size, pool.dtype)
    transpose(ceil_div(pool.size, POOL_THREADS), POOL_THREADS, rows, n_rows, n_features, scale, columns)
    masses, first_nearest, randoms = (
        device.to_device(np.asarray(v, np.float64)) for v in (weights, nearest, uniforms)
    )
    trials, potentials = (
        device.empty((slots, n_rows), np.float64),
        device.empty((slots, n_chunks), np.float64),
    )
    state, chosen = device.zeros(CANDIDATES + slots, np.int32), device.zeros(n_steps, np.int64)

    for step in range(n_steps + 1):
        try_candidates(
            n_chunks, POOL_THREADS, rows, columns, masses, n_rows, n_features, scale, n_trials if step else 0,
            state, trials if step else first_nearest, trials, potentials,
        )  # fmt: skip
        choose(
            1, 32 * slots, masses, n_rows, n_chunks, trials, potentials, randoms, n_trials, step, n_steps,
            float(floor), state, chosen,
        )  # fmt: skip
        if (step + 1) % STEPS_BETWEEN_LOOKS == 0 and device.to_host(state)[STOPPED]:
            break
    chosen, state = device.all_to_host(chosen, state)
    return chosen[: state[N_CHOSEN]]
