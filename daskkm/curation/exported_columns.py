"""Every column of an input, as ``export`` writes it."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing

import numpy as np
import pyarrow as pa

from daskkm.curation.selection import RowResult
from daskkm.curation.stored_types import StoredTypes, restored
from daskkm.files.digests import digest
from daskkm.inputs.opened import Dataset
from daskkm.protocols.rows import is_sparse

_MEASURED_ROWS = 64


def has_vectors(dataset: Dataset) -> bool:
    """Whether the features are those of an array, and so no columns."""
    return dataset.choice.feature_dim is not None or not dataset.field_names


class ExportedColumns:
    """The ids and an array's vectors where those are no columns, the kept columns, and any labels."""

    def __init__(
        self,
        dataset: Dataset,
        labels: RowResult | None,
        distance_dtype: np.dtype,
        stored: Sequence[StoredTypes] = (),
    ) -> None:
        self.values, self._kept, self._labels = dataset.values, dataset.kept, labels
        self._has_vectors, self._distance_dtype = has_vectors(dataset), distance_dtype
        adds_ids = dataset.choice.ids is None and bool(
            self._has_vectors or dataset.cube or dataset.ids is not None
        )
        self._ids = dataset.row_columns.without_kept() if adds_ids else None

        item = pa.from_numpy_dtype(self.values.dtype)
        vectors = [("vector", pa.list_(item, dataset.n_features))]
        if is_sparse(self.values):
            vectors = [("indices", pa.list_(pa.int32())), ("values", pa.list_(item))]
        first = [*(self._ids.schema if self._ids else ()), *(pa.schema(vectors) if self._has_vectors else ())]
        last = pa.schema(
            [("label", pa.int32()), ("distance", pa.from_numpy_dtype(distance_dtype))] * bool(labels)
        )
        own = {field.name: field for reader in self._kept for field in reader.schema}
        ours = {field.name for field in (*first, *last)}
        taken = ours | own.keys()
        for name, field in own.items():
            while name in (ours if name == field.name else taken):
                name += "_input"
            own[field.name] = pa.field(name, field.type)
        own, self.categories, metadata = restored(own, stored)
        self.schema = pa.schema([*first, *own.values(), *last], metadata)

    def read(self, start: int, stop: int) -> pa.Table:
        """Categories come as plain text."""
        columns = self._ids.read(start, stop).columns if self._ids else []
        if self._has_vectors:
            rows = self.values.read(start, stop)
            if is_sparse(rows):
                columns += [pa.ListArray.from_arrays(rows.indptr, part) for part in (rows.indices, rows.data)]
            else:
                columns.append(pa.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1]))
        columns += [column for reader in self._kept for column in reader.read_table(start, stop).columns]
        if self._labels:
            labels, distances = self._labels.read(start, stop).T
            columns += [labels.astype(np.int32), distances.astype(self._distance_dtype)]
        return pa.table(columns, self.schema.names)

    def row_bytes(self) -> int:
        """As the files declare it, or as the first rows have it."""
        count = min(_MEASURED_ROWS, self.values.shape[0])
        with closing(self):
            measured = self.read(0, count).nbytes // count
        return max(1, measured, sum(reader.row_bytes for reader in self._kept))

    def _parts(self) -> list:
        optional = self._ids, self._labels and self._labels.values
        return [self.values, *self._kept, *(part for part in optional if part is not None)]

    def fingerprint(self) -> str:
        """Raises ``StoreError`` if a column has changed since it was opened."""
        return digest([part.fingerprint() for part in self._parts()])

    def close(self) -> None:
        for part in self._parts():
            part.close()
