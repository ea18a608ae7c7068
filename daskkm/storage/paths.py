"""Telling from a path what it holds."""

from __future__ import annotations

from daskkm.errors import InputError
from daskkm.storage.location import Location
from daskkm.storage.table import Selection, Table
from daskkm.storage.zarr_input import is_zarr, open_zarr_path


def path_exists(location: Location) -> bool:
    return location.exists()


def open_path(location: Location, selection: Selection) -> Table:
    if is_zarr(location):
        return open_zarr_path(location, selection)
    raise InputError(f"{location} does not exist")
