"""Lance datasets. Each worker opens the same version with pylance, which leaves out the deleted rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import lance
import pyarrow as pa
import pyarrow.compute as pc

from daskkm.files.damage import changed
from daskkm.files.digests import digest
from daskkm.files.locations import Location
from daskkm.files.object_store import from_object_store, library_errors, to_object_store
from daskkm.inputs.catalog import ID_NAMES, Catalog, Hints
from daskkm.inputs.columns import describe_schema, describe_type
from daskkm.inputs.tables import Pieces, Shard, Table, TableCatalog

_ROW_ID = "_rowid"
_MEASURED_PLACES, _MEASURED_ROWS = 16, 32
_BUFFER_BYTES = 16 * 2**20  # Lance would read 2 GB ahead


def describe(folder: Location, hints: Hints) -> Catalog:
    with library_errors(folder):
        return _catalog(lance.dataset(folder.path, storage_options=to_object_store(folder)), folder, hints)


def describe_object(data: Any, hints: Hints) -> Catalog:
    """At the version that it has checked out."""
    dataset = data.to_lance() if hasattr(data, "to_lance") else data  # LanceDB's table
    folder = Location(dataset.uri, from_object_store(dataset.uri, dataset.initial_storage_options))
    with library_errors(folder):
        return _catalog(dataset, folder, hints)


def _catalog(dataset: Any, folder: Location, hints: Hints) -> Catalog:
    columns = describe_schema(dataset.schema)
    for name in columns.keys() & ([hints.ids] if hints.ids else ID_NAMES):
        n_nulls = dataset.count_rows(pc.field(name).is_null())
        columns[name] = replace(columns[name], has_nulls=n_nulls > 0)
    columns[_ROW_ID] = replace(describe_type(_ROW_ID, pa.uint64(), is_index=True), has_nulls=False)
    table = _LanceTable(dataset, folder, Shard(str(folder), dataset.count_rows(), columns))
    catalog = TableCatalog(str(folder), table)
    catalog.default_ids, catalog.locations = catalog.default_ids or _ROW_ID, (folder,)
    return catalog


class _LanceTable(Table):
    library_bytes = 128 * 2**20

    def __init__(self, dataset: Any, folder: Location, shard: Shard) -> None:
        """A dataset pickles as its address and the manifest of its version."""
        super().__init__([shard])
        self._dataset, self._folder, self.is_remote = dataset, folder, not folder.is_local
        self._opened = _identity(dataset)

    def read(self, shard: Shard, names: Sequence[str], start: int, stop: int) -> Pieces:
        # By expressions, since a plain name would be cut at its dots.
        columns: Any = {name: f"`{name.replace('`', '``')}`" for name in names if name != _ROW_ID} or []
        rows = {"offset": start, "limit": stop - start, "with_row_id": _ROW_ID in names}
        ahead = {"batch_readahead": 2, "fragment_readahead": 1, "io_buffer_size": _BUFFER_BYTES}
        with library_errors(self._folder):
            scanner = self._dataset.scanner(columns, batch_size=self.batch_rows, **rows, **ahead)
            for batch in scanner.to_batches():
                yield batch.select(names).columns

    def shard_bytes(self) -> int:
        return 4 * _BUFFER_BYTES

    def row_bytes(self) -> int:
        """By a few rows at each of several places, since Lance reads any row at once."""
        (shard,), sizes = self.shards, []
        for start in range(0, shard.n_rows, -(-shard.n_rows // _MEASURED_PLACES)):
            pieces = self.pieces(shard, start, min(shard.n_rows, start + _MEASURED_ROWS))
            sizes += [sum(cells.nbytes for cells in piece) // len(piece[0]) for piece in pieces]
        return max(sizes)

    def fingerprint(self) -> str:
        """Later versions change nothing. This one may be cleaned up, or the dataset made anew."""
        if not self._folder.exists():
            raise changed(self._folder, "has vanished")
        own = self._dataset
        with library_errors(self._folder):
            again = lance.dataset(own.uri, own.version, storage_options=own.initial_storage_options)
        if _identity(again) != self._opened:
            raise changed(self._folder)
        return self._opened


def _identity(dataset: Any) -> str:
    files = [
        (each.fragment_id, [file.path for file in each.data_files()]) for each in dataset.get_fragments()
    ]
    return digest(dataset.version, files)
