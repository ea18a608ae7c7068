"""One row for each cluster: the table behind ``summary()`` and clusters.parquet."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from daskkm.outputs.model import Model
from daskkm.passes.extremes import Extremes
from daskkm.passes.labelling import Labelling

MAX_FEATURE_COLUMNS = 256
_OWN_COLUMNS = ("label", "size", "inertia", "nearest_ids", "farthest_ids")


def summary_table(
    model: Model, sizes: np.ndarray, inertias: np.ndarray | None, feature_names: Sequence[str] | None
) -> pa.Table:
    """``label``, ``size``, ``inertia`` (NaN if unknown), the levels, and the centre in input units."""
    centers = model.in_input_units(model.centers)
    n_clusters, n_features = centers.shape
    columns = {
        "label": np.arange(n_clusters, dtype=np.int32),
        "size": sizes,
        "inertia": np.full(n_clusters, np.nan) if inertias is None else inertias,
    }
    if model.ancestors is not None:
        columns |= {f"level_{number}": labels for number, labels in enumerate(model.ancestors.T, 1)}
    if feature_names is None or n_features > MAX_FEATURE_COLUMNS:
        # Not a fixed-size list, which some Parquet readers refuse. Large offsets, as k × d can pass 2³¹.
        offsets = np.arange(n_clusters + 1) * n_features
        return pa.table(columns | {"center": pa.LargeListArray.from_arrays(offsets, centers.ravel())})
    given = set(feature_names)
    for name, values in zip(feature_names, centers.T, strict=True):
        column = name
        while column in columns or column in _OWN_COLUMNS or (column != name and column in given):
            column += "_input"
        columns[column] = values
    return pa.table(columns)


def cluster_table(model: Model, labelling: Labelling, feature_names: Sequence[str] | None) -> pa.Table:
    """The summary of the rows whose labels were written, with ``nearest_ids`` and ``farthest_ids``."""
    assert labelling.nearest is not None
    assert labelling.farthest is not None
    table = summary_table(model, labelling.sizes, labelling.inertias, feature_names or model.feature_names)
    table = table.append_column("nearest_ids", _id_lists(labelling.nearest, len(table)))
    return table.append_column("farthest_ids", _id_lists(labelling.farthest, len(table)))


def _id_lists(extremes: Extremes, n_clusters: int) -> pa.ListArray:
    offsets = extremes.offsets(n_clusters).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, extremes.rows["id"].combine_chunks())
