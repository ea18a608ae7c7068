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
from daskkm.inputs.sources.base import BaseSource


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
        self,
        files: FileSet | Sequence[str],
        shapes: Sequence[tuple[int, int]],
        dtypes: Sequence[np.dtype],
        is_remote: bool,
        exact: bool = False,
    ) -> None:
        """``files`` name the shards in errors. ``exact`` is for ids, which a common type must not round."""
        self._names, self.is_remote = files, is_remote
        self.files_at_once = REMOTE_REQUESTS if is_remote else 1
        self._offsets = np.cumsum([0, *(n_rows for n_rows, _ in shapes)], dtype=np.int64)
        filled = [index for index, (n_rows, _) in enumerate(shapes) if n_rows] or [0]
        width = shapes[filled[0]][1]
        for index in filled:
            if shapes[index][1] != width:
                raise InputError(
                    f"{files[index]} has {shapes[index][1]} features, but {files[filled[0]]} has {width}"
                )
            if dtypes[index].hasobject != dtypes[filled[0]].hasobject:
                raise InputError(f"of {files[filled[0]]} and {files[index]}, one holds text and one numbers")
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

    def most_files_open(self, rows: int) -> int:
        """How many files one read of so many rows may have open at once."""
        ends = np.unique(self._offsets)[1:]
        spanned = np.searchsorted(ends[:-1], ends - 1 + rows) - np.arange(len(ends)) + 1
        return min(self.files_at_once, int(spanned.max(initial=1)))

    @abstractmethod
    def _read_shard(self, index: int, start: int, out: np.ndarray) -> None: ...

    def locate(self, row: int) -> str | None:
        index, own, _ = next(spans(self._offsets, row, row + 1))
        return f"row {own} of {self._names[index]}"

    def file_names(self) -> FileNames:
        return FileNames(self._names, np.diff(self._offsets).tolist())


class FileNames(ShardSource):
    """The file of each row, as one column of text."""

    def __init__(self, files: FileSet | Sequence[str], lengths: Sequence[int]) -> None:
        super().__init__(files, [(length, 1) for length in lengths], [np.dtype(object)] * len(lengths), False)

    def _read_shard(self, index: int, start: int, out: np.ndarray) -> None:
        out[...] = str(self._names[index])

    def fingerprint(self) -> str:
        return digest([str(self._names[index]) for index in range(len(self._names))])
