"""What bounds on the sizes cost and give, on real embeddings and all cores.

    python -m benchmarks.balance FOLDER [--parts equal index large]

FOLDER is what benchmarks.make_embeddings wrote.

equal  equal sizes at k = 256, beside a free fit and the balanced form of e-means
index  the recall and the longest search of an inverted file, for several bounds
large  all tokens with k = 4,096 on two workers of 1 GB, with and without --balance 1.1
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from faiss.contrib.e_means import NumpyEmeansBalanced

from benchmarks.embeddings import (
    N_NEIGHBOURS,
    N_QUERIES,
    fit_daskkm,
    flat_search,
    load,
    print_head,
    print_row,
    recall,
    timed,
)
from benchmarks.memory import measure

N_PROBES = 8


def fit_emeans(rows, n_clusters):
    model = NumpyEmeansBalanced(rows.shape[1], n_clusters)
    model.train(rows)
    return model.centroids, model.assignments.astype(np.int64).ravel()


def inertia(rows, centers, labels):
    """For each row, to the centre of its label."""
    parts = np.array_split(np.arange(len(rows)), -(-len(rows) // 10_000))
    return sum(np.square(rows[at] - centers[labels[at]], dtype=np.float64).sum() for at in parts) / len(rows)


def equal_sizes(folder):
    fits = {"free": fit_daskkm, "`balance=1`": partial(fit_daskkm, balance=1), "balanced e-means": fit_emeans}
    for name in ("glosses", "tokens"):
        _, rows, _ = load(folder, name)
        print_head(f"{name}: {len(rows):,} rows, k = 256", "Seconds", "Inertia a row", "Sizes / mean")
        for title, fit in fits.items():
            fit(rows[:20_000], 256)  # loads or compiles the kernels
            seconds, (centers, labels) = timed(fit, rows, 256)
            sizes = np.bincount(labels, minlength=256) * 256 / len(rows)
            cost = inertia(rows, centers, labels)
            print_row(title, f"{seconds:.3g}", f"{cost:.4f}", f"{sizes.min():.3f} to {sizes.max():.3f}")


def index(folder):
    _, rows, others = load(folder, "glosses")
    queries = others[:N_QUERIES]
    neighbours = flat_search(queries, rows, N_NEIGHBOURS)
    print_head(
        "`balance`, k = 1,024",
        "Largest list",
        "Recall for equal work",
        f"Recall of {N_PROBES} lists",
        "Rows scanned, mean",
        "Most",
    )
    for balance in (None, 2, 1.1, 1):
        centers, labels = fit_daskkm(rows, 1024, balance=balance)
        sizes, probes = np.bincount(labels, minlength=1024), flat_search(queries, centers, N_PROBES)
        found, scanned = (
            (labels[neighbours][:, :, None] == probes[:, None]).any(axis=2),
            sizes[probes].sum(axis=1),
        )
        recalls = (f"{each:.3f}" for each in (recall(queries, neighbours, centers, labels), found.mean()))
        print_row(balance, sizes.max(), *recalls, f"{scanned.mean():,.0f}", f"{scanned.max():,}")


def large(folder):
    print_head(
        "All tokens, k = 4,096", "Seconds", "Iterations", "Inertia", "Peak of a worker, MB", "Of the client"
    )
    options = ["-k", "4096", "--seed", "0", "--workers", "2", "--memory-limit", "1GB", "--backend", "cpu"]
    for more in ([], ["--balance", "1.1"]):
        with tempfile.TemporaryDirectory() as scratch:
            measured = measure([folder / "tokens.npy", *options, *more], Path(scratch, "out"))
        record, peaks = measured.record, (measured.other_peaks[0], measured.client_peak)
        figures = f"{record['seconds']['total']:.0f}", record["n_iter"], f"{record['inertia']:.6g}"
        print_row(" ".join(more) or "free", *figures, *(f"{peak / 1e6:.0f}" for peak in peaks))
        print(
            record["seconds"]["phases"], record.get("balance", ""), f"{record['workers_lost']} workers lost"
        )


def main():
    parts = {"equal": equal_sizes, "index": index, "large": large}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--parts", nargs="+", choices=list(parts), default=list(parts))
    options = parser.parse_args()
    for part in options.parts:
        parts[part](options.folder)


if __name__ == "__main__":
    main()
