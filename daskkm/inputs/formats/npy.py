"""NumPy's files: .npy, alone or as shards, and .npz, with dense arrays by name or a matrix of SciPy."""

from __future__ import annotations

import io
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from math import prod
from typing import IO, cast
from zipfile import ZIP_STORED, ZipFile, ZipInfo

import numpy as np

from daskkm.errors import InputError
from daskkm.files.damage import blaming, decoding
from daskkm.files.locations import Location
from daskkm.files.scratch import scratch_copy
from daskkm.files.shards import FileSet
from daskkm.inputs.array_catalog import ArrayCatalog, one_array
from daskkm.inputs.catalog import Catalog, Field, Hints
from daskkm.inputs.messages import check_rows_shape
from daskkm.inputs.sources.base import BaseSource
from daskkm.inputs.sources.flat import FlatMember, FlatSource, Layout
from daskkm.inputs.values import row_dtype

_LONGEST_HEADER = 4096
_READ_AHEAD_BYTES = 2**20


def _parse_header(head: bytes, size: int) -> Layout:
    """From the first bytes of a file of this size."""
    stream = io.BytesIO(head)
    is_first_version = np.lib.format.read_magic(stream) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
    shape, fortran, dtype = read(stream)
    expected = stream.tell() + prod(shape) * dtype.itemsize
    if size != expected and not dtype.hasobject:
        raise ValueError(f"it has {size} bytes, but its header, of shape {shape}, calls for {expected}")
    return Layout(shape, dtype, stream.tell(), fortran)


def _check_plain(header: Layout, subject: str, text: bool = True) -> None:
    if header.dtype.hasobject:
        raise InputError(f"{subject} holds pickled objects, which are never loaded; use a plain dtype")
    row_dtype(header.dtype, subject, text)


def describe(files: FileSet, hints: Hints) -> Catalog:
    if files[0].name.lower().endswith(".npz"):
        return _describe_archive(files, hints)
    # Only its pickle says along which axis it was cut, and which files an earlier stack left.
    if files.keys[:2] == ["0.npy", "1.npy"] and (files.root / "info").if_present(Location.exists):
        raise InputError(f"{files} is from Dask's to_npy_stack; pass dask.array.from_npy_stack of the folder")
    headers = files.inspect(
        lambda file, size: _parse_header(file.fetch("", 0, min(size, _LONGEST_HEADER)).tobytes(), size)
    )
    # Files of one vector each are rows. Beside a table, a 1-D file is more likely its labels.
    are_vectors = not files.is_one_file and all(len(h.shape) == 1 or h.shape[:1] <= (1,) for h in headers)
    layouts = []
    for index, header in enumerate(headers):
        _check_plain(header, str(files[index]), hints.per_row)
        shape = (1, *header.shape) if are_vectors and len(header.shape) == 1 else header.shape
        if hints.per_row and not (header.fortran and len(header.shape) > 1):
            shape = (prod(header.shape), 1)
        elif header.shape[:1] == (0,):
            shape = (0, header.shape[-1])
        else:
            check_rows_shape(shape, str(files[index]))
        layouts.append(header._replace(shape=shape, fortran=header.fortran and min(shape) > 1))
    own_shape = headers[0].shape if hints.per_row and len(files) == 1 else None
    return one_array(str(files), FlatSource(files, layouts, exact=hints.per_row), own_shape)


def _describe_archive(files: FileSet, hints: Hints) -> Catalog:
    """Unused members are not read."""
    fields = {}
    with _archive(files) as archive:
        for info in (each for each in archive.infolist() if each.filename.endswith(".npy")):
            with archive.open(info) as member:
                name, header = info.filename[:-4], _parse_header(member.read(_LONGEST_HEADER), info.file_size)
            fields[name] = Field(name, header.dtype, header.shape, partial(_member, files, info, header))
        if {"format", "shape", "data"} <= fields.keys():
            return one_array(str(files), _sparse(files, archive, fields))
    return ArrayCatalog(str(files), fields, "arrays", pinned=hints.inner or None)


@contextmanager
def _archive(files: FileSet) -> Iterator[ZipFile]:
    with blaming(files), decoding(), files[0].open(int(files.sizes[0]), _READ_AHEAD_BYTES) as stream:
        yield ZipFile(cast(IO[bytes], stream))


def _member(files: FileSet, info: ZipInfo, header: Layout) -> FlatMember:
    def unpack(folder: str) -> None:
        with _archive(files) as archive, archive.open(info) as member, open(f"{folder}/0.npy", "wb") as file:
            shutil.copyfileobj(member, file, _READ_AHEAD_BYTES)

    _check_plain(header, f"{info.filename} in {files}")
    if info.compress_type == ZIP_STORED:
        # The content follows a local header of 30 bytes, which ends with the lengths of two more fields.
        lengths = files[0].fetch("", info.header_offset + 26, 4).view("<u2").tolist()
        stored, start = files, info.header_offset + 30 + sum(lengths)
    else:
        stored, start = scratch_copy(files, info.filename, unpack)[0], 0
    return FlatMember(stored, info.filename, header._replace(offset=start + header.offset))


def _sparse(files: FileSet, archive: ZipFile, fields: dict[str, Field]) -> BaseSource:
    from scipy.sparse import load_npz  # SciPy is slow to import

    from daskkm.inputs.sources.csr import SparseSource, check_loadable, sparse_source

    subject = str(files)
    if any(archive.getinfo(f"{name}.npy").file_size > _LONGEST_HEADER for name in ("format", "shape")):
        raise InputError(f"{subject} is not one of SciPy's sparse matrices: its format or shape is too long")
    form, shape = (np.load(archive.open(f"{name}.npy")) for name in ("format", "shape"))
    if (form := str(form.astype(str))) == "csr":
        parts = (fields[name].open() for name in ("data", "indices", "indptr"))
        return SparseSource(parts, tuple(shape.tolist()), subject, fields["data"].dtype == bool)
    remedy = f"scipy.sparse.save_npz('csr.npz', scipy.sparse.load_npz({subject!r}).tocsr())"
    check_loadable(sum(info.file_size for info in archive.infolist()), subject, form, remedy)
    with files[0].open(int(files.sizes[0]), _READ_AHEAD_BYTES) as stream:
        return sparse_source(load_npz(stream), subject)
