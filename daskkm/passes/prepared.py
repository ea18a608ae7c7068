"""The data as the algorithms see it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from daskkm.engine import BaseEngine
from daskkm.errors import InputError
from daskkm.passes.base import Together
from daskkm.passes.checks import Check, Statistics
from daskkm.protocols import Outcome, Pass, Preparation, center_dtype


@dataclass(frozen=True)
class RowSummary:
    """What a fit needs to know of all rows, once they have passed the checks."""

    n_finite: int
    variance: float  # mean over the features of the prepared rows; 0 if no tolerance needs it


class PreparedData:
    """Prepared rows behind an engine. The first pass over them, whatever it does, also checks them."""

    def __init__(
        self,
        engine: BaseEngine,
        preparation: Preparation,
        n_clusters: int,
        *,
        omit: bool,
        needs_variance: bool = True,
        name: str = "the data",
    ) -> None:
        self.engine = engine
        self.preparation = preparation
        self.n_clusters = n_clusters
        self.check = Check(preparation, omit)
        self.summary: RowSummary | None = None
        self.statistics: Statistics | None = None
        self._needs_variance = needs_variance
        self._name = name

    @property
    def n_features(self) -> int:
        return self.engine.shape[1]

    @property
    def center_dtype(self) -> np.dtype:
        return center_dtype(self.engine.dtype)

    @property
    def variance(self) -> float:
        assert self.summary is not None, "known after the first pass"
        return self.summary.variance

    def reduce(self, job: Pass[Outcome]) -> Outcome:
        if self.summary is not None:
            return self.engine.reduce(job)
        statistics, outcome = self.engine.reduce(Together((self.check, job)))
        self._accept(statistics)
        return outcome

    def measure(self) -> Statistics:
        """The statistics, from a pass of their own unless an earlier one took them."""
        return self.statistics or self._accept(self.engine.reduce(self.check))

    @property
    def counts_suffice(self) -> bool:
        """Whether the cluster sizes of a Lloyd step can stand in for the checks, which cost as much."""
        if self.summary is not None or self._needs_variance:
            return False
        if not self.preparation.unit_norm:
            return True
        # Counts cannot tell a zero row from a bad one, so either costs a pass of the checks. That is a good
        # bet only on a GPU that keeps the rows. A float64 norm may also overflow without a trace.
        engine = self.engine
        return engine.backend_name == "cuda" and engine.dtype != np.float64 and not engine.plan.bytes_per_pass

    def accept_counts(self, n_labelled: int, has_weight: bool) -> None:
        if n_labelled < self.engine.shape[0] and (self.preparation.unit_norm or not self.check.omit):
            self.measure()  # names a bad row, and counts the zero rows
            return
        self._refuse_too_little(n_labelled, has_weight)
        self.summary = RowSummary(n_labelled, 0.0)

    def _accept(self, statistics: Statistics) -> Statistics:
        self._refuse_too_little(statistics.n_valid, statistics.weight > 0)
        self.summary = RowSummary(statistics.n_finite, float(statistics.variances.mean()))
        self.statistics = statistics
        return statistics

    def _refuse_too_little(self, n_valid: int, has_weight: bool) -> None:
        if n_valid < self.n_clusters:
            raise InputError(
                f"n_clusters={self.n_clusters} is more than the {n_valid} usable rows of {self._name} "
                f"({self.engine.shape[0] - n_valid} are omitted)"
            )
        if not has_weight:
            raise InputError(f"the weights are zero for all usable rows of {self._name}")
