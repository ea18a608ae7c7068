"""An opened input: rows that workers can read, with what belongs to them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from daskkm.files.locations import Location
from daskkm.inputs.catalog import Rows
from daskkm.inputs.choice import Choice, Fitted
from daskkm.inputs.cubes import Cube, shape_like
from daskkm.inputs.messages import check_count
from daskkm.inputs.per_row import Apart, open_apart
from daskkm.inputs.sources.base import ColumnReader, Values
from daskkm.inputs.values import chunk_like, counted, is_dask, is_on_device
from daskkm.protocols.rows import dense_rows

if TYPE_CHECKING:
    from daskkm.inputs.row_columns import RowColumns


@dataclass(frozen=True, eq=False, repr=False)
class Dataset(Rows):
    """What ``KMeans`` takes in place of an array. It holds no stored rows."""

    choice: Choice = Choice()  # noqa: RUF009 (it is immutable)
    weights: Values | None = None
    ids: Values | None = None
    kept: tuple[ColumnReader, ...] = ()
    index: Any = None  # of a pandas frame, so that per-row frames align with it
    locations: tuple[Location, ...] = ()  # what an output must stay clear of
    shards: tuple[Location, ...] = ()  # those of the features alone, in their order
    field_names: tuple[str, ...] = ()
    has_own_order: bool = False  # see Catalog
    # Opens the input again if a model would choose otherwise. It may hold objects that do not pickle.
    reopen: Callable[[Fitted], Dataset | None] | None = None

    def __repr__(self) -> str:
        rows, features = self.values.shape
        return f"<Dataset {self.description}: {rows} × {features} {self.values.dtype}>"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"reopen": None}

    @property
    def n_features(self) -> int:
        return int(self.values.shape[1])

    @property
    def in_memory(self) -> bool:
        """Whether per-row output is due as an array in memory."""
        return not is_dask(self.values) and self.values.in_memory

    @property
    def on_device(self) -> bool:
        return is_on_device(chunk_like(self.values)) if is_dask(self.values) else self.values.on_device

    @property
    def cube(self) -> Cube | None:
        """The shape and coordinates that per-row output gets."""
        return self.place if self.keeps_shape else None

    @property
    def omits_rows(self) -> bool:
        """Whether rows read as NaN on purpose, so that they must be omitted whatever the policy."""
        return self.choice.absent == "omit" and self.absent.count > 0

    @property
    def features(self) -> Fitted:
        return Fitted(self.choice, self.n_features, self.feature_names, self.feature_coords)

    @cached_property
    def row_columns(self) -> RowColumns:
        """The ids and the kept columns. For a Dask input of unknown length, this counts its rows."""
        from daskkm.inputs.row_columns import ArrayColumn, RowColumns

        ids = None if self.ids is None else ArrayColumn("id", self.ids, self.id_type)
        if ids is not None and self.choice.ids is None:
            check_count("ids", ids.n_rows, counted(self.values).shape[0])
        return RowColumns(ids, self.kept)

    def like(self, fitted: Fitted) -> Dataset:
        """With what its options left open chosen as it was for a fit."""
        other = self.reopen and self.reopen(fitted)
        if other is None:
            return self
        if other.values.shape[0] != self.values.shape[0]:
            return other
        return replace(other, weights=self.weights, ids=self.ids, id_type=self.id_type)

    def with_weights(self, weights: Any) -> Dataset:
        """The same rows with other weights: an array, a path or one number. None changes nothing."""
        return self.with_apart(Apart(weights))

    def with_apart(self, apart: Apart) -> Dataset:
        """With weights or ids that are no fields of the input."""
        dataset = self
        if apart.weights is not None:
            weights, files = open_apart(self, apart.weights, "weights", apart)
            dataset = replace(dataset, weights=weights.values, locations=dataset.locations + files)
        if apart.ids is not None:
            ids, files = open_apart(self, apart.ids, "ids", apart)
            dataset = replace(
                dataset, ids=ids.values, id_type=ids.id_type, locations=dataset.locations + files
            )
            dataset = replace(dataset, choice=replace(self.choice, ids=None))
        return dataset

    def shape_output(self, flat: Any, name: str) -> Any:
        """Per-row output as a DataArray if the input was a cube, otherwise as it is."""
        return flat if self.cube is None else shape_like(self.cube, flat, name)

    def locate(self, row: int) -> str | None:
        """Where a row lies, if its number alone does not say: in which shard, or where in the cube."""
        if self.cube is not None and len(self.cube.dims) > 1:
            places = zip(self.cube.dims, np.unravel_index(row, self.cube.shape), strict=True)
            return ", ".join(f"{dim} {index}" for dim, index in places)
        return None if is_dask(self.values) else self.values.locate(row)

    def missing_in(self, row: int) -> str | None:
        """The column, variable or band in which a row has no value."""
        names = self.feature_names or self.feature_coords
        if names is None:
            is_column = self.choice.feature_dim is None and len(self.choice.features) == 1
            return self.choice.features[0] if is_column else None
        values = counted(self.values)
        values = values[row : row + 1].compute() if is_dask(values) else values.read(row, row + 1)
        values = dense_rows(values.get() if is_on_device(values) else values)[0]
        return names[int((~np.isfinite(values) | (values == self.nodata)).argmax())]

    def close(self) -> None:
        """Give up open files and buffers. The dataset stays usable."""
        for part in (self.values, self.weights, self.ids, *self.kept):
            if part is not None and not is_dask(part):
                part.close()
