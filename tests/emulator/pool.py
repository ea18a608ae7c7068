"""The bookkeeping of a memory pool that behaves as CuPy's does. It holds no bytes."""

import threading
from dataclasses import dataclass

UNIT = 512


@dataclass(eq=False)
class Piece:
    slab: list  # the pieces of one allocation from the driver, in order
    size: int
    is_free: bool = True


class PoolModel:
    """The smallest free piece that fits is split. Free neighbours join, and only whole slabs go back."""

    def __init__(self):
        self.n_fresh = 0  # allocations that went to the driver
        self._slabs = []
        self._lock = threading.Lock()

    def _pieces(self):
        """A collector may free a piece at any time, so neighbours are joined here and not then."""
        for slab in self._slabs:
            for index in reversed(range(1, len(slab))):
                if slab[index].is_free and slab[index - 1].is_free:
                    slab[index - 1].size += slab.pop(index).size
        return [piece for slab in self._slabs for piece in slab]

    def take(self, nbytes):
        """A piece, which its user frees by setting ``is_free``."""
        size = max(UNIT, nbytes + -nbytes % UNIT)
        with self._lock:
            fitting = [piece for piece in self._pieces() if piece.is_free and piece.size >= size]
            if fitting:
                piece = min(fitting, key=lambda piece: piece.size)
            else:
                self.n_fresh += 1
                self._slabs.append(slab := [])
                slab.append(piece := Piece(slab, size))
            if piece.size > size:
                piece.slab.insert(piece.slab.index(piece) + 1, Piece(piece.slab, piece.size - size))
            piece.size, piece.is_free = size, False
            return piece

    def total_bytes(self):
        with self._lock:
            return sum(piece.size for piece in self._pieces())

    def used_bytes(self):
        with self._lock:
            return sum(piece.size for piece in self._pieces() if not piece.is_free)

    def free_all_blocks(self):
        with self._lock:
            self._pieces()
            self._slabs = [slab for slab in self._slabs if len(slab) > 1 or not slab[0].is_free]
