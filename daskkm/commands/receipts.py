"""What labelling found in each block, stored once the block's labels are, so that a resumed run skips it."""

from __future__ import annotations

import io
import zipfile
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from daskkm.files.failures import with_retries
from daskkm.files.locations import Location, write_file
from daskkm.outputs.labels import LabelWriter
from daskkm.passes.extremes import Extremes
from daskkm.passes.labelling import BlockLabelling
from daskkm.protocols.rows import arrays_of_rows, rows_from_arrays
from daskkm.report.features import Profile
from daskkm.report.sample import ReportSample

_KINDS = {"nearest": 1, "farthest": -1}
_EXTREME_ARRAYS = ("labels", "distances", "positions")


@dataclass(frozen=True, eq=False)
class ReceiptFiles:
    folder: Location
    writer: LabelWriter

    def save(self, index: int, centers_digest: str, found: BlockLabelling) -> None:
        arrays = {
            "centers": np.array(centers_digest),
            "clusters": found.clusters,
            "sums": found.sums,
            "overall": np.array([found.inertia, found.n_omitted, found.n_zero_rows]),
        }
        for kind, extremes in zip(_KINDS, found.extremes, strict=True):
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, extremes.rows.schema) as stream:
                stream.write_table(extremes.rows)
            arrays[kind] = np.frombuffer(sink.getvalue(), np.uint8)
            arrays |= {f"{kind}_{name}": getattr(extremes, name) for name in _EXTREME_ARRAYS}
        for sample in found.observed:
            arrays |= arrays_of_rows("rows", sample.rows) | {
                "labels": sample.labels,
                "map": sample.map_labels,
                "n_excluded": np.array(sample.n_excluded),
            }
            arrays |= sample.profile.to_arrays() if sample.profile else {}
        content = io.BytesIO()
        np.savez(content, **arrays)  # type: ignore[arg-type]
        write_file(self.folder / f"{index}.npz", content.getvalue())

    def load(self, index: int, centers_digest: str) -> BlockLabelling | None:
        """None unless the block's labels for these very centres are there."""
        try:
            content = with_retries((self.folder / f"{index}.npz").read_bytes)
            arrays = dict(np.lib.npyio.NpzFile(io.BytesIO(content), allow_pickle=False))
        except (FileNotFoundError, zipfile.BadZipFile):
            return None
        if arrays["centers"] != centers_digest or not self.writer.has_block(index):
            return None
        extremes = tuple(
            Extremes(
                sign,
                *(arrays[f"{kind}_{name}"] for name in _EXTREME_ARRAYS),
                rows=pa.ipc.open_stream(pa.py_buffer(arrays[kind])).read_all(),
            )  # type: ignore[misc]
            for kind, sign in _KINDS.items()
        )
        observed = []
        if "map" in arrays:
            picked = rows_from_arrays("rows", arrays), arrays["labels"], arrays["map"]
            observed.append(
                ReportSample(*picked, int(arrays.get("n_excluded", 0)), Profile.from_arrays(arrays))
            )
        inertia, n_omitted, n_zero_rows = arrays["overall"].tolist()
        counts = int(n_omitted), int(n_zero_rows)
        return BlockLabelling(arrays["clusters"], arrays["sums"], inertia, *counts, observed, extremes)
