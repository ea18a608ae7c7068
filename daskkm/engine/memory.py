"""The memory plan of one worker, and the refusal of a job that cannot fit."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from daskkm.engine.blocks import BlockedColumns, BlockLayout, is_stored
from daskkm.errors import InputError
from daskkm.protocols.passes import Footprint

# Shares of a worker's limit. Dask starts to spill at 0.7 and pauses the worker at 0.8.
_PLANNED, _SPILL, _PAUSE = 0.5, 0.7, 0.8
_PROGRAM_BYTES = 280_000_000  # an idle worker, once its libraries and compiled kernels are loaded
_DEVICE_SHARE = 0.85  # of what is free; the rest is for fragmentation and for libraries
_MAX_ROW_STATE_BYTES = 256  # the most that memos get for each row, once all rows are cached
_MAX_READERS = 32  # a thread decodes about a twentieth of what the bus to a GPU carries
_REMOTE_READERS = 16  # latency limits remote reads, not the cores
_TOTALS = 2  # a worker's own, and as much again for what it merges into that or rounds it to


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
    read_overhead: int
    remote: bool  # reads wait for a network
    chunk: int  # the largest chunk that is handed over by Dask or the client; zero if none is
    held: bool  # the values already lie in the worker's own memory
    on_device: bool  # the values or their chunks are device arrays
    views: bool  # and blocks are views of them
    device_cache: int | None  # replaces the planned size
    host_cache: int | None
    reads_once: bool = False  # both are then zero, since a cache would get no hits

    @classmethod
    def of(cls, data: BlockedColumns, local: bool, *caching: Any) -> Needs:
        """``caching`` are the last three fields."""
        layout, values = data.layout, data.columns[0]
        stored = list(filter(is_stored, data.columns))
        remote = any(getattr(column, "is_remote", False) for column in stored)
        overhead = sum(column.read_overhead_bytes(layout.block_rows) for column in stored)
        held = values.in_memory if local else data.placed and values.persisted
        handed_over = not held and not is_stored(values)
        chunk = int(np.diff(data.chunk_edges).max(initial=0)) * layout.row_bytes if handed_over else 0
        on_device = data.on_device and (local or data.placed)
        return cls(layout, overhead, remote, chunk, held, on_device, data.views, *caching)

    @property
    def block(self) -> int:
        return self.layout.block_rows * self.layout.row_bytes

    @property
    def data(self) -> int:
        return self.layout.n_rows * self.layout.row_bytes

    def share_bytes(self, rows: int) -> int:
        """A worker's share is whole blocks, so it may be one more than its rows suggest."""
        return min(rows + self.layout.block_rows, self.layout.n_rows) * self.layout.row_bytes


class PassBytes(NamedTuple):
    """A footprint, with the sizes that one worker's back end gave it."""

    declared: Footprint
    per_worker: int
    per_thread: int
    held_on_host: int
    held_on_device: int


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
    shares_host_memory: bool  # the device has no memory of its own
    passes: tuple[PassBytes, ...]

    @property
    def device_budget(self) -> int:
        return int(_DEVICE_SHARE * self.device_free)

    @property
    def per_row(self) -> int:
        return max(each.declared.per_row for each in self.passes)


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
    shared: int = 0  # by the threads

    @property
    def working(self) -> int:
        return self.read_ahead + self.partials + self.workspace + self.shared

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
    task_threads: int  # on which Dask computes lazy results, however few the plan uses
    helpers: int = 0  # the readers that may also do a pass's work on the host, beside a device

    @property
    def in_flight(self) -> int:
        return _in_flight(self.threads, self.readers)

    def chunks(self, needs: Needs) -> Budget:
        """The budget that holds the chunks of a Dask array."""
        return self.device if self.device and needs.on_device else self.host


def _in_flight(threads: int, readers: int) -> int:
    """Blocks that are begun and not yet added. The spare ones keep threads busy while values are added."""
    return 2 * threads - 1 + readers


def _partials(needs: Needs, declared: Footprint, in_flight: int) -> int:
    """The total, beside the values of the blocks in flight and of the first, which waits for a second."""
    layout, of_block = needs.layout, declared.partial
    if declared.partial_per_row:
        of_block = min(of_block, layout.block_rows * declared.partial_per_row)
    return max(declared.total + min(layout.n_blocks, in_flight + 1) * of_block, _TOTALS * declared.total)


def _largest(capacity: Capacity, budget_of: Callable[[PassBytes], Budget]) -> tuple[Budget, Footprint]:
    return max(((budget_of(each), each.declared) for each in capacity.passes), key=lambda pair: pair[0].total)


def _divide(spare: int, rows: int, data: int, per_row: int, most: int) -> tuple[int, int]:
    """Share spare memory between resident blocks and per-row state. Others' blocks may fill the rest."""
    spare = max(0, spare)
    row_state = min(rows * per_row, spare // 2)
    if data + rows * per_row <= spare:
        row_state = min(spare - data, rows * max(per_row, _MAX_ROW_STATE_BYTES) + 2**20)
    return min(most, spare - row_state), row_state


def _refusal(
    needs: Needs, capacity: Capacity, least: Budget, declared: Footprint, available: int, kind: str
) -> InputError:
    cause, remedy = declared.purpose, declared.remedy
    if 2 * least.read_ahead >= least.total:
        cause = f"reading {format_size(max(needs.block, needs.chunk))} of rows at a time"
        remedy = "store the data in smaller chunks"
    more = "a larger GPU" if kind == "device" else f"a memory limit above {format_size(capacity.limit)}"
    return InputError(
        f"the job does not fit on {capacity.name}: {cause} needs {format_size(least.total)} of {kind} "
        f"memory, and {format_size(available)} can be used; {f'{remedy}, or' if remedy else 'use'} {more}"
    )


def _reading(needs: Needs, n_reads: int) -> int:
    if needs.held:
        return 0
    if needs.chunk:
        return 2 * needs.chunk  # and what it is made from
    return n_reads * (needs.block + needs.read_overhead)


def _batch_room(needs: Needs, least: int, data: int, spare: int) -> int:
    """Chunks that cannot stay come in batches. Each batch has a fixed cost, so they get half the room."""
    return least if data + least <= spare and not needs.reads_once else max(least, spare // 2)


def _plan_cpu(needs: Needs, capacity: Capacity, rows: int) -> WorkerPlan:
    def working(threads: int, readers: int) -> tuple[Budget, Footprint]:
        in_flight = _in_flight(threads, readers)
        return _largest(
            capacity,
            lambda each: Budget(
                read_ahead=_reading(needs, threads + readers),
                partials=each.declared.on_host + _partials(needs, each.declared, in_flight),
                workspace=threads * (each.per_thread + each.held_on_host),
                shared=each.per_worker,
            ),
        )

    least, declared = working(1, 0)
    if least.total > capacity.ceiling:
        raise _refusal(needs, capacity, least, declared, capacity.ceiling, "host")
    # A job that fills the budget on one thread may still add threads that are cheap beside the rest.
    allowed = max(capacity.budget, least.total + min(least.total // 4, (capacity.ceiling - least.total) // 2))
    threads = capacity.threads
    readers = 0 if needs.held or needs.chunk else 1 + threads // 4
    if needs.remote and readers:
        most = min(_REMOTE_READERS, needs.layout.n_blocks)
        while readers < most and _reading(needs, threads + readers + 1) <= capacity.budget // 2:
            readers += 1
    while readers > 1 and working(threads, readers)[0].total > allowed:
        readers -= 1
    while threads > 1 and working(threads, readers)[0].total > allowed:
        threads -= 1
    if working(threads, readers)[0].total > allowed:
        readers = 0
    least, _ = working(threads, readers)

    spare = capacity.budget - least.total + least.read_ahead
    data = 0 if needs.held else needs.share_bytes(rows)
    everything = data + rows * capacity.per_row
    read_ahead = least.read_ahead
    decoding = (threads + readers) * needs.read_overhead
    if needs.on_device:
        data = 0  # a CPU back end cannot tell how many chunks the device has room for
    elif needs.chunk:
        read_ahead = _batch_room(needs, read_ahead, everything, spare)
    elif needs.data + rows * capacity.per_row + decoding <= spare and not needs.reads_once:
        read_ahead = decoding  # every block is read straight into its place
    resident, row_state = _divide(spare - read_ahead, rows, data, capacity.per_row, data and needs.data)
    if least.total > capacity.budget:  # memos are small beside such a job, and save much of its work
        row_state = min(2 * rows * capacity.per_row, least.total // 8, capacity.ceiling - least.total)
    resident = resident if needs.host_cache is None else needs.host_cache
    host = replace(least, resident=resident, read_ahead=read_ahead, row_state=row_state)
    return WorkerPlan(capacity.name, capacity.limit, rows, threads, readers, host, None, capacity.threads)


def _device_readers(needs: Needs, capacity: Capacity, usable: int) -> int:
    """Each decodes a block into a pinned buffer and uploads it, so each needs room on both sides."""
    wanted = max(_REMOTE_READERS if needs.remote else 2, capacity.cores)
    readers = 0 if needs.on_device else min(_MAX_READERS, wanted, needs.layout.n_blocks)
    while readers > 1 and (
        (not needs.chunk and _reading(needs, readers) > capacity.budget // 2)
        or (readers + 1) * needs.block > usable // 4
    ):
        readers -= 1
    return readers


def _helpers(capacity: Capacity, readers: int, usable: int) -> int:
    """Together they may hold a third of the host's budget, and a quarter of the device's."""
    on_host = max(1, *(each.held_on_host for each in capacity.passes))
    on_device = max(1, *(each.held_on_device for each in capacity.passes))
    return min(readers, max(1, min(capacity.budget // 3 // on_host, usable // 4 // on_device)))


def _plan_device(needs: Needs, capacity: Capacity, rows: int) -> WorkerPlan:
    usable, data = capacity.device_budget, needs.share_bytes(rows)
    if capacity.shares_host_memory:
        usable = min(usable, capacity.budget)
    readers = _device_readers(needs, capacity, usable)
    helpers = _helpers(capacity, readers, usable)
    host, declared = _largest(
        capacity,
        lambda each: Budget(
            read_ahead=0 if needs.on_device else _reading(needs, readers),
            partials=each.declared.on_host + _TOTALS * each.declared.total,
            workspace=max(1, helpers) * each.held_on_host,
        ),
    )
    if host.total > capacity.ceiling:
        raise _refusal(needs, capacity, host, declared, capacity.ceiling, "host")
    if capacity.shares_host_memory:
        usable = min(usable, capacity.budget - host.total)

    blocks = 0 if needs.views else (readers + 1) * needs.block
    least, declared = _largest(
        capacity,
        lambda each: Budget(
            read_ahead=blocks + needs.on_device * _reading(needs, 0),
            partials=_partials(needs, each.declared, 1),
            workspace=each.per_thread + max(1, helpers) * each.held_on_device,
            shared=each.per_worker,
        ),
    )
    already_there = needs.on_device and needs.held
    # A pool that holds freed memory makes the device look fuller than it is, so rows that lie there may try.
    if least.total > capacity.device_free and not already_there:
        raise _refusal(needs, capacity, least, declared, capacity.device_free, "device")
    if needs.chunk and needs.on_device:
        spare = usable - least.total + least.read_ahead
        least = replace(least, read_ahead=_batch_room(needs, least.read_ahead, data, spare))
    wanted = 8 * rows * needs.layout.weighted if already_there else data
    most = wanted if already_there else needs.data
    resident, row_state = _divide(usable - least.total, rows, wanted, capacity.per_row, most)
    resident = resident if needs.device_cache is None else needs.device_cache
    device = replace(least, resident=resident, row_state=row_state)

    resident = 0
    if not (needs.held or needs.on_device or capacity.shares_host_memory):
        if needs.chunk:
            host = replace(
                host,
                read_ahead=_batch_room(
                    needs, host.read_ahead, data, capacity.budget - host.total + host.read_ahead
                ),
            )
        # Blocks that a shrinking device cache gives up may come here, so there is room for all of them.
        resident = max(0, min(needs.data, capacity.budget - host.total))
    host = replace(host, resident=resident if needs.host_cache is None else needs.host_cache)
    return WorkerPlan(
        capacity.name, capacity.limit, rows, 1, readers, host, device, capacity.threads, helpers
    )


def plan_worker(needs: Needs, capacity: Capacity, rows: int) -> WorkerPlan:
    """The plan for a share of about so many rows. Raises ``InputError`` if nothing can make them fit."""
    return (_plan_device if capacity.on_device else _plan_cpu)(needs, capacity, rows)
