"""The rows that several files hold one after another."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np

from daskkm.errors import InputError
from daskkm.files.connections import REMOTE_REQUESTS
from daskkm.files.damage import blaming
from daskkm.files.digests import digest
from daskkm.files.failures import for_each
from daskkm.files.shards import FileSet
from daskkm.inputs.boxes import Shape
from daskkm.inputs.sources.base import BaseSource
from daskkm.protocols import Array
from daskkm.protocols.rows import row_bytes_of, stack_rows

Names = FileSet | Sequence[str]  # of the shards


def spans(offsets: np.ndarray, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Each shard that has some of these rows, and their range in it."""
    while start < stop:
        index = int(np.searchsorted(offsets, start, side="right")) - 1
        first, end = int(offsets[index]), min(stop, int(offsets[index + 1]))
        yield index, start - first, end - first
        start = end


class ShardSource(BaseSource):
    """What is the same for every format of shards.

    Blocks run across the files' ends, so the layout does not depend on how the rows were sharded.
    """

    def __init__(
        self, files: Names, shapes: Sequence[Shape], dtypes: Sequence[np.dtype], is_remote: bool, exact: bool
    ) -> None:
        """``exact`` is for ids, which a common type must not round."""
        self._names, self.is_remote = files, is_remote
        self.files_at_once = min(REMOTE_REQUESTS, len(shapes)) if is_remote else 1
        self._offsets = np.cumsum([0, *(n_rows for n_rows, _ in shapes)], dtype=np.int64)
        filled = [index for index, (n_rows, _) in enumerate(shapes) if n_rows] or [0]
        first, width = files[filled[0]], shapes[filled[0]][1]
        for index in filled:
            if shapes[index][1] != width:
                raise InputError(f"{files[index]} has {shapes[index][1]} features, but {first} has {width}")
            if dtypes[index].hasobject != dtypes[filled[0]].hasobject:
                raise InputError(f"of {first} and {files[index]}, one holds text and one numbers")
        self.shape = (int(self._offsets[-1]), width)
        self.stored_dtypes = {dtypes[index] for index in filled}
        self.dtype = np.result_type(*self.stored_dtypes)
        if exact and self.dtype.kind == "f" and any(dtypes[index].kind in "iu" for index in filled):
            examples = {dtypes[index]: index for index in reversed(filled)}
            found = " and ".join(f"{dtype} in {files[index]}" for dtype, index in examples.items())
            raise InputError(f"the ids are {found}, and no type holds them all; store them in one type")

    def read(self, start: int, stop: int, out: np.ndarray | None = None) -> np.ndarray:
        if out is None:
            out = np.empty((stop - start, self.shape[1]), self.dtype)

        def read_span(span: tuple[int, int, int]) -> None:
            index, low, high = span
            at = int(self._offsets[index]) - start
            with blaming(self._names[index]):
                self._read_shard(index, low, out[at + low : at + high])

        for_each(read_span, list(spans(self._offsets, start, stop)), self.files_at_once)
        return out

    @abstractmethod
    def _read_shard(self, index: int, start: int, out: np.ndarray) -> None: ...

    def locate(self, row: int) -> str | None:
        index, own, _ = next(spans(self._offsets, row, row + 1))
        return f"row {own} of {self._names[index]}"

    def file_names(self) -> FileNames:
        return FileNames(self._names, np.diff(self._offsets).tolist())


class FileNames(ShardSource):
    """The file of each row, as one column of text."""

    def __init__(self, files: Names, lengths: Sequence[int]) -> None:
        super().__init__(files, [(n, 1) for n in lengths], [np.dtype(object)] * len(lengths), False, False)

    def _read_shard(self, index: int, start: int, out: np.ndarray) -> None:
        out[...] = str(self._names[index])

    def fingerprint(self) -> str:
        return digest([str(self._names[index]) for index in range(len(self._names))])


class StackedSource(ShardSource):
    """Shards that are each a source of their own."""

    def __init__(self, names: Names, parts: Sequence[BaseSource], exact: bool = False) -> None:
        shapes, dtypes = [part.shape for part in parts], [part.dtype for part in parts]
        super().__init__(names, shapes, dtypes, parts[0].is_remote, exact)
        if len({part.is_sparse for part in parts}) > 1:
            raise InputError(f"of {names[0]} and the files after it, some are sparse and some dense")
        self.parts, self._latest, self.is_sparse = parts, parts[0], parts[0].is_sparse
        self.row_bytes, self.files_at_once = max(map(row_bytes_of, parts)), 1

    def read(self, start: int, stop: int, out: np.ndarray | None = None) -> Array:
        if not self.is_sparse:
            return super().read(start, stop, out)
        pieces = [self._read_part(*span) for span in spans(self._offsets, start, stop)]
        return stack_rows(pieces).astype(self.dtype, copy=False)

    def _read_shard(self, index: int, start: int, out: np.ndarray) -> None:
        out[...] = self._read_part(index, start, start + len(out))

    def _read_part(self, index: int, start: int, stop: int) -> Array:
        """Only the latest part stays open, for the next block to go on with."""
        try:
            return self.parts[index].read(start, stop)
        finally:
            before, self._latest = self._latest, self.parts[index]
            if before is not self.parts[index]:
                before.close()

    def with_features(self, features: slice | np.ndarray) -> BaseSource:
        return StackedSource(self._names, [part.with_features(features) for part in self.parts])

    def read_overhead_bytes(self, rows: int) -> int:
        most = max(part.read_overhead_bytes(min(rows, part.shape[0])) for part in self.parts)
        return rows * self.row_bytes + most

    def fingerprint(self) -> str:
        return digest([part.fingerprint() for part in self.parts])
