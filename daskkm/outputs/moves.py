"""Putting results from the scratch folder in place, so that a resumed run finds them there again."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import NamedTuple

from daskkm.errors import InputError
from daskkm.files import remote
from daskkm.files.connections import REMOTE_REQUESTS
from daskkm.files.failures import for_each
from daskkm.files.locations import Location


class Move(NamedTuple):
    """Of a file or folder. Both paths are relative to the output folder."""

    source: str
    target: str
    is_folder: bool


def carry_out(moves: Sequence[Move], output: Location) -> None:
    """Rename. Where the store cannot, copy each file once, many at a time, and leave the sources."""
    if _can_rename(output):
        for move in moves:
            (output / move.target).parent.make_folder()
            (output / move.source).move(output / move.target)
        return

    def copy(pair: tuple[Location, Location]) -> None:
        source, target = pair
        target.parent.make_folder()
        new = target.request(lambda _, path: path)
        source.request(lambda fs, old: fs.cp_file(old, new))

    pairs = []
    for move in moves:
        source, target = output / move.source, output / move.target
        keys = [entry.key for entry in source.listing()] if move.is_folder else [""]
        pairs += [(source / key, target / key) for key in keys]
    for_each(copy, pairs, REMOTE_REQUESTS)


def undo(journal: Location, output: Location) -> None:
    """Take back what was renamed of the moves in ``journal``. Whatever lies at a target came from there."""
    if not _can_rename(output):
        return
    try:
        moves = [Move(*each) for each in json.loads(journal.read_bytes())]
        for move in moves:
            if {"", ".", ".."} & {*f"{move.source}/{move.target}".split("/")}:
                raise ValueError
    except (ValueError, TypeError):
        raise InputError(f"the scratch file {journal} is damaged; start anew") from None
    for move in moves:
        source, target = output / move.source, output / move.target
        if target.exists():
            source.remove()  # a late worker may have written there since
            target.move(source)


def _can_rename(output: Location) -> bool:
    return output.is_local or output.request(lambda fs, _: remote.can_rename(fs))
