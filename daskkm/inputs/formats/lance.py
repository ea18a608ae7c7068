"""Lance datasets. Each worker opens the same version with pylance, which leaves out the deleted rows."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from daskkm.files.damage import changed
from daskkm.files.digests import digest
from daskkm.files.locations import Location
from daskkm.files.object_store import from_object_store, library_errors, to_object_store
from daskkm.inputs.catalog import Catalog, Hints, Use
from daskkm.inputs.columns import Cells, Column, cells_at, describe_schema, describe_type
from daskkm.inputs.messages import require
from daskkm.inputs.sources.table import Batches, Shard
from daskkm.inputs.table_catalog import TableCatalog

ROW_ID = "_rowid"
_MEASURED_PLACES, _MEASURED_ROWS = 16, 32
_BUFFER_BYTES = 16 * 2**20  # Lance would read 2 GB ahead


def describe(folder: Location, hints: Hints) -> Catalog:
    lance = require("lance", "lance", "reading a Lance dataset")
    with library_errors(folder):
        return _LanceCatalog(lance.dataset(folder.path, storage_options=to_object_store(folder)), folder)


def describe_object(data: Any, hints: Hints) -> Catalog:
    """At the version that it has checked out."""
    dataset = data.to_lance() if hasattr(data, "to_lance") else data  # LanceDB's table
    folder = Location(dataset.uri, from_object_store(dataset.uri, dataset.initial_storage_options))
    with library_errors(folder):
        return _LanceCatalog(dataset, folder)


class _LanceCatalog(TableCatalog):
    def __init__(self, dataset: Any, folder: Location) -> None:
        columns = describe_schema(dataset.schema)
        columns[ROW_ID] = replace(describe_type((ROW_ID,), pa.uint64(), is_index=True), has_nulls=False)
        super().__init__(str(folder), [Shard(str(folder), dataset.count_rows(), columns)], (folder,))
        self.default_ids = self.default_ids or ROW_ID
        self._dataset, self._folder = dataset, folder

    def _inspect(self, column: Column, use: Use) -> Column:
        if use != "ids" or column.has_nulls is not None:
            return column
        import pyarrow.compute as pc

        with library_errors(self._folder):
            return replace(column, has_nulls=self._dataset.count_rows(pc.field(*column.path).is_null()) > 0)

    def _row_bytes(self, shards: Sequence[Shard], names: Sequence[str]) -> int:
        """By a few rows at each of several places, since Lance reads any row at once."""
        starts, sizes = range(0, self.n_rows, -(-self.n_rows // _MEASURED_PLACES)), []
        batches = self._batches(shards, names, _MEASURED_ROWS, "keep")
        for start in starts:
            pieces = batches.read(0, start, min(self.n_rows, start + _MEASURED_ROWS))
            sizes += [sum(cells.nbytes for cells in piece) // len(piece[0]) for piece in pieces]
        return max(sizes)

    def _batches(self, shards: Sequence[Shard], names: Sequence[str], batch_rows: int, use: Use) -> Batches:
        return _LanceBatches(
            self._dataset, self._folder, [self.columns[name].path for name in names], batch_rows
        )


class _LanceBatches(Batches):
    library_bytes, shard_bytes = 128 * 2**20, 4 * _BUFFER_BYTES

    def __init__(self, dataset: Any, folder: Location, paths: list[tuple[str, ...]], batch_rows: int) -> None:
        """A dataset pickles as its address and the manifest of its version."""
        self._dataset, self._folder, self._paths, self._batch_rows = dataset, folder, paths, batch_rows
        self.is_remote = not folder.is_local
        self._opened = _identity(dataset)

    def read(self, shard: int, start: int, stop: int) -> Generator[Sequence[Cells], None, None]:
        outer = list(dict.fromkeys(path[0] for path in self._paths))
        with library_errors(self._folder):
            scanner = self._dataset.scanner(
                # By expressions, since a plain name would be cut at its dots.
                columns={name: f"`{name.replace('`', '``')}`" for name in outer if name != ROW_ID} or [],
                with_row_id=ROW_ID in outer,
                offset=start,
                limit=stop - start,
                batch_size=self._batch_rows,
                batch_readahead=2,
                fragment_readahead=1,
                io_buffer_size=_BUFFER_BYTES,
            )
            for batch in scanner.to_batches():
                yield [cells_at(batch, path) for path in self._paths]

    def fingerprint(self) -> str:
        """Later versions change nothing. This one may be cleaned up, or the dataset made anew."""
        if not self._folder.exists():
            raise changed(self._folder, "has vanished")
        lance, options = (
            require("lance", "lance", "reading a Lance dataset"),
            self._dataset.initial_storage_options,
        )
        with library_errors(self._folder):
            again = lance.dataset(self._dataset.uri, self._dataset.version, storage_options=options)
        if _identity(again) != self._opened:
            raise changed(self._folder)
        return self._opened


def _identity(dataset: Any) -> str:
    return digest(
        dataset.version,
        [(each.fragment_id, [file.path for file in each.data_files()]) for each in dataset.get_fragments()],
    )
