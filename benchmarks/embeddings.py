"""Many clusters of real embeddings beside other libraries, with default settings, on all cores.

    python -m benchmarks.embeddings FOLDER [--workloads ...] [--peers ...] [--parts fit predict large]

FOLDER is what benchmarks.make_embeddings wrote. A workload may also be NAME:K, for NAME.npy there.

fit      training on all rows but a few, and labelling them
predict  labelling alone, beside FAISS's flat search, also on isotropic noise
large    a default fit of all tokens with k = 65,536 on two workers of 2 GB
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path

import faiss
import numpy as np
from faiss.contrib.e_means import NumpyEmeans
from rabitqlib import QGKMeans
from superkmeans import SuperKMeans

from benchmarks.memory import measure
from daskkm import KMeans
from tests import oracle

CLUSTERS = {"glosses": 2048, "tokens": 8192, "token-pairs": 2048}
N_CHECKED, N_OTHERS, N_QUERIES, N_NEIGHBOURS = 20_000, 10_000, 2000, 10
SCANNED_SHARE = 0.005


def load(folder, name):
    """The number of clusters, the rows to train on, and other rows of their kind."""
    name, _, n_clusters = name.partition(":")
    rng = np.random.default_rng(0)
    if name in ("tokens", "token-pairs"):
        tokens = np.load(folder / "tokens.npy", mmap_mode="r")
        chosen = rng.choice(
            len(tokens) - 1, N_OTHERS + (500_000 if name == "tokens" else 150_000), replace=False
        )
        rows = tokens[chosen].astype("f4")
        if name == "token-pairs":  # 768 features: a token beside the next
            rows = np.hstack([rows, tokens[chosen + 1]]) / np.float32(2**0.5)
    else:
        rows = rng.permutation(np.load(folder / f"{name}.npy")).astype("f4", copy=False)
    return int(n_clusters or CLUSTERS[name]), rows[N_OTHERS:], rows[:N_OTHERS]


def timed(function, *arguments):
    """The fastest of three calls, or of as many as begin within ten seconds."""
    times = []
    while len(times) < 3 and sum(times) < 10:
        began = time.perf_counter()
        result = function(*arguments)
        times.append(time.perf_counter() - began)
    return min(times), result


def fit_daskkm(rows, n_clusters, **options):
    model = KMeans(n_clusters, random_state=0, backend="cpu", **options).fit(rows)
    return model.cluster_centers_, model.labels_


def fit_emeans(rows, n_clusters):
    model = NumpyEmeans(rows.shape[1], n_clusters)
    model.train(rows)
    return model.centroids, model.assignments


def fit_superkmeans(rows, n_clusters, **options):
    model = SuperKMeans(n_clusters, rows.shape[1], sampling_fraction=1.0, **options)
    centers = model.train(rows)
    return centers, model.assign_training_points(rows, centers)


def fit_qgkmeans(rows, n_clusters):
    model = QGKMeans(rows.shape[1], n_clusters)
    model.train(rows)
    return model.centroids, model.assignments


FITS = {
    "daskkm": fit_daskkm,
    "daskkm, max_iter=0": partial(fit_daskkm, max_iter=0),
    "e-means": fit_emeans,
    "SuperKMeans": fit_superkmeans,
    "SuperKMeans, flat RaBitQ": partial(fit_superkmeans, hierarchical=False, quantizer="rabitq"),
    "QGKMeans": fit_qgkmeans,
}


def flat_search(rows, centers, n=1):
    index = faiss.IndexFlatL2(rows.shape[1])
    index.add(centers)
    return index.search(rows, n)[1]


def exact_labels(rows, centers):
    """A float64 product decides, but for near ties, which the definition does."""
    wide, labels = centers.astype(np.float64), []
    for part in np.array_split(rows, -(-len(rows) // 1000)):
        scores = np.square(wide).sum(axis=1) - 2 * part @ wide.T
        best = scores.argmin(axis=1)
        close = (scores <= scores.min(axis=1, keepdims=True) + 1e-9).sum(axis=1) > 1
        best[close] = oracle.assign(part[close], centers)[0]
        labels.append(best)
    return np.concatenate(labels)


def recall(queries, neighbours, centers, labels):
    """Of the true neighbours, when each query scans its nearest lists up to the same number of rows."""
    sizes = np.bincount(labels, minlength=len(centers))
    order = np.argsort(np.square(centers).sum(axis=1) - 2 * queries @ centers.T, axis=1)
    scanned_before = np.empty_like(order)
    np.put_along_axis(scanned_before, order, np.cumsum(sizes[order], axis=1) - sizes[order], axis=1)
    lists = labels[neighbours]
    # The list in which the budget ends counts by the share of it that is scanned.
    left = SCANNED_SHARE * len(labels) - np.take_along_axis(scanned_before, lists, axis=1)
    return np.clip(left / sizes[lists], 0, 1).mean()


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_head(*cells):
    print()
    print_row(*cells)
    print_row("---", *["--:"] * (len(cells) - 1))


def inertia(rows, centers):
    """For each row, in float64, to the nearest centre whatever label the library gave."""
    labels = exact_labels(rows, centers)
    parts = np.array_split(np.arange(len(rows)), -(-len(rows) // 10_000))
    return sum(np.square(rows[part] - centers[labels[part]], dtype=np.float64).sum() for part in parts) / len(
        rows
    )


def compare_fits(name, peers, n_clusters, rows, others):
    checked, queries = rows[:N_CHECKED], others[:N_QUERIES]
    neighbours = flat_search(queries, rows, N_NEIGHBOURS)
    title = f"{name}: {len(rows):,} × {rows.shape[1]}, k = {n_clusters:,}"
    print_head(title, "Seconds", "Inertia a row", "On other rows", f"Wrong of {N_CHECKED:,}", "Recall")
    for peer in peers:
        FITS[peer](rows[:20_000], 600)  # loads or compiles the kernels
        seconds, (centers, labels) = timed(FITS[peer], rows, n_clusters)
        labels = labels.astype(np.int64).ravel()
        print_row(
            peer,
            f"{seconds:.3g}",
            f"{inertia(rows[: 5 * N_CHECKED], centers):#.4g}",
            f"{inertia(others, centers):#.4g}",
            np.count_nonzero(labels[:N_CHECKED] != exact_labels(checked, centers)),
            f"{recall(queries, neighbours, centers, labels):.3f}",
        )


def compare_predictions(name, n_clusters, rows):
    model = KMeans(n_clusters, max_iter=0, random_state=0, backend="cpu").fit(rows)
    (ours, labels), (theirs, _) = timed(model.predict, rows), timed(flat_search, rows, model.cluster_centers_)
    n_wrong = np.count_nonzero(labels[:N_CHECKED] != exact_labels(rows[:N_CHECKED], model.cluster_centers_))
    print_row(name, f"{ours:.3g}", f"{theirs:.3g}", f"{theirs / ours:.2f}×", n_wrong)


def fit_large(folder):
    with tempfile.TemporaryDirectory() as scratch:
        options = [
            "-k",
            "65536",
            "--seed",
            "0",
            "--workers",
            "2",
            "--memory-limit",
            "2GB",
            "--backend",
            "cpu",
        ]
        measured = measure([folder / "tokens.npy", *options], Path(scratch, "out"))
    record = measured.record
    phases = ", ".join(f"{name} {seconds:.0f} s" for name, seconds in record["seconds"]["phases"].items())
    print(
        f"\nk = 65,536 took {record['seconds']['total']:.0f} s and {record['n_iter']} iterations: {phases}."
    )
    print(f"Inertia {record['inertia']:.7g}, with {record['workers_lost']} workers lost.")
    print(f"The larger worker's peak was {measured.other_peaks[0] / 1e6:.0f} MB.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--workloads", nargs="+", default=list(CLUSTERS))
    parser.add_argument("--peers", nargs="+", choices=list(FITS), default=list(FITS))
    parts = ["fit", "predict", "large"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    if "fit" in options.parts:
        for name in options.workloads:
            compare_fits(name, options.peers, *load(options.folder, name))
    if "predict" in options.parts:
        print_head("`predict`", "daskkm, seconds", "FAISS", "Speed-up", f"Wrong of {N_CHECKED:,}")
        for name in options.workloads:
            compare_predictions(name, *load(options.folder, name)[:2])
        compare_predictions("noise", 2048, np.random.default_rng(0).standard_normal((117_659, 384), "f4"))
    if "large" in options.parts:
        fit_large(options.folder)


if __name__ == "__main__":
    main()
