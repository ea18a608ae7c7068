"""Telling damage, which is final, from a failed read, which may be tried again."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from daskkm.errors import InputError, StoreError


def changed(subject: object, how: str = "has changed") -> StoreError:
    return StoreError(f"{subject} {how} since it was opened")


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split()) or type(error).__name__


@contextmanager
def blaming(subject: object) -> Iterator[None]:
    """Name the file in whatever goes wrong with its content."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        raise changed(subject, "has vanished") from None
    except (OSError, MemoryError, ImportError, InputError):
        raise
    except NotImplementedError as error:
        raise StoreError(
            f"{subject} is damaged, or in a form that cannot be read: {one_line(error)}"
        ) from None
    except Exception as error:
        raise StoreError(f"{subject} is damaged: {one_line(error)}") from None


@contextmanager
def decoding() -> Iterator[None]:
    """For libraries that report bad content as an ``OSError``, as Arrow, HDF5 and gzip do."""
    try:
        yield
    except OSError as error:
        if error.errno or isinstance(error, ConnectionError | FileNotFoundError | PermissionError):
            raise
        raise ValueError(error) from None
