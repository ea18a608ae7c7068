"""Fills the template with the figures of a run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jinja2
import numpy as np
from dask.utils import format_time
from rich.filesize import decimal

from daskkm.outputs.model import Model
from daskkm.report import charts
from daskkm.report.projection import Projection
from daskkm.report.sample import MapGrid, ReportSample

LISTED_CLUSTERS = 12
LISTED_FEATURES = 8


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds < 60 else format_time(seconds)


def render_report(
    record: dict[str, Any],
    model: Model,
    sizes: np.ndarray,
    sample: ReportSample,
    grid: MapGrid | None = None,
    feature_names: Sequence[str] | None = None,
) -> str:
    """The page for a run whose ``run.json`` is ``record``. Its size is bounded whatever the rows and k."""
    centers = model.centers
    projection = Projection.of(sample.rows if len(sample.rows) else centers[:1])
    projected_centers = projection(centers)
    are_colors = grid and centers.shape[1] == 3 and record["input"]["dtype"] == "uint8"
    if are_colors and model.metric == "euclidean" and not model.standardize:
        rgb = centers.round().clip(0, 255).astype(np.uint8)
    else:
        rgb = charts.cluster_colors(projected_centers)
    colors = [f"#{color.tobytes().hex()}" for color in rgb]

    scatter = None
    marked_centers: list[tuple] = []
    if len(sample.rows):
        scatter, places = charts.scatter_chart(
            projection(sample.rows), sample.labels, projected_centers[:300], colors
        )
        marked_centers = [(x, y, label) for label, (x, y) in enumerate(places)]
    label_map = None
    if grid:
        down, across = grid.axes
        label_map = {
            "image": charts.label_image(sample.map_labels.reshape(len(grid.offsets(down)), -1), rgb),
            "down": grid.dims[down],
            "across": grid.dims[across],
            "others": [dim for axis, dim in enumerate(grid.dims) if axis not in grid.axes],
            "step": grid.step,
            "is_wide": grid.shape[across] > 2 * grid.shape[down],
        }

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("daskkm.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        size=decimal, duration=_duration, short=charts.short_number, count="{:,}".format
    )
    shown_features = min(centers.shape[1], LISTED_FEATURES)
    shown = centers[:, :shown_features]
    if model.offset is not None and model.scale is not None:
        shown = shown * model.scale[:shown_features] + model.offset[:shown_features]
    return environment.get_template("report.html.jinja").render(
        run=record,
        charts=charts,
        sizes=sizes,
        median_size=int(np.median(sizes)),
        n_empty=int((sizes == 0).sum()),
        colors=colors,
        convergence=charts.line_chart([step["inertia"] for step in record.get("history", [])]),
        size_chart=charts.size_chart(sizes, colors),
        scatter=scatter,
        marked_centers=marked_centers,
        explained=projection.explained,
        label_map=label_map,
        largest=np.argsort(-sizes, kind="stable")[:LISTED_CLUSTERS].tolist(),
        centers=shown,
        features=(feature_names or [f"x{index}" for index in range(shown_features)])[:shown_features],
    )
