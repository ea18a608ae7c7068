"""What a job has cost so far."""

from __future__ import annotations

from dataclasses import asdict, dataclass, fields


@dataclass
class Stats:
    """Seconds are summed over threads and workers, so together they can exceed the time on the clock.

    A device only queues its work, so the time spent waiting for it appears under ``reduce_seconds``.
    """

    passes: int = 0  # the rows that passes have visited, in units of all rows and rounded up
    bytes_read: int = 0  # decoded from a store, or evaluated from a lazy array
    bytes_moved: int = 0  # partials that went from one worker to another
    bytes_broadcast: int = 0  # passes, with their centres, that went to workers
    read_retries: int = 0
    workers_lost: int = 0
    read_seconds: float = 0.0
    transfer_seconds: float = 0.0
    compute_seconds: float = 0.0
    reduce_seconds: float = 0.0

    def add(self, other: Stats) -> None:
        for field in fields(self):
            setattr(self, field.name, getattr(self, field.name) + getattr(other, field.name))

    @property
    def seconds(self) -> dict[str, float]:
        return {use: getattr(self, f"{use}_seconds") for use in ("read", "transfer", "compute", "reduce")}

    def to_dict(self) -> dict[str, float]:
        return asdict(self)
