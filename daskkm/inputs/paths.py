"""Telling from a path what it holds, and handing it to that format's reader."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable
from dataclasses import replace

from daskkm.errors import InputError
from daskkm.files.damage import one_line
from daskkm.files.failures import with_retries
from daskkm.files.locations import Location
from daskkm.files.shards import FileSet, format_by_name
from daskkm.inputs.geotiff.opening import open_geotiff
from daskkm.inputs.hdf5.opening import open_hdf5
from daskkm.inputs.npy import open_npy
from daskkm.inputs.opened import OpenedInput, Selection, listed
from daskkm.inputs.unread import refuse_if_convertible
from daskkm.inputs.zarr.opening import is_zarr, open_zarr_path


def _open_parquet(files: FileSet, selection: Selection) -> OpenedInput:
    from daskkm.inputs.parquet.source import open_parquet  # Arrow costs a worker 60 MB

    return open_parquet(files, selection)


def _open_npz(files: FileSet, selection: Selection) -> OpenedInput:
    from daskkm.inputs.sparse.npz import open_npz  # SciPy is slow to import

    return open_npz(files, selection)


_READERS: dict[str, Callable[[FileSet, Selection], OpenedInput]] = {
    "npy": open_npy,
    "parquet": _open_parquet,
    "hdf5": open_hdf5,
    "npz": _open_npz,
    "geotiff": open_geotiff,
}
_SIGNATURES = {b"\x93NUMPY": "npy", b"PAR1": "parquet", b"\x89HDF": "hdf5", b"CDF": "netcdf3"}
_SIGNATURES |= dict.fromkeys((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"), "geotiff")
_HDF5_SUFFIXES = (".h5", ".hdf5")  # their signature may come after a block of the user's
_CONTAINER_SUFFIXES = (*_HDF5_SUFFIXES, ".h5ad", ".hdf", ".he5", ".nc", ".nc4", ".loom")
_WILDCARD = re.compile(r"[*?\[]")
_FORMATS = "Zarr, .npy, Parquet or HDF5, nor GeoTIFF or a sparse .npz"


def path_exists(location: Location) -> bool:
    """Whether this is a path at all, to tell it from a mistyped name."""
    return not location.is_local or location.exists() or bool(_split_glob(location) or _file_above(location))


def open_path(location: Location, selection: Selection) -> OpenedInput:
    try:
        return with_retries(lambda: _open_path(location, selection))
    except OSError as error:
        reason = one_line(error).removeprefix(f"{location}: ")
        raise InputError(f"cannot read {location}: {reason}") from None


def _open_path(location: Location, selection: Selection) -> OpenedInput:
    if location.is_http:
        # A web server may answer for a folder with a page or a refusal, so Zarr is looked for first.
        if file := _file_above(location):
            return _open_inside(file, location, selection)
        if not _has_file_suffix(location) and is_zarr(location):
            return open_zarr_path(location, selection)
    elif not location.is_local and "*" in location.name and (glob := _split_glob(location)):
        return _open_glob(location, glob, selection)
    if location.if_present(Location.stat):
        return _open_file(location, selection)
    if not location.is_http and is_zarr(location):
        return open_zarr_path(location, selection)
    if location.exists():
        return _open_folder(location, selection)
    if file := _file_above(location):
        return _open_inside(file, location, selection)
    if glob := _split_glob(location):
        return _open_glob(location, glob, selection)
    raise InputError(f"{location} does not exist")


def _has_file_suffix(location: Location) -> bool:
    return bool(format_by_name(location.name)) or location.name.lower().endswith(_CONTAINER_SUFFIXES)


def _file_above(location: Location) -> Location | None:
    """The file that a path such as ``x.h5/group/name`` leads into."""
    above = (
        each
        for each in location.ancestors()
        if each.is_local or each.name.lower().endswith(_CONTAINER_SUFFIXES)
    )
    return next((each for each in above if each.if_present(Location.stat)), None)


def _open_inside(file: Location, location: Location, selection: Selection) -> OpenedInput:
    below = itertools.takewhile(lambda each: each.path != file.path, (location, *location.ancestors()))
    inner = "/".join(reversed([each.name for each in below]))
    if not _is_zip(file) and _format_of(FileSet(file)) != "hdf5":
        raise InputError(f"{location} does not exist: {file} is a file with no arrays by name")
    if selection.variables:
        return _open_file(
            file, replace(selection, variables=tuple(f"{inner}/{name}" for name in selection.variables))
        )
    return _open_file(file, replace(selection, array=f"{inner}/{selection.array or ''}".rstrip("/")))


def _is_zip(file: Location) -> bool:
    return file.is_local and file.name.lower().endswith(".zip")


def _open_file(file: Location, selection: Selection) -> OpenedInput:
    return open_zarr_path(file, selection) if _is_zip(file) else _open_files(FileSet(file), selection)


def _open_glob(location: Location, glob: tuple[Location, str], selection: Selection) -> OpenedInput:
    files = FileSet(*glob)
    if not files:
        refuse_if_convertible(location)
        raise InputError(f"no .npy or Parquet file matches {location}")
    return _open_files(files, selection)


def _open_folder(folder: Location, selection: Selection) -> OpenedInput:
    files = FileSet(folder, "**")
    if files and _format_of(files):
        return _open_files(files, selection)
    names = folder.names()
    if "dataset_dict.json" in names or {"dataset_info.json", "state.json"} <= set(names):
        raise InputError(
            f"{folder} is a Hugging Face dataset in Arrow files; export it with its to_parquet()"
        )
    refuse_if_convertible(folder, names)
    raise InputError(f"{folder} has no Zarr metadata, .npy files or Parquet files; it holds {listed(names)}")


def _open_files(files: FileSet, selection: Selection) -> OpenedInput:
    kind = _format_of(files)
    if kind is None:
        refuse_if_convertible(files[0])
        raise InputError(f"{files[0]} is not {_FORMATS}")
    if kind == "netcdf3":
        raise InputError(f"{files[0]} is NetCDF-3; convert it to NetCDF-4, or pass xarray.open_dataset of it")
    if kind == "hdf5" and len(files) > 1:
        raise InputError(f"{files} is several HDF5 files; name one")
    return _READERS[kind](files, selection)


def _format_of(files: FileSet) -> str | None:
    kinds = {format_by_name(key or files.root.name) for key in files.keys} - {None}
    if len(kinds) > 1:
        raise InputError(f"{files} holds both .npy and Parquet files; choose with a glob, such as *.npy")
    if kinds:
        return kinds.pop()
    if files[0].name.lower().endswith(_HDF5_SUFFIXES):
        return "hdf5"
    if files[0].name.lower().endswith(".npz"):
        return "npz"
    head = files[0].fetch("", 0, 8).tobytes() if files.sizes[0] else b""
    return next((kind for signature, kind in _SIGNATURES.items() if head.startswith(signature)), None)


def _split_glob(location: Location) -> tuple[Location, str] | None:
    """The folder and the pattern below it. A folder that exists is no pattern, whatever its name holds."""
    if location.is_http:
        return None
    below: list[str] = []
    found = None
    for each in (location, *location.ancestors()):
        below.insert(0, each.name)
        if _WILDCARD.search(each.name):
            if each.exists():
                break
            found = each.parent, "/".join(below)
    return found
