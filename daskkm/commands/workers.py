"""The cluster that a command runs on."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console

from daskkm.cluster import ClusterConfig, describe_cluster, start_cluster
from daskkm.job import Placement
from daskkm.kernels import resolve_backend


def checked_cluster(placement: Placement) -> ClusterConfig:
    """The cluster to start. A missing GPU is refused now if the workers would be on this machine."""
    config = placement.cluster_config()
    if placement.backend == "cuda" and config.kind in ("auto", "local", "local-cuda"):
        resolve_backend("cuda")
    return config


@contextmanager
def started_workers(config: ClusterConfig, console: Console) -> Iterator[Any]:
    with start_cluster(config) as client:
        console.print(describe_cluster(client))
        yield client
