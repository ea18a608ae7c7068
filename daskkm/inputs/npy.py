""".npy files, read by byte range. A memory map would count as the worker's memory, and crash if cut short."""

from __future__ import annotations

import io
import re
import warnings
from math import prod
from typing import NamedTuple

import numpy as np

from daskkm.errors import InputError
from daskkm.files.digests import digest
from daskkm.files.failures import for_each
from daskkm.files.locations import Location
from daskkm.files.shards import FileSet, ShardSource
from daskkm.inputs.boxes import Shape
from daskkm.inputs.nodata import common_mark
from daskkm.inputs.opened import OpenedInput, Selection, check_table_shape, row_dtype

_LONGEST_HEADER = 4096
_STEP_BYTES = 8 * 2**20  # of rows that are converted, or requested from an object store, at a time
_COLUMNS_AT_ONCE = 16  # of a Fortran-order file: enough to fill a cache line of each row
_BFLOAT16 = np.dtype("V2")
_CUT_ALONG_COLUMNS = re.compile(rb"axis.{1,5}K\x01u\.\Z", re.DOTALL)  # a pickled dict that ends in axis=1
_PICKLED_INT = rb"K.|M..|J...."
_ROW_CHUNKS = re.compile(rb"chunks\x94\(?((?:%s)+)[t\x85-\x87]" % _PICKLED_INT, re.DOTALL)


class _Header(NamedTuple):
    n_rows: int
    width: int
    dtype: np.dtype
    fortran: bool
    offset: int
    is_vector: bool = False
    flattened: Shape = ()  # the axes longer than 1, if weights or ids have several


class NpySource(ShardSource):
    """A ``Source`` over one or more .npy files."""

    def __init__(self, files: FileSet, per_row: str | None = None) -> None:
        self._headers = files.inspect(lambda file, size: _read_header(file, size, bool(per_row)))
        # Files of one vector each are rows. Beside a table, a 1-D file is more likely its labels.
        vectors = [index for index, header in enumerate(self._headers) if header.is_vector]
        if vectors and (files.is_one_file or any(header.n_rows > 1 for header in self._headers)):
            check_table_shape((self._headers[vectors[0]].width,), str(files[vectors[0]]))
        dtypes = [_row_dtype(header.dtype, bool(per_row)) for header in self._headers]
        super().__init__(files, [header[:2] for header in self._headers], dtypes, exact=per_row == "ids")
        self.stored_dtypes = {
            dtype for dtype, header in zip(dtypes, self._headers, strict=True) if header.n_rows
        }
        self._requests = self.files_at_once
        self.flattened = self._headers[0].flattened if len(files) == 1 else ()

    def _read_shard(self, index: int, start: int, out: np.ndarray) -> None:
        header, file = self._headers[index], self._files[index]

        def fill(first: int, target: np.ndarray) -> None:
            """Read into a contiguous array, from the file's value number ``first`` on."""
            length = target.size * header.dtype.itemsize
            direct = target.dtype == header.dtype
            allocate = (lambda count: target.reshape(-1).view(np.uint8)[:count]) if direct else None
            data = file.fetch("", header.offset + first * header.dtype.itemsize, length, allocate)
            if len(data) != length:
                raise ValueError("it is shorter than its header says")
            if not np.may_share_memory(data, target):
                _copy(data.view(header.dtype).reshape(target.shape), target)

        if header.fortran:
            for low in range(0, header.width, _COLUMNS_AT_ONCE):
                columns = np.empty((min(_COLUMNS_AT_ONCE, header.width - low), len(out)), header.dtype)
                parts = [((low + at) * header.n_rows + start, column) for at, column in enumerate(columns)]
                for_each(lambda part: fill(*part), parts, self._requests)
                _copy(columns.T, out[:, low : low + len(columns)])
        else:
            step = max(1, _STEP_BYTES // (header.width * header.dtype.itemsize))
            parts = [
                ((start + low) * header.width, out[low : low + step]) for low in range(0, len(out), step)
            ]
            for_each(lambda part: fill(*part), parts, self._requests)

    def read_overhead_bytes(self, rows: int) -> int:
        most = 0
        for header in {header._replace(n_rows=0) for header in self._headers if header.n_rows}:
            if header.fortran:
                most = max(most, 2 * rows * min(_COLUMNS_AT_ONCE, header.width) * header.dtype.itemsize)
            elif header.dtype != self.dtype or not self._files.root.is_plain_file:
                row_bytes = header.width * header.dtype.itemsize
                requests = self._requests * self.most_files_open(rows)
                most = max(most, min(rows * row_bytes, max(row_bytes, _STEP_BYTES) * requests))
        if any(header.dtype == _BFLOAT16 for header in self._headers):
            most *= 3  # with its float32 copy
        return most if self._requests == 1 else 2 * most  # a response is gathered, then joined

    def fingerprint(self) -> str:
        return digest(self._files.fingerprint(), self.shape, self.dtype.str)

    def close(self) -> None:
        """No file stays open between reads."""


def _row_dtype(stored: np.dtype, text: bool) -> np.dtype:
    return np.dtype(np.float32) if stored == _BFLOAT16 else row_dtype(stored, "", text)


def _copy(values: np.ndarray, target: np.ndarray) -> None:
    if values.dtype == _BFLOAT16 and target.dtype != _BFLOAT16:  # the upper half of a float32
        values = np.left_shift(values.view("<u2"), 16, dtype=np.uint32).view(np.float32)
    target[...] = values


def _read_header(file: Location, size: int, per_row: bool) -> _Header:
    stream = io.BytesIO(file.fetch("", 0, min(size, _LONGEST_HEADER)).tobytes())
    is_first_version = np.lib.format.read_magic(stream) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
    shape, fortran, dtype = read(stream)
    if dtype.hasobject:
        raise InputError(f"{file} holds pickled objects, which are never loaded; save it with a plain dtype")
    # NumPy saves bfloat16 as "<V2", and two bytes of no type as "|V2".
    if dtype != _BFLOAT16 or b"'<V2'" not in stream.getvalue()[: stream.tell()]:
        row_dtype(dtype, str(file), per_row)
    expected = stream.tell() + prod(shape) * dtype.itemsize
    if size != expected:
        raise ValueError(f"it has {size} bytes, but its header, of shape {shape}, calls for {expected}")
    if len(shape) == 1 and shape[0] and not per_row:
        return _Header(1, shape[0], dtype, False, stream.tell(), is_vector=True)
    if shape[:1] == (0,):
        shape = (0, shape[-1])
    elif per_row and not (fortran and len(shape) > 1):
        axes = tuple(length for length in shape if length > 1)
        return _Header(prod(shape), 1, dtype, False, stream.tell(), flattened=axes if axes[1:] else ())
    else:
        check_table_shape(shape, str(file))
    return _Header(shape[0], shape[1], dtype, fortran and min(shape) > 1, stream.tell())


def _check_dask_stack(files: FileSet) -> None:
    """``dask.array.to_npy_stack`` notes in a pickle how it cut the array. That is searched, not loaded."""
    if files.keys[:2] != ["0.npy", "1.npy"] or not (files.root / "info").if_present(Location.stat):
        return
    info = files.root.fetch("info").tobytes()
    advice = "pass dask.array.from_npy_stack of the folder"
    if _CUT_ALONG_COLUMNS.search(info):
        raise InputError(f"the files of {files} hold columns, not rows; {advice}")
    if chunks := _ROW_CHUNKS.search(info):
        n_written = len(re.findall(_PICKLED_INT, chunks[1], re.DOTALL))
        if f"{n_written}.npy" in files.keys:
            warnings.warn(
                f"{files} has files from {n_written}.npy on that its last to_npy_stack did not write, and "
                f"they are read too; if an earlier array left them, delete them or {advice}",
                stacklevel=1,
            )


def open_npy(files: FileSet, selection: Selection) -> OpenedInput:
    selection.allow(".npy files")
    _check_dask_stack(files)
    values = NpySource(files, selection.per_row)
    check_table_shape(values.shape, str(files))
    nodata = common_mark(selection.nodata, values.stored_dtypes, values.dtype, "files")
    return OpenedInput(values, str(files), nodata=nodata, locations=files.locations)
