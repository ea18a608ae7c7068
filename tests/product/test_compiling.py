"""Kernels are compiled once for all of a command's workers, and the progress line says so."""

import ctypes
import io
import os
import signal
import subprocess
import sys

import distributed
import numba
import pytest
from rich.console import Console

from daskkm import fitting
from daskkm.cli.base import stoppable
from daskkm.commands.progress import COMPILING, Display
from daskkm.kernels.cpu.compiler import kernel
from daskkm.kernels.cpu.compiling import watching_compiler
from tests.product.commands import ROOT

RACER = """
import sys
import numba
from daskkm.kernels.cpu.compiling import compiling_in_turn, watching_compiler

@numba.njit(cache=True)
def double(x):
    return 2 * x

with compiling_in_turn(), watching_compiler(lambda began: began and print("compiled")):
    print("ready", flush=True)
    sys.stdin.readline()
    assert double(2) == 4
"""


def test_the_line_says_once_that_kernels_are_compiling():
    console = Console(file=io.StringIO(), force_terminal=False)
    first, second = numba.njit(lambda x: x + 1), numba.njit(lambda x: x + 2)
    first(1)
    with Display(console) as display, watching_compiler(display.on_compiling):
        first(1)
        assert console.file.getvalue() == ""
        second(1), second(1.0)
    assert console.file.getvalue() == f"{COMPILING}\n"


@pytest.mark.slow
def test_processes_that_need_a_kernel_at_once_compile_it_once(tmp_path):
    (tmp_path / "racer.py").write_text(RACER)
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache"), "PYTHONPATH": str(ROOT)}
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": environment}
    racers = [subprocess.Popen([sys.executable, tmp_path / "racer.py"], **options) for _ in range(2)]
    assert [racer.stdout.readline() for racer in racers] == ["ready\n"] * 2
    for racer in racers:
        print(file=racer.stdin, flush=True)
    assert sorted(racer.communicate()[0] for racer in racers) == ["", "compiled\n"]
    assert [racer.wait() for racer in racers] == [0, 0]


@pytest.mark.slow
def test_workers_tell_the_command_that_they_compile(command, data, monkeypatch):
    def fit_after_compiling(engine, *arguments, **options):
        distributed.get_client().submit(lambda: numba.njit(lambda x: x)(1)).result()
        return fit(engine, *arguments, **options)

    fit = fitting.fit
    monkeypatch.setattr(fitting, "fit", fit_after_compiling)
    assert command("fit", data, "-k", 2, "-o", "out", "--workers", 1).succeeded().count(COMPILING) == 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_from_within_the_compiler_stops_the_command(number, capsys):
    """An exception in a callback from C, of which LLVM makes several, is lost."""

    def signal_in_callback(began):
        if began:
            ctypes.CFUNCTYPE(None)(lambda: signal.raise_signal(number))()

    increment = kernel(eval("lambda x: x + 1"))  # without a file it has no cache, and so it is compiled
    with pytest.raises(SystemExit), stoppable(), watching_compiler(signal_in_callback):
        increment(1)
    assert f"stopped by {number.name}" in capsys.readouterr().err
    assert increment(1) == 2
