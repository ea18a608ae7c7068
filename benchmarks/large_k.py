"""Peak memory and exactness when `daskkm fit` makes many clusters of embeddings on two small workers.

python -m benchmarks.large_k tokens.npy [--cases main sample] [--rows N] [--max-iter N] [--folder DIR]

The cases are sized for 1.8 million rows of 384 float16 features. It needs Linux.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import zarr

from benchmarks.memory import measure

CHECKED_ROWS = 2000

# Clusters, the memory limit of each worker, iterations, and the share of the rows that is sampled.
CASES = {
    "main": (16_384, "1GB", 2, None),
    "sample": (4096, "1GB", 3, 2 / 3),
}


def count_wrong_labels(rows, output):
    """Among evenly spaced rows, by float64 differences to the centres that a product finds near."""
    picked = np.linspace(0, len(rows) - 1, CHECKED_ROWS).astype(np.int64)
    labels = zarr.open_group(output / "labels.zarr", mode="r")["labels"][:][picked]
    centers = np.load(output / "model.npz")["centers"].astype(np.float64)
    squares, n_wrong = np.square(centers).sum(axis=1), 0
    values = rows[picked].astype(np.float64)
    norms = np.sqrt(np.square(values).cumsum(axis=1)[:, -1:])
    units = (values / norms).astype(np.float32).astype(np.float64)
    for unit, label, products in zip(units, labels, units @ centers.T, strict=True):
        scores = squares - 2 * products
        near = np.flatnonzero(scores <= scores.min() + 1e-9)
        n_wrong += label != near[np.square(centers[near] - unit).cumsum(axis=1)[:, -1].argmin()]
    return n_wrong


def run_case(name, path, output, max_iter):
    n_clusters, limit, iterations, share = CASES[name]
    rows = np.load(path, mmap_mode="r")
    arguments = [path, "-k", n_clusters, "--metric", "cosine", "--seed", 0]
    arguments += ["--max-iter", max_iter or iterations, "--workers", 2, "--memory-limit", limit]
    arguments += ["--backend", "cpu", *(["--sample-size", round(share * len(rows))] if share else [])]
    measured = measure(arguments, output)
    record = measured.record
    planned = max(sum(worker["host"].values()) for worker in record["plan"]["workers"])
    cells = [
        name,
        n_clusters,
        limit,
        f"{planned / 1e6:.0f}",
        ", ".join(f"{peak / 1e6:.0f}" for peak in measured.other_peaks[:2]),
        f"{measured.client_peak / 1e6:.0f}",
        record["n_iter"],
        record["passes"],
        record["workers_lost"],
        f"{count_wrong_labels(rows, output)} of {CHECKED_ROWS}",
        f"{measured.fit_seconds:.0f}",
    ]
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input", type=Path, help="a .npy file of embeddings")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rows", type=int, help="use only the first rows")
    parser.add_argument("--max-iter", type=int, help="in place of each case's own")
    parser.add_argument("--folder", help="for the results; by default the system's temporary folder")
    options = parser.parse_args()
    print(
        "| Case | k | Limit of a worker | Planned beside the program, MB | Peaks of the workers, MB "
        "| Peak of the client, MB | Iterations | Passes | Workers lost | Wrong labels | Seconds |"
    )
    print("|---" * 11 + "|")
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        path = options.input
        if options.rows:
            path = Path(name) / "rows.npy"
            np.save(path, np.load(options.input, mmap_mode="r")[: options.rows])
        for case in options.cases:
            run_case(case, path, Path(name) / case, options.max_iter)


if __name__ == "__main__":
    main()
