""".npz files: dense arrays by name, or a sparse matrix of SciPy. Unused members are not read."""

from __future__ import annotations

import shutil
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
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
from daskkm.inputs.sources.flat import BFLOAT16, FlatSource
from daskkm.inputs.sources.grid import DecodedColumn

_READ_AHEAD_BYTES = 2**20


def describe(files: FileSet, hints: Hints) -> Catalog:
    members = {}
    with _archive(files) as archive:
        for info in archive.infolist():
            if info.filename.endswith(".npy"):
                with archive.open(info) as member:
                    members[info.filename[:-4]] = (
                        info,
                        parse_header(member.read(LONGEST_HEADER), info.file_size),
                    )
    if {"format", "shape", "data"} <= members.keys():
        source = _sparse(files, members)
        return one_array(str(files), source.shape, source.dtype, lambda: source, files.locations)
    fields = {
        name: Field(
            name,
            np.dtype("f4") if header.dtype == BFLOAT16 else header.dtype,
            partial(_member, files, info, header),
            header.shape,
        )
        for name, (info, header) in members.items()
    }
    return ArrayCatalog(str(files), fields, "arrays", locations=files.locations)


@contextmanager
def _archive(files: FileSet) -> Iterator[ZipFile]:
    with (
        blaming(files),
        decoding(),
        files[0].open(int(files.sizes[0]), _READ_AHEAD_BYTES) as stream,
        ZipFile(cast(IO[bytes], stream)) as archive,
    ):
        yield archive


def _member(files: FileSet, info: ZipInfo, header: Header) -> BaseSource:
    check_plain(header, f"{info.filename} in {files}")
    layout = header.as_rows()
    if info.compress_type == ZIP_STORED:
        # The content follows a local header of 30 bytes, which ends with the lengths of two more fields.
        lengths = struct.unpack("<HH", files[0].fetch("", info.header_offset + 26, 4).tobytes())
        return FlatSource(
            files,
            [layout._replace(offset=info.header_offset + 30 + sum(lengths) + layout.offset)],
            member=info.filename,
        )

    def unpack(folder: str) -> None:
        with _archive(files) as archive, archive.open(info) as member, open(f"{folder}/0.npy", "wb") as file:
            shutil.copyfileobj(member, file, _READ_AHEAD_BYTES)

    return FlatSource(scratch_copy(files, info.filename, unpack)[0], [layout])


def _sparse(files: FileSet, members: dict[str, tuple[ZipInfo, Header]]) -> BaseSource:
    from scipy.sparse import load_npz  # SciPy is slow to import

    from daskkm.inputs.sources.csr import SparseSource, check_loadable, sparse_source

    subject = str(files)
    if any(members[name][0].file_size > LONGEST_HEADER for name in ("format", "shape")):
        raise InputError(f"{subject} is not one of SciPy's sparse matrices: its format or shape is too long")
    with _archive(files) as archive:
        form, shape = (np.load(archive.open(f"{name}.npy")) for name in ("format", "shape"))
        if str(form.astype(str)) == "csr":
            data, indices, indptr = (_member(files, *members[name]) for name in ("data", "indices", "indptr"))
            if members["data"][1].dtype == bool:  # as 0 and 1, a repeated index would count twice
                data = DecodedColumn(data, np.ravel, np.dtype(bool))
            return SparseSource(data, indices, indptr, tuple(shape.tolist()), subject)
        remedy = f"scipy.sparse.save_npz('csr.npz', scipy.sparse.load_npz({subject!r}).tocsr())"
        check_loadable(
            sum(info.file_size for info, _ in members.values()), subject, str(form.astype(str)), remedy
        )
        with files[0].open(int(files.sizes[0]), _READ_AHEAD_BYTES) as stream:
            return sparse_source(load_npz(stream), subject)
