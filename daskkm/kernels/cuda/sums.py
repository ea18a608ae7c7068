"""One Lloyd step on one block: labels, then float64 sums in an order that timing cannot change."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from daskkm.kernels.cuda.launcher import (
    N_BLOCK_COUNTERS,
    THREADS,
    DeviceCenters,
    Launcher,
    ceil_div,
    round_up,
)
from daskkm.kernels.cuda.partials import Partial, combine_slots
from daskkm.kernels.cuda.rows import gather
from daskkm.kernels.cuda.tiers import label_rows, plan_one_read
from daskkm.protocols import Array, Assignment

MAX_DIGIT_BITS = 12
MAX_TABLE_ENTRIES = 1 << 21
SLOT_BYTES = 32 << 20
MIN_RUNS, MAX_RUNS = 4096, 16_384
BYTES_PER_ROW = 48  # labels, two lists, two sorted orders, distances and keys


def buffer_bytes(n_rows: int, n_features: int, n_centers: int) -> int:
    """The most that a step takes beside the buffers of the matrix product."""
    slots = (min(n_rows // 32 + 1, most_runs(n_features)) + min(n_rows, n_centers)) * (n_features + 2) * 8
    renumbered = n_rows * 8 * (n_features + 2) if n_rows < n_centers else 0
    sort_tables = (
        2 * 4 * min(MAX_TABLE_ENTRIES, ceil_div(n_rows, 256) * min(n_centers + 1, 1 << MAX_DIGIT_BITS))
    )
    return n_rows * BYTES_PER_ROW + slots + renumbered + sort_tables


def step(launcher: Launcher, rows: Array, weights: Array, centers: DeviceCenters, fused: bool) -> Partial:
    one_read = plan_one_read(launcher, rows, centers, fused)
    if one_read is None:
        return sum_by_label(
            launcher, rows, weights, centers.values, *label_rows(launcher, rows, centers, fused)
        )
    device, shape, count = launcher.device, centers.values.shape, one_read.n_thread_blocks
    counters = device.zeros(N_BLOCK_COUNTERS, np.int32)
    slots = device.empty((count, shape[0], shape[1] + 2), np.float64)
    tallies = device.empty((count, 2), np.float64)
    one_read.launch(launcher, rows, centers.values, counters, weights=weights, slots=slots, tallies=tallies)
    return combine_slots(launcher, shape, slots, None, tallies, count, counters)


def tally(launcher: Launcher, assignment: Assignment, weights: Array, n_centers: int) -> Partial:
    """The totals of the distances, taken as rows of one feature: their sums are the clusters' inertias."""
    zeros = launcher.device.zeros
    origins, counters = zeros((n_centers, 1), np.float64), zeros(N_BLOCK_COUNTERS, np.int32)
    distances = assignment.distances.reshape(-1, 1)
    return sum_by_label(launcher, distances, weights, origins, assignment.labels, counters)


def sum_by_label(
    launcher: Launcher, rows: Array, weights: Array, centers: Array, labels: Array, counters: Array
) -> Partial:
    n_rows, n_centers = len(rows), len(centers)
    by_label = sort_by_label(launcher, labels, n_centers)
    if n_rows >= n_centers:
        return _sum_sorted(launcher, rows, weights, centers, by_label, counters)
    renumbered, clusters = (
        launcher.device.empty((n_rows, 2), np.int32),
        launcher.device.empty(n_rows, np.int64),
    )
    launcher.kernel("sort.cu", "renumber")(
        ceil_div(n_rows, THREADS), THREADS, by_label, n_rows, n_centers, renumbered, clusters
    )
    partial = _sum_sorted(launcher, rows, weights, gather(launcher, centers, clusters), renumbered, counters)
    return replace(partial, clusters=clusters, n_clusters=n_centers)


def _sum_sorted(
    launcher: Launcher, rows: Array, weights: Array, centers: Array, by_label: Array, counters: Array
) -> Partial:
    device, (n_rows, n_features), n_centers = launcher.device, rows.shape, len(centers)
    packet = 4 if n_features % 4 == 0 and n_features > 8 else 1
    team = next((lanes for lanes in (8, 16) if n_features <= lanes * packet), 32)
    run_rows = round_up(ceil_div(n_rows, most_runs(n_features)), 32)
    n_runs = ceil_div(n_rows, run_rows)
    n_warps = ceil_div(n_runs * team, 32)
    aligned = device.address(rows) % min(16, packet * rows.dtype.itemsize) == 0
    carried = device.empty(n_rows, np.float64) if n_features > team * packet else None
    slots = device.empty((n_runs + n_centers, n_features + 2), np.float64)
    spans, tallies = device.zeros((n_centers, 2), np.int32), device.empty((n_warps, 2), np.float64)
    sizes = {"TEAM": team, "PACKET": packet, "ALIGNED": int(aligned)}
    launcher.kernel("sums.cu", "sum_runs", rows.dtype, centers.dtype, **sizes)(
        ceil_div(n_warps, 4), 128, rows, weights, n_rows, n_features, centers, n_centers, by_label, run_rows,
        carried, slots, spans, tallies,
    )  # fmt: skip
    return combine_slots(launcher, centers.shape, slots, spans, tallies, n_warps, counters)


def most_runs(n_features: int) -> int:
    return min(MAX_RUNS, max(MIN_RUNS, SLOT_BYTES // (8 * (n_features + 2))))


def sort_by_label(launcher: Launcher, labels: Array, n_centers: int) -> Array:
    """Pairs of label and row, in order. Omitted rows come last, as label ``n_centers``."""
    empty, n_rows = launcher.device.empty, len(labels)
    key_bits = n_centers.bit_length()
    digit_bits = ceil_div(key_bits, ceil_div(key_bits, MAX_DIGIT_BITS))
    pairs = None
    for shift in range(0, key_bits, digit_bits):
        n_bins = min(1 << digit_bits, (n_centers >> shift) + 1)
        chunk_rows = round_up(ceil_div(n_rows, min(2048, MAX_TABLE_ENTRIES // n_bins)), 256)
        n_chunks = ceil_div(n_rows, chunk_rows)
        digit = (labels, pairs, n_rows, chunk_rows, n_centers, shift, (1 << digit_bits) - 1, n_bins)
        table, totals = empty((n_chunks, n_bins), np.int32), empty(n_bins, np.int32)
        pairs = empty((n_rows, 2), np.int32)
        launcher.kernel("sort.cu", "count_digits")(n_chunks, 32, *digit, table, shared_bytes=4 * n_bins)
        launcher.kernel("sort.cu", "accumulate_chunks")(
            ceil_div(n_bins, 32), 1024, table, n_chunks, n_bins, totals
        )
        launcher.kernel("sort.cu", "place_rows")(
            n_chunks, 32, *digit, table, totals, pairs, shared_bytes=4 * n_bins
        )
    return pairs
