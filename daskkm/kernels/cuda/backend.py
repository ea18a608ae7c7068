"""The Backend protocol on one GPU."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from daskkm.errors import InputError, KernelFallbackWarning
from daskkm.kernels.accumulators import Accumulator, accumulator_bytes
from daskkm.kernels.cuda import averages, operands, partials, products, ranking, seeding, selfcheck, sums
from daskkm.kernels.cuda import rows as row_kernels
from daskkm.kernels.cuda.compiler import CompileError
from daskkm.kernels.cuda.launcher import N_BLOCK_COUNTERS, DeviceCenters, Launcher
from daskkm.kernels.cuda.partials import DeviceAccumulator, Partial
from daskkm.kernels.cuda.tiers import MAX_LOW_DIM_FEATURES, label_rows
from daskkm.kernels.cuda.uploads import Uploads
from daskkm.protocols import (
    Array,
    Assignment,
    Draw,
    Memo,
    Moments,
    Router,
    Rows,
    Totals,
    Update,
    center_dtype,
)
from daskkm.protocols.backend import Unrouted

if TYPE_CHECKING:
    from daskkm.kernels.cuda.device import Device

Outcome = TypeVar("Outcome")

_fallbacks: dict[Hashable, str | None] = {}  # for each device checked in this process, why it is not fused
_faults: dict[Hashable, str | None] = {}  # likewise for each further self-check, what it found wrong
_checking = threading.Lock()


class CudaBackend:
    name = "cuda"
    on_device = True
    threads = 1

    def __init__(self, device: Device, *, fused: bool | None = None) -> None:
        """The self-check chooses the kernels, unless ``fused`` does."""
        self._device = device
        self._launcher = Launcher(device)
        self._uploads = Uploads(device)
        self._prepare = row_kernels.Preparer(self._launcher)
        self._forced = fused
        self._latest: DeviceCenters | None = None
        self._step_bytes = 0  # reserved for the largest step so far
        self._is_first_pass = True
        with _checking:
            if fused is None and device.identity not in _fallbacks:
                self._record_verdict(selfcheck.why_not_fused(self._launcher))

    @property
    def _fused(self) -> bool:
        return _fallbacks[self._device.identity] is None if self._forced is None else self._forced

    def _record_verdict(self, reason: str | None) -> None:
        if reason is not None:
            reason = " ".join(reason.split())
            message = f"{self._device.name} runs the slower portable kernels, not the fused ones: {reason}"
            warnings.warn(message, KernelFallbackWarning, stacklevel=2)
        _fallbacks[self._device.identity] = reason

    def _on_best_path(self, function: Callable[..., Outcome], *arguments: Any) -> Outcome:
        """Kernels are compiled for each type and shape, so one may fail that the self-check never saw."""
        try:
            return function(self._launcher, *arguments, self._fused)
        except CompileError as error:
            if self._forced is not None or not self._fused:
                raise
            self._record_verdict(str(error))
            return function(self._launcher, *arguments, False)

    def _prepared(self, rows: Rows) -> Array:
        return self._prepare(rows.values, rows.preparation)

    def describe(self) -> dict[str, Any]:
        return {
            "device": self._device.name,
            "device_memory": self._device.total_bytes,
            "shares_host_memory": self._device.shares_host_memory,
            "kernels": "fused" if self._fused else "portable",
            "fallback": _fallbacks[self._device.identity] if self._forced is None else None,
        }

    def free_device_bytes(self) -> int:
        return self._device.free_bytes()

    def workspace_bytes(self, block_rows: int, n_features: int, n_clusters: int, dtype: np.dtype) -> int:
        return products.WORKSPACE_BYTES + sums.buffer_bytes(block_rows, n_features, n_clusters)

    def centers_bytes(self, n_features: int, n_clusters: int, dtype: np.dtype) -> int:
        """A step holds its own centres and the next, each with its operands."""
        padded = (n_clusters + operands.TILE_CENTERS) * (n_features + operands.SLAB_FEATURES)
        return 2 * padded * (center_dtype(dtype).itemsize + (2 if self._fused else 4))

    def host_empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        return self._device.pinned_empty(shape, dtype)

    def upload(self, values: Array, keep: bool = True) -> Array:
        return self._uploads.upload(values, keep)

    def release(self, values: Array) -> None:
        self._uploads.release(values)

    def download(self, values: Array) -> np.ndarray:
        return values if isinstance(values, np.ndarray) else self._device.to_host(values)

    def copy_out(self, values: Array) -> np.ndarray:
        return (
            values if isinstance(values, np.ndarray) else self._device.copy_out(values, self._device.mark())
        )

    def close(self) -> None:
        self._device.synchronize()
        self._uploads.clear()
        self._latest, self._prepare = None, row_kernels.Preparer(self._launcher)
        self._device.give_back()

    def load_centers(self, centers: np.ndarray, dtype: np.dtype) -> DeviceCenters:
        real = np.promote_types(centers.dtype, center_dtype(dtype))
        if self._latest is not None and self._latest.host is centers and self._latest.values.dtype == real:
            return self._latest
        values = self._device.to_device(centers.astype(real, copy=False))
        return DeviceCenters(centers, values)

    def moments(self, rows: Rows) -> Moments:
        return row_kernels.moments(self._launcher, self._prepared(rows), rows.weights)

    def assign(self, rows: Rows, centers: DeviceCenters, memo: Memo | None = None) -> Assignment:
        return self._assign(rows, centers, None)

    def nearest(self, rows: Rows, centers: DeviceCenters, previous: Array | None) -> Array:
        return self._assign(rows, centers, previous).distances

    def _assign(self, rows: Rows, centers: DeviceCenters, previous: Array | None) -> Assignment:
        values = self._prepared(rows)
        labels, _ = self._on_best_path(label_rows, values, centers)
        return Assignment(
            labels, row_kernels.measure(self._launcher, values, centers.values, labels, previous)
        )

    def measure(self, rows: Rows, centers: DeviceCenters, labels: Array) -> Array:
        return row_kernels.measure(self._launcher, self._prepared(rows), centers.values, labels, None)

    def total(self, rows: Rows, centers: DeviceCenters, labels: Array) -> Partial:
        self._check_sums(len(labels), len(centers.host))
        values, counters = self._prepared(rows), self._device.zeros(N_BLOCK_COUNTERS, np.int32)
        return sums.sum_by_label(self._launcher, values, rows.weights, centers.values, labels, counters)

    def widen(self, rows: Rows, n_features: int) -> Rows:
        values = self._prepared(rows)
        wide = self._device.zeros((len(values), n_features), center_dtype(values.dtype))
        wide[:, : values.shape[1]] = values
        return Rows(wide, rows.weights)

    def _require(self, ability: str, check: Callable[[Launcher, bool], str | None]) -> None:
        """Refuse the job if these kernels are wrong, unless the portable path puts them right."""
        key = self._device.identity, self._fused, ability
        with _checking:
            if key not in _faults:
                fault = self._on_best_path(check)
                if fault and self._forced is None and self._fused and not check(self._launcher, False):
                    self._record_verdict(f"they cannot {ability}: {fault} in the self-check")
                    fault = None
                _faults[key] = fault
        if fault := _faults[key]:
            raise InputError(
                f'{self._device.name} cannot {ability}: {fault} in the self-check; use backend "cpu"'
            )

    def _check_sums(self, n_rows: int, n_clusters: int) -> None:
        if n_rows < n_clusters:
            self._require("total a block of few rows", selfcheck.why_not_compacting)

    def rank(self, rows: Rows, centers: DeviceCenters, n: int) -> Assignment:
        self._require("rank centres", selfcheck.why_not_ranking)
        # CuPy would pass a NumPy integer in its own width.
        return self._on_best_path(ranking.rank, self._prepared(rows), centers, int(n))

    def load_routes(self, centers: Array, groups: np.ndarray, discounts: np.ndarray) -> Router:
        """Tensor cores scan all centres sooner than they could gather a few."""
        self._require("rank centres", selfcheck.why_not_ranking)
        loaded = DeviceCenters(centers, self._device.to_device(centers))
        return Unrouted(
            lambda rows: self._on_best_path(ranking.estimate_two, self.upload(rows), loaded), self
        )

    def tally(self, assignment: Assignment, weights: Array | None, n_clusters: int) -> Partial:
        self._check_sums(len(assignment.labels), n_clusters)
        return sums.tally(self._launcher, assignment, weights, n_clusters)

    def step(self, rows: Rows, centers: DeviceCenters, memo: Memo | None = None) -> Partial:
        self._check_sums(len(rows.values), len(centers.host))
        if self._is_first_pass:
            self._reserve(rows, centers)
        return self._on_best_path(sums.step, self._prepared(rows), rows.weights, centers)

    def _reserve(self, rows: Rows, centers: DeviceCenters) -> None:
        """One piece of the pool for all steps and the last labelling.

        If each buffer got a piece of its own size, the next centres would come to lie in one of them, and
        later passes would have to go to the driver again.
        """
        (n_rows, n_features), n_clusters, dtype = rows.values.shape, len(centers.host), centers.values.dtype
        multiplies = n_features > MAX_LOW_DIM_FEATURES or not self._fused
        nbytes = (
            multiplies * products.buffer_bytes(n_rows, n_features, n_clusters, self._fused)
            + sums.buffer_bytes(n_rows, n_features, n_clusters)
            + (0 if rows.preparation.is_identity else rows.values.size * dtype.itemsize)
            # The first block's partial waits for the second's, and the last is that of all clusters.
            + 8 * max(2 * min(n_rows, n_clusters), n_clusters) * (n_features + 3)
            + accumulator_bytes(n_clusters, n_features, dtype)
        )
        if nbytes > self._step_bytes:
            self._step_bytes = nbytes
            following = (
                self.centers_bytes(n_features, n_clusters, dtype) if multiplies else 3 * centers.values.nbytes
            )
            self._device.reserve(nbytes + following)

    def accumulate(
        self, accumulator: DeviceAccumulator | None, block: int, partial: Partial, n_limbs: int
    ) -> DeviceAccumulator:
        return partials.accumulate(self._launcher, accumulator, block, partial, n_limbs)

    def export(self, accumulator: DeviceAccumulator) -> Accumulator:
        return partials.export(self._launcher, accumulator)

    def rounded(self, accumulator: DeviceAccumulator | Accumulator) -> Partial | Totals:
        if isinstance(accumulator, Accumulator):
            return accumulator.rounded()
        return partials.rounded(self._launcher, accumulator)

    def totals(self, partial: Partial | Totals) -> Totals:
        return partials.on_host(self._launcher, partial)

    def update(
        self, partial: Partial | Totals, centers: DeviceCenters, unit_norm: bool, first_cluster: int = 0
    ) -> Update:
        launcher = self._launcher
        partial = partials.on_device(launcher, partial)
        if partial.n_centers < len(centers.host):
            own = slice(first_cluster, first_cluster + partial.n_centers)
            centers = DeviceCenters(centers.host[own], centers.values[own])
        update, following = partials.update(launcher, partial, centers, unit_norm)
        if self._is_first_pass:  # the blocks that it cached may have come to lie in the reserve
            self._is_first_pass = False
            self._device.reserve(self._step_bytes)
        # The next step then needs no upload, unless the host is about to move empty clusters.
        self._latest = following if update.totals is None else None
        return update

    def pairwise(self, rows: Rows, centers: DeviceCenters) -> Array:
        return row_kernels.pairwise(self._launcher, self._prepared(rows), centers.values)

    def draw(
        self, rows: Rows, distances: Array | None, seed: int, first_row: int, count: int, ceiling: float
    ) -> Draw:
        if distances is None:
            distances, _ = row_kernels.mark_finite(self._launcher, self._prepared(rows))
        return seeding.draw(self._launcher, distances, rows.weights, seed, first_row, count, ceiling)

    def pick(self, rows: Rows, offsets: np.ndarray) -> Array:
        dtype = center_dtype(rows.values.dtype)
        if not len(offsets):
            return self._device.empty((0, rows.values.shape[1]), dtype)
        return self._prepare(
            row_kernels.gather(self._launcher, rows.values, offsets), rows.preparation, dtype
        )

    def gather(self, rows: Rows, offsets: np.ndarray) -> np.ndarray:
        return self._device.to_host(self.pick(rows, offsets))

    def stack(self, pieces: Sequence[Array], order: np.ndarray | None = None) -> Array:
        joined = row_kernels.stack(self._launcher, pieces)
        return joined if order is None else self.pick(Rows(joined), order)

    def follow(self, *arguments: Any) -> tuple[Array, Array, np.ndarray]:
        self._require("run the hierarchical start", selfcheck.why_not_following)
        return averages.follow(self._launcher, *arguments)

    def search(self, launch: Callable[..., Outcome], *arguments: Any) -> Outcome:
        self._require("search for duplicates", selfcheck.why_not_searching)
        return launch(self._launcher, *arguments)

    def greedy(
        self, pool: Array, weights: np.ndarray, nearest: np.ndarray, uniforms: np.ndarray, floor: float
    ) -> np.ndarray:
        return seeding.greedy(self._launcher, pool, weights, nearest, uniforms, floor)
