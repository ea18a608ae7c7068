"""Runs passes over the blocks of the data, in this process or on a Dask cluster. It knows no k-means."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

from daskkm.engine.base import BaseEngine, Options
from daskkm.engine.local import LocalEngine
from daskkm.engine.memory import format_size
from daskkm.engine.plan import Plan
from daskkm.engine.stats import Stats
from daskkm.protocols import Backend
from daskkm.protocols.passes import Footprint

__all__ = ["BaseEngine", "Plan", "Stats", "current_client", "format_size", "open_engine"]

_CURRENT: Any = object()


def current_client() -> Any:
    """The client that Dask would use, or None. Inside a task it is None: waiting there can deadlock."""
    if "distributed" not in sys.modules:
        return None
    from distributed import Client
    from distributed.worker import thread_state

    try:
        client = Client.current()
    except ValueError:
        return None
    return None if hasattr(thread_state, "key") or client.asynchronous else client


def open_engine(
    values: Any,
    weights: Any = None,
    *,
    backend: str = "auto",
    footprints: Sequence[Footprint] = (),
    client: Any = _CURRENT,
    memory_limit: int | str | None = None,
    transient: bool = False,
    _backend_factory: Callable[[], Backend] | None = None,
    _device_cache_bytes: int | None = None,
    _host_cache_bytes: int | None = None,
    _threads: int | None = None,
) -> BaseEngine:
    """Plan a job, or refuse it with ``InputError`` if it cannot fit. Use the result in a ``with`` block.

    Parameters
    ----------
    values, weights
        Each a ``Source`` or a Dask array.
    footprints
        The memory of each kind of pass that will run.
    client
        By default the current ``distributed.Client``. With None, passes run in this process.
    memory_limit
        Of this process, or of each worker whose own limit is higher.
    transient
        Passes will prepare a copy of each block, so blocks must be small even if the rows are on the device.

    The arguments with an underscore replace what would be chosen, for tests and benchmarks.
    """
    if isinstance(memory_limit, str):
        from dask.utils import parse_bytes

        memory_limit = parse_bytes(memory_limit)
    replaced = _backend_factory, _device_cache_bytes, _host_cache_bytes, _threads
    options = Options(backend, tuple(footprints), memory_limit, transient, *replaced)
    if client is _CURRENT:
        client = current_client()
    if client is None:
        return LocalEngine(values, weights, options)
    from daskkm.engine.cluster.client import DistributedEngine

    return DistributedEngine(values, weights, options, client)
