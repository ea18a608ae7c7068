"""The fixed reduction tree, and how its blocks are shared out.

Blocks are spread evenly over ``2**depth`` leaves. A leaf folds its blocks in order, and an aligned binary
tree joins the leaves. The gap between two neighbouring blocks has a height: that of the lowest node above
both. Lower gaps close first, so the order of merges follows from block indices alone.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

MAX_DEPTH = 10
LARGE_PARTIAL_BYTES = 2**25
_LEAST_CAPPED_DEPTH = 3  # a leaf has one worker, so even the largest partials leave work for eight
_LEAF_RATIO = 4  # of the values of a leaf's blocks, before they are merged, to one partial
_MOST_WAITING_BYTES = 2**35
_END = 64  # the height before the first block and after the last
_IMBALANCE = 0.015  # a cut may move by this much of a share, to reach a higher gap


class Node(NamedTuple):
    """The value of a complete subtree."""

    first: int
    following: int | None  # the block after it in this pass
    left_gap: int
    right_gap: int
    value: Any


class Span(NamedTuple):
    """Blocks that follow one another in a pass, with the pass's blocks on either side."""

    blocks: Sequence[int]
    before: int | None = None
    after: int | None = None

    def part(self, start: int, stop: int) -> Span:
        before = self.blocks[start - 1] if start else self.before
        after = self.blocks[stop] if stop < len(self.blocks) else self.after
        return Span(self.blocks[start:stop], before, after)

    def runs(self, labels: ArrayLike) -> Iterator[tuple[int, Span]]:
        """Cut wherever the label, of which each block has one, changes."""
        labels = np.asarray(labels)
        changes = np.flatnonzero(labels[1:] != labels[:-1]) + 1
        for start, stop in pairwise([0, *changes.tolist(), len(labels)]):
            yield labels[start].item(), self.part(start, stop)


@dataclass(frozen=True)
class Tree:
    n_blocks: int
    depth: int

    @classmethod
    def over(cls, n_blocks: int, one_block_leaves: bool = False) -> Tree:
        depth = max(n_blocks - 1, 0).bit_length()
        return cls(n_blocks, depth if one_block_leaves else min(depth, MAX_DEPTH))

    def capped(self, partial_bytes: int, unmerged_bytes: int) -> Tree:
        """Fewer and larger leaves for large partials, since one waits on each level.

        ``unmerged_bytes`` is the size of all blocks' values together.
        """
        depth = self.depth
        while (
            partial_bytes > LARGE_PARTIAL_BYTES
            and depth > _LEAST_CAPPED_DEPTH
            and (
                unmerged_bytes >> depth < _LEAF_RATIO * partial_bytes
                or (depth + 1) * partial_bytes > _MOST_WAITING_BYTES
            )
        ):
            depth -= 1
        return Tree(self.n_blocks, depth)

    def gap(self, left: int | None, right: int | None) -> int:
        if left is None or right is None:
            return _END
        return ((left << self.depth) // self.n_blocks ^ (right << self.depth) // self.n_blocks).bit_length()

    def places(self, spans: Sequence[Span]) -> Iterator[tuple[int, int | None, int, int]]:
        """For each block in turn, the fields of its ``Node`` but the value."""
        for blocks, before, after in spans:
            left_gap = self.gap(before, blocks[0])
            for block, following in zip(blocks, (*blocks[1:], after), strict=True):
                right_gap = self.gap(block, following)
                yield block, following, left_gap, right_gap
                left_gap = right_gap

    def cuts(
        self, blocks: Sequence[int] | np.ndarray, sizes: np.ndarray, shares: Sequence[float]
    ) -> list[int]:
        """Offsets into ``blocks`` that divide their sizes in the given proportions, at high gaps."""
        leaves = (np.asarray(blocks, np.int64) << self.depth) // self.n_blocks
        heights = np.concatenate([[_END], np.frexp(leaves[:-1] ^ leaves[1:])[1], [_END]])
        allowed = np.flatnonzero(heights)  # never within a leaf
        heights = heights[allowed]
        reached = np.concatenate([[0], np.cumsum(sizes)])[allowed] / np.sum(sizes)
        slack = _IMBALANCE * min(shares) / sum(shares)
        cuts = [0]
        for goal in np.cumsum(shares)[:-1] / sum(shares):
            miss = np.abs(reached - goal)
            near = np.flatnonzero(miss <= max(slack, miss.min()))
            cuts.append(max(cuts[-1], int(allowed[near[heights[near].argmax()]])))
        return [*cuts, len(blocks)]

    def most_merged(self, cuts: Sequence[int], fan_in: int) -> int:
        """The most subtrees that meet in one merge task, when all blocks are cut like this."""
        edges = [(cut << self.depth) // self.n_blocks for cut in sorted(set(cuts))]
        most = 0
        while len(edges) > 2:
            counts = [_count_subtrees(*leaves) for leaves in pairwise(edges)]
            most = max(
                most, *(sum(counts[first : first + fan_in]) for first in range(0, len(counts), fan_in))
            )
            edges = [*edges[:-1:fan_in], edges[-1]]
        return most

    def coarsened(self, sizes: np.ndarray, shares: Sequence[float], fan_in: int, room: int) -> Tree:
        """The top of this tree, to cut it by: as deep as lets no more than ``room`` subtrees meet."""
        top = self
        while top.depth > 1 and top.most_merged(top.cuts(range(len(sizes)), sizes, shares), fan_in) > room:
            top = Tree(self.n_blocks, top.depth - 1)
        return top


def _count_subtrees(first_leaf: int, stop: int) -> int:
    count = 0
    while first_leaf < stop:
        widest = 1 << (stop - first_leaf).bit_length() - 1
        first_leaf += min(widest, first_leaf & -first_leaf or widest)
        count += 1
    return count


def push(forest: list[Node], node: Node, merge: Callable[[Any, Any], Any]) -> None:
    """Append a subtree that lies after all in the forest, and merge whatever that completes."""
    while forest:
        top = forest[-1]
        if top.following != node.first or not top.left_gap > top.right_gap <= node.right_gap:
            break
        forest.pop()
        node = Node(top.first, node.following, top.left_gap, node.right_gap, merge(top.value, node.value))
    forest.append(node)
