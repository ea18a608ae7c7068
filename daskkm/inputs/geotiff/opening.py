"""One multi-band GeoTIFF, or several files on one grid, as a cube with its place on the map."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, groupby
from math import prod
from typing import TYPE_CHECKING

import numpy as np

from daskkm.errors import InputError
from daskkm.files.shards import FileSet
from daskkm.inputs.geotiff.raster import RasterGrid, WeightGrid, open_raster
from daskkm.inputs.grid import GridSource, Layer
from daskkm.inputs.nodata import Decoding, share_nodata
from daskkm.inputs.opened import Cube, OpenedInput, Selection, check_known, require, row_dtype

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
    decoding: Decoding
    is_alpha: bool
    may_be_flags: bool  # though it is taken as alpha
    masked: bool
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


def _bands_of(raster: DatasetReader, file: int, name: str, selection: Selection) -> list[_Band]:
    from rasterio.enums import ColorInterp, MaskFlags

    if raster.dtypes[0].startswith("complex"):
        raise InputError(f"Complex data not supported: {name} holds {raster.dtypes[0]}")
    dtype, decode = row_dtype(np.dtype(raster.dtypes[0]), name), selection.decode is not False
    if (n_pages := _count_pages(raster)) > 1:
        warnings.warn(
            f"{name} has {n_pages} pages, and only the first is read; to cluster all, "
            "write them as the bands of one page or as one file each",
            stacklevel=2,
        )
    if raster.transform.is_identity and (raster.gcps[0] or raster.rpcs):
        warnings.warn(
            f"{name} is placed by ground control points or RPCs, which the labels do not get; "
            "to put them on a map, warp it first with gdalwarp",
            stacklevel=2,
        )
    marked = [
        n for n, kind in zip(raster.indexes, raster.colorinterp, strict=True) if kind == ColorInterp.alpha
    ]
    opacities = {number: _usual_opacity(raster, number) for number in marked}
    alphas = [number for number in marked if opacities[number]]
    if alphas != marked and not (selection.variables or selection.columns):
        warnings.warn(
            f"band {marked[-1]} of {name} is marked as alpha, but its values are not a mask's, so it is "
            "taken as a feature; choose the bands with 'variables' to be sure",
            stacklevel=2,
        )
    # GDAL's mask has the alpha band only in unsigned files of two or four bands without a no-data value.
    hiding = tuple(alphas) if decode else ()
    bands = []
    for at, number in enumerate(raster.indexes):
        declared = {
            "nodata": raster.nodatavals[at],
            "scale_factor": raster.scales[at],
            "add_offset": raster.offsets[at],
        }
        decoding = Decoding.declared(declared if decode else {}, dtype, selection.nodata)
        flags = raster.mask_flag_enums[at]
        masked = decode and MaskFlags.per_dataset in flags and MaskFlags.alpha not in flags
        placement = _Placement(raster.shape, raster.transform, raster.crs)
        description, is_alpha = raster.descriptions[at], number in alphas
        may_be_flags = is_alpha and (
            opacities[number] == 1 or "alpha" not in (description or "alpha").lower()
        )
        bands.append(
            _Band(file, number, description, decoding, is_alpha, may_be_flags, masked, hiding, placement)
        )
    return bands


def _warn_of_flags(files: FileSet, bands: Sequence[_Band], chosen: Sequence[_Band]) -> None:
    for band in bands:
        if band.may_be_flags and band not in chosen and any(each.file == band.file for each in chosen):
            warnings.warn(
                f"band {band.number} of {files[band.file]} is marked as alpha, so it is no feature, and "
                "hides the pixels where it is 0; if it holds flags or classes, name it in 'variables'",
                stacklevel=1,
            )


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


def _choose(bands: Sequence[_Band], names: list[str] | None, selection: Selection, subject: str) -> list[int]:
    """Positions among all bands. A band goes by its name, or by its number from 1."""
    wanted, numbers = selection.variables or selection.columns, [str(at + 1) for at in range(len(bands))]
    if wanted is None and names and selection.fitted_names and set(selection.fitted_names) <= set(names):
        wanted = None if selection.column_slice else selection.fitted_names
    if wanted is None:
        return [at for at, band in enumerate(bands) if not band.is_alpha]
    known = (
        numbers if names is None or (set(wanted) <= set(numbers) and not set(wanted) <= set(names)) else names
    )
    check_known(wanted, known, "band", subject)
    return [known.index(name) for name in wanted]


def _cube(placement: _Placement) -> Cube:
    """With the coordinates that rioxarray would give."""
    xarray = require("xarray", "geotiff", "reading GeoTIFF")
    (height, width), transform = placement.shape, placement.transform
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


def open_geotiff(files: FileSet, selection: Selection) -> OpenedInput:
    subject = str(files)
    selection.allow(subject, "variables", "columns", "feature_dim")
    check_known([selection.feature_dim or "band"], ["band"], "dimension of features", subject)
    bands: list[_Band] = []
    for number, size in enumerate(files.sizes.tolist()):
        with open_raster(files[number], size) as raster:
            bands += _bands_of(raster, number, str(files[number]), selection)
    names = _names(files, bands)
    positions = _choose(bands, names, selection, subject)[selection.column_slice or slice(None)]
    if not positions:
        raise InputError(f"no band of {subject} is chosen")
    chosen = [bands[at] for at in positions]
    for band in chosen:
        if difference := chosen[0].placement.difference(band.placement):
            raise InputError(
                f"{files[band.file]} is not on the grid of {files[chosen[0].file]}: it has {difference}. "
                "Files are taken as bands: choose with 'variables', or resample or join them with gdalwarp"
            )

    own, are_weights = [band.decoding for band in chosen], selection.per_row == "weights"
    decodings, nodata = (own, None) if are_weights else share_nodata(own)
    _warn_of_flags(files, bands, chosen)
    layers, features = [], {(band.file, band.number) for band in chosen}
    for number, run in groupby(range(len(chosen)), lambda at: chosen[at].file):
        places = list(run)
        with open_raster(files[number], int(files.sizes[number])) as raster:
            grid = (WeightGrid if are_weights else RasterGrid)(
                files,
                number,
                raster,
                [chosen[at].number for at in places],
                [decodings[at] for at in places],
                masked=chosen[places[0]].masked,
                alphas=[each for each in chosen[places[0]].alphas if (number, each) not in features],
                share=len(places) / len(chosen),
            )
        layers.append(Layer(grid, (-1, 0, 1), Decoding()))
    # The numbers are also the coordinate of the same file as a DataArray. A whole file may be an export.
    is_whole = len(chosen) == sum(not band.is_alpha for band in bands)
    kinds = ("band",) if is_whole else ("band", "band number", "coordinate")
    labels = {kind: [str(at + 1) for at in positions] for kind in kinds if len(files) == 1}
    # Descriptions are no names if they repeat, or if some bands lack one.
    if any(band.description not in (None, *(names or ())) for band in chosen):
        labels["band name"] = [str(band.description) for band in chosen]
    return OpenedInput(
        GridSource(layers),
        subject,
        feature_names=None if names is None else tuple(names[at] for at in positions),
        feature_coords=labels or None,
        nodata=nodata,
        cube=_cube(chosen[0].placement),
        locations=files.locations,
        is_sliced=True,
    )
