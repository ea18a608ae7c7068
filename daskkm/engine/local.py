"""The engine with no client: the same passes on this process's threads, or on one GPU."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import islice, pairwise
from time import perf_counter
from typing import Any

import numpy as np

from daskkm.engine.arrays.chunks import Chunked, EvaluatedChunks, batches, leading
from daskkm.engine.base import BaseEngine, Options
from daskkm.engine.blocks import BlockedColumns, RowData
from daskkm.engine.fold import Fold, Subtotal
from daskkm.engine.plan import Plan
from daskkm.engine.rows import Fill
from daskkm.engine.runner import Runner, usable_cores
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
    def __init__(self, values: RowData, weights: RowData, options: Options) -> None:
        backend = options.make_backend()
        try:
            data = BlockedColumns(values, weights, backend.name, not options.transient, options.footprints)
            super().__init__(data, options, backend.name)
            self._needs = options.needs(data, local=True)
            threads = 1 if backend.on_device else options.threads or default_threads()
            self._runner = Runner(
                self._needs, options.footprints, backend, "this process", options.memory_limit, threads
            )
            self._runner.plan_for(self.layout.n_rows)
        except BaseException:
            backend.close()
            raise
        self.stats = self._runner.stats
        self._sizes: list[int] = np.diff(self.block_edges).tolist()
        self._stops = dict(pairwise(data.chunk_edges.tolist()))
        self._rows_done = 0
        self._lazy = [column for column in data.columns if isinstance(column, Chunked)]
        self._kept: dict[RowData, dict[int, Array]] = {column: {} for column in self._lazy}

    @property
    def plan(self) -> Plan:
        return Plan.of(self.backend_name, self._needs, (self._runner.plan,))

    def describe(self) -> dict[str, Any]:
        plan = self._runner.plan
        worker = {"name": plan.name, "threads": plan.threads, "memory_limit": plan.limit}
        return self._describe([{**worker, **self._runner.backend.describe()}], distributed=False)

    def _run(self, job: Pass[Outcome], blocks: Sequence[int]) -> Outcome:
        runner = self._runner
        runner.plan_for(self.layout.n_rows)
        return runner.finish(job, *runner.retrying(partial(self._add_up, job, blocks)))

    def _add_up(self, job: Pass, blocks: Sequence[int]) -> tuple[object, object]:
        """The pass's context and total."""
        context, subtotal = job.begin(self._runner.backend, self.dtype), Subtotal()
        self._rows_done = 0
        for batch, columns in self._batches(job, blocks):
            fold = Fold(self._runner, job, lambda: context, columns, subtotal)
            fold.run(self._supply(batch, len(subtotal.blocks)))
            if fold.failure:
                raise fold.failure[1]
            del fold, columns
        return context, subtotal.value

    def _supply(self, batch: Sequence[int], n_earlier: int) -> Callable[[Fold], list[int] | None]:
        remaining = iter(batch)

        def supply(fold: Fold) -> list[int] | None:
            nonlocal n_earlier
            for index in fold.subtotal.blocks[n_earlier:] if self.on_progress else ():
                self._rows_done, n_earlier = self._rows_done + self._sizes[index], n_earlier + 1
                self.on_progress(self._rows_done)  # type: ignore[misc]
            if fold.failure:  # only a lower block's error could take its place
                return [] if min(fold.running, default=fold.failure[0]) < fold.failure[0] else None
            blocks = list(islice(remaining, max(fold.room, not fold.running)))
            return blocks if blocks or fold.running else None

        return supply

    def _batches(self, job: Pass, blocks: Sequence[int]) -> Iterator[tuple[Sequence[int], Sequence[RowData]]]:
        runner = self._runner
        if not self._lazy:
            yield blocks, self._data.columns
            return
        sizes = self._data.chunk_bytes(self._lazy)
        resident = set(leading(sizes, sizes, runner.plan.chunks(self._needs).resident))
        if isinstance(self._data.columns[0], Chunked):
            runner.first_passing_row = min(sizes.keys() - resident, default=self.shape[0])
        yield [block for block in blocks if not job.needs_rows(block)], self._data.columns
        blocks = list(filter(job.needs_rows, blocks))
        costs = {chunk: 0 if chunk in resident else size for chunk, size in sizes.items()}
        if len(resident) < len(sizes):
            self._lazy[0].settle_reductions(self._get)
        budget = runner.plan.chunks(self._needs).read_ahead // 2  # half is for what chunks are made from
        for batch, chunks in batches(blocks, self._data.chunk_of_block, costs, budget):
            yield batch, [self._evaluate(column, chunks, resident) for column in self._data.columns]

    def _get(self, graph: object, keys: list) -> Sequence[Array]:
        from dask.base import get_scheduler

        get: Any = get_scheduler(collections=[self._lazy[0].array])
        return with_retries(lambda: get(graph, keys))

    def _evaluate(self, column: RowData, chunks: list[int], resident: set[int]) -> RowData:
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
        by_range = {(chunk, self._stops[chunk]): array for chunk, array in arrays.items()}
        return EvaluatedChunks(by_range, column.shape[1], column.dtype)

    def _fill(self, row_map: RowMap, outputs: tuple[Array, ...]) -> None:
        self.reduce(Fill(row_map, outputs))

    def _make_way(self, values: RowData, weights: RowData, options: Options) -> LocalEngine:
        self._runner.rest()
        for chunks in self._kept.values():
            chunks.clear()
        return LocalEngine(values, weights, options)

    def _release(self) -> None:
        self._kept.clear()
        self._runner.close()
