"""Passes over all blocks, and the engine that runs them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np

from daskkm.protocols.backend import Backend, Memo
from daskkm.protocols.rows import Array


@dataclass(frozen=True, eq=False)
class Block:
    """One block as the engine hands it to a pass. Its arrays are valid only during the call."""

    index: int
    start: int  # position of the first row in the data
    values: Array
    weights: Array | None
    memo: Memo


Size: TypeAlias = int | Callable[[Backend, int], int]
"""Bytes, or a picklable function that finds them from a worker's back end and the rows of a block."""


def _bytes(size: Size, backend: Backend, block_rows: int) -> int:
    return size(backend, block_rows) if callable(size) else size


def _add(first: Size, second: Size) -> Size:
    return lambda backend, rows: _bytes(first, backend, rows) + _bytes(second, backend, rows)


@dataclass(frozen=True)
class Footprint:
    """The memory that a pass takes beside the blocks, in bytes, declared when its engine is opened.

    It lies where the back end computes, except for ``on_host``. Passes run one at a time, so the plan is
    that of the largest. ``a + b`` is the footprint of two passes that share one read.
    """

    per_worker: Size = 0  # what the threads share, such as laid-out centres
    per_thread: Size = 0  # the workspace of one ``apply``
    per_row: int = 0  # memos that save more time than cached rows would; they may still be refused
    partial: int = 0  # the largest value that ``merge`` returns
    partial_per_row: int = 0  # if not 0, the value of one block on the CPU is at most so much for each row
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
            partial=self.partial + other.partial,
            partial_per_row=(self.partial_per_row + other.partial_per_row) * compact,
            on_host=self.on_host + other.on_host,
        )

    def sizes(self, backend: Backend, block_rows: int) -> tuple[int, int]:
        """``per_worker`` and ``per_thread`` with this back end."""
        return _bytes(self.per_worker, backend, block_rows), _bytes(self.per_thread, backend, block_rows)


Value = TypeVar("Value")
Result = TypeVar("Result", covariant=True)


class Pass(Protocol[Value, Result]):
    """A picklable reduction over all blocks. Any part of it may be run again after a fault.

    A pass may also have ``kept(result)``, which returns an array of its result that nobody will change.
    That array stays on the workers, and a later pass that holds it is sent without it.
    """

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
    """Runs passes over the blocks of one data set, in this process or on a cluster."""

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def dtype(self) -> np.dtype: ...

    @property
    def block_edges(self) -> np.ndarray:
        """Row offsets of the blocks, none of which is empty."""

    def reduce(self, job: Pass[Any, Outcome], blocks: np.ndarray | None = None) -> Outcome:
        """Fold a pass over all blocks along the fixed tree, or over those with the given sorted indices."""
