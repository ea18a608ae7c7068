"""The loops of a transport problem, in which items go to nodes along arcs, and each node has a price."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from daskkm.kernels.cpu.compiler import inlined, kernel, routine


class Arcs(NamedTuple):
    """Where each item may go, item by item."""

    starts: np.ndarray  # of each item's arcs, and then the end
    targets: np.ndarray
    costs: np.ndarray

    def items(self) -> np.ndarray:
        """Of each arc."""
        return np.repeat(np.arange(len(self.starts) - 1), np.diff(self.starts))

    def of(self, items: np.ndarray) -> Arcs:
        lengths = self.starts[items + 1] - self.starts[items]
        starts = np.append(0, np.cumsum(lengths))
        places = np.repeat(self.starts[items] - starts[:-1], lengths) + np.arange(starts[-1])
        return Arcs(starts, self.targets[places], self.costs[places])

    def with_more(self, counts: np.ndarray, targets: np.ndarray, costs: np.ndarray) -> Arcs:
        """Each item gets so many of the given arcs."""
        ends, starts = np.repeat(self.starts[1:], counts), self.starts + np.append(0, np.cumsum(counts))
        return Arcs(starts, np.insert(self.targets, ends, targets), np.insert(self.costs, ends, costs))


class _Exits(NamedTuple):
    """For each node, its cheapest move to each other. They hold at any prices, until its items change."""

    node_starts: np.ndarray  # into the next
    by_node: np.ndarray  # the arcs, in order of target
    items: np.ndarray  # of each arc
    spans: np.ndarray  # of each node in the arrays below, beginning at −1 if unknown; then where room begins
    slots: np.ndarray  # of the move to each node, among those that are being listed
    targets: np.ndarray
    costs: np.ndarray
    moves: np.ndarray  # the arc that it empties, and the one that it fills


class _Search(NamedTuple):
    lengths: np.ndarray  # of the cheapest path to each node
    moves: np.ndarray  # the last on that path
    heap: np.ndarray  # open nodes from the front, settled ones from the back
    places: np.ndarray  # of each node in the heap
    tolerances: np.ndarray


_UNSEEN, _CLOSED = -1, -2


@inlined
def _cheapest_two(arcs: Arcs, prices: Any, item: int) -> tuple[int, float, float]:
    best, least, second = arcs.starts[item], np.inf, np.inf
    for arc in range(arcs.starts[item], arcs.starts[item + 1]):
        value = arcs.costs[np.uintp(arc)] + prices[np.uintp(arcs.targets[np.uintp(arc)])]
        second = min(second, max(least, value))
        best, least = arc if value < least else best, min(least, value)
    return best, least, second


@kernel
def _fill_cheapest(arcs: Arcs, prices: Any, best: Any, slacks: Any) -> None:
    for item in range(len(best)):
        best[item], least, second = _cheapest_two(arcs, prices, item)
        slacks[item] = second - least


def cheapest(arcs: Arcs, prices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each item's arc with the least cost + price, and its slack: how much dearer the next is."""
    best, slacks = np.empty(len(arcs.starts) - 1, np.int64), np.empty(len(arcs.starts) - 1)
    _fill_cheapest(arcs, prices, best, slacks)
    return best, slacks


@kernel
def count_slacks(arcs: Arcs, counts: Any, prices: Any, unit: float, table: Any) -> float:
    """Returns what all rows pay on their cheapest arcs.

    ``table`` gets for each node its own rows, by the slack to their next arc, and then the others, by the
    slack to its arc. Bin b holds slacks up to unit × 2 ** b.
    """
    paid, last = 0.0, table.shape[2] - 1
    for item in range(len(counts)):
        best, least, second = _cheapest_two(arcs, prices, item)
        paid += counts[item] * least
        for arc in range(arcs.starts[item], arcs.starts[item + 1]):
            target = np.uintp(arcs.targets[np.uintp(arc)])
            slack = (second if arc == best else arcs.costs[np.uintp(arc)] + prices[target]) - least
            octave = int(np.float64(slack / unit).view(np.int64) >> 52) - 1022
            table[target, np.uintp(arc != best), np.uintp(min(max(octave, 0), last))] += counts[item]
    return paid


@inlined
def _put(search: _Search, node: int, place: int) -> None:
    search.heap[place], search.places[node] = node, place


@routine
def _rise(search: _Search, node: int, place: int) -> None:
    while place and search.lengths[search.heap[(place - 1) // 2]] > search.lengths[node]:
        _put(search, search.heap[(place - 1) // 2], place)
        place = (place - 1) // 2
    _put(search, node, place)


@routine
def _pop(search: _Search, size: int) -> int:
    heap, lengths, nearest, place = search.heap, search.lengths, search.heap[0], np.int64(0)
    while 2 * place + 2 < size:
        child = 2 * place + 1
        if child + 2 < size and lengths[heap[child + 1]] < lengths[heap[child]]:
            child += 1
        _put(search, heap[child], place)
        place = child
    _rise(search, heap[size - 1], place)
    return nearest


@routine
def _list_exits(node: int, arcs: Arcs, flows: Any, exits: _Exits) -> None:
    first = stop = exits.spans[-1, 0]
    if first + len(exits.slots) > len(exits.targets):  # full, mostly of outdated lists
        for each in range(len(exits.slots)):
            exits.spans[each, 0] = -1
        first = stop = 0
    for at in range(exits.node_starts[node], exits.node_starts[node + 1]):
        own = exits.by_node[at]
        if flows[own] == 0:
            continue
        for arc in range(arcs.starts[exits.items[own]], arcs.starts[exits.items[own] + 1]):
            target, cost = arcs.targets[arc], arcs.costs[arc] - arcs.costs[own]
            slot = exits.slots[target]
            if not first <= slot < stop or exits.targets[slot] != target:
                slot, stop = stop, stop + 1
                exits.slots[target], exits.targets[slot], exits.costs[slot] = slot, target, np.inf
            if cost < exits.costs[slot]:
                exits.costs[slot], exits.moves[slot, 0], exits.moves[slot, 1] = cost, own, arc
    exits.spans[node, 0], exits.spans[node, 1], exits.spans[-1, 0] = first, stop, stop


@routine
def _find_room(
    source: int, arcs: Arcs, flows: Any, prices: Any, excess: Any, exits: _Exits, search: _Search
) -> int:
    """Dijkstra's search for a node with room. Prices rise so that the path to it costs nothing.

    If there is none, all that the source reaches stays closed.
    """
    heap, lengths, places = search.heap, search.lengths, search.places
    size, first_settled, sink, limit = np.int64(1), len(heap), np.int64(-1), np.inf
    lengths[source] = 0.0
    _put(search, source, 0)
    while size and lengths[heap[0]] < limit:
        node = _pop(search, size)
        size, first_settled = size - 1, first_settled - 1
        heap[first_settled], places[node] = node, _CLOSED
        if exits.spans[node, 0] < 0:
            _list_exits(node, arcs, flows, exits)
        so_far, price, tolerance = lengths[node], prices[node], search.tolerances[node]
        for slot in range(exits.spans[node, 0], exits.spans[node, 1]):
            target = np.int64(exits.targets[np.uintp(slot)])
            slack = exits.costs[np.uintp(slot)] + prices[np.uintp(target)] - price
            length = so_far + (slack if slack > tolerance else tolerance / 2**20)
            if length >= limit or length >= lengths[np.uintp(target)]:
                continue
            place = places[target]
            if place == _CLOSED:
                continue
            if place == _UNSEEN:
                place, size = size, size + 1
            lengths[target] = length
            search.moves[target, 0], search.moves[target, 1] = exits.moves[slot, 0], exits.moves[slot, 1]
            _rise(search, target, place)
            if excess[target] < 0:
                sink, limit = target, length
    for at in range(len(heap) if sink >= 0 else 0):
        if at >= first_settled:
            prices[heap[at]] += limit - lengths[heap[at]]
        if not size <= at < first_settled:
            places[heap[at]], lengths[heap[at]] = _UNSEEN, np.inf
    return int(sink)


@kernel
def _drain(
    source: int, arcs: Arcs, flows: Any, prices: Any, excess: Any, exits: _Exits, search: _Search
) -> None:
    while excess[source] > 0 and search.places[source] != _CLOSED:
        node = sink = _find_room(source, arcs, flows, prices, excess, exits, search)
        if sink < 0:
            break
        amount = min(excess[source], -excess[sink])
        while node != source:
            amount, node = min(amount, flows[search.moves[node, 0]]), arcs.targets[search.moves[node, 0]]
        node, exits.spans[source, 0] = sink, -1
        while node != source:
            flows[search.moves[node, 0]] -= amount
            flows[search.moves[node, 1]] += amount
            exits.spans[node, 0] = -1
            node = arcs.targets[search.moves[node, 0]]
        excess[source] -= amount
        excess[sink] += amount


def augment(
    arcs: Arcs, flows: np.ndarray, prices: np.ndarray, excess: np.ndarray, tolerances: np.ndarray
) -> np.ndarray:
    """Move the nodes' excess along cheapest paths, in place. Only cheapest arcs may have a flow at first.

    A move that loses less than its node's tolerance counts as free. Without that, every search would first
    visit all nodes that earlier ones have tied.

    Returns which nodes are stuck: their excess has no path to room.
    """
    n_nodes, room = len(prices), min(len(arcs.costs), 2 * len(prices) ** 2) + len(prices)
    node_starts = np.append(0, np.cumsum(np.bincount(arcs.targets, minlength=n_nodes)))
    by_node = np.argsort(arcs.targets.astype(np.min_scalar_type(n_nodes)), kind="stable")  # a radix sort
    spans, (slots, heap, places) = np.full((n_nodes + 1, 2), -1), np.full((3, n_nodes), _UNSEEN)
    spans[-1] = 0
    exits = _Exits(
        node_starts,
        by_node,
        arcs.items(),
        spans,
        slots,
        np.empty(room, np.int32),
        np.empty(room),
        np.empty((room, 2), np.int32),
    )
    search = _Search(np.full(n_nodes, np.inf), np.empty((n_nodes, 2), np.int32), heap, places, tolerances)
    for source in np.flatnonzero(excess > 0).tolist():
        _drain(source, arcs, flows, prices, excess, exits, search)
    return places == _CLOSED
