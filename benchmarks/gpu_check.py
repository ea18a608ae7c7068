"""Everything that needs a GPU, with the packages that are installed: ``make gpu-check``."""

import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

from daskkm.kernels.cuda import why_unavailable

PYTHON = [sys.executable, "-m"]
SANITIZER_TOOLS = ("memcheck", "racecheck", "synccheck", "initcheck")


def check_commands():
    """These time nothing, so they run side by side."""
    processes = ["-n", str(min(8, os.cpu_count()))] if find_spec("xdist") else []
    commands = {
        "tests": [*PYTHON, "pytest", "tests/kernels", "-m", "gpu", "-q", "--tb=short", "-rs", *processes],
        "rounding probe": [*PYTHON, "benchmarks.gpu.probe"],
    }
    for tool in SANITIZER_TOOLS:
        options = ["--tool", tool, "--error-exitcode", "1", "--print-limit", "10"]
        commands[tool] = ["compute-sanitizer", *options, *PYTHON, "tests.kernels.sanitizer_cases"]
    return commands


def run(name, command):
    """Prints the command's output, and returns whether it passed."""
    began = time.monotonic()
    if shutil.which(command[0]) is None:
        passed, output = False, f"{command[0]} is not on the PATH; it comes with the CUDA toolkit\n"
    else:
        done = subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False
        )
        passed, output = done.returncode == 0, done.stdout
    verdict = "passed" if passed else "FAILED"
    print(f"## {name}: {verdict} in {time.monotonic() - began:.0f} s\n\n{output}", flush=True)
    return passed


def main():
    if reason := why_unavailable():
        raise SystemExit(f"gpu-check needs a GPU, but {reason}")
    began, checks = time.monotonic(), check_commands()
    with ThreadPoolExecutor(len(checks)) as pool:
        verdicts = dict(zip(checks, pool.map(run, checks, checks.values()), strict=True))
    for benchmark in ("speed", "streaming"):
        verdicts[benchmark] = run(benchmark, [*PYTHON, f"benchmarks.gpu.{benchmark}"])
    if failed := [name for name, passed in verdicts.items() if not passed]:
        raise SystemExit(f"gpu-check failed: {', '.join(failed)}")
    print(f"gpu-check passed in {time.monotonic() - began:.0f} s")


if __name__ == "__main__":
    main()
