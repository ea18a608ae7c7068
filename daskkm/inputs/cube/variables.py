"""Choosing among named arrays (a Zarr group, an HDF5 file, an xarray Dataset) and laying them out as rows."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from daskkm.errors import InputError
from daskkm.inputs.arrays import is_dask
from daskkm.inputs.boxes import Shape, block_shape
from daskkm.inputs.grid import GridSource, Layer
from daskkm.inputs.nodata import Decoding, share_nodata
from daskkm.inputs.opened import (
    ID_NAMES,
    ColumnReader,
    Cube,
    OpenedInput,
    Selection,
    check_known,
    check_table_shape,
    is_numeric,
    listed,
    row_dtype,
)

FEATURE_DIMS = ("band", "channel", "feature")
_MAP_DIMS = ("x", "lon", "longitude")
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

    def __init__(self, subject: str, arrays: Mapping[str, Variable], coordinates: Sequence[str] = ()) -> None:
        self._subject = subject
        self._arrays = arrays
        self._coordinates = set(coordinates)
        for name, variable in arrays.items():
            folder, slash, leaf = name.rpartition("/")
            if variable.dims == (leaf,):
                self._coordinates.add(name)
            for attribute in ("coordinates", "grid_mapping", "bounds"):
                named = str(variable.attrs.get(attribute, "")).split()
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

    def open(self, names: Sequence[str], selection: Selection, as_cube: bool = False) -> OpenedInput:
        """The chosen arrays as rows. The result's cube has no coordinates yet."""
        chosen = [self._arrays[name] for name in names]
        if selection.per_row:
            column = self._per_row(names[0], _dims(chosen[0]), chosen[0].shape, selection.per_row == "ids")
            return OpenedInput(column, self._subject)
        feature_dim = self._feature_dim(names, selection, as_cube)
        sizes = {
            dim: length
            for dim, length in zip(_dims(chosen[0]), chosen[0].shape, strict=True)
            if dim != feature_dim
        }
        dims, shape = tuple(sizes), tuple(sizes.values())
        if not dims:
            check_table_shape(chosen[0].shape, self._label(names[0]))
        axes = [self._axes(name, dims, shape, feature_dim) for name in names]
        width = sum(prod(variable.shape) // max(1, prod(shape)) for variable in chosen)
        check_table_shape((prod(shape), width), self._label(names[0]))
        for name, variable in zip(names, chosen, strict=True):
            row_dtype(variable.dtype, self._label(name))
        decodings, nodata = share_nodata(
            [
                Decoding.declared(
                    {} if selection.decode is False else each.attrs, each.dtype, selection.nodata
                )
                for each in chosen
            ]
        )
        has_coordinate = any(self._arrays[name].dims == dims for name in self._coordinates & {*self._arrays})
        is_cube = as_cube or len(dims) > 1 or has_coordinate
        weights, ids = (selection.weights or "").strip("/"), selection.ids or self._default_ids(names, shape)
        ids = (ids or "").strip("/")
        return OpenedInput(
            _rows([variable.load() for variable in chosen], axes, decodings),
            self._label(names[0]) if len(names) == 1 else f"{self._subject} ({listed(names)})",
            weights=self._per_row(weights, dims, shape) if weights and weights in self._arrays else None,
            ids=self._per_row(ids, dims, shape, text=True) if ids and ids in self._arrays else None,
            feature_names=tuple(names)
            if feature_dim is None
            else self._band_names(names, feature_dim, width),
            kept=self._kept(selection.keep, dims, shape),
            nodata=nodata,
            cube=Cube(dims, shape) if is_cube else None,
            names=tuple(name for name in self._arrays if name),
        )

    def coordinates(self, name: str, cube: Cube | None) -> dict[str, Variable]:
        """Those coordinates of an array, in its group or one above, that lie along the cube's dimensions."""
        found: dict[str, Variable] = {}
        sizes = {} if cube is None else dict(zip(cube.dims, cube.shape, strict=True))
        for path in sorted(self._coordinates & {*self._arrays}, key=len):  # the nearest comes last
            folder, slash, leaf = path.rpartition("/")
            variable = self._arrays[path]
            lengths = zip(_dims(variable), variable.shape, strict=True)
            fits = all(sizes.get(dim) == length for dim, length in lengths) and variable.dtype.kind != "V"
            if fits and name.startswith(folder + slash) and (variable.dims or not variable.shape):
                found[leaf] = variable
        return found

    def _kept(self, names: Sequence[str], dims: Sequence[str], shape: Shape) -> tuple[ColumnReader, ...]:
        if not names:
            return ()
        from daskkm.inputs.row_columns import ArrayColumn

        check_known(names, [name for name in self._arrays if name], "array", self._subject)
        return tuple(ArrayColumn(name, self._per_row(name, dims, shape, text=True)) for name in names)

    def _label(self, name: str) -> str:
        return f"{self._subject} ({name!r})" if name else self._subject

    def _band_names(self, names: Sequence[str], dim: str, width: int) -> tuple[str, ...] | None:
        """The coordinate of the feature dimension, if it is text."""
        folder, slash, _ = names[0].rpartition("/")
        bands = self._arrays.get(folder + slash + dim)
        if bands is None or bands.shape != (width,) or bands.dtype.kind not in "OSTU":
            return None
        column = self._per_row(folder + slash + dim, (dim,), (width,), text=True)
        if is_dask(column):
            found = column.compute(scheduler="synchronous")
        else:
            with closing(column):
                found = column.read(0, width)[:, 0]
        return tuple(map(str, found)) if all(isinstance(name, str) for name in found) else None

    def _default_ids(self, names: Sequence[str], shape: Shape) -> str | None:
        folder, slash, _ = names[0].rpartition("/")
        for name in (folder + slash + leaf for leaf in ID_NAMES):
            if name in self._arrays and name not in names and self._arrays[name].shape == shape:
                return name
        return None

    def _feature_dim(self, names: Sequence[str], selection: Selection, as_cube: bool) -> str | None:
        """None if each array is one feature."""
        first, subject = self._arrays[names[0]], self._label(names[0])
        dims = _dims(first)
        if selection.feature_dim is not None:
            check_known([selection.feature_dim], dims, "dimension", subject)
        found = _feature_dims(first, selection.feature_dim)
        if len(found) == 1:
            return found[0]
        if selection.variables is not None and not found:
            return None
        if len(dims) < 2:
            check_table_shape(first.shape, subject)
        if len(dims) == 2 and not as_cube and not found and dims[1].lower() not in _MAP_DIMS:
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

    def _per_row(self, name: str, dims: Sequence[str], shape: Shape, text: bool = False) -> Any:
        variable = self._arrays[name]
        if variable.shape == (*shape, 1):
            axes: Shape = (*range(len(shape)), -1)
        else:
            axes = self._axes(name, dims, shape)
        # An id stays what it is; a weight that is declared missing must not count as a number.
        decoding = Decoding() if text else Decoding.declared(variable.attrs, variable.dtype, None)
        rows = _rows([variable.load()], [axes], [decoding], text)
        return rows[:, 0] if is_dask(rows) else rows


def _dims(variable: Variable) -> tuple[str, ...]:
    """An array's dimensions, under xarray's default names if it has none."""
    return variable.dims or tuple(f"dim_{axis}" for axis in range(len(variable.shape)))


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
            array = array.map_blocks(
                _decode_block, decoding, dtype, dtype=dtype, meta=array._meta.astype(dtype)
            )
        layers.append(array)
    cube = da.concatenate(layers, axis=-1)
    if cube.ndim == 2:
        return cube
    # Chunks that are runs in C order make the reshape a matter of each chunk alone.
    width = cube.shape[-1]
    block = block_shape(cube.shape[:-1], cube.chunksize[:-1], _DASK_BLOCK_BYTES // (width * cube.itemsize))
    return cube.rechunk((*block, width), method="tasks").reshape(-1, width)


def _decode_block(block: np.ndarray, decoding: Decoding, dtype: np.dtype) -> np.ndarray:
    return decoding.apply(block.astype(dtype))
