"""What the passes have in common."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from daskkm.protocols import Backend, Block, Pass, Preparation, Rows, center_dtype
from daskkm.protocols.passes import Footprint


def rows_of(block: Block, preparation: Preparation) -> Rows:
    return Rows(block.values, block.weights, preparation)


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


class HostPass:
    """Defaults for a pass whose values lie on the host and merge by ``+``."""

    def begin(self, backend: Backend, dtype: np.dtype) -> Any:
        return None

    def merge(self, backend: Backend, left: Any, right: Any) -> Any:
        return left + right

    def export(self, backend: Backend, value: Any) -> Any:
        return value

    def finish(self, backend: Backend, context: Any, value: Any) -> Any:
        return value


@dataclass(frozen=True, eq=False)
class Together:
    """Several passes in one read. Contexts, values and results are lists in the order of ``jobs``."""

    jobs: tuple[Pass[Any, Any], ...]

    def begin(self, backend: Backend, dtype: np.dtype) -> list[Any]:
        return [job.begin(backend, dtype) for job in self.jobs]

    def apply(self, backend: Backend, context: list[Any], block: Block) -> list[Any]:
        return [job.apply(backend, own, block) for job, own in zip(self.jobs, context, strict=True)]

    def merge(self, backend: Backend, left: list[Any], right: list[Any]) -> list[Any]:
        return [job.merge(backend, *pair) for job, *pair in zip(self.jobs, left, right, strict=True)]

    def export(self, backend: Backend, value: list[Any]) -> list[Any]:
        return [job.export(backend, own) for job, own in zip(self.jobs, value, strict=True)]

    def finish(self, backend: Backend, context: list[Any], value: list[Any]) -> list[Any]:
        return [job.finish(backend, *pair) for job, *pair in zip(self.jobs, context, value, strict=True)]

    def kept(self, results: list[Any]) -> np.ndarray | None:
        pairs = zip(self.jobs, results, strict=True)
        return next((job.kept(result) for job, result in pairs if hasattr(job, "kept")), None)
