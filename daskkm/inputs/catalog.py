"""What a reader says of an input. It describes every field, and chooses none."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from daskkm.errors import InputError
from daskkm.files.locations import Location
from daskkm.inputs.boxes import Shape
from daskkm.inputs.choice import Choice, Dialect
from daskkm.inputs.cubes import Cube
from daskkm.inputs.sources.base import Absent, ColumnReader, Values

ID_NAMES = ("id", "ids")
SERIES = "vectors"  # the name of a column that is given by itself
FILE = "file"  # a kept column with each row's file, unless the input has one of that name

Use: TypeAlias = Literal["features", "weights", "ids", "keep"]
Role: TypeAlias = Literal["data", "index", "coordinate"]  # only data are features by default


class Hints(NamedTuple):
    """The little that a reader may know of the request."""

    # The names that may be chosen, for a reader that cannot afford to look at every field.
    features: tuple[str, ...] = ()
    beside: tuple[str, ...] = ()  # weights, ids and kept columns
    ids: str | None = None  # which of those holds the ids; any name will do for a file of ids alone
    inner: str = ""  # the part of the path that lies inside a file, as in x.h5/group/name
    per_row: bool = False  # the input is the weights or ids of another
    dialect: Dialect = Dialect()


@dataclass(frozen=True, eq=False)
class Field:
    """A column, band, variable or matrix. Looking at it reads no data."""

    name: str
    dtype: np.dtype | None  # of one value; None unless that is a number, text or a time
    shape: Shape = ()  # of an array
    open: Callable[[], Any] = tuple  # gives an array as a grid, a Dask array, or a source of its rows
    named_dims: tuple[str, ...] | None = None
    attrs: Mapping[str, Any] = field(default_factory=dict)
    role: Role = "data"
    is_list: bool = False  # of a column
    feature_dim: str | None = None  # if the format says which dimension holds the features
    labels: Callable[[], tuple[str, ...]] | None = None  # names that `columns` may choose, such as genes

    @property
    def dims(self) -> tuple[str, ...]:
        return self.named_dims or tuple(f"dim_{axis}" for axis in range(len(self.shape)))

    @property
    def is_characters(self) -> bool:
        """NetCDF may store text as rows of characters."""
        return self.dtype == "S1" and len(self.shape) == 2

    @property
    def sizes(self) -> dict[str, int]:
        """A row of characters counts as one value."""
        return dict(zip(self.dims, self.shape[: 1 if self.is_characters else None], strict=False))


@dataclass(frozen=True, eq=False, repr=False)
class Rows:
    """Opened fields: the features side by side, or one column of weights or ids."""

    values: Values
    description: str
    feature_names: tuple[str, ...] | None = None
    feature_coords: tuple[str, ...] | None = None  # labels that are no names, such as wavelengths or dates
    nodata: float | None = None  # left to the kernels, so that integer blocks stay narrow
    absent: Absent = Absent()  # noqa: RUF009 (it is immutable)
    cube: Cube | None = None  # where the rows lie: weights and ids must match it, and output takes its shape
    id_type: Any = None  # Arrow's, where the NumPy type of ids or a kept column does not say it all


@dataclass(eq=False)
class Catalog(ABC):
    """All the fields of an input, and the way to open those that were chosen. It holds no file open."""

    subject: str  # names the input in messages
    fields: Mapping[str, Field]
    kind: Literal["array", "arrays", "bands", "table", "frame"]  # a frame's columns are all features
    default: tuple[str, ...] | None = None  # the features, where the format designates them
    default_ids: str | None = None
    pinned: str | None = None  # the field or group that a path or an object points at
    tables: tuple[Catalog, ...] = ()  # with a row for each of these rows: annotations, and metadata
    locations: tuple[Location, ...] = ()  # what an output must stay clear of
    index: Any = None  # of a pandas frame, so that per-row frames align with it
    is_text: bool = False

    @property
    def names(self) -> tuple[str, ...]:
        """All that weights, ids and kept columns may be."""
        return tuple(dict.fromkeys(name for each in (self, *self.tables) for name in each.fields if name))

    def owner(self, name: str) -> Catalog:
        return next(each for each in (self, *self.tables) if name in each.fields)

    def count_rows(self) -> int:
        raise InputError(f"{self.subject} is not a table, so it cannot be metadata")

    @abstractmethod
    def open_features(self, choice: Choice) -> Rows: ...

    @abstractmethod
    def open_per_row(self, name: str, use: Use, choice: Choice) -> Rows:
        """One value for each row of the choice's features or, if it has none, in the field's own shape."""

    def open_kept(self, names: Sequence[str], choice: Choice) -> Sequence[ColumnReader]:
        from daskkm.inputs.row_columns import ArrayColumn  # Arrow is slow to load

        opened = {name: self.open_per_row(name, "keep", choice) for name in names}
        return [ArrayColumn(name, rows.values, rows.id_type) for name, rows in opened.items()]
