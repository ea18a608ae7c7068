"""A cube's labels as a picture: north up, with its coordinates along the edges."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from daskkm.inputs.cubes import Cube
from daskkm.report import charts

MAP_SIDE = 720  # pixels
_LATITUDES = ("lat", "latitude", "rlat", "nav_lat", "xlat")
_NORTHWARD = (*_LATITUDES, "y", "northing", "south_north")
_EASTWARD = ("lon", "longitude", "rlon", "x", "easting", "west_east")


@dataclass(frozen=True)
class MapGrid:
    """Every ``step``-th pixel along two of a cube's dimensions, at the first index of the others."""

    dims: tuple[str, ...]
    shape: tuple[int, ...]

    @property
    def axes(self) -> tuple[int, int]:
        """In the cube's order: those with a map's names, or else the longest."""
        is_named = [dim.lower() in _NORTHWARD + _EASTWARD for dim in self.dims]
        first, second = sorted(np.lexsort((self.shape, is_named))[-2:].tolist())
        return first, second

    @property
    def step(self) -> int:
        return math.ceil(max(self.shape[axis] for axis in self.axes) / MAP_SIDE)

    def offsets(self, axis: int) -> np.ndarray:
        return np.arange(0, self.shape[axis], self.step, dtype=np.int64) * math.prod(self.shape[axis + 1 :])

    def positions(self, start: int, stop: int) -> np.ndarray:
        """The grid's rows from ``start`` up to ``stop``, in order."""
        lines, columns = map(self.offsets, self.axes)
        lines = lines[(lines < stop) & (lines + columns[-1] >= start)]
        positions = (lines[:, None] + columns).ravel()
        return positions[(positions >= start) & (positions < stop)]


@dataclass(frozen=True, eq=False)
class LabelMap:
    image: str  # a data URL
    aspect: float  # width over height
    caption: str
    down_ticks: list[tuple[float, str]]  # per cent of the side, and the coordinate there
    across_ticks: list[tuple[float, str]]


def grid_of(cube: Cube | None) -> MapGrid | None:
    return MapGrid(cube.dims, cube.shape) if cube and len(cube.shape) >= 2 else None


def draw_map(cube: Cube, labels: np.ndarray, colors: np.ndarray) -> LabelMap:
    """``labels`` are those of the cube's grid, flat."""
    grid = MapGrid(cube.dims, cube.shape)
    labels = labels.reshape(len(grid.offsets(grid.axes[0])), -1)
    down, across = (cube.dims[axis] for axis in grid.axes)
    if down.lower() in _EASTWARD or across.lower() in _NORTHWARD:
        down, across, labels = across, down, labels.T
    ys, xs = (_coordinate(cube, dim)[:: grid.step] for dim in (down, across))
    northward = _northward(cube, down)
    if northward > 0:
        ys, labels = ys[::-1], labels[::-1]
    if across.lower() in _EASTWARD and (np.diff(xs) < 0).all():
        xs, labels = xs[::-1], labels[:, ::-1]

    parts = [f"{down} down, {across} across"]
    if others := [dim for dim in cube.dims if dim not in (down, across)]:
        parts.append(f"at the first {' and '.join(others)}")
    if grid.step > 1:
        parts.append(f"one pixel in {grid.step} each way")
    caption = f"{', '.join(parts)}. {'North is up. ' if northward else ''}Omitted pixels are blank."
    aspect = round(min(max(len(xs) / len(ys), 0.2), 8), 3)  # a mere strip is stretched
    return LabelMap(charts.label_image(labels, colors), aspect, caption, _ticks(ys), _ticks(xs))


def _coordinate(cube: Cube, dim: str) -> np.ndarray:
    """The numbers along a dimension, or its indices if it has none."""
    if dim in cube.coords and cube.coords[dim].dtype.kind in "iuf":
        return np.asarray(cube.coords[dim], np.float64)
    return np.arange(cube.shape[cube.dims.index(dim)], dtype=np.float64)


def _northward(cube: Cube, dim: str) -> float:
    """Positive if the dimension runs northward, negative if southward, and zero if nothing says so."""
    for name, values in cube.coords.items():
        if str(name).lower() in _LATITUDES and dim in values.dims and values.dtype.kind in "iuf":
            return float(
                np.nan_to_num(float(values.isel({dim: -1}).mean()) - float(values.isel({dim: 0}).mean()))
            )
    ys = _coordinate(cube, dim)
    counts_pixels = 0 <= ys[0] <= 1 and (np.diff(ys) == 1).all()  # as in a picture, from the top
    return float(ys[-1] - ys[0]) if dim.lower() in _NORTHWARD and not counts_pixels else 0.0


def _ticks(values: np.ndarray) -> list[tuple[float, str]]:
    """Round coordinates where the values are in order; otherwise those at the two ends."""
    middles = 100 * (np.arange(len(values)) + 0.5) / len(values)
    if values[-1] < values[0]:
        values, middles = values[::-1], middles[::-1]
    ticks = values[[0, -1]]
    if len(values) > 1 and np.isfinite(values).all() and (np.diff(values) > 0).all():
        ticks = charts.Axis(values[0], values[-1], 0, 100).tick_values(4)
        middles = np.interp(ticks, values, middles)
    else:
        middles = middles[[0, -1]]
    return [(round(float(at), 1), f"{tick + 0:.8g}") for at, tick in zip(middles, ticks, strict=True)]
