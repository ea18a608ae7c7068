"""An opened input: rows that workers can read, with what belongs to them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from daskkm.errors import InputError
from daskkm.files.locations import Location
from daskkm.inputs.catalog import Use
from daskkm.inputs.choice import Choice, Fitted
from daskkm.inputs.cubes import Cube, shape_like
from daskkm.inputs.messages import listed
from daskkm.inputs.paths import check_same_order, path_exists
from daskkm.inputs.per_row import open_apart
from daskkm.inputs.sources.base import Absent, ColumnReader, Values
from daskkm.inputs.values import chunk_like, counted, is_dask, is_on_device
from daskkm.protocols.rows import dense_rows

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

    from daskkm.inputs.row_columns import RowColumns


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """What ``KMeans`` takes in place of an array. It holds no stored rows."""

    values: Values
    description: str
    choice: Choice = Choice()  # noqa: RUF009 (it is immutable)
    feature_names: tuple[str, ...] | None = None
    feature_coords: tuple[str, ...] | None = None  # labels that are no names, such as wavelengths or dates
    nodata: float | None = None
    absent: Absent = Absent()  # noqa: RUF009
    weights: Values | None = None
    ids: Values | None = None
    id_type: pa.DataType | None = None  # if their NumPy type does not say it all
    kept: tuple[ColumnReader, ...] = ()
    place: Cube | None = None  # where the rows lie, which weights and ids must match
    keeps_shape: bool = False
    index: pd.Index | None = None  # of a pandas frame, so that per-row frames align with it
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
        return self.with_apart("weights", weights)

    def with_apart(self, use: Use, data: Any, storage_options: Mapping[str, Any] | None = None) -> Dataset:
        """With weights or ids that are no field of the input."""
        if data is None:
            return self
        n_rows = self.values.shape[0]
        if isinstance(data, str) and self.field_names and not path_exists(Location(data, storage_options)):
            if data in self.field_names:
                raise InputError(f"name {data!r} when opening the input: open_data(..., {use}={data!r})")
            raise InputError(
                f"the {use} {data!r} are neither a path nor in {self.description}, "
                f"which has {listed(self.field_names)}"
            )
        if is_constant := isinstance(data, Real) and use == "weights":
            if np.isnan(n_rows):
                raise InputError("one weight for all rows needs a Dask array of known length")
            data = np.broadcast_to(float(data), n_rows)
        apart = open_apart(data, use, self.place or Cube(("",), (n_rows,)), self.choice, storage_options)
        if apart.has_own_order or (self.has_own_order and not is_constant):
            raise InputError(
                f"after a merge, groupby, sort or sample, the rows of a Dask frame may come in another order "
                f"than its {use}; name the {use} as a column, or persist() the frame first"
            )
        check_same_order(self.shards, apart.locations, use)
        values, locations = apart.column.values, self.locations + apart.locations
        check_count(use, values.shape[0], n_rows)
        if use == "weights":
            return replace(self, locations=locations, weights=values)
        choice = replace(self.choice, ids=None)
        return replace(self, locations=locations, choice=choice, ids=values, id_type=apart.column.arrow_type)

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
        values = (
            counted(self.values)[row : row + 1].compute()
            if is_dask(self.values)
            else self.values.read(row, row + 1)
        )
        values = dense_rows(values.get() if is_on_device(values) else values)[0]
        return names[int((~np.isfinite(values) | (values == self.nodata)).argmax())]

    def close(self) -> None:
        """Give up open files and buffers. The dataset stays usable."""
        for part in (self.values, self.weights, self.ids, *self.kept):
            if part is not None and not is_dask(part):
                part.close()


def check_count(what: str, count: float, n_rows: float) -> None:
    """Dask may not know either yet."""
    if count != n_rows and not np.isnan(count + n_rows):
        raise InputError(f"there are {count} {what} for {n_rows} rows")
