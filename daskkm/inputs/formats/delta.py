"""Delta tables. deltalake says which files and rows one version holds, and workers read those files."""

from __future__ import annotations

from contextlib import closing
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from daskkm.errors import InputError
from daskkm.files.connections import SMALL_REQUESTS
from daskkm.files.digests import digest
from daskkm.files.failures import for_each
from daskkm.files.locations import Location
from daskkm.files.object_store import from_object_store, library_errors, to_object_store
from daskkm.files.shards import FileList, FileSet
from daskkm.inputs.catalog import Catalog, Hints
from daskkm.inputs.formats.parquet import ParquetTable
from daskkm.inputs.messages import check_rows_shape
from daskkm.inputs.tables import Pieces, Shard, TableCatalog, with_constant


def describe(folder: Location, hints: Hints, log: Any = None) -> Catalog:
    from deltalake import DeltaTable  # which workers do without

    with library_errors(folder):
        log = log or DeltaTable(folder.path, storage_options=to_object_store(folder))
        catalog = TableCatalog(str(folder), _LiveRows(log, folder))
    catalog.locations = (folder,)
    return catalog


def describe_object(log: Any, hints: Hints) -> Catalog:
    """At the version that it has loaded."""
    folder = Location(log.table_uri, from_object_store(log.table_uri, log._storage_options))
    return describe(folder, hints, log)


class _LiveRows(ParquetTable):
    def __init__(self, log: Any, folder: Location) -> None:
        if log.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
            raise InputError(f"{folder} has column mapping, which is not read; export it to Parquet")
        actions = pa.table(log.get_add_actions(flatten=True))
        check_rows_shape((len(actions), 1), str(folder))
        paths = [unquote(path) for path in actions["path"].to_pylist()]
        places = [Location(path, folder.options) if "://" in path else folder / path for path in paths]
        parts = for_each(FileSet, places, 1 if folder.is_local else SMALL_REQUESTS)
        if lost := [part for part in parts if not part]:
            raise InputError(f"{lost[0]}, a file of version {log.version()} of {folder}, does not exist")
        super().__init__(FileList(parts))
        masks = {
            unquote(path.as_py()).rpartition("/")[2]: np.flatnonzero(~np.asarray(is_live.values))
            for batch in pa.RecordBatchReader.from_stream(log.deletion_vectors())
            for path, is_live in zip(batch["filepath"], batch["selection_vector"], strict=True)
        }
        self._deleted = {at: masks[file.name] for at, file in enumerate(places) if file.name in masks}
        schema, keys = pa.schema(log.schema().to_arrow()), log.metadata().partition_columns
        stored, self.shards = self.shards, []
        for name, n_rows, columns, at in stored:
            own = {each: columns[each] for each in schema.names if each in columns and each not in keys}
            shard = Shard(name, n_rows - len(self._deleted.get(at, ())), own, at)
            for field in schema:  # a column that was added later is null in earlier files
                is_key = field.name in keys
                value = actions[f"partition.{field.name}"][at] if is_key else pa.scalar(None, field.type)
                shard = with_constant(shard, field.name, value, is_index=is_key)
            self.shards += [shard] if shard.n_rows else []

    def pieces(self, shard: Shard, start: int, stop: int) -> Pieces:
        deleted = self._deleted.get(shard.number, np.empty(0, np.int64))
        live_before = deleted - np.arange(len(deleted))
        row, last = (at + int(np.searchsorted(live_before, at, side="right")) for at in (start, stop - 1))
        with closing(super().pieces(shard, row, last + 1)) as pieces:
            for piece in pieces:
                low, high = np.searchsorted(deleted, [row, row + len(piece[0])])
                is_live = np.ones(len(piece[0]), bool)
                is_live[deleted[low:high] - row] = False
                row += len(is_live)
                yield piece if low == high else [cells.filter(is_live) for cells in piece]

    def fingerprint(self) -> str:
        return digest(super().fingerprint(), [(at, rows.tobytes()) for at, rows in self._deleted.items()])
