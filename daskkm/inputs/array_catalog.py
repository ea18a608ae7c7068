"""Laying out named arrays as rows: those of a Zarr group, an HDF5 file or an xarray Dataset, or just one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from math import prod
from typing import Any

import numpy as np

from daskkm.errors import InputError
from daskkm.files.locations import Location
from daskkm.inputs.boxes import Shape
from daskkm.inputs.catalog import Catalog, Features, Field, PerRow, Use
from daskkm.inputs.choice import Choice
from daskkm.inputs.coordinates import (
    coordinates_of,
    joined_characters,
    labels_along,
    stands_for_times,
    stored_cube,
    time_decoder,
)
from daskkm.inputs.cubes import Cube, check_same_grid
from daskkm.inputs.decoding import Decoding, check_group_attributes, common_mark, decoding_of, share_nodata
from daskkm.inputs.messages import check_known, check_rows_shape, listed, option
from daskkm.inputs.sources.base import Absent, BaseSource, ColumnReader, Values, total_absent
from daskkm.inputs.sources.grid import DecodedColumn, GridSource, Layer, dask_rows
from daskkm.inputs.values import is_dask, row_dtype, with_features


@dataclass(eq=False)
class ArrayCatalog(Catalog):
    """A field opens as a ``Grid``, as a Dask array, or as a source that has laid out its rows itself."""

    attrs: Mapping[str, Any] = field(default_factory=dict)  # of the group
    # An xarray object knows its coordinates, and its attributes may describe numbers that it no longer holds.
    cube_of_object: Callable[[str, tuple[str, ...]], Cube] | None = None
    on_close: Callable[[], None] | None = None

    def close(self) -> None:
        if self.on_close is not None:
            self.on_close()

    def open_features(self, choice: Choice) -> Features:
        arrays, dim = [self.fields[name] for name in choice.features], choice.feature_dim
        dims, shape = self._row_sizes(choice)
        description = self._title(*choice.features)
        widths = [each.sizes.get(dim or "", 1) for each in arrays]
        check_rows_shape((prod(shape), sum(widths)), description)
        for each in arrays:
            if each.dtype is None:
                raise InputError(f"{self._title(each.name)} is of a type that is not read")
            row_dtype(each.dtype, self._title(each.name))
            if stands_for_times(each) and choice.decode is not False:
                raise InputError(
                    f"{self._title(each.name)} holds times, which cannot be features; "
                    f"to cluster the numbers that are stored, pass {option('decode', False)}"
                )
            self._check_same_grid(each, choice)
        axes = [self._axes(each, dims, shape, dim) for each in arrays]
        decodings = [
            self._decoding(each, choice, choice.nodata, width)
            for each, width in zip(arrays, widths, strict=True)
        ]
        if choice.decode is not False:
            check_group_attributes(self.attrs, decodings, self.subject)
        opened = [each.open() for each in arrays]
        if isinstance(opened[0], BaseSource) or (is_dask(opened[0]) and self.cube_of_object is None):
            values, absent, nodata = self._ready_rows(opened, axes[0], choice)
        else:
            shared, nodata = share_nodata(decodings)
            values, absent = _rows(opened, axes, shared, "features", choice, nodata)
        names, coordinates = self._labels(arrays, dim)
        if choice.labels is not None and names is not None and choice.labels != names:
            values, names = (
                with_features(values, _positions(choice.labels, names, description)),
                choice.labels,
            )
        along = coordinates_of(arrays[0], self.fields, dims).values()
        is_own = any(each.shape and each.role == "coordinate" for each in along)
        keeps_shape = len(dims) > 1 or is_own or self.cube_of_object is not None
        cube = self._cube(arrays[0], dims) if keeps_shape or (along and find_spec("xarray")) else None
        return Features(values, description, names, coordinates, nodata, cube, keeps_shape, absent)

    def _ready_rows(
        self, opened: list[Any], axes: Shape, choice: Choice
    ) -> tuple[Values, Absent, float | None]:
        values = opened[0]
        if len(opened) > 1 or axes != (0, -1):
            raise InputError(f"{self.subject} is read as one array of rows × features, and in no other way")
        absent = Absent() if is_dask(values) else values.absent()
        if absent.count and choice.absent != "fill":
            raise _never_written(absent, can_omit=False)
        stored = {values.dtype} if is_dask(values) else values.stored_dtypes()
        return values, absent, common_mark(choice.nodata, stored, values.dtype, "files")

    def open_per_row(self, name: str, use: Use, choice: Choice) -> PerRow:
        array = self.fields[name]
        if array.dtype is None or not array.shape:
            raise InputError(f"{self._title(name)} has no number or text for each row")
        row_dtype(array.dtype, self._title(name), text=use != "weights")
        dims, shape = array.dims[: len(array.cell_shape)], array.cell_shape
        if choice.features:
            dims, shape = self._row_sizes(choice)
            self._check_same_grid(array, choice)
        has_place = not choice.features and array.named_dims is not None
        cube = self._cube(array, dims) if has_place else Cube(dims, shape)
        if isinstance(opened := array.open(), BaseSource):
            fits = opened.shape[0] == prod(shape) and (use == "keep" or opened.shape[1] == 1)
            if choice.features and not fits:
                raise InputError(f"{self._title(name)} has shape {array.shape}, but the rows {shape}")
            return PerRow(opened, cube)
        is_text = array.is_characters and use != "weights"
        has_last_axis = array.shape[:-1] == shape and (is_text or use == "keep" or array.shape[-1] == 1)
        axes = (*range(len(shape)), -1) if has_last_axis else self._axes(array, dims, shape)
        times = None if use == "weights" or choice.decode is False else time_decoder(array)
        # Unless packed, an id or a kept whole number stays what it is. A missing weight must not count.
        decoding = Decoding() if times else self._decoding(array, choice)
        if not decoding.is_packed and (use == "ids" or (use == "keep" and array.dtype.kind != "f")):
            decoding = Decoding()
        values, _ = _rows([opened], [axes], [decoding], use, choice)
        if is_dask(values):
            return PerRow(values[:, 0] if values.shape[1] == 1 else values, cube)
        if is_text or times:
            values = DecodedColumn(values, *(times or (joined_characters, np.dtype(object))))
        return PerRow(values, cube)

    def open_kept(self, names: Sequence[str], choice: Choice) -> list[ColumnReader]:
        import pyarrow as pa  # it is slow to load

        from daskkm.inputs.row_columns import ArrayColumn

        readers: list[ColumnReader] = []
        for name in names:
            array, values = self.fields[name], self.open_per_row(name, "keep", choice).values
            is_boolean = array.dtype == bool or str(array.attrs.get("dtype")) == "bool"  # xarray's mark
            readers.append(ArrayColumn(name, values, pa.bool_() if is_boolean else None))
        return readers

    def _title(self, *names: str) -> str:
        return f"{self.subject} ({listed(names)})" if any(names) else self.subject

    def _row_sizes(self, choice: Choice) -> tuple[tuple[str, ...], Shape]:
        arrays = [self.fields[name] for name in choice.features]
        sizes = {dim: length for dim, length in arrays[0].sizes.items() if dim != choice.feature_dim}
        return tuple(sizes), tuple(sizes.values())

    def _cube(self, array: Field, dims: tuple[str, ...]) -> Cube:
        if self.cube_of_object is not None:
            return self.cube_of_object(array.name, dims)
        return stored_cube(array, dims, coordinates_of(array, self.fields, dims), self.subject)

    def _check_same_grid(self, array: Field, choice: Choice) -> None:
        """Arrays in different groups have coordinates of their own."""
        first, (dims, _) = self.fields[choice.features[0]], self._row_sizes(choice)
        if array.name.rpartition("/")[0] != first.name.rpartition("/")[0] and {*dims} <= {
            *(array.named_dims or ())
        }:
            check_same_grid(self._cube(first, dims), self._cube(array, dims), self._title(array.name))

    def _axes(self, array: Field, dims: Sequence[str], shape: Shape, feature_dim: str | None = None) -> Shape:
        """Where each axis of an array goes. It must span the rows' dimensions, in any order."""
        if array.shape == shape and (array.named_dims is None or len(shape) == 1):
            return tuple(range(len(shape)))
        sizes = {dim: length for dim, length in array.sizes.items() if dim != feature_dim}
        is_known = not np.isnan(shape[0])  # Dask may not have counted the rows
        if len(array.sizes) < len(array.shape) or (is_known and sizes != dict(zip(dims, shape, strict=True))):
            raise InputError(
                f"{self._title(array.name)} has shape {array.shape} along {listed(array.dims)}, "
                f"but the rows have shape {shape} along {listed(dims)}"
            )
        return tuple(-1 if dim == feature_dim else dims.index(dim) for dim in array.dims)

    def _decoding(
        self, array: Field, choice: Choice, nodata: float | None = None, width: int = 1
    ) -> Decoding:
        is_object, dtype = self.cube_of_object is not None, np.dtype(array.dtype)
        return decoding_of(
            array.attrs, dtype, self._title(array.name), choice.decode, is_object, nodata, width
        )

    def _labels(
        self, arrays: Sequence[Field], dim: str | None
    ) -> tuple[tuple[str, ...] | None, tuple[str, ...] | None]:
        """The features' names if they have any, or else their coordinates."""
        if dim is None:
            return tuple(each.name for each in arrays), None
        if len(arrays) == 1:
            if arrays[0].labels is not None:
                return arrays[0].labels(), None
            labels, are_names = labels_along(arrays[0], dim, self.fields)
            return (labels, None) if are_names else (None, labels)
        joined: list[str] = []
        for each in arrays:
            own = labels_along(each, dim, self.fields)[0] if dim in each.dims else None
            joined += [f"{each.name} {label}" for label in own or range(each.sizes.get(dim, 1))]
        return None, tuple(joined)


def one_array(
    subject: str,
    shape: Shape,
    dtype: np.dtype,
    open: Callable[[], Values],
    locations: tuple[Location, ...] = (),
) -> ArrayCatalog:
    """The catalog of an input that is nothing but rows."""
    return ArrayCatalog(subject, {"": Field("", dtype, open, shape)}, "array", pinned="", locations=locations)


def _rows(
    opened: list[Any],
    axes: list[Shape],
    decodings: list[Decoding],
    use: Use,
    choice: Choice,
    nodata: float | None = None,
) -> tuple[Values, Absent]:
    text = use in ("ids", "keep")
    if is_dask(opened[0]):
        return dask_rows(opened, axes, decodings, text), Absent()
    layers, absent = [], []
    for grid, places, decoding in zip(opened, axes, decodings, strict=True):
        missing = None if use == "keep" else grid.absent_chunks()
        absent.append(grid.count_absent(missing))
        if (
            missing is not None
            and choice.absent is None
            and (use != "features" or not (grid.fill == nodata or decoding.means_missing(float(grid.fill))))
        ):
            raise _never_written(absent[-1], can_omit=use == "features")
        omitted = missing if choice.absent == "omit" and use == "features" else None
        layers.append(Layer(grid, places, decoding, omitted))
    return GridSource(layers, text), total_absent(absent)


def _never_written(absent: Absent, can_omit: bool) -> InputError:
    omit = f", or {option('absent', 'omit')} to give their rows the label -1" if can_omit else ""
    return InputError(
        f"{absent.count:,} chunk(s) were never written or are lost; the first is {absent.first_key}. "
        f"Pass {option('absent', 'fill')} if they stand for the fill value{omit}"
    )


def _positions(wanted: Sequence[str], names: Sequence[str], subject: str) -> np.ndarray:
    places = {name: at for at, name in enumerate(names)}
    check_known(wanted, places, "feature", subject)
    if sum(map(set(wanted).__contains__, names)) > len(wanted):
        raise InputError(f"some of the chosen features are in {subject} twice; make their names unique")
    return np.array([places[name] for name in wanted])
