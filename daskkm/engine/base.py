"""What the in-process and the distributed engine have in common."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from daskkm.engine.arrays.lazy import Outputs, map_lazily
from daskkm.engine.blocks import BlockedColumns, BlockLayout, RowData, is_stored
from daskkm.engine.checks import Guard
from daskkm.engine.memory import Needs
from daskkm.engine.plan import Plan
from daskkm.engine.stats import Stats
from daskkm.errors import InputError
from daskkm.kernels import create_backend
from daskkm.kernels.cuda import device_empty
from daskkm.protocols import Array, Backend, Outcome, Pass, RowMap
from daskkm.protocols.passes import Footprint


@dataclass(frozen=True)
class Options:
    """The arguments of ``open_engine``."""

    backend: str
    footprints: tuple[Footprint, ...]
    memory_limit: int | None
    transient: bool
    reads_once: bool
    backend_factory: Callable[[], Backend] | None
    device_cache: int | None
    host_cache: int | None
    threads: int | None

    def make_backend(self) -> Backend:
        return self.backend_factory() if self.backend_factory else create_backend(self.backend)

    def needs(self, data: BlockedColumns, local: bool) -> Needs:
        caches = (0, 0) if self.reads_once else (self.device_cache, self.host_cache)
        return Needs.of(data, local, *caches, self.reads_once)


class BaseEngine(ABC):
    """A ``protocols.Engine``, and a context manager that gives up everything the job holds."""

    stats: Stats

    def __init__(self, data: BlockedColumns, options: Options, backend_name: str) -> None:
        self._data, self._options = data, options
        self.backend_name = backend_name
        self.on_progress: Callable[[int], None] | None = None
        """Called during a pass, on the caller's thread, with the rows done in that pass so far."""
        self._guard = Guard([column for column in data.columns if is_stored(column)])
        self._closed = self._has_run = False
        self._rows_visited = 0

    @property
    def layout(self) -> BlockLayout:
        return self._data.layout

    @property
    def shape(self) -> tuple[int, int]:
        return self._data.layout.n_rows, self._data.layout.n_features

    @property
    def dtype(self) -> np.dtype:
        return self._data.layout.dtype

    @property
    def row_bytes(self) -> int:
        """The memory that is planned for one stored row."""
        return self._data.layout.value_bytes

    @property
    def block_edges(self) -> np.ndarray:
        return self._data.layout.edges

    @property
    @abstractmethod
    def plan(self) -> Plan: ...

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """JSON values: ``backend``, ``distributed``, the first ``fallback`` or None, and ``workers``."""

    @abstractmethod
    def _run(self, job: Pass[Outcome], blocks: Sequence[int]) -> Outcome: ...

    @abstractmethod
    def _fill(self, row_map: RowMap, outputs: tuple[Array, ...]) -> None: ...

    @abstractmethod
    def _make_way(self, values: RowData, weights: RowData, options: Options) -> BaseEngine:
        """Give up all caches, and open an engine of the same kind."""

    @abstractmethod
    def _release(self) -> None: ...

    def _describe(self, workers: list[dict[str, Any]], distributed: bool) -> dict[str, Any]:
        fallback = next((worker["fallback"] for worker in workers if worker.get("fallback")), None)
        return {
            "backend": self.backend_name,
            "distributed": distributed,
            "fallback": fallback,
            "workers": [worker | {"rows": self.stats.rows.get(worker["name"], 0)} for worker in workers],
        }

    def reduce(self, job: Pass[Outcome], blocks: np.ndarray | None = None) -> Outcome:
        if self._closed:
            raise RuntimeError("the engine is closed")
        indices = range(self.layout.n_blocks) if blocks is None else np.asarray(blocks).tolist()
        if not indices:
            raise InputError("there are no rows")
        self._has_run = True
        read_before, rows_before = self.stats.bytes_read, sum(self.stats.rows.values())
        try:
            result = self._run(job, indices)
        except (InputError, OSError):
            self._guard.check()  # a store that changed is the cause of whatever was found in it
            raise
        self._rows_visited += sum(self.stats.rows.values()) - rows_before
        self.stats.passes = -(-self._rows_visited // self.shape[0])
        self._guard.check(now=blocks is None and self.stats.bytes_read > read_before)
        return result

    def open_subset(self, values: RowData, weights: RowData) -> BaseEngine:
        """An engine for rows picked from these. It runs on the same workers, in the memory of this one."""
        engine = self._make_way(values, weights, replace(self._options, backend=self.backend_name))
        engine.on_progress, engine.stats.rows = self.on_progress, self.stats.rows
        return engine

    def map(self, row_map: RowMap, outputs: Outputs, now: bool = False) -> tuple[Array, ...]:
        """One array for each ``(dtype, trailing shape)``: lazy, unless ``now`` or the rows are in memory."""
        if not (now or self._data.columns[0].in_memory):
            per_thread = min(worker.limit // worker.task_threads for worker in self.plan.workers)
            return map_lazily(
                self._data, self._guard, self._options.make_backend, row_map, outputs, per_thread
            )
        empty: Callable[..., Array] = device_empty if self._data.on_device else np.empty
        arrays = tuple(empty((self.shape[0], *shape), dtype) for dtype, shape in outputs)
        if self.shape[0]:
            self._fill(row_map, arrays)
        return arrays

    def fingerprint(self) -> str:
        """A digest of the values and weights as they were opened. Rows in memory are hashed now."""
        stored = iter(self._guard.expected)
        columns = [column for column in self._data.columns if column is not None]
        parts = [next(stored) if is_stored(column) else column.fingerprint() for column in columns]
        return hashlib.sha256("\n".join(parts).encode()).hexdigest()

    def check_unchanged(self) -> None:
        """Raise ``StoreError`` if a store has changed or vanished, as leaving the ``with`` block does."""
        self._guard.check()

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        try:
            self._release()
        finally:
            for column in filter(is_stored, self._data.columns):
                column.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            if error_type is None and self._has_run and not self._closed:
                self.check_unchanged()
        finally:
            self.close()
