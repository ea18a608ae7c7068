"""Lets a pool's threads work on blocks beside a device, whose kernels only one thread launches."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from daskkm.protocols import Array, DeviceBackend, Rows
from daskkm.protocols.stopping import check_stop

_POLL_SECONDS = 0.05
_FROM_ANY_THREAD = ("upload", "release", "host_empty")


class Call(NamedTuple):
    function: Callable[[], object]
    outcome: Future

    def make(self) -> None:
        if self.outcome.set_running_or_notify_cancel():
            try:
                self.outcome.set_result(self.function())
            except BaseException as error:
                self.outcome.set_exception(error)
                if not isinstance(error, Exception):  # an interrupt is meant for this thread
                    raise


class Relay:
    """The back end as those threads see it. They post each launch, and wait for their own copies."""

    def __init__(self, backend: DeviceBackend, post: Callable[[Call], None]) -> None:
        self._backend, self._post = backend, post

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._backend, name)
        return partial(self._call, member) if callable(member) and name not in _FROM_ANY_THREAD else member

    def download(self, values: Array) -> np.ndarray:
        return self._backend.copy_out(values)

    def gather(self, rows: Rows, offsets: np.ndarray) -> np.ndarray:
        return self.download(self.pick(rows, offsets))

    def _call(self, method: Callable, *arguments: Any, **options: Any) -> Any:
        outcome: Future = Future()
        self._post(Call(partial(method, *arguments, **options), outcome))
        try:
            while not wait([outcome], _POLL_SECONDS).done:
                check_stop()
            return outcome.result()
        finally:
            if not outcome.cancel():  # the block is released next, so no launch may be under way
                wait([outcome])
            del outcome, arguments  # an error's traceback leads back here
