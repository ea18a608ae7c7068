"""The small interfaces that the layers meet at: Source, Backend and Pass, and the values they exchange."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import DTypeLike

Array: TypeAlias = Any
"""An array where the back end computes: NumPy on the CPU, a device array on a GPU."""

OMITTED = -1
"""The label of a row that belongs to no cluster."""


def center_dtype(dtype: DTypeLike) -> np.dtype:
    """float32 where it holds every stored value exactly, otherwise float64."""
    dtype = np.dtype(dtype)
    narrow = dtype.itemsize <= (4 if dtype.kind == "f" else 2)
    return np.dtype(np.float32 if narrow else np.float64)


class Source(Protocol):
    """A picklable description of a table of rows, which each worker opens for itself."""

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def dtype(self) -> np.dtype:
        """Native byte order: an integer type, float16, float32 or float64."""

    @property
    def in_memory(self) -> bool:
        """Whether the rows already lie in this process, so that caching them would only copy them."""

    def block_edges(self, target_rows: int) -> np.ndarray:
        """Increasing int64 row offsets, from 0 to the row count, about ``target_rows`` apart."""

    def read(self, start: int, stop: int, out: np.ndarray | None = None) -> Array:
        """The rows as a C-contiguous array. Safe to call from several threads.

        A stored source fills and returns ``out`` if given. An in-memory one may return a view instead.
        Damage raises ``StoreError``; any other ``OSError`` may be retried.
        """

    def read_overhead_bytes(self, rows: int) -> int:
        """The most memory that one ``read`` of so many rows takes beside its result."""

    def fingerprint(self) -> str:
        """A digest that changes when the data does. Raises ``StoreError`` if the data is gone."""

    def close(self) -> None:
        """Give up open files and buffers. A later ``read`` opens them again."""


@dataclass(frozen=True, eq=False)
class Preparation:
    """How stored rows become the rows that are clustered. Back ends apply it on the fly.

    In float64 and in this order: a row that holds ``nodata`` becomes NaN; ``(x - offset) / scale``;
    division by the row's norm (the square root of its squares summed in feature order), which makes a
    zero row NaN. The result is then rounded to ``center_dtype`` of the stored type.
    """

    nodata: float | None = None
    offset: np.ndarray | None = None  # (n_features,) float64, given together with scale
    scale: np.ndarray | None = None
    unit_norm: bool = False

    @property
    def is_identity(self) -> bool:
        return self.nodata is None and self.offset is None and not self.unit_norm


@dataclass(frozen=True, eq=False)
class Rows:
    """One block as a back end sees it. A row that is not finite once prepared is omitted from everything."""

    values: Array  # (n_rows, n_features), C-contiguous, stored type, at least one row, never written to
    weights: Array | None = None  # (n_rows,) float64, finite and not negative
    preparation: Preparation = Preparation()


@dataclass(frozen=True, eq=False)
class Moments:
    """What the first pass learns of the rows that are not omitted."""

    n_valid: int
    first_omitted: int | None  # offset in the block
    weight: float
    mean: np.ndarray  # (n_features,) float64, weighted; zero if the weight is
    squared_deviations: np.ndarray  # (n_features,) float64, weighted sum about the mean


@dataclass(frozen=True, eq=False)
class Totals:
    """The partial result of a Lloyd step, on the host."""

    sums: np.ndarray  # (n_clusters, n_features) float64, of weight × prepared row
    weights: np.ndarray  # (n_clusters,) float64
    counts: np.ndarray  # (n_clusters,) int64
    inertia: float
    n_rechecked: int
    peaks: np.ndarray  # (n_blocks,) float64: per block, the largest squared distance of a row with weight

    def __add__(self, other: Totals) -> Totals:
        return Totals(
            self.sums + other.sums,
            self.weights + other.weights,
            self.counts + other.counts,
            self.inertia + other.inertia,
            self.n_rechecked + other.n_rechecked,
            np.concatenate([self.peaks, other.peaks]),
        )

    def means(self, previous: np.ndarray, unit_norm: bool) -> np.ndarray:
        """The next centres. A cluster with no weight, or no direction, keeps its previous one."""
        divisor = np.sqrt(np.einsum("kd,kd->k", self.sums, self.sums)) if unit_norm else self.weights
        centers = previous.copy()
        np.divide(self.sums, divisor[:, None], out=centers, where=divisor[:, None] > 0, casting="same_kind")
        return centers


@dataclass(frozen=True, eq=False)
class Update:
    """The outcome of a Lloyd step over all blocks, on the host."""

    centers: np.ndarray  # as Totals.means gives them
    shift: float  # sum of the centres' squared movements
    counts: np.ndarray
    inertia: float  # to the centres that the step began with
    n_rechecked: int
    totals: Totals | None  # only if a cluster has no weight, for its relocation


@dataclass(frozen=True, eq=False)
class Assignment:
    """The exact labels of one block."""

    labels: Array  # (n_rows,) int32, OMITTED for an omitted row
    distances: Array  # (n_rows,) float64, squared, from float64 differences; NaN for an omitted row


@dataclass(frozen=True, eq=False)
class Draw:
    """The rows of a block with the smallest random keys, on the host, in order of (key, offset)."""

    offsets: np.ndarray  # int64, in the block
    keys: np.ndarray  # float64
    weights: np.ndarray  # float64; ones without weights
    distances: np.ndarray  # float64; ones without distances


class Memo(Protocol):
    """Disposable state of one block, kept between passes for as long as the budget allows."""

    def get(self, key: str) -> Any | None: ...

    def fits(self, key: str, nbytes: int) -> bool:
        """Whether ``keep`` would admit so many bytes under this key."""

    def keep(self, key: str, value: Any, nbytes: int) -> bool:
        """Replace the entry. If the value does not fit, drop the old one and return False."""

    def drop(self, key: str) -> None: ...


class Backend(Protocol):
    """The arithmetic on one block. One instance serves one job on one worker.

    Every result depends on the arguments alone, bit for bit. A call uses one thread; the engine makes
    several at once unless ``on_device``. Device work is only queued: a method waits for it when it
    returns host values. A failed device allocation raises ``DeviceMemoryError``.
    """

    name: str  # "cpu" or "cuda"
    on_device: bool

    def describe(self) -> dict[str, Any]:
        """JSON values: ``device`` (its name), ``kernels`` (the path taken), ``fallback`` (why, or None)."""

    def free_device_bytes(self) -> int:
        """Zero unless ``on_device``."""

    def workspace_bytes(self, block_rows: int, n_features: int, n_clusters: int, dtype: np.dtype) -> int:
        """The most that one call takes beside the block, the partials and memos."""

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

    def load_centers(self, centers: np.ndarray, dtype: np.dtype) -> Any:
        """Lay float32 or float64 centres out for rows stored as ``dtype``. Threads may share the result."""

    def moments(self, rows: Rows) -> Moments: ...

    def assign(self, rows: Rows, centers: Any, memo: Memo | None = None) -> Assignment: ...

    def step(self, rows: Rows, centers: Any, memo: Memo | None = None) -> Any:
        """Label the rows exactly and total them, as a partial: ``Totals``, or its like on the device.

        ``inertia`` and ``peaks`` come from direct differences in the centres' precision or better.
        """

    def merge(self, left: Any, right: Any) -> Any:
        """Add two partials with the bits of ``Totals.__add__``. Either may be ``Totals``. Both are spent."""

    def totals(self, partial: Any) -> Totals: ...

    def update(self, partial: Any, centers: Any, unit_norm: bool) -> Update:
        """Finish a step from the partial, or ``Totals``, of all blocks."""

    def pairwise(self, rows: Rows, centers: Any) -> Array:
        """(n_rows, n_clusters) distances, not squared, in the rows' ``center_dtype``. NaN if omitted."""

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
        self, pool: np.ndarray, weights: np.ndarray, nearest: np.ndarray, uniforms: np.ndarray, floor: float
    ) -> np.ndarray:
        """Steps of greedy k-means++ on finite float32 or float64 rows; returns the int64 rows chosen.

        The potential is the sum of ``weights × nearest`` (finite float64; ``nearest`` is not written to).
        Step ``s`` finds one candidate for each of ``uniforms[s]`` (at most 32) in the potential's running
        sum, takes the first that lowers the potential most, and lowers ``nearest``. It ends after the last
        step, or before a step that would begin with a potential of ``floor`` or less.
        """


@dataclass(frozen=True, eq=False)
class Block:
    """One block as the engine hands it to a pass. Its arrays are valid only during the call."""

    index: int
    start: int  # position of the first row in the data
    values: Array
    weights: Array | None
    memo: Memo


Value = TypeVar("Value")
Result = TypeVar("Result", covariant=True)


class Pass(Protocol[Value, Result]):
    """A picklable reduction over all blocks. Any part of it may be run again after a fault."""

    def begin(self, backend: Backend, dtype: np.dtype) -> Any:
        """The context that the calls below share within one task, such as loaded centres."""

    def apply(self, backend: Backend, context: Any, block: Block) -> Value: ...

    def merge(self, backend: Backend, left: Value, right: Value) -> Value:
        """``left`` covers the rows just before ``right``. Either may have been exported."""

    def export(self, backend: Backend, value: Value) -> Value:
        """The value in a form that can leave the worker."""

    def finish(self, backend: Backend, context: Any, value: Value) -> Result:
        """Turn the root of the tree into a host result, on the worker that holds it."""


class RowMap(Protocol):
    """A picklable function from a block to arrays with one entry for each of its rows."""

    def begin(self, backend: Backend, dtype: np.dtype) -> Any: ...

    def apply(self, backend: Backend, context: Any, block: Block) -> tuple[Array, ...]: ...


Outcome = TypeVar("Outcome")


class Engine(Protocol):
    """Runs passes over one table, in this process or on a cluster."""

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def dtype(self) -> np.dtype: ...

    @property
    def block_edges(self) -> np.ndarray:
        """Row offsets of the blocks, none of which is empty."""

    def reduce(self, job: Pass[Any, Outcome], blocks: np.ndarray | None = None) -> Outcome:
        """Fold a pass over all blocks along the fixed tree, or over those with the given sorted indices."""

    def take(self, positions: np.ndarray) -> np.ndarray:
        """Stored rows, on the host, in the order asked for."""

    def call(self, function: Callable[[Backend], Outcome]) -> Outcome:
        """Run a picklable function where a back end is."""
