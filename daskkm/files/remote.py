"""What each file operation asks of an fsspec file system. Every function here is safe to repeat.

fsspec's ``exists``, ``isfile`` and ``walk`` take any failure for absence, so none of them is used.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from glob import has_magic
from typing import TYPE_CHECKING, Any

from daskkm.errors import InputError
from daskkm.files.failures import status_of
from daskkm.files.urls import is_web, redact

if TYPE_CHECKING:
    from aiohttp import ClientResponse
    from fsspec import AbstractFileSystem

Info = Mapping[str, Any]
_STAMPS = (
    "ETag",
    "etag",
    "mtime",
    "LastModified",
    "last_modified",
    "Last-Modified",
    "modify",
    "CRC",
    "created",
)


def has_folders(fs: AbstractFileSystem) -> bool:
    """The asynchronous file systems are the object stores, where a folder is only a prefix."""
    return not fs.async_impl


def stamp_of(info: Info) -> str:
    """What changes when the file is written."""
    return str(next((info[field] for field in _STAMPS if info.get(field)), ""))


def time_of(info: Info) -> float | None:
    values = (info.get(field) for field in ("mtime", "LastModified", "last_modified"))
    time = next((each for each in values if isinstance(each, datetime | float | int)), None)
    return time.timestamp() if isinstance(time, datetime) else time


def read_range(fs: AbstractFileSystem, path: str, start: int, length: int | None) -> bytes:
    async def refuse_whole_file(response: ClientResponse) -> None:
        size = response.content_length
        if response.status == 200 and (start or size is None or size > (length or 0)):
            response.close()
            raise InputError(
                f"the server of {redact(path)} ignores range requests; "
                "download the file, or put simplecache:: before its URL"
            )

    end = None if length is None else start + length
    try:
        if not is_web(path) or "http" not in fs.protocol:
            return fs.cat_file(path, start=start, end=end)  # without a start, s3fs first asks for the size
        if not start and end is None:
            return fs.cat_file(path)
        return fs.cat_file(path, start=start, end=end, raise_for_status=refuse_whole_file)
    except Exception as error:
        if status_of(error) == 416:  # the file ends before the range
            return b""
        if isinstance(error, KeyError) and "zip" in fs.protocol:  # as older releases of fsspec report it
            raise FileNotFoundError(path) from None
        raise


def children(fs: AbstractFileSystem, path: str) -> Iterator[tuple[str, Info]]:
    for info in fs.ls(path, detail=True):
        if (name := info["name"].strip("/")) != path.strip("/"):
            yield name.rpartition("/")[2], _followed(fs, info)


def _followed(fs: AbstractFileSystem, info: Info) -> Info:
    """A link, or a reference to a whole file, is listed without its target's type and size."""
    return fs.info(info["name"]) if info["type"] == "link" or info["size"] is None else info


def files_below(fs: AbstractFileSystem, path: str) -> Iterator[tuple[str, Info]]:
    if not has_folders(fs):
        prefix = f"{path.strip('/')}/".lstrip("/")
        for name, info in fs.find(path, detail=True).items():
            if name.lstrip("/").startswith(prefix) and info["type"] == "file" and not name.endswith("/"):
                yield name.lstrip("/").removeprefix(prefix), _followed(fs, info)
        return
    for name, info in children(fs, path):
        if info["type"] == "file":
            yield name, info
        elif info["type"] == "directory":
            # The top of a zip file is "", and nothing lies below "/".
            for key, found in files_below(fs, f"{path.rstrip('/')}/{name}" if path else name):
                yield f"{name}/{key}", found


def make_folder(fs: AbstractFileSystem, path: str) -> None:
    if has_folders(fs):  # on an object store fsspec would create a mistyped bucket
        fs.makedirs(path, exist_ok=True)


def remove_tree(fs: AbstractFileSystem, path: str) -> None:
    """Where there are folders. ``rm`` would take brackets in a name for a pattern."""
    if fs.info(path)["type"] != "directory":
        fs.rm_file(path)
        return
    for info in fs.ls(path, detail=True):
        remove_tree(fs, info["name"]) if info["type"] == "directory" else fs.rm_file(info["name"])
    with suppress(FileNotFoundError):  # some folders vanish with their last file
        fs.rmdir(path)


def remove_batch(fs: AbstractFileSystem, path: str, keys: list[str]) -> None:
    """On an object store, those of the files whose names ``rm`` would not take for a pattern."""
    if plain := [name for key in keys if not has_magic(name := f"{path}/{key}")]:
        fs.rm(plain)


def can_rename(fs: AbstractFileSystem) -> bool:
    """FTP, SFTP and SMB can rename and cannot copy. fsspec's default ``mv`` copies by pattern."""
    from fsspec import AbstractFileSystem

    return has_folders(fs) and type(fs).mv is not AbstractFileSystem.mv
