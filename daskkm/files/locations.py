"""A local path or a URL with its credentials, and the few file operations that storage needs."""

from __future__ import annotations

import io
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import IO, Any, NamedTuple, TypeAlias
from urllib.parse import unquote

import numpy as np

from daskkm.errors import InputError
from daskkm.files.damage import one_line

Allocate: TypeAlias = Callable[[int], np.ndarray]
"""Gives a byte buffer of the length asked for."""

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+(://|::)")
# A secret key may hold slashes, so after "name:" the user info runs to the last @.
_USER_INFO = re.compile(r"(?<=://)(?:[^\s/:@]*:(?!\d+/|//)\S*|[^\s/]*)@")
_QUERY = re.compile(r"(://[^\s?]*)\?([^\s'\"]*=[^\s'\"]*)")
_SHORTEST_SECRET = 4
_TEMPORARY = ".daskkm-writing-"


def redact(text: str) -> str:
    """The text without the user info and query of any URL in it."""
    return _QUERY.sub(r"\1", _USER_INFO.sub("", text))


class Entry(NamedTuple):
    """A file in a listing."""

    key: str  # relative to the folder, with forward slashes
    size: int
    stamp: str  # changes when the file is written


class Location:
    """Where a file or folder is. Its text, and the errors it raises, hold no credentials."""

    def __init__(self, path: PathLike, storage_options: Mapping[str, Any] | None = None) -> None:
        if isinstance(path, Location):
            self.path: str = path.path
            self.is_local: bool = path.is_local
            self.options: dict[str, Any] = dict(storage_options or path.options)
            return
        text = os.fspath(path)
        if not text:
            raise InputError("the path is empty")
        if text.startswith("file://"):
            text = text.removeprefix("file://")
            text = text if os.path.exists(text) else unquote(text)
        self.is_local = not _URL.match(text)
        self.path = os.path.abspath(os.path.expanduser(text)) if self.is_local else text.rstrip("/")
        self.options = dict(storage_options or {})

    def __truediv__(self, key: str) -> Location:
        child = Location(self)
        if key:
            head, *chain = [self.path] if self.is_local else self.path.split("::")
            head, mark, query = head.partition("?") if self.is_http else (head, "", "")
            child.path = "::".join([f"{head.removesuffix('/')}/{key}{mark}{query}", *chain])
        return child

    def __str__(self) -> str:
        return self.path if self.is_local else redact(self.path)

    def __repr__(self) -> str:
        return f"Location({str(self)!r})"

    @property
    def is_http(self) -> bool:
        """Whether this is a web address, where folders cannot be listed."""
        return self.path.startswith(("http://", "https://"))

    @property
    def name(self) -> str:
        return os.path.basename(str(self))

    @property
    def parent(self) -> Location:
        return Location(os.path.dirname(self.path), self.options)

    def resolved(self) -> str:
        """One spelling for all the ways to name this place, ending in a slash."""
        if self.is_local:
            return os.path.join(os.path.realpath(self.path), "")
        with self.filesystem() as (fs, path):
            return fs.unstrip_protocol(path).rstrip("/") + "/"

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Turn whatever a remote file system raises into an ``OSError`` without credentials."""
        try:
            yield
        except (InputError, MemoryError):
            raise
        except Exception as error:
            if self.is_local:
                raise
            # The web file system reports every failure as a missing file, caused by the real one.
            unreachable = self.is_http and getattr(error.__cause__, "status", 404) >= 500
            kept = isinstance(error, FileNotFoundError | PermissionError) and not unreachable
            kind = type(error) if kept else ConnectionError
            raise kind(f"{self}: {self.scrub(error)}") from None

    def scrub(self, error: BaseException) -> str:
        """The error as one line, without this location's credentials."""
        text = one_line(error)
        if self.is_local:
            return text
        text = redact(text)
        in_url = _USER_INFO.findall(self.path) + [query for _, query in _QUERY.findall(self.path)]
        secrets = [*_texts_in(self.options), *re.split("[:/@&]", "&".join(in_url))]
        for secret in sorted(secrets, key=len, reverse=True):
            if len(secret) >= _SHORTEST_SECRET and "://" not in secret:
                text = text.replace(secret, "***")
        return text

    @contextmanager
    def filesystem(self) -> Iterator[tuple[Any, str]]:
        """The fsspec file system and the path in it, under ``guard``."""
        from fsspec import url_to_fs

        try:
            # A cached listing would hide a change of the store.
            fs, path = url_to_fs(self.path, **{**self.options, "use_listings_cache": False})
        except ImportError as error:
            if self.path.startswith(("s3://", "s3a://")):
                raise InputError(f'{self} needs s3fs: pip install "daskkm[s3]"') from None
            raise InputError(f"cannot open {self}: {self.scrub(error)}") from None
        except (ValueError, TypeError) as error:
            raise InputError(f"cannot open {self}: {self.scrub(error)}") from None
        with self.guard():
            yield fs, path

    def exists(self) -> bool:
        if self.is_local:
            return os.path.exists(self.path)
        with self.filesystem() as (fs, path):
            return bool(fs.exists(path))

    def stat(self) -> Entry | None:
        """The file here, or None if there is none or it is a folder."""
        if self.is_local:
            return _local_entry(self.name, os.stat(self.path)) if os.path.isfile(self.path) else None
        with suppress(FileNotFoundError), self.filesystem() as (fs, path):
            info = fs.info(path)
            return _remote_entry(self.name, info) if info["type"] == "file" else None
        return None

    def names(self) -> list[str]:
        """What lies directly in this folder; nothing if there is no such folder."""
        with suppress(FileNotFoundError, NotADirectoryError):
            if self.is_local:
                return sorted(os.listdir(self.path))
            with self.filesystem() as (fs, path):
                found = {entry.strip("/") for entry in fs.ls(path, detail=False)} - {path.strip("/")}
                return sorted(entry.rpartition("/")[2] for entry in found)
        return []

    def listing(self, depth: int | None = None) -> Iterator[Entry]:
        """The files below this folder, in no order, at most ``depth`` levels down."""
        if self.is_local:
            yield from _walk(self.path, "", depth)
            return
        with self.filesystem() as (fs, path):
            found = fs.find(path, maxdepth=depth, detail=True)
        for name, info in found.items():
            key = name.lstrip("/").removeprefix(path.strip("/")).lstrip("/")
            if key and info["type"] == "file" and not key.endswith("/"):
                yield _remote_entry(key, info)

    def fetch(
        self, key: str = "", start: int = 0, length: int | None = None, allocate: Allocate | None = None
    ) -> np.ndarray:
        """Bytes of a file in this folder, fewer than ``length`` if it ends first.

        A negative ``start`` counts from the end. Only a local file is read into ``allocate``'s buffer.
        """
        if not self.is_local:
            with (self / key).filesystem() as (fs, path):
                end = None if length is None or start < 0 else start + length
                return np.frombuffer(fs.cat_file(path, start=start or None, end=end), np.uint8)
        with open(f"{self.path}/{key}" if key else self.path, "rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            start = min(size, start) if start >= 0 else max(0, size + start)
            length = size - start if length is None else min(length, size - start)
            buffer = np.empty(length, np.uint8) if allocate is None else allocate(length)
            file.seek(start)
            filled = 0
            while filled < length and (count := file.readinto(buffer.data[filled:])):
                filled += count
        return buffer[:filled]

    def read_bytes(self) -> bytes:
        return self.fetch().tobytes()

    def open(self, size: int) -> IO[bytes]:
        """A seekable reader of a file of known size, for libraries that want one."""
        if self.is_local:
            return open(self.path, "rb")
        return io.BufferedReader(_RangeReader(self, size))

    def make_folder(self) -> None:
        if self.is_local:
            os.makedirs(self.path, exist_ok=True)
            return
        with self.filesystem() as (fs, path):
            # An object store has no folders, and fsspec would create a mistyped bucket.
            if not fs.async_impl:
                fs.makedirs(path, exist_ok=True)

    def remove(self) -> None:
        """Delete the file or the whole folder, if there is one. A link goes, and its target stays."""
        with suppress(FileNotFoundError):
            if not self.is_local:
                with self.filesystem() as (fs, path):
                    for name in fs.find(path):  # one by one, since rm takes brackets for a pattern
                        fs.rm_file(name)
                    if not fs.async_impl and fs.exists(path):
                        fs.rm(path, recursive=True)
            elif os.path.isdir(self.path) and not os.path.islink(self.path):
                shutil.rmtree(self.path)
            else:
                os.unlink(self.path)

    def move(self, target: Location) -> None:
        """Rename the file or folder. On an object store this copies each file."""
        if self.is_local:
            os.replace(self.path, target.path)
            return
        keys = [""] if self.stat() else [entry.key for entry in self.listing()]

        def move_file(key: str) -> None:
            (target / key).parent.make_folder()
            with (self / key).filesystem() as (fs, old), (target / key).filesystem() as (_, new):
                fs.cp_file(old, new)
                fs.rm_file(old)

        for_each(move_file, keys, REMOTE_REQUESTS)

    def zarr_store(self, read_only: bool = True) -> Any:
        """This folder, or local zip file, as a store for zarr-python."""
        from zarr.storage import FsspecStore, LocalStore, ZipStore

        if not self.is_local:
            return FsspecStore.from_url(self.path, {**self.options, "use_listings_cache": False}, read_only)
        return ZipStore(self.path, mode="r") if self.stat() else LocalStore(self.path, read_only=read_only)


PathLike: TypeAlias = str | os.PathLike[str] | Location

REMOTE_REQUESTS = 16
"""Requests in flight at once, to hide an object store's latency."""


def for_each(function: Callable[[Any], Any], items: list[Any], threads: int) -> list[Any]:
    """The function's results in order, from threads that end with the call."""
    if min(threads, len(items)) <= 1:
        return [function(item) for item in items]
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(threads, thread_name_prefix="daskkm-fetch") as pool:
        return list(pool.map(function, items))


def write_atomic(path: PathLike, data: bytes) -> None:
    """Write a file so that a reader, even after a crash, finds the old content or all of the new."""
    target = Location(path)
    target.parent.make_folder()
    write_file(target, data)


def write_file(target: Location, data: bytes) -> None:
    """``write_atomic`` into a folder that exists."""
    if not target.is_local:
        with target.filesystem() as (fs, path):
            fs.pipe_file(path, data)  # an object appears whole or not at all
        return
    temporary = target.parent / f"{_TEMPORARY}{uuid.uuid4().hex}"
    try:
        with open(temporary.path, "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.move(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, target.path) from None
    finally:
        with suppress(OSError):
            os.unlink(temporary.path)


def remove_temporaries(folder: Location) -> None:
    """Delete what a process left that was killed in ``write_file``."""
    for name in folder.names() if folder.is_local else ():
        if name.startswith(_TEMPORARY):
            (folder / name).remove()


class _RangeReader(io.RawIOBase):
    """Reads exactly the ranges asked for, where fsspec's files would read 50 MB ahead."""

    def __init__(self, location: Location, size: int) -> None:
        self._location, self._size, self._position = location, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        length = min(len(buffer), self._size - self._position)
        if length <= 0:
            return 0
        data = self._location.fetch("", self._position, length)
        buffer[: len(data)] = data.data
        self._position += len(data)
        return len(data)


def _walk(folder: str, prefix: str, depth: int | None) -> Iterator[Entry]:
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as items:
        for item in items:
            if not item.is_dir():
                try:
                    yield _local_entry(prefix + item.name, item.stat())
                except FileNotFoundError:
                    if item.is_symlink():  # a broken link is a damaged file, not an absent one
                        yield Entry(prefix + item.name, 0, "")
            elif depth != 1:
                yield from _walk(item.path, f"{prefix}{item.name}/", depth and depth - 1)


def _local_entry(key: str, status: os.stat_result) -> Entry:
    return Entry(key, status.st_size, str(status.st_mtime_ns))


def _remote_entry(key: str, info: Mapping[str, Any]) -> Entry:
    fields = ("ETag", "etag", "mtime", "LastModified", "last_modified", "Last-Modified", "CRC", "created")
    return Entry(key, info["size"], str(next((info[field] for field in fields if info.get(field)), "")))


def _texts_in(options: Mapping[str, Any]) -> Iterator[str]:
    for value in options.values():
        if isinstance(value, Mapping):
            yield from _texts_in(value)
        elif isinstance(value, str):
            yield value
