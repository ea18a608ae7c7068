"""The labels of features that have no names, and the check that they stand where they did in the fit."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeAlias

from daskkm.errors import InputError

FeatureLabels: TypeAlias = dict[str, list[str]]
"""By kind, one label for each feature."""

# Other kinds may shift: a frame's columns do when one is dropped, and a file's bands when some are exported.
_FIXED_KINDS = ("variable", "coordinate")


def labels_along(dim: str, own: list[str], others: FeatureLabels, long_name: object) -> FeatureLabels:
    """Those coordinates along a dimension that tell its positions apart, as a quality flag does not."""
    found = {kind: labels for kind, labels in others.items() if len(set(labels)) == len(labels)}
    found = {dim: own, **found} if own else found
    if not found:
        joined = [" ".join(labels) for labels in zip(*others.values(), strict=True)]
        are_levels = len(set(joined)) == len(joined)  # of a stacked dimension
        return {"coordinate": joined, **others} if are_levels else {}
    found["coordinate"] = next(iter(found.values()))
    if dim == "band" and isinstance(long_name, tuple | list):  # rioxarray's, for all bands of its file
        names = {str(number): str(name) for number, name in enumerate(long_name, 1)}
        if own and names.keys() >= set(own) and len(set(names.values())) == len(names):
            found["name"] = [names[number] for number in own]
    return found


def check_feature_order(fitted: Mapping[str, list[str]], found: Mapping[str, list[str]]) -> None:
    """Refuse labels among which one of the fit's stands at another position."""
    if found.get("name") and found["name"] == fitted.get("name"):
        return
    for kind, labels in found.items():
        expected = fitted.get(kind, [])
        known = set(expected)
        may_shift = kind not in _FIXED_KINDS or (_is_count(labels) and _is_count(expected))
        if may_shift and known != set(labels):
            continue
        for position, (label, wanted) in enumerate(zip(labels, expected, strict=False)):
            if label != wanted and label in known:
                raise InputError(
                    f"the features must be in the order of the fit: feature {position} has the {kind} "
                    f"{label}, which was that of feature {expected.index(label)}; reorder them, or drop "
                    "their labels to match by position"
                )


def _is_count(labels: list[str]) -> bool:
    return any(labels == [str(first + at) for at in range(len(labels))] for first in (0, 1))
