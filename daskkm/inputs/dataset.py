"""``open_data``: a format describes the input, ``choose`` chooses, and this module assembles."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from numbers import Integral, Real
from typing import Any

from daskkm.errors import InputError, StoreError
from daskkm.inputs.catalog import FILE, Catalog, Hints, Rows
from daskkm.inputs.choice import Choice, Dialect, Fitted, Request
from daskkm.inputs.choose import choose
from daskkm.inputs.messages import check_count, check_rows_shape, listed, option
from daskkm.inputs.opened import Apart, Dataset
from daskkm.inputs.paths import check_same_order, is_path, with_catalog
from daskkm.inputs.sources.base import ColumnReader, Values
from daskkm.inputs.sources.shards import FileNames, ShardSource
from daskkm.inputs.values import counted, with_features
from daskkm.protocols.rows import is_sparse

_ALTERNATIVES = {
    "decode": (True, False),
    "header": (True, False),
    "absent": ("fill", "omit"),
    "decimal": (".", ","),
}


def open_data(
    data: Any,
    *,
    array: str | None = None,
    columns: str | Sequence[str] | slice | None = None,
    feature_dim: str | None = None,
    variables: str | Sequence[str] | None = None,
    weights: Any = None,
    ids: Any = None,
    keep: str | Sequence[str] | None = None,
    metadata: Any = None,
    nodata: float | None = None,
    decode: bool | None = None,
    absent: str | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    header: bool | None = None,
    skip_rows: int | None = None,
    encoding: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    _fitted: Fitted | None = None,
) -> Dataset:
    """Open an input for ``KMeans``. Only its metadata is read, unless it is text or compressed as a whole.

    Parameters
    ----------
    data : path, glob, URL, list of those, or an array, frame or dataset of another library
        Several paths are shards, in the order given. docs/inputs.md lists the formats.
    array : str, optional
        The array to take from a file or group that holds several.
    columns : str, list of str or slice, optional
        The vector column, or the numeric columns, of a table. A slice takes features by position.
    feature_dim : str, optional
        The dimension of a cube that holds the features. By default band, channel or feature.
    variables : list of str, optional
        Arrays over the same dimensions, each of which is a feature.
    weights, ids : name, path or array, optional
        One value for each row. In stored data, a column or array called ``id`` or ``ids`` is the
        default for ``ids``, and ``ids=False`` numbers the rows instead.
    keep : str or list of str, optional
        Columns or arrays of the input, of any type, to carry into per-row output.
    metadata : path, list of paths or frame, optional
        A table whose rows lie beside the input's. ``weights``, ``ids`` and ``keep`` may name its columns.
    nodata : float, optional
        A stored value that means "missing", beside any that the input declares.
    decode : bool, optional
        Whether to apply an array's scale, offset and no-data attributes. A file's apply by default.
    absent : {"fill", "omit"}, optional
        What rows in chunks that were never written are. By default they are refused.
    delimiter, decimal, header, skip_rows, encoding : optional
        For delimited text: its separator and decimal mark, whether its first row holds names, the lines above
        that row, and its encoding if that is not UTF-8.
    storage_options : dict, optional
        Passed to fsspec for a URL: credentials and endpoint, for example.

    Returns
    -------
    Dataset
    """
    if nodata is not None and not isinstance(nodata, Real):
        raise InputError(f"nodata must be a number, not {nodata!r}")
    given = {"decode": decode, "header": header, "absent": absent, "decimal": decimal}
    for name, (one, other) in _ALTERNATIVES.items():
        if given[name] not in (None, one, other):
            raise InputError(f"{name} must be {one!r}, {other!r} or None, not {given[name]!r}")
    request = Request(
        array=array,
        columns=None if isinstance(columns, slice) else _names(columns, "columns"),
        positions=_checked_slice(columns) if isinstance(columns, slice) else None,
        variables=_names(variables, "variables"),
        feature_dim=feature_dim,
        keep=() if keep is None or not len(keep) else _names(keep, "keep") or (),
        nodata=None if nodata is None else float(nodata),
        decode=decode,
        absent=absent,
        dialect=Dialect(delimiter, decimal, header, skip_rows, encoding),
    )
    apart = Apart(weights, None if ids is False else ids, storage_options, request.dialect)
    if isinstance(data, Dataset):
        if request != Request() or metadata is not None:
            raise InputError("only 'weights' and 'ids' apply to an opened dataset")
        return (data if _fitted is None else data.like(_fitted)).with_apart(apart)
    request = replace(
        request,
        weights=weights if isinstance(weights, str) else None,
        ids=str(ids) if isinstance(apart.ids, str | Integral) else None,  # a frame's columns may be numbered
        wants_default_ids=ids is None,
    )
    hints = _hints(request, _fitted)

    def assemble(catalog: Catalog) -> Dataset:
        if metadata is not None:
            catalog.tables += (with_catalog(metadata, hints, storage_options, lambda table: table),)
        return _assemble(catalog, request, apart, _fitted)

    return with_catalog(data, hints, storage_options, assemble)


def _hints(request: Request, fitted: Fitted | None) -> Hints:
    features = (request.array,) if request.array else request.variables or request.columns
    dialect = request.dialect
    if fitted is not None:
        features = features or (*fitted.choice.features, *(fitted.names or ()))
        dialect = dialect._replace(decimal=dialect.decimal or fitted.choice.decimal)
    beside = tuple(filter(None, (request.weights, request.ids, *request.keep)))
    return Hints(tuple(filter(None, features or ())), beside, request.ids, dialect=dialect)


def _assemble(catalog: Catalog, request: Request, apart: Apart, fitted: Fitted | None) -> Dataset:
    every = (catalog, *catalog.tables)
    _check_options(every, request, apart)
    if any(each.is_text for each in every):  # the options for text are then not for weights or ids
        apart = apart._replace(dialect=Dialect())
    choice = choose(catalog, request, fitted)
    rows = catalog.open_features(choice)
    for table in catalog.tables:
        check_count(f"rows in {table.subject}", table.count_rows(), counted(rows.values).shape[0])
        check_same_order(catalog.locations, table.locations, "metadata")
    kept = tuple(_open_kept(catalog, choice, rows.values))
    if choice.positions is None and fitted is not None and rows.values.shape[1] > fitted.n_features:
        choice = replace(choice, positions=fitted.choice.positions)
    dataset = Dataset(
        **vars(rows if choice.positions is None else _cut(rows, choice.positions)),
        choice=choice,
        kept=kept,
        index=catalog.index,
        locations=tuple(location for each in every for location in each.locations),
        shards=catalog.locations,
        field_names=catalog.names,
    )
    if dataset.nodata == 0 and is_sparse(dataset.values):
        raise InputError(
            "nodata cannot be 0 for sparse rows: it would omit every row that is not full. "
            "To set a model's nodata aside, give NaN as nodata"
        )
    if choice.weights is not None:
        weights = catalog.owner(choice.weights).open_per_row(choice.weights, "weights", choice)
        dataset, apart = replace(dataset, weights=weights.values), apart._replace(weights=None)
    if choice.ids is not None:
        ids = _open_ids(catalog.owner(choice.ids), choice.ids, choice, request.wants_default_ids)
        dataset, apart = replace(dataset, ids=ids.values, id_type=ids.id_type), apart._replace(ids=None)

    def reopen(model: Fitted) -> Dataset | None:
        """None if the model's choice would change nothing."""
        wanted = choose(catalog, request, model)
        is_same = choice == replace(wanted, was_named=choice.was_named, labels=choice.labels)
        is_same &= wanted.labels in (choice.labels, dataset.feature_names)
        is_same &= dataset.n_features == model.n_features
        return None if is_same else _assemble(catalog, request, apart, model)

    return replace(dataset, reopen=reopen).with_apart(apart)


def _check_options(catalogs: Sequence[Catalog], request: Request, apart: Apart) -> None:
    given = [name for name, value in request.dialect._asdict().items() if value is not None]
    if given and not any(each.is_text for each in catalogs) and not any(map(is_path, apart[:2])):
        raise InputError(f"{listed(given)} is for delimited text, which {catalogs[0].subject} is not")
    if isinstance(number := apart.weights, Integral) and str(number) in catalogs[0].fields:
        remedy = f"pass weights='{number}' or weights={number}.0"
        raise InputError(f"weights={number} may be a column or one weight for all rows; {remedy}")


def _cut(rows: Rows, cut: slice) -> Rows:
    check_rows_shape((1, len(range(rows.values.shape[1])[cut])), f"the slice of {rows.description}")
    names, coords = (labels and labels[cut] for labels in (rows.feature_names, rows.feature_coords))
    return replace(rows, values=with_features(rows.values, cut), feature_names=names, feature_coords=coords)


def _open_kept(catalog: Catalog, choice: Choice, values: Values) -> Iterator[ColumnReader]:
    for owner, names in groupby(choice.keep, lambda name: name in catalog.names and catalog.owner(name)):
        if owner:
            yield from owner.open_kept(list(names), choice)
        else:
            from daskkm.inputs.row_columns import ArrayColumn  # Arrow is slow to load

            one = FileNames([catalog.subject], values.shape[:1])
            yield ArrayColumn(FILE, values.file_names() if isinstance(values, ShardSource) else one)


def _open_ids(catalog: Catalog, name: str, choice: Choice, is_default: bool) -> Rows:
    try:
        return catalog.open_per_row(name, "ids", choice)
    except InputError as error:
        if not is_default or isinstance(error, StoreError):
            raise
        remedy = f"name other ids with {option('ids')}, or number the rows with {option('ids', False)}"
        raise InputError(f"{name!r} cannot be the ids: {error}; {remedy}") from None


def _checked_slice(columns: slice) -> slice:
    parts = (columns.start, columns.stop, columns.step)
    if not all(isinstance(part, Integral | None) for part in parts) or columns.step == 0:
        raise InputError(f"a slice of columns takes positions, such as slice(30), not {columns}")
    return slice(*(None if part is None else int(part) for part in parts))


def _names(names: str | Sequence[str] | None, option: str) -> tuple[str, ...] | None:
    if names is None:
        return None
    if not len(names):
        raise InputError(f"'{option}' names nothing")
    return (names,) if isinstance(names, str) else tuple(map(str, names))
