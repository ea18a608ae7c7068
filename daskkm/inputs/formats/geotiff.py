"""One multi-band GeoTIFF, or several files on one grid, as a cube with its place on the map."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from math import prod
from typing import Literal, NamedTuple

import numpy as np
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.io import DatasetReader

from daskkm.errors import InputError
from daskkm.files.shards import FileSet
from daskkm.inputs.catalog import Catalog, Field, Hints, Rows, Use
from daskkm.inputs.choice import Choice
from daskkm.inputs.cubes import Cube, check_same_grid
from daskkm.inputs.decoding import Decoding, share_nodata
from daskkm.inputs.messages import require
from daskkm.inputs.sources.grid import GridSource, Layer
from daskkm.inputs.sources.raster import Bands, RasterGrid, open_raster
from daskkm.inputs.values import row_dtype

_PROBED_TILES, _PROBED_PIXELS = 9, 4096  # the least that tell an alpha band from a measured one


class _Band(NamedTuple):
    file: int
    number: int  # from 1, as in GDAL
    description: str | None
    dtype: np.dtype
    attrs: dict[str, object]
    mask: int | None  # the band whose mask it has
    alpha: Literal["mask", "doubtful", None]  # doubtful if its values or its description say otherwise


def describe(files: FileSet, hints: Hints) -> Catalog:
    bands, cubes = list[_Band](), []
    for number, size in enumerate(files.sizes.tolist()):
        with open_raster(files[number], size) as raster:
            bands += _bands_of(raster, number, str(files[number]))
            cubes.append(_cube(raster))
    return _BandCatalog(files, bands, cubes)


def _bands_of(raster: DatasetReader, file: int, name: str) -> Iterator[_Band]:
    if (n_pages := _count_pages(raster)) > 1:
        raise InputError(
            f"{name} has {n_pages} pages; write them as the bands of one page, or as a file each"
        )
    dtype = row_dtype(
        np.dtype(raster.dtypes[0].replace("_int16", "64")), name
    )  # NumPy has no complex integers
    terms = zip(raster.nodatavals, raster.scales, raster.offsets, strict=True)
    for at, (nodata, scale, offset) in enumerate(terms):
        number, attrs = at + 1, {"nodata": nodata, "scale_factor": scale, "add_offset": offset}
        flags = set(raster.mask_flag_enums[at])
        mask = None if flags - {MaskFlags.per_dataset} else 1 if flags else number
        band = _Band(file, number, raster.descriptions[at], dtype, attrs, mask, None)
        if raster.colorinterp[at] == ColorInterp.alpha:
            is_mask = "alpha" in (band.description or "alpha").lower() and _is_mostly_opaque(raster, band)
            band = band._replace(alpha="mask" if is_mask else "doubtful")
        yield band


def _is_mostly_opaque(raster: DatasetReader, band: _Band) -> bool:
    """GDAL marks the fourth of four 8-bit bands as alpha by default, also where it is near infrared."""
    opaque = (255, 32767, 65535, 1) if band.dtype.kind == "f" else (255, 32767, 65535)
    windows, n_seen, n_opaque = [window for _, window in raster.block_windows(band.number)], 0, 0
    for count, at in enumerate(np.random.default_rng(0).permutation(len(windows))):
        if count >= _PROBED_TILES and n_seen >= _PROBED_PIXELS:
            break
        values = raster.read(window=windows[at])
        seen = values[
            band.number - 1, (values != 255).any(axis=0) & (values[band.number - 1] != 0)
        ]  # no fill
        n_seen, n_opaque = n_seen + len(seen), n_opaque + int(np.isin(seen, opaque).sum())
    return 2 * n_opaque >= n_seen


def _count_pages(raster: DatasetReader) -> int:
    """ImageJ and tifffile may leave out the directories of all pages but the first, and say so in words."""
    description = raster.tags().get("TIFFTAG_IMAGEDESCRIPTION", "")
    if (stack := re.match(r"ImageJ=.*\nimages=(\d{1,9})", description)) and int(stack[1]) != raster.count:
        return int(stack[1])
    if stack := re.match(r'\{"shape": \[([\d, ]{1,60})\].*"truncated": true', description):
        return prod(map(int, re.findall(r"\d+", stack[1]))) // (raster.count * prod(raster.shape))
    return len(raster.subdatasets)


def _cube(raster: DatasetReader) -> Cube:
    """With the coordinates that rioxarray would give."""
    xarray, transform = require("xarray", "geotiff", "reading GeoTIFF"), raster.transform
    if transform.is_identity and (raster.gcps[0] or raster.rpcs):
        return Cube(
            ("y", "x"), raster.shape, xarray.Coordinates({"spatial_ref": ((), 0, {"gcps": "in the input"})})
        )
    if transform.is_identity and raster.crs is None:
        return Cube(("y", "x"), raster.shape)
    mapping = {"GeoTransform": " ".join(map(repr, transform.to_gdal()))}
    if raster.crs is not None:
        mapping["crs_wkt"] = mapping["spatial_ref"] = raster.crs.to_wkt()
    coords: dict[str, object] = {"spatial_ref": ((), 0, mapping)}
    if transform.b == transform.d == 0:
        coords["y"] = transform.f + transform.e * (np.arange(raster.height) + 0.5)
        coords["x"] = transform.c + transform.a * (np.arange(raster.width) + 0.5)
    return Cube(("y", "x"), raster.shape, xarray.Coordinates(coords), "spatial_ref")


def _names(files: FileSet, bands: Sequence[_Band]) -> list[str] | None:
    """The bands' descriptions or, failing distinct ones, what tells their files apart."""
    descriptions = [band.description or ("alpha" if band.alpha == "mask" else "") for band in bands]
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


class _BandCatalog(Catalog):
    """A band goes by its name, or by its number from 1."""

    def __init__(self, files: FileSet, bands: list[_Band], cubes: list[Cube]) -> None:
        self._files, self._bands, self._cubes, self._names = files, bands, cubes, _names(files, bands)
        numbers = [str(at + 1) for at in range(len(bands))]
        titles = self._names or numbers
        self._positions = {name: at for names in (numbers, titles) for at, name in enumerate(names)}
        fields = {name: Field(name, band.dtype) for name, band in zip(titles, bands, strict=True)}
        fields |= {name: Field(name, None, role="index") for name in numbers if name not in fields}
        default = tuple(title for title, band in zip(titles, bands, strict=True) if not band.alpha)
        is_plain = not any(band.alpha == "doubtful" for band in bands)
        super().__init__(str(files), fields, "bands", default if is_plain else None)

    def open_features(self, choice: Choice) -> Rows:
        positions = [self._positions[name] for name in choice.features]
        bands, decodes = [self._bands[at] for at in positions], choice.decode is not False
        declared = [
            Decoding.declared(band.attrs if decodes else {}, band.dtype, choice.nodata) for band in bands
        ]
        decodings, nodata = share_nodata(declared)
        names = tuple(self._names[at] for at in positions) if self._names else None
        # Descriptions that repeat, or that some bands lack, are no names but still tell the order.
        described = tuple(str(band.description) for band in bands)
        numbers = None if names else tuple(str(at + 1) for at in positions)
        labels = described if len(set(described)) > 1 and described != names else numbers
        values, cube = self._source(bands, decodings, decodes, choice), self._cubes[bands[0].file]
        return Rows(values, self.subject, names, labels, nodata, place=cube, keeps_shape=True)

    def open_per_row(self, name: str, use: Use, choice: Choice) -> Rows:
        """A pixel without a weight weighs nothing."""
        band, decodes = self._bands[self._positions[name]], use == "weights" and choice.decode is not False
        decoding = Decoding.declared(band.attrs if decodes else {}, band.dtype, None)
        values = self._source([band], [decoding], decodes, choice, use == "weights")
        return Rows(values, name, place=self._cubes[band.file])

    def _source(
        self, bands: list[_Band], decodings: list[Decoding], masks: bool, choice: Choice, zeroes: bool = False
    ) -> GridSource:
        first = self._bands[self._positions[choice.features[0]]].file if choice.features else bands[0].file
        layers = []
        for file, run in groupby(zip(bands, decodings, strict=True), lambda pair: pair[0].file):
            try:
                check_same_grid(self._cubes[first], self._cubes[file], "it")
            except InputError as error:
                raise InputError(
                    f"{self._files[file]} is not on the grid of {self._files[first]}: "
                    f"{str(error).split(';')[0]}. Files are bands: choose with 'variables', or use gdalwarp"
                ) from None
            chosen = {band.number: decoding for band, decoding in run}
            own = [band for band in self._bands if band.file == file and masks]
            masked = sorted({band.mask for band in own if band.mask and band.number in chosen})
            # GDAL's mask has the alpha band only in unsigned files of 2 or 4 bands with no no-data value.
            alphas = [band.number for band in own if band.alpha == "mask" and band not in bands]
            read = Bands(chosen, masked, alphas, len(chosen) / len(bands), zeroes)
            layers.append(Layer(RasterGrid(self._files, file, read), (-1, 0, 1)))
        return GridSource(layers)
