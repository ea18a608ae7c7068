"""The arithmetic on one block, by role."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeGuard

import numpy as np

from daskkm.protocols.results import Assignment, Draw, Moments, Totals, Update
from daskkm.protocols.rows import Array, Rows

if TYPE_CHECKING:
    from daskkm.kernels.accumulators import Accumulator


class Memo(Protocol):
    """Disposable state of one block, kept between passes for as long as the budget allows."""

    def get(self, key: str) -> Any | None: ...

    def fits(self, key: str, nbytes: int) -> bool:
        """Whether ``keep`` would admit so many bytes under this key."""

    def keep(self, key: str, value: Any, nbytes: int) -> bool:
        """Replace the entry. If the value does not fit, drop the old one and return False."""

    def drop(self, key: str) -> None: ...


class Device(Protocol):
    """Where a back end computes: its memory, and the way to and from it."""

    name: str  # "cpu" or "cuda"
    on_device: bool  # it is then a ``DeviceBackend``
    threads: int  # set by the engine: how many a pass's ``finish`` may use, since nothing else runs beside it

    def describe(self) -> dict[str, Any]:
        """JSON values: ``device`` (its name), ``kernels`` (the path taken), ``fallback`` (why, or None)."""

    def free_device_bytes(self) -> int:
        """Zero unless ``on_device``."""

    def workspace_bytes(self, block_rows: int, n_features: int, n_clusters: int, dtype: np.dtype) -> int:
        """The most that one call takes beside the block, the centres, the partials and memos."""

    def centers_bytes(self, n_features: int, n_clusters: int, dtype: np.dtype) -> int:
        """The most that ``load_centers`` holds. All threads of a worker share it."""

    def host_empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Host memory that ``upload`` is fastest from."""

    def upload(self, values: Array, keep: bool = True) -> Array:
        """Bring host or device values to where the back end computes; on the CPU, NumPy comes back as it is.

        Reader threads may call this while another thread computes. Without ``keep`` the result is
        borrowed, and goes back through ``release`` as soon as the calls that use it have returned.
        """

    def release(self, values: Array) -> None: ...

    def download(self, values: Array) -> np.ndarray: ...

    def close(self) -> None:
        """Wait for queued work and give up all workspace."""


class Labeller(Protocol):
    """Exact labels and distances."""

    def load_centers(self, centers: np.ndarray, dtype: np.dtype) -> Any:
        """Lay float32 or float64 centres out for rows stored as ``dtype``. Threads may share the result."""

    def assign(self, rows: Rows, centers: Any, memo: Memo | None = None) -> Assignment: ...

    def rank(self, rows: Rows, centers: Any, n: int) -> Assignment:
        """The ``n`` nearest centres of each row, exactly, and in order of index in a tie. ``n`` ≤ k."""

    def measure(self, rows: Rows, centers: Any, labels: Array) -> Array:
        """As ``assign``'s distances, but to the centres of given labels."""

    def widen(self, rows: Rows, n_features: int) -> Rows:
        """The same rows once they are prepared, with zeros up to so many features, in ``center_dtype``."""

    def pairwise(self, rows: Rows, centers: Any) -> Array:
        """(n_rows, n_clusters) distances, not squared, in the rows' ``center_dtype``. NaN if omitted."""


class Summer(Protocol):
    """Sums over rows: their moments, and the totals of a Lloyd step."""

    def moments(self, rows: Rows) -> Moments: ...

    def step(self, rows: Rows, centers: Any, memo: Memo | None = None) -> Any:
        """Label the rows exactly and total them, as a partial: ``Totals``, or its like on the device.

        ``inertia`` and ``peaks`` come from direct differences in the centres' precision or better.
        """

    def total(self, rows: Rows, centers: Any, labels: Array) -> Any:
        """As ``step``, but by given labels."""

    def accumulate(self, accumulator: Any | None, block: int, partial: Any, n_limbs: int) -> Any:
        """Add a block's partial to an ``Accumulator``, or its like on the device. None stands for zeros."""

    def export(self, accumulator: Any) -> Accumulator:
        """On the host."""

    def rounded(self, accumulator: Any) -> Any:
        """The partial of all blocks that were added, with the same bits whether it was exported or not."""

    def totals(self, partial: Any) -> Totals:
        """On the host, and dense."""

    def update(self, partial: Any, centers: Any, unit_norm: bool, first_cluster: int = 0) -> Update:
        """Finish a step from the partial of all blocks, which may cover only a range of the clusters."""


class Router(Protocol):
    """Approximate labels, for a start. Threads may share it."""

    def nearest_two(self, rows: Array) -> tuple[np.ndarray, np.ndarray]:
        """For picked rows: two near centres each, and estimates of the squared distances.

        A label is ``OMITTED`` if the row is, and the second also if the back end does not know it.
        """

    def groups_of(self, centers: np.ndarray) -> np.ndarray:
        """The group in which each centre should be next."""


class Unrouted(NamedTuple):
    """The router of a back end on which every row meets all centres."""

    rank: Callable[[Array], Assignment]
    device: Device

    def nearest_two(self, rows: Array) -> tuple[np.ndarray, np.ndarray]:
        found = self.rank(rows)
        return self.device.download(found.labels), self.device.download(found.distances)

    def groups_of(self, centers: np.ndarray) -> np.ndarray:
        return np.zeros(len(centers), np.int32)


class Seeder(Protocol):
    """Choosing rows as centres."""

    def load_routes(self, centers: Array, groups: np.ndarray, discounts: np.ndarray) -> Router:
        """For at least two centres. ``groups`` has a number for each, which nearby centres share.

        A router may multiply each centre's squared distances by its ``discounts``, which are near 1.
        """

    def nearest(self, rows: Rows, centers: Any, previous: Array | None) -> Array:
        """``assign``'s distances, lowered to ``previous`` where that is less, as a new array."""

    def draw(
        self, rows: Rows, distances: Array | None, seed: int, first_row: int, count: int, ceiling: float
    ) -> Draw:
        """Sample up to ``count`` rows without replacement, in proportion to mass = weight × distance.

        A row's key is ``-log(u) / mass``. ``u`` is ``((z >> 11) + 0.5) / 2**53``, and ``z`` is output
        number ``first_row + offset`` (from 0) of SplitMix64 started at the 64-bit ``seed``. Omitted
        rows, rows without mass and keys above ``ceiling`` are left out.
        """

    def gather(self, rows: Rows, offsets: np.ndarray) -> np.ndarray:
        """Prepared rows, on the host, in their ``center_dtype``."""

    def greedy(
        self, pool: Array, weights: np.ndarray, nearest: np.ndarray, uniforms: np.ndarray, floor: float
    ) -> np.ndarray:
        """Steps of greedy k-means++ on finite float32 or float64 rows; returns the int64 rows chosen.

        The potential is the sum of ``weights × nearest`` (finite float64; ``nearest`` is not written to).
        Step ``s`` finds one candidate for each of ``uniforms[s]`` (at most 32) in the potential's running
        sum, takes the first that lowers the potential most, and lowers ``nearest``. It ends after the last
        step, or before a step that would begin with a potential of ``floor`` or less.
        """


class Backend(Device, Labeller, Summer, Seeder, Protocol):
    """The arithmetic on one block. One instance serves one job on one worker.

    Every result depends on the arguments alone, bit for bit. A call uses one thread; the engine makes
    several at once unless ``on_device``. Device work is only queued: a method waits for it when it
    returns host values. A failed device allocation raises ``DeviceMemoryError``.
    """


class DeviceBackend(Backend, Protocol):
    """What a back end adds whose memory is not the host's, so that rows can stay there."""

    def copy_out(self, values: Array) -> np.ndarray:
        """As ``download``, but from any thread, and beside the kernels that are queued later."""

    def pick(self, rows: Rows, offsets: np.ndarray) -> Array:
        """As ``gather``, but they stay on the device."""

    def stack(self, pieces: Sequence[Array], order: np.ndarray | None = None) -> Array:
        """Picked rows from either side, one piece below the other; or those of them that ``order`` names."""

    def follow(
        self,
        rows: Array,
        order: np.ndarray,
        weights: np.ndarray,
        edges: np.ndarray,
        old: tuple[Array, Array, np.ndarray],
        rate: float,
        unit_norm: bool,
    ) -> tuple[Array, Array, np.ndarray]:
        """As in kernels/cpu/averages.py. It takes and gives centres, axes, and the three averages."""

    def search(self, launch: Callable[..., Any], *arguments: Any) -> Any:
        """Call launch code of the search for duplicates, which gets the device first."""


def is_on_device(backend: Backend) -> TypeGuard[DeviceBackend]:
    return backend.on_device
