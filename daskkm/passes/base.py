"""What the passes have in common."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from daskkm.kernels.accumulators import Accumulator, limbs_for
from daskkm.protocols import Backend, Block, Pass, Preparation, Rows, center_dtype
from daskkm.protocols.passes import Footprint, Result


def rows_of(block: Block, preparation: Preparation) -> Rows:
    return Rows(block.values, block.weights, preparation)


def host_values(backend: Backend, block: Block) -> np.ndarray:
    return backend.download(block.values) if block.host_values is None else block.host_values


def host_weights(backend: Backend, block: Block) -> np.ndarray | None:
    return None if block.weights is None else backend.download(block.weights)


def centers_footprint(n_clusters: int, n_features: int, dtype: np.dtype, prepared: bool = False) -> Footprint:
    """Of a pass that labels rows stored as ``dtype``. ``prepared``: their preparation is not the identity."""
    center_bytes = n_features * center_dtype(dtype).itemsize

    def per_worker(backend: Backend, block_rows: int) -> int:
        return n_clusters * center_bytes + backend.centers_bytes(n_features, n_clusters, dtype)

    def per_thread(backend: Backend, block_rows: int) -> int:
        copy = block_rows * center_bytes if prepared and backend.on_device else 0
        return backend.workspace_bytes(block_rows, n_features, n_clusters, dtype) + copy

    return Footprint(
        per_worker,
        per_thread,
        purpose=f"a pass with {n_clusters} clusters of {n_features} features",
        remedy="use fewer clusters",
    )


class _Single(NamedTuple):
    """The partial of a worker's first block. A pass of one block needs no accumulator."""

    block: int
    partial: Any


@dataclass(frozen=True, eq=False)
class SummingPass(Pass[Result]):
    """A pass whose values are the back end's partials, which stay where it computes until they are merged."""

    preparation: Preparation
    centers: Any  # an array, or one that the workers hold

    @property
    def n_limbs(self) -> int:
        return limbs_for(self.centers.dtype)

    def begin(self, backend: Backend, dtype: np.dtype) -> Any:
        return backend.load_centers(np.asarray(self.centers), dtype)

    def apply(self, backend: Backend, context: Any, block: Block) -> Any:
        return backend.step(rows_of(block, self.preparation), context, block.memo)

    def add(self, backend: Backend, total: Any, index: int, value: Any) -> Any:
        if total is None:
            return _Single(index, value)
        return backend.accumulate(self._accumulator(backend, total), index, value, self.n_limbs)

    def _accumulator(self, backend: Backend, total: Any) -> Any:
        return backend.accumulate(None, *total, self.n_limbs) if isinstance(total, _Single) else total

    def export(self, backend: Backend, total: Any) -> Accumulator:
        return backend.export(self._accumulator(backend, total))

    def rounded(self, backend: Backend, total: Any) -> Any:
        """The partial of all blocks."""
        return total.partial if isinstance(total, _Single) else backend.rounded(total)


@dataclass(frozen=True, eq=False)
class Together(Pass[list[Any]]):
    """Several passes in one read. Contexts, values, totals and results are lists in the order of ``jobs``."""

    jobs: tuple[Pass[Any], ...]

    @property
    def reads_all_rows(self) -> bool:  # type: ignore[override]
        return any(job.reads_all_rows for job in self.jobs)

    @property
    def works_on_host(self) -> bool:  # type: ignore[override]
        """Other passes may launch through their contexts, and plan for one block's value at a time."""
        return all(job.works_on_host for job in self.jobs)

    @property
    def may_need_rows(self) -> bool:
        return any(job.may_need_rows for job in self.jobs)

    def needs_rows(self, index: int) -> bool:
        return any(job.needs_rows(index) for job in self.jobs)

    def begin(self, backend: Backend, dtype: np.dtype) -> list[Any]:
        return [job.begin(backend, dtype) for job in self.jobs]

    def apply(self, backend: Backend, context: list[Any], block: Block) -> list[Any]:
        return [job.apply(backend, own, block) for job, own in zip(self.jobs, context, strict=True)]

    def add(self, backend: Backend, total: list[Any] | None, index: int, value: list[Any]) -> list[Any]:
        triples = zip(self.jobs, total or [None] * len(value), value, strict=True)
        return [job.add(backend, own, index, more) for job, own, more in triples]

    def export(self, backend: Backend, total: list[Any]) -> list[Any]:
        return [job.export(backend, own) for job, own in zip(self.jobs, total, strict=True)]

    def merge(self, total: list[Any], other: list[Any]) -> list[Any]:
        triples = zip(self.jobs, total, other, strict=True)
        return [None if own is None else job.merge(own, more) for job, own, more in triples]

    def finish(self, backend: Backend, context: list[Any], total: list[Any]) -> list[Any]:
        triples = zip(self.jobs, context, total, strict=True)
        return [None if own is None else job.finish(backend, shared, own) for job, shared, own in triples]

    def divisible(self, dtype: np.dtype) -> tuple[int, int]:
        most, sizes = zip(*(job.divisible(dtype) for job in self.jobs), strict=True)
        return min((count for count, size in zip(most, sizes, strict=True) if size), default=1), sum(sizes)

    def part(self, total: list[Any], number: int, count: int) -> list[Any]:
        return [job.part(own, number, count) for job, own in zip(self.jobs, total, strict=True)]

    def join(self, results: list[list[Any]]) -> list[Any]:
        return [job.join(list(own)) for job, *own in zip(self.jobs, *results, strict=True)]
