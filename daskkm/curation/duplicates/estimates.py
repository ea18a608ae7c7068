"""What a search will cost, said before it writes a row."""

from __future__ import annotations

import shutil
from contextlib import closing

import numpy as np

from daskkm.curation.duplicates.corpus import Corpus
from daskkm.curation.duplicates.query import DuplicateQuery
from daskkm.curation.duplicates.segments import record_dtype
from daskkm.curation.stages import Workspace
from daskkm.engine import format_size
from daskkm.errors import InputError
from daskkm.kernels.cpu.backend import CpuBackend
from daskkm.kernels.pairs import Borders

ESTIMATED_ROWS = 8192
_MEASURED_IDS = 256
_MATCH_BYTES = 40  # without the id


def reserve_scratch(space: Workspace, corpus: Corpus, n_rows: int, n_groups: int) -> None:
    """Say how large the scratch files get if every row has a match, and refuse if the disk is too small."""
    needed = 0.0
    for dataset, count in zip(corpus.datasets, [*np.diff(corpus.starts).tolist(), n_rows], strict=True):
        with closing(dataset.row_columns.without_kept()) as ids:
            measured = ids.read(0, min(count, _MEASURED_IDS))
        id_bytes = measured.nbytes / len(measured)
        record = record_dtype(corpus.rank_dtype, dataset.n_features, dataset.values.dtype)
        needed += count * (record.itemsize + id_bytes + 3 + 3 * n_groups / 8)  # 3: statuses, and bits
    needed += n_rows * (_MATCH_BYTES + id_bytes)
    space.say(f"the scratch files will take about {format_size(int(needed))}")

    folder = space.location
    if folder.is_local:
        disk = next(each for each in (folder, *folder.ancestors()) if each.exists())
        free = shutil.disk_usage(disk.path).free
        free += sum(entry.size for entry in folder.listing()) if folder.exists() else 0
        if needed > free:
            raise InputError(
                f"the search needs about {format_size(int(needed))} of scratch files, and the disk of {disk} "
                f"has {format_size(free)} free; make room, or write to another disk"
            )


def count_comparisons(residents: np.ndarray, visits: np.ndarray, n_rows: int, n_references: int) -> int:
    """The most in the first round, from each cluster's share of the rows and of the visits from away."""
    return int(n_rows * (n_rows + 2 * n_references) * (residents @ (residents / 2 + visits)))


def say_comparisons(
    space: Workspace,
    query: DuplicateQuery,
    centers: np.ndarray,
    sample: np.ndarray,
    n_rows: int,
    n_references: int,
) -> None:
    """Estimate them from a sample of unit rows, which may be empty."""
    n_clusters, borders = len(centers), Borders(CpuBackend(), centers, query.threshold)
    sample = sample[:: len(sample) // ESTIMATED_ROWS + 1]
    residents, visits = np.zeros((2, n_clusters))
    for start in range(0, len(sample), 256):
        route, _, clusters = borders.route(CpuBackend(), sample[start : start + 256], query.probes)
        residents += np.bincount(route.home, minlength=n_clusters) / len(sample)
        visits += np.bincount(clusters, minlength=n_clusters) / len(sample)
    if not len(sample):
        residents[0] = 1
    count = count_comparisons(residents, visits, n_rows, n_references)
    space.say(
        f"{n_clusters:,} cluster(s), about {1 + visits.sum():.2f} visit(s) a row and {count:,} comparisons "
        f"({2 * count / (n_rows * (n_rows + 2 * n_references)):.2%} of all pairs)"
    )
