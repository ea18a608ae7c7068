"""What a search for duplicates is asked to do, validated."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Integral, Real

from daskkm.curation.stages import refuse_unusable
from daskkm.errors import InputError
from daskkm.fitting import check_features
from daskkm.fitting.parameters import require_choice
from daskkm.inputs.opened import Dataset
from daskkm.outputs.model import NAN_POLICIES, Model
from daskkm.passes.checks import Check
from daskkm.protocols import Preparation


@dataclass(frozen=True, eq=False)
class DuplicateQuery:
    dataset: Dataset
    threshold: float
    n_clusters: int | None = None
    model: Model | None = None
    probes: int | None = None
    nan_policy: str | None = None  # None: the model's, or else "raise"
    seed: int = 0

    def __post_init__(self) -> None:
        threshold = self.threshold
        if isinstance(threshold, bool) or not isinstance(threshold, Real) or not 0 < threshold <= 1:
            raise InputError(
                f"threshold must be a cosine similarity above 0 and at most 1, not {threshold!r}"
            )
        object.__setattr__(self, "threshold", float(threshold))
        for name, least in (("n_clusters", 1), ("probes", 1), ("seed", 0)):
            value = getattr(self, name)
            is_whole = isinstance(value, Integral) and not isinstance(value, bool)
            if value is not None and not (is_whole and value >= least):
                raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}")
        if self.nan_policy is None:
            object.__setattr__(self, "nan_policy", self.model.nan_policy if self.model else "raise")
        require_choice("nan_policy", self.nan_policy, NAN_POLICIES)
        refuse_unusable(self.dataset, "a search for duplicates")
        n_rows = self.dataset.values.shape[0]
        if self.n_clusters and self.n_clusters > n_rows:
            raise InputError(f"n_clusters={self.n_clusters} is more than the {n_rows} rows")
        if self.model is not None:
            self._check_model(self.model)

    def _check_model(self, model: Model) -> None:
        if self.n_clusters is not None:
            raise InputError("n_clusters and model exclude each other")
        if model.standardize:
            raise InputError(
                "the model is standardised, so its centres do not lie among the unit rows; "
                "leave it out, and centres are fitted for the search"
            )
        check_features(model, self.dataset)

    @property
    def check(self) -> Check:
        return Check(
            Preparation(self.dataset.nodata, unit_norm=True),
            self.nan_policy == "omit" or self.dataset.omits_rows,
        )
