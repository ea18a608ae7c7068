"""The bounded sample behind the report, picked up while the rows are labelled so that it costs no read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add

import numpy as np

from daskkm.curation.selection import Selection
from daskkm.fitting.summary import MAX_FEATURE_COLUMNS
from daskkm.inputs.opened import Dataset
from daskkm.protocols import Array, Backend, Rows
from daskkm.protocols.rows import row_bytes_of, stack_rows
from daskkm.report.features import Profile
from daskkm.report.maps import MapGrid, grid_of

MAX_ROWS = 4000
MAX_VALUES = 2**21  # wide rows are sampled more thinly


@dataclass(frozen=True, eq=False)
class ReportSample:
    rows: Array  # dense or sparse, prepared as the centres are; none is omitted
    labels: np.ndarray
    map_labels: np.ndarray  # flat, in the grid's order
    n_excluded: int = 0  # these two are of all rows
    profile: Profile | None = None


@dataclass(frozen=True, eq=False)
class Sampler:
    """Watches each block as it is labelled, on the workers."""

    positions: np.ndarray
    grid: MapGrid | None
    profiles: bool = False
    selection: Selection | None = None

    @classmethod
    def for_dataset(
        cls, dataset: Dataset, shape: tuple[int, int], selection: Selection | None = None
    ) -> Sampler:
        """``shape`` is the engine's, since a Dask array may not know its own."""
        values_per_row = max(1, row_bytes_of(dataset.values) // dataset.values.dtype.itemsize)
        sampler = cls.for_table((shape[0], values_per_row), grid_of(dataset.cube))
        profiles = bool(feature_titles(dataset)) and shape[1] <= MAX_FEATURE_COLUMNS
        return replace(sampler, profiles=profiles, selection=selection)

    @classmethod
    def for_table(cls, shape: tuple[int, int], grid: MapGrid | None) -> Sampler:
        n_rows, n_features = shape
        count = min(n_rows, MAX_ROWS, max(MAX_VALUES // n_features, 16))
        return cls(np.sort(np.random.default_rng(0).choice(n_rows, count, replace=False)), grid)

    def __call__(self, backend: Backend, rows: Rows, start: int, labels: np.ndarray) -> list[ReportSample]:
        stop = start + len(labels)
        offsets = self.positions[slice(*np.searchsorted(self.positions, [start, stop]))] - start
        offsets = offsets[labels[offsets] >= 0]
        on_map = self.grid.positions(start, stop) - start if self.grid else offsets[:0]
        retained = (self.selection or Selection()).read(start, stop, check=False)
        n_excluded = len(labels) - int(np.count_nonzero(retained))
        if not (len(offsets) or len(on_map) or n_excluded or self.profiles):
            return []
        profile = (
            Profile.of(backend, rows, np.flatnonzero((labels < 0) & retained)) if self.profiles else None
        )
        picked = backend.gather(rows, offsets) if len(offsets) else np.empty((0, rows.values.shape[1]))
        return [ReportSample(picked, labels[offsets], labels[on_map], n_excluded, profile)]


def feature_titles(dataset: Dataset) -> Sequence[str] | None:
    """The names, or such as "wavelength 665" for features that only have coordinates."""
    kind = dataset.choice.feature_dim or ("band" if dataset.cube else "column")
    return dataset.feature_names or [f"{kind} {label}" for label in dataset.feature_coords or ()] or None


def join_samples(parts: list[ReportSample], shape: tuple[int, int]) -> ReportSample:
    """A resumed run has no profile if an earlier release labelled some of the rows."""
    no_labels, (n_rows, n_features) = np.empty(0, np.int32), shape
    profiles = [part.profile for part in parts if part.profile]
    is_whole = sum(profile.n_rows for profile in profiles) == n_rows
    return ReportSample(
        stack_rows([np.empty((0, n_features)), *(part.rows for part in parts)]),
        np.concatenate([no_labels, *(part.labels for part in parts)]),
        np.concatenate([no_labels, *(part.map_labels for part in parts)]),
        sum(part.n_excluded for part in parts),
        reduce(add, profiles) if is_whole else None,
    )
