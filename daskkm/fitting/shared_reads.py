"""Runs several fits side by side so that they share each read of the data."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

import numpy as np

from daskkm.engine import BaseEngine
from daskkm.passes.base import Together
from daskkm.protocols import Backend, Block, Memo, Outcome, Pass

Result = TypeVar("Result")
PassListener = Callable[[BaseEngine, int], object]
"""Hears, before each pass, which engine runs it and how many fits are unfinished."""


@dataclass(frozen=True)
class _PrefixedMemo:
    memo: Memo
    prefix: str

    def get(self, key: str) -> Any:
        return self.memo.get(self.prefix + key)

    def fits(self, key: str, nbytes: int) -> bool:
        return self.memo.fits(self.prefix + key, nbytes)

    def keep(self, key: str, value: object, nbytes: int) -> bool:
        return self.memo.keep(self.prefix + key, value, nbytes)

    def drop(self, key: str) -> None:
        self.memo.drop(self.prefix + key)


@dataclass(frozen=True, eq=False)
class _SharedPass(Together):
    """Passes of different fits, each of which sees only its own memos."""

    names: tuple[int, ...]

    def apply(self, backend: Backend, context: list[Any], block: Block) -> list[Any]:
        return [
            job.apply(backend, own, replace(block, memo=_PrefixedMemo(block.memo, f"{name}/")))
            for name, job, own in zip(self.names, self.jobs, context, strict=True)
        ]


@dataclass(frozen=True, eq=False)
class _Request:
    engine: BaseEngine
    job: Pass[Any]
    blocks: tuple[int, ...] | None
    outcome: Future[Any]


class _EngineProxy:
    """An engine as one fit sees it: ``reduce`` waits for the other fits."""

    def __init__(self, engine: BaseEngine, submit: Callable[[_Request], None]) -> None:
        self._engine, self._submit = engine, submit

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def reduce(self, job: Pass[Outcome], blocks: np.ndarray | None = None) -> Outcome:
        request = _Request(self._engine, job, None if blocks is None else tuple(blocks.tolist()), Future())
        self._submit(request)
        return request.outcome.result()


class SharedReads:
    """Each fit runs in a thread. Once all of them wait for a pass, the calling thread runs those as one.

    Each fit keeps totals of its own, so its result has the bits of a fit alone.
    """

    def __init__(self, engine: BaseEngine) -> None:
        self._engine = engine
        self._changed = threading.Condition()
        self._waiting: dict[int, _Request] = {}
        self._stopped: BaseException | None = None

    def proxy(self, name: int, engine: BaseEngine) -> BaseEngine:
        """What the fit ``name`` must use in place of the shared engine, or of a sample's."""

        def submit(request: _Request) -> None:
            with self._changed:
                if self._stopped is not None:
                    raise self._stopped
                self._waiting[name] = request
                self._changed.notify()

        return cast(BaseEngine, _EngineProxy(engine, submit))

    def run(self, fits: Mapping[int, Callable[[], Result]], on_pass: PassListener) -> dict[int, Result]:
        """The result of each fit. One failure stops all."""
        with ThreadPoolExecutor(len(fits), thread_name_prefix="daskkm-fit") as pool:
            try:
                futures = {name: pool.submit(fit) for name, fit in fits.items()}
                for future in futures.values():
                    future.add_done_callback(self._notify)
                while self._wait_for_all(list(futures.values())):
                    self._run_pass(on_pass)
            except BaseException as error:
                self._stop(error)
                raise
        return {name: future.result() for name, future in futures.items()}

    def _notify(self, _: object) -> None:
        with self._changed:
            self._changed.notify()

    def _wait_for_all(self, futures: list[Future[Result]]) -> int:
        """Until each fit has ended or asked for a pass. Returns how many have asked."""
        with self._changed:
            self._changed.wait_for(
                lambda: len(self._waiting) + sum(map(Future.done, futures)) == len(futures)
            )
        for future in filter(Future.done, futures):
            future.result()
        return len(self._waiting)

    def _run_pass(self, on_pass: PassListener) -> None:
        # Passes over a sample or a few blocks go first, so that their fits can join the next full read.
        first = min(
            (request for _, request in sorted(self._waiting.items())),
            key=lambda request: request.engine is self._engine and request.blocks is None,
        )
        group = {
            name: request
            for name, request in sorted(self._waiting.items())
            if request.engine is first.engine and request.blocks == first.blocks
        }
        on_pass(first.engine, len(self._waiting))
        together = _SharedPass(tuple(request.job for request in group.values()), tuple(group))
        outcomes = first.engine.reduce(together, None if first.blocks is None else np.array(first.blocks))
        with self._changed:
            for name, outcome in zip(group, outcomes, strict=True):
                self._waiting.pop(name).outcome.set_result(outcome)

    def _stop(self, error: BaseException) -> None:
        """Make each fit fail with the error, so that it saves its checkpoint if it should."""
        with self._changed:
            self._stopped = error
            for request in self._waiting.values():
                request.outcome.set_exception(error)
