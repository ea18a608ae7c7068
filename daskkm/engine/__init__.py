"""Runs passes over the blocks of the data, in this process or on a Dask cluster. It knows no k-means."""

from __future__ import annotations

import os
import sys
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from daskkm.engine.base import BaseEngine, Options
from daskkm.engine.blocks import RowData
from daskkm.engine.local import LocalEngine
from daskkm.engine.memory import format_size
from daskkm.engine.plan import Plan
from daskkm.engine.stats import Stats
from daskkm.errors import InputError
from daskkm.kernels.sparse import create_sparse_backend
from daskkm.protocols import Backend
from daskkm.protocols.passes import Footprint
from daskkm.protocols.rows import is_sparse, row_bytes_of

if TYPE_CHECKING:
    from distributed import Client

__all__ = ["BaseEngine", "Plan", "Stats", "current_client", "format_size", "open_engine"]

_CURRENT: Any = object()


def _is_inherited(client: Client) -> bool:
    """Whether a fork copied it from the parent, without the thread that serves it.

    Its id ends in a version 1 UUID, whose clock sequence Dask sets to the process id.
    """
    with suppress(ValueError):
        made = uuid.UUID(client.id[-36:])
        return made.version == 1 and made.clock_seq != os.getpid() % 2**14
    return False


def current_client() -> Client | None:
    """The client that Dask would use, or None. A task could deadlock on it, and a fork cannot reach it."""
    if "distributed" not in sys.modules:
        return None
    from distributed import Client, get_worker

    with suppress(ValueError):
        get_worker()
        return None
    try:
        client = Client.current()
    except ValueError:
        return None
    return None if _is_inherited(client) else client


def open_engine(
    values: RowData,
    weights: RowData = None,
    *,
    backend: str = "auto",
    footprints: Sequence[Footprint] = (),
    client: Client | None = _CURRENT,
    memory_limit: int | str | None = None,
    transient: bool = False,
    reads_once: bool = False,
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
    reads_once
        Only one pass will run, so no block is cached.

    The arguments with an underscore replace what would be chosen, for tests and benchmarks.
    """
    if isinstance(memory_limit, str):
        from dask.utils import parse_bytes

        memory_limit = parse_bytes(memory_limit)
    if is_sparse(values) and _backend_factory is None:
        _backend_factory = partial(create_sparse_backend, backend, row_bytes_of(values))
    replaced = _backend_factory, _device_cache_bytes, _host_cache_bytes, _threads
    options = Options(backend, tuple(footprints), memory_limit, transient, reads_once, *replaced)
    if client is _CURRENT:
        client = current_client()
    if client is None:
        return LocalEngine(values, weights, options)
    if client.asynchronous:
        raise InputError(
            "daskkm waits for its results, which would block an asynchronous Client; "
            "use a Client without asynchronous=True, or call daskkm through asyncio.to_thread"
        )
    from daskkm.engine.cluster.client import DistributedEngine

    return DistributedEngine(values, weights, options, client)
