"""report.html: one self-contained page about a run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jinja2
import numpy as np
from dask.utils import format_time
from rich.filesize import decimal

from daskkm.report import charts
from daskkm.report.sample import MapGrid, Sample, Sampler, join_samples

__all__ = ["MapGrid", "Sample", "Sampler", "join_samples", "render_report"]

LISTED_CLUSTERS = 12
LISTED_FEATURES = 8


def render_report(
    record: dict[str, Any],
    centers: np.ndarray,
    sizes: np.ndarray,
    sample: Sample,
    grid: MapGrid | None = None,
    feature_names: Sequence[str] | None = None,
) -> str:
    """The page for a run whose ``run.json`` is ``record``. Its size is bounded whatever the rows and k."""
    projection = charts.Projection.of(sample.rows if len(sample.rows) else centers[:1])
    projected_centers = projection(centers)
    rgb = charts.cluster_colors(projected_centers)
    colors = [f"#{color.tobytes().hex()}" for color in rgb]

    scatter, marked_centers = None, []
    if len(sample.rows):
        scatter, marked_centers = charts.scatter_chart(
            projection(sample.rows), sample.labels, projected_centers, colors
        )
    label_map = None
    if grid:
        down, across = grid.axes
        label_map = {
            "image": charts.label_image(sample.map_labels.reshape(len(grid.offsets(down)), -1), rgb),
            "down": grid.dims[down],
            "across": grid.dims[across],
            "others": [dim for axis, dim in enumerate(grid.dims) if axis not in grid.axes],
            "step": grid.step,
        }

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("daskkm.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        size=decimal, duration=format_time, short=charts.short_number, count="{:,}".format
    )
    shown_features = min(centers.shape[1], LISTED_FEATURES)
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
        centers=centers[:, :shown_features],
        features=(feature_names or [f"x{index}" for index in range(shown_features)])[:shown_features],
    )
