"""What the report says of each cluster: its centre, its leading features and its typical rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from daskkm.outputs.model import Model
from daskkm.passes.extremes import Extremes, described_step
from daskkm.passes.labelling import Labelling
from daskkm.report.document import shortened

MAX_SHOWN = 100
TYPICAL_ROWS = 3
LEADING_FEATURES = 10
TEXT_LENGTH = 200
NAME_LENGTH = 80
MAX_KEPT_SHOWN = 6


class Example(NamedTuple):
    id: str
    values: list[tuple[str, str]]  # the kept columns' names and text


@dataclass(frozen=True)
class ShownCluster:
    label: int
    color: str
    size: int
    share: float
    spread: float
    features: list[str]
    typical: list[Example]
    outlier: Example | None


@dataclass(frozen=True, eq=False)
class HeatMap:
    names: list[str]
    cells: list[list[tuple[int, float]]]  # for each cluster and feature: a level from 0 to 8, and the value


def shown_labels(sizes: np.ndarray, has_text: bool) -> tuple[np.ndarray, str]:
    """The clusters to show, largest first, and a sentence that says which they are."""
    step = described_step(len(sizes)) if has_text else 1
    labels = np.argsort(-sizes[::step], kind="stable")[:MAX_SHOWN] * step
    if len(labels) == len(sizes):
        return labels, "All clusters, largest first."
    among = f" among those whose number is a multiple of {step}" if step > 1 else ""
    return labels, f"The {len(labels)} largest clusters{among}; clusters.parquet has all {len(sizes):,}."


def overall_mean(centers: np.ndarray, labelling: Labelling) -> np.ndarray:
    """The mean of all rows, as far as their centres tell it."""
    return (labelling.weights / (labelling.weights.sum() or 1.0)).astype(centers.dtype) @ centers


def heat_map(
    model: Model, labels: np.ndarray, mean: np.ndarray, sample: np.ndarray, names: Sequence[str]
) -> HeatMap:
    centers = model.centers[labels].astype(np.float64)
    deviations = (sample if len(sample) else centers).std(axis=0, dtype=np.float64)
    with np.errstate(over="ignore"):
        scores = np.divide(centers - mean, deviations, out=np.zeros_like(centers), where=deviations > 0)
    levels = np.rint(2 * scores.clip(-2, 2) + 4).astype(int)
    rows = zip(levels.tolist(), model.in_input_units(centers).tolist(), strict=True)
    return HeatMap(
        [shortened(name, NAME_LENGTH) for name in names], [list(zip(*row, strict=True)) for row in rows]
    )


def leading_features(center: np.ndarray, mean: np.ndarray, names: Sequence[str] | None) -> list[str]:
    """The features that set a centre apart. Its largest values would be those common to all centres."""
    excess = center - mean
    leading = np.argsort(-excess, kind="stable")[:LEADING_FEATURES]
    return [shortened(names[i], NAME_LENGTH) if names else f"x{i}" for i in leading if excess[i] > 0]


def show_cluster(
    label: int, color: str, labelling: Labelling, features: list[str], has_copies: bool
) -> ShownCluster:
    """``has_copies``: rows with the same kept values are the same document, and not merely of one kind."""
    seen: set[tuple[str, str]] = set()
    typical = list(islice(new_examples(labelling.nearest, label, seen, by_text=has_copies), TYPICAL_ROWS))
    # The outlier is the farthest row or none: a nearer one would not deserve the name.
    outlier = next(new_examples(labelling.farthest, label, {key for key in seen if key[0] == "id"}, 1), None)
    size, weight = int(labelling.sizes[label]), labelling.weights[label]
    spread = float(np.sqrt(labelling.inertias[label] / weight)) if weight else 0.0
    share = size / (int(labelling.sizes.sum()) or 1)
    return ShownCluster(label, color, size, share, spread, features, typical, outlier)


def new_examples(
    extremes: Extremes | None,
    label: int,
    seen: set[tuple[str, str]],
    limit: int | None = None,
    by_text: bool = True,
) -> Iterator[Example]:
    """The cluster's rows, without those whose id or text is in ``seen``, to which it adds."""
    if extremes is None:
        return
    first, stop = np.searchsorted(extremes.labels, [label, label + 1])
    for row in extremes.rows[first:stop].to_pylist()[:limit]:
        identifier = shortened(str(row.pop("id")), NAME_LENGTH)
        values = _fitted({name: " ".join(value.split()) for name, value in row.items() if value})
        text = " ".join(value for _, value in values if by_text)
        keys = {("id", identifier), ("text", text.casefold())} - {("text", "")}
        if not keys & seen:
            seen |= keys
            yield Example(identifier, values)


def _fitted(values: dict[str, str]) -> list[tuple[str, str]]:
    """Within ``TEXT_LENGTH`` together. Long text is cut, so that it does not crowd out the short values."""
    shown, room = dict(islice(values.items(), MAX_KEPT_SHOWN)), TEXT_LENGTH
    for n_done, name in enumerate(sorted(shown, key=lambda name: len(shown[name]))):
        shown[name] = shortened(shown[name], room // (len(shown) - n_done))
        room -= len(shown[name])
    return [(shortened(name, 30), value) for name, value in shown.items()]
