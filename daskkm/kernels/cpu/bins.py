"""The loops of ``kernels.accumulators``. ``places`` is ``tuple(range(n_limbs))``, so that LLVM unrolls it."""

from __future__ import annotations

from typing import Any

import numpy as np

from daskkm.kernels.cpu.compiler import inlined, kernel
from daskkm.kernels.cpu.vectors import element
from daskkm.kernels.limbs import LIMB_BITS, NOT_FINITE

_LIMB_MASK = (1 << LIMB_BITS) - 1
_FRACTION_MASK = (1 << 52) - 1
_STRIP = 512  # values that are looked at twice while they are in the first-level cache


@inlined
def _exponent(bits: int) -> int:
    return (bits >> 52) & 2047


@inlined
def _lies_above(bits: int, top: int) -> bool:
    return _exponent(bits) >= min(LIMB_BITS * top + 3, 2047)


@inlined
def _raise_top(limbs: Any, tops: Any, at: int, top: int, places: Any) -> None:
    """Drop the lowest limbs. No carry has left them, so the others are as if those had never been."""
    rise, first = top - tops[at], at * len(places)
    for place in range(len(places) - 1, -1, -1):
        limbs[first + place] = limbs[first + place - rise] if place >= rise else 0
    tops[at] = top


@inlined
def _make_room(limbs: Any, tops: Any, at: int, bits: int, places: Any) -> None:
    if _lies_above(bits, element(tops, at)):
        exponent = _exponent(bits)
        _raise_top(limbs, tops, at, NOT_FINITE if exponent == 2047 else (exponent + 37) // LIMB_BITS, places)


@inlined
def _add_bits(limbs: Any, tops: Any, at: int, bits: int, places: Any) -> None:
    exponent, sign = _exponent(bits), bits >> 63
    mantissa = np.uint64((bits & _FRACTION_MASK) | (min(exponent, 1) << 52))
    shift = max(exponent, 1) - 15 - LIMB_BITS * np.int64(element(tops, at))
    for place in range(len(places)):
        left = shift + LIMB_BITS * place
        moved = (mantissa >> np.uint64(min(max(-left, 0), 63))) << np.uint64(min(max(left, 0), 63))
        limbs[np.uintp(at * len(places) + place)] += ((np.int64(moved) & _LIMB_MASK) ^ sign) - sign


@kernel
def add_runs(bits: Any, starts: Any, length: int, limbs: Any, tops: Any, places: Any) -> None:
    """Add each run of ``length`` float64 values, given by their bits, to the sums from its start on."""
    for run in range(len(starts)):
        for first in range(0, length, _STRIP):
            source, target, count = run * length + first, starts[run] + first, min(_STRIP, length - first)
            n_above = 0
            for at in range(count):
                n_above += _lies_above(element(bits, source + at), element(tops, target + at))
            for at in range(count if n_above else 0):
                _make_room(limbs, tops, target + at, element(bits, source + at), places)
            for at in range(count):
                _add_bits(limbs, tops, target + at, element(bits, source + at), places)


@kernel
def add_scattered(bits: Any, targets: Any, limbs: Any, tops: Any, places: Any) -> None:
    for at in range(len(bits)):
        _make_room(limbs, tops, element(targets, at), element(bits, at), places)
        _add_bits(limbs, tops, element(targets, at), element(bits, at), places)


@kernel
def add_limbs(other_limbs: Any, other_tops: Any, limbs: Any, tops: Any, places: Any) -> None:
    for at in range(len(tops)):
        if element(other_tops, at) > element(tops, at):
            _raise_top(limbs, tops, at, other_tops[at], places)
        lower, first = element(tops, at) - element(other_tops, at), at * len(places)
        for place in range(len(places)):
            if place >= lower:
                limbs[np.uintp(first + place)] += element(other_limbs, first + place - lower)


@kernel
def round_limbs(limbs: Any, tops: Any, roots: Any, out: Any, places: Any) -> None:
    """``roots[top]`` is the square root of the highest limb's unit, which itself may be subnormal."""
    for at in range(len(out)):
        total, root = 0.0, element(roots, element(tops, at))
        for place in range(len(places) - 1, -1, -1):
            total = total * 2.0**-LIMB_BITS + element(limbs, at * len(places) + place)
        out[np.uintp(at)] = total * root * root
