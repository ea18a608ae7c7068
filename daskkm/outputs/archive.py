"""The container of model and checkpoint files: an .npz of plain arrays, with versioned JSON metadata."""

from __future__ import annotations

import io
import json
import zipfile
import zlib
from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from daskkm.errors import InputError

_MAX_METADATA_BYTES = 2**28
_MAX_INFLATION = 100  # of an array. Ours are not deflated, and no centres shrink so far.


def pack(kind: str, version: int, metadata: dict[str, Any], arrays: dict[str, np.ndarray]) -> bytes:
    text = json.dumps({"format": f"daskkm {kind}", "format_version": version, **metadata})
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, array in {**arrays, "metadata": np.array(text)}.items():
            entry = zipfile.ZipInfo(f"{name}.npy")  # its fixed date makes equal contents equal files
            # NumPy stores text at four bytes a character; centres would only cost time to deflate.
            entry.compress_type = zipfile.ZIP_DEFLATED if name == "metadata" else zipfile.ZIP_STORED
            with archive.open(entry, "w", force_zip64=True) as file:
                np.save(file, array, allow_pickle=False)
    return buffer.getvalue()


def _member(archive: zipfile.ZipFile, name: str, limit: int) -> np.ndarray:
    """NumPy would allocate whatever shape a header claims."""
    size = archive.getinfo(f"{name}.npy").file_size
    if size > limit:
        raise ValueError(f"its {name} would take {size:,} bytes")
    with archive.open(f"{name}.npy") as member:
        npy = np.lib.format
        read = npy.read_array_header_1_0 if npy.read_magic(member) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read(member)
        if size != member.tell() + prod(shape) * dtype.itemsize:
            raise ValueError(f"its {name} has {size:,} bytes, which do not make the shape {shape} of {dtype}")
        member.seek(0)
        return npy.read_array(member, allow_pickle=False)


def unpack(
    kind: str, version: int, content: bytes, name: str, is_used: Callable[[str], bool] = bool
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The metadata of a file of this kind, up to this version, and those of its arrays that are used."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            keys = [each.removesuffix(".npy") for each in archive.namelist() if each.endswith(".npy")]
            if "metadata" not in keys:
                raise KeyError("metadata")
            metadata = json.loads(str(_member(archive, "metadata", _MAX_METADATA_BYTES)))
            limit = _MAX_INFLATION * len(content) + 2**24
            arrays = {key: _member(archive, key, limit) for key in keys if key != "metadata" and is_used(key)}
        found_kind, found_version = metadata["format"], int(metadata["format_version"])
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise InputError(f"{name} is not a daskkm {kind}, or is damaged: {cause}") from None
    if found_kind != f"daskkm {kind}":
        raise InputError(f"{name} is not a daskkm {kind}: its format is {found_kind!r}")
    if found_version > version:
        raise InputError(
            f"{name} has format version {found_version}; upgrade daskkm, which reads up to {version}"
        )
    return metadata, arrays
