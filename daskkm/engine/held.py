"""Large arrays in a pass's result, such as centres, which stay on the worker or device that made them."""

from __future__ import annotations

import uuid
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakSet, WeakValueDictionary

import numpy as np

from daskkm.errors import ClusterError
from daskkm.protocols import Array, Backend, DeviceBackend
from daskkm.protocols.backend import is_on_device

LARGE_BYTES = 2**16  # anything smaller travels with its message, which saves a round trip


class StateLost(ClusterError):
    """Something that passes had made is gone with its worker. They can make it again, with the same bits."""


@dataclass(frozen=True, eq=False)
class Resident:
    """Stands for an array on this process's device. ``np.asarray`` and pickling bring it to the host."""

    backend: DeviceBackend
    values: Array
    patch: tuple[np.ndarray, Any] | None = None  # indices, and the rows that replace them

    def __getattr__(self, name: str) -> Any:
        if name not in ("shape", "dtype", "nbytes"):
            raise AttributeError(name)
        return getattr(self.values, name)

    def __len__(self) -> int:
        return len(self.values)

    @cached_property
    def _on_host(self) -> np.ndarray:
        array = self.backend.copy_out(self.values)
        if self.patch:
            array[self.patch[0]] = self.patch[1]
        return array

    def __array__(self, dtype: object = None, copy: bool | None = None) -> np.ndarray:
        return self._on_host.copy() if copy else self._on_host

    def __getitem__(self, rows: np.ndarray | slice) -> np.ndarray:
        return self._on_host[rows]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._on_host.__reduce_ex__(protocol)


class Piece(NamedTuple):
    address: str
    name: str
    rows: slice  # that it fills in the whole array


Request = tuple[str, str, slice | np.ndarray]  # a worker's address, an array's name there, and its rows


class Shelf(ABC):
    """The arrays of one job that one worker, or the client, has made or fetched."""

    def __init__(self, job_id: str, address: str = "") -> None:
        self.job_id, self.address = job_id, address
        self.arrays: dict[str, np.ndarray | Resident] = {}
        self.least_bytes = LARGE_BYTES
        self.seniors: Sequence[str] = ()  # a few of the workers that have served longest

    @abstractmethod
    def fetch(self, requests: Sequence[Request]) -> list[np.ndarray | None]:
        """None for what is gone."""

    def retain(self, names: Collection[str]) -> None:
        self.arrays = {name: array for name, array in self.arrays.items() if name in names}


worker_shelf: ContextVar[Shelf | None] = ContextVar("worker_shelf", default=None)
client_shelves: WeakValueDictionary[str, Shelf] = WeakValueDictionary()
_in_use: WeakSet[Held] = WeakSet()


@dataclass(frozen=True, eq=False)
class Held:
    """Stands for an array. ``np.asarray`` brings it here, or raises ``StateLost``."""

    job_id: str
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    pieces: tuple[Piece, ...]
    patch: tuple[np.ndarray, np.ndarray | Held] | None = None  # indices, and the rows that replace them

    def __post_init__(self) -> None:
        _in_use.add(self)

    def __reduce__(self) -> tuple[type, tuple]:
        return Held, tuple(getattr(self, field.name) for field in fields(self))

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def _shelf(self) -> Shelf:
        return worker_shelf.get() or client_shelves[self.job_id]

    def __array__(self, dtype: object = None, copy: bool | None = None) -> np.ndarray:
        shelf = self._shelf
        if self.name not in shelf.arrays:
            array = np.empty(self.shape, self.dtype)
            found = shelf.fetch([(piece.address, piece.name, slice(None)) for piece in self.pieces])
            for piece in reversed(self.pieces):
                rows = found.pop()
                array[piece.rows] = self._from_a_copy(piece.rows) if rows is None else rows
            if self.patch:
                array[self.patch[0]] = self.patch[1]
            shelf.arrays[self.name] = array
        return np.array(shelf.arrays[self.name], copy=copy or None)

    def _from_a_copy(self, rows: slice) -> np.ndarray:
        """Any worker that has begun the next pass has the whole array."""
        for address in self._shelf.seniors:
            if (found := self._shelf.fetch([(address, self.name, rows)])[0]) is not None:
                return found
        raise StateLost("the centres were lost with a worker")

    def __getitem__(self, indices: np.ndarray | slice) -> np.ndarray:
        """The rows at sorted indices, without the others."""
        assert self.patch is None
        if isinstance(indices, slice):
            indices = np.arange(*indices.indices(len(self)))
        requests: list[Request] = []
        for address, name, rows in self.pieces:
            if len(own := indices[slice(*np.searchsorted(indices, [rows.start, rows.stop]))]):
                requests.append((address, name, own - rows.start))
        found = [rows for rows in self._shelf.fetch(requests) if rows is not None]
        if len(found) < len(requests):
            raise StateLost("the totals were lost with a worker")
        return np.concatenate(found)


def names_in_use(job_id: str) -> set[str]:
    """Of the arrays that something in this process still refers to."""
    while True:
        with suppress(RuntimeError):  # another thread has changed the set
            alive = [held for held in _in_use if held.job_id == job_id]
            return {name for held in alive for name in (held.name, *(piece.name for piece in held.pieces))}


def hold(array: np.ndarray | Resident) -> Any:
    """For ``Pass.finish``: the array, or on a worker a ``Held`` for it. Nobody may change it afterwards."""
    shelf, name = worker_shelf.get(), uuid.uuid4().hex
    if shelf is None or array.nbytes < shelf.least_bytes:
        return array
    shelf.arrays[name] = array
    piece = Piece(shelf.address, name, slice(0, len(array)))
    return Held(shelf.job_id, name, array.shape, array.dtype, (piece,))


def stacked(parts: Sequence[Held]) -> Any:
    """The arrays that ``hold`` gave for the parts of a total, one below the other."""
    edges = np.cumsum([0, *map(len, parts)]).tolist()
    pieces = tuple(part.pieces[0]._replace(rows=slice(*edges[at : at + 2])) for at, part in enumerate(parts))
    return replace(parts[0], name=uuid.uuid4().hex, shape=(edges[-1], *parts[0].shape[1:]), pieces=pieces)


def patched(array: np.ndarray | Held | Resident, indices: np.ndarray, rows: np.ndarray | Held) -> Any:
    """A copy with other rows at the indices."""
    if isinstance(array, Held):
        return replace(array, name=uuid.uuid4().hex, patch=(indices, rows))
    if isinstance(array, Resident):
        return replace(array, patch=(indices, rows))
    array = array.copy()
    array[indices] = rows
    return array


def placed(backend: Backend, array: np.ndarray | Held | Resident) -> Array:
    """The array where the back end computes. Of one that is there already, only the patch is uploaded."""
    own, patch = array, getattr(array, "patch", None)
    if isinstance(array, Held) and len(array.pieces) == 1 and (shelf := worker_shelf.get()):
        own = shelf.arrays.get(array.pieces[0].name, array)
    if not (isinstance(own, Resident) and own.backend is backend):
        return backend.upload(np.asarray(array)) if is_on_device(backend) else np.asarray(array)
    if not patch or not len(patch[0]):
        return own.values
    order = np.arange(len(own))
    order[patch[0]] = len(own) + np.arange(len(patch[0]))
    return own.backend.stack([own.values, np.asarray(patch[1])], order)
