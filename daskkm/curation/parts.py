"""A result as a folder of Parquet files, written by tasks in the scratch folder."""

from __future__ import annotations

import posixpath
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from daskkm.curation.runs import ScratchFile, missing_from, new_file
from daskkm.files.locations import Location
from daskkm.outputs.labels import FORMAT_VERSION

ROW_GROUP_BYTES = 2**22  # the least that a reader of one cluster fetches


def write_part(folder: Location, tables: Iterable[pa.Table], schema: pa.Schema) -> list[ScratchFile]:
    """One Parquet file with ``schema``, or none if there are no rows."""
    remaining = _row_groups(tables)
    if (first := next(remaining, None)) is None:
        return []
    schema = schema.with_metadata({"daskkm_format": str(FORMAT_VERSION), **(schema.metadata or {})})
    flat = [field.name for field in schema if not pa.types.is_nested(field.type)]
    with new_file(folder) as (name, file):
        # Dictionaries and statistics of the vectors' elements would take most of the time, for nothing.
        with pq.ParquetWriter(
            file,
            schema,
            use_dictionary=[each for each in flat if each not in ("id", "distance", "similarity")],
            write_statistics=flat,
            write_page_checksum=True,
        ) as writer:
            for table in chain([first], remaining):
                writer.write_table(table.cast(schema), row_group_size=len(table))
        return [ScratchFile(name, file.tell())]


def _row_groups(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """The same rows in tables of about ``ROW_GROUP_BYTES``."""
    held: list[pa.Table] = []
    for table in filter(len, tables):
        held.append(table)
        if n_groups := sum(each.nbytes for each in held) // ROW_GROUP_BYTES:
            joined, held = pa.concat_tables(held), []
            step = -(-len(joined) // n_groups)
            yield from (joined.slice(start, step) for start in range(0, len(joined), step))
    if held:
        yield pa.concat_tables(held)


class Parts(NamedTuple):
    """The files of a complete stage, in order."""

    folder: Location
    files: list[ScratchFile]

    def named(self) -> dict[str, str]:
        """Each file's name in the result, which sorts in their order, and its name in ``folder``."""
        sizes = {entry.key: entry.size for entry in self.folder.listing()}
        if any(sizes.get(file.name) != file.size for file in self.files):
            raise missing_from(self.folder)
        digits = max(5, len(str(len(self.files))))
        return {
            posixpath.join(posixpath.dirname(file.name), f"part-{number:0{digits}}.parquet"): file.name
            for number, file in enumerate(self.files)
        }
