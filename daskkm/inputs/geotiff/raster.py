"""The bands of one GeoTIFF file as a ``Grid``, read in windows of whole tiles."""

from __future__ import annotations

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from math import ceil
from typing import IO, TYPE_CHECKING

import numpy as np

from daskkm.files.damage import blaming
from daskkm.files.digests import digest
from daskkm.files.locations import Location
from daskkm.files.shards import FileSet
from daskkm.inputs.boxes import Box, Shape
from daskkm.inputs.nodata import Decoding
from daskkm.inputs.opened import Absent, require, row_dtype
from daskkm.inputs.reuse import ChunkCache
from daskkm.protocols import center_dtype

if TYPE_CHECKING:
    from rasterio.io import DatasetReader

_WINDOW_BYTES = 2**24  # of the tiles that one opening of the file decodes
_LEAST_STRIP_BYTES, _MOST_STRIP_BYTES = 2**21, 96 * 2**20


class _WatchedStream(io.RawIOBase):
    """GDAL reports a failed request as it does damage, so the failure is kept here, to be retried."""

    def __init__(self, stream: IO[bytes] | io.RawIOBase, failures: list[Exception]) -> None:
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
def open_raster(file: Location, size: int) -> Iterator[DatasetReader]:
    """A remote file is read through fsspec, with its options. Files beside it are not looked for."""
    rasterio = require("rasterio", "geotiff", "reading GeoTIFF")
    failures: list[Exception] = []

    def opener(path: str, mode: str = "rb") -> _WatchedStream:
        if path != "remote.tif":
            raise FileNotFoundError(path)
        return _WatchedStream(file.open(size), failures)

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


class RasterGrid:
    """A ``Grid`` of (band, y, x), with no-data, masks and scales applied.

    Rows of pixels run across many tiles, and a block is often lower than a tile. So a strip of tiles is
    decoded once, and kept until all of it has been read.
    """

    in_memory = False

    def __init__(
        self,
        files: FileSet,
        number: int,
        raster: DatasetReader,
        bands: Sequence[int],
        decodings: Sequence[Decoding],
        masked: bool,
        alphas: Sequence[int],
        share: float,
    ) -> None:
        """``share``: of all chosen bands, and so of the memory for strips."""
        self._files, self._number, self._bands, self._decodings = files, number, list(bands), list(decodings)
        self._has_mask, self._alphas = masked, list(alphas)
        self._masked = masked or bool(alphas)
        self.name = str(files[number])
        self._stored = row_dtype(np.dtype(raster.dtypes[0]), self.name)
        least = center_dtype(self._stored) if self._masked else self._stored
        self.dtype = np.result_type(least, *(decoding.dtype(self._stored) for decoding in decodings))
        self.shape: Shape = (len(bands), raster.height, raster.width)

        tile_height, tile_width = raster.block_shapes[0]
        line_bytes = raster.width * (len(bands) * self._stored.itemsize + self._masked)
        height = tile_height * max(1, _LEAST_STRIP_BYTES // (tile_height * line_bytes))
        n_parts = ceil(height * line_bytes / (share * _MOST_STRIP_BYTES))  # each decodes the tiles again
        height = min(raster.height, -(-height // n_parts))
        self.chunks: Shape = (len(bands), height, raster.width)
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
            with open_raster(self._files[self._number], int(self._files.sizes[self._number])) as raster:
                raster.read(self._bands, window=window, out=values[:, :, left:right])
                if self._has_mask:
                    hidden[:, left:right] = raster.read_masks(self._bands[0], window=window) == 0
                for alpha in self._alphas:
                    hidden[:, left:right] |= raster.read(alpha, window=window) == 0
        return np.ma.MaskedArray(values, np.broadcast_to(hidden, values.shape))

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

    def overhead_bytes(self, box: Shape) -> int:
        return self._strip_bytes + 2 * self._window_bytes + box[1] * box[2]

    def fingerprint(self) -> str:
        return digest(self._files.fingerprint(), self._number, self._bands, self._decodings, self._masked)

    def survey(self) -> Absent:
        return Absent()  # GDAL leaves a tile out only where it is all no-data

    def close(self) -> None:
        self._cache = ChunkCache()


class WeightGrid(RasterGrid):
    """A raster of weights, in which a pixel without a value weighs nothing."""

    def read(self, box: Box, out: np.ndarray) -> None:
        super().read(box, out)
        out[np.isnan(out)] = 0
