"""daskkm on the CPU beside scikit-learn, FAISS and dask-ml, on the same data, start and threads.

    python -m benchmarks.compare --page docs/performance.md
    python -m benchmarks.compare --sections iterations --workloads k100-d32 --peers daskkm faiss
    python -m benchmarks.compare --scale 0.01 --results /tmp/small.json

Each trial has a process to itself. Results are added to a JSON file as they come, and the tables show the
latest of each, so that a run can be made in pieces. Peak memory is read from /proc, which needs Linux.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
from dataclasses import replace
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path

from benchmarks.compare_report import plot, tables, write_page
from benchmarks.workloads import ITERATIONS, OUT_OF_CORE, WORKLOADS

ROOT = Path(__file__).parents[1]
PEERS = {"daskkm": "daskkm", "scikit-learn": "sklearn", "faiss": "faiss", "dask-ml": "dask_ml"}
# Each section, and the libraries that run in it unless --peers names others.
SECTIONS = {
    "data": [],
    "compile": [],
    "iterations": list(PEERS),
    "fit": ["daskkm", "scikit-learn"],
    "hard-data": ["daskkm"],
    "out-of-core": ["daskkm", "dask-ml"],
    "scaling": [],
}
HARD_DATA = ["centred", "offset", "two-groups"]
CODECS = ["none", "zstd"]
SCALING_WORKLOAD = "k1024-d128"


class Run:
    """One invocation: its options, its scratch folder and the results so far."""

    def __init__(self, options, folder):
        self.options, self.folder = options, Path(folder)
        self.name = datetime.now(UTC).isoformat(timespec="seconds")
        self.records = json.loads(options.results.read_text()) if options.results.exists() else []

    def call(self, task, timeout=None, environment=None, **arguments):
        """A function of compare_trials, in a new process."""
        threads = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], str(self.options.threads))
        child = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.compare_trials", task, json.dumps(arguments)],
            cwd=ROOT,
            env=os.environ | threads | (environment or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        try:
            output, errors = child.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            return {"failure": f"over {timeout:g} s"}
        finally:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)  # with any workers that it started
                child.wait()
        if child.returncode:
            print(errors, file=sys.stderr)
            return {"failure": "failed"}
        return json.loads(output.splitlines()[-1])

    def prepare(self, task, **arguments):
        result = self.call(task, **arguments)
        if "failure" in result:
            raise SystemExit(f"{task} failed")
        return result

    def record(self, section, workload, variant, peer, result):
        key = {"section": section, "workload": workload, "variant": variant, "peer": peer}
        print(*filter(None, key.values()), result, file=sys.stderr, flush=True)
        setting = {"run": self.name, "scale": self.options.scale, "threads": self.options.threads}
        self.records.append(key | setting | result)
        self.options.results.parent.mkdir(parents=True, exist_ok=True)
        self.options.results.write_text("[\n" + ",\n".join(map(json.dumps, self.records)) + "\n]\n")

    def trial(self, section, workload, peer, variant="", **arguments):
        options = self.options
        arguments = {"peer": peer, "threads": options.threads, "repeats": options.repeats} | arguments
        result = self.call("trial", options.timeout * options.repeats, workload=vars(workload), **arguments)
        self.record(section, workload.name, variant, peer, result)

    def scaled(self, workload):
        n_rows = max(round(workload.n_rows * self.options.scale), 4 * workload.n_clusters)
        return replace(workload, n_rows=n_rows)

    def peers(self, section):
        if section not in self.options.sections:
            return []
        return self.options.peers or [peer for peer in SECTIONS[section] if find_spec(PEERS[peer])]

    def data(self, workload, codec=None):
        """The path of the rows, in a .npy file or, given a codec, in Zarr. They are written once."""
        name = f"{workload.name}-{workload.n_rows}" + (f"-{codec}.zarr" if codec else ".npy")
        path = (self.options.data or self.folder).absolute() / name
        if not path.exists():
            unfinished = path.with_name(f"unfinished-{name}")
            unfinished.parent.mkdir(parents=True, exist_ok=True)
            self.prepare("write", workload=vars(workload), path=str(unfinished), codec=codec)
            unfinished.rename(path)
        return str(path)


def compile_times(run):
    environment = {"NUMBA_CACHE_DIR": str(run.folder / "numba")}
    for variant in ("empty cache", "cached"):
        run.record("compile", "", variant, "daskkm", run.call("first_fit", environment=environment))


def in_memory(run, workload):
    common = {"path": run.data(workload), "iterations": ITERATIONS}
    if "iterations" in run.options.sections:
        floor = run.prepare("floor", workload=vars(workload), threads=run.options.threads)
        run.record("iterations", workload.name, "", "floor", floor)
    for peer in run.peers("iterations"):
        run.trial("iterations", workload, peer, **common)
    for peer in run.peers("fit"):
        run.trial("fit", workload, peer, seeded=True, **common)
    for peer in run.peers("hard-data"):
        for variant in HARD_DATA:
            run.trial("hard-data", workload, peer, variant, move=variant, **common)


def out_of_core(run, codec):
    workload = run.scaled(OUT_OF_CORE)
    common = {"path": run.data(workload, codec), "cluster": {"workers": 2, "memory_limit": "1GB"}}
    if "out-of-core" in run.options.sections:
        run.record("out-of-core", workload.name, codec, "one read", run.prepare("read", path=common["path"]))
    for peer in run.peers("out-of-core"):
        if peer in SECTIONS["out-of-core"]:  # the others cannot
            run.trial("out-of-core", workload, peer, codec, iterations=5, **common)


def scaling(run):
    workload = run.scaled(WORKLOADS[SCALING_WORKLOAD])
    common = {"path": run.data(workload), "iterations": ITERATIONS}
    for workers in sorted({1, run.options.threads}):
        cluster = {"workers": workers, "memory_limit": "2GB"}
        run.trial("scaling", workload, "daskkm", f"workers: {workers}", cluster=cluster, **common)
    run.trial("scaling", workload, "daskkm", f"threads in one process: {run.options.threads}", **common)


def parse_options(arguments):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    installed = [peer for peer, module in PEERS.items() if find_spec(module)]
    add, about_sections = parser.add_argument, "data only writes the data sets; none only shows the results"
    add("--sections", nargs="*", choices=list(SECTIONS), default=list(SECTIONS), help=about_sections)
    add("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    add("--peers", nargs="+", choices=installed, help="default: those that each section is about")
    add("--codecs", nargs="+", choices=CODECS, default=CODECS[:1], help="of the out-of-core store")
    add("--scale", type=float, default=1.0, help="the share of each workload's rows")
    add("--threads", type=int, default=len(os.sched_getaffinity(0)))
    add("--repeats", type=int, default=1, help="report the fastest of so many")
    add("--timeout", type=float, default=400, help="seconds after which a trial is given up")
    add("--results", type=Path, default=ROOT / "benchmarks" / "results" / "compare.json")
    add("--data", type=Path, help="a folder that keeps the 10 GB of data sets (default: a temporary one)")
    add("--page", type=Path, help="a Markdown page to put the tables in; the plot goes beside it")
    return parser.parse_args(arguments)


def main(arguments=None):
    options = parse_options(arguments)
    with tempfile.TemporaryDirectory() as folder:
        run = Run(options, folder)
        if options.sections:
            run.record("machine", "", "", "", run.prepare("machine"))
        if "compile" in options.sections:
            compile_times(run)
        if {"data", "iterations", "fit", "hard-data"} & set(options.sections):
            for name in options.workloads:
                in_memory(run, run.scaled(WORKLOADS[name]))
        if {"data", "out-of-core"} & set(options.sections):
            for codec in options.codecs:
                out_of_core(run, codec)
        if "scaling" in options.sections:
            scaling(run)

    records = [r for r in run.records if (r["scale"], r["threads"]) == (options.scale, options.threads)]
    if not records:
        raise SystemExit(f"{options.results} has no results at this scale and number of threads")
    text = tables(records)
    print(text)
    if options.page:
        picture = options.page.with_suffix(".png")
        if plot(records, picture):
            text = f"![Seconds for each library and workload]({picture.name})\n\n{text}"
        write_page(options.page, text)


if __name__ == "__main__":
    main()
