"""What a command computes on: a cluster, or its own threads."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich.console import Console

from daskkm.cluster import ClusterConfig, describe_cluster, start_cluster
from daskkm.gpus import count_usable_gpus, why_no_gpu_workers
from daskkm.job import Placement
from daskkm.kernels import resolve_backend

if TYPE_CHECKING:
    from distributed import Client


def checked_cluster(placement: Placement) -> ClusterConfig | None:
    """The cluster to start, if any. A missing GPU is refused now if the workers would be on this machine."""
    if not placement.asks_for_workers and (
        placement.backend == "cpu" or (placement.backend == "auto" and not count_usable_gpus())
    ):
        return None
    config = placement.cluster_config()
    if placement.backend == "cuda" and config.kind in ("auto", "local", "local-cuda"):
        resolve_backend("cuda")
    return config


@contextmanager
def started_workers(
    config: ClusterConfig | None, console: Console, on_compiling: Callable[[bool], object]
) -> Iterator[Client | None]:
    if config is None:
        from daskkm.kernels.cpu.compiling import watching_compiler

        with watching_compiler(on_compiling):
            yield None
        return
    with start_cluster(config) as client:
        console.print(describe_cluster(client))
        if config.kind == "local" or (config.kind == "auto" and why_no_gpu_workers()):
            from daskkm.commands.compiling import follow_compilers

            follow_compilers(client, on_compiling)
        yield client
