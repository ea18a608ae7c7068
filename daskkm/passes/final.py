"""The pass that ends a fit. On a GPU it totals the clusters there, and brings no distance to the host."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import numpy as np

from daskkm.engine.rows import store
from daskkm.kernels.accumulators import FLOAT64_LIMBS
from daskkm.kernels.cuda import is_device_array
from daskkm.passes.base import SummingPass, rows_of
from daskkm.passes.checks import refuse_overflow
from daskkm.passes.labelling import Labelling, LabelRows, Observer, OpenWriter
from daskkm.passes.prepared import PreparedData
from daskkm.passes.prices import Pricing
from daskkm.protocols import Array, Backend, Block, Rows, Totals

if TYPE_CHECKING:
    from daskkm.kernels.cuda.backend import CudaBackend


@dataclass(frozen=True, eq=False)
class FillLabels:
    """The observer that writes labels into an array of this process, on the host or on its GPU."""

    output: Array

    def __call__(self, backend: Backend, rows: Rows, start: int, labels: Array) -> list[object]:
        store((self.output,), start, (labels if is_device_array(self.output) else backend.download(labels),))
        return []


@dataclass(frozen=True, eq=False)
class _TallyOnDevice(SummingPass[Totals]):
    """Each cluster's rows and weight, with its inertia as the only column of the sums."""

    fill: FillLabels | None

    @property
    def n_limbs(self) -> int:
        return FLOAT64_LIMBS

    def apply(self, backend: Backend, context: object, block: Block) -> object:
        rows = rows_of(block, self.preparation)
        assignment = backend.assign(rows, context)
        partial = cast("CudaBackend", backend).tally(assignment, block.weights, len(self.centers))
        if self.fill is not None:
            self.fill(backend, rows, block.start, assignment.labels)
        return partial

    def finish(self, backend: Backend, context: object, total: object) -> Totals:
        return backend.totals(self.rounded(backend, total))


def label_all(
    data: PreparedData,
    centers: np.ndarray,
    open_writer: OpenWriter | None,
    observer: Observer | None,
    pricing: Pricing | None = None,
) -> Labelling:
    """Label and score all rows, and check them if no pass has."""
    engine, checked = data.engine, data.summary
    write, receipts = open_writer() if open_writer else (None, None)
    needs_host = write is not None or pricing is not None or not isinstance(observer, FillLabels | None)
    if engine.backend_name != "cuda" or checked is None or needs_host:
        return engine.reduce(
            LabelRows(data.check, centers, write, observer, receipts=receipts, pricing=pricing)
        )
    totals = engine.reduce(_TallyOnDevice(data.preparation, centers, cast("FillLabels | None", observer)))
    inertias, n_labelled = totals.sums[:, 0].copy(), int(totals.counts.sum())
    with np.errstate(over="ignore"):
        inertia = float(inertias.sum())
    refuse_overflow(inertia)
    n_omitted, n_zero_rows = engine.shape[0] - n_labelled, checked.n_finite - n_labelled
    return Labelling(inertia, totals.counts, n_omitted, n_zero_rows, [], totals.weights.copy(), inertias)
