"""The memory plan of one worker, and the refusal of a job that cannot fit."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from daskkm.engine.blocks import BlockedColumns, BlockLayout, is_stored
from daskkm.errors import InputError

# Shares of a worker's limit. Dask starts to spill at 0.7 and pauses the worker at 0.8.
_PLANNED, _SPILL, _PAUSE = 0.5, 0.7, 0.8
_PROGRAM_BYTES = 280_000_000  # an idle worker, once its libraries and compiled kernels are loaded
_DEVICE_SHARE = 0.85  # of what is free; the rest is for fragmentation and for libraries
_DISTANCE_BYTES, _BOUND_BYTES = 8, 16  # for each row: seeding's distance, pruning's label and bounds
_MAX_ROW_STATE_BYTES = 256  # where there is room, pruning may keep bounds for groups of centres
_MAX_READERS = 8


def format_size(n_bytes: float) -> str:
    """In decimal units, as memory limits are usually written."""
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if n_bytes < 999.5:
            return f"{n_bytes:.3g} {unit}"
        n_bytes /= 1000
    return f"{n_bytes:.3g} PB"


@dataclass(frozen=True)
class Needs:
    """What a job asks of any worker, in bytes."""

    layout: BlockLayout
    n_clusters: int
    reserve: int  # host memory that some pass holds in place of Lloyd's partials, such as a sample
    read_overhead: int
    chunk: int  # the largest chunk that is handed over by Dask or the client; zero if none is
    held: bool  # the values already lie in the worker's own memory
    on_device: bool  # and that is device memory
    device_cache: int | None = None  # replaces the planned size
    host_cache: int | None = None

    @classmethod
    def of(
        cls, table: BlockedColumns, n_clusters: int, reserve: int, local: bool, **caches: int | None
    ) -> Needs:
        layout, values = table.layout, table.columns[0]
        stored = filter(is_stored, table.columns)
        overhead = sum(column.read_overhead_bytes(layout.block_rows) for column in stored)
        held = values.in_memory if local else table.placed and values.persisted
        handed_over = not held and not is_stored(values)
        chunk = int(np.diff(table.chunk_edges).max(initial=0)) * layout.row_bytes if handed_over else 0
        return cls(layout, n_clusters, reserve, overhead, chunk, held, local and table.on_device, **caches)

    @property
    def block(self) -> int:
        return self.layout.block_rows * self.layout.row_bytes

    @property
    def partial(self) -> int:
        return self.n_clusters * (self.layout.n_features + 2) * 8


@dataclass(frozen=True)
class Capacity:
    """What one worker has, measured when the job begins."""

    name: str
    limit: int
    budget: int  # the host memory that the job may fill
    ceiling: int  # and what it may take if it cannot do with less
    threads: int
    cores: int
    on_device: bool
    device_free: int
    workspace: int  # of one call to the back end

    @property
    def device_budget(self) -> int:
        return int(_DEVICE_SHARE * self.device_free)


def host_allowance(limit: int | None, claimed: int) -> tuple[int, int, int]:
    """This process's limit, budget and ceiling. What other jobs have ``claimed`` is shared with them."""
    import psutil
    from distributed.system import MEMORY_LIMIT

    used = max(0, psutil.Process().memory_info().rss - claimed)
    if not limit:
        free = max(0, min(psutil.virtual_memory().available + claimed, MEMORY_LIMIT - used))
        return MEMORY_LIMIT, int(_PLANNED * free), int(_PAUSE * free)
    budget = min(_PLANNED * limit, _SPILL * limit - max(used, _PROGRAM_BYTES))
    # What the process holds beyond its program may be Dask's data, which Dask can spill.
    return limit, max(0, int(budget)), max(0, int(_PAUSE * limit - min(used, _PROGRAM_BYTES)))


@dataclass(frozen=True)
class Budget:
    """One kind of memory on one worker, in bytes."""

    resident: int = 0
    read_ahead: int = 0
    row_state: int = 0
    partials: int = 0
    workspace: int = 0

    @property
    def working(self) -> int:
        return self.read_ahead + self.partials + self.workspace

    @property
    def total(self) -> int:
        return self.resident + self.row_state + self.working


@dataclass(frozen=True)
class WorkerPlan:
    name: str
    limit: int
    rows: int
    threads: int  # that compute
    readers: int  # that read meanwhile
    host: Budget
    device: Budget | None


def results_in_flight(threads: int, readers: int) -> int:
    """How far the threads may run ahead of the oldest block that is not yet merged."""
    return 2 * threads + readers


def _partials(needs: Needs, rows: int, in_flight: int) -> int:
    """One waits on each level of the worker's subtree; the rest are for centres, merging and shipping."""
    layout = needs.layout
    n_blocks = -(-rows * layout.tree.n_blocks // max(layout.n_rows, 1))
    levels = max(1, layout.tree.depth + 1 - (layout.tree.n_blocks // max(n_blocks, 1)).bit_length())
    return (min(n_blocks, levels + in_flight) + 2) * needs.partial


def _divide(spare: int, rows: int, data: int) -> tuple[int, int]:
    """Share spare memory between resident blocks and per-row state."""
    spare = max(0, spare)
    if data + rows * _DISTANCE_BYTES <= spare:
        return data, min(spare - data, rows * _MAX_ROW_STATE_BYTES + 2**20)
    row_state = min(rows * (_DISTANCE_BYTES + _BOUND_BYTES), spare // 2)
    return min(data, spare - row_state), row_state


def _refusal(needs: Needs, capacity: Capacity, least: Budget, available: int, kind: str) -> InputError:
    if least.partials == needs.reserve > least.read_ahead:
        cause = "with the rows that seeding or sampling holds, it needs"
        remedy = 'use fewer clusters, a smaller sample or init="random"'
    elif least.partials + least.workspace > least.read_ahead:
        cause = f"{needs.n_clusters} clusters of {needs.layout.n_features} features need"
        remedy = "use fewer clusters"
    else:
        cause = f"reading {format_size(max(needs.block, needs.chunk))} of rows at a time needs"
        remedy = "store the data in smaller chunks"
    more = "a larger GPU" if kind == "device" else f"a memory limit above {format_size(capacity.limit)}"
    return InputError(
        f"the job does not fit on {capacity.name}: {cause} {format_size(least.total)} of {kind} memory, "
        f"and {format_size(available)} can be used; {remedy}, or {more}"
    )


def _reading(needs: Needs, n_reads: int) -> int:
    if needs.held:
        return 0
    if needs.chunk:
        return 2 * needs.chunk  # and what it is made from
    return n_reads * (needs.block + needs.read_overhead)


def _batch_room(least: int, data: int, spare: int) -> int:
    """Chunks that cannot stay come in batches. Each batch has a fixed cost, so they get half the room."""
    return least if data + least <= spare else max(least, spare // 2)


def _plan_cpu(needs: Needs, capacity: Capacity, rows: int) -> WorkerPlan:
    def working(threads: int, readers: int) -> Budget:
        return Budget(
            read_ahead=_reading(needs, threads + readers),
            partials=max(needs.reserve, _partials(needs, rows, results_in_flight(threads, readers))),
            workspace=threads * capacity.workspace,
        )

    threads = capacity.threads
    readers = 0 if needs.held or needs.chunk else 1 + threads // 4
    while threads > 1 and working(threads, readers).total > capacity.budget:
        threads, readers = (threads, readers - 1) if readers > 1 else (threads - 1, readers)
    if working(threads, readers).total > capacity.budget:
        readers = 0
    least = working(threads, readers)
    if least.total > capacity.ceiling:
        raise _refusal(needs, capacity, least, capacity.ceiling, "host")
    spare = capacity.budget - least.partials - least.workspace
    # A worker's share is whole blocks, so it may be one more than its rows suggest.
    data = (
        0 if needs.held else min(rows + needs.layout.block_rows, needs.layout.n_rows) * needs.layout.row_bytes
    )
    read_ahead = least.read_ahead
    decoding = (threads + readers) * needs.read_overhead
    if needs.chunk:
        read_ahead = _batch_room(read_ahead, data + rows * _DISTANCE_BYTES, spare)
    elif data + rows * _DISTANCE_BYTES + decoding <= spare:
        read_ahead = decoding  # every block is read straight into its place
    resident, row_state = _divide(spare - read_ahead, rows, data)
    resident = resident if needs.host_cache is None else needs.host_cache
    host = Budget(resident, read_ahead, row_state, least.partials, least.workspace)
    return WorkerPlan(capacity.name, capacity.limit, rows, threads, readers, host, None)


def _plan_device(needs: Needs, capacity: Capacity, rows: int) -> WorkerPlan:
    usable = capacity.device_budget
    readers = 0 if needs.on_device else min(_MAX_READERS, max(2, capacity.cores))
    while readers > 1 and (
        (not needs.chunk and _reading(needs, readers) > capacity.budget // 2)
        or (readers + 1) * needs.block > usable // 4
    ):
        readers -= 1
    least = Budget(
        read_ahead=0 if needs.on_device else (readers + 1) * needs.block,
        partials=max(_partials(needs, rows, 1), needs.reserve // 2),
        workspace=capacity.workspace,
    )
    # A pool that holds freed memory makes the device look fuller than it is, so rows that lie there may try.
    if least.total > capacity.device_free and not needs.on_device:
        raise _refusal(needs, capacity, least, capacity.device_free, "device")
    data = min(rows + needs.layout.block_rows, needs.layout.n_rows) * needs.layout.row_bytes
    wanted = 8 * rows * needs.layout.weighted if needs.on_device else data
    resident, row_state = _divide(usable - least.total, rows, wanted)
    resident = resident if needs.device_cache is None else needs.device_cache
    device = Budget(resident, least.read_ahead, row_state, least.partials, least.workspace)

    least = Budget(read_ahead=_reading(needs, readers), partials=max(4 * needs.partial, needs.reserve))
    if least.total > capacity.ceiling:
        raise _refusal(needs, capacity, least, capacity.ceiling, "host")
    if needs.chunk:
        least = replace(
            least, read_ahead=_batch_room(least.read_ahead, data, capacity.budget - least.partials)
        )
    # Blocks that a shrinking device cache gives up may come here, so there is room for all of them.
    resident = 0 if needs.held else max(0, min(data, capacity.budget - least.total))
    resident = resident if needs.host_cache is None else needs.host_cache
    host = Budget(resident, least.read_ahead, partials=least.partials)
    return WorkerPlan(capacity.name, capacity.limit, rows, 1, readers, host, device)


def plan_worker(needs: Needs, capacity: Capacity, rows: int) -> WorkerPlan:
    """The plan of a worker that owns so many rows. Raises ``InputError`` if nothing can make them fit."""
    return (_plan_device if capacity.on_device else _plan_cpu)(needs, capacity, rows)


@dataclass(frozen=True)
class Plan:
    """The block layout and every worker's memory. ``str`` gives a table."""

    backend: str
    n_rows: int
    n_features: int
    dtype: str
    n_blocks: int
    block_rows: int
    block_bytes: int
    data_bytes: int
    bytes_per_pass: int  # read again by each pass after the first
    workers: tuple[WorkerPlan, ...]

    @classmethod
    def of(cls, backend: str, needs: Needs, workers: tuple[WorkerPlan, ...]) -> Plan:
        layout = needs.layout
        again = 0
        for worker in () if needs.held else workers:
            size = worker.rows * layout.row_bytes
            for budget in filter(None, (worker.device, worker.host)):
                whole_blocks = budget.resident - budget.resident % max(needs.block, 1)
                size = 0 if size <= budget.resident else size - whole_blocks
            again += size
        shape = layout.n_rows, layout.n_features, layout.dtype.name
        blocks = layout.tree.n_blocks, layout.block_rows, needs.block
        return cls(backend, *shape, *blocks, layout.n_rows * layout.row_bytes, again, workers)

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "workers": [asdict(worker) for worker in self.workers]}

    def __str__(self) -> str:
        lines = [
            f"Data: {self.n_rows:,} x {self.n_features:,} {self.dtype}, {format_size(self.data_bytes)}",
            f"Blocks: {self.n_blocks:,} of up to {self.block_rows:,} rows ({format_size(self.block_bytes)})",
            f"Bytes per pass: {format_size(self.data_bytes)} read by the first, "
            f"{format_size(self.bytes_per_pass)} by each later one",
            f"Memory plan ({self.backend}):",
        ]
        for worker in self.workers:
            lines.append(
                f"  {worker.name}: {worker.rows:,} rows, limit {format_size(worker.limit)}, "
                f"threads: {worker.threads} computing, {worker.readers} reading"
            )
            for kind, budget in (("host", worker.host), ("device", worker.device)):
                if budget:
                    parts = (f"{use.replace('_', ' ')} {format_size(n)}" for use, n in asdict(budget).items())
                    lines.append(f"    {kind}: up to {format_size(budget.total)} ({', '.join(parts)})")
        return "\n".join(lines)
