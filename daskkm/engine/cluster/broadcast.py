"""Brings a pass to the workers, and leaves there what the next pass needs."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from distributed import Future

from daskkm.engine.cluster.parcels import LARGE_BYTES, Parcel
from daskkm.engine.cluster.workers import Member, WorkerSet
from daskkm.engine.stats import Stats


@dataclass(frozen=True, eq=False)
class KeptArray:
    """Part of a pass's result that is still on the worker that made it. The client's copy is the backup."""

    array: np.ndarray
    future: Future
    address: str


class Broadcast:
    """A pickled pass. A large one is scattered, and Dask copies it once to each worker."""

    def __init__(self, worker_set: WorkerSet, job: object, kept: KeptArray | None, stats: Stats) -> None:
        self._workers, self._job, self._stats = worker_set, job, stats
        self._scattered: list[Future] = []
        self._pack(kept if kept and kept.address in worker_set.members else None)

    def _pack(self, kept: KeptArray | None) -> None:
        self._parcel = Parcel.of(self._job, kept.array if kept else None)
        self._kept = kept if self._parcel.omits_array else None
        self._holder: Member | None = None
        self._reached: set[str] = set()

    def use_backup(self) -> None:
        """After a fault, the kept array may be gone."""
        if self._kept:
            self._pack(None)

    def arguments(self, member: Member) -> tuple[Parcel | Future, Future | None]:
        """The pass and the array that it omits, for a task on this worker."""
        parcel, kept = self._parcel, self._kept
        embedded, is_new = parcel.nbytes <= LARGE_BYTES, member.address not in self._reached
        self._reached.add(member.address)
        if embedded or is_new:
            self._stats.bytes_broadcast += parcel.nbytes
        if kept and is_new and member.address != kept.address:
            self._stats.bytes_moved += kept.array.nbytes
        if not embedded and (
            self._holder not in self._workers.members.values() or self._scattered[-1].status != "finished"
        ):
            self._scattered += self._workers.scatter([parcel], member.address)
            self._holder = member
        return parcel if embedded else self._scattered[-1], kept.future if kept else None

    def release(self) -> None:
        for future in self._scattered:
            future.release()
