"""The page that all reports share, and the panels that any command can put on it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple

import jinja2
from dask.utils import format_time
from rich.filesize import decimal

from daskkm.report import charts

MAX_CELL_LENGTH = 300


class Figure(NamedTuple):
    """One headline number."""

    name: str
    value: str
    note: str = ""


@dataclass(frozen=True, eq=False)
class LinePlot:
    title: str
    note: str
    x: Sequence[float]
    y: Sequence[float]  # a point that is not finite is left out
    x_title: str
    marked: float | None = None  # the x of a point to ring
    wide: bool = False

    @cached_property
    def chart(self) -> charts.Chart | None:
        return charts.line_chart(self.y, self.x)


@dataclass(frozen=True, eq=False)
class Listing:
    title: str
    note: str
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]
    wide: bool = True
    numeric: Sequence[int] = ()  # columns of text that are set as numbers
    is_paired: bool = False  # every second row belongs to the one above

    def is_numeric(self, column: int) -> bool:
        return column in self.numeric or any(isinstance(row[column], Real) for row in self.rows)


def render_page(
    title: str,
    record: Mapping[str, Any],
    figures: Sequence[Figure] = (),
    panels: Sequence[LinePlot | Listing] = (),
) -> str:
    """A self-contained page of these panels, about the run whose run.json is ``record``."""
    return render_template("base.html.jinja", title, record, figures, panels=panels)


def render_template(
    name: str, title: str, record: Mapping[str, Any], figures: Sequence[Figure], **values: object
) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("daskkm.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["charts"] = charts
    environment.filters.update(
        duration=_duration, count="{:,}".format, percent=percent, rounded=rounded, cell=_cell
    )
    figures = [*figures, *_cost_figures(record)]
    return environment.get_template(name).render(title=title, run=record, figures=figures, **values)


def counted(count: int, noun: str, ending: str = "s") -> str:
    return f"{count:,} {noun}{ending if count != 1 else ''}"


def rounded(value: float) -> str:
    """Four significant digits, but all the whole ones of an everyday number."""
    return f"{value:,.0f}" if 9999.5 <= abs(value) < 1e10 else f"{value:.4g}"


def shortened(text: str, length: int = MAX_CELL_LENGTH) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def _cost_figures(record: Mapping[str, Any]) -> list[Figure]:
    figures = []
    if {"bytes_read", "passes"} <= record.keys():
        passes = counted(record["passes"], "pass", "es")
        figures.append(Figure("Read", decimal(record["bytes_read"]), f"in {passes}"))
    if {"seconds", "workers", "backend"} <= record.keys():
        workers = counted(len(record["workers"]), "worker")
        figures.append(
            Figure("Time", _duration(record["seconds"]["total"]), f"{workers}, {record['backend']}")
        )
    return figures


def _cell(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else shortened("" if value is None else str(value))


def percent(share: float) -> str:
    return f"{100 * share:.1f}%" if share >= 0.001 else f"{100 * share:.1g}%"


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds < 60 else format_time(seconds)
