"""How rows are cut into blocks. The rows of a cube are its positions in C order."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import TypeAlias

import numpy as np

Shape: TypeAlias = tuple[int, ...]
Box: TypeAlias = tuple[slice, ...]


def block_shape(shape: Shape, chunks: Shape, target_rows: int) -> Shape:
    """A box of about ``target_rows`` positions that is one run in C order and keeps to the chunks."""
    target_rows = max(1, target_rows)
    axis = next(axis for axis in range(len(shape)) if prod(shape[axis + 1 :]) <= target_rows)
    inner = shape[axis + 1 :]
    return (1,) * axis + (_aligned_length(shape[axis], chunks[axis], target_rows // prod(inner)), *inner)


def _aligned_length(length: int, chunk: int, target: int) -> int:
    if length <= target or chunk >= length:
        return min(length, target)
    if chunk <= target:
        return target // chunk * chunk
    if 2 * chunk < 3 * target:
        return chunk
    fewest = -(-chunk // target)
    return next(
        (chunk // parts for parts in range(fewest, 2 * chunk // target + 1) if chunk % parts == 0), target
    )


def edges_of(shape: Shape, block: Shape) -> np.ndarray:
    """The row offsets at which boxes of ``block_shape`` begin, and the row count."""
    axis = max((axis for axis in range(len(shape)) if block[axis] < shape[axis]), default=0)
    planes = np.arange(prod(shape[:axis]), dtype=np.int64) * prod(shape[axis:])
    starts = np.arange(0, shape[axis], block[axis], dtype=np.int64) * prod(shape[axis + 1 :])
    return np.append(np.add.outer(planes, starts).ravel(), prod(shape))


def boxes(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """The few boxes that together are the given rows, in order."""
    inner = prod(shape[1:])
    while start < stop:
        index, offset = divmod(start, inner)
        count = 0 if offset else (stop - start) // inner
        if count:
            yield (slice(index, index + count), *(slice(0, length) for length in shape[1:]))
            start += count * inner
        else:
            end = min(stop - index * inner, inner)
            for box in boxes(shape[1:], offset, end):
                yield (slice(index, index + 1), *box)
            start += end - offset


def shape_of(box: Box) -> Shape:
    return tuple(part.stop - part.start for part in box)


def cover(shape: Shape, chunks: Shape) -> Shape:
    """How many chunks each axis takes."""
    return tuple(-(-length // chunk) for length, chunk in zip(shape, chunks, strict=True))
