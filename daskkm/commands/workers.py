"""What a command computes on: a cluster, or its own threads."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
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


class Workers(ExitStack):
    """What the jobs of one call share. A cluster starts when the first of them needs it."""

    def __init__(
        self, backend: str, client: Client | None = None, config: ClusterConfig | None = None
    ) -> None:
        super().__init__()
        self.backend, self._client, self._config = backend, client, config
        self._is_started = client is not None

    @classmethod
    def asked_for(cls, placement: Placement) -> Workers:
        config = checked_cluster(placement)
        return cls("cpu" if config is None else placement.backend, config=config)

    @contextmanager
    def serving(self, console: Console, on_compiling: Callable[[bool], object]) -> Iterator[Client | None]:
        """For one job. If it fails, the workers stop before anything is cleared up under them."""
        self._on_compiling = on_compiling
        if not self._is_started:
            workers = started_workers(self._config, console, lambda state: self._on_compiling(state))
            self._client, self._is_started = self.enter_context(workers), True
        try:
            yield self._client
        except BaseException:
            self.close()
            raise
