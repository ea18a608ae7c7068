"""Random numbers that depend on what they are for, never on who draws them or when."""

from __future__ import annotations

import zlib
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Streams:
    seed: int
    restart: int = 0

    def draw_seed(self, purpose: str, round_: int = 0) -> int:
        """64 bits for ``Backend.draw``, which adds each row's position."""
        return int(self._sequence(purpose, round_).generate_state(1, np.uint64)[0])

    def generator(self, purpose: str, round_: int = 0) -> np.random.Generator:
        return np.random.Generator(np.random.PCG64(self._sequence(purpose, round_)))

    def _sequence(self, purpose: str, round_: int) -> np.random.SeedSequence:
        return np.random.SeedSequence(
            self.seed, spawn_key=(self.restart, zlib.crc32(purpose.encode()), round_)
        )
