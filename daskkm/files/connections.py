"""Requests to fsspec file systems, with a time limit, retries, and errors that hold no credentials."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, TypeVar

from daskkm.errors import InputError
from daskkm.files.damage import one_line
from daskkm.files.failures import ForbiddenError, RequestError, Verdict, judge, retrying, status_of, within
from daskkm.files.urls import Url, is_web, redact, scrub

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

REMOTE_REQUESTS = 16
"""Requests that one read has in flight, to hide an object store's latency."""

SMALL_REQUESTS = 64
"""The same for headers and footers, which take no memory to speak of."""

_DEFAULT_TIMEOUT = 300.0
_S3_CONNECTIONS = 64  # botocore's 10 would queue the requests
_S3_READ_AHEAD = 5 * 2**20  # for a zip file on S3, where s3fs would read 50 MB at each seek
_EXTRAS = {"s3": "s3", "s3a": "s3", "http": "http", "https": "http"}

Result = TypeVar("Result")


class Connections:
    """The file systems behind one location and all that derive from it. They pickle closed.

    The limits are taken from Dask's configuration once, so that workers keep to the client's.
    """

    def __init__(self, options: Mapping[str, Any], limits: tuple[float | None, int | None] | None = None):
        self.options = dict(options)
        self.timeout, self._retries = limits or _configured_limits()
        self._shared: dict[int, AbstractFileSystem] = {}
        self._idle: dict[int, list[AbstractFileSystem]] = {}
        self._turn = threading.Lock()

    def __reduce__(self) -> tuple[object, ...]:
        return Connections, (self.options, (self.timeout, self._retries))

    def request(
        self, url: Url, call: Callable[[AbstractFileSystem, str], Result], patience: float = 1
    ) -> Result:
        """What the call makes of the file system and the path in it, given ``patience`` time limits."""

        def run() -> Result:
            with self._lend(url) as (fs, path):
                return call(fs, path)

        def attempt() -> Result:
            # A cache would show a second thread the file that the first is still downloading.
            with self._turn if url.cache or url.container else nullcontext():
                return within(patience * (self.timeout or _DEFAULT_TIMEOUT), run)

        return self._settle(str(url), attempt)

    def _settle(self, subject: str, attempt: Callable[[], Result]) -> Result:
        try:
            return retrying(attempt, self._retries, Exception)
        except (InputError, MemoryError):
            raise
        except Exception as error:
            raise self._final(subject, error) from None

    @contextmanager
    def streaming(self, url: Url) -> Iterator[tuple[AbstractFileSystem, str]]:
        """The file system and the path, for a write that cannot be repeated or given a time limit."""
        try:
            with self._lend(url) as lent:
                yield lent
        except (InputError, MemoryError):
            raise
        except Exception as error:
            raise self._final(str(url), error) from None

    @contextmanager
    def _lend(self, url: Url) -> Iterator[tuple[AbstractFileSystem, str]]:
        """An asynchronous file system serves all threads. Any other is lent to one request at a time."""
        from fsspec.core import strip_protocol

        pid = os.getpid()  # a forked child must not share its parent's sockets
        idle = self._idle.setdefault(pid, [])
        try:
            fs = self._shared.get(pid) or idle.pop()
        except IndexError:
            fs = self._connect(url)
        if fs.async_impl:
            self._shared[pid], idle = fs, []
        try:
            yield fs, strip_protocol(url.address + url.query)
        except Exception as error:
            if judge(error) is not Verdict.RETRY:  # otherwise its connection may be broken
                idle.append(fs)
            raise
        idle.append(fs)

    def _connect(self, url: Url) -> AbstractFileSystem:
        from fsspec import get_filesystem_class, url_to_fs

        try:
            classes = [get_filesystem_class(protocol) for protocol in url.protocols]
        except (ImportError, ValueError) as error:
            extra = next((_EXTRAS[each] for each in url.protocols if each in _EXTRAS), None)
            remedy = f'; pip install "daskkm[{extra}]"' if extra and isinstance(error, ImportError) else ""
            raise InputError(f"cannot open {redact(str(url))}: {one_line(error)}{remedy}") from None
        # Options that name no protocol belong to the first link of the chain.
        nested = {name: self.options.get(name, {}) for name in url.protocols}
        first = {name: value for name, value in self.options.items() if name not in nested}
        if url.cache:
            first["skip_instance_cache"] = True
        else:
            nested[url.protocols[0]] = {**nested[url.protocols[0]], **first}
            first = {}
        for name, kind in zip(url.protocols, classes, strict=True):
            nested[name] = self._with_defaults(name, nested[name], url)
            nested[name].setdefault("skip_instance_cache", not kind.async_impl or name == "reference")
        return url_to_fs(str(url), **first, **nested)[0]

    def _with_defaults(self, protocol: str, given: Mapping[str, Any], url: Url) -> dict[str, Any]:
        options = dict(given)
        if protocol != "reference":  # whose cache of listings is its only index
            options["use_listings_cache"] = False  # a cached listing would hide a change of the store
        if protocol in ("s3", "s3a"):
            given_config = options.get("config_kwargs") or {}
            options["config_kwargs"] = {"max_pool_connections": _S3_CONNECTIONS, **given_config}
            if url.container:
                options.setdefault("default_block_size", _S3_READ_AHEAD)
        if is_web(f"{protocol}://"):
            from aiohttp import ClientTimeout

            # This closes the connection of a request that was left behind.
            timeout = ClientTimeout(total=(self.timeout or _DEFAULT_TIMEOUT) + 1, sock_connect=30)
            options["client_kwargs"] = {"timeout": timeout, **(options.get("client_kwargs") or {})}
        return options

    def uncached(self, url: Url) -> Connections:
        """Those for the same URL without its cache, whose own options the store would not know."""
        options = {name: value for name, value in self.options.items() if name in url.protocols}
        return Connections(options, (self.timeout, self._retries))

    def _final(self, subject: str, error: Exception) -> OSError:
        status, verdict = status_of(error), judge(error)
        kind: type[OSError] = RequestError
        if verdict is Verdict.ABSENT:
            kind = FileNotFoundError
        elif status == 403:
            kind = ForbiddenError
        elif status == 401 or isinstance(error, PermissionError):
            kind = PermissionError
        # Where fsspec only repeats the path, the cause says what happened.
        shown = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
        reason = scrub(one_line(shown), subject, self.options)
        notes = "".join(f" ({note.rstrip('.').lower()})" for note in getattr(error, "__notes__", ()))
        return kind(f"{redact(subject)}: {reason}{notes}")


def _configured_limits() -> tuple[float | None, int | None]:
    import dask.config
    from dask.utils import parse_timedelta

    timeout = dask.config.get("daskkm.request-timeout", None)
    retries = dask.config.get("daskkm.request-retries", None)
    try:
        seconds = None if timeout is None else float(parse_timedelta(timeout))
    except (ValueError, KeyError, TypeError, IndexError):
        seconds = 0
    if seconds is not None and not 0 < seconds < float("inf"):
        raise InputError(f"daskkm.request-timeout must be a time above zero, such as 60s, not {timeout!r}")
    if retries is not None and (not isinstance(retries, int) or retries < 0):
        raise InputError(f"daskkm.request-retries must be a whole number, zero or more, not {retries!r}")
    return seconds, retries
