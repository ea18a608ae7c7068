"""Passes over all blocks, and the engine that runs them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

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
