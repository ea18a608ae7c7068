"""Stages of work in a scratch folder, which outlive a lost worker and resume where they stopped.

A stage is a set of tasks: one for each block of the input, or for each range of sorted rows. A task writes
files and then a receipt. The engine shares the tasks out and repeats those that are lost.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import pyarrow as pa
from threadpoolctl import threadpool_limits

from daskkm.curation.runs import PAGE_BYTES, Runs, ScratchFile, missing_from, write_run
from daskkm.engine import BaseEngine, open_engine
from daskkm.errors import InputError
from daskkm.files.digests import digest
from daskkm.files.failures import with_retries
from daskkm.files.locations import Location, write_file
from daskkm.inputs.opened import Dataset
from daskkm.protocols import Backend, Block
from daskkm.protocols.passes import Footprint, PerBlock
from daskkm.protocols.rows import is_sparse

if TYPE_CHECKING:
    from distributed import Client

_LEAST_BUFFER_BYTES, _MOST_BUFFER_BYTES = 2**22, 2**26
_BUFFERS_IN_A_TASK = 6  # at its peak: rows as read, in order and prepared, and what is made of them
_DEVICE_BUFFERS_IN_A_TASK = 5
_IDLE_WORKER_BYTES = 280_000_000
_COST_STEPS = 1000
_FIRST_STEP_ROWS = 256


@dataclass(frozen=True, eq=False)
class Receipt:
    """What some tasks have done. It is stored as JSON."""

    files: list[ScratchFile] = field(default_factory=list)
    totals: np.ndarray | int = 0  # int64 counts, which add up
    examples: list[list[float]] = field(default_factory=list)

    def __add__(self, other: Receipt) -> Receipt:
        return Receipt(self.files + other.files, self.totals + other.totals, self.examples + other.examples)

    def save(self, file: Location) -> None:
        write_file(file, json.dumps([self.files, np.asarray(self.totals).tolist(), self.examples]).encode())

    @classmethod
    def load(cls, file: Location) -> Receipt:
        try:
            files, totals, examples = json.loads(file.read_bytes())
            return cls([ScratchFile(*each) for each in files], np.array(totals, np.int64), examples)
        except (ValueError, TypeError):
            raise InputError(f"the scratch file {file} is damaged; start anew") from None


class Work:
    """The picklable work of a stage."""

    def begin(self, backend: Backend, dtype: np.dtype) -> Any:
        """What a worker's tasks share."""

    def perform(self, backend: Backend, context: Any, block: Block, folder: Location) -> Receipt:
        """Carry out task number ``block.index``. Only a pass over the input has rows in the block."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class _Stage(PerBlock):
    work: Work
    folder: Location

    works_on_host = True

    def begin(self, backend: Backend, dtype: np.dtype) -> Any:
        if self.folder.is_local and not self.folder.exists():
            raise missing_from(self.folder)
        return self.work.begin(backend, dtype)

    def recall(self, index: int) -> Receipt | None:
        file = self.folder / f"{index}.json"
        return with_retries(lambda: Receipt.load(file) if file.exists() else None)

    def apply(self, backend: Backend, context: Any, block: Block) -> Receipt:
        def attempt() -> Receipt:
            receipt = self.work.perform(backend, context, block, self.folder)
            receipt.save(self.folder / f"{block.index}.json")
            return receipt

        try:
            return with_retries(attempt)
        finally:
            pa.default_memory_pool().release_unused()


class _TaskList:
    """A ``Source`` with one block for each task. The engine shares out rows, so they follow its cost."""

    dtype = np.dtype(np.uint8)
    in_memory = False

    def __init__(self, costs: np.ndarray) -> None:
        self._edges = np.cumsum([0, *(1 + _COST_STEPS * costs / max(costs.max(), 1)).astype(np.int64)])
        self.shape = (int(self._edges[-1]), 1)

    def block_edges(self, target_rows: int) -> np.ndarray:
        return self._edges

    def read(self, start: int, stop: int, out: np.ndarray | None = None) -> np.ndarray:
        return np.zeros((stop - start, 1), self.dtype) if out is None else out

    def read_overhead_bytes(self, rows: int) -> int:
        return 0

    def fingerprint(self) -> str:
        return ""

    def close(self) -> None:
        pass


@dataclass(frozen=True, eq=False)
class _Merge(Work):
    groups: list[Runs]
    window_bytes: int

    def perform(self, backend: Backend, context: None, block: Block, folder: Location) -> Receipt:
        return Receipt([write_run(folder, self.groups[block.index].scan((), None, self.window_bytes))])


def refuse_unusable(dataset: Dataset, command: str) -> None:
    if is_sparse(dataset.values):
        raise InputError(f"{command} needs dense rows, and {dataset.description} is sparse")
    if dataset.values.shape[0] == 0:
        raise InputError(f"{dataset.description} has no rows")


class Columns(Protocol):
    def read(self, start: int, stop: int) -> pa.Table: ...


def read_in_steps(
    columns: Columns, start: int, stop: int, buffer_bytes: int
) -> Iterator[tuple[int, pa.Table]]:
    """Ids and kept columns with their first positions. A block's text can be far larger than its rows."""
    step = _FIRST_STEP_ROWS
    while start < stop:
        table = columns.read(start, min(start + step, stop))
        yield start, table
        start += len(table)
        step = max(1, min(8 * step, len(table) * buffer_bytes // (4 * table.nbytes + 1)))


def buffer_bytes_for(client: Client | None) -> int:
    """The unit of a task's memory, such that every thread of the smallest worker can run one."""
    workers = {} if client is None else client.scheduler_info(n_workers=-1)["workers"]
    rooms = [
        (0.7 * worker["memory_limit"] - _IDLE_WORKER_BYTES) / worker["nthreads"] / (2 * _BUFFERS_IN_A_TASK)
        for worker in workers.values()
        if worker["memory_limit"]
    ]
    return int(np.clip(min(rooms, default=_MOST_BUFFER_BYTES // 2), _LEAST_BUFFER_BYTES, _MOST_BUFFER_BYTES))


class Workspace:
    """Where stages run. A command overrides the first four methods to show and record them."""

    def __init__(self, scratch: Location, backend: str, client: Client | None) -> None:
        self.location, self.backend, self.client = scratch, backend, client
        self.buffer_bytes = buffer_bytes_for(client)
        self.n_threads = 1  # of all workers; known once an engine has run a stage

    def scratch(self) -> Location:
        """``location``, ready to be written."""
        return self.location

    def announce(self, phase: str) -> None:
        pass

    def say(self, line: str) -> None:
        pass

    def watch(
        self, engine: BaseEngine, dataset: Dataset | None = None, n_bytes: int = 0
    ) -> AbstractContextManager[BaseEngine]:
        """Close the engine after use. It reads the input ``dataset``, or else ``n_bytes`` of our own rows."""
        return engine

    def _footprint(self) -> Footprint:
        """On a device a search holds the rows of both sides, in up to two types, and a list of visits."""
        size = self.buffer_bytes
        return Footprint(
            per_thread=lambda backend, _: backend.on_device * 2 * size,
            host_per_thread=_BUFFERS_IN_A_TASK * size,
            device_per_thread=_DEVICE_BUFFERS_IN_A_TASK * size,
            purpose="sorting the rows",
        )

    def reading(self, dataset: Dataset, extra: Footprint | None = None) -> AbstractContextManager[BaseEngine]:
        """An engine over the input, whose pass needs ``extra`` memory beside a task's buffers."""
        engine = open_engine(
            dataset.values,
            backend=self.backend,
            footprints=[extra + self._footprint() if extra else self._footprint()],
            client=self.client,
            transient=True,
            reads_once=True,
        )
        self.n_threads = sum(worker.helpers or worker.threads for worker in engine.plan.workers)
        return self.watch(engine, dataset)

    def folder_for(self, engine: BaseEngine) -> Location:
        """The parent of the stages that follow from a pass. Another back end has other blocks."""
        return self.scratch() / digest(engine.block_edges.tolist())[:12]

    def over_blocks(self, folder: Location, work: Work, engine: BaseEngine) -> Receipt:
        """Run a stage in ``folder``, whose name is that of the phase, unless it is complete."""
        return self._once(folder, work, lambda: nullcontext(engine))

    def over_tasks(self, folder: Location, work: Work, costs: np.ndarray, n_bytes: int) -> Receipt:
        """The same with one task for each cost. Together they read about ``n_bytes``."""
        if not len(costs):
            return Receipt()

        def opened() -> AbstractContextManager[BaseEngine]:
            tasks, footprints = _TaskList(costs.astype(np.float64)), [self._footprint()]
            engine = open_engine(tasks, backend=self.backend, footprints=footprints, client=self.client)
            return self.watch(engine, n_bytes=n_bytes)

        return self._once(folder, work, opened)

    def _once(
        self, folder: Location, work: Work, opened: Callable[[], AbstractContextManager[BaseEngine]]
    ) -> Receipt:
        complete = folder / "complete.json"
        if complete.exists():
            return Receipt.load(complete)
        self.announce(folder.name.partition("-")[0])
        folder.make_folder()
        # The engine's threads each make their own products. Dask's workers limit BLAS themselves.
        with opened() as engine, threadpool_limits(1, "blas"):
            n_tasks, names = len(engine.block_edges) - 1, set(folder.names())
            if n_done := sum(f"{task}.json" in names for task in range(n_tasks)):
                self.say(f"resuming with {n_done:,} of {n_tasks:,} tasks done")
            receipt = sum(engine.reduce(_Stage(work, folder)), Receipt())
        receipt.save(complete)
        return receipt

    def settled(self, file: Location, choose: Callable[[], Sequence[int] | np.ndarray]) -> np.ndarray:
        """Numbers that divide a stage into tasks, and so must stay the same when other workers resume it."""
        if not file.exists():
            Receipt(totals=np.asarray(choose(), np.int64)).save(file)
        return np.asarray(Receipt.load(file).totals)

    def merged(self, folder: Location, receipt: Receipt) -> Runs:
        """A stage's runs, merged until a scan can hold a page of each. Few reads are then short ones."""
        if not receipt.files:
            return Runs(folder, [])
        (fan_in,) = self.settled(
            folder / "fan-in.json", lambda: [max(2, self.buffer_bytes // PAGE_BYTES // 2)]
        )
        runs, level = Runs(folder, receipt.files), 0
        while len(runs.files) > fan_in:
            level += 1
            n_groups = -(-len(runs.files) // max(2, fan_in // 2))
            cuts = np.arange(n_groups + 1) * len(runs.files) // n_groups
            groups = [Runs(runs.folder, runs.files[cuts[at] : cuts[at + 1]]) for at in range(n_groups)]
            target, sizes = folder / f"merging-{level}", np.array([group.size for group in groups])
            files = self.over_tasks(target, _Merge(groups, self.buffer_bytes), sizes, runs.size).files
            discard(runs)
            runs = Runs(target, files)
        return runs


def discard(runs: Runs) -> None:
    """Free the space of runs that a complete stage has used up."""
    for file in runs.files:
        (runs.folder / file.name).remove()
