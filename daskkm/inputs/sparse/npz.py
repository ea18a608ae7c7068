"""The .npz files of ``scipy.sparse.save_npz``, read by row range even where they are compressed."""

from __future__ import annotations

import struct
import threading
import zlib
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import IO, cast
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile

import numpy as np

from daskkm.errors import InputError
from daskkm.files.damage import blaming, decoding
from daskkm.files.shards import FileSet, even_edges
from daskkm.inputs.opened import OpenedInput, Selection, listed, row_dtype
from daskkm.inputs.sparse.source import SparseSource, check_loadable, opened_sparse, sparse_source

_FETCH_BYTES, _FEED_BYTES, _INFLATE_BYTES = 2**21, 2**15, 2**21
_BOOKMARKS, _BOOKMARK_BYTES = 32, 80_000  # so many spread over a member, and as many of the latest reads


@dataclass
class _Bookmark:
    """A place in a deflated member, from which inflating can go on."""

    position: int = 0
    consumed: int = 0
    crc: int = 0
    inflater: zlib._Decompress = field(default_factory=lambda: zlib.decompressobj(-zlib.MAX_WBITS))

    def copy(self) -> _Bookmark:
        return replace(self, inflater=self.inflater.copy())


class _Bookmarks:
    """Deflate can only be read forwards, so reads resume from these. They pickle empty."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.spread = {0: _Bookmark()}
        self.latest: deque[_Bookmark] = deque(maxlen=_BOOKMARKS)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Bookmarks, ()

    def before(self, position: int) -> _Bookmark:
        marks = (mark for mark in (*self.spread.values(), *self.latest) if mark.position <= position)
        return max(marks, key=lambda mark: mark.position).copy()


class NpzMember:
    """A one-column ``Source`` over a 1-D array in the archive."""

    in_memory = False

    def __init__(self, files: FileSet, stream: IO[bytes], archive: ZipFile, name: str) -> None:
        self._files, self._info = files, archive.getinfo(f"{name}.npy")
        if self._info.compress_type not in (ZIP_STORED, ZIP_DEFLATED):
            raise InputError(f"{files} is not compressed as save_npz does it; load it and save it again")
        with archive.open(self._info) as member:
            npy = np.lib.format
            read = (
                npy.read_array_header_1_0 if npy.read_magic(member) == (1, 0) else npy.read_array_header_2_0
            )
            (length,), _, self._stored = read(member)
            self._header_bytes = member.tell()
        self.shape = (length, 1)
        # Booleans stay so, or a repeated index would count twice.
        self.dtype = (
            self._stored if self._stored.kind == "b" else row_dtype(self._stored, f"{name} in {files}")
        )
        if self._info.file_size != self._header_bytes + length * self._stored.itemsize:
            raise ValueError(f"{name} is not as long as its header says")
        # The content follows a local header of 30 bytes, which ends with the lengths of two more fields.
        stream.seek(self._info.header_offset + 26)
        self._offset = self._info.header_offset + 30 + sum(struct.unpack("<HH", stream.read(4)))
        self._bookmarks = _Bookmarks()

    def block_edges(self, target_rows: int) -> np.ndarray:
        return even_edges(self.shape[0], target_rows)

    def read(self, start: int, stop: int, out: np.ndarray | None = None) -> np.ndarray:
        first, last = (self._header_bytes + at * self._stored.itemsize for at in (start, stop))
        with blaming(self._files):
            if self._info.compress_type == ZIP_STORED:
                content = self._files[0].fetch("", self._offset + first, last - first)
            else:
                content = self._inflate(first, last)
            return content.view(self._stored).astype(self.dtype, copy=False).reshape(stop - start, 1)

    def _inflate(self, first: int, last: int) -> np.ndarray:
        content, marks = np.empty(last - first, np.uint8), self._bookmarks
        with marks.lock:
            mark = marks.before(first)
            for _ in self._advance(mark, first):
                pass
            marks.latest.append(mark.copy())
            for piece in self._advance(mark, last):
                at = mark.position - first
                content[at - len(piece) : at] = np.frombuffer(piece, np.uint8)
            marks.latest.append(mark)
        if last == self._info.file_size and mark.crc != self._info.CRC:
            raise ValueError(f"the checksum of {self._info.filename} is wrong")
        return content

    def _advance(self, mark: _Bookmark, goal: int) -> Iterator[bytes]:
        fetched = np.empty(0, np.uint8)
        while mark.position < goal:
            if not len(fetched):
                length = min(_FETCH_BYTES, self._info.compress_size - mark.consumed)
                fetched = (
                    self._files[0].fetch("", self._offset + mark.consumed, length) if length else fetched
                )
            fed = fetched[:_FEED_BYTES]  # a little at a time, because a bookmark keeps what is left over
            piece = mark.inflater.decompress(fed.data, min(_INFLATE_BYTES, goal - mark.position))
            if not piece and (mark.inflater.eof or not len(fed)):
                raise ValueError(f"{self._info.filename} ends early")
            used = len(fed) - len(mark.inflater.unconsumed_tail)
            fetched, mark.consumed = fetched[used:], mark.consumed + used
            mark.position, mark.crc = mark.position + len(piece), zlib.crc32(piece, mark.crc)
            part = mark.position * _BOOKMARKS // self._info.file_size
            if part not in self._bookmarks.spread:
                self._bookmarks.spread[part] = mark.copy()
            yield piece

    def read_overhead_bytes(self, rows: int) -> int:
        inflating = 2 * (_FETCH_BYTES + _INFLATE_BYTES + _BOOKMARKS * _BOOKMARK_BYTES)
        return rows * self._stored.itemsize + inflating * (self._info.compress_type == ZIP_DEFLATED)

    def fingerprint(self) -> str:
        return self._files.fingerprint()

    def close(self) -> None:
        self._bookmarks = _Bookmarks()


def open_npz(files: FileSet, selection: Selection) -> OpenedInput:
    from scipy.sparse import load_npz

    subject = str(files)
    with blaming(files), decoding(), files[0].open(int(files.sizes[0])) as opened:
        stream = cast(IO[bytes], opened)
        arrays, archive = np.lib.npyio.NpzFile(stream, allow_pickle=False), ZipFile(stream)
        if not {"format", "shape", "data"} <= set(arrays):
            name = selection.array or next(iter(arrays), "arr_0")
            raise InputError(
                f"{files} is not one of SciPy's sparse matrices; it holds {listed(arrays)}. "
                f"Convert one in Python: numpy.save('rows.npy', numpy.load({subject!r})[{name!r}])"
            )
        selection.allow("a sparse .npz file")
        form = str(arrays["format"].astype(str))
        if form == "csr":
            data, indices, indptr = (
                NpzMember(files, stream, archive, name) for name in ("data", "indices", "indptr")
            )
            values = SparseSource(data, indices, indptr, tuple(arrays["shape"].tolist()), subject)
        else:
            remedy = f"scipy.sparse.save_npz('csr.npz', scipy.sparse.load_npz({subject!r}).tocsr())"
            check_loadable(sum(info.file_size for info in archive.infolist()), subject, form, remedy)
            stream.seek(0)
            values = sparse_source(load_npz(stream), subject)
    return replace(opened_sparse(values, subject, selection), locations=files.locations)
