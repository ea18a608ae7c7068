"""Stages as a command runs them: in its scratch folder, shown on its display, and counted in its record."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from daskkm.commands.execution import CommandRun
from daskkm.curation.stages import Workspace
from daskkm.engine import BaseEngine
from daskkm.errors import InputError, StoreError
from daskkm.files.locations import Location
from daskkm.inputs.opened import Dataset


class CommandWorkspace(Workspace):
    def __init__(self, run: CommandRun) -> None:
        super().__init__(run.folder.scratch, run.job.backend, run.client)
        self._run = run

    def scratch(self) -> Location:
        return self._run.scratch()

    def announce(self, phase: str) -> None:
        self._run.phase(phase)

    def say(self, line: str) -> None:
        self._run.console.print(line)

    @contextmanager
    def watch(
        self, engine: BaseEngine, dataset: Dataset | None = None, n_bytes: int = 0
    ) -> Iterator[BaseEngine]:
        with self._run.watching(engine, dataset):
            if dataset is None:
                self._run.display.expect(engine.shape[0], n_bytes // engine.shape[0])
            try:
                yield engine
            except StoreError:
                raise
            except InputError:  # such as a bad row, which resuming would only meet again
                with suppress(OSError):
                    self._run.check_claim()
                    self.location.remove()
                raise
            if dataset is None:  # run.json counts the reads of the input
                engine.stats.passes = engine.stats.bytes_read = 0
