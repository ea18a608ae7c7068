""".npz files: dense arrays by name, or a sparse matrix of SciPy. Unused members are not read."""

from __future__ import annotations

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
from daskkm.files.scratch import scratch_copy
from daskkm.files.shards import FileSet
from daskkm.inputs.array_catalog import ArrayCatalog, one_array
from daskkm.inputs.catalog import Catalog, Field, Hints
from daskkm.inputs.formats.npy import LONGEST_HEADER, Header, check_plain, parse_header
from daskkm.inputs.sources.base import BaseSource
from daskkm.inputs.sources.flat import BFLOAT16, FlatGrid, Layout

_READ_AHEAD_BYTES = 2**20


def describe(files: FileSet, hints: Hints) -> Catalog:
    fields = {}
    with _archive(files) as archive:
        for info in (each for each in archive.infolist() if each.filename.endswith(".npy")):
            with archive.open(info) as member:
                name, header = info.filename[:-4], parse_header(member.read(LONGEST_HEADER), info.file_size)
            dtype = np.dtype("f4") if header.dtype == BFLOAT16 else header.dtype
            fields[name] = Field(name, dtype, header.shape, partial(_member, files, info, header))
        if {"format", "shape", "data"} <= fields.keys():
            return one_array(str(files), _sparse(files, archive, fields))
    return ArrayCatalog(str(files), fields, "arrays", pinned=hints.inner or None)


@contextmanager
def _archive(files: FileSet) -> Iterator[ZipFile]:
    with blaming(files), decoding(), files[0].open(int(files.sizes[0]), _READ_AHEAD_BYTES) as stream:
        yield ZipFile(cast(IO[bytes], stream))


def _member(files: FileSet, info: ZipInfo, header: Header) -> FlatGrid:
    def unpack(folder: str) -> None:
        with _archive(files) as archive, archive.open(info) as member, open(f"{folder}/0.npy", "wb") as file:
            shutil.copyfileobj(member, file, _READ_AHEAD_BYTES)

    check_plain(header, f"{info.filename} in {files}")
    if info.compress_type == ZIP_STORED:
        # The content follows a local header of 30 bytes, which ends with the lengths of two more fields.
        lengths = files[0].fetch("", info.header_offset + 26, 4).view("<u2").tolist()
        stored, start = files, info.header_offset + 30 + sum(lengths)
    else:
        stored, start = scratch_copy(files, info.filename, unpack)[0], 0
    layout = Layout(prod(header.shape), 1, header.dtype, start + header.offset, header.fortran)
    return FlatGrid(stored, info.filename, header.shape, layout)


def _sparse(files: FileSet, archive: ZipFile, fields: dict[str, Field]) -> BaseSource:
    from scipy.sparse import load_npz  # SciPy is slow to import

    from daskkm.inputs.sources.csr import SparseSource, check_loadable, sparse_source

    subject = str(files)
    if any(archive.getinfo(f"{name}.npy").file_size > LONGEST_HEADER for name in ("format", "shape")):
        raise InputError(f"{subject} is not one of SciPy's sparse matrices: its format or shape is too long")
    form, shape = (np.load(archive.open(f"{name}.npy")) for name in ("format", "shape"))
    if (form := str(form.astype(str))) == "csr":
        parts = (fields[name].open().values for name in ("data", "indices", "indptr"))
        return SparseSource(parts, tuple(shape.tolist()), subject, fields["data"].dtype == bool)
    remedy = f"scipy.sparse.save_npz('csr.npz', scipy.sparse.load_npz({subject!r}).tocsr())"
    check_loadable(sum(info.file_size for info in archive.infolist()), subject, form, remedy)
    with files[0].open(int(files.sizes[0]), _READ_AHEAD_BYTES) as stream:
        return sparse_source(load_npz(stream), subject)
