"""The output folder: built in a hidden folder inside it, and complete only once ``run.json`` is there."""

from __future__ import annotations

import os
import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from daskkm.errors import InputError, StoreError
from daskkm.files.locations import Location, PathLike, remove_temporaries, write_file

RECORD = "run.json"
CHECKPOINT = "checkpoint.npz"
_RESULTS = ("model.npz", "labels.zarr", "labels.parquet", "report.html")
_STAGING = ".daskkm-staging"
_REPLACED = ".replaced"
_CLAIM = ".claim-"


class OutputFolder:
    """Where one run puts its result. Making one checks the place and writes nothing."""

    def __init__(
        self,
        path: PathLike,
        *,
        inputs: Iterable[PathLike] = (),
        overwrite: bool = False,
        resume: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.location = Location(path, storage_options)
        self.checkpoint = self.location / CHECKPOINT
        self._staging = self.location / _STAGING
        # A folder for each run, so that the workers of an earlier or rival one cannot write into it.
        self._own = self._staging / uuid.uuid4().hex
        self._claim = self._staging / f"{_CLAIM}{self._own.name}"
        self._resume, self._overwrite = resume, overwrite
        try:
            self._check_place([Location(each) for each in inputs])
            self._existed = self.location.exists()
            if not overwrite:
                self._check_unused()
        except OSError as error:
            raise self._unusable(error) from None

    def _unusable(self, error: OSError) -> InputError:
        return InputError(f"cannot write to {self.location}: {error.strerror or error}")

    def _check_place(self, inputs: list[Location]) -> None:
        if self.location.is_http:
            raise InputError(f"cannot write to {self.location}: it is a web address")
        here = self.location.resolved()
        for source in inputs:
            there = source.resolved()
            if there.startswith(here) or here.startswith(there):
                relation = "is" if there == here else "holds" if there.startswith(here) else "lies inside"
                raise InputError(f"the output {self.location} {relation} the input {source}; choose another")
        if self.location.stat():
            raise InputError(f"the output {self.location} is a file, not a folder")

    def _check_unused(self) -> None:
        names = self.location.names()
        visible = [name for name in names if not name.startswith(".")]
        # Results without their record are ours only if a publication was cut short.
        interrupted = _STAGING in names and (self._staging / RECORD).exists()
        if RECORD in names or (set(_RESULTS) & set(names) and not (interrupted and self._resume)):
            raise InputError(f"{self.location} already holds a result; pass --overwrite to replace it")
        if self._resume:
            return
        if CHECKPOINT in names:
            raise InputError(
                f"{self.location} holds an unfinished fit; pass --resume to go on, or --overwrite to restart"
            )
        if visible:
            raise InputError(
                f"{self.location} exists and is not empty; pass --overwrite to write beside what it holds"
            )

    @property
    def is_complete(self) -> bool:
        return (self.location / RECORD).exists()

    def begin(self) -> Location:
        """An empty folder for the results. Any other run's goes, and unless resuming the checkpoint too."""
        try:
            self._check_still_unused()
            self._staging.make_folder()
            # The record stays, as the mark of a publication that was cut short.
            for name in self._staging.names():
                if name != RECORD:
                    (self._staging / name).remove()
            remove_temporaries(self.location)
            write_file(self._claim, b"")
            self._own.make_folder()
            if not self._resume:
                self.checkpoint.remove()
        except OSError as error:
            raise self._unusable(error) from None
        return self._own

    def _check_still_unused(self) -> None:
        if not self._overwrite and self.is_complete:
            raise InputError(f"another run has put its result in {self.location}; choose another output")

    def publish(self, record: bytes) -> None:
        """Replace the old result by the staged one, with ``record`` as its ``run.json``."""
        if not self._claim.exists():
            raise StoreError(f"another run has taken over {self.location}; give each run its own output")
        self._check_still_unused()
        staged = self._own.names()
        had_result = self.is_complete or (self._staging / RECORD).exists()
        # All that needs space is written before anything old is touched.
        write_file(self._staging / RECORD, record)
        (self._own / _REPLACED).make_folder()
        (self.location / RECORD).remove()
        self._sync()
        for name in _RESULTS:
            if had_result or name in staged:
                self._discard(name)
            if name in staged:
                (self._own / name).move(self.location / name)
        self._sync()
        (self._staging / RECORD).move(self.location / RECORD)
        self._sync()
        self.checkpoint.remove()
        with suppress(OSError):  # the result is whole, whatever stays behind here
            self._staging.remove()

    def _discard(self, name: str) -> None:
        old = self.location / name
        if not old.is_local:
            old.remove()
        elif os.path.lexists(old.path):
            old.move(self._own / _REPLACED / name)  # at once, where deleting could take minutes

    def _sync(self) -> None:
        """Keep the order of the renames across a power cut."""
        if self.location.is_local and os.name == "posix":
            folder = os.open(self.location.path, os.O_RDONLY)
            with suppress(OSError):  # some network file systems cannot sync a folder
                os.fsync(folder)
            os.close(folder)

    def abandon(self) -> None:
        """Clear up after a failure. The checkpoint and an old result stay."""
        with suppress(OSError):
            rivals = {name for name in self._staging.names() if name.startswith(_CLAIM)} - {self._claim.name}
            if rivals:
                self._own.remove()
            elif self.is_complete or not (self._staging / RECORD).exists():
                self._staging.remove()
            if self.location.is_local and not self._existed:
                os.rmdir(self.location.path)  # only if empty
