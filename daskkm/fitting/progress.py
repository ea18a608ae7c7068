"""What a fit tells whoever watches it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias


@dataclass(frozen=True)
class Progress:
    """Sent as a phase begins, and after each iteration or seeding pass."""

    phase: Literal["checking", "sampling", "seeding", "iterating", "balancing", "labelling"]
    restart: int = 0
    iteration: int = 0  # done so far; while seeding, the centres chosen
    total: int = 0  # max_iter; while seeding, n_clusters
    # The rest only after an iteration.
    inertia: float | None = None
    shift: float | None = None
    seconds: float | None = None
    rechecked_share: float | None = None


Listener: TypeAlias = Callable[[Progress], object]


def ignore(progress: Progress) -> None:
    """The listener of a fit that nobody watches."""
