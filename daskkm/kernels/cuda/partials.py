"""The partial result of a Lloyd step, on the device."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from daskkm.kernels.cuda.launcher import THREADS, DeviceCenters, Launcher, ceil_div, round_up
from daskkm.kernels.cuda.operands import center_operands
from daskkm.protocols import Array, Totals, Update


@dataclass(frozen=True, eq=False)
class Partial:
    words: Array  # laid out as partials.cu says
    peaks: Array
    n_centers: int

    @property
    def n_header_words(self) -> int:
        return 2 + 3 * self.n_centers


def combine_slots(
    launcher: Launcher,
    shape: tuple[int, int],
    slots: Array,
    spans: Array,
    tallies: Array,
    n_tallies: int,
    counters: Array,
) -> Partial:
    n_centers, n_features = shape
    empty = launcher.device.empty
    partial = Partial(empty(2 + n_centers * (3 + n_features), np.float64), empty(1, np.float64), n_centers)
    launcher.kernel("partials.cu", "combine_slots")(
        n_centers * ceil_div(n_features + 2, 32) + 1, THREADS, slots, spans, n_centers, n_features, tallies,
        n_tallies, counters, partial.words, partial.peaks,
    )  # fmt: skip
    return partial


def on_device(launcher: Launcher, partial: Partial | Totals) -> Partial:
    if isinstance(partial, Partial):
        return partial
    partial = partial.dense()
    integers = np.concatenate([[partial.n_rechecked], partial.counts]).astype(np.int64).view(np.float64)
    shifts = np.zeros_like(partial.weights)
    words = np.concatenate([[partial.inertia], integers, partial.weights, shifts, partial.sums.ravel()])
    return Partial(launcher.device.to_device(words), launcher.device.to_device(partial.peaks), len(shifts))


def on_host(launcher: Launcher, partial: Partial | Totals) -> Totals:
    if isinstance(partial, Totals):
        return partial.dense()
    words, peaks = launcher.device.all_to_host(partial.words, partial.peaks)
    inertia, n_rechecked, counts, weights, _ = read_header(words, partial.n_centers)
    sums = words[partial.n_header_words :].reshape(partial.n_centers, -1)
    return Totals(sums, weights, counts, inertia, n_rechecked, peaks)


def merge(launcher: Launcher, left: Partial, right: Partial) -> Partial:
    n_left, n_right = len(left.peaks), len(right.peaks)
    peaks = launcher.device.empty(n_left + n_right, np.float64)
    launcher.kernel("partials.cu", "merge_partials")(
        ceil_div(max(len(left.words), len(peaks)), THREADS), THREADS, left.words, right.words,
        len(left.words), left.n_centers, left.peaks, n_left, right.peaks, n_right, peaks,
    )  # fmt: skip
    return Partial(left.words, peaks, left.n_centers)


def next_centers(
    launcher: Launcher, partial: Partial, previous: Array, unit_norm: bool = False, narrow: bool = False
) -> tuple[Array, Array]:
    """Words that hold the partial's header and then the next centres, and a view of those centres.

    One download so brings both. With ``narrow`` the centres are rounded to float32, whatever type holds them.
    """
    # The padding is zeroed, or compute-sanitizer would report the download.
    outcome = launcher.device.zeros(_first_center_word(partial) + ceil_div(previous.nbytes, 8), np.float64)
    centers = _centers_in(outcome, partial, previous)
    pair = (previous, centers)
    launcher.kernel("partials.cu", "update_centers")(
        ceil_div(32 * len(previous), THREADS), THREADS, partial.words, *previous.shape, int(unit_norm),
        int(narrow), *((*pair, None, None) if previous.dtype == np.float32 else (None, None, *pair)), outcome,
    )  # fmt: skip
    return outcome, centers


def _first_center_word(partial: Partial) -> int:
    return round_up(partial.n_header_words, 4)


def _centers_in(outcome: Array, partial: Partial, like: Array) -> Array:
    return outcome[_first_center_word(partial) :].view(like.dtype)[: like.size].reshape(like.shape)


def update(
    launcher: Launcher, partial: Partial, previous: DeviceCenters, unit_norm: bool
) -> tuple[Update, DeviceCenters]:
    """The step's outcome, and its centres ready for the next step."""
    host = previous.host
    outcome, values = next_centers(launcher, partial, previous.values, unit_norm, host.dtype == np.float32)
    following = DeviceCenters(host, values)
    if previous.operands is not None:  # queued now, these launches cost the next step no time
        center_operands(launcher, following, previous.operands.halves)

    words = launcher.device.to_host(outcome)
    following.host = _centers_in(words, partial, values).astype(host.dtype, copy=False)
    inertia, n_rechecked, counts, weights, shifts = read_header(words, len(host))
    totals = None if weights.all() else on_host(launcher, partial)
    return Update(following.host, float(shifts.sum()), counts, inertia, n_rechecked, totals), following


def read_header(words: np.ndarray, n_centers: int) -> tuple[float, int, np.ndarray, np.ndarray, np.ndarray]:
    """Inertia, rechecked rows, and each cluster's count, weight and squared shift."""
    counts, weights, shifts = words[2 : 2 + 3 * n_centers].reshape(3, n_centers)
    return float(words[0]), int(words[1:2].view(np.int64)[0]), counts.view(np.int64).copy(), weights, shifts
