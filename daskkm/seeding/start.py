"""How far a start has come."""

from __future__ import annotations

from collections.abc import Generator, Mapping
from types import MappingProxyType
from typing import NamedTuple, TypeAlias

from daskkm.protocols import Array


class Start(NamedTuple):
    """All that a method needs to go on after a step. It is kept in checkpoints."""

    rows: Array  # the centres or candidates so far
    step: int
    n_chosen: int  # for showing the progress
    arrays: Mapping[str, Array] = MappingProxyType({})  # whatever else the method has


Steps: TypeAlias = Generator[Start, None, Array]
"""Yields after each step, and returns the centres."""
