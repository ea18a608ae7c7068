from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from daskkm.inputs.boxes import block_shape, boxes, edges_of

shapes = st.lists(st.integers(1, 7), min_size=1, max_size=4).map(tuple)


@given(shapes, st.data())
def test_boxes_are_the_rows_in_order(shape, data):
    positions = np.arange(np.prod(shape)).reshape(shape)
    start = data.draw(st.integers(0, positions.size - 1))
    stop = data.draw(st.integers(start + 1, positions.size))
    found = [positions[box].ravel() for box in boxes(shape, start, stop)]
    assert np.concatenate(found).tolist() == list(range(start, stop))
    assert len(found) < 2 * len(shape)


@given(shapes, st.integers(1, 200), st.data())
def test_each_block_is_one_box(shape, target, data):
    chunks = tuple(data.draw(st.integers(1, 9)) for _ in shape)
    edges = edges_of(shape, block_shape(shape, chunks, target)).tolist()
    assert (edges[0], edges[-1]) == (0, np.prod(shape))
    for start, stop in pairwise(edges):
        assert 0 < stop - start <= 1.5 * target
        assert len(list(boxes(shape, start, stop))) == 1


@pytest.mark.parametrize(
    ("chunk", "rows"),
    [
        (1, 1024),
        (256, 1024),
        (300, 900),
        (1400, 1400),
        (4096, 1024),
        (5000, 1000),
        (7919, 1024),
        (10**6, 1024),
    ],
)
def test_small_chunks_are_joined_and_huge_ones_split(chunk, rows):
    assert block_shape((10**6,), (chunk,), 1024) == (rows,)


def test_offsets_pass_32_bits():
    assert edges_of((2**20, 2**20), (2**19, 2**20)).tolist() == [0, 2**39, 2**40]
