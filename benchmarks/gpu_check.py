"""Everything that needs a GPU, within 9 minutes and with the packages that are installed: ``make gpu-check``.

It writes one record to benchmarks/results/gpu. ``--table`` prints what the records say of today's code.
"""

import argparse
import hashlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path

from daskkm.kernels.cuda import why_unavailable

ROOT = Path(__file__).parents[1]
RECORDS = ROOT / "benchmarks/results/gpu"
PYTHON = [sys.executable, "-m"]


def pytest(*arguments, processes=1):
    parallel = ["-n", str(min(processes, os.cpu_count()))] if processes > 1 and find_spec("xdist") else []
    return [*PYTHON, "pytest", *arguments, "-m", "gpu", "-q", "--tb=short", "-rs", *parallel]


def sanitizer(tool):
    options = ["--tool", tool, "--error-exitcode", "1", "--print-limit", "10"]
    return ["compute-sanitizer", *options, *PYTHON, "tests.kernels.sanitizer_cases"]


def gpu_tests_of_other_layers():
    """By file, since the other test files import packages that a GPU host may lack."""
    files = [path for path in sorted((ROOT / "tests").rglob("test_*.py")) if path.parent.name != "kernels"]
    return [str(path.relative_to(ROOT)) for path in files if "mark.gpu" in path.read_text()]


def stages():
    """The most valuable first. Each has a deadline in seconds, and commands that run side by side."""
    fits, memory, commands = (f"tests/kernels/test_cuda_{name}.py" for name in ("fits", "memory", "commands"))
    correctness = {
        "kernels": pytest(
            "tests/kernels", *(f"--ignore={each}" for each in (fits, memory, commands)), processes=8
        ),
        "commands": pytest(commands),
        "fits": pytest(fits, *gpu_tests_of_other_layers(), processes=4),
        "rounding probe": [*PYTHON, "benchmarks.gpu.probe"],
        **{tool: sanitizer(tool) for tool in ("memcheck", "racecheck", "synccheck", "initcheck")},
    }
    return [
        (270, correctness),
        (300, {"memory": pytest(memory)}),  # alone, since it reads how much of the card is free
        (380, {"default fits": [*PYTHON, "benchmarks.gpu.default_fits"]}),
        (490, {"speed": [*PYTHON, "benchmarks.gpu.speed"]}),
        (530, {"streaming": [*PYTHON, "benchmarks.gpu.streaming"]}),
    ]


def run(command, deadline):
    began = time.monotonic()
    if shutil.which(command[0]) is None:
        return {"verdict": "not run", "seconds": 0, "output": f"{command[0]} is not on the PATH\n"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=ROOT, start_new_session=True, **pipes) as process:
        try:
            output, _ = process.communicate(timeout=max(0, deadline - began))
            verdict = "failed" if process.returncode else "passed"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)  # with its workers
            (output, _), verdict = process.communicate(), "out of time"
    return {"verdict": verdict, "seconds": round(time.monotonic() - began), "output": output}


def code_digest():
    """Of the CUDA back end, so that a record counts only until that changes."""
    folder = ROOT / "daskkm/kernels/cuda"
    files = sorted([*folder.glob("*.py"), *folder.glob("src/*")])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


def commit():
    if shutil.which("git") is None:
        return "unknown"
    described = subprocess.run(
        ["git", "describe", "--always", "--dirty"], cwd=ROOT, capture_output=True, text=True
    )
    return described.stdout.strip() or "unknown"


def check(card, stages, folder=RECORDS):
    """Returns the results. The record is written after each stage, so an interrupted check leaves one too."""
    began = time.monotonic()
    results = {name: {"verdict": "not run"} for _, commands in stages for name in commands}
    record = {"card": card, "commit": commit(), "code": code_digest(), "date": str(datetime.now(UTC).date())}
    path = folder / f"{re.sub(r'[^a-z0-9]+', '-', card.lower())}.json"
    folder.mkdir(parents=True, exist_ok=True)
    for end, commands in stages:
        with ThreadPoolExecutor(len(commands)) as pool:
            found = pool.map(run, commands.values(), [began + end] * len(commands))
            for name, result in zip(commands, found, strict=True):
                results[name] = result
                print(
                    f"## {name}: {result['verdict']}, {result['seconds']} s\n\n{result['output']}", flush=True
                )
        path.write_text(json.dumps(record | {"results": results}, indent=1) + "\n")
    print(f"The record is {path}")
    return results


def table_rows(folder=RECORDS):
    """For the table in docs/gpu.md."""
    rows = []
    for path in sorted(folder.glob("*.json")):
        record = json.loads(path.read_text())
        if record["code"] == code_digest():
            verdicts = ", ".join(f"{name}: {result['verdict']}" for name, result in record["results"].items())
            rows.append(f"| {record['card']} | `make gpu-check` at {record['commit']} | {verdicts} |")
    return rows or ["| A real GPU | Nothing | |"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--table", action="store_true")
    if parser.parse_args().table:
        print(*table_rows(), sep="\n")
        return
    if reason := why_unavailable():
        raise SystemExit(f"gpu-check needs a GPU, but {reason}")
    from daskkm.kernels.cuda.device import Device

    results = check(Device().name, stages())
    if faults := [
        f"{name}: {each['verdict']}" for name, each in results.items() if each["verdict"] != "passed"
    ]:
        raise SystemExit(f"gpu-check did not pass ({', '.join(faults)})")
    print("gpu-check passed")


if __name__ == "__main__":
    main()
