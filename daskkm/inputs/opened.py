"""An opened input: rows that workers can read, with what belongs to them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from daskkm.errors import InputError
from daskkm.files.locations import Location
from daskkm.inputs.catalog import Catalog, Hints, Rows, Use
from daskkm.inputs.choice import Choice, Dialect, Fitted
from daskkm.inputs.choose import choose_per_row
from daskkm.inputs.cubes import Cube, check_same_grid, shape_like, spread_over
from daskkm.inputs.messages import check_count, listed
from daskkm.inputs.paths import check_same_order, path_exists, with_catalog
from daskkm.inputs.sources.base import ColumnReader, Values
from daskkm.inputs.values import chunk_like, counted, is_dask, is_instance, is_on_device
from daskkm.protocols.rows import dense_rows

if TYPE_CHECKING:
    from daskkm.inputs.row_columns import RowColumns


class Apart(NamedTuple):
    """Weights and ids that are no fields of the input. They must match its shape and its coordinates."""

    weights: Any = None
    ids: Any = None
    storage_options: Mapping[str, Any] | None = None
    dialect: Dialect = Dialect()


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
        dataset = self
        if apart.weights is not None:
            weights, files = _open_apart(self, apart.weights, "weights", apart)
            dataset = replace(dataset, weights=weights.values, locations=dataset.locations + files)
        if apart.ids is not None:
            ids, files = _open_apart(self, apart.ids, "ids", apart)
            choice, files = replace(self.choice, ids=None), dataset.locations + files
            dataset = replace(dataset, ids=ids.values, id_type=ids.id_type, choice=choice, locations=files)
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


def _open_apart(dataset: Dataset, data: Any, use: Use, apart: Apart) -> tuple[Rows, tuple[Location, ...]]:
    """One value for each row of the dataset, and the files that they lie in."""
    n_rows, names = dataset.values.shape[0], dataset.field_names
    place, choice = dataset.cube or Cube(("",), (n_rows,)), dataset.choice
    if isinstance(data, str) and names and not path_exists(Location(data, apart.storage_options)):
        if data in names:
            raise InputError(f"name {data!r} when opening the input: open_data(..., {use}={data!r})")
        where = f"{dataset.description}, which has {listed(names)}"
        raise InputError(f"the {use} {data!r} are neither a path nor in {where}")
    if isinstance(data, Real) and use == "weights":
        if np.isnan(n_rows):
            raise InputError("one weight for all rows needs a Dask array of known length")
        data = np.broadcast_to(float(data), n_rows)
    if is_instance(data, "xarray", "DataArray"):
        data = spread_over(place, data)

    def open_column(catalog: Catalog) -> tuple[Rows, tuple[Location, ...]]:
        own = Choice(decode=choice.decode, absent=choice.absent)
        column = catalog.open_per_row(choose_per_row(catalog), use, own)
        if column.values.shape[1:] not in ((), (1,)):
            raise InputError(f"{catalog.subject} must hold one value for each row, to serve as {use}")
        if column.cube is not None:
            check_same_grid(place, column.cube, catalog.subject)
        check_same_order(dataset.shards, catalog.locations, use)
        where = f" in {catalog.subject}, below any header (--header, --no-header)," if catalog.is_text else ""
        check_count(use + where, column.values.shape[0], n_rows)
        return column, catalog.locations

    if use == "ids" and isinstance(data, list | tuple):  # NumPy would round long ones; text is no paths
        data = np.array(data, object)
    hints = Hints(ids=use if use == "ids" else None, per_row=True, dialect=apart.dialect)
    return with_catalog(data, hints, apart.storage_options, open_column)
