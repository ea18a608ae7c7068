"""Fits for several numbers of clusters that share their reads, and the measures that compare them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

from daskkm.engine import BaseEngine
from daskkm.engine.held import StateLost
from daskkm.files.locations import Location
from daskkm.fitting.driver import MAX_LOSSES, Fit, fit, open_sample
from daskkm.fitting.parameters import Parameters
from daskkm.fitting.planning import fit_footprints
from daskkm.fitting.prediction import check_for, locating_bad_rows
from daskkm.fitting.shared_reads import PassListener, SharedReads
from daskkm.inputs.dataset import Dataset
from daskkm.passes.base import centers_footprint
from daskkm.passes.labelling import Observer
from daskkm.passes.separation import MeasureSeparation
from daskkm.protocols import Backend
from daskkm.protocols.passes import Footprint

_RANKED_BYTES_PER_ROW = 24  # two labels and distances
_MEASURE_BYTES_PER_ROW = 96  # those, and NumPy's temporaries


@dataclass(frozen=True, eq=False)
class MeasuredFit:
    fit: Fit
    silhouette: float
    davies_bouldin: float

    @property
    def imbalance(self) -> float:
        """1 if the clusters have equal sizes, and k if one holds all rows."""
        shares = self.fit.model.sizes / self.fit.model.sizes.sum()
        return len(shares) * float(np.square(shares).sum())


def sweep_footprint(dataset: Dataset, fits: Sequence[Parameters]) -> Footprint:
    """Of a read in which each fit runs its largest pass. A thread applies those passes one at a time."""
    values, (n_rows, n_features) = dataset.values, dataset.values.shape
    groups = []
    for each in fits:
        centers = centers_footprint(each.n_clusters, n_features, values.dtype, True)
        groups.append(fit_footprints(each, centers, n_rows, values))

    def total(field: str) -> int:
        return sum(max(getattr(footprint, field) for footprint in group) for group in groups)

    def per_worker(backend: Backend, rows: int) -> int:
        return sum(max(footprint.sizes(backend, rows)[0] for footprint in group) for group in groups)

    def per_thread(backend: Backend, rows: int) -> int:
        return max(footprint.sizes(backend, rows)[1] for group in groups for footprint in group)

    return Footprint(
        per_worker,
        per_thread,
        host_per_thread=lambda _, rows: rows * _MEASURE_BYTES_PER_ROW,
        device_per_thread=lambda _, rows: rows * _RANKED_BYTES_PER_ROW,
        per_row=total("per_row"),
        total=total("total"),
        partial=total("partial"),
        on_host=total("on_host"),
        purpose=f"a read that {len(fits)} fits share",
        remedy="sweep fewer values of k at a time",
    )


def sweep(
    engine: BaseEngine,
    dataset: Dataset,
    fits: Sequence[Parameters],
    checkpoints: Location,
    on_pass: PassListener,
    observer: Observer | None = None,
) -> dict[int, MeasuredFit]:
    """By number of clusters, which is all that ``fits`` differ in. Each has a file in ``checkpoints``.

    The ``observer`` sees the labels of the first.
    """
    for _ in range(MAX_LOSSES - 1):
        with suppress(StateLost):  # the fits go on from their checkpoints, with the same sample
            return _sweep_once(engine, dataset, fits, checkpoints, on_pass, observer)
    return _sweep_once(engine, dataset, fits, checkpoints, on_pass, observer)


def _sweep_once(
    engine: BaseEngine,
    dataset: Dataset,
    fits: Sequence[Parameters],
    checkpoints: Location,
    on_pass: PassListener,
    observer: Observer | None,
) -> dict[int, MeasuredFit]:
    shared, largest = SharedReads(engine), fits[-1]
    sample = statistics = None

    def fit_and_measure(parameters: Parameters) -> MeasuredFit:
        n_clusters = parameters.n_clusters
        own = shared.proxy(n_clusters, engine)
        found = fit(
            own,
            dataset,
            parameters,
            checkpoint=checkpoints / f"k-{n_clusters}.npz",
            observer=observer if parameters is fits[0] else None,
            sample=sample and shared.proxy(n_clusters, sample),
            statistics=statistics,
        )
        if n_clusters == 1:
            return MeasuredFit(found, math.nan, math.nan)
        centers = found.model.centers
        separation = own.reduce(MeasureSeparation(check_for(found.model, dataset).preparation, centers))
        return MeasuredFit(found, separation.silhouette, separation.davies_bouldin(centers))

    with locating_bad_rows(dataset), ExitStack() as sample_stack:

        def before_pass(read: BaseEngine, n_running: int) -> None:
            if read is engine:  # passes over a sample come first, so its memory can go back
                sample_stack.close()
            on_pass(read, n_running)

        if largest.sample_rows(engine.shape[0]) is not None:
            assert largest.seed is not None
            on_pass(engine, len(fits))
            sample, statistics = open_sample(engine, dataset, largest, largest.seed)
            sample_stack.enter_context(sample)
        return shared.run({each.n_clusters: partial(fit_and_measure, each) for each in fits}, before_pass)
