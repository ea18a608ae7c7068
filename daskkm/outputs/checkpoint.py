"""checkpoint.npz: the state of an unfinished fit, with what identifies that fit."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskkm.errors import InputError
from daskkm.files.locations import Location, PathLike, write_atomic
from daskkm.outputs import earlier
from daskkm.outputs.archive import pack, unpack

FORMAT_VERSION = 1


@dataclass(frozen=True, eq=False)
class Checkpoint:
    identity: dict[str, Any]  # JSON values that describe the data and the parameters
    state: dict[str, Any]  # JSON values
    arrays: dict[str, np.ndarray]


def write_checkpoint(path: PathLike, checkpoint: Checkpoint) -> None:
    metadata = {
        "identity": checkpoint.identity,
        "state": checkpoint.state,
        "fingerprint_version": earlier.FINGERPRINT_VERSION,
    }
    write_atomic(path, pack("checkpoint", FORMAT_VERSION, metadata, checkpoint.arrays))


def read_checkpoint(
    path: PathLike, identity: dict[str, Any], inputs: Sequence[Location] = ()
) -> Checkpoint | None:
    """The checkpoint of this very fit, or None if there is no file. That of another fit is refused."""
    location = Location(path)
    try:
        content = location.read_bytes()
    except (FileNotFoundError, IsADirectoryError):
        if location.exists():  # an object store would take the file, and remove the folder with it
            raise InputError(f"the checkpoint {location} is a folder; name a file") from None
        return None
    except NotADirectoryError:
        raise InputError(f"the checkpoint {location} lies below a file, not in a folder") from None
    metadata, arrays = unpack("checkpoint", FORMAT_VERSION, content, str(location))
    saved, state = metadata.get("identity"), metadata.get("state")
    if not isinstance(saved, dict) or not isinstance(state, dict):
        raise InputError(f"the checkpoint {location} is damaged: its metadata is incomplete")
    earlier.checkpoint(metadata, identity, inputs)
    differences = [
        "the data has changed, or is other data"
        if name == "fingerprint"
        else f"{name} was {saved.get(name)} and is now {value}"
        for name, value in identity.items()
        if saved.get(name) != value
    ]
    if differences:
        raise InputError(
            f"the checkpoint {location} is of another fit: {'; '.join(differences)}; delete it to start anew"
        )
    return Checkpoint(saved, state, arrays)


def remove_checkpoint(path: PathLike) -> None:
    Location(path).remove()
