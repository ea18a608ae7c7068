"""Rows drawn in proportion to their weight."""

from __future__ import annotations

import numpy as np

from daskkm.passes.prepared import PreparedData
from daskkm.passes.sampling import DrawRows
from daskkm.seeding.start import Start, Steps
from daskkm.seeding.streams import Streams


def draw_by_weight(table: PreparedData, streams: Streams, count: int) -> np.ndarray:
    return table.reduce(DrawRows(table.preparation, count, streams.draw_seed("rows"))).rows


def random_rows(table: PreparedData, streams: Streams, start: Start | None) -> Steps:
    start = start or Start(draw_by_weight(table, streams, table.n_clusters), 0, table.n_clusters)
    yield start
    return start.rows
