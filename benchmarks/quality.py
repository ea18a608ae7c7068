"""Inertia and reads of the data on the six workloads, from the given start and with each seeding.

    python -m benchmarks.quality [WORKLOAD ...] [--starts START ...] [--seeds N]

Prints a Markdown table, and exits with status 1 if a figure misses its reference. Nothing here is a
timing, so the machine need not be quiet.
"""

import argparse
import sys

import numpy as np

from benchmarks.workloads import ITERATIONS, WORKLOADS
from daskkm.fitting import Parameters, fit, open_engine_for
from daskkm.inputs.dataset import open_data
from daskkm.passes.labelling import keep_labels

MAX_SEEDING_READS = 16
STARTS = ["given", "auto", "hierarchical", "k-means++", "k-means||"]


def inertia_per_row(rows, centers, labels):
    """Recomputed in float64, so that the fit does not mark its own work."""
    centers, total, step = centers.astype(np.float64), 0.0, 2**15 // rows.shape[1]
    for start in range(0, len(rows), step):
        differences = centers[labels[start : start + step]]
        differences -= rows[start : start + step]
        total += np.vdot(differences, differences)
    return total / len(rows)


def measure(rows, n_clusters, init, seed, backend):
    """Inertia per row after the iterations, and the reads that seeding took."""
    dataset = open_data(rows)
    parameters = Parameters(n_clusters, init=init, max_iter=ITERATIONS, tol=0, seed=seed)
    reads = []
    with open_engine_for(dataset, parameters, backend=backend) as engine:

        def note(progress):
            if progress.phase == "iterating" and not reads:
                reads.append(engine.stats.passes)

        result = fit(engine, dataset, parameters, on_progress=note, observer=keep_labels)
    return inertia_per_row(rows, result.model.centers, np.concatenate(result.labelling.observed)), reads[0]


def report(workload, starts, n_seeds, backend):
    """Prints one line for each start. Returns whether all met their references."""
    rows = workload.rows()
    # On a grid of 2-D rows exact ties are common, and how they fall decides the outcome.
    given_margin, seeded_margin = (0.004, 0.02) if workload.grid else (1e-4, 0.003)
    all_met = True
    for name in starts:
        given = name == "given"
        init = rows[workload.start_positions()] if given else name
        seeds = range(1 if given else n_seeds)
        inertias, reads = zip(
            *(measure(rows, workload.n_clusters, init, s, backend) for s in seeds), strict=True
        )
        worst, reference = max(inertias), workload.given_inertia if given else workload.seeded_inertia
        excess = 0.0 if reference is None else worst / reference - 1
        met = abs(excess) <= given_margin if given else excess <= seeded_margin
        met = met and (name != "k-means++" or max(reads) <= MAX_SEEDING_READS)
        cells = [
            workload.name,
            name.replace("|", r"\|"),
            f"{worst:.7g}",
            "" if reference is None else f"{reference:.7g}",
            "" if reference is None else f"{excess:+.3%}",
            str(max(reads)),
            "" if reference is None and name != "k-means++" else "yes" if met else "NO",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
        all_met = all_met and met
    return all_met


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)}")
    parser.add_argument("--starts", nargs="+", choices=STARTS, default=STARTS)
    parser.add_argument("--seeds", type=int, default=1, help="report the worst of so many seeds")
    parser.add_argument("--backend", default="auto")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"unknown workload {unknown.pop()}")
    print("| Workload | Start | Inertia per row | Reference | Difference | Seeding reads | Met |")
    print("|---|---|---|---|---|---|---|")
    met = [
        report(WORKLOADS[name], arguments.starts, arguments.seeds, arguments.backend)
        for name in arguments.workloads or WORKLOADS
    ]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
