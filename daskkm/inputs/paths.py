"""Telling from a path what it holds, and handing it to that format's reader."""

from __future__ import annotations

import re
from collections.abc import Callable

from daskkm.errors import InputError
from daskkm.files.damage import one_line
from daskkm.files.locations import Location
from daskkm.files.shards import FileSet, format_by_name
from daskkm.inputs.hdf5 import open_hdf5
from daskkm.inputs.npy import open_npy
from daskkm.inputs.opened import OpenedInput, Selection, listed
from daskkm.inputs.zarr.opening import is_zarr, open_zarr_path


def _open_parquet(files: FileSet, selection: Selection) -> OpenedInput:
    from daskkm.inputs.parquet.source import open_parquet  # Arrow costs a worker 60 MB

    return open_parquet(files, selection)


_READERS: dict[str, Callable[[FileSet, Selection], OpenedInput]] = {
    "npy": open_npy,
    "parquet": _open_parquet,
    "hdf5": open_hdf5,
}
_SIGNATURES = {b"\x93NUMPY": "npy", b"PAR1": "parquet", b"\x89HDF": "hdf5", b"CDF": "netcdf3"}
_HDF5_SUFFIXES = (".h5", ".hdf5")  # their signature may come after a block of the user's
_WILDCARD = re.compile(r"[*?\[]")
_FORMATS = "Zarr, .npy, Parquet or HDF5"


def path_exists(location: Location) -> bool:
    """Whether this is a path at all, to tell it from a mistyped name."""
    return not location.is_local or location.exists() or _split_glob(location) is not None


def open_path(location: Location, selection: Selection) -> OpenedInput:
    try:
        return _open_path(location, selection)
    except OSError as error:
        reason = one_line(error).removeprefix(f"{location}: ")
        raise InputError(f"cannot read {location}: {reason}") from None


def _open_path(location: Location, selection: Selection) -> OpenedInput:
    # A web server may answer for a folder with a page, so there Zarr is looked for first.
    is_file = location.stat() is not None
    if (not is_file or location.is_http) and is_zarr(location):
        return open_zarr_path(location, selection)
    if is_file:
        if location.is_local and location.name.lower().endswith(".zip"):
            return open_zarr_path(location, selection)
        return _open_files(FileSet(location), selection)
    if location.exists():
        return _open_folder(location, selection)
    glob = _split_glob(location)
    if glob is None:
        raise InputError(f"{location} does not exist")
    files = FileSet(*glob)
    if not files:
        raise InputError(f"no .npy or Parquet file matches {location}")
    return _open_files(files, selection)


def _open_folder(folder: Location, selection: Selection) -> OpenedInput:
    names = folder.names()
    is_iceberg = "metadata" in names and any(
        name.endswith(".metadata.json") for name in (folder / "metadata").names()
    )
    for kind, found in (
        ("a Delta", "_delta_log" in names),
        ("a Hudi", ".hoodie" in names),
        ("an Iceberg", is_iceberg),
    ):
        if found:
            raise InputError(
                f"{folder} is {kind} table, whose files may hold deleted rows; export it to Parquet"
            )
    if "dataset_dict.json" in names or {"dataset_info.json", "state.json"} <= set(names):
        raise InputError(
            f"{folder} is a Hugging Face dataset in Arrow files; export it with its to_parquet()"
        )
    files = FileSet(folder, "**")
    if not files or _format_of(files) is None:
        raise InputError(
            f"{folder} has no Zarr metadata, .npy files or Parquet files; it holds {listed(names)}"
        )
    return _open_files(files, selection)


def _open_files(files: FileSet, selection: Selection) -> OpenedInput:
    kind = _format_of(files)
    if kind is None:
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
    head = files[0].fetch("", 0, 8).tobytes() if files.sizes[0] else b""
    return next((kind for signature, kind in _SIGNATURES.items() if head.startswith(signature)), None)


def _split_glob(location: Location) -> tuple[Location, str] | None:
    """The folder and the pattern below it. A folder that exists is no pattern, whatever its name holds."""
    if location.is_http:
        return None
    parts = location.path.split("/")
    for at in range(1 if location.is_local else 3, len(parts)):
        if _WILDCARD.search(parts[at]) and not Location("/".join(parts[: at + 1]), location.options).exists():
            return Location("/".join(parts[:at]) or "/", location.options), "/".join(parts[at:])
    return None
