"""Peak memory of every process, and reads, when `daskkm fit` runs on two one-thread workers of 1 GB.

python -m benchmarks.memory [--scale 1] [--cases zarr resident tenfold parquet seeded] [--folder DIR]

It needs Linux, and 12 GB of disk at full scale. Each input is deleted after its fit.
"""

import argparse
import itertools
import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import zarr

from benchmarks.workloads import OUT_OF_CORE

N_CLUSTERS, WIDTH, ITERATIONS = OUT_OF_CORE.n_clusters, OUT_OF_CORE.n_features, 5
CHUNK_ROWS = 2**26 // (4 * WIDTH)
SHARD_CHUNKS = 4
POLL_SECONDS = 0.1


def chunks_of(n_rows):
    """One chunk of a mixture, moved a little each time: drawing every row would take longer than the fits."""
    rows = replace(OUT_OF_CORE, n_rows=min(n_rows, CHUNK_ROWS)).rows()
    rng = np.random.default_rng(0)
    for start in range(0, n_rows, CHUNK_ROWS):
        yield start, rows[: n_rows - start] + 0.1 * rng.standard_normal(WIDTH, np.float32)


def write_zarr(folder, n_rows):
    path = folder / "rows.zarr"
    shape, chunks = (n_rows, WIDTH), (CHUNK_ROWS, WIDTH)
    array = zarr.create_array(path, shape=shape, chunks=chunks, dtype="float32", compressors=None)
    for start, rows in chunks_of(n_rows):
        array[start : start + len(rows)] = rows
    return [path]


def write_parquet(folder, n_rows):
    """Shards of 268 MB, each one row group, as pyarrow's defaults make them. Labels go to Parquet too."""
    path = folder / "shards"
    path.mkdir()
    tables = []
    for start, rows in chunks_of(n_rows):
        vectors = pa.FixedSizeListArray.from_arrays(pa.array(rows.ravel()), WIDTH)
        tables.append(pa.table({"id": np.arange(start, start + len(rows)), "vector": vectors}))
        if len(tables) == SHARD_CHUNKS or start + len(rows) == n_rows:
            pq.write_table(pa.concat_tables(tables), path / f"part-{start}.parquet")
            tables = []
    return [path, "--ids", "id", "--label-format", "parquet"]


@dataclass
class Measurement:
    record: dict  # run.json
    client_peak: int
    other_peaks: list  # of the workers and of Python's helper process, largest first
    file_bytes: int  # that all processes read, as the kernel counts them

    @property
    def peak(self):
        return max(self.client_peak, *self.other_peaks)

    @property
    def data_bytes(self):
        return self.record["plan"]["data_bytes"]

    @property
    def fit_seconds(self):
        return self.record["seconds"]["total"] - self.record["seconds"]["phases"]["starting"]


def peak_rss(process):
    """The kernel's own high-water mark, so that no spike falls between two looks. A zombie has none."""
    found = re.search(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())
    return 1024 * int(found[1]) if found else 0


def measure(arguments, output):
    command = [sys.executable, "-m", "daskkm", "fit", *map(str, arguments), "-o", str(output)]
    peaks, reads = {}, {}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as job:
        client, children = psutil.Process(job.pid), []
        for look in itertools.takewhile(lambda _: job.poll() is None, itertools.count()):
            with suppress(psutil.Error, OSError):  # processes end while they are looked at
                if look % 10 == 0:  # listing them would otherwise slow the fit
                    children = client.children(recursive=True)
                for process in (client, *children):
                    peaks[process.pid] = max(peaks.get(process.pid, 0), peak_rss(process))
                    reads[process.pid] = process.io_counters().read_chars
            time.sleep(POLL_SECONDS)
    if job.returncode:
        raise SystemExit(f"the fit ended with status {job.returncode}")
    del reads[job.pid]  # it inherits the counts of children that have ended
    record = json.loads((output / "run.json").read_text())
    return Measurement(record, peaks.pop(job.pid), sorted(peaks.values(), reverse=True), sum(reads.values()))


def run_case(write, n_bytes, seeded=False, parent=None, memory_limit="1GB"):
    with tempfile.TemporaryDirectory(dir=parent) as name:
        folder, n_rows = Path(name), int(n_bytes) // (4 * WIDTH)
        arguments = [*write(folder, n_rows), "-k", N_CLUSTERS, "--max-iter", ITERATIONS, "--tol", 0]
        if not seeded:
            np.save(folder / "start.npy", next(chunks_of(n_rows))[1][:N_CLUSTERS])
            arguments += ["--init", folder / "start.npy"]
        workers = ["--workers", 2, "--memory-limit", memory_limit, "--backend", "cpu"]
        return measure([*arguments, *workers, "--seed", 0], folder / "out")


CASES = {
    "zarr": [("Zarr", write_zarr, 6e9, False)],
    "resident": [("Zarr that fits", write_zarr, 0.4e9, False)],
    "tenfold": [("Zarr", write_zarr, 1.2e9, False), ("Zarr, ten times the rows", write_zarr, 12e9, False)],
    "parquet": [("Parquet shards", write_parquet, 4e9, False)],
    "seeded": [("Zarr, default start", write_zarr, 2e9, True)],
}


def table_row(name, measured):
    size, record = measured.data_bytes, measured.record
    cells = [
        name,
        f"{size / 1e9:.2f}",
        f"{measured.client_peak / 1e6:.0f}",
        ", ".join(f"{peak / 1e6:.0f}" for peak in measured.other_peaks),
        record["n_iter"],
        f"{record['bytes_read'] / size:.2f}",
        f"{measured.file_bytes / size:.2f}",
        record["workers_lost"],
        f"{measured.fit_seconds:.1f}",
    ]
    return f"| {' | '.join(map(str, cells))} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the size of every input")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--folder", help="for the inputs; by default the system's temporary folder")
    options = parser.parse_args()
    print(
        "| Input | GB | Peak of the client and scheduler, MB | Peaks of the other processes, MB | Iterations "
        "| Reads, by `run.json` | Reads, by the kernel | Workers lost | Seconds after start-up |"
    )
    print("|---" * 9 + "|")
    results = {}
    for case in options.cases:
        for name, write, n_bytes, seeded in CASES[case]:
            measured = run_case(write, n_bytes * options.scale, seeded, options.folder)
            results.setdefault(case, []).append(measured)
            print(table_row(name, measured), flush=True)
    print(
        f"\nThe highest peak is {max(each.peak for case in results.values() for each in case) / 1e6:.0f} MB."
    )
    if "tenfold" in results:
        small, large = results["tenfold"]
        print(
            f"Ten times the rows take {large.peak / small.peak:.2f} times the peak memory "
            f"and {large.fit_seconds / small.fit_seconds:.1f} times the time."
        )


if __name__ == "__main__":
    main()
