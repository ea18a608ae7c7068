"""What the report says of the levels above the clusters."""

from __future__ import annotations

from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from daskkm.outputs.model import Model
from daskkm.passes.labelling import Labelling
from daskkm.report.clusters import Example, new_examples

MAX_GROUPS, TYPICAL_ROWS = 24, 4


class Group(NamedTuple):
    """A cluster of a level."""

    label: int
    parent: int | None
    size: int
    n_clusters: int
    typical: list[Example]


class Level(NamedTuple):
    number: int
    n_groups: int
    groups: list[Group]


def describe(model: Model, labelling: Labelling) -> list[Level]:
    """From the top down."""
    columns = [] if model.ancestors is None else list(model.ancestors.T)
    levels = []
    for number, (labels, parents) in enumerate(zip(columns, [*columns[1:], None], strict=False), 1):
        sizes = np.bincount(labels, labelling.sizes)
        shown = [label for label in np.argsort(-sizes, kind="stable")[:MAX_GROUPS].tolist() if sizes[label]]
        groups = [
            _group(label, np.flatnonzero(labels == label), parents, model, labelling) for label in shown
        ]
        levels.append(Level(number, int(np.count_nonzero(sizes)), groups))
    return levels[::-1]


def _group(
    label: int, members: np.ndarray, parents: np.ndarray | None, model: Model, labelling: Labelling
) -> Group:
    centers, seen = model.centers[members].astype(np.float64), set[tuple[str, str]]()
    central = members[np.argsort(np.square(centers - centers.mean(axis=0)).sum(axis=1), kind="stable")]
    examples = chain.from_iterable(
        new_examples(labelling.nearest, each, seen, 1) for each in central.tolist()
    )
    parent, size = None if parents is None else int(parents[members[0]]), int(labelling.sizes[members].sum())
    return Group(label, parent, size, len(members), list(islice(examples, TYPICAL_ROWS)))
