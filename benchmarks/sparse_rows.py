"""Ten Lloyd iterations on sparse rows against scikit-learn, from the same start and on the same cores.

python -m benchmarks.sparse_rows [--rows 200000] [--features 100000] [-k 100] [--repeats 1]
"""

import argparse
import time

import numpy as np
import scipy.sparse as sp
import sklearn.cluster
from sklearn.preprocessing import normalize

import daskkm

ITERATIONS, VALUES_PER_ROW, N_TOPICS = 10, 50, 200


def documents(n_rows, n_features, words, dtype):
    """Unit rows. "zipf" words are like text, half of them from a topic; "uniform" ones defeat any cache."""
    rng, shape = np.random.default_rng(0), (n_rows, VALUES_PER_ROW)
    if words == "uniform":
        indices = rng.integers(n_features, size=shape)
    else:
        ranks = ((n_features / 10 + 1) ** rng.random(shape) * 10 - 10).astype(np.int64)
        shifts = rng.integers(n_features, size=N_TOPICS)[rng.integers(N_TOPICS, size=(n_rows, 1))]
        indices = rng.permutation(n_features)[(ranks + shifts * (rng.random(shape) < 0.5)) % n_features]
    indptr = np.arange(n_rows + 1, dtype=np.int32) * VALUES_PER_ROW
    values = rng.uniform(0.2, 1, indices.size).astype(dtype)
    rows = sp.csr_matrix((values, indices.ravel().astype(np.int32), indptr), (n_rows, n_features))
    rows.sum_duplicates()
    return normalize(rows)


def timed_fit(kind, rows, start):
    model, began = kind(len(start), init=start, n_init=1, max_iter=ITERATIONS, tol=0), time.perf_counter()
    model.fit(rows)
    return time.perf_counter() - began, model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--features", type=int, default=100_000)
    parser.add_argument("-k", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=1, help="the fastest counts")
    parser.add_argument("--cases", nargs="+", default=["zipf:float32", "zipf:float64", "uniform:float32"])
    options = parser.parse_args()
    print("| Words | Type | Values a row | daskkm, s | scikit-learn, s | Iterations | Speed-up | Inertias |")
    print("|---" * 8 + "|")
    for words, dtype in (case.split(":") for case in options.cases):
        rows = documents(options.rows, options.features, words, dtype)
        start, kinds = rows[: options.k].toarray(), (daskkm.KMeans, sklearn.cluster.KMeans)
        for kind in kinds:  # compile and load
            timed_fit(kind, rows[:200], start[:2])
        trials = [[timed_fit(kind, rows, start) for kind in kinds] for _ in range(options.repeats)]
        (our_seconds, ours), (their_seconds, theirs) = (
            min(runs, key=lambda run: run[0]) for runs in zip(*trials, strict=True)
        )
        print(
            f"| {words} | {dtype} | {rows.nnz / options.rows:.1f} | {our_seconds:.2f} | {their_seconds:.2f} "
            f"| {ours.n_iter_}, {theirs.n_iter_} | {their_seconds / our_seconds:.2f} "
            f"| {ours.inertia_ / theirs.inertia_:.5f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
