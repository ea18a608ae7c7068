"""Rows drawn in proportion to their weight."""

from __future__ import annotations

import numpy as np

from daskkm.passes.prepared import PreparedData
from daskkm.passes.sampling import DrawRows
from daskkm.seeding.start import Start, Steps
from daskkm.seeding.streams import Streams


def draw_by_weight(data: PreparedData, streams: Streams, count: int) -> np.ndarray:
    return data.reduce(DrawRows(data.preparation, count, streams.draw_seed("rows"))).rows


def random_rows(data: PreparedData, streams: Streams, start: Start | None) -> Steps:
    start = start or Start(draw_by_weight(data, streams, data.n_clusters), 0, data.n_clusters)
    yield start
    return start.rows
