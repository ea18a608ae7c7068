"""Lets long computations end early once nobody waits for their result."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_conditions: ContextVar[tuple[Callable[[], bool], ...]] = ContextVar("stop_conditions", default=())


class Abandoned(Exception):
    """Nobody waits for this work any more."""


def check_stop() -> None:
    """Raise ``Abandoned`` if the engine has given up the pass. Long loops call this every second or so."""
    if any(is_met() for is_met in _conditions.get()):
        raise Abandoned


@contextmanager
def stopping_when(condition: Callable[[], bool]) -> Iterator[None]:
    token = _conditions.set((*_conditions.get(), condition))
    try:
        yield
    finally:
        _conditions.reset(token)
