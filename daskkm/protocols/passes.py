"""Passes over all blocks, and the engine that runs them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Generic, Protocol, TypeAlias, TypeVar

import numpy as np

from daskkm.protocols.backend import Backend, Memo
from daskkm.protocols.rows import Array


@dataclass(frozen=True, eq=False)
class Block:
    """One block as the engine hands it to a pass. Its arrays are valid only during the call."""

    index: int
    start: int  # position of the first row in the data
    values: Array  # None if the pass does not need them
    weights: Array | None
    memo: Memo
    stays: bool = True  # in memory, so that the next pass need not read it
    host_values: np.ndarray | None = None  # what a device's values were uploaded from, if that is still there


Size: TypeAlias = int | Callable[[Backend, int], int]
"""Bytes, or a picklable function that finds them from a worker's back end and the rows of a block."""


def _bytes(size: Size, backend: Backend, block_rows: int) -> int:
    return size(backend, block_rows) if callable(size) else size


def _add(first: Size, second: Size) -> Size:
    return lambda backend, rows: _bytes(first, backend, rows) + _bytes(second, backend, rows)


@dataclass(frozen=True)
class Footprint:
    """The memory that a pass takes beside the blocks, in bytes, declared when its engine is opened.

    It lies where the back end computes, unless its name says otherwise. Passes run one at a time, so the
    plan is that of the largest. ``a + b`` is the footprint of two passes that share one read.
    """

    per_worker: Size = 0  # what the threads share, such as laid-out centres
    per_thread: Size = 0  # the workspace of one ``apply``
    per_row: int = 0  # memos that save more time than cached rows would; they may still be refused
    total: int = 0  # of all blocks that a worker has added
    partial: int = 0  # the largest value of one block
    partial_per_row: int = 0  # if not 0, that value is at most so much for each row
    side_per_row: int = 0  # on the host: what ``apply`` reads beside each row, such as kept columns
    result_per_row: int = 0  # what ``apply`` finds for each row; beside a device, it lies on both sides
    host_per_thread: Size = 0  # further arrays of one ``apply``
    device_per_thread: Size = 0  # what each ``apply`` keeps on a device between its calls to the back end
    on_host: int = 0  # once a worker, such as the rows that a pass picks
    purpose: str = "a pass"  # these two complete the message that refuses a job
    remedy: str = ""

    def __add__(self, other: Footprint) -> Footprint:
        compact = all(each.partial_per_row or not each.partial for each in (self, other))
        return replace(
            self,
            per_worker=_add(self.per_worker, other.per_worker),
            per_thread=_add(self.per_thread, other.per_thread),
            per_row=self.per_row + other.per_row,
            total=self.total + other.total,
            partial=self.partial + other.partial,
            partial_per_row=(self.partial_per_row + other.partial_per_row) * compact,
            side_per_row=self.side_per_row + other.side_per_row,
            result_per_row=self.result_per_row + other.result_per_row,
            host_per_thread=_add(self.host_per_thread, other.host_per_thread),
            device_per_thread=_add(self.device_per_thread, other.device_per_thread),
            on_host=self.on_host + other.on_host,
        )

    def sizes(self, backend: Backend, block_rows: int) -> tuple[int, int]:
        """``per_worker`` and ``per_thread`` with this back end."""
        return _bytes(self.per_worker, backend, block_rows), _bytes(self.per_thread, backend, block_rows)

    def held(self, backend: Backend, block_rows: int) -> tuple[int, int]:
        """What each thread with a block holds beside ``per_thread``: on the host, and on a device."""
        results = block_rows * self.result_per_row
        return (
            results + block_rows * self.side_per_row + _bytes(self.host_per_thread, backend, block_rows),
            results + _bytes(self.device_per_thread, backend, block_rows),
        )


Result = TypeVar("Result", covariant=True)


class Pass(ABC, Generic[Result]):
    """A picklable reduction over all blocks. Any part of it may be run again after a fault.

    Each worker adds the values of whichever blocks it gets into one total, and the totals are merged in any
    order. The result must not depend on that. By default a value is a total, and totals merge by ``+=``.
    """

    reads_all_rows = (
        True  # if not, only blocks that it has to read from their source count towards ``passes``
    )

    works_on_host = False  # beside a device, ``apply`` has so much to do there that it gets the other cores

    @property
    def may_need_rows(self) -> bool:
        """False if ``needs_rows`` is false for blocks that do not stay, on the workers that last had them."""
        return True

    def needs_rows(self, index: int) -> bool:
        """False if this process has kept what ``apply`` wants of the block."""
        return True

    def begin(self, backend: Backend, dtype: np.dtype) -> Any:
        """The context that the calls below share on one worker, such as loaded centres."""
        return None

    def recall(self, index: int) -> Any | None:
        """The block's value, if an earlier attempt has stored it. The block is then not read."""
        return None

    @abstractmethod
    def apply(self, backend: Backend, context: Any, block: Block) -> Any:
        """The block's value."""

    def add(self, backend: Backend, total: Any | None, index: int, value: Any) -> Any:
        return value if total is None else self.merge(total, value)

    def export(self, backend: Backend, total: Any) -> Any:
        """The total on the host. More may be added to the original."""
        return total

    def merge(self, total: Any, other: Any) -> Any:
        """Of two exported totals, the first may be changed."""
        total += other
        return total

    def finish(self, backend: Backend, context: Any, total: Any) -> Result:
        """Turn the total of all blocks, or a part of it, into a host result. The total stays as it is."""
        return total

    def divisible(self, dtype: np.dtype) -> tuple[int, int]:
        """The most parts that a total can be cut into, to be merged on different workers, and its bytes."""
        return 1, 0

    def part(self, total: Any, number: int, count: int) -> Any | None:
        return None if number else total

    def join(self, results: list[Any]) -> Result:
        """On the client, from the results of the parts."""
        return results[0]


class PerBlock(Pass[Any]):
    """A pass whose values are small, or all wanted. Its result lists them in block order."""

    def add(self, backend: Backend, total: dict[int, Any] | None, index: int, value: Any) -> dict[int, Any]:
        return self.merge(total or {}, {index: value})

    def merge(self, total: dict[int, Any], other: dict[int, Any]) -> dict[int, Any]:
        total |= other
        return total

    def finish(self, backend: Backend, context: Any, total: dict[int, Any]) -> Any:
        return [total[index] for index in sorted(total)]


class RowMap(Protocol):
    """A picklable function from a block to arrays with one entry for each of its rows."""

    def begin(self, backend: Backend, dtype: np.dtype) -> Any: ...

    def apply(self, backend: Backend, context: Any, block: Block) -> tuple[Array, ...]: ...


Outcome = TypeVar("Outcome")


class Engine(Protocol):
    """Runs passes over the blocks of one data set, in this process or on a cluster."""

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def dtype(self) -> np.dtype: ...

    @property
    def block_edges(self) -> np.ndarray:
        """Row offsets of the blocks, none of which is empty."""

    def reduce(self, job: Pass[Outcome], blocks: np.ndarray | None = None) -> Outcome:
        """Run a pass over all blocks, or over those with the given sorted indices."""
