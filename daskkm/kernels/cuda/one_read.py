"""Launches the kernel that labels and sums few clusters in one read."""

from __future__ import annotations

from dataclasses import dataclass

from daskkm.kernels.cuda import bounds
from daskkm.kernels.cuda.launcher import THREADS, Launcher, ceil_div, round_up
from daskkm.protocols import Array

# Beyond these, the tensor cores are faster although the sums then take a second read.
MAX_CENTERS, MIN_FEATURES = 12, 100
MAX_THREAD_BLOCKS = 792  # the order of the sums follows from it, so it must not depend on the card
STATIC_SHARED_BYTES = 1024
PREFERRED_SHARED_BYTES = 74_000  # three thread blocks on a multiprocessor of an H100
MAX_SHARED_BYTES = 100_000  # what every card since Ampere has


@dataclass(frozen=True)
class OneRead:
    warp_rows: int
    group: int
    shared_bytes: int
    n_thread_blocks: int

    @staticmethod
    def plan(launcher: Launcher, rows: Array, centers: Array) -> OneRead | None:
        """None for another regime's shape, or if the centres and their sums do not fit in shared memory."""
        n_centers, n_features = centers.shape
        if n_centers > MAX_CENTERS or n_features < MIN_FEATURES:
            return None
        group = max(3, ceil_div(n_centers, ceil_div(n_centers, 8)))
        fixed = (
            n_centers * (n_features + 2) * 8
            + round_up(n_centers, group) * n_features * centers.dtype.itemsize
        )
        available = min(MAX_SHARED_BYTES, launcher.device.max_shared_bytes - STATIC_SHARED_BYTES)
        for limit in (min(PREFERRED_SHARED_BYTES, available), available):
            for warp_rows in (4, 2, 1):
                shared_bytes = fixed + 8 * warp_rows * n_features * rows.dtype.itemsize
                if shared_bytes <= limit:
                    n_tiles = ceil_div(len(rows), 8 * warp_rows)
                    return OneRead(
                        warp_rows, group, shared_bytes, min(MAX_THREAD_BLOCKS, ceil_div(n_tiles, 4))
                    )
        return None

    def launch(
        self,
        launcher: Launcher,
        rows: Array,
        centers: Array,
        counters: Array,
        *,
        labels: Array = None,
        weights: Array = None,
        slots: Array = None,
        tallies: Array = None,
    ) -> None:
        """Fills either ``labels``, or ``slots`` and ``tallies``."""
        n_centers, n_features = centers.shape
        errors = bounds.direct_errors(n_features, ceil_div(n_features, 32) + 5, centers.dtype)
        sizes = {"WARP_ROWS": self.warp_rows, "GROUP": self.group}
        launcher.kernel("one_read.cu", "label_and_sum", rows.dtype, centers.dtype, **sizes)(
            self.n_thread_blocks, THREADS, rows, weights, len(rows), n_features, centers, n_centers, *errors,
            labels, slots, tallies, counters, shared_bytes=self.shared_bytes,
        )  # fmt: skip
