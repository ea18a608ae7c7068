from functools import reduce
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from daskkm.engine.tree import Node, Span, Tree, push


def pair(left, right):
    return (left, right)


def forest_of(tree, spans):
    forest = []
    for place in tree.places(spans):
        push(forest, Node(*place, place[0]), pair)
    return forest


def by_definition(tree, blocks, first_leaf=0, n_leaves=None):
    n_leaves = n_leaves or 2**tree.depth
    if n_leaves == 1:
        inside = [block for block in blocks if block * 2**tree.depth // tree.n_blocks == first_leaf]
        return reduce(pair, inside) if inside else None
    half = n_leaves // 2
    left, right = (by_definition(tree, blocks, first, half) for first in (first_leaf, first_leaf + half))
    return right if left is None else left if right is None else (left, right)


@given(st.data(), st.integers(1, 70), st.integers(0, 7), st.integers(1, 5))
def test_any_division_of_any_blocks_gives_the_defined_tree(data, n_blocks, depth, n_workers):
    tree = Tree(n_blocks, depth)
    blocks = sorted(data.draw(st.sets(st.integers(0, n_blocks - 1), min_size=1)))
    owners = data.draw(st.lists(st.integers(0, n_workers - 1), min_size=len(blocks), max_size=len(blocks)))
    runs = list(Span(blocks).runs(owners))
    shipped = [
        node
        for owner in set(owners)
        for node in forest_of(tree, [run for each, run in runs if each == owner])
    ]
    forest = []
    for node in sorted(shipped, key=lambda node: node.first):
        push(forest, node, pair)
    assert [node.value for node in forest] == [by_definition(tree, blocks)]


@pytest.mark.parametrize(("n_workers", "most"), [(2, 1), (8, 1), (64, 1), (3, 7), (7, 7), (50, 7)])
@pytest.mark.parametrize("n_blocks", [2048, 100_000])
def test_workers_get_even_shares_and_ship_few_subtrees(n_blocks, n_workers, most):
    tree, everything = Tree.over(n_blocks), Span(range(n_blocks))
    cuts = tree.cuts(everything.blocks, np.ones(n_blocks), [1] * n_workers)
    assert np.diff(cuts).max() <= 1.06 * n_blocks / n_workers
    assert max(len(forest_of(tree, [everything.part(*cut)])) for cut in pairwise(cuts)) <= most


@given(st.integers(2, 300), st.integers(2, 12), st.integers(2, 8))
def test_a_coarser_cut_keeps_the_subtrees_that_meet_within_their_room(n_blocks, n_workers, room):
    tree, everything, sizes = Tree.over(n_blocks), Span(range(n_blocks)), np.ones(n_blocks)
    cuts = tree.coarsened(sizes, [1] * n_workers, 2, room).cuts(everything.blocks, sizes, [1] * n_workers)
    edges = sorted(set(cuts))
    assert len(edges) > 2
    while len(edges) > 2:
        shipped = [len(forest_of(tree, [everything.part(*cut)])) for cut in pairwise(edges)]
        assert max(sum(shipped[first : first + 2]) for first in range(0, len(shipped), 2)) <= room
        edges = [*edges[:-1:2], edges[-1]]


def test_shares_follow_rows_and_threads():
    tree = Tree.over(4)
    assert tree.cuts(range(4), np.array([30, 10, 10, 10]), [1, 1]) == [0, 1, 4]
    assert tree.cuts(range(4), np.ones(4), [3, 1]) == [0, 3, 4]
    assert np.diff(Tree.over(1).cuts(range(1), np.ones(1), [1, 1, 1])).sum() == 1
