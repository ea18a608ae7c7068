"""One multi-band GeoTIFF, or several files on one grid, as a cube with its place on the map."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby
from math import prod
from typing import TYPE_CHECKING

import numpy as np

from daskkm.errors import InputError
from daskkm.files.shards import FileSet
from daskkm.inputs.catalog import Catalog, Features, Field, Hints, PerRow, Use
from daskkm.inputs.choice import Choice
from daskkm.inputs.cubes import Cube, check_same_grid
from daskkm.inputs.decoding import Decoding, share_nodata
from daskkm.inputs.messages import require
from daskkm.inputs.sources.base import ColumnReader
from daskkm.inputs.sources.grid import GridSource, Layer
from daskkm.inputs.sources.raster import RasterGrid, WeightGrid, open_raster
from daskkm.inputs.values import row_dtype

if TYPE_CHECKING:
    from affine import Affine
    from rasterio.crs import CRS
    from rasterio.io import DatasetReader

_PROBES, _PROBE_PIXELS = 9, 64  # windows along the diagonal that tell an alpha band from a measured one
_OPAQUE = (255, 1, 32767, 65535)
_SAME_PLACE = 1e-3  # of a pixel


@dataclass(frozen=True)
class _Placement:
    shape: tuple[int, int]
    transform: Affine
    crs: CRS | None
    has_control_points: bool

    def difference(self, other: _Placement) -> str | None:
        if self.shape != other.shape:
            return f"{other.shape[1]} × {other.shape[0]} pixels, not {self.shape[1]} × {self.shape[0]}"
        if self.crs != other.crs:
            return "another CRS"
        height, width = self.shape
        corners = np.array([[0, width, 0], [0, 0, height], [1, 1, 1]])
        ours, theirs = (np.reshape(each.transform[:6], (2, 3)) for each in (self, other))
        gap, pixel = np.abs((ours - theirs) @ corners).max(), np.abs(ours[:, :2]).max()
        return None if gap <= _SAME_PLACE * pixel else "another origin or pixel size"


@dataclass(frozen=True)
class _Band:
    file: int
    number: int  # from 1, as in GDAL
    description: str | None
    dtype: np.dtype
    attrs: dict[str, object]
    is_alpha: bool
    is_doubtful: bool  # marked as alpha, but with the values or the description of something else
    mask: int | None  # the band whose mask it has
    alphas: tuple[int, ...]  # the bands that hide its pixels
    placement: _Placement


def _usual_opacity(raster: DatasetReader, number: int) -> int | None:
    """The commonest opaque value of a band that is marked as alpha, or None if it holds measurements.

    GDAL marks the fourth of four 8-bit bands as alpha by default, also where it is near infrared.
    """
    corners = ([length * probe // _PROBES for length in raster.shape] for probe in range(_PROBES))
    probes = (
        tuple((at, min(at + _PROBE_PIXELS, n)) for at, n in zip(corner, raster.shape, strict=True))
        for corner in corners
    )
    # The diagonal may miss a swath, so the tiles are then searched until enough pixels have been seen.
    tiles = (window for _, window in raster.block_windows(number))
    n_seen, n_opaque = 0, np.zeros(len(_OPAQUE), int)
    for count, window in enumerate(chain(probes, tiles)):
        if count >= _PROBES and n_seen >= _PROBE_PIXELS**2:
            break
        values = raster.read(window=window)
        is_fill = (values == _OPAQUE[0]).all(axis=0) | (values[number - 1] == 0)
        seen = values[number - 1, ~is_fill]
        n_seen, n_opaque = n_seen + len(seen), n_opaque + (seen[:, None] == _OPAQUE).sum(axis=0)
    return None if n_seen > 2 * n_opaque.sum() else _OPAQUE[n_opaque.argmax()]


def _count_pages(raster: DatasetReader) -> int:
    """ImageJ and tifffile may leave out the directories of all pages but the first, and say so in words."""
    description = raster.tags().get("TIFFTAG_IMAGEDESCRIPTION", "")
    if (stack := re.match(r"ImageJ=.*\nimages=(\d{1,9})", description)) and int(stack[1]) != raster.count:
        return int(stack[1])
    if stack := re.match(r'\{"shape": \[([\d, ]{1,60})\].*"truncated": true', description):
        return prod(map(int, re.findall(r"\d+", stack[1]))) // (raster.count * prod(raster.shape))
    return len(raster.subdatasets)


def _bands_of(raster: DatasetReader, file: int, name: str) -> list[_Band]:
    from rasterio.enums import ColorInterp, MaskFlags

    if raster.dtypes[0].startswith("complex"):
        raise InputError(f"Complex data not supported: {name} holds {raster.dtypes[0]}")
    if (n_pages := _count_pages(raster)) > 1:
        raise InputError(
            f"{name} has {n_pages} pages; write them as the bands of one page, or as one file each"
        )
    is_unplaced = raster.transform.is_identity and bool(raster.gcps[0] or raster.rpcs)
    placement = _Placement(raster.shape, raster.transform, raster.crs, is_unplaced)
    marked = (number for number in raster.indexes if raster.colorinterp[number - 1] == ColorInterp.alpha)
    opacities = {number: _usual_opacity(raster, number) for number in marked}
    # GDAL's mask has the alpha band only in unsigned files of two or four bands without a no-data value.
    alphas = tuple(number for number, opacity in opacities.items() if opacity)
    dtype, bands = row_dtype(np.dtype(raster.dtypes[0]), name), []
    for at, number in enumerate(raster.indexes):
        attrs = {
            "nodata": raster.nodatavals[at],
            "scale_factor": raster.scales[at],
            "add_offset": raster.offsets[at],
        }
        flags, description = set(raster.mask_flag_enums[at]), raster.descriptions[at]
        is_flag = opacities.get(number) == 1 and dtype.kind != "f"
        is_other = number not in alphas or is_flag or "alpha" not in (description or "alpha").lower()
        mask = None if flags - {MaskFlags.per_dataset} else 1 if flags else number
        is_doubtful = number in opacities and is_other
        bands.append(
            _Band(
                file,
                number,
                description,
                dtype,
                attrs,
                number in alphas,
                is_doubtful,
                mask,
                alphas,
                placement,
            )
        )
    return bands


def _names(files: FileSet, bands: Sequence[_Band]) -> list[str] | None:
    """The bands' descriptions or, failing distinct ones, what tells their files apart."""
    descriptions = [band.description or ("alpha" if band.is_alpha else "") for band in bands]
    if all(descriptions) and len(set(descriptions)) == len(bands):
        return descriptions
    if len(files) == 1:
        return None
    stems = [os.path.splitext(key)[0] for key in files.keys]
    # A scene's id or date goes, so that a model can label the next scene.
    scene = re.match(r".*\d[^_./-]*[_./-]|", os.path.commonprefix(stems))  # noqa: RUF071
    stems = [stem[scene.end() if scene else 0 :] for stem in stems]
    several = {band.file for band in bands if band.number > 1}
    return [stems[band.file] + f":{band.number}" * (band.file in several) for band in bands]


def _cube(placement: _Placement) -> Cube:
    """With the coordinates that rioxarray would give."""
    xarray = require("xarray", "geotiff", "reading GeoTIFF")
    (height, width), transform = placement.shape, placement.transform
    if placement.has_control_points:
        return Cube(
            ("y", "x"),
            placement.shape,
            xarray.Coordinates({"spatial_ref": ((), 0, {"gcps": "in the input"})}),
        )
    if placement.crs is None and transform.is_identity:
        return Cube(("y", "x"), placement.shape)
    mapping = {"GeoTransform": " ".join(map(repr, transform.to_gdal()))}
    if placement.crs is not None:
        mapping["crs_wkt"] = mapping["spatial_ref"] = placement.crs.to_wkt()
    coords: dict[str, object] = {"spatial_ref": ((), 0, mapping)}
    if transform.b == transform.d == 0:
        coords["y"] = transform.f + transform.e * (np.arange(height) + 0.5)
        coords["x"] = transform.c + transform.a * (np.arange(width) + 0.5)
    return Cube(("y", "x"), placement.shape, xarray.Coordinates(coords), "spatial_ref")


def describe(files: FileSet, hints: Hints) -> Catalog:
    bands: list[_Band] = []
    for number, size in enumerate(files.sizes.tolist()):
        with open_raster(files[number], size) as raster:
            bands += _bands_of(raster, number, str(files[number]))
    return _BandCatalog(files, bands)


class _BandCatalog(Catalog):
    """A band goes by its name, or by its number from 1."""

    def __init__(self, files: FileSet, bands: list[_Band]) -> None:
        self._files, self._bands, self._names = files, bands, _names(files, bands)
        titles = self._names or [str(at + 1) for at in range(len(bands))]
        self._positions = {name: at for at, name in enumerate(titles)}
        for at in range(len(bands)):
            self._positions.setdefault(str(at + 1), at)
        fields = {
            name: Field(name, bands[at].dtype, tuple, role="data" if name == titles[at] else "index")
            for name, at in self._positions.items()
        }
        default = tuple(title for title, band in zip(titles, bands, strict=True) if not band.is_alpha)
        is_plain = not any(band.is_doubtful for band in bands)
        super().__init__(
            str(files), fields, "bands", default if is_plain else None, locations=files.locations
        )

    def open_features(self, choice: Choice) -> Features:
        positions = [self._positions[name] for name in choice.features]
        bands = [self._bands[at] for at in positions]
        decodings, nodata = share_nodata([_decoding(band, choice) for band in bands])
        values = self._source(bands, decodings, RasterGrid, choice)
        names = self._names and tuple(self._names[at] for at in positions)
        # Descriptions that repeat, or that some bands lack, are no names but still tell the order.
        described = tuple(str(band.description) for band in bands)
        numbers = None if names else tuple(str(at + 1) for at in positions)
        labels = described if len(set(described)) > 1 and described != names else numbers
        return Features(
            values,
            self.subject,
            names or None,
            labels,
            nodata,
            _cube(bands[0].placement),
            True,
        )

    def open_per_row(self, name: str, use: Use, choice: Choice) -> PerRow:
        band = self._bands[self._positions[name]]
        cube = _cube(band.placement)
        if choice.features:
            check_same_grid(
                _cube(self._bands[self._positions[choice.features[0]]].placement), cube, f"band {name!r}"
            )
        if use == "weights":
            return PerRow(
                self._source([band], [_decoding(band, replace(choice, nodata=None))], WeightGrid, choice),
                cube,
            )
        return PerRow(self._source([band], [Decoding()], RasterGrid, replace(choice, decode=False)), cube)

    def open_kept(self, names: Sequence[str], choice: Choice) -> list[ColumnReader]:
        from daskkm.inputs.row_columns import ArrayColumn  # Arrow is slow to load

        return [ArrayColumn(name, self.open_per_row(name, "keep", choice).values) for name in names]

    def _source(
        self, bands: list[_Band], decodings: list[Decoding], kind: type[RasterGrid], choice: Choice
    ) -> GridSource:
        files, layers = self._files, []
        for band in bands:
            if difference := bands[0].placement.difference(band.placement):
                raise InputError(
                    f"{files[band.file]} is not on the grid of {files[bands[0].file]}: it has {difference}. "
                    "Files are taken as bands: choose with 'variables', or resample or join with gdalwarp"
                )
        for number, run in groupby(range(len(bands)), lambda at: bands[at].file):
            places = list(run)
            hidden = [bands[at] for at in places if choice.decode is not False]
            chosen = {band.number for band in bands if band.file == number}
            doubtful = {band.number for band in self._bands if band.file == number and band.is_doubtful}
            with open_raster(files[number], int(files.sizes[number])) as raster:
                grid = kind(
                    files,
                    number,
                    raster,
                    [bands[at].number for at in places],
                    [decodings[at] for at in places],
                    masks=sorted({band.mask for band in hidden if band.mask}),
                    alphas=sorted({alpha for band in hidden for alpha in band.alphas} - chosen - doubtful),
                    share=len(places) / len(bands),
                )
            layers.append(Layer(grid, (-1, 0, 1)))
        return GridSource(layers)


def _decoding(band: _Band, choice: Choice) -> Decoding:
    return Decoding.declared({} if choice.decode is False else band.attrs, band.dtype, choice.nodata)
