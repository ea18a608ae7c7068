"""The output folder: built in a hidden folder inside it, and complete only once ``run.json`` is there."""

from __future__ import annotations

import json
import os
import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from daskkm.errors import InputError, StoreError
from daskkm.files.locations import Location, PathLike, remove_temporaries, write_file
from daskkm.outputs.moves import Move, carry_out, undo

RECORD = "run.json"
CHECKPOINT = "checkpoint.npz"
# What a fit or a prediction may have written, where its run.json has no list of ``files``.
_RESULTS = ("model.npz", "labels.zarr", "labels.parquet", "report.html")
_STAGING = ".daskkm-staging"
_SCRATCH = ".daskkm-scratch"
_REPLACED = ".replaced"
_CLAIM = ".claim-"
_JOURNAL = ".moves.json"  # in the scratch folder from when results begin to leave it


class TakenOverError(StoreError):
    """Another run has begun in this run's output folder. Whatever lies there is now that run's."""


class OutputFolder:
    """Where one run puts its result. Making one checks the place and writes nothing.

    ``results`` names what the run will write. ``scratch`` is a folder that outlives a failure, as the
    checkpoint does, for what a resumed run can use.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        inputs: Iterable[PathLike] = (),
        results: Iterable[str] = (),
        overwrite: bool = False,
        resume: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.location = Location(path, storage_options)
        self.checkpoint = self.location / CHECKPOINT
        self.scratch = self.location / _SCRATCH
        self._results = {*_RESULTS, *results}
        self._staging = self.location / _STAGING
        # A folder for each run, so that the workers of an earlier or rival one cannot write into it.
        self._own = self._staging / uuid.uuid4().hex
        self._claim = self._staging / f"{_CLAIM}{self._own.name}"
        self._resume, self._overwrite = resume, overwrite
        self._moves: dict[str, list[Move]] = {}  # by the name of the result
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
        if RECORD in names or (self._results & set(names) and not (interrupted and self._resume)):
            raise InputError(f"{self.location} already holds a result; pass --overwrite to replace it")
        if self._resume:
            return
        if CHECKPOINT in names or _SCRATCH in names:
            kind = "fit" if CHECKPOINT in names else "run"
            raise InputError(
                f"{self.location} holds an unfinished {kind}; pass --resume to go on, "
                "or --overwrite to restart"
            )
        if visible:
            raise InputError(
                f"{self.location} exists and is not empty; pass --overwrite to write beside what it holds"
            )

    @property
    def is_complete(self) -> bool:
        return (self.location / RECORD).exists()

    def check_writable(self) -> None:
        """Refuse a place that cannot be written, without disturbing a run that is under way there."""
        probe, moved = self.location / f".{self._own.name}", self.location / f".{self._own.name}-moved"
        try:
            self.location.make_folder()
            write_file(probe, b"")
            try:
                probe.move(moved)  # as publishing will
            finally:
                probe.remove()
                moved.remove()
        except OSError as error:
            raise self._unusable(error) from None
        finally:
            self._remove_if_empty()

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
                self.scratch.remove()
            elif (self.scratch / _JOURNAL).exists():
                self._recover_scratch()
        except OSError as error:
            raise self._unusable(error) from None
        return self._own

    def _recover_scratch(self) -> None:
        """After a publication that was cut short, the scratch folder is either whole again or gone."""
        if self.is_complete:
            self._remove_scratch()
        else:
            undo(self.scratch / _JOURNAL, self.location)
            (self.scratch / _JOURNAL).remove()

    def _remove_scratch(self) -> None:
        for name in self.scratch.names():
            if name != _JOURNAL:  # it goes last, since it marks the rest as used up
                (self.scratch / name).remove()
        self.scratch.remove()

    def adopt(self, name: str, key: str, files: Mapping[str, str] | None = None) -> None:
        """Have ``publish`` take the result ``name`` from the file or folder ``scratch / key``.

        With ``files``, it takes only those: each one's name in the result, and its name in that folder.
        """
        source, path = self.scratch / key, f"{_SCRATCH}/{key}"
        if not source.exists():
            raise StoreError(f"{source} is missing; do all workers see that place?")
        if files is None:
            self._moves[name] = [Move(path, name, is_folder=source.stat() is None)]
        else:
            self._moves[name] = [Move(f"{path}/{old}", f"{name}/{new}", False) for new, old in files.items()]

    def new_results(self) -> list[str]:
        """The names of what is staged or adopted."""
        return sorted({*self._moves, *(name for name in self._own.names() if not name.startswith("."))})

    def _check_still_unused(self) -> None:
        if not self._overwrite and self.is_complete:
            raise InputError(f"another run has put its result in {self.location}; choose another output")

    def check_claim(self) -> None:
        """Raise if another run has begun here since this one did."""
        if not self._claim.exists():
            raise TakenOverError(f"another run has taken over {self.location}; give each run its own output")

    def clear_after_takeover(self) -> None:
        """If the other run has finished, a checkpoint or scratch folder can only be this run's late write."""
        with suppress(OSError):
            if self.is_complete and not self._staging.exists():
                self.checkpoint.remove()
                self.scratch.remove()

    def _old_results(self) -> set[str]:
        """What earlier runs wrote here, as opposed to the user's own files."""
        listed: set[str] = set()
        for record in (self.location / RECORD, self._staging / RECORD):
            if record.exists():
                listed.update(_RESULTS)
                with suppress(ValueError, KeyError, TypeError):
                    listed.update(json.loads(record.read_bytes())["files"])
        return {name for name in self.location.names() if name in listed and not name.startswith(".")}

    def publish(self, record: bytes) -> None:
        """Replace the old result by the staged and adopted one, with ``record`` as its ``run.json``."""
        self.check_claim()
        self._check_still_unused()
        new = self.new_results()
        replaced = self._old_results() | set(new)
        moves = [move for each in self._moves.values() for move in each]
        # All that needs space is written before anything old is touched.
        write_file(self._staging / RECORD, record)
        if moves:
            write_file(self._own / _JOURNAL, json.dumps(moves).encode())
        (self._own / _REPLACED).make_folder()
        (self.location / RECORD).remove()
        _sync(self.location)
        for name in sorted(replaced):
            self._discard(name)
        if moves:
            _sync(self.location)
            (self._own / _JOURNAL).move(self.scratch / _JOURNAL)
            _sync(self.scratch)
            carry_out(moves, self.location)
        for name in new:
            if name in self._moves:
                _sync(self.location / name)
            else:
                (self._own / name).move(self.location / name)
        _sync(self.location)
        (self._staging / RECORD).move(self.location / RECORD)
        _sync(self.location)
        self.checkpoint.remove()
        with suppress(OSError):  # the result is whole, whatever stays behind here
            self._remove_scratch()
            self._staging.remove()

    def _discard(self, name: str) -> None:
        old = self.location / name
        if not old.is_local:
            old.remove()
        elif os.path.lexists(old.path):
            old.move(self._own / _REPLACED / name)  # at once, where deleting could take minutes

    def abandon(self) -> None:
        """Clear up after a failure. The checkpoint and an old result stay."""
        with suppress(OSError):
            rivals = {name for name in self._staging.names() if name.startswith(_CLAIM)} - {self._claim.name}
            if rivals:
                self._own.remove()
            elif self.is_complete or not (self._staging / RECORD).exists():
                self._staging.remove()
        self._remove_if_empty()

    def _remove_if_empty(self) -> None:
        if self.location.is_local and not self._existed:
            with suppress(OSError):
                os.rmdir(self.location.path)


def _sync(folder: Location) -> None:
    """Keep the order of the renames across a power cut."""
    if folder.is_local and os.name == "posix":
        descriptor = os.open(folder.path, os.O_RDONLY)
        with suppress(OSError):  # some network file systems cannot sync a folder
            os.fsync(descriptor)
        os.close(descriptor)
