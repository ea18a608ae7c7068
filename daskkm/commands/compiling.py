"""Has the CPU workers that a command started compile each kernel only once, and say when they do."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from distributed import Client, Worker, WorkerPlugin

_TOPIC = "daskkm-compiling"


class CompilerPlugin(WorkerPlugin):
    def setup(self, worker: Worker) -> None:
        from daskkm.kernels.cpu.compiling import compiling_in_turn, watching_compiler

        self._listeners = ExitStack()
        self._listeners.enter_context(compiling_in_turn())
        self._listeners.enter_context(watching_compiler(partial(worker.log_event, _TOPIC)))

    def teardown(self, worker: Worker) -> None:
        self._listeners.close()


def follow_compilers(client: Client, on_compiling: Callable[[bool], object]) -> None:
    client.subscribe_topic(_TOPIC, lambda event: on_compiling(event[1]))
    client.register_plugin(CompilerPlugin())
