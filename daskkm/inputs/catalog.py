"""What a reader says of an input. It describes every field, and chooses none."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import numpy as np

from daskkm.errors import InputError
from daskkm.files.locations import Location
from daskkm.inputs.boxes import Shape
from daskkm.inputs.sources.base import Absent, ColumnReader, Values

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

    from daskkm.inputs.choice import Choice
    from daskkm.inputs.cubes import Cube

ID_NAMES = ("id", "ids")
SERIES = "vectors"
"""The name of a column that is given by itself."""

Use: TypeAlias = Literal["features", "weights", "ids", "keep"]
Role: TypeAlias = Literal["data", "member", "index", "coordinate", "inherited"]
"""A member lies in a struct column, and an inherited coordinate in a group above the input."""


class Dialect(NamedTuple):
    """What the user says of delimited text. None is for the reader to find out."""

    delimiter: str | None = None
    decimal: str | None = None
    header: bool | None = None
    skip_rows: int | None = None
    encoding: str | None = None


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
    open: Callable[[], Any]  # gives what its kind of catalog reads: a column, grid, source or Dask array
    shape: Shape = ()  # of an array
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
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.dims, self.shape, strict=True))

    @property
    def is_characters(self) -> bool:
        """NetCDF may store text as rows of characters."""
        return self.dtype == "S1" and len(self.shape) == 2

    @property
    def cell_shape(self) -> Shape:
        return self.shape[:1] if self.is_characters else self.shape


@dataclass(frozen=True, eq=False)
class Features:
    """The chosen fields, side by side as rows."""

    values: Values
    description: str
    names: tuple[str, ...] | None = None
    coordinates: tuple[str, ...] | None = None  # labels that are no names, such as wavelengths or dates
    nodata: float | None = None  # left to the kernels, so that integer blocks stay narrow
    cube: Cube | None = None  # where the rows lie
    keeps_shape: bool = False  # whether per-row output takes the cube's shape
    absent: Absent = Absent()  # noqa: RUF009 (it is immutable)


class PerRow(NamedTuple):
    """Weights or ids: a source of one column, or a 1-D Dask array."""

    values: Values
    cube: Cube | None = None  # if they have a shape or coordinates of their own
    arrow_type: pa.DataType | None = None  # if their NumPy type does not say it all


@dataclass(eq=False)
class Catalog(ABC):
    """All the fields of an input, and the way to open those that were chosen."""

    subject: str  # names the input in messages
    fields: Mapping[str, Field]
    kind: Literal["array", "arrays", "bands", "table", "frame"]  # a frame's columns are all features
    default: tuple[str, ...] | None = None  # the features, where the format designates them
    default_ids: str | None = None
    pinned: str | None = None  # the field or group that a path or an object points at
    tables: tuple[Catalog, ...] = ()  # with a row for each of these rows: annotations, and metadata
    locations: tuple[Location, ...] = ()  # what an output must stay clear of
    index: pd.Index | None = None  # of a pandas frame, so that per-row frames align with it
    has_own_order: bool = False  # a Dask collection whose rows nothing outside it can be matched to
    is_text: bool = False
    other_names: tuple[str, ...] = ()  # of annotations that were not asked for, and so not described

    @property
    def n_rows(self) -> int:
        raise InputError(f"{self.subject} is not a table, so it cannot be metadata")

    @property
    def names(self) -> tuple[str, ...]:
        """All that weights, ids and kept columns may be."""
        beside = (name for table in self.tables for name in table.fields)
        return tuple(dict.fromkeys(filter(None, (*self.fields, *self.other_names, *beside))))

    def owner(self, name: str) -> Catalog:
        return next(each for each in (self, *self.tables) if name in each.fields)

    @abstractmethod
    def open_features(self, choice: Choice) -> Features: ...

    @abstractmethod
    def open_per_row(self, name: str, use: Use, choice: Choice) -> PerRow:
        """One value for each row of the choice's features or, if it has none, in the field's own shape."""

    @abstractmethod
    def open_kept(self, names: Sequence[str], choice: Choice) -> Sequence[ColumnReader]: ...

    def close(self) -> None:  # noqa: B027 (few catalogs hold a file open)
        """Give up open files. A field that is opened later opens them again."""
