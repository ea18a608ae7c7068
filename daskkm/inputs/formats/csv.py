"""Delimited text. DuckDB parses it once, into Arrow files in scratch, and the workers read those."""

from __future__ import annotations

import csv
import io
import itertools
import os
import re
from collections import Counter
from collections.abc import Sequence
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
from daskkm.inputs.catalog import ID_NAMES, Catalog, Hints
from daskkm.inputs.choice import Dialect
from daskkm.inputs.formats.arrow import ArrowTable
from daskkm.inputs.messages import option
from daskkm.inputs.tables import Shard, TableCatalog, with_hive_keys

_DELIMITERS = "\t;|, "  # the likelier to occur inside a cell, the later
_LINES = "\x1f"  # a delimiter that no text has, so that each line is one cell
_PLAIN_TEXT = re.compile(r"\.txt(\.\w+)?$", re.I)
_HEAD_LINES = 200
_BATCH_VALUES = 2**21
_READ_AHEAD_BYTES = 2**22
_MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none")
_INDEX = re.compile(r"Unnamed: \d+(\.\d+)*")  # as pandas names an index that it has read back
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?")
# What a cell is, as bits that are gathered over a column. Only text keeps the digits of 007 or of a long key.
_WHOLE, _FRACTION, _DIGITS, _BOOLEAN, _TEXT = 1, 2, 4, 8, 16


class _Recipe(NamedTuple):
    """All that the scratch copy depends on, apart from the files."""

    dialect: Dialect
    numeric_names: tuple[str, ...]  # of features that were asked for. A first row with these is a header.
    ids: str | None
    is_all_ids: bool

    def holds_ids(self, name: str) -> bool:
        return self.is_all_ids or name in (*ID_NAMES, self.ids) or bool(_INDEX.fullmatch(name))


class _Text(NamedTuple):
    """One file's rows as UTF-8, with what lay above them taken off."""

    subject: str
    path: str
    delimiter: str
    first: list[str]  # the cells of its first row
    n_skipped: int
    is_spaced: bool  # a space follows each delimiter

    def refusal(self, fault: str) -> InputError:
        first = self.delimiter.join(self.first)[:60]
        return InputError(f"the first row of {self.subject}, {first!r}, {fault}")


class _Parsed(NamedTuple):
    """The columns of one file, and for each that holds text, a cell that is no number."""

    has_header: bool
    kinds: dict[str, int]
    text_cells: dict[str, str]


def describe(files: FileSet, hints: Hints) -> Catalog:
    names = tuple(sorted(set(filter(_NUMBER.fullmatch, hints.features))))
    dialect = hints.dialect
    if hints.per_row and _PLAIN_TEXT.search(files[0].name):  # one value a line
        dialect = dialect._replace(delimiter=_LINES, header=bool(dialect.header))
    recipe = _Recipe(dialect, names, hints.ids, hints.per_row and hints.ids is not None)
    copy, parsed = scratch_copy(files, recipe, partial(_convert, files, recipe))
    table = ArrowTable(copy)
    table.shards = with_hive_keys([_as_text_file(files, parsed[each.number], each) for each in table.shards])
    catalog = TableCatalog(str(files), table)
    catalog.kind, catalog.is_text = "frame", True
    if not parsed[0].has_header:
        catalog.numbered = {name: name.removeprefix("column") for name in parsed[0].kinds}
    return catalog


def _as_text_file(files: FileSet, parsed: _Parsed, shard: Shard) -> Shard:
    columns = {}
    for name, column in shard.columns.items():
        if cell := parsed.text_cells.get(name):
            column = replace(column, text_cell=f": {cell}")
        elif parsed.kinds[name] & _DIGITS and column.type == pa.string():
            column = replace(column, dtype=np.dtype(np.float64))
        columns[name] = replace(column, is_index=bool(_INDEX.fullmatch(name)))
    return shard._replace(name=str(files[shard.number]), columns=columns)


def _remedy(cell: str, dialect: Dialect) -> str:
    if dialect.decimal == "," and re.search(r"\d\.\d", cell):
        return f"If the decimal mark is a point, pass {option('decimal', '.')}"
    if re.fullmatch(r"\s*[-+]?\d*,\d+([eE][-+]?\d+)?\s*", cell):
        return f"For a decimal comma, pass {option('decimal', ',')}"
    if cell.lstrip().startswith("["):
        return "Vectors in one cell are not read; give each feature a column, or save the table as Parquet"
    return f"Correct it, pass {option('skip_rows')} for title rows, or name the column in {option('keep')}"


def _convert(files: FileSet, recipe: _Recipe, folder: str) -> list[_Parsed]:
    settings: dict[str, Any] = {"memory_limit": "1GB", "threads": min(4, os.cpu_count() or 1)}
    settings |= {"temp_directory": f"{folder}/.spill", "autoinstall_known_extensions": False}
    parsed = []
    with duckdb.connect(config=settings) as connection:
        for index, size in enumerate(files.sizes.tolist()):
            text = _decoded(files[index], size, recipe.dialect, f"{folder}/.text")
            try:
                parsed.append(_write_arrow(connection, text, recipe, f"{folder}/{index}.arrow"))
            except (duckdb.Error, OSError) as error:
                raise _parse_error(text, error) from None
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
            source = io.TextIOWrapper(content, dialect.encoding or "utf-8")
            lines = itertools.chain([source.readline().removeprefix("\ufeff")], source)
            numbered = itertools.islice(enumerate(lines), dialect.skip_rows, None)
            filled = itertools.dropwhile(lambda line: not line[1].strip(_DELIMITERS + '\n"'), numbered)
            numbers, head = zip(*list(itertools.islice(filled, _HEAD_LINES)) or [(0, "")], strict=True)
            if "\0" in head[0]:
                raise UnicodeError("it has NUL characters, as UTF-16 has")
            delimiter = (dialect.delimiter or _delimiter(head, dialect)).replace("\\t", "\t")
            if delimiter == " ":
                head, lines = tuple(map(_unpadded, head)), itertools.chain(map(_unpadded, lines))
            target.writelines("\n" if line.isspace() else line for line in itertools.chain(head, lines))
            source.detach()
        except (UnicodeError, LookupError) as error:
            raise InputError(
                f"{file} is not text in {dialect.encoding or 'UTF-8'} ({error}); "
                f"name its encoding with {option('encoding')}, such as cp1252 or utf-16"
            ) from None
        if not head[0]:
            raise InputError(f"{file} has no rows")
        if len(delimiter) != 1:
            raise InputError(f"the delimiter must be one character, not {delimiter!r}")
        first = next(csv.reader(head, delimiter=delimiter, skipinitialspace=delimiter != " "))
    is_spaced = head[0].count(f"{delimiter} ") >= len(first) - 1 > 0
    return _Text(str(file), path, delimiter, [cell.strip() for cell in first], numbers[0], is_spaced)


def _unpadded(line: str) -> str:
    """Columns may be aligned by runs of spaces. Those in quotes belong to a cell."""
    parts = line.split('"')
    parts[::2] = [re.sub("  +", " ", part) for part in parts[::2]]
    return '"'.join(parts).strip(" \n") + "\n"


def _delimiter(lines: Sequence[str], dialect: Dialect) -> str:
    """The first that cuts all lines into the same number of cells or, failing that, most of them."""
    shares = {}
    for delimiter in _DELIMITERS:
        is_space = delimiter == " "
        cut = csv.reader(map(_unpadded, lines) if is_space else lines, delimiter=delimiter)
        rows = [row for row in cut if any(map(str.strip, row))]
        usual, n_lines = Counter(map(len, rows)).most_common(1)[0] if rows else (0, 0)
        share = n_lines / len(rows) if usual > 1 else 0
        if is_space:  # it also parts words, so it counts only where most rows have numbers
            share *= 0.5 * (2 * sum(any(map(_NUMBER.fullmatch, row)) for row in rows) >= len(rows))
        elif delimiter == dialect.decimal and not any('"' in line for line in lines):
            share = 0  # numbers would need quotes
        shares[delimiter] = share
    return max(shares, key=shares.__getitem__) if any(shares.values()) else "\t"


def _parse_error(text: _Text, error: Exception) -> InputError:
    if not (line := re.search(r"on Line: (\d+)", str(error))):
        return InputError(f"{text.subject} cannot be read as delimited text: {str(error).splitlines()[0]}")
    return InputError(
        f"line {int(line[1]) + text.n_skipped} of {text.subject} has a stray quote, or not the "
        f"{len(text.first)} cell(s) of the first row with {text.delimiter!r} between them. "
        f"Correct it, or pass {option('skip_rows')} for title rows, or {option('delimiter')}"
    )


def _number(cell: str, dialect: Dialect) -> str:
    """SQL. With a decimal comma, a point may group thousands, so it makes a cell text."""
    plain = f"translate({cell}, ',.', '.,')" if dialect.decimal == "," else cell
    return f"TRY_CAST({plain} AS DOUBLE)"


def _kind(cell: str, dialect: Dialect) -> str:
    return f"""CASE
        WHEN isfinite({_number(cell, dialect)}) AND NOT contains({cell}, '_') THEN CASE
            WHEN contains({cell}, '{"," if dialect.decimal == "," else "."}') THEN {_FRACTION}
            WHEN TRY_CAST({cell} AS BIGINT)::VARCHAR = trim({cell}) THEN {_WHOLE}
            WHEN regexp_full_match({cell}, ' *[-+]?[0-9]+ *') THEN {_DIGITS} ELSE {_FRACTION} END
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
    quote = "" if text.delimiter == _LINES else '"'
    form: dict[str, Any] = {"sep": text.delimiter, "quotechar": quote, "escapechar": quote}
    types = dict.fromkeys(cells, "VARCHAR")
    rows = connection.read_csv(text.path, header=has_header, auto_detect=False, columns=types, **form)
    filled = ", ".join(f"nullif(trim({cell}), '')" for cell in cells)
    return rows.filter(f"coalesce({filled}) IS NOT NULL")


def _write_arrow(connection: duckdb.DuckDBPyConnection, text: _Text, recipe: _Recipe, path: str) -> _Parsed:
    """A column's type follows from all of its cells, so the text is parsed once to learn the types."""
    rows, dialect = _rows(connection, text, has_header=True), recipe.dialect
    gathered = ", ".join(f"coalesce(bit_or({_kind(cell, dialect)}), 0)" for cell in rows.columns)
    kinds = list(rows.aggregate(gathered).fetchall()[0])
    query = f"SELECT {_kind('cell', dialect)}, {_number('cell', dialect)} FROM unnest(?::VARCHAR[]) t(cell)"
    top = connection.execute(query, [text.first]).fetchall()
    has_header = dialect.header
    if has_header is None:
        below = rows.limit(_HEAD_LINES).project(", ".join(_number(cell, dialect) for cell in rows.columns))
        is_named = bool(recipe.numeric_names) and set(recipe.numeric_names) <= set(text.first)
        has_header = is_named or _is_header(text, top, kinds, np.array(below.fetchall(), float))
    if has_header:
        names = _names(text, kinds)
    else:
        rows = _rows(connection, text, has_header=False)
        kinds = [kind | own for kind, (own, _) in zip(kinds, top, strict=True)]
        names = [f"column{at}" if kind else "" for at, kind in enumerate(kinds)]
    kinds = [  # an id such as 2101.10000 keeps its digits
        _DIGITS if kind & _FRACTION and kind < _BOOLEAN and recipe.holds_ids(name) else kind
        for name, kind in zip(names, kinds, strict=True)
    ]
    used = [column for column in zip(names, rows.columns, kinds, strict=True) if column[0]]
    if not used:
        raise InputError(f"{text.subject} has no values")
    text_cells = {}
    if odd := {name: cell for name, cell, kind in used if kind > _BOOLEAN}:
        examples = (
            f"any_value(if({_kind(cell, dialect)} >= {_BOOLEAN}, left({cell}, 60), NULL))"
            for cell in odd.values()
        )
        found = zip(odd, rows.aggregate(", ".join(examples)).fetchall()[0], strict=True)
        text_cells = {name: f"{cell!r} is no number. {_remedy(cell, dialect)}" for name, cell in found}
    values = rows.project(", ".join(_value(cell, kind, dialect, text.is_spaced) for _, cell, kind in used))
    batches = values.to_arrow_reader(max(1, _BATCH_VALUES // len(used)))
    schema = pa.schema([(name, kind) for (name, _, _), kind in zip(used, batches.schema.types, strict=True)])
    with pa.ipc.new_file(path, schema) as writer:
        for batch in batches:
            writer.write_batch(batch.rename_columns(schema.names))
    return _Parsed(has_header, {name: kind for name, _, kind in used}, text_cells)


def _is_header(text: _Text, top: list[tuple[int, float]], kinds: list[int], below: np.ndarray) -> bool:
    """Text above a column of numbers is a name, and a number there is data, unless it looks like a label."""
    if not any(kinds):  # a row by itself
        return any(kind == _TEXT for kind, _ in top)
    above = {at: own for at, own in enumerate(top) if own[0] and 0 < kinds[at] < _TEXT}
    numbers = {at: number for at, (kind, number) in above.items() if kind < _BOOLEAN}
    has_text = any(kind == _TEXT for kind, _ in above.values())
    if not numbers:
        return has_text or not above
    first = np.array(list(numbers.values()))
    are_whole = not any(kind == _FRACTION for kind, _ in above.values())
    is_unlike = [kind >= _TEXT or bool(kind & _FRACTION) for kind in kinds]  # the rows below
    has_index = not text.first[0] and kinds[0] > 0 and (kinds[0] >= _TEXT or not np.isnan(below[:, 0]).any())
    counts = are_whole and np.array_equal(first, np.arange(len(first)))
    if counts and (has_index or (len(first) > 2 and all(is_unlike))):
        return True  # as pandas writes columns that have no names
    is_odd = are_whole and (any(is_unlike) if len(first) > 2 else all(is_unlike))
    are_labels = (counts or (is_odd and _are_ordered(first))) if len(first) > 1 else counts and is_odd
    if has_text or has_index or are_labels or _stands_out(first, below[:, list(numbers)]):
        remedy = f"{option('header', True)} or {option('header', False)}"
        raise text.refusal(f"may be names or data; say which with {remedy}")
    return False


def _are_ordered(rows: np.ndarray) -> np.ndarray | np.bool_:
    steps = np.diff(rows)
    return (steps > 0).all(axis=-1) | (steps < 0).all(axis=-1)


def _stands_out(first: np.ndarray, below: np.ndarray) -> bool:
    """Whether it runs as years or wavelengths do and the rows below do not, or lies far from them all.

    The least lengths keep a row of data from doing so by chance.
    """
    with np.errstate(all="ignore"):
        steps = np.diff(first)
        is_series = len(first) > 7 or (len(first) > 2 and np.allclose(steps, steps[0]))
        if is_series and _are_ordered(first) and _are_ordered(below).mean() < 0.5:
            return True
        low, high = np.fmin.reduce(below), np.fmax.reduce(below)
        return len(below) > 9 and bool(((first < 2 * low - high) | (first > 2 * high - low)).all())


def _names(text: _Text, kinds: list[int]) -> list[str]:
    """pandas and R leave the name of the index blank. A column with neither a name nor a value gets none."""
    if any(kind and not name for name, kind in zip(text.first[1:], kinds[1:], strict=True)):
        raise text.refusal(f"does not name every column; for a title, pass {option('skip_rows')}")
    index = next(name for at in itertools.count() if (name := f"Unnamed: {at}") not in text.first)
    return [name or (index if kind else "") for name, kind in zip(text.first, kinds, strict=True)]
