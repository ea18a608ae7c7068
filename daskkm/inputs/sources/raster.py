"""The bands of one GeoTIFF file as a ``Grid``, read in windows of whole tiles."""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from math import ceil
from typing import NamedTuple

import numpy as np
import rasterio
from rasterio.io import DatasetReader

from daskkm.files.connections import REMOTE_REQUESTS
from daskkm.files.damage import blaming
from daskkm.files.digests import digest
from daskkm.files.failures import for_each
from daskkm.files.locations import Location
from daskkm.files.ranges import RangeReader
from daskkm.files.shards import FileSet
from daskkm.inputs.boxes import Box, Shape
from daskkm.inputs.decoding import Decoding
from daskkm.inputs.sources.grid import Grid
from daskkm.inputs.sources.reuse import ChunkCache, chunk_parts
from daskkm.protocols import center_dtype

_WINDOW_BYTES = 2**24  # of the tiles that one opening of the file decodes
_LEAST_STRIP_BYTES, _MOST_STRIP_BYTES = 2**21, 96 * 2**20
_REQUEST_BYTES = 2**16  # the least that is worth a request; GDAL reads a header in many small pieces

Held = dict[int, np.ndarray]
"""Fetched ranges of a remote file, by their offsets."""


class _WatchedStream(io.RawIOBase):
    """GDAL reports a failed request as it does damage, so the failure is kept here, to be retried."""

    def __init__(self, stream: io.RawIOBase, failures: list[Exception]) -> None:
        self._stream, self._failures = stream, failures

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._stream.seek(offset, whence)

    def read(self, size: int = -1) -> bytes:
        try:
            return self._stream.read(size) or b""
        except Exception as error:
            self._failures.append(error)
            return b""


@contextmanager
def open_raster(file: Location, size: int, held: Held | None = None) -> Iterator[DatasetReader]:
    """A remote file is read through fsspec, with its options. Files beside it are not looked for."""
    failures: list[Exception] = []
    ranges = {} if held is None else held

    def fetch(start: int, length: int) -> np.ndarray:
        for first, data in ranges.items():
            if first <= start and start + length <= first + len(data):
                return data[start - first : start - first + length]
        ranges[start] = file.fetch("", start, min(max(length, _REQUEST_BYTES), size - start))
        return ranges[start][:length]

    def opener(path: str, mode: str = "rb") -> _WatchedStream:
        if path != "remote.tif":
            raise FileNotFoundError(path)
        return _WatchedStream(RangeReader(fetch, size), failures)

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
        dtype = np.result_type(
            least, *(decoding.dtype(self._stored) for decoding in bands.decodings.values())
        )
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
