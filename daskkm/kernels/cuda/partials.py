"""The partial results of a Lloyd step and their accumulator, on the device."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from daskkm.kernels.accumulators import FLOAT64_LIMBS, Accumulator, BinnedSums
from daskkm.kernels.cuda.launcher import THREADS, DeviceCenters, Launcher, ceil_div, round_up
from daskkm.kernels.cuda.operands import center_operands
from daskkm.protocols import Array, Totals, Update


@dataclass(frozen=True, eq=False)
class Partial:
    words: Array  # laid out as partials.cu says
    peaks: Array
    n_centers: int
    blocks: tuple[int, ...] = (0,)  # whose peaks those are
    # A block with fewer rows than there are clusters has an entry for each row at most, and these name them.
    clusters: Array = None
    n_clusters: int = 0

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
    """Dense. Three limbs hold a single term exactly."""
    if isinstance(partial, Partial):
        if partial.clusters is None:
            return partial
        return rounded(launcher, accumulate(launcher, None, 0, partial, FLOAT64_LIMBS))
    partial = partial.dense()
    integers = np.concatenate([[partial.n_rechecked], partial.counts]).astype(np.int64).view(np.float64)
    shifts = np.zeros_like(partial.weights)
    words = np.concatenate([[partial.inertia], integers, partial.weights, shifts, partial.sums.ravel()])
    return Partial(
        launcher.device.to_device(words),
        launcher.device.to_device(partial.peaks),
        len(shifts),
        tuple(range(len(partial.peaks))),
    )


def on_host(launcher: Launcher, partial: Partial | Totals) -> Totals:
    if isinstance(partial, Totals):
        return partial.dense()
    partial = on_device(launcher, partial)
    words, peaks = launcher.device.all_to_host(partial.words, partial.peaks)
    inertia, n_rechecked, counts, weights, _ = read_header(words, partial.n_centers)
    sums = words[partial.n_header_words :].reshape(partial.n_centers, -1)
    return Totals(sums, weights, counts, inertia, n_rechecked, peaks[np.argsort(partial.blocks)])


@dataclass(frozen=True, eq=False)
class DeviceAccumulator:
    words: Array  # laid out as partials.cu says
    shape: tuple[int, int, int]  # centres, features and limbs
    peaks: Array = None
    blocks: tuple[int, ...] = ()

    @property
    def n_sums(self) -> int:
        return 1 + self.shape[0] * (1 + self.shape[1])


def _section_ends(n_centers: int, n_features: int, n_limbs: int) -> list[int]:
    """In words: of the integers, the wide limbs, the limbs of the sums, and the top bins."""
    n_wide, n_values = 1 + n_centers, n_centers * n_features
    lengths = n_wide, FLOAT64_LIMBS * n_wide, n_limbs * n_values, ceil_div(n_wide + n_values, 8)
    return np.cumsum(lengths).tolist()


def accumulate(
    launcher: Launcher, total: DeviceAccumulator | None, block: int, partial: Partial, n_limbs: int
) -> DeviceAccumulator:
    n_features = (len(partial.words) - partial.n_header_words) // partial.n_centers
    if total is None:
        shape = partial.n_clusters or partial.n_centers, n_features, n_limbs
        total = DeviceAccumulator(launcher.device.zeros(_section_ends(*shape)[-1], np.int64), shape)
    peaks = launcher.device.empty(len(total.blocks) + 1, np.float64)
    launcher.kernel("partials.cu", "accumulate")(
        ceil_div(max(1 + partial.n_centers * (1 + n_features), len(peaks)), THREADS), THREADS, total.words,
        *total.shape, partial.words, partial.n_centers, partial.clusters, total.peaks, len(total.blocks),
        partial.peaks, peaks,
    )  # fmt: skip
    return DeviceAccumulator(total.words, total.shape, peaks, (*total.blocks, block))


def rounded(launcher: Launcher, total: DeviceAccumulator) -> Partial:
    n_centers, n_features, _ = total.shape
    words = launcher.device.empty(2 + n_centers * (3 + n_features), np.float64)
    launcher.kernel("partials.cu", "round_sums")(
        ceil_div(total.n_sums, THREADS), THREADS, total.words, *total.shape, words
    )
    return Partial(words, total.peaks, n_centers, total.blocks)


def export(launcher: Launcher, total: DeviceAccumulator) -> Accumulator:
    words, peaks = launcher.device.all_to_host(total.words, total.peaks)
    integers, wide_limbs, limbs, packed_tops = np.split(words, _section_ends(*total.shape)[:-1])
    wide_tops, tops = np.split(packed_tops.view(np.int8)[: total.n_sums], [len(integers)])
    wide = BinnedSums(wide_limbs.reshape(-1, 1, FLOAT64_LIMBS), wide_tops[:, None])
    sums = BinnedSums(limbs.reshape(total.shape), tops.reshape(total.shape[:2]))
    by_block = dict(zip(total.blocks, peaks.tolist(), strict=True))
    return Accumulator(sums, wide[1:], integers[1:], wide[:1], int(integers[0]), by_block)


def next_centers(
    launcher: Launcher, partial: Partial, previous: Array, unit_norm: bool = False, narrow: bool = False
) -> tuple[Array, Array]:
    """Words with the partial's header, the next centres and the highest peak; and a view of those centres.

    One download so brings all. With ``narrow`` the centres are rounded to float32, whatever type holds them.
    """
    # The padding is zeroed, or compute-sanitizer would report the download.
    outcome = launcher.device.zeros(
        _first_center_word(partial) + ceil_div(previous.nbytes, 8) + 1, np.float64
    )
    centers = _centers_in(outcome, partial, previous)
    pair = (previous, centers)
    launcher.kernel("partials.cu", "update_centers")(
        ceil_div(32 * len(previous), THREADS), THREADS, partial.words, *previous.shape, int(unit_norm),
        int(narrow), *((*pair, None, None) if previous.dtype == np.float32 else (None, None, *pair)), outcome,
        partial.peaks, len(partial.peaks), outcome[-1:],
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
    return Update(
        following.host, shifts.copy(), weights.copy(), counts, inertia, float(words[-1]), n_rechecked, totals
    ), following


def read_header(words: np.ndarray, n_centers: int) -> tuple[float, int, np.ndarray, np.ndarray, np.ndarray]:
    """Inertia, rechecked rows, and each cluster's count, weight and squared shift."""
    counts, weights, shifts = words[2 : 2 + 3 * n_centers].reshape(3, n_centers)
    return float(words[0]), int(words[1:2].view(np.int64)[0]), counts.view(np.int64).copy(), weights, shifts
