"""One multi-band GeoTIFF, or several files on one grid, as a cube with its place on the map."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby, product
from math import ceil
from typing import Literal, NamedTuple

import numpy as np
import rasterio
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.io import DatasetReader

from daskkm.errors import InputError
from daskkm.files.connections import REMOTE_REQUESTS
from daskkm.files.damage import blaming
from daskkm.files.digests import digest
from daskkm.files.failures import for_each
from daskkm.files.locations import Location
from daskkm.files.ranges import RangeReader
from daskkm.files.shards import FileSet
from daskkm.inputs.boxes import Box, Shape
from daskkm.inputs.catalog import Catalog, Field, Hints, Rows, Use
from daskkm.inputs.choice import Choice
from daskkm.inputs.cubes import Cube, check_same_grid
from daskkm.inputs.decoding import Decoding, share_nodata
from daskkm.inputs.messages import require
from daskkm.inputs.sources.grid import ChunkCache, Grid, GridSource, Layer, chunk_parts
from daskkm.inputs.values import row_dtype
from daskkm.protocols import center_dtype

_PROBED_SHAPE = 16, 16  # the pixels that tell an alpha band from a measured one
_WINDOW_BYTES = 2**24  # of the tiles that one opening of the file decodes
_LEAST_STRIP_BYTES, _MOST_STRIP_BYTES = 2**21, 96 * 2**20
_REQUEST_BYTES = 2**16  # the least that is worth a request; GDAL reads a header in many small pieces

Held = dict[int, np.ndarray]
"""Fetched ranges of a remote file, by their offsets."""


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
    # ImageJ and tifffile may leave out the directories of all pages but the first, and say so in words.
    stack = rf'ImageJ=.*\nimages=(?!(1|{raster.count})\b)|\{{.*"truncated": true'
    if raster.subdatasets or re.match(stack, raster.tags().get("TIFFTAG_IMAGEDESCRIPTION", "")):
        raise InputError(f"{name} has several pages; write them as the bands of one page, or as a file each")
    stored = raster.dtypes[0].replace("_int16", "64")  # NumPy has no complex integers
    dtype = row_dtype(np.dtype(stored), name)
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
    values = raster.read(out_shape=(raster.count, *_PROBED_SHAPE))
    seen = values[band.number - 1, (values != 255).any(axis=0) & (values[band.number - 1] != 0)]  # no fill
    return 2 * int(np.isin(seen, opaque).sum()) > len(seen)


def _cube(raster: DatasetReader) -> Cube:
    """With the coordinates that rioxarray would give."""
    xarray, transform = require("xarray", "geotiff", "reading GeoTIFF"), raster.transform
    if transform.is_identity and (raster.gcps[0] or raster.rpcs):
        unplaced = {"spatial_ref": ((), 0, {"gcps": "in the input"})}
        return Cube(("y", "x"), raster.shape, xarray.Coordinates(unplaced))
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
        return Rows(values, self.subject, names, labels, nodata, cube=cube)

    def open_per_row(self, name: str, use: Use, choice: Choice) -> Rows:
        """A pixel without a weight weighs nothing."""
        band, decodes = self._bands[self._positions[name]], use == "weights" and choice.decode is not False
        decoding = Decoding.declared(band.attrs if decodes else {}, band.dtype, None)
        values = self._source([band], [decoding], decodes, choice, use == "weights")
        return Rows(values, name, cube=self._cubes[band.file])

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


@contextmanager
def open_raster(file: Location, size: int, held: Held | None = None) -> Iterator[DatasetReader]:
    """A remote file is read through fsspec, with its options. Files beside it are not looked for."""
    failures: list[Exception] = []
    ranges = {} if held is None else held

    def fetch(start: int, length: int) -> np.ndarray:
        for first, data in ranges.items():
            if first <= start and start + length <= first + len(data):
                return data[start - first : start - first + length]
        try:
            ranges[start] = file.fetch("", start, min(max(length, _REQUEST_BYTES), size - start))
        except Exception as error:  # GDAL would report it as damage, which is not retried
            failures.append(error)
            return np.empty(0, np.uint8)
        return ranges[start][:length]

    def opener(path: str, mode: str = "rb") -> RangeReader:
        if path != "remote.tif":
            raise FileNotFoundError(path)
        return RangeReader(fetch, size)

    where = {"fp": file.path} if file.is_local else {"fp": "remote.tif", "opener": opener}
    with blaming(file):
        try:
            # The driver is named because GDAL's other formats can point to any file or address.
            with rasterio.open(**where, driver="GTiff") as raster:
                yield raster
        except rasterio.errors.RasterioError as error:
            raise ValueError(error.__cause__ or error) from None
        finally:
            if failures:
                raise failures[0]


def _place_of(raster: DatasetReader, band: int, y: int, x: int) -> tuple[int, int]:
    """A tile's offset and length in the file. Both are 0 if it was never written."""
    start, size = (raster.get_tag_item(f"BLOCK_{tag}_{x}_{y}", "TIFF", band) for tag in ("OFFSET", "SIZE"))
    return int(start or 0), int(size or 0)


class Bands(NamedTuple):
    """What is read of one file. Bands go by their numbers from 1."""

    decodings: dict[int, Decoding]
    masks: list[int]  # the bands whose masks apply
    alphas: list[int]
    share: float  # of all chosen bands, and so of their memory
    zeroes: bool  # whether a pixel without a value is 0 and not NaN


class RasterGrid(Grid):
    """A ``Grid`` of (band, y, x), with no-data, masks and scales applied.

    Rows of pixels run across many tiles, and a block is often lower than a tile. So a strip of tiles is
    decoded once, and kept until all of it has been read.
    """

    def __init__(self, files: FileSet, number: int, bands: Bands) -> None:
        self._files, self._number, self._bands, self._header = files, number, bands, Held()
        self._masked, self.is_remote = bool(bands.masks or bands.alphas), not files.root.is_local
        with open_raster(files[number], int(files.sizes[number]), self._header) as raster:
            self._stored, (tile_height, tile_width) = np.dtype(raster.dtypes[0]), raster.block_shapes[0]
        least = center_dtype(self._stored) if self._masked else self._stored
        dtype = np.result_type(least, *(each.dtype(self._stored) for each in bands.decodings.values()))
        count, share = len(bands.decodings), bands.share
        line_bytes = raster.width * (count * self._stored.itemsize + self._masked)
        height = tile_height * max(1, _LEAST_STRIP_BYTES // (tile_height * line_bytes))
        n_parts = ceil(height * line_bytes / (share * _MOST_STRIP_BYTES))  # each decodes the tiles again
        height = min(raster.height, -(-height // n_parts))
        super().__init__(str(files[number]), (count, *raster.shape), dtype, (count, height, raster.width))
        self._strip_bytes = height * line_bytes
        column_bytes = max(height, tile_height) * tile_width * raster.count * self._stored.itemsize
        self._window_width = tile_width * max(1, _WINDOW_BYTES // column_bytes)
        n_tiles = ceil(min(self._window_width, raster.width) / tile_width)
        self._window_bytes = ceil(share * n_tiles * column_bytes)  # files are read one after another
        self._cache = ChunkCache()

    def _decode_strip(self, strip: int) -> np.ma.MaskedArray:
        top, bottom = strip * self.chunks[1], min((strip + 1) * self.chunks[1], self.shape[1])
        values = np.empty((self.shape[0], bottom - top, self.shape[2]), self._stored)
        hidden = np.zeros(values.shape[1:] if self._masked else (), bool)
        for left in range(0, self.shape[2], self._window_width):
            right = min(left + self._window_width, self.shape[2])
            window = (top, bottom), (left, right)
            # Closing the file empties GDAL's cache of tiles, which would grow to 5% of the machine's memory.
            held = dict(self._header)
            with open_raster(self._files[self._number], int(self._files.sizes[self._number]), held) as raster:
                if self.is_remote:
                    held |= self._fetch_tiles(raster, range(top, bottom), range(left, right))
                raster.read(list(self._bands.decodings), window=window, out=values[:, :, left:right])
                for band in self._bands.masks:
                    hidden[:, left:right] |= raster.read_masks(band, window=window) == 0
                for alpha in self._bands.alphas:
                    hidden[:, left:right] |= raster.read(alpha, window=window) == 0
        return np.ma.MaskedArray(values, np.broadcast_to(hidden, values.shape))

    def _fetch_tiles(self, raster: DatasetReader, lines: range, pixels: range) -> Held:
        """GDAL would ask for one tile after another. Those that lie close together take one request."""
        height, width = raster.block_shapes[0]
        rows, columns = (range(at[0] // n, at[-1] // n + 1) for at, n in ((lines, height), (pixels, width)))
        runs: list[list[int]] = []  # GDAL checks the four bytes on either side of a tile of a COG
        tiles = product([*self._bands.decodings, *self._bands.alphas], rows, columns)
        for start, size in sorted({_place_of(raster, *tile) for tile in tiles} - {(0, 0)}):
            if not runs or start > runs[-1][1] + _REQUEST_BYTES:
                runs.append([max(0, start - 4), start])
            runs[-1][1] = start + size + 4
        file = self._files[self._number]
        fetched = for_each(lambda run: file.fetch("", run[0], run[1] - run[0]), runs, REMOTE_REQUESTS)
        return {start: data for (start, _), data in zip(runs, fetched, strict=True)}

    def read(self, box: Box, out: np.ndarray) -> None:
        with self._cache.reading(parts := chunk_parts(self.shape, self.chunks, box, out), 1):
            for part in parts:
                values = self._cache.copy(part, partial(self._decode_strip, part.chunk[1]))
                for band, decoding in zip(part.out, self._bands.decodings.values(), strict=True):
                    decoding.apply(band)
                if self._masked:
                    part.out[np.ma.getmaskarray(values)] = np.nan
        if self._bands.zeroes:
            out[np.isnan(out)] = 0

    def overhead_bytes(self, box: Shape) -> int:
        return self._strip_bytes + (2 + 2 * self.is_remote) * self._window_bytes + box[1] * box[2]

    def fingerprint(self) -> str:
        own = self._bands.decodings
        return digest(self._files.fingerprint(), self._number, list(own), list(own.values()), self._masked)

    def close(self) -> None:
        self._cache = ChunkCache()
