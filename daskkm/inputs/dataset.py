"""``open_data``: a format describes the input, ``choose`` chooses, and this module assembles."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from numbers import Integral, Real
from typing import Any

from daskkm.errors import InputError, StoreError
from daskkm.inputs.catalog import Catalog, Dialect, Hints, PerRow
from daskkm.inputs.choice import Choice, Fitted, Request
from daskkm.inputs.choose import choose
from daskkm.inputs.describe import with_catalog
from daskkm.inputs.messages import check_rows_shape, listed, option
from daskkm.inputs.opened import Dataset, check_count
from daskkm.inputs.paths import check_same_order
from daskkm.inputs.values import counted, with_features
from daskkm.protocols.rows import is_sparse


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
    for name, value, allowed in (
        ("decode", decode, (True, False)),
        ("header", header, (True, False)),
        ("absent", absent, ("fill", "omit")),
        ("decimal", decimal, (".", ",")),
    ):
        if value not in (None, *allowed):
            raise InputError(f"{name} must be {allowed[0]!r}, {allowed[1]!r} or None, not {value!r}")
    wants_ids, ids = ids is not False, None if ids is False else ids
    request = Request(
        array=array,
        columns=None if isinstance(columns, slice) else _names(columns, "columns"),
        positions=_checked_slice(columns) if isinstance(columns, slice) else None,
        variables=_names(variables, "variables"),
        feature_dim=feature_dim,
        weights=weights if isinstance(weights, str) else None,
        ids=str(ids) if isinstance(ids, str | Integral) else None,  # a frame's columns may be numbered
        wants_default_ids=wants_ids and ids is None,
        keep=() if keep is None or not len(keep) else _names(keep, "keep") or (),
        nodata=None if nodata is None else float(nodata),
        decode=decode,
        absent=absent,
    )
    dialect = Dialect(delimiter, decimal, header, skip_rows, encoding)
    if isinstance(data, Dataset):
        if (
            replace(request, weights=None, ids=None, wants_default_ids=True) != Request()
            or metadata is not None
            or dialect != Dialect()
        ):
            raise InputError("only 'weights' and 'ids' apply to an opened dataset")
        dataset = data if _fitted is None else data.like(_fitted)
        return dataset.with_apart("weights", weights, storage_options).with_apart("ids", ids, storage_options)
    return _Opening(data, metadata, weights, ids, request, dialect, storage_options).open(_fitted)


@dataclass(frozen=True)
class _Opening:
    """The arguments of ``open_data``."""

    data: Any
    metadata: Any
    weights: Any
    ids: Any
    request: Request
    dialect: Dialect
    storage_options: Mapping[str, Any] | None

    def open(self, fitted: Fitted | None) -> Dataset:
        request = self.request
        features = (request.array,) if request.array else request.variables or request.columns
        if features is None and fitted is not None:
            features = (*fitted.choice.features, *(fitted.names or ()))
        beside = tuple(name for name in (request.weights, request.ids, *request.keep) if name)
        hints = Hints(tuple(filter(None, features or ())), beside, request.ids, dialect=self.dialect)

        def assemble(catalog: Catalog) -> Dataset:
            if self.metadata is None:
                return self._assemble(fitted, catalog)
            return with_catalog(
                self.metadata, hints, self.storage_options, partial(self._assemble, fitted, catalog)
            )

        return with_catalog(self.data, hints, self.storage_options, assemble)

    def _assemble(self, fitted: Fitted | None, catalog: Catalog, metadata: Catalog | None = None) -> Dataset:
        shards = catalog.locations
        if metadata is not None:
            n_beside = metadata.n_rows
            check_same_order(shards, metadata.locations, "metadata")
            catalog.tables, catalog.locations = (
                (*catalog.tables, metadata),
                catalog.locations + metadata.locations,
            )
        self._check_options(catalog)
        choice = choose(catalog, self.request, fitted)
        dataset = replace(_with_features(catalog, choice, fitted), shards=shards)
        if metadata is not None:
            check_count(f"rows in {metadata.subject}", n_beside, counted(dataset.values).shape[0])
        if choice.weights is not None:
            weights = catalog.owner(choice.weights).open_per_row(choice.weights, "weights", choice)
            dataset = replace(dataset, weights=weights.values)
        if choice.ids is not None:
            ids = _open_ids(catalog.owner(choice.ids), choice.ids, choice, is_default=self.ids is None)
            dataset = replace(dataset, ids=ids.values, id_type=ids.arrow_type)
        runs = groupby(choice.keep, catalog.owner)
        kept = tuple(reader for owner, names in runs for reader in owner.open_kept(list(names), choice))
        dataset = replace(dataset, kept=kept, reopen=partial(self._reopen, catalog, dataset.features))
        dataset = dataset.with_apart(
            "weights", None if choice.weights else self.weights, self.storage_options
        )
        return dataset.with_apart("ids", None if choice.ids else self.ids, self.storage_options)

    def _check_options(self, catalog: Catalog) -> None:
        every = (catalog, *catalog.tables)
        given = [name for name, value in self.dialect._asdict().items() if value is not None]
        if given and not any(each.is_text for each in every):
            raise InputError(
                f"{listed(given)} is for delimited text, and does not apply to {catalog.subject}"
            )
        if catalog.tables and any(each.has_own_order for each in every):
            raise InputError(
                "a Dask frame with no fixed order cannot have or be metadata; persist() it first"
            )
        if isinstance(number := self.weights, Integral) and str(number) in catalog.fields:
            remedy = f"pass weights='{number}' or weights={number}.0"
            raise InputError(f"weights={number} may be a column or one weight for all rows; {remedy}")

    def _reopen(self, catalog: Catalog, own: Fitted, fitted: Fitted) -> Dataset | None:
        """None if the fit's choice would change nothing."""
        wanted = choose(catalog, self.request, fitted)
        is_same = own.choice == replace(wanted, was_named=own.choice.was_named, labels=own.choice.labels)
        if (
            is_same
            and wanted.labels in (own.choice.labels, own.names)
            and own.n_features == fitted.n_features
        ):
            return None
        return self.open(fitted)


def _with_features(catalog: Catalog, choice: Choice, fitted: Fitted | None) -> Dataset:
    features = catalog.open_features(choice)
    values, names, coordinates = features.values, features.names, features.coordinates
    if choice.positions is None and fitted is not None and values.shape[1] > fitted.n_features:
        choice = replace(choice, positions=fitted.choice.positions)
    if (cut := choice.positions) is not None:
        check_rows_shape((1, len(range(values.shape[1])[cut])), f"the slice of {features.description}")
        values = with_features(values, cut)
        names, coordinates = names and names[cut], coordinates and coordinates[cut]
    if features.nodata == 0 and is_sparse(values):
        raise InputError(
            "nodata cannot be 0 for sparse rows: it would omit every row that is not full. "
            "To set a model's nodata aside, give NaN as nodata"
        )
    return Dataset(
        values,
        features.description,
        choice,
        names,
        coordinates,
        features.nodata,
        features.absent,
        place=features.cube,
        keeps_shape=features.keeps_shape,
        index=catalog.index,
        locations=catalog.locations,
        field_names=catalog.names,
        has_own_order=catalog.has_own_order,
    )


def _open_ids(catalog: Catalog, name: str, choice: Choice, is_default: bool) -> PerRow:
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
