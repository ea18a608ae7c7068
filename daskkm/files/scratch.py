"""Copies of inputs that cannot be read by rows, made once and removed when the process ends."""

from __future__ import annotations

import atexit
import os
import shutil
import tempfile
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from daskkm.errors import InputError, StoreError
from daskkm.files.digests import digest
from daskkm.files.locations import Location
from daskkm.files.shards import FileSet

Notes = TypeVar("Notes")

_SETTING = "daskkm.scratch in Dask's configuration (DASK_DASKKM__SCRATCH)"
_copies: dict[tuple[str, str], tuple[ScratchCopy, Any]] = {}
_turn = threading.Lock()


class ScratchCopy(FileSet):
    """Checkpoints know it by the files that it was made from."""

    def __init__(self, folder: str, origin: FileSet, recipe: object) -> None:
        super().__init__(Location(folder), "**")
        self._origin, self._recipe = origin, recipe

    def __str__(self) -> str:
        return str(self._origin)

    def fingerprint(self) -> str:
        if not self.root.exists():
            raise StoreError(
                f"the scratch copy of {self._origin} is not in {self.root}; "
                f"set {_SETTING} to a folder that all workers see"
            )
        return digest(self._origin.fingerprint(), self._recipe)


def scratch_copy(origin: FileSet, recipe: object, write: Callable[[str], Notes]) -> tuple[ScratchCopy, Notes]:
    """The files that ``write`` puts in a folder, and what it returns. ``recipe`` tells copies apart."""
    import dask.config

    key = str(origin), digest(origin.fingerprint(), recipe)
    with _turn:
        if key not in _copies or not _copies[key][0].root.exists():
            parent = os.path.expanduser(dask.config.get("daskkm.scratch", None) or tempfile.gettempdir())
            try:
                os.makedirs(parent, exist_ok=True)
                folder = tempfile.mkdtemp(prefix="daskkm-input-", dir=parent)
            except OSError as error:
                raise InputError(f"cannot write to {parent}: {error.strerror}; set {_SETTING}") from None
            atexit.register(_remove, folder, os.getpid())
            try:
                notes = write(folder)
            except BaseException:
                _remove(folder, os.getpid())
                raise
            _copies[key] = ScratchCopy(folder, origin, recipe), notes
        return _copies[key]


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # a forked child inherits the exit handlers
        shutil.rmtree(folder, ignore_errors=True)
