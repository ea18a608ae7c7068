"""While Numba compiles: telling that it does, sharing its work between processes, and holding signals."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from numba.core import event

# A process that was frozen while compiling must not hold up the others for ever.
_PATIENCE_SECONDS = 120


class _Outermost(event.Listener):
    """Calls back with True as the first of several nested or concurrent events starts, and False after."""

    def __init__(self, callback: Callable[[bool], object]) -> None:
        self._callback = callback
        self._lock = threading.Lock()
        self._depth = 0

    def on_start(self, _: event.Event) -> None:
        with self._lock:
            self._depth += 1
            if self._depth == 1:
                self._callback(True)

    def on_end(self, _: event.Event) -> None:
        with self._lock:
            self._depth -= 1
            if self._depth == 0:
                self._callback(False)


def watching_compiler(on_compiling: Callable[[bool], object]) -> AbstractContextManager[object]:
    """Tell when compiling starts and ends. Loading a kernel from the disk cache does not count."""
    return event.install_listener("numba:compile", _Outermost(on_compiling))


@contextmanager
def compiling_in_turn() -> Iterator[None]:
    """Extend Numba's compiler lock to the other processes that do the same.

    Numba looks in its disk cache while it holds that lock, so a process that waited finds the kernel there.
    """
    import fcntl

    with open(__file__, "rb") as file:

        def hold(wanted: bool) -> None:
            deadline = time.monotonic() + _PATIENCE_SECONDS
            with suppress(OSError):  # on a file system without locks, each process compiles for itself
                while time.monotonic() < deadline:
                    try:
                        return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB if wanted else fcntl.LOCK_UN)
                    except BlockingIOError:
                        time.sleep(0.01)

        with event.install_listener("numba:compiler_lock", _Outermost(hold)):
            yield


@contextmanager
def holding_signals() -> Iterator[None]:
    """Put off Ctrl-C until the end. LLVM calls back into Python, and loses an exception there, or crashes."""
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [
        each for each in (signal.SIGINT, signal.SIGTERM) if is_main and callable(signal.getsignal(each))
    ]
    held: list[int] = []
    handlers = {each: signal.signal(each, lambda number, _: held.append(number)) for each in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if held:
            signal.raise_signal(held[0])
