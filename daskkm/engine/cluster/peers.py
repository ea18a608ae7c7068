"""Calls from one Dask process to another, over Dask's own connections.

They need no task slot, so a worker answers also while it computes, and the scheduler sees none of them.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import pickle
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import Context
from typing import Any, TypeVar

from distributed.core import Server, Status
from distributed.protocol import to_serialize

from daskkm.engine.cluster.parcels import Parcel
from daskkm.errors import ClusterError
from daskkm.protocols.stopping import check_stop

OPERATION = "daskkm"
_POLL_SECONDS = 0.25

Answer = TypeVar("Answer")


class WorkLost(ClusterError):
    """A worker, or data that it held, is gone. The work can be given out again."""

    def __str__(self) -> str:
        return "the connection to a worker or to the scheduler was lost"


def serve(server: Server) -> None:
    server.handlers[OPERATION] = _answer


async def _answer(call: bytes) -> dict[str, Any]:
    function, arguments = pickle.loads(call)
    try:
        parcel = Parcel.of(await function(*arguments))
    except WorkLost:
        return {}
    return {"header": parcel.header, "buffers": list(map(to_serialize, parcel.buffers))}


async def ask(
    send: Callable[..., Awaitable[Any]], function: Callable[..., Awaitable], *arguments: Any
) -> Parcel:
    """The answer of a module's coroutine function, from the process that ``send`` reaches."""
    try:
        reply = await send(call=pickle.dumps((function, arguments)))
    except OSError as error:
        raise WorkLost from error
    if not reply:
        raise WorkLost
    return Parcel(reply["header"], list(reply["buffers"]))


def on_loop(server: Any, coroutine: Coroutine[Any, Any, Answer], stoppable: bool = True) -> Answer:
    """Wait in a task's thread for a coroutine on the worker's event loop."""
    # In a context of its own: a pooled connection would keep the task's, and with it the whole job.
    pending = Context().run(asyncio.run_coroutine_threadsafe, coroutine, server.loop.asyncio_loop)
    try:
        while not concurrent.futures.wait([pending], _POLL_SECONDS).done:
            if stoppable:
                check_stop()
            if server.status == Status.closed:
                raise WorkLost
        return pending.result()
    except concurrent.futures.CancelledError:  # the worker is closing
        raise WorkLost from None
    finally:
        pending.cancel()
