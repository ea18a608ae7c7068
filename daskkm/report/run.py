"""The report of a fit or a prediction. Its size is bounded whatever the rows, the features and k."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from daskkm.fitting.summary import MAX_FEATURE_COLUMNS
from daskkm.inputs.opened import Dataset
from daskkm.outputs.model import Model
from daskkm.passes.labelling import Labelling
from daskkm.protocols.rows import dense_rows, is_sparse
from daskkm.report import charts, clusters, levels
from daskkm.report.document import Figure, counted, render_template, rounded, shortened
from daskkm.report.features import describe_features, variance_note
from daskkm.report.maps import draw_map, grid_of
from daskkm.report.projection import Projection
from daskkm.report.sample import feature_titles, join_samples

MAX_UNNAMED_FEATURES = 32  # more are taken for an embedding, whose coordinates tell a reader nothing
MAX_NUMBERED_CENTERS = 30  # of a model that is too large to be shown whole


def render_run(record: Mapping[str, Any], model: Model, labelling: Labelling, dataset: Dataset) -> str:
    """The page for a run whose run.json is ``record``, and whose labelling a ``Sampler`` observed."""
    centers, sizes = model.centers, labelling.sizes
    n_clusters, n_features = centers.shape
    names = dataset.feature_names or model.feature_names or feature_titles(dataset)
    sample = join_samples(labelling.observed, (record["input"]["rows"], n_features))
    projection = Projection.of(sample.rows if len(sample.labels) else centers[:1])
    projected_centers = projection(centers)
    rgb = _colors(model, dataset, projected_centers)
    colors = [f"#{color.tobytes().hex()}" for color in rgb]

    has_text = labelling.nearest is not None and labelling.nearest.rows.num_columns > 1
    labels, selection = clusters.shown_labels(sizes, has_text)
    features = describe_features(sample.profile, model, names)
    mean = sample.profile.statistics.mean if sample.profile else clusters.overall_mean(centers, labelling)
    heat_map = None
    if n_features <= (MAX_FEATURE_COLUMNS if names or dataset.cube else MAX_UNNAMED_FEATURES):
        columns = names or [f"x{index}" for index in range(n_features)]
        heat_map = clusters.heat_map(model, labels, mean, dense_rows(sample.rows), columns)
    lists_features = heat_map is None and (names or is_sparse(dataset.values))
    shown = [
        clusters.show_cluster(
            label,
            colors[label],
            labelling,
            clusters.leading_features(centers[label], mean, names) if lists_features else [],
            has_copies=not names,
        )
        for label in labels.tolist()
    ]

    scatter, center_marks = None, []
    if len(sample.labels):
        numbered = shown if len(shown) == n_clusters else shown[:MAX_NUMBERED_CENTERS]
        scatter, places = charts.scatter_chart(
            projection(sample.rows), sample.labels, projected_centers[labels[: len(numbered)]], colors
        )
        center_marks = list(zip(places, numbered, strict=True))
    shape = f"{counted(record['input']['rows'], 'row')} × {counted(n_features, 'feature')}"
    return render_template(
        "run.html.jinja",
        f"{counted(n_clusters, 'cluster')} of {shape}",
        record,
        _figures(record, model, labelling),
        clusters=shown,
        levels=levels.describe(model, labelling),
        selection=selection,
        heat_map=heat_map,
        features=features,
        variance_note=variance_note(features, model) if features else "",
        leads_with_sizes=n_clusters > clusters.MAX_SHOWN or "balance" in record,
        shows_cards=has_text or heat_map is None,
        has_text=has_text,
        standardized=model.standardize,
        unit_norm=model.metric == "cosine",
        label_map=dataset.cube and grid_of(dataset.cube) and draw_map(dataset.cube, sample.map_labels, rgb),
        scatter=scatter,
        center_marks=center_marks,
        explained=projection.explained,
        sizes=sizes,
        median_size=int(np.median(sizes)),
        size_chart=charts.size_chart(sizes, colors),
        convergence=charts.line_chart([step["inertia"] for step in record.get("history", [])]),
    )


def _colors(model: Model, dataset: Dataset, projected_centers: np.ndarray) -> np.ndarray:
    """RGB bytes. The clusters of a photograph are drawn in their own colours."""
    is_photograph = grid_of(dataset.cube) and dataset.n_features == 3 and dataset.values.dtype == np.uint8
    if is_photograph and model.metric == "euclidean" and not model.standardize:
        return model.centers.round().clip(0, 255).astype(np.uint8)
    return charts.cluster_colors(projected_centers)


def _figures(record: Mapping[str, Any], model: Model, labelling: Labelling) -> list[Figure]:
    figures = [Figure("Inertia", f"{labelling.inertia:.6g}", "sum of squared distances")]
    weight, fitted_weight = labelling.weights.sum(), model.known_weights.sum()
    if record["command"] == "fit":
        ending = "converged" if record["converged"] else "stopped at the limit"
        figures.append(Figure("Iterations", f"{record['n_iter']:,}", ending))
    elif weight and fitted_weight:
        now, fitted = labelling.inertia / weight, model.inertia / fitted_weight
        change = f" ({now / fitted - 1:+.1%})" if fitted else ""
        figures.append(Figure("Inertia a row", rounded(now), f"against {rounded(fitted)} in the fit{change}"))
    if balance := record.get("balance"):
        sizes, bounds = (
            f"{balance[low]:,} to {balance[high]:,}"
            for low, high in (("smallest", "largest"), ("lower_bound", "upper_bound"))
        )
        figures += [
            Figure("Rows in a cluster", sizes, f"the bounds are {bounds}"),
            Figure("Not at the nearest centre", f"{balance['displaced_share']:.1%}", "of the rows"),
            Figure("Gap", f"{balance['gap']:.3%}", "at most, to the best labels for these centres"),
        ]
    return [*figures, labelled_rows(int(labelling.sizes.sum()), labelling.n_omitted, record)]


def labelled_rows(n_labelled: int, n_omitted: int, record: Mapping[str, Any]) -> Figure:
    n_excluded, causes = record.get("excluded_rows", 0), list(record.get("omitted_by_feature", ()))
    notes = [f"{n_excluded:,} excluded"] if n_excluded else []
    if n_omitted > n_excluded or not notes:
        named = ", ".join([*(shortened(name, 40) for name in causes[:3]), *["…"] * (len(causes) > 3)])
        notes.append(f"{n_omitted - n_excluded:,} omitted" + (f", with no {named}" if causes else ""))
    labelled = f"{n_labelled:,}" if n_labelled < 10**6 else charts.short_number(n_labelled)
    return Figure("Labelled rows", labelled, "; ".join(notes))
