"""What every reader is asked and what it answers, with the checks that they share."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from daskkm.errors import InputError, StoreError
from daskkm.files.locations import Location
from daskkm.inputs.feature_order import FeatureLabels

if TYPE_CHECKING:
    import pyarrow as pa

Values: TypeAlias = Any
"""A ``Source``, or a Dask array: 2-D for features, and 1-D for weights or ids."""

ID_NAMES = ("id", "ids")
_MOST_NAMES_LISTED = 30


@dataclass(frozen=True)
class Selection:
    """Which part of the input the user means."""

    array: str | None = None
    columns: tuple[str, ...] | None = None
    feature_dim: str | None = None
    variables: tuple[str, ...] | None = None
    weights: str | None = None  # a reader that has nothing of this name leaves it to be tried as a path
    ids: str | None = None
    keep: tuple[str, ...] = ()
    column_slice: slice | None = None  # open_data applies it, unless the reader says ``is_sliced``
    nodata: float | None = None
    decode: bool | None = None  # whether attributes such as scale_factor apply; None is the default rule
    fitted_names: tuple[str, ...] | None = (
        None  # a model's features: the default among stored columns or arrays
    )
    per_row: str | None = None  # "weights" or "ids", if the input is one of those for each row of another

    def allow(self, subject: str, *options: str) -> None:
        """Refuse the options that mean nothing for this kind of input."""
        for option in ("array", "columns", "feature_dim", "variables"):
            if getattr(self, option) is not None and option not in options:
                hint = f"; it takes {listed(options)}" if options else ""
                raise InputError(f"'{option}' does not apply to {subject}{hint}")


class ColumnReader(Protocol):
    """Picklable columns of any type, read by row range from several threads."""

    schema: pa.Schema

    def read_table(self, start: int, stop: int) -> pa.Table: ...

    def fingerprint(self) -> str: ...

    def close(self) -> None: ...


@dataclass(frozen=True, eq=False)
class Cube:
    """The shape and coordinates that per-row output gets."""

    dims: tuple[str, ...]
    shape: tuple[int, ...]
    coords: Mapping[str, Any] = field(default_factory=dict, repr=False)  # as xarray takes them
    grid_mapping: str | None = None

    @property
    def mapping_attrs(self) -> Mapping[str, Any]:
        name = self.grid_mapping or "spatial_ref"
        return self.coords[name].attrs if name in self.coords else {}

    @property
    def crs_wkt(self) -> str | None:
        return self.mapping_attrs.get("crs_wkt") or self.mapping_attrs.get("spatial_ref")


@dataclass(frozen=True, eq=False, repr=False)
class OpenedInput:
    """Rows to cluster, with what belongs to them."""

    values: Values
    description: str
    weights: Values | None = None
    ids: Values | None = None
    id_type: pa.DataType | None = None  # if their NumPy type does not say it all
    feature_names: tuple[str, ...] | None = None
    feature_coords: FeatureLabels | None = None  # they may differ from the fit's, but not change places
    nodata: float | None = None
    cube: Cube | None = None
    row_cube: Cube | None = None  # what weights and ids are matched to, where the output stays a plain array
    locations: tuple[Location, ...] = ()  # what an output must stay clear of
    names: tuple[str, ...] = ()  # the input's columns or arrays
    chosen: tuple[str, ...] = ()  # the arrays of a group that hold the features
    kept: tuple[ColumnReader, ...] = ()  # the columns of ``Selection.keep``, in its order
    has_own_order: bool = False  # columns of a Dask frame, whose other columns may come in another order
    index: Any = None  # of a pandas frame, so that per-row frames align with it
    matrix: str | None = None  # the path of AnnData's chosen matrix
    is_sliced: bool = False  # whether the reader has applied ``Selection.column_slice``


class Absent(NamedTuple):
    """Chunks that a store has never held, and that read as its fill value."""

    count: int = 0  # type: ignore[assignment]
    first_key: str | None = None


def is_instance(value: object, module: str, *classes: str) -> bool:
    """``isinstance`` without the import: nobody holds an instance from a library that is not loaded."""
    loaded = sys.modules.get(module)
    return any(isinstance(value, getattr(loaded, name, ())) for name in classes)


def is_dask(value: object) -> bool:
    return is_instance(value, "dask.array", "Array")


def chunk_like(array: Values) -> np.ndarray:
    """An empty array of the kind that a Dask array's chunks are."""
    from dask.array.utils import meta_from_array

    return meta_from_array(array)


def counted(values: Values) -> Values:
    """The same values, of a known shape. ``compute_chunk_sizes`` works in place."""
    return values.copy().compute_chunk_sizes() if np.isnan(values.shape).any() else values


def is_on_device(value: object) -> bool:
    return hasattr(value, "__cuda_array_interface__")


def require(module: str, extra: str, purpose: str) -> Any:
    """Import an optional library, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        library = module.partition(".")[0]
        raise InputError(f'{purpose} needs {library}: pip install "daskkm[{extra}]"') from None


def listed(names: Iterable[object]) -> str:
    quoted = [repr(str(name)) for name in names]
    more = len(quoted) - _MOST_NAMES_LISTED
    return (", ".join(quoted[:_MOST_NAMES_LISTED]) or "none") + (f" and {more} more" if more > 0 else "")


def check_known(wanted: Sequence[str], known: Collection[str], kind: str, subject: str) -> None:
    seen = set()
    for name in wanted:
        if name not in known:
            raise InputError(f"{subject} has no {kind} {name!r}; it has {listed(known)}")
        if name in seen:
            raise InputError(f"the {kind} {name!r} is chosen twice")
        seen.add(name)


def _is_ml_type(dtype: np.dtype) -> bool:
    """bfloat16, the 8-bit floats and their likes, all of whose values float32 holds."""
    return dtype.type.__module__ == "ml_dtypes" and np.can_cast(dtype, np.float32)


def is_numeric(dtype: np.dtype) -> bool:
    return (dtype.kind in "biuf" and dtype.itemsize <= 8) or _is_ml_type(dtype)


def row_dtype(dtype: np.dtype, subject: str, text: bool = False) -> np.dtype:
    """The type in which stored values are handed out. With ``text``, times and strings pass too."""
    if _is_ml_type(dtype):
        return np.dtype(np.float32)
    if is_numeric(dtype):
        return np.dtype(np.uint8 if dtype.kind == "b" else dtype.newbyteorder("=").str)
    if text and dtype.kind in "OSTU":
        return np.dtype(object)
    if text and dtype.kind in "Mm":
        return dtype.newbyteorder("=")
    if dtype.kind == "c":
        raise InputError(f"Complex data not supported: {subject} holds {dtype}")
    raise InputError(f"{subject} holds {dtype}, but k-means needs integers or float16, float32 or float64")


def cast_exactly(values: np.ndarray, dtype: np.dtype, subject: str) -> np.ndarray:
    """Lazy data is only declared to be of some type, and a plain cast would turn NaN into an integer."""
    if np.can_cast(values.dtype, dtype):
        return values.astype(dtype, order="C", copy=False)
    with suppress(TypeError, ValueError, OverflowError), np.errstate(all="ignore"):
        cast = values.astype(dtype, order="C")
        if ((cast == values) | ((cast != cast) & (values != values))).all():
            return cast
    raise StoreError(
        f"{subject} holds {values.dtype} values that its declared type, {dtype}, cannot hold; "
        "declare or convert it with astype"
    )


def check_table_shape(shape: tuple[int, ...], subject: str) -> None:
    # The wording is scikit-learn's where its estimator checks look for it.
    if len(shape) != 2:
        hint = ". Reshape your data: x.reshape(-1, 1) is one feature" if len(shape) == 1 else ""
        raise InputError(f"{subject} must be 2-D (rows × features), but has shape {shape}{hint}")
    if np.isnan(shape[1]):
        raise InputError(f"{subject} has an unknown number of features; call its compute_chunk_sizes()")
    for length, unit in zip(shape, ("sample", "feature"), strict=True):
        if length == 0:
            raise InputError(f"{subject} has 0 {unit}(s) (shape={shape}) while a minimum of 1 is required.")
