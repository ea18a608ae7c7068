"""The engine with no client: the same passes on this process's threads, or on one GPU."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cache, partial
from time import perf_counter
from typing import Any

from daskkm.engine.arrays.chunks import Chunked, EvaluatedChunks, batches, leading
from daskkm.engine.base import BaseEngine, Options
from daskkm.engine.blocks import BlockedColumns, Column
from daskkm.engine.plan import Plan
from daskkm.engine.rows import Fill
from daskkm.engine.runner import Runner, usable_cores
from daskkm.engine.tree import Node, Span
from daskkm.files.failures import with_retries
from daskkm.protocols import Array, Outcome, Pass, RowMap


@cache
def _openmp() -> Any:
    import sklearn  # noqa: F401 (it loads the OpenMP runtime that threadpoolctl's limits are kept in)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="openmp")


def default_threads() -> int:
    """The usable cores, or fewer under a CPU quota, OMP_NUM_THREADS or a threadpoolctl limit."""
    from dask.system import CPU_COUNT

    limits = [usable_cores(), CPU_COUNT, *(library["num_threads"] for library in _openmp().info())]
    # The runtime has read the variable, if there is one. A Dask cluster started since may have set it to 1.
    setting = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if setting.isdecimal() and not len(_openmp()):
        limits.append(int(setting))
    return min(limit for limit in limits if limit)


class LocalEngine(BaseEngine):
    def __init__(self, values: Column, weights: Column, options: Options) -> None:
        backend = options.make_backend()
        try:
            data = BlockedColumns(values, weights, backend.name, not options.transient, options.footprints)
            super().__init__(data, options, backend.name)
            self._needs = options.needs(data, local=True)
            threads = 1 if backend.on_device else options.threads or default_threads()
            self._runner = Runner(
                self._needs, options.footprints, backend, "this process", options.memory_limit, threads
            )
            self._own_all()
        except BaseException:
            backend.close()
            raise
        self.stats = self._runner.stats
        self._rows_done = 0
        self._lazy = [column for column in data.columns if isinstance(column, Chunked)]
        self._kept: dict[Column, dict[int, Array]] = {column: {} for column in self._lazy}

    def _own_all(self) -> None:
        self._runner.own(range(self.layout.tree.n_blocks), self.layout.n_rows)

    @property
    def plan(self) -> Plan:
        return Plan.of(self.backend_name, self._needs, (self._runner.plan,))

    def describe(self) -> dict[str, Any]:
        plan = self._runner.plan
        worker = {"name": plan.name, "threads": plan.threads, "memory_limit": plan.limit}
        return self._describe([{**worker, **self._runner.backend.describe()}], distributed=False)

    def _run(self, job: Pass[Any, Outcome], span: Span) -> Outcome:
        self._own_all()
        return self._runner.retrying(partial(self._attempt, job, span))

    def _attempt(self, job: Pass[Any, Outcome], span: Span) -> Outcome:
        runner = self._runner
        context = job.begin(runner.backend, runner.layout.dtype)
        forest: list[Node] = []
        self._rows_done = 0
        on_block = self._report if self.on_progress else None
        if not self._lazy:
            runner.fold(job, context, [span], self._data.columns, forest, on_block)
            return runner.finish(job, context, forest)
        sizes = self._data.chunk_bytes(self._lazy)
        resident = set(leading(sizes, sizes, runner.plan.chunks(self._needs).resident))
        costs = {chunk: 0 if chunk in resident else size for chunk, size in sizes.items()}
        if len(resident) < len(sizes):
            self._lazy[0].settle_reductions(self._get)
        budget = (
            runner.plan.chunks(self._needs).read_ahead // 2
        )  # the other half is for what the chunks are made from
        for batch, chunks in batches(span, self._data.chunk_of_block, costs, budget):
            columns = [self._evaluate(column, chunks, resident) for column in self._data.columns]
            runner.fold(job, context, [batch], columns, forest, on_block)
            del columns
        return runner.finish(job, context, forest)

    def _get(self, graph: object, keys: list) -> Sequence[Array]:
        from dask.base import get_scheduler

        get: Any = get_scheduler(collections=[self._lazy[0].array])
        return with_retries(lambda: get(graph, keys))

    def _evaluate(self, column: Column, chunks: list[int], resident: set[int]) -> Column:
        if not isinstance(column, Chunked):
            return column
        arrays = dict(self._kept[column])
        if missing := [chunk for chunk in chunks if chunk not in arrays]:
            began = perf_counter()
            keys = column.keys(missing)
            for chunk, array in zip(missing, self._get(column.graph(keys), keys), strict=True):
                arrays[chunk] = array
                self.stats.bytes_read += getattr(array, "nbytes", 0)  # undeclared sparse: refused below
                if chunk in resident:
                    self._kept[column][chunk] = array
            self.stats.read_seconds += perf_counter() - began
        return EvaluatedChunks(arrays, column.shape[1], column.dtype)

    def _report(self, n_rows: int) -> None:
        self._rows_done += n_rows
        if self.on_progress:
            self.on_progress(self._rows_done)

    def _fill(self, row_map: RowMap, outputs: tuple[Array, ...]) -> None:
        self.reduce(Fill(row_map, outputs))

    def _make_way(self, values: Column, weights: Column, options: Options) -> LocalEngine:
        self._runner.rest()
        for chunks in self._kept.values():
            chunks.clear()
        return LocalEngine(values, weights, options)

    def _release(self) -> None:
        self._kept.clear()
        self._runner.close()
