""".safetensors files. Their library gives neither a tensor's place in the file, nor bfloat16 for NumPy."""

from __future__ import annotations

import json
from functools import partial
from math import prod

import numpy as np

from daskkm.files.locations import Location
from daskkm.files.shards import FileSet
from daskkm.inputs.array_catalog import ArrayCatalog
from daskkm.inputs.catalog import Catalog, Field, Hints
from daskkm.inputs.sources.flat import BFLOAT16, FlatMember, Layout

_LONGEST_HEADER = 10**8  # as in the format's own reader
_DTYPES = {"BF16": BFLOAT16, "BOOL": np.dtype(bool)} | {
    f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}")
    for kind in "fiu"
    for size in (1, 2, 4, 8)[kind == "f" :]
}


def describe(files: FileSet, hints: Hints) -> Catalog:
    (fields,) = files.inspect(partial(_tensors, files))
    return ArrayCatalog(str(files), fields, "arrays", pinned=hints.inner or None)


def _tensors(files: FileSet, file: Location, size: int) -> dict[str, Field]:
    length, fields = int.from_bytes(file.fetch("", 0, 8).tobytes(), "little"), {}
    if length > min(_LONGEST_HEADER, size - 8):
        raise ValueError(f"its header claims to have {length} bytes")
    header = json.loads(file.fetch("", 8, length).tobytes())
    header.pop("__metadata__", None)
    for name, entry in header.items():
        shape, (first, end), dtype = tuple(entry["shape"]), entry["data_offsets"], _DTYPES.get(entry["dtype"])
        fields[name] = Field(name, None, shape)
        if dtype is not None:
            if not 0 <= first <= first + prod(shape) * dtype.itemsize == end <= size - 8 - length:
                raise ValueError(f"{name!r}, of shape {shape}, does not fit its place in the file")
            layout = Layout(shape, dtype, 8 + length + first)
            fields[name] = Field(name, layout.row_dtype, shape, partial(FlatMember, files, name, layout))
    return fields
