"""Whole fits with no options, of rows that lie on the device: daskkm beside e-means, if that is installed."""

import argparse
from importlib.util import find_spec

import cupy
import numpy as np

from benchmarks.gpu.data import GPU_WORKLOADS, HALF_WORKLOADS, drawn_on_device
from benchmarks.gpu.speed import timed
from daskkm import KMeans


def fit_daskkm(rows, n_clusters):
    return KMeans(n_clusters, random_state=0, backend="cuda").fit(rows).cluster_centers_


def fit_emeans(rows, n_clusters):
    import torch
    from faiss.contrib.e_means import Emeans

    centers, _ = Emeans(rows.shape[1], n_clusters).train(torch.from_dlpack(rows))
    return centers.cpu().numpy()


def inertia(rows, centers):
    """By exact labels, whoever found the centres."""
    start = centers.astype(np.float32)
    return KMeans(len(start), init=start, max_iter=0, backend="cuda").fit(rows).inertia_


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(HALF_WORKLOADS))
    contestants = {"daskkm": fit_daskkm}
    if find_spec("faiss") and find_spec("torch"):
        contestants["e-means"] = fit_emeans
    else:
        print("e-means is left out: it needs faiss and PyTorch\n")
    print("| Workload | | Fit and labels, s | Inertia a row |\n|---|---|---|---|")
    for name in parser.parse_args().workloads:
        (rows, _), n_clusters = drawn_on_device(name), GPU_WORKLOADS[name].n_clusters
        for contestant, fit in contestants.items():
            try:
                fit(rows, n_clusters)  # both compile kernels on first use
                seconds, centers = timed(fit, rows, n_clusters, repeats=3, patience=2)
            except Exception as error:
                if fit is fit_daskkm:
                    raise
                print(f"| {name} | {contestant} | failed: {type(error).__name__} | |", flush=True)
                continue
            print(
                f"| {name} | {contestant} | {seconds:.3f} | {inertia(rows, centers) / len(rows):.6g} |",
                flush=True,
            )
        del rows
        cupy.get_default_memory_pool().free_all_blocks()  # PyTorch has a pool of its own


if __name__ == "__main__":
    main()
