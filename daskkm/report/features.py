"""What the report says of a table's features. It is gathered while the rows are labelled."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from typing import NamedTuple

import numpy as np

from daskkm.outputs.model import Model
from daskkm.passes.checks import Statistics
from daskkm.protocols import Backend, Preparation, Rows
from daskkm.protocols.rows import dense_rows
from daskkm.report.document import Listing, percent, rounded, shortened

_ROWS_AT_ONCE = 4096


@dataclass(frozen=True, eq=False)
class Profile:
    """Of some rows, as they are clustered."""

    n_rows: int
    missing: np.ndarray  # for each feature, the omitted rows that have no value in it
    statistics: Statistics

    @classmethod
    def of(cls, backend: Backend, rows: Rows, omitted: np.ndarray) -> Profile:
        """``omitted`` are the offsets of the rows whose omission is to be explained."""
        stored, nodata = replace(rows, preparation=Preparation()), rows.preparation.nodata
        missing = np.zeros(rows.values.shape[1], np.int64)
        for start in range(0, len(omitted), _ROWS_AT_ONCE):
            values = dense_rows(backend.gather(stored, omitted[start : start + _ROWS_AT_ONCE]))
            missing += (~np.isfinite(values) | (values == nodata)).sum(axis=0)
        found = backend.moments(rows)
        statistics = Statistics(
            found.n_valid, found.n_valid, found.weight, found.mean, found.squared_deviations
        )
        return cls(rows.values.shape[0], missing, statistics)

    def __add__(self, other: Profile) -> Profile:
        return Profile(
            self.n_rows + other.n_rows, self.missing + other.missing, self.statistics + other.statistics
        )

    def to_arrays(self) -> dict[str, np.ndarray]:
        *counts, mean, squares = astuple(self.statistics)
        return {
            "profile_counts": np.array([self.n_rows, *counts]),
            "profile": np.stack([self.missing, mean, squares]),
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Profile | None:
        if "profile" not in arrays:
            return None
        (n_rows, n_finite, n_valid, weight), (missing, mean, squares) = (
            arrays["profile_counts"],
            arrays["profile"],
        )
        statistics = Statistics(int(n_finite), int(n_valid), float(weight), mean, squares)
        return cls(int(n_rows), missing.astype(np.int64), statistics)


class Feature(NamedTuple):
    name: str
    mean: float  # in the units of the input
    share: float  # of the variance of the rows as they are clustered
    missing: int


def describe_features(profile: Profile | None, model: Model, names: Sequence[str] | None) -> list[Feature]:
    if profile is None or not names:
        return []
    squares = profile.statistics.squared_deviations
    means, shares = model.in_input_units(profile.statistics.mean[None])[0], squares / (squares.sum() or 1)
    return list(map(Feature, names, means.tolist(), shares.tolist(), profile.missing.tolist()))


def omissions(features: Sequence[Feature]) -> dict[str, int]:
    """By name, the most frequent first."""
    return {
        each.name: each.missing for each in sorted(features, key=lambda each: -each.missing) if each.missing
    }


def variance_note(features: Sequence[Feature], model: Model) -> str:
    note = "A feature's share of the variance is its weight in the distances."
    largest = max(features, key=lambda each: each.share)
    if largest.share > 0.5 and largest.share > 1.5 / len(features) and not model.standardize:
        note += f" Here {shortened(largest.name, 80)} has most of it; standardising would even that out."
    return note


def listing(features: Sequence[Feature], model: Model) -> Listing:
    n_columns = 4 if omissions(features) else 3
    columns = ["Feature", "Mean of all rows", "Share of the variance", "Omitted rows without it"]
    rows = [[each.name, rounded(each.mean), percent(each.share), f"{each.missing:,}"] for each in features]
    cells = [row[:n_columns] for row in rows]
    return Listing("Features", variance_note(features, model), columns[:n_columns], cells, numeric=(1, 2, 3))
