"""Rows that a pass has picked, left in a temporary file of each worker and read again as a source."""

from __future__ import annotations

import pickle
import tempfile
import threading
import uuid
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from daskkm.engine.blocks import VALUES
from daskkm.files.shards import even_edges
from daskkm.protocols import Array, Backend
from daskkm.protocols.rows import stack_rows

_IN_MEMORY_BYTES = 2**24  # a smaller spill never reaches the disk

_lock = threading.Lock()
_spills: weakref.WeakValueDictionary[str, Spill] = weakref.WeakValueDictionary()
_owners: weakref.WeakKeyDictionary[Backend, set[Spill]] = weakref.WeakKeyDictionary()


class PickedRows(NamedTuple):
    """The rows picked from one block, in the data's order."""

    values: Array
    weights: np.ndarray | None
    ranks: np.ndarray  # rows are picked before it is known how many will do; the lowest ranks count


class Spill:
    """Picked rows by block. Unpickling gives the receiving process's own spill of the same name.

    The file has no name, so it vanishes with the last reference or with the process.
    """

    def __init__(self, name: str) -> None:
        import dask

        self.name = name
        self._folder = dask.config.get("temporary-directory", None)
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES, dir=self._folder)  # noqa: SIM115
        self._extents: dict[Hashable, tuple[int, int]] = {}
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def __reduce__(self) -> tuple[Callable[[str], Spill], tuple[str]]:
        return open_spill, (self.name,)

    def hold(self, backend: Backend) -> str | None:
        """Keep the rows until this back end's job ends. Returns the worker's address, if this is one."""
        from distributed import get_worker

        with _lock:
            _owners.setdefault(backend, set()).add(self)
        try:
            return get_worker().address
        except ValueError:
            return None

    def put(self, block: int, rows: PickedRows) -> None:
        self.write(block, pickle.dumps(rows, pickle.HIGHEST_PROTOCOL))

    def __contains__(self, block: Hashable) -> bool:
        return block in self._extents

    def write(self, block: Hashable, pickled: bytes) -> None:
        with self._lock:
            start = self._file.seek(0, 2)
            try:
                self._file.write(pickled)
                self._file.flush()
            except OSError as error:
                folder = self._folder or tempfile.gettempdir()
                error.add_note(f"The sample spills to {folder}; Dask's setting temporary-directory moves it.")
                raise
            self._extents[block] = start, len(pickled)

    def read(self, block: Hashable) -> bytes | None:
        with self._lock:
            if block not in self._extents:
                return None
            start, length = self._extents[block]
            self._file.seek(start)
            return self._file.read(length)


def open_spill(name: str | None = None) -> Spill:
    """This process's spill of the given name, or a new one."""
    name = name or uuid.uuid4().hex
    with _lock:
        if (spill := _spills.get(name)) is None:
            spill = _spills[name] = Spill(name)
        return spill


def release_spill(backend: Backend) -> None:
    with _lock:
        _owners.pop(backend, None)


class SpilledColumn:
    """A ``Source`` over the values or the weights of the first ``counts`` ranks of each block."""

    in_memory = False
    fetch: Callable[[str, int, Any], bytes]  # set by a worker: a spill's block from its holder

    def __init__(
        self,
        spill: Spill,
        column: int,
        counts: np.ndarray,
        holders: Sequence[str | None],
        row_shape: tuple[int, np.dtype, int],
        is_sparse: bool = False,
    ) -> None:
        """``holders``: the worker that has each block's rows. ``row_shape``: features, type and bytes."""
        self.spill, self._column, self.counts = spill, column, counts
        self._holders = holders
        self._edges = np.concatenate([[0], np.cumsum(counts)])
        n_features, self.dtype, self.row_bytes = row_shape
        self.shape, self.is_sparse = (int(self._edges[-1]), n_features), is_sparse

    def _picked(self, block: int) -> PickedRows:
        if (pickled := self.spill.read(block)) is None:
            pickled = self.fetch(self.spill.name, block, self._holders[block])
            self.spill.write(block, pickled)  # it may be read in every pass
        return pickle.loads(pickled)

    def _blocks_of(self, start: int, stop: int) -> list[int]:
        """The blocks of the original data that these rows were picked from."""
        first, last = np.searchsorted(self._edges, [start, stop - 1], side="right") - 1
        return (first + np.flatnonzero(self.counts[first : last + 1])).tolist() if start < stop else []

    def block_edges(self, target_rows: int) -> np.ndarray:
        return even_edges(self.shape[0], target_rows)

    def read(self, start: int, stop: int, out: np.ndarray | None = None) -> Array:
        parts = []
        for block in self._blocks_of(start, stop):
            picked, first = self._picked(block), int(self._edges[block])
            offsets = np.flatnonzero(picked.ranks < self.counts[block])[max(0, start - first) : stop - first]
            parts.append(picked.values[offsets] if self._column == VALUES else picked.weights[offsets, None])  # type: ignore[index]
        return stack_rows(parts) if self.is_sparse else np.concatenate(parts, out=out)

    def read_overhead_bytes(self, rows: int) -> int:
        # One block's rows, pickled and not, of which up to twice as many were picked as count.
        return (rows + 4 * int(self.counts.max())) * self.row_bytes

    def fingerprint(self) -> str:
        return self.spill.name

    def close(self) -> None:
        """The file belongs to the spill."""
