"""The one place that decides whether a failed read or request means absent, retry or fail."""

from __future__ import annotations

import enum
import errno
import ftplib
import random
import threading
import time
import zipfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from typing import TypeVar

from daskkm.errors import InputError

RETRY_DELAYS = (0.05, 0.1, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0)  # seconds; the last serves for any further retry
_MOST_TIMEOUTS = 3
_LONGEST_RETRY_AFTER = 60
_POLL_SECONDS = 0.1
_LASTING_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EINVAL, errno.ENAMETOOLONG, errno.ELOOP)
_LASTING = (
    PermissionError,
    FileExistsError,
    IsADirectoryError,
    ValueError,
    TypeError,
    ImportError,
    NotImplementedError,
    ftplib.error_perm,
    zipfile.BadZipFile,
)

Item = TypeVar("Item")
Result = TypeVar("Result")

# Requests are made far below those who count and stop them, so both hooks travel in the context.
_on_retry: ContextVar[Callable[[], None] | None] = ContextVar("on_retry", default=None)
_stops: ContextVar[tuple[threading.Event, ...]] = ContextVar("stops", default=())


class Verdict(enum.Enum):
    ABSENT = enum.auto()
    RETRY = enum.auto()
    FAIL = enum.auto()


class RequestError(ConnectionError):
    """A request that has failed for good: it cannot succeed, or has had all its retries."""


class ForbiddenError(PermissionError):
    """Status 403, which some servers also give for a key that does not exist."""


class NoAnswerError(TimeoutError):
    """A request ran into its time limit."""


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def status_of(error: BaseException) -> int | None:
    """The HTTP status behind an error, wherever its client library keeps it."""
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        for status in (
            getattr(cause, "status", None),  # aiohttp
            getattr(cause, "status_code", None),  # Azure
            getattr(response, "status_code", None),  # requests and httpx
            isinstance(response, dict) and response.get("ResponseMetadata", {}).get("HTTPStatusCode"),
            type(cause).__name__ == "HttpError" and getattr(cause, "code", None),  # gcsfs
            type(cause) is OSError and str(cause).startswith("Forbidden") and 403,  # gcsfs again
        ):
            if isinstance(status, int) and 400 <= status < 600:
                return status
    return None


def judge(error: Exception) -> Verdict:
    """fsspec reports many a failure as a missing file, so the causes count before the error's own type."""
    if isinstance(error, RequestError | InputError | MemoryError):
        return Verdict.FAIL
    if isinstance(error, TimeoutError):
        return Verdict.RETRY
    if status := status_of(error):
        if status in (404, 410):
            return Verdict.ABSENT
        return (
            Verdict.RETRY if status in (408, 425, 429) or (status >= 500 and status != 501) else Verdict.FAIL
        )
    for cause in _causes(error):
        if isinstance(cause, FileNotFoundError | NotADirectoryError):
            continue
        if isinstance(cause, OSError) and cause.errno == errno.ENOENT:
            return Verdict.ABSENT
        if isinstance(cause, OSError | EOFError | ftplib.error_temp) or "aiohttp" in type(cause).__module__:
            is_lasting = isinstance(cause, _LASTING) or getattr(cause, "errno", None) in _LASTING_ERRNOS
            return Verdict.FAIL if is_lasting else Verdict.RETRY
    if any(isinstance(cause, FileNotFoundError | NotADirectoryError) for cause in _causes(error)):
        return Verdict.ABSENT
    is_lasting = isinstance(error, _LASTING) or "Credentials" in type(error).__name__
    return Verdict.FAIL if is_lasting else Verdict.RETRY


def retrying(
    attempt: Callable[[], Result], retries: int | None = None, caught: type[Exception] = OSError
) -> Result:
    """Repeat the attempt while its failure may pass."""
    retries = len(RETRY_DELAYS) if retries is None else retries
    failures = timeouts = 0
    while True:
        _check_stops()
        try:
            return attempt()
        except caught as error:
            if judge(error) is not Verdict.RETRY:
                raise
            failures += 1
            timeouts += isinstance(error, NoAnswerError)
            if failures > retries or timeouts >= _MOST_TIMEOUTS:
                error.add_note(f"It failed {failures} time(s).")
                raise
            # Jitter keeps the requests that one rate limit refused from coming back together.
            delay = RETRY_DELAYS[min(failures, len(RETRY_DELAYS)) - 1] * random.SystemRandom().uniform(0.5, 1)
            delay = max(delay, _retry_after(error))
        if on_retry := _on_retry.get():
            on_retry()
        _wait(Future(), delay)


def with_retries(
    read: Callable[[], Result],
    on_retry: Callable[[], None] | None = None,
    stop: threading.Event | None = None,
) -> Result:
    """A whole read, repeated after an ``OSError`` that may pass. Remote requests have had their own retries.

    ``on_retry`` hears of those too, and ``stop`` ends any waiting with a ``RequestError``.
    """
    with _holding(_on_retry, on_retry or _on_retry.get()), _stopped_by(stop):
        return retrying(read)


def within(seconds: float, call: Callable[[], Result]) -> Result:
    """The call's result, from a thread that is left behind if it takes longer."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="daskkm-request", daemon=True).start()
    if not _wait(future, seconds):
        raise NoAnswerError(f"no answer within {seconds:g} s, the limit in daskkm.request-timeout")
    return future.result()


def for_each(function: Callable[[Item], Result], items: Sequence[Item], threads: int) -> list[Result]:
    """The function's results in order, from threads that end with the call. A failure stops the rest."""
    if min(threads, len(items)) <= 1:
        return [function(item) for item in items]
    stop = threading.Event()
    with _stopped_by(stop), ThreadPoolExecutor(threads, thread_name_prefix="daskkm-fetch") as pool:
        context = copy_context()
        try:
            return list(pool.map(lambda item: context.copy().run(function, item), items))
        finally:
            stop.set()


def _retry_after(error: BaseException) -> float:
    asked = [str((getattr(cause, "headers", None) or {}).get("Retry-After")) for cause in _causes(error)]
    return min(_LONGEST_RETRY_AFTER, max((int(text) for text in asked if text.isdecimal()), default=0))


def _wait(future: Future[Result], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not future.done() and (left := deadline - time.monotonic()) > 0:
        _check_stops()
        wait([future], min(left, _POLL_SECONDS))
    return future.done()


def _check_stops() -> None:
    if any(stop.is_set() for stop in _stops.get()):
        raise RequestError("the read was stopped")


@contextmanager
def _stopped_by(stop: threading.Event | None) -> Iterator[None]:
    with _holding(_stops, (*_stops.get(), stop) if stop else _stops.get()):
        yield


@contextmanager
def _holding(variable: ContextVar[Item], value: Item) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
