"""Every default and refusal about which fields are read. Nothing here reads data.

Where a default is wanted there must be one candidate. Otherwise the error lists them.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from math import isfinite, prod

from daskkm.errors import InputError
from daskkm.inputs.catalog import FILE, ID_NAMES, SERIES, Catalog, Field
from daskkm.inputs.choice import Choice, Fitted, Request
from daskkm.inputs.messages import check_known, check_rows_shape, listed, option
from daskkm.inputs.values import is_numeric

FEATURE_DIMS = ("band", "channel", "feature")
_MAP_DIMS = ("x", "lon", "longitude")
_UNITS = {"array": "array", "arrays": "array", "bands": "band", "table": "column", "frame": "column"}
_OPTIONS = {
    "array": ("feature_dim",),
    "arrays": ("array", "variables", "feature_dim"),
    "bands": ("variables", "columns", "feature_dim"),
    "table": ("columns",),
    "frame": ("columns",),
}


def choose(catalog: Catalog, request: Request, fitted: Fitted | None = None) -> Choice:
    """What the request leaves open is as in the ``fitted`` model's choice, if this input has the same."""
    fitted = fitted or Fitted(Choice(), 0)
    _check_options(catalog, request)
    is_arrays, earlier = catalog.kind in ("array", "arrays"), fitted.choice
    choice = (_choose_arrays if is_arrays else _choose_columns)(catalog, request, fitted)
    _check_stand_in(catalog, earlier, choice)
    ids = _find_beside(catalog, request.ids, choice)
    if request.ids is None and request.wants_default_ids:
        ids = catalog.default_ids or (_default_ids(catalog, choice) if is_arrays else None)
        ids = ids or next(filter(None, (table.default_ids for table in catalog.tables)), None)
    keep = [_find_beside(catalog, name, choice) or name for name in _rejoined(request.keep, catalog.names)]
    known = (*catalog.names, FILE) if catalog.locations else catalog.names
    if keep and not catalog.names and keep != list(known):
        raise InputError(f"'keep' does not apply to {catalog.subject}, unless {option('metadata')} is given")
    check_known(keep, known, "column" if catalog.tables else _UNITS[catalog.kind], catalog.subject)
    nodata = earlier.nodata if request.nodata is None else request.nodata
    return replace(
        choice,
        nodata=nodata if nodata is not None and isfinite(nodata) else None,
        decode=earlier.decode if request.decode is None else request.decode,
        decimal=(request.dialect.decimal or earlier.decimal) if catalog.is_text else None,
        weights=_find_beside(catalog, request.weights, choice),
        ids=ids,
        keep=tuple(keep),
        absent=request.absent,
    )


def choose_per_row(catalog: Catalog) -> str:
    """The one field of an input that is given as the weights or ids of another."""
    if catalog.pinned is not None and (name := _find(catalog, catalog.pinned)) in catalog.fields:
        return name
    names = catalog.default or [each.name for each in _within(catalog, catalog.pinned) if each.role == "data"]
    if len(names) != 1:
        raise InputError(
            f"{catalog.subject} must have one {_UNITS[catalog.kind]}, to give a value for each row; it has "
            f"{listed(names)}. To name one column of a table, give the table as {option('metadata')}"
        )
    return names[0]


def _rejoined(names: Sequence[str], known: Collection[str]) -> list[str]:
    """A list that was split at its commas, with the known names that hold commas put together again."""
    whole = {tuple(re.split(r"\s*,\s*", name)): name for name in known if "," in name}
    found, rest = [], tuple(names)
    while rest:
        fitting = [parts for parts in whole if rest[: len(parts)] == parts and not {*parts} <= {*known}]
        parts = max(fitting, key=len, default=rest[:1])
        found.append(whole.get(parts, rest[0]))
        rest = rest[len(parts) :]
    return found


def _check_options(catalog: Catalog, request: Request) -> None:
    allowed: tuple[str, ...] = _OPTIONS[catalog.kind]
    allowed += ("columns",) * any(each.labels is not None for each in catalog.fields.values())
    for name in ("array", "columns", "variables", "feature_dim"):
        if getattr(request, name) is not None and name not in allowed:
            raise InputError(f"{name!r} does not apply to {catalog.subject}; it takes {listed(allowed)}")
    if request.array is not None and request.variables is not None:
        raise InputError("give 'array' or 'variables', not both")


def _replayed(catalog: Catalog, fitted: Fitted) -> tuple[str, ...] | None:
    """The fit's fields if this input has them, or else fields with the names of its features."""
    features = fitted.choice.features
    is_telling = fitted.choice.was_named or (len(features) == 1 and catalog.kind != "bands")
    for names in (features if is_telling else None, fitted.names):
        if names and all(name and name in catalog.fields for name in names):
            return names
    return None


def _check_stand_in(catalog: Catalog, earlier: Choice, choice: Choice) -> None:
    """No field of another name stands in for the one column or array that a fit was told to take."""
    found, remedy = catalog.fields[choice.features[0]], "array" if catalog.kind == "arrays" else "columns"
    is_default = not choice.was_named and (catalog.kind == "arrays" or found.is_list)
    is_nameless = not catalog.locations and list(catalog.fields) == [SERIES]
    was_told = earlier.was_named and len(earlier.features) == 1
    if is_default and not is_nameless and was_told and found.name not in earlier.features:
        raise InputError(
            f"the model was fitted on {listed(earlier.features)}, which {catalog.subject} does not have; "
            f"to take {found.name!r} in its place, name that with {option(remedy)}"
        )


def _choose_columns(catalog: Catalog, request: Request, fitted: Fitted) -> Choice:
    """For tables, and for rasters, whose bands are chosen as columns are."""
    fields, unit = catalog.fields, _UNITS[catalog.kind]
    check_known([request.feature_dim or "band"], ["band"], "dimension of features", catalog.subject)
    if named := request.variables or request.columns:
        check_known(names := _rejoined(named, fields), fields, unit, catalog.subject)
        return Choice(tuple(names), was_named=True)
    # A column called id is no feature, even if the rows are numbered.
    taken, cut = (request.weights, request.ids or catalog.default_ids), request.positions
    free = [each for each in fields.values() if each.role != "index" and each.name not in taken]
    kept = _rejoined(request.keep, fields)
    others = [each for each in free if each.name not in kept]
    columns = [each.name for each in others]
    replayed = _replayed(catalog, fitted) if cut is None else None
    # As in scikit-learn, a frame of the fit's columns in another order is refused.
    if replayed and (catalog.kind != "frame" or catalog.is_text or sorted(replayed) != sorted(columns)):
        return Choice(replayed, was_named=True)
    vectors = [*filter(_is_vector, others)] or [*filter(_is_vector, free)]
    if len(vectors) > 1:
        raise _several(catalog, "columns of vectors", vectors, option("columns"))
    if vectors:
        return Choice((vectors[0].name,), positions=cut)
    if catalog.kind == "bands":
        if catalog.default is None:
            remedy = f"{option('variables')}, since one is marked as alpha and does not look like a mask"
            raise _several(catalog, "bands", others, remedy)
        columns = list(catalog.default)
    elif catalog.kind == "table" and cut is None:
        check_known(fitted.names or (), fields, unit, catalog.subject)
        if len(columns) > 1:  # text or bytes beside a number may be the vectors in another form
            raise _several(catalog, "columns", others, option("columns"))
    if len(columns) == 1 and fields[columns[0]].is_list:
        return Choice(tuple(columns), positions=cut)
    chosen = columns[cut or slice(None)]
    if any(fields[name].is_list for name in chosen):
        remedy = f"{option('columns')}; only lists of floats or of 8-bit integers are vectors by default"
        raise _several(catalog, "columns", [fields[name] for name in columns], remedy)
    check_rows_shape((1, len(chosen)), catalog.subject)
    return Choice(tuple(chosen), was_named=cut is not None)


def _is_vector(column: Field) -> bool:
    """A list of wider integers is more often tags, tokens or a box."""
    dtype = column.dtype
    return column.is_list and dtype is not None and (dtype.kind == "f" or dtype.str[1:] in ("i1", "u1"))


def _several(catalog: Catalog, what: str, candidates: Sequence[Field], remedy: str) -> InputError:
    names = listed(each.name for each in candidates)
    return InputError(f"{catalog.subject} has several {what}: {names}; choose with {remedy}")


def _choose_arrays(catalog: Catalog, request: Request, fitted: Fitted) -> Choice:
    names, was_named = _array_names(catalog, request, fitted)
    arrays = [catalog.fields[name] for name in names]
    are_features = request.variables is not None or names == fitted.names
    labels = request.columns
    if arrays[0].labels is None and labels:
        raise InputError(f"'columns' does not apply to {names[0]!r} of {catalog.subject}, except as a slice")
    if arrays[0].labels is not None and labels is None and request.positions is None:
        labels = fitted.names
    dim = request.feature_dim
    if dim is None and (earlier := fitted.choice.feature_dim) in arrays[0].dims:
        # That of an array without names says nothing of another array, unless the length agrees.
        dim = earlier if arrays[0].named_dims or arrays[0].sizes[earlier] == fitted.n_features else None
    dim = _feature_dim(catalog, arrays, dim, are_features)
    return Choice(names, was_named, dim, request.positions, labels=labels)


def _array_names(catalog: Catalog, request: Request, fitted: Fitted) -> tuple[tuple[str, ...], bool]:
    """The arrays that hold the features, and whether the user named them."""
    path = "/".join(part.strip("/") for part in (catalog.pinned, request.array) if part)
    if request.variables is not None:
        folder = f"{path}/" if path else ""
        names = [_find(catalog, folder + name) for name in _rejoined(request.variables, catalog.fields)]
        check_known(names, catalog.fields, "array", catalog.subject)
        return tuple(names), True
    is_pinned = bool(path) or catalog.pinned is not None
    if is_pinned and (name := _find(catalog, path)) in catalog.fields:
        return (name,), bool(path)
    if not (members := _within(catalog, path)):
        check_known([path] if path else [], catalog.fields, "array", catalog.subject)
        raise InputError(f"{catalog.subject} holds no array")
    if not path and (replayed := _replayed(catalog, fitted)):
        return replayed, True
    beside = {(name or "").strip("/") for name in (request.weights, request.ids, *request.keep)}
    free = [each for each in members if each.role == "data" and each.name not in beside]
    typed = (each for each in free if each.dtype is not None and is_numeric(each.dtype))
    candidates = [each for each in typed if len(each.shape) >= 2]
    if catalog.default is not None and not path:
        check_known(catalog.default, [each.name for each in candidates], "array", catalog.subject)
        return catalog.default, False
    banded = [each for each in candidates if _feature_dims(each, request.feature_dim)]
    candidates = banded if len(banded) == 1 else candidates or members
    if len(candidates) > 1:
        remedy = f"{option('array')}, or one for each feature with {option('variables')}"
        raise _several(catalog, "arrays", candidates, remedy)
    return (candidates[0].name,), bool(path)


def _within(catalog: Catalog, group: str | None) -> list[Field]:
    prefix = f"{group}/" if group else ""
    return [each for each in catalog.fields.values() if each.name.startswith(prefix)]


def _find(catalog: Catalog, name: str) -> str:
    """The array with this path, or else the one whose path ends so."""
    name = name.strip("/")
    found = [each for path, each in catalog.fields.items() if path.endswith(f"/{name}")]
    if name in catalog.fields or not found or _within(catalog, name):
        return name
    if len(found) > 1:
        raise _several(catalog, f"arrays called {name!r}", found, "the whole path")
    return found[0].name


def _find_beside(catalog: Catalog, name: str | None, choice: Choice) -> str | None:
    """The field of this name, which must not mean one in the features' group and another in the root."""
    if tables := [table for table in catalog.tables if name in table.fields]:
        if name in catalog.fields or len(tables) > 1:
            raise InputError(f"both {catalog.subject} and {tables[-1].subject} have {name!r}; rename one")
        return name
    if not name or catalog.kind not in ("array", "arrays"):
        return name if name in catalog.fields else None
    sibling = f"{choice.features[0].rpartition('/')[0]}/{name}"
    found = [path for path in (name.strip("/"), sibling) if path in catalog.fields]
    if len(found) > 1:
        raise InputError(f"{catalog.subject} holds both {'/' + found[0]!r} and {sibling!r}; name one in full")
    return found[0] if found else None


def _feature_dims(array: Field, wanted: str | None) -> list[str]:
    if wanted := wanted or array.feature_dim:
        return [dim for dim in array.dims if dim == wanted]
    return [dim for dim in array.dims if dim.lower().removesuffix("s") in FEATURE_DIMS]


def _feature_dim(catalog: Catalog, arrays: list[Field], wanted: str | None, are_features: bool) -> str | None:
    array = next((each for each in arrays if _feature_dims(each, wanted)), arrays[0])
    subject = f"{catalog.subject} ({array.name!r})" if array.name else catalog.subject
    check_known([wanted] if wanted else [], array.dims, "dimension", subject)
    found = _feature_dims(array, wanted)
    if not found and are_features:
        return None
    if len(array.shape) < 2:
        check_rows_shape(array.shape, subject)
    if len(found) == 1:
        return found[0]
    if len(array.shape) == 2 and not found and array.dims[1].lower() not in _MAP_DIMS:
        return array.dims[1]
    raise InputError(
        f"{subject} has shape {array.shape}, and is not plainly rows × features: "
        f"say with {option('feature_dim')} which of {listed(array.dims)} holds the features"
    )


def _default_ids(catalog: Catalog, choice: Choice) -> str | None:
    """An array called id with a value for each row: beside the features, or as one of their dimensions."""
    first = catalog.fields[choice.features[0]]
    folder, slash, _ = first.name.rpartition("/")
    shape = tuple(length for dim, length in first.sizes.items() if dim != choice.feature_dim)
    for name in [folder + slash + leaf for leaf in ID_NAMES] + [dim for dim in first.dims if dim in ID_NAMES]:
        found = catalog.fields.get(name)
        if found and name not in choice.features and prod(found.sizes.values()) == prod(shape):
            return name
    return None
