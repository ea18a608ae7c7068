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

_DTYPES = {"f": "<f4", "b": "u1", "i": "<i4", "u8": "u1", "i8": "i1"}  # by how the suffix begins


def describe(files: FileSet, hints: Hints) -> Catalog:
    return one_array(str(files), FlatSource(files, files.inspect(_layout)))


def _layout(file: Location, size: int) -> Layout:
    suffix = file.name.rpartition(".")[2].lower()
    dtype = np.dtype(_DTYPES[suffix.removesuffix("bin").removesuffix("vecs")])
    first, second = (int.from_bytes(file.fetch("", at, 4).tobytes(), "little") for at in (0, 4))
    if suffix.endswith("bin"):
        layout = Layout((first, second), dtype, 8)
    else:
        layout = Layout((size // (4 + first * dtype.itemsize), first), dtype, 0, is_counted=True)
    if size != layout.offset + layout.shape[0] * layout.row_bytes:
        raise ValueError(f"its {size} bytes are not {layout.shape[0]} vectors of {layout.width} values")
    return layout
