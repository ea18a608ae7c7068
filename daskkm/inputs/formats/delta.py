"""Delta tables. deltalake says which files and rows one version holds, and workers read those files."""

from __future__ import annotations

from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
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
from daskkm.inputs.catalog import Catalog, Hints, Use
from daskkm.inputs.columns import Cells, Column
from daskkm.inputs.formats.parquet import ParquetCatalog, read_shards
from daskkm.inputs.messages import check_rows_shape, require
from daskkm.inputs.sources.table import Batches, Shard
from daskkm.inputs.table_catalog import with_constant

_PHYSICAL_NAME = b"delta.columnMapping.physicalName"


def describe(folder: Location, hints: Hints) -> Catalog:
    deltalake = require("deltalake", "delta", "reading a Delta table")
    with library_errors(folder):
        return _catalog(deltalake.DeltaTable(folder.path, storage_options=to_object_store(folder)), folder)


def describe_object(table: Any, hints: Hints) -> Catalog:
    """At the version that it has loaded."""
    folder = Location(table.table_uri, from_object_store(table.table_uri, table._storage_options))
    with library_errors(folder):
        return _catalog(table, folder)


def _catalog(table: Any, folder: Location) -> Catalog:
    actions = pa.table(table.get_add_actions(flatten=True))
    check_rows_shape((len(actions), 1), str(folder))
    paths = [unquote(path) for path in actions["path"].to_pylist()]
    places = [Location(path, folder.options) if "://" in path else folder / path for path in paths]
    parts = for_each(FileSet, places, 1 if folder.is_local else SMALL_REQUESTS)
    for part in parts:
        if not part:
            raise InputError(f"{part}, a file of version {table.version()} of {folder}, does not exist")
    files = FileList(parts)
    masks = {
        unquote(path.as_py()).rpartition("/")[2]: np.flatnonzero(
            ~is_live.values.to_numpy(zero_copy_only=False)
        )
        for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors())
        for path, is_live in zip(batch["filepath"], batch["selection_vector"], strict=True)
    }
    deleted = {index: masks[file.name] for index, file in enumerate(places) if file.name in masks}
    schema, keys = pa.schema(table.schema().to_arrow()), table.metadata().partition_columns
    stored, footer_bytes = read_shards(files)
    shards = []
    for index, shard in enumerate(stored):
        n_rows = shard.n_rows - len(deleted.get(index, ()))
        shard = Shard(shard.name, n_rows, _logical(shard.columns, schema, keys))
        for field in schema:  # a column that was added later is null in earlier files
            is_key = field.name in keys
            value = actions[f"partition.{field.name}"][index] if is_key else pa.scalar(None, field.type)
            shard = with_constant(shard, field.name, value, is_index=is_key)
        shards.append(shard)
    catalog = _DeltaCatalog(str(folder), files, shards, footer_bytes)
    catalog.deleted, catalog.locations = deleted, (folder,)
    return catalog


def _logical(columns: Mapping[str, Column], schema: pa.Schema, keys: Sequence[str]) -> dict[str, Column]:
    """A file's columns under their present names. It may still hold some that were dropped or renamed."""
    found: dict[str, Column] = {}
    for field in (each for each in schema if each.name not in keys):
        physical = (field.metadata or {}).get(_PHYSICAL_NAME, field.name.encode()).decode()
        if physical == field.name:
            found |= {name: each for name, each in columns.items() if each.path[0] == physical}
        elif physical in columns:
            fault = (
                "is a struct under column mapping, which is not read" if "struct" in str(field.type) else None
            )
            found[field.name] = replace(columns[physical], alias=field.name, fault=fault)
    return found


class _DeltaCatalog(ParquetCatalog):
    deleted: dict[int, np.ndarray]  # the numbers of the deleted rows, for each file that has any

    def _batches(self, shards: Sequence[Shard], names: Sequence[str], batch_rows: int, use: Use) -> Batches:
        return _LiveRows(super()._batches(shards, names, batch_rows, use), self.deleted)


class _LiveRows(Batches):
    def __init__(self, stored: Batches, deleted: dict[int, np.ndarray]) -> None:
        self._stored, self._deleted = stored, deleted
        self.is_remote, self.shard_bytes = stored.is_remote, stored.shard_bytes

    def read(self, shard: int, start: int, stop: int) -> Generator[Sequence[Cells], None, None]:
        deleted = self._deleted.get(shard, np.empty(0, np.int64))
        live_before = deleted - np.arange(len(deleted))
        row, last = (at + int(np.searchsorted(live_before, at, side="right")) for at in (start, stop - 1))
        with closing(self._stored.read(shard, row, last + 1)) as pieces:
            for piece in pieces:
                low, high = np.searchsorted(deleted, [row, row + len(piece[0])])
                is_live = np.ones(len(piece[0]), bool)
                is_live[deleted[low:high] - row] = False
                row += len(is_live)
                yield piece if low == high else [pa.array(cells).filter(is_live) for cells in piece]

    def fingerprint(self) -> str:
        return digest(
            self._stored.fingerprint(), [(at, rows.tobytes()) for at, rows in self._deleted.items()]
        )

    def close(self) -> None:
        self._stored.close()
