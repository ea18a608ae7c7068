"""The files of nearest-neighbour benchmarks.

In .fvecs, .bvecs and .ivecs each vector begins with its length. The others begin with their shape.
"""

from __future__ import annotations

import numpy as np

from daskkm.files.locations import Location
from daskkm.files.shards import FileSet
from daskkm.inputs.array_catalog import one_array
from daskkm.inputs.catalog import Catalog, Hints
from daskkm.inputs.sources.flat import FlatSource, Layout

_DTYPES = {
    "fvecs": "<f4",
    "bvecs": "u1",
    "ivecs": "<i4",
    "fbin": "<f4",
    "u8bin": "u1",
    "i8bin": "i1",
    "ibin": "<i4",
}


def describe(files: FileSet, hints: Hints) -> Catalog:
    source = FlatSource(files, files.inspect(_layout))
    return one_array(str(files), source.shape, source.dtype, lambda: source, files.locations)


def _layout(file: Location, size: int) -> Layout:
    suffix = file.name.rpartition(".")[2].lower()
    dtype, head = np.dtype(_DTYPES[suffix]), file.fetch("", 0, min(size, 8)).tobytes()
    first, second = (int.from_bytes(head[at : at + 4], "little") for at in (0, 4))
    if suffix.endswith("bin"):
        layout = Layout(first, second, dtype, 8)
    else:
        layout = Layout(size // (4 + first * dtype.itemsize), first, dtype, 0, is_counted=True)
    if size != layout.offset + layout.n_rows * layout.row_bytes:
        raise ValueError(f"its {size} bytes are not {layout.n_rows} vectors of {layout.width} values")
    return layout
