"""NetCDF-3 files, through SciPy's reader."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from scipy.io import netcdf_file

from daskkm.errors import InputError
from daskkm.files.damage import blaming
from daskkm.files.digests import digest
from daskkm.files.shards import FileSet
from daskkm.inputs.array_catalog import ArrayCatalog
from daskkm.inputs.boxes import Box, Shape
from daskkm.inputs.catalog import Catalog, Field, Hints
from daskkm.inputs.coordinates import with_roles
from daskkm.inputs.decoding import NETCDF_FILLS
from daskkm.inputs.sources.grid import Grid


def describe(files: FileSet, hints: Hints) -> Catalog:
    if not files.root.is_local:
        raise InputError(f"{files} is NetCDF-3, which is read only from a local file; download it")
    with _opened(files) as file:
        attrs, fields = _attrs(file), [_field(files, name, each) for name, each in file.variables.items()]
    roles = with_roles(fields, attrs)
    return ArrayCatalog(str(files), roles, "arrays", pinned=hints.inner or None, attrs=attrs)


@contextmanager
def _opened(files: FileSet) -> Iterator[netcdf_file]:
    """It is mapped for one read only, so that its pages do not add up in the worker's memory."""
    with blaming(files), netcdf_file(files[0].path, mmap=True) as file:
        yield file


def _attrs(node: Any) -> dict[str, Any]:
    items = node._attributes.items()
    return {
        name: value.decode(errors="replace") if isinstance(value, bytes) else value for name, value in items
    }


def _field(files: FileSet, name: str, variable: Any) -> Field:
    attrs, dtype, shape = _attrs(variable), variable.data.dtype, variable.data.shape
    if (fill := NETCDF_FILLS.get(dtype.str[1:])) is not None:
        attrs.setdefault("_FillValue", dtype.type(fill))
    load = partial(_Variable, files, name, shape, dtype) if shape else variable.data.copy().item
    return Field(name, dtype, shape, load, variable.dimensions, attrs)


class _Variable(Grid):
    def __init__(self, files: FileSet, key: str, shape: Shape, dtype: np.dtype) -> None:
        super().__init__(f"{key} in {files}", shape, dtype)
        self._files, self._key = files, key

    def read(self, box: Box, out: np.ndarray) -> None:
        with _opened(self._files) as file:
            out[...] = file.variables[self._key].data[box]

    def fingerprint(self) -> str:
        return digest(self._files.fingerprint(), self._key)
