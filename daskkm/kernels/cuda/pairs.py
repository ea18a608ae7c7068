"""Launches the kernels of the search for duplicates. kernels/pairs.py has its rules."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from daskkm.kernels.cuda import bounds
from daskkm.kernels.cuda.launcher import THREADS, Launcher, ceil_div
from daskkm.kernels.cuda.rows import gather
from daskkm.kernels.cuda.tiers import TILE_SIDE
from daskkm.protocols import Array

ITEM_COLUMNS = 1024
ITEM_PAIRS = TILE_SIDE * ITEM_COLUMNS
MOST_LISTED_ITEMS = 2**30 // ITEM_PAIRS  # so that their pairs can be counted in 32 bits
SAME_SIMILARITY = 2.0**-50  # squared distances that differ by less may round to the same similarity


class Visits(NamedTuple):
    homes: Array  # int64
    scores: Array  # float32, with the home's centre
    listed: Array = None  # as visits.cu says
    count: Array = None


def list_visits(
    launcher: Launcher, rows: Array, centers: Array, span: slice, known: Visits | None, *slack: float
) -> Visits:
    """To a span of the centres, which is all of them unless the homes are ``known``. All are float32."""
    device, visited = launcher.device, centers[span]
    shape = len(rows), len(visited)
    scores, closeness = device.empty(shape, np.float32), device.empty(shape, np.float32)
    device.matmul_transposed(rows, visited, scores)
    if known is None:
        known = Visits(device.empty(len(rows), np.int64), device.empty(len(rows), np.float32))
        launcher.kernel("visits.cu", "find_homes")(
            ceil_div(32 * len(rows), THREADS), THREADS, scores, *shape, known.homes, known.scores
        )
    device.matmul_transposed(gather(launcher, centers, known.homes), visited, closeness)
    listed, count = device.empty(scores.size, np.int64), device.zeros(1, np.int32)
    launcher.kernel("visits.cu", "list_visits")(
        ceil_div(scores.size, THREADS),
        THREADS,
        scores,
        closeness,
        *shape,
        known.scores,
        *slack,
        listed,
        count,
    )
    return Visits(known.homes, known.scores, listed, count)


def read_visits(
    download: Callable, found: Visits, n_centers: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The row, centre and score of each visit, in order."""
    listed = np.sort(download(found.listed[: int(download(found.count)[0])]))
    rows, centers = np.divmod(listed >> 32, n_centers)
    return rows, centers, listed.astype(np.uint32).view(np.float32)


class Tiles(NamedTuple):
    """The pairs that one launch compares, on the device, as pairs.cu takes them."""

    left: Array
    right: Array
    ranks: Array
    least: Array
    listed: Array
    items: Array
    hits: Array


def _errors(rows: Array) -> tuple[float, float]:
    """They also cover the rounding of distances and limits to float32."""
    return bounds.direct_errors(rows.shape[1], rows.shape[1], rows.dtype)[0] + 2.0**-21, SAME_SIMILARITY


def plan_tiles(
    upload: Callable,
    left: Array,
    right: Array,
    ranks: np.ndarray,
    limits: np.ndarray,
    meetings: Iterable[tuple[np.ndarray, np.ndarray]],
) -> tuple[Tiles, np.ndarray]:
    """In one upload; and what ``least`` begins with, which any squared distance within a row's limit lowers.

    ``ranks`` and ``limits`` go through the rows of both sides. Each meeting is some rows of each, not none.
    """
    relative, absolute = _errors(left)
    least = (limits * (1 + 2 * relative) + 2 * absolute).astype(np.float32)
    listed, items, n_listed = [], [], 0
    for rows, columns in meetings:
        middle, end = n_listed + len(rows), n_listed + len(rows) + len(columns)
        tops, lefts = np.meshgrid(
            np.arange(n_listed, middle, TILE_SIDE), np.arange(middle, end, ITEM_COLUMNS)
        )
        sides = tops, np.minimum(tops + TILE_SIDE, middle), lefts, np.minimum(lefts + ITEM_COLUMNS, end)
        items.append(np.stack(sides, axis=2).ravel())
        listed += [rows, columns + len(left)]
        n_listed = end
    parts = [
        np.unique(ranks, return_inverse=True)[1],
        least.view(np.int32),
        *map(np.concatenate, (listed, items)),
    ]
    parts.append(np.zeros(len(parts[-1]) // 4, np.int32))
    packed, edges = upload(np.concatenate(parts, dtype=np.int32)), np.cumsum([0, *map(len, parts)]).tolist()
    return Tiles(left, right, *(packed[start:stop] for start, stop in pairwise(edges))), least


def compare_tiles(launcher: Launcher, tiles: Tiles, listing: range | None = None) -> tuple[Array, Array]:
    """Lower ``least``. After that, list the near pairs of a range of items, with their count.

    Those of one item always fit the list.
    """
    left, device, items = tiles.left, launcher.device, listing or range(len(tiles.hits))
    capacity, pairs, count = max(ITEM_PAIRS, 2 * len(tiles.ranks)), None, None
    if listing:
        pairs, count = device.empty((capacity, 2), np.int32), device.zeros(1, np.int32)
    launcher.kernel("pairs.cu", "compare_tiles", left.dtype, left.dtype)(
        len(items), THREADS, left, tiles.right, *left.shape, tiles.ranks, tiles.listed,
        tiles.items[4 * items.start :], *_errors(left), tiles.least, tiles.hits[items.start :], capacity,
        pairs, count,
    )  # fmt: skip
    return pairs, count


def near_pairs(launch: Callable, download: Callable, tiles: Tiles, items: range) -> Iterator[np.ndarray]:
    """Batches of (row, earlier row) among which is each row's nearest. Many ties make many batches."""
    if len(items) <= MOST_LISTED_ITEMS:
        pairs, counted = launch(compare_tiles, tiles, items)
        if (count := int(download(counted)[0])) <= len(pairs):
            yield from [download(pairs[:count])] if count else []
            return
        del pairs
    for half in (items[: len(items) // 2], items[len(items) // 2 :]):
        yield from near_pairs(launch, download, tiles, half)
