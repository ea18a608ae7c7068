"""What a job has cost so far."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class Stats:
    """Seconds are summed over threads and workers, so together they can exceed the time on the clock.

    A device only queues its work, so the time spent waiting for it appears under ``reduce_seconds``.
    """

    passes: int = 0  # the rows that passes have visited, in units of all rows and rounded up
    bytes_read: int = 0  # decoded from a store, or evaluated from a lazy array
    bytes_broadcast: int = 0  # passes, with their centres, that went from the client to workers
    rows: dict[str, int] = field(default_factory=dict)  # that each worker has computed, by its name
    received: dict[str, int] = field(default_factory=dict)  # the bytes that each got from other workers
    read_retries: int = 0
    workers_lost: int = 0
    read_seconds: float = 0.0
    transfer_seconds: float = 0.0
    compute_seconds: float = 0.0
    reduce_seconds: float = 0.0

    def add(self, other: Stats) -> None:
        for name, value in vars(other).items():
            if not isinstance(value, dict):
                setattr(self, name, getattr(self, name) + value)
                continue
            for worker, count in value.items():
                self.count(name, worker, count)

    def count(self, name: str, worker: str, count: int) -> None:
        counts = getattr(self, name)
        counts[worker] = counts.get(worker, 0) + count

    @property
    def bytes_moved(self) -> int:
        return sum(self.received.values())

    @property
    def seconds(self) -> dict[str, float]:
        return {use: getattr(self, f"{use}_seconds") for use in ("read", "transfer", "compute", "reduce")}
