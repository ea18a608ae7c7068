"""What one call of a fitted model costs, beside scikit-learn and FAISS.

    python -m benchmarks.calls [--rows EMBEDDINGS.npy] [--n-rows N] [--seconds S]

Times a one-row predict at k = 1,024, and the 8 nearest centres of all rows at k = 2,048. Without --rows, the
rows are generated with 384 features. Prints a Markdown table, and exits with status 1 if a label is not exact
or a target is missed. The machine must be quiet.
"""

import argparse
import sys
import time
from itertools import cycle

import faiss
import numpy as np
import sklearn.cluster

from daskkm import KMeans

N_CHECKED = 300
TOP = 8


def median_seconds(calls, seconds):
    """The calls take turns of a tenth of a second, so that a drift in the machine's speed hits all alike."""
    times = {name: [] for name in calls}
    for call in calls.values():
        call()
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        for name, call in calls.items():
            turn_ends = time.perf_counter() + 0.1
            while (began := time.perf_counter()) < turn_ends:
                call()
                times[name].append(time.perf_counter() - began)
    return {name: float(np.median(each)) for name, each in times.items()}


def exact_ranks(rows, centers, n):
    centers = centers.astype(np.float64)
    return np.array([np.square(centers - row).sum(axis=1).argsort(kind="stable")[:n] for row in rows])


def models(rows, n_clusters):
    """daskkm's model, and a FAISS index of the same centres."""
    model = KMeans(n_clusters, init="random", max_iter=3, random_state=0).fit(rows)
    index = faiss.IndexFlatL2(rows.shape[1])
    index.add(model.cluster_centers_)
    return model, index


def one_row(rows, seconds):
    ours, index = models(rows, 1024)
    centers = ours.cluster_centers_
    theirs = sklearn.cluster.KMeans(len(centers), init=centers, max_iter=1).fit(centers)
    queries = rows[:N_CHECKED, None]
    is_exact = np.array_equal([ours.predict(row) for row in queries], exact_ranks(queries[:, 0], centers, 1))
    stream = cycle(queries)
    calls = {
        "daskkm": lambda: ours.predict(next(stream)),
        "scikit-learn": lambda: theirs.predict(next(stream)),
        "FAISS": lambda: index.search(next(stream), 1),
    }
    times = median_seconds(calls, seconds)
    show("one-row predict, k = 1,024", times, is_exact)
    return is_exact and times["daskkm"] < 2 * times["scikit-learn"]


def top_centers(rows, seconds):
    model, index = models(rows, 2048)
    expected = exact_ranks(rows[:N_CHECKED], model.cluster_centers_, TOP)
    is_exact = np.array_equal(model.nearest_centers(rows, TOP)[1][:N_CHECKED], expected)
    calls = {
        "daskkm": lambda: model.nearest_centers(rows, TOP),
        "daskkm predict": lambda: model.predict(rows),
        "FAISS": lambda: index.search(rows, TOP),
    }
    times = median_seconds(calls, seconds)
    show(f"top {TOP} of {len(rows):,} rows, k = 2,048", times, is_exact)
    return is_exact and times["daskkm"] <= min(2 * times["daskkm predict"], times["FAISS"])


def show(task, times, is_exact):
    for name, seconds in times.items():
        exact = ("yes" if is_exact else "NO") if name == "daskkm" else ""
        print(f"| {task} | {name} | {1000 * seconds:.3f} | {times['daskkm'] / seconds:.2f} | {exact} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rows", help="a .npy file of embeddings")
    parser.add_argument("--n-rows", type=int, default=120_000, help="the most rows to use")
    parser.add_argument("--seconds", type=float, default=20, help="to spend on timing each task")
    arguments = parser.parse_args()
    if arguments.rows:
        rows = np.array(np.load(arguments.rows, mmap_mode="r")[: arguments.n_rows], np.float32)
    else:
        rows = np.random.default_rng(0).standard_normal((arguments.n_rows, 384), np.float32)
    print("| Task | Call | Milliseconds | daskkm's time over this | Exact |\n|---|---|---|---|---|")
    met = [task(rows, arguments.seconds) for task in (one_row, top_centers)]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
