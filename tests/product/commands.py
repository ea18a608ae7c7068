"""Ways to run the command and to read what it wrote."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import zarr

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "daskkm"]
RESULTS = ["centers.npy", "clusters.parquet", "labels.zarr", "model.npz", "report.html", "run.json"]


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    def succeeded(self):
        assert (self.status, self.err) == (0, ""), self.out + self.err
        return self.out

    def failed(self, status, *words):
        assert self.status == status, self.out + self.err
        assert len(self.err.splitlines()) == 1, self.err
        assert self.err.startswith("daskkm: error: ")
        for word in words:
            assert word in self.err

    def refused(self, *words):
        self.failed(2, *words)


def run_process(*arguments, **options):
    done = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, check=False, **options)
    return Outcome(done.returncode, done.stdout, done.stderr)


def store(path, rows, chunk_rows=500):
    zarr.create_array(path, data=rows, chunks=(chunk_rows, *rows.shape[1:]))
    return path


def record(output):
    return json.loads((Path(output) / "run.json").read_text())


def centers(output):
    with np.load(Path(output) / "model.npz") as model:
        return model["centers"]


def labels(output):
    return zarr.open_group(Path(output) / "labels.zarr", mode="r")["labels"][:]


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
