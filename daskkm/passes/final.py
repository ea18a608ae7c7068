"""The pass that ends a fit. On a GPU it totals the clusters there, and brings no distance to the host."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import numpy as np

from daskkm.engine.rows import store
from daskkm.kernels.cuda import is_device_array
from daskkm.passes.base import rows_of
from daskkm.passes.checks import refuse_overflow
from daskkm.passes.labelling import Labelling, LabelRows, Observer, Writer
from daskkm.passes.prepared import PreparedData
from daskkm.protocols import Array, Backend, Block, Preparation, Rows, Totals

if TYPE_CHECKING:
    from daskkm.kernels.cuda.backend import CudaBackend
    from daskkm.kernels.cuda.launcher import DeviceCenters
    from daskkm.kernels.cuda.partials import Partial


@dataclass(frozen=True, eq=False)
class FillLabels:
    """The observer that writes labels into an array of this process, on the host or on its GPU."""

    output: Array

    def __call__(self, backend: Backend, rows: Rows, start: int, labels: Array) -> list[object]:
        store((self.output,), start, (labels if is_device_array(self.output) else backend.download(labels),))
        return []


@dataclass(frozen=True, eq=False)
class _TallyOnDevice:
    """Pass: each cluster's rows and weight, with its inertia as the only column of the sums."""

    preparation: Preparation
    centers: np.ndarray
    fill: FillLabels | None

    def begin(self, backend: Backend, dtype: np.dtype) -> DeviceCenters:
        return backend.load_centers(self.centers, dtype)

    def apply(self, backend: Backend, context: DeviceCenters, block: Block) -> Partial:
        rows = rows_of(block, self.preparation)
        assignment = backend.assign(rows, context)
        partial = cast("CudaBackend", backend).tally(assignment, block.weights, len(self.centers))
        if self.fill is not None:
            self.fill(backend, rows, block.start, assignment.labels)
        return partial

    def merge(self, backend: Backend, left: Partial | Totals, right: Partial | Totals) -> Partial:
        return backend.merge(left, right)

    def export(self, backend: Backend, value: Partial | Totals) -> Totals:
        return backend.totals(value)

    def finish(self, backend: Backend, context: DeviceCenters, value: Partial | Totals) -> Totals:
        return backend.totals(value)


def label_all(
    table: PreparedData, centers: np.ndarray, write: Writer | None, observer: Observer | None
) -> Labelling:
    """Label and score all rows, and check them if no pass has."""
    engine, checked = table.engine, table.summary
    needs_host = write is not None or not isinstance(observer, FillLabels | None)
    if engine.backend_name != "cuda" or checked is None or needs_host:
        return engine.reduce(LabelRows(table.check, centers, write, observer))
    totals = engine.reduce(_TallyOnDevice(table.preparation, centers, cast("FillLabels | None", observer)))
    inertias, n_labelled = totals.sums[:, 0].copy(), int(totals.counts.sum())
    with np.errstate(over="ignore"):
        inertia = float(inertias.sum())
    refuse_overflow(inertia)
    n_omitted, n_zero_rows = engine.shape[0] - n_labelled, checked.n_finite - n_labelled
    return Labelling(inertia, totals.counts, n_omitted, n_zero_rows, [], totals.weights.copy(), inertias)
