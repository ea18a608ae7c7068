"""A local path or a URL with its credentials, and the few file operations that storage needs."""

from __future__ import annotations

import copy
import os
import shutil
import stat
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from typing import IO, TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar
from urllib.parse import unquote

import numpy as np

from daskkm.errors import InputError
from daskkm.files import remote
from daskkm.files.connections import REMOTE_REQUESTS, Connections
from daskkm.files.failures import ForbiddenError, RequestError, for_each, retrying, within
from daskkm.files.ranges import RangeReader
from daskkm.files.urls import Url, is_url, is_web, redact

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

Allocate: TypeAlias = Callable[[int], np.ndarray]
"""Gives a byte buffer of the length asked for."""

Result = TypeVar("Result")

_TEMPORARY = ".daskkm-writing-"
_MANY_PAGES = 10  # time limits for a listing or a batch of deletions, which is many requests


class Entry(NamedTuple):
    """A file in a listing."""

    key: str  # relative to the folder, with forward slashes
    size: int
    stamp: str  # changes when the file is written


class Location:
    """Where a file or folder is. Its text, and the errors it raises, hold no credentials."""

    def __init__(self, path: PathLike, storage_options: Mapping[str, Any] | None = None) -> None:
        if isinstance(path, Location) and not storage_options:
            vars(self).update(vars(path))
            return
        text = path.path if isinstance(path, Location) else os.fspath(path)
        if not text:
            raise InputError("the path is empty")
        url = Url.parse(text) if is_url(text) else None
        if url and not url.container and (url.address.startswith("file://") or not is_url(url.address)):
            text, url = url.address.removeprefix("file://"), None
            text = text if os.path.exists(text) else unquote(text)
        self._url = url or Url("", os.path.abspath(os.path.expanduser(text)), "", "")
        self.is_local = url is None
        self._connections = self._to_store = Connections(storage_options or {})
        if self._url.cache:
            self._to_store = self._connections.uncached(self._url)

    def _at(self, address: str) -> Location:
        other = copy.copy(self)
        other._url = self._url._replace(address=address)
        return other

    def __truediv__(self, key: str) -> Location:
        address = self._url.address
        return self._at(f"{address}{'' if address.endswith('/') else '/'}{key}" if key else address)

    def __str__(self) -> str:
        return self.path if self.is_local else redact(self.path)

    def __repr__(self) -> str:
        return f"Location({str(self)!r})"

    @property
    def path(self) -> str:
        return str(self._url)

    @property
    def options(self) -> dict[str, Any]:
        return self._connections.options

    @property
    def is_http(self) -> bool:
        """Whether this is a web address, where folders cannot be listed."""
        return is_web(self._url.address)

    @property
    def is_plain_file(self) -> bool:
        """Whether a library may read it for itself: it is local, and no time limit is set."""
        return self.is_local and self._connections.timeout is None

    @property
    def name(self) -> str:
        return os.path.basename(self._url.address if self.is_local else redact(self._url.address))

    @property
    def parent(self) -> Location:
        """The top of a disk, a bucket or a server is its own parent."""
        if self.is_local:
            return self._at(os.path.dirname(self.path))
        protocol, _, path = self._url.address.partition("://")
        has_host = not self._url.container and protocol not in ("memory", "reference")
        return self._at(f"{protocol}://{path.rpartition('/')[0] or (path if has_host else '')}")

    def ancestors(self) -> Iterator[Location]:
        """The folders above this one, nearest first."""
        if (parent := self.parent).path != self.path:
            yield parent
            yield from parent.ancestors()

    def resolved(self) -> str:
        """One spelling for all the names of this place, or of its archive, ending in a slash."""
        if self._url.container:
            return Location(self._url.container.rpartition("::")[2]).resolved()
        if self.is_local:
            return os.path.join(os.path.realpath(self.path), "")
        from fsspec import get_filesystem_class

        protocol, _, path = redact(self._url.address).partition("://")
        with suppress(ImportError, ValueError):
            protocol = get_filesystem_class(protocol).__name__  # s3 and s3a are one
        return f"{protocol}://{path.strip('/')}/"

    def filesystem(self) -> AbstractContextManager[tuple[AbstractFileSystem, str]]:
        """See ``Connections.streaming``. Whatever can be repeated goes through ``request``."""
        return self._to_store.streaming(self._url._replace(cache=""))

    def request(self, call: Callable[[AbstractFileSystem, str], Result], patience: float = 1) -> Result:
        """Ask the remote store itself, past any cache. See ``Connections.request``."""
        return self._to_store.request(self._url._replace(cache=""), call, patience)

    def if_present(self, ask: Callable[[Location], Result]) -> Result | None:
        """What ``ask`` makes of a key that may be absent, on servers too that answer 403 for such keys."""
        try:
            return ask(self)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except ForbiddenError:
            try:
                (self.parent / uuid.uuid4().hex).exists()
            except ForbiddenError:
                return None
            raise

    def _info(self) -> remote.Info | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            if not self.is_local:
                return self.request(lambda fs, path: fs.info(path))
            return _local_info(retrying(lambda: os.stat(self.path)))
        return None

    def exists(self) -> bool:
        return self._info() is not None

    def stat(self) -> Entry | None:
        """The file here, or None if there is none or it is a folder."""
        info = self._info()
        if info is None or info["type"] != "file":
            return None
        if info["size"] is None:
            raise InputError(f"the server of {self} gives no Content-Length; download the file")
        return _entry(self.name, info)

    def names(self) -> list[str]:
        """What lies directly in this folder; nothing if there is no such folder."""
        if not self.is_local:
            files, folders = self.children()
            return sorted({*folders, *(entry.key for entry in files)})
        with suppress(FileNotFoundError, NotADirectoryError):
            return sorted(os.listdir(self.path))
        return []

    def children(self) -> tuple[list[Entry], list[str]]:
        """The files and the folders that lie directly in this folder."""
        found: list[tuple[str, remote.Info]] = []
        with suppress(FileNotFoundError, NotADirectoryError):
            if self.is_local:
                found = list(_scan(self.path))
            else:
                found = self.request(lambda fs, path: list(remote.children(fs, path)), _MANY_PAGES)
        files = [_entry(name, info) for name, info in found if info["type"] == "file"]
        return files, sorted(name for name, info in found if info["type"] == "directory")

    def listing(self) -> Iterator[Entry]:
        """The files below this folder, in no order."""
        with suppress(FileNotFoundError):
            if self.is_local:
                found = _walk(self.path, "", {os.path.realpath(self.path)})
            else:
                found = iter(self.request(lambda fs, path: list(remote.files_below(fs, path)), _MANY_PAGES))
            yield from (_entry(key, info) for key, info in found)

    def last_written(self) -> float | None:
        """The time of this file, or of the newest in this folder. None if the store does not give it."""
        if self.is_local:
            entry = self.stat()
            return max(
                (int(each.stamp or 0) / 1e9 for each in ([entry] if entry else self.listing())), default=None
            )
        if self.is_http:
            return None
        found = self.request(lambda fs, path: list(fs.find(path, detail=True).values()), _MANY_PAGES)
        times = [time for info in found if (time := remote.time_of(info)) is not None]
        return max(times) if len(times) == len(found) > 0 else None

    def fetch(
        self, key: str = "", start: int = 0, length: int | None = None, allocate: Allocate | None = None
    ) -> np.ndarray:
        """Bytes of a file in this folder, fewer than ``length`` if it ends first.

        Only a plain file is read into ``allocate``'s buffer: a read that was left behind may still write.
        """
        if not self.is_local:
            data = self._connections.request(
                (self / key)._url, lambda fs, path: remote.read_range(fs, path, start, length)
            )
            return np.frombuffer(data, np.uint8)
        path, timeout = f"{self.path}/{key}" if key else self.path, self._connections.timeout
        if timeout is None:
            return _read(path, start, length, allocate)
        try:
            return retrying(lambda: within(timeout, lambda: _read(path, start, length, None)))
        except TimeoutError as error:
            raise RequestError(f"{path}: {error}") from None

    def read_bytes(self) -> bytes:
        """The whole file as it is now, past any cache."""
        return self.fetch().tobytes() if self.is_local else self.request(lambda fs, path: fs.cat_file(path))

    def open(self, size: int, read_ahead: int = 0) -> IO[bytes] | RangeReader:
        """A seekable reader of a file of known size, for libraries that want one."""
        if self.is_plain_file:
            return open(self.path, "rb")
        return RangeReader(lambda start, length: self.fetch("", start, length), size, read_ahead)

    def make_folder(self) -> None:
        if self.is_local:
            os.makedirs(self.path, exist_ok=True)
        else:
            self.request(remote.make_folder)

    def remove(self) -> None:
        """Delete the file or the whole folder, if there is one. A link goes, and its target stays."""
        with suppress(FileNotFoundError):
            if not self.is_local:
                self._remove_remote()
            elif os.path.isdir(self.path) and not os.path.islink(self.path):
                shutil.rmtree(self.path)
            else:
                os.unlink(self.path)

    def _remove_remote(self) -> None:
        if self.request(lambda fs, _: remote.has_folders(fs)):
            self.request(remote.remove_tree, _MANY_PAGES)
            return
        keys = self._file_keys()
        if len(keys) > 1:
            self.request(lambda fs, path: remote.remove_batch(fs, path, keys), _MANY_PAGES)
            keys = [entry.key for entry in self.listing()]  # a batch does not report the files that stayed
        for_each(lambda key: (self / key).request(lambda fs, path: fs.rm_file(path)), keys, REMOTE_REQUESTS)

    def _file_keys(self) -> list[str]:
        return [""] if self.stat() else [entry.key for entry in self.listing()]

    def move(self, target: Location) -> None:
        """Rename the file or folder. Where the store cannot, this copies each file."""
        if self.is_local:
            os.replace(self.path, target.path)
            return
        if self.request(lambda fs, _: remote.can_rename(fs)):
            new = target.request(lambda _, path: path)
            self.request(lambda fs, old: fs.mv(old, new))
            return

        def copy_file(key: str) -> None:
            (target / key).parent.make_folder()
            new = (target / key).request(lambda _, path: path)
            (self / key).request(lambda fs, old: fs.cp_file(old, new))

        for_each(copy_file, self._file_keys(), REMOTE_REQUESTS)
        self.remove()


PathLike: TypeAlias = str | os.PathLike[str] | Location


def write_atomic(path: PathLike, data: bytes) -> None:
    """Write a file so that a reader, even after a crash, finds the old content or all of the new."""
    target = Location(path)
    target.parent.make_folder()
    write_file(target, data)


def write_file(target: Location, data: bytes) -> None:
    """``write_atomic`` into a folder that exists."""
    if not target.is_local:
        target.request(lambda fs, path: fs.pipe_file(path, data))  # an object appears whole or not at all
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


def _read(path: str, start: int, length: int | None, allocate: Allocate | None) -> np.ndarray:
    with open(path, "rb", buffering=0) as file:
        left = max(0, os.fstat(file.fileno()).st_size - start)
        length = left if length is None else min(length, left)
        buffer = np.empty(length, np.uint8) if allocate is None else allocate(length)
        file.seek(start)
        filled = 0
        while filled < length and (count := file.readinto(buffer.data[filled:])):
            filled += count
    return buffer[:filled]


def _entry(key: str, info: remote.Info) -> Entry:
    return Entry(key, info["size"], remote.stamp_of(info))


def _local_info(status: os.stat_result) -> remote.Info:
    kind = "directory" if stat.S_ISDIR(status.st_mode) else "file"
    return {"type": kind, "size": status.st_size, "mtime": str(status.st_mtime_ns)}


def _scan(folder: str) -> Iterator[tuple[str, remote.Info]]:
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as items:
        for item in items:
            try:
                yield item.name, _local_info(item.stat())
            except FileNotFoundError:
                if item.is_symlink():  # a broken link is a damaged file, not an absent one
                    yield item.name, {"type": "file", "size": 0}


def _walk(folder: str, prefix: str, above: set[str]) -> Iterator[tuple[str, remote.Info]]:
    """``above`` holds the real paths of the folders that lead here, so that a link to one of them ends."""
    for name, info in _scan(folder):
        if info["type"] == "file":
            yield prefix + name, info
        elif (real := os.path.realpath(f"{folder}/{name}")) not in above:
            yield from _walk(f"{folder}/{name}", f"{prefix}{name}/", above | {real})
