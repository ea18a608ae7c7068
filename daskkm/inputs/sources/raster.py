"""The bands of one GeoTIFF file as a ``Grid``, read in windows of whole tiles."""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from math import ceil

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
from daskkm.inputs.sources.reuse import ChunkCache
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


class RasterGrid(Grid):
    """A ``Grid`` of (band, y, x), with no-data, masks and scales applied.

    Rows of pixels run across many tiles, and a block is often lower than a tile. So a strip of tiles is
    decoded once, and kept until all of it has been read.
    """

    def __init__(
        self,
        files: FileSet,
        number: int,
        bands: dict[int, Decoding],
        masks: list[int],
        alphas: list[int],
        share: float,
        zeroes: bool,
    ) -> None:
        """The masks of ``masks`` apply, and gaps are NaN or ``zeroes``. ``share`` is of all chosen bands."""
        self._files, self._number, self._masks, self._alphas = files, number, masks, alphas
        self._bands, self._decodings, self._zeroes = list(bands), list(bands.values()), zeroes
        self._masked, self.is_remote, self._header = bool(masks or alphas), not files.root.is_local, Held()
        with open_raster(files[number], int(files.sizes[number]), self._header) as raster:
            self._stored, (tile_height, tile_width) = np.dtype(raster.dtypes[0]), raster.block_shapes[0]
        least = center_dtype(self._stored) if self._masked else self._stored
        dtype = np.result_type(least, *(decoding.dtype(self._stored) for decoding in self._decodings))
        line_bytes = raster.width * (len(bands) * self._stored.itemsize + self._masked)
        height = tile_height * max(1, _LEAST_STRIP_BYTES // (tile_height * line_bytes))
        n_parts = ceil(height * line_bytes / (share * _MOST_STRIP_BYTES))  # each decodes the tiles again
        height = min(raster.height, -(-height // n_parts))
        super().__init__(
            str(files[number]), (len(bands), *raster.shape), dtype, (len(bands), height, raster.width)
        )
        self._strip_bytes = height * line_bytes
        column_bytes = max(height, tile_height) * tile_width * raster.count * self._stored.itemsize
        self._window_width = tile_width * max(1, _WINDOW_BYTES // column_bytes)
        n_tiles = ceil(min(self._window_width, raster.width) / tile_width)
        self._window_bytes = ceil(share * n_tiles * column_bytes)  # files are read one after another
        self._cache = ChunkCache()

    def _decode_strip(self, top: int, bottom: int) -> np.ma.MaskedArray:
        values = np.empty((len(self._bands), bottom - top, self.shape[2]), self._stored)
        hidden = np.zeros(values.shape[1:] if self._masked else (), bool)
        for left in range(0, self.shape[2], self._window_width):
            right = min(left + self._window_width, self.shape[2])
            window = (top, bottom), (left, right)
            # Closing the file empties GDAL's cache of tiles, which would grow to 5% of the machine's memory.
            held = dict(self._header)
            with open_raster(self._files[self._number], int(self._files.sizes[self._number]), held) as raster:
                if self.is_remote:
                    held |= self._fetch_tiles(raster, range(top, bottom), range(left, right))
                raster.read(self._bands, window=window, out=values[:, :, left:right])
                for band in self._masks:
                    hidden[:, left:right] |= raster.read_masks(band, window=window) == 0
                for alpha in self._alphas:
                    hidden[:, left:right] |= raster.read(alpha, window=window) == 0
        return np.ma.MaskedArray(values, np.broadcast_to(hidden, values.shape))

    def _fetch_tiles(self, raster: DatasetReader, lines: range, pixels: range) -> Held:
        """GDAL would ask for one tile after another. Those that lie close together take one request."""
        height, width = raster.block_shapes[0]
        rows, columns = (range(at[0] // n, at[-1] // n + 1) for at, n in ((lines, height), (pixels, width)))
        tiles = {
            tuple(
                int(raster.get_tag_item(f"BLOCK_{tag}_{x}_{y}", "TIFF", band) or 0)
                for tag in ("OFFSET", "SIZE")
            )
            for band, y, x in product([*self._bands, *self._alphas], rows, columns)
        }
        runs: dict[
            int, int
        ] = {}  # where each begins and ends. GDAL checks four bytes on either side of a tile.
        for start, size in sorted(tile for tile in tiles if tile[1]):
            first = next(reversed(runs), 0)
            runs[first if runs and start <= runs[first] + _REQUEST_BYTES else max(0, start - 4)] = (
                start + size + 4
            )
        file = self._files[self._number]
        fetched = for_each(
            lambda start: file.fetch("", start, runs[start] - start), list(runs), REMOTE_REQUESTS
        )
        return dict(zip(runs, fetched, strict=True))

    def read(self, box: Box, out: np.ndarray) -> None:
        (_, lines, pixels), height = box, self.chunks[1]
        tops = range(lines.start // height * height, lines.stop, height)
        with self._cache.reading({(top,) for top in tops}, 1):
            for top in tops:
                bottom = min(top + height, self.shape[1])
                low, high = max(top, lines.start), min(bottom, lines.stop)
                target = out[:, low - lines.start : high - lines.start]
                size, decode = (bottom - top) * self.shape[2], partial(self._decode_strip, top, bottom)
                strip = self._cache.take((top,), size, target[0].size, decode)
                part = strip[:, low - top : high - top, pixels]
                for band, decoding in enumerate(self._decodings):
                    target[band] = np.ma.getdata(part)[band]
                    decoding.apply(target[band])
                if self._masked:
                    target[:, np.ma.getmaskarray(part)[0]] = np.nan
        if self._zeroes:
            out[np.isnan(out)] = 0

    def overhead_bytes(self, box: Shape) -> int:
        return self._strip_bytes + (2 + 2 * self.is_remote) * self._window_bytes + box[1] * box[2]

    def fingerprint(self) -> str:
        return digest(self._files.fingerprint(), self._number, self._bands, self._decodings, self._masked)

    def close(self) -> None:
        self._cache = ChunkCache()
