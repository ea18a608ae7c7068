"""Many clusters of real embeddings, beside SuperKMeans and FAISS, in one process and on all its cores.

    python -m benchmarks.embeddings FOLDER [--workloads ...] [--parts fit predict start]

FOLDER is what benchmarks.make_embeddings wrote.

fit      training on all rows and labelling them
predict  labelling alone, beside FAISS's flat search, also on isotropic noise
start    the hierarchical start beside one labelling pass: all tokens, k = 65,536, two workers of 2 GB
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path

import faiss
import numpy as np
from superkmeans import SuperKMeans

from benchmarks.memory import measure
from daskkm import KMeans
from tests import oracle

CLUSTERS = {"glosses": 2048, "tokens": 8192, "token-pairs": 4096}
N_CHECKED, N_QUERIES, N_NEIGHBOURS = 20_000, 2000, 10
SCANNED_SHARE = 0.005


def load(folder, name):
    if name == "glosses":
        return np.load(folder / "glosses.npy")
    tokens = np.load(folder / "tokens.npy", mmap_mode="r")
    if name == "tokens":
        return tokens[np.random.default_rng(0).choice(len(tokens), 500_000, replace=False)].astype("f4")
    # 768 features: a token beside the next.
    firsts = np.random.default_rng(0).choice(len(tokens) - 1, 150_000, replace=False)
    return np.hstack([tokens[firsts], tokens[firsts + 1]]).astype("f4") / np.float32(2**0.5)


def timed(function, *arguments):
    """The fastest of three calls, or of as many as begin within half a minute."""
    times = []
    while len(times) < 3 and sum(times) < 30:
        began = time.perf_counter()
        result = function(*arguments)
        times.append(time.perf_counter() - began)
    return min(times), result


def fit_daskkm(rows, n_clusters, max_iter):
    model = KMeans(n_clusters, max_iter=max_iter, random_state=0, backend="cpu").fit(rows)
    return model.cluster_centers_, model.labels_


def fit_superkmeans(rows, n_clusters, hierarchical):
    model = SuperKMeans(n_clusters, rows.shape[1], hierarchical=hierarchical, iters=10, sampling_fraction=1.0)
    centers = model.train(rows)
    return centers, model.assign_training_points(rows, centers)


FITS = {
    "daskkm, max_iter=0": partial(fit_daskkm, max_iter=0),
    "daskkm, max_iter=1": partial(fit_daskkm, max_iter=1),
    "SuperKMeans, flat": partial(fit_superkmeans, hierarchical=False),
    "SuperKMeans, hierarchical": partial(fit_superkmeans, hierarchical=True),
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


def compare_fits(name, rows):
    n_clusters, rng = CLUSTERS[name], np.random.default_rng(1)
    checked, queries = (rng.choice(len(rows), count, replace=False) for count in (N_CHECKED, N_QUERIES))
    neighbours = flat_search(rows[queries], rows, N_NEIGHBOURS + 1)[:, 1:]
    title = f"{name}: {len(rows):,} × {rows.shape[1]}, k = {n_clusters:,}"
    print_head(title, "Seconds", "Inertia a row", f"Wrong of {N_CHECKED:,}", "Imbalance", "Recall")
    for peer, fit in FITS.items():
        fit(rows[:20_000], 600)  # loads or compiles the kernels
        seconds, (centers, labels) = timed(fit, rows, n_clusters)
        labels, exact = labels.astype(np.int64), exact_labels(rows[checked], centers)
        print_row(
            peer,
            f"{seconds:.3g}",
            f"{np.square(rows[checked] - centers[exact].astype(np.float64)).sum() / N_CHECKED:.4f}",
            np.count_nonzero(labels[checked] != exact),
            f"{n_clusters * np.square(np.bincount(labels) / len(rows)).sum():.2f}",
            f"{recall(rows[queries], neighbours, centers, labels):.3f}",
        )


def compare_predictions(name, rows, n_clusters):
    model = KMeans(n_clusters, max_iter=0, random_state=0, backend="cpu").fit(rows)
    (ours, labels), (theirs, _) = timed(model.predict, rows), timed(flat_search, rows, model.cluster_centers_)
    n_wrong = np.count_nonzero(labels[:N_CHECKED] != exact_labels(rows[:N_CHECKED], model.cluster_centers_))
    print_row(name, f"{ours:.3g}", f"{theirs:.3g}", f"{theirs / ours:.2f}×", n_wrong)


def time_start(folder):
    with tempfile.TemporaryDirectory() as scratch:
        options = ["-k", "65536", "--max-iter", "0", "--seed", "0", "--workers", "2", "--memory-limit", "2GB"]
        measured = measure([folder / "tokens.npy", *options, "--backend", "cpu"], Path(scratch, "out"))
    phases = measured.record["seconds"]["phases"]
    print(
        f"\nk = 65,536: the start took {phases['seeding']:.0f} s, and labelling {phases['labelling']:.0f} s."
    )
    print(f"The larger worker's peak was {measured.other_peaks[0] / 1e6:.0f} MB.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--workloads", nargs="+", choices=list(CLUSTERS), default=list(CLUSTERS))
    parts = ["fit", "predict", "start"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    if "fit" in options.parts:
        for name in options.workloads:
            compare_fits(name, load(options.folder, name))
    if "predict" in options.parts:
        print_head("`predict`", "daskkm, seconds", "FAISS", "Speed-up", f"Wrong of {N_CHECKED:,}")
        for name in options.workloads:
            compare_predictions(name, load(options.folder, name), CLUSTERS[name])
        compare_predictions("noise", np.random.default_rng(0).standard_normal((117_659, 384), "f4"), 2048)
    if "start" in options.parts:
        time_start(options.folder)


if __name__ == "__main__":
    main()
