"""Laying out named arrays as rows: those of a Zarr group, an HDF5 file or an xarray Dataset, or just one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np

from daskkm.errors import InputError
from daskkm.inputs.boxes import Shape
from daskkm.inputs.catalog import Catalog, Field, Rows, Use
from daskkm.inputs.choice import Choice
from daskkm.inputs.coordinates import coordinates_of, feature_labels, holds_times, stored_cube
from daskkm.inputs.cubes import Cube, check_same_grid
from daskkm.inputs.decoding import (
    Decoding,
    check_attributes,
    check_group_attributes,
    common_mark,
    share_nodata,
)
from daskkm.inputs.messages import check_known, check_rows_shape, listed, option
from daskkm.inputs.sources.base import Absent, BaseSource, Values
from daskkm.inputs.sources.grid import GridSource, Layer, dask_rows
from daskkm.inputs.values import is_dask, with_features
from daskkm.protocols.rows import is_sparse

_BY_XARRAY = "pass xarray.open_dataset of the file"


@dataclass(eq=False)
class ArrayCatalog(Catalog):
    attrs: Mapping[str, Any] = field(default_factory=dict)  # of the group
    # An xarray object knows its coordinates, and its attributes may describe numbers that it no longer holds.
    cube_of_object: Callable[[str, tuple[str, ...]], Cube] | None = None

    def open_features(self, choice: Choice) -> Rows:
        arrays, dim = [self.fields[name] for name in choice.features], choice.feature_dim
        sizes, title = self._row_sizes(choice), self._title(*choice.features)
        check_rows_shape((prod(sizes.values()), sum(each.sizes.get(dim or "", 1) for each in arrays)), title)
        axes = [self._axes(each, sizes, dim) for each in arrays]
        values, nodata = self._open(arrays, axes, "features", choice)
        absent = Absent() if is_dask(values) else values.absent
        names, coords = feature_labels(arrays, dim, self.fields)
        if choice.labels is not None and names is not None and choice.labels != names:
            values, names = with_features(values, _positions(choice.labels, names, title)), choice.labels
        along = coordinates_of(arrays[0], self.fields, sizes).values()
        is_cube = len(sizes) > 1 or any(each.shape for each in along) or self.cube_of_object is not None
        cube = self._cube(arrays[0], sizes) if is_cube else None
        return Rows(values, title, names, coords, nodata, absent, cube)

    def open_per_row(self, name: str, use: Use, choice: Choice) -> Rows:
        array = self.fields[name]
        if not array.shape or array.is_characters:
            remedy = f", only characters; {_BY_XARRAY}" if array.shape else ""
            raise InputError(f"{self._title(name)} has no number or text for each row{remedy}")
        sizes = self._row_sizes(choice) if choice.features else array.sizes
        shape = tuple(sizes.values())
        has_last_axis = array.shape[:-1] == shape and (use == "keep" or array.shape[-1] == 1)
        axes = (*range(len(shape)), -1) if has_last_axis else self._axes(array, sizes)
        values, _ = self._open([array], [axes], use, choice)
        has_place = not choice.features and array.named_dims is not None
        cube = self._cube(array, sizes) if has_place else Cube(tuple(sizes), shape)
        is_boolean = use == "keep" and (array.dtype == bool or str(array.attrs.get("dtype")) == "bool")
        values = values[:, 0] if is_dask(values) and values.shape[1:] == (1,) else values
        return Rows(values, name, cube=cube, id_type=np.dtype(bool) if is_boolean else None)

    def _open(self, arrays: list[Field], axes: list[Shape], use: Use, choice: Choice) -> tuple[Values, Any]:
        """The arrays side by side, and the no-data value that is left in them."""
        for each in arrays:
            if each.dtype is None:
                raise InputError(f"{self._title(each.name)} is of a type that is not read")
            if holds_times(each) and choice.decode is not False:
                remedy = f"take the stored numbers with {option('decode', False)}, or {_BY_XARRAY}"
                raise InputError(f"{self._title(each.name)} holds times; {remedy}")
            self._check_same_grid(each, choice)
        opened, nodata = [each.open() for each in arrays], choice.nodata if use == "features" else None
        if isinstance(source := opened[0], BaseSource) or is_sparse(source):
            if len(opened) > 1 or (use == "features" and axes != [(0, -1)]):
                raise InputError(f"{self.subject} is read only as one array of rows × features")
            _check_written(getattr(source, "absent", Absent()), choice.absent == "fill", can_omit=False)
            return source, common_mark(nodata, getattr(source, "stored_dtypes", ()), source.dtype)
        pairs = zip(arrays, opened, strict=True)
        decodings = [self._decoding(each, grid.dtype, use, choice) for each, grid in pairs]
        if use == "features":
            if choice.decode is not False:
                check_group_attributes(self.attrs, decodings, self.subject)
            decodings, nodata = share_nodata(decodings)
        if is_dask(source):
            return dask_rows(opened, axes, decodings, text=use in ("ids", "keep")), nodata
        omits = use == "features" and choice.absent == "omit"
        layers = [Layer(*each, omits) for each in zip(opened, axes, decodings, strict=True)]
        source = GridSource(layers, text=use in ("ids", "keep"))
        for layer in layers:
            is_excused = use == "keep" or (use == "features" and layer.fills_with_gaps(nodata))
            _check_written(layer.absent, is_excused or choice.absent is not None, can_omit=use == "features")
        return source, nodata

    def _decoding(self, array: Field, dtype: np.dtype, use: Use, choice: Choice) -> Decoding:
        nodata, title = choice.nodata if use == "features" else None, self._title(array.name)
        check_attributes(array.attrs, dtype, title, choice, is_object=self.cube_of_object is not None)
        decoding = Decoding.declared({} if choice.decode is False else array.attrs, dtype, nodata)
        # Unless packed, an id or a kept whole number stays what it is. A missing weight must not count.
        is_exact = use == "ids" or (use == "keep" and dtype.kind != "f")
        return Decoding() if is_exact and not decoding.is_packed else decoding

    def _title(self, *names: str) -> str:
        return f"{self.subject} ({listed(names)})" if any(names) else self.subject

    def _row_sizes(self, choice: Choice) -> dict[str, int]:
        sizes = self.fields[choice.features[0]].sizes
        return {dim: length for dim, length in sizes.items() if dim != choice.feature_dim}

    def _cube(self, array: Field, sizes: dict[str, int]) -> Cube:
        if self.cube_of_object is not None:
            return self.cube_of_object(array.name, tuple(sizes))
        return stored_cube(array, sizes, self.fields, self.subject)

    def _check_same_grid(self, array: Field, choice: Choice) -> None:
        """Arrays in different groups have coordinates of their own."""
        if choice.features and array.name.rpartition("/")[0] != choice.features[0].rpartition("/")[0]:
            first, sizes = self.fields[choice.features[0]], self._row_sizes(choice)
            if sizes.keys() <= {*(array.named_dims or ())}:
                check_same_grid(self._cube(first, sizes), self._cube(array, sizes), self._title(array.name))

    def _axes(self, array: Field, sizes: dict[str, int], feature_dim: str | None = None) -> Shape:
        """Where each axis of an array goes. It must span the rows' dimensions, in any order."""
        dims, shape = list(sizes), tuple(sizes.values())
        if array.shape == shape and (array.named_dims is None or len(shape) == 1):
            return tuple(range(len(shape)))
        own = {dim: length for dim, length in array.sizes.items() if dim != feature_dim}
        is_known = not np.isnan(shape[0])  # Dask may not have counted the rows
        if len(array.sizes) < len(array.shape) or (is_known and own != sizes):
            raise InputError(
                f"{self._title(array.name)} has shape {array.shape} along {listed(array.dims)}, "
                f"but the rows have shape {shape} along {listed(dims)}"
            )
        return tuple(-1 if dim == feature_dim else dims.index(dim) for dim in array.dims)


def one_array(subject: str, values: Values, shape: Shape | None = None, labels: Any = None) -> ArrayCatalog:
    """The catalog of an input that is nothing but rows."""
    array = Field("", values.dtype, shape or values.shape, lambda: values, labels=labels)
    return ArrayCatalog(subject, {"": array}, "array", pinned="")


def _check_written(absent: Absent, is_excused: bool, can_omit: bool) -> None:
    if absent.count and not is_excused:
        omit = f", or {option('absent', 'omit')} to give their rows the label -1" if can_omit else ""
        raise InputError(
            f"{absent.count:,} chunk(s) were never written or are lost; the first is {absent.first_key}. "
            f"Pass {option('absent', 'fill')} if they stand for the fill value{omit}"
        )


def _positions(wanted: Sequence[str], names: Sequence[str], subject: str) -> np.ndarray:
    places = {name: at for at, name in enumerate(names)}
    check_known(wanted, places, "feature", subject)
    if sum(map(set(wanted).__contains__, names)) > len(wanted):
        raise InputError(f"some of the chosen features are in {subject} twice; make their names unique")
    return np.array([places[name] for name in wanted])
