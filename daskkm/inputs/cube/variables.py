"""Choosing among named arrays (a Zarr group, an HDF5 file, an xarray Dataset) and laying them out as rows."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from daskkm.errors import InputError
from daskkm.inputs.boxes import Shape, block_shape
from daskkm.inputs.cube.coordinates import (
    as_labels,
    check_same_order,
    coordinate_values,
    is_characters,
    stands_for_times,
    text_column,
    time_column,
    time_dtype,
)
from daskkm.inputs.feature_order import FeatureLabels, are_distinct, labels_along
from daskkm.inputs.grid import GridSource, Layer
from daskkm.inputs.nodata import Decoding, share_nodata, warn_of_group_attributes
from daskkm.inputs.opened import (
    ID_NAMES,
    ColumnReader,
    Cube,
    OpenedInput,
    Selection,
    Values,
    cast_exactly,
    check_known,
    check_table_shape,
    chunk_like,
    is_dask,
    is_numeric,
    listed,
    row_dtype,
)

FEATURE_DIMS = ("band", "channel", "feature")
_MAP_DIMS = ("x", "lon", "longitude")
# As the first of two dimensions, these are more likely the features, or an axis of a map.
_NO_ROW_DIMS = (
    "variable",
    "wavelength",
    "lon",
    "longitude",
    "lat",
    "latitude",
    "rlat",
    "northing",
    "south_north",
)
_BAND_TERMS = {"scales": "scale_factor", "offsets": "add_offset"}
_DASK_BLOCK_BYTES = 32 * 2**20


@dataclass(frozen=True)
class Variable:
    """An array that may be chosen. Looking at it reads no data."""

    shape: Shape
    dtype: np.dtype
    dims: tuple[str, ...] | None
    attrs: Mapping[str, Any]
    load: Callable[[], Any]  # gives a Grid or a Dask array, or the value of a stored scalar


class Variables:
    """The arrays of one input, by name."""

    def __init__(
        self,
        subject: str,
        arrays: Mapping[str, Variable],
        attrs: Mapping[str, Any],
        coordinates: Sequence[str] = (),
    ) -> None:
        """``attrs`` are those of the group that holds the arrays."""
        self._subject = subject
        self._arrays = arrays
        self._attrs = attrs
        self._inherited: set[str] = set()
        self._coordinates = set(coordinates) | set(str(attrs.get("coordinates", "")).split())
        for name, variable in arrays.items():
            folder, slash, leaf = name.rpartition("/")
            if variable.dims == (leaf,) or (is_characters(variable) and _dims(variable)[0] == leaf):
                self._coordinates.add(name)
            named = (*referred(variable.attrs), *str(variable.attrs.get("bounds", "")).split())
            self._coordinates.update(folder + slash + other for other in named)

    def choose(self, selection: Selection) -> list[str]:
        """The names of the arrays that hold the features."""
        selection.allow(self._subject, "array", "variables", "feature_dim")
        if selection.array is not None and selection.variables is not None:
            raise InputError("give 'array' or 'variables', not both")
        wanted = selection.variables if selection.array is None else (selection.array.strip("/"),)
        if wanted is not None:
            check_known(wanted, list(self._arrays), "array", self._subject)
            return list(wanted)
        if selection.fitted_names and self._arrays.keys() >= set(selection.fitted_names):
            return list(selection.fitted_names)
        if len(self._arrays) == 1:
            return list(self._arrays)
        choices = [
            name
            for name, variable in self._arrays.items()
            if name not in (*self._coordinates, selection.weights, selection.ids, *selection.keep)
            and (selection.per_row or (len(variable.shape) >= 2 and is_numeric(variable.dtype)))
        ]
        if len(choices) > 1 and not selection.per_row:
            banded = [name for name in choices if _feature_dims(self._arrays[name], selection.feature_dim)]
            choices = banded if len(banded) == 1 else choices
        if len(choices) == 1:
            return choices
        if not self._arrays:
            raise InputError(f"{self._subject} holds no array")
        raise InputError(
            f"{self._subject} holds several arrays: {listed(choices or self._arrays)}; "
            "choose one with 'array', or one for each feature with 'variables'"
        )

    def inherit(self, names: Sequence[str], groups: Iterator[Callable[[str], Variable | None]]) -> None:
        """Find the chosen arrays' missing coordinates in the groups above the input, nearest first."""
        missing = {
            leaf
            for name in names
            for leaf in (*(self._arrays[name].dims or ()), *referred(self._arrays[name].attrs))
            if "/" not in leaf and not any(path in self._arrays for path in in_reach(name, leaf))
        }
        while missing and (find := next(groups, None)):
            self.add_coordinates({leaf: each for leaf in sorted(missing) if (each := find(leaf)) is not None})
            missing -= self._arrays.keys()

    def add_coordinates(self, found: Mapping[str, Variable]) -> None:
        new = {name: variable for name, variable in found.items() if name not in self._arrays}
        self._arrays = {**self._arrays, **new}
        self._coordinates |= new.keys()
        self._inherited |= new.keys()

    def open(self, names: Sequence[str], selection: Selection, as_cube: bool = False) -> OpenedInput:
        """The chosen arrays as rows. The result's cube has no coordinates yet."""
        chosen = [self._arrays[name] for name in names]
        if selection.per_row:
            dims, shape = _dims(chosen[0]), chosen[0].shape
            column = self._per_row(names[0], dims, shape, selection.per_row, selection)
            is_cube = bool(chosen[0].dims and (prod(shape[1:]) > 1 or self._coordinate(names[0], dims[0])))
            return OpenedInput(column, self._subject, cube=Cube(dims, shape) if is_cube else None)
        feature_dim = self._feature_dim(names, selection, as_cube)
        sizes = {dim: length for dim, length in _sizes(chosen[0]).items() if dim != feature_dim}
        dims, shape = tuple(sizes), tuple(sizes.values())
        if not dims:
            check_table_shape(chosen[0].shape, self._label(names[0]))
        axes = [self._axes(name, dims, shape, feature_dim) for name in names]
        widths = [prod(variable.shape) // max(1, prod(shape)) for variable in chosen]
        width = sum(widths)
        check_table_shape((prod(shape), width), self._label(names[0]))
        for name, variable in zip(names, chosen, strict=True):
            row_dtype(variable.dtype, self._label(name))
        decodings, nodata = share_nodata(
            [
                _decoding(self._with_band_scales(name, selection), selection, selection.nodata, own)
                for name, own in zip(names, widths, strict=True)
            ]
        )
        if selection.decode is not False:
            warn_of_group_attributes(self._attrs, decodings, nodata, self._subject)
            decodings = [self._with_times(*pair) for pair in zip(names, decodings, strict=True)]
        along_rows = {name for name in self._coordinates & {*self._arrays} if self._arrays[name].dims == dims}
        is_cube = as_cube or len(dims) > 1 or bool(along_rows - self._inherited)
        wanted = {"weights": selection.weights, "ids": selection.ids or self._default_ids(names, shape)}
        per_row = {role: path for role, name in wanted.items() if (path := self._beside(names[0], name))}
        kept = [self._beside(names[0], name) or name for name in selection.keep]
        check_known(kept, [name for name in self._arrays if name], "array", self._subject)
        for name in (*names[1:], *per_row.values(), *kept):
            self._check_same_grid(names[0], name, dims)
        columns = {role: self._per_row(name, dims, shape, role, selection) for role, name in per_row.items()}
        feature_names, feature_coords = self._feature_labels(names, feature_dim, width)
        return OpenedInput(
            _rows([variable.load() for variable in chosen], axes, decodings),
            self._label(names[0]) if len(names) == 1 else f"{self._subject} ({listed(names)})",
            weights=columns.get("weights"),
            ids=columns.get("ids"),
            kept=tuple(self._kept(name, dims, shape, selection) for name in kept),
            feature_names=feature_names,
            feature_coords=feature_coords,
            nodata=nodata,
            cube=Cube(dims, shape) if is_cube else None,
            row_cube=Cube(dims, shape) if along_rows and not is_cube else None,
            chosen=tuple(names),
            names=tuple(name for name in self._arrays if name),
        )

    def coordinates(self, name: str, cube: Cube | None) -> dict[str, Variable]:
        """Those coordinates of an array, in its group or one above, that lie along the cube's dimensions."""
        found: dict[str, Variable] = {}
        sizes = {} if cube is None else dict(zip(cube.dims, cube.shape, strict=True))
        for path in sorted(self._coordinates & {*self._arrays}, key=len):  # the nearest comes last
            folder, slash, leaf = path.rpartition("/")
            variable = self._arrays[path]
            lengths = list(_sizes(variable).items())[: 1 if is_characters(variable) else None]
            fits = all(sizes.get(dim) == length for dim, length in lengths) and variable.dtype.kind != "V"
            if fits and name.startswith(folder + slash) and (variable.dims or not variable.shape):
                found[leaf] = variable
        return found

    def _with_band_scales(self, name: str, selection: Selection) -> Variable:
        """Scales and offsets that differ are, in rioxarray, those of all the file's bands in its order."""
        variable, path = self._arrays[name], self._coordinate(name, "band")
        is_raster = "band" in (*_dims(variable), *self._coordinates) or all(
            variable.attrs.keys() & pair for pair in _BAND_TERMS.items()
        )
        attrs = variable.attrs if is_raster else {}
        terms = {ours: np.ravel(attrs[its]) for its, ours in _BAND_TERMS.items() if its in attrs}
        if selection.decode is False or all(len(set(each)) <= 1 for each in terms.values()):
            return variable
        numbers = as_labels(coordinate_values(self._arrays[path])) if path else []
        is_whole = all(numbers == [str(at + 1) for at in range(len(each))] for each in terms.values())
        if not is_whole or selection.feature_dim not in (None, "band") or variable.dtype.kind == "f":
            raise InputError(
                f"{self._label(name)} has rioxarray's scales or offsets for each band of a file, and may "
                "have been changed since; open that file with mask_and_scale=True, or take the values as "
                "they are with decode=False (--no-decode)"
            )
        return replace(variable, attrs={**variable.attrs, **terms})

    def _with_times(self, name: str, decoding: Decoding) -> Decoding:
        variable = self._arrays[name]
        if not stands_for_times(variable):
            return decoding
        warnings.warn(
            f"{self._label(name)} holds times, and is clustered as the numbers that are stored: "
            f"{variable.attrs.get('units')}. Another file may count them in other units",
            stacklevel=1,
        )
        return replace(decoding, has_nat=variable.dtype.str[1:] == "i8")

    def _kept(self, name: str, dims: Sequence[str], shape: Shape, selection: Selection) -> ColumnReader:
        import pyarrow as pa  # it is slow to load

        from daskkm.inputs.row_columns import ArrayColumn

        variable = self._arrays[name]
        is_boolean = variable.dtype.kind == "b" or str(variable.attrs.get("dtype")) == "bool"  # xarray's mark
        column = self._per_row(name, dims, shape, "keep", selection)
        return ArrayColumn(name, column, pa.bool_() if is_boolean else None)

    def _beside(self, features: str, name: str | None) -> str | None:
        """The array of this name, which must not mean one in the features' group and another in the root."""
        if not name or (path := name.strip("/")) not in self._arrays:
            return None
        sibling = f"{features.rpartition('/')[0]}/{name}"
        if sibling in self._arrays:
            raise InputError(f"{self._subject} holds both {'/' + path!r} and {sibling!r}; name one in full")
        return path

    def _label(self, name: str) -> str:
        return f"{self._subject} ({name!r})" if name else self._subject

    def _coordinate(self, name: str, dim: str) -> str | None:
        """The array that labels a dimension of another: the nearest of that name in its group or above."""
        paths = (path for path in in_reach(name, dim) if path in self._arrays)
        length = _sizes(self._arrays[name]).get(dim)
        return next((path for path in paths if _labels(self._arrays[path], length)), None)

    def _check_same_grid(self, first: str, other: str, dims: Sequence[str]) -> None:
        """Arrays in different groups have coordinates of their own."""
        for dim in dims:
            paths = [self._coordinate(name, dim) for name in (first, other)]
            if paths[0] and paths[1] and paths[0] != paths[1]:
                rows, found = ({dim: coordinate_values(self._arrays[path])} for path in paths if path)
                check_same_order(rows, found, self._label(other))

    def _feature_labels(
        self, names: Sequence[str], dim: str | None, width: int
    ) -> tuple[tuple[str, ...] | None, FeatureLabels | None]:
        """The features' names if they have any, or else their coordinates."""
        if dim is None:
            titles = [str(self._arrays[name].attrs.get("long_name", "")) for name in names]
            return tuple(names), {"long_name": titles} if all(titles) and are_distinct(titles) else None
        found: dict[str, FeatureLabels] = {}
        for name in names:
            variable, path = self._arrays[name], self._coordinate(name, dim)
            values = coordinate_values(self._arrays[path]) if path else np.empty(0)
            if len(values) == width and all(isinstance(value, str) for value in values):
                return tuple(map(str, values)), None
            own = [] if len(values) and isinstance(values[0], tuple) else as_labels(values)
            found[name] = labels_along(
                dim, own, self._others_along(name, dim), variable.attrs.get("long_name")
            )
        # A variable without some kind of label, such as elevation beside bands, goes by its name there.
        plain = {name: [name] * _sizes(self._arrays[name]).get(dim, 1) for name in names}
        coords = {
            kind: [label for name in names for label in found[name].get(kind, plain[name])]
            for kind in ("variable", *(kind for each in found.values() for kind in each))
        }
        return None, {
            kind: each for kind, each in coords.items() if len(each) == width and len(set(each)) > 1
        } or None

    def _others_along(self, name: str, dim: str) -> FeatureLabels:
        """A dimension's other coordinates, such as wavelengths, or the levels of a stacked one."""
        length = _sizes(self._arrays[name]).get(dim)
        folder = name.rpartition("/")[0]
        return {
            leaf: as_labels(coordinate_values(variable))
            for path, variable in sorted(self._arrays.items())
            if path.rpartition("/")[0] == folder and _dims(variable)[:1] == (dim,)
            if _labels(variable, length) and (path in self._coordinates or variable.dtype.kind == "S")
            if (leaf := path.rpartition("/")[2]) != dim
        }

    def _default_ids(self, names: Sequence[str], shape: Shape) -> str | None:
        folder, slash, _ = names[0].rpartition("/")
        dims = [dim for dim in _dims(self._arrays[names[0]]) if dim in ID_NAMES]
        above = filter(None, (self._coordinate(names[0], dim) for dim in dims))
        for name in (*(folder + slash + leaf for leaf in ID_NAMES), *above):
            if name in self._arrays and name not in names and _cells(self._arrays[name]) == shape:
                return name
        return None

    def _feature_dim(self, names: Sequence[str], selection: Selection, as_cube: bool) -> str | None:
        """None if each array is one feature."""
        banded = (name for name in names if _feature_dims(self._arrays[name], selection.feature_dim))
        name = next(banded, names[0])
        first, subject = self._arrays[name], self._label(name)
        dims = _dims(first)
        if selection.feature_dim is not None:
            check_known([selection.feature_dim], dims, "dimension", subject)
        found = _feature_dims(first, selection.feature_dim)
        if len(found) == 1:
            return found[0]
        if not found and (selection.variables is not None or tuple(names) == selection.fitted_names):
            return None
        if len(dims) < 2:
            check_table_shape(first.shape, subject)
        if len(dims) == 2 and not as_cube and not found and dims[1].lower() not in _MAP_DIMS:
            if dims[0].lower() in _NO_ROW_DIMS:
                warnings.warn(
                    f"each {dims[0]!r} of {subject} is taken as a row, and {dims[1]!r} as the features; "
                    "choose with 'feature_dim' or 'variables' to be sure",
                    stacklevel=1,
                )
            return dims[1]
        raise InputError(
            f"{subject} has shape {first.shape}, and is not plainly rows × features: "
            f"say with 'feature_dim' which of {listed(dims)} holds the features"
        )

    def _axes(self, name: str, dims: Sequence[str], shape: Shape, feature_dim: str | None = None) -> Shape:
        """Where each axis of an array goes; it must span the rows' dimensions, in any order."""
        variable = self._arrays[name]
        own = _dims(variable)
        if variable.shape == shape and (variable.dims is None or len(shape) == 1):
            return tuple(range(len(shape)))
        sizes = {dim: length for dim, length in zip(own, variable.shape, strict=True) if dim != feature_dim}
        if len(set(own)) < len(own) or sizes != dict(zip(dims, shape, strict=True)):
            raise InputError(
                f"{self._label(name)} has shape {variable.shape} along {listed(own)}, "
                f"but the rows have shape {shape} along {listed(dims)}"
            )
        return tuple(-1 if dim == feature_dim else dims.index(dim) for dim in own)

    def _per_row(
        self, name: str, dims: Sequence[str], shape: Shape, role: str, selection: Selection
    ) -> Values:
        variable = self._arrays[name]
        if role != "weights" and is_characters(variable) and variable.shape[:1] == shape:
            return text_column(_rows([variable.load()], [(0, -1)], [Decoding()], text=True))
        if variable.shape == (*shape, 1):
            axes: Shape = (*range(len(shape)), -1)
        else:
            axes = self._axes(name, dims, shape)
        # Unless packed, an id or a kept whole number stays what it is. A missing weight must not count.
        decoding = _decoding(variable, selection)
        if not decoding.is_packed and (role == "ids" or (role == "keep" and variable.dtype.kind != "f")):
            decoding = Decoding()
        as_time = None if role == "weights" or selection.decode is False else time_dtype(variable)
        decoding = decoding if as_time is None else Decoding()
        rows = _rows([variable.load()], [axes], [decoding], text=role != "weights")
        if is_dask(rows):
            return rows[:, 0]
        return rows if as_time is None else time_column(rows, variable, as_time)


def _decoding(
    variable: Variable, selection: Selection, nodata: float | None = None, n_features: int = 1
) -> Decoding:
    attrs = {} if selection.decode is False else variable.attrs
    return Decoding.declared(attrs, variable.dtype, nodata, n_features)


def referred(attrs: Mapping[str, Any]) -> list[str]:
    """The coordinates that an array's attributes name."""
    return f"{attrs.get('coordinates', '')} {attrs.get('grid_mapping', '')}".split()


def in_reach(name: str, leaf: str) -> Iterator[str]:
    """The paths of this name in an array's group and in those above it."""
    folders = name.split("/")[:-1]
    return ("/".join([*folders[:depth], leaf]) for depth in range(len(folders), -1, -1))


def _dims(variable: Variable) -> tuple[str, ...]:
    """An array's dimensions, under xarray's default names if it has none."""
    return variable.dims or tuple(f"dim_{axis}" for axis in range(len(variable.shape)))


def _sizes(variable: Variable) -> dict[str, int]:
    return dict(zip(_dims(variable), variable.shape, strict=True))


def _labels(variable: Variable, length: int | None) -> bool:
    """Whether it has one label for each of so many positions."""
    return _cells(variable) == (length,) and variable.dtype.kind in "iufMmOSTU"


def _cells(variable: Variable) -> Shape:
    """Its shape, with a row of characters as one value."""
    return variable.shape[:1] if is_characters(variable) else variable.shape


def _feature_dims(variable: Variable, wanted: str | None) -> list[str]:
    if wanted is not None:
        return [dim for dim in _dims(variable) if dim == wanted]
    return [dim for dim in _dims(variable) if dim.lower().removesuffix("s") in FEATURE_DIMS]


def _rows(arrays: list[Any], axes: list[Shape], decodings: list[Decoding], text: bool = False) -> Any:
    if not is_dask(arrays[0]):
        return GridSource([Layer(*parts) for parts in zip(arrays, axes, decodings, strict=True)], text)
    import dask.array as da

    layers = []
    for array, places, decoding in zip(arrays, axes, decodings, strict=True):
        if -1 not in places:
            array, places = array[..., None], (*places, -1)
        array = da.moveaxis(array, range(array.ndim), places)
        dtype = decoding.dtype(row_dtype(array.dtype, "the array", text))
        if decoding != Decoding() or dtype != array.dtype:
            array = array.rechunk({-1: -1})  # a scale may be one for each feature
            meta = chunk_like(array).astype(dtype)
            array = array.map_blocks(_decode_block, decoding, dtype, dtype=dtype, meta=meta)
        layers.append(array)
    cube = da.concatenate(layers, axis=-1)
    if cube.ndim == 2:
        return cube
    # Chunks that are runs in C order make the reshape a matter of each chunk alone.
    width = cube.shape[-1]
    block = block_shape(cube.shape[:-1], cube.chunksize[:-1], _DASK_BLOCK_BYTES // (width * cube.itemsize))
    return cube.rechunk((*block, width), method="tasks").reshape(-1, width)


def _decode_block(block: np.ndarray, decoding: Decoding, dtype: np.dtype) -> np.ndarray:
    return decoding.apply(cast_exactly(block, dtype, "a Dask chunk").copy())
