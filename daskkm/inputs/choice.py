"""What the user asked for, what was chosen, and how a model holds later inputs to its features."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from daskkm.errors import InputError

_WORD = re.compile(r"(?<!\S)[^\W\d]\S*")
_SAVED: dict[str, Callable[[Any], Any]] = {
    "features": lambda names: tuple(map(str, names)),
    "was_named": bool,
    "feature_dim": str,
    "positions": lambda cut: slice(*(part and int(part) for part in cut)),
    "nodata": float,
    "decode": bool,
    "decimal": str,
}


class Dialect(NamedTuple):
    """What the user says of delimited text. None is for the reader to find out."""

    delimiter: str | None = None
    decimal: str | None = None
    header: bool | None = None
    skip_rows: int | None = None
    encoding: str | None = None


@dataclass(frozen=True)
class Request:
    """The options of ``open_data`` that choose among an input's fields."""

    array: str | None = None
    columns: tuple[str, ...] | None = None
    positions: slice | None = None
    variables: tuple[str, ...] | None = None
    feature_dim: str | None = None
    weights: str | None = None  # a name that no field has is left to be tried as a path
    ids: str | None = None
    wants_default_ids: bool = True
    keep: tuple[str, ...] = ()
    nodata: float | None = None
    decode: bool | None = None
    absent: str | None = None
    dialect: Dialect = Dialect()  # noqa: RUF009 (it is immutable)


@dataclass(frozen=True)
class Choice:
    """The fields that an input is read from, with no default left open."""

    features: tuple[str, ...] = ()
    was_named: bool = False  # by the user, and not by default
    feature_dim: str | None = None  # None if each field is one feature, or a column
    positions: slice | None = None
    nodata: float | None = None
    decode: bool | None = None
    decimal: str | None = None  # the mark, in delimited text
    # The rest concerns one input only, so a model does not keep it.
    labels: tuple[str, ...] | None = None  # the genes, say, to take from a matrix
    weights: str | None = None
    ids: str | None = None
    keep: tuple[str, ...] = ()
    absent: str | None = None

    def to_json(self) -> dict[str, Any]:
        cut = self.positions
        saved = {name: getattr(self, name) for name in _SAVED if name != "decimal" or self.decimal}
        return saved | {"features": list(self.features), "positions": cut and [cut.start, cut.stop, cut.step]}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Choice:
        return cls(
            **{name: read(saved[name]) for name, read in _SAVED.items() if saved.get(name) is not None}
        )


class Fitted(NamedTuple):
    """What a model knows of the input that it was fitted on."""

    choice: Choice
    n_features: int
    names: tuple[str, ...] | None = None
    coordinates: tuple[str, ...] | None = None


def check_same_features(fitted: Fitted, found: Fitted) -> None:
    """Refuse other names, and the same labels in another order. Other coordinates pass."""
    if found.n_features != fitted.n_features:  # in scikit-learn's words, here and below
        raise InputError(
            f"X has {found.n_features} features, "
            f"but KMeans is expecting {fitted.n_features} features as input"
        )
    if found.names and fitted.names and (difference := _difference(found.names, fitted.names, "feature")):
        raise InputError(
            "The feature names should match those that were passed during fit, "
            f"in the same order: {difference}"
        )
    for own, expected, unit in (
        (found.names or found.coordinates, fitted.names or fitted.coordinates, "feature"),
        (found.coordinates, fitted.coordinates, "feature"),
        (None if found.names else found.choice.features, fitted.choice.features, "column or variable"),
    ):
        if own and expected and len(own) == len(expected) and own != expected and _have_moved(own, expected):
            raise InputError(
                f"the features must be in the order of the fit: {_difference(own, expected, unit)}"
            )


def _have_moved(found: Sequence[str], expected: Sequence[str]) -> bool:
    """A label such as "rain 2024-01-01" has a name in it, which must keep its place with new dates too."""
    if Counter(found) == Counter(expected):
        return True
    own, other = ([" ".join(_WORD.findall(label)) for label in labels] for labels in (found, expected))
    known = set(other) - {""}
    return any(name != wanted and name in known for name, wanted in zip(own, other, strict=True))


def _difference(found: Sequence[str], expected: Sequence[str], unit: str) -> str | None:
    pairs = enumerate(zip(found, expected, strict=True))
    return next(
        (f"{unit} {at} is {own!r}, not {other!r}" for at, (own, other) in pairs if own != other), None
    )
