"""Labels as one tiled GeoTIFF. Workers store their blocks, and the client joins them strip by strip."""

from __future__ import annotations

import colorsys
import os
import tempfile
from collections.abc import Iterator
from itertools import product
from math import prod
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from daskkm.errors import InputError
from daskkm.files.damage import blaming, decoding
from daskkm.files.locations import Location
from daskkm.inputs.cubes import Cube
from daskkm.inputs.messages import listed, require
from daskkm.outputs.labels import LabelWriter
from daskkm.protocols import OMITTED

if TYPE_CHECKING:
    from affine import Affine

    from daskkm.inputs.opened import Dataset

_TILE = 256
_LAYOUT = {
    "tiled": True,
    "blockxsize": _TILE,
    "blockysize": _TILE,
    "interleave": "band",
    "compress": "deflate",
    "zlevel": 1,
    "bigtiff": "if_safer",
}
_GDAL_CACHE_BYTES = 2**25
_EVEN = 0.01  # of a pixel: how far a coordinate may lie from a regular grid
_Y_NAMES = {"y", "lat", "latitude", "rlat", "northing"}
_X_NAMES = {"x", "lon", "longitude", "rlon", "easting"}


def _axis(cube: Cube, dim: str, origin: float, step: float) -> tuple[float, float]:
    """The edge and pixel size along one dimension. A declared transform is stale once a cube is sliced."""
    if dim not in cube.coords:
        return origin, step
    centers = np.asarray(cube.coords[dim])
    if centers.dtype.kind not in "iuf":
        raise InputError(f"labels.tif needs numbers along {dim!r}, not {centers.dtype}; write Zarr labels")
    rounding = np.spacing(np.abs(centers).max()) if centers.dtype.kind == "f" else 0
    first, n_steps = float(centers[0]), len(centers) - 1
    measured = (float(centers[-1]) - first) / n_steps if n_steps else step
    for edge, size in ((origin, step), (first - measured / 2, measured)):
        regular = edge + size * (np.arange(len(centers)) + 0.5)
        if size and np.abs(centers - regular).max() <= _EVEN * abs(size) + 2 * rounding:
            return edge, size
    raise InputError(f"labels.tif needs evenly spaced pixels, and {dim!r} is not; write Zarr labels")


def _rotated(cube: Cube, declared: Affine) -> Affine:
    """By rioxarray's coordinates of each pixel, because the declared transform is stale after a slice."""
    from affine import Affine

    if not all(
        name in cube.coords and set(cube.coords[name].dims) == set(cube.dims[-2:]) for name in ("xc", "yc")
    ):
        return declared
    (height, width), terms = cube.shape[-2:], []
    for name, steps in (("xc", declared[:2]), ("yc", declared[3:5])):
        corner = np.asarray(cube.coords[name].transpose(*cube.dims[-2:])[[0, -1]][:, [0, -1]], float)
        across = (corner[0, 1] - corner[0, 0]) / (width - 1) if width > 1 else steps[0]
        down = (corner[1, 0] - corner[0, 0]) / (height - 1) if height > 1 else steps[1]
        terms += [across, down, corner[0, 0] - (across + down) / 2]
    return Affine(*terms)


def _georeference(cube: Cube) -> tuple[str | None, Affine]:
    from affine import Affine

    attrs, crs = cube.mapping_attrs, cube.crs_wkt
    if "gcps" in attrs:
        raise InputError(
            "labels.tif cannot keep ground control points or RPCs; warp the input first with gdalwarp"
        )
    if crs is None and "grid_mapping_name" in attrs:
        raise InputError("labels.tif needs the CRS as WKT; add it with rio.write_crs, or write Zarr labels")
    declared = Affine.from_gdal(*map(float, str(attrs.get("GeoTransform", "0 1 0 0 0 1")).split()))
    if declared.b or declared.d:
        return crs, _rotated(cube, declared)
    top, height = _axis(cube, cube.dims[-2], declared.f, declared.e)
    left, width = _axis(cube, cube.dims[-1], declared.c, declared.a)
    return crs, Affine(width, 0, left, 0, height, top)


def _colours(n_clusters: int) -> dict[int, tuple[int, ...]]:
    """Hues a golden angle apart, so that any run of labels is easy to tell apart."""
    shades = (
        colorsys.hsv_to_rgb(at * 0.381966 % 1, 0.75 - 0.2 * (at % 2), 0.95 - 0.2 * (at % 3))
        for at in range(n_clusters)
    )
    return {label: (*(round(255 * part) for part in shade), 255) for label, shade in enumerate(shades)}


class GeoTiffLabelWriter(LabelWriter):
    """The last two dimensions of the cube are the map. Any before them, such as time, become bands."""

    name = "labels.tif"

    @classmethod
    def check(cls, dataset: Dataset, top: int) -> None:
        require("rasterio", "geotiff", "writing GeoTIFF")
        cube = dataset.cube
        if cube is None or len(cube.dims) < 2:
            raise InputError(f"labels.tif needs a raster, and {dataset.description} is a table")
        *others, y, x = (dim.lower() for dim in cube.dims)
        if _Y_NAMES & {*others, x} or _X_NAMES & {*others, y} or "time" in (y, x):
            raise InputError(f"labels.tif needs y and x as the last dimensions, not {listed(cube.dims)}")
        if top or dataset.kept:
            raise InputError("labels.tif holds the labels alone; for 'top' or 'keep', write Zarr or Parquet")
        _georeference(cube)

    def __init__(self, folder: Location, dataset: Dataset, edges: np.ndarray, top: int = 0) -> None:
        super().__init__(folder, dataset, edges, top)
        assert dataset.cube is not None
        self._shape = dataset.cube.shape
        self._crs, self._transform = _georeference(dataset.cube)

    def _keys(self, index: int) -> list[str]:
        return [f"block-{index}"]

    def _encode(
        self, index: int, arrays: dict[str, np.ndarray], columns: pa.Table
    ) -> Iterator[tuple[str, bytes]]:
        yield self._keys(index)[0], pa.compress(arrays["labels"].astype("<i4").data, "zstd", asbytes=True)

    def finish(self, n_clusters: int = 0) -> None:
        """Replace the folder of blocks by the file."""
        super().finish()
        location = self.location
        with tempfile.TemporaryDirectory(dir=location.parent.path if location.is_local else None) as scratch:
            path = os.path.join(scratch, self.name)
            self._join(path, n_clusters)
            location.remove()
            if location.is_local:
                os.replace(path, location.path)
            else:
                with location.filesystem() as (fs, target):
                    fs.put_file(path, target)

    def _strips(self, dtype: np.dtype) -> Iterator[tuple[int, int, np.ndarray]]:
        """The band, top line and labels of each row of tiles."""
        *others, height, width = self._shape
        lengths = enumerate(np.diff(self._edges).tolist())
        rest = np.empty(0, dtype)
        for band, top in product(range(1, prod(others) + 1), range(0, height, _TILE)):
            size, pieces = min(_TILE, height - top) * width, [rest]
            while sum(map(len, pieces)) < size:
                index, length = next(lengths)
                with blaming(block := self.location / self._keys(index)[0]), decoding():
                    labels = np.frombuffer(pa.decompress(block.read_bytes(), 4 * length, "zstd"), "<i4")
                pieces.append(labels.astype(dtype))
            strip, rest = np.split(np.concatenate(pieces), [size])
            yield band, top, strip.reshape(-1, width)

    def _join(self, path: str, n_clusters: int) -> None:
        import rasterio

        # A label of -1 wraps around to the largest value of an unsigned type, which marks no data.
        dtype = np.dtype("u1" if 0 < n_clusters < 2**8 else "u2" if 0 < n_clusters < 2**16 else "i4")
        *others, height, width = self._shape
        has_colours = prod(others) == 1 and dtype.kind == "u"
        profile = {
            "count": prod(others),
            "height": height,
            "width": width,
            "dtype": dtype.name,
            "nodata": int(np.array(OMITTED).astype(dtype)),
            "crs": self._crs,
            "transform": self._transform,
            "photometric": "palette" if has_colours else "minisblack",
        }
        with rasterio.Env(GDAL_CACHEMAX=_GDAL_CACHE_BYTES):
            with rasterio.open(path, "w", "GTiff", **profile, **_LAYOUT) as raster:
                if has_colours:
                    raster.write_colormap(1, _colours(n_clusters))
                for band, top, strip in self._strips(dtype):
                    raster.write(strip, band, window=((top, top + len(strip)), (0, width)))
            # GDAL only logs a write that fails as the file closes, as on a full disk.
            with rasterio.open(path) as raster:
                if not np.array_equal(raster.read(band, window=((top, height), (0, width))), strip):
                    raise OSError(f"{self.location} could not be written whole")
