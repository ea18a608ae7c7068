"""The container of model and checkpoint files: an .npz of plain arrays, with versioned JSON metadata."""

from __future__ import annotations

import io
import json
import zipfile
import zlib
from typing import Any

import numpy as np

from daskkm.errors import InputError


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


def unpack(
    kind: str, version: int, content: bytes, name: str
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The metadata and arrays of a file of this kind, up to this version."""
    try:
        with np.lib.npyio.NpzFile(io.BytesIO(content), allow_pickle=False) as archive:
            arrays = {key: np.asarray(archive[key]) for key in archive.files}
        metadata = json.loads(str(arrays.pop("metadata")))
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
