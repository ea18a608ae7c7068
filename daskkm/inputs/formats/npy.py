""".npy files, alone or as shards."""

from __future__ import annotations

import io
import re
from math import prod
from typing import NamedTuple

import numpy as np

from daskkm.errors import InputError
from daskkm.files.locations import Location
from daskkm.files.shards import FileSet
from daskkm.inputs.array_catalog import one_array
from daskkm.inputs.boxes import Shape
from daskkm.inputs.catalog import Catalog, Hints
from daskkm.inputs.messages import check_rows_shape
from daskkm.inputs.sources.flat import BFLOAT16, FlatSource, Layout
from daskkm.inputs.values import row_dtype

LONGEST_HEADER = 4096
_CUT_ALONG_COLUMNS = re.compile(rb"axis.{1,5}K\x01u\.\Z", re.DOTALL)  # a pickled dict that ends in axis=1
_PICKLED_INT = rb"K.|M..|J...."
_ROW_CHUNKS = re.compile(rb"chunks\x94\(?((?:%s)+)[t\x85-\x87]" % _PICKLED_INT, re.DOTALL)


class Header(NamedTuple):
    shape: Shape
    dtype: np.dtype
    fortran: bool
    offset: int


def parse_header(head: bytes, size: int) -> Header:
    """From the first bytes of a file of this size. Its ``dtype`` is ``BFLOAT16`` only for that type."""
    stream = io.BytesIO(head)
    is_first_version = np.lib.format.read_magic(stream) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
    shape, fortran, dtype = read(stream)
    expected = stream.tell() + prod(shape) * dtype.itemsize
    if size != expected and not dtype.hasobject:
        raise ValueError(f"it has {size} bytes, but its header, of shape {shape}, calls for {expected}")
    # NumPy saves bfloat16 as "<V2", and two bytes of no type as "|V2".
    is_untyped = dtype == BFLOAT16 and b"'<V2'" not in head[: stream.tell()]
    return Header(shape, np.dtype([("untyped", "V2")]) if is_untyped else dtype, fortran, stream.tell())


def check_plain(header: Header, subject: str, text: bool = True) -> None:
    if header.dtype.hasobject:
        raise InputError(
            f"{subject} holds pickled objects, which are never loaded; save it with a plain dtype"
        )
    if header.dtype != BFLOAT16:
        row_dtype(header.dtype, subject, text)


def describe(files: FileSet, hints: Hints) -> Catalog:
    _check_dask_stack(files)
    headers = files.inspect(
        lambda file, size: parse_header(file.fetch("", 0, min(size, LONGEST_HEADER)).tobytes(), size)
    )
    # Files of one vector each are rows. Beside a table, a 1-D file is more likely its labels.
    are_vectors = not files.is_one_file and all(len(h.shape) == 1 or h.shape[:1] <= (1,) for h in headers)
    layouts = []
    for index, header in enumerate(headers):
        check_plain(header, str(files[index]), hints.per_row)
        shape = (1, *header.shape) if are_vectors and len(header.shape) == 1 else header.shape
        if hints.per_row and not (header.fortran and len(header.shape) > 1):
            shape = (prod(header.shape), 1)
        elif header.shape[:1] == (0,):
            shape = (0, header.shape[-1])
        else:
            check_rows_shape(shape, str(files[index]))
        layouts.append(
            Layout(shape[0], shape[1], header.dtype, header.offset, header.fortran and min(shape) > 1)
        )
    own_shape = headers[0].shape if hints.per_row and len(files) == 1 else None
    return one_array(str(files), FlatSource(files, layouts, exact=hints.per_row), own_shape)


def _check_dask_stack(files: FileSet) -> None:
    """``dask.array.to_npy_stack`` notes in a pickle how it cut the array. That is searched, not loaded."""
    if files.keys[:2] != ["0.npy", "1.npy"] or not (files.root / "info").if_present(Location.stat):
        return
    info, advice = files.root.fetch("info").tobytes(), "pass dask.array.from_npy_stack of the folder"
    if _CUT_ALONG_COLUMNS.search(info):
        raise InputError(f"the files of {files} hold columns, not rows; {advice}")
    chunks = _ROW_CHUNKS.search(info)
    if chunks and (stale := f"{len(re.findall(_PICKLED_INT, chunks[1], re.DOTALL))}.npy") in files.keys:
        raise InputError(
            f"the last to_npy_stack did not write {stale} and later in {files}; delete them, or {advice}"
        )
