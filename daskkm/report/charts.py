"""Geometry and colours for the report's pictures. The template draws them."""

from __future__ import annotations

import base64
import math
import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

WIDTH, HEIGHT = 520, 280
LEFT, RIGHT, TOP, BOTTOM = 62, 508, 12, 240
SCATTER_HEIGHT = 330
MAX_BARS = 150
MAX_NUMBERED_BARS = 16

PALETTE = np.array(
    [
        list(bytes.fromhex(color))
        for color in (
            *("3b7dd8", "f08c2e", "3aa76d", "d9485f", "8f6bd1", "e5c12f"),
            *("35b6c4", "9a6748", "ee8fc0", "9cc44a", "274b8f", "7d8794"),
        )
    ],
    np.uint8,
)


@dataclass(frozen=True)
class Axis:
    """Maps values from ``low`` to ``high`` onto pixels from ``first`` to ``last``."""

    low: float
    high: float
    first: float
    last: float
    whole: bool = False  # ticks only at integers

    def __call__(self, values: np.ndarray | float) -> np.ndarray:
        share = (np.asarray(values, np.float64) - self.low) / (self.high - self.low)
        return np.round(self.first + share * (self.last - self.first), 1)

    def _step(self, most_gaps: int) -> float:
        rough = max((self.high - self.low) / most_gaps, 1 if self.whole else 0)
        power = 10.0 ** math.floor(math.log10(rough))
        return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)

    def tick_values(self, most_gaps: int) -> np.ndarray:
        step = self._step(most_gaps)
        return np.arange(math.ceil(self.low / step), math.floor(self.high / step) + 1) * step

    @property
    def ticks(self) -> list[tuple[float, str]]:
        step, values = self._step(6), self.tick_values(6)
        # Enough digits to tell neighbouring ticks apart.
        digits = math.floor(math.log10(max(abs(self.low), abs(self.high), step) / step)) + 2
        return [(float(self(value)), short_number(value, digits)) for value in values]


def short_number(value: float, digits: int = 4) -> str:
    for factor, suffix in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if factor <= abs(value) < 1000 * factor:
            return f"{value / factor:.{max(digits, 3)}g}{suffix}"
    return f"{value:.{max(digits, 3)}g}"


def _padded(values: np.ndarray) -> tuple[float, float]:
    low, high = float(values.min()), float(values.max())
    margin = max((high - low) * 0.06, abs(high) * 1e-6) or 1.0
    return low - margin, high + margin


@dataclass(frozen=True, eq=False)
class Chart:
    x: Axis
    y: Axis
    marks: list[tuple]


def line_chart(values: Sequence[float], positions: Sequence[float] | None = None) -> Chart | None:
    """Marks are (x, y). Without positions, the values are steps counted from 1."""
    ys = np.array(values, np.float64)
    xs = np.arange(1.0, len(ys) + 1) if positions is None else np.array(positions, np.float64)
    xs, ys = xs[np.isfinite(ys)], ys[np.isfinite(ys)]
    if not len(ys):
        return None
    whole = bool((xs % 1 == 0).all())
    low, high = (xs.min() - 0.5, xs.max() + 0.5) if whole else _padded(xs)
    x = Axis(low, high, LEFT, RIGHT, whole)
    y = Axis(*_padded(ys), BOTTOM, TOP)
    return Chart(x, y, list(zip(x(xs).tolist(), y(ys).tolist(), strict=True)))


def size_chart(sizes: np.ndarray, colors: list[str]) -> Chart:
    """Marks are (x, y, width, colour, title), largest first. A bar may stand for a run of ranks."""
    order = np.argsort(-sizes, kind="stable")
    x = Axis(0.5, len(sizes) + 0.5, LEFT, RIGHT, whole=True)
    y = Axis(0, max(float(sizes.max()), 1) * 1.05, BOTTOM, TOP, whole=True)
    edges = np.linspace(0, len(sizes), min(len(sizes), MAX_BARS) + 1).round().astype(int)
    width = (RIGHT - LEFT) / (len(edges) - 1)
    marks = []
    for bar, (first, stop) in enumerate(pairwise(edges)):
        largest, smallest = order[first], order[stop - 1]
        if len(sizes) <= MAX_BARS:
            title = f"cluster {largest}: {sizes[largest]:,} rows"
        else:
            title = f"ranks {first + 1:,} to {stop:,}: {sizes[largest]:,} to {sizes[smallest]:,} rows"
        color = colors[largest] if len(sizes) <= MAX_NUMBERED_BARS else "#3b7dd8"
        left = round(LEFT + (bar + 0.07) * width, 2)
        marks.append((left, float(y(sizes[largest])), round(width * 0.86, 2), color, title))
    return Chart(x, y, marks)


def numbered_ticks(sizes: Chart, clusters: list[int]) -> list[tuple[float, str]]:
    """Each cluster's number under its bar, since ranks could be taken for them."""
    return [(float(sizes.x(rank)), str(cluster)) for rank, cluster in enumerate(clusters, 1)]


def cluster_colors(projected_centers: np.ndarray) -> np.ndarray:
    """RGB bytes: a palette while it lasts, then similar colours for similar centres."""
    if len(projected_centers) <= len(PALETTE):
        return PALETTE[: len(projected_centers)]
    ranks = projected_centers.argsort(axis=0, kind="stable").argsort(axis=0) / (len(projected_centers) - 1)
    # The first axis sets the lightness; the others move from blue to orange and from green to purple.
    mixing = np.array([[130, 140, 120], [110, 10, -130], [50, -70, 50]])
    return np.clip(135 + (ranks - 0.5) @ mixing, 0, 255).astype(np.uint8)


def scatter_chart(
    points: np.ndarray, labels: np.ndarray, centers: np.ndarray, colors: list[str]
) -> tuple[Chart, list[tuple]]:
    """Marks are (x, y, colour). Also returns (x, y) of the centres."""
    drawn = np.concatenate([points, centers])
    (left, right), (bottom, top) = _padded(drawn[:, 0]), _padded(drawn[:, 1])
    scale = min(WIDTH / (right - left), SCATTER_HEIGHT / (top - bottom))  # one for both, to keep shapes
    width, height = scale * (right - left), scale * (top - bottom)
    x = Axis(left, right, (WIDTH - width) / 2, (WIDTH + width) / 2)
    y = Axis(bottom, top, (SCATTER_HEIGHT + height) / 2, (SCATTER_HEIGHT - height) / 2)
    marks = zip(x(points[:, 0]).tolist(), y(points[:, 1]).tolist(), (colors[i] for i in labels), strict=True)
    return Chart(x, y, list(marks)), [(float(x(center[0])), float(y(center[1]))) for center in centers]


def label_image(labels: np.ndarray, colors: np.ndarray) -> str:
    """A PNG data URL of a 2-D array of labels. Omitted pixels are transparent."""
    opaque = np.column_stack([colors, np.full(len(colors), 255, np.uint8)])
    pixels = np.vstack([opaque, np.zeros(4, np.uint8)])[labels]  # label -1 takes the last row
    height, width = labels.shape
    scanlines = np.pad(pixels.reshape(height, -1), ((0, 0), (1, 0)))  # each starts with filter type 0
    chunks = (
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 6, 0, 0, 0),
        b"IDAT" + zlib.compress(scanlines.tobytes()),
        b"IEND",
    )
    image = b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )
    return "data:image/png;base64," + base64.b64encode(image).decode()
