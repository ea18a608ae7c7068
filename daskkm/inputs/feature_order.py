"""The labels of features that have no names, and the check that they stand where they did in the fit."""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping
from itertools import product
from typing import TypeAlias

from daskkm.errors import InputError

FeatureLabels: TypeAlias = dict[str, list[str]]
"""By kind, one label for each feature, or for each column of a table that has vectors."""

# Other kinds may shift: a frame's columns do when one is dropped, and a file's bands when some are exported.
_FIXED_KINDS = ("variable", "coordinate", "band number", "name", "long_name")
_NUMBERINGS = ("band", "band number", "coordinate")  # band names that agree overrule these
_NEEDLESS_END = re.compile(r"\.0$| 00:00:00$")  # as pandas writes a whole number or a day


def labels_along(dim: str, own: list[str], others: FeatureLabels, long_name: object) -> FeatureLabels:
    """Those coordinates along a dimension that tell its positions apart, as a quality flag does not."""
    every = {dim: own, **others} if own else others
    found = {kind: labels for kind, labels in every.items() if kind == dim or are_distinct(labels)}
    joined = [" ".join(labels) for labels in zip(*every.values(), strict=True)]
    if are_distinct(joined) and not any(map(are_distinct, found.values())):
        found = {"coordinate": joined, **every}  # the levels of a stacked or concatenated dimension
    elif found:
        found["coordinate"] = next(iter(found.values()))
    if isinstance(long_name, tuple | list):  # rioxarray's, for all bands of its file
        names = {str(number): str(name) for number, name in enumerate(long_name, 1)}
        numbers = every.get("band", own)
        is_numbered = bool(numbers) and names.keys() >= set(numbers)
        labels = [names[number] for number in (numbers if is_numbered else names)]
        is_plain = dim == "band" and is_numbered and are_distinct(labels) and are_distinct([*names.values()])
        found["name" if is_plain else "band name"] = labels  # only the former overrule band numbers
    return found


def check_feature_order(fitted: Mapping[str, list[str]], found: Mapping[str, list[str]]) -> None:
    """Refuse labels among which one of the fit's stands at another position."""
    fitted, found = (
        {kind: [_NEEDLESS_END.sub("", label) for label in labels] for kind, labels in side.items()}
        for side in (fitted, found)
    )
    names_agree = found.get("name") and found["name"] == fitted.get("name")
    for kind, labels in found.items():
        expected = fitted.get(kind, [])
        if labels == expected:
            continue
        known, firsts = set(expected), (_first_of_count(labels), _first_of_count(expected))
        is_same_set = known == set(labels)
        is_unlabelled = not (labels and expected) or (0 in firsts and known.isdisjoint(labels))
        if kind in ("column", "vector column") and not (is_same_set or is_unlabelled):
            warnings.warn(
                f"the columns {_shown(labels)} are taken by position for the fit's {_shown(expected)}",
                stacklevel=2,
            )
        may_shift = kind not in _FIXED_KINDS or None not in firsts
        if (may_shift and not is_same_set) or (names_agree and kind in _NUMBERINGS):
            continue
        for position, (label, wanted) in enumerate(zip(labels, expected, strict=False)):
            if label != wanted and label in known:
                fault = (
                    f"the features must be in the order of the fit: feature {position} has the {kind} "
                    f"{label}, which was that of feature {expected.index(label)}; reorder them, or drop "
                    f"their {'long_name' if kind.endswith('name') else 'labels'} to match by position"
                )
                if kind != "coordinate" or is_same_set or 1 not in firsts:
                    raise InputError(fault)
                warnings.warn(f"unless these are bands that were numbered again, {fault}", stacklevel=2)
                break
    if not names_agree:
        _warn_across_kinds(fitted, found)


def _warn_across_kinds(fitted: FeatureLabels, found: FeatureLabels) -> None:
    """A cube's wavelengths may be a frame's columns, and its band names a Dataset's titles."""
    for labels, expected in product(found.values(), fitted.values()):
        if set(labels) == set(expected) and expected not in found.values() and labels not in fitted.values():
            warnings.warn(
                f"the features {_shown(labels)} are taken by position for the fit's {_shown(expected)}",
                stacklevel=3,
            )
            return


def _shown(labels: list[str]) -> str:
    return ", ".join(labels[:8]) + ", …" * (len(labels) > 8)


def are_distinct(labels: list[str]) -> bool:
    return len(set(labels)) == len(labels)


def _first_of_count(labels: list[str]) -> int | None:
    counts = (first for first in (0, 1) if labels == [str(first + at) for at in range(len(labels))])
    return next(counts, None)
