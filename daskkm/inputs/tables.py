"""One way in for every table: which columns are its features, weights, ids and kept columns."""

from __future__ import annotations

import re
import warnings
from collections.abc import Sequence
from typing import Protocol

from daskkm.errors import InputError, StoreError
from daskkm.inputs.columns import Column
from daskkm.inputs.nodata import common_mark
from daskkm.inputs.opened import (
    ID_NAMES,
    ColumnReader,
    OpenedInput,
    Selection,
    Values,
    check_known,
    check_table_shape,
    listed,
)

_VECTOR_NAME = re.compile(
    r"(?<![a-z])(emb(?![a-z])|embed|(vec|vectors?|features)$)(?!.*(model|name|version|_id)$)", re.I
)


class TableInput(Protocol):
    """Parquet files or a data frame. ``str`` of it names it in messages."""

    columns: list[Column]
    is_stored: bool  # files hold more than features, so their defaults are stricter than a frame's

    def values(self, columns: Sequence[Column], role: str) -> Values:
        """The columns as rows of "features", or one of them as "weights" or "ids"."""

    def readers(self, columns: Sequence[Column]) -> Sequence[ColumnReader]: ...


def open_table(table: TableInput, selection: Selection) -> OpenedInput:
    selection.allow("Parquet" if table.is_stored else str(table), "columns")
    names = tuple(column.name for column in table.columns)
    id_name = selection.ids or (_default_ids(table) if table.is_stored and not selection.per_row else None)
    features = _choose_features(table, selection, id_name)
    is_sliced = selection.column_slice is not None and not any(column.is_list for column in features)
    if is_sliced:
        features = _sliced(table, features, selection.column_slice or slice(None))
    if not features:
        check_table_shape((1, 0), str(table))
    values = table.values(features, selection.per_row or "features")
    if not selection.per_row:
        check_table_shape(values.shape, str(table))
    weights = ids = None
    if selection.weights in names:
        weights = table.values(_find(table, [selection.weights]), "weights")
    id_column = _find(table, [id_name]) if id_name in names else []
    if id_column:
        try:
            ids = table.values(id_column, "ids")
        except InputError as error:
            if selection.ids or isinstance(error, StoreError):
                raise
            warnings.warn(f"the labels get no ids: {error}", UserWarning, stacklevel=1)
    kept = _find(table, selection.keep)
    for column in (*id_column, *kept):
        if column.raw_form:
            warnings.warn(f"column {column.name!r} of {table} holds {column.raw_form}", stacklevel=1)
    id_column = features if selection.per_row else id_column
    chosen, has_vectors = [each.name for each in features], any(each.is_list for each in features)
    dtypes = {each.dtype for each in features if each.dtype is not None and len(features) > 1}
    dtypes |= getattr(values, "stored_dtypes", set())  # shards may differ
    return OpenedInput(
        values,
        str(table) if table.is_stored else str(table).removeprefix("the "),
        weights=weights,
        ids=ids,
        id_type=id_column[0].type if id_column and _outranks_numpy(id_column[0], table) else None,
        kept=tuple(table.readers(kept)) if kept else (),
        feature_names=None if has_vectors else tuple(chosen),
        feature_coords={"column" if len(chosen) > 1 else "vector column": chosen} if has_vectors else None,
        nodata=common_mark(selection.nodata, dtypes, values.dtype, "columns"),
        names=names,
        is_sliced=is_sliced,
    )


def _sliced(table: TableInput, features: list[Column], positions: slice) -> list[Column]:
    """Positions count features. Someone who counts all columns, as ``iloc`` does, may mean others."""
    by_column = _outermost([each for each in table.columns if not each.is_index])[positions]
    known = set(map(id, features))
    usable = [each for each in by_column if id(each) in known]
    is_leading = not positions.start and (positions.stop or 0) >= 0  # the first so many features
    if usable and usable != features[positions] and not (is_leading and usable != by_column):
        warnings.warn(
            f"the slice does not count the ids, weights and kept columns of {table}, so it takes "
            f"{_listed(features[positions])}; name the columns to be sure",
            stacklevel=1,
        )
    return features[positions]


def _outranks_numpy(column: Column, table: TableInput) -> bool:
    """Whether ids would lose their time zone, or in a frame turn from UUIDs to bytes."""
    is_uuid = getattr(column.type, "extension_name", None) == "arrow.uuid" and not table.is_stored
    return is_uuid or getattr(column.type, "tz", None) is not None


def _find(table: TableInput, names: Sequence[str]) -> list[Column]:
    found: dict[str, list[Column]] = {}
    for column in table.columns:
        found.setdefault(column.name, []).append(column)
    check_known(names, found, "column", str(table))
    chosen = []
    for name in names:
        # A column called "a.b" comes before the field b of a, and a column before an index.
        rank = min((len(column.path), column.is_index) for column in found[name])
        first, *others = (column for column in found[name] if (len(column.path), column.is_index) == rank)
        if others:
            raise InputError(f"{table} has several columns called {name!r}")
        chosen.append(first)
    return chosen


def _default_ids(table: TableInput) -> str | None:
    """A column of numbers or text called id, or else a named pandas index."""
    index = [column.name for column in table.columns if column.is_index]
    named_index = [name for name in index if len(index) == 1 and not name.startswith("__")]
    usable = {
        column.name
        for column in table.columns
        if column.dtype is not None and column.dtype.kind not in "Mm" and not column.is_list
    }
    return next((name for name in (*ID_NAMES, *named_index) if name in usable), None)


def _choose_features(table: TableInput, selection: Selection, id_name: str | None) -> list[Column]:
    if selection.columns is not None:
        return _find(table, selection.columns)
    free = [
        each for each in table.columns if not each.is_index and each.name not in (selection.weights, id_name)
    ]
    others = [
        column
        for column in free
        if column.path[0] not in selection.keep and column.name not in selection.keep
    ]
    vectors = _outermost(
        [each for each in others if each.is_vector] or [each for each in free if each.is_vector]
    )
    fitted = selection.fitted_names
    if fitted and table.is_stored and selection.column_slice is None:
        known = {column.name for column in table.columns}
        return vectors if len(vectors) == 1 and not known.issuperset(fitted) else _find(table, fitted)
    if len(vectors) == 1:
        _warn_of_other_features(table, vectors[0], others)
        return vectors
    if vectors:
        raise InputError(f"{table} has several list columns: {_listed(vectors)}; choose with 'columns'")
    if not table.is_stored or selection.column_slice is not None:
        return _outermost(others)
    if selection.per_row:
        if len(others := _outermost(others)) != 1:
            raise InputError(
                f"{table} must have one column, to give a value for each row; it has {_listed(others)}"
            )
        return others
    return _lone_number(table, others)


def _warn_of_other_features(table: TableInput, chosen: Column, others: Sequence[Column]) -> None:
    """The one list of numbers may be tags or a box, and not the features."""
    if _VECTOR_NAME.search(chosen.name):
        return
    if unread := [each for each in others if not each.is_numeric and _VECTOR_NAME.search(each.name)]:
        doubt = f"{_listed(unread)} of {table} is no list of numbers"
    elif chosen not in others and any(each.is_numeric for each in others):
        doubt = f"the only list of numbers in {table} is a kept column"
    else:
        return
    warnings.warn(f"{doubt}, so {chosen.name!r} is clustered; choose with 'columns' to be sure", stacklevel=1)


def _lone_number(table: TableInput, columns: Sequence[Column]) -> list[Column]:
    numbers = [column for column in columns if column.is_numeric]
    if not numbers:
        raise InputError(
            f"{table} has no column of numbers or lists of numbers; it has {_listed(table.columns)}"
        )
    if len(numbers) > 1:
        raise InputError(f"{table} has several numeric columns: {_listed(numbers)}; choose with 'columns'")
    # Beside vectors in a form that cannot be read, a lone number is more likely their label.
    others = [column for column in columns if column not in numbers]
    if doubtful := [each for each in others if each.is_list or each.is_blank or each.dtype == object]:
        raise InputError(
            f"{table} has no list of numbers, and {_listed(doubtful)} cannot be features; "
            f"to cluster {numbers[0].name!r} alone, choose it with 'columns'"
        )
    return numbers


def _outermost(columns: Sequence[Column]) -> list[Column]:
    """The columns that are no field of a struct, if there are any."""
    return [column for column in columns if len(column.path) == 1] or list(columns)


def _listed(columns: Sequence[Column]) -> str:
    return listed(column.name for column in columns)
