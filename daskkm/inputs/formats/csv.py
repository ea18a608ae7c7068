"""Delimited text. DuckDB parses it once, into Arrow files in scratch, and the workers read those."""

from __future__ import annotations

import csv
import io
import itertools
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import duckdb
import numpy as np
import pyarrow as pa
from fsspec.compression import compr
from fsspec.utils import infer_compression

from daskkm.errors import InputError
from daskkm.files.damage import blaming, decoding
from daskkm.files.locations import Location
from daskkm.files.scratch import scratch_copy
from daskkm.files.shards import FileSet
from daskkm.inputs.catalog import Catalog, Dialect, Hints
from daskkm.inputs.formats.arrow import ArrowCatalog
from daskkm.inputs.messages import option
from daskkm.inputs.sources.table import Shard

_DELIMITERS = "\t;|, "  # the likelier to occur inside a cell, the later
_HEAD_LINES = 200
_BATCH_VALUES = 2**21
_READ_AHEAD_BYTES = 2**22
_MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none")
_UNNAMED_INDEX = "Unnamed: 0"
# What a cell is, as bits that are gathered over a column. Only text keeps the digits of 007 or of a long key.
_WHOLE, _FRACTION, _DIGITS, _BOOLEAN, _TEXT = 1, 2, 4, 8, 16


class _Text(NamedTuple):
    """One file's rows as UTF-8, with what lay above them taken off."""

    subject: str
    path: str
    delimiter: str
    first: list[str]  # the cells of its first row
    n_skipped: int
    is_spaced: bool  # a space follows each delimiter

    def about_first_row(self) -> str:
        return f"the first row of {self.subject}, {self.delimiter.join(self.first)[:60]!r},"


class _Parsed(NamedTuple):
    """The columns of one file, and for each that holds text, a cell that is no number."""

    has_header: bool
    kinds: dict[str, int]
    text_cells: dict[str, str]


def describe(files: FileSet, hints: Hints) -> Catalog:
    copy, parsed = scratch_copy(files, hints.dialect, partial(_convert, files, hints.dialect))
    catalog = ArrowCatalog(str(files), copy, files.locations, partial(_as_text_file, files, parsed))
    catalog.kind, catalog.is_text = "frame", True
    if not parsed[0].has_header:
        catalog.numbered = {name: name.removeprefix("column") for name in parsed[0].kinds}
    return catalog


def _as_text_file(files: FileSet, parsed: list[_Parsed], index: int, shard: Shard) -> Shard:
    columns = {}
    for name, column in shard.columns.items():
        if cell := parsed[index].text_cells.get(name):
            column = replace(column, text_cell=f": {cell!r} is no number. {_remedy(cell)}")
        elif parsed[index].kinds[name] & _DIGITS and column.type == pa.string():
            column = replace(column, dtype=np.dtype(np.float64))
        columns[name] = replace(column, is_index=name == _UNNAMED_INDEX)
    return Shard(str(files[index]), shard.n_rows, columns)


def _remedy(cell: str) -> str:
    if re.fullmatch(r"\s*[-+]?\d*,\d+([eE][-+]?\d+)?\s*", cell):
        return f"For a decimal comma, pass {option('decimal', ',')}"
    return f"Correct it, pass {option('skip_rows')} for title rows, or name the column in {option('keep')}"


def _convert(files: FileSet, dialect: Dialect, folder: str) -> list[_Parsed]:
    settings: dict[str, Any] = {"memory_limit": "1GB", "threads": min(4, os.cpu_count() or 1)}
    settings |= {"temp_directory": f"{folder}/.spill", "autoinstall_known_extensions": False}
    parsed = []
    with duckdb.connect(config=settings) as connection:
        for index, size in enumerate(files.sizes.tolist()):
            text = _decoded(files[index], size, dialect, f"{folder}/.text")
            with _parsing(text):
                parsed.append(_write_arrow(connection, text, dialect, f"{folder}/{index}.arrow"))
    os.remove(f"{folder}/.text")
    if len({each.has_header for each in parsed}) > 1:
        raise InputError(f"some files of {files} begin with a header and some do not")
    return parsed


def _decoded(file: Location, size: int, dialect: Dialect, path: str) -> _Text:
    with (
        blaming(file),
        decoding(),
        file.open(size, _READ_AHEAD_BYTES) as stream,
        compr[infer_compression(file.name)](stream, mode="rb") as content,
        open(path, "w", encoding="utf-8", newline="") as target,
    ):
        try:
            source = io.TextIOWrapper(content, dialect.encoding or "utf-8-sig")
            numbered = itertools.islice(enumerate(iter(source.readline, "")), dialect.skip_rows, None)
            filled = itertools.dropwhile(lambda line: not line[1].strip(_DELIMITERS + '\n"'), numbered)
            numbers, head = zip(*list(itertools.islice(filled, _HEAD_LINES)) or [(0, "")], strict=True)
            if "\0" in head[0]:
                raise UnicodeError("it has NUL characters, as UTF-16 has")
            target.writelines("\n" if line.isspace() else line for line in itertools.chain(head, source))
            source.detach()
        except (UnicodeError, LookupError) as error:
            raise InputError(
                f"{file} is not text in {dialect.encoding or 'UTF-8'} ({error}); "
                f"name its encoding with {option('encoding')}, such as cp1252 or utf-16"
            ) from None
        if not head[0]:
            raise InputError(f"{file} has no rows")
        delimiter = (dialect.delimiter or _delimiter(head)).replace("\\t", "\t")
        if len(delimiter) != 1:
            raise InputError(f"the delimiter must be one character, not {delimiter!r}")
        first = next(csv.reader(head, delimiter=delimiter, skipinitialspace=delimiter != " "))
    is_spaced = head[0].count(f"{delimiter} ") >= len(first) - 1 > 0
    return _Text(str(file), path, delimiter, [cell.strip() for cell in first], numbers[0], is_spaced)


def _delimiter(lines: Sequence[str]) -> str:
    """The first that cuts all lines into the same number of cells or, failing that, most of them."""
    shares = {}
    for delimiter in _DELIMITERS:
        counts = Counter(
            len(row) for row in csv.reader(lines, delimiter=delimiter) if any(map(str.strip, row))
        )
        usual, n_lines = counts.most_common(1)[0]
        shares[delimiter] = n_lines / counts.total() * (usual > 1) * (0.5 if delimiter == " " else 1)
    return max(shares, key=shares.__getitem__) if any(shares.values()) else "\t"


@contextmanager
def _parsing(text: _Text) -> Iterator[None]:
    try:
        yield
    except (duckdb.Error, OSError) as error:
        line = re.search(r"on Line: (\d+)", str(error))
        if line is None:
            raise InputError(
                f"{text.subject} cannot be read as delimited text: {str(error).splitlines()[0]}"
            ) from None
        raise InputError(
            f"line {int(line[1]) + text.n_skipped} of {text.subject} has a stray quote, or not the "
            f"{len(text.first)} cell(s) of the first row with {text.delimiter!r} between them. "
            f"Correct it, or pass {option('skip_rows')} for title rows, or {option('delimiter')}"
        ) from None


def _number(cell: str, dialect: Dialect) -> str:
    """SQL. With a decimal comma, a point may group thousands, so it makes a cell text."""
    plain = f"translate({cell}, ',.', '.,')" if dialect.decimal == "," else cell
    return f"TRY_CAST({plain} AS DOUBLE)"


def _kind(cell: str, dialect: Dialect) -> str:
    return f"""CASE
        WHEN isfinite({_number(cell, dialect)}) AND NOT contains({cell}, '_') THEN CASE
            WHEN contains({cell}, '{"," if dialect.decimal == "," else "."}') THEN {_FRACTION}
            WHEN regexp_full_match({cell}, ' *[-+]?(0|[1-9][0-9]{{0,17}}) *') THEN {_WHOLE}
            WHEN regexp_full_match({cell}, ' *[0-9]+ *') THEN {_DIGITS} ELSE {_FRACTION} END
        WHEN {cell} IS NULL OR lower(trim({cell})) IN {_MISSING} THEN 0
        WHEN {_number(cell, dialect)} IS NOT NULL AND NOT contains({cell}, '_') THEN {_FRACTION}
        WHEN lower(trim({cell})) IN ('true', 'false') THEN {_BOOLEAN} ELSE {_TEXT} END"""


def _value(cell: str, kind: int, dialect: Dialect, is_spaced: bool) -> str:
    if kind == _BOOLEAN:
        return f"TRY_CAST(trim({cell}) AS BOOLEAN)"
    if kind & (_TEXT | _BOOLEAN):
        return f"ltrim({cell})" if is_spaced else cell
    if kind & _DIGITS and not kind & _FRACTION:
        return f"CASE WHEN {_number(cell, dialect)} IS NOT NULL THEN trim({cell}) END"
    return f"TRY_CAST({cell} AS BIGINT)" if kind == _WHOLE else _number(cell, dialect)


def _rows(connection: duckdb.DuckDBPyConnection, text: _Text, has_header: bool) -> duckdb.DuckDBPyRelation:
    """The rows that are not empty, as text in the columns c0, c1 and so on."""
    cells = [f"c{at}" for at in range(len(text.first))]
    form: dict[str, Any] = {
        "delimiter": text.delimiter,
        "quotechar": '"',
        "escapechar": '"',
        "header": has_header,
    }
    rows = connection.read_csv(text.path, auto_detect=False, columns=dict.fromkeys(cells, "VARCHAR"), **form)
    filled = ", ".join(f"nullif(trim({cell}), '')" for cell in cells)
    return rows.filter(f"coalesce({filled}) IS NOT NULL")


def _write_arrow(connection: duckdb.DuckDBPyConnection, text: _Text, dialect: Dialect, path: str) -> _Parsed:
    """A column's type follows from all of its cells, so the text is parsed once to learn the types."""
    rows = _rows(connection, text, has_header=True)
    gathered = ", ".join(f"coalesce(bit_or({_kind(cell, dialect)}), 0)" for cell in rows.columns)
    kinds = list(rows.aggregate(gathered).fetchall()[0])
    query = f"SELECT {_kind('cell', dialect)}, {_number('cell', dialect)} FROM unnest(?::VARCHAR[]) t(cell)"
    top = connection.execute(query, [text.first]).fetchall()
    has_header = _is_header(text, top, kinds) if dialect.header is None else dialect.header
    if has_header:
        names = _names(text, kinds)
    else:
        rows, kinds = (
            _rows(connection, text, False),
            [kind | own for kind, (own, _) in zip(kinds, top, strict=True)],
        )
        names = [f"column{at}" if kind else "" for at, kind in enumerate(kinds)]
    used = [column for column in zip(names, rows.columns, kinds, strict=True) if column[0]]
    if not used:
        raise InputError(f"{text.subject} has no values")
    text_cells = {}
    if odd := {name: cell for name, cell, kind in used if kind > _BOOLEAN}:
        examples = (
            f"any_value(if({_kind(cell, dialect)} >= {_BOOLEAN}, left({cell}, 60), NULL))"
            for cell in odd.values()
        )
        text_cells = dict(zip(odd, rows.aggregate(", ".join(examples)).fetchall()[0], strict=True))
    values = rows.project(", ".join(_value(cell, kind, dialect, text.is_spaced) for _, cell, kind in used))
    batches = values.to_arrow_reader(max(1, _BATCH_VALUES // len(used)))
    schema = pa.schema([(name, kind) for (name, _, _), kind in zip(used, batches.schema.types, strict=True)])
    with pa.ipc.new_file(path, schema) as writer:
        for batch in batches:
            writer.write_batch(batch.rename_columns(schema.names))
    return _Parsed(has_header, {name: kind for name, _, kind in used}, text_cells)


def _is_header(text: _Text, top: list[tuple[int, float]], kinds: list[int]) -> bool:
    """Text above a column of numbers is a name, and a number there is data, unless it looks like a label."""
    if not any(kinds):  # a row by itself
        return any(kind == _TEXT for kind, _ in top)
    above = [own for own, kind in zip(top, kinds, strict=True) if own[0] and 0 < kind < _TEXT]
    numbers = [number for kind, number in above if kind < _BOOLEAN]
    has_text = any(kind == _TEXT for kind, _ in above)
    if not numbers:
        return has_text or not above
    are_whole = not any(kind == _FRACTION for kind, _ in above)
    is_unlike = [kind >= _TEXT or bool(kind & _FRACTION) for kind in kinds]  # the rows below
    if are_whole and numbers == list(range(len(numbers))) and (not text.first[0] or all(is_unlike)):
        return True  # as pandas writes columns that have no names
    counts_up = are_whole and len(numbers) > 2 and (np.diff(numbers) > 0).all()  # as years or wavelengths do
    if has_text or (counts_up and any(is_unlike)):
        raise InputError(
            f"{text.about_first_row()} may be names or data; "
            f"say which with {option('header', True)} or {option('header', False)}"
        )
    return False


def _names(text: _Text, kinds: list[int]) -> list[str]:
    """pandas and R leave the name of the index blank. A column with neither a name nor a value gets none."""
    if any(kind and not name for name, kind in zip(text.first[1:], kinds[1:], strict=True)):
        raise InputError(
            f"{text.about_first_row()} does not name every column; for a title, pass {option('skip_rows')}"
        )
    return [name or (_UNNAMED_INDEX if kind else "") for name, kind in zip(text.first, kinds, strict=True)]
